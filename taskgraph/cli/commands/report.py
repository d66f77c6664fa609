"""`taskgraph report`."""

from pathlib import Path
from typing import Annotated

import typer

from taskgraph.cli.console import get_console, show_diagnostics


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.", show_default=False)],
    tables: Annotated[
        list[str] | None, typer.Option("--table", metavar="NAME", help="Print this table in place of the main one.")
    ] = None,
    pdf: Annotated[bool, typer.Option("--pdf", help="Write the report again, with every figure as PDF too.")] = False,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="DIR", help="Write the report here, and not in the run directory."),
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="names.NODE=TEXT", help="Give a display name.")
    ] = None,
) -> None:
    """Print a run's tables, or write its report again with display names and PDF figures."""
    from taskgraph.report.report import HTML_FILE, build_report
    from taskgraph.storage.result_files import read_results
    from taskgraph.storage.run_record import load_renamed_spec, read_finished_record

    record = read_finished_record(run)
    spec = load_renamed_spec(run, record, settings or (), show_diagnostics)
    built_report = build_report(read_results(run, record, spec))
    get_console().print(built_report.terminal(tables or ()))
    if out or pdf:
        output_directory = out or run
        built_report.write(output_directory, pdf)
        get_console().print(
            f"\nReport: {output_directory / HTML_FILE}\nFigures: {output_directory / 'figures'}", soft_wrap=True
        )
