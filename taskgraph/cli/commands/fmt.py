"""`taskgraph fmt`."""

import glob
from pathlib import Path
from typing import Annotated

import typer

from taskgraph.cli.console import get_console


def fmt(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SPEC]...", help="Files, or directories of .tg files. Default: the current one."),
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Change nothing; exit 1 if a file would change.")] = False,
) -> None:
    """Format specs in the standard layout, keeping their comments and meaning."""
    from taskgraph.api.specs import format_file
    from taskgraph.diagnostics import Diagnostic, SpecError, make_error

    files = [file for path in paths or [Path()] for file in _find_specs(path)]
    if not files:
        raise make_error("there is no .tg file here", hint="name one: taskgraph fmt SPEC")
    has_changes = False
    errors: list[Diagnostic] = []
    for file in files:
        try:
            if format_file(file, write=not check):
                get_console().print(f"{'would format' if check else 'formatted'} {file}", soft_wrap=True)
                has_changes = True
        except SpecError as error:
            errors += error.diagnostics
    if errors:
        raise SpecError(*errors)
    raise typer.Exit(1 if check and has_changes else 0)


def _find_specs(path: Path) -> list[Path]:
    """Return the files that `path` names: itself, a directory's specs, or the matches of a wildcard.

    A Windows shell passes wildcards on unexpanded.
    """
    if path.is_dir():
        return sorted(path.glob("*.tg"))
    matches = [] if path.exists() else sorted(glob.glob(str(path)))
    return [Path(match) for match in matches] or [path]
