"""Sum the loss that perturbing each factor adds, by independent blocks of rows, to estimate a standard error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from taskgraph.explain.factors import Factor
from taskgraph.metrics import compute_row_losses
from taskgraph.models.predictor import Predictions
from taskgraph.storage.results import Importance, VariantResult

MAX_BLOCK_COUNT = 200  # the groups of rows are assigned to this many blocks, which bounds the memory
Sums = tuple[dict[tuple[str, Factor], np.ndarray], ...]  # by task and factor


class Perturbation(NamedTuple):
    """The `rows` in which `factor` was perturbed, and their `predictions` afterwards."""

    factor: Factor
    rows: np.ndarray
    predictions: Predictions
    weight: float  # below 1 if the perturbation is repeated, and above 1 if its rows are a subsample


class ImportanceAccumulator:
    """Accumulates perturbations of the test rows `indices` of `result`. Row numbers are relative to `indices`."""

    def __init__(self, result: VariantResult, indices: np.ndarray) -> None:
        self._tasks = result.tasks
        self._indices = indices
        self._blocks = pd.factorize(result.groups[indices])[0] % MAX_BLOCK_COUNT
        self._loss_increases: dict[tuple[str, Factor], np.ndarray] = {}
        self._prediction_shifts: dict[tuple[str, Factor], np.ndarray] = {}

    @property
    def sums(self) -> Sums:
        """The increases in loss by block, and the shifts in prediction that each word causes."""
        return self._loss_increases, self._prediction_shifts

    def merge(self, other_sums: Sums) -> None:
        """Add `other_sums`, which are the `sums` of another accumulator."""
        for totals, increments in zip(self.sums, other_sums, strict=True):
            totals |= {key: totals.get(key, 0) + value for key, value in increments.items()}

    def add(self, task: str, perturbations: Sequence[Perturbation], original: np.ndarray) -> None:
        """Add the effect of `perturbations` on `task`. `original` has the unperturbed predictions of all their rows."""
        rows = np.concatenate([perturbation.rows for perturbation in perturbations])
        perturbed = np.concatenate([perturbation.predictions[task] for perturbation in perturbations])
        increases = self._compute_losses(task, rows, perturbed) - self._compute_losses(task, rows, original)
        start = 0
        for factor, factor_rows, _, weight in perturbations:
            segment = slice(start, start + len(factor_rows))
            start = segment.stop
            key = (task, factor)
            block_sums = self._sum_by_block(factor_rows, increases[segment])
            self._loss_increases[key] = self._loss_increases.get(key, 0) + weight * block_sums
            if factor.word:
                shift = (original[segment] - perturbed[segment]).sum(0)
                self._prediction_shifts[key] = self._prediction_shifts.get(key, 0) + weight * shift

    def compute_importance(self) -> list[Importance]:
        """Return the increase in loss for each task and factor, as a fraction of the constant baseline's loss."""
        all_rows = np.arange(len(self._indices))
        baseline_losses = {
            name: self._sum_by_block(all_rows, self._compute_losses(name, all_rows, result.baseline[self._indices]))
            for name, result in self._tasks.items()
        }
        importances = []
        for (task, factor), increases in self._loss_increases.items():
            baseline_total = baseline_losses[task].sum()
            if not baseline_total > 0:
                continue
            value = increases.sum() / baseline_total
            block_count = int(np.count_nonzero(baseline_losses[task]))
            residuals = (increases - value * baseline_losses[task]) / baseline_total  # the delta method for a ratio
            error = math.sqrt(residuals @ residuals * block_count / (block_count - 1)) if block_count > 1 else math.nan
            # A word occurs in only some blocks, and only those show how much its effect varies.
            informative_count = int(np.count_nonzero(increases)) if factor.word else block_count
            degrees_of_freedom = max(1, informative_count - 1)
            row_count = int((~np.isnan(self._tasks[task].targets[self._indices])).any(1).sum())
            direction = self._describe_direction(task, factor)
            importances.append(
                Importance(
                    task, factor.kind, factor.name, factor.word, direction, value, error, degrees_of_freedom, row_count
                )
            )
        return importances

    def _compute_losses(self, task: str, rows: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Return the weighted loss of each of `rows`, summed over the label columns, with 0 for a missing label."""
        result = self._tasks[task]
        indices = self._indices[rows]
        losses = np.zeros(len(rows))
        for column, targets in enumerate(result.targets[indices].T):
            label_count = np.count_nonzero(~np.isnan(targets))
            losses += np.nan_to_num(compute_row_losses(targets[:, None], predictions[:, column, None]) * label_count)
        return losses * (1 if result.weights is None else result.weights[indices])

    def _sum_by_block(self, rows: np.ndarray, losses: np.ndarray) -> np.ndarray:
        return np.bincount(self._blocks[rows], losses, MAX_BLOCK_COUNT)

    def _describe_direction(self, task: str, factor: Factor) -> str:
        """Return the class that the word `factor` favors, or "higher" or "lower", or "" if there is no direction."""
        result = self._tasks[task]
        shift = self._prediction_shifts.get((task, factor))
        if len(result.columns) > 1 or shift is None or not shift.any():
            return ""
        if result.classes:
            return result.classes[shift.argmax()]
        return "higher" if shift.item() > 0 else "lower"
