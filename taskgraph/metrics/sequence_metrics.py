"""Metrics of structured predictions: attachment scores for trees, and exact-match scores for spans."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from taskgraph.metrics.block_sums import BlockSums
from taskgraph.metrics.classification import ClassScorer
from taskgraph.metrics.decoding import Sequences
from taskgraph.metrics.numerics import safe_divide
from taskgraph.metrics.scorer import MetricMethods
from taskgraph.metrics.tag_schemes import TagSet, parse_tags


class SequenceScorer(ClassScorer):
    """Adds UAS, LAS and the span metrics to those of `ClassScorer`.

    `marks` holds (seed, row) masks: those of `mark_spans`, and "attached" for rows whose predicted head is correct.
    """

    def __init__(
        self,
        sums: BlockSums,
        targets: np.ndarray,
        probabilities: np.ndarray,
        predicted_classes: np.ndarray,
        positive: int | None,
        marks: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__(sums, targets, probabilities, predicted_classes, positive)
        self.marks = marks

    def _compute_las(self) -> np.ndarray:
        return self.sums.compute_seed_means((self.predicted_classes == self.targets) & self.marks["attached"])

    def _compute_span_precision(self) -> np.ndarray:
        return safe_divide(self._compute_span_rate("correct"), self._compute_span_rate("predicted"), 0)

    def _compute_span_recall(self) -> np.ndarray:
        return safe_divide(self._compute_span_rate("correct"), self._compute_span_rate("true"))

    def _compute_span_f1(self) -> np.ndarray:
        total_rate = self._compute_span_rate("true") + self._compute_span_rate("predicted")
        return safe_divide(2 * self._compute_span_rate("correct"), total_rate)

    def _compute_span_rate(self, kind: str) -> np.ndarray:
        """Return the number of spans of `kind` per row."""
        return self.sums.compute_seed_means(self.marks[kind])

    METRIC_METHODS: ClassVar[MetricMethods] = {
        **ClassScorer.METRIC_METHODS,
        "uas": ClassScorer.METRIC_METHODS["accuracy"],
        "las": _compute_las,
        "span_precision": _compute_span_precision,
        "span_recall": _compute_span_recall,
        "span_f1": _compute_span_f1,
    }


def mark_spans(
    sequences: Sequences, classes: tuple[str, ...], targets: np.ndarray, predicted_classes: np.ndarray
) -> dict[str, np.ndarray]:
    """Mark the first row of each "true" span, each "predicted" span, and each "correct" span, which is both.

    `targets` is (row), with NaN for no label, and `predicted_classes` is (seed, row). A span that contains or
    adjoins an unlabeled row is not marked, since its true extent is unknown.
    """
    tag_set = parse_tags(classes)
    assert tag_set
    rows, row_indices = sequences.sort_rows()
    labeled_rows = np.flatnonzero(~np.isnan(targets))
    rows[row_indices[labeled_rows]] = labeled_rows  # under `per`, only one row of a unit has the label
    is_first = sequences.positions[rows] == 1
    is_unlabeled = np.isnan(targets[rows])
    is_uncertain = is_unlabeled | (np.roll(is_unlabeled, 1) & ~is_first) | np.roll(is_unlabeled & ~is_first, -1)
    true_spans = _encode_spans(tag_set, np.where(is_unlabeled, -1, targets[rows]).astype(int), is_first, is_uncertain)
    marks = np.zeros((3, *predicted_classes.shape), bool)
    for seed, tags in enumerate(predicted_classes):
        predicted_spans = _encode_spans(tag_set, tags[rows], is_first, is_uncertain)
        is_correct = (true_spans > 0) & (predicted_spans == true_spans)
        marks[:, seed, rows] = true_spans > 0, predicted_spans > 0, is_correct
    return dict(zip(("true", "predicted", "correct"), marks, strict=True))


def _encode_spans(tag_set: TagSet, tags: np.ndarray, is_first: np.ndarray, is_excluded: np.ndarray) -> np.ndarray:
    """Return a code for each span's length and type at its first row, and 0 elsewhere.

    As in the CoNLL scorer, any tag that does not continue a span starts one. Spans with a row in `is_excluded` get 0.
    """
    starts = np.flatnonzero(is_first | ~tag_set.compute_continuations()[np.roll(tags, 1), tags])
    lengths = np.diff(starts, append=len(tags))
    types = tag_set.types[tags[starts]]
    is_counted = (types > 0) & ~np.logical_or.reduceat(is_excluded, starts)
    codes = np.zeros(len(tags), np.int64)
    codes[starts] = (lengths * len(tag_set.types) + types) * is_counted
    return codes
