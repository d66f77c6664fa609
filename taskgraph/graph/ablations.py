"""The variants of `run --ablate`: the flat model, and the base without each auxiliary (non-goal) task."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from taskgraph.diagnostics import Diagnostic, Source
from taskgraph.graph.plan import Feed, Input, Plan, Spec, Task, find_reachable
from taskgraph.graph.plan_summary import diff_choices
from taskgraph.graph.spec import build_spec
from taskgraph.syntax.parser import parse


def add_ablations(spec: Spec) -> Spec:
    """Return `spec` with a variant appended to its text for each ablation that it does not already have."""
    base = spec.base
    auxiliary_tasks = tuple(name for name in base.tasks if name not in base.goals)
    if not auxiliary_tasks:
        hint = "name the tasks that matter, and the others are left out in turn: train { goal = name }"
        warning = Diagnostic("every task is a goal, so there is nothing to ablate", None, hint, "warning")
        return replace(spec, warnings=(*spec.warnings, warning))

    # With one auxiliary task the two keys are equal, and the variant is named `flat`.
    ablation_names = {(name,): f"without_{name}" for name in auxiliary_tasks} | {auxiliary_tasks: "flat"}
    existing_ablations = {find_dropped_tasks(base, plan) for plan in spec.plans.values()}
    used_names = {plan.sweep.family if plan.sweep else plan.name for plan in spec.plans.values()}
    unused_layers = _list_variant_only_layers(spec)
    variant_texts = []
    for dropped_tasks, preferred_name in ablation_names.items():
        if dropped_tasks in existing_ablations:
            continue
        name = _make_unique_name(preferred_name, used_names)
        used_names.add(name)
        statements = _format_ablation_statements(base, dropped_tasks, unused_layers)
        variant_texts.append("\n  ".join([f"variant {name} {{", *statements]) + "\n}\n")
    if not variant_texts:
        return spec

    source = Source(spec.source.name, "\n".join([spec.source.text, "# Ablations of the base.", *variant_texts]))
    extended_spec = build_spec(source, base.data.directory, spec.overrides, base.data.file)
    return replace(spec, source=source, plans={**extended_spec.plans, **spec.plans})  # existing plans keep their tables


def find_dropped_tasks(base: Plan, plan: Plan) -> tuple[str, ...]:
    """Return the tasks of `base` that `plan` omits, or an empty tuple if it also differs in any other way."""
    dropped_tasks = tuple(name for name in base.tasks if name not in plan.nodes)
    if not dropped_tasks or plan.goals != base.goals or not has_same_settings(base, plan) or diff_choices(base, plan):
        return ()
    expected_feeds = _rewire_feeds(base, dropped_tasks)
    for name, node in plan.nodes.items():
        if isinstance(node, Input):
            continue
        base_node = base.nodes.get(name)
        if name not in expected_feeds or set(node.feeds) != set(expected_feeds[name]):
            return ()
        if not isinstance(base_node, type(node)) or repr(node.options) != repr(base_node.options):
            return ()
    base_stages = {stage.name: stage for stage in base.stages}
    if any(repr(stage.options) != repr(base_stages.get(stage.name, stage).options) for stage in plan.stages):
        return ()
    return dropped_tasks


def has_same_settings(first: Plan, second: Plan) -> bool:
    """Return whether `first` and `second` read the same inputs from the same rows, with the same training options."""
    return _summarize_settings(first) == _summarize_settings(second)


def _summarize_settings(plan: Plan) -> object:
    """Return a comparable summary of `plan`'s data, inputs and `train` options, without `by` and `goal`."""
    inputs = {name: repr(node.sources) for name, node in plan.inputs.items()}
    data_options = plan.data.options.model_copy(update={"by": ()})
    train_options = plan.train.model_copy(update={"goal": ()})
    return plan.data.file, plan.data.columns, inputs, repr(data_options), repr(train_options)


def _make_unique_name(preferred_name: str, used_names: Collection[str]) -> str:
    name = preferred_name
    suffix = 2
    while name in used_names:
        name = f"{preferred_name}_{suffix}"
        suffix += 1
    return name


def _list_variant_only_layers(spec: Spec) -> list[str]:
    """List the layers that the base declares and does not use. An ablation drops them, or one might lose all feeds."""
    declarations = [
        (statement.kind.text, subject.text)
        for statement in parse(spec.source).statements
        for subject in statement.subjects
    ]
    excluded_names = {*spec.base.nodes, *(name for kind, name in declarations if kind == "let")}
    return list(dict.fromkeys(name for kind, name in declarations if kind == "layer" and name not in excluded_names))


def _format_ablation_statements(
    base: Plan, dropped_tasks: Collection[str], unused_layers: Iterable[str]
) -> Iterator[str]:
    """Yield the statements of the variant that is `base` without `dropped_tasks` and `unused_layers`."""
    yield f"drop {', '.join([*dropped_tasks, *unused_layers])}"
    for name, feeds in _rewire_feeds(base, dropped_tasks).items():
        node = base.nodes[name]
        if not isinstance(node, Input) and any(feed.node in dropped_tasks for feed in node.feeds):
            feed_texts = list(dict.fromkeys(str(feed) for feed in feeds if not feed.each))
            if branches := ", ".join(str(feed) for feed in feeds if feed.each):
                feed_texts.insert(0, f"each({branches})")
            yield f"{'task' if isinstance(node, Task) else 'layer'} {name} <- {', '.join(feed_texts)}"
    yield f"train {{ goal = [{', '.join(base.goals)}] }}"


def _rewire_feeds(base: Plan, dropped_tasks: Collection[str]) -> dict[str, tuple[Feed, ...]]:
    """Return the feeds of each remaining task and layer of `base` once `dropped_tasks` are removed.

    A node inherits the feeds that reached it only through dropped tasks, so an ablation removes labels, not inputs.
    """
    feeds_by_node: dict[str, tuple[Feed, ...]] = {}
    predecessors: dict[str, list[str]] = {name: [] for name in base.inputs}
    for name, node in base.nodes.items():
        if isinstance(node, Input):
            continue
        feeds = [feed for feed in node.feeds if feed.node not in dropped_tasks and feed.pair not in dropped_tasks]
        dropped_feeds = [feed for feed in node.feeds if feed.node in dropped_tasks]
        inherited_feeds = [feed for dropped_feed in dropped_feeds for feed in feeds_by_node[dropped_feed.node]]
        upstream_nodes = find_reachable(predecessors, (feed.node for feed in feeds))
        feeds += dict.fromkeys(feed for feed in inherited_feeds if feed.node not in upstream_nodes and not feed.pair)
        if not isinstance(node, Task) or sum(feed.each for feed in feeds) == 1:  # `each` needs a label and two branches
            feeds = [replace(feed, each=False) for feed in feeds]
        feeds_by_node[name] = tuple(dict.fromkeys(feeds))
        predecessors[name] = [feed.node for feed in feeds]
    return {name: feeds for name, feeds in feeds_by_node.items() if name not in dropped_tasks}
