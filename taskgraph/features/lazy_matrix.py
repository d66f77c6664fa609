"""Dense features that are encoded when their rows are requested, so that replicas share one copy of a large table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
from scipy import sparse

MAX_MATERIALIZED_CELLS = 1 << 20  # in training, a replica keeps its own copy of features up to this many elements
type Rows = np.ndarray | slice


@dataclass(frozen=True, eq=False)
class LazyMatrix:
    """A float32 matrix whose rows `encode` computes. `[rows]` and `[np.ix_(rows, columns)]` return arrays."""

    encode: Callable[[Rows], np.ndarray]
    shape: tuple[int, int]
    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Rows | tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        if isinstance(key, tuple):
            rows, columns = key
            return self.select_columns(columns.ravel())[rows.ravel()]
        return self.encode(key)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def select_rows(self, rows: np.ndarray) -> LazyMatrix:
        """Return a lazy view of `rows`."""
        return LazyMatrix(lambda subset: self.encode(rows[subset]), (len(rows), self.shape[1]))

    def select_columns(self, columns: np.ndarray) -> LazyMatrix:
        """Return a lazy view of `columns`. It encodes all the columns, for a chunk of rows at a time."""

        def encode(rows: Rows) -> np.ndarray:
            selected = self.select_rows(np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows)
            return np.concatenate([selected[chunk][:, columns] for chunk in iter_row_slices(selected)])

        return LazyMatrix(encode, (len(self), len(columns)))


type Dense = np.ndarray | LazyMatrix


def iter_row_slices(matrix: Dense) -> Iterator[slice]:
    """Yield at least one slice of the rows of `matrix`, each small enough to materialize."""
    step = max(1, MAX_MATERIALIZED_CELLS // max(matrix.shape[1], 1))
    return (slice(start, start + step) for start in range(0, max(len(matrix), 1), step))


@overload
def take_rows(matrix: Dense, rows: np.ndarray) -> Dense: ...
@overload
def take_rows(matrix: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array: ...
def take_rows(matrix: Dense | sparse.csr_array, rows: np.ndarray) -> Dense | sparse.csr_array:
    """Return `matrix[rows]`, which stays lazy if `matrix` is lazy and the result is too large to materialize."""
    if isinstance(matrix, LazyMatrix) and len(rows) * matrix.shape[1] > MAX_MATERIALIZED_CELLS:
        return matrix.select_rows(rows)
    return matrix[rows]


def concatenate_columns(parts: Sequence[Dense | sparse.csr_array], max_elements: float) -> Dense:
    """Return `parts` side by side: as an array up to `max_elements` elements, and lazily above that."""

    def encode(rows: Rows) -> np.ndarray:
        arrays = [part[rows].toarray() if sparse.issparse(part) else part[rows] for part in parts]
        return np.ascontiguousarray(arrays[0] if len(arrays) == 1 else np.hstack(arrays))

    row_count = parts[0].shape[0]
    width = sum(part.shape[1] for part in parts)
    return encode(slice(None)) if row_count * width <= max_elements else LazyMatrix(encode, (row_count, width))
