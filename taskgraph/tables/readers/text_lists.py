"""Applies `rows` to a flat table whose cells spell lists, as pandas saves them in a CSV file or a workbook."""

import ast
import json
import re
import warnings
from dataclasses import replace
from typing import Any

from taskgraph.diagnostics import make_error, suggest_name
from taskgraph.tables.columns import Column, cast_to_floats
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.readers.nested import RECORD, explode_records

_SOURCE_ROW = "source row index"  # a temporary field of each record
_SCALAR = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.e+-]*+""")
_NUMPY_ARRAY = re.compile(rf"\[\s*+(?:(?:{_SCALAR.pattern})\s*+)*+\]")  # it has no commas


def expand_text_lists(table: RawTable, context: ReadContext) -> RawTable:
    """Return `table` with a row for each item of the lists that `rows` names, unless it has such rows already."""
    options = context.options
    if not options.rows or any(column.is_counter and column.is_metadata for column in table.columns):
        return table
    names = [name for path in options.rows for name in (path, path.partition(".")[0])]
    named_columns = {
        name: table.get_column(name, options.get_span("rows")) for name in names if table.find_columns(name)
    }
    list_columns = {name: column for name, column in named_columns.items() if _holds_lists(column)}
    if not list_columns:
        if context.keeps_blank_rows or table.find_columns(RECORD):
            return table
        if named_columns:
            hint = "remove `rows` if the table has a row for each item already"
        else:
            hint = suggest_name(options.rows[0], (column.name for column in table.columns))
        message = f'`rows` names "{options.rows[0]}", which is not a list in {table.name}'
        raise make_error(message, options.get_span("rows"), hint)
    list_columns |= {entry.field: column for entry in options.lookup for column in table.find_columns(entry.field)}
    records: list[dict[str, Any]] = [{_SOURCE_ROW: index} for index in range(len(table))]
    for name, column in list_columns.items():
        for index, text in enumerate(column.to_strings()):
            try:
                records[index][name] = _parse_literal(text) if text else None
            except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
                message = f'"{column.name}" at {table.locations[index]} is not a list: {text[:40]}'
                hint = 'write each list in full, as in ["a", "b"], or save the table as JSON or Parquet'
                raise make_error(message, options.get_span("rows"), hint) from None
    items = explode_records(records, table.locations, table.name, context)
    source_rows = items.get_column(_SOURCE_ROW, None)
    other_columns = replace(table, columns=[column for column in table.columns if column not in list_columns.values()])
    repeated_columns = other_columns.take(cast_to_floats(source_rows.array).astype(int)).columns
    columns = [replace(column, locations=items.locations) for column in repeated_columns]
    for column in items.columns:
        if column is not source_rows:
            is_name_used = bool(other_columns.find_columns(column.name))
            columns.append(replace(column, name=f"{column.name}.1") if is_name_used else column)
    return replace(items, columns=columns)


def _holds_lists(column: Column) -> bool:
    """Return whether most filled cells of `column` start as a list does. A lone bracket may be a word."""
    texts = [text for text in column.to_strings() if text] if column.is_text else []
    return 2 * sum(len(text) > 1 and text[0] in "[{(" for text in texts) > len(texts)


def _parse_literal(text: str) -> Any:
    """Parse `text` as JSON, or as a Python literal or NumPy array. No code is evaluated."""
    if _NUMPY_ARRAY.fullmatch(text):
        text = f"[{', '.join(_SCALAR.findall(text))}]"
    try:
        return json.loads(text)
    except ValueError:
        pass
    if "..." in _SCALAR.sub("", text) or re.search(r"\0\s+\0", _SCALAR.sub("\0", text)):
        raise ValueError("the list is abbreviated, or lacks a comma")  # Python would concatenate adjacent strings
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
