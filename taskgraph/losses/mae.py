"""`loss = mae`."""

from typing import TYPE_CHECKING, override

from taskgraph.losses.base_loss import add_loss
from taskgraph.losses.distance_loss import DistanceLoss

if TYPE_CHECKING:
    from torch import Tensor


@add_loss
class AbsoluteErrorLoss(DistanceLoss):
    """The absolute error, which the median minimizes."""

    name = "mae"
    is_robust = True
    regression_objective = "l1"

    @override
    def compute_distances(self, predictions: Tensor, targets: Tensor) -> Tensor:
        import torch

        return torch.nn.functional.l1_loss(predictions, targets, reduction="none")
