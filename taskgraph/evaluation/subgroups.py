"""The goals' scores in each category of the `by` columns, and tests of the gaps between categories."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from taskgraph.evaluation.comparisons import Comparison, apply_holm_correction
from taskgraph.evaluation.families import Family, ScoredVariant
from taskgraph.evaluation.intervals import Interval, Jackknife
from taskgraph.evaluation.task_scores import Scores, average_scores, list_task_metrics, score_task
from taskgraph.storage.results import TaskResult
from taskgraph.tables.categories import count_distinct, factorize_texts

MAX_CATEGORIES = 50  # of one column; the smaller ones are pooled
MIN_BLOCKS_FOR_GAP_TEST = 5  # on each side of a gap, counting only blocks with cases of the metric
BLANK_CATEGORY = "(blank)"
POOLED_CATEGORIES = "(others)"
REMAINING_ROWS = "(the rest)"


@dataclass(frozen=True)
class Subgroup:
    """One variant's scores on the test rows in which `column` has the value `category`."""

    family: Family
    variant: ScoredVariant
    column: str
    category: str
    row_count: int  # of rows with a label for some goal
    group_count: int
    scores: dict[str, Scores]  # by goal

    @property
    def mean_scores(self) -> Scores:
        """The scores averaged over the goals."""
        return average_scores([self.scores[goal] for goal in self.variant.goals])


@dataclass(frozen=True)
class Gap:
    """One goal's score in a category of `column`, minus its score in the other categories."""

    column: str
    comparison: Comparison


def list_error_metrics(task: TaskResult) -> list[str]:
    """Return the error rates, or the absolute error, by which subgroups of `task` are compared."""
    if task.positive is not None:
        return ["false_negative_rate", "false_positive_rate", "error_rate"]
    return ["error_rate"] if task.classes else ["mae"]


def find_subgroups(families: Sequence[Family]) -> list[Subgroup]:
    """Score every variant of `families` in each category of its `by` columns."""
    return [
        subgroup for family in families for variant in family.variants for subgroup in _score_subgroups(family, variant)
    ]


def _score_subgroups(family: Family, variant: ScoredVariant) -> Iterator[Subgroup]:
    tasks = {goal: variant.result.tasks[goal] for goal in variant.goals}
    metrics = {
        goal: list(dict.fromkeys(list_task_metrics(task) + list_error_metrics(task))) for goal, task in tasks.items()
    }
    for column, values in variant.result.by.items():
        for category, rows in _split_by_category(values, _find_labeled_rows(variant)):
            groups = family.groups[rows]
            jackknife = Jackknife.from_groups(groups, family.folds[rows], family.test_ratio)
            scores = {
                goal: score_task(task, jackknife, rows=rows, metrics=metrics[goal]) for goal, task in tasks.items()
            }
            yield Subgroup(family, variant, column, category, len(rows), count_distinct(groups), scores)


def find_gaps(families: Sequence[Family]) -> list[Gap]:
    """Test the gaps between subgroups in the variants of `families`, with Holm's correction within each variant.

    The settings of a sweep are skipped, since they have curves instead.
    """
    gaps = []
    for family in families:
        for variant in family.variants:
            if variant.result.by and (variant is family.reference or not variant.plan.sweep):
                gaps += [gap for goal in variant.goals for gap in _test_gaps(variant, goal)]
    apply_holm_correction((gap.comparison for gap in gaps), lambda comparison: comparison.variant)
    return gaps


def _test_gaps(variant: ScoredVariant, goal: str) -> Iterator[Gap]:
    """Yield the gaps of `variant` in `goal`. Both sides leave out the same blocks, so a group may have rows on both."""
    task = variant.result.tasks[goal]
    metrics = list_error_metrics(task)
    if task.positive is not None:
        metrics.append("auroc")

    def score_rows(rows: np.ndarray) -> Scores:
        jackknife = replace(variant.jackknife, row_blocks=variant.jackknife.row_blocks[rows])
        return score_task(task, jackknife, rows=rows, metrics=metrics)

    labeled_rows = _find_labeled_rows(variant)
    overall_scores = score_rows(labeled_rows)
    for column, values in variant.result.by.items():
        subgroups = list(_split_by_category(values, labeled_rows))
        reference = REMAINING_ROWS
        if 0 < len(subgroups) <= 2:  # two categories have a single gap
            reference, _ = subgroups.pop(0)
        for category, rows in subgroups:
            subgroup_scores = score_rows(rows)
            remaining_scores = score_rows(labeled_rows[~np.isin(labeled_rows, rows)])
            for metric in metrics:
                inside = subgroup_scores[metric]
                outside = remaining_scores[metric]
                gap = inside.compute_gap(outside, overall_scores[metric])
                block_count = min(np.count_nonzero(inside.case_counts), np.count_nonzero(outside.case_counts))
                interval = gap.interval if block_count >= MIN_BLOCKS_FOR_GAP_TEST else Interval(gap.value)
                yield Gap(
                    column,
                    Comparison(variant, category, reference, goal, metric, inside.value, outside.value, interval),
                )


def _find_labeled_rows(variant: ScoredVariant) -> np.ndarray:
    """Return the indices of the test rows that have a label for some goal of `variant`."""
    masks = [(~np.isnan(variant.result.tasks[goal].targets)).any(1) for goal in variant.goals]
    return np.flatnonzero(np.any(masks, 0))


def _split_by_category(values: np.ndarray, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the largest categories of `values[rows]` with their rows, sorted by name, and then the rest as one."""
    codes, categories = factorize_texts(values[rows])
    largest_codes = np.argsort(-np.bincount(codes), kind="stable")[:MAX_CATEGORIES]
    for code in sorted(largest_codes, key=lambda code: get_natural_sort_key(categories[code])):
        yield categories[code] or BLANK_CATEGORY, rows[codes == code]
    if len(categories) > MAX_CATEGORIES:
        yield POOLED_CATEGORIES, rows[~np.isin(codes, largest_codes)]


def get_natural_sort_key(name: str) -> tuple[int, float, str]:
    """Return a key for `name` that sorts numbers by value, then other text, and then the empty string."""
    try:
        return 0, float(name), name
    except ValueError:
        return 1 if name else 2, 0, name
