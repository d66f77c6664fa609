"""Row weights: `weights` in `data`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from support import Study, make_spec, make_table, run_experiment

from taskgraph.diagnostics import SpecError

DATA = 'group = "g", split = folds("part"), weights = "u"'


def test_matches_weighted_least_squares():
    frame = make_table(120)
    frame = frame.assign(u=np.where(frame.x_0 > 0, 900, 100), v=np.abs(frame.x_0) + frame.x_1)
    text = make_spec("task v <- x { net = linear }", DATA, epochs=120, batch=200, optimizer="sgd(0.2)")
    study = Study(text, frame, replica_indices=[0]).train()
    rows = study.replicas[0].train
    x = study.get_features("v")
    reference = LinearRegression().fit(x[rows], frame.v[rows], frame.u[rows])
    mean = np.average(frame.v[rows], weights=frame.u[rows])
    min_loss = 1 - reference.score(x[rows], frame.v[rows], frame.u[rows])
    assert study.replicas[0].get_targets(study.nets["v"].supervision).center == pytest.approx(mean)
    assert study.get_result("v").curves["v"]["training"][-1] == pytest.approx(min_loss, rel=1e-3)


def test_weights_are_scale_invariant(tmp_path):
    """Labels with zero weight change too, and must have no effect."""
    frame = make_table().assign(u=np.arange(150) % 4)
    changed_frame = frame.assign(u=frame.u * 1024, v=frame.v.where(frame.u > 0, -frame.v))
    text = make_spec("task v <- x", DATA, epochs=2)
    expected = run_experiment(text, frame, tmp_path / "original")["base"].tasks["v"]
    actual = run_experiment(text, changed_frame, tmp_path / "changed")["base"].tasks["v"]
    np.testing.assert_allclose(actual.predicted, expected.predicted)


def test_oversampling_ignores_row_weights():
    """The wildcard also excludes the column of weights."""
    frame = make_table().assign(x_u=np.geomspace(1, 1e6, 150))
    study = Study(make_spec("task a <- x { balance = oversample }", DATA.replace('"u"', '"x_u"')), frame)
    assert study.get_features("a").shape[1] == 4
    assert sum(map(len, study.sample_batches("a")[0])) < 5 * len(study.replicas[0].train)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -2], "is -2 at"), ([1, np.nan], "is blank at"), ([1, np.inf], "inf"), ([0, 0], "zero in every row")],
)
def test_invalid_weights_are_rejected(weights, message):
    with pytest.raises(SpecError, match=message):
        Study(make_spec("task v <- x", DATA), make_table().assign(u=pd.Series(weights * 75)))


def test_zero_weight_rows_ignored(tmp_path):
    clean = make_table().assign(u=1 + np.arange(150) % 3, id=np.arange(150), colour=["red", "blue"] * 75)
    junk = make_table(40, 1).assign(
        u=0, id=np.arange(200, 240), x_0=1e6, v=-999, colour=[f"c{code}" for code in range(40)]
    )
    mixed = pd.concat([junk[:20], clean, junk[20:]], ignore_index=True)
    text = make_spec(
        "task v <- x", 'weights = "u", id = "id", split = holdout(0.3)', 'input x = "x_*", "colour"', epochs=2
    )
    expected = run_experiment(text, clean, tmp_path / "clean")["base"]
    actual = run_experiment(text, mixed, tmp_path / "mixed")["base"]
    np.testing.assert_array_equal(actual.ids, expected.ids)
    np.testing.assert_array_equal(actual.tasks["v"].predicted, expected.tasks["v"].predicted)


def test_zero_weight_context_kept():
    frame = make_table().assign(u=np.arange(150) % 4)
    frame.loc[frame.u == 0, "x_0"] = np.linspace(-1e4, 1e4, 38)
    study = Study(make_spec('task v <- x { context = whole("g") }', DATA), frame, replica_indices=[0])
    kept_frame = frame[frame.groupby("g").u.transform("any")].reset_index()
    rows = study.replicas[0].train
    assert len(study.all_rows) == len(kept_frame)
    assert study.get_features("v+alone")[rows[kept_frame.u[rows] > 0], 0].std() == pytest.approx(1, abs=1e-4)
