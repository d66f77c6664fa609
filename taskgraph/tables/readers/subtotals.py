"""Finds the rows of a table that hold the sums or means of a block of rows directly above or below them.

Only arithmetic decides, so the language of a row's caption does not matter. Evidence is measured in nats, as the
negative log of the probability that unrelated numbers would agree as closely.
"""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pandas as pd

from taskgraph.tables.columns import Column, cast_to_floats
from taskgraph.tables.raw_table import RawTable, is_empty

MAX_SEARCHED_COLUMNS = 40
MAX_COMPARED_COLUMNS = 8
MAX_BLOCK_ROWS = 10_000  # bounds the cost for a table without subtotals
SHORT_BLOCK_ROWS = 128  # the longest block that is found wherever it starts
START_COUNT = 32  # rows that are tried together as the start of a short block
MAX_SKIPPED_ROWS = 3  # other summaries between a subtotal and the next block
MAX_PASSES = 4  # one for each level of nesting, or for each statistic of a block
MAX_DECIMALS = 6
MAX_MAGNITUDE = 1e100  # larger values could overflow when they are squared
MISMATCH_PENALTY = 1.5  # nats for each column that does not add up, such as a ratio
MIN_LINK_EVIDENCE = 2.0  # nats, net of the number of rows tried, for a block that follows another
MIN_TOTAL_EVIDENCE = 16.0  # nats, net, for all blocks together, beyond `MIN_LINK_EVIDENCE` for each
MIN_EVIDENT_ROWS = 4  # a shorter block is no evidence: in any linear sequence from 0, rows 1 and 2 add up to row 3


@dataclass(frozen=True)
class _SubtotalMatch:
    """A subtotal row, and the evidence in nats that it adds to its chain."""

    row: int
    evidence: float


def find_subtotals(table: RawTable) -> np.ndarray:
    """Return the sorted indices of the rows of `table` that summarize an adjacent block of rows."""
    rows = np.arange(len(table))
    is_subtotal = np.zeros(len(table), bool)
    searched_columns = [column for column in table.columns[:MAX_SEARCHED_COLUMNS] if not column.deferred_error]
    columns = list(islice(filter(_is_numeric, searched_columns), MAX_COMPARED_COLUMNS))
    if len(table) <= 2 * MAX_SKIPPED_ROWS or not columns or not any(map(_may_mark_rows, searched_columns)):
        return rows[is_subtotal]
    for _ in range(MAX_PASSES):
        remaining = rows[~is_subtotal]
        below = _find_chain(columns, remaining)
        above = _find_chain(columns, remaining[::-1])
        subtotals = max(below, above, key=len)
        if not len(subtotals):
            break
        is_subtotal[subtotals] = True
    return rows[is_subtotal]


def _may_mark_rows(column: Column) -> bool:
    """Return whether `column` has captions or blanks, without which no reader could recognize a subtotal."""
    if isinstance(column.content, tuple):  # floats that are still in a Parquet file
        return False
    head = replace(column, content=column.array.slice(0, MAX_BLOCK_ROWS))
    return len(head.distinct[0]) > 1 if head.is_text else bool(is_empty(head.array).any())


def _is_numeric(column: Column) -> bool:
    """Return whether `column` holds numbers, perhaps with a few captions among them."""
    if column.is_nominal:
        return False
    if not column.is_text:
        return True
    head = replace(column, content=column.array.slice(0, SHORT_BLOCK_ROWS))
    return bool(np.isfinite(head.parsed_numbers.values).sum() > 2 * head.parsed_numbers.is_text.sum())


def read_row_values(column: Column, rows: np.ndarray) -> np.ndarray:
    """Return the `rows` of `column` as float64, with NaN for blanks and words. Only their range is parsed."""
    first_row = rows.min()
    part = replace(column, content=column.array.slice(first_row, rows.max() - first_row + 1))
    values = part.parsed_numbers.values[part.distinct[1]] if part.is_text else cast_to_floats(part.array)
    return values[rows - first_row].astype(np.float64)


def _read_varying_columns(columns: list[Column], rows: np.ndarray) -> np.ndarray:
    """Return a (row, column) matrix of those `columns` that vary in `rows`."""
    kept_values: list[np.ndarray] = []
    for column in columns:
        values = read_row_values(column, rows)
        values[~(np.abs(values) < MAX_MAGNITUDE)] = np.nan
        if np.fmin.reduce(values) < np.fmax.reduce(values):
            kept_values.append(values)
    return np.reshape(kept_values, (len(kept_values), len(rows))).T


def _find_chain(columns: list[Column], rows: np.ndarray) -> np.ndarray:
    """Return those of `rows` that summarize the block that precedes them in the order of `rows`."""
    matches: list[_SubtotalMatch] = []
    for row_count in dict.fromkeys((min(MAX_BLOCK_ROWS, len(rows)), len(rows))):
        values = _read_varying_columns(columns, rows[:row_count])
        matches = _BlockSearch(values).find_matches() if values.size else []
        if not matches:
            break
    return rows[[match.row for match in matches]]


class _BlockSearch:
    """Follows a chain of blocks through `values`: each block starts after the subtotal of the previous one."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        # A subtotal may be written with more decimals than the rest of its column, or with fewer.
        cell_resolutions = _infer_resolutions(values)
        self.column_resolutions = np.nanmedian(cell_resolutions, 0)
        self.fine_resolutions = np.fmin(cell_resolutions, self.column_resolutions)
        self.coarse_resolutions = np.fmax(cell_resolutions, self.column_resolutions)
        self.residual_scales = _estimate_residual_scales(values)
        self.tie_fractions = np.column_stack([_compute_tie_fractions(column) for column in values.T])

    def find_matches(self) -> list[_SubtotalMatch]:
        """Return every subtotal, or none if all of them together could be chance."""
        matches: list[_SubtotalMatch] = []
        total_evidence = 0.0
        start = 0
        while start < len(self.values):
            is_established = total_evidence >= MIN_TOTAL_EVIDENCE
            if is_established and self._repeats_row(start):
                match: _SubtotalMatch | None = _SubtotalMatch(start + 1, 0)
            else:
                match = self._find_next(start) or self._find_after_gap(start, is_established)
            if match is None:
                break
            matches.append(match)
            total_evidence += match.evidence
            start = match.row + 1
        return matches if total_evidence >= MIN_TOTAL_EVIDENCE else []

    def _repeats_row(self, start: int) -> bool:
        """Return whether the row after `start` equals it, as the subtotal of a block of one row does."""
        pair = self.values[start : start + 2]
        if len(pair) < 2:
            return False
        is_equal = (pair[0] == pair[1]) & (self.tie_fractions[start] < 0.05)
        return bool(is_equal.sum() >= max(2, np.isfinite(pair[1]).sum() / 2))

    def _find_next(self, start: int) -> _SubtotalMatch | None:
        """Find the subtotal of a block of any length that begins at `start`, or after a few other summaries."""
        for row_count in (SHORT_BLOCK_ROWS, 8 * SHORT_BLOCK_ROWS, MAX_BLOCK_ROWS):
            if match := self._match_blocks(start, MAX_SKIPPED_ROWS + 1, row_count, MIN_LINK_EVIDENCE):
                return match
            if start + row_count >= len(self.values):
                break
        return None

    def _find_after_gap(self, start: int, is_established: bool) -> _SubtotalMatch | None:
        """Find the subtotal of a short block that begins after `start`, past rows that have no correct subtotal."""
        stop = len(self.values) if is_established else start + 1
        for first_row in range(start, min(stop, start + MAX_BLOCK_ROWS), START_COUNT):
            if match := self._match_blocks(first_row, START_COUNT, SHORT_BLOCK_ROWS, MIN_TOTAL_EVIDENCE / 2):
                return match
        return None

    def _match_blocks(self, start: int, start_count: int, row_count: int, min_evidence: float) -> _SubtotalMatch | None:
        """Return the first of `row_count` rows that summarizes a block from one of `start_count` rows at `start`."""
        values = self.values[start : start + row_count]
        is_known = np.isfinite(values)
        addends = np.where(is_known, values, 0)
        terms = np.stack([is_known, addends != 0, addends, addends**2])
        prefix_sums = terms.cumsum(1) - terms
        start_count = min(start_count, len(values))

        # Axes are (block start, subtotal row, column). Few pairs agree even loosely, so only those are scored.
        counts = np.maximum(prefix_sums[0] - prefix_sums[0, :start_count, None], 1)
        sums = prefix_sums[2] - prefix_sums[2, :start_count, None]
        tolerances = self.coarse_resolutions[start : start + row_count] + 1e-6 * np.abs(values)
        is_near = np.abs(values - sums) <= tolerances + self.column_resolutions * np.sqrt(counts)
        is_near |= np.abs(values - sums / counts) <= tolerances
        is_near &= counts > 1
        offsets, rows = np.nonzero(is_near.sum(2) >= np.maximum(is_known.sum(1) / 3, 1))

        block_terms = prefix_sums[:, rows] - prefix_sums[:, offsets]
        evidence = self._compute_evidence(start + rows, block_terms)
        evidence -= np.log((rows - offsets) * (1 + offsets))
        accepted = np.flatnonzero(evidence >= min_evidence)
        if not len(accepted):
            return None
        # A weak match just before a much stronger one is chance within that block.
        is_competitive = evidence[accepted] >= min(evidence.max() / 2, MIN_TOTAL_EVIDENCE / 2)
        accepted = accepted[is_competitive]
        best = accepted[np.lexsort((-evidence[accepted], rows[accepted]))[0]]
        is_evident = rows[best] - offsets[best] >= MIN_EVIDENT_ROWS
        net_evidence = float(evidence[best] - MIN_LINK_EVIDENCE) if is_evident else 0.0
        return _SubtotalMatch(int(start + rows[best]), net_evidence)

    def _compute_evidence(self, rows: np.ndarray, block_terms: np.ndarray) -> np.ndarray:
        """Return the evidence that each of `rows` summarizes its block.

        `block_terms` has shape (4, row, column): the count of values, of nonzero values, their sum and their sum of
        squares. Each column may be a sum or a mean.
        """
        counts, nonzero_counts, sums, squares = block_terms
        values = self.values[rows]
        means = sums / counts.clip(1)
        deviations = np.sqrt((squares / counts.clip(1) - means**2).clip(0))
        fine_tolerances = self.fine_resolutions[rows] / 2 + 1e-7 * np.abs(values)
        coarse_tolerances = self.coarse_resolutions[rows] / 2 + 1e-7 * np.abs(values)

        def compute_scores(expected: np.ndarray, spread: np.ndarray, rounding: np.ndarray) -> np.ndarray:
            errors = np.abs(values - expected)
            tolerances = np.where(errors <= fine_tolerances, fine_tolerances, coarse_tolerances + rounding)
            spread = spread * self.residual_scales
            probabilities = np.maximum(tolerances / np.maximum(spread, tolerances), self.tie_fractions[rows])
            return np.where((errors <= tolerances) & (nonzero_counts > 1), -np.log(probabilities), 0)

        # Cells that were rounded after they were summed differ from their sum by about this much.
        rounding = self.column_resolutions * np.sqrt(counts) * 0.9
        scores = compute_scores(sums, np.maximum(deviations, np.abs(sums - means)), rounding)
        best_scores = np.maximum(scores, compute_scores(means, deviations, self.column_resolutions / 2))
        # One cell alone is often near the mean of its block, so a mean needs a second column that agrees.
        scores = np.where((best_scores > 1).sum(1, keepdims=True) > 1, best_scores, scores)
        return scores.sum(1) - MISMATCH_PENALTY * (np.isfinite(values) & (scores == 0)).sum(1)


def _infer_resolutions(values: np.ndarray) -> np.ndarray:
    """Return the unit of the last decimal place of each of `values`, such as 0.01 for 3.25."""
    resolutions = np.full(values.shape, 10.0**-MAX_DECIMALS)
    for decimals in reversed(range(MAX_DECIMALS)):
        resolutions[np.abs(values.round(decimals) - values) < 10.0**-MAX_DECIMALS / 2] = 10.0**-decimals
    return np.where(np.isfinite(values), resolutions, np.nan)


def _estimate_residual_scales(values: np.ndarray) -> np.ndarray:
    """Return the fraction of each column's spread that no earlier column explains, so that copies add no evidence."""
    correlations = pd.DataFrame(values[: 8 * SHORT_BLOCK_ROWS]).corr("spearman").fillna(0).to_numpy()
    return np.sqrt((1 - np.tril(correlations**2, -1).max(1)).clip(0))


def _compute_tie_fractions(values: np.ndarray) -> np.ndarray:
    """Return, for each of `values`, the fraction of the other values that equal it."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts[inverse] - 1) / len(values)
