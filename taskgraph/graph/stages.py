"""Reads the stages of a draft, or builds the default ones."""

import re
from collections.abc import Iterable, Mapping

from taskgraph.diagnostics import DiagnosticCollector, Span, find_closest_name, make_error, suggest_name
from taskgraph.graph.draft import Draft, DraftEntry
from taskgraph.graph.options.train_options import StageOptions
from taskgraph.graph.plan import Feed, Input, Layer, Node, Stage, Task, find_reachable, get_feeds, has_trees
from taskgraph.graph.statements import STATEMENT_SHAPES, read_options
from taskgraph.syntax import tree

DEFAULT_STAGE = re.compile(r"pretrain[0-9]*|joint")  # the names that `build_default_stages` gives


def read_stages(draft: Draft, diagnostics: DiagnosticCollector) -> tuple[Stage, ...]:
    """Return the stages that `draft` declares, except those that a variant has emptied."""
    stages = []
    for entry in draft.stages.values():
        with diagnostics.catch_errors():
            stage = _read_stage(entry, draft, diagnostics)
            if stage.tasks:
                stages.append(stage)
    for entry in draft.stages.values():
        if stages and entry.values is None and DEFAULT_STAGE.fullmatch(entry.name):
            message = f"the stage `{entry.name}` has no tasks, so its options do nothing"
            diagnostics.add_warning(message, entry.span, "the default stages exist only where the spec lists none")
    return tuple(stages)


def _read_stage(entry: DraftEntry, draft: Draft, diagnostics: DiagnosticCollector) -> Stage:
    """Build the stage of `entry`. Only a default stage may have options and no list of tasks."""
    if entry.values is None and not DEFAULT_STAGE.fullmatch(entry.name):
        closest_name = find_closest_name(entry.name, (name for name, other in draft.stages.items() if other.values))
        example = STATEMENT_SHAPES["stage"].example
        hint = f"did you mean `{closest_name}`?" if closest_name else f"for example: {example}"
        raise make_error(f"the stage `{entry.name}` has no tasks", entry.span, hint)
    tasks = resolve_task_names(entry.values or (), draft, diagnostics)
    return Stage(entry.name, tasks, _read_stage_options(draft, entry, entry.span))


def build_default_stages(draft: Draft, nodes: Mapping[str, Node], span: Span) -> tuple[Stage, ...]:
    """Build the stages of a spec that lists none: any `pretrain` stages, then `joint` with all tasks of `nodes`.

    The `pretrain` stages train the constrained tasks, the frozen tasks and the sources of `oof` feeds. The source of
    an `oof` feed trains in an earlier stage than its consumer. A task with trees trains after the nodes that it reads,
    and before the nodes that read it.
    """
    tasks = [name for name, node in nodes.items() if isinstance(node, Task)]
    depths: dict[str, int] = {}  # by node: the largest number of stage boundaries on a path to it
    for name, node in nodes.items():
        feed_depths = (depths[feed.node] + int(_needs_earlier_stage(feed, node, nodes)) for feed in get_feeds(node))
        depths[name] = max(feed_depths, default=0)
    pretrained_tasks = _find_pretrained_tasks(nodes, depths)

    tasks_by_stage = {}
    for number, depth in enumerate(sorted({depths[name] for name in pretrained_tasks}), 1):
        stage_name = "pretrain" if number == 1 else f"pretrain{number}"
        tasks_by_stage[stage_name] = tuple(name for name in tasks if name in pretrained_tasks and depths[name] == depth)
    tasks_by_stage["joint"] = tuple(tasks)
    return tuple(
        Stage(name, stage_tasks, _read_stage_options(draft, draft.stages.get(name), span))
        for name, stage_tasks in tasks_by_stage.items()
    )


def _needs_earlier_stage(feed: Feed, consumer: Node, nodes: Mapping[str, Node]) -> bool:
    """Return whether the source of `feed` must be trained in a stage before that of `consumer`."""
    source = nodes[feed.node]
    return feed.kind == "oof" or has_trees(source) or (has_trees(consumer) and not isinstance(source, Input))


def _find_pretrained_tasks(nodes: Mapping[str, Node], depths: Mapping[str, int]) -> set[str]:
    """Return the tasks of `nodes` that must be trained before the `joint` stage."""
    tasks = {name: node for name, node in nodes.items() if isinstance(node, Task)}
    early_nodes = {  # those that must be trained before `joint`
        feed.node for node in nodes.values() for feed in get_feeds(node) if _needs_earlier_stage(feed, node, nodes)
    }
    # A layer has no label, so the other tasks that read it must train it for the trees.
    layer_edges = {
        name: [feed.node for feed in get_feeds(node) if isinstance(nodes[feed.node], Layer)]
        for name, node in nodes.items()
    }
    for layer in early_nodes - tasks.keys():
        early_nodes |= {
            name for name in tasks if depths[name] == depths[layer] and layer in find_reachable(layer_edges, [name])
        }
    early_nodes |= {name for name, task in tasks.items() if task.options.epsilon is not None or task.options.frozen}
    # A constraint restricts all that is upstream, so the tasks there must have learned their labels by then.
    feed_edges = {name: [feed.node for feed in get_feeds(node)] for name, node in nodes.items()}
    return find_reachable(feed_edges, early_nodes) & tasks.keys()


def resolve_task_names(values: Iterable[tree.Value], draft: Draft, diagnostics: DiagnosticCollector) -> tuple[str, ...]:
    """Expand `values` to distinct names, omitting dropped nodes. Report each name that is not a task of `draft`."""
    tasks = dict.fromkeys(name for name, entry in draft.nodes.items() if entry.kind == "task")
    words = [word for word in draft.lists.expand_names(values) if word.text not in draft.dropped]
    for word in words:
        if word.text not in tasks:
            hint = "list the tasks that it feeds" if word.text in draft.nodes else suggest_name(word.text, tasks)
            diagnostics.add_error(f"`{word.text}` is not a task", word.span, hint)
    return tuple(dict.fromkeys(word.text for word in words))


def _read_stage_options(draft: Draft, entry: DraftEntry | None, span: Span) -> StageOptions:
    """Validate the options of the stage `entry`, with those of `train` as defaults."""
    train_options = draft.get_options("train")
    defaults = {name: option for name, option in train_options.items() if name in StageOptions.model_fields}
    return read_options(StageOptions, (defaults | (entry.options if entry else {})).values(), span)
