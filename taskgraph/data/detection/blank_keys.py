"""Assigns the rows whose key is blank to the entities that they resemble, if they come from those entities."""

import numpy as np
from scipy import sparse

from taskgraph.data.detection.neighbors import find_nearest_targets
from taskgraph.data.detection.pairs import LabelMatrix, compute_icc, sample_indices
from taskgraph.data.detection.row_vectors import InputColumns, combine_embeddings, embed_columns
from taskgraph.data.key_codes import renumber_codes
from taskgraph.data.labels import Label
from taskgraph.data.randomness import create_rng
from taskgraph.tables.table import Table

CANDIDATE_COUNT = 3  # nearest entities, among which a row's label decides
MIN_ICC = 0.25  # fraction by which labels differ less from the nearest entity than from the next ones
MIN_Z_SCORE = 1  # standard errors; low, because a needless assignment only makes a group larger
MAX_LABEL_DISTANCE = 0.1  # of that between unrelated rows, up to which two labels count as equal


def impute_keys(
    table: Table, rows: np.ndarray, inputs: InputColumns, goal: Label, units: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    """Return `codes`, which has the key of each of `rows`, with each -1 replaced by the most similar entity.

    The blanks are kept unless their rows agree in `goal` more with the nearest entity than with the next ones. A real
    signal is smooth, so it carries on to those. `units` has a code for each row of `table`.
    """
    blank_indices = np.flatnonzero(codes < 0)
    known_indices = np.flatnonzero(codes >= 0)
    entities = renumber_codes(codes[known_indices])
    sizes = np.bincount(entities)
    if len(sizes) < CANDIDATE_COUNT:
        return codes
    points = combine_embeddings(embed_columns(table, inputs, rows), len(rows))
    averaging = sparse.csr_array((1 / sizes[entities], (entities, known_indices)), (len(sizes), len(rows)))
    centroids = averaging.astype(np.float32) @ points
    spreads = (points[known_indices] - centroids[entities]).var(0) + 0.01 * points.var(0) + 1e-12
    scales = np.sqrt((1 / spreads - 1 / (points.var(0) + 1e-12)).clip(0))
    queries = points[blank_indices] * scales
    nearest = find_nearest_targets(queries, centroids * scales, CANDIDATE_COUNT, create_rng("blank keys"))

    candidates = known_indices[np.unique(entities, return_index=True)[1]][nearest]
    labels = LabelMatrix.from_labels([goal], rows, units)
    distances = np.hstack([labels.compute_distances(blank_indices, indices) for indices in candidates.T])
    if compute_icc(distances[:, :1], distances[:, 1:].reshape(-1, 1), MIN_Z_SCORE)[0] < MIN_ICC:
        return codes
    sample = sample_indices(len(rows))
    tolerance = MAX_LABEL_DISTANCE * np.nanmean(labels.compute_distances(sample[:-1], sample[1:]))
    choices = np.nan_to_num(distances).clip(tolerance).argmin(1)
    imputed_codes = codes.copy()
    imputed_codes[blank_indices] = codes[candidates[np.arange(len(choices)), choices]]
    return imputed_codes
