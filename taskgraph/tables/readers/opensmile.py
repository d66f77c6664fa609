"""Handles the conventions of openSMILE's output, as CSV or as ARFF."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from taskgraph.tables.columns import cast_to_floats
from taskgraph.tables.raw_table import RawTable, ReadContext

LEADING_COLUMN_COUNT = 5  # They suffice to recognize the format, and to show that most rows are distinct.
_TIME_COLUMNS = ("frameIndex", "frameTime", "frameLength")
_LABEL_COLUMNS = ("class", "emotion")  # The standard configurations copy the label from the command line into these.
_SMOOTHED_FEATURE = re.compile(r"_sma\d?(nz)?(\[\d+\])?(_|$)")  # in the feature names of all the standard sets


def is_opensmile(column_names: list[str]) -> bool:
    """Return whether `column_names` are those of a file that openSMILE wrote."""
    return column_names[:1] == ["name"] and any(
        name in _TIME_COLUMNS or _SMOOTHED_FEATURE.search(name) for name in column_names[:LEADING_COLUMN_COUNT]
    )


def normalize_opensmile(table: RawTable, context: ReadContext) -> RawTable:
    """If `table` holds openSMILE features, mark its times and labels as metadata, which wildcards skip.

    If openSMILE wrote the file itself, also key the rows by `name`, and drop those that a second run appended.
    """
    leading_names = [column.name for column in table.columns[:LEADING_COLUMN_COUNT]]
    is_original_output = is_opensmile(leading_names)
    if not (is_original_output or any(map(_SMOOTHED_FEATURE.search, leading_names))):
        return table
    columns = [
        replace(column, is_metadata=True)
        if column.name in (*_TIME_COLUMNS, *_LABEL_COLUMNS) or (is_original_output and column.is_nominal)
        else column
        for column in table.columns
    ]
    if not is_original_output:
        return replace(table, columns=columns)
    columns[0] = replace(columns[0], is_metadata=True)
    return _drop_duplicate_rows(replace(table, columns=columns, key="name"), context)


def _drop_duplicate_rows(table: RawTable, context: ReadContext) -> RawTable:
    """Return `table` without the rows that equal an earlier one, and warn if there are any."""
    for columns in (table.columns[:LEADING_COLUMN_COUNT], table.columns):
        values = np.column_stack(
            [column.distinct[1] if column.is_text else cast_to_floats(column.array) for column in columns]
        )
        is_duplicate = pd.Index([row.tobytes() for row in values], dtype=object).duplicated()
        if not is_duplicate.any():
            return table
    location = table.locations[int(is_duplicate.argmax())]
    message = f"{is_duplicate.sum():,} of the rows repeat earlier ones, first {location}"
    context.warn(message, "they are left out: openSMILE appends to its output when it is run again")
    return table.take(np.flatnonzero(~is_duplicate))
