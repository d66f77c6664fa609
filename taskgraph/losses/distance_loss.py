"""The base class of the losses that measure the distance between a prediction and its label."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, override

from taskgraph.losses.base_loss import Loss
from taskgraph.losses.output_layout import OutputLayout

if TYPE_CHECKING:
    from torch import Tensor


class DistanceLoss(Loss):
    """An elementwise distance. For classes, it is the mean distance between probabilities and one-hot labels."""

    target_kind = "values"
    regression_objective: ClassVar[str | None] = None  # LightGBM's name for the distance

    @abstractmethod
    def compute_distances(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """Return the elementwise distances between `predictions` and `targets`."""

    @override
    def compute_row_losses(self, layout: OutputLayout, outputs: Tensor, targets: Tensor) -> Tensor:
        distances = self.compute_distances(self.apply_inverse_link(layout, outputs), layout.encode(targets))
        if layout.class_count <= 2:
            return distances
        return layout.split_columns(distances).mean(1).view(targets.shape)

    @override
    def get_lightgbm_objective(self, class_count: int) -> str | None:
        return None if class_count else self.regression_objective
