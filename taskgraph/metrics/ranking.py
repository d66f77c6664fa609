"""ROC and precision-recall curves, and the areas under them."""

import numpy as np

from taskgraph.metrics.block_sums import BlockSums
from taskgraph.metrics.numerics import safe_divide
from taskgraph.runtime.memmap import spill_array


class Ranking:
    """The ROC and precision-recall curves of (row) `scores`.

    Public arrays have one entry for each distinct score, in descending order, with that score as the threshold.
    """

    def __init__(self, is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray | None) -> None:
        negated_scores, ranks = np.unique(-scores, return_inverse=True)
        self.scores = spill_array(-negated_scores)
        self._row_classes = is_positive.astype(np.int8)
        self._row_bins = spill_array(2 * ranks + self._row_classes)  # indices into a flattened (score, class) array
        totals = spill_array(np.bincount(self._row_bins, weights, 2 * len(self.scores)))
        self.negatives, self.positives = totals.reshape(-1, 2).T
        self.true_positives = spill_array(self.positives.cumsum())
        self.false_positives = spill_array(self.negatives.cumsum())
        # Slices, so that they are empty if there are no rows.
        self._positive_total = self.true_positives[-1:]
        self._negative_total = self.false_positives[-1:]
        self.recall = spill_array(safe_divide(self.true_positives, self._positive_total))
        self.false_positive_rate = spill_array(safe_divide(self.false_positives, self._negative_total))
        self.precision = spill_array(self.true_positives / (self.true_positives + self.false_positives))

    @property
    def roc_area(self) -> np.ndarray:
        """The area under the ROC curve, with shape (1)."""
        concordant_pairs = self.negatives @ (self.true_positives - self.positives / 2)
        return safe_divide(concordant_pairs, self._positive_total * self._negative_total)

    @property
    def average_precision(self) -> np.ndarray:
        """The area under the precision-recall curve, with shape (1). As in scikit-learn, it is not interpolated."""
        return safe_divide(self.positives @ self.precision, self._positive_total)

    def jackknife_auroc(self, sums: BlockSums) -> np.ndarray:
        """Return the (1 + block) AUROC for the blocks of `sums`.

        The derivatives come from the placement values of DeLong, DeLong and Clarke-Pearson (1988).
        """
        positives_above = safe_divide(self.true_positives - self.positives / 2, self._positive_total)
        negatives_below = 1 - safe_divide(self.false_positives - self.negatives / 2, self._negative_total)
        area = self.roc_area
        negative_derivatives = safe_divide(positives_above - area, self._negative_total)
        positive_derivatives = safe_divide(negatives_below - area, self._positive_total)
        del positives_above, negatives_below  # each may be as long as the table
        return self._approximate_jackknife(sums, area, negative_derivatives, positive_derivatives)

    def jackknife_auprc(self, sums: BlockSums) -> np.ndarray:
        """Return the (1 + block) average precision for the blocks of `sums`."""
        area = self.average_precision
        # A row changes the precision at its own score and at every lower one.
        step_weights = self.positives / (self.true_positives + self.false_positives)
        precision_lost = (step_weights * self.precision)[::-1].cumsum()[::-1]
        precision_gained = (step_weights * (1 - self.precision))[::-1].cumsum()[::-1]
        negative_derivatives = safe_divide(-precision_lost, self._positive_total)
        positive_derivatives = safe_divide(self.precision - area + precision_gained, self._positive_total)
        del step_weights, precision_lost, precision_gained  # each may be as long as the table
        return self._approximate_jackknife(sums, area, negative_derivatives, positive_derivatives)

    def _approximate_jackknife(
        self, sums: BlockSums, area: np.ndarray, negative_derivatives: np.ndarray, positive_derivatives: np.ndarray
    ) -> np.ndarray:
        """Approximate `area` without each block to first order, since sorting again for each block would be slow.

        The derivatives are those of `area` in the weight of a negative or a positive row at each score. Each class's
        term is divided by the fraction of that class that remains.
        """
        if not len(self.scores):
            return np.full(1 + sums.block_count, np.nan)
        row_derivatives = np.column_stack([negative_derivatives, positive_derivatives]).ravel()[self._row_bins]
        class_totals = sums.sum_by_class(self._row_classes, 2)
        derivative_sums = sums.sum_by_class(self._row_classes, 2, row_derivatives)
        return area + safe_divide((derivative_sums - derivative_sums[0]) * class_totals[0], class_totals).sum(1)
