"""Implements `fill_down`, the only `column` statement whose cells depend on other rows."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from taskgraph.tables.columns import ArrowArray, Column, cast_to_text
from taskgraph.tables.raw_table import RawTable, find_empty_rows, is_empty

DITTO_MARKS = ('"', "''", "”", "〃")


def find_filled_rows(column: Column) -> np.ndarray:
    """Return a mask of the rows whose cell in `column` is neither blank nor a ditto mark."""
    if not column.is_text:
        return ~is_empty(column.array)
    spellings, codes = column.distinct
    is_filled = column.parsed_numbers.is_text | ~np.isnan(column.parsed_numbers.values)
    for mark in DITTO_MARKS:
        index = spellings.index(mark).as_py()
        if index >= 0:
            is_filled[index] = False
    return is_filled[codes]


class DownFiller:
    """Fills columns downwards. One instance serves all the parts of a file, and carries each column's last value."""

    def __init__(self) -> None:
        self._last_cells: dict[str, ArrowArray] = {}

    def fill_column(self, name: str, source: Column, table: RawTable) -> Column:
        """Return a column `name` in which each blank of `source` has the nearest value above it in the same file.

        A row that is blank in every column of `table` stays blank, because training drops such rows.
        """
        is_filled = find_filled_rows(source)
        starts_file = np.diff(table.locations.file_indices, prepend=-1) != 0
        source_rows = np.maximum.accumulate(np.where(is_filled | starts_file, np.arange(len(table)), 0))
        cells = source.array
        has_value = is_filled[source_rows]
        last_cell = self._last_cells.get(name)
        if last_cell is not None and not has_value.all():
            cells = _concatenate_cells(cells, last_cell)
            source_rows[~has_value] = len(table)
            has_value[:] = True
        if has_value[-1:].any():
            self._last_cells[name] = cells.take(source_rows[-1:])
        indices = pa.array(source_rows, mask=~has_value | find_empty_rows(table, ~is_filled))
        return replace(
            source, name=name, content=cells.take(indices), aliases=(), is_metadata=False, unmasked_content=None
        )


def _concatenate_cells(first: ArrowArray, second: ArrowArray) -> ArrowArray:
    """Join `first` and `second`, as text if their types differ."""
    parts = [first, second] if first.type == second.type else [cast_to_text(first), cast_to_text(second)]
    return pa.chunked_array([chunk for part in parts for chunk in pa.chunked_array(part).chunks], parts[0].type)
