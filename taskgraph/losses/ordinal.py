"""`loss = ordinal`."""

from typing import TYPE_CHECKING, override

from taskgraph.losses.base_loss import EPSILON, Loss, add_loss
from taskgraph.losses.output_layout import OutputLayout

if TYPE_CHECKING:
    from torch import Tensor


@add_loss
class OrdinalLoss(Loss):
    """The mean of the cross-entropy and the cumulative log-loss. For two classes, it is the cross-entropy.

    A distant class costs more than a neighboring one, and the true probabilities still minimize the loss.
    """

    name = "ordinal"
    target_kind = "classes"
    is_ordered = True
    estimates_mean = True

    @override
    def compute_row_losses(self, layout: OutputLayout, outputs: Tensor, targets: Tensor) -> Tensor:
        nll = layout.compute_nll(outputs, targets)
        if layout.class_count <= 2:
            return nll
        return (nll + _compute_cumulative_nll(layout, outputs, targets)) / 2

    @override
    def get_lightgbm_objective(self, class_count: int) -> str | None:
        return "binary" if class_count == 2 else None


def _compute_cumulative_nll(layout: OutputLayout, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the binary log-loss of `targets > k`, summed over each class index k but the last."""
    import torch

    probabilities = layout.split_columns(outputs).softmax(1)
    cut_indices = torch.arange(layout.class_count - 1, device=targets.device)[:, None]
    is_above = targets.reshape(len(probabilities), 1, -1) > cut_indices
    upper_tails = probabilities.flip(1).cumsum(1).flip(1)[:, 1:]
    lower_tails = probabilities.cumsum(1)[:, :-1]
    return -(torch.where(is_above, upper_tails, lower_tails) + EPSILON).log().sum(1).view(targets.shape)
