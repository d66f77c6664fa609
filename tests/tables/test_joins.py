"""Joins, patterns of files, and the option `pool`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskgraph.diagnostics import SpecError
from taskgraph.tables.pooling import pool_segments

STATISTICS = ["mean", "std", "min", "max", "range"]
TURNS = {"t.csv": "id,speaker,x\na,007,1\nb,008,2\nc,007,3\nd,009,4\n"}


def test_join_counts_unmatched_keys(load):
    files = TURNS | {"s.csv": "who;O\n008;2,5\n007;1,5\n9;9\n10;9\n"}
    table = load('data "t.csv"\njoin "s.csv" { on = "speaker", key = "who" }', files)
    np.testing.assert_array_equal(table.read_numbers(["x", "O"], None).T, [[1, 2, 3, 4], [1.5, 2.5, 1.5, np.nan]])
    assert [warning.message for warning in table.warnings] == [
        '1 of 3 keys had no match in s.csv: "009"',
        '2 of 4 keys of s.csv had no match in t.csv: "9", "10"',
    ]


@pytest.mark.parametrize(
    ("options", "joined_csv", "message"),
    [
        ("", "speaker,O\n007,1\n008,1\n007,2\n", 'the key "007" is on both line 2 of s.csv and line 4 of s.csv'),
        ("", "speaker,O\n7,1\n8,1\n", r'no key of t.csv \("007", "008", "009"\) is among those of s.csv \("7", "8"\)'),
        ("", "who,O\n007,1\n", 's.csv has no column "speaker"'),
        ("pool = mean", "who,O\n007,1\n", 's.csv has no column "speaker"'),
        ("", "speaker,O\n009,1\n008,oops\n007,2\n", '"oops" is not a number: line 3 of s.csv, column "O"'),
        ("pool = mean", "speaker,O\n007,1\n007,2\n007,oops\n", '"oops" is not a number: line 4 of s.csv, column "O"'),
        ("pool = mean", "speaker,O\n007,high\n007,low\n", '"O" holds words that differ within one key'),
        ("", "speaker,O,x\n007,1,5\n", 's.csv has a column "x", and the table has a different one'),
    ],
)
def test_invalid_join_raises(load, options, joined_csv, message):
    spec = f'data "t.csv"\njoin "s.csv" {{ on = "speaker", {options} }}'
    with pytest.raises(SpecError, match=message):
        load(spec, TURNS | {"s.csv": joined_csv}).read_numbers(["x", "O"], None)


def test_pool_keeps_constant_text(load):
    raters = "id,rater,site,label\na,ann,01,1 (Low)\nb,ann,02,3 (High)\na,bo,01,2 (Fair)\nb,bo,,NA\n"
    table = load('data "r.csv" { id = "id", pool = mean }', {"r.csv": raters}, text_columns=["site", "label"])
    assert table.read_texts("id") == ["a", "b"]
    assert table.read_texts("site") == ["01", "02"]
    assert table.read_texts("label") == ["1.5", "3"]
    assert table.match_columns("*", None, ["id"]) == ["site", "label"]


@pytest.mark.parametrize(
    ("pattern", "name"), [("f/*.csv", "f/{}.csv"), ("f/*_lld.csv", "f/{}_lld.csv"), ("*/f.csv", "{}/f.csv")]
)
def test_file_name_is_join_key(load, pattern, name):
    header = "name;frameTime;F0\n"
    files = {
        name.format("b"): header + "'unknown';0.0;1\n'unknown';0.01;4\n",
        name.format("a"): header + "'unknown';0.0;7\n",
    }
    table = load(f'data "t.csv"\njoin "{pattern}" {{ on = "id", prefix = "v_", pool = [mean, range] }}', TURNS | files)
    assert table.match_columns("v_*", None) == ["v_F0_mean", "v_F0_range"]
    np.testing.assert_array_equal(
        table.read_numbers(["v_F0_mean", "v_F0_range"], None)[:3], [[7, 0], [2.5, 3], [np.nan] * 2]
    )


def test_pattern_concatenates_files(load):
    files = {"p/one.csv": "id,x\na,1\nb,2\n", "p/two.csv": "X,id\n3.5,c\n"}
    table = load('data "p/*.csv" { id = "id" }', files)
    assert [table.read_texts(name) for name in ("id", "x", "file")] == [
        ["a", "b", "c"],
        ["1", "2", "3.5"],
        ["one", "one", "two"],
    ]
    assert table.describe_row(2) == "line 2 of two.csv"
    assert load('data "p/*.csv" { id = "clip", pool = max }').read_texts("clip") == ["one", "two"]


@given(st.lists(st.lists(st.floats(-1e6, 1e6) | st.sampled_from([np.nan, -np.inf]), min_size=1), min_size=1))
def test_statistics_skip_nonfinite_values(segments):
    starts = np.cumsum([0, *map(len, segments)])[:-1]
    pooled = pool_segments(np.concatenate(segments)[None], starts, STATISTICS)[:, 0].T
    finite = [[value for value in segment if np.isfinite(value)] or [np.nan] for segment in segments]
    expected = [[statistic(segment) for statistic in (np.mean, np.std, np.min, np.max, np.ptp)] for segment in finite]
    np.testing.assert_allclose(pooled, expected, atol=1e-6)


def test_pooled_frames_match_published(load, real_data):
    table = load(
        f'data "{real_data}/raw/pom_labels.csd"\n'
        f'join "{real_data}/raw/pom_audio.csd" {{ on = "id", prefix = "audio_", pool = [{", ".join(STATISTICS)}] }}'
    )
    expected = pd.read_csv(real_data / "pom.csv.gz", dtype={"id": str}).set_index("id").loc[table.read_texts("id")]
    names = [*expected.filter(like="audio_"), "passionate", "credible", "persuasive"]
    assert len(names) == 213
    np.testing.assert_allclose(table.read_numbers(names, None), expected[names], rtol=1e-4, atol=1e-7)
