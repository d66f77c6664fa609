"""Confusion matrices, calibration curves, and ROC and precision-recall curves, pooled over seeds and label columns."""

from dataclasses import dataclass

import numpy as np

from taskgraph.metrics import safe_divide
from taskgraph.metrics.ranking import Ranking
from taskgraph.storage.results import TaskResult

MAX_CALIBRATION_BINS = 10
MIN_ROWS_PER_BIN = 20
MAX_CURVES = 8  # of one task: as many as a chart has colors
MAX_CURVE_POINTS = 200


@dataclass(frozen=True)
class Calibration:
    """The mean prediction and the mean outcome in each quantile bin of the predictions."""

    subject: str  # the positive class, "winner" for the predicted one of many classes, or "value" for regression
    predicted: np.ndarray
    observed: np.ndarray
    row_counts: np.ndarray  # weighted, and averaged over seeds

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.predicted - self.observed), weights=self.row_counts))


@dataclass(frozen=True)
class OperatingPoint:
    """The point on a class's curves that the task's decision rule reaches."""

    sensitivity: float
    false_positive_rate: float
    precision: float


@dataclass(frozen=True)
class ClassCurve:
    """Points of a class's ROC and precision-recall curves, from the highest threshold down."""

    class_name: str
    prevalence: float  # the class's fraction of the rows, which is the precision of a random classifier
    auroc: float
    auprc: float
    operating_point: OperatingPoint
    thresholds: np.ndarray
    sensitivity: np.ndarray
    false_positive_rate: np.ndarray
    precision: np.ndarray


@dataclass(frozen=True)
class ErrorAnalysis:
    """The diagnostics of one task. A regression task has only `calibration`."""

    classes: tuple[str, ...]
    confusion: np.ndarray | None  # (true, predicted), the mean over seeds
    calibration: Calibration
    curves: tuple[ClassCurve, ...] = ()  # of the positive class, or else of the most frequent classes


def analyze_errors(task: TaskResult) -> ErrorAnalysis | None:
    """Return the diagnostics of `task`, or None if it is a pointer or has no labeled test rows."""
    is_labeled = ~np.isnan(task.targets)
    if not is_labeled.any() or (task.sequences and task.sequences.is_pointer):
        return None
    seed_count = len(task.predicted)
    class_count = len(task.classes)
    selection = slice(None) if is_labeled.all() else is_labeled.ravel()  # a slice avoids a copy
    predicted = task.predicted.reshape(seed_count, is_labeled.size, -1)[:, selection].reshape(-1, class_count or 1)
    targets = np.tile(task.targets[is_labeled], seed_count)
    weights = None if task.weights is None else np.tile(task.weights[is_labeled.nonzero()[0]], seed_count)
    if not class_count:
        return ErrorAnalysis((), None, _compute_calibration("value", predicted[:, 0], targets, weights, seed_count))

    predicted_classes = task.get_decision_rule().predict_classes(task.predicted)
    predicted_classes = predicted_classes.reshape(seed_count, -1)[:, selection].ravel()
    pair_counts = np.bincount(targets.astype(int) * class_count + predicted_classes, weights, class_count**2)
    confusion = pair_counts.reshape(class_count, -1) / seed_count
    class_sizes = confusion.sum(1)
    if task.positive is None:
        curve_indices = np.sort(np.argsort(-class_sizes, kind="stable")[:MAX_CURVES]).tolist()
        confidence = predicted[np.arange(len(predicted_classes)), predicted_classes]
        calibration = _compute_calibration("winner", confidence, predicted_classes == targets, weights, seed_count)
    else:
        curve_indices = [task.positive]
        calibration = _compute_calibration(
            task.classes[task.positive], predicted[:, task.positive], targets == task.positive, weights, seed_count
        )
    curves = []
    for index in curve_indices:
        if 0 < class_sizes[index] < class_sizes.sum():
            ranking = Ranking(targets == index, predicted[:, index], weights)
            curves.append(_sample_curve(task.classes[index], ranking, _compute_operating_point(confusion, index)))
    return ErrorAnalysis(task.classes, confusion, calibration, tuple(curves))


def _compute_operating_point(confusion: np.ndarray, class_index: int) -> OperatingPoint:
    true_positives = confusion[class_index, class_index]
    positives = confusion[class_index].sum()
    predicted_positives = confusion[:, class_index].sum()
    numerators = np.array([true_positives, predicted_positives - true_positives, true_positives])
    denominators = np.array([positives, confusion.sum() - positives, predicted_positives])
    return OperatingPoint(*safe_divide(numerators, denominators).tolist())


def _sample_curve(class_name: str, ranking: Ranking, operating_point: OperatingPoint) -> ClassCurve:
    """Keep at most `MAX_CURVE_POINTS` of the points of `ranking`, evenly spaced along the ROC curve."""
    distances = ranking.recall + ranking.false_positive_rate  # from the origin, in the L1 norm
    indices = np.unique(np.searchsorted(distances[:-1], np.linspace(0, 2, MAX_CURVE_POINTS)))
    return ClassCurve(
        class_name,
        prevalence=float(ranking.precision[-1]),
        auroc=float(ranking.roc_area[0]),
        auprc=float(ranking.average_precision[0]),
        operating_point=operating_point,
        thresholds=ranking.scores[indices],
        sensitivity=ranking.recall[indices],
        false_positive_rate=ranking.false_positive_rate[indices],
        precision=ranking.precision[indices],
    )


def _compute_calibration(
    subject: str, predicted: np.ndarray, observed: np.ndarray, weights: np.ndarray | None, seed_count: int
) -> Calibration:
    """Average `predicted` and `observed` in quantile bins. Both hold the rows of `seed_count` seeds, concatenated."""
    bin_count = np.clip(len(predicted) // seed_count // MIN_ROWS_PER_BIN, 1, MAX_CALIBRATION_BINS)
    edges = np.quantile(np.sort(predicted), np.arange(1, bin_count) / bin_count)
    bins = np.zeros(len(predicted), np.uint8)
    for edge in edges:
        bins += predicted > edge
    bin_sizes = np.bincount(bins, weights)
    is_occupied = bin_sizes > 0

    def average_in_bins(values: np.ndarray) -> np.ndarray:
        sums = np.bincount(bins, values if weights is None else values * weights)
        return sums[is_occupied] / bin_sizes[is_occupied]

    row_counts = bin_sizes[is_occupied] / seed_count
    return Calibration(subject, average_in_bins(predicted), average_in_bins(observed), row_counts)
