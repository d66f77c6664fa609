"""The `taskgraph` command. Exit status: 0 for success, 2 for an error in the spec or the data, 1 for any other."""

import atexit
import gc
import io
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated

import typer

from taskgraph.cli import commands
from taskgraph.cli.console import show_diagnostics, show_notes
from taskgraph.diagnostics import SpecError
from taskgraph.runtime.resources import disable_arrow_reservation, translate_memory_errors

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in iter_modules(commands.__path__):
    app.command()(getattr(import_module(f"{commands.__name__}.{module.name}"), module.name))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"taskgraph {version('taskgraph-dsl')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train and compare hierarchies of prediction tasks, from a spec."""


def _skip_final_gc() -> None:
    """Skip the garbage collection at exit, which takes half a second over the million objects that torch creates."""
    if "triton" not in sys.modules:  # transformers imports it, and it reports every remaining object as a leak
        gc.freeze()


def main() -> None:
    """Run the command line, and turn expected errors into messages and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot otherwise encode ε or a drawing
        sys.stdout.reconfigure(encoding="utf-8")
    disable_arrow_reservation()
    atexit.register(_skip_final_gc)
    try:
        with translate_memory_errors():
            app(prog_name="taskgraph", windows_expand_args=False)  # the commands expand wildcards themselves
    except SpecError as error:
        show_diagnostics(error.diagnostics)
        show_notes(error)
        sys.exit(2)
    except (OSError, MemoryError) as error:
        show_notes(error, f"error: {error}")
        sys.exit(1)
