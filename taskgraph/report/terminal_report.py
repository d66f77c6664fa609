"""The report in a terminal: tables first, and the verdict last, where it stays on the screen."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from textwrap import fill

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from taskgraph.evaluation.comparisons import BETTER, WORSE
from taskgraph.report.table_formats import ResultTable, TextTable
from taskgraph.report.verdict import Verdict

MAX_PRINTED_ROWS = 60
MIN_LABEL_WIDTH = 10  # characters; a wider label column may be wrapped to this
MIN_HEADING_WIDTH = 11  # characters, for a heading that is wrapped
RANGE_SEPARATOR = re.compile(r"(?<=\d) to (?=\d)")
SPACE_BEFORE_INTERVAL = re.compile(r" (?=[(±])")
VERDICT_STYLES = {BETTER: "bold green", WORSE: "bold red"}

type Column = list[str]  # the heading, and then the cells


def render_report(tables: Mapping[str, ResultTable], verdict: Verdict, names: Sequence[str] = ()) -> Group:
    """Render those of `tables` that are in `names`, by default the main ones, followed by `verdict`."""
    main_texts = [text for table in tables.values() for text in table.texts if text.is_main]
    texts = [text for name in names for text in tables[name].texts] or main_texts
    summary = Table.grid(padding=(0, 1))
    for index, sentence in enumerate(verdict.conclusions):
        summary.add_row("*", Text(sentence, "bold" if index == 0 else ""))
    for sentence in verdict.caveats:
        summary.add_row("!", Text(sentence), style="yellow")
    for sentence in verdict.notes:
        summary.add_row("-", Text(f"Note: {sentence}"))
    return Group(*map(_ResponsiveTable, texts), Text(), summary)


def render_tables(texts: Iterable[TextTable]) -> Group:
    """Render `texts` to fit the terminal's width."""
    return Group(*map(_ResponsiveTable, texts))


@dataclass
class _ResponsiveTable:
    """A table that never truncates a number.

    In a narrow terminal, intervals move below their values, and then the last columns move into a separate table.
    """

    text: TextTable

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        text = self.text
        rows = text.rows[:MAX_PRINTED_ROWS]
        columns = [[heading, *(row[index] for row in rows)] for index, heading in enumerate(text.header)]
        label_columns = columns[: text.label_count]
        value_columns = [[RANGE_SEPARATOR.sub("–", cell) for cell in column] for column in columns[text.label_count :]]
        if not _fits_with_padding([*label_columns, *value_columns], options.max_width):
            value_columns = [_wrap_column(column) for column in value_columns]
        label_width = sum(min(_measure_width(column), MIN_LABEL_WIDTH) + 1 for column in label_columns)
        available_width = options.max_width - label_width + 1
        yield Text()
        yield Text(text.title, "bold")
        while value_columns:
            right_edges = accumulate(_measure_width(column) + 1 for column in value_columns)
            column_count = max(1, sum(edge <= available_width for edge in right_edges))
            yield _build_table(label_columns, value_columns[:column_count], options.max_width)
            value_columns = value_columns[column_count:]
        if len(text.rows) > MAX_PRINTED_ROWS:
            yield Text(f"... and {len(text.rows) - MAX_PRINTED_ROWS:,} more rows in the run directory's tables")


def _measure_width(cells: Sequence[str]) -> int:
    return max((cell_len(line) for cell in cells for line in cell.split("\n")), default=0)


def _fits_with_padding(columns: Sequence[Column], width: int) -> bool:
    """Return whether `columns` fit in `width` with two spaces between them."""
    return sum(_measure_width(column) + 2 for column in columns) - 2 <= width


def _wrap_column(column: Column) -> Column:
    """Wrap the heading of `column`, and move each interval below its value."""
    heading, *cells = column
    heading_width = max(_measure_width(heading.split()), MIN_HEADING_WIDTH)
    wrapped_cells = [SPACE_BEFORE_INTERVAL.sub("\n", cell) for cell in cells]
    return [fill(heading, heading_width, break_on_hyphens=False), *wrapped_cells]


def _build_table(label_columns: Sequence[Column], value_columns: Sequence[Column], width: int) -> Table:
    padding = 1 if _fits_with_padding([*label_columns, *value_columns], width) else 0
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, padding), header_style="")
    for heading, *_ in label_columns:
        table.add_column(Text(heading), overflow="fold")
    for heading, *_ in value_columns:
        table.add_column(Text(heading), justify="left" if heading == "verdict" else "right", no_wrap=True)
    _, *rows = zip(*label_columns, *value_columns, strict=True)
    for *cells, last_cell in rows:
        table.add_row(*map(Text, cells), Text(last_cell, VERDICT_STYLES.get(last_cell, "")))
    return table
