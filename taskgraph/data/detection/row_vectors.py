"""Embeds rows in a Euclidean space, so that inputs of any type and unit can be compared."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pandas.util import hash_array

from taskgraph.data.detection.column_hints import read_comparable_values
from taskgraph.data.randomness import create_rng
from taskgraph.tables.table import Table

MAX_COLUMNS = 256  # a wider table is represented by a random subset of its columns
MAX_DIMENSIONS = 128  # feature hashing to this width changes a distance by about 6%
CATEGORY_DIMENSIONS = 8
MAX_TEXT_LENGTH = 2000  # characters that are read from each text
NGRAM_LENGTH = 4  # bytes, which suits scripts with and without spaces
TEXT_BATCH_SIZE = 1024  # texts

type InputColumns = Mapping[str, bool]  # whether each input column is read as text


@dataclass(frozen=True)
class ColumnEmbedding:
    """One column's vectors, of shape (rows, dimensions), with a total variance of about 1."""

    name: str
    vectors: np.ndarray
    is_category: bool = False


def embed_columns(table: Table, inputs: InputColumns, rows: np.ndarray) -> Iterator[ColumnEmbedding]:
    """Yield an embedding of `rows` for each of `inputs`. Its scale does not depend on the number of `rows`."""
    names = [name for name, is_text in inputs.items() if not is_text]
    for index in np.sort(create_rng("embedded columns").permutation(len(names))[:MAX_COLUMNS]):
        name = names[index]
        values, is_numeric = read_comparable_values(table.get_content_column(name), rows)
        if name in table.text_columns and not (values % 1 > 0).any():  # codes that the spec reads with `category`
            is_numeric = False
        vectors = _embed_numbers(values) if is_numeric else _embed_categories(values, name)
        yield ColumnEmbedding(name, vectors, is_category=not is_numeric)
    for name, is_text in inputs.items():
        if is_text:
            distinct_texts, codes = table.get_content_column(name).distinct
            yield ColumnEmbedding(name, _embed_texts(distinct_texts, codes[rows]))


def combine_embeddings(embeddings: Iterable[ColumnEmbedding], row_count: int) -> np.ndarray:
    """Concatenate `embeddings` into one matrix, hashing any dimensions beyond `MAX_DIMENSIONS` onto earlier ones."""
    rng = create_rng("feature hashing")
    dimensions: list[np.ndarray] = []
    count = 0
    for embedding in embeddings:
        for values in embedding.vectors.T:
            if count < MAX_DIMENSIONS:
                dimensions.append(values.astype(np.float32))
            else:
                dimensions[count % MAX_DIMENSIONS] += values if rng.random() < 0.5 else -values
            count += 1
    return np.column_stack(dimensions) if dimensions else np.zeros((row_count, 1), np.float32)


def normalize_texts(texts: pa.Array) -> pa.Array:
    """Return `texts` in lower case, with one space in place of each run of punctuation and whitespace."""
    lowered = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(lowered, r"[\pP\pZ\s]+", " "))


def _embed_numbers(values: np.ndarray) -> np.ndarray:
    """Standardize `values`, compressing outliers so that they do not flatten the rest. Blanks take the median."""
    is_known = np.isfinite(values)
    deviations = np.where(is_known, values - np.median(values[is_known]) if is_known.any() else 0, 0)
    if not deviations.any():
        return np.zeros((len(values), 1), np.float32)
    compressed = np.arcsinh(deviations / (4 * np.median(np.abs(deviations[deviations != 0]))))
    return (compressed / (compressed.std() or 1)).astype(np.float32)[:, None]


def _embed_categories(codes: np.ndarray, name: str) -> np.ndarray:
    """Return one-hot vectors for `codes`, or random unit vectors if there are more than `CATEGORY_DIMENSIONS`."""
    categories, indices = np.unique(codes, return_inverse=True)
    if len(categories) <= CATEGORY_DIMENSIONS:
        return np.eye(len(categories), dtype=np.float32)[indices]
    vectors = create_rng("category vectors", name).standard_normal((len(categories), CATEGORY_DIMENSIONS), np.float32)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True))[indices]


def _embed_texts(distinct_texts: pa.Array, codes: np.ndarray) -> np.ndarray:
    """Return a unit vector of hashed n-grams for each of `codes`, which index `distinct_texts`."""
    used_codes, indices = np.unique(codes, return_inverse=True)
    vectors = np.empty((len(used_codes), MAX_DIMENSIONS), np.float32)
    for start in range(0, len(used_codes), TEXT_BATCH_SIZE):
        batch = slice(start, start + TEXT_BATCH_SIZE)
        texts = pc.utf8_slice_codeunits(distinct_texts.take(used_codes[batch]), 0, MAX_TEXT_LENGTH)
        vectors[batch] = _hash_ngrams(normalize_texts(texts).to_pylist())
    return vectors[indices]


def _hash_ngrams(texts: list[str]) -> np.ndarray:
    """Sum a random signed basis vector for each distinct n-gram of each of `texts`, and normalize the sums."""
    encoded = [f" {text} ".encode() for text in texts]
    octets = np.frombuffer(b"".join(encoded) + bytes(NGRAM_LENGTH), np.uint8)
    owners = np.repeat(np.arange(len(texts)), [len(text) for text in encoded])
    ngrams = owners.copy()
    for offset in range(NGRAM_LENGTH):
        ngrams = ngrams << 8 | octets[offset : offset + len(owners)]
    ngrams = np.sort(ngrams[: 1 - NGRAM_LENGTH][owners[: 1 - NGRAM_LENGTH] == owners[NGRAM_LENGTH - 1 :]])
    owners, ngrams = np.divmod(ngrams[np.diff(ngrams, prepend=-1) != 0], 256**NGRAM_LENGTH)
    signs, dimensions = np.divmod((hash_array(ngrams) % (2 * MAX_DIMENSIONS)).astype(np.int64), MAX_DIMENSIONS)
    sums = np.bincount(owners * MAX_DIMENSIONS + dimensions, 2 * signs - 1, len(texts) * MAX_DIMENSIONS)
    vectors = sums.reshape(len(texts), MAX_DIMENSIONS)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1)
