"""Validates syntax tree values as pydantic models, and converts pydantic's errors to diagnostics."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator, ValidationError
from pydantic_core import ErrorDetails

from taskgraph.diagnostics import DiagnosticCollector, Span, SpecError, make_error, suggest_name
from taskgraph.syntax import tree

MAX_QUOTED_VALUE_LENGTH = 80  # characters of an invalid value that its error message repeats


class BareWord(str):
    """A word or number that was written without quotes."""


def _to_python_value(value: tree.Value) -> Any:
    """Convert the lists and atoms of `value`. Atoms become strings, which pydantic coerces to the field's type."""
    if isinstance(value, tree.Sequence):
        return [_to_python_value(item) for item in value.items]
    if isinstance(value, tree.Atom):
        return value.text if isinstance(value, tree.Text) else BareWord(value.text)
    return value


def _require_quotes(value: Any) -> Any:
    if isinstance(value, BareWord):
        raise ValueError(f'files and columns go in quotes: "{value}"')
    return value


# Building blocks of field annotations.
Quoted = Annotated[str, BeforeValidator(_require_quotes), Field(min_length=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
# `OneOrMore` wraps a single value in a list, `OrNone` reads `none` as an empty tuple, and `OrAuto` `auto` as None.
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
OrNone = BeforeValidator(lambda value: () if isinstance(value, BareWord) and value == "none" else value)
OrAuto = BeforeValidator(lambda value: None if value == "auto" else value)


class Options(BaseModel):
    """An immutable set of options that remembers where in the spec each was set."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    _spans: dict[str, Span] = {}  # by option; the empty key has the span of the statement or call

    def __eq__(self, other: object) -> bool:
        """Compare the values, and ignore the spans."""
        return isinstance(other, Options) and type(other) is type(self) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash((type(self), *dict(self).values()))

    @classmethod
    def from_tree(cls, options: Iterable[tree.Option], span: Span) -> Self:
        """Validate `options`, which belong to the statement or call at `span`. Raise `SpecError` if any is invalid."""
        options_by_name = {option.name.text: option for option in options}
        values = {name: _to_python_value(option.value) for name, option in options_by_name.items()}
        try:
            model = cls.model_validate(values)
        except ValidationError as error:
            diagnostics = DiagnosticCollector()
            for details in error.errors():
                with diagnostics.catch_errors():
                    raise cls._convert_error(details, options_by_name, span) from None
            diagnostics.raise_errors()
        model._spans = {"": span} | {name: option.value.span for name, option in options_by_name.items()}
        return model

    def get_span(self, option: str = "") -> Span | None:
        """Return the span of the value of `option`, or else that of the statement or call."""
        return self._spans.get(option) or self._spans.get("")

    @classmethod
    def _convert_error(cls, details: ErrorDetails, options: Mapping[str, tree.Option], span: Span) -> SpecError:
        """Convert pydantic's error `details` about one of `options`, or about the statement or call at `span`."""
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, SpecError):
            return cause
        reason = str(cause or details["msg"].split(", unable to")[0]).replace("Input should", "it should")
        name = str(details["loc"][0]) if details["loc"] else ""
        if details["type"] == "missing":
            return make_error(f"`{name}` is missing", span, cls.model_fields[name].description or f"give `{name}`")
        if name not in options:
            return make_error("these options are incompatible", span, reason)
        if details["type"] == "extra_forbidden":
            hint = suggest_name(name, cls.model_fields) if cls.model_fields else "this takes no options"
            return make_error(f"unknown option `{name}`", options[name].name.span, hint, code="unknown_option")

        value = options[name].value
        if isinstance(value, tree.Sequence):
            for item in value.items[1:]:
                if isinstance(item, tree.Word) and item.text in cls.model_fields:  # parsed as a list item after a comma
                    return make_error(f"`{item.text}` has no value", item.span, f"write `{item.text} = value`")
        if details["type"] == "literal_error":
            expected_words = details["ctx"]["expected"].split("'")[1::2]  # from "'a', 'b' or 'c'"
            reason = suggest_name(str(details["input"]), expected_words)
        elif details["type"] in ("bool_parsing", "bool_type"):
            reason = "write `true` or `false`"
        elif details["type"] == "string_type":
            reason = "write one value, in quotes"
        value_text = " ".join(value.span.text.split())[:MAX_QUOTED_VALUE_LENGTH]
        return make_error(f"`{name}` cannot be `{value_text}`", value.span, reason, code="invalid_option_value")


class Choice(Options):
    """A value written as a word or a call: `linear`, `mlp(5, 5, dropout = 0.1)`."""

    kind: ClassVar[str]  # the word in the spec
    positional: ClassVar[tuple[str, ...]] = ()  # the fields that the first positional arguments fill
    variadic: ClassVar[str] = ""  # the field that collects the remaining positional arguments

    @classmethod
    def from_call(cls, call: tree.Call) -> Self:
        """Bind the positional and named arguments of `call` to the fields, and validate them."""
        bound_values = list(zip(cls.positional, call.items, strict=False))
        if extra_items := call.items[len(cls.positional) :]:
            if not cls.variadic:
                hint = f"name the option: {', '.join(cls.model_fields)}" if cls.model_fields else "it takes none"
                raise make_error(f"too many values for `{cls.kind}`", extra_items[0].span, hint)
            span = Span(call.span.source, extra_items[0].span.start, extra_items[-1].span.end)
            bound_values.append((cls.variadic, tree.Sequence(extra_items, span)))
        options = [tree.Option(tree.Word(name, value.span), value) for name, value in bound_values]
        options += call.options
        check_unique_options(options)
        return cls.from_tree(options, call.span)

    def __str__(self) -> str:
        return self.to_spec(include_defaults=False)

    def to_spec(self, include_defaults: bool) -> str:
        """Format the choice as spec text. Named arguments at their defaults appear only with `include_defaults`."""
        values = [getattr(self, name) for name in self.positional] + list(getattr(self, self.variadic, ()))
        arguments = [format_spec_value(value) for value in values if value is not None]
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            is_shown = value != field.default or (include_defaults and value is not None)
            if is_shown and name not in (*self.positional, self.variadic):
                is_keyword = bool(list_literal_words(field.annotation))
                arguments.append(f"{name} = {format_spec_value(value, bare=is_keyword)}")
        return f"{self.kind}({', '.join(arguments)})" if arguments else self.kind


def iter_nested_types(annotation: Any) -> Iterator[Any]:
    """Yield `annotation` and, recursively, its type arguments."""
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from iter_nested_types(argument)


def list_literal_words(annotation: Any) -> list[str]:
    """List the values of every `Literal` in `annotation`."""
    return [
        word for member in iter_nested_types(annotation) if get_origin(member) is Literal for word in get_args(member)
    ]


def format_spec_value(value: Any, bare: bool = False) -> str:
    """Format `value` as spec text. With `bare`, a string that is an identifier has no quotes."""
    if isinstance(value, tuple):
        return f"[{', '.join(format_spec_value(item, bare) for item in value)}]"
    if isinstance(value, str):
        return value if bare and value.isidentifier() else tree.quote_text(value)
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def check_unique_options(options: Iterable[tree.Option]) -> None:
    """Raise `SpecError` if two of `options` have the same name."""
    seen_names = set()
    for option in options:
        name = option.name
        if name.text in seen_names:
            raise make_error(f"`{name.text}` is given twice", name.span, "keep one of them", code="duplicate")
        seen_names.add(name.text)


def resolve_choice(value: Any, choices: Iterable[type[Choice]]) -> Any:
    """Build the one of `choices` that `value` names. It is a word, a call, or a dict from a saved run."""
    choices_by_kind = {choice.kind: choice for choice in choices}
    if isinstance(value, Choice):
        return value
    if isinstance(value, tree.Call):
        if value.name.text not in choices_by_kind:
            hint = suggest_name(value.name.text, choices_by_kind)
            raise make_error(f"unknown `{value.name.text}`", value.name.span, hint, code="unknown_choice")
        return choices_by_kind[value.name.text].from_call(value)
    fields = dict(value) if isinstance(value, dict) else {"kind": value if isinstance(value, str) else ""}
    kind = fields.pop("kind")
    if kind not in choices_by_kind:
        raise ValueError(suggest_name(kind, choices_by_kind))
    try:
        return choices_by_kind[kind].model_validate(fields)
    except ValidationError:
        raise ValueError(f"write `{kind}({', '.join(choices_by_kind[kind].model_fields)})` with values") from None


@dataclass(frozen=True)
class ChoiceValidator:
    """The validator of a choice field. It is a class so that `option_docs` can read its choices."""

    choices: tuple[type[Choice], ...]
    none: str | None  # the word that stands for None, if there is one

    def __call__(self, value: Any) -> Any:
        """Return the choice that `value` names, or None for the word `none`."""
        return None if self.none and value in (self.none, None) else resolve_choice(value, self.choices)


def make_choice_validator(*choices: type[Choice], none: str | None = None) -> PlainValidator:
    """Return a validator that accepts one of `choices`, or the word given as `none` for None."""
    return PlainValidator(ChoiceValidator(choices, none))


# Serializes a choice as the dict that `resolve_choice` reads.
AsDictionary = PlainSerializer(lambda choice: choice and {"kind": choice.kind, **choice.model_dump()})
