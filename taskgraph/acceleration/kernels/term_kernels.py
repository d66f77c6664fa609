"""The kernels of `training.sparse_layer`. They read a batch in place from the three arrays of a CSR matrix."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import uintp  # an unsigned index spares numba the check for negative indices

from taskgraph.acceleration.kernels.jit import compile_kernel
from taskgraph.acceleration.kernels.simd import full, load, multiply_add, reduce_sum, store

NO_SLOT = np.iinfo(np.int32).max  # the slot of a term that has not occurred in the batch
_MATRIX = "f4[:, ::1]"
_CSR_BATCH = "i4[::1], i4[::1], f4[::1], i8[::1]"  # the signature of indptr, indices, data and the batch's rows


class TermKernels(NamedTuple):
    """The compiled kernels for one layer width."""

    multiply: Callable[..., None]
    accumulate_gradient: Callable[..., tuple[int, float]]
    add_rows: Callable[..., None]


@cache
def compile_term_kernels(width: int) -> TermKernels:
    """Compile the kernels for a weight of shape (term, neuron) with `width` neurons. Each row is one SIMD vector."""

    @compile_kernel(f"void({_CSR_BATCH}, {_MATRIX}, {_MATRIX})")
    def multiply(
        indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, rows: np.ndarray, weight: np.ndarray, out: np.ndarray
    ) -> None:
        """Set `out = matrix[rows] @ weight`."""
        for batch_index, row in enumerate(rows):
            total = full(0, width)
            for entry in range(uintp(indptr[row]), uintp(indptr[row + 1])):
                total = multiply_add(total, full(data[entry], width), load(weight, (indices[entry], 0), width))
            store(out, (batch_index, 0), total)

    @compile_kernel(f"Tuple((i8, f4))({_CSR_BATCH}, {_MATRIX}, i4[::1], i4[::1], {_MATRIX})")
    def accumulate_gradient(
        indptr: np.ndarray,
        indices: np.ndarray,
        data: np.ndarray,
        rows: np.ndarray,
        grad_output: np.ndarray,
        term_slots: np.ndarray,
        batch_terms: np.ndarray,
        term_gradients: np.ndarray,
    ) -> tuple[int, float]:
        """Write the terms that occur in `rows` to `batch_terms`, and their gradients to `term_gradients`.

        Return the number of those terms and the gradient's squared norm. `term_slots` is scratch memory that holds
        `NO_SLOT` for every term, before and after the call. The last row of `term_gradients` must be zero.
        """
        term_count = 0
        for batch_index, row in enumerate(rows):
            row_gradient = load(grad_output, (batch_index, 0), width)
            for entry in range(uintp(indptr[row]), uintp(indptr[row + 1])):
                term = uintp(indices[entry])
                term_slots[term] = slot = min(term_slots[term], term_count)
                batch_terms[uintp(term_count)] = term
                is_new = slot == term_count  # used without a branch, which would often be mispredicted
                total = load(term_gradients, (len(term_gradients) - 1 if is_new else slot, 0), width)
                store(term_gradients, (slot, 0), multiply_add(total, full(data[entry], width), row_gradient))
                term_count += is_new
        squares = full(0, width)
        for slot in range(term_count):
            gradient = load(term_gradients, (slot, 0), width)
            squares = multiply_add(squares, gradient, gradient)
            term_slots[uintp(batch_terms[slot])] = NO_SLOT
        return term_count, reduce_sum(squares)

    @compile_kernel(f"void({_MATRIX}, i4[::1], {_MATRIX}, f4)")
    def add_rows(weight: np.ndarray, batch_terms: np.ndarray, term_gradients: np.ndarray, factor: float) -> None:
        """Compute `weight[batch_terms] += factor * term_gradients`."""
        for slot, term in enumerate(batch_terms):
            weights = load(weight, (term, 0), width)
            gradient = load(term_gradients, (slot, 0), width)
            store(weight, (term, 0), multiply_add(weights, full(factor, width), gradient))

    return TermKernels(multiply, accumulate_gradient, add_rows)
