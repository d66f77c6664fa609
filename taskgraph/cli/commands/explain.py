"""`taskgraph explain`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taskgraph.cli.arguments import Accept, AcceptCode, Joins, ReadSettings, RunDirectory, Variant, parse_joins
from taskgraph.cli.console import get_console, show_diagnostics
from taskgraph.diagnostics import make_error
from taskgraph.runtime.progress import show_progress

if TYPE_CHECKING:
    from collections.abc import Iterable

    from taskgraph.report.table_formats import TextTable

PRINTED_ROW_COUNT = 10  # rows of a table that are explained when there is no `--out`


def explain(
    run: RunDirectory,
    table: Annotated[
        Path | None, typer.Argument(metavar="[TABLE]", help="Rows to explain one by one, or - for standard input.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="Write it all to a .csv, .tsv or .parquet file.")
    ] = None,
    variant: Variant = None,
    task: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this task. May be repeated.")] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The table that the run was trained on, if it has moved.")
    ] = None,
    join: Joins = None,
    accept: Accept = None,
    accept_code: AcceptCode = False,
    settings: ReadSettings = None,
) -> None:
    """Show which features each task's predictions depend on; with a table, for each of its rows."""
    if table and data:
        raise make_error("`--data` is for explaining the run's own test rows", hint="give either TABLE or --data")
    if not table and (join or accept or settings):
        raise make_error("`--join`, `--accept` and `--set` say how to read a TABLE, and none is given")
    from taskgraph.api.saved_run import open_run

    saved_run = open_run(run)
    tasks = task or []
    # Imported only now, so that a wrong RUN is reported without the delay.
    import pyarrow as pa

    from taskgraph.api import explanations
    from taskgraph.inference import input_rows
    from taskgraph.report.row_explanations import format_row_explanations

    if out:
        explanations.check_output(out)
    if table is None:
        with show_progress(get_console(stderr=True)) as progress:
            importance = saved_run.build_importance_table(variant, data, tasks, accept_code, show_diagnostics, progress)
        _print_tables(importance.texts)
        if out:
            explanations.write_output(iter([pa.Table.from_pylist(importance.records)]), out)
            get_console(stderr=True).print(f"Wrote {out}", soft_wrap=True)
        return

    model = saved_run.model(variant, settings=settings or (), accept_code=accept_code)
    explained_tasks = tasks or ([] if out else model.ensemble.plan.goals)
    source = sys.stdin.buffer if str(table) == "-" else table
    with input_rows.open_rows(source) as rows, show_progress(get_console(stderr=True)) as progress:
        new_rows = explanations.NewRows(rows, parse_joins(join), accept or [], None if out else PRINTED_ROW_COUNT)
        row_count, parts = explanations.explain_rows(
            saved_run.results, model.ensemble, new_rows, explained_tasks, show_diagnostics, progress
        )
        if out:
            explanations.write_output(parts, out)
        records = [record for part in parts for record in part.to_pylist()]
    _print_tables(format_row_explanations(records))
    console = get_console(stderr=True)
    if out:
        noun = "row" if row_count == 1 else "rows"
        console.print(f"Wrote the explanations of {row_count:,} {noun} to {out}", soft_wrap=True)
    elif row_count > PRINTED_ROW_COUNT:
        console.print(f"\nThese are the first {PRINTED_ROW_COUNT} of {row_count:,} rows. For all, add --out FILE.")


def _print_tables(tables: Iterable[TextTable]) -> None:
    from taskgraph.report.terminal_report import render_tables

    get_console().print(render_tables(tables), end="")
