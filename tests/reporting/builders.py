"""Builders of synthetic results, for which the expected report is known without training."""

from pathlib import Path

import numpy as np

from taskgraph.diagnostics import Source
from taskgraph.evaluation.intervals import Jackknife
from taskgraph.graph.spec import build_spec
from taskgraph.storage.results import ModelRecord, PhaseRecord, Results, TaskResult, VariantResult

SPEC_HEADER = 'data "table.csv"\ninput x = "x_*"\ntrain { members = 1 }\n'


def parse_spec(body, *overrides):
    return build_spec(Source("synthetic.tg", SPEC_HEADER + body), Path(), overrides)


def make_task(targets, predicted, classes=(), if_known=None, if_hard=None):
    """Build a task's result, whose constant baseline is that of `targets`.

    `targets` is (row) or (row, column). `predicted` has an optional seed axis, those axes, and any class axis.
    """
    targets = np.asarray(targets, float).reshape(len(targets), -1)
    predicted = np.asarray(predicted, float).reshape(-1, *targets.shape, len(classes) or 1)
    constants = []
    for column in targets.T:
        labels = column[~np.isnan(column)]
        if classes:
            constants.append(np.bincount(labels.astype(int), minlength=len(classes)) / len(labels))
        else:
            constants.append([labels.mean()])
    columns = tuple(f"y{index}" for index in range(targets.shape[1]))
    baseline = np.broadcast_to(constants, predicted.shape[1:])
    loss = "cross_entropy" if classes else "mse"
    return TaskResult(columns, tuple(classes), loss, targets, predicted, baseline, if_known or {}, if_hard or {})


def simulate_probabilities(targets, strength, seed=0, class_count=2):
    """Return the softmax of unit normal logits, with `strength` added to that of each row's class in `targets`."""
    noise = np.random.default_rng(seed).normal(size=(*targets.shape, class_count))
    logits = strength * np.eye(class_count)[targets] + noise
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def make_variant(plan, tasks, fold_count=10, first_row=0, by=None, table="table.csv", validation_losses=None):
    """Build a variant's result, with groups of two rows that go to the folds in turn.

    `validation_losses` has one value for each fold, and is all ones by default.
    """
    rows = first_row + np.arange(len(next(iter(tasks.values())).targets))
    curves = {name: {"training": np.array([np.nan, 0.9, 0.5]), "validation": np.array([1, 0.8, 0.7])} for name in tasks}
    models = [
        ModelRecord(str(fold), seed, 0, [PhaseRecord("joint", 2, curves)], {}, dict.fromkeys(plan.goals, loss))
        for fold, loss in enumerate(validation_losses or [1.0] * fold_count)
        for seed in range(plan.train.seeds)
    ]
    groups = rows // 2
    folds = (groups % fold_count).astype(str).astype(object)
    # A single fold stands for a holdout of a fifth of the rows.
    training_row_count = len(rows) * (1 - 1 / max(len(set(folds)), 1)) or 4 * len(rows)
    ids = rows.astype(str)
    return VariantResult(plan, table, "hash", rows, ids, groups, folds, by or {}, tasks, models, training_row_count)


def make_results(spec, *variants):
    return Results(spec, {variant.plan.name: variant for variant in variants}, [], {"python": "3"}, 1.0, Path())


def make_jackknife(groups):
    """Return the jackknife of `groups` in a single fold."""
    return Jackknife.from_groups(groups, np.zeros(len(groups), int))
