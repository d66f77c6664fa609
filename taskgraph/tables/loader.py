"""Reads the table that a spec names."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from taskgraph.diagnostics import Diagnostic
from taskgraph.graph.options.data_options import TestFile
from taskgraph.graph.plan import DataSpec
from taskgraph.tables.conventions import ReadConventions
from taskgraph.tables.decimal_marks import apply_decimal_marks
from taskgraph.tables.file_access import split_archive_path
from taskgraph.tables.file_sets import combine_tables, read_file_set
from taskgraph.tables.join import join_file
from taskgraph.tables.raw_table import RawTable, ReadContext, ReadLog, concatenate_tables, mask_missing_values
from taskgraph.tables.readers.json_records import read_nested_frame
from taskgraph.tables.readers.typed import read_frame
from taskgraph.tables.reshape import Reshaper
from taskgraph.tables.table import Table
from taskgraph.tables.value_labels import apply_value_labels


def load_table(
    data: DataSpec,
    text_columns: Collection[str],
    frame: pd.DataFrame | None = None,
    *,
    is_prediction: bool = False,
    conventions: ReadConventions | None = None,
) -> Table:
    """Read the rows of `data`, then those of its validation and test files, with its joins and derived columns.

    Columns that match `text_columns` keep their spelling. `frame` replaces the spec's file, and is not modified.
    If `is_prediction`, a row of blanks is kept, and `conventions` are those of the training table.
    """
    options = data.options
    log = ReadLog(is_prediction, conventions)
    reshaper = Reshaper(data, text_columns, log, is_prediction=is_prediction)
    test_split = options.split if isinstance(options.split, TestFile) else None
    held_out_files = {"validation": test_split.validation, "test": test_split.file} if test_split else {}
    held_out_paths = {split: data.directory / file for split, file in held_out_files.items() if file}
    paths = [data.file, *(join.file for join in data.joins), *held_out_paths.values()]
    context = reshaper.make_read_context().distinguish_files([split_archive_path(path)[0] for path in paths])
    read_rows = partial(
        read_file_set, key=options.id, transform=reshaper.reshape_file, is_key_derived=_is_key_derived(data)
    )

    if frame is None:
        allows_lazy_loading = not (test_split or options.pool or options.missing)
        raw_table = read_rows(data.file, context=replace(context, allows_lazy_loading=allows_lazy_loading))
    else:
        raw_table = read_nested_frame(frame, context) if options.rows else read_frame(frame, context)
        raw_table = apply_decimal_marks(mask_missing_values(raw_table, context), context)
        raw_table = combine_tables([reshaper.reshape_file(raw_table)], raw_table.name, options.id, context)
    row_counts = [len(raw_table), 0, 0]  # of the main, the validation and the test file
    if test_split:
        context = replace(context, span=test_split.get_span())
        held_out_tables = {split: read_rows(path, context=context) for split, path in held_out_paths.items()}
        row_counts[1:] = len(held_out_tables.get("validation", ())), len(held_out_tables["test"])
        raw_table = _append_held_out_tables(raw_table, held_out_tables, context)

    raw_table = reshaper.derive_available_columns(raw_table)
    for join in data.joins:
        raw_table = join_file(raw_table, join, reshaper.text_columns, log, context.base_directory)
        raw_table = reshaper.derive_available_columns(raw_table)
    raw_table = reshaper.finish(raw_table)
    if not is_prediction:
        raw_table = apply_value_labels(raw_table)

    directory = split_archive_path(data.file)[0].parent if frame is None else data.directory
    table = Table(raw_table, np.repeat([False, False, True], row_counts), reshaper.text_columns, log, directory)
    table.in_validation_file = np.repeat([False, True, False], row_counts)
    return table


def _is_key_derived(data: DataSpec) -> bool:
    """Return whether a `column` statement of `data` computes its `id` column from other columns."""
    return any(
        definition.can_produce(data.options.id or "")
        and not any(map(definition.can_produce, definition.function.sources))
        for definition in data.columns
    )


def _append_held_out_tables(table: RawTable, held_out_tables: Mapping[str, RawTable], context: ReadContext) -> RawTable:
    """Concatenate `table` and `held_out_tables`, which are keyed by "validation" and "test".

    A held-out file may lack a label. A feature that any file lacks would silently make the scores wrong, so it gets an
    error that is raised if it is used.
    """
    combined = concatenate_tables([table, *held_out_tables.values()], table.name)
    columns = []
    for column in combined.columns:
        for split, part in {"": table, **held_out_tables}.items():
            if part.find_columns(column.name):
                continue
            message = f'{part.name} has no column "{column.name}"'
            if split and context.is_read_as_text(column.name):
                context.warn(message, f"it is read as blank in the {split} rows")
            else:
                hint = f"give the table and its {split or 'test'} file the same columns"
                error = Diagnostic(message, context.span, hint)
                column = replace(column, deferred_error=error, is_metadata=column.is_metadata or part is table)
                break
        columns.append(column)
    return replace(combined, columns=columns)
