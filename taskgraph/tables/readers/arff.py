"""Reads ARFF. liac-arff and SciPy are not used, since each rejects some of what Weka and openSMILE write."""

import re
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.diagnostics import make_error
from taskgraph.tables.column_names import normalize_whitespace
from taskgraph.tables.columns import Column
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.readers.delimited import read_body, read_rows
from taskgraph.tables.readers.dialects import Dialect
from taskgraph.tables.readers.headers import Row
from taskgraph.tables.size_limits import check_column_count

_DATA_LINE = re.compile(rb"^[ \t]*@data\b.*\n?", re.IGNORECASE | re.MULTILINE)
_QUOTED = r"""'(?:\\.|[^'\\\n])*+'|"(?:\\.|[^"\\\n])*+\""""
_ATTRIBUTE = re.compile(rf"^[ \t]*@attribute[ \t]+({_QUOTED}|[^\s{{]+)[ \t]*(.*)", re.IGNORECASE | re.MULTILINE)
_TOKEN = re.compile(rf"{_QUOTED}|%.*|[{{}}]|[^\s,%{{}}]+")
_SPACED_TOKEN = re.compile(rf"{_QUOTED}|%.*|[{{}}]|[^\s,%{{}}]+(?: +[^\s,%{{}}]+)*")  # as in 1,New York,2
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_NON_CSV_SYNTAX = (b'"', b"{", b"%", b"\\", b"\t", b" '", b"' ", b"'?'")  # Without these, the CSV parser suffices.
_NUMERIC_TYPES = ("numeric", "real", "integer")


def read_arff(data: bytes, file_name: str, context: ReadContext) -> RawTable:
    """Read the dense or sparse ARFF file in `data`, which is UTF-8."""
    data_line = _DATA_LINE.search(data)
    attributes = _ATTRIBUTE.findall(data[: data_line.start()].decode()) if data_line else []
    if not (data_line and attributes):
        raise make_error(f"{file_name} has no @attribute lines before a @data line", context.span, "ARFF needs both")
    check_column_count(len(attributes), file_name, context.span)
    column_names = [_unquote(name) for name, _ in attributes]
    attribute_types = [attribute_type.strip() for _, attribute_type in attributes]
    if any(attribute_type.lower().startswith("relational") for attribute_type in attribute_types):
        raise make_error(f"{file_name} has a relational attribute", context.span, "save one row for each example")

    text_types = {
        normalize_whitespace(name): attribute_type
        for name, attribute_type in zip(column_names, attribute_types, strict=True)
        if not _is_numeric_type(attribute_type)
    }
    typed_context = context.with_text_columns(text_types)
    first_line = data.count(b"\n", 0, data_line.start()) + 2
    offset = data_line.end()
    is_csv = data.find(b",", offset) >= 0 and all(data.find(syntax, offset) < 0 for syntax in _NON_CSV_SYNTAX)
    if is_csv:
        table = read_body(data, first_line, Dialect(quote="'"), column_names, file_name, typed_context, ".")
    else:
        rows = _iter_rows(data[offset:].decode(), first_line, attribute_types, file_name, context)
        table = read_rows(rows, column_names, "line", file_name, typed_context, ".")
    columns = [
        _finish_text_column(column, text_types[column.name], is_csv) if column.name in text_types else column
        for column in table.columns
    ]
    return replace(table, columns=columns)


def _is_numeric_type(attribute_type: str) -> bool:
    return attribute_type.lower().startswith(_NUMERIC_TYPES)


def _finish_text_column(column: Column, attribute_type: str, has_question_marks: bool) -> Column:
    """Return `column` with null for its missing values, and marked as nominal if `attribute_type` lists classes.

    `has_question_marks` is whether the parser left ARFF's `?` in the cells.
    """
    classes = _parse_classes(attribute_type)
    missing_tokens = ["?"] if has_question_marks else []
    if "NULL" not in classes and not attribute_type.lower().startswith("string"):
        missing_tokens.append("NULL")  # openSMILE writes it for a class that it was not given.
    is_missing = pc.is_in(pc.utf8_trim_whitespace(column.array), pa.array(missing_tokens, column.array.type))
    return replace(column, content=pc.if_else(is_missing, None, column.array), is_nominal=bool(classes))


def _parse_classes(attribute_type: str) -> list[str]:
    """Return the classes of a nominal `attribute_type` such as `{a, b}`, or an empty list for any other type."""
    if not attribute_type.startswith("{"):
        return []
    return [_unquote(token) for token in _tokenize(attribute_type, _SPACED_TOKEN)[1:-1]]


def _tokenize(line: str, pattern: re.Pattern[str] = _TOKEN) -> list[str]:
    """Return the matches of `pattern` in `line`, without a trailing comment."""
    tokens = pattern.findall(line)
    return tokens[:-1] if tokens and tokens[-1].startswith("%") else tokens


def _iter_rows(
    body: str, first_line: int, attribute_types: list[str], file_name: str, context: ReadContext
) -> Iterator[Row]:
    """Yield the rows of `body`, numbered from `first_line`. A value that a sparse row omits is 0 or the first class."""
    column_count = len(attribute_types)
    default_cells = [
        "0" if _is_numeric_type(attribute_type) else next(iter(_parse_classes(attribute_type)), "")
        for attribute_type in attribute_types
    ]
    column_indices = {str(index): index for index in range(column_count)}
    for line_number, line in enumerate(body.split("\n"), first_line):
        tokens = _tokenize(line)
        if not tokens:
            continue
        if tokens[0] == "{":
            cells = _parse_sparse_row(tokens, default_cells, column_indices)
        else:
            if len(tokens) != column_count:
                tokens = _tokenize(line, _SPACED_TOKEN)
            is_valid = len(tokens) == column_count and "{" not in tokens
            cells = list(map(_parse_value, tokens)) if is_valid else None
        if cells is None:
            hint = f"a row has {column_count} values and no weight, with quotes around those that hold , % or braces"
            raise make_error(f"line {line_number} of {file_name} is not a row of ARFF", context.span, hint)
        yield line_number, cells


def _parse_sparse_row(tokens: list[str], default_cells: list[str], column_indices: dict[str, int]) -> list[str] | None:
    """Return the cells of the row `{index value, ...}` in `tokens`, or None if it is malformed."""
    index_tokens = tokens[1:-1:2]
    value_tokens = tokens[2:-1:2]
    if tokens[-1] != "}" or len(index_tokens) != len(value_tokens):
        return None
    cells = default_cells.copy()
    for index_token, value_token in zip(index_tokens, value_tokens, strict=True):
        if index_token not in column_indices:
            return None
        cells[column_indices[index_token]] = _parse_value(value_token)
    return cells


def _parse_value(token: str) -> str:
    return "" if token == "?" else _unquote(token)


def _unquote(text: str) -> str:
    if len(text) < 2 or text[0] not in "'\"" or text[-1] != text[0]:
        return text
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text[1:-1])
