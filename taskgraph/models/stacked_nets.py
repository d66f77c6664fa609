"""Sibling nets of one shape, for every replica, in one set of tensors."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from taskgraph.models.layers import NetInputs, TrainingStep
from taskgraph.models.learners.base_learner import LearnerOutputs
from taskgraph.models.net import Net
from taskgraph.models.weight_specs import Arrays, InputWidths, WeightSpec

_HASH_MULTIPLIER = -0x61C8864680B583EB  # 2**64 over the golden ratio, as a signed integer


class StackedNets(nn.Module):
    """Copies of `net`, one for each of `weights`. Every tensor is (replica x sibling, ...).

    A net that reads fewer features than `input_widths` is padded with zeros. `template` gives the device and dtype.
    """

    keys: Tensor  # an integer for each net, from which its dropout masks are hashed

    def __init__(
        self, net: Net, input_widths: InputWidths, weights: Sequence[Arrays], keys: Tensor, template: Tensor
    ) -> None:
        super().__init__()
        self.learner = net.learner
        self.head = net.head
        self.level = net.level
        self.context_level = net.context_level
        self.input_widths = input_widths
        self.weight_specs = net.declare_weights(input_widths)
        self.register_buffer("keys", keys.flatten().to(template.device), persistent=False)
        self._layer_keys: dict[tuple[int, torch.device], Tensor] = {}
        for name, spec in self.weight_specs.items():
            arrays = [net_weights.get(name) for net_weights in weights]
            stacked = _stack_arrays(arrays, spec, template.dtype).to(template.device)
            if spec.is_trainable:
                self.register_parameter(name, nn.Parameter(stacked))
            else:
                self.register_buffer(name, stacked)

    def forward(self, inputs: NetInputs, step: TrainingStep | None) -> LearnerOutputs:
        """Return the last hidden layer, and a task's raw outputs including its prior."""
        weights: Any = {name: getattr(self, name) for name in self.weight_specs}
        get_keys = self._get_dropout_keys if step else self._get_net_keys
        hidden, scores = self.learner.predict(weights, inputs, step, get_keys)
        if scores is None or self.learner.adds_prior:
            return hidden, scores
        return hidden, scores + weights["prior"]

    @override
    def extra_repr(self) -> str:
        return str(self.learner)

    def _get_net_keys(self, layer_index: int, width: int) -> Tensor:
        return self.keys[:, None]

    def _get_dropout_keys(self, layer_index: int, width: int) -> Tensor:
        """Return a hashed key for each net and each of the `width` neurons of a layer."""
        cache_key = layer_index, self.keys.device
        if cache_key not in self._layer_keys:
            neuron_indices = torch.arange(width, device=self.keys.device)
            hashed = (self.keys[:, None] + neuron_indices + (layer_index << 32)) * _HASH_MULTIPLIER
            self._layer_keys[cache_key] = (hashed ^ (hashed >> 29)) * _HASH_MULTIPLIER
        return self._layer_keys[cache_key]


def _stack_arrays(arrays: Sequence[np.ndarray | None], spec: WeightSpec, dtype: torch.dtype) -> Tensor:
    """Stack `arrays` on the CPU, padded with zeros to the shape of `spec` or, if that is fitted, to the largest."""
    shape = spec.shape
    if spec.has_fitted_shape:
        present_arrays = [array for array in arrays if array is not None]
        shape = tuple(np.max([array.shape for array in present_arrays], 0).clip(1))
        if any(array.dtype.kind == "i" for array in present_arrays):
            dtype = torch.int32
    stacked = torch.empty(len(arrays), *shape, dtype=dtype)
    destination = stacked.numpy()
    for index, array in enumerate(arrays):
        _copy_padded(destination[index, ...], array)
    return stacked


def _copy_padded(destination: np.ndarray, values: np.ndarray | None) -> None:
    """Fill `destination` with `values` and zeros. Each element is written once, since a weight over terms is large."""
    if values is None:
        destination[...] = 0
        return
    slices = tuple(map(slice, values.shape))
    destination[slices] = values
    if values.shape != destination.shape:
        for axis, size in enumerate(values.shape):
            destination[(*slices[:axis], slice(size, None))] = 0
