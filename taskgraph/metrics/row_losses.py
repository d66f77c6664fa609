"""Per-row contributions to the log-loss or the mean squared error."""

import numpy as np

from taskgraph.metrics.numerics import MIN_PROBABILITY, safe_divide


def compute_row_losses(targets: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return per-row terms that sum to the log-loss or mean squared error, with NaN for an unlabeled row.

    `targets` is (row, column), with NaN for a missing label. `predicted` is (row, column, class), with a class axis of
    length 1 for regression. `weights` is (row).
    """
    is_labeled = ~np.isnan(targets)
    predicted = predicted.astype(float)
    if predicted.shape[2] > 1:
        class_indices = np.nan_to_num(targets).astype(int)[..., None]
        target_probabilities = np.take_along_axis(predicted, class_indices, 2)[..., 0]
        losses = -np.log(target_probabilities.clip(MIN_PROBABILITY))
    else:
        losses = (predicted[..., 0] - targets) ** 2
    label_weights = is_labeled if weights is None else is_labeled * weights[:, None]
    column_count = max(is_labeled.any(0).sum(), 1)
    terms = safe_divide(np.where(is_labeled, losses, 0) * label_weights, label_weights.sum(0), 0) / column_count
    return np.where(is_labeled.any(1), terms.sum(1), np.nan)
