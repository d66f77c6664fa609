"""Runs of simulated tables whose saved models hold more than plain weights."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import taskgraph

SPEC = """
data "simulated.csv" { split = holdout(0.3) }
input x = "x*"
layer shared <- x { net = mlp(16) }
task easy <- shared { net = linear }
task rare <- x { net = linear, balance = weights, loss = focal }
task noise <- shared, easy { net = linear }
train { members = 2, goal = noise }
"""


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3))
    columns = {
        "x_stamp": 1.7e9 + 10 * x[:, 0],
        "x_coded": np.where(rng.random(500) < 0.1, -999, x[:, 1]),
        "x_tick": np.where(x[:, 2] > 0, 1, np.nan),
        "x_word": np.where(x[:, 2] > 1, "yes", "no"),
    }
    labels = {"easy": np.abs(x[:, 0]) + (x[:, 2] > 0), "rare": x[:, 0] + x[:, 2] > 2, "noise": rng.normal(size=500)}
    return pd.DataFrame(columns | labels)


@pytest.fixture(scope="module")
def run(frame, tmp_path_factory):
    directory = tmp_path_factory.mktemp("awkward") / "run"
    taskgraph.loads(SPEC).run(frame, out=directory, jobs=1, quiet=True)
    return taskgraph.open_run(directory)


def test_predict_reproduces_test_predictions(run, frame):
    test_predictions = run.predictions
    repeated = run.predict(frame.iloc[test_predictions["id"].astype(int) - 1])
    assert_allclose(
        repeated[["easy", "noise", "rare:true"]], test_predictions[["easy", "noise", "rare:true"]], atol=1e-5
    )
    assert np.corrcoef(repeated["easy"], frame["easy"].iloc[test_predictions["id"].astype(int) - 1])[0, 1] > 0.95
    assert (repeated["rare"].to_numpy() == test_predictions["rare"].to_numpy()).mean() > 0.98
    assert (repeated["rare"] == "true").sum() > (repeated["rare:true"] > 0.5).sum()


def test_export_matches_predict(run, frame, tmp_path):
    model = run.model()
    model.export(tmp_path / "model.pt2")
    inputs = model.export_inputs(frame, strings=False)
    actual = torch.export.load(tmp_path / "model.pt2").module()(*map(torch.tensor, inputs.values()))
    expected = run.predict(frame)
    assert_allclose(actual["easy"], expected["easy"], atol=1e-4)
    assert_allclose(actual["rare"][:, 1], expected["rare:true"], atol=1e-4)


def test_diverged_variant_is_isolated(frame, tmp_path, cli):
    frame.to_csv(tmp_path / "simulated.csv", index=False)
    sweep = "variant rate { train { optimizer = sgd(sweep(0.05, 500)) } }"
    (tmp_path / "s.tg").write_text(f'data "simulated.csv"\ninput x = "x*"\ntask easy <- x {{ net = mlp(8) }}\n{sweep}')
    command = "run", tmp_path / "s.tg", "--set", "train.epochs=5", "--jobs", 1, "--out", tmp_path / "run"
    for status, out, _ in cli(*command), cli(*command):
        assert status == 0
        assert "rate[500]" in out
        assert "diverged" in out
    assert set(taskgraph.open_run(tmp_path / "run").predictions["variant"]) == {"base", "rate[0.05]"}
    predict = "predict", tmp_path / "run", tmp_path / "simulated.csv", "--variant"
    assert cli(*predict, "rate[0.05]")[0] == 0
    status, _, stderr = cli(*predict, "rate[500]")
    assert status == 2
    assert "diverged" in stderr
    assert cli("viz", tmp_path / "run", "--variant", "rate[500]")[0] in (0, 2)


def test_noise_task_gives_no_gain(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 12))
    y = np.sin(x @ rng.normal(size=(12, 40)) / 2 + 6 * rng.random(40)).sum(1)
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y, noise=rng.normal(size=1500))
    text = 'data "simulated.csv"\ninput x = "x*"\nlayer s <- x\ntask noise <- s { epsilon = 1.02 }\ntask y <- s, noise'
    run = taskgraph.loads(text, {"train.members": 1}).run(frame, ablate=True, out=tmp_path / "run", jobs=1, quiet=True)
    widths = [
        sum(feed.width for feed in run.model(name).ensemble.architecture.nets["y"].feeds) for name in run.variants
    ]
    assert widths == [2 * 64 + 1, 2 * 64]
    errors = {
        name: np.mean((predictions["y"].to_numpy() - y) ** 2)
        for name, predictions in run.predictions.groupby("variant")
    }
    assert 0.99 * errors["flat"] < errors["base"] < 0.9 * y.var()


@pytest.mark.parametrize(
    ("predictable", "expected_text"), [(False, "no credit to the hierarchy"), (True, "from the hidden units of middle")]
)
def test_hidden_gain_is_attributed(predictable, expected_text, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 2))
    signal = np.abs(x[:, 0]) if predictable else 0
    middle = signal + rng.normal(size=800) / 4
    frame = pd.DataFrame(x).add_prefix("x").assign(y=np.abs(x[:, 0]), middle=middle)
    text = 'data "simulated.csv"\ninput x = "x*"\ntask middle <- x\ntask y <- x, middle\nvariant flat { drop middle }'
    text += "\ndefaults task { net = auto(width = 1, trees = false, blend = false) }"
    taskgraph.loads(text, {"train.members": 2}).run(frame, out=tmp_path / "run", jobs=1, quiet=True)
    verdict = " ".join(json.loads((tmp_path / "run/metrics.json").read_text())["conclusions"])
    assert expected_text in verdict
    assert ("The hierarchy helped" in verdict) == predictable


def test_empty_vocabulary_exports(frame, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    frame = frame.assign(said=[f"w{row}" for row in range(len(frame))])
    text = 'data "simulated.csv"\ninput x = "x_coded", tfidf("said", min_df = 2)\ntask easy <- x { net = linear }'
    graph = taskgraph.loads(text, {"train.members": 1, "train.epochs": 1})
    model = graph.run(frame, out=tmp_path / "run", jobs=1, quiet=True).model(fold="0")
    model.export(tmp_path / "model.onnx")
    blank = frame.assign(said="")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, model.export_inputs(blank))
    with pytest.warns(taskgraph.SpecWarning, match="hold a blank"):
        assert_allclose(actual, model.predict(blank, accept="said")["easy"], atol=1e-5)
