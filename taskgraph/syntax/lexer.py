"""Tokenizes spec text, valid or not, for the parser, the formatter and the language server."""

import re

from lark import Token

from taskgraph.diagnostics import Source, Span

NAME_PATTERN = r"[^\W\d]\w*"
CLOSING_BRACKETS = {"{": "}", "(": ")", "[": "]"}  # by opening bracket
LINE_CONTINUATION_TOKENS = ("COMMA", "ARROW", "EQUAL")  # a statement continues after a line that ends with one

_TOKEN_PATTERNS = {
    "SPACE": r"(?:[^\S\n]|\ufeff)+",
    "_NL": r"\n",
    "COMMENT": r"#[^\n]*",
    "NAME": NAME_PATTERN,
    "TEXT": r'"(?:\\"|[^"\n])*"',
    "NUMBER": r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?",
    "ARROW": r"<-(?![0-9.])",  # `low<-1` compares with a negative number
    "COMPARISON": r"<=?",
    "EQUAL": "=",
    "COMMA": ",",
    "LBRACE": r"\{",
    "RBRACE": r"\}",
    "LPAR": r"\(",
    "RPAR": r"\)",
    "LSQB": r"\[",
    "RSQB": r"\]",
    "STRAY": r'"[^\n]*|.',
}
_TOKEN_REGEX = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _TOKEN_PATTERNS.items()))


def tokenize(text: str, start: int = 0, keep_comments: bool = False) -> list[Token]:
    """Tokenize `text` from the offset `start`. Invalid text becomes a STRAY token, which the parser reports."""
    skipped_types = ("SPACE",) if keep_comments else ("SPACE", "COMMENT")
    return [
        Token(match.lastgroup or "", match.group(), match.start(), end_pos=match.end())
        for match in _TOKEN_REGEX.finditer(text, start)
        if match.lastgroup not in skipped_types
    ]


def get_token_span(source: Source, first: Token, last: Token | None = None) -> Span:
    """Return the span of `source` from the token `first` to the token `last`, which defaults to `first`."""
    return Span(source, first.start_pos or 0, (last or first).end_pos or 0)
