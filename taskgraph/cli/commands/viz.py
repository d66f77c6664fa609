"""`taskgraph viz`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taskgraph.cli.arguments import Settings
from taskgraph.cli.console import get_console, show_diagnostics
from taskgraph.diagnostics import format_list, make_error

if TYPE_CHECKING:
    from taskgraph.graph.plan import Plan, Spec

MAX_LISTED_NAMES = 30


def viz(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="[SPEC|RUN]",
            help="A .tg file or a run directory; by default the only spec here.",
            show_default=False,
        ),
    ] = Path(),
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="Write a .svg, .png, .pdf, .dot or .mmd file.")
    ] = None,
    variant: Annotated[
        str | None, typer.Option("--variant", metavar="NAME", help="The variant to draw; by default the first.")
    ] = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="Leave out the settings: columns, nets, losses and constraints.")
    ] = False,
    settings: Settings = None,
) -> None:
    """Draw a spec's graph, or a run's with its scores, in the terminal or into a file."""
    from taskgraph.api.drawing import draw_text, save_drawing
    from taskgraph.api.specs import load_spec
    from taskgraph.storage.run_record import RECORD_FILE
    from taskgraph.visualization.score_annotations import ScoreAnnotations, read_score_annotations

    if (path / RECORD_FILE).exists():
        spec = _load_run_spec(path, settings)
        plan = _select_plan(spec, variant)
        annotations = read_score_annotations(path, plan.name)
    else:
        path = _find_only_spec(path) if path.is_dir() else path
        spec = load_spec(path, settings or ())
        show_diagnostics(spec.warnings)
        plan = _select_plan(spec, variant)
        annotations = ScoreAnnotations(notes={}, losses={})
    console = get_console()
    if out:
        save_drawing(plan, out, annotations.notes, annotations.losses, plain=plain)
        console.print(f"Drew {path} ({plan.name}) in {out}", soft_wrap=True)
        return
    console.print(f"{path} ({plan.name})\n", style="bold")
    console.print(draw_text(plan, console.width, annotations.notes, annotations.losses, plain=plain), end="\n\n")
    for stage in plan.longest_alternative.stages:
        console.print(f"Stage {stage.name}: {format_list(stage.tasks)}")
    if other_variants := [name for name in spec.plans if name != plan.name]:
        console.print(f"Other variants (--variant NAME): {format_list(other_variants, MAX_LISTED_NAMES)}")


def _load_run_spec(directory: Path, settings: list[str] | None) -> Spec:
    """Load the spec of the run in `directory`, with only the variants that were trained."""
    from taskgraph.storage.run_record import load_renamed_spec, read_finished_record

    record = read_finished_record(directory)
    spec = load_renamed_spec(directory, record, settings or (), show_diagnostics)
    source = replace(spec.source, name=f"the run in {directory}")
    return replace(spec, source=source, plans={name: spec.plans[name] for name in record.variants})


def _select_plan(spec: Spec, variant: str | None) -> Plan:
    """Return the plan of `variant`, or else the first of `spec`. Raise `SpecError` if `variant` is a sweep."""
    plans = spec.select([variant or next(iter(spec.plans))])
    if len(plans) > 1:
        hint = f"draw one: --variant '{plans[0].name}'"
        raise make_error(f"`{variant}` is a sweep of {len(plans)} variants", hint=hint)
    return plans[0]


def _find_only_spec(directory: Path) -> Path:
    """Return the only spec in `directory`, or else the only one within two levels of subdirectories."""
    paths = _glob_visible_files(directory, "*.tg")
    if len(paths) != 1:
        nested_paths = _glob_visible_files(directory, "*/*.tg") + _glob_visible_files(directory, "*/*/*.tg")
        paths += [path for path in nested_paths if not path.with_name("run.json").exists()]  # not the copies in runs
    if not paths:
        hint = "name one: taskgraph viz path/to/spec.tg"
        raise make_error(f"there is no .tg file in {directory.resolve()}", hint=hint)
    if len(paths) > 1:
        lines = [f"there are {len(paths)} specs here:", *(f"  {path}" for path in paths[:MAX_LISTED_NAMES])]
        if len(paths) > MAX_LISTED_NAMES:
            lines.append("  ...")
        raise make_error("\n".join(lines), hint=f"name one: taskgraph viz {paths[0]}")
    return paths[0]


def _glob_visible_files(directory: Path, pattern: str) -> list[Path]:
    """List the files in `directory` that match `pattern`, except hidden ones and those in hidden directories."""
    paths = (path for path in sorted(directory.glob(pattern)) if path.is_file())
    return [path for path in paths if not any(part.startswith(".") for part in path.relative_to(directory).parts)]
