"""What the defaults promise: thresholds, noise, scarce labels, spare neurons and the bfloat16 path."""

import numpy as np
import pandas as pd
import pytest
import torch
from engine.reference_model import ReferenceModel
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from support import Study, make_spec, make_table, mask_values, run_experiment

from taskgraph.data.labels import Label
from taskgraph.data.targets import Supervision, fit_targets
from taskgraph.models import layers
from taskgraph.models.heads import Head
from taskgraph.models.trees.rule_features import apply_rules, fit_rules

DEFAULT_SPEC = 'data "table.csv" { split = folds("part") }\ninput x = "x_*"\ntrain { members = 3 }\ntask y <- x\n'


def make_features(row_count, column_count):
    """Return normal features as an array, and as a frame with two folds."""
    x = np.random.default_rng(0).normal(size=(row_count, column_count)).astype(np.float32)
    return x, pd.DataFrame(x).add_prefix("x_").assign(part=np.arange(row_count) % 2)


def fit_binary_rules(x, y, train_count=600, balance="none"):
    """Fit up to 8 rule trees on the first `train_count` rows, and validate on the rest."""
    train, validation = np.split(np.arange(len(x)), [train_count])
    labels = y[:, None].astype(float)
    targets = fit_targets(labels, Supervision(Label(("y",), ("no", "yes"), "", labels), 1, balance, False, None), train)
    return fit_rules(x, [targets], train, validation, 8, np.random.default_rng(0))


def test_rules_match_tree_traversal():
    x, _ = make_features(800, 4)
    columns, thresholds = fit_binary_rules(x, (x[:, 0] > 0.5) ^ (x[:, 1] > -1))
    actual = apply_rules(*(torch.tensor(array)[None] for array in (x.T, columns, thresholds)))[0].view(7, 8, -1)
    expected = np.zeros(actual.shape)
    for tree, row in np.ndindex(8, len(x)):
        offset = 0
        for depth in range(3):
            node = 2**depth - 1 + offset
            is_above = x[row, int(columns[node, tree])] > thresholds[node, tree]
            expected[node, tree, row] = 1 if is_above else -1
            offset += is_above * 2**depth
    assert np.array_equal(actual, expected)
    assert np.abs(thresholds[columns == 0] - 0.5).min() < 0.05


def test_noise_gives_no_rules():
    x, _ = make_features(800, 4)
    _, thresholds = fit_binary_rules(x, np.random.default_rng(1).integers(2, size=800))
    assert not thresholds.size


def test_balanced_noise_gives_no_rules():
    x, _ = make_features(1600, 4)
    _, thresholds = fit_binary_rules(x, np.random.default_rng(1).random(1600) < 0.1, 1200, balance="weights")
    assert not thresholds.size


def test_default_learns_narrow_band(tmp_path):
    x, frame = make_features(1600, 6)
    y = (np.abs(x[:, 0] - 0.3) < 0.4) & (x[:, 1] > -1)
    task = run_experiment(DEFAULT_SPEC, frame.assign(y=y), tmp_path / "run", precision=torch.float32)["base"].tasks["y"]
    linear_loss = log_loss(y, LogisticRegression().fit(x, y).predict_proba(x))
    assert log_loss(y, task.predicted[0, :, 0, 1]) < 0.2 * linear_loss


@pytest.mark.parametrize("is_classification", [True, False])
def test_noise_predicts_the_prior(tmp_path, is_classification):
    _, frame = make_features(600, 100)
    noise = np.random.default_rng(1).normal(size=600)
    frame["y"] = noise > 0.5 if is_classification else noise
    task = run_experiment(DEFAULT_SPEC, frame, tmp_path / "run")["base"].tasks["y"]
    model_mse, baseline_mse = (
        np.mean((predictions[:, 0, -1] - task.targets[:, 0]) ** 2) for predictions in (task.predicted[0], task.baseline)
    )
    assert model_mse < 1.02 * baseline_mse


@pytest.mark.parametrize(("options", "is_uniform"), [("", False), ("{ weight = 1 }", True), ("{ net = linear }", True)])
def test_auto_downweights_scarce_label(options, is_uniform):
    study = Study(make_spec(f"layer h <- x\ntask a <- h\ntask b <- h {options}"), mask_values(make_table(), "b", 0.7))
    (fit,) = study.trainer.make_fits(study.phases[0][1], study.replicas[:1])
    label_counts = [(study.get_label_weights(task)[fit.replica.train] > 0).sum() for task in "ab"]
    assert fit.task_weights == pytest.approx([0.5, 0.5] if is_uniform else np.divide(label_counts, sum(label_counts)))


def test_spare_neurons_learn_goal(tmp_path):
    """The goal depends on features that the constrained task never needed."""
    x, frame = make_features(1200, 30)
    frame = frame.assign(a=x[:, :5].sum(1), y=x[:, 5:].sum(1))
    text = DEFAULT_SPEC.replace("task y <- x", "layer h <- x\ntask a <- h { epsilon = 1 }\ntask y <- h, a")
    text += "task y { net = auto(blend = false) }\nvariant revert { task a { enforce = revert } }\n"
    results = run_experiment(text, frame, tmp_path / "run", precision=torch.float32)
    spare_mse, revert_mse = (
        np.mean((result.tasks["y"].predicted[0, :, 0, 0] - frame["y"]) ** 2) for result in results.values()
    )
    assert spare_mse < 0.3 * revert_mse
    assert all(model.gates["a"].loss <= model.gates["a"].initial_loss for model in results["base"].models)


@pytest.mark.parametrize(("variant", "has_spares"), [("base", True), ("flat", True), ("revert", False)])
def test_spare_neurons_reach_goal(variant, has_spares):
    body = """
        layer low <- x
        layer high <- low
        task a <- high { epsilon = 1 }
        task b <- high, a
        variant flat { drop a }
        variant revert { task a { enforce = revert } }"""
    nets = Study(make_spec(body), make_table(), variant).nets
    sources = {name: {feed.node for feed in net.feeds} - {"a"} for name, net in nets.items() if name != "a"}
    expected = {"low": set(), "high": {"low"}, "b": {"high"}}
    if has_spares:
        expected |= {"low+spare": set(), "high+spare": {"low", "low+spare"}, "b": {"high", "high+spare"}}
    if variant == "flat":  # no constraint keeps `high` from reading the spare neurons
        expected["high"] = {"low", "low+spare"}
    assert sources == expected


def test_bfloat16_affects_only_training(tmp_path, monkeypatch):
    def predict(has_bfloat16):
        monkeypatch.setattr(layers, "has_bfloat16", lambda: has_bfloat16)
        text = make_spec("task w <- x { net = mlp(256, 256) }", optimizer="adam(0.001)", epochs=2)
        results = run_experiment(text, make_table(), tmp_path / str(has_bfloat16), precision=torch.float32)
        return results["base"].tasks["w"].predicted

    assert 0 < np.abs(predict(False) - predict(True)).max() < 0.02
    weight = torch.randn(1, 300, 300)
    x = torch.randn(1, 300, 8)
    with torch.inference_mode():
        assert torch.equal(layers.apply_affine(None, weight, x), torch.bmm(weight, x))


def test_gates_measure_in_float32(monkeypatch):
    monkeypatch.setattr(layers, "has_bfloat16", lambda: True)
    body = """
        task v <- x { net = mlp(320, 256), epsilon = 1.5 }
        task w <- v, x { net = mlp(4) }
        stage first = v
        stage last = w"""
    text = make_spec(body, optimizer="adam(0.003)", epochs=2)
    study = Study(text, make_table(), replica_indices=[0], precision=torch.float32).train()
    rows = study.replicas[0].validation
    first_result = study.get_result("v", "first")
    gate = study.get_result("v").gates["v"]
    initial_loss, final_loss = (
        ReferenceModel(study, after=stage).evaluate_loss("v", rows) for stage in ("first", "last")
    )
    assert final_loss != initial_loss
    assert (gate.initial_loss, gate.loss) == pytest.approx((initial_loss, final_loss), rel=1e-5)
    assert first_result.curves["v"]["validation"][first_result.best_epoch] == pytest.approx(initial_loss, rel=1e-5)


@pytest.mark.parametrize(
    ("neuron_count", "narrow_width", "wide_width"), [(64, 300, 600), (256, 40, 256), (24, 1100, 1500)]
)
def test_precision_is_pack_invariant(neuron_count, narrow_width, wide_width, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "has_bfloat16", lambda: True)
    x, frame = make_features(120, wide_width)
    frame = frame.rename(columns={f"x_{index}": f"x_few_{index}" for index in range(narrow_width)})
    frame = frame.assign(y=x[:, 0] + x[:, 1])
    body = f'task y <- x {{ net = mlp({neuron_count}) }}\nvariant few {{ input x = "x_few_*" }}'
    text = make_spec(body, 'split = folds("part")', 'input x = "x_*"', optimizer="sgd(0.05)", epochs=2)
    together, alone = (
        run_experiment(text, frame, tmp_path / name, variants, precision=torch.float32)["few"].tasks["y"].predicted
        for name, variants in (("together", ()), ("alone", ("few",)))
    )
    np.testing.assert_allclose(together, alone, atol=1e-5)


@pytest.mark.parametrize(
    ("probabilities", "weights"), [([0.97, 0.03], [1, 1]), ([0.3, 0.7], [4, 1]), ([0.6, 0.3, 0.1], [1, 2, 0.5])]
)
def test_focal_minimizer_is_calibrated(probabilities, weights):
    def compute_expected_loss(logits):
        return -np.multiply(probabilities, weights) @ ((1 - softmax(logits)) ** 2 * np.log(softmax(logits)))

    class_count = len(probabilities)
    minimizer = softmax(minimize(compute_expected_loss, np.zeros(class_count), tol=1e-9).x)
    prediction = torch.tensor(minimizer[1:] if class_count == 2 else minimizer).view(1, -1, 1)
    reported = Head("focal", class_count, 1).to_label_space(prediction, {"class_weights": torch.tensor([[weights]])})
    assert reported.flatten().tolist() == pytest.approx(probabilities, abs=1e-5)


def test_labelled_applies_to_validation():
    frame = make_table(300).assign(part=np.repeat(["train", "valid", "test"], [240, 30, 30]))
    study = Study(make_spec("task a <- x { labelled = 0.05 }", data='split = holdout("part")', seeds=20), frame)
    masks = [study.get_label_weights("a", index) > 0 for index in range(20)]
    assert {(mask[:240].sum(), mask[240:].sum()) for mask in masks} == {(12, 2)}


def test_column_survives_wide_embedding(tmp_path):
    x, frame = make_features(300, 1)
    words = [f"w{index}" for index in range(300)]
    vectors = np.random.default_rng(1).normal(size=(300, 400))
    lines = (f"{word} {' '.join(map(str, vector))}\n" for word, vector in zip(words, vectors, strict=True))
    (tmp_path / "vectors.txt").write_text("".join(lines))
    frame.assign(y=x[:, 0], word=words).to_csv(tmp_path / "table.csv", index=False)
    text = DEFAULT_SPEC.replace('"x_*"', '"x_*", vectors("word", "vectors.txt")')
    task = run_experiment(text, tmp_path, tmp_path / "run")["base"].tasks["y"]
    assert np.mean((task.predicted[0, :, 0, 0] - x[:, 0]) ** 2) < 0.1
