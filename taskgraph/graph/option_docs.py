"""Derives documentation from the option models, for the printed plan, the reference and the language server."""

import inspect
from typing import Any, get_origin

from pydantic.fields import FieldInfo

from taskgraph.graph.options.data_options import NO_GROUP, DataOptions
from taskgraph.graph.options.option_model import (
    Choice,
    ChoiceValidator,
    Options,
    OrAuto,
    OrNone,
    format_spec_value,
    iter_nested_types,
    list_literal_words,
)
from taskgraph.graph.options.read_options import ReadOptions

# The calls that may wrap a feed, with their descriptions.
FEEDS = {
    "hidden": "The layer before a task's output.",
    "hard": "A task's most probable class; gradients pass straight through.",
    "detach": "A task's prediction, with no gradient.",
    "truth": "In training, a task's label where there is one; otherwise its prediction.",
    "oof": "In training, a task's out-of-fold prediction; otherwise its prediction.",
    "at": "`at(task, node)`: the features of a node at the row that a pointer task picks.",
    "each": "Late fusion: a network for each feed learns the label alone, and the task learns from their predictions.",
}
COLUMN_OPTIONS = ("column", "id", "group", "weights", "by", "per", "order", "label", "on", "key")  # they name columns
_BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_TEXT_DESCRIPTIONS = dict.fromkeys(COLUMN_OPTIONS, "column") | {"goal": "task", "classes": "cut points"}


def format_option_value(model: type[Options], name: str, value: Any) -> str:
    """Format `value` of the option `name` of `model` as spec text, with all nested defaults."""
    if isinstance(value, Choice):
        return format_choice_with_defaults(value)
    field = model.model_fields[name]
    if value is None:
        return _format_unset_value(name, field)
    if (name == "group" and value == NO_GROUP) or (value == () and OrNone in field.metadata):
        return "none"
    if name in ("per", "pooling", "order") and len(value) == 1:
        value = value[0]
    return format_spec_value(value, bare=name == "goal" or bool(list_literal_words(field.annotation)))


def format_choice_with_defaults(choice: Choice) -> str:
    """Format `choice` as spec text, including the arguments that have their default values."""
    overrides_str = type(choice).__str__ is not Choice.__str__
    return str(choice) if overrides_str else choice.to_spec(include_defaults=True)


def format_default(model: type[Options], name: str) -> str:
    """Format the default of the option `name` of `model`."""
    field = model.model_fields[name]
    if field.is_required():
        return "required"
    if name in ("label", "goal"):  # their defaults depend on the rest of the spec
        return "auto"
    return format_option_value(model, name, field.get_default(call_default_factory=True))


def list_choices(field: FieldInfo) -> list[type[Choice]]:
    """List the `Choice` classes that `field` accepts."""
    if validator := _find_choice_validator(field):
        return list(validator.choices)
    return [
        member
        for member in iter_nested_types(field.annotation)
        if inspect.isclass(member) and issubclass(member, Choice) and hasattr(member, "kind")
    ]


def list_keywords(field: FieldInfo) -> list[str]:
    """List the bare words that `field` accepts, other than the names of its choices."""
    keywords = list_literal_words(field.annotation)
    validator = _find_choice_validator(field)
    if validator and validator.none:
        keywords.append(validator.none)
    if bool in iter_nested_types(field.annotation):
        keywords += ["true", "false"]
    if OrAuto in field.metadata:
        keywords.append("auto")
    if OrNone in field.metadata:
        keywords.append("none")
    if field is DataOptions.model_fields["group"]:
        keywords += ["auto", "none"]
    if any(getattr(constraint, "allow_inf_nan", False) for constraint in field.metadata):
        keywords.append("inf")
    return keywords


def describe_accepted_values(name: str, field: FieldInfo) -> str:
    """Describe in Markdown the values that `field`, the option `name`, accepts."""
    types = list(iter_nested_types(field.annotation))
    descriptions = []
    if int in types or float in types:
        noun = "integer" if int in types else "number"
        descriptions.append(f"{noun} {_format_bounds(field)}".strip())
    elif str in types:
        descriptions.append(_TEXT_DESCRIPTIONS.get(name, "text"))
    descriptions += [f"`{choice.kind}`" for choice in list_choices(field)]
    descriptions += [f"`{format_spec_value(word, bare=True)}`" for word in list_keywords(field)]
    suffix = ", or a list" if any(get_origin(member) is tuple for member in types) else ""
    return ", ".join(descriptions) + suffix


def get_description(field: FieldInfo) -> str:
    """Return the description of `field`, or "" if it is required: its `description` is then an error's hint."""
    return "" if field.is_required() else field.description or ""


def format_signature(choice: type[Choice]) -> str:
    """Format the parameters of `choice`, as in `mlp(widths..., dropout = ...)`."""
    parameters = list(choice.positional)
    if choice.variadic:
        parameters.append(f"{choice.variadic}...")
    parameters += [f"{name} = ..." for name in choice.model_fields if name not in (*choice.positional, choice.variadic)]
    return f"{choice.kind}({', '.join(parameters)})" if parameters else choice.kind


def describe_choice(choice: type[Choice]) -> str:
    """Return the docstring of `choice` on one line."""
    return " ".join((choice.__doc__ or "").split())


def _format_bounds(field: FieldInfo) -> str:
    """Format the numeric constraints of `field`, as in `> 0 and ≤ 1`."""
    constraints = list(field.metadata)
    for member in iter_nested_types(field.annotation):
        if isinstance(member, FieldInfo):
            constraints += member.metadata
    return " and ".join(
        f"{symbol} {getattr(constraint, key):,g}"
        for constraint in constraints
        for key, symbol in _BOUND_SYMBOLS.items()
        if hasattr(constraint, key)
    )


def _find_choice_validator(field: FieldInfo) -> ChoiceValidator | None:
    functions = (getattr(item, "func", None) for item in field.metadata)
    return next((function for function in functions if isinstance(function, ChoiceValidator)), None)


def _format_unset_value(name: str, field: FieldInfo) -> str:
    """Return `auto` if the data decides the option `name` when it is unset, and otherwise `none`."""
    return "auto" if "auto" in list_keywords(field) or name in (*ReadOptions.model_fields, "classes") else "none"
