"""The tables of test scores, of goals, tasks, label columns and classes, and the table of thresholds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from taskgraph.diagnostics import format_list
from taskgraph.evaluation.class_scores import MAX_SCORED_CLASSES
from taskgraph.evaluation.comparisons import get_baseline_name
from taskgraph.evaluation.families import MEAN_OF_GOALS, Family, ScoredVariant, is_simulated
from taskgraph.evaluation.findings import Findings
from taskgraph.evaluation.task_scores import Scores, average_scores
from taskgraph.report import formatting
from taskgraph.report.score_captions import define_metrics, describe_decisions, describe_test_rows
from taskgraph.report.table_formats import ResultTable, TextTable
from taskgraph.report.table_records import (
    MAX_LISTED_GOALS,
    add_mean_scores,
    format_score_cells,
    make_score_records,
    make_variant_record,
)
from taskgraph.storage.results import TaskResult

# The metrics of the main table and of the one that follows it, by the kind of task.
MAIN_METRICS = {
    "positive": ("auroc", "auprc", "brier", "sensitivity", "specificity"),
    "classes": ("las", "accuracy", "f1", "weighted_f1", "kappa", "log_loss"),
    "spans": ("span_f1", "span_precision", "span_recall", "accuracy"),
    "pointer": ("uas",),
    "values": ("mae", "rmse", "r2", "r", "coverage"),
}
SECONDARY_METRICS = {
    "positive": ("ppv", "npv", "positive_f1", "accuracy", "f1", "kappa", "log_loss"),
    "classes": ("precision", "recall", "auroc", "auprc", "brier"),
    "spans": ("f1", "log_loss"),
    "pointer": ("log_loss",),
    "values": ("spearman", "ccc", "width"),
}
# The conventional names of binary metrics in a per-class table.
PER_CLASS_METRIC_NAMES = {"ppv": "precision", "sensitivity": "recall", "positive_f1": "f1"}
PER_CLASS_HEADINGS = {"ppv": "precision %", "sensitivity": "recall %"}


class _GoalRow(NamedTuple):
    """A variant, or the constant baseline of the reference, in a table of goals."""

    label: str
    variant: ScoredVariant
    scores: dict[str, Scores]  # by task
    goals: list[str]  # those of the table's kind


def get_task_kind(task: TaskResult) -> str:
    """Return the key of `MAIN_METRICS` for `task`. "positive" is classification with a positive class."""
    if task.sequences:
        return "pointer" if task.sequences.is_pointer else "spans"
    if not task.classes:
        return "values"
    return "classes" if task.positive is None else "positive"


def build_goal_table(findings: Findings) -> ResultTable:
    """Tabulate the goals' scores in `findings` with the constant baseline's, with texts by family and kind of task."""
    table = ResultTable()
    for family in findings.families:
        for variant in family.variants:
            goals = variant.plan.goals
            for goal, scores in add_mean_scores({goal: variant.scores[goal] for goal in goals}).items():
                baseline_scores = variant.get_baseline_scores(goals if goal == MEAN_OF_GOALS else [goal])
                for record in make_score_records(variant.result, scores, goal=goal):
                    baseline = baseline_scores.get(record["metric"])
                    table.records.append(record | {"baseline": baseline.value if baseline else np.nan})
        for kind in MAIN_METRICS:
            table.texts += _format_goal_scores(findings, family, kind)
    return table


def _list_goal_rows(family: Family, kind: str) -> list[_GoalRow]:
    """Return a row for each variant of `family` that has a goal of `kind`, and then one for the baseline."""

    def list_goals(variant: ScoredVariant) -> list[str]:
        return [goal for goal in variant.plan.goals if get_task_kind(variant.result.tasks[goal]) == kind]

    reference = family.reference
    rows = [_GoalRow(variant.name, variant, variant.scores, list_goals(variant)) for variant in family.variants]
    baseline_label = f"({get_baseline_name(reference, list_goals(reference))})"
    rows.append(_GoalRow(baseline_label, reference, reference.baseline_scores, list_goals(reference)))
    return [row for row in rows if row.goals]


def _format_goal_scores(findings: Findings, family: Family, kind: str) -> Iterator[TextTable]:
    """Yield the main and the secondary table of the goals of `kind` in `family`, if there are any."""
    rows = _list_goal_rows(family, kind)
    if not rows:
        return
    variant_goals = [(row.variant, goal) for row in rows for goal in row.goals]
    tasks = [variant.result.tasks[goal] for variant, goal in variant_goals]
    goals = list(dict.fromkeys(goal for _, goal in variant_goals))
    goal_names = format_list(map(findings.get_display_name, goals), MAX_LISTED_GOALS)
    available_metrics = {metric for row in rows for goal in row.goals for metric in row.scores[goal]}

    main_metrics = list(MAIN_METRICS[kind])
    if family.metric != family.loss_metric and family.metric not in main_metrics:
        main_metrics.insert(0, family.metric)
    secondary_metrics = [metric for metric in SECONDARY_METRICS[kind] if metric not in main_metrics]
    for is_main, candidate_metrics in (True, main_metrics), (False, secondary_metrics):
        metrics = [metric for metric in candidate_metrics if metric in available_metrics]
        if not metrics:
            continue
        if is_main:
            sentences = [f"{goal_names} on {describe_test_rows(variant_goals)}, with 95% intervals."]
            if len(goals) > 1:
                sentences.append("A variant's row is the mean of its goals.")
            sentences += describe_decisions(variant_goals)
        else:
            sentences = [f"More scores of {goal_names}, with 95% intervals."]
        sentences += define_metrics(tasks, metrics)
        headings = [formatting.format_heading(metric) for metric in metrics]
        if "kappa" in metrics and all(len(task.classes) == 2 for task in tasks):
            headings[metrics.index("kappa")] = "kappa"  # with two classes, the weights have no effect
        text = TextTable(" ".join(sentences), ["variant", *headings], label_count=1, is_main=is_main)
        for row in rows:
            _add_goal_row(text, row, metrics, show_goals=len(goals) > 1)
        yield text


def _add_goal_row(text: TextTable, row: _GoalRow, metrics: Sequence[str], show_goals: bool) -> None:
    """Add the mean scores of `row` to `text` and, with `show_goals`, a subrow for each goal unless they are many."""
    mean_scores = average_scores([row.scores[goal] for goal in row.goals])
    text.add_row([row.label, *format_score_cells(mean_scores, metrics)], row.variant.is_simulated)
    if show_goals and len(row.goals) <= MAX_LISTED_GOALS and not row.variant.plan.sweep:
        for goal in row.goals:
            text.add_row([f"{formatting.SUBROW_PREFIX}{goal}", *format_score_cells(row.scores[goal], metrics)])


def build_task_table(findings: Findings) -> ResultTable:
    """Tabulate the scores of every task in `findings`, with a text for each set of metrics."""
    records = []
    texts: dict[tuple[str, ...], TextTable] = {}
    for variant in findings.scored_variants.values():
        for name, scores in variant.scores.items():
            row_count = variant.count_labels(name)
            records += make_score_records(variant.result, scores, task=name, rows=row_count)
            main_metrics = MAIN_METRICS[get_task_kind(variant.result.tasks[name])]
            metrics = tuple(metric for metric in dict.fromkeys([*main_metrics, "log_loss"]) if metric in scores)
            if metrics not in texts:
                caption = "Every task on its labelled test rows, with 95% intervals"
                header = ["variant", "task", "rows", *map(formatting.format_heading, metrics)]
                texts[metrics] = TextTable(caption, header, label_count=2)
            cells = [variant.name, name, f"{row_count:,}", *format_score_cells(scores, metrics)]
            texts[metrics].add_row(cells, variant.is_simulated)
    return ResultTable(records, list(texts.values()))


def build_column_table(findings: Findings) -> ResultTable:
    """Tabulate each column of the wildcard labels in `findings`: for goals, and for all the tasks of a reference."""
    records = []
    texts: dict[tuple[str, tuple[str, ...]], TextTable] = {}
    for variant in findings.scored_variants.values():
        is_reference = findings.family_by_variant[variant.name].reference is variant
        for name in variant.result.tasks if is_reference else variant.plan.goals:
            task = variant.result.tasks[name]
            if len(task.columns) == 1:
                continue
            metrics = tuple(metric for metric in MAIN_METRICS[get_task_kind(task)] if metric in variant.scores[name])
            if (name, metrics) not in texts:
                caption = f"Each column of {findings.get_display_name(name)}, with 95% intervals"
                header = ["variant", "column", "rows", *map(formatting.format_heading, metrics)]
                texts[name, metrics] = TextTable(caption, header, label_count=2)
            row_counts = (~np.isnan(task.targets)).sum(0).tolist()
            for column, row_count, scores in zip(task.columns, row_counts, variant.column_scores[name], strict=True):
                records += make_score_records(variant.result, scores, task=name, column=column, rows=row_count)
                cells = [variant.name, column, f"{row_count:,}", *format_score_cells(scores, metrics)]
                texts[name, metrics].add_row(cells, variant.is_simulated)
    return ResultTable(records, list(texts.values()))


def build_class_table(findings: Findings) -> ResultTable:
    """Tabulate the per-class scores in `findings`, with a text for each variant and task."""
    table = ResultTable()
    for (variant_name, task_name), classes in findings.class_scores.items():
        variant = findings.scored_variants[variant_name]
        task = variant.result.tasks[task_name]
        is_truncated = len(classes) == MAX_SCORED_CLASSES < len(task.columns) * len(task.classes)
        subject = f"The {len(classes)} most frequent classes" if is_truncated else "Each class"
        caption = (
            f"{subject} of {findings.get_display_name(task_name)} in {findings.get_display_name(variant_name)}, "
            "with 95% intervals"
        )
        metrics = list(classes[0].scores)
        headings = [PER_CLASS_HEADINGS.get(metric, formatting.format_heading(metric)) for metric in metrics]
        has_columns = len(task.columns) > 1
        label_header = ["column", "class"] if has_columns else ["class"]
        text = TextTable(caption, [*label_header, "rows", *headings], len(label_header))
        table.texts.append(text)
        for result in classes:
            keys = {"task": task_name, "column": result.column, "class": result.name, "rows": result.row_count}
            scores = {PER_CLASS_METRIC_NAMES.get(metric, metric): score for metric, score in result.scores.items()}
            table.records += make_score_records(variant.result, scores, **keys)
            labels = [result.column, result.name] if has_columns else [result.name]
            cells = [*labels, f"{result.row_count:,}", *format_score_cells(result.scores, metrics)]
            text.add_row(cells, variant.is_simulated)
    return table


def build_threshold_table(findings: Findings) -> ResultTable:
    """Tabulate the fitted thresholds in `findings`. A run with no test rows prints them, since it is for deployment."""
    caption = "Thresholds: the mean over seeds and folds, and their range"
    header = ["variant", "task", "positive", "rule", "threshold", "lowest", "highest"]
    text = TextTable(caption, header, label_count=4, is_main=not findings.families)
    table = ResultTable(texts=[text])
    for variant in findings.results.with_baselines:
        for name, task in variant.tasks.items():
            if task.thresholds is None:
                continue
            # A baseline model has no model records, and only the thresholds of its test rows.
            fitted = [model.thresholds[name] for model in variant.models] or task.thresholds
            positive = task.classes[task.positive or 0]
            rule = str(variant.plan.tasks[name].options.threshold)
            for column, values in zip(task.columns, np.reshape(fitted, (-1, len(task.columns))).T, strict=True):
                keys = {"task": name, "column": column, "positive": positive, "rule": rule}
                summary = {
                    "threshold": float(values.mean()),
                    "lowest": float(values.min()),
                    "highest": float(values.max()),
                }
                table.records.append(make_variant_record(variant, **keys, **summary))
                label = f"{name}[{column}]" if len(task.columns) > 1 else name
                numbers = [f"{value:.3g}" for value in summary.values()]
                text.add_row([variant.plan.name, label, positive, rule, *numbers], is_simulated(variant.table))
    return table
