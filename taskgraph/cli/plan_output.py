"""Prints plans: the first in full, and each other as its difference from the first."""

from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from taskgraph.cli.console import get_console
from taskgraph.diagnostics import make_printable
from taskgraph.graph.plan import BASE_VARIANT, Plan
from taskgraph.graph.plan_summary import SummaryLine, diff_plans, group_lines, summarize_plan

MAX_LINE_WIDTH = 110
CONTINUATION_INDENT = " " * 8
OPTION_INDENT = " " * 10


def show_plans(plans: Sequence[Plan]) -> None:
    """Print the first of `plans` in full, and what differs from it in each of the others."""
    console = get_console()
    width = min(console.width, MAX_LINE_WIDTH)
    first_plan, *other_plans = plans
    sections = [(_format_title(first_plan), summarize_plan(first_plan))]
    for plan in other_plans:
        sections.append((_format_title(plan, f"  (what differs from {first_plan.name})"), diff_plans(plan, first_plan)))
    output_lines: list[Text] = []
    for title, statements in sections:
        output_lines.append(title)
        for statement in group_lines(statements):
            output_lines += _format_statement(statement, width)
        output_lines.append(Text())
    console.print(Text("\n").join(output_lines[:-1]), soft_wrap=True)


def _format_title(plan: Plan, note: str = "") -> Text:
    if plan.candidates:
        note += f"  (each fold chooses among {len(plan.candidates)} candidates)"
    name = plan.name if plan.name == BASE_VARIANT else f"variant {plan.name}"
    return Text.assemble((make_printable(name), "bold"), (note, "dim"))


def _format_statement(statement: SummaryLine, width: int) -> Iterator[Text]:
    """Yield `statement` on one line if it fits `width`, and otherwise wrapped, with its options below it."""
    header = make_printable(" ".join(filter(None, (statement.name, statement.values))))
    options = [make_printable(f"{name} = {value}") for name, value in statement.options.items()]
    prefix = Text.assemble("  ", (f"{statement.kind:5} ", "cyan"))
    single_line = f"{header} {{ {', '.join(options)} }}".lstrip() if options else header
    if len(prefix) + len(single_line) <= width:
        yield prefix + single_line
        return
    first_line, *continuation_lines = _wrap_items(header.split(", "), width - len(CONTINUATION_INDENT))
    yield prefix + first_line
    for line in continuation_lines:
        yield Text(CONTINUATION_INDENT + line)
    for line in _wrap_items(options, width - len(OPTION_INDENT)):
        yield Text(OPTION_INDENT + line, "dim")


def _wrap_items(items: Iterable[str], width: int) -> list[str]:
    """Join `items` with commas, into lines of at most `width` that break only between items."""
    lines: list[str] = []
    for item in items:
        if lines and len(f"{lines[-1]}, {item},") <= width:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return [f"{line}," for line in lines[:-1]] + lines[-1:]
