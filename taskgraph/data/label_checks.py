"""Checks of a label that need its table: rare classes, outliers, and metrics of the wrong kind."""

import re
from collections.abc import Iterator, Mapping, Sequence

import networkx as nx
import numpy as np
import pandas as pd

from taskgraph.data.labels import Label
from taskgraph.data.outliers import EXTREME_GAP, SENTINEL_GAP, TYPO_GAP, compute_outlier_bounds
from taskgraph.data.scoring_config import build_scoring_config
from taskgraph.data.splits import Fold
from taskgraph.diagnostics import DiagnosticCollector, format_list, make_error
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.plan import DataSpec, Plan, Task
from taskgraph.graph.registry import get_loss
from taskgraph.metrics import METRICS, list_applicable_metrics
from taskgraph.tables.categories import sort_distinct
from taskgraph.tables.column_names import normalize_column_name
from taskgraph.tables.number_parsing import is_number
from taskgraph.tables.table import Table

MAX_REQUIRED_GROUPS = 5  # a class needs a group in each fold, but no more than for the default number of folds
MAX_CLASS_DECIMALS = 3  # half stars and codes such as 250.01 have fewer; a mean such as 1.3333 has more
MAX_SUGGESTED_CLASSES = 11  # as on a scale from 0 to 10
_SENTINEL_PATTERN = re.compile(r"-?9+[89]|-9")


def warn_rare_classes(table: Table, task: Task, label: Label, groups: np.ndarray, folds: Sequence[Fold]) -> None:
    """Warn if a class of `label` is in too few `groups`, or in no training row of one of `folds`."""
    if not label.classes or label.rule == "median" or label.context or not len(folds[0].test):
        return
    class_count = len(label.classes)
    min_group_count = np.clip(len(folds), 2, MAX_REQUIRED_GROUPS)
    for column, values in zip(label.columns, label.values.T, strict=True):
        codes = np.nan_to_num(values, nan=class_count).astype(np.int64)
        group_class_pairs = sort_distinct(groups * np.int64(class_count + 1) + codes)
        group_counts = np.bincount(group_class_pairs % (class_count + 1), minlength=class_count)[:class_count]
        is_rare = group_counts < min_group_count
        for fold in folds:
            is_rare |= np.bincount(codes[fold.training], minlength=class_count)[:class_count] == 0
        if len(label.columns) > 1:  # a wildcard's columns need not all have every class
            is_rare &= group_counts > 0
        if is_rare.any():
            noun = "row" if groups.max() + 1 == len(groups) else "group"
            descriptions = []
            for index in np.flatnonzero(is_rare):
                plural = "" if group_counts[index] == 1 else "s"
                descriptions.append(f'"{label.classes[index]}" ({group_counts[index]} {noun}{plural})')
            subject = "classes" if is_rare.sum() > 1 else "a class"
            message = f'"{column}" has {subject} too rare for the split: {format_list(descriptions, 5)}'
            hint = "a class must be on both sides to be learned and scored: merge it with another, or blank its labels"
            table.log.warn(message, task.options.get_span("label"), hint)
            return


def warn_multilabel_cells(table: Table, task: Task, label: Label) -> None:
    """Warn if `label` has a class such as `a,b` beside `a` and `b`, which most likely means both of them."""
    if label.rule:
        return
    classes = set(map(normalize_column_name, label.classes))
    for name in label.classes:
        parts = re.split("[,;|]", name)
        if len(parts) > 1 and set(map(normalize_column_name, parts)) <= classes and not is_number(name):
            message = f'"{name}" in "{task.label}" is read as one class, apart from "{parts[0].strip()}"'
            statement = f"column has = labels({format_spec_value(label.columns[0])})"
            hint = f'for a yes or no on each label, write {statement}, and label = "has_*"; or else list the `classes`'
            table.log.warn(message, task.options.get_span("label"), hint)
            return


def check_label_outliers(table: Table, task: Task, label: Label) -> None:
    """Raise a `SpecError` for an outlier in the numeric `label`, or only warn if `task` sets its loss.

    One label of 999999 decides a squared error, in training and in the scores. Only the user knows if it is real.
    """
    if label.classes:
        return
    span = task.options.get_span("label")
    for column, values in zip(label.columns, label.values.T, strict=True):
        row = _find_outlier_row(values)
        if row is None:
            continue
        value = f"{values[row]:.12g}"
        message = f'the label "{column}" is {value} at {table.describe_row(row)}, far from all its other values'
        hint = f"correct the cell or, if it means blank, set missing = {value} on the file"
        if task.options.loss == "auto":
            hint += "; if it is real, write loss = mse to fit it, or loss = huber to discount it"
            raise make_error(message, span, hint)
        table.log.warn(f"{message}, and will weigh on the scores", span, hint)
        return


def _find_outlier_row(values: np.ndarray) -> int | None:
    """Return the first extreme outlier of `values`, or else the first milder one if it resembles a sentinel."""
    low, high = compute_outlier_bounds(values, EXTREME_GAP, EXTREME_GAP)
    rows = np.flatnonzero((values < low) | (values > high))
    if len(rows):
        return int(rows[0])
    low, high = compute_outlier_bounds(values, TYPO_GAP, SENTINEL_GAP)
    rows = np.flatnonzero((values < low) | (values > high))
    if len(rows) and _SENTINEL_PATTERN.fullmatch(f"{values[rows[0]]:.12g}"):
        return int(rows[0])
    return None


def check_averaged_classes(task: Task, label: Label, data: DataSpec) -> None:
    """Raise a `SpecError` if a loss for classes would make a class of each mean of ratings, such as 1.3333."""
    if label.rule or get_loss(task.options.loss).target_kind != "classes":
        return
    values = pd.to_numeric(pd.Series(label.classes).str.replace(",", "."), errors="coerce").to_numpy(float)
    if not np.isfinite(values).all():
        return
    is_pooled = any("mean" in options.pool for options in (data.options, *(join.options for join in data.joins)))
    decimals = 0 if is_pooled else MAX_CLASS_DECIMALS
    is_average = ~np.isclose(values, values.round(decimals), rtol=1e-7, atol=0)
    if not is_average.any():
        return
    example = f"{values[is_average][0]:.5g}"
    message = f'`loss = {task.options.loss}` would make a class of each value of "{task.label}", such as {example}'
    points = range(round(values.min()), round(values.max()) + 1)
    cuts = f"low < {np.median(values):.3g} <= high"
    if 2 <= len(points) <= MAX_SUGGESTED_CLASSES:
        cuts = "".join(f"{point} < {point + 0.5} <= " for point in points[:-1]) + str(points[-1])
    hint = f"to predict the value, remove `loss`; to cut it into classes, write classes = {cuts}"
    raise make_error(message, task.options.get_span("loss"), hint)


def check_metrics(plan: Plan, labels: Mapping[str, Label], diagnostics: DiagnosticCollector) -> None:
    """Add an error to `diagnostics` for each stage of `plan` whose `best` metric does not suit one of its `labels`."""
    task_metrics = {}
    for name, label in labels.items():
        with diagnostics.catch_errors():
            task_metrics[name] = build_scoring_config(plan.tasks[name], label).metrics
    for stage_index, stage in enumerate(plan.stages):
        metric = stage.options.best or "loss"
        if metric == "loss":
            continue
        for name in _iter_monitored_tasks(plan, stage_index):
            if name not in task_metrics or metric in task_metrics[name]:
                continue
            kind = "classes" if labels[name].classes else "a value"
            message = f"`{metric}` cannot judge `{name}`, which predicts {kind}, in the stage `{stage.name}`"
            hint = f"set that stage's `best` to {format_list(('loss', *task_metrics[name]), len(METRICS))}"
            if metric not in list_applicable_metrics(0, False, False):
                missing_option = "positive" if labels[name].classes and metric != "kappa" else "classes"
                hint += f"; or give the task `{missing_option}`"
            diagnostics.add_error(message, stage.options.get_span("best"), hint)


def _iter_monitored_tasks(plan: Plan, stage_index: int) -> Iterator[str]:
    """Yield the tasks that select a stage's best epoch: in each set that trains together, its goals or else all."""
    tasks = plan.stages[stage_index].tasks
    earlier_tasks = {name for stage in plan.stages[:stage_index] for name in stage.tasks}
    frozen_nodes = plan.find_upstream(name for name in earlier_tasks if plan.tasks[name].options.frozen)
    trained_graph = plan.graph.subgraph(plan.find_upstream(tasks) - frozen_nodes - plan.inputs.keys())
    for component in nx.weakly_connected_components(trained_graph):
        component_tasks = [name for name in tasks if name in component]
        yield from [name for name in component_tasks if name in plan.goals] or component_tasks
