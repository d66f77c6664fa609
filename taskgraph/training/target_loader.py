"""Batches of labels and loss weights for a pack."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from taskgraph.data.targets import Targets
from taskgraph.models.batches import StackedRows
from taskgraph.models.network import Network

MIN_DENOMINATOR = 1e-30  # makes a weighted mean over no weight zero instead of NaN


class TargetLoader:
    """Gathers the targets of the tasks at `positions`, and of their siblings, by stack.

    `targets` is indexed by replica and then by position.
    """

    def __init__(
        self, network: Network, targets: Sequence[Mapping[int, Targets]], positions: Sequence[int], template: Tensor
    ) -> None:
        self.stacks = network.get_stack_indices(positions)
        self.positions = [position for stack in self.stacks for position in network.siblings[stack]]
        self._labels: dict[int, StackedRows] = {}
        self._weights: dict[int, StackedRows] = {}
        for stack in self.stacks:
            siblings = network.siblings[stack]
            labels = [[by_position[position].values for position in siblings] for by_position in targets]
            weights = [[by_position[position].weights for position in siblings] for by_position in targets]
            column_count = labels[0][0].shape[1]
            self._labels[stack] = StackedRows(labels, column_count, template, share=False)
            self._weights[stack] = StackedRows(weights, column_count, template, share=False)
        self._fixed_totals: dict[int, Tensor] = {}

    def fix_weight_totals(self, rows: Tensor, step_count: int) -> None:
        """Normalize every batch by a constant: the total weight of `rows` divided by `step_count`.

        Batches of whole units differ in their number of labels, so a unit that fills a batch would otherwise count for
        more than the others.
        """
        for stack, weights in self._weights.items():
            self._fixed_totals[stack] = weights.take(rows).sum(-1, keepdim=True) / step_count

    def load(self, stack: int, rows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the labels of `rows` and their normalized loss weights, both (..., replica, sibling, column, row).

        `rows` and `mask`, which is 0 for padding, are (..., replica, row). A task's loss is the mean over its label
        columns of the weighted mean over rows, and is zero if it has no label.
        """
        labels = self._labels[stack].take(rows)
        weights = self._weights[stack].take(rows)
        shape = (*rows.shape[:-1], -1, *labels.shape[1:])
        column_count = shape[-2]
        weights = weights.reshape(shape) * mask[..., None, None, :]
        totals = self._fixed_totals[stack] if self._fixed_totals else weights.sum(-1, keepdim=True)
        loss_weights = weights / (totals * column_count).clamp(min=MIN_DENOMINATOR)
        return labels.reshape(shape).contiguous(), loss_weights.contiguous()
