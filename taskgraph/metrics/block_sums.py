"""Sums over blocks of rows, from which a jackknife leaves out a block by subtraction."""

import numpy as np

from taskgraph.metrics.numerics import safe_divide


class BlockSums:
    """Weighted sums of shape (1 + block, ...): over all the rows, and then with each block left out.

    `block_ids` and `weights` have one entry for each row.
    """

    def __init__(self, block_ids: np.ndarray, block_count: int, weights: np.ndarray | None = None) -> None:
        self.block_ids = block_ids
        self.block_count = block_count
        self.weights = weights
        self.block_sizes = np.bincount(block_ids, weights, block_count)
        self._total_weights = _leave_one_out(self.block_sizes)

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the (1 + block) weighted means of the (row) `values`."""
        sums = np.bincount(self.block_ids, self._apply_weights(values), self.block_count)
        return safe_divide(_leave_one_out(sums), self._total_weights)

    def compute_seed_means(self, values: np.ndarray) -> np.ndarray:
        """Return the (seed, 1 + block) weighted means of the (seed, row) `values`."""
        return np.stack([self.compute_mean(seed_values) for seed_values in values])

    def sum_by_class(self, codes: np.ndarray, class_count: int, values: np.ndarray | None = None) -> np.ndarray:
        """Return the (1 + block, class) weighted sums of `values`, or counts of rows, for each class in `codes`."""
        bins = self.block_ids * class_count + codes
        sums = np.bincount(bins, self._apply_weights(values), self.block_count * class_count)
        return _leave_one_out(sums.reshape(self.block_count, class_count))

    def _apply_weights(self, values: np.ndarray | None) -> np.ndarray | None:
        if self.weights is None:
            return values
        return self.weights if values is None else values * self.weights


def _leave_one_out(block_totals: np.ndarray) -> np.ndarray:
    """Convert (block, ...) totals to (1 + block, ...): the grand total, and then the total without each block."""
    total = block_totals.sum(0, keepdims=True)
    return np.concatenate([total, total - block_totals])


def get_block_totals(sums: np.ndarray) -> np.ndarray:
    """Recover the (block, ...) total of each block from the (1 + block, ...) leave-one-out `sums`."""
    return sums[0] - sums[1:]
