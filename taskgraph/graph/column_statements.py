"""Reads and checks the `column` statements of a spec."""

from collections.abc import Mapping

import networkx as nx

from taskgraph.diagnostics import DiagnosticCollector, make_error, make_limit_error
from taskgraph.graph.draft import Draft, DraftEntry
from taskgraph.graph.options.column_options import COLUMN_FUNCTIONS, Copy, Labels
from taskgraph.graph.options.option_model import resolve_choice
from taskgraph.graph.options.source_options import Category, Columns, InputSource
from taskgraph.graph.plan import DerivedColumn, Plan, matches_wildcard, normalize_name
from taskgraph.graph.spec_limits import check_derived_size
from taskgraph.graph.statements import STATEMENT_SHAPES
from taskgraph.syntax import tree

MAX_NEW_COLUMNS = 1000


def read_columns(draft: Draft) -> tuple[DerivedColumn, ...]:
    """Return the derived columns of `draft`, each after those that it is derived from."""
    columns: dict[str, DerivedColumn] = {}
    for entry in draft.columns.values():
        if len(columns) == MAX_NEW_COLUMNS:
            message = f"the spec makes more columns than the limit of {MAX_NEW_COLUMNS:,}"
            raise make_limit_error(message, entry.span, "save them in the table")
        with draft.diagnostics.catch_errors():
            column = _read_column(entry)
            key = normalize_name(entry.name)
            if key in columns:
                hint = "column names are case-insensitive"
                raise make_error(f"`{entry.name}` is defined twice", entry.span, hint, code="duplicate")
            columns[key] = column

    graph = _build_dependency_graph(columns)
    if not nx.is_directed_acyclic_graph(graph):
        cycle = [columns[name] for name, _ in nx.find_cycle(graph)]
        message = f"these columns are made from each other: {', '.join(column.name for column in cycle)}"
        raise make_error(message, cycle[0].span, "give one of them a name that the table does not use")
    sorted_columns = tuple(columns[name] for name in nx.topological_sort(graph))
    check_derived_size(sorted_columns)
    return sorted_columns


def _build_dependency_graph(columns: Mapping[str, DerivedColumn]) -> nx.DiGraph:
    """Build a graph with an edge to each of `columns` from those that it reads.

    There are no self-loops: in a column's own statement, its name refers to the file's column.
    """
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(columns)
    # `labels` is the only function that produces columns with names other than its own.
    label_columns = {name: column for name, column in columns.items() if isinstance(column.function, Labels)}
    for name, column in columns.items():
        for source in map(normalize_name, column.function.sources):
            if source in columns:
                producers = [source]
            else:
                candidates = columns if "*" in source else label_columns
                producers = [key for key, candidate in candidates.items() if candidate.can_produce(source)]
            graph.add_edges_from((producer, name) for producer in producers if producer != name)
    return graph


def check_derived_labels(plan: Plan, diagnostics: DiagnosticCollector) -> None:
    """Report each input column of `plan` that leaks a label: a source of the label, or a column derived from it."""
    if not plan.data.columns:
        return
    for task in plan.tasks.values():
        related_columns = plan.data.find_source_columns([task.label]) | plan.data.find_derived_columns([task.label])
        related_columns.discard(task.label)
        if not related_columns:
            continue
        for name in plan.find_upstream([task.name]) & plan.inputs.keys():
            for source in plan.inputs[name].sources:
                if _leaks_label(source, task.label, related_columns):
                    message = f'"{source.column}" gives away the label of `{task.name}`, and is an input upstream of it'
                    hint = "remove the column: one of the two is made from the other"
                    diagnostics.add_error(message, source.get_span(), hint)


def _leaks_label(source: InputSource, label: str, related_columns: set[str]) -> bool:
    """Return whether `source` names one of `related_columns`. `check_plan` reports one that names `label` itself."""
    if not isinstance(source, Columns | Category) or "*" in source.column or matches_wildcard(label, source.column):
        return False
    return any(matches_wildcard(pattern, source.column) for pattern in related_columns)


def _read_column(entry: DraftEntry) -> DerivedColumn:
    """Read the value of the `column` statement `entry`: a quoted column to copy, or a call of a column function."""
    hint = f"for example: {STATEMENT_SHAPES['column'].example}"
    if not entry.values or len(entry.values) > 1:
        raise make_error(f"`{entry.name}` needs one value", entry.span, hint)
    (value,) = entry.values
    if isinstance(value, tree.Text):
        function = Copy.from_tree([tree.Option(tree.Word("column", value.span), value)], value.span)
        return DerivedColumn(entry.name, value.span, function)
    if not isinstance(value, tree.Call):
        raise make_error("a column is made from another, whose name goes in quotes", value.span, hint)
    for item in tree.walk(value.items):
        if isinstance(item, tree.Call):
            raise make_error("column functions cannot be nested", item.span, "give each its own `column`")
    return DerivedColumn(entry.name, value.span, resolve_choice(value, COLUMN_FUNCTIONS))
