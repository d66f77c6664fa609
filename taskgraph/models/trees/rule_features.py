"""Threshold rules as features. A net learns sharp thresholds slowly, so small boosted trees propose some.

Only the trees' splits are kept. The net learns how each split relates to the label.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from taskgraph.acceleration.custom_operators import define_operator
from taskgraph.acceleration.switch import Accelerator, is_enabled
from taskgraph.data.targets import Targets
from taskgraph.features.lazy_matrix import Dense
from taskgraph.models.layers import TrainingStep, Weights, apply_dropout, get_dropout_masks
from taskgraph.models.trees.boosting import make_tree_fitter
from taskgraph.models.trees.forest import LEAF_THRESHOLD, Tree
from taskgraph.models.weight_specs import Keys

DEPTH = 3
# Internal nodes, breadth first. Each depth lists the left children of the depth before it, then the right children.
NODE_COUNT = 2**DEPTH - 1
LEARNING_RATE = 0.2
MIN_LEAF_ROWS = 15
ROW_FRACTION = 0.7  # sampled for each tree
MAX_ROWS = 20_000  # of training rows, and of validation rows
MAX_FEATURES_PER_TREE = 48
MAX_CANDIDATE_FEATURES = 1024  # for all trees together
STOPPING_TREES = 12  # trees without a validation improvement, after which fitting stops
MIN_LOG_LIKELIHOOD_GAIN = 3.0  # in nats on the validation rows, for any tree to be kept
MIN_KERNEL_ROWS = 256  # in one net's step; from this many, the numba kernel saves more time than loading it takes


def apply_rules(x: Tensor, columns: Tensor, thresholds: Tensor) -> Tensor:
    """Return (net, node x tree, row): +1 or -1 for the side that a row takes at a node, or 0 if it does not reach it.

    `x` is (net, feature, row), or has one entry for each replica. `columns` and `thresholds` are (net, node, tree).
    """
    input_indices = torch.arange(len(columns), device=x.device) // (len(columns) // len(x))
    flat_columns = columns.long() + input_indices[:, None, None] * x.shape[1]
    values = x.detach().contiguous().flatten(0, 1).index_select(0, flat_columns.flatten())
    values = values.unflatten(0, tuple(columns.shape))
    signs = values.sub_(thresholds[..., None]).sign_().sub_(0.5).sign_()  # a tie is -1, as in LightGBM
    for depth in range(DEPTH - 1):
        width = 2**depth
        parents, left_children, right_children = (signs.narrow(1, part * width - 1, width) for part in (1, 2, 3))
        goes_right = parents.relu()
        right_children.mul_(goes_right)
        left_children.mul_(goes_right.sub_(parents))
    return signs.flatten(1, 2)


def compute_rule_features(
    x: Tensor, weights: Weights, dropout: float, get_keys: Keys, step: TrainingStep | None
) -> Tensor:
    """Return `apply_rules` of `x`, centered and with `dropout`. A large step uses a kernel with identical results."""
    columns, thresholds, center = (weights[name] for name in ("columns", "thresholds", "rule_center"))
    keys = get_keys(1, center.shape[1])
    has_kernel = not torch.compiler.is_compiling() and is_enabled(Accelerator.RULE_KERNEL)
    if step and has_kernel and x.shape[2] >= MIN_KERNEL_ROWS and x.is_cpu and x.dtype == torch.float32:
        masks = get_dropout_masks(x, dropout, keys, step)
        return torch.ops.taskgraph.rule_features(x.detach().contiguous(), columns, thresholds, center, *masks)
    return apply_dropout(apply_rules(x, columns, thresholds).sub_(center), dropout, keys, step)


define_operator(
    "rule_kernels",
    "rule_features",
    "(Tensor x, Tensor columns, Tensor thresholds, Tensor center, Tensor masks, Tensor starts) -> Tensor",
    lambda x, columns, thresholds, center, masks, starts: [(*center[:2], x[2])],
)


@dataclass
class _BoostingTarget:
    """One value, or one class against the rest, with its current raw scores. Arrays are by row."""

    labels: np.ndarray
    is_labeled: np.ndarray
    scores: np.ndarray
    is_class: bool

    def compute_loss(self, rows: slice) -> float:
        """Return the summed negative log-likelihood of the labeled `rows`."""
        scores = self.scores[rows]
        labels = self.labels[rows]
        losses = np.logaddexp(0, scores) - labels * scores if self.is_class else (scores - labels) ** 2 / 2
        return losses @ self.is_labeled[rows]

    def compute_derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's residual, which is the negative gradient, and its Hessian."""
        if not self.is_class:
            return self.labels - self.scores, np.ones(len(self.scores))
        probabilities = (1 + np.tanh(self.scores / 2)) / 2
        return self.labels - probabilities, probabilities * (1 - probabilities)


def fit_rules(
    x: Dense,
    guides: Sequence[Targets],
    train: np.ndarray,
    validation: np.ndarray,
    max_trees: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Boost up to `max_trees` trees on the labels `guides`, and return their columns and thresholds as (node, tree).

    `x` is (row, feature). The `validation` rows decide only how many trees are kept.
    """
    train, validation = (
        rng.permutation(rows[np.any([guide.is_present[rows] for guide in guides], 0)])[:MAX_ROWS]
        for rows in (train, validation)
    )
    rows = np.concatenate([train, validation])
    train_count = len(train)
    validation_slice = slice(train_count, None)
    outputs = [(guide, column, class_index) for guide in guides for column, class_index in _list_outputs(guide)]
    targets = []
    for index in rng.permutation(len(outputs))[:max_trees]:
        guide, column, class_index = outputs[index]
        targets.append(_build_target(guide, column, class_index, rows, train_count))
    candidate_columns = rng.permutation(x.shape[1])[:MAX_CANDIDATE_FEATURES]
    features = x[np.ix_(rows, candidate_columns)]
    columns = np.zeros((NODE_COUNT, max_trees), np.float32)
    thresholds = np.full((NODE_COUNT, max_trees), LEAF_THRESHOLD, np.float32)
    if train_count < 2 * MIN_LEAF_ROWS or not np.ptp(features[:train_count], 0).any():
        return columns[:, :0], thresholds[:, :0]
    features_per_tree = min(MAX_FEATURES_PER_TREE, max(4, len(candidate_columns) // 2))
    parameters = {
        "max_depth": DEPTH,
        "num_leaves": NODE_COUNT + 1,
        "min_data_in_bin": 1,
        "min_sum_hessian_in_leaf": MIN_LEAF_ROWS,
        "feature_fraction": min(1, features_per_tree / len(candidate_columns)),
        "seed": int(rng.integers(1 << 31)),
    }
    fit_tree = make_tree_fitter(parameters, features[:train_count])

    gain = 0.0
    best_gain = MIN_LOG_LIKELIHOOD_GAIN
    kept_count = 0
    for tree_index in range(max_trees):
        target = targets[tree_index % len(targets)]
        residuals, hessians = target.compute_derivatives()
        is_sampled = target.is_labeled[:train_count] & (rng.random(train_count) < ROW_FRACTION)
        tree = fit_tree(residuals[:train_count], is_sampled)
        tree_features, thresholds[:, tree_index], leaves = _expand_to_full_tree(tree, features)
        columns[:, tree_index] = candidate_columns[tree_features]
        sample = np.flatnonzero(is_sampled)
        residual_sums = np.bincount(leaves[sample], residuals[sample], NODE_COUNT + 1)
        hessian_sums = np.bincount(leaves[sample], hessians[sample], NODE_COUNT + 1)
        gain += target.compute_loss(validation_slice)
        target.scores += LEARNING_RATE * (residual_sums / (hessian_sums + 1))[leaves]
        gain -= target.compute_loss(validation_slice)
        if gain > best_gain:
            best_gain = gain
            kept_count = tree_index + 1
        elif tree_index - kept_count >= STOPPING_TREES:
            break
    return columns[:, :kept_count], thresholds[:, :kept_count]


def _expand_to_full_tree(tree: Tree, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features and thresholds of `tree` as a full tree of `DEPTH`, and the leaf of each row of `x`."""
    nodes_by_depth = [np.zeros(1, int)]
    leaves = np.zeros(len(x), int)
    for depth in range(DEPTH):
        nodes = nodes_by_depth[depth]
        goes_right = x[np.arange(len(x)), tree.feature[nodes][leaves]] > tree.threshold[nodes][leaves]
        leaves += goes_right * 2**depth
        is_split = tree.threshold[nodes] < LEAF_THRESHOLD
        nodes_by_depth.append(np.concatenate([tree.left[nodes], tree.left[nodes] + is_split]))
    nodes = np.concatenate(nodes_by_depth[:DEPTH])
    return tree.feature[nodes], tree.threshold[nodes], leaves


def _list_outputs(guide: Targets) -> list[tuple[int, int]]:
    """Return the pairs of label column and class index in `guide`. A value has index -1, and two classes only 1."""
    column_count, class_count = guide.class_priors.shape
    class_indices = range(class_count) if class_count > 2 else [class_count - 1]
    return [(column, class_index) for column in range(column_count) for class_index in class_indices]


def _build_target(guide: Targets, column: int, class_index: int, rows: np.ndarray, train_count: int) -> _BoostingTarget:
    """Return one output of `guide` on `rows`, with constant scores from the first `train_count` of them."""
    labels = guide.values[rows, column]
    is_labeled = guide.weights[rows, column] > 0
    if class_index < 0:
        return _BoostingTarget(labels, is_labeled, np.zeros(len(rows)), is_class=False)
    train_labels = labels[:train_count][is_labeled[:train_count]]  # `guide.class_priors` are those after `balance`
    class_count = guide.class_priors.shape[1]
    frequency = (np.sum(train_labels == class_index) + 0.5) / (len(train_labels) + 0.5 * class_count)
    logits = np.full(len(rows), np.log(frequency / (1 - frequency)))
    return _BoostingTarget(labels == class_index, is_labeled, logits, is_class=True)
