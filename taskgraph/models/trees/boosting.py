"""All training calls to LightGBM: for boosted trees, for rule features and for the baseline."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from taskgraph.models.heads import Head
from taskgraph.models.trees.forest import EMPTY_TREE, Tree, parse_lightgbm_trees
from taskgraph.models.trees.lightgbm_runtime import import_lightgbm, limit_lightgbm_threads
from taskgraph.runtime.threads import adapt_threads

STOPPING_ROUNDS_TIMES_RATE = 2.5  # rounds without a validation improvement, times the learning rate
MIN_STOPPING_ROUNDS = 10
MIN_LOG_LOSS_IMPROVEMENT = 1e-4  # the log-loss of separable classes would otherwise decrease forever
MIN_BIN_COUNT = 31
MAX_BIN_COUNT = 255  # LightGBM's default
ROWS_PER_BIN = 24
WIDE_TABLE_COLUMN_COUNT = 250  # above this, the bin count depends on the row count
REPRODUCIBLE_PARAMETERS = {
    "verbosity": -1,
    "deterministic": True,
    "force_col_wise": True,  # one thread sums each feature, so the trees are the same for any `--jobs`
}
# For trees that are converted to a `Tree`, which has no branch for missing values and no initial score.
PARSED_TREE_PARAMETERS = {"bin_construct_sample_cnt": 30_000, "use_missing": False, "boost_from_average": False}


class BoostingData(NamedTuple):
    """The features, (row, feature), and the labels and sample weights of one label column."""

    features: Any  # a dense array or a CSR matrix
    labels: np.ndarray
    weights: np.ndarray


def train_booster(
    parameters: dict[str, Any],
    train: BoostingData,
    validation: BoostingData,
    *,
    max_rounds: int,
    stopping_rounds: int,
    min_improvement: float,
    prior: np.ndarray | None = None,
    **train_options: Any,
) -> Any:
    """Train and return a `lightgbm.Booster` with `parameters`, starting from the raw scores `prior` if given.

    Stop after `stopping_rounds` rounds that improve the loss on `validation` by less than `min_improvement`.
    `train_options` go to `lightgbm.train`.
    """
    lightgbm = import_lightgbm()

    def build_dataset(data: BoostingData) -> Any:
        initial_scores = None if prior is None else np.tile(prior, (len(data.labels), 1)).ravel("F")
        return lightgbm.Dataset(data.features, data.labels, weight=data.weights, init_score=initial_scores)

    early_stopping = lightgbm.early_stopping(stopping_rounds, verbose=False, min_delta=min_improvement)
    return lightgbm.train(
        REPRODUCIBLE_PARAMETERS | parameters,
        build_dataset(train),
        max_rounds,
        [build_dataset(validation)],
        callbacks=[early_stopping],
        **train_options,
    )


def fit_boosted_trees(
    parameters: dict[str, Any],
    max_rounds: int,
    head: Head,
    prior: np.ndarray,
    train: BoostingData,
    validation: BoostingData,
) -> list[list[Tree]]:
    """Fit one label column, and return the trees that add to each score of `prior`, up to the best validation round.

    If the LightGBM `parameters` have no objective, the loss of `head` is differentiated by autograd.
    """
    output_count = len(prior)
    has_rows = len(train.labels) >= 2 and len(validation.labels) > 0
    if not has_rows or not np.ptp(train.labels) or not np.ptp(train.features, 0).any():
        return [[] for _ in prior]
    # The thread count is set once, since changing it during training would restart the sampling of columns.
    thread_count = limit_lightgbm_threads(adapt_threads())
    defaults = {"num_class": output_count, "num_threads": thread_count, "max_bin": _choose_bin_count(train.features)}
    parameters = PARSED_TREE_PARAMETERS | defaults | parameters
    compute_metric = None
    if "objective" not in parameters:
        objective = _AutogradObjective(replace(head, column_count=1))
        parameters |= {"objective": objective.compute_derivatives, "metric": "None", "feature_pre_filter": False}
        compute_metric = objective.compute_metric
    booster = train_booster(
        parameters,
        train,
        validation,
        max_rounds=max_rounds,
        stopping_rounds=max(MIN_STOPPING_ROUNDS, round(STOPPING_ROUNDS_TIMES_RATE / parameters["learning_rate"])),
        min_improvement=MIN_LOG_LOSS_IMPROVEMENT if head.class_count else 0.0,
        prior=prior,
        feval=compute_metric,
        keep_training_booster=True,
    )
    trees = parse_lightgbm_trees(booster.model_to_string(booster.best_iteration))
    return [trees[output_index::output_count] for output_index in range(output_count)]


def make_tree_fitter(parameters: dict[str, Any], features: np.ndarray) -> Callable[[np.ndarray, np.ndarray], Tree]:
    """Bin `features` once, and return a function that fits one tree to any residuals on the rows of a mask."""
    lightgbm = import_lightgbm()
    defaults = {"objective": "none", "num_threads": 1, "min_data_in_leaf": 0, "max_bin": _choose_bin_count(features)}
    parameters = REPRODUCIBLE_PARAMETERS | PARSED_TREE_PARAMETERS | defaults | parameters
    booster = lightgbm.Booster(parameters, lightgbm.Dataset(features, np.zeros(len(features)), params=parameters))

    def fit_tree(residuals: np.ndarray, row_mask: np.ndarray) -> Tree:
        has_no_split = booster.update(fobj=lambda *_: (-residuals * row_mask, row_mask.astype(np.float32)))
        if has_no_split:
            return EMPTY_TREE
        return parse_lightgbm_trees(booster.model_to_string(1, booster.current_iteration() - 1))[0]

    return fit_tree


def _choose_bin_count(features: np.ndarray) -> int:
    """Use fewer bins for wide `features` with few rows: the threshold search dominates, and fewer score as well."""
    row_count, column_count = features.shape
    if column_count <= WIDE_TABLE_COLUMN_COUNT:
        return MAX_BIN_COUNT
    return min(MAX_BIN_COUNT, max(MIN_BIN_COUNT, row_count // ROWS_PER_BIN))


class _AutogradObjective:
    """A LightGBM objective and metric for a loss that LightGBM lacks.

    The Hessian is that of cross-entropy or squared error, since the loss's own may be zero or negative.
    """

    def __init__(self, head: Head) -> None:
        self.head = head

    def compute_derivatives(self, scores: np.ndarray, dataset: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the diagonal Hessian at the raw `scores` of `dataset`, in the shape of `scores`."""
        with torch.enable_grad():
            outputs = _to_outputs(scores).requires_grad_()
            (gradient,) = torch.autograd.grad(self._compute_losses(outputs, dataset).sum(), outputs)
        predictions = self.head.predict(outputs.detach())
        if self.head.class_count:
            hessian = 2 * predictions * (1 - predictions) + 1e-6
        else:
            hessian = torch.full_like(predictions, 2)
        hessian = hessian * _get_sample_weights(dataset)
        return gradient[0].T.numpy().reshape(scores.shape), hessian[0].T.numpy().reshape(scores.shape)

    def compute_metric(self, scores: np.ndarray, dataset: Any) -> tuple[str, float, bool]:
        """Return the metric's name, the mean loss of `scores` on `dataset`, and whether higher is better."""
        return "loss", float(self._compute_losses(_to_outputs(scores), dataset).mean()), False

    def _compute_losses(self, outputs: Tensor, dataset: Any) -> Tensor:
        targets = torch.tensor(dataset.get_label()[None, None])
        return self.head.compute_row_losses(outputs, targets) * _get_sample_weights(dataset)


def _to_outputs(scores: np.ndarray) -> Tensor:
    """Convert LightGBM's `scores`, (row,) or (row, class), to (1, output, row)."""
    return torch.tensor(scores.reshape(len(scores), -1).T[None], dtype=torch.float32).contiguous()


def _get_sample_weights(dataset: Any) -> Tensor:
    weights = dataset.get_weight()
    return torch.tensor(1.0 if weights is None else weights)  # LightGBM drops weights that are all 1
