"""`taskgraph predict`."""

import io
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from taskgraph.cli.arguments import (
    Accept,
    AcceptCode,
    Fold,
    Given,
    Joins,
    ReadSettings,
    RunDirectory,
    Seed,
    Variant,
    parse_joins,
)
from taskgraph.cli.console import get_console, show_diagnostics
from taskgraph.escaping import escape_for_terminal


def predict(
    run: RunDirectory,
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="New rows, or - for standard input. No labels are needed.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="A .csv, .tsv, .parquet or .conllu file; by default CSV is printed."
        ),
    ] = None,
    variant: Variant = None,
    given: Given = None,
    fold: Fold = None,
    seed: Seed = None,
    join: Joins = None,
    accept: Accept = None,
    accept_code: AcceptCode = False,
    settings: ReadSettings = None,
) -> None:
    """Predict every task for new rows, with the mean of a run's models."""
    from taskgraph.api.saved_run import open_run

    joins = parse_joins(join)
    model = open_run(run).model(variant, fold=fold, seed=seed, settings=settings or (), accept_code=accept_code)
    with suppress(BrokenPipeError):  # as under `| head`
        terminal_buffer = io.BytesIO()  # so that control characters in ids and classes can be escaped
        target = out or (terminal_buffer if sys.stdout.isatty() else sys.stdout.buffer)
        data = sys.stdin.buffer if str(table) == "-" else table
        row_count = model.predict_to(
            target, data, given=given or (), joins=joins, accept=accept or (), warn=show_diagnostics
        )
        sys.stdout.write(escape_for_terminal(terminal_buffer.getvalue().decode()))
        if out:
            noun = "row" if row_count == 1 else "rows"
            get_console(stderr=True).print(f"Wrote {row_count:,} {noun} to {out}", soft_wrap=True)
