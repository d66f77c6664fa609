"""A saved run whose folds chose different candidates."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from runs.sample import assert_same, write_project

import taskgraph
from taskgraph.api.estimators import TaskGraphClassifier
from taskgraph.diagnostics import SpecError

# The label follows `x_1` in one half of the table and `side` in the other, so the two folds must choose differently.
SPEC = """
data "simulated.csv" { id = "id", group = none, split = folds("half") }
input x = "colour", choose("x_1", [category("side"), tfidf("said")])
task size <- x { net = linear, epsilon = choose(1.05, 1.5) }
task liked <- x, size { net = choose(linear, mlp(3)) }
train { members = 2, epochs = 6, batch = 16, optimizer = adam(0.05) }
"""
pytestmark = pytest.mark.filterwarnings("ignore:some cells hold")


@pytest.fixture(scope="module")
def rows(table):
    half = np.arange(len(table)) % 2
    side = np.arange(len(table)) // 2 % 2
    return table.assign(half=half, side=side, liked=np.where(np.where(half, side, table.x_1 > 0), "yes", "no"))


@pytest.fixture(scope="module")
def tuned_run(tmp_path_factory, rows):
    directory = tmp_path_factory.mktemp("tuned")
    taskgraph.load(write_project(directory, SPEC, rows)).run(out=directory / "run", jobs=1, quiet=True)
    return taskgraph.open_run(directory / "run")


def test_report_lists_selected_candidates(tuned_run, cli):
    table = pd.read_csv(tuned_run.folder / "tables/choices.csv")
    chosen = table[table.chosen].set_index("fold").setting
    assert len(table) == 2 * 8
    assert "side" in chosen[0]
    assert '"x_1"' in chosen[1]
    assert (table.over_chosen[table.members == 2] > 0.999).all()
    status, out, _ = cli("run", tuned_run.folder.parent / "sample.tg", "--out", tuned_run.folder)
    assert status == 0
    assert "What the folds of" not in out
    assert "in 1 of 2 folds" in " ".join(out.split())
    assert "What the folds of base chose" in (tuned_run.folder / "report.html").read_text()
    assert tuned_run.tables["constraints"].models.sum() == 4
    assert tuned_run.variants == ["base"]


def test_choices_table_per_variant(rows, cli, tmp_path):
    spec = write_project(tmp_path, SPEC + "variant flat { drop size }", rows)
    settings = ["--set", "train.members=1", "--set", "size.epsilon=none", "--set", "train.epochs=1"]
    assert cli("run", spec, "--jobs", 1, "--out", tmp_path / "run", *settings)[0] == 0
    status, out, _ = cli("report", tmp_path / "run", "--table", "choices")
    assert status == 0
    assert out.count("What the folds of") == 2
    assert "stopped early" not in out
    assert "What the folds of flat chose" in (tmp_path / "run/report.html").read_text()


def test_ensemble_averages_fold_candidates(tuned_run, rows):
    for fold, unused in (0, "x_1"), (1, "side"):
        actual = tuned_run.model(fold=fold).predict(rows[rows.half == fold].drop(columns=unused))
        assert_same(actual, tuned_run.predictions[tuned_run.predictions.fold == str(fold)])
    for given in (), "size":
        folds = [tuned_run.model(fold=fold).predict(rows, given=given)["liked:yes"] for fold in (0, 1)]
        np.testing.assert_allclose(tuned_run.predict(rows, given=given)["liked:yes"], np.mean(folds, 0), atol=1e-6)


def test_export_includes_all_candidates(tuned_run, rows, tmp_path):
    model = tuned_run.model()
    model.export(tmp_path / "model.pt2")
    inputs = map(torch.from_numpy, model.export_inputs(rows).values())
    actual = torch.export.load(tmp_path / "model.pt2").module()(*inputs)
    expected = model.predict(rows)
    np.testing.assert_allclose(actual["liked"][:, 1], expected["liked:yes"], atol=1e-5)
    np.testing.assert_allclose(actual["size"], expected["size"], rtol=1e-4)


@pytest.mark.parametrize("chosen", [[[0]], [[0], [99]], [[0, 1], []], []])
def test_damaged_selection_is_detected(tuned_run, rows, tmp_path, chosen):
    directory = shutil.copytree(tuned_run.folder, tmp_path / "run")
    record = json.loads((directory / "run.json").read_text())
    record["variants"]["base"]["chosen"] = chosen
    (directory / "run.json").write_text(json.dumps(record))
    with pytest.raises(SpecError, match="damaged"):
        taskgraph.open_run(directory).predict(rows)


def test_choose_in_estimator_only(rows):
    text = (
        'input x = choose("x_2", "x_1")\ntask liked <- x { net = linear }\ntrain { members = 2, optimizer = adam(0.1) }'
    )
    training_rows = rows[rows.half == 0].dropna(subset="x_1")
    estimator = TaskGraphClassifier(text, jobs=1).fit(training_rows[["x_1", "x_2"]], training_rows.liked)
    assert estimator.score(training_rows[["x_1"]], training_rows.liked) > 0.8
    with pytest.raises(SpecError, match="has a `choose`"):
        taskgraph.loads(text).compile(rows)
