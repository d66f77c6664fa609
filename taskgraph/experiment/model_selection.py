"""Training of a job's variants, in which each seed and fold selects among the candidates on its validation rows.

Every candidate trains its first member. Those that are then significantly worse than the best are eliminated, and the
others train the remaining members. No member's training is cut short, so the winner equals the model that the same
setting would give without `choose`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
from scipy.special import stdtrit

from taskgraph.data.replica import Replica
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.graph.plan import format_setting
from taskgraph.metrics import TINY, compute_row_losses
from taskgraph.training.trainer import Trainer

# A candidate is eliminated if, at this one-sided confidence level, its loss exceeds the best by this fraction.
ELIMINATION_CONFIDENCE = 0.99
ELIMINATION_MARGIN = 0.01
TIE_TOLERANCE = 1e-4  # within this relative loss of the best, the earlier candidate wins, so rounding cannot decide

type Trial = tuple[CompiledVariant, Replica]


@dataclass(frozen=True, eq=False)
class ValidationResult:
    """The validation loss of one member of one candidate."""

    log_loss: float  # the mean over goals of the logarithm of the loss, which weighs goals of any scale equally
    group_loss_fractions: np.ndarray  # the fraction of the loss that each independent group of rows contributes

    def is_significantly_better(self, other: ValidationResult) -> bool:
        """Test whether `other` has a higher loss, by a paired t-test of the log ratio with the delta method."""
        group_count = len(self.group_loss_fractions)
        if math.isinf(other.log_loss):
            return not math.isinf(self.log_loss)
        if group_count < 2:
            return False
        sum_of_squares = np.square(other.group_loss_fractions - self.group_loss_fractions).sum()
        standard_error = math.sqrt(sum_of_squares * group_count / (group_count - 1))
        critical_value = float(stdtrit(group_count - 1, ELIMINATION_CONFIDENCE))
        return other.log_loss - self.log_loss > ELIMINATION_MARGIN + critical_value * standard_error


FAILED = ValidationResult(math.inf, np.empty(0))


class CandidateSelection:
    """The selection among `candidates` by the `members` of one seed and fold. The caller fills in `results`."""

    def __init__(self, candidates: Sequence[CompiledVariant], members: Iterable[Replica]) -> None:
        self.candidates = candidates
        self.members = list(members)
        self.results: dict[Trial, ValidationResult] = {}

    def get_next_trials(self) -> list[Trial]:
        """Return the trials to run next, or none once the selection is final.

        An eliminated candidate is resumed if those that beat it fail in a later member.
        """
        if not self.results:
            return list(product(self.candidates, self.members[:1]))
        first_results = {
            candidate: self.results[candidate, self.members[0]]
            for candidate in self.candidates
            if not self._has_failed(candidate)
        }
        if first_results:
            best = min(first_results.values(), key=lambda result: result.log_loss)
            remaining = [key for key, result in first_results.items() if not best.is_significantly_better(result)]
        else:  # the variant fails, and the records of its first candidate give the reason
            remaining = list(self.candidates[:1])
        return [trial for trial in product(remaining, self.members) if trial not in self.results]

    @property
    def best_candidate(self) -> int:
        """The index of the candidate with the lowest mean log loss, among those that trained every member."""
        means = np.nan_to_num(self._get_log_losses().mean(1), nan=np.inf, posinf=np.inf)
        return int(np.argmax(means <= means.min() + TIE_TOLERANCE))

    def get_losses(self, member: Replica) -> dict[str, float]:
        """Return the validation loss of `member` for each candidate, as in `ModelRecord.candidate_losses`."""
        settings = [format_setting(candidate.data.plan.setting) for candidate in self.candidates]
        losses = np.exp(self._get_log_losses()[:, self.members.index(member)])
        return dict(zip(settings, losses.tolist(), strict=True))

    def _get_log_losses(self) -> np.ndarray:
        """Return the log losses as (candidate, member), with NaN for a trial that was not run."""
        trials = product(self.candidates, self.members)
        log_losses = [self.results[trial].log_loss if trial in self.results else np.nan for trial in trials]
        return np.reshape(log_losses, (len(self.candidates), len(self.members)))

    def _has_failed(self, candidate: CompiledVariant) -> bool:
        return any(self.results.get((candidate, member)) is FAILED for member in self.members)


def train_and_select(
    replicas_by_variant: Mapping[CompiledVariant, Sequence[Replica]], trainer: Trainer
) -> dict[Trial, CandidateSelection]:
    """Train each variant's replicas, and return the final selection for each replica of a variant with candidates.

    Such a variant's replicas must include all the members of their seeds and folds, adjacent to each other.
    """
    selections: list[tuple[CompiledVariant, CandidateSelection]] = []
    plain_trials: list[Trial] = []  # of the variants without candidates
    for variant, replicas in replicas_by_variant.items():
        if variant.candidates:
            for _, members in groupby(replicas, lambda replica: (replica.id.fold, replica.id.seed)):
                selections.append((variant, CandidateSelection(variant.candidates, members)))
        else:
            plain_trials += [(variant, replica) for replica in replicas]

    def run_round(extra_trials: Sequence[Trial], work_fraction: float) -> None:
        trials = {trial: selection for _, selection in selections for trial in selection.get_next_trials()}
        work = ((phase, replica) for variant, replica in (*extra_trials, *trials) for phase in variant.phases)
        trainer.train(work, work_fraction)
        for trial, result in _validate_trials(trials, trainer):
            trials[trial].results[trial] = result

    max_trial_count = sum(
        len(variant.alternatives) * len(replicas) for variant, replicas in replicas_by_variant.items()
    )
    first_round_fraction = sum(len(selection.candidates) for _, selection in selections) / max_trial_count
    run_round([], first_round_fraction)
    run_round(plain_trials, 1 - first_round_fraction)
    while any(selection.get_next_trials() for _, selection in selections):
        run_round([], 0)
    return {(variant, member): selection for variant, selection in selections for member in selection.members}


def _validate_trials(trials: Iterable[Trial], trainer: Trainer) -> Iterator[tuple[Trial, ValidationResult]]:
    """Yield the validation result of each of the trained `trials`."""
    replicas_by_candidate = defaultdict(list)
    for candidate, replica in trials:
        if any(trainer.results[phase.key, replica].failure for phase in candidate.phases):
            yield (candidate, replica), FAILED
        else:
            replicas_by_candidate[candidate].append(replica)
    for candidate, replicas in replicas_by_candidate.items():
        for replica, predictions in zip(replicas, candidate.predict_validation_rows(replicas, trainer), strict=True):
            yield (candidate, replica), _score_predictions(candidate, replica, predictions)


def _score_predictions(
    candidate: CompiledVariant, replica: Replica, predictions: Mapping[str, np.ndarray]
) -> ValidationResult:
    """Score the `predictions` of the goals on the validation rows of `replica`.

    Only the labels that `replica` may use count. Otherwise `labelled` would not limit what the selection learns from.
    """
    if not all(np.isfinite(values).all() for values in predictions.values()):
        return FAILED
    data = candidate.data
    rows = replica.validation
    losses = []  # (goal, row), with NaN for no label
    for goal in data.plan.goals:
        label = data.labels[goal]
        targets = label.get_fold_values(replica.fold.training, replica.dataset.groups)[rows]
        is_usable = replica.get_targets(data.get_supervision(data.plan.tasks[goal])).is_present[rows]
        targets = np.where(is_usable[:, None], targets, np.nan)
        losses.append(compute_row_losses(targets, predictions[goal], label.get_weights(rows)))
    totals = np.nansum(losses, 1, keepdims=True).clip(TINY)
    is_scored = ~np.isnan(losses).all(0)
    _, groups = np.unique(replica.dataset.clusters[rows[is_scored]], return_inverse=True)
    row_fractions = np.nan_to_num(losses / totals).mean(0)[is_scored]
    return ValidationResult(float(np.log(totals).mean()), np.bincount(groups, row_fractions))
