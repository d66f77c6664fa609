"""Bitwise evaluation of trees, against LightGBM's predictions."""

import lightgbm
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from taskgraph.models.trees import forest
from taskgraph.models.trees.bitwise_forest import BitwiseForest
from taskgraph.models.trees.forest import EMPTY_TREE, pack_trees, parse_lightgbm_trees, sum_trees

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.normal(size=(1100, 4)).round(2), RNG.integers(3, size=1100)]).astype(np.float32)
Y = np.sin(3 * X[:, 0]) + X[:, 1] * X[:, 4] + RNG.normal(size=1100)


def train_booster(leaf_count, round_count):
    parameters = {"num_leaves": leaf_count, "min_data_in_leaf": 1, "verbosity": -1, "num_threads": 1}
    return lightgbm.train(parameters, lightgbm.Dataset(X, Y), round_count)


def stack_padded(arrays):
    shape = np.max([array.shape for array in arrays], 0)
    return np.stack([np.pad(array, [(0, padding) for padding in shape - array.shape]) for array in arrays])


@pytest.mark.parametrize(("leaf_count", "round_count"), [(2, 30), (5, 1), (32, 150), (256, 3), (300, 2)])
@pytest.mark.parametrize("row_count", [1, 31, 32, 65, 1100])
def test_sums_match_lightgbm(leaf_count, round_count, row_count):
    """The second net is smaller, and so padded. It has an output with no tree, and negative feature indices."""
    x = X[[*range(row_count), 0, 0]]  # padded like a batch
    large_booster = train_booster(leaf_count, round_count)
    small_booster = train_booster(3, 2)
    large_trees = parse_lightgbm_trees(large_booster.model_to_string())
    small_trees = parse_lightgbm_trees(small_booster.model_to_string())
    nets = [pack_trees([large_trees, small_trees]), pack_trees([[], [EMPTY_TREE, *small_trees]])]
    nets[1]["feature"] -= X.shape[1]
    with torch.inference_mode():
        weights = {name: torch.tensor(stack_padded([net[name] for net in nets])) for name in nets[0]}
        actual = sum_trees(weights, torch.tensor(x.T).expand(2, -1, -1), leaf_count)
    bitwise_forests = forest._layout_cache[weights["left"]].get((forest._build_bitwise_forests, ()))
    assert bool(bitwise_forests) == (leaf_count <= 256 and row_count >= 32)
    large_sums = large_booster.predict(x)
    small_sums = small_booster.predict(x)
    assert_allclose(actual, [[large_sums, small_sums], [0 * small_sums, small_sums]], atol=1e-5)


@pytest.mark.parametrize("trees", [[], [EMPTY_TREE._replace(value=np.ones(1))]])
def test_forest_without_splits(trees):
    assert_array_equal(BitwiseForest(pack_trees([trees])).predict_sums(X.T), np.full((1, len(X)), len(trees)))
