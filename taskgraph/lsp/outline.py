"""Determines the syntactic context of each token of a spec, even if the text is incomplete."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from lark import Token

from taskgraph.syntax.lexer import LINE_CONTINUATION_TOKENS, tokenize

# The part of a statement that a token is in. `kind` is the first word, and `parent` follows a variant's `from`.
Role = Literal["kind", "subject", "parent", "values", "block", "call", "list"]
DECLARING_KINDS = ("input", "layer", "task", "let", "stage", "variant")


@dataclass(frozen=True)
class TokenContext:
    """The syntactic context just before a token. A field that does not apply there is empty."""

    role: Role = "kind"
    variant: str = ""  # the enclosing variant
    kind: str = ""  # of the enclosing statement
    subject: str = ""  # that statement's latest subject
    option: str = ""  # that statement's option whose value holds the token
    call: str = ""  # the innermost enclosing call, other than `sweep` and `choose`
    argument: str = ""  # that call's named argument whose value holds the token
    is_after_comma: bool = False  # so a new option may start, or a list may continue
    argument_index: int = 0

    @property
    def options_kind(self) -> str:
        """The kind of statement whose options apply here: for `defaults task`, it is `task`."""
        return self.subject if self.kind == "defaults" else self.kind


@dataclass(frozen=True)
class Declaration:
    """One subject of a statement."""

    name: Token
    kind: str
    variant: str
    is_definition: bool  # false if the statement only sets options


class Outline:
    """The tokens of `text`, their contexts, and the names that they declare."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = tokenize(text, keep_comments=True)
        self.contexts = list(_iter_contexts(self.tokens))  # one before each token, and one at the end
        self.declarations = list(self._iter_declarations())

    def find_token_at(self, offset: int) -> tuple[int, Token | None]:
        """Return the index into `contexts` for `offset`, and the name, number, text or comment there, if any."""
        for index, token in enumerate(self.tokens):
            start = token.start_pos or 0
            end = token.end_pos or 0
            is_unclosed_text = token.type == "STRAY" and token.startswith('"')
            if start <= offset <= end and (token.type in ("NAME", "NUMBER") or is_unclosed_text):
                return index, token
            if (token.type == "TEXT" and start < offset < end) or (token.type == "COMMENT" and start < offset <= end):
                return index, token
            if offset <= start:
                return index, None
        return len(self.tokens), None

    def get_following_text(self, index: int) -> str:
        """Return the text of the token after `index`, or an empty string at the end."""
        return self.tokens[index + 1].value if index + 1 < len(self.tokens) else ""

    def find_definition(self, name: str, context: TokenContext) -> Declaration | None:
        """Return the definition of `name` in the variant of `context`, else in the base, else in any variant."""
        is_variant_name = context.kind == "variant"
        definitions = [
            declaration
            for declaration in self.declarations
            if declaration.name == name
            and declaration.is_definition
            and (declaration.kind == "variant") == is_variant_name
        ]
        return min(
            definitions,
            key=lambda definition: (definition.variant != context.variant, definition.variant != ""),
            default=None,
        )

    def _iter_declarations(self) -> Iterator[Declaration]:
        subjects: list[Token] = []
        for token, context in zip(self.tokens, self.contexts, strict=False):
            continues_subjects = token.type in ("COMMA", "COMMENT") or (token == "\n" and context.is_after_comma)
            if context.role == "subject" and token.type == "NAME" and context.kind in DECLARING_KINDS:
                if not (context.kind == "variant" and context.subject):  # a variant's second word is `from`
                    subjects.append(token)
            elif subjects and not continues_subjects:
                is_definition = token.type in ("ARROW", "EQUAL") or context.kind == "variant"
                yield from (Declaration(name, context.kind, context.variant, is_definition) for name in subjects)
                subjects = []


def _iter_contexts(tokens: list[Token]) -> Iterator[TokenContext]:
    """Yield the context before each of `tokens`, then the one at the end."""
    context = TokenContext()
    enclosing_contexts: list[TokenContext] = []
    previous_token = None  # the last one that is neither a comment nor a line break
    for token in tokens:
        yield context
        if token.type == "COMMENT":
            continue
        if token == "\n":
            if previous_token is None or previous_token.type not in LINE_CONTINUATION_TOKENS:
                context = _end_line(context)
            continue
        previous_name = previous_token.value if previous_token is not None and previous_token.type == "NAME" else ""
        if token.type in ("LBRACE", "LPAR", "LSQB"):
            enclosing_contexts.append(TokenContext() if context.kind == "variant" else context)
            context = _enter_bracket(context, token, previous_name)
        elif token.type in ("RBRACE", "RPAR", "RSQB"):
            context = enclosing_contexts.pop() if enclosing_contexts else TokenContext()
        else:
            context = _consume_token(context, token, previous_name)
        context = replace(context, is_after_comma=token == ",")
        previous_token = token
    yield context


def _enter_bracket(context: TokenContext, bracket: Token, previous_name: str) -> TokenContext:
    if bracket == "{":
        return TokenContext(variant=context.subject) if context.kind == "variant" else replace(context, role="block")
    if bracket == "[" or previous_name in ("sweep", "choose"):
        return replace(context, role="list")
    return replace(context, role="call", call=previous_name, argument="", argument_index=0)


def _end_line(context: TokenContext) -> TokenContext:
    match context.role:
        case "block":
            return replace(context, option="", argument="")
        case "call":
            return replace(context, argument="")
        case "list":
            return context
    return TokenContext(variant=context.variant)


def _consume_token(context: TokenContext, token: Token, previous_name: str) -> TokenContext:
    """Return the context after `token`, which is not a bracket or a line break."""
    match context.role, token.type:
        case "kind", "NAME":
            return replace(context, role="subject", kind=token.value)
        case "subject", "NAME" if context.kind == "variant" and context.subject:
            return replace(context, role="parent")
        case "subject", "NAME" | "TEXT":
            return replace(context, subject=token.value)
        case "subject", "ARROW" | "EQUAL":
            return replace(context, role="values")
        case "block", "EQUAL":
            return replace(context, option=previous_name)
        case "call", "EQUAL":
            return replace(context, argument=previous_name)
        case "call", "COMMA":
            return replace(context, argument="", argument_index=context.argument_index + 1)
    return context
