"""`taskgraph serve`."""

from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

from taskgraph.cli.arguments import Accept, AcceptCode, Fold, Given, RunDirectory, Seed, Variant
from taskgraph.cli.console import get_console
from taskgraph.serving.request_limits import MAX_MEGABYTES, MAX_RECORDS


def serve(
    run: RunDirectory,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 accepts other machines, with no authentication.")
    ] = "127.0.0.1",
    variant: Variant = None,
    given: Given = None,
    fold: Fold = None,
    seed: Seed = None,
    accept: Accept = None,
    accept_code: AcceptCode = False,
    max_rows: Annotated[int, typer.Option(metavar="N", min=1, help="The maximum records in a request.")] = MAX_RECORDS,
    max_megabytes: Annotated[
        float, typer.Option(metavar="N", min=0, help="The maximum size of a request.")
    ] = MAX_MEGABYTES,
) -> None:
    """Answer requests for predictions over HTTP."""
    if not all(map(find_spec, ("fastapi_offline", "uvicorn"))):
        typer.echo('error: the server needs FastAPI and uvicorn: pip install "taskgraph-dsl[serve]"', err=True)
        raise typer.Exit(1)
    from taskgraph.api.saved_run import open_run
    from taskgraph.serving.http_server import run_server

    model = open_run(run).model(variant, fold=fold, seed=seed, accept_code=accept_code)
    app = model.app(given=given or (), accept=accept or (), max_rows=max_rows, max_megabytes=max_megabytes)
    run_server(app, host, port, partial(get_console(stderr=True).print, soft_wrap=True))
