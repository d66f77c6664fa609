"""Regression metrics."""

from functools import cached_property
from typing import ClassVar, NamedTuple, override

import numpy as np

from taskgraph.metrics.block_sums import BlockSums
from taskgraph.metrics.conformal import compute_interval_bounds
from taskgraph.metrics.numerics import safe_divide
from taskgraph.metrics.scorer import MetricMethods, Scorer

VARIANCE_TOLERANCE = 1e-10  # a variance below this fraction of the mean square is rounding error


class PairedMoments(NamedTuple):
    """Leave-one-block-out second moments of predictions and targets. The variance of a constant is exactly 0."""

    prediction_variance: np.ndarray
    target_variance: np.ndarray
    covariance: np.ndarray

    @classmethod
    def compute(cls, sums: BlockSums, targets: np.ndarray, predicted: np.ndarray) -> PairedMoments:
        """Compute the moments of (row) `targets` and (seed, row) `predicted` over the blocks of `sums`."""
        # Shifting by the first value avoids catastrophic cancellation in the variance of large numbers.
        x = predicted - predicted[:, :1]
        y = targets - targets[:1]
        mean_x = sums.compute_seed_means(x)
        mean_y = sums.compute_mean(y)
        mean_square_x = sums.compute_seed_means(x**2)
        mean_square_y = sums.compute_mean(y**2)
        variance_x = mean_square_x - mean_x**2
        variance_y = mean_square_y - mean_y**2
        x_varies = variance_x > VARIANCE_TOLERANCE * mean_square_x[:, :1]
        y_varies = variance_y > VARIANCE_TOLERANCE * mean_square_y[0]
        covariance = sums.compute_seed_means(x * y) - mean_x * mean_y
        return cls(variance_x * x_varies, variance_y * y_varies, covariance * (x_varies & y_varies))

    @property
    def correlation(self) -> np.ndarray:
        """Pearson's correlation, or NaN where either variance is 0."""
        return safe_divide(self.covariance, np.sqrt(self.prediction_variance * self.target_variance)).clip(-1, 1)


class RegressionScorer(Scorer):
    """Scores (seed, row) `predicted` values and their (seed, row, 5) `interval` parameters against (row) `targets`.

    With (row) `periods`, correlations are computed within periods, so that a model which only predicts each period's
    mean does not appear correlated with the label.
    """

    def __init__(
        self,
        sums: BlockSums,
        targets: np.ndarray,
        predicted: np.ndarray,
        interval: np.ndarray | None = None,
        periods: np.ndarray | None = None,
    ) -> None:
        self.sums = sums
        self.targets = targets
        self.predicted = predicted
        self.interval = interval
        self.periods = periods

    @cached_property
    @override
    def loss(self) -> np.ndarray:
        return self.sums.compute_seed_means((self.predicted - self.targets) ** 2).clip(0)

    def _compute_mae(self) -> np.ndarray:
        return self.sums.compute_seed_means(np.abs(self.predicted - self.targets))

    def _compute_r2(self) -> np.ndarray:
        return 1 - safe_divide(self.loss, self._moments.target_variance)

    def _compute_pearson(self) -> np.ndarray:
        if self.periods is None:
            return self._moments.correlation
        return PairedMoments.compute(self.sums, *self._centered_by_period).correlation

    def _compute_spearman(self) -> np.ndarray:
        """Return the rank correlation. The rows are not ranked again when a block is left out."""
        targets, predicted = self._centered_by_period
        predicted_ranks = np.stack([self._compute_midranks(values) for values in predicted])
        return PairedMoments.compute(self.sums, self._compute_midranks(targets), predicted_ranks).correlation

    def _compute_ccc(self) -> np.ndarray:
        """Return the concordance correlation of Lin (1989).

        Its denominator, the two variances plus the squared bias, equals twice the covariance plus the squared error.
        """
        twice_covariance = 2 * self._moments.covariance
        return safe_divide(twice_covariance, twice_covariance + self.loss)

    def _compute_coverage(self) -> np.ndarray:
        lower, upper = compute_interval_bounds(self.predicted, self.interval)
        return self.sums.compute_seed_means((lower <= self.targets) & (self.targets <= upper))

    def _compute_interval_width(self) -> np.ndarray:
        lower, upper = compute_interval_bounds(self.predicted, self.interval)
        return self.sums.compute_seed_means(upper - lower)

    @cached_property
    def _moments(self) -> PairedMoments:
        return PairedMoments.compute(self.sums, self.targets, self.predicted)

    @cached_property
    def _centered_by_period(self) -> tuple[np.ndarray, np.ndarray]:
        """The targets and the predictions, minus their mean in each period if there are periods."""
        periods = self.periods
        if periods is None:
            return self.targets, self.predicted
        weights = np.ones(len(periods)) if self.sums.weights is None else self.sums.weights

        def center(values: np.ndarray) -> np.ndarray:
            return values - safe_divide(np.bincount(periods, values * weights), np.bincount(periods, weights))[periods]

        return center(self.targets), np.array([center(values) for values in self.predicted])

    def _compute_midranks(self, values: np.ndarray) -> np.ndarray:
        codes = np.unique(values, return_inverse=True)[1]
        tie_weights = np.bincount(codes, self.sums.weights)
        return (tie_weights.cumsum() - tie_weights / 2)[codes]

    METRIC_METHODS: ClassVar[MetricMethods] = {
        "mae": _compute_mae,
        "rmse": lambda self: np.sqrt(self.loss),
        "r2": _compute_r2,
        "r": _compute_pearson,
        "spearman": _compute_spearman,
        "ccc": _compute_ccc,
        "coverage": _compute_coverage,
        "width": _compute_interval_width,
    }
