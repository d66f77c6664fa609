"""Scored variants, grouped into families within which paired comparisons are valid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from taskgraph.evaluation.intervals import Jackknife
from taskgraph.evaluation.task_scores import Scores, average_scores, score_baseline, score_columns
from taskgraph.graph.plan import Plan
from taskgraph.metrics import LABEL_UNIT_METRICS
from taskgraph.runtime.memmap import spill_array
from taskgraph.storage.results import TaskResult, VariantResult
from taskgraph.tables.categories import count_distinct, factorize_texts

MEAN_OF_GOALS = "(mean)"  # in place of a goal's name; no task can have this name

type _Member = tuple[VariantResult, tuple[str, ...]]  # a variant, and the goals that it shares with the reference


def is_simulated(table_name: str) -> bool:
    """Return whether the file name `table_name` marks the data as simulated."""
    return "simulated" in table_name.casefold()


@dataclass(frozen=True, eq=False)
class ScoredVariant:
    """A variant's result, scored on demand with the jackknife of its family."""

    result: VariantResult
    jackknife: Jackknife
    goals: tuple[str, ...]  # those that it shares with its family's reference

    @property
    def plan(self) -> Plan:
        """The variant's plan."""
        return self.result.plan

    @property
    def name(self) -> str:
        """The variant's name."""
        return self.plan.name

    @property
    def is_simulated(self) -> bool:
        """Whether the variant was trained on simulated data."""
        return is_simulated(self.result.table)

    @cached_property
    def column_scores(self) -> dict[str, list[Scores]]:
        """The scores of each label column, by task."""
        return {name: score_columns(task, self.jackknife) for name, task in self.result.tasks.items()}

    @cached_property
    def scores(self) -> dict[str, Scores]:
        """The scores averaged over the label columns, by task."""
        return {name: average_scores(columns) for name, columns in self.column_scores.items()}

    @cached_property
    def baseline_scores(self) -> dict[str, Scores]:
        """The scores of the constant baseline, by goal."""
        return {name: score_baseline(self.result.tasks[name], self.jackknife) for name in self.plan.goals}

    def get_scores(self, goals: Iterable[str]) -> Scores:
        """Return the variant's scores, averaged over `goals`."""
        return average_scores([self.scores[goal] for goal in goals])

    def get_baseline_scores(self, goals: Iterable[str]) -> Scores:
        """Return the constant baseline's scores, averaged over `goals`."""
        return average_scores([self.baseline_scores[goal] for goal in goals])

    def count_labels(self, task: str) -> int:
        """Return the number of test rows that have a label for `task`."""
        return int((~np.isnan(self.result.tasks[task].targets)).any(1).sum())


@dataclass(frozen=True, eq=False)
class Family:
    """Variants with the same test rows, and the same labels for at least one goal."""

    variants: tuple[ScoredVariant, ...]
    groups: np.ndarray  # a code for each test row
    folds: np.ndarray  # a code for each test row
    test_ratio: float  # as in `Jackknife.from_groups`

    @property
    def reference(self) -> ScoredVariant:
        """The first variant, with which the others are compared."""
        return self.variants[0]

    @cached_property
    def repeat_count(self) -> int:
        """Seeds times folds. If it is 1, a test compares two trained models, and says less about the variants."""
        return int(self.folds.max() + 1) * min(variant.plan.train.seeds for variant in self.variants)

    @cached_property
    def group_count(self) -> int:
        """The number of independent groups among the test rows."""
        return count_distinct(self.groups)

    @property
    def sampling_unit(self) -> str:
        """The noun for what is sampled independently: "group", or "row" if the rows are not grouped."""
        return "group" if self.group_count < len(self.groups) else "row"

    @property
    def loss_metric(self) -> str:
        """The metric that stands for the goals' loss. Errors in different units can be averaged only as skill."""
        tasks = [self.reference.result.tasks[goal] for goal in self.reference.goals]
        if all(task.classes for task in tasks):
            return "log_loss"
        return "rmse" if len(tasks) == len(tasks[0].columns) == 1 else "skill"

    @cached_property
    def metric(self) -> str:
        """The primary metric. The spec fixes it before any score is seen: by `best`, or else it is the loss."""
        metric = get_primary_metric(self.reference.plan)
        mixes_units = self.loss_metric == "skill" and metric in LABEL_UNIT_METRICS
        is_shared = all(metric in variant.scores[goal] for variant in self.variants for goal in variant.goals)
        return metric if is_shared and not mixes_units else self.loss_metric


def get_primary_metric(plan: Plan) -> str:
    """Return the `best` option of the last stage of `plan` that trains a goal, or "loss" if it has none."""
    return [stage.options.best or "loss" for stage in plan.stages if set(stage.tasks) & set(plan.goals)][-1]


def group_into_families(variants: Iterable[VariantResult]) -> list[Family]:
    """Add each of `variants` to the first family whose reference it pairs with, omitting those with no test rows."""
    families: list[list[_Member]] = []
    for variant in variants:
        for members in families:
            reference, _ = members[0]
            shared_goals = find_shared_goals(reference, variant)
            if shared_goals:
                members.append((variant, shared_goals))
                break
        else:
            if len(variant.rows):
                families.append([(variant, variant.plan.goals)])
    return [_build_family(members) for members in families]


def find_shared_goals(first: VariantResult, second: VariantResult) -> tuple[str, ...]:
    """Return the goals for which `first` and `second` have the same test rows and labels."""
    if not has_same_rows(first, second):
        return ()
    goals = (goal for goal in first.plan.goals if goal in second.plan.goals)
    return tuple(goal for goal in goals if _has_same_labels(first.tasks[goal], second.tasks[goal]))


def has_same_rows(first: VariantResult, second: VariantResult) -> bool:
    """Return whether `first` and `second` have the same test rows."""
    if first.digest == second.digest:
        return np.array_equal(first.rows, second.rows)
    return np.array_equal(first.ids, second.ids)  # one of them may join more columns to the same rows


def _has_same_labels(first: TaskResult, second: TaskResult) -> bool:
    if (first.classes, first.positive) != (second.classes, second.positive):
        return False
    if first.weights is None or second.weights is None:
        has_same_weights = first.weights is second.weights
    else:
        has_same_weights = np.array_equal(first.weights, second.weights)
    return has_same_weights and np.array_equal(first.targets, second.targets, equal_nan=True)


def _build_family(members: Sequence[_Member]) -> Family:
    # Rows that any variant puts in one group are not independent for the others either.
    coarsest = min((variant for variant, _ in members), key=lambda variant: count_distinct(variant.groups))
    folds = spill_array(factorize_texts(coarsest.folds)[0])
    test_ratio = len(coarsest.rows) / coarsest.training_rows
    jackknife = Jackknife.from_groups(coarsest.groups, folds, test_ratio)
    variants = tuple(ScoredVariant(variant, jackknife, goals) for variant, goals in members)
    return Family(variants, coarsest.groups, folds, test_ratio)
