"""Phrases that the conclusions and caveats share."""

import math
from collections.abc import Iterable

from taskgraph.diagnostics import format_list
from taskgraph.evaluation.comparisons import Comparison
from taskgraph.evaluation.families import MEAN_OF_GOALS, Family
from taskgraph.metrics import METRICS
from taskgraph.report import formatting

MAX_LISTED_NAMES = 6  # in one sentence


def format_names(names: Iterable[str]) -> str:
    """Join `names`, abbreviating a long list."""
    return format_list(names, MAX_LISTED_NAMES)


def format_single_run_qualifier(family: Family) -> str:
    """Return " in this single run" if `family` has one seed and one fold, or else an empty string."""
    return "" if family.repeat_count > 1 else " in this single run"


def format_metric_name(comparison: Comparison) -> str:
    """Return the title of the metric of `comparison`, after "mean" if it is averaged over goals."""
    title = METRICS[comparison.metric].title
    return f"mean {title}" if comparison.goal == MEAN_OF_GOALS else title


def format_score_pair(comparison: Comparison, names: tuple[str, str] | None = None) -> str:
    """Return "0.4 against 0.5" for `comparison`, with each score attributed to one of `names` if they are given."""
    score, reference_score = formatting.format_compared_scores(comparison)
    if names:
        return f"{score} for {names[0]} against {reference_score} for {names[1]}"
    return f"{score} against {reference_score}"


def format_evidence(comparison: Comparison, names: tuple[str, str] | None = None) -> str:
    """Return the metric, scores, interval and p-value of `comparison`. `names` is as in `format_score_pair`."""
    scores = f"{format_metric_name(comparison)} {format_score_pair(comparison, names)}"
    if math.isnan(comparison.difference.margin):
        return scores
    _, interval = formatting.format_difference(comparison)
    p_name = "corrected p" if comparison.adjusted_p > comparison.difference.p else "p"
    p_value = formatting.format_p_value(comparison.adjusted_p)
    p_statement = f"< {p_value.removeprefix('<')}" if p_value.startswith("<") else f"= {p_value}"
    return f"{scores} (95% interval of the difference {interval}, {p_name} {p_statement})"
