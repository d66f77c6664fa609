"""Warnings about parts of a spec that have no effect in any variant."""

from collections.abc import Iterator, Mapping, Sequence

from taskgraph.diagnostics import DiagnosticCollector, Span
from taskgraph.graph.draft import Draft
from taskgraph.graph.plan import Plan, Task
from taskgraph.graph.plan_summary import summarize_plan
from taskgraph.graph.variants import VariantDefinition
from taskgraph.syntax import tree


def warn_unused(candidates: Sequence[tuple[Draft, Plan]], diagnostics: DiagnosticCollector) -> None:
    """Warn of each node, list and task option that has no effect in any of `candidates`."""
    used_nodes = {name for _, plan in candidates for name in plan.nodes}
    used_lists = {name for draft, _ in candidates for name in draft.lists.used_names}
    for draft, _ in candidates:
        for name, entry in draft.nodes.items():
            if name not in used_nodes:
                hint = "feed it to a task, or remove it"
                diagnostics.add_warning(f"no task uses the {entry.kind} `{name}`", entry.span, hint)
        for name, statement in draft.lists.definitions.items():
            if name not in used_lists:
                diagnostics.add_warning(f"nothing uses the list `{name}`", statement.subjects[0].span, "remove it")
    _warn_ineffective_options(candidates, diagnostics)


def warn_duplicate_variants(
    variants: Sequence[VariantDefinition], plans: Mapping[str, Plan], diagnostics: DiagnosticCollector
) -> None:
    """Warn of each of `variants` whose plan equals that of an earlier one."""
    if len(variants) <= 1:
        return
    names_by_summary: dict[str, str] = {}
    for variant in variants:
        first_name = names_by_summary.setdefault(repr(summarize_plan(plans[variant.name])), variant.name)
        if first_name != variant.name:
            message = f"`{variant.name}` is the same experiment as `{first_name}`"
            diagnostics.add_warning(message, variant.span, "run only one of them")


def _warn_ineffective_options(candidates: Sequence[tuple[Draft, Plan]], diagnostics: DiagnosticCollector) -> None:
    """Warn of each option whose prerequisite is met in none of the tasks and `candidates` that it applies to."""
    prerequisites: dict[Span, tuple[str, str]] = {}  # by the span of an option: its name and its prerequisite
    effective_spans = set()
    for draft, plan in candidates:
        for task in plan.tasks.values():
            for option, prerequisite, is_met in _iter_prerequisites(task, draft, plan):
                prerequisites[option.name.span] = option.name.text, prerequisite
                if is_met:
                    effective_spans.add(option.name.span)
    for span, (name, prerequisite) in prerequisites.items():
        if span not in effective_spans:
            diagnostics.add_warning(f"`{name}` has no effect here", span, f"it needs {prerequisite}")


def _iter_prerequisites(task: Task, draft: Draft, plan: Plan) -> Iterator[tuple[tree.Option, str, bool]]:
    """Yield each option of `task` that has a prerequisite, a description of that, and whether it is met."""
    options = draft.get_options("task") | draft.nodes[task.name].options
    for name in options.keys() & {"reference", "gate_on", "enforce"}:
        yield options[name], "an `epsilon` on the same task", task.options.epsilon is not None
    if task.options.select:
        has_input = any(feed.kind == "features" and not plan.graph.pred[feed.node] for feed in task.feeds)
        yield options["select"], "an input that feeds the task directly", has_input
