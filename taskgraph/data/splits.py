"""Divides a table's rows into folds. Seeds play no part, and a group is never on two sides."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from taskgraph.data.labels import Label
from taskgraph.data.randomness import create_rng
from taskgraph.data.stratification import stratified_group_split
from taskgraph.diagnostics import SpecError, make_error
from taskgraph.graph.options.data_options import MAX_FOLDS, DataOptions, Folds, Forward, Holdout, NoSplit, TestFile
from taskgraph.graph.plan import normalize_name
from taskgraph.runtime.memmap import spill_array
from taskgraph.tables.categories import count_distinct
from taskgraph.tables.table import Table

TRAIN, VALID, TEST = range(3)
SPLIT_NAMES = (
    dict.fromkeys(("train", "training"), TRAIN)
    | dict.fromkeys(("valid", "validation", "val", "dev"), VALID)
    | dict.fromkeys(("test", "testing"), TEST)
)
QUANTILE_STRATUM_COUNT = 5  # strata of a numeric goal
MAX_STRATUM_COUNT = 50  # further classes share strata, which bounds the time of a split
MIN_BLOCKS_PER_PERIOD = 4  # time blocks, so that each period's score has an interval


@dataclass(frozen=True, eq=False)
class Fold:
    """The row indices of one train/test split."""

    name: str
    training: np.ndarray  # validation rows included
    test: np.ndarray
    validation: np.ndarray  # empty unless the table names them, or the split is `forward`

    @classmethod
    def from_rows(cls, name: str, training: np.ndarray, test: np.ndarray, validation: np.ndarray) -> Self:
        """Build a fold whose indices are on disk if the table is."""
        return cls(name, spill_array(training), spill_array(test), spill_array(validation))


def read_predefined_split(table: Table, options: DataOptions, rows: np.ndarray) -> np.ndarray | None:
    """Return the part of each of `rows` if a column or a test file defines the split, and otherwise None."""
    if isinstance(options.split, Folds | Holdout) and options.split.column:
        return _read_split_column(table, options, rows)[1]
    return _get_file_parts(table, rows) if isinstance(options.split, TestFile) else None


def make_folds(
    table: Table,
    options: DataOptions,
    rows: np.ndarray,
    groups: np.ndarray,
    goal: Label | None,
    units: np.ndarray | None = None,
) -> list[Fold]:
    """Split `rows` as `options.split` says, keeping `groups` whole and stratifying by `goal`.

    `groups` and `units` have a code for each row of `table`. No split divides a unit, and each lies within a group.
    """
    split = options.split
    span = options.get_span("split")
    if isinstance(split, Forward):
        return _make_forward_folds(table, options, split, rows, groups, None if units is None else units[rows])
    if options.split_column:
        fold_names, parts = _read_split_column(table, options, rows)
    elif isinstance(split, Folds):
        fold_names = tuple(map(str, range(split.k)))
        parts = _split_at_random(options, rows, groups, goal, [1 / split.k] * split.k)
    elif isinstance(split, Holdout):
        fold_names = ()
        parts = TEST * _split_at_random(options, rows, groups, goal, [1 - split.share, split.share])
    else:
        fold_names = ()
        parts = _get_file_parts(table, rows)

    _check_groups_intact(table, options, rows, groups, parts)
    if fold_names:
        no_rows = np.empty(0, rows.dtype)
        return [
            Fold.from_rows(name, rows[parts != index], rows[parts == index], no_rows)
            for index, name in enumerate(fold_names)
        ]
    for part, part_name in (TRAIN, "training"), (TEST, "test"):
        if part not in parts and not isinstance(split, NoSplit):
            hint = "check the table, and `where` if there is one"
            raise make_error(f"the split leaves no {part_name} rows", span, hint)
    return [Fold.from_rows("0", rows[parts != TEST], rows[parts == TEST], rows[parts == VALID])]


def make_time_blocks(table: Table, split: Forward, rows: np.ndarray) -> np.ndarray:
    """Return a block code for each row of `table`. Neighbors in time are dependent, but long blocks are nearly not."""
    period_count = split.k + 1
    blocks_per_period = max(MIN_BLOCKS_PER_PERIOD, math.isqrt(len(rows)) // period_count)
    blocks = np.zeros(len(table), np.int64)
    blocks[rows] = _assign_periods(_rank_times(table, split, rows), period_count * blocks_per_period)
    return blocks


def _get_file_parts(table: Table, rows: np.ndarray) -> np.ndarray:
    return table.in_test_file[rows] * TEST + table.in_validation_file[rows] * VALID


def _read_split_column(table: Table, options: DataOptions, rows: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the fold names and each row's fold index or, for a holdout, no names and `TRAIN`, `VALID` or `TEST`."""
    span = options.get_span("split")
    column = table.resolve_name(options.split_column or "", span)
    categories = table.read_categories(column)
    table.check_no_missing(column, rows[categories.codes[rows] < 0], span)
    used_codes, parts = np.unique(categories.codes[rows], return_inverse=True)
    names = tuple(categories.names[code] for code in used_codes)
    if isinstance(options.split, Folds):
        if not 2 <= len(names) <= MAX_FOLDS:
            raise make_error(f'"{column}" names {len(names):,} folds', span, f"it must name from 2 to {MAX_FOLDS:,}")
        return names, parts
    for name in names:
        if normalize_name(name) not in SPLIT_NAMES:
            hint = f'its values must be train, valid or test; for cross-validation write folds("{column}")'
            raise make_error(f'"{column}" holds "{name}"', span, hint)
    return (), np.array([SPLIT_NAMES[normalize_name(name)] for name in names])[parts]


def _split_at_random(
    options: DataOptions, rows: np.ndarray, groups: np.ndarray, goal: Label | None, fractions: list[float]
) -> np.ndarray:
    """Return for each of `rows` the index of its part, where the parts have the sizes `fractions`."""
    group_count = count_distinct(groups[rows])
    if group_count < len(fractions):
        noun = "groups" if group_count < len(rows) else "rows"
        message = f"`{options.split}` needs at least {len(fractions)} {noun}, and there are {group_count}"
        raise make_error(message, options.get_span("split"), "use fewer folds, or a `group` with more values")
    strata = _compute_strata(goal, rows)
    return stratified_group_split(groups[rows], strata, np.array(fractions), create_rng("test rows"))


def _compute_strata(goal: Label | None, rows: np.ndarray) -> np.ndarray:
    """Return for each of `rows` its class or its quantile bin of `goal`, and -1 where it has no label."""
    if goal is None:
        return np.zeros(len(rows), np.int8)
    values = goal.values[rows, 0]
    is_blank = np.isnan(values)
    if (goal.classes and goal.rule != "median") or is_blank.all():
        strata = values % MAX_STRATUM_COUNT
    else:
        edges = np.quantile(values[~is_blank], np.arange(1, QUANTILE_STRATUM_COUNT) / QUANTILE_STRATUM_COUNT)
        strata = np.searchsorted(edges, values)
    return np.where(is_blank, -1, strata).astype(np.int8)


def _check_groups_intact(
    table: Table, options: DataOptions, rows: np.ndarray, groups: np.ndarray, parts: np.ndarray
) -> None:
    """Raise a `SpecError` if the `rows` of one of `groups` are in two of `parts`."""
    span = options.get_span("split")
    last_parts = np.zeros(groups.max() + 1, int)
    last_parts[groups[rows]] = parts
    crossing_rows = rows[last_parts[groups[rows]] != parts]
    if len(crossing_rows):
        row = crossing_rows[0]
        group_name = table.read_keys(table.resolve_name(options.group or "", span)).iloc[row]
        last_row = rows[groups[rows] == groups[row]][-1]
        locations = f"{table.describe_row(row)} and {table.describe_row(last_row)}"
        message = f'the group "{group_name}" is on two sides of the split (see {locations})'
        raise make_error(message, span, "keep each group's rows together, or let folds(5) split them")


def _make_forward_folds(
    table: Table, options: DataOptions, split: Forward, rows: np.ndarray, groups: np.ndarray, units: np.ndarray | None
) -> list[Fold]:
    """Cut `rows` into k + 1 periods of about equal size, and test each later one after training on those before.

    A group's rows count only on its latest side. `units` has a code for each of `rows`: a unit belongs to the period
    of its first row, and is trained on once it has ended.
    """
    start_times = end_times = _rank_times(table, split, rows)
    if units is not None:
        times_by_unit = pd.Series(start_times).groupby(units)
        start_times = times_by_unit.transform("min").to_numpy()
        end_times = times_by_unit.transform("max").to_numpy()
    periods = _assign_periods(start_times, split.k + 1)
    if count_distinct(periods) <= split.k or count_distinct(start_times[periods == 0]) < 2:
        subject = f'"{split.column}"' if split.column else table.name
        message = f"{subject} has too few different times for `{split}`: {start_times.max() + 1}"
        raise make_error(message, split.get_span(), "use fewer periods, or a finer column of times")

    folds = []
    for period in range(1, split.k + 1):
        test = rows[periods == period]
        is_earlier = (end_times < start_times[periods == period].min()) & ~np.isin(groups[rows], groups[test])
        training = validation = rows[is_earlier]
        if is_earlier.any():
            times = start_times[is_earlier]
            validation_start = np.quantile(times, 1 - options.validation, method="higher")
            is_validation = times >= max(validation_start, times.min() + 1)
            validation = training[is_validation]
            training = training[is_validation | ~np.isin(groups[training], groups[validation])]
        if not 0 < len(validation) < len(training):
            raise _make_empty_period_error(options, split, period, has_units=units is not None)
        folds.append(Fold.from_rows(str(period - 1), training, test, validation))
    return folds


def _make_empty_period_error(options: DataOptions, split: Forward, period: int, *, has_units: bool) -> SpecError:
    """Return the error for a test `period` that lacks training or validation rows before it."""
    if has_units:
        hint = "no split cuts a unit: use units that end sooner, or test on other units with folds(5)"
        return make_error(f"too few units end before period {period} of `{split}` begins", split.get_span(), hint)
    message = f'no "{options.group}" is left to learn from: a group that is tested or validated on is not trained on'
    return make_error(message, options.get_span("group"), "to predict the same groups' later rows, leave `group` out")


def _rank_times(table: Table, split: Forward, rows: np.ndarray) -> np.ndarray:
    """Return the rank of each of `rows` among the distinct times, or in the file if `split` names no column."""
    if split.column is None:
        return np.arange(len(rows))
    times = table.read_times(split.column, split.get_span())[rows]
    table.check_no_missing(split.column, rows[~np.isfinite(times)], split.get_span())
    return np.unique(times, return_inverse=True)[1]


def _assign_periods(time_ranks: np.ndarray, period_count: int) -> np.ndarray:
    """Return the period of each of `time_ranks`. Periods have about equal sizes, and equal times share one."""
    sizes = np.bincount(time_ranks)
    return ((2 * sizes.cumsum() - sizes) * period_count // (2 * len(time_ranks)))[time_ranks]
