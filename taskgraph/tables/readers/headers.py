"""Finds the row of a text file or a worksheet that names the columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from taskgraph.diagnostics import make_error
from taskgraph.tables.number_parsing import is_blank, is_number
from taskgraph.tables.raw_table import ReadContext
from taskgraph.tables.size_limits import check_column_count

HEAD_ROWS = 60  # searched for the header
MAX_COMPARED_CELLS = 200  # of a row; they suffice to distinguish names from values
SAMPLE_ROW_COUNT = 5  # rows under a candidate header that show which columns are numeric
MIN_WIDTH_FRACTION = 0.6  # of the fullest row's cells; a row with fewer is a title or a note
_QUALTRICS_IMPORT_ID = re.compile(r"""\{["']ImportId["']""")
_QUALTRICS_CAPTIONS = {("StartDate", "Start Date"), ("ResponseId", "Response ID")}  # (name, the cell under it)

type Row = tuple[int, list[str]]  # the number of its first line, and its cells


@dataclass(frozen=True)
class Header:
    """The column names of a table, and where its examples start."""

    names: list[str]
    body_start: int  # the index of the first row after the header


def find_header(rows: Sequence[Row], file_name: str, context: ReadContext) -> Header:
    """Return the header among `rows`, the first rows of a file, unless the option `header` names its line.

    It is the first row that is about as full as the table, or a nearby row with more of the names that the spec uses.
    If that row holds values, the columns are numbered.
    """
    check_column_count(max((len(cells) for _, cells in rows), default=0), file_name, context.span)
    filled_rows = {
        index: [cell.strip() for cell in cells] for index, (_, cells) in enumerate(rows) if "".join(cells).strip()
    }
    if not filled_rows:
        raise make_error(f"{file_name} is empty", context.span, "save or export it again")
    header_line = context.options.header
    if header_line:
        for index in filled_rows:
            if rows[index][0] == header_line:
                return _build_header(rows, index)
        message = f"line {header_line} of {file_name} names no columns"
        raise make_error(message, context.options.get_span("header"), "lines count from 1")

    # The first cell counts even if it is empty, as it is above a row index.
    widths = {index: 1 + sum(map(bool, cells[1:])) for index, cells in filled_rows.items()}
    sorted_widths = sorted(widths.values())
    typical_width = max(sorted_widths[len(sorted_widths) * 3 // 4], MIN_WIDTH_FRACTION * sorted_widths[-1])
    full_index = next(index for index, width in widths.items() if width >= typical_width)
    numbered_header = Header([f"column_{index + 1}" for index in range(len(filled_rows[full_index]))], full_index)
    if header_line == 0:
        return numbered_header

    indices_above = [index for index in reversed(filled_rows) if index < full_index]
    indices_below = [index for index in filled_rows if index > full_index]
    candidates = [full_index, *indices_above, *indices_below[:1]]
    name_counts = [_count_spec_names(filled_rows[index], context) for index in candidates]
    if max(name_counts):
        return _build_header(rows, candidates[name_counts.index(max(name_counts))])
    rows_below = [filled_rows[index] for index in indices_below[:SAMPLE_ROW_COUNT]]
    if not _holds_values(filled_rows[full_index], rows_below):
        return _build_header(rows, full_index)
    for index in indices_above:  # A header may lack some names.
        if widths[index] > max(1, typical_width / 2) and not _holds_values(filled_rows[index], rows_below):
            return _build_header(rows, index)

    line_number = rows[full_index][0]
    hint = f"if line {line_number} does name them, set header = {line_number}; header = 0 says that none does"
    context.warn(f'{file_name} has no header, so its columns are called "column_1", "column_2" and so on', hint)
    return numbered_header


def _count_spec_names(cells: list[str], context: ReadContext) -> int:
    """Count the `cells` that name a column which the spec reads as text."""
    return sum(context.is_read_as_text(cell) and not is_number(cell) for cell in cells[:MAX_COMPARED_CELLS])


def _build_header(rows: Sequence[Row], header_index: int) -> Header:
    """Return the header at `header_index` of `rows`.

    The body starts after the rows that Qualtrics adds: each question's text and, in text files, the import ids.
    """
    names = [cell.strip() for cell in rows[header_index][1]]
    body_start = header_index + 1
    for index, (_, cells) in enumerate(rows[header_index + 1 : header_index + 3], header_index + 1):
        has_import_ids = any(map(_QUALTRICS_IMPORT_ID.match, cells[:MAX_COMPARED_CELLS]))
        if has_import_ids or _QUALTRICS_CAPTIONS & set(zip(names, cells, strict=False)):
            body_start = index + 1
    return Header(names, body_start)


def _holds_values(cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether `cells` are an example and not a header.

    An example has numbers, has no word above a numeric column of `rows_below`, and is not a run of years or indices.
    """
    cells = cells[:MAX_COMPARED_CELLS]
    for index, cell in enumerate(cells):
        cells_below = [row[index] for row in rows_below if index < len(row) and not is_blank(row[index])]
        if cells_below and all(map(is_number, cells_below)) and not is_number(cell) and not is_blank(cell):
            return False
    numbers = [cell for cell in cells if is_number(cell)]
    if not numbers:
        return False
    if not all(map(str.isdecimal, numbers)):
        return True
    steps = set(np.diff([float(number) for number in numbers]))
    is_sequence = steps == {1} or (len(steps) == 1 and len(numbers) > 3 and min(steps) > 0)
    return not is_sequence
