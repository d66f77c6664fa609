"""Selects the groups of rows that no split may separate, from the spec and from the leak detectors."""

from collections.abc import Sequence

import numpy as np

from taskgraph.data.detection.grouping import GroupDetector, Grouping
from taskgraph.data.detection.series import check_series
from taskgraph.data.detection.sparse_keys import check_sparse_keys
from taskgraph.data.group_checks import check_grouping
from taskgraph.data.input_inventory import InputInventory
from taskgraph.data.key_codes import encode_keys
from taskgraph.data.labels import Label
from taskgraph.data.splits import read_predefined_split
from taskgraph.data.unit_reader import UnitReader
from taskgraph.data.units import merge_codes
from taskgraph.graph.options.data_options import NO_GROUP, DataOptions, Folds, Forward, Holdout
from taskgraph.graph.plan import Plan
from taskgraph.runtime.memmap import spill_array
from taskgraph.tables.categories import count_distinct
from taskgraph.tables.column_names import PatternSet
from taskgraph.tables.table import Table


def choose_groups(
    table: Table,
    plan: Plan,
    rows: np.ndarray,
    inputs: InputInventory,
    labels: Sequence[Label],
    reserved: set[str],
    unit_reader: UnitReader | None = None,
) -> Grouping:
    """Return the groups of `rows` under `plan`. The first of `labels` is the goal, and `reserved` columns are no keys.

    Raise a `SpecError` where the data has a leak, or leaves a choice that only the user can make.
    """
    options = plan.data.options
    parts = read_predefined_split(table, options, rows)
    if unit_reader and parts is not None:
        unit_reader.require_single_split(parts)
    named_groups = _read_named_groups(table, options, rows, unit_reader)
    if options.group == NO_GROUP or isinstance(options.split, Forward) or not labels:
        if named_groups is not None:
            return Grouping(named_groups)
        return Grouping(_align_to_units(np.arange(len(table)), unit_reader))

    reserved_patterns = PatternSet(reserved)
    excluded = {name for name in table.columns if name in reserved_patterns}
    excluded |= inputs.named | (inputs.excluded.keys() - inputs.columns.keys())
    if options.group:
        excluded.discard(table.resolve_name(options.group, None))
    is_shuffled = parts is None and isinstance(options.split, Folds | Holdout)
    units = merge_codes([np.arange(len(table)), *unit_reader.units.codes.values()]) if unit_reader else None
    fold_count = options.split.k if is_shuffled and isinstance(options.split, Folds) else 2
    detector = GroupDetector(table, rows, inputs.columns, labels, excluded, units, parts, named_groups, fold_count)
    grouping = detector.detect_groups()
    grouping.groups = spill_array(grouping.groups)
    if is_shuffled:
        check_sparse_keys(table, inputs.columns, labels, grouping.groups, plan.data.span)
        if not check_series(table, plan.data, rows, inputs.columns, labels, grouping.groups):
            detector.add_runs(grouping)
        check_grouping(grouping, table, plan.data, is_predefined=False)
    elif parts is not None:
        sides = np.zeros(len(table), np.int64)
        sides[rows] = parts
        check_sparse_keys(table, inputs.columns, labels, sides, plan.data.span)
        check_grouping(grouping, table, plan.data, is_predefined=True)
    return grouping


def describe_grouping(grouping: Grouping, rows: np.ndarray) -> list[str]:
    """Return a note that says which of `rows` the detected `grouping` keeps together, if any."""
    criteria = [f"rows with one value of {key.source.describe()}" for key in grouping.keys]
    if grouping.duplicate_count:
        criteria.append(f"rows with the same or nearly the same inputs ({grouping.duplicate_count:,} repeat another)")
    if grouping.has_runs:
        criteria.append("consecutive rows that are alike and share their label")
    group_count = count_distinct(grouping.groups[rows])
    if not criteria or group_count == len(rows):
        return []
    return [f"group = auto keeps together {' and '.join(dict.fromkeys(criteria))}, which makes {group_count:,} groups"]


def _read_named_groups(
    table: Table, options: DataOptions, rows: np.ndarray, unit_reader: UnitReader | None
) -> np.ndarray | None:
    """Return a code for each row's value of the column `options.group`, or None if it names no column."""
    if not options.group:
        return None
    span = options.get_span("group")
    codes = encode_keys(table.get_column(options.group, span))
    table.check_no_missing(options.group, rows[codes[rows] < 0], span)
    return _align_to_units(codes.clip(0), unit_reader)


def _align_to_units(groups: np.ndarray, unit_reader: UnitReader | None) -> np.ndarray:
    return spill_array(unit_reader.align_groups_to_units(groups) if unit_reader else groups)
