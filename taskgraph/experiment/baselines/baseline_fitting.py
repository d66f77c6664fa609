"""Fitting of the baselines for each goal, seed and fold of a variant, on the same rows as the variant's models."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from taskgraph.data.replica import Replica, ReplicaId
from taskgraph.data.targets import Targets
from taskgraph.experiment.baselines.baseline_features import BaselineFeatures, collect_input_blocks
from taskgraph.experiment.baselines.baseline_models import BASELINE_MODELS, Problem, Split
from taskgraph.experiment.calibration import fit_bounds, fit_decision_rule, list_calibrated_tasks
from taskgraph.experiment.shrinkage import ValidationPredictions
from taskgraph.features.blocks import Block
from taskgraph.features.variant_data import VariantData
from taskgraph.models.weight_specs import Arrays
from taskgraph.runtime.threads import use_threads
from taskgraph.storage.results import TaskResult, VariantResult

SPLIT_COUNT = 5  # with the default validation fraction, every training row is a validation row in one of these splits
# With more training rows, folds are fitted one at a time to save memory, and LightGBM's own threads use the cores.
THREADED_ROWS = 30_000


def fit_baselines(
    data: VariantData, result: VariantResult, core_count: int, report_progress: Callable[[float], None]
) -> dict[str, dict[str, TaskResult]]:
    """Fit every baseline on `data`, and return its predictions for the test rows of `result`, by baseline and goal."""
    goals = data.plan.goals
    folds = data.dataset.folds
    blocks = {goal: collect_input_blocks(data, goal) for goal in goals}
    results = {
        name: {goal: result.tasks[goal].copy_without_predictions() for goal in goals} for name in BASELINE_MODELS
    }
    fit_keys = list(product(goals, range(data.plan.train.seeds), range(len(folds))))
    is_large = result.training_rows > THREADED_ROWS
    worker_count = 1 if is_large else min(core_count, len(fit_keys))
    thread_count = core_count if is_large else 1

    def fit_one(key: tuple[str, int, int]) -> dict[str, Arrays]:
        goal, seed, fold = key
        return _fit_fold(data, goal, blocks[goal], _create_replicas(data, seed, fold), thread_count)

    with (
        warnings.catch_warnings(),
        use_threads(thread_count),
        threadpool_limits(1, "blas"),  # fixes the order of sums, so that the scores do not depend on `--jobs`
        ThreadPoolExecutor(worker_count) as pool,
    ):
        warnings.simplefilter("ignore", ConvergenceWarning)  # occurs at penalties so weak that validation rejects them
        fold_results = pool.map(fit_one, fit_keys) if worker_count > 1 else map(fit_one, fit_keys)
        for (goal, seed, fold), arrays_by_baseline in zip(fit_keys, fold_results, strict=True):
            test_indices = np.searchsorted(result.rows, folds[fold].test)
            for name, arrays in arrays_by_baseline.items():
                for key, output in results[name][goal].by_seed.items():
                    output[seed, test_indices] = arrays[key]
            report_progress(1 / len(fit_keys))
    return results


def _create_replicas(data: VariantData, seed: int, fold: int) -> list[Replica]:
    """Create one replica for each validation split, of which there is only one if the spec fixes those rows."""
    split_count = 1 if len(data.dataset.folds[fold].validation) else SPLIT_COUNT
    return [Replica(data.dataset, ReplicaId(fold, seed, member)) for member in range(split_count)]


def _fit_fold(
    data: VariantData, goal: str, blocks: Sequence[Block], replicas: Sequence[Replica], thread_count: int
) -> dict[str, Arrays]:
    """Fit every baseline for `goal` on the `replicas` of one seed and fold.

    Return, by baseline, the test rows' "predicted" as (row, label column, class), and any "threshold" or "interval".
    """
    task = data.plan.tasks[goal]
    first = replicas[0]
    supervision = replace(data.get_supervision(task), balance="none")  # `balance` only shifts the decision rule
    label = supervision.label
    replica_targets = [replica.get_targets(supervision) for replica in replicas]
    train_rows = np.unique(np.concatenate([replica.train for replica in replicas]))
    test_rows = first.fold.test
    if units := data.dataset.units:
        train_rows = units.filter_first_rows(label.level, train_rows)
        test_rows = units.get_first_rows(label.level)[test_rows]
    features = BaselineFeatures.fit(blocks, train_rows, first.value_labels)

    label_values = label.get_fold_values(first.fold.training, data.dataset.groups)
    row_shape = label_values.shape[1], len(label.classes) or 1
    test_columns: dict[str, list[np.ndarray]] = {name: [] for name in BASELINE_MODELS}
    validation_predictions = {
        name: [
            ValidationPredictions(
                replica, label_values[replica.validation], np.zeros((len(replica.validation), *row_shape))
            )
            for replica in replicas
        ]
        for name in BASELINE_MODELS
    }
    for column, bounds in enumerate(fit_bounds(data, goal, first)):
        splits = [_build_split(*pair, column) for pair in zip(replicas, replica_targets, strict=True)]
        problem = Problem(features, splits, test_rows, task.options.loss, first.id.seed, thread_count)
        for name, fit_model in BASELINE_MODELS.items():
            split_results = zip(fit_model(problem), replica_targets, validation_predictions[name], strict=True)
            test_predictions = []
            for predictions, targets, output in split_results:
                scale = targets.scale[column]
                center = targets.center[column]
                is_usable = targets.weights[output.replica.validation, column] > 0
                output.predicted[is_usable, column] = np.clip(predictions.validation * scale + center, *bounds)
                test_predictions.append(predictions.test * scale + center)
            test_columns[name].append(np.mean(test_predictions, 0).clip(*bounds))

    results = {name: {"predicted": np.stack(columns, 1)} for name, columns in test_columns.items()}
    if goal in list_calibrated_tasks(data):
        for name, arrays in results.items():
            arrays |= fit_decision_rule(validation_predictions[name], data, goal)
    return results


def _build_split(replica: Replica, targets: Targets, column: int) -> Split:
    """Return the rows of `replica` that have a label in `column` of `targets`, with those labels."""
    weights = targets.weights[:, column].astype(float)
    return Split(
        train=replica.train[weights[replica.train] > 0],
        validation=replica.validation[weights[replica.validation] > 0],
        labels=targets.values[:, column].astype(float),
        weights=weights,
        class_priors=targets.class_priors[column],
    )
