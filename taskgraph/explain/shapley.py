"""Estimate Shapley values against a reference row, by sampling permutations.

The reference row is turned into the real one a column at a time, and each column is credited with the change that it
makes. That is averaged over random orders and their reverses. The values always sum to the whole difference, and are
exact unless three or more columns interact.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from taskgraph.data.randomness import create_rng
from taskgraph.explain.factors import Factor, list_column_factors, list_input_factors
from taskgraph.explain.row_sample import RowSample
from taskgraph.inference.ensemble import Ensemble
from taskgraph.models.encoder_nets import find_tuned_nets
from taskgraph.models.predictor import Predictions

PERMUTATION_COUNT = 25
ENCODER_PERMUTATION_COUNT = 5  # with a fine-tuned encoder, which predicts far more slowly
MAX_FACTORS = 1000  # the time is quadratic in the columns, so above this the widest inputs count as one factor each


def list_attributed_factors(ensemble: Ensemble) -> list[Factor]:
    """Return a factor for each column, merging the widest inputs while there are more than `MAX_FACTORS`."""
    factors = list_column_factors(ensemble.layouts)
    input_factors = list_input_factors(ensemble.plan, ensemble.layouts)
    for input_factor in sorted(input_factors, key=lambda factor: -len(factor.input_columns)):
        if len(factors) > MAX_FACTORS:
            merged = [factor.input_columns for factor in factors if factor.input_columns & input_factor.input_columns]
            factors = [factor for factor in factors if not factor.input_columns & input_factor.input_columns]
            factors.append(replace(input_factor, input_columns=frozenset().union(*merged)))
    return factors


def compute_shapley_values(
    sample: RowSample, reference_row: RowSample, factors: Sequence[Factor]
) -> tuple[Predictions, Predictions]:
    """Return the predictions for `reference_row`, and the Shapley values of `factors` for the rows of `sample`.

    Both are by task. The former have shape (row, label column, class), and the latter a leading axis of factors.
    """
    base_values: Predictions = {}
    attributions: Predictions = {}
    rows = np.arange(sample.row_count)
    # The reference values in every row, but with the units of `sample`.
    reference = sample.mix_with(
        reference_row.take(np.zeros_like(rows)), lambda _, columns: np.ones((sample.row_count, len(columns)), bool)
    )
    for permutation, (ensemble, weight) in enumerate(_assign_members(sample.ensemble, len(factors))):
        ranks = create_rng("order", permutation).permutation(len(factors))
        is_added = ranks < np.arange(len(factors) + 1)[:, None]  # (step, factor)
        coalitions = [
            {column for index in np.flatnonzero(mask).tolist() for column in factors[index].input_columns}
            for mask in (*is_added, *~is_added)
        ]
        steps = list(reference.predict_mixed(ensemble, rows, sample, [(columns, rows) for columns in coalitions]))
        for task in steps[0]:
            forward, backward = np.split(np.stack([predictions[task] for predictions in steps]), 2)
            changes = np.diff(forward, axis=0) - np.diff(backward, axis=0)
            attributions[task] = attributions.get(task, 0) + weight * changes[ranks] / 2
            base_values[task] = base_values.get(task, 0) + weight * forward[0]
    return base_values, attributions


def _assign_members(ensemble: Ensemble, factor_count: int) -> Iterator[tuple[Ensemble, float]]:
    """Yield the members of `ensemble` that evaluate each permutation, and their weight in the mean.

    The members are divided among the permutations, so a typical run costs no more than one permutation with them all.
    """
    for part in ensemble.homogeneous_ensembles:
        permutation_count = ENCODER_PERMUTATION_COUNT if find_tuned_nets(part.architecture.nets) else PERMUTATION_COUNT
        if factor_count <= 2:  # one order and its reverse are all the permutations
            permutation_count = 1
        members = part.members * math.ceil(permutation_count / len(part.members))
        for permutation in range(permutation_count):
            subset = members[permutation::permutation_count]
            weight = len(subset) / len(members) * len(part.members) / len(ensemble.members)
            yield replace(part, members=subset), weight
