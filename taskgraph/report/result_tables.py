"""The registry of the report's tables."""

from collections.abc import Callable

from taskgraph.evaluation.findings import Findings
from taskgraph.report import comparison_tables, importance_section, score_tables, subgroup_tables, training_tables
from taskgraph.report.table_formats import ResultTable

# The keys are public: they name the files in tables/, and the values of `--table`. The order is that of the report.
TABLE_BUILDERS: dict[str, Callable[[Findings], ResultTable]] = {
    "scores": score_tables.build_goal_table,
    "classes": score_tables.build_class_table,
    "columns": score_tables.build_column_table,
    "thresholds": score_tables.build_threshold_table,
    "comparisons": comparison_tables.build_comparison_table,
    "baselines": comparison_tables.build_baseline_table,
    "ablations": comparison_tables.build_ablation_table,
    "importance": importance_section.build_first_importance_table,
    "interventions": comparison_tables.build_intervention_table,
    "sweeps": training_tables.build_sweep_table,
    "choices": training_tables.build_choice_table,
    "subgroups": subgroup_tables.build_subgroup_table,
    "gaps": subgroup_tables.build_gap_table,
    "constraints": training_tables.build_constraint_table,
    "validation": training_tables.build_validation_table,
    "differences": comparison_tables.build_difference_table,
    "tasks": score_tables.build_task_table,
}


def build_tables(findings: Findings) -> dict[str, ResultTable]:
    """Build the tables of `findings`, and return those that have rows, by name."""
    tables = {name: build_table(findings) for name, build_table in TABLE_BUILDERS.items()}
    for table in tables.values():
        for text in table.texts:
            text.finalize(findings.display_names)
    return {name: table for name, table in tables.items() if table.records}
