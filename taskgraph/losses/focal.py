"""`loss = focal`."""

from typing import TYPE_CHECKING, override

from taskgraph.losses.base_loss import EPSILON, Loss, add_loss
from taskgraph.losses.output_layout import OutputLayout

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

GAMMA = 2  # the exponent of the factor (1 - p), which discounts rows that are already predicted well
PRIOR_ITERATION_COUNT = 100  # fixed-point steps that invert `correct_probabilities`


@add_loss
class FocalLoss(Loss):
    """The cross-entropy times (1 - p) ** `GAMMA`, where p is the predicted probability of the true class."""

    name = "focal"
    target_kind = "classes"
    estimates_mean = True
    is_calibrated = False

    @override
    def compute_row_losses(self, layout: OutputLayout, outputs: Tensor, targets: Tensor) -> Tensor:
        nll = layout.compute_nll(outputs, targets)
        return (-(-nll).expm1()) ** GAMMA * nll

    @override
    def correct_probabilities(self, probabilities: Tensor) -> Tensor:
        # Setting the derivative of the expected loss to zero makes these proportional to the true probabilities.
        probabilities = probabilities.clamp(EPSILON, 1 - 1e-6)
        complements = 1 - probabilities
        return probabilities / (
            complements**GAMMA - GAMMA * complements ** (GAMMA - 1) * probabilities * probabilities.log()
        )

    @override
    def compute_prior(self, layout: OutputLayout, class_priors: np.ndarray) -> np.ndarray:
        import torch

        expected = torch.from_numpy(class_priors)
        probabilities = expected
        for _ in range(PRIOR_ITERATION_COUNT):
            probabilities = probabilities * (expected / self.correct_probabilities(probabilities)) ** (1 / (GAMMA + 2))
            probabilities = probabilities / probabilities.sum(1, keepdim=True)
        return super().compute_prior(layout, probabilities.numpy())
