"""Read the true labels in new rows, for `--given`."""

from collections.abc import Callable

import numpy as np

from taskgraph.data.labels import cut_into_classes
from taskgraph.data.unit_labels import collapse_to_units, compute_pointer_distances
from taskgraph.data.unit_reader import UnitReader
from taskgraph.diagnostics import format_list, make_error
from taskgraph.features.replay import encode_categories
from taskgraph.graph.levels import is_pointer
from taskgraph.graph.options.node_options import CutPoints
from taskgraph.graph.plan import Task
from taskgraph.models.trained_model import TaskOutput
from taskgraph.tables.categories import CategoryLookup
from taskgraph.tables.table import Table

# Takes rows and a member's saved medians, if it has any, and returns the labels of those rows.
GivenLabels = Callable[[slice | np.ndarray, np.ndarray | None], np.ndarray]


def read_given_labels(table: Table, task: Task, output: TaskOutput, reader: UnitReader | None = None) -> GivenLabels:
    """Return a function that gives the class indices or values of `task` in rows of `table`, with NaN for blanks.

    If the classes are cut from a number, the table may hold either the number or the class.
    """

    def collapse_labels(labels: np.ndarray) -> np.ndarray:
        return collapse_to_units(labels, output.columns, task, reader) if reader else labels

    if reader and is_pointer(task):
        max_distance = len(output.classes) // 2
        positions = table.read_numbers(output.columns, None, np.float64)
        distances = compute_pointer_distances(positions, output.columns, task, reader)
        return lambda rows, medians: np.where(np.abs(distances) <= max_distance, distances + max_distance, np.nan)[rows]

    rule = task.options.classes
    is_cut = isinstance(rule, CutPoints) or rule == "median"
    has_numbers_to_cut = is_cut and not any(
        table.get_column(name).parsed_numbers.is_text.any() for name in output.columns
    )
    if output.classes and not has_numbers_to_cut:
        columns = [_read_class_indices(table, name, output.classes) for name in output.columns]
        class_indices = collapse_labels(np.column_stack(columns))
        return lambda rows, medians: class_indices[rows]

    values = table.read_numbers(output.columns, None, np.float64)
    values = (
        cut_into_classes(values, rule)[1] if isinstance(rule, CutPoints) else np.where(np.isinf(values), np.nan, values)
    )
    values = collapse_labels(values)

    def get_labels(rows: slice | np.ndarray, medians: np.ndarray | None) -> np.ndarray:
        return values[rows] if medians is None else np.where(np.isnan(values[rows]), np.nan, values[rows] > medians)

    return get_labels


def _read_class_indices(table: Table, name: str, classes: tuple[str, ...]) -> np.ndarray:
    """Return the index in `classes` of each cell of column `name`, or NaN for a blank. Raise for an unknown class."""
    column = table.get_column(name)
    codes = encode_categories(column, CategoryLookup(classes))
    unknown_rows = np.flatnonzero(codes < -1)
    if len(unknown_rows):
        row = unknown_rows[0]
        cell = column.to_strings()[row]
        message = f'"{name}" holds "{cell}" at {table.describe_row(row)}, a class that the run never saw'
        raise make_error(message, hint=f"write one of {format_list(classes)}, or leave the cell blank")
    return np.where(codes < 0, np.nan, codes)
