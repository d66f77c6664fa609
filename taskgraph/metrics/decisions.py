"""Decision rules, which turn a model's output into a predicted class or a prediction interval."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from taskgraph.metrics.conformal import find_quantile_index
from taskgraph.metrics.decoding import Sequences
from taskgraph.metrics.ranking import Ranking

DEFAULT_THRESHOLD = 0.5  # used when there are no positive rows to fit a threshold on
# The factor on the probability of a class that contradicts a threshold. Decoding takes such a class only where the
# thresholded classes are not well formed.
OVERRULED_WEIGHT = 1e-15


@dataclass(frozen=True)
class DecisionRule:
    """The parameters of a task's decisions. They broadcast against predictions of shape (..., label column, class)."""

    class_weights: np.ndarray | None = None  # the class with the greatest weighted probability is predicted
    positive: int | None = None  # the index of the positive class
    threshold: np.ndarray | None = None  # (..., label column): the lowest probability at which `positive` is predicted
    interval: np.ndarray | None = None  # (..., label column, 5), for `compute_interval_bounds`
    decoded_classes: np.ndarray | None = None  # (..., label column): the result of decoding whole sequences
    positions: np.ndarray | None = None  # for a pointer: each row's position, to which its classes are relative

    @classmethod
    def from_members(cls, states: Sequence[Mapping[str, np.ndarray]]) -> DecisionRule:
        """Build the rule for an ensemble's mean prediction by averaging its members' label `states`."""

        def average_state(key: str) -> np.ndarray | None:
            return np.mean([state[key] for state in states], 0) if key in states[0] else None

        member_weights = np.broadcast_arrays(*(state.get("class_weights", np.ones(1)) for state in states))
        threshold = average_state("threshold")
        positive = None if threshold is None else int(states[0]["positive"][0])
        return cls(np.mean(member_weights, 0), positive, threshold, average_state("interval"))

    def from_sequences(self, sequences: Sequences, classes: tuple[str, ...], probabilities: np.ndarray) -> DecisionRule:
        """Return this rule with the classes decoded from (row, 1, class) `probabilities` of whole `sequences`."""
        class_weights = 1 if self.class_weights is None else self.class_weights
        scores = score_classes(probabilities, class_weights, self.threshold, np.arange(len(classes)) == self.positive)
        decoded_classes = sequences.decode(classes, scores[:, 0])
        positions = sequences.positions if sequences.is_pointer else None
        return replace(self, decoded_classes=decoded_classes[:, None], positions=positions)

    def select_column(self, index: int) -> DecisionRule:
        """Return the rule for the label column `index`, without the column axis."""
        return DecisionRule(
            class_weights=None if self.class_weights is None else self.class_weights[..., index, :],
            positive=self.positive,
            threshold=None if self.threshold is None else self.threshold[..., index],
            interval=None if self.interval is None else self.interval[..., index, :],
            decoded_classes=None if self.decoded_classes is None else self.decoded_classes[..., index],
        )

    def predict_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the predicted class indices for (..., class) `probabilities`."""
        if self.decoded_classes is not None:
            return self.decoded_classes
        weighted = probabilities if self.class_weights is None else probabilities * self.class_weights
        if self.threshold is None:
            return weighted.argmax(-1)
        assert self.positive is not None
        best_negative = np.where(np.arange(probabilities.shape[-1]) == self.positive, -1, weighted).argmax(-1)
        return np.where(probabilities[..., self.positive] >= self.threshold, self.positive, best_negative)


def score_classes(probabilities: Any, class_weights: Any, threshold: Any, is_positive_class: Any) -> Any:
    """Return the scores that decoding maximizes, for (..., class) `probabilities` in NumPy or in torch.

    With a `threshold`, the class that it selects has the highest score. `is_positive_class` is a mask over classes.
    """
    scores = probabilities * class_weights
    if threshold is None:
        return scores
    exceeds_threshold = ((probabilities * is_positive_class).sum(-1) >= threshold)[..., None]
    is_selected = is_positive_class & exceeds_threshold
    is_overruled = is_positive_class ^ exceeds_threshold
    # Arithmetic on masks works in both libraries, which `where` does not.
    return scores * ~(is_selected | is_overruled) + scores * is_overruled * OVERRULED_WEIGHT + is_selected


class ThresholdRule(NamedTuple):
    """The criterion by which a decision threshold is fitted."""

    criterion: str  # fixed, sensitivity or f1
    value: float = 0  # the fixed threshold, or the target sensitivity

    def fit(
        self, is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray | None, groups: np.ndarray | None = None
    ) -> float:
        """Return the threshold, midway between two of the `scores`, where rounding cannot move a row across it.

        Rows with the same code in `groups` are not independent, so a sensitivity allows for one more such group.
        """
        if self.criterion == "fixed":
            return self.value
        if not is_positive.any():
            return DEFAULT_THRESHOLD
        ranking = Ranking(is_positive, scores, weights)
        true_positives = ranking.true_positives
        if self.criterion == "f1":
            half_f1 = true_positives / (true_positives + ranking.false_positives + true_positives[-1])
            index = int(half_f1.argmax())
        else:
            group_sizes = np.ones(is_positive.sum()) if weights is None else weights[is_positive]
            if groups is not None:
                group_sizes = np.bincount(groups[is_positive], group_sizes)
            index = find_quantile_index(true_positives, self.value, group_sizes)
        return float(np.append(ranking.scores, 0)[index : index + 2].mean())


def find_minority_class(targets: np.ndarray) -> int:
    """Return the less frequent of the class indices 0 and 1 in `targets`, or 1 if they tie."""
    return int((targets == 1).sum() <= (targets == 0).sum())
