"""Expands the `choose` calls of a variant into candidates: one draft for each combination of their values."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product

from taskgraph.diagnostics import DiagnosticCollector, Span, make_error, make_limit_error
from taskgraph.graph.draft import Draft, DraftEntry
from taskgraph.graph.plan import Plan, Setting
from taskgraph.graph.plan_summary import summarize_plan
from taskgraph.graph.variants import SizeBudget
from taskgraph.syntax import tree

MAX_CANDIDATES = 100  # in one variant
MAX_TOTAL_CANDIDATES = 2000  # over all variants; one with no `choose` counts as one
MAX_PRINTED_COUNT = 10**9  # a product of many `choose`s may have thousands of digits

_SAME_ROWS_REASON = "candidates must be validated on the same rows"
_SAME_LABELS_REASON = "candidates must be validated on the same labels"
_SAME_METRIC_REASON = "it changes which metric is optimized, and candidates are compared by their loss"
_SAME_GRAPH_REASON = "candidates must have the same nodes, feeds and stages"
# The options that `choose` cannot vary, each with the reason.
_UNSUPPORTED_OPTIONS = {
    **dict.fromkeys(("label", "classes", "labelled", "goal", "per"), _SAME_LABELS_REASON),
    **dict.fromkeys(("balance", "best", "positive", "threshold", "interval", "clip"), _SAME_METRIC_REASON),
    "seeds": "seeds repeat a model, and do not change it",
    "members": "validation losses are those of single members",
}


@dataclass(frozen=True)
class _Slot:
    """An option's value, or one source of an input, that contains a `choose`. Several nodes may share it."""

    owner: str  # the name of the node, stage or setting
    option: str  # empty for a source
    value: tree.Value


def check_expanded_size(drafts: Iterable[Draft]) -> None:
    """Raise `LimitError` if the candidates of `drafts` are too many or too large, before any of them is built."""
    budget = SizeBudget()
    total_count = 0
    for draft in drafts:
        slots: list[_Slot] = []
        candidate_count = 1
        with DiagnosticCollector().catch_errors():  # `expand_candidates` reports an invalid `choose`, with its variant
            slots = _find_slots(draft)
            candidate_count = _count_candidates(slots)
        total_count += candidate_count
        if total_count > MAX_TOTAL_CANDIDATES:
            message = f"the variants together have more candidates than the limit of {MAX_TOTAL_CANDIDATES:,}"
            hint = "`choose` multiplies every variant that it applies to: use fewer values"
            raise make_limit_error(message, slots[-1].value.span if slots else None, hint)
        for entry in _list_entries(draft):
            defaults = draft.get_options(entry.kind) if entry.kind in ("task", "layer") else {}
            options = (defaults | entry.options).values()
            values = [*(entry.values or ()), *(option.value for option in options)]
            mean_entry_size = 1 + sum(map(_compute_mean_size, values))
            budget.consume(math.ceil(candidate_count * mean_entry_size), entry.span)


def expand_candidates(draft: Draft) -> list[tuple[Setting, Draft]]:
    """Return the setting and the draft of each candidate of `draft`, each with its own diagnostics.

    A draft with no `choose` is its own only candidate, with an empty setting.
    """
    slots = _find_slots(draft)
    if not slots:
        return [((), draft)]
    _count_candidates(slots)  # only for its check of the limit
    names = _name_slots(slots)
    candidates = []
    for values in product(*(_iter_alternatives(slot.value) for slot in slots)):
        setting = tuple(zip(names, map(tree.format_value, values), strict=True))
        substitutions = {slot.value.span: value for slot, value in zip(slots, values, strict=True)}
        candidates.append((setting, _substitute_draft(draft, substitutions)))
    return candidates


def merge_candidates(candidates: Sequence[Plan]) -> Plan:
    """Merge the `candidates` of one variant into one plan.

    Equivalent candidates count once, and their settings omit a `choose` that has the same value in all.
    """
    plans_by_summary: dict[str, Plan] = {}
    for plan in candidates:
        plans_by_summary.setdefault(repr(summarize_plan(plan)) if plan.setting else "", plan)
    plans = list(plans_by_summary.values())
    is_varying = [len(set(values)) > 1 for values in zip(*(plan.setting for plan in plans), strict=True)]
    plans = [replace(plan, setting=tuple(compress(plan.setting, is_varying))) for plan in plans]
    member_counts = {plan.train.members for plan in plans}  # they differ if only some candidates have an encoder
    # None is resolved from the data, to 1 or to the default, so it sorts between those two.
    min_member_count = min(member_counts, key=lambda count: count or 2)
    train = plans[0].train.model_copy(update={"members": min_member_count})
    return replace(plans[0], train=train, setting=(), candidates=tuple(plans) if len(plans) > 1 else ())


def explain_unsupported_choose(kind: str, option: str) -> str:
    """Return why `choose` cannot vary `option` of a `kind` statement, or an empty string if it can.

    An empty `option` stands for the statement's values.
    """
    if kind in ("data", "join", "column"):
        return _SAME_ROWS_REASON
    if not option and kind != "input":
        return _SAME_GRAPH_REASON
    return _UNSUPPORTED_OPTIONS.get(option, "")


def _list_entries(draft: Draft) -> list[DraftEntry]:
    sections = (draft.settings, draft.joins, draft.columns, draft.nodes, draft.stages)
    return [entry for entries in sections for entry in entries.values()]


def _find_slots(draft: Draft) -> list[_Slot]:
    """Return the distinct slots of `draft`, in the order of the source text."""
    # Reversed, so that the first owner of a shared value is kept.
    slots = {slot.value.span: slot for slot in reversed(list(_iter_slots(draft)))}
    return sorted(slots.values(), key=lambda slot: (slot.value.span.source.name, slot.value.span.start))


def _name_slots(slots: Sequence[_Slot]) -> list[str]:
    """Name each of `slots` by its option, or by `owner.option` if that is ambiguous. A source is named by its owner."""
    options = [slot.option for slot in slots]
    names = []
    for slot in slots:
        if not slot.option:
            names.append(slot.owner)
        elif options.count(slot.option) == 1:
            names.append(slot.option)
        else:
            names.append(f"{slot.owner}.{slot.option}")
    return names


def _count_candidates(slots: Sequence[_Slot]) -> int:
    """Return the number of combinations of `slots`. Raise `LimitError` if it exceeds `MAX_CANDIDATES`."""
    count = math.prod(_count_alternatives(slot.value) for slot in slots)
    if count > MAX_CANDIDATES:
        printed_count = f"{count:,}" if count <= MAX_PRINTED_COUNT else f"more than {MAX_PRINTED_COUNT:,}"
        message = f"`choose` makes {printed_count} candidates, over the limit of {MAX_CANDIDATES}"
        raise make_limit_error(message, slots[-1].value.span, "several in one variant multiply: use fewer values")
    return count


def _compute_mean_size(value: tree.Value) -> float:
    """Return the number of names and values in `value`, with each `choose` counted as the mean of its items."""
    sizes = [_compute_mean_size(child) for child in _list_children(value)]
    return sum(sizes) / len(sizes) if sizes and _is_choose(value) else 1 + sum(sizes)


def _iter_slots(draft: Draft) -> Iterator[_Slot]:
    """Yield each value of `draft` that contains a `choose`. Raise `SpecError` if any is unsupported there."""
    diagnostics = DiagnosticCollector()
    choose_calls: dict[int, tree.Value | None] = {}  # cached by the id of a value: many nodes may share a long one
    for entry in _list_entries(draft):
        owner = f"defaults.{entry.name}" if entry.kind == "defaults" else entry.name
        named_values = [("", value) for value in entry.values or ()]
        named_values += [(name, option.value) for name, option in entry.options.items()]
        for option_name, value in named_values:
            if id(value) not in choose_calls:
                choose_calls[id(value)] = next(filter(_is_choose, tree.walk([value])), None)
            call = choose_calls[id(value)]
            if call is None:
                continue
            if reason := explain_unsupported_choose(entry.kind, option_name):
                values_description = "the tasks of a stage" if entry.kind == "stage" else "feeds"
                target = f"`{option_name}`" if option_name else values_description
                hint = f"{reason}; to compare these, use `sweep` in a variant"
                diagnostics.add_error(f"`choose` cannot pick {target}", call.span, hint)
            yield _Slot(owner, option_name, value)
    diagnostics.raise_errors()


def _is_choose(value: tree.Value) -> bool:
    return isinstance(value, tree.Call) and value.name.text == "choose"


def _list_children(value: tree.Value) -> list[tree.Value]:
    """List the items of `value`, then the values of its options."""
    if isinstance(value, tree.Atom):
        return []
    options = value.options if isinstance(value, tree.Call) else ()
    return [*value.items, *(option.value for option in options)]


def _count_alternatives(value: tree.Value) -> int:
    """Count the values that `_iter_alternatives` yields for `value`. Raise `SpecError` for a malformed `choose`."""
    if not _is_choose(value):
        return math.prod(map(_count_alternatives, _list_children(value)))
    assert isinstance(value, tree.Call)
    has_duplicates = len(set(map(tree.format_value, value.items))) < len(value.items)
    if value.options or not value.items or has_duplicates:
        raise make_error("`choose` takes a list of different values", value.span, "write choose(0, 0.1, 0.3)")
    return sum(map(_count_alternatives, value.items))


def _iter_alternatives(value: tree.Value) -> Iterator[tree.Value]:
    """Yield every expansion of `value`. A nested `choose` multiplies only the alternative that contains it."""
    if isinstance(value, tree.Atom):
        yield value
    elif _is_choose(value):
        for item in value.items:
            yield from _iter_alternatives(item)
    else:
        item_count = len(value.items)
        for children in product(*map(_iter_alternatives, _list_children(value))):
            alternative = replace(value, items=children[:item_count])
            if isinstance(alternative, tree.Call):
                pairs = zip(alternative.options, children[item_count:], strict=True)
                alternative = replace(
                    alternative, options=tuple(replace(option, value=child) for option, child in pairs)
                )
            yield alternative


def _substitute_draft(draft: Draft, substitutions: Mapping[Span, tree.Value]) -> Draft:
    """Return a copy of `draft` with no diagnostics, in which `substitutions` replace the values at their spans."""

    def substitute_entry(entry: DraftEntry) -> DraftEntry:
        values = entry.values and tuple(substitutions.get(value.span, value) for value in entry.values)
        options = {
            name: replace(option, value=substitutions.get(option.value.span, option.value))
            for name, option in entry.options.items()
        }
        return replace(entry, values=values, options=options)

    candidate = copy.copy(draft)
    candidate.nodes = {name: substitute_entry(entry) for name, entry in draft.nodes.items()}
    candidate.stages = {name: substitute_entry(entry) for name, entry in draft.stages.items()}
    candidate.settings = {name: substitute_entry(entry) for name, entry in draft.settings.items()}
    candidate.diagnostics = DiagnosticCollector()
    return candidate
