"""Count the texts of new rows whose words the models do not know, as in another language."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from taskgraph.features.blocks import Block, BlockLayout, State
from taskgraph.features.profiles import BlockProfile, count_words, find_blank_texts, find_unmatched, find_word_terms
from taskgraph.inference.drift.drift_counts import MAX_EXAMPLE_LENGTH, MIN_RUN_MULTIPLE, DriftCounts
from taskgraph.tables.table import Table

MIN_MEAN_TERM_COUNT = 3  # if training texts have fewer known terms on average, a text with none is normal
MIN_FOREIGN_WORD_COUNT = 3  # a shorter text with no known word may be a name or an interjection


class FittedTermBlock(NamedTuple):
    """A block of term counts for new rows, with what training saved about it."""

    block: Block
    states: Sequence[State]  # one for each member
    profile: BlockProfile | None


def count_texts_without_terms(table: Table, column: str, term_blocks: Sequence[FittedTermBlock]) -> DriftCounts:
    """Count the texts of `column` that have no word in any of `term_blocks`."""
    texts = table.read_texts(column)
    is_unknown = np.ones(len(texts), bool)  # to the models
    is_unmatched = np.ones(len(texts), bool)  # anywhere in the training table
    mean_term_count = 0.0
    for block, states, _ in term_blocks:
        is_word = find_word_terms(block.names)
        is_kept = np.zeros(len(is_word), np.float32)
        for state in states:
            is_kept[state["keep"]] = 1
        is_unknown &= block.values @ (is_kept * is_word) == 0
        is_unmatched &= block.values @ is_word.astype(np.float32) == 0
        document_frequencies = np.exp(1 - states[0]["idf"])  # as fractions of the training rows
        mean_term_count = max(mean_term_count, document_frequencies[is_word[states[0]["keep"]]].sum())
    counts = _count_texts(texts, is_unknown, is_suspect=bool(mean_term_count >= MIN_MEAN_TERM_COUNT))
    word_counts = [profile.max_unmatched_word_count for _, _, profile in term_blocks if profile]
    if word_counts and counts.suspect_count:
        min_word_count = max(MIN_FOREIGN_WORD_COUNT, MIN_RUN_MULTIPLE * min(word_counts) + 1)
        rows = np.flatnonzero(count_words(texts, is_unmatched) >= min_word_count)
        if len(rows):
            counts.invalid_count = len(rows)
            counts.invalid_example = f'such as "{texts[rows[0]][:MAX_EXAMPLE_LENGTH]}" at {table.describe_row(rows[0])}'
    return counts


def count_unmatched_texts(table: Table, layout: BlockLayout, block: Block, profile: BlockProfile) -> DriftCounts:
    """Count the texts with no word in the vocabulary of a `lexicon` or `word` block."""
    is_unmatched = find_unmatched(block, layout.source, profile.min_coverage)
    counts = _count_texts(table.read_texts(layout.columns[0]), is_unmatched, is_suspect=False)
    counts.training_frequency = profile.unmatched
    return counts


def count_texts_without_vectors(table: Table, column: str, block: Block, profile: BlockProfile | None) -> DriftCounts:
    """Count the texts of `column` for which the `vectors` block is NaN, which its `profile` counted as blanks."""
    counts = _count_texts(table.read_texts(column), np.isnan(block.values).all(1), is_suspect=not profile)
    counts.training_frequency = profile.blanks[column] if profile else None
    return counts


def _count_texts(texts: Sequence[str], is_unknown: np.ndarray, is_suspect: bool) -> DriftCounts:
    """Count the filled `texts` that the mask `is_unknown` selects."""
    is_filled = ~find_blank_texts(texts)
    is_drifted = is_unknown & is_filled
    count = int(is_drifted.sum())
    example = f'such as "{texts[int(is_drifted.argmax())][:MAX_EXAMPLE_LENGTH]}"' if count else ""
    return DriftCounts(int(is_filled.sum()), count, count if is_suspect else 0, example)
