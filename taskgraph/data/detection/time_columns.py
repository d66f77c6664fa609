"""Recognizes the columns that hold times."""

import numpy as np

from taskgraph.data.detection.column_hints import read_comparable_values
from taskgraph.diagnostics import SpecError
from taskgraph.tables.table import Table

SECONDS_PER_DAY = 86_400


def read_times(table: Table, name: str, rows: np.ndarray) -> np.ndarray | None:
    """Return the dates or numbers of column `name` in `rows`, with NaN for blanks, or None if it holds neither."""
    if not table.is_date_column(name):
        values, is_numeric = read_comparable_values(table.get_column(name), rows)
        return values if is_numeric and np.isfinite(values).any() else None
    try:
        times = table.read_times(name, None)[rows]
    except SpecError:
        return None
    return times if np.isfinite(times).any() else None


def are_calendar_dates(table: Table, name: str, times: np.ndarray) -> bool:
    """Return whether `times`, read from column `name`, are dates, as opposed to numbers or times of day."""
    return table.is_date_column(name) and not 0 <= np.nanmin(times) <= np.nanmax(times) < SECONDS_PER_DAY
