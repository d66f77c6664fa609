"""Decodes the dates of SPSS, Stata and SAS, which are stored as numbers and marked only by a display format.

pyreadstat converts only some of the formats, and turns a duration into a time of day, without its days.
"""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from taskgraph.tables.columns import ArrowArray, cast_to_floats

SECONDS_PER_DAY = 86_400
STATA_WEEKS_PER_YEAR = 52  # The last week takes the remaining 8 or 9 days.
MAX_YEARS_FROM_EPOCH = 10_000  # A larger offset is not a date, and could overflow.
_EPOCHS = {"SPSS": "1582-10-14", "Stata": "1960-01-01", "SAS": "1960-01-01"}


@dataclass(frozen=True)
class DateEncoding:
    """What a stored number counts from the program's epoch: `1 / counts_per_unit` of a `unit`."""

    kind: Literal["date", "datetime", "duration"]
    unit: Literal["second", "day", "week", "month"]
    counts_per_unit: float = 1


_STATA_CLOCK = r"(?:[Hh]{2}|MM|mm|SS|ss|\.s+|[aA]\.?[mM]|[:_.]|!.)+"
# The first pattern that matches a whole format decides. The times of SPSS and SAS are seconds already, and Stata's
# %ty and SPSS's WKDAY and MONTH are plain numbers.
_ENCODINGS = {
    "SPSS": {
        r"[AEJS]?DATE|QYR|MOYR|WKYR": DateEncoding("date", "second"),
        r"DATETIME|YMDHMS": DateEncoding("datetime", "second"),
    },
    "Stata": {
        rf"%-?t[cC]{_STATA_CLOCK}": DateEncoding("duration", "second", 1000),
        r"%-?t[cC].*": DateEncoding("datetime", "second", 1000),
        r"%-?t?d.*": DateEncoding("date", "day"),
        r"%-?tw.*": DateEncoding("date", "week"),
        r"%-?tm.*": DateEncoding("date", "month"),
        r"%-?tq.*": DateEncoding("date", "month", 1 / 3),
        r"%-?th.*": DateEncoding("date", "month", 1 / 6),
    },
    "SAS": {
        r"DATETIME|DATEAMPM|MDYAMPM|(?:B|E|IS)8601(?:D[NTXZ]|LX)|NLDATM[A-Z]*|EURDFDT": DateEncoding(
            "datetime", "second"
        ),
        r"DT(?:DATE|MONYY|WKDATX|YEAR|YYQC)": DateEncoding("date", "second"),
        r"DATE|DAY|DOWNAME|JULDAY|JULIAN|PDJUL[GI]|MONNAME|MONTH|MONYY|QTRR?|YEAR|YYMON|WEEKDAY|WEEK[UVW]"
        r"|(?:WEEK|WORD)DAT[EX]|(?:DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYWEEK[UVW]|(?:B|E|IS)8601DA"
        r"|NLDATE[A-Z]*|EURDF(?:DD|DE|DN|DWN|MN|MY|WDX|WKX)|NENGO|MINGUO|HDATE|HEBDATE": DateEncoding("date", "day"),
    },
}


def find_date_encoding(program: str, display_format: str | None) -> DateEncoding | None:
    """Return how `program` stores a column of `display_format`, or None if its numbers need no conversion."""
    format_name = display_format or ""
    if program != "Stata":
        format_name = format_name.upper().rstrip("0123456789.")  # The width and the decimals.
    for pattern, encoding in _ENCODINGS[program].items():
        if re.fullmatch(pattern, format_name):
            return encoding
    return None


def decode_dates(cells: ArrowArray, program: str, encoding: DateEncoding) -> ArrowArray:
    """Convert the numbers in `cells` to dates, timestamps or, for a duration, seconds.

    A week, month, quarter or half-year becomes its first day. If a number is too large for a date, return `cells`.
    """
    offsets = cast_to_floats(cells).astype(np.float64) / encoding.counts_per_unit
    is_blank = np.isnan(offsets)
    if encoding.kind == "duration":
        return pa.array(offsets, mask=is_blank)

    offsets[is_blank] = 0
    units_per_year = {"second": 366 * SECONDS_PER_DAY, "day": 366, "week": STATA_WEEKS_PER_YEAR, "month": 12}
    if (np.abs(offsets) > MAX_YEARS_FROM_EPOCH * units_per_year[encoding.unit]).any():
        return cells

    epoch = np.datetime64(_EPOCHS[program])
    counts = np.floor(offsets.round(6)).astype(np.int64)
    if encoding.unit == "second":
        microseconds = counts * 10**6 + ((offsets - counts) * 10**6).round().astype(np.int64)
        dates = epoch + microseconds.astype("timedelta64[us]")
    elif encoding.unit == "day":
        dates = epoch + counts.astype("timedelta64[D]")
    elif encoding.unit == "week":
        years, weeks = np.divmod(counts, STATA_WEEKS_PER_YEAR)
        dates = epoch.astype("datetime64[Y]") + years.astype("timedelta64[Y]") + (7 * weeks).astype("timedelta64[D]")
    else:
        dates = epoch.astype("datetime64[M]") + counts.astype("timedelta64[M]")
    return pa.array(dates.astype("datetime64[D]") if encoding.kind == "date" else dates, mask=is_blank)
