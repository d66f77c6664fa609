"""The optimizer's steps, against PyTorch's optimizers and against a direct NumPy implementation."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from taskgraph.graph.options.train_options import Adam, AdamW, Constant, Cosine, Sgd, TrainOptions
from taskgraph.models.weight_specs import DENSE_STEP, TERMS_STEP
from taskgraph.training.early_stopping import MIN_LOOP_COPY_SIZE, EarlyStopping
from taskgraph.training.optimizer import Optimizer
from taskgraph.training.phase_settings import resolve_settings

EPOCHS = 3
STEPS_PER_EPOCH = [4, 4, 2]  # by replica
REPLICA_COUNT = len(STEPS_PER_EPOCH)
SHAPE = REPLICA_COUNT, 2, 5  # replica, sibling, weight
NORMALIZED_STEPS = [DENSE_STEP, None, TERMS_STEP]  # by tensor


def make_settings(row_count=2048, **options):
    phase = SimpleNamespace(options=TrainOptions(epochs=EPOCHS, **options), nets={}, trained_nets=())
    return resolve_settings(phase, row_count)


def run_optimizer(settings):
    """Apply random gradients. Return the initial weights, the (epoch, step, tensor, ...) gradients and the result."""
    rng = np.random.default_rng(0)
    initial = rng.normal(size=(len(NORMALIZED_STEPS), *SHAPE))
    gradients = rng.normal(size=(EPOCHS, max(STEPS_PER_EPOCH), *initial.shape)) * [[1], [100]]
    tensors = list(torch.tensor(initial))
    optimizer = Optimizer(tensors, NORMALIZED_STEPS, STEPS_PER_EPOCH, settings)
    for epoch, step in np.ndindex(EPOCHS, max(STEPS_PER_EPOCH)):
        optimizer.step(list(torch.tensor(gradients[epoch, step])), epoch, step)
    return initial, gradients, torch.stack(tensors).numpy()


def list_replica_steps(gradients, replica):
    """Return each gradient that `replica` does not skip, with the cosine schedule's factor."""
    used = gradients[:, : STEPS_PER_EPOCH[replica], replica].reshape(-1, *SHAPE[1:])
    return [(gradient, math.cos(math.pi / 2 * index / len(used)) ** 2) for index, gradient in enumerate(used)]


def apply_torch_steps(create_optimizer, initial, steps):
    weight = torch.tensor(initial, requires_grad=True)
    optimizer = create_optimizer([weight])
    learning_rate = optimizer.defaults["lr"]
    for gradient, factor in steps:
        weight.grad = torch.tensor(gradient)
        optimizer.param_groups[0]["lr"] = learning_rate * factor
        optimizer.step()
    return weight.detach().numpy()


def apply_normalized_steps(weight, steps, length, decay):
    """Step along each net's gradient, divided by the root of a weighted mean of its squared norms so far."""
    squared_norms = []
    for gradient, factor in steps:
        squared_norms.insert(0, (gradient**2).sum(1, keepdims=True))
        mean = np.average(squared_norms, 0, 0.99 ** np.arange(len(squared_norms)))
        weight = weight - factor * (decay * weight + length * gradient / np.sqrt(mean))
    return weight


@pytest.mark.parametrize(
    ("options", "create_optimizer"),
    [
        ({}, lambda weights: torch.optim.AdamW(weights, 0.01, (0.9, 0.99), weight_decay=0.02)),
        ({"optimizer": Adam(rate=0.03)}, lambda weights: torch.optim.Adam(weights, 0.03)),
        (
            {"optimizer": AdamW(rate=0.03, decay=0.3)},
            lambda weights: torch.optim.AdamW(weights, 0.03, weight_decay=0.3),
        ),
        ({"optimizer": Sgd(rate=0.1, momentum=0.8)}, lambda weights: torch.optim.SGD(weights, 0.1, 0.8)),
    ],
    ids=["auto", "adam", "adamw", "sgd"],
)
def test_standard_steps_match_torch(options, create_optimizer):
    """Naming an optimizer disables normalized steps, so it then applies to all three tensors."""
    initial, gradients, actual = run_optimizer(make_settings(schedule=Cosine(), **options))
    for tensor in range(3) if options else [1]:
        for replica in range(REPLICA_COUNT):
            steps = list_replica_steps(gradients[:, :, tensor], replica)
            expected = apply_torch_steps(create_optimizer, initial[tensor, replica], steps)
            assert_allclose(actual[tensor, replica], expected, rtol=1e-9)


@pytest.mark.parametrize(("row_count", "dense_decay"), [(100, 0.03), (2048, 0.015), (8192, 0.0075)])
def test_normalized_steps_match_numpy(row_count, dense_decay):
    initial, gradients, actual = run_optimizer(make_settings(row_count, schedule=Cosine()))
    for tensor, length, decay in (0, 0.5, dense_decay), (2, 1.2, 0):
        for replica in range(REPLICA_COUNT):
            steps = list_replica_steps(gradients[:, :, tensor], replica)
            expected = apply_normalized_steps(initial[tensor, replica], steps, length, decay)
            assert_allclose(actual[tensor, replica], expected, rtol=1e-9)


def test_normalized_step_length():
    """A constant gradient moves a weight by the step length, and a zero gradient does not move it."""
    tensors = [torch.zeros(1, 2, 2), torch.zeros(1, 2, 2)]
    optimizer = Optimizer(tensors, [TERMS_STEP, None], [3], make_settings(schedule=Constant()))
    for step in range(3):
        optimizer.step([torch.tensor([[[30.0, -40.0], [0.0, 0.0]]])] * 2, 0, step)
        assert_allclose(tensors[0][0], np.array([[-0.72, 0.96], [0, 0]]) * (step + 1), rtol=1e-5)


@pytest.mark.parametrize("size", [3, MIN_LOOP_COPY_SIZE])
def test_best_weights_per_replica(size):
    weights = torch.zeros(3, size)
    stopping = EarlyStopping([weights], patience=5)
    for epoch, losses in enumerate(torch.tensor([[3, 3, 3], [2, 4, 2], [1, 4, 3]], dtype=torch.float64)):
        weights.fill_(epoch)
        stopping.update(epoch, losses, losses)
    assert [set(next(stopping.iter_best_weights(index))) for index in range(3)] == [{2}, {0}, {1}]
