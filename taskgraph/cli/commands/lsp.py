"""`taskgraph lsp`."""

from typing import Annotated

import typer


def lsp(
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = True,  # some editors always pass it
) -> None:
    """Run the language server for an editor, over standard input and output."""
    from importlib.util import find_spec

    if find_spec("pygls") is None:
        typer.echo('error: the language server needs pygls: pip install "taskgraph-dsl[lsp]"', err=True)
        raise typer.Exit(1)
    from taskgraph.lsp.language_server import server

    server.start_io()
