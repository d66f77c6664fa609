"""The test scores of a task and of its constant baseline, as jackknife estimates."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from taskgraph.evaluation.intervals import Estimate, Jackknife
from taskgraph.metrics import METRICS, MIN_PROBABILITY, list_applicable_metrics, safe_divide
from taskgraph.metrics.block_sums import BlockSums
from taskgraph.metrics.classification import ClassScorer
from taskgraph.metrics.regression import RegressionScorer
from taskgraph.metrics.scorer import Scorer
from taskgraph.metrics.sequence_metrics import SequenceScorer, mark_spans
from taskgraph.storage.results import TaskResult

type Scores = dict[str, Estimate]  # by metric
type Rows = np.ndarray | slice

ALL_ROWS = slice(None)
CORRELATION_METRICS = ("r", "spearman", "ccc")
PROBABILITY_METRICS = ("auroc", "auprc", "brier", "log_loss", "skill")


def list_task_metrics(task: TaskResult) -> list[str]:
    """Return the names of the metrics that apply to `task`."""
    if task.sequences and task.sequences.is_pointer:
        return ["uas", "accuracy", "log_loss", "skill"]
    metrics = list_applicable_metrics(len(task.classes), task.positive is not None, task.ordered)
    if task.sequences:
        metrics += ["span_f1", "span_precision", "span_recall"]
    if task.attached is not None:
        metrics.append("las")
    if task.intervals is not None:
        metrics += ["coverage", "width"]
    return [*metrics, "skill"]


def score_task(
    task: TaskResult,
    jackknife: Jackknife,
    predicted: np.ndarray | None = None,
    rows: Rows = ALL_ROWS,
    metrics: Sequence[str] = (),
) -> Scores:
    """Return `metrics` (by default all that apply) on the `rows` of `task`, averaged over its label columns.

    `jackknife` has a block for each of `rows`. `predicted`, if given, replaces the task's predictions.
    """
    if predicted is not None:
        task = replace(task, predicted=predicted)
    return average_scores(score_columns(task, jackknife, rows, metrics))


def score_columns(
    task: TaskResult, jackknife: Jackknife, rows: Rows = ALL_ROWS, metrics: Sequence[str] = ()
) -> list[Scores]:
    """Return the scores of each label column of `task`. The parameters are as in `score_task`."""
    metrics = metrics or list_task_metrics(task)
    scorers = iter_scorers(task, jackknife, rows)
    column_scores = []
    for scorer, baseline_loss in zip(scorers, _iter_baseline_losses(task, jackknife, rows), strict=True):
        scores = compute_estimates(scorer, jackknife, (metric for metric in metrics if metric != "skill"))
        if "skill" in metrics:
            skill = 1 - safe_divide(scorer.loss, baseline_loss)
            scores["skill"] = Estimate(skill, scorer.sums.block_sizes, jackknife, METRICS["skill"].limits)
        column_scores.append(scores)
    return column_scores


def compute_estimates(scorer: Scorer, jackknife: Jackknife, metrics: Iterable[str]) -> Scores:
    """Compute each of `metrics` with `scorer`, whose blocks are those of `jackknife`."""
    return {
        metric: Estimate(scorer.compute_metric(metric), scorer.count_cases(metric), jackknife, METRICS[metric].limits)
        for metric in metrics
    }


def iter_scorers(task: TaskResult, jackknife: Jackknife, rows: Rows = ALL_ROWS) -> Iterator[Scorer]:
    """Yield a scorer for each label column of `task`, on those of `rows` that have that label."""
    for column, (labeled_rows, sums) in enumerate(_iter_labeled_rows(task, jackknife, rows)):
        targets = task.targets[labeled_rows, column]
        predicted = task.predicted[:, labeled_rows, column]
        rule = task.get_decision_rule(rows=labeled_rows)
        if task.sequences or task.attached is not None:
            predicted_classes = rule.select_column(0).predict_classes(predicted)
            marks = {name: mask[:, labeled_rows] for name, mask in _compute_marks(task).items()}
            yield SequenceScorer(sums, targets, predicted, predicted_classes, task.positive, marks)
        elif task.classes:
            predicted_classes = rule.select_column(column).predict_classes(predicted)
            yield ClassScorer(sums, targets, predicted, predicted_classes, task.positive)
        else:
            periods = jackknife.folds[sums.block_ids] if task.is_series else None
            yield RegressionScorer(sums, targets, predicted[..., 0], rule.select_column(column).interval, periods)


def _compute_marks(task: TaskResult) -> dict[str, np.ndarray]:
    """Return the (seed, row) masks that a `SequenceScorer` of `task` needs."""
    marks = {} if task.attached is None else {"attached": task.attached}
    if task.sequences and not task.sequences.is_pointer:
        predicted_classes = task.get_decision_rule().predict_classes(task.predicted)[..., 0]
        marks |= mark_spans(task.sequences, task.classes, task.targets[:, 0], predicted_classes)
    return marks


def _iter_labeled_rows(task: TaskResult, jackknife: Jackknife, rows: Rows) -> Iterator[tuple[Rows, BlockSums]]:
    """Yield, for each label column of `task`, those of `rows` that have the label, and their blocks."""
    for targets in task.targets[rows].T:
        is_missing = np.isnan(targets)
        labeled_rows = rows
        block_ids = jackknife.row_blocks
        if is_missing.any():
            indices = np.flatnonzero(~is_missing)
            labeled_rows = np.arange(len(task.targets))[rows][indices]
            block_ids = block_ids[indices]
        weights = None if task.weights is None else task.weights[labeled_rows]
        yield labeled_rows, BlockSums(block_ids, len(jackknife.folds), weights)


def _iter_baseline_losses(task: TaskResult, jackknife: Jackknife, rows: Rows) -> Iterator[np.ndarray]:
    """Yield the (1 + block) loss of the constant baseline for each label column of `task`."""
    for column, (labeled_rows, sums) in enumerate(_iter_labeled_rows(task, jackknife, rows)):
        targets = task.targets[labeled_rows, column]
        row_indices = np.arange(len(task.targets))[labeled_rows]
        if task.classes:
            losses = -np.log(task.baseline[row_indices, column, targets.astype(int)].clip(MIN_PROBABILITY))
        else:
            losses = (task.baseline[row_indices, column, 0] - targets) ** 2
        yield sums.compute_mean(losses)


def score_baseline(task: TaskResult, jackknife: Jackknife, rows: Rows = ALL_ROWS) -> Scores:
    """Score the constant baseline of `task`, the training class frequencies or mean, repeated for each seed.

    The constant differs a little between folds, which must not count as a ranking or a correlation. The predicted class
    is the majority class of the test `rows` if that is more accurate, so accuracy is at least the no-information rate.
    """
    sequences = task.sequences and replace(task.sequences, strict=False)
    baseline_task = replace(task, balanced=False, thresholds=None, intervals=None, attached=None, sequences=sequences)
    scores = score_task(baseline_task, jackknife, task.baseline[None], rows)
    if "auroc" in scores:
        tied_predictions = np.broadcast_to(0.0, (1, *task.baseline.shape))
        scores |= score_task(baseline_task, jackknife, tied_predictions, rows, ("auroc", "auprc"))
    if task.classes:
        metrics = [metric for metric in scores if metric not in PROBABILITY_METRICS]
        test_majority = score_task(baseline_task, jackknife, compute_test_constant(task, rows), rows, metrics)
        if test_majority["accuracy"].value > scores["accuracy"].value:
            scores |= test_majority
    for metric, estimate in scores.items():
        replicates = np.repeat(estimate.scores, len(task.predicted), 0)
        if metric in CORRELATION_METRICS:
            replicates = np.full_like(replicates, np.nan)
        scores[metric] = replace(estimate, scores=replicates, is_trained=False)
    return scores


def compute_test_constant(task: TaskResult, rows: Rows = ALL_ROWS) -> np.ndarray:
    """Return the class frequencies or the mean of the test `rows` of `task` as a (1, row, column, class) prediction."""
    constants = []
    for targets in task.targets[rows].T:
        is_labeled = ~np.isnan(targets)
        labels = targets[is_labeled]
        weights = np.ones(len(labels)) if task.weights is None else task.weights[rows][is_labeled]
        totals = np.bincount(labels.astype(int), weights, len(task.classes)) if task.classes else [labels @ weights]
        constants.append(np.divide(totals, weights.sum() or 1))
    return np.broadcast_to(constants, (1, *task.baseline.shape))


def average_scores(score_sets: Sequence[Scores]) -> Scores:
    """Average `score_sets`, in the metrics that all of them have."""
    shared_metrics = [metric for metric in score_sets[0] if all(metric in scores for scores in score_sets)]
    return {metric: Estimate.average([scores[metric] for scores in score_sets]) for metric in shared_metrics}
