"""Gather each replica's rows of its own features into batches."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from taskgraph.acceleration.kernels import LANES
from taskgraph.acceleration.narrow_layer import IndexedRows
from taskgraph.features.lazy_matrix import Dense, LazyMatrix, iter_row_slices
from taskgraph.features.preprocessor import Features
from taskgraph.features.scaling import iter_chunks
from taskgraph.models.layers import SparseRows, round_up_to_lanes
from taskgraph.models.network import Batch, Network
from taskgraph.runtime.memmap import allocate_array, spill_sparse
from taskgraph.runtime.resources import get_available_memory

CHUNK_FLOATS = 1 << 21  # the inputs and activations of one evaluation chunk
HELD_FLOATS = 1 << 25  # the largest copy of a table that a pack on the CPU holds for repeated reading
AHEAD_FLOATS = 1 << 19  # prefetched for the next steps; few enough to be still in the CPU cache when they are read

DenseMatrices = Sequence[Sequence[Dense]]  # by replica and sibling, each with a row for each row of the table


class StackedRows:
    """One tensor that holds each distinct one of `matrices` once, padded to `width`, like `template`.

    With `share`, siblings that all read the same matrix get one batch for each replica.
    """

    def __init__(self, matrices: DenseMatrices, width: int, template: Tensor, share: bool = True) -> None:
        if share:
            matrices = _merge_equal_siblings(matrices)
        distinct_matrices = _list_distinct(matrices)
        first_matrix = distinct_matrices[0]
        row_count = len(first_matrix)
        if len(distinct_matrices) == 1 and isinstance(first_matrix, np.ndarray) and first_matrix.shape[1] == width:
            stacked = first_matrix
        else:
            stacked = _allocate_aligned(len(distinct_matrices) * row_count, width, first_matrix.dtype)
            for index, matrix in enumerate(distinct_matrices):
                destination = stacked[index * row_count : (index + 1) * row_count]
                for row_slice in iter_row_slices(matrix):
                    destination[row_slice, : matrix.shape[1]] = matrix[row_slice]
        self.matrix = torch.from_numpy(stacked).to(template)
        offsets = {id(matrix): index * row_count for index, matrix in enumerate(distinct_matrices)}
        net_offsets = [[[offsets[id(matrix)]] for matrix in siblings] for siblings in matrices]
        self.starts = torch.tensor(net_offsets, device=template.device)

    def select(self, rows: Tensor) -> IndexedRows:
        """Index `rows`, (..., replica, row), without copying. The result's nets are ... x replica x sibling."""
        return IndexedRows(self.matrix, (self.starts + rows.unsqueeze(-2)).view(-1, rows.shape[-1]))

    def take(self, rows: Tensor) -> Tensor:
        """Copy `rows`, (..., replica, row), to (net, feature, row)."""
        return self.select(rows).gather()


class _StreamedRows:
    """Gives the batches of `StackedRows` without holding a copy: each is encoded from the table when it is read."""

    def __init__(self, matrices: DenseMatrices, width: int, template: Tensor) -> None:
        self.matrices = _merge_equal_siblings(matrices)
        self.width = width
        self.template = template
        self.floats_per_row = width * sum(map(len, self.matrices))

    def read(self, rows: np.ndarray) -> Tensor:
        """Encode `rows`, (..., replica, row), as (..., replica x sibling, feature, row)."""
        sources = [
            (matrix, rows[..., replica_index, :].ravel())
            for replica_index, siblings in enumerate(self.matrices)
            for matrix in siblings
        ]
        encoded = np.empty((len(sources), len(sources[0][1]), self.width), np.float32)
        for destination, (matrix, net_rows) in zip(encoded, sources, strict=True):
            width = matrix.shape[1]
            for chunk in iter_chunks(len(net_rows), self.width):
                destination[chunk, :width] = matrix[net_rows[chunk]]
                destination[chunk, width:] = 0
        row_shape = *rows.shape[:-2], rows.shape[-1]
        return torch.from_numpy(encoded).to(self.template).unflatten(1, row_shape).movedim(0, -3).mT


def _allocate_aligned(row_count: int, width: int, dtype: np.dtype) -> np.ndarray:
    """Return zeros that start on a cache line. NumPy's do not, so each row would touch one line more than it fills."""
    buffer = allocate_array(row_count * width + LANES, dtype)
    start = -buffer.ctypes.data // buffer.itemsize % LANES
    return buffer[start : start + row_count * width].reshape(row_count, width)


def _is_worth_copying(features: Sequence[Sequence[Features]]) -> bool:
    """Return whether to hold an encoded copy of the dense `features`.

    Streaming adds up to a tenth to a step, so a single replica may hold a larger copy if memory is plentiful.
    """
    matrices = _list_distinct([[net_features.dense for net_features in replica] for replica in features])
    float_count = sum(len(matrix) * matrix.shape[1] for matrix in matrices)
    if float_count <= HELD_FLOATS:
        return True
    return len(features) == 1 and float_count <= min(4 * HELD_FLOATS, get_available_memory() // 32)


def _merge_equal_siblings(matrices: DenseMatrices) -> DenseMatrices:
    """Keep one of `matrices` for each replica, if the siblings of every replica read the same one."""
    are_equal = all(matrix is siblings[0] for siblings in matrices for matrix in siblings)
    return [siblings[:1] for siblings in matrices] if are_equal else matrices


def _list_distinct(matrices: DenseMatrices) -> list[Dense]:
    return list({id(matrix): matrix for siblings in matrices for matrix in siblings}.values())


class StackedSparseRows:
    """Sparse `matrices`, by replica and sibling, as one block-diagonal matrix with `width` columns in each block."""

    def __init__(self, matrices: Sequence[Sequence[sparse.csr_array]], width: int) -> None:
        blocks = [matrix for siblings in matrices for matrix in siblings]
        row_count = blocks[0].shape[0]
        shifted_blocks = [
            sparse.csr_array(
                (block.data, block.indices + index * width, block.indptr), (row_count, len(blocks) * width)
            )
            for index, block in enumerate(blocks)
        ]
        self.matrix = spill_sparse(shifted_blocks[0] if len(blocks) == 1 else sparse.vstack(shifted_blocks, "csr"))
        self.starts = np.arange(len(blocks)).reshape(len(matrices), -1, 1) * row_count

    def get_row_indices(self, rows: np.ndarray) -> np.ndarray:
        """Convert `rows`, (replica, row), to row indices of `matrix`, net by net."""
        return (self.starts + rows[:, None]).ravel()

    def take(self, rows: np.ndarray) -> sparse.csr_array:
        """Return the block-diagonal batch of `rows`, which is (replica, row)."""
        return self.matrix[self.get_row_indices(rows)]


class BatchLoader:
    """Builds the batches of `network` with the device and dtype of `template`.

    `features` are by replica and position, and `given` has a matrix for each replica. With `single_pass`, each row is
    read only once, so no encoded copy of a lazy matrix is held.
    """

    def __init__(
        self,
        network: Network,
        features: Sequence[Sequence[Features]],
        given: Sequence[np.ndarray] | None,
        template: Tensor,
        single_pass: bool = False,
    ) -> None:
        self.template = template
        # These are by stack index.
        self.dense: dict[int, StackedRows] = {}
        self.streamed: dict[int, _StreamedRows] = {}
        self.terms: dict[int, StackedSparseRows] = {}
        self.items: dict[int, np.ndarray] = {}
        self._step_buffers: dict[int, Tensor] = {}

        shared_rows: dict[object, StackedRows] = {}  # the models of a blend read the same matrices
        should_stream = single_pass or (template.is_cpu and not _is_worth_copying(features))
        floats_per_row = 0
        for index, (stack, positions) in enumerate(zip(network.stacks, network.siblings, strict=True)):
            widths = stack.input_widths
            floats_per_row += len(positions) * (widths.dense + widths.feeds + stack.learner.hidden + 8)
            items = features[0][positions[0]].items
            if items is not None:  # an encoder is alone in its stack
                self.items[index] = items
            dense = [[replica[position].dense for position in positions] for replica in features]
            if should_stream and any(isinstance(matrix, LazyMatrix) for matrix in _list_distinct(dense)):
                self.streamed[index] = _StreamedRows(dense, widths.dense, template)
            elif widths.dense:
                key = widths.dense, *(id(matrix) for siblings in _merge_equal_siblings(dense) for matrix in siblings)
                if key not in shared_rows:
                    shared_rows[key] = StackedRows(dense, widths.dense, template)
                self.dense[index] = shared_rows[key]
            if widths.terms:
                terms = [[replica[position].terms for position in positions] for replica in features]
                self.terms[index] = StackedSparseRows(terms, widths.terms)
        self.given = None
        if given and given[0].shape[1] > 1:
            self.given = StackedRows([[matrix] for matrix in given], given[0].shape[1], template)
        min_row_count = max(stack.learner.min_inference_rows for stack in network.stacks)
        self.chunk_rows = round_up_to_lanes(
            max(min_row_count, CHUNK_FLOATS // (floats_per_row * network.replica_count))
        )

    def load_batch(self, rows: np.ndarray, stacks: Sequence[int], overriding: bool = False) -> Batch:
        """Return the batch of `rows`, (replica, row), for the `stacks` with these indices."""
        batch = self.gather(self.to_device(rows), self.load_sparse_rows(rows, stacks), stacks, overriding)
        batch.dense.update({stack: self.streamed[stack].read(rows) for stack in stacks if stack in self.streamed})
        return batch

    def iter_steps(self, rows: np.ndarray, stacks: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield each step of `rows`, (step, replica, row), after loading its streamed features for `gather`.

        Every step's features go to the same tensors, as a tape requires.
        """
        streamed = {stack: self.streamed[stack] for stack in stacks if stack in self.streamed}
        floats_per_step = rows.shape[2] * sum(reader.floats_per_row for reader in streamed.values())
        prefetch_count = max(1, AHEAD_FLOATS // max(1, floats_per_step))
        for start in range(0, len(rows), prefetch_count):
            prefetched_rows = rows[start : start + prefetch_count]
            prefetched = {stack: reader.read(prefetched_rows) for stack, reader in streamed.items()}
            for step_index, step_rows in enumerate(prefetched_rows):
                for stack, encoded in prefetched.items():
                    if stack not in self._step_buffers:
                        self._step_buffers[stack] = torch.empty_like(encoded[step_index])
                    self._step_buffers[stack].copy_(encoded[step_index])
                yield step_rows

    def fits_in_cache(self, rows: np.ndarray, stacks: Sequence[int]) -> bool:
        """Return whether the batches of `rows`, (replica, row), for `stacks` are small enough to keep."""
        floats_per_row = sum(self.streamed[stack].floats_per_row for stack in stacks if stack in self.streamed)
        return floats_per_row * rows.shape[1] <= HELD_FLOATS

    def load_sparse_rows(self, rows: np.ndarray, stacks: Sequence[int]) -> dict[int, SparseRows]:
        """Return the terms of `rows`, (replica, row), for each of `stacks` that reads any."""
        return {
            stack: SparseRows(self.terms[stack].take(rows), self.template) for stack in stacks if stack in self.terms
        }

    def gather(self, rows: Tensor, terms: dict[int, SparseRows], stacks: Sequence[int], overriding: bool) -> Batch:
        """Build the batch of `rows` from the loaded `terms`. This is the part of loading that runs on the device."""
        reader_counts = Counter(self.dense[stack] for stack in stacks if stack in self.dense)
        gathered = {source: source.take(rows) for source in reader_counts}
        if torch.is_inference_mode_enabled():  # otherwise each reader would make its own transposed copy
            gathered |= {source: gathered[source].contiguous() for source, count in reader_counts.items() if count > 1}
        return Batch(
            self._step_buffers | {stack: gathered[self.dense[stack]] for stack in stacks if stack in self.dense},
            terms,
            self.given.take(rows).contiguous() if self.given else None,
            overriding,
            {stack: self.items[stack][rows[0].numpy(force=True)] for stack in stacks if stack in self.items},
        )

    def to_device(self, array: np.ndarray) -> Tensor:
        """Return `array` as a tensor on the loader's device."""
        return torch.from_numpy(array).to(self.template.device, non_blocking=True)

    def pad(self, rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return each replica's `rows` as one padded matrix, and a mask of the requested entries."""
        return pad_row_lists(rows)

    def unpad(self, values: np.ndarray, padded_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Select from one replica's `values` on `padded_rows` those of the requested `rows`."""
        return values[: len(rows)]

    def split_into_chunks(self, rows: np.ndarray) -> list[slice]:
        """Return slices of the padded `rows`, (replica, row), each of which is evaluated at once."""
        return [slice(start, start + self.chunk_rows) for start in range(0, rows.shape[1], self.chunk_rows)]


def pad_row_lists(row_lists: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return `row_lists` as one matrix, padded with each list's first row, and a mask that is False on padding."""
    lengths = np.array([len(rows) for rows in row_lists])
    matrix = allocate_array((len(row_lists), round_up_to_lanes(max(lengths.max(), 1))), np.int64)
    for padded_rows, rows in zip(matrix, row_lists, strict=True):
        padded_rows[: len(rows)] = rows
        padded_rows[len(rows) :] = rows[0] if len(rows) else 0
    return matrix, np.arange(matrix.shape[1]) < lengths[:, None]
