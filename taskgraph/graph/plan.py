"""The output of the front end: a `Plan` for each variant, with its data, DAG and stages fully resolved."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import networkx as nx

from taskgraph.diagnostics import Diagnostic, Source, Span, make_error, suggest_name
from taskgraph.graph import registry
from taskgraph.graph.options.column_options import ColumnFunction, Labels
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.options.node_options import GradientFreeNet, LayerOptions, TaskOptions
from taskgraph.graph.options.read_options import JoinOptions
from taskgraph.graph.options.source_options import InputSource
from taskgraph.graph.options.train_options import StageOptions, TrainOptions

BASE_VARIANT = "base"
Setting = tuple[tuple[str, str], ...]  # (option, value) pairs, with the values as spec text
# What a feed carries. An input or a layer gives "features", and a task by default its "prediction". "scores" are a
# task's raw outputs, such as logits, which only blends read. For "pick" see `Feed.pair`, and for the others
# `option_docs.FEEDS`.
FeedKind = Literal["features", "prediction", "hidden", "hard", "detach", "truth", "oof", "scores", "at", "pick"]


@dataclass(frozen=True)
class Feed:
    """An edge of the DAG: the output of `node` that a task or layer reads."""

    node: str
    kind: FeedKind
    each: bool = False  # whether it is inside each(...), and so gets its own network
    span: Span | None = field(default=None, compare=False, repr=False)
    # Set by the model compiler: the number of features, and the number of classes of the task that predicts them.
    width: int = 0
    classes: int = 0
    # `at(task, node)` is two feeds: `pick`, the row that the task points to, and `at`, the features of the node.
    # In each of the two, this is the other's `node`. It is empty in any other feed.
    pair: str = ""

    @property
    def passes_gradient(self) -> bool:
        """Whether gradients flow back through the feed to `node`."""
        return self.kind not in ("detach", "oof", "pick")

    def __str__(self) -> str:
        if self.pair:
            return f"at({self.pair}, {self.node})" if self.kind == "at" else f"at({self.node}, {self.pair})"
        return self.node if self.kind in ("features", "prediction") else f"{self.kind}({self.node})"


@dataclass(frozen=True)
class Input:
    """A block of features, concatenated from `sources`."""

    name: str
    span: Span
    sources: tuple[InputSource, ...]


@dataclass(frozen=True)
class Layer:
    """A network with no label."""

    name: str
    span: Span
    feeds: tuple[Feed, ...]
    options: LayerOptions


@dataclass(frozen=True)
class Task:
    """A network with a label and a loss."""

    name: str
    span: Span
    feeds: tuple[Feed, ...]
    options: TaskOptions

    @property
    def label(self) -> str:
        """The label column, which defaults to the name of the task."""
        return self.options.label or self.name


Node = Input | Layer | Task


@dataclass(frozen=True)
class Stage:
    """A period of training that minimizes the losses of `tasks`."""

    name: str
    tasks: tuple[str, ...]
    options: StageOptions  # merged with those of `train`


@dataclass(frozen=True)
class Join:
    """A table whose columns are joined to the main one."""

    file: Path
    span: Span
    options: JoinOptions


@dataclass(frozen=True)
class DerivedColumn:
    """A column that a `column` statement computes from others."""

    name: str
    span: Span = field(compare=False, repr=False)
    function: ColumnFunction

    def can_produce(self, pattern: str) -> bool:
        """Return whether the statement may produce a column that matches `pattern`, a name or a wildcard."""
        if isinstance(self.function, Labels):  # it produces a column `name_label` for each label in the data
            has_prefix = normalize_name(pattern).startswith(normalize_name(self.name) + "_")
            return has_prefix or matches_wildcard(pattern, self.name + "_")
        return matches_wildcard(pattern, self.name)


@dataclass(frozen=True)
class DataSpec:
    """How to load the table: its file, options, joins and derived columns."""

    file: Path
    span: Span
    options: DataOptions
    joins: tuple[Join, ...]
    directory: Path  # the base of the spec's other relative paths
    columns: tuple[DerivedColumn, ...] = ()  # in topological order

    def find_source_columns(self, names: Collection[str]) -> set[str]:
        """Return the columns `names` and all that they are derived from."""
        patterns = set(names)
        for column in reversed(self.columns):
            if any(map(column.can_produce, patterns)):
                patterns.update(column.function.sources)
        return patterns

    def find_derived_columns(self, names: Collection[str]) -> set[str]:
        """Return the columns `names` and all that are derived from them. Those of `labels` come as a wildcard."""
        patterns = set(names)
        for column in self.columns:
            if any(matches_wildcard(pattern, source) for pattern in patterns for source in column.function.sources):
                patterns.add(f"{column.name}_*" if isinstance(column.function, Labels) else column.name)
        return patterns


@dataclass(frozen=True)
class Sweep:
    """One variant of a sweep. `family` is its name in the spec, and `values` has its value for each swept option."""

    family: str
    values: Setting


@dataclass(frozen=True)
class Plan:
    """One variant, or one candidate of a variant, with all defaults filled in that do not depend on the data."""

    name: str
    data: DataSpec
    nodes: Mapping[str, Node]  # in topological order
    graph: nx.DiGraph  # over the names of `nodes`, with an edge from each feed to its consumer
    stages: tuple[Stage, ...]
    train: TrainOptions
    goals: tuple[str, ...]
    sweep: Sweep | None  # None unless a `sweep` produced this variant
    layers_with_spare_neurons: frozenset[str] = frozenset()  # see `spare_neurons`
    # With `choose`, the plans that each fold selects from. The other fields are then the first candidate's.
    candidates: tuple[Plan, ...] = ()
    setting: Setting = ()  # of a candidate: its value for each `choose`
    display_names: Mapping[str, str] = field(default_factory=dict)  # of nodes, variants and `by` columns

    @property
    def alternatives(self) -> tuple[Plan, ...]:
        """The plans that may be trained for this variant. None of them has a `choose`."""
        return self.candidates or (self,)

    @property
    def longest_alternative(self) -> Plan:
        """The alternative with the most stages. One whose `epsilon` is `none`, for example, may have no `pretrain`."""
        return max(self.alternatives, key=lambda plan: len(plan.stages))

    @property
    def constrained_nodes(self) -> set[str]:
        """The nodes that constrained tasks depend on."""
        return self.find_upstream(name for name, task in self.tasks.items() if task.options.is_gated)

    @property
    def inputs(self) -> dict[str, Input]:
        """The inputs by name."""
        return {name: node for name, node in self.nodes.items() if isinstance(node, Input)}

    @property
    def tasks(self) -> dict[str, Task]:
        """The tasks by name, in topological order."""
        return {name: node for name, node in self.nodes.items() if isinstance(node, Task)}

    def find_upstream(self, names: Iterable[str]) -> set[str]:
        """Return the nodes `names` and all that they depend on."""
        return find_reachable(self.graph.pred, names)


@dataclass(frozen=True)
class Spec:
    """A compiled spec: its source, its overrides and the plan of each variant."""

    source: Source
    overrides: tuple[str, ...]
    plans: Mapping[str, Plan]  # `base` first
    warnings: tuple[Diagnostic, ...]
    overridden_keys: tuple[str, ...] = ()  # the id, group and split columns that the text names and `overrides` replace

    @property
    def base(self) -> Plan:
        """The plan with no variant applied."""
        return self.plans[BASE_VARIANT]

    def select(self, names: Iterable[str] = ()) -> list[Plan]:
        """Return the plans whose name or sweep family is in `names`, or all plans if `names` is empty."""
        aliases = {
            plan.name: {plan.name, plan.sweep.family if plan.sweep else plan.name} for plan in self.plans.values()
        }
        requested_names = set(names)
        if unknown_names := requested_names.difference(*aliases.values()):
            name = min(unknown_names)
            raise make_error(f"{self.source.name} has no variant `{name}`", hint=suggest_name(name, self.plans))
        return [plan for name, plan in self.plans.items() if not requested_names or requested_names & aliases[name]]

    @property
    def reserved_columns(self) -> set[str]:
        """The columns that a wildcard input never matches: the keys and labels (perhaps wildcards) of every variant."""
        plans = self.plans.values()
        reserved = set(self.overridden_keys)
        reserved.update(name for plan in plans for name in list_key_columns(plan.data.options))
        reserved.update(name for plan in list_alternatives(plans) for name in list_unit_columns(plan))
        labels = {task.label for plan in plans for task in plan.tasks.values()}
        for data in {plan.data.columns: plan.data for plan in plans}.values():  # once for each set of derived columns
            reserved.update(data.find_derived_columns(data.find_source_columns(labels)))
        return reserved


def list_alternatives(plans: Iterable[Plan]) -> list[Plan]:
    """List the alternatives of all `plans`."""
    return [alternative for plan in plans for alternative in plan.alternatives]


def format_setting(setting: Setting) -> str:
    """Format `setting` as `option = value` pairs."""
    return ", ".join(f"{option} = {value}" for option, value in setting)


def get_feeds(node: Node) -> tuple[Feed, ...]:
    """Return the feeds of `node`. An input has none."""
    return () if isinstance(node, Input) else node.feeds


def has_trees(node: Node | None) -> bool:
    """Return whether `node` is a task whose net is `trees`."""
    return isinstance(node, Task) and isinstance(node.options.net, GradientFreeNet)


def get_input_key(node: Input) -> str:
    """Return a key that inputs with the same sources as `node` share, whatever their names."""
    return ", ".join(map(str, node.sources))


def list_key_columns(options: DataOptions) -> list[str]:
    """List the id, group, split and weight columns that `options` name."""
    return [name for name in (options.id, options.group, options.split_column, options.weights) if name]


def list_unit_columns(plan: Plan) -> list[str]:
    """List the columns of `plan` that identify units or order their rows."""
    names: list[str] = []
    for node in plan.nodes.values():
        if not isinstance(node, Input):
            names += node.options.per
            if node.options.context:
                names += node.options.context.columns
    return list(dict.fromkeys([*names, *plan.data.options.order])) if names else []


def list_registered_names(plans: Iterable[Plan]) -> list[tuple[registry.Kind, str]]:
    """List the user-registered nets, losses and sources that `plans` use."""
    used: set[tuple[registry.Kind, str]] = set()
    for node in (node for plan in list_alternatives(plans) for node in plan.nodes.values()):
        if isinstance(node, Input):
            used.update(("source", source.name) for source in node.sources if isinstance(source, registry.CustomSource))
        elif isinstance(node.options.net, registry.CustomNet):
            used.add(("net", node.options.net.name))
        if isinstance(node, Task) and ("loss", node.options.loss) in registry.REGISTERED:
            used.add(("loss", node.options.loss))
    return sorted(used)


def find_reachable(edges: Mapping[str, Iterable[str]], starts: Iterable[str]) -> set[str]:
    """Return `starts` and all nodes that are reachable from them in the adjacency mapping `edges`."""
    visited = set()
    stack = list(starts)
    while stack:
        name = stack.pop()
        if name not in visited:
            visited.add(name)
            stack.extend(edges[name])
    return visited


def normalize_name(name: str) -> str:
    """Return the key by which the column or class `name` is matched: case and surrounding spaces are ignored."""
    return name.strip().casefold()


def matches_wildcard(pattern: str, column: str) -> bool:
    """Return whether `column` matches `pattern`, in which `*` is the only special character."""
    prefix, *parts = map(re.escape, normalize_name(pattern).split("*"))
    # Atomic groups keep a pattern with many stars from backtracking.
    middle = "".join(f"(?>.*?{part})" for part in parts[:-1])
    suffix = f".*{parts[-1]}" if parts else ""
    return re.fullmatch(prefix + middle + suffix, normalize_name(column), re.DOTALL) is not None
