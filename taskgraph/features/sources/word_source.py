"""`word`: a column with one word in each row, read as the word itself, its affixes, and its shape."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import pandas as pd

from taskgraph.features.blocks import Block, BlockLayout, TermBlock
from taskgraph.features.sources.base_source import FeatureSource
from taskgraph.features.text.term_counts import count_terms
from taskgraph.graph.options.source_options import Word
from taskgraph.schema import Settings
from taskgraph.tables.table import Table

PREFIX_LENGTHS = (1, 2, 3)
SUFFIX_LENGTHS = (1, 2, 3, 4)
MAX_SHAPE_RUN = 3  # a longer run of one class of character is shortened to this
MAX_TERMS = 20_000  # in each block


def _extract_form(word: str) -> list[str]:
    return [word.casefold()]


def _extract_affixes(word: str) -> list[str]:
    word = word.casefold()
    prefixes = [f"{word[:length]}-" for length in PREFIX_LENGTHS if length < len(word)]
    suffixes = [f"-{word[-length:]}" for length in SUFFIX_LENGTHS if length <= len(word)]
    return prefixes + suffixes


def _extract_shape(word: str) -> list[str]:
    """Return the shape of `word` (`=Xxxx`), each class of character in it (`~X`, `~x`), and the first one (`^X`)."""
    runs = groupby(map(_classify_character, word))
    shape = "".join(symbol * min(MAX_SHAPE_RUN, len(list(run))) for symbol, run in runs)
    return [f"={shape}", *(f"~{symbol}" for symbol in sorted(set(shape))), f"^{shape[0]}"]


def _classify_character(character: str) -> str:
    if character.isupper():
        return "X"
    if character.isalpha():
        return "x"
    return "9" if character.isdigit() else character


class _TermExtractor(NamedTuple):
    """What defines one block of `word`."""

    extract_terms: Callable[[str], list[str]]
    min_df: int  # rows that must have a term; a rarer word is known by its spelling alone, as a new one is
    export_description: str


_EXTRACTORS = (
    _TermExtractor(_extract_form, 2, "Fold its case, and give 1 for the one of `columns` that it equals."),
    _TermExtractor(
        _extract_affixes,
        8,
        f"Fold its case. Give 1 for each of `columns` that is its first {PREFIX_LENGTHS} characters and a hyphen, if "
        f"it is longer than that, or a hyphen and its last {SUFFIX_LENGTHS} characters.",
    ),
    _TermExtractor(_extract_shape, 3, "Model.export_inputs computes its shape, such as Xxxx or 999."),
)


class WordSource(FeatureSource[Word]):
    """One block of terms for each of `_EXTRACTORS`."""

    @override
    def build_blocks(self, table: Table, column: str, directory: Path, saved: Settings | None) -> list[Block]:
        codes, distinct_words = pd.factorize(np.array(table.read_texts(column), object))
        blocks: list[Block] = []
        for extract_terms, min_df, _ in _EXTRACTORS:
            names, counts_by_word = count_terms([extract_terms(word) if word else [] for word in distinct_words])
            counts = counts_by_word[codes]
            document_frequencies = np.bincount(counts.indices, minlength=len(names))
            # A term that is rare among new rows may be common in training.
            kept = np.flatnonzero(document_frequencies >= (min_df if saved is None else 1))
            if not len(kept):  # an export cannot take an input of no columns
                kept = np.arange(len(names))[:1]
            blocks.append(TermBlock(names[kept].tolist(), counts[:, kept], min_df, MAX_TERMS))
        return blocks

    @override
    def describe_export_input(self, layout: BlockLayout, block_index: int) -> str:
        (column,) = layout.columns
        return f'From the word in "{column}". {_EXTRACTORS[block_index].export_description}'
