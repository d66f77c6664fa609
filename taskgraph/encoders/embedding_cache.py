"""Embeddings on disk, by model and by the digest of the text or file."""

import os
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

LOCK_TIMEOUT_SECONDS = 60
_SCHEMA = """
create table if not exists models (model text primary key, weights text);
create table if not exists vectors (model text, content blob, vector blob, primary key (model, content));
"""


def get_cache_directory() -> Path:
    """Return `TASKGRAPH_CACHE`, or else a directory in the user's cache."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(os.environ.get("TASKGRAPH_CACHE") or Path(user_cache) / "taskgraph")


class EmbeddingCache:
    """The vectors under one `cache_key`.

    They are in SQLite, so that several runs can share them, and an interrupted run keeps what it has computed.
    """

    def __init__(self, cache_key: str) -> None:
        directory = get_cache_directory()
        directory.mkdir(parents=True, exist_ok=True)
        self._cache_key = cache_key
        self._connection = sqlite3.connect(directory / "embeddings.sqlite", timeout=LOCK_TIMEOUT_SECONDS)
        try:
            self._connection.executescript(_SCHEMA)
        except sqlite3.Error:
            self.close()
            raise

    def read_vectors(self, digests: Iterable[bytes]) -> dict[bytes, np.ndarray]:
        """Return the vectors of those of `digests` that are cached."""
        query = "select content, vector from vectors where model = ? and content = ?"
        rows = (row for digest in digests for row in self._connection.execute(query, (self._cache_key, digest)))
        return {digest: np.frombuffer(vector, "<f4") for digest, vector in rows}

    def write_vectors(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        """Store `vectors` by digest, in one transaction."""
        rows = [(self._cache_key, digest, vector.astype("<f4").tobytes()) for digest, vector in vectors.items()]
        with self._connection:
            self._connection.executemany("replace into vectors values (?, ?, ?)", rows)

    def bind_weights(self, fingerprint: str) -> bool:
        """Record the `fingerprint` of the weights of a model whose revision is unknown, unless one is recorded.

        Return whether it equals the recorded one, and so whether the cached vectors came from these weights.
        """
        with self._connection:
            self._connection.execute("insert or ignore into models values (?, ?)", (self._cache_key, fingerprint))
            cursor = self._connection.execute("select weights from models where model = ?", (self._cache_key,))
            return cursor.fetchone() == (fingerprint,)

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()
