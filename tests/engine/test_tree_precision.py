"""Trees and rule features split exactly where LightGBM does, and standardizing keeps small values apart."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import make_spec, run_experiment

from taskgraph.features.scaling import apply_scaling, fit_scaling
from taskgraph.models.trees.forest import pack_trees, parse_lightgbm_trees, sum_trees
from taskgraph.models.trees.rule_features import NODE_COUNT, apply_rules


@pytest.mark.parametrize("is_bitwise", [False, True])
@pytest.mark.parametrize("start", [-0.03, 1000])
def test_adjacent_floats_match_lightgbm(start, is_bitwise):
    values = (np.float32(start).view(np.int32) + np.arange(60, dtype=np.int32)).view(np.float32)[:, None]
    is_seen = np.arange(60) % 5 != 2
    parameters = {"verbosity": -1, "num_threads": 1, "min_data_in_leaf": 1, "min_data_in_bin": 1, "max_depth": 6}
    labels = np.random.default_rng(0).normal(size=is_seen.sum())
    booster = lightgbm.train(parameters, lightgbm.Dataset(values[is_seen], labels), 20)
    with torch.inference_mode(is_bitwise):
        arrays = pack_trees([parse_lightgbm_trees(booster.model_to_string())])
        weights = {name: torch.tensor(array)[None] for name, array in arrays.items()}
        actual = sum_trees(weights, torch.tensor(values.T)[None], 6)[0, 0]
    assert_allclose(actual, booster.predict(values), atol=1e-5)


def test_rule_tie_goes_left():
    signs = apply_rules(
        torch.tensor([[[1.0, 2.0, 3.0]]]), torch.zeros(1, NODE_COUNT, 1), torch.full((1, NODE_COUNT, 1), 2.0)
    )
    assert signs[0, 0].tolist() == [-1, -1, 1]


@pytest.mark.parametrize("sign", [1, -1])
def test_scaling_separates_small_values(sign):
    byte_counts = np.random.default_rng(0).lognormal(8, 6, (3000, 1)).round()
    values = sign * byte_counts.astype(np.float32)
    scaled = apply_scaling(values, fit_scaling(values, np.arange(3000), np.empty((3000, 0))))[:, :1]
    is_small = byte_counts < 1e5
    assert len(np.unique(scaled[is_small])) == len(np.unique(values[is_small]))


def test_trees_separate_zero_amounts(tmp_path):
    rng = np.random.default_rng(0)
    amounts = rng.lognormal(5, 5, 1200).round() * (rng.random(1200) < 0.6)
    table = pd.DataFrame({"amount": amounts, "paid": amounts > 0})
    text = make_spec("task paid <- x { net = trees }", "split = holdout(0.3), group = none", 'input x = "amount"')
    task = run_experiment(text, table, tmp_path / "run", precision=torch.float32)["base"].tasks["paid"]
    assert_array_equal(task.predicted[0].argmax(-1), task.targets)
