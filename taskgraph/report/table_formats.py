"""Tables, and their CSV, Markdown and LaTeX forms. Each form escapes text that comes from users."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from taskgraph.escaping import escape_for_spreadsheet, escape_markdown
from taskgraph.report.formatting import SIMULATED, SUBROW_PREFIX, ScoreText
from taskgraph.visualization.graph_figure import escape_control_characters

type Record = dict[str, Any]

NAME_COLUMNS = ("variant", "reference", "task", "goal", "by")  # those that hold names from the spec
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"}
    | {"±": r"$\pm$", "–": "--", "·": r"\quad{}", "ε": r"$\varepsilon$", "×": r"$\times$", "∞": r"$\infty$"}
    | {"²": "$^2$", "“": "``", "”": "''"}
)


@dataclass
class TextTable:
    """A table for display, with formatted cells and a caption."""

    caption: str
    header: Sequence[str]
    label_count: int  # the leading columns, which identify a row; the rest are numbers, except a verdict
    rows: list[Sequence[str]] = field(default_factory=list)
    is_simulated: bool = False
    is_main: bool = False  # whether a run prints it

    def add_row(self, cells: Iterable[str], is_simulated: bool = False) -> None:
        """Append a row of `cells`. If `is_simulated` for any row, the title says so."""
        self.rows.append(list(map(escape_control_characters, cells)))
        self.is_simulated |= is_simulated

    def finalize(self, display_names: Mapping[str, str]) -> None:
        """Apply `display_names` to nodes and variants, and give the intervals of each column a single form."""

        def rename(cell: str) -> str:
            prefix = SUBROW_PREFIX if cell.startswith(SUBROW_PREFIX) else ""
            name = cell.removeprefix(prefix)
            return prefix + escape_control_characters(display_names.get(name, name))

        columns = list(zip(*self.rows, strict=True))
        for index, cells in enumerate(columns):
            if index < self.label_count and self.header[index] in NAME_COLUMNS:
                columns[index] = tuple(map(rename, cells))
            elif _has_range(cells):
                columns[index] = tuple(map(_to_range, cells))
        self.rows = list(zip(*columns, strict=True))

    @property
    def title(self) -> str:
        """The escaped caption, after a warning if the data are simulated."""
        caption = escape_control_characters(self.caption)
        return f"{SIMULATED}. {caption}" if self.is_simulated else caption

    @property
    def is_numeric(self) -> list[bool]:
        """Whether each column holds numbers, and so is right-aligned."""
        return [index >= self.label_count and name != "verdict" for index, name in enumerate(self.header)]

    @property
    def _publication_rows(self) -> list[Sequence[str]]:
        """The rows with the intervals of all the columns in a single form, which takes more width."""
        if not any(_has_range(row[self.label_count :]) for row in self.rows):
            return self.rows
        return [list(map(_to_range, row)) for row in self.rows]

    def to_markdown(self) -> str:
        """Return the title and a pipe table."""
        alignments = ["--:" if is_numeric else ":--" for is_numeric in self.is_numeric]
        header, *rows = (list(map(escape_markdown, row)) for row in (self.header, *self._publication_rows))
        lines = [f"| {' | '.join(row)} |" for row in (header, alignments, *rows)]
        return "\n".join([escape_markdown(self.title), "", *lines, ""])

    def to_latex(self) -> str:
        """Return a `table*` environment in the style of booktabs."""
        alignments = "".join("r" if is_numeric else "l" for is_numeric in self.is_numeric)
        lines = [
            r"\begin{table*}  % needs \usepackage{booktabs}",
            r"\centering\small",
            rf"\caption{{{self.title.translate(LATEX_ESCAPES)}}}",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            self._format_latex_row(self.header),
            r"\midrule",
            *map(self._format_latex_row, self._publication_rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table*}",
        ]
        return "\n".join([*lines, ""])

    def _format_latex_row(self, cells: Sequence[str]) -> str:
        escaped_cells = []
        for cell, is_numeric in zip(cells, self.is_numeric, strict=True):
            escaped = cell.translate(LATEX_ESCAPES)
            escaped_cells.append(re.sub(r"-(?=\d)", "$-$", escaped) if is_numeric else escaped)  # a true minus sign
        return " & ".join(escaped_cells) + r" \\"


@dataclass
class ResultTable:
    """One of the report's tables: unrounded `records` for programs, and formatted `texts` for display."""

    records: list[Record] = field(default_factory=list)
    texts: list[TextTable] = field(default_factory=list)

    def to_csv(self) -> str:
        """Return the records as CSV, escaped so that a spreadsheet runs no cell as a formula."""
        frame = pd.DataFrame(map(_escape_record, self.records), dtype=object)
        return frame.to_csv(index=False, lineterminator="\r\n")


def _has_range(cells: Iterable[str]) -> bool:
    """Return whether any of `cells` has the form "value (low to high)"."""
    return any(cell.endswith(")") for cell in cells)


def _to_range(cell: str) -> str:
    return cell.as_range if isinstance(cell, ScoreText) else cell


def _escape_record(record: Record) -> Record:
    return {key: escape_for_spreadsheet(value) if isinstance(value, str) else value for key, value in record.items()}
