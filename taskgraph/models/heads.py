"""Convert a task's raw outputs to predictions and losses. Tensors are (net, feature, row) unless stated otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from taskgraph.graph.registry import get_loss
from taskgraph.losses import Loss, OutputLayout
from taskgraph.schema import saved_as


@saved_as("Head", loss="loss", classes="class_count", columns="column_count", smoothing="label_smoothing")
@dataclass(frozen=True)
class Head(OutputLayout):
    """The layout of a task's outputs, and the name of its loss."""

    loss: str
    class_count: int  # 0 for regression
    column_count: int
    label_smoothing: float = 0  # the fraction of a label's probability that training spreads over all classes

    @property
    def loss_function(self) -> Loss:
        """The `Loss` that `loss` names."""
        return get_loss(self.loss)

    def compute_prior(self, class_priors: np.ndarray) -> np.ndarray:
        """Return the raw outputs that predict the mean, or `class_priors`, which is (label column, class)."""
        return self.loss_function.compute_prior(self, class_priors)

    def predict(self, outputs: Tensor) -> Tensor:
        """Convert the raw `outputs` to probabilities or standardized values."""
        return self.loss_function.apply_inverse_link(self, outputs)

    def to_label_space(self, prediction: Tensor, label_state: Mapping[str, Tensor]) -> Tensor:
        """Return `prediction` in the label's units, as (net, row, label column, class). A value has one "class".

        `label_state` may hold these tensors:

        - "scales": the center and scale of values, as (net, 2, column)
        - "class_weights": the weights of the classes in training, as (net, column, class), whose effect is undone
        - "bounds": the range of values, as (net, column, 2)
        - "baseline" and "kept": the constant prediction to shrink toward, and the shrinkage factor
        """
        values = self._undo_target_transform(prediction, label_state)
        if "bounds" in label_state:
            bounds = label_state["bounds"]
            values = values.maximum(bounds[:, None, :, :1]).minimum(bounds[:, None, :, 1:])
        if "kept" in label_state:
            return shrink_predictions(values, label_state["baseline"][:, None], label_state["kept"][:, None, None])
        return values

    def _undo_target_transform(self, prediction: Tensor, label_state: Mapping[str, Tensor]) -> Tensor:
        """Undo the standardization of values, or the weighting of classes, in `prediction`."""
        values = prediction.mT.unflatten(2, (self.column_count, self.outputs_per_column))
        if not self.class_count and label_state:
            scales = label_state["scales"]
            return values * scales[:, 1, None, :, None] + scales[:, 0, None, :, None]
        if self.class_count == 2:
            values = torch.cat([1 - values, values], 3)
        if "class_weights" not in label_state:
            return values
        odds = self.loss_function.correct_probabilities(values) / label_state["class_weights"][:, None]
        return odds / odds.sum(3, keepdim=True)

    def harden(self, prediction: Tensor) -> Tensor:
        """Return the most probable class of `prediction` as one-hot, with a straight-through gradient."""
        if not self.class_count:
            return prediction
        if self.class_count == 2:
            one_hot = (prediction > 0.5).to(prediction.dtype)
        else:
            probabilities = self.split_columns(prediction.detach())
            one_hot = torch.zeros_like(probabilities).scatter_(1, probabilities.argmax(1, keepdim=True), 1)
            one_hot = one_hot.view(prediction.shape)
        return one_hot + (prediction - prediction.detach())

    def encode_as_feed(self, labels: np.ndarray) -> np.ndarray:
        """Encode `labels`, (row, column) with NaN where missing, as the (row, `width`) values of a feed."""
        encoded = self.encode(torch.from_numpy(labels.T[None]))[0].T.numpy()
        return np.where(np.isnan(labels).repeat(self.outputs_per_column, 1), np.nan, encoded)

    def compute_row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the losses of the raw `outputs`, as (net, label column, row) like `targets`."""
        return self.loss_function.compute_row_losses(self, outputs, targets)

    def compute_training_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return `compute_row_losses(outputs, targets)` with `label_smoothing` applied."""
        losses = self.compute_row_losses(outputs, targets)
        if not self.label_smoothing:
            return losses
        uniform_losses = -self.split_columns(outputs).log_softmax(1).mean(1).view(targets.shape)
        return losses.lerp(uniform_losses, self.label_smoothing)


def shrink_predictions[Array: (Tensor, np.ndarray)](predictions: Array, baseline: Array, factor: Array) -> Array:
    """Interpolate between `baseline`, at a `factor` of 0, and `predictions`, at 1."""
    return predictions * factor + baseline * (1 - factor)
