"""Reads CSV and other delimited text."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from taskgraph.diagnostics import make_error
from taskgraph.tables.column_names import normalize_whitespace
from taskgraph.tables.columns import TEXT_TYPE, ArrowArray, RowLocations
from taskgraph.tables.number_parsing import (
    MISSING_TOKENS,
    check_thousands_separator,
    detect_decimal_mark,
    find_cells_with_marks,
    is_blank,
    is_number,
)
from taskgraph.tables.raw_table import RawTable, ReadContext, build_raw_table
from taskgraph.tables.readers.dialects import Dialect, find_dialect, is_well_quoted, iter_lines, resolve_quoting
from taskgraph.tables.readers.footers import drop_non_data_rows
from taskgraph.tables.readers.headers import HEAD_ROWS, Row, find_header
from taskgraph.tables.readers.opensmile import is_opensmile
from taskgraph.tables.readers.typed import simplify_type
from taskgraph.tables.size_limits import check_column_count, check_memory

HEAD_BYTES = 1 << 17  # examined to detect the layout
MIN_HEAD_LINES = 8  # examined however long they are, so that a wide table shows more than its header


class Layout(NamedTuple):
    """What the start of a delimited file says about the rest."""

    first_line: int  # the number, from 1, of the line on which the rows start
    dialect: Dialect
    column_names: list[str]
    decimal_mark: str | None  # None if no cell shows it


def read_delimited(data: bytes, file_name: str, suffix: str, context: ReadContext) -> RawTable:
    """Read the UTF-8 text in `data`, from a file with the extension `suffix`, as a table."""
    first_line, dialect, column_names, decimal_mark = find_layout(data, file_name, suffix, context)
    if is_opensmile(column_names):
        context = context.with_text_columns({"name"})
    return read_body(data, first_line, dialect, column_names, file_name, context, decimal_mark)


def find_layout(data: bytes, file_name: str, suffix: str, context: ReadContext) -> Layout:
    """Detect the dialect, the header and the decimal mark from the first lines of `data`."""
    header_line = context.options.header or 0
    head = _read_head(data, HEAD_ROWS + header_line, MIN_HEAD_LINES + header_line)
    top_line = head[: head.find("\n")]
    check_column_count(max(map(top_line.count, ",;\t")), file_name, context.span)
    dialect = find_dialect(data, head, suffix, context.options)
    rows = list(islice(dialect.iter_rows(iter_lines(data)), max(2, head.count("\n") + 1)))
    _, top_cells = rows[0]
    if top_cells and top_cells[0].startswith("sep="):  # Excel's declaration of the separator
        rows[0] = (1, [])
    header = find_header(rows, file_name, context)
    body = rows[header.body_start :]
    decimal_mark = context.options.decimal or _find_decimal_mark(body, dialect, file_name, context)
    first_line = body[0][0] if body else len(data) + 2  # past the end
    return Layout(first_line, dialect, header.names, decimal_mark)


def read_body(
    data: bytes,
    first_line: int,
    dialect: Dialect,
    column_names: Sequence[str],
    file_name: str,
    context: ReadContext,
    decimal_mark: str | None,
) -> RawTable:
    """Read the rows of `data` from `first_line` on, as the columns `column_names`.

    Arrow parses the bytes directly if it can. Rows of uneven length, or with spaces before quotes, are first rewritten.
    """
    offset = sum(map(len, islice(io.BytesIO(data), first_line - 1)))
    training = context.log.training_conventions
    if training and not context.options.decimal:
        # `apply_decimal_marks` needs the text of any column that this file's mark would read otherwise.
        file_mark = decimal_mark or "."
        context = context.with_text_columns(
            {normalize_whitespace(name) for name in column_names if training.get_decimal_mark(name) != file_mark}
        )
    dialect = resolve_quoting(data, offset, dialect, len(column_names), is_quote_stated=bool(context.options.quote))
    space_before_quote = f"{re.escape(dialect.separator)} +[\"']".encode()
    arrays = None
    if not re.search(space_before_quote, data[offset : offset + HEAD_BYTES]):
        arrays = _parse_with_arrow(data, offset, dialect, column_names, context, decimal_mark)
    if arrays is None:
        rows = ((first_line - 1 + line, cells) for line, cells in dialect.iter_rows(iter_lines(data, offset)))
        checked_rows = _iter_checked_rows(rows, data, dialect, file_name, context)
        return read_rows(checked_rows, column_names, "line", file_name, context, decimal_mark, data)

    line_numbers = first_line + np.arange(len(arrays[0]))
    if dialect.is_multiline and len(line_numbers) != _count_lines(data, offset):
        break_counts = np.zeros_like(line_numbers)
        for array in arrays:
            if array.type == TEXT_TYPE:
                break_counts = break_counts + pc.count_substring(array, "\n").to_numpy()
        line_numbers += np.cumsum(break_counts) - break_counts
        lines = data.split(b"\n")
        for row in np.flatnonzero(break_counts):
            _check_quotes(lines, line_numbers[row], break_counts[row], dialect, file_name, context)
    locations = RowLocations.from_file("line", file_name, line_numbers)
    table = build_raw_table(file_name, column_names, arrays, locations, context, decimal_mark)
    return drop_non_data_rows(table, context, data)


def read_rows(
    rows: Iterable[Row],
    column_names: Sequence[str],
    row_noun: str,
    file_name: str,
    context: ReadContext,
    decimal_mark: str | None,
    text: bytes = b"",
) -> RawTable:
    """Read `rows`, which may differ in length, as the columns `column_names`.

    They are rewritten as regular CSV, so that one parser gives all cells their types. `row_noun` is what messages call
    a row, such as "line". `text` is the content of the file, if it is a text file.
    """
    column_count = len(column_names)
    row_numbers = []
    row_lengths = []
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row_number, cells in rows:
        if "".join(cells[column_count:]).strip():
            message = (
                f"{row_noun} {row_number} of {file_name} has {len(cells)} cells, and the header has {column_count}"
            )
            hint = "put quotes around a cell that holds the separator, or name every column; or set `separator`"
            raise make_error(message, context.span, hint)
        row_lengths.append(len(cells))
        row_numbers.append(row_number)
        check_memory(8 * column_count * len(row_numbers), file_name, context.span, "save it as Parquet")
        writer.writerow([cell.strip() for cell in cells[:column_count]] + [""] * (column_count - len(cells)))
    regular_csv = buffer.getvalue().encode()
    arrays = _parse_with_arrow(regular_csv, 0, Dialect(), column_names, context, decimal_mark, use_single_block=True)
    if arrays is None:
        hint = "save it as CSV with UTF-8 text, or as Parquet"
        raise make_error(f"cannot read {file_name} as a table", context.span, hint)
    # A trailing separator may be on the header alone, or on every row but the header.
    named_count = max((index + 1 for index, name in enumerate(column_names) if name), default=0)
    is_short = np.array(row_lengths) < max(named_count, statistics.mode(row_lengths or [0]))
    locations = RowLocations.from_file(row_noun, file_name, row_numbers)
    table = build_raw_table(file_name, column_names, arrays, locations, context, decimal_mark)
    return drop_non_data_rows(table, context, text, is_short)


def _parse_with_arrow(
    data: bytes,
    offset: int,
    dialect: Dialect,
    column_names: Sequence[str],
    context: ReadContext,
    decimal_mark: str | None,
    use_single_block: bool = False,
) -> list[ArrowArray] | None:
    """Parse `data` from byte `offset` on into one array for each column. Return None if a row has the wrong length.

    With `use_single_block`, no row is too long for Arrow, but parsing uses one thread.
    """
    if offset >= len(data):
        return [pa.array([], TEXT_TYPE) for _ in column_names]
    fields = list(map(str, range(len(column_names))))
    text_types = {
        field: TEXT_TYPE for field, name in zip(fields, column_names, strict=True) if context.is_read_as_text(name)
    }
    _, first_cells = next(dialect.iter_rows(iter_lines(data, offset)))
    plain_number = re.compile(rf"[-+\deE{decimal_mark or '.'}]+")
    likely_types = {
        field: pa.float64() if plain_number.fullmatch(cell) and is_number(cell) else TEXT_TYPE
        for field, cell in zip(fields, map(str.strip, first_cells), strict=False)
        if not is_blank(cell)
    }
    parse_options = arrow_csv.ParseOptions(
        delimiter=dialect.separator,
        quote_char=dialect.quote or False,
        escape_char=dialect.escape or False,
        newlines_in_values=dialect.is_multiline,
        ignore_empty_lines=False,
    )
    block_size = min(len(data) + 1, 1 << 30) if use_single_block else max(1 << 22, len(column_names) << 12)
    read_options = arrow_csv.ReadOptions(column_names=fields, block_size=block_size)
    # Stating the types that the first row suggests saves much time and memory. If they are wrong, Arrow infers them.
    for column_types in (likely_types | text_types, text_types):
        convert_options = arrow_csv.ConvertOptions(
            column_types=column_types,
            null_values=MISSING_TOKENS,
            true_values=[],
            false_values=[],
            decimal_point=decimal_mark or ".",
        )
        with suppress(pa.ArrowInvalid):
            table = arrow_csv.read_csv(pa.py_buffer(data)[offset:], read_options, parse_options, convert_options)
            return list(map(simplify_type, table.columns))
    return None


def _count_lines(data: bytes, offset: int) -> int:
    line_end_count = data.count(b"\n", offset)
    return line_end_count if data.endswith(b"\n") else line_end_count + 1


def _read_head(data: bytes, max_line_count: int, min_line_count: int) -> str:
    """Return up to `max_line_count` lines of `data`. Stop at `HEAD_BYTES`, but not before `min_line_count` lines."""
    lines = []
    size = 0
    for line in islice(iter_lines(data), max_line_count):
        lines.append(line)
        size += len(line)
        if size > HEAD_BYTES and len(lines) >= min_line_count:
            break
    return "".join(lines)


def _find_decimal_mark(rows: Sequence[Row], dialect: Dialect, file_name: str, context: ReadContext) -> str | None:
    """Return the decimal mark that `rows` show, if any, and record the separator of `dialect` in the log.

    Semicolons suggest a locale in which 1.234 is an integer, so there such a number alone is an error, unless training
    has settled its meaning.
    """
    marked_cells = find_cells_with_marks(cell for _, cells in rows for cell in cells)
    mark = detect_decimal_mark(marked_cells)
    if dialect.separator not in context.log.conventions.separators:
        context.log.conventions.separators.append(dialect.separator)
    training = context.log.training_conventions
    if not mark and dialect.separator == ";" and not (training and ";" in training.separators):
        check_thousands_separator(marked_cells, file_name, context.span)
    return mark


def _iter_checked_rows(
    rows: Iterable[Row], data: bytes, dialect: Dialect, file_name: str, context: ReadContext
) -> Iterator[Row]:
    """Yield `rows`, after checking the quotes of each that spans several lines of `data`."""
    lines: list[bytes] = []
    for line_number, cells in rows:
        if break_count := "".join(cells).count("\n"):
            lines = lines or data.split(b"\n")
            _check_quotes(lines, line_number, break_count, dialect, file_name, context)
        yield line_number, cells


def _check_quotes(
    lines: list[bytes], first_line: int, break_count: int, dialect: Dialect, file_name: str, context: ReadContext
) -> None:
    """Raise if the row at `first_line`, which has `break_count` line breaks, is not quoted properly.

    A stray quote would otherwise merge the following rows into one cell.
    """
    row_lines = (line.decode() + "\n" for line in lines[first_line - 1 : first_line + break_count])
    if not is_well_quoted(row_lines, dialect):
        hint = "close the quote, and double any quote inside a cell; if quotes mean nothing here, set quote = none"
        raise make_error(f"a quote on line {first_line} of {file_name} is not closed", context.span, hint)
