"""Parses a spec one statement at a time, so that one syntax error does not hide the next."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedToken, v_args
from lark.exceptions import VisitError

from taskgraph.diagnostics import DiagnosticCollector, Source, Span, SpecError, make_error, make_limit_error
from taskgraph.syntax.lexer import CLOSING_BRACKETS, LINE_CONTINUATION_TOKENS, get_token_span, tokenize
from taskgraph.syntax.syntax_errors import describe_syntax_error
from taskgraph.syntax.tree import Call, Chain, Number, Option, Sequence, Statement, Text, Tree, Value, Variant, Word

MAX_SPEC_CHARACTERS = 500_000
MAX_NESTING = 20  # depth of brackets; it bounds the recursion of every pass over the tree

_STATEMENT_START = re.compile(r'\n\w+[ \t]+[\w"{]')
_LEADING_COMMA = re.compile(r"\s*,")


def read_source(path: Path) -> Source:
    """Read the spec at `path`, up to one character past `MAX_SPEC_CHARACTERS`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return Source(str(path), file.read(MAX_SPEC_CHARACTERS + 1))
    except OSError as error:
        raise make_error(f"cannot read {path}: {error.strerror}", hint="give the path of a .tg file") from None
    except UnicodeDecodeError:
        raise make_error(f"{path} is not UTF-8 text", hint="give a .tg file, saved as UTF-8") from None


def parse(source: Source) -> Tree:
    """Parse `source`. Raise a `SpecError` with all of its syntax errors."""
    diagnostics = DiagnosticCollector()
    syntax_tree = parse_leniently(source, diagnostics)
    diagnostics.raise_errors()
    return syntax_tree


def parse_leniently(source: Source, diagnostics: DiagnosticCollector) -> Tree:
    """Return the statements of `source` that parse, and add an error to `diagnostics` for each other one."""
    if len(source.text) > MAX_SPEC_CHARACTERS:
        message = f"{source.name} is longer than the limit of {MAX_SPEC_CHARACTERS:,} characters for a spec"
        raise make_limit_error(message, None, 'give a .tg file, and name many columns with a wildcard: "prefix_*"')
    parser = _StatementParser(source)
    items = []
    while parser.skip_blank_lines():
        with diagnostics.catch_errors():
            items.append(parser.parse_rule("start"))
    statements = tuple(item for item in items if isinstance(item, Statement))
    variants = tuple(item for item in items if isinstance(item, Variant))
    return Tree(statements, variants)


def parse_options(source: Source, start: int) -> tuple[Option, ...]:
    """Parse the `name = value` pairs of `source` from the character offset `start`."""
    return _StatementParser(source, start).parse_rule("setting")


@cache
def _load_grammar() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", start=["start", "setting"])


def _mark_keywords(tokens: list[Token]) -> None:
    """Retype `variant` and `from` in `tokens` as keywords where no name is valid, so that no word is reserved."""
    previous_types = ["", ""]  # of the last two tokens
    for token, next_token in pairwise(tokens):
        if token == "variant" and next_token.type == "NAME" and previous_types[1] in ("", "_NL", "LBRACE"):
            token.type = "_VARIANT"
        elif token == "from" and previous_types == ["_VARIANT", "NAME"]:
            token.type = "_FROM"
        previous_types = [previous_types[1], token.type]


class _StatementParser:
    """Feeds the tokens of one statement at a time to lark's interactive parser."""

    def __init__(self, source: Source, start: int = 0) -> None:
        self.source = source
        self.tokens = tokenize(source.text, start)
        self.index = 0  # of the next token
        _mark_keywords(self.tokens)

    def skip_blank_lines(self) -> bool:
        """Advance to the next statement, and return whether there is one."""
        while self.index < len(self.tokens) and self.tokens[self.index] == "\n":
            self.index += 1
        return self.index < len(self.tokens)

    def parse_rule(self, rule: str) -> Any:
        """Parse the next statement as the grammar's `rule`. After a syntax error, skip the statement and raise."""
        parser = _load_grammar().parse_interactive("", start=rule)
        start_index = self.index
        bracket_indices: list[int] = []
        last_code_type = ""
        try:
            while self.index < len(self.tokens):
                token = self.tokens[self.index]
                if token == "\n" and not bracket_indices and last_code_type not in LINE_CONTINUATION_TOKENS:
                    break
                parser.feed_token(token)
                if token != "\n":
                    last_code_type = token.type
                self._track_brackets(bracket_indices)
                self.index += 1
            parse_tree = parser.feed_eof()
        except UnexpectedToken as error:
            expected_types = error.accepts or error.expected
            syntax_error = describe_syntax_error(self.source, self.tokens, self.index, bracket_indices, expected_types)
            self._skip_statement(start_index, syntax_error)
            raise syntax_error from None
        try:
            return _TreeBuilder(self.source).transform(parse_tree)
        except VisitError as error:
            raise error.orig_exc from None

    def _track_brackets(self, bracket_indices: list[int]) -> None:
        """Update `bracket_indices`, the stack of open brackets, with the current token."""
        token = self.tokens[self.index]
        if token.value in CLOSING_BRACKETS:
            bracket_indices.append(self.index)
        elif token.value in CLOSING_BRACKETS.values():
            bracket_indices.pop()
        if len(bracket_indices) > MAX_NESTING:
            message = f"brackets nest deeper than the limit of {MAX_NESTING}"
            raise make_limit_error(message, get_token_span(self.source, token), "flatten this value")

    def _skip_statement(self, start_index: int, error: SpecError) -> None:
        """Advance past `start_index` to the first unindented line after `error` that looks like a statement."""
        span = error.diagnostics[0].span
        match = span and _STATEMENT_START.search(self.source.text, span.start)
        resume_offset = match.start() if match else len(self.source.text)
        self.index = start_index + 1
        while self.index < len(self.tokens) and (self.tokens[self.index].start_pos or 0) < resume_offset:
            self.index += 1


@v_args(inline=True)
class _TreeBuilder(Transformer):
    """Converts lark's parse tree to `tree` nodes. Lark calls the method that has the name of each grammar rule."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source

    def start(self, item: Statement | Variant) -> Statement | Variant:
        return item

    def variant(self, name: Token, parents: Any, _: Token, *statements: Any) -> Variant:
        for statement in statements:
            if isinstance(statement, Variant):
                hint = f"move it out, and add `from {name}`"
                raise make_error("a variant cannot hold another", statement.name.span, hint)
        return Variant(self.word(name), parents or (), statements)

    def statement(self, kind: Token, subjects: Any, operator: Word | None, values: Any, block: Any) -> Statement:
        return Statement(self.word(kind), subjects or (), operator, values or (), block or ())

    def values(self, *items: Value) -> tuple[Value, ...]:
        return items

    subjects = parents = values

    def block(self, _: Token, *items: Option | Value) -> tuple[Option, ...]:
        return self.setting(*items)

    def setting(self, *items: Option | Value) -> tuple[Option, ...]:
        positional_values, options = self._split_arguments(items)
        if positional_values:
            raise _make_expected_option_error(positional_values[0])
        return options

    def call(self, name: Token, _: Token, *children: Any) -> Call:
        *arguments, closing_bracket = children
        items, options = self._split_arguments(arguments)
        return Call(self.word(name), items, options, get_token_span(self.source, name, closing_bracket))

    def sequence(self, opening_bracket: Token, *children: Any) -> Sequence:
        *arguments, closing_bracket = children
        items, options = self._split_arguments(arguments)
        if options:
            raise make_error("a list cannot hold an option", options[0].name.span, "close the list with `]` first")
        return Sequence(items, get_token_span(self.source, opening_bracket, closing_bracket))

    def chain(self, *children: Any) -> Chain:
        comparisons = tuple(map(str, children[1::2]))
        return Chain(children[::2], comparisons, self._join_spans(children[0], children[-1]))

    def option(self, name: Token, _: Token, value: Value) -> Option:
        return Option(self.word(name), value)

    def word(self, token: Token) -> Word:
        return Word(str(token), get_token_span(self.source, token))

    operator = word

    def number(self, token: Token) -> Number:
        return Number(str(token), get_token_span(self.source, token))

    def text(self, token: Token) -> Text:
        return Text(token[1:-1].replace('\\"', '"'), get_token_span(self.source, token))

    def _join_spans(self, first: Value, last: Value) -> Span:
        return Span(self.source, first.span.start, last.span.end)

    def _split_arguments(self, arguments: Iterable[Option | Value]) -> tuple[tuple[Value, ...], tuple[Option, ...]]:
        """Split `arguments` into the leading positional values and the options.

        Values after an option extend that option into a list: `by = "a", "b"`.
        """
        positional_values: list[Value] = []
        named_values: list[tuple[Word, list[Value]]] = []
        for argument in arguments:
            if isinstance(argument, Option):
                named_values.append((argument.name, [argument.value]))
            elif named_values:
                named_values[-1][1].append(argument)
            else:
                positional_values.append(argument)
        return tuple(positional_values), tuple(self._build_option(name, values) for name, values in named_values)

    def _build_option(self, name: Word, values: list[Value]) -> Option:
        """Build the option `name`. Several `values` become a list, and need commas: a line break is not enough."""
        if len(values) == 1:
            return Option(name, values[0])
        for value, next_value in pairwise(values):
            if not _LEADING_COMMA.match(self.source.text, value.span.end):
                raise _make_expected_option_error(next_value)
        return Option(name, Sequence(tuple(values), self._join_spans(values[0], values[-1])))


def _make_expected_option_error(value: Value) -> SpecError:
    hint = f"write `{value.text} = value`" if isinstance(value, Word) else "options are written `name = value`"
    return make_error("expected an option", value.span, f"{hint}; a list continues only after a comma")
