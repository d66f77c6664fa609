"""Implements the options `rows` and `lookup`, which make a row for each item of a list inside each record."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.diagnostics import make_error, suggest_name
from taskgraph.graph.options.read_options import Entry
from taskgraph.tables.columns import TEXT_TYPE, Column, RowLocations
from taskgraph.tables.raw_table import KEY_MATCHING_HINT, RawTable, ReadContext
from taskgraph.tables.readers.record_fields import FlatRecord, build_table_from_fields, flatten_record
from taskgraph.tables.readers.typed import to_arrow_array
from taskgraph.tables.size_limits import check_column_count, check_memory

# The columns that say where each item was: the number of its record, its position in the list, and its object key.
RECORD = "record"
POSITION = "position"
KEY = "key"
_LIST_TYPES = (list, tuple, np.ndarray)


@dataclass(frozen=True)
class _Level:
    """One level of nesting: the top-level records, or the items of their lists."""

    records: list[FlatRecord]
    locations: RowLocations
    record_indices: np.ndarray  # for each row of the table, its index in `records`, or -1 for none


def has_row_list(record: Mapping[Any, Any], context: ReadContext) -> bool:
    """Return whether `record` has a list on one of the paths in the option `rows`."""
    return any(_is_container(record.get(name)) for path in context.options.rows for name in _iter_prefixes(path))


def explode_records(
    records: Sequence[dict[str, Any]], locations: RowLocations, file_name: str, context: ReadContext
) -> RawTable:
    """Return a table with a row for each item of the lists in `records` that the option `rows` names.

    The other fields of a record are repeated on each of its rows, and the option `lookup` is applied.
    """
    options = context.options
    preserved_fields = {*options.rows, *(entry.field for entry in options.lookup)}
    flat_records = [flatten_record(record, "", preserved_fields) for record in records]
    levels = [_Level(flat_records, locations, np.arange(len(records)))]
    remaining_paths = list(options.rows)
    index_arrays: dict[str, pa.Array] = {}
    while remaining_paths:
        parent = levels[-1]
        next_lists = (_find_next_list(path, parent.records) for path in remaining_paths)
        list_names = list(dict.fromkeys(filter(None, next_lists)))
        if not list_names:
            break
        items, parent_indices, index_arrays = _expand_lists(parent, list_names, preserved_fields, context)
        levels = [replace(level, record_indices=level.record_indices[parent_indices]) for level in levels]
        levels.append(_Level(items, parent.locations.take(parent_indices), np.arange(len(items))))
        remaining_paths = [path for path in remaining_paths if path not in list_names]

    # Rows to predict may lack some of several lists, such as that of their labels.
    if remaining_paths and (not context.keeps_blank_rows or len(remaining_paths) == len(options.rows)):
        path = remaining_paths[0]
        all_records = (record for level in levels for record in level.records)
        container_names = {name for record in all_records for name, value in record.items() if _is_container(value)}
        message = f'no record of {file_name} has a list "{path}"'
        raise make_error(message, options.get_span("rows"), suggest_name(path, container_names))

    locations = replace(levels[-1].locations, rows=np.arange(len(levels[-1].records)) + 1)
    columns = []
    for level in levels:
        columns += _broadcast_level(level, preserved_fields, locations, file_name, context)
    used_names = {column.name for column in columns}
    for name, array in index_arrays.items():
        unique_name = f"{name}.1" if name in used_names else name
        columns.append(Column(unique_name, array, locations, is_metadata=True, is_counter=name == RECORD))
    table = RawTable(file_name, columns, locations)
    for entry in options.lookup:
        if lookup_level := _look_up_entries(entry, levels, table, context):
            lookup_columns = _broadcast_level(lookup_level, set(), locations, file_name, context)
            table = replace(table, columns=[*table.columns, *lookup_columns])
    check_column_count(len(table.columns), file_name, context.span)
    return table


def _iter_prefixes(path: str) -> Iterator[str]:
    """Iterate over `a`, `a.b` and `a.b.c` for the `path` `a.b.c`."""
    return accumulate(path.split("."), "{}.{}".format)


def _is_container(value: Any) -> bool:
    return isinstance(value, (*_LIST_TYPES, dict))


def _find_next_list(path: str, records: Sequence[FlatRecord]) -> str | None:
    """Return the shortest prefix of `path` that is a list in any of `records`."""
    for name in _iter_prefixes(path):
        if any(_is_container(record.get(name)) for record in records):
            return name
    return None


def _expand_lists(
    level: _Level, list_names: Sequence[str], preserved_fields: set[str], context: ReadContext
) -> tuple[list[FlatRecord], np.ndarray, dict[str, pa.Array]]:
    """Zip the lists `list_names` of each record of `level`, and remove them from the record.

    Return the items, the index of each item's record, and the columns `RECORD`, `POSITION` and, for objects, `KEY`.
    """
    items: list[FlatRecord] = []
    item_counts: list[int] = []
    item_keys: list[str | None] = []
    for index, record in enumerate(level.records):
        lists = _pop_lists(record, list_names, level.locations[index], context)
        lengths = set(map(len, lists.values()))
        if len(lengths) > 1:
            details = " and ".join(f'"{name}" has {len(values):,}' for name, values in lists.items())
            message = f"the lists of {level.locations[index]} differ in length: {details}"
            hint = "lists that are named together give each row one item of each"
            raise make_error(message, context.options.get_span("rows"), hint)
        item_count = max(lengths, default=0)
        keys = next((list(container) for container in lists.values() if isinstance(container, dict)), [])
        record_items: list[FlatRecord] = [{} for _ in range(item_count)]
        for name, container in lists.items():
            values = map(container.get, keys) if isinstance(container, dict) else container
            for item, value in zip(record_items, values, strict=True):
                item |= _flatten_item(name, value, preserved_fields)
        items += record_items
        item_counts.append(item_count)
        item_keys += map(str, keys) if keys else [None] * item_count

    parent_indices = np.repeat(np.arange(len(item_counts)), item_counts)
    first_items = np.cumsum([0, *item_counts[:-1]])
    positions = np.arange(len(items)) - np.repeat(first_items, item_counts) + 1
    index_arrays = {RECORD: pa.array(parent_indices + 1), POSITION: pa.array(positions)}
    if any(item_keys):
        index_arrays[KEY] = to_arrow_array(item_keys).cast(TEXT_TYPE)
    return items, parent_indices, index_arrays


def _pop_lists(record: FlatRecord, list_names: Sequence[str], location: str, context: ReadContext) -> dict[str, Any]:
    """Remove the fields `list_names` from `record`, and return those that have items. Raise for a scalar."""
    lists = {}
    for name in list_names:
        value = record.pop(name, None)
        if _is_container(value):
            if len(value):
                lists[name] = value
        elif not (pd.isna(value) or value == ""):
            message = f'"{name}" at {location} is not a list'
            raise make_error(message, context.options.get_span("rows"), "put even one item in [ ]")
    return lists


def _flatten_item(list_name: str, item: Any, preserved_fields: set[str]) -> FlatRecord:
    """Return the fields of one `item` of the list `list_name`. The elements of an inner list are numbered from 0."""
    if isinstance(item, _LIST_TYPES):
        return flatten_record({f"{list_name}_{index}": value for index, value in enumerate(item)}, "", preserved_fields)
    if isinstance(item, dict):
        return flatten_record(item, f"{list_name}.", preserved_fields)
    return {list_name: item}


def _broadcast_level(
    level: _Level, preserved_fields: set[str], locations: RowLocations, file_name: str, context: ReadContext
) -> list[Column]:
    """Return the fields of `level` as columns with a cell for each of `locations`. Nested containers are left out."""

    def is_nested(name: str, value: Any) -> bool:
        return _is_container(value) and (name in preserved_fields or any(map(_is_container, value)))

    records = [
        {name: value for name, value in record.items() if not is_nested(name, value)} for record in level.records
    ]
    table = build_table_from_fields(records, level.locations, file_name, replace(context, keeps_blank_rows=True))
    copy_counts = np.bincount(level.record_indices + 1, minlength=len(table) + 1)[1:]
    byte_count = 8 * len(locations) * len(table.columns)
    for column in table.columns:
        if column.is_text:
            byte_count += int(pc.binary_length(column.array).fill_null(0).to_numpy() @ copy_counts)
    subject = f"{file_name}, with a row for each item,"
    check_memory(byte_count, subject, context.span, "remove the long fields of its records")
    return [replace(column, locations=locations) for column in table.take(level.record_indices).columns]


def _look_up_entries(entry: Entry, levels: Sequence[_Level], table: RawTable, context: ReadContext) -> _Level | None:
    """Match each row of `table`, by `entry.column`, to a value in the field `entry.field` of its own record.

    Return the values as a level, or None if there are none.
    """
    level = next((level for level in levels if any(entry.field in record for record in level.records)), None)
    if level is None:
        if context.keeps_blank_rows:
            return None
        field_names = {name.partition(".")[0] for level in levels for record in level.records for name in record}
        message = f'no record of {table.name} has a field "{entry.field}"'
        raise make_error(message, entry.get_span("field"), suggest_name(entry.field, field_names))

    values: list[FlatRecord] = []
    parent_indices = []
    index_by_key: dict[tuple[int, str], int] = {}  # by the index of the record, and the key within it
    for record_index, record in enumerate(level.records):
        for key, value in _convert_to_mapping(record.get(entry.field), entry, level.locations[record_index]).items():
            if value is None:  # Parquet gives every record the keys of all records.
                continue
            index_by_key[record_index, key] = len(values)
            values.append(flatten_record(value, f"{entry.field}.") if isinstance(value, dict) else {entry.field: value})
            parent_indices.append(record_index)
    row_keys = table.get_column(entry.column, entry.get_span("column")).to_strings()
    lookup_keys = zip(level.record_indices.tolist(), row_keys, strict=True)
    value_indices = np.array([index_by_key.get(key, -1) for key in lookup_keys], np.int64)
    if not values:
        return None
    if (value_indices < 0).all() and not context.keeps_blank_rows:
        _, example_key = next(iter(index_by_key))
        message = f'no "{entry.column}" of {table.name} is a key of "{entry.field}", such as "{example_key[:60]}"'
        raise make_error(message, entry.get_span("column"), KEY_MATCHING_HINT)
    unused_indices = np.setdiff1d(np.arange(len(values)), value_indices)
    if len(unused_indices):
        record_index, key = list(index_by_key)[unused_indices[0]]
        example = f'"{key[:60]}" at {level.locations[record_index]}'
        message = f'{len(unused_indices):,} of the entries of "{entry.field}" match no row, first {example}'
        context.warn(message, f"they are not used; {KEY_MATCHING_HINT}")
    return _Level(values, level.locations.take(np.array(parent_indices)), value_indices)


def _convert_to_mapping(container: Any, entry: Entry, location: str) -> dict[str, Any]:
    """Return `container` keyed by text. It is an object, a list of pairs, or a list of records with `entry.key`."""
    if not _is_container(container):
        return {}
    mapping: dict[str, Any] = {}
    for item in container.items() if isinstance(container, dict) else container:
        pair = (item[entry.key], item) if isinstance(item, dict) and entry.key in item else item
        if not (isinstance(pair, _LIST_TYPES) and len(pair) == 2):
            hint = 'it may be an object, a list of [key, value] pairs, or a list of records with key = "field"'
            raise make_error(f'"{entry.field}" at {location} has an item without a key', entry.get_span(), hint)
        raw_key, value = pair
        key = str(raw_key).removesuffix(".0") if isinstance(raw_key, float) else str(raw_key)
        key = unicodedata.normalize("NFC", key.strip())
        earlier_value = mapping.setdefault(key, value)
        if earlier_value is not value and earlier_value != value:
            message = f'"{entry.field}" at {location} has two different entries for "{key[:60]}"'
            hint = "if it has an item for each row, in order, name it in `rows` as well"
            raise make_error(message, entry.get_span(), hint)
    return mapping
