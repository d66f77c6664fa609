"""Reads the integer labels of words as classes, since data sets commonly export tags as class indices."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from taskgraph.data.labels import Label, read_label
from taskgraph.diagnostics import make_error
from taskgraph.graph.levels import find_word_context_nodes, get_level
from taskgraph.graph.plan import Plan, Task
from taskgraph.graph.registry import get_loss
from taskgraph.tables.table import Table

IGNORED_CODE = -100  # PyTorch's `ignore_index`, which marks a word as unlabelled
# Integers outside this range are amounts, such as reading times in milliseconds.
MIN_CODE = -1
MAX_CODE = 255
MAX_CODE_COUNT = 50  # distinct values: the Penn Treebank has 45 tags, and more may be a rating from 0 to 100


def find_word_labels(plans: Iterable[Plan]) -> set[str]:
    """Return the labels that any of `plans` predicts for each word, from words in context."""
    return {
        plan.tasks[name].label
        for plan in plans
        for name in find_word_context_nodes(plan.nodes)
        if name in plan.tasks and not get_level(plan.tasks[name])
    }


def count_tag_codes(values: np.ndarray) -> int:
    """Return the number of distinct codes among `values`, or 0 if they cannot be class indices."""
    codes = np.unique(values[~np.isnan(values) & (values != IGNORED_CODE)])
    return len(codes) if ((codes % 1 == 0) & (codes >= MIN_CODE) & (codes <= MAX_CODE)).all() else 0


def read_word_label(table: Table, task: Task, rows: np.ndarray, key_columns: Collection[str]) -> Label:
    """Read the label of `task` as `read_label` does, but with tag codes as classes unless `loss` needs values."""
    options = task.options
    columns = table.match_columns(task.label, options.get_span("label"), key_columns)
    loss = get_loss(options.loss)
    allows_nominal_classes = options.loss == "auto" or (loss.target_kind == "classes" and not loss.is_ordered)
    may_be_codes = allows_nominal_classes and not (options.classes or options.interval)
    if not may_be_codes or any(table.infer_type(column, options.get_span("label")) != "numbers" for column in columns):
        return read_label(table, task, rows, key_columns)
    values = table.read_numbers(columns, options.get_span("label"), np.float64)[rows]
    code_count = count_tag_codes(values)
    if not code_count:
        return read_label(table, task, rows, key_columns)
    if options.loss == "auto":
        if code_count > MAX_CODE_COUNT:
            message = f'"{task.label}" has {code_count} different integers, which may be tag codes or amounts'
            hint = f"give `{task.name}` loss = cross_entropy for tags, or loss = mse for amounts"
            raise make_error(message, options.get_span("label"), hint)
        task = replace(task, options=options.model_copy(update={"loss": "cross_entropy"}))
    return read_label(table, task, rows[(values != IGNORED_CODE).any(1)], key_columns)
