"""`taskgraph new`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from taskgraph.cli.console import get_console, show_diagnostics
from taskgraph.diagnostics import make_error, make_printable


def new(
    table: Annotated[Path | None, typer.Argument(metavar="[TABLE]", help="Your table, a row for each example.")] = None,
    goal: Annotated[str | None, typer.Option("--goal", metavar="COLUMN", help="The column to predict.")] = None,
    via: Annotated[
        list[str] | None,
        typer.Option("--via", metavar="COLUMN", help="A label to predict on the way to the goal. May be repeated."),
    ] = None,
    template: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Copy a shipped spec and its simulated table: pom, cxd or parsing."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="The spec to write; by default named after the table."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="data.OPTION=VALUE", help="An option of `data`, as in data.group=speaker."),
    ] = None,
) -> None:
    """Write a first spec, from a table or from a template."""
    if template and not (table or goal or via or settings):
        from taskgraph.scaffold.templates import copy_template

        out = _choose_output_path(out, template)
        written_files = f"{out} and {copy_template(template, out)}"
    elif table and not template:
        from taskgraph.scaffold.spec_writer import write_spec

        out = _choose_output_path(out, table.name.split(".")[0].replace("*", "") or "spec")
        show_diagnostics(write_spec(table, goal, via or (), settings or (), out))
        spec_lines = out.read_text(encoding="utf-8").split("\n")
        get_console().print("\n".join(map(make_printable, spec_lines)), soft_wrap=True)
        written_files = str(out)
    else:
        hint = "write `taskgraph new TABLE --goal COLUMN`, or `taskgraph new --template pom`"
        raise make_error("`new` takes either a table or a template", hint=hint)
    summary = f"Wrote {written_files}. Next: taskgraph run {shlex.quote(str(out))}"
    get_console().print(make_printable(summary), soft_wrap=True)


def _choose_output_path(out: Path | None, name: str) -> Path:
    """Return `out`, or `name`.tg inside it if it is a directory. Raise `SpecError` if that file exists."""
    out = out or Path()
    path = out / f"{name}.tg" if out.is_dir() else out
    if path.exists():
        raise make_error(
            f"{path} exists, and `new` overwrites nothing", hint="remove it, or name another file with --out"
        )
    return path
