"""Conclusions about intermediate tasks: the hierarchy against a flat variant, ablations and interventions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

from taskgraph.evaluation.comparisons import ALL_TASKS, BETTER, NEGLIGIBLE, UNCLEAR, UNTESTED, WORSE, Comparison
from taskgraph.evaluation.confounds import find_tasks_with_extra_capacity
from taskgraph.evaluation.families import Family, ScoredVariant
from taskgraph.evaluation.findings import Findings
from taskgraph.graph.plan import Input, Plan
from taskgraph.report.phrases import format_evidence, format_names, format_single_run_qualifier

HEADLINES = {
    BETTER: "The hierarchy helped",
    WORSE: "The hierarchy hurt",
    UNCLEAR: "The hierarchy made no clear difference",
    NEGLIGIBLE: "The hierarchy made a negligible difference",
    UNTESTED: "There are too few groups to tell whether the hierarchy helped",
}


def describe_hierarchy(findings: Findings, family: Family) -> str:
    """Say whether the intermediate tasks of the reference of `family` helped, or return "" with no flat variant."""
    flat_result = findings.compare_with_flat(family)
    if not flat_result:
        return ""
    comparison, confounds = flat_result
    winner = comparison.subject if comparison.gain > 0 else comparison.reference
    if comparison.is_decisive and winner not in findings.variants_above_baseline:
        return (
            f"{findings.quote_display_name(winner)} does not clearly beat the constant baseline, "
            "so this run cannot say whether the hierarchy helps."
        )
    hierarchy_name = findings.quote_display_name(comparison.subject)
    flat_name = findings.quote_display_name(comparison.reference)
    evidence = format_evidence(comparison, (hierarchy_name, flat_name))
    qualifier = format_single_run_qualifier(family)
    if confounds:
        return (
            f"{hierarchy_name} against {flat_name}{qualifier}, {comparison.verdict}: {evidence}. "
            f"That is no test of the hierarchy alone, since they also differ in {format_names(confounds)}."
        )
    sentence = f"{HEADLINES[comparison.verdict]}{qualifier}: {evidence}."
    if comparison.verdict != BETTER:
        return sentence
    plan = family.reference.plan
    if findings.is_at_baseline(plan.name, [name for name in plan.tasks if name not in plan.goals]):
        return (
            f"{hierarchy_name} is better than {flat_name}{qualifier}: {evidence}. That is no credit to the hierarchy: "
            "no intermediate task clearly beats the constant baseline, so the gain may be from the extra weights alone."
        )
    wider_tasks = find_tasks_with_extra_capacity(plan)
    if wider_tasks:
        sentence += (
            f" Some of the gain may be from the hidden units of {format_names(wider_tasks)}, which {flat_name} lacks. "
            "To compare at equal width, feed all the tasks from one shared layer."
        )
    return sentence


def describe_ablations(findings: Findings, family: Family) -> str:
    """Say which tasks help or harm the reference of `family`, or return "" unless several were dropped singly."""
    verdicts = {tasks[0]: comparison.verdict for tasks, comparison in findings.ablations.items() if len(tasks) == 1}
    if len(verdicts) < 2:
        return ""
    helpful_tasks = [task for task, verdict in verdicts.items() if verdict == BETTER]
    harmful_tasks = [task for task, verdict in verdicts.items() if verdict == WORSE]
    unlearned_tasks = [task for task in helpful_tasks if findings.is_at_baseline(family.reference.name, [task])]
    tasks_by_template = {
        "the goal gains from {}": [task for task in helpful_tasks if task not in unlearned_tasks],
        "the goal suffers from {}": harmful_tasks,
        "the goal is better with {}, whose own predictions do not clearly beat the constant baseline": unlearned_tasks,
    }
    clauses = [
        template.format(format_names(map(findings.quote_display_name, tasks)))
        for template, tasks in tasks_by_template.items()
        if tasks
    ]
    effects = "; ".join(clauses) or "none makes a clear difference"
    return f"Leaving tasks out one at a time{format_single_run_qualifier(family)}: {effects}."


def describe_interventions(findings: Findings, variant: ScoredVariant) -> Iterator[str]:
    """Report each clear effect of an intervention on `variant`, whether it helps or harms."""
    effects = defaultdict(list)
    for comparison in findings.interventions:  # the largest effect comes first
        if comparison.variant is variant:
            effects[comparison.reference, comparison.verdict].append(comparison)

    def format_tasks(comparisons: Iterable[Comparison]) -> str:
        tasks = [comparison.subject for comparison in comparisons if comparison.subject != ALL_TASKS]
        return format_names(map(findings.quote_display_name, tasks)) or "all the intermediate tasks together"

    for feed, verdict in product(("known", "hard"), (BETTER, WORSE)):
        comparisons = effects[feed, verdict]
        if not comparisons:
            continue
        comparisons = [comparison for comparison in comparisons if comparison.subject != ALL_TASKS] or comparisons
        signal = "the true label" if feed == "known" else "only the most probable class"
        sentence = f"The goal is {verdict} with {signal} of {format_tasks(comparisons)}"
        if len(comparisons) > 1:
            sentence += f", most of all with that of {format_tasks(comparisons[:1])}"
        sentence += f": {format_evidence(comparisons[0])}."
        if (feed, verdict) == ("hard", WORSE):
            sentence += " A class omits how certain the prediction is."
            leaks = [
                comparison for comparison in comparisons if _trains_on_prediction(variant.plan, comparison.subject)
            ]
            if leaks:
                sentence += f" The probabilities of {format_tasks(leaks)} may also carry more than the label."
        yield sentence


def _trains_on_prediction(plan: Plan, task: str) -> bool:
    """Return whether a node of `plan` trains on the probabilities of `task`, and can learn what else they encode."""
    feeds = (feed for node in plan.nodes.values() if not isinstance(node, Input) for feed in node.feeds)
    return any(feed.node == task and feed.kind in ("prediction", "detach", "oof") for feed in feeds)
