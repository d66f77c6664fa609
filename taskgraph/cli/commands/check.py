"""`taskgraph check`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taskgraph.cli.arguments import DataFile, Settings, SpecFile, Variants
from taskgraph.cli.console import get_console, show_diagnostics
from taskgraph.diagnostics import format_list, make_printable
from taskgraph.graph.levels import collect_levels
from taskgraph.graph.options.level_options import format_level

if TYPE_CHECKING:
    from taskgraph.features.variant_data import VariantData


def check(
    spec: SpecFile,
    variant: Variants = None,
    settings: Settings = None,
    data: DataFile = None,
    spec_only: Annotated[bool, typer.Option("--spec-only", help="Do not read the table.")] = False,
) -> None:
    """Show the errors and warnings of a spec and its table, then its plan with every default filled in."""
    from taskgraph.api.specs import load_spec
    from taskgraph.cli.plan_output import show_plans

    loaded_spec = load_spec(spec, settings or (), data)
    plans = loaded_spec.select(variant or ())
    show_diagnostics(loaded_spec.warnings)
    files = dict.fromkeys(plan.data.file for plan in plans)
    missing_files = [] if spec_only or data else [file for file in files if not _table_exists(file)]
    plans_with_data = [] if spec_only else [plan for plan in plans if plan.data.file not in missing_files]
    data_summary: list[str] = []
    if plans_with_data:
        from taskgraph.features.dry_run import dry_run
        from taskgraph.runtime.memmap import allow_memmap

        with allow_memmap():
            prepared_variants, warnings = dry_run(loaded_spec, plans_with_data)
            data_summary = list(_summarize_data(prepared_variants[0]))
        show_diagnostics(warnings)
    show_plans(plans)
    if data_summary:
        get_console().print("", *map(make_printable, data_summary), sep="\n", soft_wrap=True)
    for file in missing_files:
        note = f"note: there is no file {file}, so the spec was checked without it"
        get_console(stderr=True).print(make_printable(note), soft_wrap=True)


def _table_exists(path: Path) -> bool:
    """Return whether `path` is a file, a member of an archive, or a wildcard that matches a file."""
    if path.exists() or any(parent.is_file() for parent in path.parents):  # a parent file is an archive
        return True
    if "*" not in str(path):
        return False
    from taskgraph.tables.file_access import match_files  # imports NumPy, which a missing table must not need

    return bool(match_files(path))


def _summarize_data(data: VariantData) -> Iterator[str]:
    """Yield the lines that describe the rows, groups, units and labels of `data`."""
    import numpy as np

    from taskgraph.tables.categories import count_distinct, sort_distinct

    dataset = data.dataset
    end_folds = (dataset.folds[0], dataset.folds[-1])  # together they hold every row that is used
    rows = sort_distinct(np.concatenate([part for fold in end_folds for part in (fold.training, fold.test)]))
    group_count = count_distinct(dataset.groups[rows])
    groups_text = f" in {group_count:,} groups" if group_count < len(rows) else ""
    yield from (f"note: {note}" for note in dataset.notes)
    yield f"{dataset.name}, as {data.plan.name} reads it: {len(rows):,} rows{groups_text}"
    for level in collect_levels(data.plan):
        assert dataset.units
        sizes = np.unique(dataset.units.get_codes(level)[rows], return_counts=True)[1]
        size_range = f"{sizes.min():,} to {sizes.max():,}" if sizes.min() < sizes.max() else f"{sizes.min():,}"
        yield f"{len(sizes):,} units of {format_level(level)}, each of {size_range} rows"
    name_width = max(map(len, data.labels))
    for name, label in data.labels.items():
        if label.context:
            kind = f"positions within {format_level(label.context)}"
        else:
            kind = f"classes {format_list(label.classes)}" if label.classes else "values"
        positive_index = data.get_scoring(name).positive
        if positive_index is not None:
            kind += f"; positive is {label.classes[positive_index]}"
        units_text = " units" if label.level else ""
        columns_text = f" in {len(label.columns)} columns" if len(label.columns) > 1 else ""
        yield f"  {name:{name_width}}  {label.is_present.sum():,}{units_text} labelled{columns_text}; {kind}"
