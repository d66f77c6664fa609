"""Diagnostics: the errors, warnings and notes through which a problem in a spec or its data reaches the user."""

import difflib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from taskgraph.schema import saved_as

EXCERPT_WIDTH = 160  # characters of a source line that a diagnostic shows
MAX_MESSAGE_LENGTH = 1000  # characters; a message may quote a value of any length
MAX_DIAGNOSTICS = 50  # errors, and separately warnings, that one collector reports

Severity = Literal["error", "warning", "note"]
# Code branches on these, never on the text of a message. They are saved with a run, so none may be renamed.
DiagnosticCode = Literal[
    "general",  # no caller needs to recognize it
    "duplicate",  # a name is defined twice, or an option is set twice
    "feed_cycle",
    "free_text_column",  # a column that would be read as categories holds sentences
    "invalid_option_value",
    "unknown_choice",  # a call such as `mpl(8)` names no net, source or other choice
    "unknown_node",
    "unknown_option",  # also an option of another statement
]


@dataclass(frozen=True)
class Source:
    """The `text` of a spec or an override, and the `name` under which diagnostics cite it."""

    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """The characters `source.text[start:end]`. `line` and `column` count from 1."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        """The characters that the span covers."""
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        """The line on which the span starts."""
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        """The column at which the span starts."""
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def format_excerpt(self) -> list[str]:
        """Return the source line, truncated to `EXCERPT_WIDTH`, and a line of carets under the span."""
        excerpt_start = self.start - min(self.column - 1, EXCERPT_WIDTH * 3 // 4)
        excerpt = self.source.text[excerpt_start : excerpt_start + EXCERPT_WIDTH]
        line = make_printable(excerpt.split("\n")[0].rstrip("\r"))
        prefix = line[: self.start - excerpt_start]
        marked_text = line[self.start - excerpt_start : self.end - excerpt_start]
        return [line, " " * _compute_display_width(prefix) + "^" * max(1, _compute_display_width(marked_text))]


def make_printable(text: str) -> str:
    """Return `text` on one line, with terminal control characters replaced."""
    return "".join(char if char.isprintable() else " " if char.isspace() else "\ufffd" for char in text)


def _truncate_message(message: str) -> str:
    ellipsis = "..." if len(message) > MAX_MESSAGE_LENGTH else ""
    return make_printable(message[:MAX_MESSAGE_LENGTH]) + ellipsis


def _compute_display_width(text: str) -> int:
    """Count the terminal columns of `text`: two for a wide character, and none for a combining one."""
    spacing_chars = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing_chars)


@saved_as("Diagnostic", title="message", span="span", hint="hint", severity="severity", code="code")
@dataclass(frozen=True)
class Diagnostic:
    """One problem: `message` says what is wrong, `span` where, and `hint` how to fix it."""

    message: str
    span: Span | None = None
    hint: str = ""
    severity: Severity = "error"
    code: DiagnosticCode = "general"

    def __str__(self) -> str:
        lines = [f"{self.severity}: {_truncate_message(self.message)}"]
        margin = " " * (len(str(self.span.line)) if self.span else 1)
        if self.span:
            source_line, carets = self.span.format_excerpt()
            lines += [
                f"{margin}--> {make_printable(str(self.span))}",
                f"{self.span.line} | {source_line}",
                f"{margin} | {carets}",
            ]
        if self.hint:
            lines.append(f"{margin} = hint: {_truncate_message(self.hint)}")
        return "\n".join(lines)


class SpecError(ValueError):
    """One or more errors in a spec or its data. The command line exits with status 2."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


class LimitError(SpecError):
    """An exceeded limit. `DiagnosticCollector.catch_errors` lets it through, so that checking stops at once."""


def make_error(
    message: str, span: Span | None = None, hint: str = "", *, code: DiagnosticCode = "general"
) -> SpecError:
    """Build a `SpecError` with one diagnostic."""
    return SpecError(Diagnostic(message, span, hint, code=code))


def make_limit_error(message: str, span: Span | None, hint: str) -> SpecError:
    """Build a `LimitError` with one diagnostic."""
    return LimitError(Diagnostic(message, span, hint))


class DiagnosticCollector:
    """Collects distinct diagnostics, so that one pass reports as many problems as it can."""

    def __init__(self) -> None:
        # The dicts serve as ordered sets.
        self._errors: dict[Diagnostic, None] = {}
        self._warnings: dict[Diagnostic, None] = {}

    def add(self, diagnostic: Diagnostic) -> None:
        """Record `diagnostic`. Raise `LimitError` once there are `MAX_DIAGNOSTICS` errors."""
        recorded = self._errors if diagnostic.severity == "error" else self._warnings
        recorded[diagnostic] = None
        if len(self._errors) >= MAX_DIAGNOSTICS:
            raise LimitError(
                *self.errors, Diagnostic(f"stopped after {MAX_DIAGNOSTICS} errors", hint="fix these first")
            )

    def add_error(self, message: str, span: Span | None, hint: str, *, code: DiagnosticCode = "general") -> None:
        """Record an error with `message` at `span`."""
        self.add(Diagnostic(message, span, hint, code=code))

    def add_warning(self, message: str, span: Span | None, hint: str) -> None:
        """Record a warning with `message` at `span`."""
        self.add(Diagnostic(message, span, hint, "warning"))

    @contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Record the diagnostics of a `SpecError` that the block raises, and continue after the block."""
        try:
            yield
        except LimitError:
            raise
        except SpecError as error:
            for diagnostic in error.diagnostics:
                self.add(diagnostic)

    @property
    def errors(self) -> tuple[Diagnostic, ...]:
        """The errors, in source order."""
        return _sort_by_position(self._errors)

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """The first `MAX_DIAGNOSTICS` warnings and notes in source order, then a count of any others."""
        warnings = _sort_by_position(self._warnings)
        omitted_count = len(warnings) - MAX_DIAGNOSTICS
        if omitted_count <= 0:
            return warnings
        summary = Diagnostic(f"{omitted_count:,} more warnings", None, "fix these first", "warning")
        return (*warnings[:MAX_DIAGNOSTICS], summary)

    def raise_errors(self) -> None:
        """Raise a `SpecError` with the recorded errors, if there are any."""
        if self._errors:
            raise SpecError(*self.errors)


def _sort_by_position(diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    return tuple(sorted(diagnostics, key=lambda diagnostic: diagnostic.span.start if diagnostic.span else 0))


def format_list(names: Iterable[object], max_count: int = 12) -> str:
    """Join the first `max_count` of `names` with commas, and count the others."""
    names = list(names)
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(map(str, names[:max_count])) + suffix


def find_closest_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return the one of `known_names` most similar to `name`, ignoring case, or None if none is similar."""
    # Names are truncated, because difflib takes time quadratic in their length.
    names_by_key = {known_name.casefold()[:EXCERPT_WIDTH]: known_name for known_name in known_names}
    matches = difflib.get_close_matches(name.casefold()[:EXCERPT_WIDTH], names_by_key, n=1)
    return names_by_key[matches[0]] if matches else None


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a hint with the one of `known_names` closest to `name`, or else with a list of them."""
    known_names = list(dict.fromkeys(known_names))
    if closest_name := find_closest_name(name, known_names):
        return f"did you mean `{closest_name}`?"
    return f"choose from {format_list(known_names, 20)}" if known_names else "none is defined"
