"""Implements `join`: a left join that adds another file's columns to a table, whose rows stay as they are."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from taskgraph.diagnostics import Diagnostic, format_list, make_error
from taskgraph.graph.plan import Join
from taskgraph.tables.column_names import PatternSet, fold_width, normalize_column_name
from taskgraph.tables.columns import Column
from taskgraph.tables.file_sets import read_file_set
from taskgraph.tables.raw_table import KEY_MATCHING_HINT, RawTable, ReadContext, ReadLog
from taskgraph.tables.size_limits import check_column_count, check_memory


def join_file(
    table: RawTable, join: Join, text_columns: PatternSet, log: ReadLog, base_directory: Path | None
) -> RawTable:
    """Add the columns of `join` to `table`. Those in `text_columns` keep their spelling.

    Messages name files by their path from `base_directory`, if it is set.
    """
    options = join.options
    span = join.span
    right_key_name = options.key or options.on
    left_key = table.get_column(options.on, options.get_span("on"))
    left_keys = _read_keys(left_key)

    def is_read_as_text(name: str) -> bool:
        is_key = normalize_column_name(name) == normalize_column_name(right_key_name)
        return is_key or options.prefix + name in text_columns

    context = ReadContext(options, span, log, is_read_as_text, base_directory=base_directory)
    right = read_file_set(join.file, right_key_name, context, {*left_keys, *left_key.to_strings()} - {""})
    if not right.find_columns(right_key_name):
        column_names = format_list(column.name for column in right.columns)
        message = f'{right.name} has no column "{right_key_name}"; it has {column_names}'
        option_span = options.get_span("key" if options.key else "on")
        raise make_error(message, option_span, 'name its key column with key = "..."')
    right_key = right.get_column(right_key_name, span)
    key_file_name = left_key.locations.files[0].name  # An earlier join may have added the key.
    left_name = table.name if key_file_name == table.locations.files[0].name else key_file_name
    right_rows = _match_keys(left_keys, _read_keys(right_key), left_name, right, context)
    check_column_count(len(table.columns) + len(right.columns) - 1, f"{table.name}, with its joins,", span)
    check_memory(4 * len(table) * len(right.columns), f"the join of {right.name}", span, "join fewer columns")

    right_columns = [column.with_affixes(options.prefix) for column in right.columns if column is not right_key]
    columns = {column.name: column for column in table.columns}
    for column in replace(right, columns=right_columns).take(right_rows).columns:
        if namesakes := table.find_columns_without_aliases(column.name):
            existing = namesakes[0]
            columns[existing.name] = _resolve_name_conflict(existing, column, right_rows >= 0, right.name, context)
        else:
            columns[column.name] = column
    return replace(table, columns=list(columns.values()))


def _read_keys(column: Column) -> pd.Index:
    return pd.Index(list(map(fold_width, column.to_strings())), dtype=object)


def _match_keys(
    left_keys: pd.Index, right_keys: pd.Index, left_name: str, right: RawTable, context: ReadContext
) -> np.ndarray:
    """Return the row of `right` for each of `left_keys`, or -1 if it has none.

    Raise if `right_keys` repeat or none matches, and warn of unmatched keys on either side.
    """
    is_duplicate = right_keys.duplicated() & (right_keys != "")
    if is_duplicate.any():
        key = right_keys[int(is_duplicate.argmax())]
        first_row, second_row = np.flatnonzero(right_keys == key)[:2]
        message = f'the key "{key}" is on both {right.locations[first_row]} and {right.locations[second_row]}'
        if context.options.pool:
            hint = "the rows of one key must be in one file"
        else:
            hint = "say how its rows become one: pool = mean, or pool = [mean, std, min, max, range]"
        raise make_error(message, context.span, hint)

    keyed_rows = np.flatnonzero(right_keys != "")
    right_rows = np.append(keyed_rows, -1)[right_keys[keyed_rows].get_indexer(left_keys)]
    is_unmatched = right_rows < 0
    if is_unmatched.all():
        message = (
            f"no key of {left_name} ({_format_keys(left_keys)}) is among those of {right.name} "
            f"({_format_keys(right_keys)})"
        )
        raise make_error(message, context.span, KEY_MATCHING_HINT)
    if is_unmatched.any():
        unmatched_keys = left_keys[is_unmatched].unique()
        counts = f"{len(unmatched_keys):,} of {left_keys.nunique():,}"
        message = f"{counts} keys had no match in {right.name}: {_format_keys(unmatched_keys)}"
        hint = f"their rows ({is_unmatched.sum():,}) stay, with blanks in the joined columns; {KEY_MATCHING_HINT}"
        context.warn(message, hint)
    unused_keys = right_keys[~np.isin(np.arange(len(right_keys)), right_rows)]
    if len(unused_keys):
        counts = f"{len(unused_keys):,} of {len(right_keys):,}"
        message = f"{counts} keys of {right.name} had no match in {left_name}: {_format_keys(unused_keys)}"
        context.warn(message, f"they are not used; {KEY_MATCHING_HINT}")
    return right_rows


def _resolve_name_conflict(
    left: Column, right: Column, is_matched: np.ndarray, right_name: str, context: ReadContext
) -> Column:
    """Return `left`. Unless it equals `right` in the matched rows, it gets an error that is raised if it is used."""
    if not (left.deferred_error or right.deferred_error):
        left_texts, right_texts = (np.array(column.to_strings(), object)[is_matched] for column in (left, right))
        if (left_texts == right_texts).all():
            return left
    message = f'{right_name} has a column "{right.name}", and the table has a different one already'
    error = Diagnostic(message, context.span, 'keep them apart with a prefix on the join: prefix = "other_"')
    return replace(left, deferred_error=error)


def _format_keys(keys: Iterable[str]) -> str:
    return format_list((f'"{key}"' for key in dict.fromkeys(keys)), 3)
