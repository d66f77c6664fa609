"""The interface of a loss, and the table of losses by name."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal

from taskgraph.losses.output_layout import OutputLayout

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

EPSILON = 1e-12  # keeps the logarithm of a probability finite

# "classes" reads a numeric label as classes, and "pointer" as the position of another row. With "values" and "any",
# a numeric label is a value unless it is binary or the task has `classes`.
TargetKind = Literal["classes", "values", "pointer", "any"]


class Loss(ABC):
    """A value of a task's `loss` option. Other packages read its attributes, and never compare its name."""

    name: str
    target_kind: ClassVar[TargetKind] = "any"
    is_ordered: ClassVar[bool] = False  # the order of the classes matters
    is_robust: ClassVar[bool] = False  # outliers must not set the label's scale
    estimates_mean: ClassVar[bool] = False  # so predictions may be shrunk toward the mean or the class priors
    is_calibrated: ClassVar[bool] = True  # if not, `correct_probabilities` must be applied to predictions
    supports_log_link: ClassVar[bool] = False  # a learner may model a skewed label on the log scale
    is_replayable: ClassVar[bool] = True  # every call launches the same kernels, so a tape may replay them
    decodes_tree: ClassVar[bool] = False  # the pointers of a unit's rows must form a tree

    @abstractmethod
    def compute_row_losses(self, layout: OutputLayout, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the losses of the raw `outputs`, in the shape of `targets`: class indices or standardized values."""

    def resolve_name(self, class_count: int) -> str:
        """Return the name of the loss that is trained and saved, once the label's `class_count` is known."""
        return self.name

    def apply_inverse_link(self, layout: OutputLayout, outputs: Tensor) -> Tensor:
        """Convert the raw `outputs` to probabilities or standardized values of the same shape."""
        if layout.class_count > 2:
            return layout.split_columns(outputs).softmax(1).view(outputs.shape)
        return outputs.sigmoid() if layout.class_count else outputs

    def compute_prior(self, layout: OutputLayout, class_priors: np.ndarray) -> np.ndarray:
        """Return the raw outputs that predict the mean, or `class_priors`, which is (label column, class)."""
        import numpy as np

        if not layout.class_count:
            return np.zeros(layout.column_count)
        logits = np.log(class_priors)
        return (logits[:, 1] - logits[:, 0] if layout.class_count == 2 else logits).ravel()

    def correct_probabilities(self, probabilities: Tensor) -> Tensor:
        """Convert the predicted `probabilities` to numbers that are proportional to calibrated probabilities."""
        return probabilities

    def get_lightgbm_objective(self, class_count: int) -> str | None:
        """Return LightGBM's equivalent objective for `class_count` classes (0 for values), or None if it has none."""
        return None


LOSSES: dict[str, Loss] = {}


def add_loss[LossType: type[Loss]](loss_class: LossType) -> LossType:
    """Add an instance of `loss_class` to `LOSSES`, under its `name`. Use this as a class decorator."""
    LOSSES[loss_class.name] = loss_class()
    return loss_class
