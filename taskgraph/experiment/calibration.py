"""Fitting of a task's bounds, and of its `threshold` or `interval` on the pooled validation rows of a seed and fold."""

from collections.abc import Sequence

import numpy as np

from taskgraph.data.label_range import UNBOUNDED, fit_label_range
from taskgraph.data.replica import Replica
from taskgraph.experiment.shrinkage import ValidationPredictions
from taskgraph.features.variant_data import VariantData
from taskgraph.metrics.conformal import fit_interval
from taskgraph.models.weight_specs import Arrays

INTERVAL_PARAMETER_COUNT = 5  # the length of the result of `fit_interval`


def list_calibrated_tasks(data: VariantData) -> list[str]:
    """Return the names of the tasks that have a `threshold` or an `interval`."""
    return [name for name, task in data.plan.tasks.items() if task.options.threshold or task.options.interval]


def fit_bounds(data: VariantData, task: str, replica: Replica) -> np.ndarray:
    """Return the bounds that the predictions of `task` are clipped to, with shape (label column, 2).

    They are infinite for classes, and for a task with `clip = false`.
    """
    options = data.plan.tasks[task].options
    label = data.labels[task]
    if label.classes or not options.clip:
        return np.tile(UNBOUNDED, (len(label.columns), 1))
    return fit_label_range(label, options.labelled, replica)


def fit_decision_rule(members: Sequence[ValidationPredictions], data: VariantData, task: str) -> Arrays:
    """Fit the threshold or interval of each label column of `task`, and return it as state for all of `members`.

    A row in the validation sets of several members is used once, with their mean prediction.
    """
    scoring = data.get_scoring(task)
    coverage = data.plan.tasks[task].options.interval
    supervision = data.get_supervision(data.plan.tasks[task])
    pooled = []
    for replica, targets, predictions in members:
        is_usable = replica.get_targets(supervision).is_present[replica.validation]
        scores = predictions[is_usable, :, scoring.positive or 0]
        pooled.append((replica.validation[is_usable], targets[is_usable], scores))
    pooled_rows, pooled_targets, pooled_scores = map(np.concatenate, zip(*pooled, strict=True))
    rows, first_indices, inverse, counts = np.unique(
        pooled_rows, return_index=True, return_inverse=True, return_counts=True
    )

    parameters: list[float | np.ndarray] = []
    label_bounds = fit_bounds(data, task, members[0].replica)
    for targets, scores, bounds in zip(pooled_targets[first_indices].T, pooled_scores.T, label_bounds, strict=True):
        is_labeled = ~np.isnan(targets)
        targets = targets[is_labeled]
        mean_scores = (np.bincount(inverse, scores) / counts)[is_labeled]
        weights = supervision.label.get_weights(rows[is_labeled])
        groups = data.dataset.groups[rows[is_labeled]]
        if scoring.threshold_rule:
            parameters.append(scoring.threshold_rule.fit(targets == scoring.positive, mean_scores, weights, groups))
        elif coverage and is_labeled.any():
            parameters.append(fit_interval(targets, mean_scores, groups, weights, coverage, bounds))
        else:
            parameters.append(np.full(INTERVAL_PARAMETER_COUNT, np.nan))
    if scoring.threshold_rule:
        return {"threshold": np.array(parameters), "positive": np.array([scoring.positive])}
    return {"interval": np.array(parameters)}
