"""`loss = cross_entropy`."""

from typing import TYPE_CHECKING, ClassVar, override

from taskgraph.losses.base_loss import Loss, TargetKind, add_loss
from taskgraph.losses.output_layout import OutputLayout

if TYPE_CHECKING:
    from torch import Tensor


@add_loss
class CrossEntropyLoss(Loss):
    """The negative log-likelihood of the true class."""

    name = "cross_entropy"
    target_kind: ClassVar[TargetKind] = "classes"
    estimates_mean = True

    @override
    def compute_row_losses(self, layout: OutputLayout, outputs: Tensor, targets: Tensor) -> Tensor:
        return layout.compute_nll(outputs, targets)

    @override
    def get_lightgbm_objective(self, class_count: int) -> str | None:
        return "multiclass" if class_count > 2 else "binary"
