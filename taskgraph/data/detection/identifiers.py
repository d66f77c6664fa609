"""Recognizes a column that identifies the rows. It leaks the label if they were sorted or collected by class."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from taskgraph.data.detection.column_hints import (
    ENTITY_NAME,
    ID_NAME,
    TIME_NAME,
    is_unix_time,
    read_comparable_values,
    split_column_name,
)
from taskgraph.tables.categories import sort_distinct
from taskgraph.tables.columns import Column
from taskgraph.tables.dates import is_date_column

MIN_ROW_COUNT = 20  # with fewer, any column may be distinct by chance
MIN_NAMED_DISTINCT_FRACTION = 0.9  # of the filled cells, in a column that is named like an id
MIN_DISTINCT_FRACTION = 0.97  # of the filled cells, in any other column
MIN_EXPECTED_TIES = 6  # that measurements of the same density would have; having none then has a chance of 0.25%
DENSITY_WINDOW = 10  # neighboring values
MIN_CODE_DIGITS = 6
MIN_Z_SCORE = 3.5  # of a rank correlation with the goal
SAMPLE_SIZE = 5000  # rows


def has_identifier_name(name: str) -> bool:
    """Return whether the column `name` suggests an id."""
    return bool(ID_NAME.fullmatch(split_column_name(name)) or ENTITY_NAME.fullmatch(split_column_name(name)))


def is_row_identifier(column: Column, goal: Column | None) -> bool:
    """Return whether `column` has its own name or serial number in nearly every row.

    Distinct whole numbers may also be amounts. The `goal` decides where their spacing does not.
    """
    if column.deferred_error or TIME_NAME.fullmatch(split_column_name(column.name)):
        return False
    if isinstance(column.content, tuple) and not has_identifier_name(column.name):
        return False  # floats that are still in a Parquet file are slow to read one by one
    values, is_numeric = read_comparable_values(column, slice(None))
    filled_values = values[np.isfinite(values)]
    if len(filled_values) < max(MIN_ROW_COUNT, len(values) / 2) or (filled_values[:SAMPLE_SIZE] % 1).any():
        return False
    distinct_values = sort_distinct(filled_values)
    distinct_fraction = len(distinct_values) / len(filled_values)
    if has_identifier_name(column.name):
        return distinct_fraction > MIN_NAMED_DISTINCT_FRACTION
    if distinct_fraction < MIN_DISTINCT_FRACTION:
        return False
    if not is_numeric:
        has_spaces = pc.match_substring(column.distinct[0], " ")
        return bool(pc.mean(has_spaces).as_py() < 0.5) and not is_date_column(column)
    if is_unix_time(distinct_values):
        return False
    tie_count = len(filled_values) - len(distinct_values)
    if _estimate_tie_count(distinct_values) >= MIN_EXPECTED_TIES + 4 * tie_count:
        return True
    increments = np.diff(filled_values)
    is_sorted = bool((increments > 0).all() or (increments < 0).all())
    digit_counts = np.floor(np.log10(distinct_values[[0, -1]].clip(1))) + 1
    is_code = digit_counts.min() == digit_counts.max() >= MIN_CODE_DIGITS
    return (is_sorted or is_code) and (goal is None or not _is_predictor(values, goal, is_sorted))


def _estimate_tie_count(distinct_values: np.ndarray) -> float:
    """Return how many ties independent draws would have, at the local density of the sorted `distinct_values`."""
    intervals = np.diff(distinct_values)
    step = np.gcd.reduce(intervals.clip(max=2**62).astype(np.int64))
    spans = distinct_values[DENSITY_WINDOW:] - distinct_values[:-DENSITY_WINDOW]
    return float(np.sum((DENSITY_WINDOW - 1) * max(step, 1) / spans) / 2)


def _is_predictor(values: np.ndarray, goal: Column, is_sorted: bool) -> bool:
    """Return whether `values` are related to `goal` by more than the order of a table that is sorted by `goal`."""
    rows = np.arange(0, len(values), len(values) // SAMPLE_SIZE + 1)
    pairs = pd.DataFrame({"value": values[rows], "goal": read_comparable_values(goal, rows)[0]}).dropna()
    run_count = np.count_nonzero(np.diff(pairs["goal"])) + 1
    is_ranked = pairs["goal"].is_monotonic_increasing or pairs["goal"].is_monotonic_decreasing
    if is_sorted and (is_ranked or run_count == pairs["goal"].nunique() < len(pairs) / 2):
        return False
    return bool(abs(pairs.corr("spearman").to_numpy()[0, 1]) * np.sqrt(len(pairs)) > MIN_Z_SCORE)
