"""The inputs and the result of training one phase for one replica."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from taskgraph.acceleration.kernels import TILE_WIDTH
from taskgraph.data.randomness import compute_digest
from taskgraph.data.replica import Replica
from taskgraph.data.targets import Targets
from taskgraph.features.preprocessor import Features
from taskgraph.models.layers import round_up_to_lanes
from taskgraph.models.net import find_upstream_nets
from taskgraph.models.weight_specs import Arrays
from taskgraph.models.wiring import Wiring
from taskgraph.schema import saved_as
from taskgraph.training.gate_record import GateRecord
from taskgraph.training.phase_settings import PhaseSettings
from taskgraph.training.phases import Phase
from taskgraph.training.sampler import Sampler

EXPENSIVE_CHECKS_PER_EPOCH = 2  # gate checks of a constraint whose every check has to run an encoder


@saved_as(
    "FitResult",
    weights="weights",
    kept_epoch="best_epoch",
    curves="curves",
    gates="gates",
    own_best="task_best_weights",
    failure="failure",
)
@dataclass(frozen=True)
class FitResult:
    """The weights and history that one `Fit` produces."""

    weights: dict[str, Arrays]  # by net, at `best_epoch`
    best_epoch: int  # 0 is the state before the first step
    # By task and then by curve (see `training_history.CURVES`), one value for each epoch from 0.
    curves: dict[str, dict[str, np.ndarray]]
    gates: dict[str, GateRecord]  # by constrained task
    # By task and then by net, the weights of another epoch at which that task was clearly better.
    task_best_weights: dict[str, dict[str, Arrays]]
    failure: str  # why training was aborted, or ""


def get_fit_name(phase: Phase, replica: Replica) -> str:
    """Return the key under which a checkpoint stores the result of `phase` for `replica`."""
    return compute_digest(phase.key, replica.seed_key)


def get_net_roles(phase: Phase) -> tuple[Hashable, ...]:
    """Return, for each active net of `phase`, flags that say what it is run for. A stack holds nets of one role."""
    groups = (
        phase.trained_nets,
        phase.objective,
        phase.constraints,
        find_upstream_nets(phase.nets, phase.objective),
        find_upstream_nets(phase.nets, phase.constraints),
    )
    return tuple(tuple(name in group for group in groups) for name in phase.active_nets)


@dataclass(eq=False)
class Fit:
    """One phase, paired with one replica's data, initial weights and settings."""

    phase: Phase
    replica: Replica
    wiring: Wiring
    roles: tuple[Hashable, ...]  # by position
    weights: list[Arrays]  # by position, at the start of the phase
    features: list[Features]  # by position
    given_matrix: np.ndarray  # what the nets read from outside the phase; see `Wiring`
    targets: Mapping[int, Targets]  # by position, for the objective and the constraints
    sampler: Sampler
    settings: PhaseSettings
    previous_gates: Mapping[str, GateRecord]  # by task, as earlier phases left them

    @cached_property
    def name(self) -> str:
        """The key of this fit's result in a checkpoint."""
        return get_fit_name(self.phase, self.replica)

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch."""
        return math.ceil(self.sampler.size / self.settings.batch_size)

    @property
    def is_narrow(self) -> bool:
        """Whether any net can use the narrow-layer kernels."""
        return any(net.learner.is_narrow for net in self.wiring.nets.values())

    @cached_property
    def padded_batch_size(self) -> int:
        """The batch size, rounded up to whole SIMD vectors for the narrow-layer kernels.

        With batch norm, masking the padding would cost more than those kernels save.
        """
        if self.is_narrow and not any(net.learner.mixes_rows for net in self.wiring.nets.values()):
            return round_up_to_lanes(max(TILE_WIDTH, self.settings.batch_size))
        return self.settings.batch_size

    @cached_property
    def gate_interval(self) -> int:
        """The number of steps between gate checks. The last step of an epoch is always checked."""
        intervals = []
        for task, constraint in self.phase.constraints.items():
            if constraint.gate_every:
                intervals.append(constraint.gate_every)
            elif self.phase.expensive_nets.isdisjoint(find_upstream_nets(self.phase.nets, [task])):
                intervals.append(1)
            else:
                intervals.append(math.ceil(self.steps_per_epoch / EXPENSIVE_CHECKS_PER_EPOCH))
        return min(intervals, default=1)

    @cached_property
    def dropout_keys(self) -> list[int]:
        """A 60-bit seed for the dropout masks of each active net."""
        return [int(compute_digest(*self.replica.seed_key, name)[:15], 16) for name in self.phase.active_nets]

    @cached_property
    def task_weights(self) -> list[float]:
        """The weight of each loss in the objective, normalized to sum to 1.

        A task's loss is a mean over its labeled rows. With equal weights, one row of a scarce label would move shared
        layers as much as many rows of a common one, and be overfitted. So `weight = auto` is proportional to the
        number of labels.
        """
        objective = self.phase.objective
        label_counts = [self._count_labels(position) for position in self.phase.get_positions(objective)]
        weights = [
            fixed_weight or count / max(label_counts)
            for fixed_weight, count in zip(objective.values(), label_counts, strict=True)
        ]
        return [weight / sum(weights) for weight in weights]

    def _count_labels(self, position: int) -> float:
        """Return the effective number of training labels of the task at `position`, which is at least 1.

        A unit's label is more informative than one row's label and less than all its rows' labels. So this is the
        geometric mean of the number of labels and the number of rows that they cover.
        """
        train_rows = self.replica.train
        units = self.replica.dataset.units
        level = self.phase.nets[self.phase.active_nets[position]].level
        label_rows = units.get_first_rows(level)[train_rows] if units else train_rows
        is_present = self.targets[position].is_present
        return max(math.sqrt(is_present[label_rows].sum() * is_present[train_rows].sum()), 1)

    @property
    def pack_key(self) -> Hashable:
        """A value that is equal for fits that can share a pack, regardless of their task names and variants."""
        phase = self.phase
        architecture = self.wiring.shape, self.wiring.get_size_classes(self.features), self.roles
        constraints = tuple((constraint.reference, constraint.gate_on) for constraint in phase.constraints.values())
        scoring = (
            tuple(phase.objective.values()),
            tuple(phase.get_positions(phase.monitored_tasks)),
            tuple(phase.get_positions(phase.tracked_tasks)),
        )
        epoch_size_class = round(math.log(self.sampler.size, 3))  # padding a short epoch to a long one wastes time
        gate_schedule = (self.gate_interval, self.steps_per_epoch) if self.gate_interval > 1 else None
        given_width = self.given_matrix.shape[1]
        return architecture, given_width, constraints, scoring, self.settings.pack_key, epoch_size_class, gate_schedule
