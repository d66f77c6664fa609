"""The layout of a task's outputs over its label columns and classes."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class OutputLayout:
    """The shape of a task's outputs, (net, `width`, row), and of its targets, (net, `column_count`, row)."""

    class_count: int  # 0 for regression
    column_count: int

    @property
    def outputs_per_column(self) -> int:
        """The number of outputs for one label column: 1 for a value or two classes, and otherwise one per class."""
        return self.class_count if self.class_count > 2 else 1

    @property
    def width(self) -> int:
        """The number of outputs for all label columns."""
        return self.column_count * self.outputs_per_column

    def split_columns(self, outputs: Tensor) -> Tensor:
        """View multiclass `outputs` as (net x label column, class, row)."""
        return outputs.view(-1, self.class_count, outputs.shape[2]) if self.column_count > 1 else outputs

    def encode(self, targets: Tensor) -> Tensor:
        """Return `targets` in the shape of a prediction: one-hot for more than two classes, otherwise unchanged."""
        if self.class_count <= 2:
            return targets
        import torch

        class_indices = torch.arange(self.class_count, device=targets.device)[:, None]
        return (targets[:, :, None] == class_indices).flatten(1, 2).to(targets.dtype)

    def compute_nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of the class indices `targets` under the logits `outputs`."""
        if self.class_count == 2:
            import torch

            return torch.nn.functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        log_probabilities = self.split_columns(outputs).log_softmax(1)
        class_indices = targets.reshape(len(log_probabilities), 1, -1).long()
        return -log_probabilities.gather(1, class_indices).view(targets.shape)
