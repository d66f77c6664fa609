"""Paired comparisons of scores, with Holm's correction for multiple testing."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from taskgraph.evaluation.families import MEAN_OF_GOALS, Family, ScoredVariant
from taskgraph.evaluation.intervals import ALPHA, Interval, adjust_holm
from taskgraph.evaluation.task_scores import Scores, average_scores, score_task
from taskgraph.metrics import METRICS
from taskgraph.storage.results import ALL_KNOWN

# The verdicts, as the report's tables show them.
BETTER = "better"
WORSE = "worse"
UNCLEAR = "no clear difference"
NEGLIGIBLE = "negligible"
UNTESTED = "too few groups to tell"

ALL_TASKS = "(all)"  # the subject of an intervention on all the intermediate tasks at once
NEGLIGIBLE_FRACTION = 0.001  # of the reference's score if lower is better, and otherwise of 1


@dataclass
class Comparison:
    """The score of `subject` minus that of `reference`, on the same test rows."""

    variant: ScoredVariant  # the one whose predictions the subject scores
    subject: str
    reference: str
    goal: str
    metric: str
    score: float
    reference_score: float
    difference: Interval
    is_primary: bool = True
    adjusted_p: float = math.nan  # set by `apply_holm_correction`

    @classmethod
    def from_scores(
        cls, variant: ScoredVariant, names: tuple[str, str], scores: tuple[Scores, Scores], goal: str, metric: str
    ) -> Comparison:
        """Compare two sets of `scores` in `metric`. Both `names` and `scores` are (subject, reference)."""
        subject, reference = (side[metric] for side in scores)
        return cls(variant, *names, goal, metric, subject.value, reference.value, (subject - reference).interval)

    @property
    def gain(self) -> float:
        """The difference, signed so that it is positive if the subject is better."""
        return self.difference.value * METRICS[self.metric].sign

    @property
    def verdict(self) -> str:
        """One of the verdict constants, from the adjusted p-value and the size of the difference."""
        if math.isnan(self.adjusted_p):
            return UNTESTED
        if self.adjusted_p >= ALPHA:
            return UNCLEAR
        scale = self.reference_score if METRICS[self.metric].sign < 0 else 1
        if abs(self.gain) + self.difference.margin < NEGLIGIBLE_FRACTION * scale:
            return NEGLIGIBLE
        return BETTER if self.gain > 0 else WORSE

    @property
    def is_decisive(self) -> bool:
        """Whether the difference is both significant and more than negligible."""
        return self.verdict in (BETTER, WORSE)

    def swap_sides(self) -> Comparison:
        """Return the comparison with the subject and the reference exchanged."""
        return replace(
            self,
            subject=self.reference,
            reference=self.subject,
            score=self.reference_score,
            reference_score=self.score,
            difference=replace(self.difference, value=-self.difference.value),
        )


def apply_holm_correction(
    comparisons: Iterable[Comparison], key: Callable[[Comparison], Hashable] = lambda _: None
) -> list[Comparison]:
    """Set `adjusted_p` by Holm's method among the `comparisons` that have the same `key`, and return them."""
    comparisons = list(comparisons)
    groups = defaultdict(list)
    for comparison in comparisons:
        groups[key(comparison)].append(comparison)
    for group in groups.values():
        adjusted_p_values = adjust_holm([comparison.difference.p for comparison in group])
        for comparison, adjusted_p in zip(group, adjusted_p_values, strict=True):
            comparison.adjusted_p = adjusted_p
    return comparisons


def format_goal_name(goals: Sequence[str]) -> str:
    """Return the name of the only one of `goals`, or the label of their mean."""
    return goals[0] if len(goals) == 1 else MEAN_OF_GOALS


def compare_variants(families: Sequence[Family]) -> list[Comparison]:
    """Compare each variant of `families` with its reference, in every shared metric and goal.

    Each variant has one primary comparison, and those are corrected together. The others are corrected by metric, with
    single goals apart from means.
    """

    def get_correction_key(comparison: Comparison) -> Hashable:
        if comparison.is_primary:
            return "primary"
        return comparison.metric, comparison.goal == format_goal_name(comparison.variant.goals)

    comparisons: list[Comparison] = []
    for family in families:
        for variant in family.variants[1:]:
            comparisons += _compare_with_reference(variant, family)
    return apply_holm_correction(comparisons, get_correction_key)


def _compare_with_reference(variant: ScoredVariant, family: Family) -> Iterator[Comparison]:
    names = variant.name, family.reference.name
    single_goals = [(goal,) for goal in variant.goals]
    for goals in dict.fromkeys([variant.goals, *single_goals]):
        scores = variant.get_scores(goals), family.reference.get_scores(goals)
        for metric in scores[0]:
            if metric in scores[1] and metric != "coverage":  # coverage has a target, and no better direction
                comparison = Comparison.from_scores(variant, names, scores, format_goal_name(goals), metric)
                comparison.is_primary = goals == variant.goals and metric == family.metric
                yield comparison


def compare_with_baselines(families: Sequence[Family]) -> list[Comparison]:
    """Compare each variant of `families` with the constant baseline, in loss and, for classes, in accuracy.

    Macro F1 is not used, since random predictions beat the majority class in it. Nor is accuracy for a goal with a
    threshold, which gives up accuracy on purpose.
    """
    comparisons = []
    for family in families:
        for variant in family.variants:
            names = variant.name, get_baseline_name(variant, variant.goals)
            scores = variant.get_scores(variant.goals), variant.get_baseline_scores(variant.goals)
            has_threshold = any(variant.result.tasks[goal].thresholds is not None for goal in variant.goals)
            metrics = [family.loss_metric]
            if family.loss_metric == "log_loss" and not has_threshold:
                metrics.insert(0, "accuracy")
            goal = format_goal_name(variant.goals)
            comparisons += [Comparison.from_scores(variant, names, scores, goal, metric) for metric in metrics]
    return apply_holm_correction(comparisons, lambda comparison: comparison.metric)


def get_baseline_name(variant: ScoredVariant, goals: Iterable[str]) -> str:
    """Return "majority", "mean" or both: what the constant baseline predicts for the `goals` of `variant`."""
    kinds = {"majority" if variant.result.tasks[goal].classes else "mean" for goal in goals}
    return " or ".join(sorted(kinds))


def compare_interventions(families: Sequence[Family]) -> list[Comparison]:
    """Compare the goals under each intervention with the goals without one, for each variant of `families`.

    The subject is the task that is intervened on. The reference is "known" if its true label is passed on, and "hard"
    if its most probable class is. Within a variant and kind, the largest effects come first.
    """
    comparisons: list[Comparison] = []
    for family in families:
        for variant in family.variants:
            for feed in "known", "hard":
                effects = _compare_intervention(variant, feed, family.metric)
                comparisons += apply_holm_correction(sorted(effects, key=lambda comparison: -abs(comparison.gain)))
    return comparisons


def _compare_intervention(variant: ScoredVariant, feed: str, metric: str) -> Iterator[Comparison]:
    tasks = [variant.result.tasks[goal] for goal in variant.goals]
    predictions = [task.if_known if feed == "known" else task.if_hard for task in tasks]
    original_scores = variant.get_scores(variant.goals)
    for upstream in predictions[0]:
        goal_scores = [
            score_task(task, variant.jackknife, predicted[upstream], metrics=[metric])
            for task, predicted in zip(tasks, predictions, strict=True)
        ]
        names = ALL_TASKS if upstream == ALL_KNOWN else upstream, feed
        scores = average_scores(goal_scores), original_scores
        yield Comparison.from_scores(variant, names, scores, format_goal_name(variant.goals), metric)
