"""`taskgraph run`."""

from pathlib import Path
from typing import Annotated

import typer

from taskgraph.cli.arguments import DataFile, Settings, SpecFile, Variants
from taskgraph.cli.console import get_console, show_diagnostics, show_notes

INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT, the shell's convention


def run(
    spec: SpecFile,
    data: DataFile = None,
    variant: Variants = None,
    ablate: Annotated[
        bool, typer.Option("--ablate", help="Also train the base without each intermediate task, and without all.")
    ] = False,
    baselines: Annotated[
        bool, typer.Option("--baselines", help="Also compare with a tuned linear model and boosted trees.")
    ] = False,
    seeds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Repeat with this many seeds.")] = None,
    settings: Settings = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="DIR",
            help="The run directory; by default a new one in runs/. A stopped run resumes.",
        ),
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Cores to use; by default all.")] = None,
    device: Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")] = "auto",
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Train on this Dask scheduler.")] = None,
) -> None:
    """Train every variant of a spec, compare them, and write a run directory."""
    from taskgraph.api.runner import run_spec
    from taskgraph.api.specs import load_spec

    overrides = list(settings or [])
    if seeds:
        overrides.append(f"train.seeds={seeds}")
    loaded_spec = load_spec(spec, overrides, data)
    try:
        finished_run = run_spec(
            loaded_spec,
            None,
            variants=variant or [],
            ablate=ablate,
            baselines=baselines,
            out=out,
            jobs=jobs,
            device=device,
            cluster=cluster,
            output=get_console(stderr=True),
            warn=show_diagnostics,
        )
    except KeyboardInterrupt as error:
        show_notes(error, "Stopped.")
        raise typer.Exit(INTERRUPTED_EXIT_STATUS) from None
    get_console().print(finished_run.report.terminal())
    get_console().print(f"\nReport: {finished_run.folder / 'report.html'}", soft_wrap=True)
