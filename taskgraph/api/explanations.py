"""Explain a saved run: importance on its test rows, and the attributions of new rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from taskgraph.data.row_weights import drop_zero_weight_rows
from taskgraph.diagnostics import Diagnostic, SpecError, format_list, make_error, suggest_name
from taskgraph.explain.permutation_importance import ImportanceBudget, measure_importance
from taskgraph.explain.row_explainer import RowExplainer
from taskgraph.explain.row_sample import RowSample, merge_readers
from taskgraph.features.replay import require_columns
from taskgraph.graph.plan import Plan, Spec
from taskgraph.inference.ensemble import Ensemble
from taskgraph.inference.input_rows import OpenedRows
from taskgraph.inference.prediction_files import SEPARATORS, write_table
from taskgraph.inference.table_prediction import Warn, iter_input_tables, predict_parts
from taskgraph.models.encoder_nets import find_tuned_nets
from taskgraph.report.importance_section import build_importance_table
from taskgraph.report.table_formats import ResultTable
from taskgraph.runtime.progress import scale_progress
from taskgraph.storage.overwriting import OutputFiles
from taskgraph.storage.results import Importance, Results, VariantResult
from taskgraph.storage.table_origin import resolve_saved_plan
from taskgraph.tables.loader import load_table

DEFAULT_BUDGET = ImportanceBudget(predictions=500_000, min_rows=500, words=60, word_rows=math.inf, every_column=True)
ENCODER_BUDGET = DEFAULT_BUDGET._replace(predictions=5_000, words=30)  # an encoder predicts far more slowly
VERIFIED_ROW_COUNT = 200  # test rows of each fold that are predicted again, to verify the table
# The allowed mean difference, in standard deviations of the predictions. Encoders round differently on each device.
PREDICTION_TOLERANCE = 0.02
OUTPUT_SUFFIXES = (*SEPARATORS, ".parquet")
OUTPUT_KIND = "explanations"
Progress = Callable[[float], None]


class NewRows(NamedTuple):
    """The rows to explain, with the options under which they are read."""

    rows: OpenedRows
    joins: Mapping[str, Path]  # new files for the spec's joins, by the name in the spec
    accepted_columns: Sequence[str]  # exempt from drift checks
    max_row_count: int | None = None  # None explains all rows


def compute_importance(
    run_directory: Path,
    results: Results,
    load_ensemble: Callable[[str | None], Ensemble],
    data: pd.DataFrame | Path | None,
    tasks: Sequence[str],
    warn: Warn,
    progress: Progress,
) -> ResultTable:
    """Measure permutation importance for `tasks` on the test rows of one variant of a run.

    `load_ensemble` returns that variant's models of the first seed, for one fold or, given None, for all.
    `data` is the training table, or None to read it from its saved path. If that fails, the report's rougher estimate
    is returned, with a warning through `warn`.
    """
    ensemble = load_ensemble(None)
    result = results.variants[ensemble.plan.name]
    _check_tasks(result.plan, tasks)
    if not len(result.rows):
        hint = "train with another `split`; or, for single rows, write: taskgraph explain RUN TABLE"
        raise make_error(f"importance is measured on test rows, and `{result.plan.name}` has none", hint=hint)
    warn(ensemble.check_code())
    ensembles = {fold: load_ensemble(fold) for fold in dict.fromkeys(result.folds)}
    frame, path = (data, None) if isinstance(data, pd.DataFrame) else (None, data)
    try:
        plan = resolve_saved_plan(run_directory, results.spec, result.plan.name, path)
        importance = _measure_on_test_rows(result, results.spec, plan, frame, ensembles, progress)
        result = replace(result, importance=importance)
    except SpecError as error:
        if data is not None:
            raise
        cause = error.diagnostics[0].message
        hint = "name the training table with --data FILE (in Python, data=...)"
        if not result.importance:
            raise make_error(f"the run's test rows cannot be read again: {cause}", hint=hint) from None
        message = f"this is the report's rougher estimate, since the test rows cannot be read again: {cause}"
        warn([Diagnostic(message, hint=hint, severity="warning")])
    return build_importance_table(result, tasks)


def _check_tasks(plan: Plan, tasks: Sequence[str]) -> None:
    for task in tasks:
        if task not in plan.tasks:
            raise make_error(f"`{plan.name}` has no task `{task}`", hint=suggest_name(task, plan.tasks))


def _measure_on_test_rows(
    result: VariantResult,
    spec: Spec,
    plan: Plan,
    frame: pd.DataFrame | None,
    ensembles: Mapping[str, Ensemble],
    progress: Progress,
) -> list[Importance]:
    """Read the training table again, verify it against `result`, and measure importance on its test rows.

    `plan` has the files' current paths, and `ensembles` holds the first seed's models by fold.
    """
    reader = merge_readers(list(ensembles.values()))
    text_columns = [column for column, is_text in reader.required_columns.items() if is_text]
    table = load_table(plan.data, text_columns, frame)
    hint = "give the table as it was in training; to explain other rows, write: taskgraph explain RUN TABLE"
    mismatch_error = make_error(f"{table.name} is not the table that the run was tested on", hint=hint)
    require_columns(table, reader.required_columns, hint)
    drop_zero_weight_rows(table, plan.data.options, spec)
    id_column = plan.data.options.id
    ids = table.read_keys(table.resolve_name(id_column, None)).to_numpy(object) if id_column else table.row_numbers
    if len(ids) <= result.rows.max() or not np.array_equal(ids[result.rows], result.ids):
        raise mismatch_error
    table.is_used_row = np.isin(np.arange(len(table)), result.rows)  # so that an encoder skips the other rows
    sample = RowSample.read(reader, table)
    if not all(_reproduces_predictions(result, sample, fold, ensemble) for fold, ensemble in ensembles.items()):
        raise mismatch_error
    has_encoder = any(find_tuned_nets(ensemble.architecture.nets) for ensemble in ensembles.values())
    return measure_importance(result, sample, ensembles, ENCODER_BUDGET if has_encoder else DEFAULT_BUDGET, progress)


def _reproduces_predictions(result: VariantResult, sample: RowSample, fold: str, ensemble: Ensemble) -> bool:
    """Return whether `ensemble` predicts some test rows of `fold` in `sample` as `result` recorded them."""
    units = sample.unit_codes[result.rows]
    is_in_fold = result.folds == fold
    stride = 1 + is_in_fold.sum() // VERIFIED_ROW_COUNT
    indices = np.flatnonzero(np.isin(units, units[is_in_fold][::stride]))
    for task, predictions in sample.take(result.rows[indices]).predict(ensemble).items():
        saved_predictions = result.tasks[task].predicted[0]
        tolerance = PREDICTION_TOLERANCE * saved_predictions.std(0).mean() + 1e-5 * np.abs(saved_predictions).max()
        if np.abs(predictions - saved_predictions[indices]).mean() > tolerance:
            return False
    return True


def explain_rows(
    results: Results, ensemble: Ensemble, new_rows: NewRows, tasks: Sequence[str], warn: Warn, progress: Progress
) -> tuple[int, Iterator[pa.Table]]:
    """Return the total number of `new_rows`, and an iterator over their explanations for `tasks` by `ensemble`.

    The rows are first checked as `predict` checks them. With no `tasks`, all are explained, the goals first.
    """
    outputs = ensemble.architecture.outputs
    _check_tasks(ensemble.plan, tasks)
    warn(ensemble.check_code())
    intermediate_tasks = ensemble.architecture.list_intermediate_tasks(outputs)
    label_columns = [column for task in intermediate_tasks for column in outputs[task].columns]
    rows = new_rows.rows
    tables = list(iter_input_tables(ensemble, rows.source, label_columns, new_rows.joins, rows.base_directory))
    predictions = predict_parts(ensemble, tables, (), new_rows.accepted_columns, warn)
    ids_by_table = [part["id"].combine_chunks() for part in predictions]
    positive_classes = {name: task.positive for name, task in results.variants[ensemble.plan.name].tasks.items()}
    total_row_count = sum(map(len, tables))
    explained_row_count = min(total_row_count, new_rows.max_row_count or total_row_count)
    tasks = list(dict.fromkeys(tasks or [*ensemble.plan.goals, *outputs]))

    def iter_explanations() -> Iterator[pa.Table]:
        remaining_count = explained_row_count
        for table, ids in zip(tables, ids_by_table, strict=True):
            row_count = min(remaining_count, len(table))
            if row_count:
                table_progress = scale_progress(progress, row_count / explained_row_count)
                explainer = RowExplainer(ensemble, table, positive_classes)
                yield from explainer.iter_tables(row_count, ids, tasks, table_progress)
            remaining_count -= row_count

    return total_row_count, iter_explanations()


def check_output(path: Path) -> None:
    """Raise `SpecError` if `path` has an unsupported suffix, or is a file that must not be replaced."""
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        hint = f"end it with {format_list(OUTPUT_SUFFIXES)}"
        raise make_error(f"cannot tell a format from the name {path.name}", hint=hint)
    OutputFiles([path], OUTPUT_KIND).check_replaceable()


def write_output(parts: Iterator[pa.Table], path: Path) -> None:
    """Write the explanations in `parts` to `path` atomically."""
    with OutputFiles([path], OUTPUT_KIND).replace() as (temporary_path,), temporary_path.open("wb") as file:
        write_table(parts, file, path.suffix.lower())
