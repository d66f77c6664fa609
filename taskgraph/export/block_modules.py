"""A module that applies a block's torch transform, with the fitted states of many members at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from taskgraph.features.blocks import BLOCK_CLASSES, BlockLayout, State
from taskgraph.models.dense_network import stack_padded


class BlockModule(nn.Module):
    """Holds the members' fitted `states` of the block with this `layout` as buffers."""

    def __init__(self, layout: BlockLayout, states: Sequence[State]) -> None:
        super().__init__()
        self.block_class = BLOCK_CLASSES[layout.kind]
        states = self.block_class.get_export_states(layout, states)
        self.state_keys = list(states[0])
        for key in self.state_keys:
            arrays = [state[key] for state in states]
            if layout.dtype == "float64" and key in self.block_class.full_precision_keys:
                self.register_buffer(key, torch.tensor(np.stack(arrays)))
            else:
                self.register_buffer(key, stack_padded(arrays))

    def forward(self, values: Tensor) -> Tensor:
        """Encode the raw `values` (column, row), and return (member, feature, row)."""
        return self.block_class.encode_tensor(values, {key: getattr(self, key) for key in self.state_keys})
