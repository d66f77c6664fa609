"""Reads records: JSON Lines, JSON with one list of records, and Parquet files and data frames with nested lists."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from taskgraph.diagnostics import SpecError, make_error
from taskgraph.tables.columns import RowLocations
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.readers.nested import explode_records, has_row_list
from taskgraph.tables.readers.record_fields import MAX_DEPTH, RECORDS_HINT, build_table_from_fields, flatten_record
from taskgraph.tables.readers.text_lists import expand_text_lists
from taskgraph.tables.readers.typed import FRAME_NAME, add_to_digest, find_index_names, read_frame, read_parquet
from taskgraph.tables.size_limits import check_memory

BYTES_PER_PYTHON_VALUE = 100  # an estimate, with the dictionary or list that holds it
MAX_INTEGER_DIGITS = 18  # Longer integers may not fit int64, and stay text.
_VALUE_SEPARATOR = re.compile(r"[\s,]*")


def read_json(data: bytes, file_name: str, context: ReadContext) -> RawTable:
    """Read `data` as a sequence of JSON records, a list of records, or an object that wraps one such list."""
    try:
        record_numbers, records = _parse_top_level_values(data.decode())
    except json.JSONDecodeError as error:
        message = f"line {error.lineno} of {file_name} is not JSON: {error.msg}"
        raise make_error(message, context.span, RECORDS_HINT) from None
    except RecursionError:
        raise _make_depth_error(file_name, context) from None
    row_noun = "line"
    if len(records) == 1 and not (isinstance(records[0], dict) and has_row_list(records[0], context)):
        record_list = _find_record_list(records[0])
        if record_list is not None:
            row_noun = "record"
            records = record_list
            record_numbers = list(range(1, len(records) + 1))
        elif _holds_only_containers(records[0]):
            raise make_error(f"{file_name} is one object, not a list of rows", context.span, RECORDS_HINT)
    return _build_table(records, RowLocations.from_file(row_noun, file_name, record_numbers), file_name, context)


def read_nested_parquet(source: Path | bytes, file_name: str, context: ReadContext) -> RawTable:
    """Read the Parquet file `source` as records if it has the list that the option `rows` names, or else as it is."""
    try:
        with pq.ParquetFile(source if isinstance(source, Path) else pa.py_buffer(source)) as file:
            if not has_row_list({field.name: [] for field in file.schema_arrow if field.type.num_fields}, context):
                return read_parquet(source, file_name, context)
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            value_count = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
            hint = "save it with a row for each item"
            check_memory(BYTES_PER_PYTHON_VALUE * value_count, file_name, context.span, hint)
            records = file.read().to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise make_error(f"cannot read {file_name} as Parquet: {error}", context.span, "save it again") from None
    locations = RowLocations.from_file("row", file_name, np.arange(len(records)) + 1)
    return _build_table(records, locations, file_name, context)


def read_nested_frame(frame: pd.DataFrame, context: ReadContext) -> RawTable:
    """Read `frame` with a row for each item of the lists that the option `rows` names, whether objects or text."""
    list_columns = [name for name in frame if has_row_list({name: []}, context)]
    if not any(has_row_list({name: cell}, context) for name in list_columns for cell in frame[name]):
        return expand_text_lists(read_frame(frame, context), context)
    index_names = find_index_names(frame)
    records = (frame.reset_index(index_names) if index_names else frame).to_dict("records")
    locations = RowLocations.from_file("row", FRAME_NAME, np.arange(len(frame)) + 1)
    return add_to_digest(_build_table(records, locations, FRAME_NAME, context), context)


def _build_table(records: Sequence[Any], locations: RowLocations, file_name: str, context: ReadContext) -> RawTable:
    """Convert `records` to a table, and apply the option `rows`. Rows to predict may be exploded already."""
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise make_error(f"{locations[row]} is not a record", context.span, RECORDS_HINT)
    try:
        if context.options.rows and (
            not context.keeps_blank_rows or any(has_row_list(record, context) for record in records)
        ):
            return explode_records(records, locations, file_name, context)
        return build_table_from_fields(map(flatten_record, records), locations, file_name, context)
    except RecursionError:
        raise _make_depth_error(file_name, context) from None


def _make_depth_error(file_name: str, context: ReadContext) -> SpecError:
    return make_error(f"{file_name} is nested deeper than the limit of {MAX_DEPTH}", context.span, RECORDS_HINT)


def _parse_top_level_values(text: str) -> tuple[list[int], list[Any]]:
    """Return the line on which each top-level JSON value of `text` starts, and the values."""
    decoder = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) <= MAX_INTEGER_DIGITS else digits)
    line_numbers = []
    values = []
    line_number = 1
    start = end = 0
    while (separator := _VALUE_SEPARATOR.match(text, end)) and separator.end() < len(text):
        line_number += text.count("\n", start, separator.end())
        start = separator.end()
        value, end = decoder.raw_decode(text, start)
        line_numbers.append(line_number)
        values.append(value)
    return line_numbers, values


def _find_record_list(value: Any) -> list[Any] | None:
    """Return `value` if it is a list, or the only list of records that it wraps, as in {"data": [...]}."""
    if isinstance(value, dict):
        lists = [inner for inner in value.values() if isinstance(inner, list) and inner and isinstance(inner[0], dict)]
        return lists[0] if len(lists) == 1 else None
    return value if isinstance(value, list) else None


def _holds_only_containers(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(inner, dict | list) for inner in value.values())
