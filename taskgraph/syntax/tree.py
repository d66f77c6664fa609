"""The syntax tree of a spec. Every value has its span in the source."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from taskgraph.diagnostics import Span


@dataclass(frozen=True)
class Atom:
    """A value that is one token."""

    text: str
    span: Span


class Word(Atom):
    """A bare name."""


class Text(Atom):
    """Quoted text, without its quotes."""


class Number(Atom):
    """A number, as it was written."""


@dataclass(frozen=True)
class Option:
    """A `name = value` pair."""

    name: Word
    value: Value


@dataclass(frozen=True)
class Call:
    """A call, such as `mlp(64, dropout = 0.1)`. `items` holds the positional arguments."""

    name: Word
    items: tuple[Value, ...]
    options: tuple[Option, ...]
    span: Span


@dataclass(frozen=True)
class Sequence:
    """A list, written in brackets or as comma-separated values after an option."""

    items: tuple[Value, ...]
    span: Span


@dataclass(frozen=True)
class Chain:
    """A chain of comparisons, such as `low < 3 <= high`."""

    items: tuple[Value, ...]
    comparisons: tuple[str, ...]
    span: Span


Value = Atom | Call | Sequence | Chain


@dataclass(frozen=True)
class Statement:
    """A statement: `kind subjects [operator values] [{ options }]`."""

    kind: Word
    subjects: tuple[Atom, ...]
    operator: Word | None
    values: tuple[Value, ...]
    options: tuple[Option, ...]


@dataclass(frozen=True)
class Variant:
    """A variant: `variant name [from parents] { statements }`."""

    name: Word
    parents: tuple[Word, ...]
    statements: tuple[Statement, ...]


@dataclass(frozen=True)
class Tree:
    """A whole spec: the statements of the base, and the variants."""

    statements: tuple[Statement, ...]
    variants: tuple[Variant, ...]


def quote_text(text: str) -> str:
    """Return `text` as a quoted literal of the spec language."""
    return '"' + text.replace('"', '\\"') + '"'


def format_value(value: Value) -> str:
    """Format `value` on one line, with normalized spacing."""
    if isinstance(value, Atom):
        return quote_text(value.text) if isinstance(value, Text) else value.text
    items = [format_value(item) for item in value.items]
    if isinstance(value, Chain):
        return " ".join([items[0], *map(" ".join, zip(value.comparisons, items[1:], strict=True))])
    if isinstance(value, Sequence):
        return f"[{', '.join(items)}]"
    items += [f"{option.name.text} = {format_value(option.value)}" for option in value.options]
    return f"{value.name.text}({', '.join(items)})"


def walk(values: Iterable[Value]) -> Iterator[Value]:
    """Yield `values` and all the values nested in them, in preorder."""
    for value in values:
        yield value
        if not isinstance(value, Atom):
            yield from walk(value.items)
        if isinstance(value, Call):
            yield from walk(option.value for option in value.options)


def count_values(values: Iterable[Value]) -> int:
    """Count `values` and all the values nested in them."""
    return sum(1 for _ in walk(values))
