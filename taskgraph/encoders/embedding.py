"""The vectors of a frozen encoder. Each distinct text or file is encoded once, and then read from the cache."""

import hashlib
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from rich.console import Console

from taskgraph.diagnostics import Span, make_error, make_printable
from taskgraph.encoders.embedding_cache import EmbeddingCache, get_cache_directory
from taskgraph.runtime.progress import show_progress
from taskgraph.tables.media_paths import MediaFile
from taskgraph.tables.table import Table

# The number of items that are preprocessed, or encoded and cached, at a time.
TEXT_CHUNK_SIZE = 256
FILE_CHUNK_SIZE = 8

EmbedFunction = Callable[[Sequence[Any]], np.ndarray]  # from items to (item, feature)


def join_text_columns(table: Table, columns: Sequence[str]) -> np.ndarray:
    """Return each row's texts in `columns`, joined by line breaks; None for a row that is blank or not used."""
    rows = zip(*(table.read_texts(column) for column in columns), strict=True)
    texts = [
        "\n".join(filter(None, cells)) if is_used else ""
        for cells, is_used in zip(rows, table.is_used_row, strict=True)
    ]
    return np.array([text or None for text in texts], object)


def embed_with_cache(
    items: np.ndarray,
    cache_key: str,
    load_embed_function: Callable[[EmbeddingCache], EmbedFunction],
    column: str,
    span: Span | None,
) -> tuple[list[str], np.ndarray]:
    """Return the feature names for `column`, and a vector for each of `items`; that of None is NaN.

    `cache_key` must identify everything but the item that decides a vector. `load_embed_function` is called only if
    the cache lacks one.
    """
    digests = {item: _hash_item(item) for item in items if item is not None}
    try:
        with closing(EmbeddingCache(cache_key)) as cache:
            vectors = cache.read_vectors(digests.values())
            if uncached_items := [item for item, digest in digests.items() if digest not in vectors]:
                _fill_cache(uncached_items, load_embed_function(cache), cache, column)
                vectors = cache.read_vectors(digests.values())
    except sqlite3.Error as error:
        message = f"cannot use the cache of embeddings in {get_cache_directory()}: {error}"
        raise make_error(message, span, "delete it, or set TASKGRAPH_CACHE to a writable directory") from None
    blank_vector = np.full_like(next(iter(vectors.values())), np.nan)
    values = np.stack([blank_vector if item is None else vectors[digests[item]] for item in items])
    return [f"{column}_{index}" for index in range(len(blank_vector))], values


def _hash_item(item: str | MediaFile) -> bytes:
    return hashlib.sha256(item.encode()).digest() if isinstance(item, str) else item.digest


def _estimate_cost(item: str | MediaFile) -> int:
    return len(item) if isinstance(item, str) else 1


def _fill_cache(items: list[Any], embed: EmbedFunction, cache: EmbeddingCache, column: str) -> None:
    """Encode `items` into `cache`, showing progress. Texts of similar length are encoded together."""
    is_text = isinstance(items[0], str)
    chunk_size = TEXT_CHUNK_SIZE if is_text else FILE_CHUNK_SIZE
    items = sorted(items, key=lambda item: (_estimate_cost(item), _hash_item(item)))
    total_cost = sum(map(_estimate_cost, items))
    console = Console(stderr=True, markup=False, highlight=False)
    console.print(make_printable(f'Encoding {len(items):,} {"texts" if is_text else "files"} of "{column}"'))
    with show_progress(console) as advance:
        for start in range(0, len(items), chunk_size):
            chunk = items[start : start + chunk_size]
            cache.write_vectors(dict(zip(map(_hash_item, chunk), embed(chunk), strict=True)))
            advance(sum(map(_estimate_cost, chunk)) / total_cost)
