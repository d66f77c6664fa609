"""A label as one replica trains on it: standardized values or class indices, with their weights."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from taskgraph.data.labels import Label
from taskgraph.data.outliers import EXTREME_GAP, compute_outlier_bounds
from taskgraph.diagnostics import Span
from taskgraph.metrics.validation_metrics import ScoringConfig
from taskgraph.runtime.memmap import allocate_array

MAX_INLIER_DISTANCE = 10  # beyond the middle 80% of the values, in multiples of their range; it bounds a robust scale
PRIOR_PSEUDOCOUNT = 0.5  # rows added to each class, so that none has a prior of zero


@dataclass(frozen=True)
class Supervision:
    """A label, and how a task uses it."""

    label: Label
    labelled: float  # the fraction of the groups whose labels may be used
    balance: str
    robust: bool  # whether the loss is one that a few outliers should not decide
    span: Span | None = field(repr=False, compare=False)
    # Set only where a metric selects an epoch, so that a change of threshold alone retrains nothing.
    scoring: ScoringConfig | None = None


@dataclass(frozen=True, eq=False)
class Targets:
    """What a loss needs of a label, for every row of the table."""

    values: np.ndarray  # (row, column): a class index or a standardized value, and 0 where there is none
    weights: np.ndarray  # (row, column): 0 where there is no label, and on every test row
    center: np.ndarray  # (column): with `scale`, it undoes the standardization
    scale: np.ndarray
    class_priors: np.ndarray  # (column, class): weighted, and never zero
    class_weights: np.ndarray  # (column, class): the factor that `balance` gives each class
    row_weights: np.ndarray | None = None  # the factor of `weights` that is not from `balance`
    scoring: ScoringConfig | None = None

    @cached_property
    def is_present(self) -> np.ndarray:
        """A mask of the rows that have a positive weight in any column."""
        return self.weights.max(1) > 0


def fit_targets(label_values: np.ndarray, supervision: Supervision, training_rows: np.ndarray) -> Targets:
    """Standardize or balance `label_values` (row, column), with statistics from `training_rows`.

    `label_values` is NaN wherever the replica may not use the label.
    """
    column_count = label_values.shape[1]
    class_count = len(supervision.label.classes)
    row_weights = _normalize_row_weights(supervision.label.weights, label_values, training_rows)
    targets = Targets(
        values=allocate_array(label_values.shape, np.float32),
        weights=allocate_array(label_values.shape, np.float32),
        center=np.zeros(column_count),
        scale=np.ones(column_count),
        class_priors=np.ones((column_count, class_count)),
        class_weights=np.ones((column_count, class_count)),
        row_weights=row_weights,
        scoring=supervision.scoring,
    )
    for column in range(column_count):
        is_known = ~np.isnan(label_values[:, column])
        values = np.where(is_known, label_values[:, column], 0)
        rows = training_rows[is_known[training_rows]]
        sample_weights = None if row_weights is None else row_weights[rows]
        targets.weights[:, column] = is_known if row_weights is None else is_known * row_weights
        if class_count:
            counts = np.bincount(values[rows].astype(int), sample_weights, class_count).astype(float)
            if supervision.balance != "none" and len(rows):
                class_weights = counts.sum() / np.count_nonzero(counts) / counts.clip(counts[counts > 0].min())
                targets.class_weights[column] = class_weights
                targets.weights[:, column] *= class_weights[values.astype(int)]
                counts *= class_weights
            targets.class_priors[column] = (counts + PRIOR_PSEUDOCOUNT) / (counts + PRIOR_PSEUDOCOUNT).sum()
        elif len(rows):
            sample = values[rows]
            if supervision.robust:
                is_inlier, bounds = _find_inliers(sample, values[is_known])
                sample = sample[is_inlier]
                sample_weights = None if sample_weights is None else sample_weights[is_inlier]
                values = values.clip(*bounds)
            if len(sample):
                targets.center[column], targets.scale[column] = _compute_center_and_scale(sample, sample_weights)
        targets.values[:, column] = (values - targets.center[column]) / targets.scale[column] * is_known
    return targets


def _normalize_row_weights(
    weights: np.ndarray | None, label_values: np.ndarray, training_rows: np.ndarray
) -> np.ndarray | None:
    """Scale `weights` to a mean of 1 over the labelled `training_rows`, so that penalties keep their strength."""
    if weights is None:
        return None
    labelled_rows = training_rows[~np.isnan(label_values).all(1)[training_rows]]
    return weights / (weights[labelled_rows].mean() if len(labelled_rows) else 1)


def _compute_center_and_scale(values: np.ndarray, weights: np.ndarray | None) -> tuple[float, float]:
    """Return the weighted mean and standard deviation of `values`. The scale of a constant is 1."""
    center = np.average(values, weights=weights)
    scale = np.sqrt(np.average((values - center) ** 2, weights=weights)) if np.ptp(values) else 1
    return center, scale


def _find_inliers(training_values: np.ndarray, usable_values: np.ndarray) -> tuple[np.ndarray, tuple[float, float]]:
    """Return a mask of the `training_values` that set the scale, and the bounds to which `usable_values` are clipped.

    The bounds keep the farthest outliers from dominating a measured loss.
    """
    low, high = compute_outlier_bounds(usable_values, EXTREME_GAP)
    inliers = usable_values[(low <= usable_values) & (usable_values <= high)]
    inlier_range = np.ptp(inliers)
    first_decile, last_decile = np.quantile(training_values, [0.1, 0.9])
    margin = MAX_INLIER_DISTANCE * (last_decile - first_decile) or np.inf
    low = max(low, first_decile - margin)
    high = min(high, last_decile + margin)
    is_inlier = (low <= training_values) & (training_values <= high)
    return is_inlier, (inliers.min() - inlier_range, inliers.max() + inlier_range)
