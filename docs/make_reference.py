"""Generates reference.md from the option models. Run it as `python docs/make_reference.py`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from taskgraph.graph import option_docs
from taskgraph.graph.options.column_options import COLUMN_FUNCTIONS
from taskgraph.graph.options.option_model import Choice, Options
from taskgraph.graph.options.source_options import SOURCES
from taskgraph.graph.statements import OPTION_MODELS, STATEMENT_SHAPES

REFERENCE_PATH = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Options

Every option of the [language](reference/language.md). A default of `auto` is decided from the spec or the data.
The *gate* is the check that undoes a training step if it breaks a task's [constraint](concepts/constraint.md).
`python docs/make_reference.py` writes this page from the models that check a spec."""
OPTION_HEADERS = ("Option", "Takes", "Default", "Meaning")


def format_table(headers: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """Format `rows` as a Markdown table under `headers`."""
    lines = [f"| {' | '.join(headers)} |", "|---" * len(headers) + "|"]
    for row in rows:
        cells = (cell.replace("|", "\\|") for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def iter_option_rows(model: type[Options]) -> Iterator[list[str]]:
    """Yield a row of `OPTION_HEADERS` for each option of `model`."""
    for name, field in model.model_fields.items():
        default = "required" if field.is_required() else f"`{option_docs.format_default(model, name)}`"
        accepted_values = option_docs.describe_accepted_values(name, field)
        yield [f"`{name}`", accepted_values, default, option_docs.get_description(field)]


def format_choice_table(first_header: str, choices: Iterable[type[Choice]]) -> str:
    """Format a table with the signature, the meaning and the arguments of each of `choices`."""
    rows = []
    for choice in choices:
        arguments = []
        for name, accepted_values, default, description in iter_option_rows(choice):
            default_text = "" if default == "required" else f" (default {default})"
            description_text = f". {description}" if description else ""
            arguments.append(f"{name}: {accepted_values}{default_text}{description_text}")
        signature = f"`{option_docs.format_signature(choice)}`"
        rows.append([signature, option_docs.describe_choice(choice), "<br>".join(arguments)])
    return format_table((first_header, "Meaning", "Arguments"), rows)


def iter_sections() -> Iterator[str]:
    """Yield the blocks of the page. A choice is documented under the first statement that accepts it."""
    yield INTRODUCTION
    documented_choices: set[type[Choice]] = set()
    for kind, shape in STATEMENT_SHAPES.items():
        if kind in OPTION_MODELS or kind in ("input", "column"):
            yield f"## {kind}\n\n{shape.description}\n\n```\n{shape.example}\n```"
        if kind == "input":
            yield format_choice_table("Source", SOURCES)
        if kind == "column":
            yield format_choice_table("Value", COLUMN_FUNCTIONS)
        if model := OPTION_MODELS.get(kind):
            yield format_table(OPTION_HEADERS, iter_option_rows(model))
            choices = [choice for field in model.model_fields.values() for choice in option_docs.list_choices(field)]
            new_choices = [choice for choice in choices if choice not in documented_choices]
            if new_choices:
                yield format_choice_table("Value", new_choices)
                documented_choices.update(new_choices)


def render_reference() -> str:
    """Return the text of reference.md."""
    return "\n\n".join(iter_sections()) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
