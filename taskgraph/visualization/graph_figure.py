"""The boxes and arrows of a drawing, independent of its format."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from taskgraph.diagnostics import format_list
from taskgraph.graph.levels import get_level
from taskgraph.graph.plan import Feed, Input, Plan, Task
from taskgraph.visualization.node_details import describe_node

DEFAULT_FEEDS = ("features", "prediction")
MAX_NAMES_PER_BOX = 3  # in the name by which a box of several nodes is referred to

type Notes = Mapping[str, Sequence[str]]  # extra lines, by node name


@dataclass(frozen=True)
class Card:
    """The text of one node."""

    name: str
    title: str  # its display name
    lines: tuple[str, ...]  # its settings
    notes: tuple[str, ...]  # from the caller, such as scores


@dataclass(frozen=True)
class Box:
    """One node, or several with the same role, level, feeds and consumers."""

    role: str  # input, layer, task or goal
    cards: tuple[Card, ...]
    level: str = ""  # the label of its level, if the graph has several

    @property
    def name(self) -> str:
        """The names of its nodes."""
        return format_list((card.name for card in self.cards), MAX_NAMES_PER_BOX)

    @property
    def title(self) -> str:
        """The display names of its nodes."""
        return format_list((card.title for card in self.cards), MAX_NAMES_PER_BOX)

    @property
    def caption(self) -> str:
        """Its role, as a singular or plural noun."""
        noun = "goal task" if self.role == "goal" else self.role
        return f"{noun}s" if len(self.cards) > 1 else noun


@dataclass(frozen=True)
class Arrow:
    """The feeds from one box to another. `source` and `target` are indices into the figure's boxes."""

    source: int
    target: int
    label: str
    passes_gradient: bool


@dataclass(frozen=True)
class Figure:
    """A graph of boxes, ready for a renderer."""

    boxes: tuple[Box, ...]  # in topological order, each as close as possible to its first consumer
    arrows: tuple[Arrow, ...]

    @property
    def boxes_by_level(self) -> dict[str, list[int]]:
        """The indices of the boxes of each level, or nothing if the graph has a single level."""
        indices = defaultdict(list)
        for index, box in enumerate(self.boxes):
            if box.level:
                indices[box.level].append(index)
        return dict(indices)


class _Edge(NamedTuple):
    """All the feeds from one node to another."""

    label: str
    passes_gradient: bool  # whether any of them does


type _Edges = dict[tuple[str, str], _Edge]  # by source and target name


def build_figure(
    plan: Plan,
    notes: Notes | None = None,
    losses: Mapping[str, str] | None = None,
    grouped: bool = True,
    plain: bool = False,
) -> Figure:
    """Build the figure of `plan`, with `notes` added to its nodes, and with `losses` in place of `auto`.

    Unless `grouped`, each node has a box of its own. A `plain` figure has no settings: no columns, nets or losses, and
    no labels for `DEFAULT_FEEDS`.
    """
    notes = notes or {}
    losses = losses or {}

    def build_card(name: str) -> Card:
        candidates = [candidate.nodes[name] for candidate in plan.alternatives]
        lines = () if plain else describe_node(candidates, losses.get(name))
        return Card(
            name,
            title=escape_control_characters(plan.display_names.get(name, name)),
            lines=tuple(map(escape_control_characters, lines)),
            notes=tuple(map(escape_control_characters, notes.get(name, ()))),
        )

    edges = _collect_edges(plan)
    groups = _group_equivalent_nodes(plan, edges) if grouped else [[name] for name in plan.nodes]
    boxes = [
        Box(_get_role(plan, names[0]), tuple(map(build_card, names)), _format_level(plan, names[0])) for names in groups
    ]
    box_indices = {name: index for index, names in enumerate(groups) for name in names}
    arrows = []
    for (source, target), edge in edges.items():
        label = "" if plain and edge.label in DEFAULT_FEEDS else edge.label
        arrows.append(Arrow(box_indices[source], box_indices[target], label, edge.passes_gradient))
    return Figure(tuple(boxes), tuple(dict.fromkeys(arrows)))


def escape_control_characters(text: str) -> str:
    """Replace the unprintable characters of `text` by escape sequences: a terminal obeys them, and XML forbids them."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _collect_edges(plan: Plan) -> _Edges:
    feeds_by_pair = defaultdict(list)
    for node in plan.nodes.values():
        if not isinstance(node, Input):
            for feed in node.feeds:
                feeds_by_pair[feed.node, node.name].append(feed)
    return {
        pair: _Edge(" + ".join(sorted(set(map(_format_feed, feeds)))), any(feed.passes_gradient for feed in feeds))
        for pair, feeds in feeds_by_pair.items()
    }


def _format_feed(feed: Feed) -> str:
    if feed.kind == "at":
        return f"at {feed.pair}"
    if not feed.each:
        return feed.kind
    return "each" if feed.kind == "features" else f"each {feed.kind}"


def _group_equivalent_nodes(plan: Plan, edges: _Edges) -> list[list[str]]:
    """Group the nodes of `plan` that have the same role, level and `edges`, so that one arrow can stand for all.

    The groups are in depth-first postorder from the sinks, with the goals last.
    """
    graph = plan.graph
    keys = {}
    groups = defaultdict(list)
    for name, node in plan.nodes.items():
        incoming = frozenset((source, edges[source, name]) for source in graph.pred[name])
        outgoing = frozenset((target, edges[name, target]) for target in graph.succ[name])
        keys[name] = _get_role(plan, name), get_level(node), incoming, outgoing
        groups[keys[name]].append(name)
    sinks = sorted((name for name in plan.nodes if not graph.succ[name]), key=lambda name: name in plan.goals)
    root = ""  # a virtual node that all the sinks feed
    reversed_graph = nx.DiGraph({root: sinks} | {name: list(graph.pred[name]) for name in plan.nodes})
    *ordered_names, _ = nx.dfs_postorder_nodes(reversed_graph, root)
    return [groups[key] for key in dict.fromkeys(keys[name] for name in ordered_names)]


def _format_level(plan: Plan, name: str) -> str:
    """Return the label of the level of the node `name`, with its columns in the order that `plan` first gives."""
    unit_nodes = [node for node in plan.nodes.values() if not isinstance(node, Input) and node.options.per]
    if not unit_nodes:
        return ""
    level = get_level(plan.nodes[name])
    columns = next((node.options.per for node in unit_nodes if get_level(node) == level), ("row",))
    return escape_control_characters(f"per {' and '.join(columns)}")


def _get_role(plan: Plan, name: str) -> str:
    if name in plan.goals:
        return "goal"
    if isinstance(plan.nodes[name], Input):
        return "input"
    return "task" if isinstance(plan.nodes[name], Task) else "layer"
