"""Predictions and intervals stay within a label's range, and trends still extrapolate."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import taskgraph
from taskgraph.data.label_range import infer_bounds

ROW_COUNT = 400
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT)
TIME = np.linspace(0, 1, ROW_COUNT)
TRAINING = "train { members = 3, optimizer = adam(0.1), epochs = 60 }"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        pytest.param(NOISE, (-np.inf, np.inf), id="signed"),
        pytest.param(np.exp(NOISE), (0, np.inf), id="price"),
        pytest.param(NOISE.clip(0), (0, np.inf), id="spend"),
        pytest.param(50 + 10 * NOISE, (0, np.inf), id="mass"),
        pytest.param(np.random.default_rng(0).poisson(3, ROW_COUNT), (0, np.inf), id="count"),
        pytest.param(expit(NOISE), (0, 1), id="share"),
        pytest.param(100 * expit(3 * NOISE), (0, 100), id="percentage"),
        pytest.param((4.2 + NOISE).round().clip(1, 5), (1, 5), id="rating"),
        pytest.param((2 * NOISE).round().clip(-3, 3), (-3, 3), id="signed rating"),
        pytest.param((600 + 150 * NOISE).clip(None, 800), (0, 800), id="censored"),
        pytest.param(10 + 50 * TIME + NOISE, (0, np.inf), id="rising"),
        pytest.param(60 - 50 * TIME + NOISE, (-np.inf, np.inf), id="falling"),
        pytest.param(100 * TIME, (0, np.inf), id="rising to 100"),
        pytest.param((8 * TIME).round(), (0, np.inf), id="rising in steps"),
        pytest.param(0.2 + TIME / 2, (0, np.inf), id="rising below 1"),
        pytest.param(expit(12 * TIME - 6), (0, 1), id="saturating"),
        pytest.param(200 * np.exp(-4 * TIME), (0, np.inf), id="decaying"),
    ],
)
def test_infer_bounds(values, expected):
    assert infer_bounds(values.astype(float), np.arange(ROW_COUNT), TIME > 0.8) == expected


def test_ties_within_group_ignored():
    groups = np.arange(ROW_COUNT) % 8
    assert infer_bounds(NOISE[groups], groups, TIME > 0.8) == (-np.inf, np.inf)


def test_outputs_stay_in_range(tmp_path):
    table = pd.DataFrame(
        {"x": NOISE, "spend": NOISE.clip(0), "share": expit(3 * NOISE), "stars": (3 + 2 * NOISE).round().clip(1, 5)}
    ).sort_values("x")
    spec = f"""
        data {{ split = holdout(0.3), group = none }}
        input features = "x"
        task spend, share, stars <- features {{ net = linear, interval = 0.8 }}
        task unclipped <- features {{ label = "spend", net = linear, clip = false }}
        {TRAINING}
    """
    run = taskgraph.loads(spec).run(table, out=tmp_path / "run", jobs=1, quiet=True)
    for outputs in run.predictions, run.predict(table):
        for task, (lower, upper) in {"spend": (0, np.inf), "share": (0, 1), "stars": (1, 5)}.items():
            assert outputs[task].min() == outputs[f"{task}:low"].min() == lower
            assert outputs[task].max() <= outputs[f"{task}:high"].max() <= upper
        assert outputs["unclipped"].min() < 0


@pytest.mark.parametrize("slope", [50, -50])
def test_trend_extrapolates(slope, tmp_path):
    table = pd.DataFrame({"time": TIME, "y": 35 + slope * TIME + NOISE / 4})[::-1]
    spec = f'data {{ split = forward("time", 1) }}\ninput t = "time"\ntask y <- t {{ net = linear }}\n{TRAINING}'
    run = taskgraph.loads(spec).run(table, out=tmp_path / "run", jobs=1, quiet=True)
    np.testing.assert_allclose(run.predictions.y, table.y[table.time > 0.5], atol=3)
