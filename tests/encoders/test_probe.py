"""The linear model that a scarce goal is blended with."""

from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import Study

from taskgraph.data.targets import Targets
from taskgraph.models.heads import Head
from taskgraph.models.learners.base_learner import TrainingData
from taskgraph.models.learners.probe import PENALTIES, LinearProbeLearner


@pytest.mark.parametrize("noise", [0.5, 4])
def test_probe_is_best_ridge(noise):
    rng = np.random.default_rng(0)
    empty = np.ones((1, 0))
    features = rng.normal(3, 2, size=(400, 20))
    is_labeled = np.arange(400) % 4 > 0
    label = (features - 3) @ rng.normal(size=20) / 9 + noise * rng.normal(size=400)
    targets = Targets(label[:, None], is_labeled[:, None] * 1.0, np.zeros(1), np.ones(1), empty, empty)
    data = TrainingData(None, (), features, [[targets]], *np.split(np.arange(400), 2), np.arange(400), rng)
    weights = LinearProbeLearner(Head("mse", 0, 1)).fit({"prior": np.zeros((1, 1)), "weight": np.zeros((1, 20))}, data)

    train, validation = (rows[is_labeled[rows]] for rows in (data.train, data.validation))
    features = features - features[train].mean(0)
    gram_matrix = features[train].T @ features[train]
    unit_penalty = features[train].var(0).sum() / 2 * np.eye(20)
    ridges = [
        np.linalg.solve(gram_matrix + penalty * unit_penalty, features[train].T @ label[train]) for penalty in PENALTIES
    ]
    best = min(
        ridges, key=lambda coefficients: np.square(features[validation] @ coefficients - label[validation]).sum()
    )
    assert_allclose(weights["weight"][0], best, atol=1e-4)


@pytest.mark.parametrize(
    ("extra_spec", "expected"),
    [
        ("", True),
        ("layer top <- shared\ntask stars <- top", True),
        ("task stars <- food, service", False),
        ("layer top <- shared { net = mlp(1) }\ntask stars <- top", False),
        ("task stars { net = auto(blend = false) }", False),
    ],
)
def test_probe_never_bypasses_bottleneck(tmp_path, extra_spec, expected):
    assert has_probe(tmp_path, extra_spec) == expected


@pytest.mark.parametrize(("extra_spec", "expected"), [("", False), ("task stars { labelled = 0.2 }", True)])
def test_many_labels_skip_probe(tmp_path, monkeypatch, extra_spec, expected):
    monkeypatch.setattr("taskgraph.models.blending.MAX_PROBE_ROWS", 100)
    assert has_probe(tmp_path, extra_spec) == expected


def has_probe(directory, extra_spec):
    pytest.importorskip("transformers", reason="the extra `embed` is not installed")
    reviews = import_module("encoders.reviews")
    reviews.write_project(directory)
    nets = Study(f"{reviews.SPEC}variant other {{\n{extra_spec}\n}}", directory, "other").variant.architecture.nets
    return "stars+probe" in nets
