"""Infers the role of each column of a table. The result goes into a spec that its user reviews, never into a run."""

from collections.abc import Sequence

import numpy as np

from taskgraph.data.detection.series import find_series
from taskgraph.data.detection.sparse_keys import find_sparse_key
from taskgraph.data.units import merge_codes
from taskgraph.diagnostics import SpecError
from taskgraph.graph.options.data_options import NO_GROUP, DataOptions
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.plan import list_key_columns
from taskgraph.scaffold.inferred_schema import InferredSchema, read_column_as_label, read_comparable_column
from taskgraph.scaffold.key_inference import infer_keys
from taskgraph.scaffold.leakage import exclude_leaking_inputs
from taskgraph.scaffold.level_inference import find_sentences, find_units
from taskgraph.tables.media_paths import infer_modality
from taskgraph.tables.table import Table

MAX_CODE_COUNT = 10  # distinct integers, up to which a label is read as classes


def infer_schema(table: Table, options: DataOptions, labels: Sequence[str]) -> InferredSchema:
    """Return the role of each column of `table`, keeping any `options` that are set. `labels[0]` is the goal."""
    key_columns = [table.resolve_name(name, None) for name in list_key_columns(options)]
    schema = InferredSchema(reserved={*labels, *key_columns})
    unreadable_columns = _infer_media_columns(table, schema)
    groups = infer_keys(table, options, labels, schema)
    schema.excluded |= unreadable_columns  # only now, since such a column may still be the `id`
    groups = _infer_levels(table, options, labels, groups, schema)
    if schema.sentences:
        return schema
    for name in table.columns:
        if name not in schema.reserved and name not in schema.excluded:
            schema.add_input(table, name)
    schema.coded_labels = {name for name in labels if _holds_class_codes(table, name)}
    exclude_leaking_inputs(table, labels, groups, schema)
    _infer_row_dependence(table, options, labels, groups, schema)
    return schema


def _infer_media_columns(table: Table, schema: InferredSchema) -> dict[str, str]:
    """Record in `schema` the columns that name media files. Return those with unreadable files, with the reason."""
    unreadable_columns = {}
    for name in table.columns:
        column = table.get_column(name)
        if name in schema.reserved or column.deferred_error or not column.is_text:
            continue
        modality = infer_modality(column)
        if not modality:
            continue
        try:
            table.read_media_files(name, modality, table.directory, None)
        except SpecError as error:
            unreadable_columns[name] = error.diagnostics[0].message
        else:
            schema.media_columns[name] = modality
            schema.reserved.add(name)
    return unreadable_columns


def _infer_levels(
    table: Table, options: DataOptions, labels: Sequence[str], groups: np.ndarray, schema: InferredSchema
) -> np.ndarray:
    """Record in `schema` the sentences and the units of `labels`, and return `groups` merged with those units."""
    sentences = find_sentences(table)
    if sentences and sentences.word not in labels:
        schema.sentences = sentences
        schema.inputs = {sentences.word: "words"}  # no other column is known for a new text
        if sentences.position and not options.order:
            schema.options["order"] = format_spec_value(sentences.position)
    known_keys = []
    if options.group:
        known_keys.append(table.resolve_name(options.group, None))
    if sentences:
        known_keys.append(sentences.sentence)
    schema.unit_keys = find_units(table, labels, known_keys, schema.media_columns)
    for key in schema.unit_keys.values():
        schema.reserved.add(key)
        schema.excluded.pop(key, None)
        groups = merge_codes([groups, table.get_column(key).distinct[1]])
    return groups


def _infer_row_dependence(
    table: Table, options: DataOptions, labels: Sequence[str], groups: np.ndarray, schema: InferredSchema
) -> None:
    """Record in `schema` a key that must be filled down, or else the forward split that a series needs."""
    goal = read_column_as_label(table, labels[0])
    inputs = schema.get_text_flags()
    if "group" not in options.model_fields_set:
        schema.sparse_key = find_sparse_key(table, inputs, goal, groups, labels)
    if schema.sparse_key or options.group == NO_GROUP or "split" in (*schema.options, *options.model_fields_set):
        return
    series = find_series(table, np.arange(len(table)), inputs, goal, groups, labels)
    if not series:
        return
    schema.options["split"] = series.split
    schema.options.pop("group", None)  # a forward split would not train on the earlier rows of a group that it tests
    if series.column:
        schema.reserved.add(series.column)
        schema.inputs.pop(series.column, None)
        schema.excluded.pop(series.column, None)


def _holds_class_codes(table: Table, name: str) -> bool:
    """Return whether the column `name` holds more than two distinct integers, but no more than `MAX_CODE_COUNT`."""
    column = read_comparable_column(table, name)
    values = np.unique(column.values[np.isfinite(column.values)])
    return column.is_ordered and 2 < len(values) <= MAX_CODE_COUNT and not (values % 1).any()
