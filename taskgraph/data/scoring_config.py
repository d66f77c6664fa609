"""Resolves a task's metrics, positive class and threshold rule, once its label is read."""

import re
from itertools import permutations

from taskgraph.data.labels import Label
from taskgraph.diagnostics import format_list, make_error
from taskgraph.graph.options.threshold_options import Sensitivity
from taskgraph.graph.plan import Task
from taskgraph.graph.registry import get_loss
from taskgraph.metrics import list_applicable_metrics
from taskgraph.metrics.decisions import ThresholdRule, find_minority_class
from taskgraph.metrics.validation_metrics import ScoringConfig
from taskgraph.tables.categories import CategoryLookup
from taskgraph.tables.column_names import normalize_column_name

NEGATIVE_POSITIVE_PAIRS = {
    ("0", "1"),
    ("-1", "1"),
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("f", "t"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("absent", "present"),
    ("nein", "ja"),
    ("nee", "ja"),
    ("non", "oui"),
    ("no", "si"),
    ("no", "sí"),
    ("não", "sim"),
}
NEGATION_PREFIX = r"no[nt]?[-_ ]?"  # as in "not spam", "non-toxic" and "no_relapse"


def build_scoring_config(task: Task, label: Label) -> ScoringConfig:
    """Return how `task` is scored. Raise a `SpecError` if one of its options does not suit `label`."""
    _check_label_kind(task, label)
    positive = _get_positive_class(task, label)
    threshold_rule = _build_threshold_rule(task)
    if threshold_rule and positive is None:
        message = f"`threshold` needs to know which of the {len(label.classes)} classes of `{task.name}` to call"
        hint = f"set `positive` to one of {format_list(label.classes)}"
        raise make_error(message, task.options.get_span("threshold"), hint)
    metrics = list_applicable_metrics(len(label.classes), positive is not None, is_ordered(task))
    return ScoringConfig(tuple(metrics), positive, threshold_rule)


def is_ordered(task: Task) -> bool:
    """Return whether the classes of `task` have an order, from its `classes` option or its loss."""
    return task.options.classes is not None or get_loss(task.options.loss).is_ordered


def _choose_positive_class(label: Label) -> int:
    """Return the index of the affirmative one of the two classes of `label`, such as 1 or yes, or else of the rarer."""
    if label.rule == "median":
        return 1
    names = [re.sub(r"[.,]0+$", "", normalize_column_name(name)).removeprefix("+") for name in label.classes]
    for index, (name, other) in enumerate(permutations(names)):
        if (other, name) in NEGATIVE_POSITIVE_PAIRS or re.fullmatch(NEGATION_PREFIX + re.escape(name), other):
            return index
    return find_minority_class(label.values)


def _get_positive_class(task: Task, label: Label) -> int | None:
    """Return the index of the class that `positive` names, or of the default for two classes, or else None."""
    name = task.options.positive
    if name is None:
        return _choose_positive_class(label) if len(label.classes) == 2 else None
    index = CategoryLookup(label.classes).find(name)
    if index is None:
        hint = f"its classes are {format_list(label.classes)}"
        raise make_error(f'`{task.name}` has no class "{name}"', task.options.get_span("positive"), hint)
    return index


def _check_label_kind(task: Task, label: Label) -> None:
    """Raise a `SpecError` if `task` sets an option for values and `label` has classes, or the reverse."""
    options = task.options
    if label.classes:
        if options.interval is not None:
            message = f"`interval` needs a value, and `{task.name}` predicts classes"
            raise make_error(message, options.get_span("interval"), "remove `interval`")
        return
    for name, value in ("positive", options.positive), ("threshold", options.threshold):
        if value is not None:
            message = f"`{name}` needs classes, and `{task.name}` predicts a value"
            raise make_error(message, options.get_span(name), f"give the task `classes`, or remove `{name}`")


def _build_threshold_rule(task: Task) -> ThresholdRule | None:
    threshold = task.options.threshold
    if isinstance(threshold, float):
        return ThresholdRule("fixed", threshold)
    if isinstance(threshold, Sensitivity):
        return ThresholdRule("sensitivity", threshold.share)
    return ThresholdRule(threshold.kind) if threshold else None
