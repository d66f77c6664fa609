"""The console that commands write to. Users' text is never parsed as markup, and its control characters are escaped."""

import sys
from collections.abc import Iterable
from typing import override

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from taskgraph.diagnostics import Diagnostic
from taskgraph.escaping import escape_for_terminal

PIPED_WIDTH = 200  # columns, when the output is not a terminal


class _EscapingConsole(Console):
    @override
    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=escape_for_terminal(segment.text))


def get_console(stderr: bool = False) -> Console:
    """Return a console for standard output, or for standard error with `stderr`."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else PIPED_WIDTH
    return _EscapingConsole(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def show_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    """Print `diagnostics` to standard error, with the severity and the carets in color."""
    for diagnostic in diagnostics:
        style = "bold red" if diagnostic.severity == "error" else "bold yellow"
        text = Text(f"{diagnostic}\n")
        text.stylize(style, 0, len(diagnostic.severity))
        text.highlight_regex(r"(?m)\^+$", style)
        get_console(stderr=True).print(text, soft_wrap=True)


def show_notes(error: BaseException, *first_lines: str) -> None:
    """Print `first_lines`, then the notes that were added to `error`, to standard error."""
    for line in *first_lines, *getattr(error, "__notes__", ()):
        get_console(stderr=True).print(line, soft_wrap=True)
