"""Resolves the inheritance of variants, and expands each `sweep` into one variant for each of its values."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import networkx as nx

from taskgraph.diagnostics import DiagnosticCollector, Span, SpecError, make_error, make_limit_error, suggest_name
from taskgraph.graph.plan import BASE_VARIANT, Sweep
from taskgraph.syntax import tree

MAX_VARIANTS = 1000
MAX_SIZE = 200_000  # names and values, over all variants

_Substitutions = Mapping[int, tree.Value]  # by the `id` of a `sweep` call, the value that replaces it


class SizeBudget:
    """Limits the names and values over all variants, since lists, parents and sweeps multiply a short text."""

    def __init__(self) -> None:
        self.remaining = MAX_SIZE

    def consume(self, size: int, span: Span) -> None:
        """Subtract `size` from the budget. Raise `LimitError` at `span` if that exhausts it."""
        self.remaining -= size
        if self.remaining < 0:
            message = f"the variants together hold more than the limit of {MAX_SIZE:,} names and values"
            raise make_limit_error(message, span, "use fewer variants or shorter lists, or split the spec")


@dataclass(frozen=True)
class StatementBlock:
    """The statements of the base, or those in one variant's braces."""

    name: str
    statements: tuple[tree.Statement, ...]
    lineage: tuple[str, ...] = ()  # the names of the variant's ancestors, then `name`


@dataclass(frozen=True)
class VariantDefinition:
    """A variant as blocks of statements: the base, its ancestors, then its own. Later blocks take precedence."""

    name: str
    span: Span | None
    blocks: tuple[StatementBlock, ...]
    sweep: Sweep | None = None


class _SweepCall(NamedTuple):
    """A `sweep(...)` call, and its position in a statement."""

    statement: tree.Statement
    option: str  # the statement's option that holds the call; empty if it is among the statement's values
    label: str  # what it varies: the innermost option around it, or else the statement's subject
    call: tree.Call


def expand_variants(syntax_tree: tree.Tree, budget: SizeBudget) -> list[VariantDefinition]:
    """Return the base, then each variant of `syntax_tree` once for each combination of its swept values."""
    base = StatementBlock(BASE_VARIANT, syntax_tree.statements)
    if base_sweep := next(_iter_sweeps(base), None):
        hint = "write `variant name { ... }` around this statement"
        raise make_error("`sweep` belongs in a variant", base_sweep.call.span, hint)
    lineages = _resolve_lineages(syntax_tree.variants)
    blocks_by_name = {
        variant.name.text: StatementBlock(variant.name.text, variant.statements, tuple(lineages[variant.name.text]))
        for variant in syntax_tree.variants
    }
    block_sizes = {block.name: _compute_block_size(block) for block in (base, *blocks_by_name.values())}

    definitions = [VariantDefinition(BASE_VARIANT, None, (base,))]
    for variant in syntax_tree.variants:
        name = variant.name.text
        span = variant.name.span
        blocks = [blocks_by_name[ancestor] for ancestor in lineages[name]]
        sweeps, placeholders = _find_active_sweeps(blocks)
        combination_count = math.prod(len(sweep.call.items) for sweep in sweeps)
        if len(definitions) + combination_count > MAX_VARIANTS:
            raise _make_variant_limit_error(span)
        budget.consume(combination_count * sum(block_sizes[block.name] for block in (base, *blocks)), span)
        for values in product(*(sweep.call.items for sweep in sweeps)):
            substitutions = placeholders | {id(sweep.call): value for sweep, value in zip(sweeps, values, strict=True)}
            variant_blocks = (base, *(_substitute_block(block, substitutions) for block in blocks))
            setting = tuple((sweep.label, _format_swept_value(substitutions[id(sweep.call)])) for sweep in sweeps)
            suffix = f"[{','.join(value for _, value in setting)}]" if setting else ""
            variant_sweep = Sweep(name, setting) if setting else None
            definitions.append(VariantDefinition(name + suffix, span, variant_blocks, variant_sweep))
    return definitions


def _make_variant_limit_error(span: Span) -> SpecError:
    hint = "several sweeps in one variant multiply: use fewer values, or split the spec"
    return make_limit_error(f"the spec has more variants than the limit of {MAX_VARIANTS:,}", span, hint)


def _compute_block_size(block: StatementBlock) -> int:
    """Count the names and values in `block`. A sweep counts as one value, since each variant holds only one."""
    values: list[tree.Value] = []
    for statement in block.statements:
        values += [statement.kind, *statement.subjects, *statement.values]
        values += [option.value for option in statement.options]
    return 1 + tree.count_values(values) - sum(len(sweep.call.items) for sweep in _iter_sweeps(block))


def _resolve_lineages(variants: tuple[tree.Variant, ...]) -> dict[str, list[str]]:
    """Map the name of each of `variants` to the variants whose statements it applies, in order, with itself last."""
    inheritance = _build_inheritance_graph(variants)
    lineages: dict[str, list[str]] = {}
    for name in nx.topological_sort(inheritance):
        ancestors: dict[str, None] = {}
        for parent in inheritance.nodes[name]["variant"].parents:
            # A shared ancestor applies once, but a parent that is named applies at the position where it is named.
            ancestors.pop(parent.text, None)
            ancestors.update(dict.fromkeys(lineages.get(parent.text, ())))
        lineages[name] = [*ancestors, name]
    return lineages


def _build_inheritance_graph(variants: tuple[tree.Variant, ...]) -> nx.DiGraph:
    """Build the DAG of `variants`, with an edge from each parent to its child."""
    diagnostics = DiagnosticCollector()
    graph: nx.DiGraph[str] = nx.DiGraph()
    for variant in variants:
        name = variant.name
        if name.text == BASE_VARIANT or name.text in graph:
            diagnostics.add_error(f"there is already a variant `{name.text}`", name.span, "choose another name")
        graph.add_node(name.text, variant=variant)
    if len(variants) >= MAX_VARIANTS:
        raise _make_variant_limit_error(variants[-1].name.span)
    for variant in variants:
        for parent in variant.parents:
            if parent.text in graph:
                graph.add_edge(parent.text, variant.name.text, span=parent.span)
            elif parent.text != BASE_VARIANT:
                hint = suggest_name(parent.text, [BASE_VARIANT, *graph])
                diagnostics.add_error(f"unknown variant `{parent.text}`", parent.span, hint)
    diagnostics.raise_errors()
    if not nx.is_directed_acyclic_graph(graph):
        cycle = nx.find_cycle(graph)
        path = " from ".join(reversed([cycle[0][0], *(child for _, child in cycle)]))
        raise make_error(f"variants inherit in a cycle: {path}", graph.edges[cycle[0]]["span"], "remove one `from`")
    return graph


def _find_active_sweeps(blocks: list[StatementBlock]) -> tuple[list[_SweepCall], dict[int, tree.Value]]:
    """Return the sweeps of `blocks` that take effect, and a placeholder for each that a later block overrides.

    A placeholder is the sweep's first value, keyed by the `id` of its call, so that it does not multiply the variant.
    """
    last_block_names: dict[tuple[str, str, str], str] = {}  # by `_list_option_keys`: the last block that sets it
    for block in blocks:
        for statement in block.statements:
            options = [option.name.text for option in statement.options]
            if statement.values:
                options.append("")  # stands for the statement's values
            for option in options:
                last_block_names |= dict.fromkeys(_list_option_keys(statement, option), block.name)

    active_sweeps = []
    placeholders = {}
    for block in blocks:
        for sweep in _iter_sweeps(block):
            if any(last_block_names[key] == block.name for key in _list_option_keys(sweep.statement, sweep.option)):
                active_sweeps.append(sweep)
            else:
                placeholders[id(sweep.call)] = sweep.call.items[0]
    return active_sweeps, placeholders


def _list_option_keys(statement: tree.Statement, option: str) -> list[tuple[str, str, str]]:
    """List a (kind, subject, option) key for each subject for which `statement` sets `option`."""
    kind = statement.kind.text
    if kind == "data" or not statement.subjects:
        return [(kind, "", option)]
    return [(kind, subject.text, option) for subject in statement.subjects]


def _iter_sweeps(block: StatementBlock) -> Iterator[_SweepCall]:
    for statement in block.statements:
        for value in statement.values:
            for label, call in _iter_value_sweeps(value, statement.subjects[0].text):
                yield _SweepCall(statement, "", label, call)
        for option in statement.options:
            for label, call in _iter_value_sweeps(option.value, option.name.text):
                yield _SweepCall(statement, option.name.text, label, call)


def _iter_value_sweeps(value: tree.Value, label: str) -> Iterator[tuple[str, tree.Call]]:
    """Yield each `sweep` call in `value`, with the name of the innermost option around it, or else with `label`."""
    if isinstance(value, tree.Atom):
        return
    nested_sweeps = [sweep for item in value.items for sweep in _iter_value_sweeps(item, label)]
    if isinstance(value, tree.Call):
        for option in value.options:
            nested_sweeps += _iter_value_sweeps(option.value, option.name.text)
        if value.name.text == "sweep":
            has_duplicates = len(set(map(_format_swept_value, value.items))) < len(value.items)
            if nested_sweeps or value.options or not value.items or has_duplicates:
                raise make_error("`sweep` takes a list of different values", value.span, "write sweep(1, 1.05, 1.2)")
            yield label, value
    yield from nested_sweeps


def _format_swept_value(value: tree.Value) -> str:
    """Format `value` for a variant's name, where text has no quotes."""
    return value.text if isinstance(value, tree.Atom) else tree.format_value(value)


def _substitute_block(block: StatementBlock, substitutions: _Substitutions) -> StatementBlock:
    if not substitutions:
        return block
    statements = []
    for statement in block.statements:
        values = tuple(_substitute_value(value, substitutions) for value in statement.values)
        options = _substitute_options(statement.options, substitutions)
        statements.append(replace(statement, values=values, options=options))
    return replace(block, statements=tuple(statements))


def _substitute_options(options: tuple[tree.Option, ...], substitutions: _Substitutions) -> tuple[tree.Option, ...]:
    return tuple(tree.Option(option.name, _substitute_value(option.value, substitutions)) for option in options)


def _substitute_value(value: tree.Value, substitutions: _Substitutions) -> tree.Value:
    if isinstance(value, tree.Atom) or id(value) in substitutions:
        return substitutions.get(id(value), value)
    value = replace(value, items=tuple(_substitute_value(item, substitutions) for item in value.items))
    if isinstance(value, tree.Call):
        return replace(value, options=_substitute_options(value.options, substitutions))
    return value
