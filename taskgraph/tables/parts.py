"""Streams a table in parts for prediction, so that memory use does not depend on its length."""

import codecs
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from taskgraph.diagnostics import make_error
from taskgraph.graph.plan import DataSpec
from taskgraph.tables.columns import RowLocations, open_parquet
from taskgraph.tables.conventions import ReadConventions
from taskgraph.tables.decimal_marks import apply_decimal_marks
from taskgraph.tables.file_access import detect_encoding, open_decompressed, to_utf8, translate_read_errors
from taskgraph.tables.filling import DownFiller
from taskgraph.tables.loader import load_table
from taskgraph.tables.raw_table import RawTable, ReadContext, ReadLog, mask_missing_values
from taskgraph.tables.readers.delimited import find_layout, read_body
from taskgraph.tables.readers.dialects import Dialect
from taskgraph.tables.readers.dispatch import HDF5_SIGNATURE, PARQUET_SIGNATURE, is_delimited
from taskgraph.tables.readers.media_directory import are_media_files
from taskgraph.tables.readers.opensmile import is_opensmile
from taskgraph.tables.readers.readstat import READSTAT_SIGNATURES
from taskgraph.tables.readers.typed import build_parquet_table
from taskgraph.tables.reshape import Reshaper
from taskgraph.tables.table import Table

PART_BYTES = 1 << 24
MIN_PARQUET_PART_ROWS = 256
# Of Parquet inside an archive, workbooks, and the files of SPSS, Stata and SAS.
_BINARY_SIGNATURES = (
    PARQUET_SIGNATURE,
    b"PK\x03\x04",
    b"\xd0\xcf",
    *(signature[:4] for signature in READSTAT_SIGNATURES),
)


def iter_table_parts(
    data: DataSpec, text_columns: Collection[str], conventions: ReadConventions | None = None
) -> Iterator[Table]:
    """Yield the rows of `data` to predict, in parts if it is one long Parquet or delimited file.

    Any other table is yielded whole, as is one with `pool`, `rows` or joins. A row of blanks is kept. Columns that
    match `text_columns` keep their spelling, and `conventions` are those of the training table.
    """
    options = data.options
    is_streamed = False
    if data.file.is_file() and not (options.pool or options.rows or data.joins or are_media_files([data.file])):
        log = ReadLog(True, conventions)
        filler = DownFiller()
        context = Reshaper(data, text_columns, log, is_prediction=True).make_read_context()
        for part in _iter_raw_parts(data.file, context):
            is_streamed = True
            reshaper = Reshaper(data, text_columns, log, is_prediction=True, filler=filler)
            part = apply_decimal_marks(mask_missing_values(part, context), context)
            part = reshaper.finish(reshaper.derive_available_columns(reshaper.reshape_file(part)))
            if len(part):
                yield Table(part, np.zeros(len(part), bool), reshaper.text_columns, log, data.file.parent)
    if not is_streamed:
        yield load_table(data, text_columns, is_prediction=True, conventions=conventions)


def _iter_raw_parts(path: Path, context: ReadContext) -> Iterator[RawTable]:
    """Yield the parts of the file `path`, or nothing if it is short or its format must be read whole."""
    with translate_read_errors(path, context.span), path.open("rb") as file:
        signature = file.read(4)
    if signature == PARQUET_SIGNATURE:
        yield from _iter_parquet_parts(path, context)
        return
    if signature == HDF5_SIGNATURE:
        return
    with open_decompressed(path, context.span, context.options.sheet) as (stream, member_name):
        signature = stream.read(4)
        if len(stream.read(PART_BYTES)) < PART_BYTES:
            return
        stream.seek(0)
        is_utf16 = signature[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) and signature != codecs.BOM_UTF32_LE
        if not is_utf16 and (b"\0" in signature or signature.startswith(_BINARY_SIGNATURES)):
            return
        # Latin-1 maps each byte to one character, so that each part can be decoded as a whole file is.
        with io.TextIOWrapper(stream, "utf-16" if is_utf16 else "latin-1", errors="replace") as text:
            yield from _iter_delimited_parts(text, is_utf16, path.name, Path(member_name).suffix.lower(), context)


def _iter_parquet_parts(path: Path, context: ReadContext) -> Iterator[RawTable]:
    """Yield parts of about `PART_BYTES` from the Parquet file `path`, or nothing if it is smaller than one."""
    try:
        with open_parquet(path) as file:
            metadata = file.metadata
            group_sizes = (metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
            byte_count = max(sum(group_sizes), 8 * metadata.num_rows * metadata.num_columns)
            if byte_count <= PART_BYTES:
                return
            first_row = 0
            for batch in file.iter_batches(max(MIN_PARQUET_PART_ROWS, metadata.num_rows * PART_BYTES // byte_count)):
                columns = list(zip(batch.schema.names, batch.columns, strict=True))
                yield build_parquet_table(
                    path.name, columns, range(first_row, first_row + len(batch)), metadata, context
                )
                first_row += len(batch)
    except (OSError, pa.ArrowException) as error:
        raise make_error(f"cannot read {path.name} as Parquet: {error}", context.span, "save it again") from None


def _iter_delimited_parts(
    text: IO[str], is_utf16: bool, file_name: str, suffix: str, context: ReadContext
) -> Iterator[RawTable]:
    """Yield parts of about `PART_BYTES` from `text`, or nothing if it is not plain delimited text.

    Unless `is_utf16`, `text` holds the bytes of the file as Latin-1.
    """
    encoding = None  # The first part that is not ASCII decides it.

    def convert_to_utf8(chunk: str) -> bytes:
        nonlocal encoding
        if is_utf16:
            return chunk.encode()
        data = chunk.encode("latin-1")
        encoding = encoding or detect_encoding(data, file_name, context)
        return to_utf8(data, file_name, context, encoding)

    chunk = text.read(PART_BYTES) + text.readline()
    head = convert_to_utf8(chunk)
    if not is_delimited(head, suffix):
        return
    first_line, dialect, column_names, decimal_mark = find_layout(head, file_name, suffix, context)
    if is_opensmile(column_names):  # Its duplicate rows are found by comparing all rows.
        return
    line_offset = 0
    row_offset = 0
    while chunk:
        content = convert_to_utf8(_extend_past_quote(chunk, text, dialect))
        chunk = text.read(PART_BYTES) + text.readline()
        part_name = f"the part of {file_name} after line {line_offset}" if line_offset else file_name
        part_context = replace(context, is_last_part=not chunk)
        part = read_body(content, first_line, dialect, column_names, part_name, part_context, decimal_mark)
        locations = RowLocations.from_file("line", file_name, part.locations.numbers + line_offset)
        locations = replace(locations, rows=part.locations.rows + row_offset)
        yield RawTable(file_name, [replace(column, locations=locations) for column in part.columns], locations)
        first_line = 1
        line_offset += content.count(b"\n")
        row_offset = locations.rows.max(initial=row_offset)


def _extend_past_quote(chunk: str, text: IO[str], dialect: Dialect) -> str:
    """Extend `chunk` with lines from `text` until it no longer ends inside a quoted cell.

    At most `PART_BYTES` characters are added, so a quote that is never closed does not load the whole file.
    """
    if not dialect.quote:
        return chunk
    quote = dialect.quote
    escape = re.escape(dialect.escape or "")
    inside = f"[^{quote}{escape}]++|{quote}{quote}" + (f"|{escape}." if escape else "")
    cell = re.compile(rf"{quote}(?<![^{re.escape(dialect.separator)}\n]{quote})(?:{inside})*+({quote}?)", re.DOTALL)

    def ends_in_cell(content: str) -> bool:
        return "" in cell.findall(content)

    lines = [chunk]
    added_length = 0
    is_open = ends_in_cell(chunk)
    while is_open and added_length < PART_BYTES and (line := text.readline()):
        lines.append(line)
        added_length += len(line)
        is_open = ends_in_cell(quote + line)
    return "".join(lines)
