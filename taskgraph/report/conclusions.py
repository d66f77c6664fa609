"""The order of the report's conclusions, and those that compare variants with each other and with the baseline."""

from collections import defaultdict
from collections.abc import Iterator

from taskgraph.evaluation.comparisons import BETTER, NEGLIGIBLE, UNCLEAR, UNTESTED, WORSE, Comparison
from taskgraph.evaluation.families import Family
from taskgraph.evaluation.findings import Findings
from taskgraph.metrics import METRICS
from taskgraph.report.hierarchy_conclusions import describe_ablations, describe_hierarchy, describe_interventions
from taskgraph.report.phrases import (
    format_evidence,
    format_metric_name,
    format_names,
    format_score_pair,
    format_single_run_qualifier,
)
from taskgraph.report.selection_conclusions import describe_chosen_candidate, describe_sweep

BASELINE_NAMES = {"accuracy": "the majority class", "log_loss": "the training class frequencies"}  # by metric
VERDICT_ORDER = BETTER, WORSE, UNCLEAR, NEGLIGIBLE, UNTESTED


def iter_conclusions(findings: Findings) -> Iterator[str]:
    """Yield the conclusions of `findings`, the most important first. One that does not apply is an empty string."""
    if not findings.results.variants:
        yield "No variant finished training."
    elif findings.families and not findings.variants_above_baseline:
        has_unclear_gain = any(comparison.gain > 0 for comparison in findings.baseline_comparisons)
        yield f"No variant beats the constant baseline{' by a clear margin' if has_unclear_gain else ''}."
    for family in findings.families:
        yield from _describe_family(findings, family)
    first_family = findings.families[0] if findings.families else None
    if first_family and first_family.reference.name in findings.variants_above_baseline:
        yield describe_ablations(findings, first_family)
        yield from describe_interventions(findings, first_family.reference)
    for sweep in findings.sweeps:
        yield from describe_sweep(findings, sweep)
    if first_family:
        yield describe_chosen_candidate(findings, first_family.reference.name)
        yield _describe_gaps(findings, first_family)
    untested_names = [name for name in findings.results.variants if name not in findings.scored_variants]
    if untested_names:
        yield f"No rows were held out for {format_names(untested_names)}, so there is no test score to report."


def _describe_family(findings: Findings, family: Family) -> list[str]:
    """Return the conclusions of `family`: separately for the first family, and joined into one for any other."""
    sentences = [_describe_baseline(findings, family)]
    if any(variant.name in findings.variants_above_baseline for variant in family.variants):
        # A failure to beat the baseline comes before the effect of the hierarchy.
        index = 0 if family.reference.name in findings.variants_above_baseline else 1
        sentences.insert(index, describe_hierarchy(findings, family))
        sentences.append(_describe_ranking(findings, family))
        sentences.append(_describe_opposite_goals(findings, family))
    first_family = findings.families[0]
    if family is first_family:
        return sentences
    introduction = (
        f"{family.reference.name} has {findings.explain_separate_family(family)} than {first_family.reference.name}, "
        "so the two do not pair."
    )
    return [" ".join(filter(None, [introduction, *sentences]))]


def _describe_baseline(findings: Findings, family: Family) -> str:
    """Say in which metrics the reference of `family` beats a constant prediction, and name that constant for each."""
    comparisons = [comparison for comparison in findings.baseline_comparisons if comparison.variant is family.reference]
    name = findings.quote_display_name(family.reference.name)
    wins = [comparison for comparison in comparisons if comparison.verdict == BETTER]
    others = [comparison for comparison in comparisons if comparison.verdict != BETTER]
    negation = "does not clearly beat" if any(comparison.gain > 0 for comparison in others) else "does not beat"
    failures = f"{negation} {' or '.join(map(_format_baseline_result, others))}"
    if not wins:
        return f"{name} {failures}."
    successes = f"beats {' and '.join(map(_format_baseline_result, wins))}"
    return f"{name} {successes}, but {failures}." if others else f"{name} {successes}."


def _format_baseline_result(comparison: Comparison) -> str:
    baseline = BASELINE_NAMES.get(comparison.metric, "the training mean")
    if comparison.metric == "skill" and comparison.reference != "mean":
        baseline = "the training mean or class frequencies"
    return f"{baseline} in {format_metric_name(comparison)} ({format_score_pair(comparison)})"


def _describe_ranking(findings: Findings, family: Family) -> str:
    """List the variants of `family` by verdict, unless the sentence about the hierarchy already covers them."""
    other_names = [variant.name for variant in family.variants[1:]]
    flat_result = findings.compare_with_flat(family)
    if not other_names or (flat_result and other_names == [flat_result[0].reference]):
        return ""
    comparisons = [findings.primary_comparisons[name] for name in other_names]
    names_by_verdict = defaultdict(list)
    for comparison in sorted(comparisons, key=lambda comparison: -comparison.gain):
        names_by_verdict[comparison.verdict].append(findings.quote_display_name(comparison.subject))
    reference = findings.quote_display_name(family.reference.name)
    metric = METRICS[family.metric].title
    if set(names_by_verdict) == {UNCLEAR}:
        return f"No variant differs clearly from {reference} in {metric}."
    clauses = [
        f"{verdict}: {format_names(names_by_verdict[verdict])}"
        for verdict in VERDICT_ORDER
        if verdict in names_by_verdict
    ]
    return f"Against {reference}{format_single_run_qualifier(family)}, by {metric}, {'; '.join(clauses)}."


def _describe_opposite_goals(findings: Findings, family: Family) -> str:
    """Name the clear differences in single goals that a variant's verdict on the mean of its goals conceals."""
    quote = findings.quote_display_name
    clauses = [
        f"{quote(comparison.subject)} is {comparison.verdict} in {quote(comparison.goal)}"
        for comparison in findings.comparisons
        if comparison.variant in family.variants
        and comparison.metric == family.metric
        and comparison.is_decisive
        and comparison.verdict != findings.primary_comparisons[comparison.subject].verdict
    ]
    if not clauses:
        return ""
    return f"Single goals differ from the mean. Against {quote(family.reference.name)}, {format_names(clauses)}."


def _describe_gaps(findings: Findings, family: Family) -> str:
    """Name the `by` columns in which the errors of the reference of `family` differ, and the most significant gap."""
    quote = findings.quote_display_name
    name = quote(family.reference.name)
    gaps = [gap for gap in findings.gaps if gap.comparison.variant is family.reference]
    tested_gaps = [gap for gap in gaps if gap.comparison.verdict != UNTESTED]
    if not tested_gaps:
        return ""
    clear_gaps = sorted((gap for gap in gaps if gap.comparison.is_decisive), key=lambda gap: gap.comparison.adjusted_p)
    columns = format_names(dict.fromkeys(quote(gap.column) for gap in clear_gaps or tested_gaps))
    if not clear_gaps:
        return f"No gap in the errors of {name} by {columns} is clear, which does not show that there is none."
    comparison = clear_gaps[0].comparison
    sides = f"{quote(clear_gaps[0].column)} = {comparison.subject}", comparison.reference.strip("()")
    gap = f"gap of {quote(comparison.goal)}" if len(family.reference.goals) > 1 else "gap"
    return f"The errors of {name} differ by {columns}. The clearest {gap} is in {format_evidence(comparison, sides)}."
