"""Limits on the products of a spec's options, each of which may be within its own limit."""

from collections.abc import Iterable

from taskgraph.diagnostics import make_limit_error
from taskgraph.graph.encoder_inputs import DEFAULT_MEMBER_COUNT
from taskgraph.graph.options.column_options import Combine, Labels, Recode
from taskgraph.graph.options.data_options import Folds, Forward
from taskgraph.graph.plan import DerivedColumn, Plan, normalize_name

MAX_MODEL_COUNT = 100_000  # 4,000 times a default run
MAX_DERIVED_CHARACTERS = 50_000  # in one row, over all the columns that `column` statements create
ASSUMED_VALUE_LENGTH = 10  # characters in a value of the table, which has not been read yet


def count_declared_folds(plan: Plan) -> int:
    """Return the number of folds that `plan` declares, or 1 if only its table can tell."""
    split = plan.data.options.split
    return split.k if isinstance(split, Forward) or (isinstance(split, Folds) and not split.column) else 1


def check_model_count(fold_counts: Iterable[tuple[Plan, int]]) -> None:
    """Raise `LimitError` if the variants, each paired with its number of folds, need too many models in total."""
    model_count = 0
    for variant_count, (plan, fold_count) in enumerate(fold_counts, 1):
        candidate_count = len(plan.alternatives)
        member_count = plan.train.members or DEFAULT_MEMBER_COUNT
        model_count += candidate_count * fold_count * plan.train.seeds * member_count
        if model_count > MAX_MODEL_COUNT:
            subject = "the spec needs" if variant_count == 1 else f"the first {variant_count:,} variants need"
            message = f"{subject} {model_count:,} models, over the limit of {MAX_MODEL_COUNT:,}"
            factors = f"{candidate_count} * {fold_count} * {plan.train.seeds} * {member_count}"
            hint = f"use fewer: in `{plan.name}`, candidates * folds * seeds * members is {factors}"
            raise make_limit_error(message, plan.train.get_span("seeds"), hint)


def check_derived_size(columns: Iterable[DerivedColumn]) -> None:
    """Raise `LimitError` if `columns`, in topological order, would add too much text to each row.

    Nested `combine` steps multiply the length of a value, so a short spec could otherwise fill the memory.
    """
    value_lengths: dict[str, int] = {}
    total_length = 0
    for column in columns:
        function = column.function
        if isinstance(function, Labels):
            continue
        length = sum(value_lengths.get(normalize_name(source), ASSUMED_VALUE_LENGTH) for source in function.sources)
        if isinstance(function, Combine):
            length += len(function.separator) * (len(function.sources) - 1)
        elif isinstance(function, Recode):
            length = max(length, len(function.others or ""), *(len(pair[-1]) for pair in function.pairs))
        value_lengths[normalize_name(column.name)] = length
        total_length += length
        if total_length > MAX_DERIVED_CHARACTERS:
            message = (
                f"the columns up to `{column.name}` add about {total_length:,} characters to each row, "
                f"over the limit of {MAX_DERIVED_CHARACTERS:,}"
            )
            raise make_limit_error(message, column.span, "nest fewer `combine` steps, or use shorter values")
