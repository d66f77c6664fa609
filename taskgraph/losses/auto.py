"""`loss = auto`."""

from typing import TYPE_CHECKING, override

from taskgraph.losses.base_loss import LOSSES, Loss, add_loss
from taskgraph.losses.cross_entropy import CrossEntropyLoss
from taskgraph.losses.mse import SquaredErrorLoss
from taskgraph.losses.output_layout import OutputLayout

if TYPE_CHECKING:
    from torch import Tensor


@add_loss
class AutoLoss(Loss):
    """Cross-entropy for classes, and squared error for values."""

    name = "auto"
    estimates_mean = True

    @override
    def resolve_name(self, class_count: int) -> str:
        return CrossEntropyLoss.name if class_count else SquaredErrorLoss.name

    @override
    def compute_row_losses(self, layout: OutputLayout, outputs: Tensor, targets: Tensor) -> Tensor:
        return LOSSES[self.resolve_name(layout.class_count)].compute_row_losses(layout, outputs, targets)
