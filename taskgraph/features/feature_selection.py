"""Univariate tests of each feature against a label: one-way ANOVA for classes, and correlation for values."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.special import fdtrc, fdtri

from taskgraph.data.targets import Targets
from taskgraph.features.blocks import Matrix
from taskgraph.features.lazy_matrix import Dense, LazyMatrix, iter_row_slices, take_rows
from taskgraph.features.scaling import CLIP
from taskgraph.graph.options.node_options import TTest

WEAK_COLUMN_BUDGET = 8  # columns; together, all that show no relevance get the variance of this many
MAX_TESTED_LABELS = 16  # label columns that `compute_relevance` tests, to bound the time
MAX_TESTED_ROWS = 30_000  # summed over the labels, to bound the time
MIN_RELATIVE_VARIANCE = 1e-9  # of a feature's mean square; a smaller variance is rounding error
MIN_RELATIVE_RESIDUAL = 1e-12  # of a feature's variance, so that a perfect fit has a finite F statistic


def select_features(parts: Sequence[Matrix], targets: Targets, rows: np.ndarray, rule: TTest) -> np.ndarray:
    """Return the indices of the features that `rule` keeps, in the concatenation of `parts`. The best is always kept.

    Each is tested on `rows` against every label column of `targets`, and its best result counts.
    """
    is_classification = targets.class_priors.shape[1] > 0
    tests = []
    for label, weights in zip(targets.values.T, targets.weights.T, strict=True):
        labeled_rows = rows[weights[rows] > 0]
        labeled_parts = [take_rows(part, labeled_rows) for part in parts]
        tests.append(compute_f_statistics(labeled_parts, label[labeled_rows], is_classification))
    best_statistics = np.max([statistics for statistics, _ in tests], 0)
    kept = np.argsort(-best_statistics, kind="stable")[: rule.top or 1]
    if rule.p:
        is_significant = np.any([statistics > fdtri(*degrees, 1 - rule.p) for statistics, degrees in tests], 0)
        kept = np.union1d(kept, np.flatnonzero(is_significant))
    return np.sort(kept).astype(np.int32)


def compute_relevance(features: Dense, labels: Sequence[Targets], rows: np.ndarray) -> np.ndarray:
    """Return a factor for each column of `features`: 1 if one of `labels` clearly depends on it, 0 if it is constant.

    The other columns may still matter together, so they are only scaled down, until all of them weigh as much as
    `WEAK_COLUMN_BUDGET` columns would. Useless columns then give a net little to overfit.
    """
    varies = np.zeros(features.shape[1], bool)
    for chunk in iter_row_slices(features):
        if not varies.all():
            varies |= features[chunk].any(0)  # what is constant in training is encoded as zero
    if varies.sum() <= WEAK_COLUMN_BUDGET:
        return varies.astype(float)

    tests = [(targets, column) for targets in labels for column in range(targets.values.shape[1])][:MAX_TESTED_LABELS]
    p_values = np.ones(features.shape[1])  # Bonferroni-corrected for the number of labels
    for targets, column in tests:
        labeled_rows = rows[targets.weights[rows, column] > 0]
        labeled_rows = labeled_rows[:: len(labeled_rows) * len(tests) // MAX_TESTED_ROWS + 1]
        is_classification = targets.class_priors.shape[1] > 0
        label = targets.values[labeled_rows, column]
        if not is_classification:
            label = label.clip(-CLIP, CLIP)
        statistics, degrees = compute_f_statistics([take_rows(features, labeled_rows)], label, is_classification)
        p_values = np.minimum(p_values, fdtrc(*degrees, statistics.clip(0)) * len(tests))
    # A p-value times the number of columns is how many would score as well by chance. Confidence is 1/2 where it is 1.
    confidence = 1 / (1 + p_values * varies.sum())
    weak_variance = min(1, WEAK_COLUMN_BUDGET / max(np.sum((1 - confidence) * varies), 1))
    return np.sqrt(confidence + (1 - confidence) * weak_variance) * varies


def compute_f_statistics(
    parts: Sequence[Matrix], label: np.ndarray, is_classification: bool
) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the F statistic of each feature of `parts` against `label`, and the two degrees of freedom.

    `is_classification` says whether `label` holds classes or values. scikit-learn's f_classif takes twice as long,
    and 0.8 s to import: about a twentieth of a run of 50 small models.
    """
    row_count = max(len(label), 1)
    basis = _build_label_basis(label, is_classification)
    model_degrees = max(basis.shape[0] - 1, 1)
    residual_degrees = max(row_count - 1 - model_degrees, 1)
    basis_sums = basis.sum(1)
    statistics = []
    for part in parts:
        projections, squares = _project_features(basis, part)
        mean_squares = (basis_sums @ projections) ** 2 / row_count  # the basis spans the constant
        explained = (projections**2).sum(0) - mean_squares
        total = squares - mean_squares
        varies = total > MIN_RELATIVE_VARIANCE * squares
        residual = np.maximum(total - explained, MIN_RELATIVE_RESIDUAL * total)
        statistics.append(
            np.divide(explained * residual_degrees, residual * model_degrees, np.zeros(len(total)), where=varies)
        )
    return np.concatenate(statistics), (model_degrees, residual_degrees)


def _build_label_basis(label: np.ndarray, is_classification: bool) -> sparse.csc_array:
    """Return an orthonormal basis (vector, row): the class indicators, or the constant and the centered `label`."""
    if is_classification:
        _, codes, class_sizes = np.unique(label, return_inverse=True, return_counts=True)
        shape = len(class_sizes), len(label)
        return sparse.csc_array((class_sizes[codes] ** -0.5, codes, np.arange(len(label) + 1)), shape)
    row_count = max(len(label), 1)
    centered = label - label.sum(dtype=float) / row_count
    return sparse.csc_array([np.full(len(label), row_count**-0.5), centered / (np.linalg.norm(centered) or 1)])


def _project_features(basis: sparse.csc_array, matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the inner products of each column of `matrix` with the vectors of `basis`, and with itself."""
    width = matrix.shape[1]
    if not isinstance(matrix, np.ndarray | LazyMatrix):
        return (basis.tocsr() @ matrix).toarray(), np.bincount(matrix.indices, matrix.data.astype(float) ** 2, width)
    projections = np.zeros((basis.shape[0], width))
    squares = np.zeros(width)
    for chunk in iter_row_slices(matrix):
        values = matrix[chunk].astype(np.float64)
        projections += (basis if len(values) == len(matrix) else basis[:, chunk]) @ values
        squares += np.einsum("ij,ij->j", values, values)
    return projections, squares
