"""Pools an input's raw blocks over units, before they are fitted. A unit's values are stored on its first row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from taskgraph.data.units import Units
from taskgraph.features.blocks import MAX_INDICATOR_CATEGORIES, Block, IndicatorBlock, NumericBlock, TermBlock
from taskgraph.graph.options.level_options import ROW_LEVEL, Level
from taskgraph.schema import saved_as
from taskgraph.tables.pooling import pool_segments

SUMMARY_POOLINGS = ("mean", "min", "max")  # what `auto` means for an input, where pooling cannot be learned


@saved_as("Pooling", level="level", kinds="kinds")
@dataclass(frozen=True)
class InputPooling:
    """The `kinds` of pooling that are applied to an input, over the units of `level`."""

    level: Level
    kinds: tuple[str, ...]

    def __str__(self) -> str:
        return f"{'+'.join(self.kinds)} per {'+'.join(self.level)}"


def pool_blocks(blocks: Sequence[Block], pooling: InputPooling | None, units: Units | None) -> Sequence[Block]:
    """Return each of `blocks` after `pooling`. The results are cached in `units`, so that replicas share them."""
    if not (pooling and units):
        return blocks
    for block in blocks:
        if (block, pooling) not in units.cache:
            pool_block = _pool_sparse_block if sparse.issparse(block.values) else _pool_dense_block
            units.cache[block, pooling] = pool_block(block, pooling, units)
    return [units.cache[block, pooling] for block in blocks]


def select_term_pooling(kinds: tuple[str, ...]) -> str:
    """Return the one kind of pooling that replaces `kinds` for sparse counts.

    Rows of terms are L2-normalized, so their mean and their sum both represent the unit's concatenated texts.
    """
    return kinds[0] if kinds in (("last",), ("max",)) else "sum"


def _pool_sparse_block(block: Block, pooling: InputPooling, units: Units) -> TermBlock:
    """Add up each unit's counts with a sparse product. They become log(1 + count), or 1 for `max`."""
    kind = select_term_pooling(pooling.kinds)
    row_order, unit_sizes = units.get_sequences(ROW_LEVEL, pooling.level)
    rows = row_order[unit_sizes.cumsum() - 1] if kind == "last" else row_order  # those whose counts are added
    first_rows = units.get_first_rows(pooling.level)[rows]
    membership = sparse.csr_array(
        (np.ones(len(rows), np.float32), (first_rows.astype(np.int32), rows.astype(np.int32))),
        (len(row_order), len(row_order)),
    )
    counts = membership @ block.values
    counts.sort_indices()
    counts.data = np.ones_like(counts.data) if kind == "max" else np.log1p(counts.data)
    if isinstance(block, TermBlock):
        return replace(block, values=counts)
    return TermBlock(block.names, counts, min_df=1, max_features=None)


def _pool_dense_block(block: Block, pooling: InputPooling, units: Units) -> NumericBlock:
    """Give each column a feature for each kind of `pooling`. Blanks are skipped; a unit of only blanks is blank."""
    row_order, unit_sizes = units.get_sequences(ROW_LEVEL, pooling.level)
    values = block.values[row_order]
    names = block.names
    if isinstance(block, IndicatorBlock):
        codes = np.arange(MAX_INDICATOR_CATEGORIES + 1)  # including the blank's
        values = (values[:, :, None] == codes).reshape(len(values), -1).astype(np.float32)
        names = [f"{column}#{code}" for column in range(block.values.shape[1]) for code in codes]

    pooled_names = [f"{kind} of {name}" for kind in pooling.kinds for name in names]
    unit_offsets = unit_sizes.cumsum() - unit_sizes
    unit_values = pool_segments(values.T, unit_offsets, pooling.kinds)
    pooled = np.full((len(values), len(pooled_names)), np.nan, values.dtype)
    pooled[units.get_unit_starts(pooling.level)] = unit_values.reshape(len(pooled_names), len(unit_sizes)).T
    origin = block.origin if isinstance(block, NumericBlock) else "measurement"
    return NumericBlock(pooled_names, pooled, origin, settings={"dtype": pooled.dtype.name})
