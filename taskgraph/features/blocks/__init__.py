"""Blocks: raw features that are read once for the whole table, and fitted on each replica's training rows.

Each kind of block is one class in one file, with its fit, its transform in NumPy, and its transform in torch.
"""

from taskgraph.features.blocks.base_block import Block, Matrix
from taskgraph.features.blocks.block_layout import BlockLayout, BlockLayouts
from taskgraph.features.blocks.indicator_block import MAX_INDICATOR_CATEGORIES, IndicatorBlock
from taskgraph.features.blocks.media_block import EncoderInputBlock, MediaBlock
from taskgraph.features.blocks.numeric_block import NumericBlock
from taskgraph.features.blocks.sparse_category_block import SparseCategoryBlock
from taskgraph.features.blocks.term_block import TermBlock
from taskgraph.features.scaling import State

BLOCK_CLASSES: dict[str, type[Block]] = {
    block_class.saved_tag: block_class
    for block_class in (NumericBlock, IndicatorBlock, SparseCategoryBlock, TermBlock, MediaBlock, EncoderInputBlock)
}

__all__ = [
    "BLOCK_CLASSES",
    "MAX_INDICATOR_CATEGORIES",
    "Block",
    "BlockLayout",
    "BlockLayouts",
    "EncoderInputBlock",
    "IndicatorBlock",
    "Matrix",
    "MediaBlock",
    "NumericBlock",
    "SparseCategoryBlock",
    "State",
    "TermBlock",
]
