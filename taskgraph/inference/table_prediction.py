"""Read a new table and predict it, one part at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import pandas as pd
import pyarrow as pa

from taskgraph.diagnostics import Diagnostic, Span, SpecError, format_list, make_error, suggest_name
from taskgraph.features.blocks import Block
from taskgraph.features.replay import require_columns
from taskgraph.graph.levels import get_level
from taskgraph.graph.options.data_options import NoSplit
from taskgraph.graph.plan import DataSpec, Join
from taskgraph.inference.drift import DriftDetector
from taskgraph.inference.ensemble import Ensemble
from taskgraph.inference.input_rows import InputRows, open_rows
from taskgraph.inference.prediction_files import build_prediction_columns
from taskgraph.inference.row_filter import find_answering_rows
from taskgraph.tables.file_access import find_files, split_archive_path
from taskgraph.tables.file_sets import FILE_COLUMN
from taskgraph.tables.loader import load_table
from taskgraph.tables.parts import iter_table_parts
from taskgraph.tables.reshape import resolve_source_names, with_known_labels
from taskgraph.tables.table import Table

Warn = Callable[[Iterable[Diagnostic]], None]


def predict_table(
    ensemble: Ensemble,
    source: InputRows,
    given: Sequence[str],
    joins: Mapping[str, Path],
    accepted_columns: Sequence[str],
    warn: Warn,
) -> Iterator[pa.Table]:
    """Yield the predictions of `ensemble` for each part of `source`, with the true labels of the `given` tasks.

    `joins` has new files for the spec's joins, by the name of the old. `accepted_columns` are exempt from drift checks.
    """
    check_given(ensemble, given)
    with open_rows(source) as (rows, base_directory):
        tables = iter_input_tables(ensemble, rows, _list_label_columns(ensemble, given), joins, base_directory)
        yield from predict_parts(ensemble, tables, given, accepted_columns, warn)


def predict_parts(
    ensemble: Ensemble, tables: Iterable[Table], given: Sequence[str], accepted_columns: Sequence[str], warn: Warn
) -> Iterator[pa.Table]:
    """Yield the ids and predictions for each of `tables`, which are checked for drift together.

    The last part is held back until that check passes, so that a short table that fails it produces no output.
    """
    id_column = ensemble.plan.data.options.id
    label_columns = _list_label_columns(ensemble, given)
    drift_detector = DriftDetector(ensemble, accepted_columns)
    warning_count = 0
    pending: list[pa.Table] = []
    for table in tables:
        yield from pending
        hint = "`given` feeds a task's true label to the next task; blank cells are predicted"
        require_columns(table, label_columns, hint)
        warn(table.warnings[warning_count:])  # only the reader's: sources' warnings mean nothing for a few rows
        ids = pa.array(table.read_keys(id_column) if id_column and id_column in table else table.row_numbers)
        blocks = ensemble.read_blocks(table)
        drift_detector.add(table, blocks)
        pending = [pa.table({"id": ids} | _predict_columns(ensemble, table, blocks, given))]
        warning_count = len(table.warnings)
    warn(drift_detector.check())
    yield from pending


def _predict_columns(
    ensemble: Ensemble, table: Table, blocks: Mapping[str, Sequence[Block]], given: Sequence[str]
) -> dict[str, pa.Array]:
    """Return the output columns of every task for `table`, whose features are `blocks`."""
    columns: dict[str, pa.Array] = {}
    reader = ensemble.read_units(table)
    for task, predictions in ensemble.predict(table, blocks, given, reader).items():
        output = ensemble.architecture.outputs[task]
        decision = ensemble.get_decision_rule(task)
        if reader and output.structure:
            sequences = output.structure.build_sequences(reader.units)
            decision = decision.from_sequences(sequences, output.classes, predictions)
        task_columns = build_prediction_columns(task, output.columns, output.classes, predictions, decision)
        if reader and ensemble.row_filter:
            rows = find_answering_rows(reader, get_level(ensemble.plan.tasks[task]))
            task_columns = {name: values.take(rows) for name, values in task_columns.items()}
        columns |= task_columns
    return columns


def iter_input_tables(
    ensemble: Ensemble,
    source: Path | pd.DataFrame,
    label_columns: Sequence[str],
    joins: Mapping[str, Path],
    base_directory: Path | None = None,
) -> Iterator[Table]:
    """Yield the parts of `source`, each with all the columns that `ensemble` reads.

    Files are joined only if columns are missing or `joins` names some. Joined files and media are relative to
    `base_directory`, which defaults to the table's directory.
    """
    training_data = ensemble.plan.data
    required_columns = ensemble.required_columns
    id_columns = [training_data.options.id] if training_data.options.id else []
    filter_columns = [ensemble.row_filter.column] if ensemble.row_filter else []
    text_columns = [column for column, is_text in required_columns.items() if is_text]
    text_columns += [*label_columns, *id_columns, *filter_columns]
    all_columns = [*required_columns, *filter_columns, *label_columns]

    file, frame = (source, None) if isinstance(source, Path) else (Path("table"), source)
    outer_file = split_archive_path(file)[0]
    if frame is None and not (outer_file.is_file() or "*" in str(file)):
        raise make_error(f"there is no file {file}", hint='give a table, or a pattern of them such as "new/*.csv"')
    options = training_data.options.model_copy(update={"split": NoSplit()})
    column_statements = with_known_labels(training_data.columns, all_columns)
    # There is no span, since an error in the new table is not an error in the spec.
    data = DataSpec(file, cast(Span, None), options, (), outer_file.parent, column_statements)
    available_joins = _resolve_joins(ensemble, base_directory or outer_file.parent, joins)

    def iter_parts(data: DataSpec) -> Iterator[Table]:
        if frame is not None or ensemble.unit_columns:  # a boundary between parts could split a unit
            return iter([load_table(data, text_columns, frame, is_prediction=True, conventions=ensemble.conventions)])
        return iter_table_parts(data, text_columns, ensemble.conventions)

    hint = "the models read every column that they were trained on; blank cells are fine"
    if training_data.joins:
        first_part = next(iter_parts(data))
        if joins or not all(column in first_part for column in all_columns):
            data = replace(data, joins=tuple(join for join in available_joins if join.options.on in first_part))
        hint = f"add them to the table, or name the file to join in: --join {Path(ensemble.joins[0]).name}=FILE"
    lacks_pattern = "*" in str(training_data.file) and "*" not in str(file)
    if lacks_pattern and FILE_COLUMN in training_data.find_source_columns(required_columns):
        hint = f'"{FILE_COLUMN}" holds the names of the files that a pattern matches: give one, such as "new/*.csv"'
    for table in iter_parts(data):
        require_columns(table, resolve_source_names(required_columns, column_statements, table), hint)
        table.directory = base_directory or table.directory
        yield table


def _resolve_joins(ensemble: Ensemble, base_directory: Path, replacements: Mapping[str, Path]) -> list[Join]:
    """Return the joins that have a file: one in `replacements`, or the training path relative to `base_directory`."""
    index_by_name = {name: index for index, path in enumerate(ensemble.joins) for name in (Path(path).name, path)}
    files = {}
    for index, path in enumerate(ensemble.joins):
        with suppress(SpecError):
            find_files(split_archive_path(base_directory / path)[0], None)
            files[index] = base_directory / path
    for name, file in replacements.items():
        if name not in index_by_name:
            raise make_error(f"the spec joins no file `{name}`", hint=suggest_name(name, index_by_name))
        files[index_by_name[name]] = file
    return [replace(join, file=files[index]) for index, join in enumerate(ensemble.plan.data.joins) if index in files]


def _list_label_columns(ensemble: Ensemble, tasks: Sequence[str]) -> list[str]:
    return [column for task in tasks for column in ensemble.architecture.outputs[task].columns]


def check_given(ensemble: Ensemble, given: Sequence[str]) -> None:
    """Raise `SpecError` unless each task in `given` feeds its prediction to another task of `ensemble`."""
    tasks = ensemble.architecture.outputs
    intermediate_tasks = ensemble.architecture.list_intermediate_tasks(tasks)
    for task in given:
        if task not in tasks:
            raise make_error(f"`{ensemble.plan.name}` has no task `{task}`", hint=suggest_name(task, tasks))
        if task not in intermediate_tasks:
            hint = "no task of this variant does"
            if intermediate_tasks:
                hint = f"these do: {format_list(intermediate_tasks)}"
            raise make_error(f"`{task}` feeds its prediction to no other task, so giving it changes nothing", hint=hint)
