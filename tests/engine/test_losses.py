"""A new loss needs only a subclass of `Loss`. The example is the quantile loss."""

from typing import get_args

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from support import make_spec, run_experiment

from taskgraph.graph.options.node_options import TaskOptions
from taskgraph.losses import LOSSES, Loss, add_loss

QUANTILE = 0.9


class QuantileLoss(Loss):
    name = "upper_quantile"
    target_kind = "values"
    is_robust = True

    def compute_row_losses(self, layout, outputs, targets):
        errors = targets - outputs
        return torch.maximum(QUANTILE * errors, (QUANTILE - 1) * errors)


@pytest.fixture
def quantile_loss():
    add_loss(QuantileLoss)
    yield
    del LOSSES[QuantileLoss.name]


@pytest.mark.parametrize("net", ["linear", "trees"])
def test_added_loss_is_minimized(quantile_loss, net, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=3000)
    frame = pd.DataFrame({"x_0": x, "y": x + rng.normal(size=3000), "part": ["train", "train", "test"] * 1000})
    body = f"task y <- x {{ net = {net}, loss = upper_quantile }}"
    text = make_spec(body, 'split = holdout("part"), group = none', 'input x = "x_*"', batch=256, epochs=20)
    predictions = run_experiment(text, frame, tmp_path / "run")["base"].tasks["y"].predicted.ravel()
    np.testing.assert_allclose(predictions, x[frame.part == "test"] + norm.ppf(QUANTILE), atol=0.2)


def test_options_list_all_losses():
    assert set(get_args(TaskOptions.model_fields["loss"].annotation)) == set(LOSSES)
