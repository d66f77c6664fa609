"""Selects the data and the labels of each of the report's charts."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from taskgraph.evaluation.comparisons import BETTER, WORSE, Comparison
from taskgraph.evaluation.error_analysis import ClassCurve
from taskgraph.evaluation.families import Family, ScoredVariant
from taskgraph.evaluation.findings import Findings
from taskgraph.evaluation.intervals import Interval
from taskgraph.evaluation.subgroups import Subgroup
from taskgraph.evaluation.sweeps import SweepResult, get_sweep_point
from taskgraph.evaluation.task_scores import Scores
from taskgraph.graph.plan import Plan
from taskgraph.report import formatting
from taskgraph.report.charts import COLORS, Chart, Point, draw_interval_chart, draw_line_chart, truncate_text
from taskgraph.report.small_charts import Curve, draw_curve_chart, draw_matrix_chart, draw_unit_square_chart
from taskgraph.visualization.style import LINE_COLOR

VERDICT_COLORS = {BETTER: COLORS[0], WORSE: COLORS[1]}
MAX_PLOTTED_EPOCHS = 150
MAX_CONFUSION_CLASSES = 20  # including one that pools the least frequent
SUBGROUP_METRICS = ("false_negative_rate", "false_positive_rate")  # plotted in addition to the primary metric


class Picture(NamedTuple):
    """A chart, with the name from which its file name is derived."""

    name: str
    chart: Chart


def plot_differences(name: str, title: str, comparisons: Sequence[tuple[str, Comparison]]) -> Picture:
    """Plot the differences of the labeled `comparisons`, which share a metric, colored by verdict."""
    _, first = comparisons[0]
    points = [_make_point(label, comparison.difference, first.metric) for label, comparison in comparisons]
    colors = [VERDICT_COLORS.get(comparison.verdict, LINE_COLOR) for _, comparison in comparisons]
    axis_label = f"difference in {formatting.describe_direction(first.metric)}"
    chart = draw_interval_chart(title, axis_label, points, first.variant.is_simulated, colors, mark_zero=True)
    return Picture(name, chart)


def plot_subgroup_scores(findings: Findings, subgroups: Sequence[Subgroup]) -> Iterator[Picture]:
    """Plot `subgroups`, which share a variant and a column, in the primary metric and in the error rates."""
    variant = subgroups[0].variant
    column = subgroups[0].column
    primary_metric = subgroups[0].family.metric
    title = f"{findings.get_display_name(variant.name)} by {findings.get_display_name(column)} (rows)"
    labeled_scores = [(f"{subgroup.category} ({subgroup.row_count:,})", subgroup.mean_scores) for subgroup in subgroups]
    error_metrics = [metric for metric in SUBGROUP_METRICS if metric in labeled_scores[0][1]]
    for metric in dict.fromkeys([primary_metric, *error_metrics]):
        points = [_make_point(label, scores[metric].interval, metric) for label, scores in labeled_scores]
        chart = draw_interval_chart(title, formatting.describe_direction(metric), points, variant.is_simulated)
        suffix = "" if metric == primary_metric else f"-{metric}"
        yield Picture(f"subgroups-{variant.name}-{column}{suffix}", chart)


def plot_learning_curves(findings: Findings, variant_name: str, is_simulated: bool) -> Iterator[Picture]:
    """Plot the validation and training loss of each task and stage of `variant_name`."""
    for curves in findings.curves[variant_name]:
        lines = _sample_epochs(validation=curves.lines.get("validation"), training=curves.lines.get("training"))
        title = f"{findings.get_display_name(curves.task)} · {curves.stage}"
        chart = draw_curve_chart(title, ("epoch", "loss"), lines, is_simulated, curves.best_epoch)
        yield Picture(f"curve-{variant_name}-{curves.stage}-{curves.task}", chart)


def plot_gates(findings: Findings, variant_name: str, is_simulated: bool) -> Iterator[Picture]:
    """Plot each constraint of `variant_name`: the loss with its bound, and the acceptance rate."""
    for curves in findings.curves[variant_name]:
        if "gate" not in curves.lines:
            continue
        title = f"{findings.get_display_name(curves.task)} · {curves.stage}"
        name = f"{variant_name}-{curves.stage}-{curves.task}"
        lines = _sample_epochs(loss=curves.lines["gate"], bound=curves.lines["bound"])
        chart = draw_curve_chart(title, ("epoch", "loss"), lines, is_simulated, curves.best_epoch)
        yield Picture(f"constraint-{name}", chart)
        lines = _sample_epochs(accepted=100 * curves.lines["accepted"])
        chart = draw_curve_chart(title, ("epoch", "% of steps"), lines, is_simulated, y_range=(0, 100))
        yield Picture(f"accepted-{name}", chart)


def plot_confusion(findings: Findings, variant_name: str, is_simulated: bool) -> Iterator[Picture]:
    """Plot the confusion matrix of each analyzed classification task of `variant_name`."""
    for task, analysis in findings.error_analyses[variant_name].items():
        if analysis.confusion is not None:
            classes, counts = _pool_rare_classes(analysis.classes, analysis.confusion)
            chart = draw_matrix_chart(findings.get_display_name(task), classes, counts, is_simulated)
            yield Picture(f"confusion-{variant_name}-{task}", chart)


def _pool_rare_classes(classes: Sequence[str], confusion: np.ndarray) -> tuple[Sequence[str], np.ndarray]:
    """Reduce `classes` and their `confusion` matrix to `MAX_CONFUSION_CLASSES` by pooling the least frequent."""
    if len(classes) <= MAX_CONFUSION_CLASSES:
        return classes, confusion
    frequent_indices = np.sort(np.argsort(-confusion.sum(1), kind="stable")[: MAX_CONFUSION_CLASSES - 1])
    membership = np.eye(len(classes))[:, frequent_indices]
    membership = np.column_stack([membership, 1 - membership.sum(1)])  # (class, pooled class)
    return [*(classes[index] for index in frequent_indices), "(others)"], membership.T @ confusion @ membership


def plot_calibration(findings: Findings, variant_name: str, is_simulated: bool) -> Iterator[Picture]:
    """Plot the calibration curve of each analyzed task of `variant_name`."""
    for task, analysis in findings.error_analyses[variant_name].items():
        calibration = analysis.calibration
        if findings.results.variants[variant_name].tasks[task].positive is not None:
            axis_labels = f"probability of {calibration.subject}", "observed frequency"
        elif analysis.classes:
            axis_labels = "predicted class's probability", "accuracy"
        else:
            axis_labels = "mean prediction", "mean label"
        lines = {f"mean gap {calibration.error:.2g}": (calibration.predicted, calibration.observed)}
        chart = draw_curve_chart(findings.get_display_name(task), axis_labels, lines, is_simulated, diagonal=True)
        yield Picture(f"calibration-{variant_name}-{task}", chart)


def plot_ranking(findings: Findings, variant_name: str, is_simulated: bool) -> Iterator[Picture]:
    """Plot the ROC and precision-recall curves of each analyzed task of `variant_name`, with a line for each class."""
    for task, analysis in findings.error_analyses[variant_name].items():
        if analysis.curves:
            curves = [(f"class {curve.class_name}", curve) for curve in analysis.curves]
            title = findings.get_display_name(task)
            yield from _plot_class_curves(f"{variant_name}-{task}", title, curves, is_simulated)


def plot_compared_ranking(findings: Findings, family: Family) -> Iterator[Picture]:
    """Plot the curves of each goal of `family` that has a positive class, with a line for each variant."""
    reference = family.reference
    for goal in reference.goals:
        if reference.result.tasks[goal].positive is None:
            continue
        curves = []
        for variant in family.variants:
            analysis = findings.error_analyses.get(variant.name, {}).get(goal)
            if goal in variant.goals and analysis and analysis.curves:
                curves.append((findings.get_display_name(variant.name), analysis.curves[0]))
        if len(curves) > 1:
            name = f"against-{reference.name}-{goal}"
            title = findings.get_display_name(goal)
            yield from _plot_class_curves(name, title, curves[: len(COLORS)], reference.is_simulated)


def _plot_class_curves(
    name: str, title: str, curves: Sequence[tuple[str, ClassCurve]], is_simulated: bool
) -> Iterator[Picture]:
    """Yield the ROC chart and the precision-recall chart of the labeled `curves`."""
    roc_lines = []
    precision_lines = []
    for label, curve in curves:
        short_label = truncate_text(label, 24)
        recall = np.r_[0, curve.sensitivity]
        roc_label = f"{short_label}: {formatting.format_named_score(curve.auroc, 'auroc')}"
        roc_lines.append((roc_label, (np.r_[0, curve.false_positive_rate], recall)))
        # A step function, since precision is not linear between two thresholds.
        precision_label = f"{short_label}: {formatting.format_named_score(curve.auprc, 'auprc')}"
        precision_lines.append((precision_label, (recall.repeat(2)[1:-1], curve.precision.repeat(2))))
    operating_points = [curve.operating_point for _, curve in curves]

    markers = [(point.false_positive_rate, point.sensitivity) for point in operating_points]
    axis_labels = "1 − specificity", "sensitivity"
    chart = draw_unit_square_chart(title, axis_labels, roc_lines, is_simulated, [(0, 0), (1, 1)], markers)
    yield Picture(f"roc-{name}", chart)

    prevalence, *other_prevalences = {round(curve.prevalence, 6) for _, curve in curves}
    chance_line = [] if other_prevalences else [(0, prevalence), (1, prevalence)]
    markers = [(point.sensitivity, point.precision) for point in operating_points]
    axis_labels = "recall (sensitivity)", "precision (PPV)"
    chart = draw_unit_square_chart(title, axis_labels, precision_lines, is_simulated, chance_line, markers)
    yield Picture(f"precision-recall-{name}", chart)


def plot_sweep_curves(findings: Findings, sweep: SweepResult) -> Iterator[Picture]:
    """Plot the scores of `sweep` along its first option, with a line for each setting of the other options.

    Do so for all the test rows and by subgroup, and then plot the trade-off with each task whose ε is swept.
    """
    variants = findings.get_sweep_variants(sweep)
    if not variants:
        return
    x_values = list(dict.fromkeys(map(_get_first_swept_value, sweep.plans)))
    finished_values = {_get_first_swept_value(variant.plan) for variant in sweep.variants}
    tick_labels = [value if value in finished_values else f"{value} (failed)" for value in x_values]
    recommended = findings.get_recommended_variant(sweep)
    recommended_x = x_values.index(_get_first_swept_value(recommended.plan)) if recommended else None
    x_label, _ = get_sweep_point(sweep.plans[0])[0]
    mix = variants[0].plan.data.options.mix
    if x_label == "mix" and mix and all(value[-1].isdigit() for value in x_values):
        x_label = f"fraction of {mix.column} = {mix.value} in training"

    scores_by_title = _collect_sweep_scores(findings, sweep)
    primary_metric = findings.get_sweep_metric(sweep)
    metrics = [
        metric
        for metric in dict.fromkeys([primary_metric, "f1"])
        if all(metric in scores for _, _, scores in scores_by_title[sweep.name])
    ]
    for title, metric in product(scores_by_title, metrics):
        lines = defaultdict(list)
        for subgroup_label, variant, scores in scores_by_title[title]:
            (_, x_value), *other_settings = get_sweep_point(variant.plan)
            settings = [f"{option} = {value}" for option, value in other_settings]
            label = ", ".join(filter(None, [subgroup_label, *settings]))
            lines[label].append((x_values.index(x_value), _make_point("", scores[metric].interval, metric)))
        axis_labels = x_label, formatting.describe_direction(metric)
        chart = draw_line_chart(title, axis_labels, lines, variants[0].is_simulated, tick_labels, recommended_x)
        yield Picture(f"sweep-{title}-{metric}", chart)
    for task in sweep.constrained_tasks:
        yield _plot_trade_off(findings, sweep, task)


def _get_first_swept_value(plan: Plan) -> str:
    _, value = get_sweep_point(plan)[0]
    return value


def _collect_sweep_scores(findings: Findings, sweep: SweepResult) -> dict[str, list[tuple[str, ScoredVariant, Scores]]]:
    """Return the (subgroup label, variant, scores) of each point of `sweep`, by the title of its chart."""
    scores_by_title = defaultdict(list)
    for variant in findings.get_sweep_variants(sweep):
        scores_by_title[sweep.name].append(("", variant, variant.get_scores(variant.goals)))
    for (column, category), subgroups in findings.get_sweep_subgroups(sweep).items():
        title = f"{sweep.name} by {findings.get_display_name(column)}"
        for subgroup in subgroups.values():
            scores_by_title[title].append((f"tested on {category}", subgroup.variant, subgroup.mean_scores))
    return scores_by_title


def _plot_trade_off(findings: Findings, sweep: SweepResult, task: str) -> Picture:
    """Plot the goals' score against the test loss of `task`, as `sweep` varies its ε."""
    variants = findings.get_sweep_variants(sweep)
    metric = findings.get_sweep_metric(sweep)
    loss_metric = "log_loss" if variants[0].result.tasks[task].classes else "rmse"
    line = []
    for variant in sorted(variants, key=lambda variant: variant.plan.tasks[task].options.epsilon or math.inf):
        label = "/".join(value for _, value in get_sweep_point(variant.plan))
        point = _make_point(label, variant.get_scores(variant.goals)[metric].interval, metric)
        line.append((variant.scores[task][loss_metric].value, point))
    task_name = findings.get_display_name(task)
    axis_labels = (
        f"{task_name}: test {formatting.describe_direction(loss_metric)}",
        f"goal: {formatting.describe_direction(metric)}",
    )
    title = f"{sweep.name}: the goal against {task_name}"
    chart = draw_line_chart(title, axis_labels, {"labelled with ε": line}, variants[0].is_simulated)
    return Picture(f"trade-off-{sweep.name}-{task}", chart)


def _make_point(label: str, interval: Interval, metric: str) -> Point:
    numbers = interval.value, interval.low, interval.high
    return Point(label, *(formatting.scale_score(number, metric) for number in numbers))


def _sample_epochs(**lines: np.ndarray | None) -> dict[str, Curve]:
    """Sample those of `lines` that are not None at evenly spaced epochs, up to the end of the shortest."""
    present_lines = {name: line for name, line in lines.items() if line is not None}
    epoch_count = min(map(len, present_lines.values()))
    epochs = np.linspace(0, epoch_count - 1, min(epoch_count, MAX_PLOTTED_EPOCHS)).round().astype(int)
    return {name: (epochs, line[epochs]) for name, line in present_lines.items()}
