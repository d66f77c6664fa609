"""Stops a run where the detected groups leave a leak, or a choice that only the user can make."""

from taskgraph.data.detection.grouping import Grouping
from taskgraph.data.detection.key_detection import Key
from taskgraph.diagnostics import make_error
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.plan import DataSpec
from taskgraph.tables.table import Table

_ALLOW_OVERLAP = "if the overlap is meant, write group = none"


def check_grouping(grouping: Grouping, table: Table, data: DataSpec, *, is_predefined: bool) -> None:
    """Raise a `SpecError` for the first unresolved leak in `grouping`. With `is_predefined`, `table` sets the sides."""
    if is_predefined:
        _check_predefined_split(grouping, table, data)
    else:
        _check_shuffled_split(grouping, table, data)


def _check_predefined_split(grouping: Grouping, table: Table, data: DataSpec) -> None:
    span = data.options.get_span("split")
    if grouping.split_keys:
        key = grouping.split_keys[0]
        name = key.source.describe() if key.name else f"value of {key.source.describe()}"
        message = f"the same {name} is on two sides of the table's own split, so a model could recognize the test rows"
        group = f"group = {name}, " if key.name else ""
        raise make_error(message, span, f"to test on new ones, write {group}split = folds(5); {_ALLOW_OVERLAP}")
    if grouping.leaked_rows:
        message = f"duplicate rows are on two sides of the table's own split: {_describe_duplicates(grouping, table)}"
        raise make_error(
            message, span, f"remove them, or write split = folds(5) to keep them together; {_ALLOW_OVERLAP}"
        )


def _check_shuffled_split(grouping: Grouping, table: Table, data: DataSpec) -> None:
    if grouping.ambiguous_keys:
        key = grouping.ambiguous_keys[0]
        name = key.source.describe()
        message = f"rows with one value of {name} share their label, so it may be a person or a site"
        alternative = "name the column in an input" if key.is_input else "write group = none"
        hint = f"to test on new ones, write {_format_group(key)}; if new rows will have the same ones, {alternative}"
        raise make_error(message, data.span, hint)
    key_names = [key.source.describe() for key in grouping.keys]
    if grouping.crossed_keys:
        keys = grouping.keys[0], grouping.crossed_keys[0]
        names = " and ".join(key.source.describe() for key in keys)
        message = f"the label depends on both {names}, and no split can keep the rows of both together"
        hint = f"name the one that will be new when you predict: {' or '.join(map(_format_group, keys))}"
        raise make_error(message, data.span, hint)
    if grouping.leaked_rows:
        names = format_spec_value(data.options.group) if data.options.group else " and ".join(key_names)
        groups = f"groups of {names}" if names else "groups"
        message = f"duplicate rows link too many {groups} to be kept together: {_describe_duplicates(grouping, table)}"
        alternative = ", or leave `group` out to keep them together" if data.options.group else ""
        hint = f"remove the duplicates{alternative}; {_ALLOW_OVERLAP}"
        raise make_error(message, data.options.get_span("group") or data.span, hint)


def _format_group(key: Key) -> str:
    """Return the option that groups the rows by `key`."""
    if key.name:
        return f"group = {key.source.describe()}"
    return f'group = "key", with a new column "key" that holds {key.source.describe()}'


def _describe_duplicates(grouping: Grouping, table: Table) -> str:
    first, second = (table.describe_row(row) for row in grouping.leaked_rows)
    return f"{first} has the same or nearly the same inputs as {second}"
