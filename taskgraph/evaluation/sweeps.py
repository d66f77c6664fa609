"""The results of sweeps, and the selection of a setting by validation loss."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from taskgraph.evaluation.confounds import list_changed_options
from taskgraph.evaluation.families import find_shared_goals, get_primary_metric
from taskgraph.graph.plan import Plan, Setting, format_setting
from taskgraph.metrics import TINY
from taskgraph.storage.results import Results, VariantResult

DIFFERENT_VALIDATION = "its settings are validated on different rows or labels"
DIFFERENT_OBJECTIVES = "its settings aim at different scores, and the validation loss is only one of them"
# The options whose values cannot be selected by validation loss, each with the reason that the report gives.
UNSELECTABLE_OPTIONS = {
    "labelled": "it is a learning curve, which shows what more labels are worth",
    "seeds": "seeds repeat a model, and do not change it",
    "members": "validation losses are those of single members",
    **dict.fromkeys(("label", "classes"), DIFFERENT_VALIDATION),
    **dict.fromkeys(("loss", "balance", "best", "positive", "threshold", "interval"), DIFFERENT_OBJECTIVES),
}


@dataclass(frozen=True)
class SweepChoice:
    """The outcome of selecting among a sweep's settings."""

    best: VariantResult  # by the mean validation loss of all the models: the one to use from now on
    selection_counts: Counter[str]  # how many seeds and folds chose each variant
    procedure: VariantResult  # each test row, as predicted by the variant that its own seed and fold chose


@dataclass(frozen=True)
class SweepResult:
    """The variants of one sweep, and the choice among them if one can be made."""

    name: str
    plans: Sequence[Plan]  # including those that failed
    variants: Sequence[VariantResult]  # those that finished
    choice: SweepChoice | None
    no_choice_reason: str

    @property
    def constrained_tasks(self) -> list[str]:
        """The tasks whose ε is swept."""
        task_maps = [variant.plan.tasks for variant in self.variants]
        shared_names = (name for name in task_maps[0] if all(name in tasks for tasks in task_maps))
        return [name for name in shared_names if len({tasks[name].options.epsilon for tasks in task_maps}) > 1]


def get_sweep_point(plan: Plan) -> Setting:
    """Return the (option, value) pairs that a sweep sets in `plan`, if any."""
    return plan.sweep.values if plan.sweep else ()


def format_sweep_setting(plan: Plan) -> str:
    """Format the sweep point of `plan` as in a spec."""
    return format_setting(get_sweep_point(plan))


def find_sweeps(results: Results) -> Iterator[SweepResult]:
    """Yield each sweep in `results` of which at least two settings were run, and at least one finished."""
    plans_by_sweep = defaultdict(list)
    for name, plan in results.spec.plans.items():
        if plan.sweep and (name in results.variants or name in results.failed):
            plans_by_sweep[plan.sweep.family].append(plan)
    for name, plans in plans_by_sweep.items():
        variants = [results.variants[plan.name] for plan in plans if plan.name in results.variants]
        if variants and len(plans) > 1:
            no_choice_reason = next(_iter_no_choice_reasons(variants), "")
            choice = None if no_choice_reason else _select_setting(name, variants)
            yield SweepResult(name, plans, variants, choice, no_choice_reason)


def compute_validation_loss(variant: VariantResult) -> float:
    """Return the geometric mean of the validation losses of `variant`, over models and goals."""
    return float(np.exp(_compute_log_validation_losses(variant).mean()))


def _compute_log_validation_losses(variant: VariantResult) -> np.ndarray:
    """Return each model's mean logarithm of its goals' losses, so that goals in different units count equally."""
    return np.log(np.maximum([list(model.validation.values()) for model in variant.models], TINY)).mean(1)


def _select_setting(sweep_name: str, variants: Sequence[VariantResult]) -> SweepChoice:
    """Select among `variants` separately in each seed and fold, since one's validation rows are another's test rows."""
    first = variants[0]
    losses = np.stack([_compute_log_validation_losses(variant) for variant in variants])  # (variant, model)
    model_indices = defaultdict(list)
    for index, model in enumerate(first.models):
        model_indices[model.fold, model.seed].append(index)
    fold_rows = {fold: np.flatnonzero(first.folds == fold) for fold in {fold for fold, _ in model_indices}}
    tasks = {goal: first.tasks[goal].copy_without_predictions() for goal in first.plan.goals}
    selection_counts: Counter[str] = Counter()
    for (fold, seed), indices in model_indices.items():
        selected = variants[int(losses[:, indices].mean(1).argmin())]
        selection_counts[selected.plan.name] += 1
        for goal, task in tasks.items():
            for key, values in task.by_seed.items():
                values[seed, fold_rows[fold]] = selected.tasks[goal].by_seed[key][seed, fold_rows[fold]]
    plan = replace(first.plan, name=f"{sweep_name} (chosen)", sweep=None)
    procedure = replace(first, plan=plan, tasks=tasks, models=[])
    return SweepChoice(variants[int(losses.mean(1).argmin())], selection_counts, procedure)


def _iter_no_choice_reasons(variants: Sequence[VariantResult]) -> Iterator[str]:
    """Yield the reasons why validation loss cannot select among `variants`."""
    first, *others = variants
    if not others:
        yield "only one of its settings finished"
    for other in others:
        for option in _iter_changed_options(first.plan, other.plan):
            if option in UNSELECTABLE_OPTIONS:
                yield UNSELECTABLE_OPTIONS[option]
        if not _has_same_validation(first, other):
            yield DIFFERENT_VALIDATION
    if not all(np.isfinite(_compute_log_validation_losses(variant)).all() for variant in variants):
        yield "a model has no validation loss"


def _iter_changed_options(first: Plan, second: Plan) -> Iterator[str]:
    """Yield the goal and training options that differ between `first` and `second`, and `labelled` for any task.

    The other options of an intermediate task do not change what a goal's validation loss measures.
    """
    for name, task in first.tasks.items():
        options = list_changed_options(task.options, second.tasks.get(name, task).options)
        yield from (option for option in options if name in first.goals or option == "labelled")
    yield from (option for option in list_changed_options(first.train, second.train) if option != "best")
    if get_primary_metric(first) != get_primary_metric(second):
        yield "best"


def _has_same_validation(first: VariantResult, second: VariantResult) -> bool:
    return (
        first.plan.data.file == second.plan.data.file
        and first.plan.data.columns == second.plan.data.columns
        and not list_changed_options(first.plan.data.options, second.plan.data.options)
        and np.array_equal(first.groups, second.groups)
        and np.array_equal(first.folds, second.folds)
        and find_shared_goals(first, second) == first.plan.goals == second.plan.goals
    )
