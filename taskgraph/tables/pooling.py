"""The kinds of pooling, each of which reduces a segment of rows to one value, and their NumPy implementation.

A segment is the rows of a key or of a unit, or the words of a text. `models.segment_pooling` implements the same
kinds in torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, override

import numpy as np


class SegmentReducer[T](ABC):
    """The reductions of `values` that an array library must provide for `POOLING_KINDS`.

    They skip missing values. A segment that has only missing values gets a result that is not finite.
    """

    values: T

    @abstractmethod
    def compute_sum(self, values: T) -> T:
        """Return the sum in each segment of `values`, which has the shape and missing positions of `self.values`."""

    @abstractmethod
    def count_known(self) -> T:
        """Return the number of values in each segment that are not missing."""

    @abstractmethod
    def compute_min(self) -> T:
        """Return the minimum of each segment."""

    @abstractmethod
    def compute_max(self) -> T:
        """Return the maximum of each segment."""

    @abstractmethod
    def take_last(self) -> T:
        """Return the value in the last row of each segment, even if it is missing."""

    @abstractmethod
    def broadcast(self, pooled: T) -> T:
        """Repeat each segment's element of `pooled` for all its rows."""


def _compute_mean(reducer: SegmentReducer[Any]) -> Any:
    return reducer.compute_sum(reducer.values) / reducer.count_known()


def _compute_std(reducer: SegmentReducer[Any]) -> Any:
    deviations = reducer.values - reducer.broadcast(_compute_mean(reducer))
    return (reducer.compute_sum(deviations**2) / reducer.count_known()) ** 0.5


# Attention is not here, since it has weights: see `PoolingLearner`.
POOLING_KINDS: dict[str, Callable[[SegmentReducer[Any]], Any]] = {
    "mean": _compute_mean,
    "std": _compute_std,
    "sum": lambda reducer: reducer.compute_sum(reducer.values),
    "min": lambda reducer: reducer.compute_min(),
    "max": lambda reducer: reducer.compute_max(),
    "range": lambda reducer: reducer.compute_max() - reducer.compute_min(),
    "last": lambda reducer: reducer.take_last(),
}


class _ArrayReducer(SegmentReducer[np.ndarray]):
    """Reduces (series, row) to (series, segment) in float64. Segments are contiguous, and begin at `starts`."""

    def __init__(self, values: np.ndarray, starts: np.ndarray) -> None:
        self.values = values.astype(np.float64)
        self._starts = starts
        self._lengths = np.diff(starts, append=values.shape[1])
        self._is_missing = ~np.isfinite(self.values)
        self._has_missing = self._is_missing.any()
        self._known_counts = self._lengths
        if self._has_missing:
            self.values[self._is_missing] = np.nan
            self._known_counts = self._lengths - np.add.reduceat(self._is_missing, starts, 1, np.int64)

    @override
    def compute_sum(self, values: np.ndarray) -> np.ndarray:
        if not self._has_missing:
            return np.add.reduceat(values, self._starts, 1)
        sums = np.add.reduceat(np.where(self._is_missing, 0, values), self._starts, 1)
        return np.where(self._known_counts, sums, np.nan)

    @override
    def count_known(self) -> np.ndarray:
        return self._known_counts

    @override
    def compute_min(self) -> np.ndarray:
        return np.fmin.reduceat(self.values, self._starts, 1)

    @override
    def compute_max(self) -> np.ndarray:
        return np.fmax.reduceat(self.values, self._starts, 1)

    @override
    def take_last(self) -> np.ndarray:
        return self.values[:, self._starts + self._lengths - 1]

    @override
    def broadcast(self, pooled: np.ndarray) -> np.ndarray:
        return pooled.repeat(self._lengths, 1)


def pool_segments(values: np.ndarray, starts: np.ndarray, kinds: Sequence[str]) -> np.ndarray:
    """Pool the finite `values` (series, row) by each of `kinds`, and return float64 (kind, series, segment).

    `starts` has the first row of each segment. No segment may be empty. One without a finite value gives NaN.
    """
    reducer = _ArrayReducer(values, starts)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.stack([POOLING_KINDS[kind](reducer) for kind in kinds])
