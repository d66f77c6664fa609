"""Reads workbooks: xlsx, xlsb, xls and ods."""

import io
import zipfile
from collections.abc import Iterator
from functools import partial
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from taskgraph.diagnostics import SpecError, format_list, make_error, suggest_name
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.tables.column_names import normalize_column_name
from taskgraph.tables.number_parsing import (
    check_thousands_separator,
    detect_decimal_mark,
    find_cells_with_marks,
    is_number,
)
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.readers.delimited import read_rows
from taskgraph.tables.readers.headers import HEAD_ROWS, Row, find_header
from taskgraph.tables.size_limits import check_decompressed_size

_ODF_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
type MergedRange = tuple[tuple[int, int], tuple[int, int]]  # (row, column) of the first and the last cell


def read_excel(data: bytes, file_name: str, context: ReadContext) -> RawTable:
    """Read one sheet of the workbook in `data`. The value of a merged cell is repeated in each cell that it covers."""
    sheet, merged_ranges, table_name = _load_sheet(data, file_name, context)
    rows = _read_sheet_rows(sheet, context)
    top, left = sheet.start or (0, 0)
    merged_blocks = [
        (range(first_row - top, min(last_row - top + 1, len(rows))), slice(first_column - left, last_column - left + 1))
        for (first_row, first_column), (last_row, last_column) in merged_ranges
        if 0 <= first_column - left < sheet.width and 0 <= first_row - top < len(rows)
    ]
    # Fill downwards before the header is detected, since a column name may be merged over two rows.
    for row_indices, column_slice in merged_blocks:
        value = rows[row_indices.start][1][column_slice.start]
        for index in row_indices:
            rows[index][1][column_slice.start] = value

    marked_cells = find_cells_with_marks(
        cell for row in sheet.to_python(nrows=HEAD_ROWS) for cell in row if isinstance(cell, str)
    )
    if not context.options.decimal and detect_decimal_mark(marked_cells) != ".":
        check_thousands_separator(marked_cells, table_name, context.span)
    header = find_header(rows[: HEAD_ROWS + (context.options.header or 0)], table_name, context)
    for row_indices, column_slice in merged_blocks:
        if row_indices.start >= header.body_start:
            for index in row_indices:
                _fill_across(rows[index], column_slice, table_name, context)
    return read_rows(rows[header.body_start :], header.names, "row", table_name, context, context.options.decimal)


def _load_sheet(data: bytes, file_name: str, context: ReadContext) -> tuple[CalamineSheet, list[MergedRange], str]:
    """Return the chosen sheet of the workbook in `data`, its merged ranges, and its name for messages."""
    ods_content = b""
    try:
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                uncompressed_size = sum(member.file_size for member in archive.infolist())
                check_decompressed_size(uncompressed_size, len(data), file_name, context.span)
                if "content.xml" in archive.namelist():
                    ods_content = archive.read("content.xml")
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
            sheet = _choose_sheet(workbook, file_name, context, load_merged_cells=not ods_content)
            merged_ranges = _iter_ods_merges(ods_content, sheet.name) if ods_content else sheet.merged_cell_ranges
            table_name = f'sheet "{sheet.name}" of {file_name}' if len(workbook.sheet_names) > 1 else file_name
            return sheet, list(merged_ranges or ()), table_name
    except SpecError:
        raise
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError, ValueError) as error:
        hint = "save it again as .xlsx, without a password"
        raise make_error(f"cannot read {file_name} as a workbook: {error}", context.span, hint) from None


def _fill_across(row: Row, column_slice: slice, table_name: str, context: ReadContext) -> None:
    """Repeat the merged cell of `row` over `column_slice`. If it is text and alone in its row, clear it instead."""
    row_number, cells = row
    value = cells[column_slice.start]
    width = len(cells[column_slice])
    if width > 1 and value and sum(map(bool, cells)) == 1 and not is_number(value):
        message = f"row {row_number} of {table_name} is a note or a heading; it is left out"
        context.warn(message, "unmerge it if it is an example")
        value = ""
    cells[column_slice] = [value] * width


def _iter_ods_merges(content: bytes, sheet_name: str) -> Iterator[MergedRange]:
    """Yield the merged ranges of `sheet_name` in the XML `content` of an .ods file, for which calamine gives none."""
    if b"-spanned" not in content:
        return
    sheets = ElementTree.fromstring(content).iter(f"{_ODF_NAMESPACE}table")
    matching_sheets = (sheet for sheet in sheets if sheet.get(f"{_ODF_NAMESPACE}name") == sheet_name)
    rows = (row for sheet in matching_sheets for row in sheet.iter(f"{_ODF_NAMESPACE}table-row"))
    top = 0
    for row in rows:
        left = 0
        for cell in row:
            height = _get_count(cell, "rows-spanned")
            width = _get_count(cell, "columns-spanned")
            if (height, width) != (1, 1):
                yield (top, left), (top + height - 1, left + width - 1)
            left += _get_count(cell, "columns-repeated")
        top += _get_count(row, "rows-repeated")


def _get_count(element: ElementTree.Element, attribute: str) -> int:
    return int(element.get(f"{_ODF_NAMESPACE}number-{attribute}", 1))


def _choose_sheet(
    workbook: CalamineWorkbook, file_name: str, context: ReadContext, load_merged_cells: bool
) -> CalamineSheet:
    """Return the sheet that the option `sheet` names, or else the one with the most columns that the spec names."""
    sheet_names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=load_merged_cells)
    requested_name = context.options.sheet
    # If the workbook is in an archive, the option may have named the workbook itself.
    if requested_name and not file_name.startswith(f"{requested_name} in "):
        for name in sheet_names:
            if normalize_column_name(name) == normalize_column_name(requested_name):
                return load_sheet(name)
        message = f'{file_name} has no sheet "{requested_name}"'
        raise make_error(message, context.options.get_span("sheet"), suggest_name(requested_name, sheet_names))

    sheets = [sheet for sheet in map(load_sheet, sheet_names) if sheet.height]
    if not sheets:
        raise make_error(f"{file_name} is empty", context.span, "save or export it again")
    match_counts = [_count_spec_columns(sheet, context) for sheet in sheets]
    best_sheets = [sheet for sheet, count in zip(sheets, match_counts, strict=True) if count == max(match_counts)]
    if len(best_sheets) > 1:
        candidates = format_list(sheet.name for sheet in best_sheets)
        message = f"{file_name} has several sheets that could be the table: {candidates}"
        raise make_error(message, context.span, f"choose one: sheet = {format_spec_value(best_sheets[0].name)}")
    return best_sheets[0]


def _count_spec_columns(sheet: CalamineSheet, context: ReadContext) -> int:
    """Return the largest number of the spec's text columns that one of the first rows of `sheet` names."""
    return max(
        sum(map(context.is_read_as_text, set(cells))) for _, cells in _read_sheet_rows(sheet, context, HEAD_ROWS)
    )


def _read_sheet_rows(sheet: CalamineSheet, context: ReadContext, max_row_count: int | None = None) -> list[Row]:
    """Return the rows of `sheet` as text. Numbers get the decimal mark with which they will be parsed."""
    mark = context.options.decimal or "."
    top, _ = sheet.start or (0, 0)
    rows = []
    for row_number, values in enumerate(sheet.to_python(nrows=max_row_count), top + 1):
        cells = [
            repr(value).removesuffix(".0").replace(".", mark) if type(value) is float else str(value)
            for value in values
        ]
        rows.append((row_number, cells))
    return rows
