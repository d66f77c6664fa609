"""Reads everything that a run needs from its tables, once, before any training."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from taskgraph.data.calibration_size import check_calibration_size
from taskgraph.data.dataset_reader import DatasetReader
from taskgraph.data.row_weights import drop_zero_weight_rows
from taskgraph.diagnostics import Diagnostic, DiagnosticCollector, make_error
from taskgraph.features.blocks import Block, TermBlock
from taskgraph.features.sources.column_blocks import read_blocks
from taskgraph.features.sources.source_registry import find_source
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.encoder_inputs import find_pretrained_nodes
from taskgraph.graph.options.data_options import TestFile
from taskgraph.graph.options.read_options import ReadOptions
from taskgraph.graph.options.source_options import Columns, InputSource
from taskgraph.graph.plan import (
    DataSpec,
    Input,
    Plan,
    Spec,
    get_input_key,
    list_alternatives,
    list_key_columns,
    list_unit_columns,
)
from taskgraph.graph.spec_limits import check_model_count
from taskgraph.runtime.devices import ComputeResources, use_resources
from taskgraph.runtime.memmap import get_memmap_directory
from taskgraph.tables.loader import load_table
from taskgraph.tables.table import Table


def prepare_variants(
    spec: Spec,
    plans: Sequence[Plan],
    frame: pd.DataFrame | None = None,
    *,
    embed: bool = True,
    machine: ComputeResources | None = None,
) -> tuple[list[VariantData], list[Diagnostic]]:
    """Return the data of each of `plans`, and any warnings. A variant's data does not depend on the other `plans`.

    `frame` replaces the spec's file. Encoders run on `machine`. If `embed` is false, no encoder is loaded, and the
    result can be checked but not trained on.
    """
    collector = DiagnosticCollector()
    candidates_by_variant = defaultdict(list)
    warnings = []
    for table_key in dict.fromkeys(_get_table_key(plan.data) for plan in plans):
        # The table is read for all the spec's variants, whichever of them are requested.
        table_plans = _select_plans(spec.plans.values(), table_key)
        table = load_table(table_plans[0].data, _find_verbatim_columns([spec.base, *table_plans]), frame)
        drop_zero_weight_rows(table, table_plans[0].data.options, spec)
        _hash_data_files(table, table_plans)
        reader = DatasetReader(spec, table, table_plans)
        for data in _read_variants(table, reader, _select_plans(plans, table_key), collector, embed, machine):
            candidates_by_variant[data.plan.name].append(data)
        for dataset in reader.datasets.values():
            dataset.digest = table.digest
        warnings += table.warnings
        if directory := get_memmap_directory():
            message = (
                f"{table.name} is too large for memory, so it is kept in {directory} while the command runs, "
                "and any trees learn from a sample of its rows"
            )
            warnings.append(Diagnostic(message, severity="note"))
        table.release(())
    collector.raise_errors()

    variants = [_merge_candidates(plan, candidates_by_variant[plan.name]) for plan in plans]
    check_model_count((data.plan, len(data.dataset.folds)) for data in variants)
    for data in variants:
        for name, task in data.plan.tasks.items():
            with collector.catch_errors():
                check_calibration_size(task, data.labels[name], data.dataset, data.plan.train.seeds, data.member_count)
    collector.raise_errors()
    return variants, list(dict.fromkeys(warnings))


def _select_plans(plans: Iterable[Plan], table_key: str) -> list[Plan]:
    """Return those of `plans`, or of their candidates, that read the table with `table_key`."""
    return [plan for plan in list_alternatives(plans) if _get_table_key(plan.data) == table_key]


def _read_variants(
    table: Table,
    reader: DatasetReader,
    plans: Sequence[Plan],
    collector: DiagnosticCollector,
    embed: bool,
    resources: ComputeResources | None,
) -> list[VariantData]:
    """Read the labels, splits and blocks of `plans`, which all use `table`. Errors are added to `collector`."""
    variants = []
    blocks: dict[str, list[Block]] = {}
    texts: dict[str, np.ndarray] = {}
    for plan in plans:
        with collector.catch_errors():
            variants.append(VariantData(plan, *reader.read(plan), blocks, texts=texts))
        for node in plan.inputs.values():
            key = get_input_key(node)
            if key not in blocks:
                with collector.catch_errors(), use_resources(resources):
                    blocks[key] = _read_input(table, node, reader.reserved, plan.data.directory, embed)
    all_blocks = (block for input_blocks in blocks.values() for block in input_blocks)
    for column in {block.columns[0] for block in all_blocks if isinstance(block, TermBlock)}:
        texts[column] = np.array(table.read_texts(column), object)

    pretrained_variants = [data for data in variants if find_pretrained_nodes(data.plan.nodes)]
    if embed and pretrained_variants and not collector.errors:
        from taskgraph.features.encoder_reader import EncoderReader  # imports torch

        with (resources or ComputeResources()).activate() as device:
            encoder_reader = EncoderReader(table, blocks, device)
            for data in pretrained_variants:
                data.encoders.update(encoder_reader.plan_encoders(data))
    return variants


def _read_input(
    table: Table, node: Input, reserved_columns: Collection[str], directory: Path, embed: bool
) -> list[Block]:
    """Return the blocks of `node`. Without `embed`, a source that loads a model only has its columns checked."""
    sources = []
    for options in node.sources:
        source = find_source(options)
        if source and source.loads_model and not embed:
            table.match_columns(options.column, options.get_span(), reserved_columns)
        else:
            sources.append(options)
    return read_blocks(table, sources, reserved_columns, directory) if sources else []


def _merge_candidates(plan: Plan, candidates: Sequence[VariantData]) -> VariantData:
    """Return the data of `plan` from that of its `candidates`, which all get the same number of members."""
    first, *others = candidates
    for other, (task, label) in product(others, first.labels.items()):
        if other.labels[task].classes != label.classes:
            message = f"`choose` cannot pick between losses that read the label of `{task}` differently"
            hint = "offer only losses for values, or only losses for classes; `classes = [...]` gives those one order"
            raise make_error(message, other.plan.tasks[task].options.get_span("loss"), hint)
    variant = replace(first, plan=plan, candidates=tuple(candidates) if others else ())
    resized = tuple(_replace_member_count(candidate, variant.member_count) for candidate in variant.candidates)
    return replace(variant, candidates=resized)


def _replace_member_count(data: VariantData, member_count: int) -> VariantData:
    train_options = data.plan.train.model_copy(update={"members": member_count})
    return replace(data, plan=replace(data.plan, train=train_options))


def _get_table_key(data: DataSpec) -> str:
    """Return a key that is equal for the data statements that load the same table."""
    options = data.options
    test_file = options.split if isinstance(options.split, TestFile) else None
    read_options = [getattr(options, name) for name in ReadOptions.model_fields]
    joins = [(join.file, join.options) for join in data.joins]
    return repr((data.file, options.id, options.weights, test_file, read_options, joins, data.columns))


def _list_sources(plan: Plan) -> list[InputSource]:
    return [source for node in plan.inputs.values() for source in node.sources]


def _find_verbatim_columns(plans: Iterable[Plan]) -> set[str]:
    """Return the columns that `plans` need as they are written, even if they look like numbers."""
    columns: set[str] = set()
    for plan in plans:
        options = plan.data.options
        columns.update(list_key_columns(options), options.by)
        columns.update(rule.column for rule in (options.where, options.mix) if rule)
        columns.update(set(list_unit_columns(plan)) - set(options.order))
        columns.update(task.label for task in plan.tasks.values())
        columns.update(source.column for source in _list_sources(plan) if not isinstance(source, Columns))
    return columns


def _hash_data_files(table: Table, plans: Iterable[Plan]) -> None:
    """Add the files that the sources of `plans` read, such as lexicons, to the digest of `table`."""
    for plan in plans:
        for source in filter(None, map(find_source, _list_sources(plan))):
            for path in source.list_data_files(plan.data.directory):
                with suppress(OSError):  # a variant that reads the file reports it
                    if path.is_file():
                        table.log.add_file(path)
