"""Lists the columns of one table that any variant reads, and those that no wildcard may take."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from taskgraph.data.detection.wildcards import find_leaking_columns
from taskgraph.diagnostics import SpecError, format_list
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.options.source_options import Category, Columns
from taskgraph.graph.plan import Plan
from taskgraph.tables.media_paths import get_source_modality
from taskgraph.tables.table import Table


@dataclass
class InputInventory:
    """The columns that any variant reads, so that all variants get the same groups."""

    columns: dict[str, bool] = field(default_factory=dict)  # whether each is read as text
    named: set[str] = field(default_factory=set)  # those that the spec names without a wildcard
    excluded: dict[str, str] = field(default_factory=dict)  # those that wildcards leave out, with the reason

    def describe_exclusions(self) -> list[str]:
        """Return a note that lists the `excluded` columns, if there are any."""
        if not self.excluded:
            return []
        columns = [f"{format_spec_value(name)} ({reason})" for name, reason in self.excluded.items()]
        return [f"wildcards leave out {format_list(columns)}; an input that names a column reads it"]


def find_inputs(table: Table, plans: Sequence[Plan], reserved: set[str]) -> InputInventory:
    """Return the columns of `table` that the inputs of `plans` read. No wildcard matches the `reserved` columns."""
    inventory = InputInventory(excluded=find_leaking_columns(table, plans, reserved))
    sources = dict.fromkeys(source for plan in plans for node in plan.inputs.values() for source in node.sources)
    for source in sources:
        is_text = not isinstance(source, Columns | Category)
        is_wildcard = "*" in source.column
        try:
            names = table.match_columns(source.column, None, reserved)
        except ValueError:  # the variant that reads `source` reports the error
            continue
        for name in names:
            column = table.get_column(name)
            if column.deferred_error or (is_wildcard and name in inventory.excluded):
                continue
            inventory.columns[name] = inventory.columns.get(name, False) or is_text
            if not is_wildcard:
                inventory.named.add(name)
            if modality := get_source_modality(source, column):
                with suppress(SpecError):  # hash the files, so that duplicates are found by content
                    table.read_media_files(name, modality, plans[0].data.directory, None)
    return inventory
