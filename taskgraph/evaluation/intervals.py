"""Confidence intervals and tests: a jackknife over groups, widened by the variance between seeds and folds.

Differences get the correction of Nadeau and Bengio (2003), "Inference for the Generalization Error", for training-set
variance. benchmarks/calibration.py measures the error rates of the tests.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from taskgraph.metrics import safe_divide
from taskgraph.runtime.memmap import spill_array

ALPHA = 0.05  # the significance level; intervals have a coverage of 1 - ALPHA
MAX_BLOCKS = 200  # more groups are pooled into about this many blocks, which bounds the size of every score array
TOLERANCE = 1e-12  # a smaller difference is rounding error


@dataclass(frozen=True)
class Jackknife:
    """The blocks of rows that are left out in turn: groups or, if there are many, random sets of one fold's groups."""

    row_blocks: np.ndarray  # each row's block index
    folds: np.ndarray  # each block's fold, as a code
    correction: float  # the Nadeau-Bengio factor on the variance of a difference

    @classmethod
    def from_groups(cls, groups: np.ndarray, folds: np.ndarray, test_ratio: float = 0) -> Jackknife:
        """Build the blocks from each row's code in `groups` and `folds`.

        `test_ratio` is the number of test rows in all folds, divided by the number of rows that one fold trains on.
        The mean of k folds, each with a variance v, has a variance of v (1/k + n_test/n_train) by Nadeau and Bengio.
        The jackknife gives v/k, and with more degrees of freedom than a few folds would.
        """
        _, first_rows, row_groups = np.unique(groups, return_index=True, return_inverse=True)
        group_folds = folds[first_rows]
        group_count = len(first_rows)
        if group_count <= MAX_BLOCKS:
            return cls(row_groups, group_folds, 1 + test_ratio)
        # Shuffle the groups within each fold, and cut them into equal chunks that also end where a fold does.
        order = np.random.default_rng(0).permutation(group_count)
        order = order[np.argsort(group_folds[order], kind="stable")]
        sorted_folds = group_folds[order]
        chunks = np.arange(group_count) * MAX_BLOCKS // group_count
        starts_block = np.r_[True, (np.diff(chunks) != 0) | (np.diff(sorted_folds) != 0)]
        group_blocks = np.empty(group_count, int)
        group_blocks[order] = starts_block.cumsum() - 1
        return cls(spill_array(group_blocks[row_groups]), sorted_folds[starts_block], 1 + test_ratio)


@dataclass(frozen=True)
class Interval:
    """A value with its 95% confidence interval and its p-value against zero. What cannot be estimated is NaN."""

    value: float
    margin: float = math.nan  # half the width of the symmetric interval
    p: float = math.nan
    limits: tuple[float, float] = (-math.inf, math.inf)  # the range of the metric
    standard_error: float = math.nan
    is_asymmetric: bool = False  # if so, it lies within `limits`, and is wider on the side away from the nearer one

    @property
    def low(self) -> float:
        """The lower bound."""
        return self._compute_bound(-self.margin)

    @property
    def high(self) -> float:
        """The upper bound."""
        return self._compute_bound(self.margin)

    def _compute_bound(self, signed_margin: float) -> float:
        lower_limit, upper_limit = self.limits
        if not self.is_asymmetric:
            return min(max(self.value + signed_margin, lower_limit), upper_limit)
        if lower_limit < 0:  # a correlation: use Fisher's z transformation
            return math.tanh(math.atanh(self.value) + signed_margin / (1 - self.value**2))
        # Wilson's interval, for the number of trials n that gives this margin. Logit intervals are much too wide near
        # a limit.
        shrinkage = signed_margin**2 / (self.value * (1 - self.value))  # z² / n
        half_width = math.copysign(math.hypot(signed_margin, shrinkage / 2), signed_margin)
        return (self.value + shrinkage / 2 + half_width) / (1 + shrinkage)


class _VarianceComponents(NamedTuple):
    """Estimates of the variance of a score, from each source of variation."""

    sampling: float  # from the choice of test rows, by the jackknife
    between_seeds: float  # of the mean over seeds
    seed_excess: float  # the part of `between_seeds` that the choice of test rows does not explain
    between_folds: float  # of the mean over folds, which includes `sampling`
    seed_count: int
    fold_count: int


@dataclass(frozen=True)
class Estimate:
    """A score with its jackknife replicates. Subtracting two estimates gives their paired difference."""

    scores: np.ndarray  # (seed, 1 + block): on all the rows, and then with each block left out
    case_counts: np.ndarray  # the cases in each block: its labeled rows or, for sensitivity, its positive ones
    jackknife: Jackknife
    limits: tuple[float, float]  # the range of the metric
    is_difference: bool = False
    is_trained: bool = True  # false for the constant baseline, and for a difference from it
    min_variance: float = 0

    @classmethod
    def average(cls, estimates: Sequence[Estimate]) -> Estimate:
        """Return the mean of `estimates` of one metric, ignoring NaN."""
        if len(estimates) == 1:
            return estimates[0]
        scores = compute_nanmean(np.stack([estimate.scores for estimate in estimates], -1))
        case_counts = np.sum([estimate.case_counts for estimate in estimates], 0)
        return replace(estimates[0], scores=scores, case_counts=case_counts)

    def __sub__(self, other: Estimate) -> Estimate:
        seed_count = min(len(self.scores), len(other.scores))
        metric_range = self.limits[1] - self.limits[0]
        return Estimate(
            self._pool_seeds(seed_count) - other._pool_seeds(seed_count),
            self.case_counts + other.case_counts,
            self.jackknife,
            (-metric_range, metric_range),
            is_difference=True,
            is_trained=other.is_trained,
        )

    def compute_gap(self, other: Estimate, overall: Estimate) -> Estimate:
        """Subtract `other`, the same model's score on the remaining rows of `overall`.

        A few cases that all agree show no variance. So, as in the test of two proportions, the variance is at least
        the pooled one that `overall` implies.
        """
        case_count = self.case_counts.sum()
        other_case_count = other.case_counts.sum()
        if not (case_count and other_case_count):
            return replace(self - other, case_counts=np.zeros_like(self.case_counts))
        variance_per_case = overall.interval.standard_error**2 * overall.case_counts.sum()
        pooled_variance = variance_per_case * (1 / case_count + 1 / other_case_count)
        return replace(
            self - other,
            case_counts=self.case_counts / case_count**2 + other.case_counts / other_case_count**2,
            jackknife=replace(self.jackknife, correction=1),
            min_variance=float(np.nan_to_num(pooled_variance)),
        )

    @property
    def value(self) -> float:
        """The score on all the rows, averaged over seeds."""
        return float(self.scores[:, 0].mean())

    @cached_property
    def interval(self) -> Interval:
        """The t interval and two-sided test of `value`."""
        value = self.value
        has_cases = self.case_counts > 0
        block_count = int(has_cases.sum())
        replicates = self.scores[:, 1:][:, has_cases]
        if block_count < 2 or not math.isfinite(value + replicates.sum()):
            return Interval(value)

        block_fractions = self.case_counts[has_cases] / self.case_counts.sum()
        components = self._decompose_variance(replicates, block_fractions, self.jackknife.folds[has_cases])
        correction = self.jackknife.correction if self.is_difference else 1
        variance = float(max(components.sampling * correction + components.seed_excess, components.between_folds))
        variance = max(variance, self.min_variance)
        standard_error = math.sqrt(variance)
        concentration = float((block_fractions**2).sum())  # the reciprocal of the effective number of blocks

        lower_limit, upper_limit = self.limits
        is_bounded = math.isfinite(upper_limit - lower_limit) and not self.is_difference
        is_interior = lower_limit + TOLERANCE < value < upper_limit - TOLERANCE
        sign_test_p = 2.0 ** (1 - block_count) if value else 1.0  # for when all the blocks agree
        if is_bounded and not is_interior and self.is_trained:  # at a limit: use the bound of Clopper and Pearson
            margin = (upper_limit - lower_limit) * (1 - (ALPHA / 2) ** concentration)
            return Interval(value, margin, sign_test_p, self.limits)
        if standard_error <= TOLERANCE * max(abs(value), 1 if is_bounded else 0):
            return Interval(value, p=sign_test_p)

        degrees_of_freedom = self._estimate_degrees_of_freedom(variance, components, max(1 / concentration - 1, 1))
        margin = float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2)) * standard_error
        p = float(2 * stdtr(degrees_of_freedom, -abs(value) / standard_error))
        return Interval(value, margin, p, self.limits, standard_error, is_asymmetric=is_bounded and is_interior)

    def _pool_seeds(self, seed_count: int) -> np.ndarray:
        """Average `scores` into `seed_count` rows with the same mean, to pair with a variant that has fewer seeds."""
        if seed_count == len(self.scores):
            return self.scores
        pooled = np.stack([chunk.mean(0) for chunk in np.array_split(self.scores, seed_count)])
        return pooled + self.scores.mean(0) - pooled.mean(0)

    def _decompose_variance(
        self, replicates: np.ndarray, block_fractions: np.ndarray, block_folds: np.ndarray
    ) -> _VarianceComponents:
        """Estimate the variance components from the (seed, block) leave-one-out `replicates`.

        `block_fractions` holds each block's fraction of the cases, and `block_folds` its fold.
        """
        seed_count, block_count = replicates.shape
        influence = (replicates.mean(1, keepdims=True) - replicates) * (block_count - 1) / block_count
        sampling = float((influence.mean(0) ** 2).sum()) * block_count / (block_count - 1)
        fold_fractions = np.bincount(block_folds, block_fractions)
        fold_influence = np.stack([np.bincount(block_folds, values) for values in influence])[:, fold_fractions > 0]
        fold_fractions = fold_fractions[fold_fractions > 0]
        fold_count = len(fold_fractions)
        between_seeds = seed_excess = between_folds = 0.0
        if seed_count > 1:
            fold_contributions = fold_influence + np.outer(self.scores[:, 0], fold_fractions)
            between_seeds = fold_contributions.var(0, ddof=1).sum() / seed_count
            explained_by_rows = influence.var(0, ddof=1).sum() / seed_count * block_count / (block_count - 1)
            seed_excess = max(between_seeds - explained_by_rows, 0)
        if fold_count > 1:
            between_folds = (fold_influence.mean(0) ** 2 / (1 - fold_fractions)).sum()
        return _VarianceComponents(sampling, between_seeds, seed_excess, between_folds, seed_count, fold_count)

    def _estimate_degrees_of_freedom(self, variance: float, components: _VarianceComponents, block_dof: float) -> float:
        """Reduce the blocks' degrees of freedom, `block_dof`, by the part of `variance` from a few seeds or folds.

        The result is a variance-weighted harmonic mean. The Welch-Satterthwaite formula would be too liberal with five
        folds or seeds.
        """
        # Training variance only makes a model with no skill lose to the constant baseline, so few folds cannot make a
        # false win more probable.
        if not self.is_trained:
            return block_dof
        # On a single split, the seeds are the only repeats.
        seed_variance = components.seed_excess if components.fold_count > 1 else min(components.between_seeds, variance)
        sources = [
            (seed_variance, components.fold_count * (components.seed_count - 1)),
            (components.between_folds - components.sampling, components.fold_count - 1),
        ]
        dof = block_dof
        for source_variance, source_dof in sources:
            if source_variance > 0:
                dof = min(dof, variance / ((variance - source_variance) / block_dof + source_variance / source_dof))
        return dof


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` by Holm's method. NaN marks a test that could not be made, and is not counted."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if not math.isnan(p))
    adjusted = [math.nan] * len(p_values)
    running_max = 0.0
    for rank, (p, index) in enumerate(ranked):
        running_max = min(1.0, max(running_max, p * (len(ranked) - rank)))
        adjusted[index] = running_max
    return adjusted


def compute_nanmean(values: np.ndarray) -> np.ndarray:
    """Average `values` over the last axis, ignoring NaN. Unlike `np.nanmean`, do not warn where all are NaN."""
    is_valid = ~np.isnan(values)
    return safe_divide(np.where(is_valid, values, 0).sum(-1), is_valid.sum(-1))
