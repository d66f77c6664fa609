"""Nets, losses and sources that users register by name. A spec or a run directory holds the name, never the code."""

import inspect
import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

from pydantic import ValidationError, WrapValidator

from taskgraph.diagnostics import make_error
from taskgraph.graph.options.option_model import Choice, check_unique_options, format_spec_value
from taskgraph.graph.options.source_options import SOURCES, InputSource
from taskgraph.losses import LOSSES, Loss
from taskgraph.losses.custom_loss import CustomLoss
from taskgraph.syntax import tree

Kind = Literal["net", "loss", "source"]
ENTRY_POINT_GROUP = "taskgraph.plugins"

REGISTERED: dict[tuple[Kind, str], Callable[..., Any]] = {}


def find_registered(kind: Kind, name: str) -> Callable[..., Any] | None:
    """Return the function registered as the `kind` `name`, or None. Load the installed plugins if it is missing."""
    if (kind, name) not in REGISTERED:
        _load_plugins()
    return REGISTERED.get((kind, name))


def require_registered(kind: Kind, name: str) -> Callable[..., Any]:
    """Return the function registered as the `kind` `name`. Raise `SpecError` if there is none."""
    function = find_registered(kind, name)
    if function is None:
        hint = f'call taskgraph.register_{kind}("{name}", ...) first, or install the package that adds it'
        raise make_error(f"the {kind} `{name}` is not registered", hint=hint)
    return function


def get_loss(name: str) -> Loss:
    """Return the built-in loss called `name`, or else a loss that calls the function registered under `name`."""
    return LOSSES.get(name) or CustomLoss(name, partial(require_registered, "loss", name))


def call_registered(kind: Kind, name: str, first_argument: object, arguments: str) -> Any:
    """Call the registered `kind` `name` with `first_argument`, then the JSON-encoded `arguments` from the spec."""
    values, options = json.loads(arguments)
    return require_registered(kind, name)(first_argument, *values, **options)


@cache
def list_plugin_packages() -> set[str]:
    """Return the top-level packages of the installed plugins, without importing them."""
    from importlib.metadata import entry_points

    return {plugin.module.partition(".")[0] for plugin in entry_points(group=ENTRY_POINT_GROUP)}


@cache
def _load_plugins() -> None:
    """Import every installed plugin, which registers its names. No spec or run decides what is imported."""
    from importlib.metadata import entry_points

    for plugin in entry_points(group=ENTRY_POINT_GROUP):
        plugin.load()


class _CustomChoice(Choice):
    """A call of the function that is registered under `name`."""

    name: str
    arguments: str  # JSON: a list of the positional arguments, and a dict of the named ones

    def __str__(self) -> str:
        values, options = json.loads(self.arguments)
        positional_values = [*(getattr(self, name) for name in self.positional), *values]
        arguments = [format_spec_value(value) for value in positional_values]
        arguments += [f"{name} = {format_spec_value(value)}" for name, value in options.items()]
        return f"{self.name}({', '.join(arguments)})" if arguments else self.name


class CustomNet(_CustomChoice):
    """A call of a registered net."""

    kind = "custom"


class CustomSource(_CustomChoice, InputSource):
    """A call of a registered source."""

    kind = "custom"
    positional = ("column",)


def resolve_custom_source(call: tree.Call) -> CustomSource | None:
    """Return the registered source that `call` names, or None if its name is built in or unknown."""
    name = call.name.text
    if any(source.kind == name for source in SOURCES) or not find_registered("source", name):
        return None
    column = call.items[0] if call.items else None
    if not isinstance(column, tree.Text):
        raise make_error(f"`{name}` needs a column", call.span, f'write {name}("column")')
    source = CustomSource(name=name, column=column.text, arguments=_encode_arguments("source", call, call.items[1:]))
    source._spans = {"": call.span}
    return source


def _validate_net(value: Any, validate_built_in: Callable[[Any], Any]) -> Any:
    try:
        return validate_built_in(value)
    except ValidationError:
        if isinstance(value, tree.Call) and find_registered("net", value.name.text):
            return CustomNet(name=value.name.text, arguments=_encode_arguments("net", value, value.items))
        if isinstance(value, str) and find_registered("net", value):
            _check_signature("net", value, [], {})
            return CustomNet(name=str(value), arguments=json.dumps([[], {}]))
        raise


def _validate_loss(value: Any, validate_built_in: Callable[[Any], Any]) -> Any:
    try:
        return validate_built_in(value)
    except ValidationError:
        if isinstance(value, str) and (value in LOSSES or find_registered("loss", value)):
            return str(value)
        raise


# Each accepts a registered name where the built-in validator fails.
OrCustomNet = WrapValidator(_validate_net)
OrCustomLoss = WrapValidator(_validate_loss)


def _encode_arguments(kind: Kind, call: tree.Call, items: tuple[tree.Value, ...]) -> str:
    """Check the positional `items` and the options of `call` against the registered function, and return their JSON."""
    check_unique_options(call.options)
    name = call.name.text
    values = [_read_literal(item) for item in items]
    options = {option.name.text: _read_literal(option.value) for option in call.options}
    try:
        _check_signature(kind, name, values, options)
    except ValueError as error:
        raise make_error(f"invalid arguments for the registered {kind} `{name}`", call.span, str(error)) from None
    return json.dumps([values, options])


def _check_signature(kind: Kind, name: str, values: list[Any], options: dict[str, Any]) -> None:
    """Raise `ValueError` unless the registered function accepts `values` and `options` after its first argument."""
    signature = inspect.signature(require_registered(kind, name))
    try:
        signature.bind(None, *values, **options)
    except TypeError as error:
        raise ValueError(f"{error}; it takes {name}({', '.join(list(signature.parameters)[1:])})") from None


def _read_literal(value: tree.Value) -> Any:
    if isinstance(value, tree.Sequence):
        return [_read_literal(item) for item in value.items]
    if isinstance(value, tree.Number):
        return int(value.text) if value.text.lstrip("+-").isdecimal() else float(value.text)
    if isinstance(value, tree.Word):
        return {"true": True, "false": False}.get(value.text, value.text)
    if isinstance(value, tree.Text):
        return value.text
    raise make_error("this is not a literal value", value.span, "write a number, a word, quoted text or a list of them")
