"""`loss = mse`."""

from typing import TYPE_CHECKING, override

from taskgraph.losses.base_loss import add_loss
from taskgraph.losses.distance_loss import DistanceLoss

if TYPE_CHECKING:
    from torch import Tensor


@add_loss
class SquaredErrorLoss(DistanceLoss):
    """The squared error, which the mean minimizes."""

    name = "mse"
    estimates_mean = True
    supports_log_link = True
    regression_objective = "l2"

    @override
    def compute_distances(self, predictions: Tensor, targets: Tensor) -> Tensor:
        import torch

        return torch.nn.functional.mse_loss(predictions, targets, reduction="none")
