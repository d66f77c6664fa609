"""Count the numbers of new rows that are far from those in training, as after a change of unit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from taskgraph.features.blocks import BlockLayout, State
from taskgraph.features.profiles import BlockProfile, NumberRange
from taskgraph.inference.drift.drift_counts import (
    MAJORITY_FRACTION,
    MIN_SUSPECT_COUNT,
    CountsByColumn,
    DriftCounts,
    DriftKind,
)
from taskgraph.tables.column_names import PatternSet
from taskgraph.tables.table import Table

MIN_DRIFT_Z_SCORE = 5  # standard deviations from the center beyond which a number has drifted
MAX_TAIL_Z_SCORE = 10  # up to here, a few drifted numbers are an ordinary long tail
MIN_UNIT_RATIO = 20  # a larger unit, such as thousands, makes numbers this many times smaller than the center
NEARLY_ALL_FRACTION = 0.9  # of a column's numbers
MAX_TIME_GROWTH = 0.25  # years, Unix seconds and 20240131 grow by far less than this fraction, a change of unit by more
MAX_COUNTER_Z_SCORE = 100  # standard deviations by which a counter, such as days since a start, may have advanced


class _Scaling(NamedTuple):
    """The fitted scaling of one column, combined over the members."""

    center: float
    scale: float  # the inverse standard deviation, or zero for a constant, which no net reads
    lower_outlier_bound: float
    upper_outlier_bound: float
    minimum: float
    maximum: float


def count_drifted_numbers(
    table: Table,
    layout: BlockLayout,
    values: np.ndarray,
    states: Sequence[State],
    profile: BlockProfile | None,
    key_columns: PatternSet,
) -> CountsByColumn:
    """Count the drifted numbers in each column of the block `values`, given the members' fitted `states`."""
    scalings = map(
        _Scaling,
        np.median([state["center"] for state in states], 0).tolist(),
        np.min([state["scale"] for state in states], 0).tolist(),
        np.median([state["low"] for state in states], 0),
        np.median([state["high"] for state in states], 0),
        np.min([state["lowest"] for state in states], 0),
        np.max([state["highest"] for state in states], 0),
        strict=True,
    )
    by_column: CountsByColumn = {}
    for index, (name, scaling) in enumerate(zip(layout.columns, scalings, strict=False)):
        is_key = name in key_columns
        value_range = profile.ranges.get(name) if profile and not is_key else None
        by_column[DriftKind.NUMBER, name] = _count_column(table, values[:, index], scaling, value_range, is_key)
    return by_column


def _count_column(
    table: Table, column: np.ndarray, scaling: _Scaling, value_range: NumberRange | None, is_key: bool
) -> DriftCounts:
    """Count the drifted numbers in `column`. A key, which groups, splits or orders the rows, may grow freely."""
    rows = np.flatnonzero(np.isfinite(column))
    values = column[rows].astype(np.float64)
    is_invalid = value_range.find_implausible(values) if value_range else np.zeros(len(values), bool)
    # Training had sentinel codes such as -999 too, though only as a minority.
    is_sentinel = (values < scaling.lower_outlier_bound) | (values > scaling.upper_outlier_bound)
    is_all_sentinels = is_sentinel.sum() > NEARLY_ALL_FRACTION * len(values)
    if not is_all_sentinels:
        is_counted = ~is_sentinel | is_invalid
        rows, values, is_invalid = rows[is_counted], values[is_counted], is_invalid[is_counted]
    z_scores = (values - scaling.center) * scaling.scale
    is_drifted = _find_drifted(values, z_scores, scaling, value_range) | is_invalid
    is_only_tail = bool(np.abs(z_scores).max(initial=0) <= MAX_TAIL_Z_SCORE and not is_invalid.any())
    counts = DriftCounts(
        len(values), int(is_drifted.sum()), is_only_tail=is_only_tail, invalid_count=int(is_invalid.sum())
    )
    if not counts.drifted_count:
        return counts

    is_later_time = (z_scores > 0) & ((values < scaling.center * (1 + MAX_TIME_GROWTH)) | is_key)
    is_counter = (z_scores > -MIN_DRIFT_Z_SCORE) & (z_scores < MAX_COUNTER_Z_SCORE) & (np.diff(values) >= 0).all()
    suspect_values = values[is_drifted & ~is_later_time & ~is_counter]
    counts.suspect_count = len(suspect_values)
    if value_range:
        training = f"(training had {value_range.minimum:.6g} to {value_range.maximum:.6g})"
        if not is_all_sentinels:
            counts.repeated_count = len(suspect_values) - len(np.unique(suspect_values))
    else:
        training = f"(training had about {scaling.center:.6g} ± {1 / scaling.scale:.3g})"
    counts.example = f"such as {values[is_drifted][0]:.6g} {training}"
    if counts.invalid_count:
        first = is_invalid.argmax()
        counts.invalid_example = f"such as {values[first]:.6g} at {table.describe_row(rows[first])} {training}"
    return counts


def _find_drifted(
    values: np.ndarray, z_scores: np.ndarray, scaling: _Scaling, value_range: NumberRange | None
) -> np.ndarray:
    """Return a mask of the `values` that are far from the center, or that are all far smaller than it."""
    is_drifted = np.abs(z_scores) > MIN_DRIFT_Z_SCORE
    if is_drifted.sum() <= MAJORITY_FRACTION * len(values):  # a long tail is normal as far as it went in training
        is_drifted &= (values < scaling.minimum) | (values > scaling.maximum)
    elif value_range:
        is_drifted &= value_range.find_unseen(values)
    if 0 <= scaling.center <= 1:  # the ones of a rare flag have a large z-score
        is_drifted &= (values != 0) & (values != 1)
    if abs(scaling.center) * scaling.scale > 1:
        ratios = values / scaling.center
        is_small = (ratios > 0) & (ratios < 1 / MIN_UNIT_RATIO)
        if is_small.sum() >= max(MIN_SUSPECT_COUNT, NEARLY_ALL_FRACTION * np.count_nonzero(values)):  # a few are normal
            is_drifted |= is_small
    return is_drifted
