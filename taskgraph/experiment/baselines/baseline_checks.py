"""Checks, before any training, that baselines can be fitted for a variant."""

from taskgraph.diagnostics import make_error
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.levels import is_pointer


def check_baselines(data: VariantData) -> None:
    """Raise a `SpecError` if the variant in `data` has no test rows, or has a goal that is a pointer."""
    plan = data.plan
    if not any(len(fold.test) for fold in data.dataset.folds):
        raise make_error(
            "`--baselines` compares scores on test rows, and there are none",
            plan.data.options.get_span("split"),
            "choose another `split`, or leave the flag out",
        )
    for goal in plan.goals:
        if is_pointer(plan.tasks[goal]):
            raise make_error(
                f"the goal `{goal}` picks another row, which the models of `--baselines` cannot do",
                plan.tasks[goal].options.get_span("loss"),
                "leave the flag out, or name other goals: train { goal = name }",
            )
