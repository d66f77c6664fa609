"""Cuts a table into runs of consecutive rows that are alike, as those of one person are in a file with no key.

Rows are compared at three lags. Among many small entities, a row resembles the next one, and that likeness is gone at
the reference lag. In a table that is sorted by an input or by a few clusters, it goes on fading up to twice that lag.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from taskgraph.data.detection.key_detection import DEPENDENT_ICC, MIN_ENTITY_COUNT
from taskgraph.data.detection.neighbors import compute_squared_distances
from taskgraph.data.detection.pairs import (
    MIN_PAIR_COUNT,
    LabelMatrix,
    compute_effect_sizes,
    compute_icc,
    pair_rows,
    sample_indices,
)
from taskgraph.data.detection.row_vectors import ColumnEmbedding, InputColumns, combine_embeddings, embed_columns
from taskgraph.data.labels import Label
from taskgraph.tables.table import Table

MAX_PAIR_COUNT = 1000
MIN_LIKENESS = 0.25  # fraction of the distance at the reference lag by which consecutive rows are nearer
MAX_FADING = 0.25  # of that difference, by which the distance may still grow up to twice the reference lag
MAX_TIE_FRACTION = 0.4  # of the consecutive rows; a column with more ties is a design factor or a sort key
MAX_SIGN_IMBALANCE = 0.5  # mean sign of the increments, from which a column is sorted within blocks
VARIANCE_FLOOR = 0.05  # of a column's variance, so that a constant or sorted label cannot outweigh all the inputs
MAX_STEP_RATIO = 8  # times the median distance between consecutive rows, which one entity's rows hardly reach


def find_row_runs(table: Table, rows: np.ndarray, inputs: InputColumns, labels: Sequence[Label]) -> np.ndarray | None:
    """Return a run for each of `rows`, or None unless a model could recognize the runs and look up the goal in them.

    The first of `labels` is the goal. A run ends only where the next row is clearly another entity, since two entities
    in one run leak nothing.
    """
    lag = len(rows) // MIN_ENTITY_COUNT
    if lag < 2:
        return None
    starts = sample_indices(len(rows) - 2 * lag)[:MAX_PAIR_COUNT]
    positions = (starts + np.array([[0], [1], [lag], [2 * lag]])).ravel()
    embeddings = list(embed_columns(table, inputs, rows[positions]))
    if any(_marks_runs(embedding) for embedding in embeddings):
        return None
    measurements = [embedding for embedding in embeddings if _is_measurement(embedding)]
    if not measurements:
        return None
    within, between, distant = np.stack([_compute_lag_distances(embedding) for embedding in measurements], axis=2)
    is_alike = compute_effect_sizes(within, between) > 0
    if not is_alike.any():
        is_alike[:] = True  # many inputs that each differ by too little to be significant can add up
    totals = [distances[:, is_alike].sum(1, keepdims=True) for distances in (within, between, distant)]
    likeness = compute_icc(totals[0], totals[1])[0]
    if likeness < MIN_LIKENESS or totals[2].mean() / totals[1].mean() - 1 > MAX_FADING * likeness:
        return None

    alike_points = combine_embeddings(compress(measurements, is_alike), len(positions))
    if any(_explains_likeness(label.values[rows[starts], 0], alike_points) for label in labels if label.classes):
        return None
    goal = LabelMatrix.from_labels(labels[:1], rows, np.arange(len(table)))
    points = combine_embeddings(embeddings, len(positions))
    if not _leaks_label(goal, points, positions, lag):
        return None

    # The weights are those of a likelihood ratio between two normal distributions of the differences.
    label_steps = np.nan_to_num(goal.compute_distances(slice(-1), slice(1, None)))
    within = np.hstack([label_steps[starts], within])
    between = np.hstack([np.nan_to_num(goal.compute_distances(starts, starts + lag)), between])
    variances = np.r_[np.nanmean(goal.compute_distances(starts[:-1], starts[1:])), between[:, 1:].mean(0)]
    floors = VARIANCE_FLOOR * variances + 1e-12
    weights = (1 / (within.mean(0) + floors) - 1 / (between.mean(0) + floors)).clip(0)
    threshold = min(np.median(between @ weights), MAX_STEP_RATIO * np.median(within @ weights))
    steps = weights[0] * label_steps[:, 0]
    measured_inputs = {embedding.name: inputs[embedding.name] for embedding in measurements}
    for weight, embedding in zip(weights[1:], embed_columns(table, measured_inputs, rows), strict=True):
        steps += weight * (np.diff(embedding.vectors, axis=0) ** 2).sum(1)
    return np.r_[0, np.cumsum(steps > threshold)]


def _compute_lag_distances(embedding: ColumnEmbedding) -> np.ndarray:
    """Return squared distances of shape (lags, pairs), from the first quarter of `embedding` to the other three."""
    first, *others = np.split(embedding.vectors, 4)
    return ((np.array(others) - first) ** 2).sum(2)


def _marks_runs(embedding: ColumnEmbedding) -> bool:
    """Return whether `embedding` is a category with one value per run, which the search for keys has judged."""
    within, between, _ = (_compute_lag_distances(embedding) == 0).mean(1)
    return bool(embedding.is_category and within > MAX_TIE_FRACTION and between < MAX_FADING * within)


def _is_measurement(embedding: ColumnEmbedding) -> bool:
    """Return whether `embedding` varies from row to row in both directions, as no sort key does."""
    first, following, _, _ = np.split(embedding.vectors, 4)
    increments = following - first
    tie_fraction = np.mean(~increments.any(1))
    imbalance = abs(np.sign(increments[:, 0]).mean())
    return bool(tie_fraction < MAX_TIE_FRACTION and imbalance < MAX_SIGN_IMBALANCE * (1 - tie_fraction))


def _explains_likeness(classes: np.ndarray, points: np.ndarray) -> bool:
    """Return whether any two rows of one class are about as alike as consecutive rows, as after sorting by class.

    `classes` belong to the first quarter of `points`, and the second quarter has the row after each of those.
    """
    first, following, _, _ = np.split(points, 4)
    left, right = pair_rows(np.nan_to_num(classes, nan=-1))
    if len(left) < MIN_PAIR_COUNT:
        return False
    class_distance = ((first[left] - first[right]) ** 2).sum(1).mean()
    return bool(((first - following) ** 2).sum(1).mean() > (1 - MIN_LIKENESS) * class_distance)


def _leaks_label(labels: LabelMatrix, points: np.ndarray, positions: np.ndarray, lag: int) -> bool:
    """Return whether a row's label agrees more with the next row than with the most similar row over `lag` away.

    `points` has the inputs of the rows at `positions`, whose first quarter are the rows that are tested.
    """
    starts = positions[: len(positions) // 4]
    distances = compute_squared_distances(points, len(starts))
    distances[np.abs(starts[:, None] - positions) < lag] = np.inf
    within = labels.compute_distances(starts, starts + 1)
    between = labels.compute_distances(starts, positions[distances.argmin(1)])
    if not compute_icc(within, between)[0]:
        return False
    unrelated = labels.compute_distances(starts[:-1], starts[1:])
    return bool(np.nanmean(between) - np.nanmean(within) >= DEPENDENT_ICC * np.nanmean(unrelated))
