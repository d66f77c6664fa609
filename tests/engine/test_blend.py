"""What `auto` adds to a goal: partner models, their blend weights, and shrinkage where groups are few."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from support import Study, make_spec, make_table, run_experiment

from taskgraph.data.targets import Targets
from taskgraph.evaluation.confounds import find_confounds
from taskgraph.models.heads import Head
from taskgraph.models.learners.base_learner import TrainingData
from taskgraph.models.learners.blend import BlendLearner

SPEC_HEADER = 'data "table.csv" { group = "g", split = folds("part") }\ninput x = "x_*"\n'


def fit_blend_weights(scores, labels, groups, label_stride=1):
    """Train on the first half of the rows. The task has every `label_stride`-th label, and a peer task has all."""
    rows = np.arange(len(labels))
    no_classes = np.ones((1, 0))

    def make_targets(is_labeled):
        weights = is_labeled[:, None].astype(float)
        return Targets(labels[:, None], weights, np.zeros(1), np.ones(1), no_classes, no_classes)

    guides = [make_targets(rows % label_stride == 0)], [make_targets(rows >= 0)]
    data = TrainingData(None, (), scores, guides, *np.split(rows, 2), groups, np.random.default_rng(0))
    return BlendLearner(Head("mse", 0, 1), (0.5, 0.5)).fit({"prior": np.zeros((1, 1))}, data)["shares"].ravel()


def compute_mse(predictions, labels):
    return np.mean((predictions.ravel() - labels) ** 2)


def test_weights_follow_validation_evidence():
    """Many independent rows give the least-squares weights, and a few groups stay near the defaults."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(8000, 2))
    labels = scores @ [0.3, 1.1] + 2 * rng.normal(size=8000)
    expected = np.linalg.lstsq(scores[4000:], labels[4000:])[0]
    assert_allclose(fit_blend_weights(scores, labels, np.arange(8000)), expected, atol=0.01)
    groups = np.arange(8000) % 4
    assert np.abs(fit_blend_weights(scores[groups], labels[groups], groups) - 0.5).max() < 0.3


def test_scarce_label_favors_primary_net():
    labels = np.random.default_rng(0).normal(size=400)
    weights = fit_blend_weights(np.zeros((400, 2)), labels, np.arange(400), label_stride=10)
    assert_allclose(weights, [0.95, 0.05], atol=1e-6)


@pytest.mark.parametrize(
    ("body", "expected_inputs"),
    [
        ("layer h <- x\ntask a <- z\ntask v <- h, a", {'"x_*"'}),
        ("layer h <- x { net = mlp(4) }\ntask v <- h, z", {'"z_*"'}),
        ("task a <- x\ntask v <- a", set()),
        ("task a <- x\ntask v <- hidden(a)", set()),
        ("task v <- each(x, z)", set()),
        ("task v <- x { epsilon = 1.1 }", set()),
        ("task v <- x { net = auto(blend = false) }", set()),
        ("task v <- x { net = auto(blend = true) }\ntask w <- v", {'"x_*"'}),
    ],
)
def test_partners_never_bypass_structure(body, expected_inputs):
    """A partner never reads around a bottleneck, an explicit net or a constraint."""
    nets = Study(make_spec(body), make_table()).variant.architecture.nets
    assert {key for name, net in nets.items() if "+" in name for key in net.inputs.inputs} == expected_inputs


def test_unmatched_blend_is_confound():
    body = "task a <- x\ntask v <- a\nvariant flat {\ndrop a\ntask v <- x\n}\nvariant wide { task v <- a, x }"
    base, flat, wide = (Study(make_spec(body), make_table(), name).plan for name in ("base", "flat", "wide"))
    assert any("trees" in confound for confound in find_confounds(base, flat))
    assert not find_confounds(wide, flat)


def test_auto_options_are_applied():
    study = Study(make_spec("task v <- x { net = auto(width = 7, trees = false) }"), make_table(), replica_indices=[0])
    weights = study.get_weights("v", "start")
    assert weights["layer0_dense"].shape == (7, 4)
    assert "columns" not in weights
    assert set(study.variant.architecture.nets) == {"v", "v+periodic", "v+blend"}


def test_blend_beats_single_net(tmp_path):
    """A known label also moves the blend as far as it moves the single net."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (2400, 3))
    noise = rng.normal(size=2400)
    frame = pd.DataFrame(x).add_prefix("x_").assign(g=range(2400), part=np.arange(2400) % 2, m=x[:, 2] + noise / 4)
    frame["y"] = np.exp(np.sin(4 * x[:, 0]) + x[:, 1]) + frame.m
    body = "task m <- x\ntask y <- x, m\ntrain { members = 1 }\nvariant net { task y { net = auto(blend = false) } }"
    results = run_experiment(SPEC_HEADER + body, frame, tmp_path, precision=torch.float32)
    blend = results["base"].tasks["y"]
    net = results["net"].tasks["y"]
    assert compute_mse(blend.predicted, frame.y) < 0.6 * compute_mse(net.predicted, frame.y)
    blend_shifts, net_shifts = (task.if_known["m"] - task.predicted for task in (blend, net))
    assert net_shifts.std() > 0.02
    assert blend_shifts.std() == pytest.approx(net_shifts.std(), rel=0.1)


@pytest.mark.parametrize(("effect_size", "min_skill"), [(0, -0.01), (2, 0.4)])
def test_group_memorization_is_shrunk(effect_size, min_skill, tmp_path):
    """Without a real effect, the features only identify the 12 groups, and the goal falls back to the baseline."""
    rng = np.random.default_rng(1)
    groups = np.repeat(np.arange(12), 40)
    x = rng.normal(size=(12, 10))[groups] + 0.6 * rng.normal(size=(480, 10))
    row_feature = rng.normal(size=480)
    frame = pd.DataFrame(x).add_prefix("x_").assign(x_row=row_feature, g=groups, part=groups % 3)
    frame["y"] = rng.normal(size=12)[groups] + rng.normal(size=480) + effect_size * row_feature
    result = run_experiment(SPEC_HEADER + "task y <- x", frame, tmp_path, precision=torch.float32)["base"]
    task = result.tasks["y"]
    assert all(model.shrinkage_factors["y"] == 1 for model in result.models) == bool(effect_size)
    assert 1 - compute_mse(task.predicted, frame.y) / compute_mse(task.baseline, frame.y) > min_skill
