"""The driver of the front end: source text to a checked plan for each variant.

The passes are: parse, expand variants and sweeps, merge each variant's statements into a `Draft`, apply overrides,
expand `choose` into candidates, then build and check a `Plan` for each candidate.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import networkx as nx

from taskgraph.diagnostics import Diagnostic, DiagnosticCode, DiagnosticCollector, Source, Span, make_error
from taskgraph.graph.candidates import check_expanded_size, expand_candidates, merge_candidates
from taskgraph.graph.column_statements import check_derived_labels, read_columns
from taskgraph.graph.display_names import read_display_names, warn_unknown_names
from taskgraph.graph.draft import Draft
from taskgraph.graph.encoder_inputs import check_encoders, get_default_member_count
from taskgraph.graph.levels import check_levels
from taskgraph.graph.nodes import build_dag, read_nodes
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.options.node_options import LayerOptions, TaskOptions
from taskgraph.graph.options.read_options import JoinOptions
from taskgraph.graph.options.train_options import TrainOptions
from taskgraph.graph.overrides import Override
from taskgraph.graph.plan import (
    BASE_VARIANT,
    DataSpec,
    Join,
    Plan,
    Setting,
    Spec,
    Task,
    find_reachable,
    format_setting,
    list_key_columns,
)
from taskgraph.graph.plan_checks import check_plan
from taskgraph.graph.spare_neurons import find_base_spare_layers, find_layers_with_spare_neurons
from taskgraph.graph.spec_limits import check_model_count, count_declared_folds
from taskgraph.graph.spec_lint import warn_duplicate_variants, warn_unused
from taskgraph.graph.stages import build_default_stages, read_stages, resolve_task_names
from taskgraph.graph.statements import STATEMENT_SHAPES, check_shape, read_options
from taskgraph.graph.variants import SizeBudget, VariantDefinition, expand_variants
from taskgraph.syntax import tree
from taskgraph.syntax.parser import parse_leniently

# Errors that a malformed statement elsewhere in the spec cannot have caused.
_INDEPENDENT_CODES: frozenset[DiagnosticCode] = frozenset(
    {"duplicate", "feed_cycle", "invalid_option_value", "unknown_choice", "unknown_option"}
)


@dataclass(frozen=True)
class _BuildContext:
    """The arguments of `build_spec` that every variant needs."""

    start_span: Span  # the start of the spec, for a diagnostic about something that is absent
    directory: Path
    data_file: Path | None


def build_spec(source: Source, directory: Path, overrides: Sequence[str] = (), data: Path | None = None) -> Spec:
    """Compile `source`, with the `--set` strings `overrides`. Raise a `SpecError` with all errors that are found.

    Paths in the spec are relative to `directory`. The file `data` replaces the table of every variant.
    """
    context = _BuildContext(Span(source, 0, 0), directory, data)
    syntax_diagnostics = DiagnosticCollector()
    syntax_tree = _remove_malformed_statements(parse_leniently(source, syntax_diagnostics), syntax_diagnostics)
    diagnostics = DiagnosticCollector()
    with diagnostics.catch_errors():
        plans = _build_plans(syntax_tree, overrides, context, diagnostics)
    if syntax_diagnostics.errors:
        for error in filter(_is_independent_error, diagnostics.errors):
            syntax_diagnostics.add(error)
    syntax_diagnostics.raise_errors()
    diagnostics.raise_errors()

    has_data_override = any(override.lstrip().startswith("data.") for override in overrides)
    overridden_keys = _list_declared_keys(syntax_tree, context) if has_data_override else ()
    return Spec(source, tuple(overrides), plans, diagnostics.warnings, overridden_keys)


def _list_declared_keys(syntax_tree: tree.Tree, context: _BuildContext) -> tuple[str, ...]:
    """List the key columns that `syntax_tree` names when no override applies."""
    plans: dict[str, Plan] = {}
    with DiagnosticCollector().catch_errors():
        plans = _build_plans(syntax_tree, (), context, DiagnosticCollector())
    return tuple(sorted({name for plan in plans.values() for name in list_key_columns(plan.data.options)}))


def _remove_malformed_statements(syntax_tree: tree.Tree, diagnostics: DiagnosticCollector) -> tree.Tree:
    """Return `syntax_tree` without the statements that fail `check_shape`, whose errors go to `diagnostics`."""

    def filter_statements(statements: tuple[tree.Statement, ...]) -> tuple[tree.Statement, ...]:
        valid_statements = []
        for statement in statements:
            with diagnostics.catch_errors():
                check_shape(statement)
                valid_statements.append(statement)
        return tuple(valid_statements)

    statements = filter_statements(syntax_tree.statements)
    variants = (replace(variant, statements=filter_statements(variant.statements)) for variant in syntax_tree.variants)
    return tree.Tree(statements, tuple(variants))


def _is_independent_error(error: Diagnostic) -> bool:
    """Return whether `error` would remain once the malformed statements are fixed."""
    if error.span and error.code == "unknown_node":  # no statement can declare a name that occurs only once
        return error.span.source.text.count(error.span.text) == 1
    return error.code in _INDEPENDENT_CODES


def _build_plans(
    syntax_tree: tree.Tree, overrides: Sequence[str], context: _BuildContext, diagnostics: DiagnosticCollector
) -> dict[str, Plan]:
    """Build the plan of each variant of `syntax_tree`. A problem that several variants share is reported once."""
    budget = SizeBudget()
    variants = expand_variants(syntax_tree, budget)
    drafts = [Draft(variant.blocks, budget, DiagnosticCollector()) for variant in variants]
    for override in overrides:
        with diagnostics.catch_errors():
            Override.parse(override).apply(drafts)
    check_expanded_size(drafts)

    plans: dict[str, Plan] = {}
    all_candidates: list[tuple[Draft, Plan]] = []
    reported_keys: set[tuple[str, Span | None]] = set()
    for variant, draft in zip(variants, drafts, strict=True):
        with draft.diagnostics.catch_errors():
            if candidates := _build_candidates(variant, draft, plans.get(BASE_VARIANT), context):
                all_candidates += candidates
                plans[variant.name] = merge_candidates([plan for _, plan in candidates])
        for diagnostic in (*draft.diagnostics.errors, *draft.diagnostics.warnings):
            key = (diagnostic.message, diagnostic.span)
            if key not in reported_keys:
                reported_keys.add(key)
                diagnostics.add(_attribute_to_variant(diagnostic, variant))

    if not diagnostics.errors:
        check_model_count((plan, count_declared_folds(plan)) for plan in plans.values())
        warn_unused(all_candidates, diagnostics)
        warn_unknown_names(all_candidates, diagnostics)
        warn_duplicate_variants(variants, plans, diagnostics)
    return plans


def _build_candidates(
    variant: VariantDefinition, draft: Draft, base: Plan | None, context: _BuildContext
) -> list[tuple[Draft, Plan]]:
    """Build and check a plan for each candidate of `draft`. Their diagnostics go to those of `draft`."""
    candidate_drafts = expand_candidates(draft)
    candidates = []
    for setting, candidate_draft in candidate_drafts:
        diagnostics = candidate_draft.diagnostics
        with diagnostics.catch_errors():
            plan = replace(_build_plan(variant, candidate_draft, context), setting=setting)
            spare_layers = find_layers_with_spare_neurons(plan, find_base_spare_layers(plan, base))
            plan = replace(plan, layers_with_spare_neurons=spare_layers)
            candidates.append((candidate_draft, plan))
            check_plan(plan, diagnostics)
            check_derived_labels(plan, diagnostics)
            check_encoders(plan, diagnostics)
            check_levels(plan, diagnostics)
    _merge_candidate_diagnostics(candidate_drafts, draft.diagnostics)
    return candidates


def _merge_candidate_diagnostics(candidates: Sequence[tuple[Setting, Draft]], diagnostics: DiagnosticCollector) -> None:
    """Add the diagnostics of `candidates` to `diagnostics`.

    If only some candidates have a diagnostic, its message names the setting of the first of them.
    """
    settings_by_diagnostic = defaultdict(list)
    for setting, draft in candidates:
        if setting:  # without `choose`, the candidate is the variant's draft, and its diagnostics are already there
            for diagnostic in (*draft.diagnostics.errors, *draft.diagnostics.warnings):
                settings_by_diagnostic[diagnostic].append(setting)
    for diagnostic, settings in settings_by_diagnostic.items():
        if len(settings) == len(candidates):
            diagnostics.add(diagnostic)
        else:
            diagnostics.add(replace(diagnostic, message=f"{diagnostic.message} (with {format_setting(settings[0])})"))


def _attribute_to_variant(diagnostic: Diagnostic, variant: VariantDefinition) -> Diagnostic:
    """Add the name of `variant` to the message of `diagnostic`, unless it points into the variant's own statements."""
    if variant.name == BASE_VARIANT:
        return diagnostic
    statements = variant.blocks[-1].statements
    span = diagnostic.span
    if statements and span and statements[0].kind.span.start <= span.start <= _get_end_offset(statements[-1]):
        return diagnostic
    message = f"{diagnostic.message} (in the variant `{variant.name}`)"
    return replace(diagnostic, message=message, span=span if span and span.text else variant.span)


def _get_end_offset(statement: tree.Statement) -> int:
    parts = (statement.kind, *statement.subjects, *statement.values, *(option.value for option in statement.options))
    return parts[-1].span.end


def _build_plan(variant: VariantDefinition, draft: Draft, context: _BuildContext) -> Plan:
    """Validate every part of `draft`, then drop the nodes that no task uses and fill in the defaults."""
    diagnostics = draft.diagnostics
    start_span = context.start_span
    with diagnostics.catch_errors():
        data = _read_data(draft, context)
    for kind, model in ("task", TaskOptions), ("layer", LayerOptions):
        with diagnostics.catch_errors():  # `defaults` are validated even if every node overrides them
            read_options(model, draft.get_options(kind).values(), start_span)
    with diagnostics.catch_errors():
        train_options = draft.get_options("train")
        goal_values = [train_options["goal"].value] if "goal" in train_options else []
        goals = resolve_task_names(goal_values, draft, diagnostics)
        train = read_options(TrainOptions, train_options.values(), start_span)
    declared_nodes = read_nodes(draft, diagnostics)
    display_names = read_display_names(draft)
    stages = read_stages(draft, diagnostics)
    if not any(entry.kind == "task" for entry in draft.nodes.values()):
        diagnostics.add_error("there is no task", start_span, f"for example: {STATEMENT_SHAPES['task'].example}")
    graph = build_dag(declared_nodes)
    diagnostics.raise_errors()

    tasks = [name for name, node in declared_nodes.items() if isinstance(node, Task)]
    graph.remove_nodes_from(declared_nodes.keys() - find_reachable(graph.pred, tasks))
    declaration_order = {name: index for index, name in enumerate(declared_nodes)}
    sorted_names = nx.lexicographical_topological_sort(graph, key=declaration_order.get)
    nodes = {name: declared_nodes[name] for name in sorted_names}
    goals = goals or tuple(name for name in tasks if not graph.out_degree(name))
    train = train.model_copy(update={"goal": goals, "members": train.members or get_default_member_count(nodes)})
    stages = stages or build_default_stages(draft, nodes, start_span)
    return Plan(variant.name, data, nodes, graph, stages, train, goals, variant.sweep, display_names=display_names)


def _read_data(draft: Draft, context: _BuildContext) -> DataSpec:
    """Read the `data`, `join` and `column` statements of `draft`."""
    entry = draft.settings.get("data")
    file_value = entry.values[0] if entry and entry.values else None
    statement_span = entry.span if entry else context.start_span
    span = file_value.span if file_value else statement_span
    joins = []
    for join in draft.joins.values():
        with draft.diagnostics.catch_errors():
            join_options = read_options(JoinOptions, join.options.values(), join.span)
            joins.append(Join(context.directory / join.name, join.span, join_options))
    options = read_options(DataOptions, draft.get_options("data").values(), span)
    file = context.data_file
    if file is None:
        if not (isinstance(file_value, tree.Text) and file_value.text):
            raise make_error("the spec names no table", span, f"for example: {STATEMENT_SHAPES['data'].example}")
        file = context.directory / file_value.text
    return DataSpec(file, span, options, tuple(joins), context.directory, read_columns(draft))
