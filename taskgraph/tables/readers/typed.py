"""Reads Parquet files and pandas data frames, whose columns have types already."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from taskgraph.diagnostics import make_error
from taskgraph.runtime.memmap import get_memmap_directory, memmap_table, plan_table_storage, spill_array
from taskgraph.tables.column_names import normalize_whitespace
from taskgraph.tables.columns import (
    TEXT_TYPE,
    ArrowArray,
    LazyParquetFile,
    RowLocations,
    iter_parquet_batches,
    open_parquet,
)
from taskgraph.tables.raw_table import RawTable, ReadContext, build_raw_table
from taskgraph.tables.readers.footers import drop_total_rows
from taskgraph.tables.size_limits import check_column_count, check_memory

MAX_EAGER_ROWS = 10_000  # A file of up to this many rows is read faster at once than lazily.
FRAME_NAME = "the data frame"  # in messages
_FLOAT_TYPES = (pa.float32(), pa.float64())

type NamedContent = tuple[str, Any]  # a column's name, and its Arrow array or its (`LazyParquetFile`, field name)


def read_parquet(source: Path | bytes, file_name: str, context: ReadContext) -> RawTable:
    """Read the Parquet file `source`. If `context` allows it, the float columns of a long file stay on disk."""
    try:
        with open_parquet(source if isinstance(source, Path) else pa.py_buffer(source)) as file:
            schema = file.schema_arrow
            metadata = file.metadata
            check_column_count(len(schema), file_name, context.span)
            plan_table_storage(metadata.num_rows, len(schema))
            is_lazy = (
                context.allows_lazy_loading
                and isinstance(source, Path)
                and len(set(schema.names)) == len(schema)
                and metadata.num_rows > MAX_EAGER_ROWS
            )
            lazy_names = {
                field.name for field in schema if is_lazy and field.type in _FLOAT_TYPES and field.name.strip()
            }
            byte_count = 4 * metadata.num_rows * max(3, len(schema) - len(lazy_names))
            check_memory(byte_count, file_name, context.span, "save fewer rows or columns", is_mappable=True)
            eager_names = [name for name in schema.names if name not in lazy_names] if lazy_names else None
            if get_memmap_directory() and len(lazy_names) < len(schema):
                eager_table = _read_to_disk(file, eager_names)
            else:
                eager_table = file.read(eager_names)
    except (OSError, pa.ArrowException) as error:
        raise make_error(f"cannot read {file_name} as Parquet: {error}", context.span, "save it again") from None
    lazy_file = LazyParquetFile(str(source) if is_lazy else file_name, metadata, context.span)
    eager_arrays = iter(eager_table.columns)
    columns = [(name, (lazy_file, name) if name in lazy_names else next(eager_arrays)) for name in schema.names]
    return build_parquet_table(file_name, columns, range(metadata.num_rows), metadata, context)


def _read_to_disk(file: pq.ParquetFile, field_names: list[str] | None) -> pa.Table:
    """Copy the columns `field_names` of `file`, or all if None, to a memory-mapped table.

    Text is cast to `TEXT_TYPE` batch by batch, since `simplify_type` would do that in memory.
    """
    file_schema = file.schema_arrow
    fields = file_schema if field_names is None else map(file_schema.field, field_names)
    schema = pa.schema(field.with_type(TEXT_TYPE) if field.type == pa.string() else field for field in fields)
    return memmap_table((pa.table(batch).cast(schema) for batch in iter_parquet_batches(file, field_names)), schema)


def build_parquet_table(
    file_name: str, columns: list[NamedContent], rows: range, metadata: pq.FileMetaData, context: ReadContext
) -> RawTable:
    """Return a table of `columns`, which hold the `rows` of a Parquet file.

    It adds what pandas saves only in `metadata`: a named range index, and which numeric columns are categorical.
    """
    try:
        pandas_metadata = json.loads((metadata.metadata or {}).get(b"pandas", "{}"))
        nominal_names = [
            entry["field_name"] for entry in pandas_metadata.get("columns", ()) if entry["pandas_type"] == "categorical"
        ]
        for index in pandas_metadata.get("index_columns", ()):
            if isinstance(index, dict) and index["name"] is not None and index["name"] not in dict(columns):
                index_values = range(index["start"], index["stop"], index["step"])
                if len(index_values) == metadata.num_rows:
                    columns = [(str(index["name"]), pa.array(index_values[rows.start : rows.stop])), *columns]
    except ValueError, LookupError, TypeError, AttributeError:
        message = f"the metadata that pandas saved in {file_name} is damaged"
        raise make_error(message, context.span, "save it again") from None
    row_numbers = spill_array(np.arange(rows.start, rows.stop) + 1)
    locations = replace(RowLocations.from_file("row", file_name, row_numbers), rows=row_numbers)
    return build_typed_table(file_name, columns, locations, context, nominal_names)


def read_frame(frame: pd.DataFrame, context: ReadContext) -> RawTable:
    """Return `frame` as a table, with its named index as columns. Numbers are shared with it, and never modified."""
    check_column_count(frame.shape[1], FRAME_NAME, context.span)
    named_series = [*((name, frame.index.get_level_values(name)) for name in find_index_names(frame)), *frame.items()]
    columns = [
        ("_".join(map(str, name)) if isinstance(name, tuple) else str(name), to_arrow_array(series))
        for name, series in named_series
    ]
    locations = RowLocations.from_file("row", FRAME_NAME, np.arange(len(frame)) + 1)
    return add_to_digest(build_typed_table(FRAME_NAME, columns, locations, context), context)


def find_index_names(frame: pd.DataFrame) -> list[Any]:
    """Return the names of the index levels of `frame` that count as columns: those with a name that no column has."""
    return [name for name in frame.index.names if name is not None and name not in frame.columns]


def add_to_digest(table: RawTable, context: ReadContext) -> RawTable:
    """Add the content of `table`, which came from no file, to the hash in the log of `context`, and return `table`."""
    for column in table.columns:
        context.log.hash.update(column.name.encode())
        if column.is_text:
            context.log.hash.update("\0".join(column.to_strings()).encode())
        else:
            context.log.hash.update(np.ascontiguousarray(column.array.to_numpy(zero_copy_only=False)).data)
    return table


def to_arrow_array(values: Any) -> ArrowArray:
    """Convert the Python `values` to one Arrow type, which is text if they have no other in common."""
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError, UnicodeError:
        return pa.array([None if pd.isna(value) is True else _format_value(value) for value in values], TEXT_TYPE)


def _format_value(value: object) -> str:
    # Posts are often truncated in the middle of an emoji, which leaves a lone surrogate.
    text = str(value).encode(errors="replace").decode()
    return text.removesuffix(".0") if isinstance(value, float) else text


def build_typed_table(
    table_name: str,
    columns: list[NamedContent],
    locations: RowLocations,
    context: ReadContext,
    nominal_names: Collection[str] = (),
) -> RawTable:
    """Return a table of `columns`, flattened and reduced to integers, floats and text.

    Dictionary columns, and those in `nominal_names`, are categories. In training, rows of totals are dropped.
    """
    flat_columns = [flat for name, content in columns for flat in _flatten_column(name, content, context)]
    check_column_count(len(flat_columns), table_name, context.span)
    names = [name for name, _ in flat_columns]
    arrays = [array for _, array in flat_columns]
    table = build_raw_table(table_name, names, arrays, locations, context, context.options.decimal)
    dictionary_names = [
        name for name, content in columns if not isinstance(content, tuple) and pa.types.is_dictionary(content.type)
    ]
    categorical_names = set(map(normalize_whitespace, [*nominal_names, *dictionary_names]))
    kept_columns = []
    for column in table.columns:
        if column.name.startswith("__index_level_"):  # pandas' name for an unnamed index
            continue
        if column.name in categorical_names:
            # Words are categories by default, and unmarked they may still be diagnosed as free text or dates.
            has_words = column.is_text and column.parsed_numbers.is_text.any()
            column = replace(column, is_nominal=not has_words)
        kept_columns.append(column)
    table = replace(table, columns=kept_columns)
    return table if context.keeps_blank_rows else drop_total_rows(table, context)


def _flatten_column(name: str, content: Any, context: ReadContext) -> list[NamedContent]:
    """Split a struct column into `<name>.<field>`, and vectors of one length into `<name>_0`, `<name>_1` and so on."""
    if isinstance(content, tuple):
        return [(name, content)]
    if pa.types.is_struct(content.type):
        fields = zip(content.type.names, content.flatten(), strict=True)
        return [flat for field, array in fields for flat in _flatten_column(f"{name}.{field}", array, context)]
    is_list = hasattr(content.type, "value_field")
    if is_list and context.is_read_as_list(name):
        json_texts = (
            None if items is None else json.dumps(items, ensure_ascii=False, default=str)
            for items in content.to_pylist()
        )
        return [(name, pa.array(json_texts, TEXT_TYPE))]
    if is_list and pa.types.is_primitive(content.type.value_type):
        lengths = pc.unique(pc.list_value_length(content).drop_null()).to_pylist()
        if len(lengths) == 1 and lengths[0]:
            return [(f"{name}_{index}", simplify_type(pc.list_element(content, index))) for index in range(lengths[0])]
    return [(name, simplify_type(content))]


def simplify_type(cells: ArrowArray) -> ArrowArray:
    """Return `cells` as integers, floats or text. A duration becomes seconds."""
    cell_type = cells.type
    if cell_type in _FLOAT_TYPES or cell_type == TEXT_TYPE or pa.types.is_integer(cell_type):
        return cells
    if pa.types.is_dictionary(cell_type):
        return simplify_type(cells.cast(cell_type.value_type))
    if pa.types.is_null(cell_type) or pa.types.is_floating(cell_type):
        return cells.cast(pa.float32())
    if pa.types.is_decimal(cell_type) and cell_type.scale > 0:  # Integral ones stay text, since they may be long ids.
        return cells.cast(TEXT_TYPE).cast(pa.float64())
    if pa.types.is_duration(cell_type):
        return pa.array(cells.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    try:
        return cells.cast(TEXT_TYPE)
    except pa.ArrowException:
        return pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()], TEXT_TYPE)
