"""An interval or a sensitivity threshold keeps its level, or the run stops before training."""

import numpy as np
import pandas as pd
import pytest
from support import Study, make_spec, run_experiment

from taskgraph.diagnostics import SpecError
from taskgraph.metrics.decisions import ThresholdRule

DATA = "split = none, group = none"


def compile_task(options, row_count=100, positive_count=19, data=DATA, members=5):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["x", "value"])
    table["ill"] = (np.arange(row_count) < positive_count).astype(int)
    table["person"] = np.arange(row_count) // 2
    table["weight"] = np.where(np.arange(row_count) == 0, 100, 1)
    return Study(
        make_spec(f"task y <- x {{ {options} }}", data, 'input x = "x"', members=members), table, replica_indices=[0]
    )


SENSITIVITY = 'label = "ill", threshold = sensitivity(0.95)'
INTERVAL = 'label = "value", interval = 0.95'


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        (SENSITIVITY, {"positive_count": 18}, 'needs 19 validation rows with "ill" = "1", and there are 18'),
        (SENSITIVITY, {"positive_count": 8}, r"sensitivity\(0.88\)"),
        (SENSITIVITY, {"data": 'split = none, group = "person"'}, "needs 19 validation groups .* there are 10"),
        (SENSITIVITY, {"data": "split = folds(2), group = none"}, "a fold has 9"),
        (SENSITIVITY + ', positive = "0"', {"positive_count": 90}, "there are 10"),
        (INTERVAL, {"row_count": 30, "members": 1}, "members = 5"),
        (INTERVAL + ", labelled = 0.1", {}, "there are 10"),
        (INTERVAL, {"data": DATA + ', weights = "weight"'}, "unequal weights"),
    ],
)
def test_small_calibration_set_refused(options, settings, message):
    with pytest.raises(SpecError) as exception_info:
        compile_task(options, **settings)
    exception_info.match(message)


@pytest.mark.parametrize(("options", "row_count"), [(SENSITIVITY, 100), (INTERVAL, 19)])
def test_minimum_calibration_set_accepted(options, row_count):
    assert compile_task(options, row_count).variant.calibrated_tasks == ["y"]


def test_sensitivity_allows_for_groups():
    """With 10 groups of equal scores, a threshold under the k lowest groups misses (k + 1) / 11 of new groups."""
    groups = np.repeat(np.arange(10), 50)
    scores = (1 + groups) / 20
    assert ThresholdRule("sensitivity", 0.85).fit(np.ones(500, bool), scores, None, groups) < scores.min()


def test_calibration_rows_select_nothing(tmp_path):
    """Shifting the validation labels shifts their errors by the same amount only if no fit has seen them."""
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=90), "part": ["train", "valid", "test"] * 30})[:-3]
    text = make_spec("task y <- x { interval = 0.9 }", 'split = holdout("part"), group = none', 'input x = "x"')
    margins = []
    for shift in 4, 5:
        shifted = table.assign(y=table.x + shift * (table.part == "valid"))
        margins.append(run_experiment(text, shifted, tmp_path / str(shift))["base"].tasks["y"].intervals[0, 0, 0, 0])
    assert margins[1] - margins[0] == pytest.approx(1)
