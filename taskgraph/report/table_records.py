"""Records and cells that several of the report's tables share. The keys of a record are its CSV columns."""

from collections.abc import Iterable, Sequence

from taskgraph.evaluation.comparisons import Comparison
from taskgraph.evaluation.families import MEAN_OF_GOALS, is_simulated
from taskgraph.evaluation.intervals import Interval
from taskgraph.evaluation.task_scores import Scores, average_scores
from taskgraph.report import formatting
from taskgraph.report.table_formats import Record, TextTable
from taskgraph.storage.results import VariantResult

MAX_LISTED_GOALS = 8  # in a caption, or as the subrows of a variant


def add_mean_scores(scores_by_goal: dict[str, Scores]) -> dict[str, Scores]:
    """Return `scores_by_goal` with an entry for their mean, if there are several goals."""
    if len(scores_by_goal) < 2:
        return scores_by_goal
    return scores_by_goal | {MEAN_OF_GOALS: average_scores(list(scores_by_goal.values()))}


def format_score_cells(scores: Scores, metrics: Iterable[str]) -> list[str]:
    """Return a cell for each of `metrics`, which is blank if `scores` lacks it."""
    return [
        formatting.format_with_margin(scores[metric].interval, metric) if metric in scores else formatting.BLANK
        for metric in metrics
    ]


def make_variant_record(variant: VariantResult, /, **fields: object) -> Record:
    """Return a record with the columns that identify `variant`, followed by `fields`."""
    return {"variant": variant.plan.name, "simulated": is_simulated(variant.table), **fields}


def get_interval_fields(interval: Interval) -> Record:
    """Return the columns that hold `interval`."""
    return {"value": interval.value, "low": interval.low, "high": interval.high}


def make_score_records(variant: VariantResult, scores: Scores, /, **keys: object) -> list[Record]:
    """Return a record of `variant` for each metric in `scores`, identified by the columns in `keys`."""
    return [
        make_variant_record(variant, **keys, metric=metric) | get_interval_fields(estimate.interval)
        for metric, estimate in scores.items()
    ]


def make_comparison_record(comparison: Comparison, subject_key: str, reference_key: str) -> Record:
    """Return the record of `comparison`, with its two sides in the columns `subject_key` and `reference_key`."""
    return {
        subject_key: comparison.subject,
        reference_key: comparison.reference,
        "simulated": comparison.variant.is_simulated,
        "goal": comparison.goal,
        "metric": comparison.metric,
        "value": comparison.score,
        "against": comparison.reference_score,
        "difference": comparison.difference.value,
        "low": comparison.difference.low,
        "high": comparison.difference.high,
        "p": comparison.difference.p,
        "p_holm": comparison.adjusted_p,
        "verdict": comparison.verdict,
    }


def format_comparisons(
    caption: str, label_header: Sequence[str], rows: Sequence[tuple[list[str], Comparison]]
) -> list[TextTable]:
    """Return a list of one table, or of none if there are no `rows`. Each row has cells for `label_header`."""
    header = [*label_header, "difference", "95% interval", "p", "verdict"]
    text = TextTable(f"{caption}. p is Holm-corrected.", header, len(label_header))
    for labels, comparison in rows:
        difference, interval = formatting.format_difference(comparison)
        p_value = formatting.format_p_value(comparison.adjusted_p)
        text.add_row([*labels, difference, interval, p_value, comparison.verdict], comparison.variant.is_simulated)
    return [text] if rows else []
