"""The baseline models for one label column in one fold.

Each baseline fits one model for every validation split, with the hyperparameters that those splits favor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

from taskgraph.experiment.baselines.baseline_features import BaselineFeatures, Matrix
from taskgraph.graph.registry import get_loss
from taskgraph.metrics import MIN_PROBABILITY
from taskgraph.models.trees.boosting import BoostingData, train_booster
from taskgraph.models.trees.lightgbm_runtime import limit_lightgbm_threads
from taskgraph.runtime.threads import adapt_threads

TUNING_LABEL_COUNT = 1000  # hyperparameters are compared on as many splits as give this many validation labels
PENALTIES = np.geomspace(1e5, 1e-2, 15)  # L2 penalties, from the strongest
# The search stops at a penalty whose validation loss exceeds that of `PENALTY_LOOKBACK` penalties before by this ratio.
PENALTY_LOOKBACK = 2
PENALTY_STOP_RATIO = 1.001
MAX_BOOSTING_ROUNDS = 3000
EARLY_STOPPING_ROUNDS = 40
BOOSTING_PARAMETERS: dict[str, Any] = {"learning_rate": 0.05, "feature_fraction": 0.5}
TREE_CONFIGURATIONS: tuple[dict[str, Any], ...] = (
    {"num_leaves": 31},
    {"num_leaves": 6, "bagging_fraction": 0.8, "bagging_freq": 1, "learning_rate": 0.07},
    {"num_leaves": 31, "extra_trees": True, "lambda_l2": 1, "min_data_in_leaf": 5, "learning_rate": 0.07},
)


class Split(NamedTuple):
    """One division of a fold's labeled training rows into `train` and `validation`."""

    train: np.ndarray
    validation: np.ndarray
    labels: np.ndarray  # for each table row: a class index or a standardized value
    weights: np.ndarray  # for each table row
    class_priors: np.ndarray  # empty for regression

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 for regression."""
        return len(self.class_priors)

    @property
    def is_trainable(self) -> bool:
        """Whether there are validation rows, and at least two distinct training labels."""
        return len(self.validation) > 0 and len(np.unique(self.labels[self.train])) > 1

    def predict_constant(self, row_count: int) -> np.ndarray:
        """Return the constant baseline for `row_count` rows: the class priors, or the standardized mean of 0."""
        return np.tile(self.class_priors if self.class_count else 0.0, (row_count, 1))


class SplitPredictions(NamedTuple):
    """One model's predictions, as (row, class). Regression has one "class"."""

    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Problem:
    """The features, validation splits and test rows of one label column in one fold."""

    features: BaselineFeatures
    splits: Sequence[Split]
    test_rows: np.ndarray
    loss: str  # the goal's `loss` option
    seed: int
    thread_count: int

    @property
    def tuning_splits(self) -> Sequence[Split]:
        """The first splits, on which hyperparameters are compared."""
        cumulative_counts = np.cumsum([0, *(len(split.validation) for split in self.splits)])
        return self.splits[: int(np.searchsorted(cumulative_counts, TUNING_LABEL_COUNT))]

    def compute_validation_loss(self, predictions: Sequence[SplitPredictions]) -> float:
        """Return the total weighted validation loss of `predictions`, which has an entry for each tuning split."""
        total = 0.0
        for split, (predicted, _) in zip(self.tuning_splits, predictions, strict=True):
            labels = split.labels[split.validation]
            if split.class_count:
                losses = -np.log(predicted[np.arange(len(predicted)), labels.astype(int)].clip(MIN_PROBABILITY))
            else:
                losses = np.abs(predicted[:, 0] - labels) ** (1 if get_loss(self.loss).is_robust else 2)
            total += losses @ split.weights[split.validation]
        return total

    def predict_split(self, split: Split, x: Matrix, predict: Callable[[Matrix], np.ndarray]) -> SplitPredictions:
        """Apply `predict` to the features `x` of the validation rows of `split` and of the test rows."""
        return SplitPredictions(predict(x[split.validation]), predict(x[self.test_rows]))

    def predict_constant(self, split: Split) -> SplitPredictions:
        """Predict the constant baseline of `split` for its validation rows and for the test rows."""
        return SplitPredictions(
            split.predict_constant(len(split.validation)), split.predict_constant(len(self.test_rows))
        )


def fit_linear(problem: Problem) -> list[SplitPredictions]:
    """Fit logistic or ridge regression on each split, weakening the penalty while the validation loss improves."""
    x = problem.features.build_linear_matrix(np.unique(np.concatenate([split.train for split in problem.splits])))

    def create_model() -> Any:
        return LogisticRegression(max_iter=300, tol=2e-5, warm_start=True) if problem.splits[0].class_count else Ridge()

    def fit_split(model: Any, split: Split, penalty: float) -> SplitPredictions:
        if not split.is_trainable:
            return problem.predict_constant(split)
        model.set_params(alpha=penalty)
        model.fit(x[split.train], split.labels[split.train], sample_weight=split.weights[split.train])
        return problem.predict_split(split, x, lambda features: _predict_linear(model, features, split))

    tuning_models = [(create_model(), split) for split in problem.tuning_splits]
    predictions_by_penalty = []
    losses = []
    for penalty in PENALTIES:
        predictions_by_penalty.append([fit_split(model, split, penalty) for model, split in tuning_models])
        losses.append(problem.compute_validation_loss(predictions_by_penalty[-1]))
        if len(losses) > PENALTY_LOOKBACK and losses[-1] > losses[-1 - PENALTY_LOOKBACK] * PENALTY_STOP_RATIO:
            break
    best = losses.index(min(losses))
    other_splits = problem.splits[len(tuning_models) :]
    return predictions_by_penalty[best] + [fit_split(create_model(), split, PENALTIES[best]) for split in other_splits]


def _predict_linear(model: Any, x: Matrix, split: Split) -> np.ndarray:
    """Predict `x` as (row, class). A class that no training row of `split` has keeps its small prior."""
    if not split.class_count:
        return model.predict(x)[:, None]
    probabilities = split.predict_constant(x.shape[0])
    trained_classes = model.classes_.astype(int)
    probabilities[:, trained_classes] = model.predict_proba(x) * split.class_priors[trained_classes].sum()
    return probabilities


def fit_lightgbm(problem: Problem) -> list[SplitPredictions]:
    """Fit LightGBM on each split, with the best of `TREE_CONFIGURATIONS` and early stopping on its validation rows."""
    by_split = [_fit_boosters(problem, split, TREE_CONFIGURATIONS) for split in problem.tuning_splits]
    by_configuration = list(zip(*by_split, strict=True))
    best = int(np.argmin([problem.compute_validation_loss(predictions) for predictions in by_configuration]))
    other_splits = problem.splits[len(by_split) :]
    other_predictions = [_fit_boosters(problem, split, [TREE_CONFIGURATIONS[best]])[0] for split in other_splits]
    return [*by_configuration[best], *other_predictions]


def _fit_boosters(problem: Problem, split: Split, configurations: Sequence[dict[str, Any]]) -> list[SplitPredictions]:
    """Fit one booster on `split` for each of `configurations`."""
    if not split.is_trainable:
        return [problem.predict_constant(split)] * len(configurations)
    class_count = split.class_count
    x: Any = problem.features.build_tree_matrix(split.train, split.labels[split.train], class_count > 0)
    if not isinstance(x, np.ndarray):
        x = sparse.csr_matrix(x)  # LightGBM's native sparse type
    thread_count = limit_lightgbm_threads(min(problem.thread_count, adapt_threads()))
    base_parameters = BOOSTING_PARAMETERS | {
        "seed": problem.seed + int(split.validation[0]),
        "num_threads": thread_count,
        "min_data_in_leaf": int(np.clip(len(split.train) // 20, 1, 20)),
        "objective": _choose_objective(problem.loss, class_count),
        "num_class": class_count if class_count > 2 else 1,
    }

    def fit_booster(parameters: dict[str, Any]) -> SplitPredictions:
        train, validation = (
            BoostingData(x[rows], split.labels[rows], split.weights[rows]) for rows in (split.train, split.validation)
        )
        booster = train_booster(
            parameters,
            train,
            validation,
            max_rounds=MAX_BOOSTING_ROUNDS,
            stopping_rounds=EARLY_STOPPING_ROUNDS,
            min_improvement=1e-5,
        )

        def predict(features: Matrix) -> np.ndarray:
            predicted = np.reshape(booster.predict(features, num_threads=thread_count), (features.shape[0], -1))
            return np.hstack([1 - predicted, predicted]) if class_count == 2 else predicted

        return problem.predict_split(split, x, predict)

    return [fit_booster(base_parameters | configuration) for configuration in configurations]


def _choose_objective(loss_name: str, class_count: int) -> str | None:
    """Return LightGBM's objective for the loss `loss_name`, or that for `loss = auto` if LightGBM has none."""
    default_loss = get_loss(get_loss("auto").resolve_name(class_count))
    return get_loss(loss_name).get_lightgbm_objective(class_count) or default_loss.get_lightgbm_objective(class_count)


BASELINE_MODELS = {"linear": fit_linear, "boosted trees": fit_lightgbm}
