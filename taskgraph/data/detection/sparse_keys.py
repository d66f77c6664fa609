"""Finds a key that is written only on the first row of each entity, as merged cells leave it.

Such a column has a signature that no sparse measurement has: a filled row resembles the blank row below it, and not
the blank row above it.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from taskgraph.data.detection.column_hints import read_comparable_values
from taskgraph.data.detection.row_vectors import InputColumns, combine_embeddings, embed_columns
from taskgraph.data.labels import Label
from taskgraph.diagnostics import Span, make_error
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.tables.filling import find_filled_rows
from taskgraph.tables.table import Table

MAX_SEARCHED_COLUMNS = 100
MIN_KEY_COUNT = 5  # fewer groups cannot fill the default folds
MAX_BOUNDARY_COUNT = 500  # filled rows that are compared with their neighbors
MAX_WINDOW_ROWS = 8
MAX_CLASS_COUNT = 50
MIN_Z_SCORE = 4  # of the rank-sum test; complete separation suffices where there are too few keys to reach it
MIN_SEPARATED_COUNT = 7  # keys; complete separation then has a chance of 1 in 1,700


def check_sparse_keys(
    table: Table, inputs: InputColumns, labels: Sequence[Label], groups: np.ndarray, span: Span | None
) -> None:
    """Raise if `groups` separate the rows of a key that is written only on its first row."""
    label_columns = {name for label in labels for name in label.columns}
    if labels and (name := find_sparse_key(table, inputs, labels[0], groups, label_columns)):
        message = (
            f'"{name}" is filled only on the first of several rows that are alike, so it may name a person or a site'
        )
        hint = (
            f"to keep those rows together, write column key = fill_down({format_spec_value(name)}), and "
            'group = "key" in `data`; if the rows are independent, write group = none'
        )
        raise make_error(message, span, hint)


def find_sparse_key(
    table: Table, inputs: InputColumns, goal: Label, groups: np.ndarray, excluded: Collection[str]
) -> str | None:
    """Return a column, other than those `excluded`, whose filled cells start runs of similar rows.

    `groups` has a code for each row of `table`. Runs that they already keep together are ignored.
    """
    distinct_counts = {}
    for name in table.columns[:MAX_SEARCHED_COLUMNS]:
        column = table.get_column(name)
        if name in excluded or column.deferred_error or isinstance(column.content, tuple):  # unread floats are no key
            continue
        is_filled = find_filled_rows(column)
        if not MIN_KEY_COUNT <= is_filled.sum() < len(table):
            continue
        cut_rows = np.flatnonzero(~is_filled[1:] & (np.diff(groups) != 0) & goal.is_present[1:])
        if not len(cut_rows):
            continue
        values = read_comparable_values(column, np.flatnonzero(is_filled)[:MAX_BOUNDARY_COUNT])[0]
        distinct_count = len(np.unique(values))
        if distinct_count < MIN_KEY_COUNT or (values % 1).any():
            continue
        other_inputs = {other: is_text for other, is_text in inputs.items() if other != name}
        first_rows = np.flatnonzero(is_filled[:-1] & ~is_filled[1:])
        # The second test clears a baseline measurement that some people lack: groups cut its runs only between people.
        if all(_are_alike(table, other_inputs, goal, is_filled, rows) for rows in (first_rows, cut_rows)):
            distinct_counts[name] = distinct_count
    # An entity's other attributes may be merged too, but they repeat more often than its key.
    return max(distinct_counts, key=distinct_counts.__getitem__, default=None)


def _are_alike(table: Table, inputs: InputColumns, goal: Label, is_filled: np.ndarray, upper_rows: np.ndarray) -> bool:
    """Return whether `upper_rows` are nearer to the next row than a blank row is to a filled one below it.

    Either `inputs` or `goal` may show it.
    """
    # Few long runs give few comparisons, so each side of a comparison is the mean of several rows.
    width = int(np.clip(np.median(np.diff(np.flatnonzero(is_filled))) // 4, 1, MAX_WINDOW_ROWS))
    within_starts = np.where(is_filled[upper_rows], upper_rows, upper_rows + 1 - width)
    within_starts = within_starts[:: 1 + len(within_starts) * width // MAX_BOUNDARY_COUNT]
    across_starts = np.flatnonzero(~is_filled[:-1] & is_filled[1:])[: MAX_BOUNDARY_COUNT // width] + 1 - width
    starts = np.concatenate([within_starts, across_starts])
    is_within = np.arange(len(starts)) < len(within_starts)
    rows = (starts[:, None] + np.arange(2 * width)).clip(0, len(is_filled) - 1).ravel()

    labels = goal.values[rows, :1]
    if goal.classes and goal.rule != "median":
        labels = np.where(np.isnan(labels), np.nan, labels == np.arange(min(len(goal.classes), MAX_CLASS_COUNT)))
    for points in (labels, combine_embeddings(embed_columns(table, inputs, rows), len(rows))):
        means = points.reshape(len(starts), 2, width, -1).mean(2)
        if _is_smaller(np.linalg.norm(means[:, 0] - means[:, 1], axis=1), is_within):
            return True
    return False


def _is_smaller(distances: np.ndarray, is_within: np.ndarray) -> bool:
    """Return whether the `distances` marked by `is_within` are significantly smaller than the others."""
    is_known = np.isfinite(distances)
    ranks = pd.Series(distances[is_known]).rank().to_numpy()
    within_ranks = ranks[is_within[is_known]]
    across_ranks = ranks[~is_within[is_known]]
    if not len(within_ranks) or not len(across_ranks):
        return False
    if len(within_ranks) >= MIN_SEPARATED_COUNT and within_ranks.max() < across_ranks.min():
        return len(across_ranks) >= MIN_SEPARATED_COUNT - 1
    standard_error = ranks.std() * np.sqrt(1 / len(within_ranks) + 1 / len(across_ranks))
    return bool(across_ranks.mean() - within_ranks.mean() > MIN_Z_SCORE * standard_error)
