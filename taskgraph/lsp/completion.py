"""Completions and hover text, derived from the option models and from the names that the spec declares."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from taskgraph.graph import option_docs
from taskgraph.graph.candidates import explain_unsupported_choose
from taskgraph.graph.options.column_options import COLUMN_FUNCTIONS
from taskgraph.graph.options.option_model import Choice, Options
from taskgraph.graph.options.source_options import SOURCES
from taskgraph.graph.plan import BASE_VARIANT
from taskgraph.graph.statements import OPTION_MODELS, STATEMENT_SHAPES
from taskgraph.lsp.outline import Outline, TokenContext

_SWEEP_DOCUMENTATION = "One variant for each value."
_CHOOSE_DOCUMENTATION = "Each fold picks one of these values, by the loss on its own validation rows."
_EXCERPT_RADIUS = 200  # characters of a declaration's line that are shown on each side of its name
# The calls that may follow `=` in each kind of statement.
_VALUE_CHOICES: dict[str, Sequence[type[Choice]]] = {"input": SOURCES, "column": COLUMN_FUNCTIONS}


@dataclass(frozen=True)
class Completion:
    """A word that is valid at some position, with its `documentation` in Markdown."""

    name: str
    kind: Literal["keyword", "option", "function", "value", "node", "column"]
    documentation: str = ""


def list_completions(outline: Outline, offset: int, read_columns: Callable[[], Iterable[str]]) -> list[Completion]:
    """List the completions at `offset`. `read_columns` is called only inside quotes that take a column."""
    index, token = outline.find_token_at(offset)
    context = outline.contexts[index]
    if token is not None and token.type == "COMMENT":
        return []
    if token is not None and token.startswith('"'):
        return [Completion(name, "column") for name in read_columns()] if _takes_column(context) else []
    return list({item.name: item for item in _iter_completions(outline, context)}.values())


def get_hover_text(outline: Outline, offset: int) -> str | None:
    """Return the documentation of the name at `offset`, if it has any."""
    index, token = outline.find_token_at(offset)
    if token is None or token.type != "NAME":
        return None
    context = outline.contexts[index]
    next_text = outline.get_following_text(index)
    if next_text == "=" and context.role in ("block", "call"):
        items = _iter_options(_find_option_model(context))
    elif context.role != "subject":
        items = (item for item in _iter_completions(outline, context) if item.kind != "option")
    elif context.kind == "drop":
        items = _iter_completions(outline, context)
    else:
        items = _iter_declared_names(outline, context, (context.kind, "let"))
    matches = [item for item in items if item.name == token and item.documentation]
    # A node may have the name of a function, such as `hidden`. Only the function is followed by a parenthesis.
    matches.sort(key=lambda item: (item.kind == "function") != (next_text == "("))
    return matches[0].documentation if matches else None


def refers_to_declaration(context: TokenContext) -> bool:
    """Return whether a name in `context` refers to a node, a list, a stage or a variant."""
    if context.role == "kind":
        return False
    return context.option == "goal" or (not context.option and context.role != "block")


def _iter_completions(outline: Outline, context: TokenContext) -> Iterator[Completion]:
    if context.role == "kind":
        invalid_kind = "variant" if context.variant else "drop"
        for kind, shape in STATEMENT_SHAPES.items():
            if kind != invalid_kind:
                yield Completion(kind, "keyword", f"{shape.description}\n\n```\n{shape.example}\n```")
    elif context.role == "parent":
        yield Completion(BASE_VARIANT, "node", "The spec with no variant applied.")
        yield from _iter_declared_names(outline, context, ("variant",))
    elif context.role == "subject":
        yield from _iter_subjects(outline, context)
    elif context.role == "block" and not context.option:
        yield from _iter_options(_find_option_model(context))
    else:
        if context.option:
            yield from _iter_option_values(outline, context)
        else:
            yield from _iter_statement_values(outline, context)
        if context.variant:
            yield Completion("sweep", "function", _SWEEP_DOCUMENTATION)
        if not explain_unsupported_choose(context.kind, context.option):
            yield Completion("choose", "function", _CHOOSE_DOCUMENTATION)


def _iter_subjects(outline: Outline, context: TokenContext) -> Iterator[Completion]:
    if context.kind == "defaults":
        yield from (Completion(kind, "keyword") for kind in ("task", "layer"))
    elif context.kind == "variant":
        if context.subject:
            yield Completion("from", "keyword")
    else:
        kinds = ("input", "layer", "task", "stage") if context.kind == "drop" else (context.kind,)
        yield from _iter_declared_names(outline, context, (*kinds, "let"))


def _iter_statement_values(outline: Outline, context: TokenContext) -> Iterator[Completion]:
    """Yield what may follow the `=` or `<-` of the statement of `context`."""
    if context.kind in _VALUE_CHOICES:
        yield from _iter_arguments(context) if context.call else map(_describe_choice, _VALUE_CHOICES[context.kind])
        return
    takes_only_tasks = context.kind == "stage" or context.call not in ("", "each")
    kinds = ("task", "let") if takes_only_tasks else ("input", "layer", "task", "let")
    for item in _iter_declared_names(outline, context, kinds):
        if item.name != context.subject or context.kind == "stage":  # a node cannot feed itself
            yield item
    if context.kind in ("task", "layer") and not takes_only_tasks:
        yield from (Completion(kind, "function", description) for kind, description in option_docs.FEEDS.items())


def _iter_option_values(outline: Outline, context: TokenContext) -> Iterator[Completion]:
    """Yield what may appear in the value of the option of `context`."""
    if context.call:
        yield from _iter_arguments(context)
        return
    model = _find_option_model(context)
    if context.role == "block" and context.is_after_comma:
        yield from _iter_options(model)
    elif model:
        yield from _iter_field_values(model, context.option)
    if context.option == "goal":
        yield from _iter_declared_names(outline, context, ("task", "let"))


def _iter_arguments(context: TokenContext) -> Iterator[Completion]:
    """Yield the values of the current named argument of the call of `context`, or else its keyword parameters."""
    model = _find_option_model(context)
    if model and context.argument:
        return _iter_field_values(model, context.argument)
    positional_names = (*model.positional, model.variadic) if model and issubclass(model, Choice) else ()
    return (item for item in _iter_options(model) if item.name not in positional_names)


def _find_option_model(context: TokenContext) -> type[Options] | None:
    """Return the model whose options can be set in `context`: that of the enclosing call, or else of the statement."""
    model = OPTION_MODELS.get(context.options_kind)
    if not context.call:
        return model
    field = model.model_fields.get(context.option) if model else None
    choices = _VALUE_CHOICES.get(context.kind) or (option_docs.list_choices(field) if field else [])
    return next((choice for choice in choices if choice.kind == context.call), None)


def _iter_options(model: type[Options] | None) -> Iterator[Completion]:
    if model is None:
        return
    for name, field in model.model_fields.items():
        accepted_values = option_docs.describe_accepted_values(name, field)
        summary = f"Takes: {accepted_values}. Default: `{option_docs.format_default(model, name)}`."
        yield Completion(name, "option", f"**{name}**\n\n{field.description or ''}\n\n{summary}")


def _iter_field_values(model: type[Options], option: str) -> Iterator[Completion]:
    """Yield the choices and keywords that `option` of `model` accepts."""
    if field := model.model_fields.get(option):
        yield from map(_describe_choice, option_docs.list_choices(field))
        for keyword in option_docs.list_keywords(field):
            if keyword.isidentifier():
                yield Completion(keyword, "value", field.description or "")


def _describe_choice(choice: type[Choice]) -> Completion:
    documentation = f"`{option_docs.format_signature(choice)}`\n\n{option_docs.describe_choice(choice)}"
    return Completion(choice.kind, "function" if choice.model_fields else "value", documentation)


def _iter_declared_names(outline: Outline, context: TokenContext, kinds: Collection[str]) -> Iterator[Completion]:
    """Yield the names that statements of `kinds` define, those in the variant of `context` first.

    Other variants' names are included only inside a variant, which may inherit them.
    """
    for declaration in sorted(outline.declarations, key=lambda declaration: declaration.variant != context.variant):
        is_visible = context.variant or not declaration.variant
        if declaration.kind in kinds and declaration.is_definition and is_visible:
            start = declaration.name.start_pos or 0
            prefix = outline.text[max(0, start - _EXCERPT_RADIUS) : start].rpartition("\n")[2]
            line = prefix + outline.text[start : start + _EXCERPT_RADIUS].partition("\n")[0]
            # The indentation makes it a Markdown code block, so that the user's text is not rendered as markup.
            yield Completion(declaration.name.value, "node", f"    {line.strip()}")


def _takes_column(context: TokenContext) -> bool:
    """Return whether quoted text in `context` names a column."""
    if not context.call:
        is_statement_value = context.kind in _VALUE_CHOICES and context.role != "subject"
        return context.option in option_docs.COLUMN_OPTIONS or is_statement_value
    model = _find_option_model(context)
    if model is None or "column" not in model.model_fields:
        return False
    if context.argument:
        return context.argument == "column"
    return context.argument_index == 0 and issubclass(model, Choice) and bool(model.positional)
