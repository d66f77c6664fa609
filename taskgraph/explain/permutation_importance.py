"""Permutation importance: the skill that a task loses on test rows when one factor is perturbed.

An input, a column or an upstream task is shuffled among the rows, as by Breiman (2001), "Random Forests". A word is
removed from the texts.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from taskgraph.data.randomness import create_rng
from taskgraph.explain.factors import (
    DONOR_MARK,
    Dependencies,
    Factor,
    InputColumn,
    build_permuted_feed_ensemble,
    list_column_factors,
    list_input_factors,
    select_permuted_feed_predictions,
)
from taskgraph.explain.importance_accumulator import ImportanceAccumulator, Perturbation, Sums
from taskgraph.explain.row_sample import RowSample, split_predictions
from taskgraph.explain.word_selection import select_words
from taskgraph.inference.ensemble import Ensemble
from taskgraph.storage.results import Importance, VariantResult
from taskgraph.tables.categories import factorize_values

MAX_SHUFFLE_COUNT = 8  # permutations of each factor, if the budget allows
MIN_GROUP_COUNT = 3  # a fold with fewer groups draws its donor rows from all the test rows
WORD_ROW_FRACTION = 0.1  # the assumed fraction of the rows that contain a given word
MAX_BATCH_VALUES = 1 << 18  # predicted values whose losses are computed at once
TASK_BATCH_SIZE = 8  # upstream tasks that are permuted in one forward pass


class ImportanceBudget(NamedTuple):
    """Limits on the cost of measuring importance."""

    predictions: float  # the approximate number of rows to predict, counting each model
    min_rows: int  # test rows to use, even if that exceeds `predictions`
    words: int  # the number of words to measure
    word_rows: float  # the maximum number of rows, or whole units, that one word is removed from, since that is slow
    every_column: bool  # whether to measure each column, even if that exceeds `predictions`


def measure_importance(
    result: VariantResult,
    all_rows: RowSample,
    ensembles: Mapping[str, Ensemble],
    budget: ImportanceBudget,
    progress: Callable[[float], None] = lambda fraction: None,
    map_folds: Callable[..., Iterable[Sums]] = map,
) -> list[Importance]:
    """Measure the importance of each factor for each task, on as many test rows of `result` as `budget` allows.

    `all_rows` is the run's whole table, and `ensembles` holds the models of one seed, by fold. `progress` receives
    each completed fraction of the work, and `map_folds` may be a parallel `map`.
    """
    layouts = all_rows.ensemble.layouts
    dependencies = Dependencies(ensembles.values())
    factors = [*list_input_factors(result.plan, layouts), *dependencies.task_factors]
    column_factors = list_column_factors(layouts)
    if budget.every_column or len(column_factors) * min(budget.min_rows, len(result.rows)) <= budget.predictions:
        factors += column_factors
    word_count = budget.words if all_rows.texts else 0
    distinct_count = len({factor.input_columns or factor for factor in factors})
    predictions_per_row = 1 + distinct_count + word_count * WORD_ROW_FRACTION
    affordable_rows = budget.predictions / predictions_per_row
    indices = _sample_test_rows(result, all_rows.unit_codes[result.rows], max(budget.min_rows, affordable_rows))
    if not len(indices):
        return []
    repeat_count = max(1, int(affordable_rows / len(indices)))
    member_count = min(repeat_count, *(len(ensemble.members) for ensemble in ensembles.values()))
    shuffle_count = min(MAX_SHUFFLE_COUNT, repeat_count // member_count)

    sample = all_rows.take(result.rows[indices])
    rows_by_word = select_words(sample, result, indices, dependencies, word_count)

    def measure_fold(fold: str) -> Sums:
        rows = np.flatnonzero(result.folds[indices] == fold)
        accumulator = ImportanceAccumulator(result, indices)
        ensemble = replace(ensembles[fold], members=ensembles[fold].members[:member_count])
        pool = rows if len(np.unique(result.groups[indices[rows]])) >= MIN_GROUP_COUNT else np.arange(len(indices))
        donors = [
            _draw_donors(rows, pool, sample.unit_codes, create_rng(fold, shuffle, "importance"))
            for shuffle in range(shuffle_count)
        ]
        original = sample.take(rows).predict(ensemble)
        perturbations = chain(
            _permute_columns(sample, ensemble, rows, donors, [factor for factor in factors if factor.input_columns]),
            _permute_tasks(sample, ensemble, rows, donors, [factor for factor in factors if not factor.input_columns]),
            _remove_words(sample, ensemble, rows, rows_by_word, budget.word_rows * len(rows) / len(indices)),
        )
        value_count = len(rows) * sum(values[0].size for values in original.values())
        for batch in batched(perturbations, 1 + MAX_BATCH_VALUES // value_count, strict=False):
            for task, values in original.items():
                relevant = [perturbation for perturbation in batch if dependencies.reaches(perturbation.factor, task)]
                if relevant:
                    perturbed_rows = np.concatenate([perturbation.rows for perturbation in relevant])
                    accumulator.add(task, relevant, values[np.searchsorted(rows, perturbed_rows)])
            completed = sum(min(perturbation.weight, 1) for perturbation in batch)
            progress(completed * len(rows) / len(indices) / (len(factors) + len(rows_by_word)))
        return accumulator.sums

    total = ImportanceAccumulator(result, indices)
    for sums in map_folds(measure_fold, [fold for fold in ensembles if fold in result.folds[indices]]):
        total.merge(sums)
    return total.compute_importance()


def _sample_test_rows(result: VariantResult, unit_codes: np.ndarray, row_count: float) -> np.ndarray:
    """Return the indices of about `row_count` labeled test rows, in whole units, preferring goal labels."""
    is_labeled = {name: ~np.isnan(task.targets).all(1) for name, task in result.tasks.items()}
    codes = factorize_values(unit_codes)
    has_goal_label = np.bincount(codes, np.any([is_labeled[goal] for goal in result.plan.goals], 0)) > 0
    has_label = np.bincount(codes, np.any(list(is_labeled.values()), 0)) > 0
    order = np.lexsort([create_rng("importance").random(len(has_label)), ~has_goal_label])
    order = order[has_label[order]]
    unit_count = 1 + np.searchsorted(np.bincount(codes)[order].cumsum(), row_count)
    return np.flatnonzero(np.isin(codes, order[:unit_count]))


def _draw_donors(rows: np.ndarray, pool: np.ndarray, unit_codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return for each of `rows` a random row of `pool` whose values it receives.

    All rows of a unit receive rows of one other unit, so that pooled values keep their variance.
    """
    shuffled = rng.permutation(pool)
    codes = pd.factorize(unit_codes[shuffled])[0]
    order = np.argsort(codes, kind="stable")
    grouped_rows = shuffled[order]
    units = codes[order]
    sizes = np.bincount(codes)
    starts = sizes.cumsum() - sizes
    offsets = np.arange(len(units)) - starts[units]
    donors = np.zeros(len(unit_codes), int)
    donors[grouped_rows] = grouped_rows[starts[units - 1] + offsets % sizes[units - 1]]  # from the previous unit
    return donors[rows]


def _permute_columns(
    sample: RowSample, ensemble: Ensemble, rows: np.ndarray, donors: Sequence[np.ndarray], factors: Sequence[Factor]
) -> Iterator[Perturbation]:
    """Yield a perturbation of `rows` for each input or column in `factors`, and each permutation in `donors`."""
    equivalents: dict[frozenset[InputColumn], list[Factor]] = {}  # such as an input and its only column
    for factor in factors:
        equivalents.setdefault(factor.input_columns, []).append(factor)
    trials = [(columns, donor_rows) for columns in equivalents for donor_rows in donors]
    for (columns, _), predictions in zip(trials, sample.predict_mixed(ensemble, rows, sample, trials), strict=True):
        for factor in equivalents[columns]:
            yield Perturbation(factor, rows, predictions, 1 / len(donors))


def _permute_tasks(
    sample: RowSample, ensemble: Ensemble, rows: np.ndarray, donors: Sequence[np.ndarray], factors: Sequence[Factor]
) -> Iterator[Perturbation]:
    """Yield a perturbation of `rows` for each upstream task in `factors`, and each permutation in `donors`."""
    if not factors:
        return
    copies = sample.concatenate_copies([rows] * len(donors))
    donor_blocks = {key + DONOR_MARK: blocks for key, blocks in sample.concatenate_copies(donors).blocks.items()}
    copies = replace(copies, blocks={**copies.blocks, **donor_blocks})
    for batch in batched(factors, TASK_BATCH_SIZE, strict=False):
        all_predictions = copies.predict(build_permuted_feed_ensemble(ensemble, [factor.name for factor in batch]))
        for predictions in split_predictions(all_predictions, [len(rows)] * len(donors)):
            for factor in batch:
                selected = select_permuted_feed_predictions(predictions, factor.name)
                yield Perturbation(factor, rows, selected, 1 / len(donors))


def _remove_words(
    sample: RowSample,
    ensemble: Ensemble,
    rows: np.ndarray,
    rows_by_word: Mapping[Factor, np.ndarray],
    max_unit_count: float,
) -> Iterator[Perturbation]:
    """Yield a perturbation for each word, removed from up to `max_unit_count` random units of `rows` that have it."""
    unit_codes = sample.unit_codes
    trials = []
    weights = []
    for factor, word_rows in rows_by_word.items():
        units = np.intersect1d(unit_codes[rows], unit_codes[word_rows])
        if len(units):
            unit_count = math.ceil(min(max_unit_count, len(units)))
            drawn_units = create_rng(factor.name, factor.word, "importance").choice(units, unit_count, replace=False)
            trials.append((factor, rows[np.isin(unit_codes[rows], drawn_units)]))
            weights.append(len(units) / unit_count)
    for trial, predictions, weight in zip(trials, sample.predict_without(ensemble, trials), weights, strict=True):
        yield Perturbation(*trial, predictions, weight)
