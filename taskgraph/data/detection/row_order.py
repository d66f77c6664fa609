"""Stops a model that reads a unit's earlier rows, where the table's times show that the file is in another order."""

import re
from collections.abc import Collection

import numpy as np

from taskgraph.data.detection.column_hints import is_unix_time, split_column_name
from taskgraph.data.detection.time_columns import are_calendar_dates, read_times
from taskgraph.diagnostics import Span, make_error
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.tables.table import Table

# Narrower than the names of series, since "days left" and "time to event" decrease in a correctly ordered file.
_TIME_NAME = re.compile(
    r"(\w+ )?(date|datetime|timestamp|time|day|week|month|quarter|year|period|step|visit|wave|turn|round|trial)"
    r"( (no|nr|num|number|index|id))?|t|ts"
)
MIN_REVERSED_FRACTION = 0.9  # of the steps within units, from which a column runs backwards
MIN_SHUFFLED_FRACTION = 0.3  # of the steps of a counter; fewer can be months or hours that start again


def check_row_order(
    table: Table, rows: np.ndarray, units: np.ndarray, excluded: Collection[str], span: Span | None
) -> None:
    """Raise if a column of times decreases within a unit, unless an equally reliable one agrees with the file.

    `rows` lists each unit's rows in the order of the file, and `units` has a code for each of `rows`.
    """
    conflicts: dict[bool, tuple[str, int]] = {}  # by whether the column holds dates
    agreements: set[bool] = set()
    for name in table.columns:
        if name in excluded or table.get_column(name).deferred_error:
            continue
        if not (_TIME_NAME.fullmatch(split_column_name(name)) or table.is_date_column(name)):
            continue
        if (times := read_times(table, name, rows)) is None:
            continue
        is_known = np.isfinite(times)
        is_step = np.diff(units[is_known]) == 0
        steps = np.diff(times[is_known]) * is_step
        is_date = are_calendar_dates(table, name, times) or is_unix_time(times)
        if (steps < 0).any():
            if is_date or _is_reversed_or_shuffled(times[is_known], units[is_known], steps):
                conflicts.setdefault(is_date, (name, int(rows[is_known][1:][(steps < 0).argmax()])))
        elif steps.any():
            agreements.add(is_date)
    for is_date in (True, False):
        if is_date in agreements:
            return
        if is_date in conflicts:
            name, row = conflicts[is_date]
            location = table.describe_row(row)
            message = f'"{name}" goes back in time at {location}, so the order of the file would reveal later rows'
            hint = (
                f"write order = {format_spec_value(name)} in `data`, or sort each unit's rows with the oldest first; "
                "if the order of the file is right, write order = none"
            )
            raise make_error(message, span, hint)


def _is_reversed_or_shuffled(times: np.ndarray, units: np.ndarray, steps: np.ndarray) -> bool:
    """Return whether numeric `times` run backwards, or count each unit's rows in a shuffled order.

    A measurement such as a reaction time does neither. `steps` are the increments within `units`.
    """
    backward_count = np.count_nonzero(steps < 0)
    backward_fraction = backward_count / np.count_nonzero(steps)
    if backward_fraction >= MIN_REVERSED_FRACTION:
        return True
    order = np.lexsort((times, units))
    intervals = np.diff(times[order])[np.diff(units[order]) == 0]
    distinct_count = len(np.unique(times, return_counts=True)[0])
    is_counter = intervals.all() and (distinct_count <= 2 * np.bincount(units).max() or (intervals == 1).mean() > 0.5)
    return bool(is_counter and backward_fraction >= MIN_SHUFFLED_FRACTION)
