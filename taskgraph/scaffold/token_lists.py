"""Finds records that hold a list of tokens and parallel lists of tags, so that `new` can set `rows`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from taskgraph.diagnostics import SpecError
from taskgraph.graph.plan import DataSpec
from taskgraph.scaffold.level_inference import TEXT_NAME, WORD_NAME, iter_matching_columns
from taskgraph.tables.loader import load_table
from taskgraph.tables.readers.nested import RECORD
from taskgraph.tables.table import Table

MIN_PARALLEL_FRACTION = 0.5  # of the records: above it, lists are parallel and a different length is an input error


def find_token_lists(data: DataSpec, table: Table, labels: Sequence[str]) -> tuple[str, ...]:
    """Return the name of the token list and those of the `labels` that are parallel to it, or () if there are none.

    `table` is `data` as read without `rows`.
    """
    list_labels = [label for label in labels if _may_be_list(table, label)]
    if not list_labels:
        return ()
    for name in (*iter_matching_columns(table, WORD_NAME), *iter_matching_columns(table, TEXT_NAME)):
        if name in labels:
            continue
        token_counts = _count_items(data, name)
        if not token_counts:
            continue
        min_count = MIN_PARALLEL_FRACTION * len(token_counts)
        parallel_labels = [
            label for label in list_labels if len(_count_items(data, label).items() & token_counts.items()) > min_count
        ]
        if parallel_labels:
            return name, *parallel_labels
    return ()


def _may_be_list(table: Table, name: str) -> bool:
    """Return whether `name` may be a list, which `table` holds as a text of several items or as numbered columns."""
    if name not in table:
        return f"{name}_0" in table
    column = table.get_column(name)
    return column.is_text and any(" " in text or text.startswith("[") for text in column.distinct[0].to_pylist())


def _count_items(data: DataSpec, name: str) -> Counter[str]:
    """Return the length of the list `name` in each record. The result is empty if the field is not a list."""
    try:
        table = load_table(replace(data, options=data.options.model_copy(update={"rows": (name,)})), [name])
    except SpecError:
        return Counter()
    return Counter(table.get_column(RECORD).to_strings() if RECORD in table else ())
