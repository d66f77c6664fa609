"""Record and resolve the location of a run's table. The run directory has no copy, and only `explain` rereads it."""

import os
from contextlib import suppress
from pathlib import Path

from taskgraph.graph.plan import Plan, Spec
from taskgraph.graph.spec import build_spec
from taskgraph.storage.run_record import RunRecord, read_record


def record_origin(record: RunRecord, run_directory: Path, spec: Spec) -> None:
    """Store in `record` the directories of `spec` and its tables.

    They are relative to `run_directory`, so that a project can move and no home directory is disclosed.
    """
    with suppress(ValueError):  # there is no relative path to another drive
        record.spec_folder = _make_relative(spec.base.data.directory, run_directory)
        for name, variant in record.variants.items():
            variant.table_folder = _make_relative(spec.plans[name].data.file.parent, run_directory)


def resolve_saved_plan(run_directory: Path, spec: Spec, variant: str, table: Path | None) -> Plan:
    """Return the plan of `variant` with paths to its original files. `table` is the table's path if it has moved."""
    record = read_record(run_directory)
    variant_record = record.variants[variant]
    table_directory = run_directory / variant_record.table_folder
    spec_directory = (run_directory / record.spec_folder).resolve()
    if table and not (record.spec_folder and (table_directory / variant_record.table).exists()):
        spec_directory = table.parent
    table_path = table or table_directory.resolve() / variant_record.table
    return build_spec(spec.source, spec_directory, spec.overrides, table_path).plans[variant]


def _make_relative(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()
