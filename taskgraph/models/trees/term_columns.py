"""Convert sparse features to a few dense columns on which trees can split.

A frequent category or an informative word gets its own column. A categorical column with many rare categories also gets
count and target encodings. Those are cross-fitted over groups, or the trees would read a training row's own label.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from taskgraph.data.targets import Targets
from taskgraph.features.feature_selection import select_features
from taskgraph.graph.options.node_options import TTest
from taskgraph.models.learners.base_learner import TrainingData

# A category is frequent from this fraction and this number of training rows, and a word from half that number.
MIN_FREQUENT_FRACTION = 0.01
MIN_FREQUENT_ROWS = 10
# The number of terms with their own column is limited by the entries of the dense matrix, within these bounds.
MAX_DENSE_ENTRIES = 1 << 25
MIN_TERM_COLUMNS = 64
MAX_TERM_COLUMNS = 1024
MIN_RARE_FRACTION = 0.1  # a column is target encoded if this fraction of its rows has a category that is not frequent
MAX_ENCODED_TARGETS = 8  # for one column: the most frequent classes, or the first label columns
CROSS_FITTING_FOLDS = 5
MAX_SMOOTHING = 100  # in rows; an encoding that needs more smoothing is uninformative, and is dropped


class TermColumns(NamedTuple):
    """Each term adds its `values`, times its entry, to the columns in its `slots`. Column 0 absorbs unused slots."""

    slots: np.ndarray  # (term, slot)
    values: np.ndarray  # (term, slot)
    matrix: np.ndarray  # (row, column), for the training rows and then the validation rows


def fit_term_columns(
    data: TrainingData, train: np.ndarray, validation: np.ndarray, uses_target_encoding: bool
) -> TermColumns:
    """Fit dense columns for the terms of `data` on the rows `train`, and compute them for `train` and `validation`."""
    (targets,) = data.guide_targets[0]
    source_columns = (
        data.features.compute_column_ids()
    )  # each term's categorical column, or a negative number for a word
    terms = data.features.terms[np.concatenate([train, validation])]
    term_counts = np.bincount(terms[: len(train)].indices, minlength=len(source_columns))
    min_category_count = max(MIN_FREQUENT_ROWS, MIN_FREQUENT_FRACTION * len(train))
    is_frequent = term_counts >= np.where(source_columns < 0, MIN_FREQUENT_ROWS / 2, min_category_count)
    selected_terms = np.flatnonzero(is_frequent)
    max_selected = min(MAX_TERM_COLUMNS, max(MIN_TERM_COLUMNS, MAX_DENSE_ENTRIES // len(train)))
    if len(selected_terms) > max_selected:
        candidates = data.features.terms[:, selected_terms]
        selected_terms = selected_terms[select_features([candidates], targets, train, TTest(top=max_selected))]

    labels, is_labeled = _build_centered_labels(targets, train)
    slots = np.zeros((len(source_columns), 2 + labels.shape[1]), np.int32)  # the term, its count and its label means
    values = np.zeros(slots.shape, np.float32)
    slots[selected_terms, 0] = 1 + np.arange(len(selected_terms))
    values[selected_terms, 0] = 1
    blocks = [np.zeros((terms.shape[0], 1), np.float32), terms[:, selected_terms].toarray()]
    fold_ids = data.rng.permutation(data.groups.max() + 1)[data.groups[train]] % CROSS_FITTING_FOLDS
    encodable_columns = np.unique(source_columns[source_columns >= 0]) if uses_target_encoding else ()
    for source_column in encodable_columns:
        categories = np.flatnonzero(source_columns == source_column)
        if term_counts[categories[~is_frequent[categories]]].sum() < MIN_RARE_FRACTION * len(train):
            continue
        one_hot = terms[:, categories]
        encoding, cross_fitted = _fit_target_encoding(one_hot[: len(train)], labels, is_labeled, fold_ids)
        encoding_width = encoding.shape[1]
        slots[categories, 1 : 1 + encoding_width] = sum(block.shape[1] for block in blocks) + np.arange(encoding_width)
        values[categories, 1 : 1 + encoding_width] = encoding
        blocks.append(np.vstack([cross_fitted, one_hot[len(train) :] @ encoding]))
    is_used = slots.any(0) | (np.arange(slots.shape[1]) == 0)
    return TermColumns(slots[:, is_used], values[:, is_used], np.hstack(blocks, dtype=np.float32))


def _build_centered_labels(targets: Targets, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centered values or class indicators of `targets` on `train`, and a float mask of the labeled ones."""
    labels = targets.values[train]
    is_labeled = targets.weights[train] > 0
    if targets.class_priors.shape[1] > 2:
        frequent_classes = np.argsort(-targets.class_priors.sum(0), kind="stable")[:MAX_ENCODED_TARGETS]
        labels = (labels[..., None] == frequent_classes).reshape(len(train), -1)
        is_labeled = is_labeled.repeat(len(frequent_classes), 1)
    labels = labels[:, :MAX_ENCODED_TARGETS]
    mask = is_labeled[:, :MAX_ENCODED_TARGETS].astype(float)
    return (labels - (labels * mask).sum(0) / mask.sum(0).clip(1)) * mask, mask


def _fit_target_encoding(
    one_hot: sparse.csr_array, labels: np.ndarray, is_labeled: np.ndarray, fold_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each category's count and smoothed means of `labels`, and each row's from the other folds' rows."""
    labels, is_labeled = (np.column_stack([np.ones(len(fold_ids)), array]) for array in (labels, is_labeled))
    label_sums = one_hot.T @ labels
    label_counts = one_hot.T @ is_labeled
    # By the method of moments: the variance within a category, relative to that of the categories' true means.
    total_variance = (labels**2).sum(0) / is_labeled.sum(0).clip(1)
    pair_products = (label_sums**2).sum(0) - (one_hot.T @ labels**2).sum(0)
    between_variance = pair_products / (label_counts * (label_counts - 1)).sum(0).clip(1)
    smoothing = (total_variance / between_variance.clip(1e-9) - 1).clip(0.5)
    is_informative = smoothing[1:] < MAX_SMOOTHING

    def build_encoding(sums: np.ndarray, counts: np.ndarray, row_fraction: float) -> np.ndarray:
        means = (sums / (counts + smoothing))[:, 1:][:, is_informative]
        return np.column_stack([counts[:, 0] / row_fraction, means]).astype(np.float32)

    cross_fitted = np.zeros((len(fold_ids), 1 + is_informative.sum()), np.float32)
    for fold_id in np.unique(fold_ids):
        in_fold = fold_ids == fold_id
        fold_rows = one_hot[in_fold]
        other_sums = label_sums - fold_rows.T @ labels[in_fold]
        other_counts = label_counts - fold_rows.T @ is_labeled[in_fold]
        cross_fitted[in_fold] = fold_rows @ build_encoding(other_sums, other_counts, max(1 - in_fold.mean(), 0.5))
    return build_encoding(label_sums, label_counts, 1), cross_fitted
