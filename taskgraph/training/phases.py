"""Division of a plan's stages into phases: connected nets that train together and stop together.

A phase's key is a hash of everything that determines its result, so a phase that variants share is trained once.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import networkx as nx

from taskgraph.data.randomness import compute_digest
from taskgraph.data.replica import INNER_FOLDS
from taskgraph.diagnostics import make_error
from taskgraph.graph.options.train_options import StageOptions
from taskgraph.graph.plan import Plan, Stage
from taskgraph.models.encoder_nets import find_tuned_nets
from taskgraph.models.learners.pretrained import FineTunedLearner
from taskgraph.models.net import Net, Nets, copy_nets, find_upstream_nets

NOMINAL_EPOCHS = 30  # assumed by the cost estimate of a phase whose epochs depend on the row count
STAGED_EPOCH_FACTOR = 4 / 3  # stages that train the same encoder share this multiple of its default epochs


@dataclass(frozen=True)
class Constraint:
    """A task's ε constraint, with the options of the same names."""

    epsilon: float
    reference: str
    gate_on: str
    gate_every: int | None = None
    last_phase_key: str = ""  # the phase that last enforced it, and so holds its reference loss


@dataclass(frozen=True, eq=False, repr=False)
class Phase:
    """Connected nets that one stage trains together, with their objective and constraints."""

    nets: Nets  # every net that the losses and constraints depend on, as it is before this phase
    active_nets: tuple[str, ...]  # the nets whose outputs can change, in topological order
    trained_nets: frozenset[str]
    objective: Mapping[str, float | None]  # the weight of each task's loss; None is proportional to its label count
    monitored_tasks: tuple[str, ...]  # the tasks whose validation score selects the best epoch
    tracked_tasks: tuple[str, ...]  # the tasks for which their own best epoch is kept as well
    constraints: Mapping[str, Constraint]  # by task
    options: StageOptions
    dependencies: Mapping[str, Phase]  # the phases whose results it reads, by key

    @cached_property
    def key(self) -> str:
        """A hash of everything that determines the result, including the keys of earlier phases."""
        scoring = self.objective, self.monitored_tasks, self.tracked_tasks
        return compute_digest(
            sorted(self.nets.items()), sorted(self.trained_nets), scoring, self.constraints, self.options
        )

    @cached_property
    def depth(self) -> int:
        """The length of the longest chain of dependencies."""
        return max((phase.depth + 1 for phase in self.dependencies.values()), default=0)

    @cached_property
    def differentiable(self) -> bool:
        """Whether the nets are trained by gradient descent."""
        return all(self.nets[name].learner.differentiable for name in self.trained_nets)

    @cached_property
    def encoders(self) -> dict[str, FineTunedLearner]:
        """The encoders that this phase fine-tunes, by net name."""
        return find_tuned_nets({name: self.nets[name] for name in self.active_nets if name in self.trained_nets})

    @cached_property
    def expensive_nets(self) -> set[str]:
        """The trained nets that are too large to copy, or to check at every step."""
        return {name for name in self.trained_nets if name in self.encoders or self.nets[name].learner.is_word_context}

    @cached_property
    def reads_words(self) -> bool:
        """Whether any net reads words in their context."""
        return any(net.learner.is_word_context for net in self.nets.values())

    @cached_property
    def epochs(self) -> int | None:
        """The epoch count that the spec or an encoder's recipe sets, or None if it depends on the row count."""
        encoder_epochs = (
            max(1, round(encoder.config.epochs * min(1, STAGED_EPOCH_FACTOR / self.nets[name].stage_count)))
            for name, encoder in self.encoders.items()
        )
        return self.options.epochs or max(encoder_epochs, default=None)

    @cached_property
    def out_of_fold_phases(self) -> list[Phase]:
        """The dependencies that must also be trained on each inner fold, for this phase's `oof` feeds."""
        sources = [feed.node for name in self.trained_nets for feed in self.nets[name].feeds if feed.kind == "oof"]
        keys = dict.fromkeys(net.trained_in for net in find_upstream_nets(self.nets, sources).values())
        return [self.dependencies[key] for key in keys if key]

    @cached_property
    def inner_replica_count(self) -> int:
        """The extra replicas that each replica needs, for the `oof` feeds of this phase and of its dependencies."""
        direct_counts = [INNER_FOLDS * (1 + phase.inner_replica_count) for phase in self.out_of_fold_phases]
        inherited_counts = [phase.inner_replica_count for phase in self.dependencies.values()]
        return max(direct_counts + inherited_counts, default=0)

    @cached_property
    def estimated_cost(self) -> float:
        """A rough cost in arbitrary units, for progress reports."""
        pass_count = self.epochs or NOMINAL_EPOCHS
        if self.constraints and not self.encoders:  # the gate evaluates the nets after every step
            pass_count *= 2
        return pass_count * sum(self.nets[name].cost for name in self.active_nets)

    def get_positions(self, names: Container[str]) -> list[int]:
        """Return the indices in `active_nets` of the nets in `names`, in increasing order."""
        return [position for position, name in enumerate(self.active_nets) if name in names]


class TrainingPlan:
    """The phases that train the compiled `nets` of `plan`. Afterwards `nets` names the phase that last trains each."""

    def __init__(self, plan: Plan, nets: Nets) -> None:
        self.nets = dict(nets)
        self.phases: list[tuple[str, Phase]] = []  # each with the name of its stage
        self.outputs = {name: name for name in plan.tasks}  # for each task, the net whose predictions are reported
        self._plan = plan
        self._tasks = plan.tasks
        self._phases_by_key: dict[str, Phase] = {}
        self._constraints: dict[str, Constraint] = {}
        self._frozen_nets: set[str] = set()

        # For each task, the last stage that lists it, and the nets at the end of that stage.
        last_stages: dict[str, tuple[str, Nets]] = {}
        for stage in plan.stages:
            new_tasks = [name for name in stage.tasks if name not in last_stages]
            self._add_stage(stage, new_tasks)
            for name in new_tasks:
                self._protect_task(name)
            last_stages |= dict.fromkeys(stage.tasks, (stage.name, dict(self.nets)))
        self._add_stage_snapshots(last_stages)

    def make_standalone_phase(self, net: Net, task: str) -> Phase:
        """Create a phase for a `net` that reads only inputs and trained nets, in the last stage of `task`."""
        stage = [stage for stage in self._plan.stages if task in stage.tasks][-1]
        upstream = find_upstream_nets(self.nets, (feed.node for feed in net.feeds))
        keys = [source.trained_in for source in upstream.values()]
        return Phase(
            nets=upstream | {net.name: net},
            active_nets=(net.name,),
            trained_nets=frozenset([net.name]),
            objective={net.name: 1},
            monitored_tasks=(net.name,),
            tracked_tasks=(),
            constraints={},
            options=stage.options,
            dependencies={key: self._phases_by_key[key] for key in keys if key},
        )

    def _protect_task(self, task: str) -> None:
        """Freeze or constrain `task` for all later stages, if its options say so."""
        options = self._tasks[task].options
        if options.frozen:
            self._frozen_nets.update(find_upstream_nets(self.nets, [task]))
        elif options.is_gated and options.epsilon:
            constraint = Constraint(options.epsilon, options.reference, options.gate_on, options.gate_every)
            self._constraints[task] = constraint

    def _add_stage_snapshots(self, last_stages: Mapping[str, tuple[str, Nets]]) -> None:
        """Report an unconstrained task that feeds only its hidden layer from a copy made after its last stage.

        Later stages retrain that hidden layer without the task's output layer, which would then no longer match it.
        """
        final_nets = dict(self.nets)
        for task, (stage_name, stage_nets) in last_stages.items():
            feed_kinds = {feed.kind for net in final_nets.values() for feed in net.feeds if feed.node == task}
            if feed_kinds != {"hidden"} or task in self._constraints:
                continue
            snapshot = find_upstream_nets(stage_nets, [task])
            if snapshot != find_upstream_nets(final_nets, [task]):
                self.nets |= copy_nets(snapshot, f"@{stage_name}")
                self.outputs[task] = f"{task}@{stage_name}"

    def _add_stage(self, stage: Stage, new_tasks: list[str]) -> None:
        """Add the phases of `stage`, whose `new_tasks` no earlier stage lists.

        Learners without a gradient come first. Next, the branches of each new `each` are trained, and then stay fixed
        for the rest of the stage. Everything else is trained last.
        """
        weights = {name: self._tasks[name].options.fixed_weight for name in stage.tasks}
        for task in [name for name, net in self.nets.items() if name in new_tasks and not net.learner.differentiable]:
            upstream = find_upstream_nets(self.nets, [task])
            for name, net in upstream.items():
                if name != task and not net.trained_in:
                    message = f"`{task}` passes back no gradient, so `{name}` must be trained before it"
                    raise make_error(message, self._tasks[task].span, "train what it reads in an earlier stage")
            self._add_phases(stage, {task: weights[task]}, upstream.keys() - {task})
            self._frozen_nets.update(upstream)

        fixed_nets = set(self._frozen_nets)
        pending_branches = {task: self.nets[task].branches for task in new_tasks if self.nets[task].branches}
        while pending_branches:
            ready_tasks = [
                task
                for task, branches in pending_branches.items()
                if pending_branches.keys().isdisjoint(find_upstream_nets(self.nets, branches))
            ]
            objective = {branch: weights[task] for task in ready_tasks for branch in pending_branches.pop(task)}
            upstream = find_upstream_nets(self.nets, objective)
            objective |= {name: weights[name] for name in upstream if name in weights}
            self._add_phases(stage, objective, fixed_nets)
            fixed_nets.update(upstream)
        self._add_phases(stage, weights, fixed_nets)

    def _add_phases(self, stage: Stage, objective: dict[str, float | None], fixed_nets: set[str]) -> None:
        """Add one phase for each connected component of the nets that change when `objective` is minimized."""
        objective = {name: weight for name, weight in objective.items() if name not in fixed_nets}
        trained_nets = find_upstream_nets(self.nets, objective, by_gradient=True).keys() - fixed_nets
        active_graph: nx.Graph[str] = nx.Graph()
        for name, net in find_upstream_nets(self.nets, [*objective, *self._constraints]).items():
            sources = [feed.node for feed in net.feeds if feed.node in active_graph]
            if name in trained_nets or sources:
                active_graph.add_node(name)
                active_graph.add_edges_from((name, source) for source in sources)

        components = nx.connected_components(active_graph)
        for phase in [self._build_phase(stage, component, objective, trained_nets) for component in components]:
            self.phases.append((stage.name, phase))
            self._phases_by_key[phase.key] = phase
            for name in phase.trained_nets:
                self.nets[name] = replace(self.nets[name], trained_in=phase.key)
            for task, constraint in phase.constraints.items():
                self._constraints[task] = replace(constraint, last_phase_key=phase.key)

    def _build_phase(
        self, stage: Stage, component: set[str], stage_objective: dict[str, float | None], trained_nets: set[str]
    ) -> Phase:
        """Build the phase whose active nets are `component`."""
        nets = find_upstream_nets(self.nets, component)
        active_nets = tuple(name for name in nets if name in component)
        objective = {name: stage_objective[name] for name in active_nets if name in stage_objective}
        monitored_tasks = tuple(name for name in objective if name in self._plan.goals) or tuple(objective)
        tracked_tasks = tuple(name for name in objective if (name,) != monitored_tasks and self._can_track(name, nets))
        constraints = {name: self._constraints[name] for name in active_nets if name in self._constraints}
        keys = [net.trained_in for net in nets.values()]
        keys += [constraint.last_phase_key for constraint in constraints.values()]
        return Phase(
            nets=nets,
            active_nets=active_nets,
            trained_nets=frozenset(trained_nets & component),
            objective=objective,
            monitored_tasks=monitored_tasks,
            tracked_tasks=tracked_tasks,
            constraints=constraints,
            options=stage.options,
            dependencies={key: self._phases_by_key[key] for key in keys if key},
        )

    def _can_track(self, name: str, nets: Nets) -> bool:
        """Return whether the net `name` may keep the weights of its own best epoch, in a phase over `nets`."""
        if name not in self._tasks:
            return False
        options = self._tasks[name].options
        # A task with an `epsilon` is meant to show what later training does to it, so it has one set of weights.
        if options.epsilon is not None or options.frozen:
            return False
        # The row that a pointer predicts must be the one that the next task read.
        if any(net.learner.is_word_context or net.learner.is_pointer for net in nets.values()):
            return False
        return not find_tuned_nets(find_upstream_nets(nets, [name]))  # an encoder is too large to copy
