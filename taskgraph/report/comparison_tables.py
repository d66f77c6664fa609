"""The tables of paired comparisons: between variants, with the baseline, and of ablations and interventions."""

from collections import defaultdict

from taskgraph.evaluation.findings import Findings
from taskgraph.report import formatting
from taskgraph.report.table_formats import ResultTable
from taskgraph.report.table_records import format_comparisons, make_comparison_record


def build_comparison_table(findings: Findings) -> ResultTable:
    """Tabulate the primary comparisons of `findings`, with a text for each family of several variants."""
    comparisons = findings.primary_comparisons
    table = ResultTable()
    table.records = [make_comparison_record(comparison, "variant", "reference") for comparison in comparisons.values()]
    for family in findings.families:
        reference = findings.get_display_name(family.reference.name)
        caption = f"Each variant minus {reference}, in {formatting.describe_direction(family.metric)}"
        if family.repeat_count == 1:
            caption += ", in a single run"
        rows = [([variant.name], comparisons[variant.name]) for variant in family.variants[1:]]
        table.texts += format_comparisons(caption, ["variant"], rows)
    return table


def build_difference_table(findings: Findings) -> ResultTable:
    """Tabulate the comparisons between the variants of `findings` in every metric and goal."""
    table = ResultTable()
    rows = []
    for comparison in findings.comparisons:
        table.records.append(make_comparison_record(comparison, "variant", "reference"))
        heading = formatting.format_heading(comparison.metric)
        rows.append(([comparison.subject, comparison.reference, comparison.goal, heading], comparison))
    caption = "Each variant minus its reference"
    table.texts = format_comparisons(caption, ["variant", "reference", "goal", "metric"], rows)
    return table


def build_baseline_table(findings: Findings) -> ResultTable:
    """Tabulate each variant of `findings` against the constant baseline."""
    table = ResultTable()
    rows = []
    for comparison in findings.baseline_comparisons:
        table.records.append(make_comparison_record(comparison, "variant", "baseline"))
        heading = formatting.format_heading(comparison.metric)
        rows.append(([comparison.subject, comparison.reference, heading], comparison))
    caption = (
        "Each variant minus the majority class in accuracy, and minus the training class frequencies or mean in loss"
    )
    table.texts = format_comparisons(caption, ["variant", "baseline", "metric"], rows)
    return table


def build_ablation_table(findings: Findings) -> ResultTable:
    """Tabulate what the first variant of `findings` gains from each set of tasks that another drops."""
    table = ResultTable()
    if not findings.ablations:
        return table
    rows = []
    for tasks, comparison in findings.ablations.items():
        table.records.append({"tasks": ", ".join(tasks)} | make_comparison_record(comparison, "variant", "without"))
        label = formatting.format_dropped_tasks([findings.get_display_name(task) for task in tasks])
        rows.append(([label], comparison))
    family = findings.families[0]
    name = findings.get_display_name(family.reference.name)
    direction = formatting.describe_direction(family.metric)
    caption = f"What each task is worth: {name} minus the model without it, in {direction}"
    table.texts = format_comparisons(caption, ["task"], rows)
    return table


def build_intervention_table(findings: Findings) -> ResultTable:
    """Tabulate the interventions of `findings`, with a text for each variant."""
    table = ResultTable()
    rows_by_variant = defaultdict(list)
    for comparison in findings.interventions:
        table.records.append({"variant": comparison.variant.name} | make_comparison_record(comparison, "task", "feed"))
        labels = [comparison.subject, comparison.reference]
        rows_by_variant[comparison.variant, comparison.metric].append((labels, comparison))
    for (variant, metric), rows in rows_by_variant.items():
        name = findings.get_display_name(variant.name)
        caption = (
            f"{name} with a task's true label (known) or its most probable class (hard) passed on, "
            f"minus {name} as it is, in {formatting.describe_direction(metric)}"
        )
        table.texts += format_comparisons(caption, ["task", "feed"], rows)
    return table
