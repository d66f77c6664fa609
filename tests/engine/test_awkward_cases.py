"""Edge cases that users of other tools have reported."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score, recall_score, roc_auc_score
from support import make_spec, make_table, mask_values, run_experiment

from taskgraph.diagnostics import SpecError

FRAME = make_table(300)


@pytest.fixture(params=["mlp(8)", "auto"])
def train_tasks(request, tmp_path):
    """Return a function that trains a spec's body with the parametrized net, and gives the results by task."""
    default_options = {"epochs": 8, "optimizer": "auto"} if request.param == "auto" else {"epochs": 8}

    def train(body, frame=FRAME, **options):
        text = make_spec(f"defaults task {{ net = {request.param} }}\n{body}", **default_options | options)
        results = run_experiment(text, frame, tmp_path / "run", precision=torch.float32)["base"].tasks
        assert all(np.isfinite(task.predicted).all() for task in results.values())
        return results

    return train


def predict_classes(task):
    return np.array(task.classes)[task.get_decision_rule(0).predict_classes(task.predicted[0])[:, 0]]


def test_tasks_share_class_names(train_tasks):
    frame = FRAME.assign(b=FRAME["a"].map({"yes": "no", "no": "yes"}))
    results = train_tasks("task a <- x\ntask b <- a, x", frame)
    assert all(np.mean(predict_classes(results[task]) == frame[task]) > 0.8 for task in "ab")


def test_tasks_share_label_column(train_tasks):
    results = train_tasks('task v <- x\ntask band <- v, x { label = "v", classes = low < 10 <= high }')
    assert r2_score(FRAME["v"], results["v"].predicted[0, :, 0]) > 0.6
    assert np.mean(predict_classes(results["band"]) == np.where(FRAME["v"] < 10, "low", "high")) > 0.8


@pytest.mark.parametrize("balance", ["none", "oversample"])
def test_class_absent_from_fold(train_tasks, balance):
    frame = FRAME.assign(c=FRAME["c"].mask((FRAME["part"] == 0) & (FRAME["x_0"] > 1), "1st"))
    result = train_tasks(f"task c <- x, z {{ balance = {balance} }}", frame, best="f1")["c"]
    assert result.classes == ("0th", "1st", "1th", "2th")
    assert result.predicted.sum(3) == pytest.approx(1, abs=1e-5)
    assert 0 < result.predicted[0, frame["part"] == 0, 0, 1].mean() < 0.05
    assert np.mean(predict_classes(result) == frame["c"]) > 0.55


@pytest.mark.parametrize("balance", ["none", "weights", "oversample", "undersample"])
def test_imbalanced_classes(train_tasks, balance):
    frame = make_table(600)
    frame["y"] = np.where(frame["v"] > frame["v"].quantile(0.92), "rare", "usual")
    result = train_tasks(f"task y <- x {{ balance = {balance} }}", frame, epochs=15, batch=64)["y"]
    assert roc_auc_score(frame["y"], result.predicted[0, :, 0, 1]) > 0.88
    assert result.predicted[0, :, 0, 0].mean() == pytest.approx(0.08, abs=0.03)
    if balance != "none":
        assert recall_score(frame["y"], predict_classes(result), pos_label="rare") > 0.7


def test_degenerate_features(train_tasks):
    frame = mask_values(FRAME, "x_1", 0.5).assign(z_0=3.0, z_1=np.nan, z_2=np.inf, t="", k="same")
    frame.loc[::11, "x_2"] = -np.inf
    frame.loc[5, "x_3"] = 1e30
    inputs = 'input x = "x_*"\ninput z = "z_*", "k"\ninput words = tfidf("t"), text("t")'
    body = "task b <- each(z, words) { select = ttest(0.05) }\ntask a <- x, z, words, b"
    assert np.mean(predict_classes(train_tasks(body, frame, inputs=inputs)["a"]) == frame["a"]) > 0.8


def test_partly_blank_modality(train_tasks):
    frame = FRAME.copy()
    frame.loc[::3, ["z_0", "z_1", "z_2"]] = np.nan
    assert np.mean(predict_classes(train_tasks("task b <- each(x, z)", frame)["b"]) == frame["b"]) > 0.7


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e12, 0), (1, 1e9)])
def test_extreme_label_scales(train_tasks, scale, offset):
    frame = FRAME.assign(v=FRAME["v"] * scale + offset)
    assert r2_score(frame["v"], train_tasks("task v <- x", frame)["v"].predicted[0, :, 0]) > 0.6


def test_six_row_table(train_tasks):
    frame = make_table(6).assign(a=["yes", "no"] * 3)
    body = "layer l <- x { net = mlp(3, batchnorm = true) }\ntask v <- l { epsilon = 1 }\ntask a <- oof(v), l"
    assert train_tasks(body, frame, data="split = folds(3)", batch=1, epochs=2)["a"].predicted.shape == (1, 6, 1, 2)


@pytest.mark.parametrize("class_names", [("yes", "no"), ("1", "0"), ("None", "some"), ("True", "False")])
def test_predictions_keep_class_names(tmp_path, class_names):
    frame = FRAME.assign(y=np.where(FRAME["a"] == "yes", *class_names))
    mask_values(frame, "y", 0.1).to_csv(tmp_path / "table.csv", index=False)
    run_experiment(make_spec("task y <- x { net = linear }"), tmp_path, tmp_path / "run")
    predictions = pd.read_csv(tmp_path / "run/predictions.csv", dtype=str, keep_default_na=False)
    assert {f"y:{name}" for name in class_names} <= set(predictions)
    assert np.mean(predictions["y"] == frame["y"]) > 0.8


@pytest.mark.parametrize("precision", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "body",
    [
        "task v <- x { net = linear }",
        "task v <- x { net = mlp(8, 8, batchnorm = true) }",
        "task a <- x { net = linear, epsilon = 1 }\ntask v <- a, x { net = mlp(32) }",
    ],
)
def test_divergence_raises_error(tmp_path, body, precision):
    with pytest.raises(SpecError, match=r"(?s)`v` diverged.*lower rate"):
        run_experiment(make_spec(body, optimizer="sgd(50)"), FRAME, tmp_path / "run", precision=precision)
