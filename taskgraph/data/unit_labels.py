"""Labels that depend on units: one for a whole unit, a pointer to another row, or the tags of spans."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from taskgraph.data.labels import MAX_CLASSES, Label
from taskgraph.data.unit_reader import UnitReader
from taskgraph.data.units import Units
from taskgraph.diagnostics import make_error
from taskgraph.graph.levels import find_context_node, get_context_level, get_level, is_causal, is_pointer
from taskgraph.graph.options.level_options import Level
from taskgraph.graph.plan import Plan, Task
from taskgraph.metrics.decoding import Sequences
from taskgraph.metrics.tag_schemes import parse_tags
from taskgraph.schema import saved_as

POINTER = "pointer"  # the `rule` of a label whose classes are the distances to other rows
# The largest distance that a pointer can predict, in rows. It follows the longest sequence between these two values,
# so that new data may be longer than the training data, and it always covers the labels.
MIN_POINTER_DISTANCE = 32
MAX_DEFAULT_POINTER_DISTANCE = 128


@saved_as("Structure", kind="kind", level="level", context="context", causal="causal", strict="strict", scheme="scheme")
@dataclass(frozen=True)
class OutputStructure:
    """How the classes of a sequence's rows are decoded jointly."""

    kind: Literal["pointer", "tree", "spans"]
    level: Level
    context: Level
    causal: bool = False
    strict: bool = True  # for spans: whether the predicted tags must be valid in `scheme`
    scheme: str = "IOB2"

    def build_sequences(self, units: Units, rows: np.ndarray | slice = slice(None)) -> Sequences:
        """Return the sequence and the position of each of `rows` of `units`, for decoding."""
        sequence_codes = units.get_codes(self.context)[rows]
        positions = units.get_positions(self.level, self.context)[rows]
        return Sequences(self.kind, sequence_codes, positions, self.causal, self.strict, self.scheme)


def make_unit_label(label: Label, task: Task, reader: UnitReader) -> Label:
    """Return `label` with a value only on the first row of each unit of `task`, so that a unit counts once."""
    level = get_level(task)
    if not level or level not in reader.units.codes:
        return label
    values = collapse_to_units(label.values, label.columns, task, reader)
    weights = label.weights
    if weights is not None:
        codes = reader.units.get_codes(level)
        weights = (np.bincount(codes, weights) / np.bincount(codes))[codes]
    return replace(label, values=values, weights=weights, level=level)


def collapse_to_units(values: np.ndarray, columns: tuple[str, ...], task: Task, reader: UnitReader) -> np.ndarray:
    """Return `values` (row, column) with each unit's value on its first row, and NaN in its other rows.

    Raise a `SpecError` if a unit of `task` has two different values in one of `columns`.
    """
    level = get_level(task)
    first_rows = reader.units.get_first_rows(level)
    collapsed = np.full_like(values, np.nan)
    for column, row_values, unit_values in zip(columns, values.T, collapsed.T, strict=True):
        rows = np.flatnonzero(~np.isnan(row_values))
        unit_values[first_rows[rows]] = row_values[rows]
        conflicting_rows = rows[unit_values[first_rows[rows]] != row_values[rows]]
        if len(conflicting_rows):
            row = conflicting_rows[0]
            other_row = rows[(first_rows[rows] == first_rows[row]) & (row_values[rows] != row_values[row])][0]
            texts = reader.table.get_column(column).to_strings()
            examples = [f'"{texts[index]}" at {reader.table.describe_row(index)}' for index in sorted((row, other_row))]
            message = f'{reader.describe_unit(level, row)} has two labels in "{column}": {" and ".join(examples)}'
            hint = f"`{task.name}` has one label for each unit: correct one of them, or remove its `per`"
            raise make_error(message, task.options.get_span("per"), hint)
    return collapsed


def make_pointer_label(task: Task, reader: UnitReader, rows: np.ndarray) -> Label:
    """Read the label of the pointer `task` at `rows`. Its classes are signed distances, where 0 stands for no row."""
    table = reader.table
    span = task.options.get_span("label")
    level = get_level(task)
    context = get_context_level(task)
    if "*" in task.label:
        raise make_error(f"`{task.name}` picks one row, so its label is one column", span, "name it without `*`")
    columns = (table.resolve_name(task.label, span),)
    target_positions = np.full((len(table), 1), np.nan)
    target_positions[rows] = table.read_numbers(columns, span, np.float64)[rows]
    distances = compute_pointer_distances(target_positions, columns, task, reader)
    if np.isnan(distances).all():
        raise make_error(f'the label "{task.label}" has no value', span, "give positions from 1, or 0 for none")

    max_length = int(reader.units.get_positions(level, context).max())
    default_distance = min(max(max_length - 1, MIN_POINTER_DISTANCE), MAX_DEFAULT_POINTER_DISTANCE)
    max_distance = max(int(np.nanmax(np.abs(distances))), default_distance)
    if 2 * max_distance >= MAX_CLASSES:
        location = table.describe_row(int(np.nanargmax(np.abs(distances))))
        message = f'"{columns[0]}" points {max_distance:,} rows away at {location}; the limit is {MAX_CLASSES // 2 - 1}'
        raise make_error(message, span, "cut the unit into smaller ones")
    classes = tuple(f"{distance:+d}" if distance else "none" for distance in range(-max_distance, max_distance + 1))
    return Label(columns, classes, POINTER, distances + max_distance, level=level, context=context)


def compute_pointer_distances(
    target_positions: np.ndarray, columns: tuple[str, ...], task: Task, reader: UnitReader
) -> np.ndarray:
    """Convert `target_positions` (row, 1), counted from 1 with 0 for none, to signed distances from each row.

    Raise a `SpecError` for a position that `task` cannot point to.
    """
    units = reader.units
    level = get_level(task)
    context = get_context_level(task)
    targets = collapse_to_units(target_positions, columns, task, reader)
    positions = units.get_positions(level, context)[:, None]
    lengths = units.get_sequences(level, context)[1][units.get_codes(context), None]
    for problem, is_invalid in (
        ("is no position there", (targets < 0) | (targets > lengths) | (targets % 1 > 0)),
        ("is the row itself", targets == positions),
        ("is a later row, under `past`", (targets > positions) & is_causal(task)),
    ):
        if is_invalid.any():
            row = int(is_invalid.argmax())
            message = f'"{columns[0]}" is {targets[row, 0]:g} at {reader.table.describe_row(row)}, which {problem}'
            hint = (
                f"give the position of another row of {reader.describe_unit(context, row)}, "
                f"from 1 to {lengths[row, 0]} in order, or 0 for none"
            )
            raise make_error(message, task.options.get_span("label"), hint)
    return np.where(targets == 0, 0, targets - positions)


def infer_output_structure(
    plan: Plan, task: Task, label: Label, units: Units | None, rows: np.ndarray
) -> OutputStructure | None:
    """Return how `task` is decoded, or None if its rows are independent. The labels of `rows` decide the tag scheme."""
    if is_pointer(task):
        return OutputStructure(task.options.loss, get_level(task), get_context_level(task))  # type: ignore[arg-type]
    tag_set = parse_tags(label.classes)
    context_node = find_context_node(plan, task.name)
    if not (units and tag_set and context_node and len(label.columns) == 1):
        return None
    structure = OutputStructure("spans", get_level(task), get_context_level(context_node), is_causal(context_node))
    order, lengths = units.get_sequences(structure.level, structure.context)
    ordered_rows = units.get_unit_starts(structure.level)[order]
    tags = np.where(np.isin(ordered_rows, rows), label.values[ordered_rows, 0], np.nan)
    tags = np.insert(tags, np.cumsum([0, *lengths]), len(label.classes))  # the sequence boundaries
    transitions = np.stack([tags[:-1], tags[1:]])
    scheme = tag_set.infer_scheme(*transitions[:, ~np.isnan(transitions).any(0)].astype(int))
    return replace(structure, scheme=scheme) if scheme else replace(structure, strict=False)
