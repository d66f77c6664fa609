"""metrics.json: everything that the report shows, unrounded.

Users' programs read its keys, so they are written out here and never taken from the names of fields.
"""

from collections.abc import Mapping

import pydantic_core

from taskgraph.evaluation.error_analysis import ClassCurve, ErrorAnalysis
from taskgraph.evaluation.families import is_simulated
from taskgraph.evaluation.findings import Findings
from taskgraph.evaluation.training_summary import LearningCurves
from taskgraph.report import formatting
from taskgraph.report.score_tables import get_task_kind
from taskgraph.report.table_formats import Record, ResultTable
from taskgraph.report.verdict import Verdict

# The metrics that annotate a task in the drawing of the graph, by the kind of task.
ANNOTATION_METRICS = {
    "positive": ("auroc", "log_loss"),
    "classes": ("accuracy", "log_loss"),
    "values": ("rmse", "r"),
    "spans": ("span_f1", "log_loss"),
    "pointer": ("uas", "log_loss"),
}


def to_json(findings: Findings, verdict: Verdict, tables: Mapping[str, ResultTable]) -> str:
    """Serialize `findings`, with their `verdict` and `tables`. NaN and infinity become null."""
    results = findings.results
    content = {
        "simulated": findings.is_simulated,
        "conclusions": verdict.conclusions,
        "caveats": verdict.caveats,
        "notes": verdict.notes,
        "failed": results.failed,
        "tables": {name: table.records for name, table in tables.items()},
        "variants": {name: _serialize_variant(findings, name) for name in results.variants},
        "spec": results.spec.source.text,
        "overrides": results.spec.overrides,
        "versions": results.versions,
        "seconds": results.seconds,
    }
    return pydantic_core.to_json(content, inf_nan_mode="null", fallback=lambda array: array.tolist()).decode()


def describe_setup(findings: Findings, variant_name: str) -> Record:
    """Return the data and the experimental design of `variant_name`."""
    variant = findings.results.variants[variant_name]
    family = findings.family_by_variant.get(variant_name)
    return {
        "table": variant.table,
        "data_hash": variant.digest,
        "simulated": is_simulated(variant.table),
        "goals": variant.plan.goals,
        "test_rows": len(variant.rows),
        "test_groups": family.group_count if family else 0,
        "folds": len({model.fold for model in variant.models}),
        "seeds": variant.plan.train.seeds,
        "members": len({model.member for model in variant.models}),
        "reference": family and family.reference.name,
        "metric": family and family.metric,
    }


def describe_drawing(findings: Findings, variant_name: str) -> Record:
    """Return what a run adds to the drawing of `variant_name`: each task's "notes" and resolved "losses"."""
    variant = findings.results.variants[variant_name]
    notes: dict[str, list[str]] = {task: [] for task in variant.tasks}
    if variant_name in findings.scored_variants:
        for task, scores in findings.scored_variants[variant_name].scores.items():
            for metric in ANNOTATION_METRICS[get_task_kind(variant.tasks[task])]:
                notes[task].append(formatting.format_named_score(scores[metric].value, metric))
    for gate in findings.constraints[variant_name]:
        notes[gate.task].append(f"{formatting.format_percentage(gate.acceptance_rate)} of steps accepted")
    for task_notes in notes.values():
        if task_notes and is_simulated(variant.table):
            task_notes.append("(simulated data)")
    return {"notes": notes, "losses": {name: task.loss for name, task in variant.tasks.items()}}


def _serialize_variant(findings: Findings, name: str) -> Record:
    analyses = findings.error_analyses[name]
    return describe_setup(findings, name) | {
        "drawing": describe_drawing(findings, name),
        "curves": [_serialize_learning_curves(curves) for curves in findings.curves[name]],
        "mistakes": {task: _serialize_error_analysis(analysis) for task, analysis in analyses.items()},
    }


def _serialize_learning_curves(curves: LearningCurves) -> Record:
    return {"stage": curves.stage, "task": curves.task, "kept_epoch": curves.best_epoch, "lines": curves.lines}


def _serialize_error_analysis(analysis: ErrorAnalysis) -> Record:
    return {
        "classes": analysis.classes,
        "confusion": analysis.confusion,
        "calibration": {
            "of": analysis.calibration.subject,
            "predicted": analysis.calibration.predicted,
            "observed": analysis.calibration.observed,
            "rows": analysis.calibration.row_counts,
        },
        "curves": [_serialize_class_curve(curve) for curve in analysis.curves],
    }


def _serialize_class_curve(curve: ClassCurve) -> Record:
    return {
        "of": curve.class_name,
        "share": curve.prevalence,
        "auroc": curve.auroc,
        "auprc": curve.auprc,
        "called": {
            "sensitivity": curve.operating_point.sensitivity,
            "false_positive_rate": curve.operating_point.false_positive_rate,
            "precision": curve.operating_point.precision,
        },
        "thresholds": curve.thresholds,
        "sensitivity": curve.sensitivity,
        "false_positive_rate": curve.false_positive_rate,
        "precision": curve.precision,
    }
