"""`taskgraph export`."""

from pathlib import Path
from typing import Annotated

import typer

from taskgraph.cli.arguments import AcceptCode, Fold, RunDirectory, Seed, Variant
from taskgraph.cli.console import get_console


def export(
    run: RunDirectory,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="A .onnx file, or .pt2 for torch.export.")
    ] = Path("model.onnx"),
    variant: Variant = None,
    fold: Fold = None,
    seed: Seed = None,
    accept_code: AcceptCode = False,
) -> None:
    """Write a run's models as one graph, for use without taskgraph."""
    import json

    from taskgraph.api.saved_run import open_run

    model = open_run(run).model(variant, fold=fold, seed=seed, accept_code=accept_code)
    model_path, description_path = model.export(out)
    description = json.loads(description_path.read_bytes())
    console = get_console()
    for section, detail_key in ("inputs", "supply"), ("outputs", "holds"):
        console.print(section.capitalize(), style="bold")
        for port in description[section]:
            shape = ", ".join(map(str, port["shape"]))
            console.print(f"  {port['name']}: {port['type']} ({shape}). {port[detail_key]}", soft_wrap=True)
    summary = f"Wrote {model_path}. {description_path} lists the columns, categories and classes in order."
    console.print(summary, soft_wrap=True)
