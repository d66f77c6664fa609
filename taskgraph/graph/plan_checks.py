"""The errors and warnings that need a whole plan: label leakage, stage order, freezing and constraints."""

from collections import defaultdict
from collections.abc import Mapping

from taskgraph.diagnostics import DiagnosticCollector
from taskgraph.graph.blend_inputs import check_blends
from taskgraph.graph.options.data_options import Forward
from taskgraph.graph.options.node_options import GradientFreeNet, Linear
from taskgraph.graph.plan import (
    Input,
    Plan,
    Task,
    find_reachable,
    get_feeds,
    has_trees,
    list_key_columns,
    matches_wildcard,
    normalize_name,
)

_StageIndices = Mapping[str, int]  # by the name of a task, the index of the first stage that lists it


def check_plan(plan: Plan, diagnostics: DiagnosticCollector) -> None:
    """Add the errors and warnings of `plan` to `diagnostics`."""
    nodes_by_stage = [plan.find_upstream(stage.tasks) for stage in plan.stages]
    first_stages: dict[str, int] = {}
    for index, stage in enumerate(plan.stages):
        for name in stage.tasks:
            first_stages.setdefault(name, index)
    _check_columns(plan, diagnostics)
    _check_training(plan, nodes_by_stage, first_stages, diagnostics)
    _check_constraints(plan, first_stages, diagnostics)
    _check_trees(plan, first_stages, diagnostics)
    check_blends(plan, diagnostics)
    _check_feeds(plan, nodes_by_stage, first_stages, diagnostics)


def _check_columns(plan: Plan, diagnostics: DiagnosticCollector) -> None:
    """Report inputs that name a downstream label or a key column, and labels that are the group."""
    tasks_by_label = defaultdict(list)
    for task in plan.tasks.values():
        tasks_by_label[normalize_name(task.label)].append(task)
    wildcard_labels = [label for label in tasks_by_label if "*" in label]
    options = plan.data.options
    # The weights, and the time column of a forward split, are legitimate inputs.
    key_columns = set(map(normalize_name, list_key_columns(options))) - {normalize_name(options.weights or "")}
    if isinstance(options.split, Forward):
        key_columns.discard(normalize_name(options.split.column or ""))

    for node in plan.inputs.values():
        for source in node.sources:
            column = normalize_name(source.column)
            labels = []
            if "*" not in column:  # a wildcard input never matches a label
                labels = [column, *(label for label in wildcard_labels if matches_wildcard(label, column))]
            tasks = [task for label in labels for task in tasks_by_label.get(label, ())]
            downstream_names = find_reachable(plan.graph.succ, [node.name]) if tasks else set()
            for task in tasks:
                if task.name in downstream_names:
                    message = f'"{source.column}" is the label of `{task.name}`, and an input upstream of it'
                    hint = "remove the column: the task would read its own answer"
                    diagnostics.add_error(message, source.get_span(), hint)
            if column in key_columns:
                message = f'"{source.column}" is an id, group or split column, and an input'
                hint = "remove it: what a model learns from it does not generalize to new rows"
                diagnostics.add_warning(message, source.get_span(), hint)
    for task in tasks_by_label.get(normalize_name(options.group or ""), ()):
        hint = "a group is never in both training and test rows, so no test class is ever seen"
        diagnostics.add_warning(f"the label of `{task.name}` is the group", task.options.get_span("label"), hint)


def _check_feeds(
    plan: Plan, nodes_by_stage: list[set[str]], first_stages: _StageIndices, diagnostics: DiagnosticCollector
) -> None:
    """Check the `hidden`, `oof` and `truth` feeds of `plan`."""
    for name, node in plan.nodes.items():
        first_use = next((index for index, names in enumerate(nodes_by_stage) if name in names), len(nodes_by_stage))
        for feed in get_feeds(node):
            source = plan.nodes[feed.node]
            if feed.kind == "oof" and first_stages.get(feed.node, first_use) >= first_use:
                hint = f"list `{feed.node}` in a stage before the first that trains `{name}`"
                diagnostics.add_error(f"`{feed}` is needed before `{feed.node}` is trained", feed.span, hint)
            if not isinstance(source, Task):
                continue
            if feed.kind == "hidden" and isinstance(source.options.net, Linear | GradientFreeNet):
                message = f"`{feed.node}` is {source.options.net.kind}, so it has no hidden layer"
                hint = f"give `{feed.node}` a net such as mlp(16), or use its feeds directly"
                diagnostics.add_error(message, feed.span, hint)
            has_same_label = isinstance(node, Task) and normalize_name(node.label) == normalize_name(source.label)
            if feed.kind == "truth" and has_same_label:
                hint = f"feed `{source.name}` or oof({source.name}) instead"
                diagnostics.add_warning(f"in training, `{feed}` gives `{name}` its own label", feed.span, hint)


def _check_training(
    plan: Plan, nodes_by_stage: list[set[str]], first_stages: _StageIndices, diagnostics: DiagnosticCollector
) -> None:
    """Report tasks that no stage lists, or that are frozen before their first stage."""
    freezes: dict[str, tuple[int, str]] = {}  # by node: the stage after which it is frozen, and the `frozen` task
    for name, node in reversed(list(plan.nodes.items())):
        causes = [freezes[consumer] for consumer in plan.graph.succ[name] if consumer in freezes]
        if isinstance(node, Task) and node.options.frozen and name in first_stages:
            causes.append((first_stages[name], name))
        if causes:
            freezes[name] = min(causes)
    for name, task in plan.tasks.items():
        if name not in first_stages:
            hint = "add it to a stage"
            if name in plan.goals or not any(name in names for names in nodes_by_stage):
                diagnostics.add_error(f"no stage trains `{name}`", task.span, hint)
            else:
                diagnostics.add_warning(f"no stage lists `{name}`, so its label is never used", task.span, hint)
        elif name in freezes and freezes[name][0] < first_stages[name]:
            stage_index, frozen_task = freezes[name]
            stage_name = plan.stages[stage_index].name
            hint = f"freezing `{frozen_task}` freezes all that is upstream; add `{name}` to the stage `{stage_name}`"
            diagnostics.add_warning(f"`{name}` is frozen before it learns its label", task.span, hint)


def _check_trees(plan: Plan, first_stages: _StageIndices, diagnostics: DiagnosticCollector) -> None:
    """Check that earlier stages train every node upstream of a task with trees. Trees fit first in their stage."""
    gradient_edges = {
        name: [feed.node for feed in get_feeds(node) if feed.passes_gradient and not has_trees(node)]
        for name, node in plan.nodes.items()
    }
    for name, task in plan.tasks.items():
        if not has_trees(task):
            continue
        for feed in task.feeds:
            if feed.each:
                hint = "give each input a task of its own"
                diagnostics.add_error("`each` trains nets, and not trees", feed.span, hint)
        if name not in first_stages:
            diagnostics.add_error(f"no stage grows the trees of `{name}`", task.span, "add it to a stage")
            continue
        earlier_tasks = (other for other, index in first_stages.items() if index < first_stages[name])
        trained_names = find_reachable(gradient_edges, earlier_tasks)
        untrained_names = plan.find_upstream([name]) - trained_names - {name} - plan.inputs.keys()
        for other, node in plan.nodes.items():
            is_fitted_in_same_stage = has_trees(node) and first_stages.get(other) == first_stages[name]
            if other in untrained_names and not is_fitted_in_same_stage:
                message = f"the trees of `{name}` pass back no gradient, so `{other}` must be trained before them"
                hint = f"feed `{name}` the inputs themselves, or train `{other}` in an earlier stage"
                diagnostics.add_error(message, task.options.get_span("net"), hint)
                break


def _check_constraints(plan: Plan, first_stages: _StageIndices, diagnostics: DiagnosticCollector) -> None:
    """Warn of each `epsilon` on a task whose output no later stage can change."""
    gradient_edges = {
        name: [feed.node for feed in get_feeds(node) if feed.passes_gradient] for name, node in plan.nodes.items()
    }
    last_updates = {  # by node: the last stage that updates its weights
        name: index for index, stage in enumerate(plan.stages) for name in find_reachable(gradient_edges, stage.tasks)
    }
    last_changes: dict[str, int] = {}  # by node: the last stage that can change its output
    for name, node in plan.nodes.items():
        last_update = -1 if isinstance(node, Input) else last_updates.get(name, -1)
        last_changes[name] = max([last_update, *(last_changes[feed.node] for feed in get_feeds(node))])
        if not isinstance(node, Task) or not node.options.is_gated or name not in first_stages:
            continue
        if last_changes[name] <= first_stages[name]:
            hint = f"a constraint binds after the first stage that lists `{name}`, and no later stage can change it"
            diagnostics.add_warning(f"the epsilon of `{name}` never binds", node.options.get_span("epsilon"), hint)
