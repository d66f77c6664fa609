"""`embed`: a frozen encoder as a source of features. A run that finds every vector in the cache loads no model."""

import json
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, override

import numpy as np

from taskgraph.diagnostics import make_error
from taskgraph.encoders.embedding import EmbedFunction, embed_with_cache, join_text_columns
from taskgraph.encoders.embedding_cache import EmbeddingCache
from taskgraph.encoders.model_checkpoint import ModelCheckpoint, find_checkpoint, require_known_pooling
from taskgraph.features.blocks import Block, BlockLayout, NumericBlock
from taskgraph.features.sources.base_source import FeatureSource
from taskgraph.features.sources.media_source import AudioSource, ImageSource
from taskgraph.graph.options.source_options import Embed
from taskgraph.media.image_files import get_typical_size
from taskgraph.runtime.devices import get_current_resources
from taskgraph.schema import Settings
from taskgraph.tables.media_paths import infer_modality
from taskgraph.tables.table import Table

if TYPE_CHECKING:
    from taskgraph.encoders.encoder_runner import EncoderRunner

MAX_CACHED_RUNNERS = 3


class EmbedSource(FeatureSource[Embed]):
    """One numeric block, with the encoder's vector of each row's text, image or recording."""

    file_option = "model"
    loads_model = True

    @override
    def build_blocks(self, table: Table, column: str, directory: Path, saved: Settings | None) -> list[Block]:
        options = self.options
        items, settings = self._read_items(table, column, directory, saved)
        if not any(items):
            message = f'the column "{column}" is blank in every row'
            raise make_error(message, options.get_span(), "there is nothing to embed")
        checkpoint = find_checkpoint(options, directory, saved)
        if saved is None and settings["medium"] == "text" and options.layer is None:
            with checkpoint.translate_load_errors():
                require_known_pooling(checkpoint)
        table.log.hash.update(checkpoint.cache_key.encode())  # so that a run is never resumed with another encoder

        def load_embed_function(cache: EmbeddingCache) -> EmbedFunction:
            """Load the model, and hold its device until `exit_stack` closes. It is called only on a cache miss."""
            import torch

            device = exit_stack.enter_context(get_current_resources().activate())
            load_runner = _load_cached_runner if saved and checkpoint.revision else _load_runner
            runner = load_runner(checkpoint, json.dumps(settings | {"layer": options.layer}))
            if not checkpoint.revision and not cache.bind_weights(runner.compute_fingerprint()):
                problem = "has changed on the hub, and this run did not save which revision it used"
                raise checkpoint.make_error(problem, "train the run again")
            return partial(runner.embed, device=torch.device(device))

        cache_key = checkpoint.cache_key
        if checkpoint.preprocessing_version > 2:  # earlier versions keep their keys, and so their cached vectors
            cache_key += json.dumps([options.layer, settings], sort_keys=True)
        with ExitStack() as exit_stack:
            names, values = embed_with_cache(items, cache_key, load_embed_function, column, options.get_span())
        return [NumericBlock(names, values, "embedding", settings=checkpoint.settings | settings)]

    @override
    def replay_blocks(self, table: Table, layout: BlockLayout, directory: Path) -> list[Block]:
        if not any(table.read_texts(layout.columns[0])):
            return [NumericBlock(layout.names, np.full((len(table), len(layout.names)), np.nan, np.float32))]
        return super().replay_blocks(table, layout, directory)

    @override
    def reads_words(self, settings: Settings) -> bool:
        return settings.get("medium", "text") == "text"

    def _read_items(
        self, table: Table, column: str, directory: Path, saved: Settings | None
    ) -> tuple[np.ndarray, Settings]:
        """Return each row's text or file, and the settings that were chosen in reading them.

        Their keys are part of the saved format: "medium" is the modality, and "usual" the typical side of an image.
        """
        modality = (saved or {}).get("medium") or infer_modality(table.get_column(column)) or "text"
        if modality == "text":
            return join_text_columns(table, [column]), {"medium": modality}
        if modality == "audio":
            (block,) = AudioSource(self.options).build_blocks(table, column, directory, saved)
            return block.values, block.settings
        (block,) = ImageSource(self.options).build_blocks(table, column, directory, saved)
        typical_size = saved["usual"] if saved else get_typical_size(filter(None, block.values))
        return block.values, block.settings | {"usual": typical_size}


def _load_runner(checkpoint: ModelCheckpoint, settings_json: str) -> EncoderRunner:
    """Load the encoder in `checkpoint`. Its settings come as JSON, so that they can be the key of a cache."""
    from taskgraph.encoders.encoder_loader import load_encoder
    from taskgraph.encoders.encoder_runner import EncoderRunner

    settings = json.loads(settings_json)
    return EncoderRunner(load_encoder(settings["medium"], checkpoint, settings))


# A server loads the same model for each request, and a long table for each of its parts.
_load_cached_runner = lru_cache(MAX_CACHED_RUNNERS)(_load_runner)
