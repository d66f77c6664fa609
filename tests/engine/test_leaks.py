"""Nothing is learned from test rows, and validation rows are used only for selection."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from support import ENFORCE_METHODS, Study, make_spec, make_table, run_experiment

from taskgraph.features.scaling import CLIP, fit_scaling

FULL_GRAPH = """
    layer shared <- x, words { net = mlp(6, batchnorm = true, dropout = 0.1) }
    task a <- shared, kind { net = auto, epsilon = 1.02, enforce = METHOD, balance = oversample }
    task v <- each(x, z, terms) { net = mlp(4), classes = median, select = ttest(0.3), labelled = 0.6 }
    task w <- x, words, kind { net = auto }
    task c <- terms, z { net = linear, select = ttest(top = 5), balance = weights }
    task b <- a, truth(v), hidden(w), oof(c), x { net = auto }"""
INPUTS = """
    input x = "x_*"
    input z = "z_*"
    input kind = "kind"
    input words = text("text")
    input terms = tfidf("text", min_df = 2, max_features = 70)"""


def make_text_table(seed):
    """Add a text and a category column, whose vocabularies depend on `seed`."""
    frame = make_table(180, seed)
    rng = np.random.default_rng(seed)
    terms = rng.integers(100 + 50 * seed, size=(180, 8))
    return frame.assign(
        text=[" ".join([label, *(f"w{term}" for term in row)]) for label, row in zip(frame["a"], terms, strict=True)],
        kind=[f"k{code}" for code in rng.integers(4 + 3 * seed, size=180)],
    )


def compute_accuracy(result):
    return np.mean(result.predicted[0, :, 0].argmax(1) == result.targets[:, 0])


@pytest.mark.parametrize("method", ENFORCE_METHODS)
def test_weights_ignore_test_rows(method):
    frame = make_text_table(0)
    other = make_text_table(1)
    other = other.assign(
        x_0=other["x_0"] * 100, v=other["v"] + 50, w=other["w"] * 9, a=other["a"].mask(other["z_0"] > 0)
    )
    changed_frame = frame.copy()
    columns = frame.columns.difference(["g", "part"])
    changed_frame.loc[frame["part"] == 0, columns] = other.loc[frame["part"] == 0, columns]
    text = make_spec(FULL_GRAPH.replace("METHOD", method), inputs=INPUTS, epochs=3)
    original = Study(text, frame, replica_indices=[0, 1]).train()
    changed = Study(text, changed_frame, replica_indices=[0, 1]).train()
    for net in original.nets:
        assert_allclose(original.get_flat_weights(net), changed.get_flat_weights(net), atol=1e-7, err_msg=net)
    # The second fold trains on the changed rows.
    assert not np.allclose(original.predict("b", replica_index=1), changed.predict("b", replica_index=1), atol=1e-3)


def test_scaling_uses_training_rows():
    """Missing-value codes and long tails are detected without the other rows."""
    rng = np.random.default_rng(0)
    train_rows = np.arange(0, 1200, 2)
    values = np.column_stack([rng.normal(size=1200), rng.lognormal(0, 1.5, size=1200)])
    labels = 2 * values[:, [1]]
    values[:20, 0] = -999
    values[1::2, 0] = rng.uniform(-999, 0, 600)
    labels[1::2] = rng.normal(0, 1e4, (600, 1))
    expected = fit_scaling(values[train_rows], np.arange(600), labels[train_rows])
    assert expected["low"][0] > -999
    assert expected["limit"][1] > CLIP
    np.testing.assert_equal(fit_scaling(values, train_rows, labels), expected)


def test_rules_ignore_validation_rows():
    """Neither the trees' splits nor the columns' relevance depend on them."""
    features = np.random.default_rng(0).normal(size=(600, 12))
    is_validation = np.arange(600) % 4 == 0
    labels = np.abs(features[:, 0]) > 0.7
    part = np.where(is_validation, "valid", ["train"] * 599 + ["test"])
    shifted_features = np.where(is_validation[:, None], features + 0.1, features)
    flipped_labels = labels ^ (is_validation & (features[:, 1] > 1.5))
    text = make_spec("task y <- x", 'split = holdout("part")', 'input x = "x_*"')
    original, changed = (
        Study(text, pd.DataFrame(x).add_prefix("x_").assign(y=y, part=part)).get_weights("y", "start")
        for x, y in ((features, labels), (shifted_features, flipped_labels))
    )
    assert_array_equal(original["dense_gain"], changed["dense_gain"])
    assert (np.abs(original["thresholds"][0, :4]) < 5).all()  # validation rows do decide how many trees are kept
    for name in "columns", "thresholds":
        assert_array_equal(original[name][:, :4], changed[name][:, :4])


def test_selection_does_not_leak(tmp_path):
    """Random labels score at chance, although selecting features on all rows would score far above it."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 1500))
    labels = rng.permutation(200) % 2
    selected = SelectKBest(k=40).fit_transform(features, labels)
    assert cross_val_score(LogisticRegression(), selected, labels).mean() > 0.75
    text = make_spec("task y <- x { net = linear, select = ttest(top = 40) }", "", 'input x = "x_*"', epochs=10)
    results = run_experiment(text, pd.DataFrame(features).add_prefix("x_").assign(y=labels), tmp_path / "run")
    assert compute_accuracy(results["base"].tasks["y"]) < 0.6


def test_grouping_prevents_memorization(tmp_path):
    rng = np.random.default_rng(0)
    groups = np.arange(600) % 120
    features = rng.normal(size=(120, 100))[groups] + 0.1 * rng.normal(size=(600, 100))
    frame = pd.DataFrame(features).add_prefix("x_").assign(g=groups, y=(rng.permutation(120) % 2)[groups])
    body = 'task y <- x { net = mlp(16) }\nvariant grouped { data { group = "g" } }'
    results = run_experiment(make_spec(body, "group = none", 'input x = "x_*"', epochs=6), frame, tmp_path / "run")
    assert compute_accuracy(results["grouped"].tasks["y"]) < 0.62
    assert compute_accuracy(results["base"].tasks["y"]) > 0.9


@pytest.mark.parametrize("feed", ["{}", "truth({})", "oof({})"])
def test_feeds_hide_test_labels(tmp_path, feed):
    frame = make_table(300).assign(a=np.random.default_rng(1).permutation(300) % 2)
    body = f'defaults task {{ net = linear }}\ntask a <- x\ntask again <- {feed.format("a")} {{ label = "a" }}'
    results = run_experiment(make_spec(body), frame, tmp_path / "run")
    assert compute_accuracy(results["base"].tasks["again"]) < 0.6
