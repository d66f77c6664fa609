"""Converts the inputs, layers and tasks of a draft to nodes, and links them into a DAG."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

import networkx as nx

from taskgraph.diagnostics import DiagnosticCollector, find_closest_name, make_error, suggest_name
from taskgraph.graph.draft import Draft, DraftEntry
from taskgraph.graph.option_docs import FEEDS
from taskgraph.graph.options.node_options import GradientFreeNet, LayerOptions, Linear, TaskOptions
from taskgraph.graph.options.option_model import Options, resolve_choice
from taskgraph.graph.options.source_options import SOURCES, Columns, InputSource
from taskgraph.graph.plan import Feed, FeedKind, Input, Layer, Node, Task, has_trees
from taskgraph.graph.registry import resolve_custom_source
from taskgraph.graph.statements import STATEMENT_SHAPES, read_options
from taskgraph.syntax import tree

PREDICTION_KEYS = ("id", "variant", "seed", "fold")  # columns of predictions.csv, which no task may be named after


def read_nodes(draft: Draft, diagnostics: DiagnosticCollector) -> dict[str, Node]:
    """Return the valid nodes of `draft` by name, and add the errors of the others to `diagnostics`."""
    nodes = {}
    for name, entry in draft.nodes.items():
        with diagnostics.catch_errors():
            nodes[name] = _read_node(entry, draft, diagnostics)
    return {name: _make_tree_feeds_out_of_fold(node, nodes) for name, node in nodes.items()}


def _make_tree_feeds_out_of_fold(node: Node, nodes: dict[str, Node]) -> Node:
    """Turn each prediction feed of `node` from a task with trees into an `oof` feed.

    Trees fit their training rows far better than new ones, so a net would overweight their in-sample predictions.
    """
    if isinstance(node, Input):
        return node
    feeds = (
        replace(feed, kind="oof") if feed.kind == "prediction" and has_trees(nodes.get(feed.node)) else feed
        for feed in node.feeds
    )
    return replace(node, feeds=tuple(dict.fromkeys(feeds)))


def build_dag(nodes: dict[str, Node]) -> nx.DiGraph:
    """Build the graph of `nodes`, with an edge from each feed to its consumer. Raise `SpecError` for a cycle."""
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(nodes)
    for node in nodes.values():
        if not isinstance(node, Input):
            graph.add_edges_from((feed.node, node.name, {"span": feed.span}) for feed in node.feeds)
    if not nx.is_directed_acyclic_graph(graph):
        cycle = nx.find_cycle(graph)
        path = " <- ".join(reversed([cycle[0][0], *(consumer for _, consumer in cycle)]))
        span = graph.edges[cycle[0]]["span"]
        raise make_error(f"the feeds form a cycle: {path}", span, "remove one of these feeds", code="feed_cycle")
    return graph


def _read_node(entry: DraftEntry, draft: Draft, diagnostics: DiagnosticCollector) -> Node:
    """Build the input, layer or task of `entry`, whose options override the `defaults` of `draft`."""
    if entry.values is None:
        closest_name = find_closest_name(entry.name, (name for name, other in draft.nodes.items() if other.values))
        example = STATEMENT_SHAPES[entry.kind].example
        hint = f"did you mean `{closest_name}`?" if closest_name else f"for example: {example}"
        raise make_error(f"`{entry.name}` has no {'columns' if entry.kind == 'input' else 'feeds'}", entry.span, hint)
    if not entry.values:
        raise make_error(f"`{entry.name}` is left with no feeds", entry.span, "drop it too, or give it new feeds")
    if entry.kind == "input":
        return Input(entry.name, entry.span, _read_sources(entry.values, diagnostics))

    feeds = _read_feeds(entry, draft, diagnostics)
    options = (draft.get_options(entry.kind) | entry.options).values()
    if entry.kind == "task":
        if entry.name in PREDICTION_KEYS:
            hint = f'rename the task, and add {{ label = "{entry.name}" }}'
            diagnostics.add_error(f"`{entry.name}` names a column of predictions.csv", entry.span, hint)
        return Task(entry.name, entry.span, feeds, _read_options_or_defaults(TaskOptions, options, entry, diagnostics))

    layer_options = _read_options_or_defaults(LayerOptions, options, entry, diagnostics)
    net_span = layer_options.get_span("net")
    if isinstance(layer_options.net, Linear):
        raise make_error("a layer needs a width, which `linear` lacks", net_span, "write mlp(64), or `auto`")
    if isinstance(layer_options.net, GradientFreeNet):
        kind = layer_options.net.kind
        raise make_error(f"`{kind}` needs a label, and a layer has none", net_span, f"give `{kind}` to a task")
    return Layer(entry.name, entry.span, feeds, layer_options)


def _read_options_or_defaults[Model: Options](
    model: type[Model], options: Iterable[tree.Option], entry: DraftEntry, diagnostics: DiagnosticCollector
) -> Model:
    """Validate `options` as `model`. After an error return defaults, so that a cycle is still detected."""
    with diagnostics.catch_errors():
        return read_options(model, options, entry.span)
    return model()


def _read_sources(values: Iterable[tree.Value], diagnostics: DiagnosticCollector) -> tuple[InputSource, ...]:
    sources = []
    for value in values:
        items = value.items if isinstance(value, tree.Sequence) and value.items else (value,)
        for item in items:
            with diagnostics.catch_errors():
                sources.append(_read_source(item))
    return tuple(sources)


def _read_source(value: tree.Value) -> InputSource:
    if isinstance(value, tree.Text):
        return Columns.from_tree([tree.Option(tree.Word("column", value.span), value)], value.span)
    if isinstance(value, tree.Call):
        return resolve_custom_source(value) or resolve_choice(value, SOURCES)
    raise make_error("an input is made of columns", value.span, f'columns go in quotes: "{value.span.text}"')


def _read_feeds(consumer: DraftEntry, draft: Draft, diagnostics: DiagnosticCollector) -> tuple[Feed, ...]:
    """Return the distinct feeds of the task or layer `consumer`."""
    feeds: list[Feed] = []
    for value in consumer.values or ():
        with diagnostics.catch_errors():
            feeds += _iter_feeds(value, consumer, draft)
    if len({feed for feed in feeds if feed.each}) == 1:  # a single branch needs no fusion
        feeds = [replace(feed, each=False) for feed in feeds]
    return tuple(dict.fromkeys(feeds))


def _iter_feeds(
    value: tree.Value, consumer: DraftEntry, draft: Draft, wrapper: str = "", is_in_each: bool = False
) -> Iterator[Feed]:
    """Yield the feeds that `value` gives `consumer`. `wrapper` names the call around it, such as `hard`, if any."""
    if isinstance(value, tree.Call):
        yield from _iter_call_feeds(value, consumer, draft, wrapper, is_in_each)
    elif not isinstance(value, tree.Word):
        hint = f"declare it: input name = {value.span.text}"
        raise make_error("a feed names an input, a layer or a task", value.span, hint)
    elif value.text not in draft.nodes:
        hint = suggest_name(value.text, [*draft.nodes, *draft.lists.definitions])
        raise make_error(f"unknown node `{value.text}`", value.span, hint, code="unknown_node")
    elif draft.nodes[value.text].kind == "task":
        yield Feed(value.text, cast(FeedKind, wrapper or "prediction"), is_in_each, value.span)
    elif wrapper:
        message = f"`{wrapper}` takes a task, and `{value.text}` is not one"
        raise make_error(message, value.span, f"feed `{value.text}` as it is")
    else:
        yield Feed(value.text, "features", is_in_each, value.span)


def _iter_call_feeds(
    call: tree.Call, consumer: DraftEntry, draft: Draft, wrapper: str, is_in_each: bool
) -> Iterator[Feed]:
    """Yield the feeds of `call`, such as `hard(task)` or `each(a, b)`. The parameters are those of `_iter_feeds`."""
    kind = call.name.text
    if kind not in FEEDS:
        hint = suggest_name(kind, FEEDS)
        if any(source.kind == kind for source in SOURCES):
            hint = f"declare it first: input name = {tree.format_value(call)}"
        raise make_error(f"`{kind}` is not a kind of feed", call.name.span, hint)
    if kind == "at":
        yield from _read_at_feeds(call, consumer, draft, is_nested=bool(wrapper or is_in_each))
        return
    is_each = kind == "each"
    if wrapper or (is_in_each and is_each) or call.options or not call.items:
        raise make_error(f"`{wrapper or kind}` takes names of nodes", call.span, f"write {wrapper or kind}(name)")
    if is_each and consumer.kind != "task":
        raise make_error("`each` needs a label, and a layer has none", call.span, "list the feeds without `each`")
    for item in call.items:
        yield from _iter_feeds(item, consumer, draft, "" if is_each else kind, is_in_each or is_each)


def _read_at_feeds(call: tree.Call, consumer: DraftEntry, draft: Draft, is_nested: bool) -> tuple[Feed, Feed]:
    """Return the `pick` feed and the `at` feed of the `call` `at(task, node)`."""
    has_two_names = len(call.items) == 2 and all(isinstance(item, tree.Word) for item in call.items)
    if is_nested or call.options or not has_two_names:
        raise make_error("`at` stands alone, and takes a pointer task and a node", call.span, "write at(head, shared)")
    task, node = (next(_iter_feeds(item, consumer, draft)).node for item in call.items)
    return Feed(task, "pick", span=call.span, pair=node), Feed(node, "at", span=call.span, pair=task)
