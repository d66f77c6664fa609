"""The switch for the tape and the numba kernels."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import Study, make_spec, make_table

from taskgraph.acceleration import narrow_layer, tape
from taskgraph.acceleration.switch import Accelerator, enable_accelerators, get_available_accelerators, is_enabled
from taskgraph.acceleration.torch_internals import supports_tape
from taskgraph.diagnostics import SpecError


def train_narrow_net():
    """Return the trained weights, whether a tape was recorded, and whether a narrow kernel ran."""
    text = make_spec("task a <- x { net = mlp(5, 3) }", epochs=3)
    with (
        patch.object(tape, "record_call", wraps=tape.record_call) as record,
        patch.object(narrow_layer, "apply_narrow_layer", wraps=narrow_layer.apply_narrow_layer) as kernel,
    ):
        study = Study(text, make_table(), replica_indices=[0], precision=torch.float32).train()
    return study.get_flat_weights("a"), record.called, kernel.called


@pytest.mark.parametrize(
    ("setting", "expected_usage"),
    [("none", [False, False]), ("tape", [True, False]), ("Narrow_Kernels, rule_kernel", [False, True])],
)
def test_environment_selects_accelerators(setting, expected_usage, monkeypatch):
    expected_weights, *default_usage = train_narrow_net()
    monkeypatch.setenv("TASKGRAPH_ACCELERATORS", setting)
    weights, *usage = train_narrow_net()
    assert default_usage == [True, True]
    assert usage == expected_usage
    np.testing.assert_allclose(weights, expected_weights, atol=1e-4)


def test_unsupported_torch_still_trains(monkeypatch):
    expected_weights, _, _ = train_narrow_net()
    monkeypatch.delattr(torch.overrides, "redispatch_function")
    monkeypatch.setattr("taskgraph.acceleration.switch.supports_tape", supports_tape.__wrapped__)
    weights, *usage = train_narrow_net()
    assert usage == [False, False]
    np.testing.assert_allclose(weights, expected_weights, atol=1e-4)


def test_disabled_outside_context():
    with enable_accelerators():
        assert is_enabled(Accelerator.RULE_KERNEL)
    assert not any(map(is_enabled, Accelerator))


def test_unknown_accelerator_rejected(monkeypatch):
    monkeypatch.setenv("TASKGRAPH_ACCELERATORS", "tapes")
    with pytest.raises(SpecError, match="unknown accelerator `tapes`"):
        get_available_accelerators()
