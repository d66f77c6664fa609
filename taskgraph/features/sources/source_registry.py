"""The class that implements each kind of source.

Plain columns and `category` are not here: `column_blocks` merges all those of an input into shared blocks.
"""

from typing import Any

from taskgraph.features.blocks import BlockLayout
from taskgraph.features.sources.base_source import FeatureSource
from taskgraph.features.sources.embed_source import EmbedSource
from taskgraph.features.sources.lexicon_source import LexiconSource
from taskgraph.features.sources.media_source import AudioSource, ImageSource
from taskgraph.features.sources.registered_source import RegisteredSource
from taskgraph.features.sources.text_source import TextSource, TfidfSource
from taskgraph.features.sources.vectors_source import VectorsSource
from taskgraph.features.sources.word_source import WordSource
from taskgraph.graph.options import source_options
from taskgraph.graph.options.source_options import InputSource
from taskgraph.graph.registry import CustomSource

SOURCE_CLASSES: dict[type[InputSource], type[FeatureSource[Any]]] = {
    source_options.DefaultText: TextSource,
    source_options.Tfidf: TfidfSource,
    source_options.Word: WordSource,
    source_options.Lexicon: LexiconSource,
    source_options.Vectors: VectorsSource,
    source_options.Embed: EmbedSource,
    source_options.Image: ImageSource,
    source_options.Audio: AudioSource,
    CustomSource: RegisteredSource,
}


def create_source(options: InputSource) -> FeatureSource[Any]:
    """Return the source that `options` configure. They must not be those of plain columns."""
    return SOURCE_CLASSES[type(options)](options)


def find_source(options: InputSource | None) -> FeatureSource[Any] | None:
    """Return the source that `options` configure, or None for plain columns."""
    return create_source(options) if options is not None and type(options) in SOURCE_CLASSES else None


def get_file_option(options: InputSource | None) -> str:
    """Return the name of the one of `options` that may name a file or directory, or "" if there is none."""
    source = find_source(options)
    return source.file_option if source else ""


def reads_words(layout: BlockLayout) -> bool:
    """Return whether the block with this `layout` is computed from the words of a text."""
    source = find_source(layout.source)
    return source is not None and source.reads_words(layout.settings)


def counts_terms(layout: BlockLayout) -> bool:
    """Return whether the block with this `layout` needs no more than counting the terms of a text."""
    source = find_source(layout.source)
    return source is not None and source.counts_terms and not layout.is_encoded
