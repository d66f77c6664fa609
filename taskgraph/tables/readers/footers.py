"""Drops the rows under a header that are not examples: empty rows, repeats of the header, notes and totals."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from taskgraph.diagnostics import make_error
from taskgraph.tables.number_parsing import is_number
from taskgraph.tables.raw_table import RawTable, ReadContext, find_empty_rows, is_empty
from taskgraph.tables.readers.subtotals import find_subtotals, read_row_values

MAX_FOOTER_ROWS = 10
MIN_SUMMED_CELLS = 5  # nonzero ones; fewer may add up by chance
MAX_SEARCHED_COLUMNS = 40  # for numeric ones
MAX_COMPARED_COLUMNS = 4  # numeric columns that suffice to recognize a total
MIN_MATCHING_COLUMNS = 2  # that must add up in a total without a caption
MAX_HEADER_COLUMNS = 20  # compared to recognize a repeat of the header
MAX_CAPTION_COLUMNS = 3  # the first columns, in which a caption such as "Total" may be
PRECHECK_ROW_COUNT = 100  # adjacent rows that a total must exceed before all rows are summed
TOTAL_TOLERANCE = 1e-3  # relative; allows for rounding
MAX_MEAN_DISTANCE = 0.25  # standard deviations between a row with a caption and the mean of the others
MAX_MAGNITUDE = 1e150  # Larger values could overflow when they are squared.
_TOTAL_CAPTIONS = {
    *("all", "overall", "total", "totals", "grand total", "sum", "mean", "average", "avg"),
    *("summe", "gesamt", "mittelwert", "totaal", "totale", "moyenne", "итого", "合計", "合计"),
}
_STATISTIC_CAPTIONS = _TOTAL_CAPTIONS | {"sd", "std", "stdev", "median", "min", "max", "count", "n"}


def drop_non_data_rows(
    table: RawTable, context: ReadContext, text: bytes = b"", is_short: np.ndarray | None = None
) -> RawTable:
    """Return `table` without empty rows, repeated headers, a footer and totals. At prediction, empty rows are kept.

    `text` is the content of the file, if it is a text file. `is_short` marks the rows that had too few cells.
    """
    if is_short is None:
        is_short = np.zeros(len(table), bool)
    is_empty_row = find_empty_rows(table, np.ones(len(table), bool))
    rows = np.flatnonzero(~is_empty_row & ~_find_repeated_headers(table))
    body_end = len(table)
    footer_length = _count_footer_rows(table, rows, is_empty_row, is_short, context) if context.is_last_part else 0
    if footer_length:
        message = f"{table.locations[rows[-footer_length]]} starts a footer of notes or totals; it is left out"
        context.warn(message, "remove it to silence this; if these are examples, fill in their first cell")
        rows = rows[:-footer_length]
        body_end = rows[-1]
    if context.options.short_rows == "stop" and is_short[rows].any():
        location = table.locations[rows[is_short[rows]][0]]
        message = f"{location} has too few cells, so its values may be in the wrong columns"
        hint = "give each blank cell its separator; if rows only ever lack their last cells, set short_rows = pad"
        raise make_error(message, context.span, hint)

    is_counted = ~_find_empty_lines(table, is_empty_row, text, context)
    table = replace(table, locations=replace(table.locations, rows=np.cumsum(is_counted)))
    if context.keeps_blank_rows:
        return table.take(np.union1d(rows, np.flatnonzero((is_empty_row & is_counted)[:body_end])))
    return drop_total_rows(table.take(rows), context)


def drop_total_rows(table: RawTable, context: ReadContext) -> RawTable:
    """Return `table` without its subtotals, and without a first or last row that summarizes all the others."""
    if not context.log.is_prediction:
        table = _drop_subtotals(table, context)
    if len(table) <= 2:
        return table
    rows = np.arange(len(table))
    for order in (rows, rows[::-1]):
        if _ends_with_total(table, order, context):
            context.warn(f"{table.locations[order[-1]]} holds totals; it is left out", "remove it to silence this")
            return table.take(np.sort(order[:-1]))
    return table


def _drop_subtotals(table: RawTable, context: ReadContext) -> RawTable:
    subtotals = find_subtotals(table)
    if not len(subtotals):
        return table
    location = table.locations[subtotals[0]]
    if len(subtotals) == 1:
        message = f"{location} holds totals; it is left out"
    else:
        message = f"{len(subtotals):,} rows hold subtotals, from {location} on; they are left out"
    context.warn(message, "each is the sum or mean of a block of adjacent rows: remove such rows to silence this")
    return table.take(np.delete(np.arange(len(table)), subtotals))


def _find_repeated_headers(table: RawTable) -> np.ndarray:
    """Return a mask of the rows of `table` that equal its header. Such a row makes every column text."""
    if len(table.columns) < 2 or not all(column.is_text for column in table.columns):
        return np.zeros(len(table), bool)
    matches = [np.array(column.to_strings(), object) == column.name for column in table.columns[:MAX_HEADER_COLUMNS]]
    return np.all(matches, axis=0)


def _find_empty_lines(table: RawTable, is_empty_row: np.ndarray, text: bytes, context: ReadContext) -> np.ndarray:
    """Return a mask of the rows whose line in `text` has not even a separator, and so does not count as a row.

    Within a table of one column, such a line is a blank cell.
    """
    is_empty_line = np.zeros(len(table), bool)
    if text and is_empty_row.any():
        lines = text.split(b"\n")
        line_numbers = table.locations.numbers[is_empty_row]
        is_empty_line[is_empty_row] = [not lines[number - 1].strip(b" ") for number in line_numbers]
    if len(table.columns) == 1:
        body_end = np.flatnonzero(~is_empty_line).max(initial=0) if context.is_last_part else len(table)
        is_empty_line[:body_end] = False
    return is_empty_line


def _count_footer_rows(
    table: RawTable, rows: np.ndarray, is_empty_row: np.ndarray, is_short: np.ndarray, context: ReadContext
) -> int:
    """Return how many of the last of `rows` are notes or summaries. The masks are over all rows of `table`."""
    if len(rows) < 3 or len(table.columns) < 2:
        return 0
    first_column, *other_columns = table.columns
    lacks_first_cell = is_empty(first_column.array)
    footer_length = 0
    for length in range(1, min(MAX_FOOTER_ROWS, len(rows) // 2) + 1):
        row = rows[-length]
        has_only_first_cell = all(is_empty(column.array.slice(row, 1))[0] for column in other_columns)
        is_incomplete = lacks_first_cell[row] or has_only_first_cell or is_short[row]
        is_total = _ends_with_total(table, rows[: len(rows) - length + 1], context)
        if not (is_incomplete or is_total or _STATISTIC_CAPTIONS.intersection(_get_captions(table, row))):
            break
        is_note = has_only_first_cell and not is_number(str(first_column.array[row].as_py()))
        # At prediction an empty row is an example, so the incomplete row after it may be one too.
        is_detached = (
            is_empty_row[row - 1]
            and not lacks_first_cell[rows[:-length]].any()
            and (is_note or not context.keeps_blank_rows)
        )
        if is_total or (is_detached and is_incomplete) or (is_note and is_short[row]):
            footer_length = length
    return footer_length


def _get_captions(table: RawTable, row: int) -> list[str]:
    """Return the first cells of `row` in lowercase, with "" for those that are not text."""
    cells = (column.array[row].as_py() if column.is_text else None for column in table.columns[:MAX_CAPTION_COLUMNS])
    return [(cell or "").strip(" :").lower() for cell in cells]


def _ends_with_total(table: RawTable, rows: np.ndarray, context: ReadContext) -> bool:
    """Return whether the last of `rows` summarizes the others. A caption such as "Total" relaxes the test.

    At prediction the caption is required, since a row must not lose its prediction because of what the others hold.
    """
    last_row = rows[-1]
    if context.log.is_prediction and not _TOTAL_CAPTIONS.intersection(_get_captions(table, last_row)):
        return False
    if _ends_with_sum(table, rows):
        return True
    for column, caption in zip(table.columns, _get_captions(table, last_row), strict=False):
        if caption in _TOTAL_CAPTIONS:
            texts = column.to_strings()
            if texts.count(texts[last_row]) == 1:
                return _ends_with_summary(table, rows)
    return False


def _ends_with_sum(table: RawTable, rows: np.ndarray) -> bool:
    """Return whether the last of `rows` is the sum of the others in at least `MIN_MATCHING_COLUMNS` columns."""
    # A sum is larger than the adjacent rows, which is quick to check.
    larger_count = sum(
        abs(last_value) > abs(other_values).max()
        for last_value, other_values in _split_last_values(table, rows[-PRECHECK_ROW_COUNT:])
    )
    if larger_count < MIN_MATCHING_COLUMNS:
        return False
    matching_count = sum(
        np.count_nonzero(other_values) >= MIN_SUMMED_CELLS
        and np.isclose(last_value, other_values.sum(), rtol=TOTAL_TOLERANCE, atol=0)
        for last_value, other_values in _split_last_values(table, rows)
    )
    return bool(matching_count >= MIN_MATCHING_COLUMNS)


def _ends_with_summary(table: RawTable, rows: np.ndarray) -> bool:
    """Return whether the last of `rows`, which has a caption, holds a sum or a mean, or a blank that no other has."""
    columns = _split_last_values(table, rows)
    for last_value, other_values in columns:
        if np.isclose(last_value, [other_values.sum(), other_values.mean()], rtol=TOTAL_TOLERANCE).any():
            return True
    # The mean of a pivot table is over its source rows, and so is only near the mean of its own rows.
    distances = [abs(last_value - other_values.mean()) / other_values.std() for last_value, other_values in columns]
    if len(distances) > 1 and max(distances) < MAX_MEAN_DISTANCE:
        return True
    blank_masks = (is_empty(column.array) for column in table.columns)
    return any(is_blank[rows[-1]] and not is_blank[rows[:-1]].any() for is_blank in blank_masks)


def _split_last_values(table: RawTable, rows: np.ndarray) -> list[tuple[float, np.ndarray]]:
    """Return the value in the last of `rows` and the values in the others, for the first few usable columns.

    A column is usable if it has a number in the last row, and numbers that vary in the others.
    """

    def iter_columns() -> Iterator[tuple[float, np.ndarray]]:
        for column in table.columns[:MAX_SEARCHED_COLUMNS]:
            if column.is_text and not is_number((column.array[rows[-1]].as_py() or "").strip()):
                continue
            values = read_row_values(column, rows)
            last_value = values[-1]
            other_values = values[:-1][np.abs(values[:-1]) < MAX_MAGNITUDE]  # also drops NaN
            if abs(last_value) < MAX_MAGNITUDE and len(other_values) > 2 and other_values.min() < other_values.max():
                yield last_value, other_values

    return list(islice(iter_columns(), MAX_COMPARED_COLUMNS))
