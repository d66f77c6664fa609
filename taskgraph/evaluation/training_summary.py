"""Learning curves and the outcome of constraints, averaged over a variant's models."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from taskgraph.evaluation.intervals import compute_nanmean
from taskgraph.storage.results import PhaseRecord, VariantResult

if TYPE_CHECKING:
    from taskgraph.training.gate_record import GateRecord


@dataclass(frozen=True)
class GateSummary:
    """The outcome of one task's constraint. Losses are those that the gate measures, averaged over the models."""

    task: str
    epsilon: float
    reference: str  # the task's `reference` option
    initial_loss: float
    bound: float
    final_loss: float
    acceptance_rate: float  # the fraction of steps accepted
    satisfied_count: int  # the models whose loss is within their own bound
    model_count: int


@dataclass(frozen=True)
class LearningCurves:
    """The curves of one task in one stage."""

    stage: str
    task: str
    best_epoch: float  # the median over the models
    lines: dict[str, np.ndarray]  # by name, with a value for each epoch from 0


def summarize_constraints(variant: VariantResult) -> list[GateSummary]:
    """Summarize each constraint of `variant`, separately for models that chose a different ε or reference."""
    gates_by_constraint = defaultdict(list)
    for name in variant.plan.tasks:
        for model in variant.models:
            if name in model.gates:
                options = variant.plan.alternatives[model.candidate].tasks[name].options
                gates_by_constraint[name, options.epsilon, options.reference].append(model.gates[name])
    return [
        _summarize_gates(name, epsilon, reference, gates)
        for (name, epsilon, reference), gates in gates_by_constraint.items()
        if epsilon
    ]


def _summarize_gates(task: str, epsilon: float, reference: str, gates: Sequence[GateRecord]) -> GateSummary:
    initial_losses, reference_losses, final_losses, step_counts, accepted_counts = np.array(
        [(gate.initial_loss, gate.reference, gate.loss, gate.steps, gate.accepted) for gate in gates]
    ).T
    return GateSummary(
        task,
        epsilon,
        reference,
        initial_loss=float(initial_losses.mean()),
        bound=float(epsilon * reference_losses.mean()),
        final_loss=float(final_losses.mean()),
        acceptance_rate=float(accepted_counts.sum() / max(step_counts.sum(), 1)),
        satisfied_count=int((final_losses <= epsilon * reference_losses).sum()),
        model_count=len(gates),
    )


def summarize_curves(variant: VariantResult) -> list[LearningCurves]:
    """Average the learning curves of `variant` over its models, up to the epoch at which half of them have stopped."""
    phases_by_curve = defaultdict(list)
    for model in variant.models:
        # A task can be trained twice in a stage, when it feeds an `each`: the later phase is the one kept.
        last_phases = {(phase.stage, task): phase for phase in model.phases for task in phase.curves}
        for key, phase in last_phases.items():
            phases_by_curve[key].append(phase)
    return [_average_phases(stage, task, phases) for (stage, task), phases in phases_by_curve.items()]


def _average_phases(stage: str, task: str, phases: Sequence[PhaseRecord]) -> LearningCurves:
    lines = {}
    for name, first_line in phases[0].curves[task].items():
        missing_line = first_line[:1] * np.nan
        lines[name] = _average_lines([phase.curves[task].get(name, missing_line) for phase in phases], name)
    return LearningCurves(stage, task, float(np.median([phase.best_epoch for phase in phases])), lines)


def _average_lines(lines: list[np.ndarray], name: str) -> np.ndarray:
    """Average the models' `lines` called `name`, up to their median length.

    A stopped model keeps its last loss, or the mean would jump as each one left. It has no acceptance rate, since it
    takes no more steps.
    """
    epoch_count = sorted(map(len, lines))[len(lines) // 2]
    values = np.empty((epoch_count, len(lines)))
    for column, line in zip(values.T, lines, strict=True):
        column[: len(line)] = line[:epoch_count]
        column[len(line) :] = np.nan if name == "accepted" else line[-1]
    return compute_nanmean(values)
