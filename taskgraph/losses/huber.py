"""`loss = huber`."""

from typing import TYPE_CHECKING, override

from taskgraph.losses.base_loss import add_loss
from taskgraph.losses.distance_loss import DistanceLoss

if TYPE_CHECKING:
    from torch import Tensor


@add_loss
class HuberLoss(DistanceLoss):
    """Quadratic for an error within one standard deviation of the label, and linear beyond it."""

    name = "huber"
    is_robust = True
    regression_objective = "huber"

    @override
    def compute_distances(self, predictions: Tensor, targets: Tensor) -> Tensor:
        import torch

        return torch.nn.functional.huber_loss(predictions, targets, reduction="none")
