"""Turns an unexpected token into a diagnostic that names the likely cause."""

import re
from collections.abc import Collection, Sequence

from lark import Token

from taskgraph.diagnostics import Source, Span, SpecError, make_error
from taskgraph.syntax.lexer import CLOSING_BRACKETS, get_token_span

_LOOKBEHIND_TOKEN_COUNT = 50
_ATOM_TYPES = ("NAME", "TEXT", "NUMBER")
_REVERSED_ARROW_HINT = "feeds are written the other way round: `task later <- earlier`"
_QUOTES_HINT = 'text goes in straight double quotes: "column"'
# Symbols that users bring from other languages. The first match wins.
_SYMBOL_HINTS = {
    "->": _REVERSED_ARROW_HINT,
    "=>": _REVERSED_ARROW_HINT,
    "→": _REVERSED_ARROW_HINT,
    "←": "type the arrow as `<-`",
    "< -": "write `<-` with no space inside",
    "≤": "type it as `<=`",
    "==": 'write one `=`; to pick rows, write where = equals("column", "value")',
    "~": "feeds follow `<-`: `task later <- earlier`",
    "+": "separate names with a comma",
    ":": "write `option = value` in braces, and `<-` before feeds",
    ";": "separate options with a comma, and statements with a new line",
    "*": 'a wildcard goes in double quotes: "prefix_*"',
    "//": "a comment starts with #",
    "/*": "a comment starts with #",
    ">": "write classes in increasing order: `low < 3 <= high`",
    "%": "write a percentage as a fraction: 0.2",
    **dict.fromkeys("'“”‘’`", _QUOTES_HINT),
}
_TOKEN_DESCRIPTIONS = {
    "NAME": "a name",
    "TEXT": "quoted text",
    "NUMBER": "a number",
    "COMMA": "`,`",
    "LBRACE": "`{`",
    "RBRACE": "`}`",
    "RPAR": "`)`",
    "RSQB": "`]`",
}
_UNQUOTED_WORD = re.compile(r"[\w./\\*-]+")


def describe_syntax_error(
    source: Source, tokens: Sequence[Token], index: int, bracket_indices: list[int], expected_types: Collection[str]
) -> SpecError:
    """Build the error for the unexpected token `tokens[index]`, or for the end of input if `index` is past the end.

    `bracket_indices` holds the indices of the open brackets, and `expected_types` the token types that would parse.
    """
    hint = _describe_expected_types(expected_types)
    if index == len(tokens):
        last_token = next((token for token in reversed(tokens) if token != "\n"), tokens[-1])
        unclosed_error = _diagnose_unclosed_bracket(source, tokens, bracket_indices)
        return unclosed_error or make_error("unexpected end of the spec", get_token_span(source, last_token), hint)
    token = tokens[index]
    message = "unexpected end of line" if token == "\n" else f"unexpected `{token}`"
    opening_bracket = tokens[bracket_indices[-1]] if bracket_indices else ""
    return (
        _diagnose_invalid_symbol(source, token)
        # The parser notices a missing closing bracket only at the next statement, so point to the opening one.
        or _diagnose_unclosed_bracket(source, tokens, bracket_indices)
        or _diagnose_misplaced_token(source, tokens, index, opening_bracket)
        or make_error(message, get_token_span(source, token), hint)
    )


def _describe_expected_types(expected_types: Collection[str]) -> str:
    descriptions = [text for token_type, text in _TOKEN_DESCRIPTIONS.items() if token_type in expected_types]
    return "expected " + (" or ".join(descriptions) or "a new line")


def _diagnose_invalid_symbol(source: Source, token: Token) -> SpecError | None:
    """Return an error if `token` is an unclosed quote, or part of a foreign symbol or of an unquoted file or column."""
    span = get_token_span(source, token)
    if token.type == "STRAY" and token.startswith('"'):
        return make_error("these quotes are never closed", span, 'add `"` on the same line')
    word_span = _find_enclosing_word(span)
    for symbol, hint in _SYMBOL_HINTS.items():
        if symbol == "*" and word_span:
            continue
        for start in range(max(0, span.start - len(symbol) + 1), span.start + 1):
            if source.text.startswith(symbol, start):
                return make_error(f"unexpected `{symbol}`", Span(source, start, start + len(symbol)), hint)
    if token.type != "TEXT" and word_span:
        hint = f'a name is a letter, then letters, digits or `_`; files and columns go in quotes: "{word_span.text}"'
        return make_error(f"`{word_span.text}` is not a name", word_span, hint)
    return None


def _find_enclosing_word(span: Span) -> Span | None:
    """Return the unquoted word that strictly contains `span`, such as `clips.csv`, `f_*` or `2nd`."""
    text = span.source.text
    line_start = text.rfind("\n", 0, span.start) + 1
    for match in _UNQUOTED_WORD.finditer(text, line_start):
        if match.end() > span.start:
            is_enclosing = match.start() <= span.start and len(match.group()) > span.end - span.start
            return Span(span.source, *match.span()) if is_enclosing else None
    return None


def _diagnose_unclosed_bracket(source: Source, tokens: Sequence[Token], bracket_indices: list[int]) -> SpecError | None:
    """Return an error if no later token closes the innermost bracket of `bracket_indices`."""
    if not bracket_indices:
        return None
    opening_bracket = tokens[bracket_indices[-1]]
    closing_bracket = CLOSING_BRACKETS[opening_bracket]
    depth_changes = {opening_bracket.value: 1, closing_bracket: -1}
    depth = 0
    for token in tokens[bracket_indices[-1] :]:
        depth += depth_changes.get(token.value, 0)
        if not depth:
            return None
    span = get_token_span(source, opening_bracket)
    return make_error(f"this `{opening_bracket}` is never closed", span, f"add `{closing_bracket}`")


def _diagnose_misplaced_token(
    source: Source, tokens: Sequence[Token], index: int, opening_bracket: str
) -> SpecError | None:
    """Return an error if `tokens[index]` matches a common mistake. `opening_bracket` is empty at the top level."""
    token = tokens[index]
    span = get_token_span(source, token)
    previous_token = tokens[index - 1] if index else "\n"
    preceding_code = [other for other in tokens[max(0, index - _LOOKBEHIND_TOKEN_COUNT) : index] if other != "\n"]

    if token.value in CLOSING_BRACKETS.values():
        if not opening_bracket:
            hint = "remove it, or add the bracket that it should close"
            return make_error(f"this `{token}` closes nothing", span, hint)
        expected_bracket = CLOSING_BRACKETS[opening_bracket]
        if token != expected_bracket and previous_token not in ("=", "<", "<="):
            message = f"this `{token}` does not match `{opening_bracket}`"
            return make_error(message, span, f"expected `{expected_bracket}`")

    if previous_token == "\n" and token.type in ("LBRACE", "ARROW", "COMMA", "EQUAL"):
        return make_error(f"a line cannot start with `{token}`", span, "move it to the end of the line before")

    is_value_missing = previous_token == "=" and token.type in ("_NL", "COMMA", "RBRACE", "RPAR")
    if is_value_missing and opening_bracket and len(preceding_code) > 1:
        name = preceding_code[-2]
        return make_error(f"`{name}` has no value", get_token_span(source, name), "write the value after `=`")

    follows_name = len(preceding_code) > 2 and preceding_code[-1].type == "NAME" and previous_token != "\n"
    if token.type == "EQUAL" and follows_name and not opening_bracket:
        return make_error("unexpected `=`", span, f"options go in braces: {{ {preceding_code[-1]} = ... }}")

    if token.type in _ATOM_TYPES and index and tokens[index - 1].type in _ATOM_TYPES:
        is_second_on_line = index > 2 and tokens[index - 2] == "\n"
        if is_second_on_line and len(preceding_code) > 1 and preceding_code[-2] == "," and not opening_bracket:
            comma_span = get_token_span(source, preceding_code[-2])
            return make_error("this trailing `,` joins the line to the next statement", comma_span, "remove it")
        hint = "put `,` between names, `<-` before feeds, `=` after an option's name, and options in braces"
        return make_error(f"something is missing between `{previous_token}` and `{token}`", span, hint)
    return None
