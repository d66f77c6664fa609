"""Sampling and ordering of the training rows of an epoch."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from taskgraph.data.targets import Targets

# For each resampling method, how to find the class weight of the rows that are drawn once per epoch.
_UNIT_RATE_WEIGHT = {"oversample": np.min, "undersample": np.max}
LENGTH_NOISE = 0.02  # standard deviation of the noise on log lengths, so that batches differ between epochs
WINDOW_CELLS = 1 << 26  # cells of a large table that are shuffled together
BLOCKS_PER_WINDOW = 512  # blocks of adjacent rows in a window, each long enough for a fast sequential disk read


class Sampler:
    """Draws epochs from those of `train_rows` that have a label for any task.

    `tasks` maps each task's position to its targets and its `balance` option. If any task resamples, each row is drawn
    at the highest rate that a task requests, and every task's row weights are divided by that rate. So one task's
    resampling does not bias another's loss. `table_cell_count` decides whether to shuffle in windows.
    """

    def __init__(
        self,
        train_rows: np.ndarray,
        tasks: Mapping[int, tuple[Targets, str]],
        rng: np.random.Generator,
        table_cell_count: int = 0,
    ) -> None:
        self.rng = rng
        self._window_count = math.ceil(table_cell_count / WINDOW_CELLS)
        self._length_batching: tuple[np.ndarray, int] | None = None
        self.rows = train_rows[np.any([targets.is_present[train_rows] for targets, _ in tasks.values()], 0)]
        if not len(self.rows):  # an inner fold may have no labels, and then learns nothing
            self.rows = train_rows[:1]
        self.targets = {position: targets for position, (targets, _) in tasks.items()}
        self.size = len(self.rows)  # rows drawn in an epoch
        self._probabilities = None
        if any(balance in _UNIT_RATE_WEIGHT for _, balance in tasks.values()):
            rates = np.max([self._compute_rates(targets, balance) for targets, balance in tasks.values()], 0).clip(1e-9)
            self.size = max(1, round(rates.sum()))
            self._probabilities = rates / rates.sum()
            for position, targets in self.targets.items():
                weights = targets.weights.copy()
                weights[self.rows] /= rates[:, None]
                self.targets[position] = replace(targets, weights=weights)

    def batch_by_length(self, lengths: np.ndarray, batch_size: int) -> None:
        """Order later epochs so that each batch holds rows of similar `lengths`, and needs little padding.

        `lengths` has an entry for each table row, which is 0 where the input is missing.
        """
        self._length_batching = lengths, batch_size

    def sample_epoch(self) -> np.ndarray:
        """Return the rows of the next epoch, in training order."""
        rows = self._draw_rows()
        if self._length_batching is None:
            return rows
        table_lengths, batch_size = self._length_batching
        rows, remainder = np.split(rows, [len(rows) // batch_size * batch_size])
        lengths = table_lengths[rows]
        if lengths.any():  # random lengths spread the rows with a missing input over all batches
            lengths = np.where(lengths > 0, lengths, self.rng.choice(lengths[lengths > 0], len(lengths)))
        noisy_lengths = lengths * np.exp(self.rng.normal(0, LENGTH_NOISE, len(lengths)))
        batches = rows[np.argsort(noisy_lengths)].reshape(-1, batch_size)
        return np.concatenate([self.rng.permutation(batches).ravel(), remainder])

    def _draw_rows(self) -> np.ndarray:
        """Draw an epoch's rows in random order, by systematic resampling if any task resamples."""
        if self._probabilities is None:
            return self._shuffle_rows(self.rows)
        order = self.rng.permutation(len(self.rows))
        cumulative = self._probabilities[order].cumsum()
        points = (np.arange(self.size) + self.rng.random()) / self.size
        return self._shuffle_rows(self.rows[order[np.searchsorted(cumulative[:-1], points)]])

    def _shuffle_rows(self, rows: np.ndarray) -> np.ndarray:
        """Shuffle `rows`. A large table may be on disk, so it is shuffled in windows, to read each page only once."""
        if self._window_count <= 2:
            return self.rng.permutation(rows)
        blocks = np.array_split(np.sort(rows), self._window_count * BLOCKS_PER_WINDOW)
        rows = np.concatenate([blocks[index] for index in self.rng.permutation(len(blocks))])
        for window in np.array_split(rows, self._window_count):
            self.rng.shuffle(window)
        return rows

    def _compute_rates(self, targets: Targets, balance: str) -> np.ndarray:
        """Return how many times per epoch a task with these `targets` and `balance` requests each row."""
        weights = targets.weights[self.rows].max(1).astype(float)
        is_labeled = weights > 0
        if balance not in _UNIT_RATE_WEIGHT or not is_labeled.any():
            return is_labeled.astype(float)
        if targets.row_weights is not None:  # these stay in the loss: as rates, they could give an epoch any length
            weights[is_labeled] /= targets.row_weights[self.rows[is_labeled]]
        return weights / _UNIT_RATE_WEIGHT[balance](weights[is_labeled])
