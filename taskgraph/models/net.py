"""A node of the graph as a net, from compilation to prediction."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from taskgraph.data.randomness import create_rng
from taskgraph.data.replica import Replica
from taskgraph.data.targets import Supervision
from taskgraph.features.preprocessor import Features, FeatureSet
from taskgraph.graph.options.level_options import ROW_LEVEL, Level
from taskgraph.graph.options.node_options import TTest
from taskgraph.graph.plan import Feed, find_reachable
from taskgraph.models.heads import Head
from taskgraph.models.learners.base_learner import Learner, TrainingData
from taskgraph.models.weight_specs import Arrays, InputWidths, WeightSpec

# Why a net exists: for a node of the spec, or as one of the partners that `auto` blends with a task's own net.
Role = Literal["node", "table_partner", "pooled_linear", "encoder_probe"]


@dataclass(frozen=True)
class Net:
    """A learner, what it reads and, for a task, its head. It holds no weights."""

    name: str  # a copy, such as that for a task's best epoch, keeps the name of its original
    learner: Learner
    head: Head | None  # None for a layer
    inputs: FeatureSet
    feeds: tuple[Feed, ...]  # from other nets
    level: Level = ROW_LEVEL  # it runs once for each unit of this level, and its result reaches all the unit's rows
    context_level: Level = ROW_LEVEL  # the units within which it pools or orders rows, if any

    # Only training needs the remaining fields, which are not saved.
    supervision: Supervision | None = None
    select: TTest | None = None
    guide_supervisions: tuple[tuple[Supervision, ...], ...] = ()  # for `TrainingData.guide_targets`
    branches: tuple[str, ...] = ()  # the nets of its `each`
    trained_in: str = ""  # the key of the phase that last trained it
    stage_count: int = 1  # for an encoder or a context: the number of stages that train it
    cost: float = field(default=0, compare=False, repr=False)  # approximate multiplications per row
    role: Role = field(default="node", compare=False, repr=False)

    def get_input_widths(self, features: Features) -> InputWidths:
        """Return the widths of `features` and of the net's feeds."""
        return InputWidths(features.dense.shape[1], features.terms.shape[1], sum(feed.width for feed in self.feeds))

    def declare_weights(self, input_widths: InputWidths) -> dict[str, WeightSpec]:
        """Return the learner's weights for `input_widths` and, for a task, the "prior" that is added to its scores."""
        if not self.head:
            return self.learner.declare_weights(input_widths, 0)
        return self.learner.declare_weights(input_widths, self.head.width) | {"prior": WeightSpec((self.head.width, 1))}

    def fit_label_state(self, replica: Replica) -> Arrays:
        """Return the state for `Head.to_label_space` in `replica`, and any medians that cut new labels into classes."""
        assert self.head
        assert self.supervision
        targets = replica.get_targets(self.supervision)
        label = self.supervision.label
        state = {"scales": np.stack([targets.center, targets.scale])}
        if self.supervision.balance != "none" or not self.head.loss_function.is_calibrated:
            state["class_weights"] = targets.class_weights
        if label.rule == "median":
            state["medians"] = label.compute_medians(replica.fold.training, replica.dataset.groups)
        return state

    def initialize_weights(self, replica: Replica, features: Features, feed_values: np.ndarray | None = None) -> Arrays:
        """Draw the weights for `replica`, and apply `Learner.fit` on its `features` and `feed_values`."""
        rng = create_rng(*replica.seed_key, self.name)
        specs = self.declare_weights(self.get_input_widths(features))
        weights = {name: spec.initialize(rng) for name, spec in specs.items()}
        if self.head and self.supervision:
            weights["prior"][:, 0] = self.head.compute_prior(replica.get_targets(self.supervision).class_priors)
        guide_targets = [list(map(replica.get_targets, supervisions)) for supervisions in self.guide_supervisions]
        train, validation = replica.train, replica.validation
        if units := replica.dataset.units:
            train = units.filter_first_rows(self.level, train)
            validation = units.filter_first_rows(self.level, validation)
        groups = replica.dataset.clusters
        data = TrainingData(features, self.feeds, feed_values, guide_targets, train, validation, groups, rng)
        return weights | self.learner.fit(weights, data)


Nets = Mapping[str, Net]  # by name, upstream first


def find_upstream_nets(nets: Nets, names: Iterable[str], by_gradient: bool = False) -> dict[str, Net]:
    """Return the nets `names` and all that they read or, with `by_gradient`, all that their gradients reach."""
    sources = {
        name: [feed.node for feed in net.feeds if feed.passes_gradient or not by_gradient] for name, net in nets.items()
    }
    reachable = find_reachable(sources, names)
    return {name: net for name, net in nets.items() if name in reachable}


def copy_nets(nets: Nets, suffix: str) -> dict[str, Net]:
    """Return copies of `nets` that read each other, under keys that end in `suffix`."""
    return {
        name + suffix: replace(net, feeds=tuple(replace(feed, node=feed.node + suffix) for feed in net.feeds))
        for name, net in nets.items()
    }
