"""Finds and checks the input that each `pretrained` net reads, and derives the plan's defaults that depend on it."""

from collections.abc import Mapping

from taskgraph.diagnostics import DiagnosticCollector, format_list
from taskgraph.graph.levels import find_word_context_nodes, has_word_source
from taskgraph.graph.options.node_options import Pretrained
from taskgraph.graph.options.source_options import DefaultText, InputSource, MediaSource, Word
from taskgraph.graph.plan import Input, Layer, Node, Plan, Task, find_reachable

DEFAULT_MEMBER_COUNT = 5  # networks that are averaged in each fold, unless an encoder is trained


def find_encodable_sources(node: Input) -> list[InputSource]:
    """Return the sources of `node` that an encoder would read: its media files, or else its texts."""
    media_sources: list[InputSource] = [source for source in node.sources if isinstance(source, MediaSource)]
    return media_sources or [source for source in node.sources if isinstance(source, DefaultText | Word)]


def find_encodable_inputs(node: Layer | Task, nodes: Mapping[str, Node]) -> list[Input]:
    """Return the inputs that feed `node` directly and have a source that an encoder can read."""
    feeding_nodes = (nodes[name] for name in dict.fromkeys(feed.node for feed in node.feeds))
    return [other for other in feeding_nodes if isinstance(other, Input) and find_encodable_sources(other)]


def find_pretrained_nodes(nodes: Mapping[str, Node]) -> dict[str, Pretrained]:
    """Return the `pretrained` net of each of `nodes` that has one."""
    nets = {name: node.options.net for name, node in nodes.items() if not isinstance(node, Input)}
    return {name: net for name, net in nets.items() if isinstance(net, Pretrained)}


def get_default_member_count(nodes: Mapping[str, Node]) -> int | None:
    """Return the default of `members` for `nodes`, or None if the data decides whether an encoder is fine-tuned.

    It is 1 where an encoder is trained, because each member would need its own copy.
    """
    if find_word_context_nodes(nodes):
        return 1
    tune_modes = {net.tune for net in find_pretrained_nodes(nodes).values()} - {"none"}
    if not tune_modes:
        return DEFAULT_MEMBER_COUNT
    return None if tune_modes == {"auto"} else 1


def count_training_stages(plan: Plan, name: str) -> int:
    """Count the stages of `plan` that update the node `name`, up to the one after which it is frozen."""
    gradient_edges = {
        node.name: [] if isinstance(node, Input) else [feed.node for feed in node.feeds if feed.passes_gradient]
        for node in plan.nodes.values()
    }
    stage_count = 0
    for stage in plan.stages:
        if name in find_reachable(gradient_edges, stage.tasks):
            stage_count += 1
        if name in plan.find_upstream(task for task in stage.tasks if plan.tasks[task].options.frozen):
            break
    return stage_count


def check_encoders(plan: Plan, diagnostics: DiagnosticCollector) -> None:
    """Report media files that no `pretrained` net reads, and such nets that do not have exactly one input."""
    for node in plan.nodes.values():
        if not isinstance(node, Input):
            _check_node(node, find_encodable_inputs(node, plan.nodes), diagnostics)


def _check_node(node: Layer | Task, inputs: list[Input], diagnostics: DiagnosticCollector) -> None:
    """Check the net of `node` against `inputs`, which are those of its inputs that an encoder can read."""
    media_sources = [
        (input_node.name, source)
        for input_node in inputs
        for source in input_node.sources
        if isinstance(source, MediaSource)
    ]
    if not isinstance(node.options.net, Pretrained):
        if media_sources:
            input_name, source = media_sources[0]
            message = f"`{input_name}` is {source.kind} files, which only a pretrained net can read"
            span = next(feed.span for feed in node.feeds if feed.node == input_name)
            hint = f'give `{node.name}` {{ net = pretrained("model") }}, or write embed("{source.column}", model = ...)'
            diagnostics.add_error(message, span, hint)
        return

    span = node.options.get_span("net")
    if not inputs:
        hint = 'feed it an input of text("column"), image("column") or audio("column"), or give it `net = auto`'
        diagnostics.add_error(f"`{node.name}` has nothing for its pretrained net to read", span, hint)
        return
    sources = find_encodable_sources(inputs[0])
    if len(inputs) > 1:
        names = [f"`{input_node.name}`" for input_node in inputs]
    elif len(media_sources) > 1 or (has_word_source(inputs[0]) and len(sources) > 1):
        names = list(map(str, sources))
    else:
        return
    hint = "give each its own layer; or, to join texts, list their columns in one input"
    diagnostics.add_error(f"a pretrained net reads one input, and `{node.name}` has {format_list(names)}", span, hint)
