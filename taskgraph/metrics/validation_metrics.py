"""A single metric on validation rows, for early stopping."""

from dataclasses import dataclass

import numpy as np

from taskgraph.metrics.block_sums import BlockSums
from taskgraph.metrics.classification import ClassScorer
from taskgraph.metrics.decisions import DecisionRule, ThresholdRule
from taskgraph.metrics.regression import RegressionScorer
from taskgraph.metrics.scorer import Scorer


@dataclass(frozen=True)
class ScoringConfig:
    """What a task's metrics depend on, besides its labels and predictions."""

    metrics: tuple[str, ...] = ()  # those that apply to the task
    positive: int | None = None  # the index of the positive class
    threshold_rule: ThresholdRule | None = None

    def compute_metric(
        self, metric: str, targets: np.ndarray, predicted: np.ndarray, weights: np.ndarray, class_weights: np.ndarray
    ) -> float:
        """Return the mean of `metric` over the label columns for which it is defined, or 0 if there are none.

        `targets` and `weights` are (row, column), and only rows with a positive weight count. `predicted` is
        (row, column, class), and `class_weights` is (column, class).
        """
        scores = []
        for column, rows in enumerate(weights.T > 0):
            scorer = self._create_scorer(
                targets[rows, column], predicted[None, rows, column], weights[rows, column], class_weights, column
            )
            score = scorer.compute_metric(metric)[0, 0]
            if not np.isnan(score):
                scores.append(score)
        return float(np.mean(scores or [0]))

    def _create_scorer(
        self, targets: np.ndarray, predicted: np.ndarray, weights: np.ndarray, class_weights: np.ndarray, column: int
    ) -> Scorer:
        """Create a scorer with a single block for (row) `targets` and (1, row, class) `predicted` of one `column`."""
        sums = BlockSums(np.zeros(len(targets), int), 1, weights)
        if predicted.shape[2] == 1:
            return RegressionScorer(sums, targets.astype(float), predicted[..., 0])
        threshold = None
        if self.threshold_rule:
            # Compare in the precision of `predicted`.
            fitted = self.threshold_rule.fit(targets == self.positive, predicted[0, :, self.positive], weights)
            threshold = np.array(fitted, predicted.dtype)
        predicted_classes = DecisionRule(class_weights[column], self.positive, threshold).predict_classes(predicted)
        return ClassScorer(sums, targets, predicted, predicted_classes, self.positive)
