"""Significance tests of feature importance."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from scipy.special import stdtr, stdtrit

from taskgraph.evaluation.comparisons import NEGLIGIBLE_FRACTION
from taskgraph.evaluation.intervals import ALPHA, Interval, adjust_holm
from taskgraph.storage.results import Importance

KINDS = "input", "task", "column", "word"  # in the order of the report

# The verdicts, as the report's tables show them.
SIGNIFICANT = "matters"
UNCLEAR = "no clear use"


class TestedImportance(NamedTuple):
    """An importance with its t interval and Holm-adjusted p-value."""

    importance: Importance
    interval: Interval
    adjusted_p: float

    @property
    def verdict(self) -> str:
        """`SIGNIFICANT` if the importance is significant and more than negligible, or else `UNCLEAR`."""
        return SIGNIFICANT if self.adjusted_p < ALPHA and self.interval.value > NEGLIGIBLE_FRACTION else UNCLEAR


def rank_importance(importances: Iterable[Importance]) -> dict[str, dict[str, list[TestedImportance]]]:
    """Test `importances`, and return them by task and kind in descending order. Holm's correction is per list."""
    groups = defaultdict(list)
    for importance in sorted(importances, key=lambda importance: (KINDS.index(importance.kind), -importance.value)):
        groups[importance.task, importance.kind].append(importance)
    ranked: dict[str, dict[str, list[TestedImportance]]] = defaultdict(dict)
    for (task, kind), group in groups.items():
        intervals = [_compute_t_interval(importance) for importance in group]
        adjusted_p_values = adjust_holm([interval.p for interval in intervals])
        ranked[task][kind] = list(map(TestedImportance, group, intervals, adjusted_p_values, strict=True))
    return dict(ranked)


def _compute_t_interval(importance: Importance) -> Interval:
    if importance.standard_error == 0:
        return Interval(importance.value, margin=0, p=1)
    p = 2 * stdtr(importance.degrees_of_freedom, -abs(importance.value) / importance.standard_error)
    margin = float(stdtrit(importance.degrees_of_freedom, 1 - ALPHA / 2)) * importance.standard_error
    return Interval(importance.value, margin, float(p))
