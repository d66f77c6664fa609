"""Writes a first spec for a table: the implementation of `taskgraph new`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from taskgraph.diagnostics import Diagnostic, Source, SpecError, format_list, make_error
from taskgraph.features.dry_run import dry_run
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.plan import DataSpec
from taskgraph.graph.spec import build_spec
from taskgraph.scaffold.schema_inference import infer_schema
from taskgraph.scaffold.spec_renderer import SpecRenderer, to_identifier
from taskgraph.scaffold.token_lists import find_token_lists
from taskgraph.syntax.formatter import format_spec
from taskgraph.tables.loader import load_table
from taskgraph.tables.table import Table

STUB_SPEC = 'input x = "*"\ntask y <- x'  # the least that compiles, so that the `data` options can be parsed


def write_spec(
    table_path: Path, goal: str | None, via: Sequence[str], settings: Sequence[str], output_path: Path
) -> list[Diagnostic]:
    """Write to `output_path` a spec that predicts the column `goal` by way of `via`, and return its warnings.

    `settings` are the values of `--set`. Nothing is written unless the spec passes `check`.
    """
    for setting in settings:
        if not setting.startswith("data."):
            raise make_error(f"`new` cannot set {setting}", hint="it takes options of `data`; write others in the spec")
    data = _build_data_spec(table_path, settings)
    table = _load_table(data, [goal, *via] if goal else via)
    if goal is None:
        hint = f"add --goal with one of {format_list(table.columns, 60)}"
        raise make_error("`new` needs the column to predict", hint=hint)
    token_lists = () if data.options.rows else find_token_lists(data, table, [goal, *via])
    if token_lists:
        return write_spec(
            table_path, goal, via, [*settings, f"data.rows={format_spec_value(token_lists)}"], output_path
        )

    labels = list(dict.fromkeys(table.resolve_name(name, None) for name in (goal, *via)))
    options = _mark_options_as_set(data.options, settings)
    schema = infer_schema(table, options, labels)
    column_statements = []
    if schema.sparse_key:
        filled_key = to_identifier(schema.sparse_key)
        column_statements.append(f"column {filled_key} = fill_down({format_spec_value(schema.sparse_key)})")
        table = _load_table(_build_data_spec(table_path, settings, column_statements), labels)
        options = options.model_copy(update={"group": filled_key})
        schema = infer_schema(table, options, labels)
    if not (schema.inputs or schema.media_columns):
        reasons = "; ".join(f'"{name}": {reason}' for name, reason in schema.excluded.items())
        raise make_error(f"{table.name} has no column to predict from", hint=reasons or "add columns of features")

    path_in_spec = table_path
    if not table_path.is_absolute():
        path_in_spec = Path(os.path.relpath(table_path, output_path.parent.resolve()))
    text = SpecRenderer(table, schema, labels).render(path_in_spec, options, column_statements)
    warnings = _check_and_save(text, table_path, output_path)
    if schema.leaking_columns:
        names = format_list(map(format_spec_value, schema.leaking_columns))
        hint = "add to an input any that will be known when you predict"
        warnings.append(Diagnostic(f"left out, since they give a label away: {names}", None, hint, "warning"))
    return warnings


def _build_data_spec(table_path: Path, settings: Sequence[str], column_statements: Sequence[str] = ()) -> DataSpec:
    source = Source(str(table_path), "\n".join([*column_statements, STUB_SPEC]))
    return build_spec(source, Path(), settings, table_path).base.data


def _mark_options_as_set(options: DataOptions, settings: Sequence[str]) -> DataOptions:
    """Return `options` with each one that `settings` names in `model_fields_set`, even if its value is `none`."""
    names = {setting.partition("=")[0].strip().removeprefix("data.") for setting in settings}
    return options.model_copy(update={name: getattr(options, name) for name in names})


def _load_table(data: DataSpec, labels: Sequence[str]) -> Table:
    """Load the table of `data`. There is no spec yet, so errors have no span, and hints say how to set an option."""
    try:
        return load_table(replace(data, span=None), labels)  # type: ignore[arg-type]
    except SpecError as error:
        usage = " (`new` takes an option as --set data.OPTION=VALUE)"
        diagnostics = [
            replace(diagnostic, hint=diagnostic.hint + usage) if " = " in diagnostic.hint else diagnostic
            for diagnostic in error.diagnostics
        ]
        raise SpecError(*diagnostics) from None


def _check_and_save(text: str, table_path: Path, output_path: Path) -> list[Diagnostic]:
    """Format the spec `text`, check it against its table, write it to `output_path`, and return its warnings."""
    text = format_spec(Source(str(output_path), text))
    spec = build_spec(Source(str(output_path), text), output_path.parent, data=table_path)
    _, warnings = dry_run(spec, spec.select())
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(text, encoding="utf-8")
    return [*spec.warnings, *warnings]
