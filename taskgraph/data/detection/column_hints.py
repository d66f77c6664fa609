"""Cheap evidence of a column's role, from its name or its values: an id, a person, a split or a time.

The name patterns match the result of `split_column_name` in full.
"""

import re

import numpy as np

from taskgraph.tables.columns import Column, cast_to_floats

_KEY_SUFFIX = "(id|no|nr|num|number|name|code)"
ENTITY_NAME = re.compile(
    "(speaker|spk|subject|subj|participant|patient|person|user|author|writer|student|customer|respondent|actor"
    rf"|household|family|session|recording|dialogue|dialog|conversation|interview|video|file) ?{_KEY_SUFFIX}?|pid|mrn"
)
ID_NAME = re.compile(
    r"(.* )?(id|uid|uuid|key)|index|idx|row|name|clip|(file|row|record|sample|item) ?(name|no|number)?"
)
SPLIT_NAME = re.compile(r"(cv |data |k ?)?(fold|split|part|partition|set|subset)( id)?")
TIME_NAME = re.compile(r"(.* )?(date|datetime|timestamp|time|day|week|month|quarter|year|period|step)s?( .*)?|t|ts|ds")
MIN_UNIX_SECONDS = 1e9  # in 2001
MAX_UNIX_SECONDS = 2.2e9  # just before 2040


def split_column_name(column: str) -> str:
    """Return the lowercase words of the name `column`: both `SpeakerID` and `speaker_id` give "speaker id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column))).casefold()


def read_comparable_values(column: Column, rows: np.ndarray | slice) -> tuple[np.ndarray, bool]:
    """Return `rows` of `column` as numbers or category codes, with NaN for blanks, and whether they are numeric."""
    if not column.is_text:
        return cast_to_floats(column.array)[rows].astype(float, copy=False), not column.is_nominal
    codes = column.distinct[1][rows]
    parsed = column.parsed_numbers
    if not parsed.is_text.any():
        return parsed.values[codes], not column.is_nominal
    is_filled = parsed.is_text[codes] | ~np.isnan(parsed.values[codes])
    return np.where(is_filled, codes, np.nan), False


def is_unix_time(values: np.ndarray) -> bool:
    """Return whether all `values` could be Unix times in seconds, milliseconds, microseconds or nanoseconds."""
    low = np.nanmin(values)
    high = np.nanmax(values)
    return any(MIN_UNIX_SECONDS * scale <= low and high <= MAX_UNIX_SECONDS * scale for scale in (1, 1e3, 1e6, 1e9))
