"""Excludes the inputs that leak a label, and suggests columns as intermediate tasks."""

from collections.abc import Mapping, Sequence

import numpy as np

from taskgraph.data.detection.dependence import ComparableColumn, compute_dependence
from taskgraph.data.detection.label_proxies import find_label_proxies
from taskgraph.data.randomness import create_rng
from taskgraph.scaffold.inferred_schema import InferredSchema, read_comparable_column
from taskgraph.tables.table import Table

SAMPLE_SIZE = 5000  # rows
# Thresholds of `compute_dependence`, which is 1 for an exact function.
LEAKAGE_THRESHOLD = 0.9  # of a discrete goal on a column
DERIVATION_THRESHOLD = 0.95  # of a column on a discrete label, or on a column that leaks
RECODING_THRESHOLD = 0.99  # of the goal on a column that only recodes it, and is no intermediate task
MIN_Z_SCORE = 3  # standard errors of the dependence of the goal on a suggested task
MAX_DISCRETE_VALUES = 30  # distinct values; a numeric column with more is continuous
MAX_SUGGESTIONS = 5


def exclude_leaking_inputs(table: Table, labels: Sequence[str], groups: np.ndarray, schema: InferredSchema) -> None:
    """Move the proxies of `labels`, and the columns that only a user can vouch for, out of the inputs of `schema`.

    Those are the columns that determine a discrete goal, and what follows from them or from a discrete label. Also
    record the columns that could be intermediate tasks. `groups` has a code for each row.
    """
    goal = labels[0]
    rows = create_rng("survey").permutation(len(table))
    rows = rows[np.isfinite(read_comparable_column(table, goal, rows).values)][:SAMPLE_SIZE]
    groups = groups[rows]
    columns = _read_sample(table, labels, rows, schema)
    scores = {
        name: compute_dependence(column, columns[goal], groups)
        for name, column in columns.items()
        if name not in labels
    }
    ranked = sorted(scores, key=lambda name: -scores[name])
    determinants = [name for name in ranked if scores[name] >= LEAKAGE_THRESHOLD and _is_discrete(columns[goal])]

    reasons = dict.fromkeys(determinants, f'enough to tell "{goal}"')
    for name, label in find_label_proxies(table, list(schema.inputs), labels).items():
        reasons.setdefault(name, f'derived from "{label}"')
    sources = [label for label in labels if _is_discrete(columns[label])]
    sources += [name for name in determinants[:MAX_SUGGESTIONS] if _has_few_values(columns[name])]
    for source in sources:
        for name in scores:
            may_be_derived = source in labels or columns[name].distinct_count <= columns[source].distinct_count
            if name in reasons or not may_be_derived:
                continue
            if compute_dependence(columns[source], columns[name], groups) >= DERIVATION_THRESHOLD:
                reasons[name] = f'derived from "{source}"'
    for name in reasons:
        del schema.inputs[name]
    schema.excluded |= reasons
    schema.leaking_columns = list(reasons)

    min_score = MIN_Z_SCORE / np.sqrt(max(len(rows), 1))
    candidates = [name for name in ranked if scores[name] > min_score and _has_few_values(columns[name])]
    schema.suggested_tasks = [
        name
        for name in candidates
        if name in schema.inputs or (name in determinants and scores[name] < RECODING_THRESHOLD)
    ][:MAX_SUGGESTIONS]


def _read_sample(
    table: Table, labels: Sequence[str], rows: np.ndarray, schema: InferredSchema
) -> Mapping[str, ComparableColumn]:
    """Return `rows` of `labels` and of the numeric and categorical inputs of `schema`."""
    numeric_names = [name for name, kind in schema.inputs.items() if kind == "numbers"]
    categorical_names = [name for name, kind in schema.inputs.items() if kind == "categories"]
    matrix = table.read_numbers(numeric_names, None)[rows]  # in one call, since a wide Parquet file is slow to open
    columns = {name: ComparableColumn(values, True) for name, values in zip(numeric_names, matrix.T, strict=True)}
    return columns | {name: read_comparable_column(table, name, rows) for name in (*labels, *categorical_names)}


def _has_few_values(column: ComparableColumn) -> bool:
    return column.distinct_count <= MAX_DISCRETE_VALUES


def _is_discrete(column: ComparableColumn) -> bool:
    return not column.is_ordered or _has_few_values(column)
