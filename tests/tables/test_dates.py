"""Dates and times, as text and as stored timestamps."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from taskgraph.diagnostics import SpecError

DAYS = [datetime(2024, 12, 31, tzinfo=UTC), datetime(2024, 1, 3, tzinfo=UTC), None, datetime(2023, 2, 1, tzinfo=UTC)]
SECONDS = [day.timestamp() if day else np.nan for day in DAYS]


def load_dates(load, cells):
    return load('data "t.csv"', {"t.csv": "x,day\n" + "".join(f'1,"{cell}"\n' for cell in cells)})


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%y", "%d %b %Y", "%B %d, %Y", "%d%b%Y"),
        *("%Y-%m-%dT01:00:00+01:00", "%d/%m/%Y 00:00", "%m/%d/%Y 12:00 AM", "%a, %d %b %Y 00:00:00 GMT"),
    ],
)
def test_text_dates_become_seconds(load, date_format):
    table = load_dates(load, [day.strftime(date_format) if day else "NA" for day in DAYS])
    assert table.is_date_column("day")
    assert not table.is_date_column("x")
    np.testing.assert_array_equal(table.read_times("day", None), SECONDS)


def test_timestamps_become_seconds(load, tmp_path):
    days = pd.to_datetime(pd.Series(DAYS))
    frame = pd.DataFrame({"x": 1, "naive": days.dt.tz_localize(None), "date": days.dt.date})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    frame["zoned"] = days.dt.tz_convert("Asia/Tokyo").dt.as_unit("ns")
    frame.to_parquet(tmp_path / "t.parquet")
    for table in load('data "t.xlsx"'), load('data "t.parquet"'), load('data "t.csv"', frame=frame):
        for name in table.columns[1:]:
            np.testing.assert_array_equal(table.read_times(name, None), SECONDS)


@pytest.mark.parametrize(
    "cells",
    [
        ["1700000001", "1700000002", "1700000003"],
        ["9:30", "10:00:05", "23:00"],
        ["2023-11", "2023-12", "2024-01"],
        ["Dec 2023", "Feb 2024", "Apr 2024"],
        ["2023Q4", "2024Q1", "2024Q2"],
        ["01/11/2023", "01/12/2023", "01/01/2024"],  # in this order whether the day or the month is first
    ],
)
def test_other_times_keep_order(load, cells):
    assert (np.diff(load_dates(load, cells).read_times("day", None)) > 0).all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "02/01/2024"], r'"01/02/2024" .*line 2.* day or the month first'),
        (["13/02/2024", "02/13/2024"], "the order of day and month differs"),
        (["2024-01-01", "2024-02-30"], '"2024-02-30" is not a date: line 3'),
        (["2024-01-01", "March"], '"March" is not a date'),
    ],
)
def test_invalid_dates_raise(load, cells, message):
    with pytest.raises(SpecError, match=message):
        load_dates(load, cells).read_times("day", None)
