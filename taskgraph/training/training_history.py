"""The learning curves of a pack."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# The training and validation losses, and for a constrained task its gate loss, bound and fraction of accepted steps.
CURVES = ("training", "validation", "gate", "bound", "accepted")
DIVERGENCE_FACTOR = 1000  # a training loss has diverged above this multiple of the initial validation loss (or of 1)


class History:
    """Curves for the tasks at `positions`. `values` is (replica, curve, task, epoch), and NaN where not recorded."""

    def __init__(self, replica_count: int, positions: list[int], epoch_count: int) -> None:
        self.positions = positions
        shape = replica_count, len(CURVES), len(positions), epoch_count + 1
        self.values = torch.full(shape, torch.nan, dtype=torch.float64)

    def record(self, curve: str, positions: Sequence[int], epoch: int, values: Tensor) -> None:
        """Store the (replica, task) `values` of the tasks at `positions` as the point of `curve` at `epoch`."""
        columns = [self.positions.index(position) for position in positions]
        self.values[:, CURVES.index(curve), columns, epoch] = values.cpu().double()

    def find_diverged(self, epoch: int) -> Tensor:
        """Return a (replica, task) mask of the losses that have diverged at `epoch`."""
        training = self.values[:, CURVES.index("training")]
        validation = self.values[:, CURVES.index("validation")]
        limit = DIVERGENCE_FACTOR * validation[..., 0].clamp(min=1)
        return ~validation[..., epoch].isfinite() | (training[..., epoch] > limit)

    def get_initial_losses(self, column: int) -> Tensor:
        """Return each replica's validation loss at epoch 0, for the task at `positions[column]`."""
        return self.values[:, CURVES.index("validation"), column, 0]

    def get_curves(self, replica_index: int, last_epoch: int) -> dict[int, dict[str, np.ndarray]]:
        """Return one replica's recorded curves up to `last_epoch`, by position and then by name."""
        values = self.values[replica_index, :, :, : last_epoch + 1].numpy().copy()
        curves = {}
        for column, position in enumerate(self.positions):
            named_curves = zip(CURVES, values[:, column], strict=True)
            curves[position] = {name: curve for name, curve in named_curves if not np.isnan(curve[-1])}
        return curves
