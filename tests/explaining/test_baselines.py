"""The linear and boosted-tree models of `run --baselines`."""

import numpy as np
import pandas as pd
import pytest
import support
from levels import nested

import taskgraph
from taskgraph.experiment.baselines.baseline_models import BASELINE_MODELS

LINEAR = "linear (baseline)"
TREES = "boosted trees (baseline)"
SPEC = """data { id = "id", split = holdout("part") }
input x = "x_*"
input hidden = "leak"
task other <- hidden { net = linear }
task y <- x { net = linear }
train { goal = y, members = 1, epochs = 2 }
"""


def make_table(row_count=600):
    x = np.random.default_rng(0).normal(size=(row_count, 3))
    part = np.where(np.arange(row_count) % 3, "train", "test")
    return pd.DataFrame(x).add_prefix("x_").assign(id=range(row_count), part=part, other=x.sum(1), leak=x.sum(1))


def run_with_baselines(table, output_directory, text=SPEC, jobs=1):
    return taskgraph.loads(text).run(table, baselines=True, out=output_directory, quiet=True, jobs=jobs)


def get_predictions(run, variant_name):
    return run.predictions.query("variant == @variant_name").set_index("id")


def test_linear_matches_least_squares(tmp_path):
    """It reads only the goal's inputs: `leak`, which feeds another task, holds the noise."""
    table = make_table()
    noise = np.random.default_rng(1).normal(size=len(table))
    table = table.assign(y=50 + 4 * table.x_0 - 2 * table.x_1 + noise, leak=noise)
    train = table.query("part == 'train'")
    test = table.query("part == 'test'")
    weights = np.linalg.lstsq(train.filter(like="x_").assign(intercept=1), train.y)[0]
    expected = test.filter(like="x_").assign(intercept=1) @ weights
    actual = get_predictions(run_with_baselines(table, tmp_path), LINEAR).y.to_numpy()
    assert np.abs(actual - expected).max() < 0.15


def test_trees_learn_interaction(tmp_path, cli):
    table = make_table()
    table["y"] = np.where(table.x_0 * table.x_1 > 0, "same", "apart")
    table.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "s.tg").write_text(SPEC.replace("data {", 'data "t.csv" {'))
    status, stdout, _ = cli("run", tmp_path / "s.tg", "--baselines", "--jobs", 1, "-o", tmp_path / "run")
    assert status == 0
    assert LINEAR in stdout
    assert TREES in stdout
    comparisons = taskgraph.open_run(tmp_path / "run").tables["comparisons"].set_index("variant")
    assert comparisons.verdict[TREES] == "better"
    assert comparisons.value[LINEAR] > 0.67
    predictions = pd.read_csv(tmp_path / "run/predictions.csv").query("variant == @TREES")
    likelihoods = np.where(table.y[predictions.id] == "same", predictions["y:same"], predictions["y:apart"])
    assert comparisons.value[TREES] == pytest.approx(-np.log(likelihoods).mean(), rel=1e-4)


def test_ignores_test_labels_and_jobs(tmp_path):
    table = make_table(150)
    table["y"] = np.digitize(table.x_0, [-0.5, 0.5]).astype(str).astype(object) + "th"
    changed_table = table.assign(y=table.y.where(table.part == "train", table.y[::-1].to_numpy()))
    original = run_with_baselines(table, tmp_path / "a")
    changed = run_with_baselines(changed_table, tmp_path / "b", jobs=2)
    for name in LINEAR, TREES:
        pd.testing.assert_frame_equal(get_predictions(original, name), get_predictions(changed, name))


def test_text_with_rare_class(tmp_path):
    """One class has a single row, and a fifth of the labels are missing."""
    rng = np.random.default_rng(0)
    table = make_table(300).assign(y=rng.choice(["good", "bad"], 300))
    table["note"] = [" ".join([f"{y}ish", *(f"w{term}" for term in rng.integers(400, size=6))]) for y in table.y]
    table.loc[1, "y"] = "once"
    table.loc[table.index % 5 == 2, "y"] = None
    with pytest.warns(taskgraph.SpecWarning):
        run = run_with_baselines(table, tmp_path, SPEC.replace('"x_*"', '"x_*", text("note")'))
    accuracy = run.scores.query("metric == 'accuracy'").set_index("variant").value
    assert accuracy[[LINEAR, TREES]].min() > 0.97


def test_baselines_respect_labelled(tmp_path, monkeypatch):
    label_counts = []

    def count_labels(problem):
        label_counts.extend(len(split.train) + len(split.validation) for split in problem.splits)
        return [problem.predict_constant(split) for split in problem.splits]

    for name in BASELINE_MODELS:
        monkeypatch.setitem(BASELINE_MODELS, name, count_labels)
    run_with_baselines(make_table().assign(y=np.arange(600.0)), tmp_path, SPEC + "task y { labelled = 0.1 }")
    assert set(label_counts) == {40}


def test_rejects_missing_test_rows(tmp_path):
    text = support.make_spec("task a <- x, z { net = linear }", 'group = "g", split = none', epochs=1)
    with pytest.raises(taskgraph.SpecError, match="test rows, and there are none"):
        run_with_baselines(support.make_table(), tmp_path / "run", text)


def test_rejects_run_without_baselines(tmp_path):
    table = support.make_table()
    text = support.make_spec("task a <- x, z { net = linear }", epochs=1)
    taskgraph.loads(text).run(table, out=tmp_path / "run", jobs=1, quiet=True)
    with pytest.raises(taskgraph.SpecError, match="finished run without baselines"):
        run_with_baselines(table, tmp_path / "run", text)


def test_rejects_pointer_goal(tmp_path):
    text = nested.make_spec('task like <- x { context = past("patient"), loss = pointer }')
    with pytest.raises(taskgraph.SpecError, match="`like` picks another row"):
        run_with_baselines(nested.make_visits(), tmp_path / "run", text)
    assert not (tmp_path / "run").exists()
