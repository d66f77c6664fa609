"""Statistics that compare two sets of row pairs, such as pairs within a group and pairs across groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from taskgraph.data.labels import Label
from taskgraph.data.randomness import create_rng

MIN_SAMPLE_SIZE = 2000  # rows
MIN_PAIR_COUNT = 8
MIN_Z_SCORE = 4  # standard errors; high, because hundreds of columns may be tested


def sample_indices(count: int) -> np.ndarray:
    """Return shuffled indices below `count`: enough to hold about 450 whole pairs if every row has one partner."""
    sample_size = max(MIN_SAMPLE_SIZE, 30 * math.isqrt(count))
    return create_rng("keys").permutation(count)[:sample_size].copy()  # a view would keep the whole permutation


def pair_rows(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each row and of the next row with the same one of `codes`, other than -1."""
    order = np.argsort(codes, kind="stable")
    positions = np.flatnonzero((np.diff(codes[order]) == 0) & (codes[order[1:]] >= 0))
    return order[positions], order[positions + 1]


@dataclass(frozen=True)
class LabelMatrix:
    """Labels of some rows, of shape (rows, labels), as ranks from 0 to 1 with NaN for blanks. The goal is first."""

    ranks: np.ndarray
    is_ordered: np.ndarray  # for each label
    goal_classes: np.ndarray | None  # each row's class, unless the goal is numeric

    @classmethod
    def from_labels(cls, labels: Sequence[Label], rows: np.ndarray, units: np.ndarray) -> Self:
        """Read `labels` at `rows`. A label that only one row of each of `units` carries is given to all its rows."""
        columns = []
        for label in labels:
            values = label.values[:, 0]
            if label.level:
                unit_values = np.full(units.max() + 1, np.nan)
                unit_values[units[label.is_present]] = values[label.is_present]
                values = np.where(label.is_present, values, unit_values[units])
            columns.append(values[rows])
        is_ordered = np.array([not label.classes or label.rule == "median" for label in labels])
        ranks = pd.DataFrame(np.column_stack(columns)).rank(pct=True).to_numpy()
        return cls(ranks, is_ordered, None if is_ordered[0] else columns[0])

    def compute_distances(self, first: np.ndarray | slice, second: np.ndarray | slice) -> np.ndarray:
        """Return distances of shape (pairs, labels) between the rows `first` and `second`."""
        differences = self.ranks[first] - self.ranks[second]
        return np.where(self.is_ordered, differences**2, np.sign(np.abs(differences)))

    def matches_classes(self, codes: np.ndarray) -> bool:
        """Return whether most classes have a single value of `codes`, so that no test class would be trained on."""
        if self.goal_classes is None:
            return False
        is_known = ~np.isnan(self.goal_classes) & (codes >= 0)
        if not is_known.any():
            return False
        value_counts = pd.Series(codes[is_known]).groupby(self.goal_classes[is_known]).nunique()
        return bool(value_counts.median() < 2)


def compute_effect_sizes(within: np.ndarray, between: np.ndarray, min_z_score: float = MIN_Z_SCORE) -> np.ndarray:
    """Return by how many standard deviations the distances `within` are below those `between`, for each column.

    Both have the shape (pairs, columns). A difference of under `min_z_score` standard errors counts as 0.
    """
    difference = _compute_means(between) - _compute_means(within)
    variances = np.array([_compute_means((values - _compute_means(values)) ** 2) for values in (within, between)])
    counts = np.array([np.isfinite(values).sum(0) for values in (within, between)])
    standard_error = np.sqrt((variances / counts.clip(1)).sum(0))
    is_significant = (difference > min_z_score * standard_error) & (counts.min(0) >= MIN_PAIR_COUNT)
    return np.where(is_significant, difference / np.sqrt(variances.max(0) + 1e-9), 0)


def compute_icc(within: np.ndarray, between: np.ndarray, min_z_score: float = MIN_Z_SCORE) -> np.ndarray:
    """Return each column's intraclass correlation: 1 if the distances `within` are all 0, and 0 if not significant."""
    correlations = 1 - _compute_means(within) / (_compute_means(between) + 1e-12)
    return np.where(compute_effect_sizes(within, between, min_z_score) > 0, correlations, 0)


def _compute_means(distances: np.ndarray) -> np.ndarray:
    return np.nansum(distances, 0) / np.isfinite(distances).sum(0).clip(1)
