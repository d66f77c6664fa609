"""Conclusions about model selection: sweeps, and the candidates of `choose`."""

from collections import Counter
from collections.abc import Iterator

from taskgraph.evaluation.comparisons import BETTER, WORSE
from taskgraph.evaluation.findings import Findings
from taskgraph.evaluation.sweeps import SweepResult, format_sweep_setting
from taskgraph.report import formatting
from taskgraph.report.phrases import MAX_LISTED_NAMES, format_evidence


def describe_sweep(findings: Findings, sweep: SweepResult) -> Iterator[str]:
    """Yield the recommended setting of `sweep`, and how its subgroups change from its first setting to its last."""
    yield _describe_recommendation(findings, sweep)
    comparisons = findings.compare_sweep_endpoints(sweep)
    if not comparisons:
        return
    clauses = [
        f"{verdict} for {comparison.subject}, {format_evidence(comparison)}"
        for verdict in (WORSE, BETTER)
        for comparison in comparisons
        if comparison.verdict == verdict
    ]
    if len(clauses) > MAX_LISTED_NAMES:
        clauses[MAX_LISTED_NAMES:] = [f"and {len(clauses) - MAX_LISTED_NAMES} more clear changes"]
    first_setting = format_sweep_setting(sweep.variants[0].plan)
    last_setting = format_sweep_setting(sweep.variants[-1].plan)
    changes = "; ".join(clauses) or "no subgroup changes clearly"
    yield f"In {sweep.name}, from {first_setting} to {last_setting}: {changes}."


def _describe_recommendation(findings: Findings, sweep: SweepResult) -> str:
    recommended = findings.get_recommended_variant(sweep)
    if not (recommended and sweep.choice):
        reason = sweep.no_choice_reason or "none clearly beats the constant baseline"
        return f"For {sweep.name}, no setting is recommended: {reason}."
    sentence = f"For {sweep.name}, validation rows recommend {format_sweep_setting(recommended.plan)}."
    procedure = findings.scored_variants.get(sweep.choice.procedure.plan.name)
    if procedure:
        metric = findings.get_sweep_metric(sweep)
        score = formatting.format_with_margin(procedure.get_scores(procedure.goals)[metric].interval, metric)
        sentence += f" Choosing that way scores {score} in {formatting.format_heading(metric)} on the test rows."
    return sentence


def describe_chosen_candidate(findings: Findings, variant_name: str) -> str:
    """Name the candidate that `variant_name` chose most often, or return "" if it has no `choose`."""
    candidates = findings.candidates.get(variant_name, ())
    selection_counts = Counter(candidate.setting for candidate in candidates if candidate.is_chosen)
    if not selection_counts:
        return ""
    setting, count = selection_counts.most_common(1)[0]
    sentence = f"For {variant_name}, validation rows chose {setting}"
    if selection_counts.total() > 1:
        noun = "seeds and folds" if findings.results.variants[variant_name].plan.train.seeds > 1 else "folds"
        sentence += f" in {count} of {selection_counts.total()} {noun}"
    return f"{sentence}."
