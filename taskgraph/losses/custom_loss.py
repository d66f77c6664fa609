"""A function from `taskgraph.register_loss`, as a `Loss`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, override

from taskgraph.diagnostics import make_error
from taskgraph.losses.base_loss import Loss
from taskgraph.losses.output_layout import OutputLayout

if TYPE_CHECKING:
    from torch import Tensor


class CustomLoss(Loss):
    """Calls a registered function with one example for each net, label column and row.

    `get_function` is called only when a loss is computed, so that a saved model predicts without the function.
    """

    is_replayable = False

    def __init__(self, name: str, get_function: Callable[[], Callable[[Tensor, Tensor], object]]) -> None:
        self.name = name
        self._get_function = get_function

    @override
    def compute_row_losses(self, layout: OutputLayout, outputs: Tensor, targets: Tensor) -> Tensor:
        import torch

        if layout.class_count > 2:
            examples = outputs.reshape(-1, layout.class_count, outputs.shape[2]).mT.flatten(0, 1)
        elif layout.class_count:
            logits = outputs.flatten()
            examples = torch.stack([torch.zeros_like(logits), logits], 1)
        else:
            examples = outputs.flatten()
        labels = targets.flatten().long() if layout.class_count else targets.flatten()
        losses = self._get_function()(examples, labels)
        if not isinstance(losses, torch.Tensor) or losses.shape != (len(examples),):
            message = f"the loss `{self.name}` must give one number for each row"
            raise make_error(message, hint='use reduction="none", and no mean')
        return losses.view(targets.shape)
