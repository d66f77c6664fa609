"""Measures how well one column alone predicts another."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

MIN_PAIR_COUNT = 20  # adjacent rows of different groups; fewer give no estimate


@dataclass(frozen=True)
class ComparableColumn:
    """A sample of a column."""

    values: np.ndarray  # numbers or category codes, with NaN for blanks
    is_ordered: bool

    @cached_property
    def distinct_count(self) -> int:
        """The number of distinct values, without blanks."""
        return len(np.unique(self.values[np.isfinite(self.values)]))


def compute_dependence(predictor: ComparableColumn, target: ComparableColumn, groups: np.ndarray) -> float:
    """Return near 0 if `target` is independent of `predictor`, and near 1 if it is a function of it.

    Rows are sorted by `predictor`, and the disagreement of adjacent rows is compared with that of any two. The rows
    must be shuffled, so that ties are broken at random. Pairs within one of `groups` agree anyway, and are skipped.
    """
    rows = np.flatnonzero(np.isfinite(predictor.values) & np.isfinite(target.values))
    rows = rows[np.argsort(predictor.values[rows], kind="stable")]
    crosses_groups = np.diff(groups[rows]) != 0
    _, codes, counts = np.unique(target.values[rows], return_inverse=True, return_counts=True)
    if crosses_groups.sum() < MIN_PAIR_COUNT or len(counts) < 2:
        return 0
    if target.is_ordered:
        ranks = (counts.cumsum() - counts / 2)[codes]
        return float(1 - np.mean(np.diff(ranks)[crosses_groups] ** 2) / (2 * ranks.var()))
    chance_disagreement = 1 - np.sum((counts / len(rows)) ** 2)
    return float(1 - np.mean(np.diff(codes)[crosses_groups] != 0) / chance_disagreement)
