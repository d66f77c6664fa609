"""The interface that the classification, regression and sequence scorers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from taskgraph.metrics.block_sums import BlockSums

type MetricMethods = Mapping[str, Callable[[Any], np.ndarray]]


class Scorer(ABC):
    """Computes the metrics of one label column, each as a (seed, 1 + block) array of leave-one-block-out scores."""

    METRIC_METHODS: ClassVar[MetricMethods]  # by the metric's name in `METRICS`
    sums: BlockSums

    def compute_metric(self, metric: str) -> np.ndarray:
        """Return the (seed, 1 + block) scores of the metric named `metric`."""
        return self.METRIC_METHODS[metric](self)

    def count_cases(self, metric: str) -> np.ndarray:
        """Return the weighted number of rows in each block on which `metric` depends."""
        return self.sums.block_sizes

    @property
    @abstractmethod
    def loss(self) -> np.ndarray:
        """The log-loss or the mean squared error."""
