"""Every statistic of a run, from which the report makes its sentences, tables and charts."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from taskgraph.evaluation.choices import CandidateResult, iter_candidate_results
from taskgraph.evaluation.class_scores import ClassScores, score_classes
from taskgraph.evaluation.comparisons import (
    BETTER,
    Comparison,
    apply_holm_correction,
    compare_interventions,
    compare_variants,
    compare_with_baselines,
    format_goal_name,
)
from taskgraph.evaluation.confounds import find_confounds, is_flat
from taskgraph.evaluation.error_analysis import ErrorAnalysis, analyze_errors
from taskgraph.evaluation.families import Family, ScoredVariant, group_into_families, has_same_rows, is_simulated
from taskgraph.evaluation.subgroups import Subgroup, find_gaps, find_subgroups
from taskgraph.evaluation.sweeps import SweepResult, find_sweeps
from taskgraph.evaluation.training_summary import summarize_constraints, summarize_curves
from taskgraph.graph.ablations import find_dropped_tasks
from taskgraph.graph.plan import Plan
from taskgraph.storage.results import Results, TaskResult, VariantResult

MAX_ANALYZED_TASKS = 12  # with more tasks, only the goals get an error analysis


class Findings:
    """The scores, comparisons and diagnostics of `results`. Dictionaries are keyed by variant name unless noted."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.is_simulated = any(is_simulated(variant.table) for variant in results.variants.values())
        self.display_names = dict(ChainMap(*(dict(plan.display_names) for plan in results.spec.plans.values())))
        self.sweeps = list(find_sweeps(results))

        self.families = group_into_families(self._iter_variants())
        self.scored_variants = {variant.name: variant for family in self.families for variant in family.variants}
        self.family_by_variant = {variant.name: family for family in self.families for variant in family.variants}

        self.comparisons = compare_variants(self.families)
        self.primary_comparisons = {
            comparison.subject: comparison for comparison in self.comparisons if comparison.is_primary
        }
        self.baseline_comparisons = compare_with_baselines(self.families)
        self.variants_above_baseline = {
            comparison.subject for comparison in self.baseline_comparisons if comparison.verdict == BETTER
        }
        self.interventions = compare_interventions(self.families)
        self.subgroups = find_subgroups(self.families)
        self.gaps = find_gaps(self.families)

        self.constraints = {name: summarize_constraints(variant) for name, variant in results.variants.items()}
        self.curves = {name: summarize_curves(variant) for name, variant in results.variants.items()}
        self.candidates = self._collect_candidates()
        self.error_analyses = {variant.plan.name: self._analyze_tasks(variant) for variant in results.with_baselines}
        self.class_scores = self._score_classes()  # by variant and task

    @cached_property
    def ablations(self) -> dict[tuple[str, ...], Comparison]:
        """The first variant minus each variant that only drops tasks from it, keyed by those tasks, fewest first."""
        if not self.families:
            return {}
        family = self.families[0]
        ablations = {}
        for plan in _list_trained_alternatives(family):
            dropped_tasks = () if plan.sweep else find_dropped_tasks(family.reference.plan, plan)
            if dropped_tasks:
                ablations[dropped_tasks] = self.primary_comparisons[plan.name].swap_sides()
        return dict(sorted(ablations.items(), key=lambda item: len(item[0])))

    def get_display_name(self, name: str) -> str:
        """Return the display name of the node, variant or `by` column `name`."""
        return self.display_names.get(name, name)

    def quote_display_name(self, name: str) -> str:
        """Return the display name of `name` for use in a sentence: in quotes if it has several words."""
        display_name = self.display_names.get(name, "")
        return f"“{display_name}”" if " " in display_name else display_name or name

    def is_at_baseline(self, variant_name: str, tasks: Iterable[str]) -> bool:
        """Return whether none of the `tasks` of `variant_name` clearly beats the constant baseline.

        Any gain from those tasks is then not due to their labels.
        """
        scores = self.scored_variants[variant_name].scores
        return all(scores[task]["skill"].interval.low <= 0 for task in tasks)

    def compare_with_flat(self, family: Family) -> tuple[Comparison, list[str]] | None:
        """Compare the reference of `family` with the flat variant that has the fewest confounds, and list those.

        Return None if the reference is flat, or if no other variant is.
        """
        hierarchy = family.reference.plan
        if is_flat(hierarchy):
            return None
        confounds = {
            plan.name: find_confounds(hierarchy, plan) for plan in _list_trained_alternatives(family) if is_flat(plan)
        }
        if not confounds:
            return None
        closest = min(confounds, key=lambda name: len(confounds[name]))
        return self.primary_comparisons[closest].swap_sides(), confounds[closest]

    def get_recommended_variant(self, sweep: SweepResult) -> VariantResult | None:
        """Return the variant of `sweep` that validation chose, unless all tested ones fail to beat the baseline."""
        tested_names = {variant.name for variant in self.get_sweep_variants(sweep)}
        if not sweep.choice or (tested_names and tested_names.isdisjoint(self.variants_above_baseline)):
            return None
        return sweep.choice.best

    def get_sweep_subgroups(self, sweep: SweepResult) -> dict[tuple[str, str], dict[str, Subgroup]]:
        """Return the subgroups of the variants of `sweep`, by (column, category) and then by variant name."""
        names = {variant.plan.name for variant in sweep.variants}
        subgroups: dict[tuple[str, str], dict[str, Subgroup]] = defaultdict(dict)
        for subgroup in self.subgroups:
            if subgroup.variant.name in names:
                subgroups[subgroup.column, subgroup.category][subgroup.variant.name] = subgroup
        return subgroups

    def get_sweep_metric(self, sweep: SweepResult) -> str:
        """Return the primary metric of the variants of `sweep`, or "skill" if they have different ones."""
        metrics = {self.family_by_variant[variant.name].metric for variant in self.get_sweep_variants(sweep)}
        return metrics.pop() if len(metrics) == 1 else "skill"

    def get_sweep_variants(self, sweep: SweepResult) -> list[ScoredVariant]:
        """Return the variants of `sweep` that have test rows."""
        names = (variant.plan.name for variant in sweep.variants)
        return [self.scored_variants[name] for name in names if name in self.scored_variants]

    def compare_sweep_endpoints(self, sweep: SweepResult) -> list[Comparison]:
        """Compare the last variant of `sweep` with its first, in each subgroup."""
        first_name = sweep.variants[0].plan.name
        last_name = sweep.variants[-1].plan.name
        comparisons = []
        for (column, category), subgroups in self.get_sweep_subgroups(sweep).items():
            first = subgroups.get(first_name)
            last = subgroups.get(last_name)
            if first and last and first is not last and _are_paired(first, last):
                names = f"{column} = {category}", first_name
                scores = last.mean_scores, first.mean_scores
                goal = format_goal_name(last.variant.goals)
                metric = self.get_sweep_metric(sweep)
                comparisons.append(Comparison.from_scores(last.variant, names, scores, goal, metric))
        return apply_holm_correction(comparisons)

    def explain_separate_family(self, family: Family) -> str:
        """Return a phrase, such as "other test rows", for what keeps `family` from pairing with the first family."""
        first = self.families[0].reference.result
        second = family.reference.result
        reasons = [] if has_same_rows(first, second) else ["test rows"]
        if set(first.plan.goals).isdisjoint(second.plan.goals):
            reasons.append("goals")
        if reasons:
            return "other " + " and ".join(reasons)
        if first.plan.data.options.weights != second.plan.data.options.weights:
            return "other weights"
        if any(_differ_in_positive_class(task, second.tasks.get(name, task)) for name, task in first.tasks.items()):
            return "other positive classes"
        return "other classes or labels"

    def _iter_variants(self) -> Iterator[VariantResult]:
        """Yield the variants and baseline models, with each sweep followed by its selection procedure."""
        procedures = {sweep.variants[-1].plan.name: sweep.choice.procedure for sweep in self.sweeps if sweep.choice}
        for variant in self.results.with_baselines:
            yield variant
            if variant.plan.name in procedures:
                yield procedures[variant.plan.name]

    def _collect_candidates(self) -> dict[str, list[CandidateResult]]:
        candidates = {name: list(iter_candidate_results(variant)) for name, variant in self.results.variants.items()}
        return {name: results for name, results in candidates.items() if results}

    def _analyze_tasks(self, variant: VariantResult) -> dict[str, ErrorAnalysis]:
        """Analyze the errors of the goals of `variant` and, if it is a reference with few tasks, of the others."""
        names = list(variant.plan.goals)
        is_reference = any(family.reference.result is variant for family in self.families)
        if is_reference and len(variant.tasks) <= MAX_ANALYZED_TASKS:
            names += variant.tasks
        analyses = {name: analyze_errors(variant.tasks[name]) for name in dict.fromkeys(names)}
        return {name: analysis for name, analysis in analyses.items() if analysis}

    def _score_classes(self) -> dict[tuple[str, str], list[ClassScores]]:
        class_scores = {
            (name, task): score_classes(variant.result.tasks[task], variant.jackknife)
            for name, variant in self.scored_variants.items()
            for task, analysis in self.error_analyses.get(name, {}).items()
            if analysis.classes
        }
        return {key: scores for key, scores in class_scores.items() if scores}


def _list_trained_alternatives(family: Family) -> list[Plan]:
    """Return the plans of the variants of `family`, except its reference, baseline models and selection procedures."""
    return [variant.plan for variant in family.variants[1:] if variant.result.models]


def _are_paired(first: Subgroup, second: Subgroup) -> bool:
    return first.family is second.family and first.variant.goals == second.variant.goals


def _differ_in_positive_class(first: TaskResult, second: TaskResult) -> bool:
    return first.positive != second.positive and np.array_equal(first.targets, second.targets, equal_nan=True)
