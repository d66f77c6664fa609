"""Reads new rows into the blocks that a run was trained on, feature for feature."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from scipy import sparse

from taskgraph.diagnostics import find_closest_name, format_list, make_error
from taskgraph.features.blocks import BLOCK_CLASSES, Block, BlockLayout, BlockLayouts, NumericBlock
from taskgraph.features.sources.column_blocks import build_category_block
from taskgraph.features.sources.source_registry import create_source
from taskgraph.graph.options.source_options import InputSource
from taskgraph.tables.categories import CategoryLookup
from taskgraph.tables.column_names import append_code, strip_code
from taskgraph.tables.columns import Column
from taskgraph.tables.readers.conllu import BLANK as CONLLU_BLANK
from taskgraph.tables.table import Table

BLANK_CODE = -1
UNKNOWN_CODE = -2


def list_required_columns(layouts: BlockLayouts) -> dict[str, bool]:
    """Return each column that `layouts` read, and whether it must be read as text."""
    all_layouts = [layout for input_layouts in layouts.values() for layout in input_layouts]
    text_columns = {column for layout in all_layouts if not layout.is_numeric for column in layout.columns}
    return {column: column in text_columns for layout in all_layouts for column in layout.columns}


def require_columns(table: Table, columns: Iterable[str], hint: str) -> None:
    """Raise an error with `hint` if `table` lacks any of `columns`."""
    columns = list(columns)
    missing_columns = [column for column in columns if column not in table]
    if not missing_columns:
        return
    if closest_name := find_closest_name(missing_columns[0], set(table.columns) - set(columns)):
        hint = f'it has "{closest_name}"; {hint}'
    noun = "column" if len(missing_columns) == 1 else "columns"
    names = format_list(f'"{column}"' for column in missing_columns)
    raise make_error(f"{table.name} has no {noun} {names}", hint=hint)


def replay_blocks(
    table: Table, layouts: Sequence[BlockLayout], directory: Path, relocate: Callable[[InputSource], InputSource]
) -> list[Block]:
    """Return a block for each of `layouts`, with the rows of `table`.

    `relocate` points a source's options to where its file now is, relative to `directory`.
    """
    blocks: list[Block] = []
    for _, group in groupby(layouts, lambda layout: (str(layout.source), layout.columns)):
        source_layouts = list(group)
        first_layout = source_layouts[0]
        if first_layout.source is None:
            blocks += [_replay_plain_block(table, layout) for layout in source_layouts]
        elif first_layout.is_encoded:
            from taskgraph.features.sources.encoder_blocks import replay_encoded_block  # imports torch

            blocks.append(replay_encoded_block(table, first_layout, directory))
        else:
            new_blocks = create_source(relocate(first_layout.source)).replay_blocks(table, first_layout, directory)
            for index, layout in enumerate(source_layouts):  # an input may list a source twice
                blocks.append(_align_block(new_blocks[index % len(new_blocks)], layout))
    return blocks


def encode_categories(column: Column, lookup: CategoryLookup) -> np.ndarray:
    """Return the index in `lookup` of each cell of `column`, or `BLANK_CODE` or `UNKNOWN_CODE`.

    No row's result depends on another row.
    """
    spellings, spelling_indices = column.distinct
    value_labels = column.value_labels or {}
    codes = np.empty(len(spellings), np.int32)
    for index, cell in enumerate(spellings.to_pylist()):
        candidates = [cell]
        if value_labels:
            # In an SPSS, Stata or SAS file, a cell is a code with a label. Training may have seen either, or the label
            # with the code appended, if several codes had that label.
            label = strip_code(value_labels.get(cell, cell), cell)
            candidates = [append_code(label, cell), label, cell]
        code = next((match for match in map(lookup.find, candidates) if match is not None), None)
        if code is not None:
            codes[index] = code
        elif cell in ("", CONLLU_BLANK):  # `_` is a category only if training had it
            codes[index] = BLANK_CODE
        else:
            numbers = column.parsed_numbers  # parsed only now, since that is slow compared with a few rows
            is_blank = not numbers.is_text[index] and np.isnan(numbers.values[index])
            codes[index] = BLANK_CODE if is_blank else UNKNOWN_CODE
    return codes[spelling_indices]


def _replay_plain_block(table: Table, layout: BlockLayout) -> Block:
    """Read the numeric or categorical columns of `layout` from `table`, with the categories of training."""
    if layout.is_numeric:
        return NumericBlock(layout.names, table.read_numbers(layout.columns, None, np.dtype(layout.dtype).type))
    lookups = layout.category_lookups
    codes = np.stack([encode_categories(table.get_column(name), lookup) + 1 for name, lookup in lookups.items()], 1)
    return build_category_block(BLOCK_CLASSES[layout.kind], list(layout.categories.values()), codes, layout.columns)


def _align_block(block: Block, layout: BlockLayout) -> Block:
    """Give `block` the features of `layout`. Terms are matched by name, and those not seen in training are dropped."""
    if not sparse.issparse(block.values):
        width = block.values.shape[1]
        if width != len(layout.names):
            message = f"{layout.source} gives {width} features, and gave {len(layout.names)} in training"
            raise make_error(message, hint="use the same model or code as the run did")
        return block
    saved_indices = layout.name_indices.get_indexer(pd.Index(block.names, dtype=object))
    known_terms = np.flatnonzero(saved_indices >= 0)
    counts = cast(sparse.csr_array, block.values)[:, known_terms]
    indices = saved_indices[known_terms].astype(np.int32)[counts.indices]
    aligned = sparse.csr_array((counts.data, indices, counts.indptr), (counts.shape[0], len(layout.names)))
    return replace(block, names=layout.names, values=aligned)
