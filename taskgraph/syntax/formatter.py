"""Formats a spec. It normalizes spaces, indentation and blank lines, and keeps line breaks and comments."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from lark import Token

from taskgraph.diagnostics import Source
from taskgraph.syntax.lexer import CLOSING_BRACKETS, LINE_CONTINUATION_TOKENS, tokenize
from taskgraph.syntax.parser import parse

INDENT = "  "
_OPENING_TYPES = ("LBRACE", "LPAR", "LSQB")
_CLOSING_TYPES = ("RBRACE", "RPAR", "RSQB")


@dataclass
class _OpenBracket:
    indent: int  # of the line that opened it
    holds_statements: bool  # true for a variant's braces


_TOP_LEVEL = _OpenBracket(indent=-1, holds_statements=True)


@dataclass
class _IndentTracker:
    """Tracks brackets and continued statements from line to line."""

    open_brackets: list[_OpenBracket] = field(default_factory=list)
    is_continued: bool = False  # the last line of code left its statement unfinished
    is_in_variant_header: bool = False  # between `variant` and its opening brace

    def advance(self, line: list[Token]) -> int:
        """Consume the tokens of `line`, and return its indentation depth."""
        enclosing = self.open_brackets[-1] if self.open_brackets else _TOP_LEVEL
        if line[0].type in _CLOSING_TYPES:
            indent = enclosing.indent
        elif enclosing.holds_statements and self.is_continued:
            indent = enclosing.indent + 2
        else:
            indent = enclosing.indent + 1

        code_tokens = [token for token in line if token.type != "COMMENT"]
        if not code_tokens:
            return indent
        if not self.open_brackets and not self.is_continued:
            self.is_in_variant_header = code_tokens[0] == "variant"
        for token in code_tokens:
            if token.type in _OPENING_TYPES:
                # The block of a continued top-level statement is indented from the statement's first line.
                bracket_indent = 0 if self.is_continued and not self.open_brackets else indent
                self.open_brackets.append(_OpenBracket(bracket_indent, self.is_in_variant_header))
                self.is_in_variant_header = False
            elif token.type in _CLOSING_TYPES:
                self.open_brackets.pop()
        self.is_continued = code_tokens[-1].type in LINE_CONTINUATION_TOKENS
        return indent


def format_spec(source: Source) -> str:
    """Return the formatted text of `source`. Raise `SpecError` if it does not parse."""
    parse(source)
    indent_tracker = _IndentTracker()
    output_lines = []
    previous_type = "LBRACE"  # so that leading blank lines are dropped, like those after a bracket
    follows_blank_line = False
    for line in _tokenize_lines(source.text):
        if not line:
            follows_blank_line = True
            continue
        if follows_blank_line and previous_type not in _OPENING_TYPES and line[0].type not in _CLOSING_TYPES:
            output_lines.append("")
        output_lines.append(INDENT * indent_tracker.advance(line) + _join_tokens(line))
        previous_type = line[-1].type
        follows_blank_line = False
    formatted_text = "".join(f"{line}\n" for line in output_lines)
    if _list_token_texts(formatted_text) != _list_token_texts(source.text):
        raise AssertionError(f"formatting would change the tokens of {source.name}")
    return formatted_text


def _tokenize_lines(text: str) -> Iterator[list[Token]]:
    """Yield the tokens of each line of `text`, with comments."""
    line: list[Token] = []
    for token in tokenize(text, keep_comments=True):
        if token == "\n":
            yield line
            line = []
        else:
            line.append(token)
    yield line


def _join_tokens(line: list[Token]) -> str:
    parts = [line[0].rstrip()]
    for previous_token, token in pairwise(line):
        parts += [_get_separator(previous_token, token), token.rstrip()]
    return "".join(parts)


def _get_separator(previous_token: Token, token: Token) -> str:
    if token.type == "COMMENT":
        return "  "
    is_empty_bracket_pair = CLOSING_BRACKETS.get(previous_token) == token
    if is_empty_bracket_pair or previous_token.type in ("LPAR", "LSQB"):
        return ""
    return "" if token.type in ("COMMA", "LPAR", "RPAR", "RSQB") else " "


def _list_token_texts(text: str) -> list[list[str]]:
    """List the tokens of each non-blank line of `text`. Formatting must leave them unchanged."""
    return [[token.rstrip() for token in line] for line in _tokenize_lines(text) if line]
