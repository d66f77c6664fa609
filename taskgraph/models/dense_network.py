"""The network as an ordinary module with dense inputs, which can be moved, copied and traced."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from taskgraph.encoders.padding import PaddedItems
from taskgraph.models.heads import Head
from taskgraph.models.layers import SparseRows, TrainingStep
from taskgraph.models.net import Nets
from taskgraph.models.network import Batch, Network
from taskgraph.models.segments import UnitBatch
from taskgraph.models.weight_specs import Arrays, InputWidths
from taskgraph.models.wiring import Wiring


def stack_padded(arrays: Sequence[np.ndarray], shape: Sequence[int] | None = None) -> Tensor:
    """Stack `arrays` as int64 or float32, padded with zeros to `shape`, or else to the largest shape."""
    padded_shape = np.max([array.shape for array in arrays], 0).clip(1) if shape is None else shape
    stacked: Any = np.zeros((len(arrays), *padded_shape), np.int64 if arrays[0].dtype.kind == "i" else np.float32)
    for index, array in enumerate(arrays):
        stacked[(index, *map(slice, array.shape))] = array
    return torch.from_numpy(stacked)


class _DenseRows(NamedTuple):
    """Has the interface of `SparseRows`, over a dense tensor."""

    terms: Tensor  # (net, term, row)

    def matmul(self, weight: Tensor) -> Tensor:
        return torch.bmm(weight.mT, self.terms)

    def scatter_add(self, slots: Tensor, values: Tensor, width: int) -> Tensor:
        return self.matmul(values.new_zeros(*slots.shape[:2], width).scatter_add(2, slots.long(), values))

    def to_dense(self, net_count: int) -> Tensor:
        return self.terms


class DenseNetwork(Network):
    """A network in which each of `nets` is a separate submodule, whose weights have a leading axis of `members`."""

    def __init__(
        self, nets: Nets, input_widths: Mapping[str, InputWidths], members: Sequence[Mapping[str, Arrays]]
    ) -> None:
        positions = range(len(nets))
        super().__init__(
            Wiring(nets),
            [input_widths[name] for name in nets],
            [[member[name] for name in nets] for member in members],
            torch.zeros(()),
            trained_positions=positions,
            stack_keys=positions,
        )
        self._stack_indices = {name: self.net_locations[position][0] for position, name in enumerate(nets)}

    def forward(
        self,
        inputs: Mapping[str, tuple[Tensor | None, Tensor | None]],
        padded_items: Mapping[str, PaddedItems],
        units: UnitBatch | None = None,
    ) -> dict[str, Tensor]:
        """Return the raw outputs of the nets that have a label, by name.

        `inputs` has each net's dense features and terms, as (member, feature, row), and `padded_items` each encoder's.
        """
        items = {self._stack_indices[name]: net_items for name, net_items in padded_items.items()}
        batch = Batch({}, {}, items=items, units=units)
        for name, (dense, terms) in inputs.items():
            if dense is not None:
                batch.dense[self._stack_indices[name]] = dense
            if terms is not None:
                batch.terms[self._stack_indices[name]] = cast(SparseRows, _DenseRows(terms))
        # The step number is random, so that dropout follows torch's seed.
        step = TrainingStep(torch.randint(1 << 30, ()), None) if self.training else None
        outputs = self.run(batch, step).outputs
        return {name: outputs[index] for name, index in self._stack_indices.items() if index in outputs}


class OutputTransform(nn.Module):
    """`Head.to_label_space` as a module, with the `label_states` of the members as buffers."""

    def __init__(self, head: Head | None, label_states: Sequence[Arrays]) -> None:
        super().__init__()
        assert head
        self.head = head
        for name in label_states[0]:
            self.register_buffer(name, stack_padded([state[name] for state in label_states]))

    def forward(self, outputs: Tensor) -> Tensor:
        """Convert the raw `outputs` to (member, row, label column, class), with one "class" for a value."""
        return self.head.to_label_space(self.head.predict(outputs), dict(self.named_buffers()))


def squeeze_output(head: Head | None, predictions: Tensor) -> Tensor:
    """Drop the class axis of a value and the axis of a single column from `predictions`, (row, column, class)."""
    assert head
    if not head.class_count:
        predictions = predictions[:, :, 0]
    return predictions if head.column_count > 1 else predictions[:, 0]
