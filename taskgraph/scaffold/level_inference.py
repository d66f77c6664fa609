"""Infers a table's levels: labels that belong to a whole unit, and rows that are the words of sentences."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from taskgraph.data.detection.column_hints import ENTITY_NAME, read_comparable_values, split_column_name
from taskgraph.data.detection.key_detection import MIN_ENTITY_COUNT, WIDE_TABLE_COLUMNS
from taskgraph.data.key_codes import encode_keys
from taskgraph.tables.readers.nested import RECORD
from taskgraph.tables.table import Table

MIN_ROWS_PER_UNIT = 1.5  # on average; a key with fewer is nearly an id
SAMPLE_SIZE = 200  # leading rows
WORD_NAME = re.compile("(word|token|form)s?")
TEXT_NAME = re.compile("text|sentence|utterance")  # a list of this name may hold words too
_SENTENCE_NAME = re.compile("(sentence|sent|utterance) ?(id|no|number)?")
_POSITION_NAME = re.compile("position|(word|token) (id|no|number|index)")


class SentenceColumns(NamedTuple):
    """The column names of a table with one word in each row."""

    word: str
    sentence: str
    position: str | None


def find_sentences(table: Table) -> SentenceColumns | None:
    """Return the columns of a table with one word in each row, or None for any other table."""
    word = next(iter_matching_columns(table, WORD_NAME), None)
    sentence = next(iter_matching_columns(table, _SENTENCE_NAME), None)
    position = next(iter_matching_columns(table, _POSITION_NAME), None)
    if RECORD in table and table.get_column(RECORD).is_counter:  # `rows` made a row of each list item
        text_columns = iter_matching_columns(table, TEXT_NAME)
        word = word or next((name for name in text_columns if _holds_single_words(table, name)), None)
        sentence = RECORD
    elif word and split_column_name(word).endswith("s") and not _holds_single_words(table, word):
        return None  # a plural name is a text or a count
    if not (word and sentence):
        return None
    codes = encode_keys(table.get_column(sentence))
    if codes.min() < 0 or len(codes) < MIN_ROWS_PER_UNIT * (codes.max() + 1):
        return None
    return SentenceColumns(word, sentence, position)


def iter_matching_columns(table: Table, pattern: re.Pattern[str]) -> Iterator[str]:
    """Yield the column names of `table` whose words match `pattern` in full."""
    return (name for name in table.columns if pattern.fullmatch(split_column_name(name)))


def find_units(
    table: Table, labels: Sequence[str], known_keys: Collection[str], excluded: Collection[str]
) -> dict[str, str]:
    """Return for each of `labels` that is constant within some key the coarsest such key.

    The columns `known_keys` need no evidence of being keys, and the `excluded` columns are not tried.
    """
    keys = sorted(_iter_keys(table, known_keys, {*labels, *excluded}), key=lambda key: key[1].max())
    label_keys = {}
    for label in labels:
        values = read_comparable_values(table.get_column(label), slice(None))[0]
        rows = np.flatnonzero(~np.isnan(values))
        for name, codes in keys:
            units, first_indices, row_units = np.unique(codes[rows], return_index=True, return_inverse=True)
            is_repeated = len(rows) - len(units) >= MIN_ENTITY_COUNT
            is_once_per_unit = len(rows) == len(units) == codes.max() + 1
            if (is_repeated or is_once_per_unit) and (values[rows] == values[rows[first_indices]][row_units]).all():
                label_keys[label] = name
                break
    return label_keys


def _holds_single_words(table: Table, name: str) -> bool:
    if table.infer_type(name, None) == "numbers":
        return False
    return bool(np.median([len(text.split()) for text in table.get_column(name).to_strings()]) == 1)


def _iter_keys(
    table: Table, known_keys: Collection[str], excluded: Collection[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the codes of each column that could identify units.

    Unless a column is named like a key, each value's rows must be contiguous. A sorted category seldom has so many
    values.
    """
    for name in table.columns:
        column = table.get_column(name)
        if name in excluded or column.deferred_error:
            continue
        words = split_column_name(name)
        has_key_name = name in known_keys or ENTITY_NAME.fullmatch(words) or words.split()[-1:] == ["id"]
        if not (has_key_name or column.is_text or _starts_with_integer_runs(table, name)):
            continue
        codes = encode_keys(column)
        unit_count = codes.max() + 1
        is_contiguous = np.count_nonzero(np.diff(codes)) + 1 == unit_count
        has_unit_sizes = MIN_ENTITY_COUNT <= unit_count <= len(codes) / MIN_ROWS_PER_UNIT
        if codes.min() >= 0 and has_unit_sizes and (has_key_name or is_contiguous):
            yield name, codes


def _starts_with_integer_runs(table: Table, name: str) -> bool:
    """Return whether the column `name` starts with runs of equal integers. This cheaply rules out most columns."""
    if len(table.columns) > WIDE_TABLE_COLUMNS:
        return False
    values = read_comparable_values(table.get_column(name), slice(SAMPLE_SIZE))[0]
    return not (values % 1).any() and bool(np.count_nonzero(np.diff(values)) < len(values) / MIN_ROWS_PER_UNIT)
