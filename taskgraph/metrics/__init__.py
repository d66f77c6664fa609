"""Metrics, decision rules and structured decoding, shared by the trainer and the report."""

from taskgraph.metrics.definitions import LABEL_UNIT_METRICS, MAX_RANKED_CLASSES, METRICS, list_applicable_metrics
from taskgraph.metrics.numerics import MIN_PROBABILITY, TINY, safe_divide
from taskgraph.metrics.row_losses import compute_row_losses

__all__ = [
    "LABEL_UNIT_METRICS",
    "MAX_RANKED_CLASSES",
    "METRICS",
    "MIN_PROBABILITY",
    "TINY",
    "compute_row_losses",
    "list_applicable_metrics",
    "safe_divide",
]
