"""The outcome of model selection among a variant's candidates, in each seed and fold."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from taskgraph.metrics import TINY
from taskgraph.storage.results import VariantResult


@dataclass(frozen=True)
class CandidateResult:
    """One candidate in one seed and fold."""

    seed: int
    fold: str
    setting: str
    is_chosen: bool
    member_count: int  # the members that it trained before it was stopped
    validation_loss: float  # the geometric mean over those members; infinite if one failed
    relative_loss: float  # that loss divided by the loss of the same members of the chosen candidate


def iter_candidate_results(variant: VariantResult) -> Iterator[CandidateResult]:
    """Yield a result for each seed, fold and candidate of `variant`, or nothing if it has no `choose`."""
    for (fold, seed), group in groupby(variant.models, lambda model: (model.fold, model.seed)):
        members = list(group)
        chosen_index = members[0].candidate
        losses = [list(member.candidate_losses.values()) for member in members]
        log_losses = np.log(np.maximum(losses, TINY)).T  # (candidate, member)
        for index, setting in enumerate(members[0].candidate_losses):
            is_trained = ~np.isnan(log_losses[index])
            loss, chosen_loss = np.exp(log_losses[[index, chosen_index]][:, is_trained].mean(1)).tolist()
            member_count = int(is_trained.sum())
            yield CandidateResult(seed, fold, setting, index == chosen_index, member_count, loss, loss / chosen_loss)
