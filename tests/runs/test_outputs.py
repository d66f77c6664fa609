"""Which files an output may replace, and how it escapes users' text."""

import csv
import io
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pygraphviz
import pytest
from matplotlib.figure import Figure
from pyarrow import parquet

import taskgraph
from taskgraph.escaping import escape_for_spreadsheet

FORMULAS = ["=1+1", "+1+1", "-2+3", "@SUM(A1)", "-cmd|' /C calc'!A0", "+SUM(1)", "=\x1b[2J", "'=1"]
ORDINARY = ["-1", "+", "-", "+/-", "-1.5e-3", "--Ym_4.001.mp4", "a=b", "'s"]
UNESCAPE_PATTERN = r"^'(?='*(\s*[=+@-]|[\t\r]))"  # as in the manual


@pytest.fixture(scope="module")
def project(tmp_path_factory, table):
    directory = tmp_path_factory.mktemp("outputs")
    ids = [*FORMULAS, *ORDINARY, *table.id[len(FORMULAS + ORDINARY) :]]
    rows = table.assign(id=ids, liked=table.liked.map({"yes": "=yes", "no": "+"}))
    rows["part"] = (table.speaker % 2).map({0: "@a", 1: "b"})
    rows[["id", "speaker", "part", "x_2", "liked"]].to_csv(directory / "train.csv", index=False)
    rows[["id", "size"]].to_csv(directory / "labels.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    rows[["id", "x_2"]].to_csv(directory / "new.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    (directory / "spec.tg").write_text("""data "train.csv" { id = "id", group = "speaker", split = folds("part") }
        join "labels.csv" { on = "id" }
        input x = "x_2"
        task liked, size <- x { net = linear }
        train { members = 1, epochs = 1 }""")
    taskgraph.load(directory / "spec.tg").run(out=directory / "run", jobs=1, quiet=True)
    return directory


@pytest.fixture(autouse=True)
def change_to_project(project, monkeypatch):
    monkeypatch.chdir(project)


def is_refused(cli, *arguments):
    before = Path(arguments[-1]).read_bytes()
    status, _, stderr = cli(*arguments)
    return status == 2 and "would replace" in stderr and Path(arguments[-1]).read_bytes() == before


def test_predictions_keep_existing_tables(cli):
    Path("link.csv").symlink_to("labels.csv")
    Path("copy.csv").write_bytes(Path("new.csv").read_bytes())
    Path("notes.tsv").write_text("my notes")
    pd.read_csv("labels.csv").to_parquet("other.parquet")
    tables = "train.csv labels.csv new.csv link.csv copy.csv notes.tsv other.parquet"
    for name in *tables.split(), "run/predictions.csv", "run/tables/scores.csv":
        assert is_refused(cli, "predict", "run", "new.csv", "-o", name), name
    with pytest.raises(taskgraph.SpecError, match="would replace"):
        taskgraph.open_run("run").model().predict_to("train.csv", pd.read_csv("new.csv"))


def test_drawings_keep_existing_files(cli):
    for name in "paper.pdf", "plot.png", "plot.svg":
        Figure().savefig(name)
        assert is_refused(cli, "viz", "run", "-o", name), name
    assert is_refused(cli, "viz", "run", "-o", "run/figures/graph-base.svg")
    Path("theirs.pt2").write_text("weights")
    assert is_refused(cli, "export", "run", "-o", "theirs.pt2")
    Path("mine.pt2.json").write_text("{}")
    assert cli("export", "run", "-o", "mine.pt2")[0] == 2
    assert Path("mine.pt2.json").read_text() == "{}"


@pytest.mark.parametrize("name", ["csv", "tsv", "parquet", "svg", "png", "pdf", "dot", "mmd", "pt2"])
def test_earlier_output_is_replaced(cli, name):
    arguments = ["predict", "run", "new.csv"] if name in ("csv", "tsv", "parquet") else ["viz", "run"]
    for _ in range(2):
        status, _, stderr = cli(*(["export", "run"] if name == "pt2" else arguments), "-o", f"run/out.{name}")
        assert status == 0, stderr


def test_similar_files_are_kept(cli):
    Path("lab.csv").write_text('"id","glucose"\n1,5.4\n')
    parquet.write_table(pa.table({"id": [1], "glucose": [5.4]}), "lab.parquet")
    Path("lab.tsv").write_text("task\tkind\tname\tp_holm\n")
    for name in "lab.csv", "lab.parquet":
        assert is_refused(cli, "predict", "run", "new.csv", "-o", name), name
    assert is_refused(cli, "explain", "run", "-o", "lab.tsv")
    for name in "other.pdf", "other.png", "other.svg", "other.dot":
        pygraphviz.AGraph(string="digraph taskgraph { a -> b }").draw(name, prog="dot")
        assert is_refused(cli, "viz", "run", "-o", name), name


def test_edited_predictions_are_kept(cli):
    command = "predict", "run", "new.csv", "-o", "edited.csv"
    assert cli(*command)[0] == 0
    assert is_refused(cli, "explain", "run", "-o", "edited.csv")
    assert is_refused(cli, "predict", "run", "edited.csv", "-o", "edited.csv")
    with open("edited.csv", "a") as file:
        file.write('"added by hand"\n')
    assert is_refused(cli, *command)


def test_edited_report_is_kept(cli):
    shutil.copytree("run", "copied")
    assert cli("report", "copied", "-o", "copied")[0] == 0
    Path("copied/tables/scores.tex").write_text("edited")
    status, _, error = cli("report", "copied", "-o", "copied")
    assert status == 2
    assert "scores.tex, which has been modified" in error
    assert Path("copied/tables/scores.tex").read_text() == "edited"


def test_other_reports_are_kept(cli):
    shutil.copytree("run", "twin")
    Path("tracker").mkdir()
    Path("tracker/run.json").write_text("{}")
    Path("tracker/metrics.json").write_text('{"simulated": false}')
    other_run = taskgraph.load("spec.tg", ["train.epochs=2"]).run(out="other", jobs=1, quiet=True)
    other_run.report.write("other_report")
    for directory in "twin", "tracker", "other", "other_report":
        before = Path(directory, "metrics.json").read_bytes()
        status, _, error = cli("report", "run", "-o", directory)
        assert status == 2, directory
        assert "would replace" in error, directory
        assert Path(directory, "metrics.json").read_bytes() == before
    Path("other").rename("moved")
    assert cli("report", "moved", "-o", "other_report", "--set", 'names.size="Size"')[0] == 0


def test_formulas_are_escaped_reversibly(cli):
    for text in Path("run/predictions.csv").read_text(), cli("predict", "run", "new.csv")[1]:
        actual = pd.read_csv(io.StringIO(text), dtype=str)
        assert actual.id[:16].tolist() == [f"'{cell}" for cell in FORMULAS] + ORDINARY
        assert set(actual.liked) <= {"'=yes", "+"}
        assert set(actual.get("fold", ["'@a", "b"])) == {"'@a", "b"}
        assert [re.sub(UNESCAPE_PATTERN, "", cell) for cell in actual.id] == pd.read_csv(
            "new.csv", dtype=str
        ).id.tolist()
    assert taskgraph.open_run("run").predict("new.csv").id[:8].tolist() == FORMULAS
    assert list(map(escape_for_spreadsheet, ["\tx", " =1", "-1"])) == ["'\tx", "' =1", "-1"]
    assert UNESCAPE_PATTERN in (Path(__file__).parents[2] / "docs/how-to/export.md").read_text(encoding="utf-8")


def test_control_characters_are_escaped(cli, monkeypatch):
    Path("\x1b[2J.tg").write_text("task <-")
    assert "\x1b" not in cli("check", "\x1b[2J.tg")[2] + cli("predict", "run", "new.csv", "-o", "\x1b[2J.csv")[2]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "=\ufffd[2J" in cli("predict", "run", "new.csv")[1]
