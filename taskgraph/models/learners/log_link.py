"""Model a skewed, non-negative label, such as a price or a count, as its mean times exp(score).

Effects then multiply. The loss is the Tweedie deviance, which the mean minimizes; a fit to logarithms would
underestimate the mean.
"""

import numpy as np
import torch
from torch import Tensor

from taskgraph.data.targets import Targets
from taskgraph.models.heads import Head
from taskgraph.models.layers import Weights
from taskgraph.models.weight_specs import Arrays, WeightSpec

MIN_SKEWNESS = 0.5  # of the training labels; a more symmetric label keeps the identity link
TWEEDIE_POWER = 1.3  # between Poisson (1) and gamma (2), so that labels may be zero
MAX_PREDICTION_RATIO = 2  # to the largest training label, since an exponential extrapolates steeply


def supports_log_link(head: Head) -> bool:
    """Return whether the label of `head` is a value whose loss allows a log link."""
    return not head.class_count and head.loss_function.supports_log_link


def declare_link_weights(head: Head) -> dict[str, WeightSpec]:
    """Return the arrays that `fit_link` fills, or none if `head` does not support a log link."""
    if not supports_log_link(head):
        return {}
    return dict.fromkeys(("spread", "ceiling"), WeightSpec((head.width, 1), is_trainable=False))


def fit_link(targets: Targets, train: np.ndarray) -> Arrays:
    """Choose the link of each column of `targets` on the rows `train`.

    "spread" is the label's coefficient of variation, or 0 for the identity link. "ceiling" is the largest score.
    """
    variation, ceiling = np.zeros((2, len(targets.center), 1), np.float32)
    for column, (center, scale) in enumerate(zip(targets.center, targets.scale, strict=True)):
        standardized = targets.values[train, column][targets.weights[train, column] > 0].astype(float)
        if not (len(standardized) and center > 0):
            continue
        is_non_negative = standardized.min() >= -center / scale * 1.0001  # allowing for float32 rounding
        if is_non_negative and np.mean(standardized**3) > MIN_SKEWNESS:
            variation[column] = scale / center
            ceiling[column] = np.log(MAX_PREDICTION_RATIO * (1 + standardized.max() * scale / center))
    return {"spread": variation, "ceiling": ceiling}


def apply_inverse_link(weights: Weights, log_ratios: Tensor) -> Tensor:
    """Convert `log_ratios`, the logarithms of multiples of the label's mean, to standardized values."""
    return (torch.minimum(log_ratios, weights["ceiling"]).exp() - 1) / weights["spread"].clamp(min=1e-9)
