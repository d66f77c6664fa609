"""Refuses an `interval` or a `sensitivity` threshold that has too few validation groups to keep its level.

A new group is the most extreme of n + 1 with probability 1 / (n + 1). So no order statistic of n validation groups
reaches a level above n / (n + 1).
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from taskgraph.data.dataset import Dataset
from taskgraph.data.labels import Label
from taskgraph.data.replica import Replica, ReplicaId
from taskgraph.data.scoring_config import build_scoring_config
from taskgraph.diagnostics import make_error
from taskgraph.graph.options.threshold_options import Sensitivity
from taskgraph.graph.plan import Task

TOLERANCE = 1e-9  # 0.95 / (1 - 0.95) is not exactly 19 in floating point
MIN_REUSED_GROUPS = 30  # in one member's validation rows; early stopping and blending overfit fewer


def check_calibration_size(task: Task, label: Label, dataset: Dataset, seed_count: int, member_count: int) -> None:
    """Raise a `SpecError` if some fold and seed has too few validation groups for the level that `task` asks for."""
    options = task.options
    if isinstance(options.threshold, Sensitivity):
        level = options.threshold.share
        option, setting = "threshold", "threshold = sensitivity({:g})"
    elif options.interval:
        level = options.interval
        option, setting = "interval", "interval = {:g}"
    else:
        return
    required_count = math.ceil(level / (1 - level) - TOLERANCE)
    count, column = _count_calibration_groups(task, label, dataset, seed_count, member_count)
    if count >= required_count:
        return

    noun = "rows" if dataset.groups.max() + 1 == len(dataset.groups) else "groups"
    positive = build_scoring_config(task, label).positive
    condition = f'"{column}"' if positive is None else f'"{column}" = "{label.classes[positive]}"'
    message = f"`{setting.format(level)}` on `{task.name}` needs {required_count} validation {noun} with {condition}, "
    message += f"and {'a fold has' if len(dataset.folds) > 1 else 'there are'} {count}"
    if label.weights is not None:
        message += ", allowing for their unequal weights"

    remedies = []
    full_member_count = math.ceil(1 / dataset.options.validation - TOLERANCE)
    if len(dataset.folds[0].validation):
        remedies.append("enlarge the validation set")
    elif _count_calibration_groups(task, label, dataset, seed_count, full_member_count)[0] >= required_count:
        remedies.append(f"write train {{ members = {full_member_count} }}, so that every training row is validated on")
    else:
        remedies.append(f"add labelled {noun}")
    if count:
        remedies.append(f"write {setting.format(math.floor(100 * count / (count + 1)) / 100)}")
    raise make_error(message, options.get_span(option), "; or ".join([*remedies, f"remove `{option}`"]))


def needs_calibration_replica(task: Task, label: Label, replica: Replica) -> bool:
    """Return whether `replica` has too few validation groups both to select its model and to calibrate `task`."""
    if not (task.options.interval or isinstance(task.options.threshold, Sensitivity)):
        return False
    return min(_count_pooled_groups(task, label, [replica])) < MIN_REUSED_GROUPS


def _count_calibration_groups(
    task: Task, label: Label, dataset: Dataset, seed_count: int, member_count: int
) -> tuple[int, str]:
    """Return the smallest number of calibration groups over the folds, seeds and label columns, and that column.

    The members of a fold and seed pool their validation rows. For classes, only the positive rows count.
    """
    counts: list[tuple[int, str]] = []
    for fold, seed in product(range(len(dataset.folds)), range(seed_count)):
        replicas = [Replica(dataset, ReplicaId(fold, seed, member)) for member in range(member_count)]
        counts += zip(_count_pooled_groups(task, label, replicas), label.columns, strict=True)
    return min(counts)


def _count_pooled_groups(task: Task, label: Label, replicas: Sequence[Replica]) -> list[int]:
    """Return, for each column of `label`, the number of calibration groups in the validation rows of `replicas`."""
    first = replicas[0]
    groups = first.dataset.groups
    rows = np.unique(np.concatenate([replica.validation for replica in replicas]))
    rows = rows[first.get_labelled_mask(label, task.options.labelled)[rows]]
    values = label.get_fold_values(first.fold.training, groups)[rows]
    positive = build_scoring_config(task, label).positive
    is_counted = ~np.isnan(values) if positive is None else values == positive
    return [_count_effective_groups(groups[rows[mask]], label.get_weights(rows[mask])) for mask in is_counted.T]


def _count_effective_groups(groups: np.ndarray, weights: np.ndarray | None) -> int:
    """Return the number of distinct `groups` or, with `weights`, Kish's effective size of their mean weights."""
    sizes = np.bincount(groups)
    if weights is None or not len(groups):
        return int(np.count_nonzero(sizes))
    mean_weights = np.bincount(groups, weights)[sizes > 0] / sizes[sizes > 0]
    return math.floor(mean_weights.sum() ** 2 / np.square(mean_weights).sum() * (1 + TOLERANCE))
