"""Which rows are examples, and how they are numbered."""

import numpy as np
import pandas as pd
import pytest

from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.plan import DataSpec
from taskgraph.tables import parts

COUNTS = pd.DataFrame(np.random.default_rng(0).integers(1, 90, (12, 3)), list("abcdefghijkl"), ["x", "y", "z"])


def load_prediction_parts(path):
    return list(parts.iter_table_parts(DataSpec(path, None, DataOptions(), (), path.parent), ()))


@pytest.mark.parametrize(
    "summaries",
    [
        {"All": COUNTS.sum()},
        {"All": COUNTS.mean().round() + 1},
        {"Razem": COUNTS.sum()},
        {"": COUNTS.sum()},
        {"Total": COUNTS.sum(), "Mean": COUNTS.mean(), "SD": COUNTS.std()},
    ],
)
def test_totals_are_dropped(load, summaries):
    frame = pd.concat([COUNTS, pd.DataFrame(summaries).T]).rename_axis("id")
    assert load('data "t.csv"', {"t.csv": frame.to_csv()}).read_texts("id") == COUNTS.index.tolist()


def test_frame_totals_are_dropped(load):
    total = COUNTS.sum().to_frame("All").T
    for frame in pd.concat([COUNTS, total]), pd.concat([total, COUNTS]):
        assert load('data "t.csv"', frame=frame.rename_axis("id")).read_texts("id") == COUNTS.index.tolist()


def test_caption_alone_keeps_row(load):
    assert len(load('data "t.csv"', {"t.csv": COUNTS.to_csv(index_label="id") + "ALL,3,80,7\n"})) == 13


def test_row_numbers_count_blanks(load):
    files = {"t.csv": "Title\nx,label\n1,a\n,\n\n3,b\n", "u.csv": "x,label\n,\n2,a\n"}
    assert load('data "t.csv" { split = test("u.csv") }', files).row_numbers.tolist() == [1, 3, 2]


@pytest.mark.parametrize("part_bytes", [1 << 24, 40])
@pytest.mark.parametrize(
    ("name", "columns"), [("t.csv", ["x", "y"]), ("t.csv", ["x"]), ("t.tsv", ["x", "y"]), ("t.parquet", ["x", "y"])]
)
def test_prediction_keeps_every_row(tmp_path, monkeypatch, name, columns, part_bytes):
    values = np.tile([np.nan, 1.5, 2.5, np.nan, np.nan, 7.5, np.nan], 50)
    frame = pd.DataFrame(dict.fromkeys(columns, values))
    path = tmp_path / name
    if name == "t.parquet":
        frame.to_parquet(path)
    else:
        path.write_text(frame.to_csv(index=False, sep="\t" if name == "t.tsv" else ",") + "\n\n")
    monkeypatch.setattr(parts, "PART_BYTES", part_bytes)
    tables = load_prediction_parts(path)
    np.testing.assert_array_equal(np.concatenate([table.read_numbers(["x"], None)[:, 0] for table in tables]), values)
    assert np.concatenate([table.row_numbers for table in tables]).tolist() == list(range(1, 351))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x,y\n1,2\n\n3,4\n\n", [1, 3]),
        ("x\n1\n\n3\n\n", [1, np.nan, 3]),
        ("x,y\n1,2\n3,4\n5,6\n,\n,8\n", [1, 3, 5, np.nan, np.nan]),
        ("x,y\n1,2\nNA,NA\n3,4\n5,6\n,\nSource: a survey,\n", [1, np.nan, 3, 5]),
    ],
)
def test_prediction_skips_empty_lines(tmp_path, text, values):
    (tmp_path / "t.csv").write_text(text)
    np.testing.assert_array_equal(load_prediction_parts(tmp_path / "t.csv")[0].read_numbers(["x"], None)[:, 0], values)


def test_prediction_keeps_workbook_blanks(tmp_path):
    pd.DataFrame({"x": [1, None, 3], "y": [1, None, 3]}).to_excel(tmp_path / "t.xlsx", index=False)
    assert load_prediction_parts(tmp_path / "t.xlsx")[0].read_texts("x") == ["1", "", "3"]
