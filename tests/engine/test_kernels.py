"""The numba kernels compute what torch's operators do."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numba.core.caching import CacheImpl
from support import Study, make_spec, make_table
from torch.nn import functional
from torch.testing import assert_close

from taskgraph.acceleration import narrow_layer
from taskgraph.acceleration.kernels.jit import compile_kernel
from taskgraph.acceleration.narrow_layer import IndexedRows, apply_narrow_layer
from taskgraph.acceleration.switch import Accelerator, enable_accelerators
from taskgraph.models.layers import TrainingStep, apply_affine
from taskgraph.models.trees import rule_features
from taskgraph.training.sparse_layer import TermLayer


def train_weights(body, nets, **train_options):
    """Train `body` in float32 on a table with text, and return the weights of `nets` in all three folds."""
    terms = np.random.default_rng(0).integers(1500, size=(300, 40))
    frame = make_table(300).assign(text=[" ".join(f"w{term}" for term in row) for row in terms])
    frame.loc[:5, "text"] = ""
    text = make_spec(body, inputs='input x = "x_*"\ninput words = tfidf("text")', epochs=3, **train_options)
    study = Study(text, frame, precision=torch.float32).train()
    return np.concatenate([study.get_flat_weights(net, replica_index=index) for net in nets for index in range(3)])


@settings(max_examples=60)
@given(
    net_count=st.integers(1, 4),
    neuron_count=st.integers(1, 8),
    input_size=st.integers(1, 16),
    vector_count=st.integers(2, 5),
    is_indexed=st.booleans(),
    has_bias=st.booleans(),
    relu=st.booleans(),
)
def test_narrow_layer_matches_torch(net_count, neuron_count, input_size, vector_count, is_indexed, has_bias, relu):
    generator = torch.Generator().manual_seed(0)
    row_count = 16 * vector_count
    input_count = 16 * (input_size + 1) if is_indexed else input_size
    weight_count = neuron_count * input_count
    flat = torch.randn(net_count, weight_count + neuron_count + 3, generator=generator, requires_grad=True)
    x = torch.randn(net_count, input_count, row_count, generator=generator, requires_grad=True)
    if is_indexed:
        table = torch.randn(99, input_count, generator=generator)
        x = IndexedRows(table, torch.randint(99, (net_count, row_count), generator=generator))
    grad_output = torch.randn(net_count, row_count, neuron_count, generator=generator).mT
    results = []
    for use_kernel in True, False:
        weight = flat[:, :weight_count].view(net_count, neuron_count, input_count)
        bias = flat[:, -neuron_count:, None] if has_bias else None
        with enable_accelerators(Accelerator.ALL if use_kernel else Accelerator.NONE):
            assert narrow_layer.supports_narrow_layer(weight, x) == use_kernel
            output = apply_affine(bias, weight, x, "relu" if relu else None)
        results.append([output, *torch.autograd.grad(output, [flat] if is_indexed else [flat, x], grad_output)])
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_relu_propagates_nan():
    x = torch.ones(1, 2, 32)
    x[0, 0, 3] = torch.nan
    output = apply_narrow_layer(None, -torch.ones(1, 1, 2), x, relu=True)
    assert output.isnan().flatten().nonzero().tolist() == [[3]]


def test_zero_padding_is_exact():
    weight = torch.randn(2, 5, 48)
    table = torch.randn(64, 48)
    row_indices = torch.arange(64).view(2, 32)
    expected = apply_narrow_layer(None, weight, IndexedRows(table, row_indices))
    padded_rows = IndexedRows(functional.pad(table, (0, 32)), row_indices)
    assert torch.equal(apply_narrow_layer(None, functional.pad(weight, (0, 32)), padded_rows), expected)


@settings(max_examples=25)
@given(st.integers(1, 3), st.integers(1, 2), st.integers(1, 5), st.integers(16, 70), st.sampled_from([0, 0.3]))
def test_rule_kernel_is_exact(replica_count, sibling_count, tree_count, row_count, dropout_rate):
    """Values and thresholds are small integers, so that many are equal."""
    torch.manual_seed(0)
    net_count = replica_count * sibling_count
    rule_count = 7 * tree_count
    x = torch.randint(4, (replica_count, 4, row_count)).float()
    columns, thresholds = torch.randint(4, (2, net_count, 7, tree_count)).float()
    weights = {"columns": columns, "thresholds": thresholds, "rule_center": torch.randn(net_count, rule_count, 1)}
    keys = torch.randint(1 << 62, (net_count, rule_count))
    step = TrainingStep(torch.tensor(5), None)
    results = []
    for use_kernel in True, False:
        with (
            enable_accelerators(),
            patch.object(rule_features, "MIN_KERNEL_ROWS", 0 if use_kernel else 1 << 30),
            patch.object(rule_features, "apply_dropout", wraps=rule_features.apply_dropout) as torch_dropout,
        ):
            results.append(rule_features.compute_rule_features(x, weights, dropout_rate, lambda *_: keys, step))
        assert torch_dropout.called != use_kernel
    assert torch.equal(*results)


def test_narrow_training_matches_torch():
    body = "task a <- x { net = mlp(5, 3) }\ntask c <- a, x { net = mlp(4, 4, activation = tanh) }"
    with patch.object(narrow_layer, "apply_narrow_layer", side_effect=apply_narrow_layer) as kernel:
        actual = train_weights(body, "ac", batch=20)
    assert kernel.called
    with patch.object(narrow_layer, "supports_narrow_layer", return_value=False):
        assert_close(actual, train_weights(body, "ac", batch=20), atol=1e-4, rtol=0)


@pytest.mark.parametrize("net", ["auto(width = 48, trees = false, blend = false)", "mlp(48)"])
def test_sparse_steps_match_dense(net):
    """There are two siblings in three uneven folds, some of which take one more step."""
    body = f"task a, b <- words, x {{ net = {net} }}\ntask c <- a, b {{ net = linear }}"
    with patch.object(TermLayer, "compute_gradient", autospec=True, side_effect=TermLayer.compute_gradient) as gradient:
        actual = train_weights(body, "abc", optimizer="auto", batch=10)
    assert max(len(call.args[1]) for call in gradient.call_args_list) > 1
    with patch.object(TermLayer, "supports", return_value=False):
        assert_close(actual, train_weights(body, "abc", optimizer="auto", batch=10), atol=1e-4, rtol=0)


def test_compiles_without_writable_cache():
    def double(x):
        return 2 * x

    with patch.object(CacheImpl, "_locator_classes", []):
        assert compile_kernel("i8(i8)")(double)(4) == 8
