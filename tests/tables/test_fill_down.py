"""`fill_down`, in training and in the parts of a file that is predicted."""

import numpy as np
import pandas as pd
import pytest

from taskgraph.diagnostics import Source
from taskgraph.graph.spec import build_spec
from taskgraph.tables import parts

STATEMENT = 'column key = fill_down("key")'


@pytest.mark.parametrize("blank", ["", " ", "NA", "〃"])
def test_blanks_are_filled(load, blank):
    rows = "".join(f"{key or blank},{row}\n" for row, key in enumerate(["", "007", "", "", "b", ""]))
    table = load(f'data "t.csv"\n{STATEMENT}', {"t.csv": "key,x\n" + rows})
    assert table.read_texts("key") == ["", "007", "007", "007", "b", "b"]


def test_fill_stops_between_files(load):
    files = {"t.csv": "key,x\na,1\n,2\n", "u.csv": "key,x\n,3\nb,4\n,5\n"}
    table = load(f'data "t.csv" {{ split = test("u.csv") }}\n{STATEMENT}', files)
    assert table.read_texts("key") == ["a", "a", "", "b", "b"]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_fill_crosses_parts(tmp_path, monkeypatch, name):
    frame = pd.DataFrame({"key": np.nan, "x": np.arange(1200.0)})
    frame.loc[[0, 5, 900], "key"] = [11, 12, 13]
    frame.loc[40, "x"] = np.nan
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv", index=False, float_format="%g")
    monkeypatch.setattr(parts, "PART_BYTES", 400)
    spec = build_spec(Source("spec.tg", f'data "{name}"\n{STATEMENT}\ninput x = "x"\ntask y <- x'), tmp_path)
    tables = list(parts.iter_table_parts(spec.base.data, ()))
    expected = frame["key"].ffill().astype(int).astype(str).mask(frame["x"].isna(), "")
    assert len(tables) > 3
    assert [key for table in tables for key in table.read_texts("key")] == expected.tolist()
