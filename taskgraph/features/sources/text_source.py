"""`text` and `tfidf`: the counts of a text's terms."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import override

import numpy as np

from taskgraph.features.blocks import Block, BlockLayout, NumericBlock, TermBlock
from taskgraph.features.sources.base_source import FeatureSource
from taskgraph.features.text.term_counts import TermCounts, TokenizedColumn
from taskgraph.features.text.tokenizers import UNICODE, get_saved_tokenizer
from taskgraph.graph.options.source_options import DefaultText, InputSource, Tfidf
from taskgraph.schema import Settings
from taskgraph.tables.table import Table

# The fixed options of `text`.
MAX_NGRAM_WORDS = 2
CHARACTER_NGRAM_LENGTHS = range(4, 5)
MIN_DF = 2  # training rows that must contain a term
MAX_TERMS = 30_000  # in each block

_COUNT_WORD_NGRAMS = "Count each of `columns` among the tokens; one with spaces is a run of adjacent tokens."
_COUNT_CHARACTER_NGRAMS = (
    "Put a space before and after each token, and count each of `columns` in them, overlaps included."
)
_SUBLINEAR_COUNTS = "Give 1 + log(count), or 0 for none."


class _TermSource[Options: InputSource](FeatureSource[Options]):
    """A source whose blocks hold term counts.

    At prediction `min_df` is 1, since a term that is rare among new rows may be common in training.
    """

    counts_terms = True

    @override
    def reads_words(self, settings: Settings) -> bool:
        return True

    @override
    def describe_export_input(self, layout: BlockLayout, block_index: int) -> str:
        (column,) = layout.columns
        return (
            f'From the text in "{column}": trim it, normalise it to NFC, and make curly quotes, en and em dashes and '
            f"no-break spaces plain. {self._describe_counting(layout, block_index)}"
        )

    @abstractmethod
    def _describe_counting(self, layout: BlockLayout, block_index: int) -> str:
        """Describe the steps from the cleaned text to the values of the block."""


class TfidfSource(_TermSource[Tfidf]):
    """One block of word n-grams."""

    @override
    def build_blocks(self, table: Table, column: str, directory: Path, saved: Settings | None) -> list[Block]:
        options = self.options
        tokenizer = UNICODE if saved is None else get_saved_tokenizer(saved)
        min_df = options.min_df if saved is None else 1
        tokens = TokenizedColumn(table.read_texts(column), tokenizer, with_punctuation=False)
        names, counts = tokens.count_word_ngrams(options.ngrams, min_df)
        if options.sublinear:
            counts.data = 1 + np.log(counts.data)
        return [TermBlock(names, counts, min_df, options.max_features, settings=tokenizer.settings)]

    @override
    def _describe_counting(self, layout: BlockLayout, block_index: int) -> str:
        tokenization = get_saved_tokenizer(layout.settings).describe_terms(with_punctuation=False)
        result = _SUBLINEAR_COUNTS if self.options.sublinear else "Give the counts."
        return f"{tokenization} {_COUNT_WORD_NGRAMS} {result}"


class TextSource(_TermSource[DefaultText]):
    """Three blocks: word n-grams, character n-grams, and the logarithm of the text's length."""

    @override
    def build_blocks(self, table: Table, column: str, directory: Path, saved: Settings | None) -> list[Block]:
        texts = table.read_texts(column)
        tokenizer = UNICODE if saved is None else get_saved_tokenizer(saved)
        min_df = MIN_DF if saved is None else 1
        tokens = TokenizedColumn(texts, tokenizer, with_punctuation=True)
        word_block = _build_sublinear_block(tokens.count_word_ngrams(MAX_NGRAM_WORDS, min_df))
        character_block = _build_sublinear_block(tokens.count_character_ngrams(CHARACTER_NGRAM_LENGTHS, min_df))
        log_lengths = np.log1p(np.array([len(text) or np.nan for text in texts], np.float32))
        length_block = NumericBlock(["length"], log_lengths[:, None], "by-product")

        # Text without spaces may have no character n-grams, and an export cannot take an input of no columns.
        has_character_block = bool(character_block.names) if saved is None else saved.get("pieces", True)
        blocks = [word_block, character_block, length_block] if has_character_block else [word_block, length_block]
        settings = tokenizer.settings | {"pieces": has_character_block}  # the saved name for character n-grams
        return [replace(block, settings=settings) for block in blocks]

    @override
    def _describe_counting(self, layout: BlockLayout, block_index: int) -> str:
        if layout.kind == NumericBlock.saved_tag:
            return "Give log(1 + its number of characters), or NaN if it is empty."
        tokenization = get_saved_tokenizer(layout.settings).describe_terms(with_punctuation=True)
        counting = _COUNT_CHARACTER_NGRAMS if block_index else _COUNT_WORD_NGRAMS
        return f"{tokenization} {counting} {_SUBLINEAR_COUNTS}"


def _build_sublinear_block(term_counts: TermCounts) -> TermBlock:
    names, counts = term_counts
    counts.data = 1 + np.log(counts.data)
    return TermBlock(names, counts, MIN_DF, MAX_TERMS)
