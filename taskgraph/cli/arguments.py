"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from taskgraph.diagnostics import make_error

# For the commands that read a spec.
SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A .tg file.")]
DataFile = Annotated[Path | None, typer.Option("--data", metavar="FILE", help="A table to use instead of the spec's.")]
Variants = Annotated[
    list[str] | None, typer.Option("--variant", metavar="NAME", help="Only this variant or sweep. May be repeated.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME.OPTION=VALUE", help="Set an option, as in train.epochs=5. May be repeated."),
]

# For the commands that use a saved run.
RunDirectory = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.")]
Variant = Annotated[str | None, typer.Option(metavar="NAME", help="The variant; by default base, or the only one.")]
Fold = Annotated[str | None, typer.Option(metavar="NAME", help="Use only the models of this fold.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Use only the models of this seed.")]
Given = Annotated[
    list[str] | None,
    typer.Option(metavar="TASK", help="Feed this task's true label to the next task. May be repeated."),
]
Accept = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Predict although this column has drifted from training. May be repeated."),
]
AcceptCode = Annotated[
    bool, typer.Option("--accept-code", help="Continue although a registered net or source has changed since training.")
]
Joins = Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="A new file for one of the spec's joins.")]
ReadSettings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="data.OPTION=VALUE", help="Read the table with other options than in training."),
]


def parse_joins(arguments: list[str] | None) -> dict[str, Path]:
    """Parse the `OLD=NEW` `arguments` of `--join` into a mapping from the spec's file to its replacement."""
    replacements = dict(argument.partition("=")[::2] for argument in arguments or [])
    if not all(replacements.values()):
        hint = "write --join frames.csv=new/frames.csv"
        raise make_error("`--join` needs the spec's file and the new one", hint=hint)
    return {old_file: Path(new_file) for old_file, new_file in replacements.items()}
