"""Finds rows or whole units with equal inputs, where the inputs are too detailed to be equal by chance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow.compute as pc
from pandas.util import hash_array

from taskgraph.data.detection.column_hints import read_comparable_values
from taskgraph.data.detection.row_vectors import InputColumns, normalize_texts
from taskgraph.runtime.memmap import spill_array
from taskgraph.tables.categories import factorize_values
from taskgraph.tables.columns import Column
from taskgraph.tables.table import Table

MIN_DISTINCT_COUNT = 20  # with fewer distinct rows, the inputs are a category
MAX_EXPECTED_MATCHES = 0.25  # rows that would equal a given one if the columns were independent
MAX_CERTAIN_MATCHES = 0.01  # the same, for a duplicate that is no coincidence beyond doubt
MAX_ADJACENT_ROWS = 3  # rows that differ from a given one in a single coarse column
MIN_SIGNIFICANT_DIGITS = 4  # of numbers that two rows would hardly share by chance
MIN_SEQUENCE_CHANGES = 8  # changes of value along a unit, from which even a coarse column identifies it
PRECISION_SAMPLE_SIZE = 100  # rows
MAX_TOKEN_LENGTH = 8  # characters; longer words are cut, which also divides scripts that have no spaces


@dataclass(frozen=True)
class Duplicates:
    """For each row, a code that it shares with its duplicates, or -1."""

    codes: np.ndarray
    certain_codes: np.ndarray  # without those that may be a coincidence, such as a greeting that many people write

    @classmethod
    def create_empty(cls, row_count: int) -> Self:
        """Return the result for `row_count` rows without duplicates."""
        codes = np.full(row_count, -1)
        return cls(codes, codes)

    def take(self, indices: np.ndarray) -> Self:
        """Return the codes of the rows at `indices`."""
        return type(self)(self.codes[indices], self.certain_codes[indices])


@dataclass(frozen=True)
class _ColumnCodes:
    """One input column, for some rows or units."""

    codes: np.ndarray  # equal where the values are
    is_precise: np.ndarray  # whether each value is detailed enough that it would hardly recur by chance
    is_category: bool = False
    log_probabilities: np.ndarray | None = None  # of each text, if its words were drawn independently


type _ColumnReader = Callable[[np.ndarray], Iterator[_ColumnCodes]]


def find_duplicate_rows(table: Table, rows: np.ndarray, inputs: InputColumns) -> Duplicates:
    """Return the sets of `rows` that are equal in all `inputs`."""
    indices = spill_array(np.arange(len(rows)))
    patterns = np.zeros(len(rows), np.int64)
    for name, is_text in inputs.items():  # most tables have no tie left after a few columns
        patterns *= len(rows)
        patterns += _read_codes(table, name, is_text, rows[indices])
        patterns = factorize_values(patterns)
        is_repeated = np.bincount(patterns)[patterns] > 1
        indices = indices[is_repeated]
        patterns = patterns[is_repeated]
        if not len(indices):
            return Duplicates.create_empty(len(rows))
    codes = np.arange(len(rows)) + len(rows)
    codes[indices] = patterns

    def read_columns(selected: np.ndarray) -> Iterator[_ColumnCodes]:
        for name, is_text in inputs.items():
            yield _read_column(table, name, is_text, rows[selected], len(selected))

    return _remove_chance_matches(codes, read_columns)


def find_duplicate_units(
    table: Table, rows: np.ndarray, inputs: InputColumns, units: np.ndarray, *, ordered: bool
) -> Duplicates:
    """Return the sets of `rows` whose whole units are equal in all `inputs`.

    `units` has a code for each row of `table`. With `ordered`, duplicates must list their rows in the same order.
    """
    owners = factorize_values(units[rows])
    order = np.argsort(owners, kind="stable")
    sorted_rows = rows[order]
    sizes = np.bincount(owners)
    starts = sizes.cumsum() - sizes
    positions = (np.arange(len(rows)) - np.repeat(starts, sizes)) * ordered

    hashes = hash_array(positions)
    for name, is_text in inputs.items():
        hashes = hash_array(hashes + _read_codes(table, name, is_text, sorted_rows).astype(np.uint64))

    def read_columns(selected: np.ndarray) -> Iterator[_ColumnCodes]:
        for name, is_text in inputs.items():
            column = _read_column(table, name, is_text, sorted_rows, len(sizes))
            sums = np.add.reduceat(hash_array(positions * len(rows) + column.codes + 1), starts)
            is_precise = np.logical_or.reduceat(column.is_precise, starts)
            if ordered:
                is_precise |= np.add.reduceat(np.diff(column.codes, prepend=-1) != 0, starts) >= MIN_SEQUENCE_CHANGES
            log_probabilities = None
            if column.log_probabilities is not None:
                log_probabilities = np.add.reduceat(column.log_probabilities, starts)[selected]
            yield _ColumnCodes(factorize_values(sums[selected]), is_precise[selected], False, log_probabilities)

    return _remove_chance_matches(factorize_values(np.add.reduceat(hashes, starts)), read_columns).take(owners)


def _remove_chance_matches(codes: np.ndarray, read_columns: _ColumnReader) -> Duplicates:
    """Return the repeated `codes`, without those that new rows would match by chance as well."""
    _, first_indices, codes, counts = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
    no_duplicates = Duplicates.create_empty(len(codes))
    if len(counts) < MIN_DISTINCT_COUNT or counts.max() == 1:
        return no_duplicates
    expected_matches = np.full(len(counts), float(len(counts)))
    expected_phrases = expected_matches.copy()  # the same, with a text as likely as its words
    row_hashes = np.zeros(len(counts), np.uint64)
    coarse_hashes = []
    for index, column in enumerate(read_columns(first_indices)):
        if column.is_category and column.codes.max() + 1 == len(counts):
            return no_duplicates  # the other inputs only describe this one's categories
        frequencies = np.bincount(column.codes, counts)[column.codes] / len(codes)
        probabilities = frequencies ** np.where(column.is_precise, 2, 1)
        expected_matches *= probabilities
        expected_phrases *= probabilities if column.log_probabilities is None else np.exp(column.log_probabilities)
        hashes = hash_array(column.codes + index * len(counts))
        row_hashes += hashes
        if not column.is_precise.any():
            coarse_hashes.append(hashes)
    # Where columns depend on each other, rows are denser than independence predicts. Adjacent rows show that.
    adjacent_counts = np.zeros(len(counts), np.int64)
    for hashes in coarse_hashes:
        remainders = factorize_values(row_hashes - hashes)
        adjacent_counts += np.bincount(remainders)[remainders] - 1
    is_duplicate = (counts > 1) & (expected_matches <= MAX_EXPECTED_MATCHES) & (adjacent_counts <= MAX_ADJACENT_ROWS)
    is_certain = is_duplicate & (expected_phrases <= MAX_CERTAIN_MATCHES) & (adjacent_counts == 0)
    return Duplicates(np.where(is_duplicate[codes], codes, -1), np.where(is_certain[codes], codes, -1))


def _read_codes(table: Table, name: str, is_text: bool, rows: np.ndarray) -> np.ndarray:
    """Return equality codes of the column `name` at `rows`. Texts are compared without case or punctuation."""
    column = table.get_content_column(name)
    if not is_text:
        return factorize_values(read_comparable_values(column, rows)[0])
    distinct_texts, codes = column.distinct
    return factorize_values(normalize_texts(distinct_texts).dictionary_encode().indices.to_numpy()[codes[rows]])


def _read_column(table: Table, name: str, is_text: bool, rows: np.ndarray, unit_count: int) -> _ColumnCodes:
    """Read the column `name` at `rows`, which make up `unit_count` rows or units to be compared."""
    if is_text:
        log_probabilities = _compute_text_log_probabilities(table.get_content_column(name), rows, unit_count)
        return _ColumnCodes(_read_codes(table, name, is_text, rows), np.ones(len(rows), bool), False, log_probabilities)
    values, is_numeric = read_comparable_values(table.get_content_column(name), rows)
    # Even among precise numbers, a blank or a whole number, such as 0 or -999, may be common.
    is_precise = (values % 1 > 0) & (is_numeric and _has_many_digits(values[:PRECISION_SAMPLE_SIZE]))
    return _ColumnCodes(factorize_values(values), is_precise, is_category=not is_numeric)


def _compute_text_log_probabilities(column: Column, rows: np.ndarray, unit_count: int) -> np.ndarray:
    """Return for each of `rows` the sum over its words of the log fraction of `unit_count` units that have the word."""
    distinct_texts, codes = column.distinct
    texts = pc.replace_substring_regex(normalize_texts(distinct_texts), rf"(\S{{{MAX_TOKEN_LENGTH}}})", r"\1 ")
    words = pc.utf8_split_whitespace(texts)
    text_indices = pc.list_parent_indices(words).to_numpy()
    word_indices = pc.list_flatten(words).dictionary_encode().indices.to_numpy()
    word_counts = np.bincount(word_indices, np.bincount(codes[rows], minlength=len(texts))[text_indices])
    log_fractions = np.log(word_counts.clip(1, unit_count) / unit_count)
    return np.bincount(text_indices, log_fractions[word_indices], len(texts))[codes[rows]]


def _has_many_digits(values: np.ndarray) -> bool:
    mantissas = [f"{value:.6e}".partition("e")[0] for value in values[np.isfinite(values)]]
    digit_counts = [len(mantissa.strip("-0").replace(".", "")) for mantissa in mantissas]
    return bool(digit_counts and np.median(digit_counts) >= MIN_SIGNIFICANT_DIGITS)
