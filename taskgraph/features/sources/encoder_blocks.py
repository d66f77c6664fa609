"""The blocks of a `pretrained` net: the items themselves if its encoder is fine-tuned, or else their vectors."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from taskgraph.encoders.embedding import EmbedFunction, embed_with_cache, join_text_columns
from taskgraph.encoders.embedding_cache import EmbeddingCache
from taskgraph.encoders.encoder_reference import EncoderReference
from taskgraph.encoders.encoder_runner import get_runner
from taskgraph.features.blocks import Block, BlockLayout, EncoderInputBlock, NumericBlock
from taskgraph.features.sources.source_registry import create_source
from taskgraph.schema import Settings, from_saved_fields
from taskgraph.tables.table import Table


def get_encoder_reference(settings: Settings) -> EncoderReference:
    """Return the encoder that a block's `settings` name."""
    return from_saved_fields(EncoderReference, **settings["encoder"])


def replay_items(table: Table, layout: BlockLayout, directory: Path) -> EncoderInputBlock:
    """Read the texts, words or files in `table` for the encoder of `layout`. Paths are relative to `directory`."""
    assert layout.source
    columns = [table.resolve_name(column, None) for column in layout.columns]
    modality = get_encoder_reference(layout.settings).modality
    if modality == "text":
        items = join_text_columns(table, columns)
    elif modality == "words":
        items = np.array(table.read_texts(columns[0]), object)
    else:
        items = create_source(layout.source).replay_blocks(table, layout, directory)[0].values
    return EncoderInputBlock((), items, columns=layout.columns, source=layout.source, settings=layout.settings)


def replay_encoded_block(table: Table, layout: BlockLayout, directory: Path) -> Block:
    """Return the block with this `layout` for the new rows in `table`: their items, or their frozen vectors."""
    items = replay_items(table, layout, directory)
    if layout.kind == EncoderInputBlock.saved_tag:
        return items
    if all(item is None for item in items.values):
        return NumericBlock(layout.names, np.full((len(table), len(layout.names)), np.nan, np.float32), "embedding")
    return build_frozen_block(items, get_encoder_reference(layout.settings), torch.device("cpu"))


def build_frozen_block(items: EncoderInputBlock, reference: EncoderReference, device: torch.device) -> NumericBlock:
    """Return the vectors that the encoder `reference` gives for `items`. Those not cached are computed on `device`."""

    def load_embed_function(_: EmbeddingCache) -> EmbedFunction:
        return partial(get_runner(reference).embed, device=device)

    assert items.source
    item_settings = {name: value for name, value in items.settings.items() if name != "encoder"}
    cache_key = f"pretrained {reference.weights_hash} {reference.revision} {reference.settings} {item_settings}"
    span = items.source.get_span()
    names, values = embed_with_cache(items.values, cache_key, load_embed_function, items.columns[0], span)
    return NumericBlock(names, values, "embedding", columns=items.columns, source=items.source, settings=items.settings)
