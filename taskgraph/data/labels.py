"""A task's label as classes or values, the same for every fold."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from taskgraph.diagnostics import MAX_MESSAGE_LENGTH, Span, make_error
from taskgraph.graph.options.level_options import ROW_LEVEL, Level
from taskgraph.graph.options.node_options import UNLABELLED, CutPoints
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.plan import Task
from taskgraph.graph.registry import get_loss
from taskgraph.runtime.memmap import allocate_array, spill_array
from taskgraph.tables.categories import CategoryLookup, find_similar_names, sort_distinct
from taskgraph.tables.column_names import normalize_whitespace
from taskgraph.tables.columns import Column, RowLocations
from taskgraph.tables.table import Categorical, Table

MAX_CLASSES = 2000
MAX_TYPO_RATIO = 0.1  # a class with fewer rows than this, for each row of a similar name, may be a typo of it


@dataclass(frozen=True)
class Label:
    """The label columns of a task, for every row of the table."""

    columns: tuple[str, ...]
    classes: tuple[str, ...]  # empty for a numeric label
    rule: str  # the task's `classes` option, as it was written
    # (row, column): a class index or a value, and NaN for no label. Under `median`, the values to be cut.
    values: np.ndarray = field(repr=False, compare=False)
    weights: np.ndarray | None = field(default=None, repr=False, compare=False)  # of each row, if they are not equal
    level: Level = ROW_LEVEL  # a unit's label is on its first row alone
    context: Level = ROW_LEVEL  # the units that a pointer picks within

    @cached_property
    def is_present(self) -> np.ndarray:
        """A mask of the rows that have a label in any column."""
        return ~np.isnan(self.values).all(1)

    def get_weights(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the weights of `rows`, or None if all are equal."""
        return None if self.weights is None else self.weights[rows]

    def get_fold_values(self, training_rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return `values`, cut at the median of the `groups` of `training_rows` if the rule is `median`."""
        if self.rule != "median":
            return self.values
        is_high = self.values > self.compute_medians(training_rows, groups)
        return np.where(np.isnan(self.values), np.nan, is_high)

    def compute_medians(self, training_rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return for each column the median of the means of the `groups` of `training_rows`."""
        medians = []
        for column in self.values.T:
            rows = training_rows[~np.isnan(column[training_rows])]
            _, first_indices, group_codes = np.unique(groups[rows], return_index=True, return_inverse=True)
            # Averaging offsets from a group's first value keeps a repeated score exact, so that ties hold.
            first_values = column[rows[first_indices]]
            offsets = column[rows] - first_values[group_codes]
            means = first_values + np.bincount(group_codes, offsets) / np.bincount(group_codes)
            medians.append(np.median(means) if len(rows) else np.nan)
        return np.array(medians)


def read_label(table: Table, task: Task, rows: np.ndarray, key_columns: Collection[str]) -> Label:
    """Read the label of `task` at `rows`, with NaN in all other rows. A wildcard leaves out the `key_columns`."""
    options = task.options
    rule = options.classes
    span = options.get_span("label")
    loss = get_loss(options.loss)
    columns = tuple(table.match_columns(task.label, span, key_columns))
    classes: tuple[str, ...] = ()
    if rule is not None and not isinstance(rule, tuple):
        values = _read_numbers(table, columns, rows, span)
        classes, values = cut_into_classes(values, rule) if isinstance(rule, CutPoints) else (("low", "high"), values)
    elif rule is None and all(table.infer_type(column, span) == "numbers" for column in columns):
        values = _read_numbers(table, columns, rows, span)
        if loss.target_kind == "classes" or _is_binary_or_constant(values):
            classes, values = _read_classes(table, task, columns, rows)
    else:
        classes, values = _read_classes(table, task, columns, rows)
        if loss.is_ordered and not rule and len(classes) > 2:
            message = f"`{loss.name}` needs to know the order of the classes of `{task.name}`"
            hint = f"list them in order: classes = {format_spec_value(classes, bare=True)}"
            raise make_error(message, options.get_span("loss"), hint)

    is_blank = np.isnan(values).all()
    if is_blank or np.nanmin(values) == np.nanmax(values):
        message = f'the label "{task.label}" has {"no value" if is_blank else "only one value"}'
        hint = "check the column and `classes`; a blank means no label, so write 0 or no where that is meant"
        raise make_error(message, options.get_span("classes") if rule else span, hint)
    if options.balance != "none" and not classes:
        message = f"`balance` needs classes, and `{task.name}` predicts a value"
        raise make_error(message, options.get_span("balance"), "give the task `classes`, or remove `balance`")
    return Label(columns, classes, str(rule or ""), values)


def cut_into_classes(values: np.ndarray, cuts: CutPoints) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the class names of `cuts`, and the class index of each of `values`, with NaN where it has none."""
    classes = tuple(name for name in dict.fromkeys(cuts.names) if name != UNLABELLED)
    class_indices = np.array([np.nan if name == UNLABELLED else classes.index(name) for name in cuts.names])
    bins = np.searchsorted(cuts.edges, values, "right")
    return classes, spill_array(np.where(np.isnan(values), np.nan, class_indices[bins]))


def _allocate_blanks(row_count: int, column_count: int) -> np.ndarray:
    values = allocate_array((row_count, column_count))
    values.fill(np.nan)
    return values


def _is_binary_or_constant(values: np.ndarray) -> bool:
    """Return whether all the columns of `values` together have at most two distinct values besides NaN."""
    distinct: set[float] = set()
    for column in values.T:
        distinct.update(sort_distinct(column[~np.isnan(column)])[:3])
    return len(distinct) <= 2


def _read_numbers(table: Table, columns: tuple[str, ...], rows: np.ndarray, span: Span | None) -> np.ndarray:
    """Return `columns` as float64 with NaN outside `rows`. Raise a `SpecError` at `span` for an infinite value."""
    values = table.read_numbers(list(columns), span, np.float64)
    is_unused = np.ones(len(table), bool)
    is_unused[rows] = False
    values[is_unused] = np.nan
    infinite_cells = np.argwhere(np.isinf(values))
    if len(infinite_cells):
        row, column = infinite_cells[0]
        message = f'the label "{columns[column]}" is infinite at {table.describe_row(row)}'
        raise make_error(message, span, "leave the cell blank")
    return values


def _read_classes(
    table: Table, task: Task, names: tuple[str, ...], rows: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the classes of the columns `names`, and their indices as (row, column) with NaN outside `rows`."""
    columns = [table.get_column(name) for name in names]
    if isinstance(task.options.classes, tuple) and task.options.classes:
        classes, codes = _read_declared_classes(columns, rows, task.options.classes, task)
    else:
        name = names[0] if len(names) == 1 else task.label
        categories = table.read_categories(_concatenate_columns(columns, rows, name))
        _check_similar_classes(categories, task)
        classes, codes = categories.names, categories.codes
    if len(classes) > MAX_CLASSES:
        message = f'"{task.label}" has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}'
        hint = "for numbers, use `loss = mse` or cut them with `classes`"
        raise make_error(message, task.options.get_span("label"), hint)
    values = _allocate_blanks(len(table), len(columns))
    values[rows] = np.where(codes < 0, np.nan, codes).reshape(len(columns), -1).T
    return classes, values


def _concatenate_columns(columns: Sequence[Column], rows: np.ndarray, name: str) -> Column:
    """Return one text column called `name`, with `rows` of each of `columns` in turn."""
    first = columns[0]
    texts = pa.chunked_array([column.distinct[0].take(column.distinct[1][rows]) for column in columns])
    locations = RowLocations.concatenate([column.locations.take(rows) for column in columns])
    return Column(name, texts, locations, first.decimal if first.is_text else ".", is_nominal=first.is_nominal)


def _read_declared_classes(
    columns: Sequence[Column], rows: np.ndarray, declared_classes: tuple[str, ...], task: Task
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return `declared_classes` in the table's most common spelling, and the class index of each concatenated cell.

    A declared class is kept even if the option `missing` lists it. Raise a `SpecError` for any other value.
    """
    lookup = CategoryLookup(declared_classes)
    unmasked = _concatenate_columns([column.without_missing_mask() for column in columns], rows, task.label)
    distinct_texts, codes = unmasked.distinct
    class_indices = np.full(len(distinct_texts), -1)
    spellings: dict[int, str] = {}
    for code in np.argsort(-np.bincount(codes), kind="stable"):
        text = normalize_whitespace(distinct_texts[code].as_py())
        index = lookup.find(text) if text else None
        if index is not None:
            class_indices[code] = index
            spellings.setdefault(index, text)

    masked = _concatenate_columns(columns, rows, task.label)
    is_filled = masked.parsed_numbers.is_text | ~np.isnan(masked.parsed_numbers.values)
    is_undeclared = (class_indices[codes] < 0) & is_filled[masked.distinct[1]]
    if is_undeclared.any():
        cell = int(is_undeclared.argmax())
        name = columns[cell // len(rows)].name
        text = masked.to_strings()[cell]
        message = f'"{name}" holds "{text}" at {masked.locations[cell]}, which is not among the classes'
        raise make_error(message, task.options.get_span("classes"), "add it to the list, or blank those cells")
    return tuple(spellings.get(index, name) for index, name in enumerate(declared_classes)), class_indices[codes]


def _check_similar_classes(categories: Categorical, task: Task) -> None:
    """Raise a `SpecError` if similar `categories`, such as a rare `a` and a common `A`, may be typos of one class."""
    counts = dict(zip(categories.names, np.bincount(categories.codes + 1)[1:], strict=True))
    similar_sets = [
        sorted(names, key=counts.__getitem__, reverse=True) for names in find_similar_names(categories.names)
    ]
    typo_sets = [names for names in similar_sets if counts[names[1]] < MAX_TYPO_RATIO * counts[names[0]]]
    if 2 * len(typo_sets) > len(similar_sets) or (similar_sets and get_loss(task.options.loss).is_ordered):
        rarer_names = {name for names in similar_sets for name in names[1:]}
        merged_classes = tuple(name for name in categories.names if name not in rarer_names)
        common_name, rare_name, *_ = (typo_sets or similar_sets)[0]
        message = f'"{common_name}" and "{rare_name}" in "{task.label}" may be one class or two'
        hint = (
            f"if they are one, write classes = {format_spec_value(merged_classes)}; "
            f"if two, classes = {format_spec_value(categories.names)}"
        )
        if len(hint) >= MAX_MESSAGE_LENGTH:
            hint = "list the task's `classes`"
        raise make_error(message, task.options.get_span("label"), hint)
