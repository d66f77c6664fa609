"""Shrinkage of a goal's predictions toward the constant baseline, where few groups cannot show that they beat it.

A model can overfit by identifying a few subjects from their features, and a member that validates on two or three
subjects cannot detect that. So the members of a seed and fold pool their validation rows, and share one factor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from taskgraph.data.replica import Replica
from taskgraph.data.targets import Supervision
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.options.node_options import Auto
from taskgraph.graph.plan import Input, Plan
from taskgraph.graph.registry import get_loss
from taskgraph.metrics import compute_row_losses
from taskgraph.models.weight_specs import Arrays
from taskgraph.tables.categories import count_distinct

# Shrinkage applies only to at most this many training groups, which have at least this many rows on average.
MAX_GROUP_COUNT = 100
MIN_MEAN_GROUP_SIZE = 4
MIN_DESIGN_EFFECT = 2  # up to this ratio of clustered to independent variance, rows count as independent
# The factor rises from its minimum to 1 over this range of the gain over the baseline, in one member's standard errors.
# Selecting epochs and blend weights on the validation rows gains the lower value by chance alone.
Z_SCORE_RANGE = 0.9, 1.35
# It also rises from 0 to 1 over this range of the relative gain, which is too large to be chance at any variance.
SKILL_RANGE = 0.3, 0.5
MIN_SHRINKAGE_FACTOR = 0.05  # above zero, so that rows keep their ranking


class ValidationPredictions(NamedTuple):
    """One member's predictions of a task on its validation rows."""

    replica: Replica
    targets: np.ndarray  # (row, column)
    predicted: np.ndarray  # (row, column, class)


def list_shrinkable_goals(data: VariantData) -> list[str]:
    """Return the goals whose predictions may be shrunk, which are none unless the rows form a few large groups."""
    clusters = data.dataset.clusters
    group_count = max(count_distinct(clusters[fold.training]) for fold in data.dataset.folds)
    if group_count > MAX_GROUP_COUNT or len(clusters) < MIN_MEAN_GROUP_SIZE * count_distinct(clusters):
        return []
    return [goal for goal in data.plan.goals if _is_shrinkable(data.plan, goal)]


def _is_shrinkable(plan: Plan, goal: str) -> bool:
    """Return whether the options of `goal` allow shrinkage.

    A goal with an `epsilon` must stay as its gate measured it. One with a `truth` feed upstream is meant to be given
    more information than its validation predictions have.
    """
    options = plan.tasks[goal].options
    if not isinstance(options.net, Auto) or not options.net.shrink or options.epsilon is not None:
        return False
    upstream_nodes = [plan.nodes[name] for name in plan.find_upstream([goal])]
    feed_kinds = {feed.kind for node in upstream_nodes if not isinstance(node, Input) for feed in node.feeds}
    return get_loss(options.loss).estimates_mean and "truth" not in feed_kinds


def fit_shrinkage(members: Sequence[ValidationPredictions], supervision: Supervision) -> list[Arrays]:
    """Return the state for `shrink_predictions` of each of the `members` of one seed and fold.

    Each has its own "baseline", and all have the same shrinkage factor under the key "kept".
    """
    baselines = []
    member_rows = []
    baseline_losses = []
    model_losses = []
    for replica, labels, predicted in members:
        targets = replica.get_targets(supervision)
        priors = targets.class_priors / targets.class_weights  # undo the weighting of `balance`
        baseline = priors / priors.sum(1, keepdims=True) if priors.size else targets.center[:, None]
        is_usable = targets.is_present[replica.validation]
        rows = replica.validation[is_usable]
        weights = supervision.label.get_weights(rows)
        constant = np.broadcast_to(baseline, predicted.shape)
        baselines.append(baseline)
        member_rows.append(rows)
        baseline_losses.append(compute_row_losses(labels[is_usable], constant[is_usable], weights) * is_usable.sum())
        model_losses.append(compute_row_losses(labels[is_usable], predicted[is_usable], weights) * is_usable.sum())
    pooled_rows = np.concatenate(member_rows)
    disjoint_set_count = count_distinct(pooled_rows) * len(members) / len(pooled_rows)
    groups = members[0].replica.dataset.clusters[pooled_rows]
    factor = compute_shrinkage_factor(
        np.concatenate(baseline_losses), np.concatenate(model_losses), groups, len(members), disjoint_set_count
    )
    return [{"kept": np.full(1, factor, np.float32), "baseline": baseline} for baseline in baselines]


def compute_shrinkage_factor(
    baseline_losses: np.ndarray,
    model_losses: np.ndarray,
    groups: np.ndarray,
    member_count: int,
    disjoint_set_count: float,
) -> float:
    """Return the shrinkage factor in [0.05, 1] from per-row `baseline_losses` and `model_losses`.

    The variance is clustered by `groups`. The rows are pooled from `member_count` validation sets, which may overlap,
    and cover as many distinct rows as `disjoint_set_count` disjoint sets would.
    """
    gains = baseline_losses - model_losses
    _, group_codes = np.unique(groups, return_inverse=True)
    group_count = group_codes.max() + 1
    centered = gains - gains.mean()
    clustered_variance = np.square(np.bincount(group_codes, centered)).sum() * group_count / max(group_count - 1, 1)
    variance_threshold = MIN_DESIGN_EFFECT * np.square(centered).sum() * member_count / disjoint_set_count
    if not clustered_variance > variance_threshold:  # also if it is NaN
        return 1.0
    z_score = gains.sum() / np.sqrt(clustered_variance * disjoint_set_count)
    skill = gains.sum() / baseline_losses.sum()
    factor_by_z_score = np.interp(z_score, Z_SCORE_RANGE, (MIN_SHRINKAGE_FACTOR, 1))
    return float(max(factor_by_z_score, np.interp(skill, SKILL_RANGE, (0, 1))))
