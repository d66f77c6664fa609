"""The tables of the `by` option: each subgroup's scores, and the gaps between subgroups."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from taskgraph.diagnostics import format_list
from taskgraph.evaluation.findings import Findings
from taskgraph.evaluation.subgroups import Subgroup
from taskgraph.report import formatting
from taskgraph.report.table_formats import ResultTable, TextTable
from taskgraph.report.table_records import (
    MAX_LISTED_GOALS,
    add_mean_scores,
    format_comparisons,
    format_score_cells,
    make_comparison_record,
    make_score_records,
)

# A table shows the first of these sets that all its goals have.
METRIC_SETS = (
    ("auroc", "brier", "false_negative_rate", "false_positive_rate", "error_rate"),
    ("error_rate", "f1", "log_loss"),
    ("mae", "rmse", "r", "coverage"),
    ("mae", "rmse", "r"),
    ("skill",),
)


def build_subgroup_table(findings: Findings) -> ResultTable:
    """Tabulate the subgroups of `findings`, with a text for each family, set of goals and `by` column."""
    records = []
    texts: dict[Hashable, TextTable] = {}
    for subgroup in findings.subgroups:
        variant = subgroup.variant
        keys = {
            "column": subgroup.column,
            "level": subgroup.category,
            "rows": subgroup.row_count,
            "groups": subgroup.group_count,
        }
        for goal, scores in add_mean_scores(subgroup.scores).items():
            records += make_score_records(variant.result, scores, **keys, goal=goal)
        mean_scores = subgroup.mean_scores
        metrics = next(metrics for metrics in METRIC_SETS if mean_scores.keys() >= set(metrics))
        text_key = subgroup.family, variant.goals, subgroup.column, metrics
        if text_key not in texts:
            texts[text_key] = _create_subgroup_text(findings, subgroup, metrics)
        cells = [variant.name, subgroup.category, f"{subgroup.row_count:,}", f"{subgroup.group_count:,}"]
        texts[text_key].add_row(cells + format_score_cells(mean_scores, metrics), variant.is_simulated)
    return ResultTable(records, list(texts.values()))


def _create_subgroup_text(findings: Findings, subgroup: Subgroup, metrics: Sequence[str]) -> TextTable:
    """Create an empty table of `metrics` for the goals and the column of `subgroup`."""
    column = findings.get_display_name(subgroup.column)
    subject = format_list(map(findings.get_display_name, subgroup.variant.goals), MAX_LISTED_GOALS)
    if len(subgroup.variant.goals) > 1:
        subject = f"The mean of {subject}"
    header = ["variant", column, "rows", "groups", *map(formatting.format_heading, metrics)]
    return TextTable(f"{subject} by {column}, with 95% intervals", header, label_count=2)


def build_gap_table(findings: Findings) -> ResultTable:
    """Tabulate the gaps between the subgroups of `findings`, with a text for each variant."""
    table = ResultTable()
    rows_by_variant = defaultdict(list)
    for gap in findings.gaps:
        comparison = gap.comparison
        keys = {"variant": comparison.variant.name, "column": gap.column}
        table.records.append(keys | make_comparison_record(comparison, "level", "others"))
        heading = formatting.format_heading(comparison.metric)
        scores = [score.rstrip("%") for score in formatting.format_compared_scores(comparison)]
        cells = [comparison.goal, gap.column, comparison.subject, comparison.reference, heading, *scores]
        rows_by_variant[comparison.variant.name].append((cells, comparison))
    label_header = ["goal", "by", "subgroup", "against", "metric"]
    for name, rows in rows_by_variant.items():
        caption = f"Gaps in {findings.get_display_name(name)}: a subgroup minus the others"
        (text,) = format_comparisons(caption, [*label_header, "score", "theirs"], rows)
        table.texts.append(replace(text, label_count=len(label_header)))
    return table
