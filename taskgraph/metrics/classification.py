"""Classification metrics."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import ClassVar, override

import numpy as np

from taskgraph.metrics.block_sums import BlockSums, get_block_totals
from taskgraph.metrics.numerics import MIN_PROBABILITY, safe_divide
from taskgraph.metrics.ranking import Ranking
from taskgraph.metrics.regression import RegressionScorer
from taskgraph.metrics.scorer import MetricMethods, Scorer
from taskgraph.runtime.memmap import spill_array


class ClassScorer(Scorer):
    """Scores (seed, row, class) `probabilities` and (seed, row) `predicted_classes` against (row) `targets`.

    Binary metrics, such as sensitivity, treat the class with the index `positive` as one against the rest.
    """

    def __init__(
        self,
        sums: BlockSums,
        targets: np.ndarray,
        probabilities: np.ndarray,
        predicted_classes: np.ndarray,
        positive: int | None,
    ) -> None:
        self.sums = sums
        self.targets = spill_array(targets.astype(int))
        self.probabilities = probabilities
        self.predicted_classes = predicted_classes
        self.positive = positive
        self.class_count = probabilities.shape[-1]
        # The counts are (seed, 1 + block, class).
        self._true_counts = sums.sum_by_class(self.targets, self.class_count)[None]
        self._predicted_counts = np.stack([sums.sum_by_class(codes, self.class_count) for codes in predicted_classes])
        self._correct_counts = np.stack(
            [sums.sum_by_class(self.targets, self.class_count, codes == self.targets) for codes in predicted_classes]
        )
        self._rankings: dict[int, list[Ranking]] = {}  # by class index, with one for each seed

    def with_positive_class(self, positive: int) -> ClassScorer:
        """Return a scorer that shares these counts and has the class index `positive` as its positive class."""
        scorer = copy(self)
        scorer.positive = positive
        scorer._rankings = {}
        return scorer

    @override
    def count_cases(self, metric: str) -> np.ndarray:
        block_sizes = self.sums.block_sizes
        if self.positive is None:
            return block_sizes
        positives = get_block_totals(self._true_counts[..., self.positive].mean(0))
        predicted_positives = get_block_totals(self._predicted_counts[..., self.positive].mean(0))
        negatives = (block_sizes - positives).clip(0)
        match metric:
            case "sensitivity" | "false_negative_rate":
                return positives
            case "specificity" | "false_positive_rate":
                return negatives
            case "ppv":
                return predicted_positives
            case "npv":
                return (block_sizes - predicted_positives).clip(0)
            case "positive_f1":
                return positives + predicted_positives
            case "auroc" | "auprc":  # both classes get the same total weight, so the minority limits the precision
                return safe_divide(positives * negatives.sum() + negatives * positives.sum(), block_sizes.sum(), 0)
        return block_sizes

    @cached_property
    @override
    def loss(self) -> np.ndarray:
        return self.sums.compute_seed_means(-np.log(self._target_probabilities.clip(MIN_PROBABILITY)))

    def _compute_brier(self) -> np.ndarray:
        """Sum the squared errors over the classes. For two classes count only one, as scikit-learn does."""
        squared_norms = np.einsum("src,src->sr", self.probabilities, self.probabilities)
        scores = self.sums.compute_seed_means(squared_norms - 2 * self._target_probabilities + 1).clip(0)
        return scores / (2 if self.class_count == 2 else 1)

    def _compute_accuracy(self) -> np.ndarray:
        return safe_divide(self._correct_counts.sum(-1), self._true_counts.sum(-1))

    def _compute_macro_precision(self) -> np.ndarray:
        return self._compute_macro_average(safe_divide(self._correct_counts, self._predicted_counts, 0))

    def _compute_macro_recall(self) -> np.ndarray:
        return self._compute_macro_average(safe_divide(self._correct_counts, self._true_counts, 0))

    def _compute_macro_f1(self) -> np.ndarray:
        return self._compute_macro_average(self._f1_by_class)

    def _compute_weighted_f1(self) -> np.ndarray:
        return safe_divide((self._f1_by_class * self._true_counts).sum(-1), self._true_counts.sum(-1))

    def _compute_kappa(self) -> np.ndarray:
        """Return Cohen's kappa with quadratic weights, which is the concordance correlation of the class indices."""
        return RegressionScorer(self.sums, self.targets, self.predicted_classes).compute_metric("ccc")

    def _compute_sensitivity(self) -> np.ndarray:
        return safe_divide(self._correct_counts[..., self.positive], self._true_counts[..., self.positive])

    def _compute_false_positive_rate(self) -> np.ndarray:
        return self._compute_error_rate_in_rest(self._predicted_counts, self._true_counts)

    def _compute_ppv(self) -> np.ndarray:
        return safe_divide(self._correct_counts[..., self.positive], self._predicted_counts[..., self.positive])

    def _compute_npv(self) -> np.ndarray:
        return 1 - self._compute_error_rate_in_rest(self._true_counts, self._predicted_counts)

    @cached_property
    def _target_probabilities(self) -> np.ndarray:
        return spill_array(self.probabilities[:, np.arange(len(self.targets)), self.targets])

    @cached_property
    def _f1_by_class(self) -> np.ndarray:
        return safe_divide(2 * self._correct_counts, self._true_counts + self._predicted_counts, 0)

    def _compute_macro_average(self, scores: np.ndarray) -> np.ndarray:
        """Average `scores` over the classes that occur in the targets or the predictions, as scikit-learn does."""
        return safe_divide(scores.sum(-1), (self._true_counts + self._predicted_counts > 0).sum(-1))

    def _compute_error_rate_in_rest(self, counts: np.ndarray, reference_counts: np.ndarray) -> np.ndarray:
        """Return the fraction of the rows that are negative in `reference_counts` which are positive in `counts`."""
        errors = counts[..., self.positive] - self._correct_counts[..., self.positive]
        return safe_divide(errors, reference_counts.sum(-1) - reference_counts[..., self.positive]).clip(0, 1)

    def _compute_area(self, compute_area: Callable[[Ranking, BlockSums], np.ndarray]) -> np.ndarray:
        """Apply `compute_area` to the positive class or, if there is none, average it over the classes that occur."""
        class_indices = np.flatnonzero(self._true_counts[0, 0]).tolist() if self.positive is None else [self.positive]
        for index in set(class_indices) - self._rankings.keys():
            self._rankings[index] = [
                Ranking(self.targets == index, scores, self.sums.weights) for scores in self.probabilities[..., index]
            ]
        areas = np.reshape(
            [compute_area(ranking, self.sums) for index in class_indices for ranking in self._rankings[index]],
            (-1, *self._correct_counts.shape[:2]),
        )
        return safe_divide(areas.sum(0), np.array(len(areas))).clip(0, 1)

    METRIC_METHODS: ClassVar[MetricMethods] = {
        "log_loss": lambda self: self.loss,
        "brier": _compute_brier,
        "accuracy": _compute_accuracy,
        "error_rate": lambda self: 1 - self._compute_accuracy(),
        "precision": _compute_macro_precision,
        "recall": _compute_macro_recall,
        "f1": _compute_macro_f1,
        "weighted_f1": _compute_weighted_f1,
        "kappa": _compute_kappa,
        "sensitivity": _compute_sensitivity,
        "false_negative_rate": lambda self: 1 - self._compute_sensitivity(),
        "specificity": lambda self: 1 - self._compute_false_positive_rate(),
        "false_positive_rate": _compute_false_positive_rate,
        "ppv": _compute_ppv,
        "npv": _compute_npv,
        "positive_f1": lambda self: self._f1_by_class[..., self.positive],
        "auroc": lambda self: self._compute_area(Ranking.jackknife_auroc),
        "auprc": lambda self: self._compute_area(Ranking.jackknife_auprc),
    }
