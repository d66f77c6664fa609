"""Explain new rows, as a table with one record for each row, task and factor."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from taskgraph.explain.factors import Dependencies, Factor, list_column_factors
from taskgraph.explain.reference_row import build_reference_row
from taskgraph.explain.row_sample import RowSample
from taskgraph.explain.shapley import compute_shapley_values, list_attributed_factors
from taskgraph.features.replay import list_required_columns
from taskgraph.graph.levels import get_level
from taskgraph.inference.ensemble import Ensemble
from taskgraph.inference.row_filter import find_answering_rows
from taskgraph.models.predictor import Predictions
from taskgraph.tables.table import Table

BATCH_SIZE = 256  # rows that are explained at once
MAX_WORD_COUNT = 300  # only the most frequent words of a text are explained
MAX_CLASS_COUNT = 12  # of an intermediate task, if each class is to be tried
NUMERIC_COLUMNS = "prediction", "typical_prediction", "effect"
COLUMNS = "id", "task", "class", "prediction", "typical_prediction", "kind", "name", "value", "typical_value", "effect"


class Effect(NamedTuple):
    """The change that `factor` makes to the predictions of `rows`."""

    factor: Factor
    kind: str  # that of `factor`; for a task, `label` if it passes on the true label, and `if` for a hypothetical one
    rows: np.ndarray
    values: Sequence[str]  # the factor's value in each row, as text
    changes: Predictions


class RowExplainer:
    """Explains the predictions of `ensemble` for the rows of `table`.

    For classification, it explains the probability of the task's class in `positive_classes`, or else of the most
    probable class.
    """

    def __init__(self, ensemble: Ensemble, table: Table, positive_classes: Mapping[str, int | None]) -> None:
        outputs = ensemble.architecture.outputs
        self._ensemble = ensemble
        self._positive_classes = positive_classes
        self._dependencies = Dependencies([ensemble])
        self._sample = RowSample.read(ensemble, table)
        self._factors = list_attributed_factors(ensemble)
        self._reference_row, self._reference_texts = build_reference_row(self._sample)
        self._intermediates = {task: outputs[task] for task in ensemble.architecture.list_intermediate_tasks(outputs)}
        label_columns = [name for output in self._intermediates.values() for name in output.columns if name in table]
        self._cell_texts = {
            name: np.array(table.read_texts(name), object)
            for name in [*list_required_columns(ensemble.layouts), *label_columns]
        }
        self._predictions_if_given = {
            task: ensemble.predict(table, self._sample.blocks, [task])
            for task, output in self._intermediates.items()
            if set(output.columns) <= set(label_columns)
        }
        self._answering_rows: dict[str, np.ndarray] = {}
        reader = ensemble.read_units(table) if ensemble.row_filter else None
        if reader:
            levels = {task: get_level(ensemble.plan.tasks[task]) for task in outputs}
            self._answering_rows = {task: find_answering_rows(reader, level) for task, level in levels.items()}

    def iter_tables(
        self, row_count: int, ids: pa.Array, tasks: Sequence[str], progress: Callable[[float], None]
    ) -> Iterator[pa.Table]:
        """Yield the explanations of `tasks` for the first `row_count` rows, in batches of whole units."""
        units = pd.factorize(self._sample.unit_codes)[0]
        sizes = np.bincount(units)[: units[:row_count].max() + 1]
        types = [pa.float64() if name in NUMERIC_COLUMNS else pa.string() for name in COLUMNS[1:]]
        batch_by_unit = (sizes.cumsum() - sizes) // BATCH_SIZE
        for batch in np.unique(batch_by_unit):
            rows = np.flatnonzero(np.isin(units, np.flatnonzero(batch_by_unit == batch)))
            records = list(self._iter_records(rows, int(np.searchsorted(rows, row_count)), tasks))
            indices, *columns = list(zip(*records, strict=True)) or [()] * len(COLUMNS)
            arrays = [ids.take(np.array(indices, np.int64)), *map(pa.array, columns, types, strict=True)]
            yield pa.table(arrays, COLUMNS)
            progress(len(rows) / sizes.sum())

    def _iter_records(self, rows: np.ndarray, row_count: int, tasks: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """Yield the records of the first `row_count` of `rows`, with the row's index in place of its id."""
        sample = self._sample.take(rows)
        predictions = sample.predict(self._ensemble)
        reference_predictions, attributions = compute_shapley_values(sample, self._reference_row, self._factors)
        all_effects = chain(
            self._iter_column_effects(rows, attributions),
            self._iter_word_effects(sample, predictions),
            self._iter_task_effects(sample, rows, predictions),
        )
        effects_by_row = defaultdict(list)
        for effect in all_effects:
            for index, row in enumerate(effect.rows):
                effects_by_row[row].append((effect, index))

        for row, task in product(range(row_count), tasks):
            if self._answering_rows and self._answering_rows[task][rows[row]] != rows[row]:
                continue  # `where` excluded the row, so it does not affect its unit's prediction
            output = self._ensemble.architecture.outputs[task]
            positive = self._positive_classes.get(task)
            effects = [pair for pair in effects_by_row[row] if self._dependencies.reaches(pair[0].factor, task)]
            for column, label in enumerate(output.columns):
                class_index = int(predictions[task][row, column].argmax()) if positive is None else positive
                shared_fields = (
                    rows[row],
                    f"{task}[{label}]" if len(output.columns) > 1 else task,
                    output.classes[class_index] if output.classes else "",
                    predictions[task][row, column, class_index],
                    reference_predictions[task][row, column, class_index],
                )
                effect_fields = [
                    self._get_effect_fields(effect, index, effect.changes[task][index, column, class_index])
                    for effect, index in effects
                ]
                for fields in sorted(effect_fields, key=_get_sort_key):
                    yield *shared_fields, *fields

    def _get_effect_fields(self, effect: Effect, index: int, change: float) -> tuple[str, str, str, str, float]:
        reference_text = self._reference_texts.get(effect.factor.name, "") if effect.kind == "column" else ""
        return effect.kind, effect.factor.name, effect.values[index], reference_text, change

    def _iter_column_effects(self, rows: np.ndarray, attributions: Predictions) -> Iterator[Effect]:
        """Yield the Shapley values in `attributions` as one effect for each factor."""
        for index, factor in enumerate(self._factors):
            texts = self._cell_texts[factor.name][rows].tolist() if factor.kind == "column" else [""] * len(rows)
            changes = {task: values[index] for task, values in attributions.items()}
            yield Effect(factor, factor.kind, np.arange(len(rows)), texts, changes)

    def _iter_word_effects(self, sample: RowSample, predictions: Predictions) -> Iterator[Effect]:
        """Yield for each word of each unit the difference between `predictions` and those without the word."""
        input_columns = {factor.name: factor.input_columns for factor in list_column_factors(self._ensemble.layouts)}
        trials = []
        for rows in map(np.asarray, pd.Series(sample.unit_codes).groupby(sample.unit_codes).indices.values()):
            for column, texts in sample.tokenized_texts.items():
                counts = Counter(word for row in rows for word in texts[row].words).most_common(MAX_WORD_COUNT)
                trials += [(Factor("word", column, word, input_columns[column]), rows) for word, _ in counts]
        for (factor, rows), perturbed in zip(trials, sample.predict_without(self._ensemble, trials), strict=True):
            changes = {task: predictions[task][rows] - perturbed[task] for task in predictions}
            yield Effect(factor, "word", rows, [factor.word] * len(rows), changes)

    def _iter_task_effects(self, sample: RowSample, rows: np.ndarray, predictions: Predictions) -> Iterator[Effect]:
        """Yield the effect of each intermediate task passing on its true label, if known, and hypothetical labels."""
        for task, output in self._intermediates.items():
            factor = Factor("task", task)
            if task in self._predictions_if_given:
                labels = np.stack([self._cell_texts[column][rows] for column in output.columns], 1)
                labeled = np.flatnonzero((labels != "").any(1))
                changes = {
                    name: values[rows[labeled]] - predictions[name][labeled]
                    for name, values in self._predictions_if_given[task].items()
                }
                yield Effect(factor, "label", labeled, list(map(", ".join, labels[labeled])), changes)
            for texts in self._list_hypothetical_labels(task, predictions[task]):
                perturbed = sample.predict(self._ensemble, {task: np.array(texts, object)})
                changes = {name: perturbed[name] - predictions[name] for name in predictions}
                yield Effect(factor, "if", np.arange(len(rows)), texts, changes)

    def _list_hypothetical_labels(self, task: str, predictions: np.ndarray) -> list[list[str]]:
        """Return the label columns to try for `task`: each class, or `predictions` ± one standard deviation."""
        output = self._intermediates[task]
        if len(output.columns) > 1 or len(output.classes) > MAX_CLASS_COUNT:
            return []
        if output.classes:
            return [[name] * len(predictions) for name in output.classes]
        deviation = np.mean([member.labels[task]["scales"][1, 0] for member in self._ensemble.members])
        decimals = max(0, 2 - int(np.floor(np.log10(deviation))))
        return [[f"{value + sign * deviation:z.{decimals}f}" for value in predictions[:, 0, 0]] for sign in (-1, 1)]


def _get_sort_key(fields: tuple[str, str, str, str, float]) -> tuple[int, float]:
    """Order columns before words, each by descending effect size. Task effects come last, in their original order."""
    kind, *_, change = fields
    if kind in ("label", "if"):
        return 2, 0
    return 1 if kind == "word" else 0, -abs(change)
