"""A stack's weights as a few flat tensors, on which the optimizer, the gate and early stopping operate."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from taskgraph.models.layers import round_up_to_lanes
from taskgraph.models.stacked_nets import StackedNets
from taskgraph.models.weight_specs import Arrays

MIN_SEPARATE_SIZE = 1 << 14  # values per net from which a weight is not worth copying into a shared tensor


class FlatParameters:
    """Replaces each weight of `stack` with a view of a flat tensor of shape (replica, sibling, size).

    Each tensor holds one group of weights. A large weight, or one that takes normalized steps, is a group by itself.
    The other trainable weights are grouped by learning rate. The last group holds the untrainable weights, if any.
    """

    def __init__(self, stack: StackedNets, replica_count: int) -> None:
        self.stack = stack
        specs = stack.weight_specs
        trainable = [name for name, spec in specs.items() if spec.is_trainable]
        separate = [name for name in trainable if specs[name].step or math.prod(specs[name].shape) >= MIN_SEPARATE_SIZE]
        groups_by_rate: dict[float | None, list[str]] = {}
        for name in trainable:
            if name not in separate:
                groups_by_rate.setdefault(specs[name].learning_rate, []).append(name)
        self.trainable_groups = [*([name] for name in separate), *groups_by_rate.values()]
        self.normalized_steps = [specs[group[0]].step for group in self.trainable_groups]
        self.learning_rates = [specs[group[0]].learning_rate for group in self.trainable_groups]

        untrainable = [name for name in specs if name not in trainable]
        self.groups = [*self.trainable_groups, untrainable] if untrainable else self.trainable_groups
        self.tensors = [self._flatten_group(group).unflatten(0, (replica_count, -1)) for group in self.groups]
        self.trainable_tensors = self.tensors[: len(self.trainable_groups)]

    def unflatten(self, flat_arrays: Sequence[np.ndarray], unpadded: Arrays) -> Arrays:
        """Split one net's slice of each flat tensor into its weights, cropped to the shapes of those in `unpadded`."""
        padded = {
            name: view[0]
            for group, flat in zip(self.groups, flat_arrays, strict=True)
            for name, view in self._split_into_views(group, flat[None]).items()
        }
        return {name: padded[name][tuple(map(slice, array.shape)) or ...] for name, array in unpadded.items()}

    def _flatten_group(self, group: Sequence[str]) -> Tensor:
        """Move the weights named in `group` into one (net, size) tensor, and return it. A single one is not copied."""
        specs = self.stack.weight_specs
        first = getattr(self.stack, group[0]).detach()
        if len(group) == 1:
            flat = first.view(len(first), -1)
        else:
            size = sum(math.prod(specs[name].shape) for name in group)
            flat = first.new_zeros(len(first), round_up_to_lanes(size))
        for name, view in self._split_into_views(group, flat).items():
            if len(group) > 1:
                view.copy_(getattr(self.stack, name).detach())
            setattr(self.stack, name, nn.Parameter(view) if specs[name].is_trainable else view)
        return flat

    def _split_into_views(self, group: Sequence[str], flat: Any) -> dict[str, Any]:
        """Return a view of `flat`, a (net, size) tensor or array, for each weight named in `group`."""
        views = {}
        start = 0
        for name in group:
            shape = self.stack.weight_specs[name].shape
            stop = start + math.prod(shape)
            views[name] = flat[:, start:stop].reshape(len(flat), *shape)
            start = stop
        return views
