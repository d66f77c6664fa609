"""Recognizes and parses dates and times of day as people and programs write them."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from taskgraph.diagnostics import Span, make_error
from taskgraph.tables.column_names import normalize_column_name
from taskgraph.tables.columns import Column
from taskgraph.tables.raw_table import ReadLog

MIN_DATE_FRACTION = 0.8  # of the filled cells, for a column to hold dates
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME_OF_DAY = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?"
    rf"|{_DAY}\.?[- ]?{_MONTH}\.?[- ]?\d\d(?:\d\d)?|{_MONTH}\.? {_DAY},? \d{{4}}|{_TIME_OF_DAY})(?:,?[T ].{{0,30}})?$"
)
_PERIOD = rf"(?i)^(?:\d{{4}}[-/](?:0[1-9]|1[0-2])|{_MONTH}\.?[- ]\d{{4}}|\d{{4}}-?Q[1-4])$"  # a month or a quarter
_YEAR_LAST = r"^(\d\d?)([-/.])(\d\d?)[-/.](\d{4}|\d\d)\b"
_ISO_HINT = "write dates as year-month-day, such as 2024-12-31"


def is_date_column(column: Column, include_periods: bool = True) -> bool:
    """Return whether `column` holds mostly dates or times. `include_periods` also counts months and quarters."""
    if column.deferred_error or not column.is_text:
        return False
    spellings, codes = column.distinct
    is_date = pc.match_substring_regex(spellings, f"{_DATE}|{_PERIOD}" if include_periods else _DATE)
    row_counts = np.bincount(codes)
    date_count = row_counts[is_date.to_numpy(zero_copy_only=False)].sum()
    return bool(date_count and date_count > MIN_DATE_FRACTION * row_counts[_find_filled_spellings(column)].sum())


def parse_dates(column: Column, span: Span | None, log: ReadLog | None = None) -> np.ndarray:
    """Return the cells of `column` as seconds since 1970, with NaN for blanks. A time without a zone is taken as UTC.

    Whether the day comes first is recorded in `log`. At prediction, the order that training recorded is used.
    """
    spellings, codes = column.distinct
    is_filled = _find_filled_spellings(column)
    texts = _complete_dates(pd.Series(spellings.to_pylist(), dtype="str"))
    components = texts.str.extract(_YEAR_LAST)
    first_numbers = components[0].astype(float)
    second_numbers = components[2].astype(float)
    needs_day_first = (first_numbers > 12).to_numpy()
    needs_month_first = (second_numbers > 12).to_numpy()
    # 01.02.2024, with points, is written only where the day comes first.
    is_day_first = bool(needs_day_first.any() or ((components[1] == ".").any() and not needs_month_first.any()))
    is_order_known = is_day_first or bool(needs_month_first.any())

    name = normalize_column_name(column.name)
    if log and is_order_known:
        log.conventions.is_day_first[name] = is_day_first
    if log and log.training_conventions and name in log.training_conventions.is_day_first:
        was_day_first = log.training_conventions.is_day_first[name]
        if not is_order_known:
            is_day_first = was_day_first
        is_order_known = is_day_first == was_day_first
    if is_day_first and needs_month_first.any():
        examples = (column.describe_first_flagged(flags) for flags in (needs_day_first, needs_month_first))
        details = " and ".join(f'"{cell}" ({location})' for cell, location in examples)
        message = f'the column "{column.name}" has both {details}: the order of day and month differs'
        raise make_error(message, span, _ISO_HINT)

    swapped_texts = texts.str.replace(_YEAR_LAST, r"\3/\1/\4", regex=True)
    seconds = _parse_seconds(swapped_texts if is_day_first else texts)
    is_invalid = is_filled & np.isnan(seconds)
    if is_invalid.any():
        cell, location = column.describe_first_flagged(is_invalid)
        message = f'"{cell}" is not a date: {location}, column "{column.name}"'
        raise make_error(message, span, f"{_ISO_HINT}, or leave the cell blank")

    is_ambiguous = ((first_numbers <= 12) & (second_numbers <= 12) & (first_numbers != second_numbers)).to_numpy()
    if not is_order_known and is_ambiguous.any():
        # An ambiguous date is harmless if both readings sort the rows the same way.
        other_seconds = _parse_seconds(texts if is_day_first else swapped_texts)
        ranks, other_ranks = (np.unique(times[is_filled], return_inverse=True)[1] for times in (seconds, other_seconds))
        if not np.array_equal(ranks, other_ranks):
            cell, location = column.describe_first_flagged(is_ambiguous)
            message = f'"{cell}" in the column "{column.name}" ({location}) can be read with the day or the month first'
            raise make_error(message, span, _ISO_HINT)
    return seconds[codes]


def _find_filled_spellings(column: Column) -> np.ndarray:
    """Return a mask of the distinct cells of `column` that are words or finite numbers."""
    return column.parsed_numbers.is_text | np.isfinite(column.parsed_numbers.values)


def _complete_dates(texts: pd.Series) -> pd.Series:
    """Give each time of day in `texts` a date, and each quarter its first month. Other text becomes missing."""
    texts = texts.where(texts.str.contains(f"{_DATE}|{_PERIOD}"))
    texts = texts.str.replace(f"^({_TIME_OF_DAY})", r"1970-01-01 \1", regex=True)
    for quarter in range(1, 5):
        texts = texts.str.replace(f"-?[qQ]{quarter}$", f"-{3 * quarter - 2:02}", regex=True)
    return texts


def _parse_seconds(texts: pd.Series) -> np.ndarray:
    """Return `texts`, read with the month first, as seconds since 1970, with NaN for those that are not dates."""
    timestamps = pd.to_datetime(texts, format="mixed", utc=True, errors="coerce")
    return (timestamps - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds().to_numpy(np.float64)
