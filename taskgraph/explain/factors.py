"""The factors that a prediction is attributed to: inputs, columns, words and upstream tasks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from taskgraph.features.blocks import BlockLayouts
from taskgraph.graph.plan import Feed, Plan, get_input_key
from taskgraph.inference.ensemble import Ensemble
from taskgraph.models.net import copy_nets, find_upstream_nets
from taskgraph.models.predictor import Predictions
from taskgraph.models.trained_model import Architecture, Member, TaskOutput, get_task_name

# The suffix of a net's name or an input's key that refers to the donor row, from which a permuted value is taken.
# As an infix, task~name is the copy of the net or output `name` that receives the permuted feed of `task`.
DONOR_MARK = "~"
InputColumn = tuple[str, str]  # an input's key, and a column


@dataclass(frozen=True)
class Factor:
    """Something that can be perturbed, with the `input_columns` that this changes. A task has none."""

    kind: str  # input, column, word or task
    name: str  # for a word, that of its column
    word: str = ""
    input_columns: frozenset[InputColumn] = frozenset()


def list_input_factors(plan: Plan, layouts: BlockLayouts) -> list[Factor]:
    """Return a factor for each input of `plan`, including its sources that an encoder reads under a separate key."""
    nodes = {name: node for alternative in plan.alternatives for name, node in alternative.inputs.items()}
    encoder_keys = layouts.keys() - set(map(get_input_key, nodes.values()))
    factors = []
    for name, node in nodes.items():
        keys = layouts.keys() & {get_input_key(node)}
        keys |= {key for key in encoder_keys if any(key.startswith(str(source)) for source in node.sources)}
        if input_columns := _list_input_columns(layouts, keys):
            factors.append(Factor("input", name, input_columns=frozenset(input_columns)))
    return factors


def list_column_factors(layouts: BlockLayouts) -> list[Factor]:
    """Return a factor for each column in `layouts`, covering every input that reads it."""
    by_column: dict[str, set[InputColumn]] = {}
    for key, column in _list_input_columns(layouts, layouts):
        by_column.setdefault(column, set()).add((key, column))
    return [Factor("column", column, input_columns=frozenset(pairs)) for column, pairs in by_column.items()]


def _list_input_columns(layouts: BlockLayouts, keys: Iterable[str]) -> list[InputColumn]:
    return [(key, column) for key in keys for layout in layouts[key] for column in layout.columns]


class Dependencies:
    """The input keys and the tasks that are upstream of each task, in any of `ensembles`."""

    def __init__(self, ensembles: Iterable[Ensemble]) -> None:
        self.keys: dict[str, set[str]] = {}
        self.tasks: dict[str, set[str]] = {}
        architectures = [part.architecture for ensemble in ensembles for part in ensemble.homogeneous_ensembles]
        for architecture in architectures:
            for task, output in architecture.outputs.items():
                nets = find_upstream_nets(architecture.nets, [output.net]).values()
                self.keys.setdefault(task, set()).update(key for net in nets for key in net.inputs.inputs)
                feeding_nodes = {get_task_name(feed.node) for net in nets for feed in net.feeds}
                self.tasks.setdefault(task, set()).update(feeding_nodes & architecture.outputs.keys() - {task})

    @property
    def task_factors(self) -> list[Factor]:
        """A factor for each task that feeds another."""
        upstream_tasks = set[str]().union(*self.tasks.values())
        return [Factor("task", task) for task in self.tasks if task in upstream_tasks]

    def reaches(self, factor: Factor, task: str) -> bool:
        """Return whether `factor` can affect the predictions of `task`."""
        if factor.kind == "task":
            return factor.name in self.tasks[task]
        return any(key in self.keys[task] for key, _ in factor.input_columns)


def build_permuted_feed_ensemble(ensemble: Ensemble, tasks: Sequence[str]) -> Ensemble:
    """Return an ensemble with one set of outputs for each of `tasks`, in which that task's feed is the donor row's.

    The donor rows are the inputs whose keys end in `DONOR_MARK`. Nets that a task does not reach are computed only
    once. `select_permuted_feed_predictions` extracts one task's set.
    """
    nets = ensemble.architecture.nets
    upstream_nets = find_upstream_nets(nets, [name for name in nets if get_task_name(name) in tasks])
    all_nets = dict(nets)
    for name, net in copy_nets(upstream_nets, DONOR_MARK).items():
        donor_keys = tuple(key + DONOR_MARK for key in net.inputs.inputs)
        all_nets[name] = replace(net, inputs=replace(net.inputs, inputs=donor_keys))
    original_nets = {name + DONOR_MARK: name for name in upstream_nets}

    outputs: dict[str, TaskOutput] = {}
    original_outputs: dict[str, str] = {}
    for task in tasks:
        prefix = task + DONOR_MARK
        copy_names: dict[str, str] = {}
        for name, net in nets.items():
            feeds = tuple(_rewire_feed(feed, task, copy_names) for feed in net.feeds)
            if feeds != net.feeds:
                copy_names[name] = prefix + name
                all_nets[prefix + name] = replace(net, feeds=feeds)
                original_nets[prefix + name] = name
        for name, output in ensemble.architecture.outputs.items():
            outputs[prefix + name] = replace(output, net=copy_names.get(output.net, output.net))
            original_outputs[prefix + name] = name

    members = [
        Member(
            member.weights | {name: member.weights[original] for name, original in original_nets.items()},
            _add_donor_aliases(member.features, "|"),
            {name: member.labels[original] for name, original in original_outputs.items()},
        )
        for member in ensemble.members
    ]
    layouts = _add_donor_aliases(ensemble.layouts)
    return replace(ensemble, architecture=Architecture(all_nets, outputs), members=members, layouts=layouts)


def _rewire_feed(feed: Feed, task: str, copy_names: Mapping[str, str]) -> Feed:
    """Redirect `feed` to the donor row if it comes from `task`, or else to its net's copy in `copy_names`, if any."""
    if get_task_name(feed.node) == task and feed.kind != "scores":
        return replace(feed, node=feed.node + DONOR_MARK)
    return replace(feed, node=copy_names.get(feed.node, feed.node))


def select_permuted_feed_predictions(predictions: Predictions, task: str) -> Predictions:
    """Return the `predictions` in which the feed of `task` was permuted, under the original task names."""
    prefix = task + DONOR_MARK
    return {name.removeprefix(prefix): values for name, values in predictions.items() if name.startswith(prefix)}


def _add_donor_aliases[T](values: Mapping[str, T], separator: str = "") -> dict[str, T]:
    """Return `values` with an alias for each key, which has `DONOR_MARK` at its end or before its last `separator`."""
    aliased = dict(values)
    for key, value in values.items():
        stem, delimiter, suffix = key.rpartition(separator) if separator else (key, "", "")
        aliased[stem + DONOR_MARK + delimiter + suffix] = value
    return aliased
