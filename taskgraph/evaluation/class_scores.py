"""One-against-the-rest scores of each class."""

from dataclasses import dataclass

import numpy as np

from taskgraph.evaluation.intervals import Jackknife
from taskgraph.evaluation.task_scores import Scores, compute_estimates, iter_scorers
from taskgraph.metrics import MAX_RANKED_CLASSES
from taskgraph.metrics.classification import ClassScorer
from taskgraph.storage.results import TaskResult

MAX_SCORED_CLASSES = 100  # of a task, over all its label columns


@dataclass(frozen=True)
class ClassScores:
    """The scores of one class of one label column."""

    column: str
    name: str
    row_count: int
    scores: Scores


def score_classes(task: TaskResult, jackknife: Jackknife) -> list[ClassScores]:
    """Score the most frequent classes in the test rows of `task`, and return them in the label's order.

    Return nothing for a binary wildcard label, since the scores of its columns hold the same information.
    """
    class_count = len(task.classes)
    if len(task.columns) > 1 and class_count == 2:
        return []
    row_counts = np.stack(
        [np.bincount(targets[~np.isnan(targets)].astype(int), minlength=class_count) for targets in task.targets.T]
    )
    is_selected = np.zeros(row_counts.shape, bool)
    is_selected.flat[np.argsort(-row_counts, axis=None, kind="stable")[:MAX_SCORED_CLASSES]] = True
    is_selected &= row_counts > 0
    metrics = ["ppv", "sensitivity", "positive_f1", "specificity"]
    if class_count <= MAX_RANKED_CLASSES:
        metrics.append("auroc")
    class_scores = []
    for column, scorer in enumerate(iter_scorers(task, jackknife)):
        assert isinstance(scorer, ClassScorer)
        for index in np.flatnonzero(is_selected[column]).tolist():
            scores = compute_estimates(scorer.with_positive_class(index), jackknife, metrics)
            row_count = int(row_counts[column, index])
            class_scores.append(ClassScores(task.columns[column], task.classes[index], row_count, scores))
    return class_scores
