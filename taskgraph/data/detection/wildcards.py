"""Decides which columns a wildcard leaves out because they would leak a label."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from taskgraph.data.detection.column_hints import SPLIT_NAME, read_comparable_values, split_column_name
from taskgraph.data.detection.identifiers import MIN_ROW_COUNT, has_identifier_name, is_row_identifier
from taskgraph.data.detection.label_proxies import find_label_proxies
from taskgraph.data.splits import SPLIT_NAMES
from taskgraph.diagnostics import SpecError
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.options.source_options import Category, Columns
from taskgraph.graph.plan import Plan, list_key_columns, normalize_name
from taskgraph.tables.categories import sort_distinct
from taskgraph.tables.columns import Column
from taskgraph.tables.media_paths import infer_modality
from taskgraph.tables.table import Table

MAX_FOLD_COUNT = 20


def find_leaking_columns(table: Table, plans: Sequence[Plan], reserved: Collection[str]) -> dict[str, str]:
    """Return the columns that the wildcards of `plans` match but must leave out, each with the reason.

    A wildcard that matches one column names it. No wildcard matches the `reserved` columns.
    """
    label_names = _find_label_columns(table, plans)
    goal = table.get_column(label_names[0]) if label_names else None
    reasons: dict[str, str] = {}
    matches = []
    for source in dict.fromkeys(source for plan in plans for node in plan.inputs.values() for source in node.sources):
        names = _match_columns(table, source.column, reserved)
        if len(names) < 2:
            continue
        matches.append(names)
        for column in map(table.get_column, names if isinstance(source, Columns | Category) else ()):
            # The numbers of one family, such as "mfcc_*", are features unless their name says otherwise.
            may_identify = source.column == "*" or column.is_text or has_identifier_name(column.name)
            if _marks_split(column):
                reasons[column.name] = "marks a split"
            elif may_identify and is_row_identifier(column, goal) and not (column.is_text and infer_modality(column)):
                reasons[column.name] = "identifies the rows"
    if all(plan.data.options.label_proxies == "keep" for plan in plans):
        return reasons
    candidates = list(dict.fromkeys(name for names in matches for name in names if name not in reasons))
    for name, label_name in find_label_proxies(table, candidates, label_names).items():
        reasons[name] = f"restates the label {format_spec_value(label_name)}"
    return reasons


def _match_columns(table: Table, pattern: str, reserved: Collection[str]) -> list[str]:
    with suppress(SpecError):  # the variant that reads `pattern` reports the error
        return [
            name for name in table.match_columns(pattern, None, reserved) if not table.get_column(name).deferred_error
        ]
    return []


def _find_label_columns(table: Table, plans: Sequence[Plan]) -> list[str]:
    """Return the label columns of `plans`, goals first."""
    patterns = dict.fromkeys(plan.tasks[name].label for plan in plans for name in (*plan.goals, *plan.tasks))
    keys = list_key_columns(plans[0].data.options)
    return list(dict.fromkeys(name for pattern in patterns for name in _match_columns(table, pattern, keys)))


def _marks_split(column: Column) -> bool:
    """Return whether `column` holds words such as train and test, or the numbers of folds."""
    if column.is_text and 2 <= len(column.distinct[0]) <= len(SPLIT_NAMES):
        parts = {SPLIT_NAMES.get(normalize_name(text)) for text in column.distinct[0].to_pylist() if text}
        if len(parts) > 1 and None not in parts:
            return True
    words = split_column_name(column.name)
    if not (SPLIT_NAME.fullmatch(words) and ("fold" in words or "split" in words)):
        return False
    values = read_comparable_values(column, slice(None))[0]
    return len(values) >= MIN_ROW_COUNT and not (values % 1 > 0).any() and len(sort_distinct(values)) <= MAX_FOLD_COUNT
