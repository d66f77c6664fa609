"""Register a user's nets, losses and sources by name.

Each function is also a decorator. Registering a name again replaces the earlier function.
"""

from collections.abc import Callable
from typing import Any, get_args, overload

from taskgraph.graph import registry
from taskgraph.graph.options.node_options import NetChoice, TaskOptions
from taskgraph.graph.options.source_options import SOURCES


class _Registrar:
    """A function that registers code of one `kind`, under any name but the `built_in_names`."""

    def __init__(self, kind: registry.Kind, built_in_names: list[str], docstring: str) -> None:
        self.kind = kind
        self.built_in_names = built_in_names
        self.__doc__ = docstring

    @overload
    def __call__[F: Callable[..., Any]](self, name: str) -> Callable[[F], F]: ...

    @overload
    def __call__[F: Callable[..., Any]](self, name: str, function: F) -> F: ...

    def __call__(self, name: str, function: Any = None) -> Any:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f'give a name that a spec can write, as in register_{self.kind}("my_{self.kind}")')
        if name in self.built_in_names:
            raise ValueError(f"`{name}` is a built-in {self.kind}; choose another name")
        if function is None:
            return lambda function: self(name, function)
        if not callable(function):
            raise TypeError(f"a {self.kind} is registered as a function or a class, not {type(function).__name__}")
        registry.REGISTERED[self.kind, name] = function
        return function


register_net = _Registrar(
    "net",
    [net.kind for net in get_args(get_args(NetChoice)[0])],
    """Register `function(width, *values, **options)`, which builds an `nn.Module`, as the net `name`.

    The module maps (rows, width) to (rows, hidden).
    A task adds its output layer. The spec's `net = name(64, depth = 2)` gives the values and options.
    """,
)
register_loss = _Registrar(
    "loss",
    list(get_args(TaskOptions.model_fields["loss"].annotation)),
    """Register `function(output, target)`, which returns a loss for each row, as the loss `name`.

    For classes they are logits (rows, classes) and class numbers; for values both are (rows,) and standardized.
    """,
)
register_source = _Registrar(
    "source",
    [registry.CustomSource.kind, *(source.kind for source in SOURCES)],
    """Register `function(cells, *values, **options)` as the source `name`.

    It turns a column's texts into an array with a row of numbers for each.
    A row's numbers must depend on its own cell alone: the function sees test rows, and new rows come in parts.
    """,
)
