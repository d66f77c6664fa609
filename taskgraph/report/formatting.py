"""Formatting of scores, intervals and p-values, for every form of the report."""

import math
from collections.abc import Sequence

from taskgraph.evaluation.comparisons import Comparison
from taskgraph.evaluation.intervals import ALPHA, Interval
from taskgraph.graph.options.node_options import TaskOptions
from taskgraph.graph.options.threshold_options import Sensitivity
from taskgraph.metrics import LABEL_UNIT_METRICS, METRICS
from taskgraph.storage.results import TaskResult

BLANK = "–"  # in place of a number that is missing or not finite
SUBROW_PREFIX = "· "  # marks a row as part of the one above
SIMULATED = "Simulated data"
MAX_DECIMALS = 7  # a number that needs more, or that reaches 1e7, is shown in scientific notation


class ScoreText(str):
    """A score as "value ±margin". `as_range` is "value (low to high)", for a column in which others need that form."""

    as_range: str


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_dropped_tasks(tasks: Sequence[str]) -> str:
    """Return the label of an ablation: the names of one or two `tasks`, or else their number."""
    return ", ".join(tasks) if len(tasks) <= 2 else f"{len(tasks)} together"


def format_heading(metric: str) -> str:
    """Return the column heading of `metric`, with its unit."""
    title = METRICS[metric].title
    return f"{title} %" if METRICS[metric].is_percentage else title


def describe_direction(metric: str) -> str:
    """Return the heading of `metric`, and whether higher or lower is better."""
    return f"{format_heading(metric)} ({'higher' if METRICS[metric].sign > 0 else 'lower'} is better)"


def format_named_score(value: float, metric: str) -> str:
    """Return the title of `metric` followed by `value`, as in "accuracy 81.2%"."""
    unit = "%" if METRICS[metric].is_percentage and math.isfinite(value) else ""
    return f"{METRICS[metric].title} {format_number(value, metric)}{unit}"


def scale_score(value: float, metric: str) -> float:
    """Convert `value` to the unit in which `metric` is displayed."""
    return value * 100 if METRICS[metric].is_percentage else value


def format_number(value: float, metric: str = "log_loss") -> str:
    """Format `value` with the default precision of `metric`."""
    return _format_decimals(value, metric, _choose_decimals(metric, value))


def format_with_margin(interval: Interval, metric: str) -> str:
    """Format `interval` as value ± margin, or by its bounds if that would miss one by a unit of the last digit."""
    decimals = _choose_decimals(metric, interval.value, interval.margin)
    value, margin, low, high = (
        _format_decimals(number, metric, decimals)
        for number in (interval.value, interval.margin, interval.low, interval.high)
    )
    if not math.isfinite(interval.margin):
        return value
    asymmetry = max(abs(abs(bound - interval.value) - interval.margin) for bound in (interval.low, interval.high))
    as_range = f"{value} ({low} to {high})"
    if scale_score(asymmetry, metric) >= 10.0**-decimals:
        return as_range
    text = ScoreText(f"{value} ±{margin}")
    text.as_range = as_range
    return text


def describe_decision_rule(task: TaskResult, options: TaskOptions) -> str:
    """Return a phrase that completes "the positive class is predicted", for `task` with its `options`."""
    match options.threshold:
        case None if task.balanced:
            return "as if the classes were equally frequent"
        case None:
            return "where it is the most probable"
        case float(value):
            return f"from a probability of {value:g}"
        case Sensitivity() as target:
            return f"from the threshold with {100 * target.share:g}% sensitivity in validation rows"
    return "from the threshold with the best F1 in validation rows"


def format_difference(comparison: Comparison) -> tuple[str, str]:
    """Return the difference of `comparison` and its interval. A bound never rounds to zero, since its sign matters."""
    interval = comparison.difference
    metric = comparison.metric
    decimals = _choose_comparison_decimals(comparison)
    low, high = (
        _format_decimals(bound, metric, max(decimals, _locate_first_digit(bound, metric)), "+")
        for bound in (interval.low, interval.high)
    )
    return _format_decimals(interval.value, metric, decimals, "+"), BLANK if low == BLANK else f"{low} to {high}"


def format_compared_scores(comparison: Comparison) -> list[str]:
    """Return the two scores of `comparison`, with as many decimals as their difference."""
    decimals = _choose_comparison_decimals(comparison)
    unit = "%" if METRICS[comparison.metric].is_percentage else ""
    scores = comparison.score, comparison.reference_score
    return [_format_decimals(score, comparison.metric, decimals) + unit for score in scores]


def format_p_value(p: float) -> str:
    """Format `p`, without rounding a significant value up to the significance level."""
    if math.isnan(p):
        return BLANK
    if p < 0.001:
        return "<0.001"
    if p < ALPHA:
        p = min(p, ALPHA - 0.001)
    return f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage, without rounding it to 0% or 100%."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    return f"{fraction:.1%}"


def _choose_comparison_decimals(comparison: Comparison) -> int:
    return _choose_decimals(comparison.metric, comparison.reference_score, comparison.difference.margin)


def _choose_decimals(metric: str, value: float, margin: float = math.nan) -> int:
    """Return the default decimals of `metric` for `value`, adjusted so that `margin` has one or two digits."""
    if METRICS[metric].is_percentage:
        decimals = 1
    elif metric in LABEL_UNIT_METRICS:  # of any magnitude: show three or four significant digits
        decimals = 2 + _locate_first_digit(value / 2, metric)
    else:
        decimals = 3
    if not margin > 0 or math.isinf(margin):
        return decimals
    first_digit = _locate_first_digit(margin, metric)
    return min(max(decimals, first_digit), first_digit + 1)


def _locate_first_digit(value: float, metric: str) -> int:
    """Return the number of decimals that shows the first significant digit of `value`, which is negative from 10."""
    if not value or not math.isfinite(value):
        return 0
    return -math.floor(math.log10(abs(scale_score(value, metric))))


def _format_decimals(value: float, metric: str, decimals: int, sign: str = "z") -> str:
    """Format `value` in the unit of `metric`, rounded to `decimals`. `sign` is an option of the format spec."""
    if not math.isfinite(value):
        return BLANK
    scaled = scale_score(value, metric)
    if value and (decimals > MAX_DECIMALS or abs(value) >= 1e7):
        return f"{scaled:{sign}.{max(0, decimals - _locate_first_digit(value, metric))}e}"
    return f"{scaled:{sign}.{min(max(decimals, 0), MAX_DECIMALS)}f}"
