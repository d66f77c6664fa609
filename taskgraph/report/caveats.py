"""The report's caveats: limitations of a run that a reader of its scores must know."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from taskgraph.evaluation.confounds import is_flat
from taskgraph.evaluation.families import Family, ScoredVariant, is_simulated
from taskgraph.evaluation.findings import Findings
from taskgraph.evaluation.task_scores import compute_test_constant, score_task
from taskgraph.graph.options.threshold_options import Sensitivity
from taskgraph.report import formatting
from taskgraph.report.phrases import format_names

MIN_GROUP_COUNT = 10  # test groups; with fewer, intervals are approximate
MIN_REPEAT_COUNT = 5  # seeds times folds; with fewer, the training variance is poorly estimated
MIN_ACCEPTANCE_RATE = 0.01  # the fraction of steps; below it, a constrained task is nearly frozen
CHANCE_AUROC = 0.5
MAX_SENSITIVITY_DEFICIT = 0.3  # specificity minus sensitivity; above it, a threshold is suggested


def iter_caveats(findings: Findings) -> Iterator[str]:
    """Yield the caveats of `findings`, some of them perhaps more than once."""
    yield from _describe_failures(findings)
    tables = {variant.table for variant in findings.results.variants.values()}
    simulated_tables = sorted(filter(is_simulated, tables))
    if simulated_tables:
        yield f"{formatting.SIMULATED} ({format_names(simulated_tables)}): the scores say nothing about real data."
    if findings.families:
        family = findings.families[0]
        if not is_flat(family.reference.plan) and not findings.compare_with_flat(family):
            reason = _explain_missing_flat_variant(findings, family)
            yield f"This run cannot say whether the hierarchy helps, since {reason}."
    for family in findings.families:
        yield from _describe_small_samples(family)
    for family in findings.families:
        for goal in family.reference.goals:
            yield from _describe_low_coverage(family.reference, goal)
            yield from _describe_low_sensitivity(family.reference, goal)
        yield from _describe_label_shift(family.reference)
    yield from _describe_shrinkage(findings)
    yield from _describe_stalled_gates(findings)


def _describe_failures(findings: Findings) -> Iterator[str]:
    names_by_reason = defaultdict(list)
    for name, reason in findings.results.failed.items():
        names_by_reason[reason.rstrip(".")].append(name)
    for reason, names in names_by_reason.items():
        yield f"{format_names(names)} failed: {reason}."


def _explain_missing_flat_variant(findings: Findings, family: Family) -> str:
    """Return the reason why the reference of `family` cannot be compared with a flat variant."""
    results = findings.results
    flat_names = [name for name, plan in results.spec.plans.items() if is_flat(plan)]
    if not flat_names:
        return "every variant has intermediate tasks. To add a flat one, run with --ablate"
    name = next((name for name in flat_names if name in results.variants or name in results.failed), flat_names[0])
    if name in findings.family_by_variant:
        difference = findings.explain_separate_family(findings.family_by_variant[name])
        return f"{name} has {difference} than {family.reference.name}"
    if name in results.variants:
        return f"{name} has no test rows"
    return f"{name} failed" if name in results.failed else f"{name} was not run"


def _describe_small_samples(family: Family) -> Iterator[str]:
    if family.repeat_count == 1:
        yield "One seed on one split cannot separate a variant's effect from seed variance. To publish, use --seeds 5."
    elif family.repeat_count < MIN_REPEAT_COUNT:
        yield "With so few seeds and folds, intervals are wide and approximate. To publish, use --seeds 5."
    if family.group_count < MIN_GROUP_COUNT:
        size = formatting.format_count(family.group_count, family.sampling_unit)
        yield f"The test set holds only {size}: intervals are approximate."


def _describe_low_coverage(variant: ScoredVariant, goal: str) -> Iterator[str]:
    level = variant.plan.tasks[goal].options.interval
    if level and variant.scores[goal]["coverage"].interval.high < level:
        coverage = formatting.format_percentage(variant.scores[goal]["coverage"].value)
        yield f"The intervals of {goal} cover {coverage} of the test rows, clearly less than {100 * level:g}%."


def _describe_low_sensitivity(variant: ScoredVariant, goal: str) -> Iterator[str]:
    """Report a threshold of `goal` that misses its target sensitivity, or a good ranking that needs a threshold."""
    task = variant.result.tasks[goal]
    scores = variant.scores[goal]
    if task.positive is None or "sensitivity" not in scores:
        return
    sensitivity = scores["sensitivity"]
    percentage = formatting.format_percentage(sensitivity.value)
    threshold = variant.plan.tasks[goal].options.threshold
    if isinstance(threshold, Sensitivity) and sensitivity.interval.high < threshold.share:
        yield (
            f"The threshold of {goal} has a sensitivity of {percentage} on the test rows, "
            f"clearly less than {100 * threshold.share:g}%."
        )
    if (
        task.thresholds is None
        and scores["auroc"].interval.low > CHANCE_AUROC
        and scores["specificity"].value - sensitivity.value > MAX_SENSITIVITY_DEFICIT
    ):
        yield (
            f'{variant.name} finds only {percentage} of the rows where {goal} is "{task.classes[task.positive]}". '
            "To find more, at the cost of false positives, give the task threshold = sensitivity(0.9)."
        )


def _describe_label_shift(variant: ScoredVariant) -> Iterator[str]:
    """Name the goals of `variant` that clearly beat the training rows' constant, and lose to that of the test rows."""
    for goal in variant.goals:
        task = variant.result.tasks[goal]
        if not variant.scores[goal]["skill"].interval.low > 0:
            continue
        metric = "log_loss" if task.classes else "rmse"
        constant_task = replace(task, sequences=None, predicted=compute_test_constant(task), thresholds=None)
        constant_loss = score_task(constant_task, variant.jackknife, metrics=[metric])[metric].value
        model_loss = variant.scores[goal][metric].value
        if constant_loss < model_loss:
            constant = "class frequencies" if task.classes else "mean"
            yield (
                f"The test rows differ from the training rows in {goal}. Always predicting their own {constant} "
                f"gives {formatting.format_named_score(constant_loss, metric)}, "
                f"which is better than the {formatting.format_number(model_loss, metric)} of {variant.name}."
            )


def _describe_shrinkage(findings: Findings) -> Iterator[str]:
    names_by_goal = defaultdict(list)
    for name, variant in findings.results.variants.items():
        goals = (goal for model in variant.models for goal, factor in model.shrinkage_factors.items() if factor < 1)
        for goal in dict.fromkeys(goals):
            names_by_goal[goal].append(name)
    for goal, names in names_by_goal.items():
        yield (
            f"In some folds of {format_names(names)}, the few groups showed no clear gain over the constant baseline, "
            f"so {goal} was shrunk toward the baseline. To turn that off, write net = auto(shrink = false)."
        )


def _describe_stalled_gates(findings: Findings) -> Iterator[str]:
    gates = (gate for summaries in findings.constraints.values() for gate in summaries)
    tasks = dict.fromkeys(gate.task for gate in gates if gate.acceptance_rate < MIN_ACCEPTANCE_RATE)
    if tasks:
        yield (
            f"A gate on {format_names(tasks)} accepted under {MIN_ACCEPTANCE_RATE:.0%} of the steps: "
            "that is nearly frozen."
        )
