"""Converts records, as JSON has them, to columns."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from taskgraph.tables.column_names import normalize_column_name
from taskgraph.tables.columns import RowLocations
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.readers.typed import build_typed_table, to_arrow_array
from taskgraph.tables.size_limits import check_column_count, check_memory

MAX_DEPTH = 50  # levels of nested records
RECORDS_HINT = 'write one record for each row, such as {"id": "a", "label": 1}, one to a line or all in one list'
type FlatRecord = dict[str, Any]  # The fields of nested records are named `outer.inner`.


def flatten_record(
    record: dict[str, Any], prefix: str = "", preserved_fields: Container[str] = (), depth: int = 0
) -> FlatRecord:
    """Return `record` with `prefix` on each field, and nested records flattened unless they are in `preserved_fields`.

    Raise `RecursionError` beyond `MAX_DEPTH`.
    """
    if depth > MAX_DEPTH:
        raise RecursionError
    flat_record: FlatRecord = {}
    for field, value in record.items():
        name = f"{prefix}{field}"
        if isinstance(value, dict) and name not in preserved_fields:
            flat_record |= flatten_record(value, f"{name}.", preserved_fields, depth + 1)
        else:
            flat_record[name] = value.tolist() if isinstance(value, np.ndarray) else value
    return flat_record


def build_table_from_fields(
    records: Iterable[FlatRecord], locations: RowLocations, file_name: str, context: ReadContext
) -> RawTable:
    """Return a table with a column for each field of `records`.

    A list of words is joined into one text, unless `context` reads the field as a list of labels.
    """
    values_by_field: dict[str, list[Any]] = {}
    is_label_list: dict[str, bool] = {}
    for row, record in enumerate(records):
        for field, value in record.items():
            if field not in values_by_field:
                check_column_count(len(values_by_field) + 1, file_name, context.span)
                check_memory(8 * len(locations) * len(values_by_field), file_name, context.span, RECORDS_HINT)
                values_by_field[field] = [None] * len(locations)
                is_label_list[field] = context.is_read_as_list(field)
            if isinstance(value, list) and not (is_label_list[field] or _are_numbers(value)):
                value = " ".join(map(str, value))
            values_by_field[field][row] = value
    columns = [(field, to_arrow_array(values)) for field, values in _merge_equivalent_fields(values_by_field)]
    return build_typed_table(file_name, columns, locations, context)


def _are_numbers(items: Sequence[Any]) -> bool:
    return all(isinstance(item, int | float | None) for item in items)


def _merge_equivalent_fields(values_by_field: dict[str, list[Any]]) -> list[tuple[str, list[Any]]]:
    """Merge fields whose names differ only in letter case or spaces, if no record has both."""
    merged_fields: list[tuple[str, list[Any]]] = []
    first_values_by_name: dict[str, list[Any]] = {}
    for field, values in values_by_field.items():
        first_values = first_values_by_name.setdefault(normalize_column_name(field), values)
        if first_values is values or _have_overlap(first_values, values):
            merged_fields.append((field, values))
        else:
            first_values[:] = [
                value if first is None else first for first, value in zip(first_values, values, strict=True)
            ]
    return merged_fields


def _have_overlap(left_values: list[Any], right_values: list[Any]) -> bool:
    return any(left is not None and right is not None for left, right in zip(left_values, right_values, strict=True))
