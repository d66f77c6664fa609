"""A trained model: the architecture that all members of a variant share, and what each member has learned."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from taskgraph.data.unit_labels import OutputStructure
from taskgraph.models.net import Net, copy_nets, find_upstream_nets
from taskgraph.models.weight_specs import Arrays
from taskgraph.schema import saved_as

TASK_BEST_SUFFIX = "#"  # "net#task" is the net as it was at that task's best epoch
TWIN_SUFFIX = "+terms"  # ends the name of a net that reads terms where its original reads an encoder


def get_task_name(net_name: str) -> str:
    """Return the node of which the net `net_name` is the original, a best-epoch copy or a twin."""
    return _get_original_name(net_name).removesuffix(TWIN_SUFFIX)


def _get_original_name(net_name: str) -> str:
    return net_name.partition(TASK_BEST_SUFFIX)[0]


@saved_as("Output", net="net", columns="columns", classes="classes", structure="structure")
@dataclass(frozen=True)
class TaskOutput:
    """The net that gives a task's prediction, and the task's label columns and classes."""

    net: str
    columns: tuple[str, ...]
    classes: tuple[str, ...]  # empty for values
    structure: OutputStructure | None = None


@saved_as("Member", weights="weights", features="features", labels="labels")
@dataclass(frozen=True)
class Member:
    """All that one replica has learned."""

    weights: dict[str, Arrays]  # by net
    features: dict[str, Arrays]  # the states of its `Preprocessor`
    labels: dict[str, Arrays]  # by task: the state for `Head.to_label_space`, and any medians

    @property
    def has_task_best_weights(self) -> bool:
        """Whether it has kept a different epoch for some task."""
        return any(arrays is not self.weights[_get_original_name(name)] for name, arrays in self.weights.items())


@dataclass(frozen=True)
class Architecture:
    """The nets and the task outputs that all members of a variant share."""

    nets: dict[str, Net]  # upstream first
    outputs: dict[str, TaskOutput]  # by task

    def get_primary_net(self, task: str) -> str:
        """Return the name of the output net of `task` or, if that is a blend, of the task's own net in it."""
        name = self.outputs[task].net
        net = self.nets[name]
        return net.feeds[0].node if net.learner.is_blend else name

    def list_intermediate_tasks(self, goals: Iterable[str]) -> list[str]:
        """Return the tasks whose predictions reach any of `goals`."""
        upstream_nets = find_upstream_nets(self.nets, goals).values()
        sources = {feed.node for net in upstream_nets for feed in net.feeds if feed.kind != "hidden"}
        return [task for task in self.outputs if task in sources]

    def without_task_best_nets(self) -> Architecture:
        """Return the architecture without the copies that `with_task_best_nets` adds."""
        nets = {name: net for name, net in self.nets.items() if TASK_BEST_SUFFIX not in name}
        outputs = {task: replace(output, net=_get_original_name(output.net)) for task, output in self.outputs.items()}
        return replace(self, nets=nets, outputs=outputs)

    def with_task_best_nets(self, members: Sequence[Member]) -> Architecture:
        """Return the architecture with copies of the upstream nets of each task for which any member kept its epoch.

        The other `members` are changed in place, so that their weights are found under the copies' names too.
        """
        nets = dict(self.nets)
        outputs = dict(self.outputs)
        for task, output in self.outputs.items():
            suffix = TASK_BEST_SUFFIX + task
            if not any(name.endswith(suffix) for member in members for name in member.weights):
                continue
            upstream_nets = find_upstream_nets(self.nets, [output.net])
            nets |= copy_nets(upstream_nets, suffix)
            outputs[task] = replace(output, net=output.net + suffix)
            for member, name in product(members, upstream_nets):
                member.weights.setdefault(name + suffix, member.weights[name])
        return Architecture(nets, outputs)
