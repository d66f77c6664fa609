"""The parts of a score table's caption that say what was scored, and how."""

from collections.abc import Sequence

import numpy as np

from taskgraph.diagnostics import format_list
from taskgraph.evaluation.families import ScoredVariant
from taskgraph.report import formatting
from taskgraph.report.table_records import MAX_LISTED_GOALS
from taskgraph.storage.results import TaskResult

type VariantGoals = Sequence[tuple[ScoredVariant, str]]


def describe_test_rows(goals: VariantGoals) -> str:
    """Return the number of labeled test rows or units of `goals`, as a range if they differ."""
    counts = sorted({variant.count_labels(goal) for variant, goal in goals})
    units = {"unit" if variant.plan.tasks[goal].options.per else "row" for variant, goal in goals}
    noun = f"test {'s or '.join(sorted(units))}"
    if any(variant.result.tasks[goal].weights is not None for variant, goal in goals):
        noun = f"weighted {noun}"
    largest = formatting.format_count(counts[-1], noun)
    return f"{counts[0]:,} to {largest}" if len(counts) > 1 else largest


def describe_decisions(goals: VariantGoals) -> list[str]:
    """Return a sentence on the prediction intervals or the positive class of `goals`, which are of one kind."""
    tasks = [variant.result.tasks[goal] for variant, goal in goals]
    task_options = [variant.plan.tasks[goal].options for variant, goal in goals]
    levels = sorted({options.interval for options in task_options if options.interval})
    if levels:
        return [f"Prediction intervals aim to cover {' or '.join(f'{100 * level:g}%' for level in levels)}."]
    if tasks[0].sequences or not tasks[0].classes or tasks[0].positive is None:
        return []
    names = format_list(dict.fromkeys(f"“{task.classes[task.positive or 0]}”" for task in tasks), MAX_LISTED_GOALS)
    rules = set(map(formatting.describe_decision_rule, tasks, task_options, strict=True))
    if len(rules) > 1:
        return [f"The positive class is {names}."]
    return [f"The positive class is {names}, predicted {rules.pop()}."]


def define_metrics(tasks: Sequence[TaskResult], metrics: Sequence[str]) -> list[str]:
    """Return a sentence for each of `metrics` whose heading does not say how it is computed for `tasks`."""
    definitions = []
    if any(len(task.columns) > 1 for task in tasks):
        definitions.append("Scores are means over the label's columns.")
    if "auroc" in metrics and any(task.positive is None for task in tasks):
        definitions.append("AUROC and AUPRC are means over the classes, each against the rest.")
    if "brier" in metrics and any(len(task.classes) > 2 for task in tasks):
        definitions.append("Brier is summed over all the classes.")
    if {"r", "spearman"} & set(metrics) and any(task.is_series for task in tasks):
        definitions.append(f"{'r' if 'r' in metrics else 'Spearman'} is the correlation within periods.")
    if "span_f1" in metrics and any(np.isnan(task.targets).any() for task in tasks):
        definitions.append("Spans that touch an unlabelled row are left out.")
    return definitions
