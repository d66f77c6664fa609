"""Sampling of batches that hold whole units."""

from collections.abc import Mapping
from typing import override

import numpy as np

from taskgraph.data.targets import Targets
from taskgraph.training.sampler import Sampler

LENGTH_NOISE = 0.1  # standard deviation of the noise on log unit sizes, so that batches differ between epochs


class UnitSampler(Sampler):
    """Draws each unit that has a label once per epoch. A task that would resample uses its class weights instead.

    `unit_codes` gives the unit of each table row. With `by_length`, a batch holds units of similar size, and so needs
    little padding. The caller sets `steps_per_epoch` once it has chosen the batch size.
    """

    def __init__(
        self,
        train_rows: np.ndarray,
        tasks: Mapping[int, tuple[Targets, str]],
        rng: np.random.Generator,
        unit_codes: np.ndarray,
        by_length: bool,
    ) -> None:
        super().__init__(train_rows, {position: (targets, "none") for position, (targets, _) in tasks.items()}, rng)
        rows = train_rows[np.isin(unit_codes[train_rows], unit_codes[self.rows])]
        self.rows = rows[np.argsort(unit_codes[rows], kind="stable")]
        _, self._unit_starts, self._unit_sizes = np.unique(unit_codes[self.rows], return_index=True, return_counts=True)
        self.size = len(self.rows)
        self.unit_count = len(self._unit_sizes)
        self.steps_per_epoch = 1
        self._by_length = by_length

    @override
    def sample_epoch(self) -> np.ndarray:
        return np.concatenate(self.sample_batches())

    def sample_batches(self) -> list[np.ndarray]:
        """Return the rows of each batch of the next epoch. Batches have similar row counts and at least one unit."""
        batch_count = self.steps_per_epoch
        order = self.rng.permutation(self.unit_count)
        if self._by_length:
            noise = np.exp(self.rng.normal(0, LENGTH_NOISE, self.unit_count))
            order = order[np.argsort(self._unit_sizes[order] * noise)]
        sizes = self._unit_sizes[order]
        ends = sizes.cumsum()
        rows = self.rows[np.arange(self.size) + np.repeat(self._unit_starts[order] + sizes - ends, sizes)]

        # Find the last unit of each batch but the final one. Then make those indices strictly increasing, and leave a
        # unit for every later batch.
        batch_indices = np.arange(batch_count - 1)
        last_units = np.searchsorted(ends, (batch_indices + 1) * self.size / batch_count)
        offsets = np.maximum.accumulate(last_units - batch_indices).clip(0, self.unit_count - batch_count)
        batches = np.split(rows, ends[offsets + batch_indices])
        return [batches[index] for index in self.rng.permutation(batch_count)]
