"""Differences between a hierarchy and a flat variant, other than the intermediate tasks, that confound a comparison."""

from collections.abc import Iterator
from itertools import product

from taskgraph.graph.ablations import find_dropped_tasks
from taskgraph.graph.blend_inputs import find_blend_inputs
from taskgraph.graph.options.node_options import Linear
from taskgraph.graph.options.option_model import Options
from taskgraph.graph.options.source_options import Category, Columns
from taskgraph.graph.plan import Input, Plan, Task
from taskgraph.graph.plan_summary import diff_choices

REPORTING_OPTIONS = ("by", "goal")  # these affect only what is reported


def is_flat(plan: Plan) -> bool:
    """Return whether `plan` has no intermediate tasks."""
    return set(plan.tasks) == set(plan.goals)


def list_changed_options(first: Options, second: Options) -> list[str]:
    """Return the names of the options that differ between `first` and `second`, except `REPORTING_OPTIONS`."""
    second_values = dict(second)
    return [
        name for name, value in first if repr(value) != repr(second_values.get(name)) and name not in REPORTING_OPTIONS
    ]


def find_confounds(hierarchy: Plan, flat: Plan) -> list[str]:
    """Describe each confounding difference between `hierarchy` and `flat`, as a phrase for the report.

    If there is none, a difference in their scores is due to the intermediate tasks.
    """
    confounds = list(dict.fromkeys(_describe_changed_settings(hierarchy, flat)))
    if not confounds and not find_dropped_tasks(hierarchy, flat):
        confounds.append("what feeds each node")
    shared_goals = set(hierarchy.goals) & set(flat.goals)
    if any(_find_blended_inputs(hierarchy, goal) != _find_blended_inputs(flat, goal) for goal in shared_goals):
        confounds.append("the inputs that the goal's trees and second net may read")
    return confounds + list(dict.fromkeys(_describe_extra_capacity(hierarchy, flat)))


def find_tasks_with_extra_capacity(hierarchy: Plan) -> list[str]:
    """Return the intermediate tasks of `hierarchy` with a hidden layer over the inputs that a goal can train freely."""
    unconstrained = hierarchy.nodes.keys() - hierarchy.constrained_nodes
    trained_by_consumer = {
        feed.node for task in hierarchy.tasks.values() for feed in task.feeds if feed.passes_gradient
    }
    return [
        name
        for name, task in hierarchy.tasks.items()
        if name in unconstrained & trained_by_consumer
        and any(_has_trainable_hidden_layer(plan.tasks[name]) for plan in hierarchy.alternatives)
        and any(feed.node in hierarchy.inputs for feed in task.feeds)
    ]


def _find_blended_inputs(plan: Plan, goal: str) -> set[str]:
    """Return the tabular inputs that the blend of `goal` reads. By default, a blend reads no text or files."""
    inputs = (plan.inputs[name] for name in find_blend_inputs(plan, plan.tasks[goal]))
    return {node.name for node in inputs if all(isinstance(source, Columns | Category) for source in node.sources)}


def _has_trainable_hidden_layer(task: Task) -> bool:
    return not (task.options.frozen or isinstance(task.options.net, Linear))


def _get_input_sources(plan: Plan) -> dict[str, str]:
    return {name: repr(node.sources) for name, node in plan.inputs.items()}


def _describe_changed_settings(first: Plan, second: Plan) -> Iterator[str]:
    """Yield a phrase, perhaps more than once, for each setting that differs between `first` and `second`."""
    if (first.data.file, first.data.columns) != (second.data.file, second.data.columns):
        yield "their table"
    if first.goals != second.goals:
        yield "their goals"
    if _get_input_sources(first) != _get_input_sources(second):
        yield "their inputs"
    options = list_changed_options(first.data.options, second.data.options)
    options += list_changed_options(first.train, second.train)
    for goal in first.goals:
        first_stages = [stage.options for stage in first.stages if goal in stage.tasks]
        second_stages = [stage.options for stage in second.stages if goal in stage.tasks]
        if set(map(repr, first_stages)) != set(map(repr, second_stages)):
            options += [name for pair in product(first_stages, second_stages) for name in list_changed_options(*pair)]
    yield from (f"`{name}`" for name in options)
    for statement, option in diff_choices(first, second):
        if not option:
            yield "their inputs"
        elif statement.kind in ("task", "layer"):
            yield f"`{option}` of {statement.name}"
        else:
            yield f"`{option}`"
    for name, node in second.nodes.items():
        counterpart = first.nodes.get(name, node)
        if not isinstance(node, Input) and not isinstance(counterpart, Input):
            yield from (f"`{option}` of {name}" for option in list_changed_options(node.options, counterpart.options))


def _describe_extra_capacity(hierarchy: Plan, flat: Plan) -> Iterator[str]:
    """Yield a phrase for each net or hidden layer that only `hierarchy` has, and that its goal may have used."""
    flat_nets = {str(node.options.net) for node in flat.nodes.values() if not isinstance(node, Input)}
    for node in hierarchy.nodes.values():
        if isinstance(node, Input):
            continue
        net = node.options.net
        if node.name not in flat.nodes and not isinstance(net, Linear) and str(net) not in flat_nets:
            yield f"the net `{net}`, which only {hierarchy.name} has"
        for feed in node.feeds:
            if feed.kind == "hidden" and feed.node not in flat.nodes:
                yield f"the hidden layer of {feed.node}"
