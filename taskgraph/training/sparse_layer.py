"""A linear layer over many sparse terms, whose update touches only the weights of the terms in the batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from taskgraph.acceleration.switch import Accelerator, is_enabled
from taskgraph.models.batches import StackedSparseRows

# Layers with more terms use the kernels. A size class ends here, so a net's pack does not decide how it is trained.
MANY_TERMS = 1024
MAX_LAYER_WIDTH = 256  # neurons; the kernels hold one term's weights in a single SIMD vector


@dataclass(frozen=True)
class TermGradient:
    """The sparse gradient of a `TermLayer`. Both fields are indexed by replica and then by sibling."""

    squared_norms: np.ndarray
    updaters: Sequence[Sequence[Callable[[float], None]]]  # each adds a multiple of the gradient to its net's weight

    def __getitem__(self, replicas: slice) -> TermGradient:
        return TermGradient(self.squared_norms[replicas], self.updaters[replicas])

    def compute_squared_norms(self) -> Tensor:
        """Return the squared norm of each net's gradient, as (replica, sibling, 1)."""
        return torch.from_numpy(self.squared_norms[..., None])

    def add_to(self, weights: Tensor, factors: Tensor) -> None:
        """Add the gradient times `factors` (replica, sibling, 1) to `weights`, which must be those of the layer."""
        for replica_updaters, replica_factors in zip(self.updaters, factors.tolist(), strict=True):
            for update, (factor,) in zip(replica_updaters, replica_factors, strict=True):
                update(factor)


class TermLayer:
    """Substitutes for the `SparseRows` of a training step, for a `weight` of shape (net, term, neuron).

    `load_batch` computes `output` before the step, and autograd treats it as a leaf.
    """

    def __init__(self, weight: Tensor, table: StackedSparseRows, row_count: int) -> None:
        from taskgraph.acceleration.kernels.term_kernels import NO_SLOT, compile_term_kernels

        net_count, term_count, width = weight.shape
        self._kernels = compile_term_kernels(width)
        self._table = table
        self._csr_arrays = table.matrix.indptr, table.matrix.indices, table.matrix.data
        self._weight = weight.detach().view(-1, width).numpy()
        self._allocate_output(net_count, row_count)
        self._rows = np.empty(0, np.int64)
        # Scratch memory for the `accumulate_gradient` kernel.
        self._term_slots = np.full(net_count * term_count, NO_SLOT, np.int32)
        self._batch_terms = np.empty((net_count, term_count + 1), np.int32)
        self._term_gradients = weight.new_empty(net_count, term_count + 1, width).numpy()
        self._term_gradients[:, -1] = 0

    @staticmethod
    def supports(weight: Tensor, table: StackedSparseRows) -> bool:
        """Return whether the kernels are enabled, and suit the dtypes and sizes of `weight` and `table`."""
        if not is_enabled(Accelerator.TERM_KERNELS):
            return False
        _, term_count, width = weight.shape
        return (
            table.matrix.indices.dtype == np.int32
            and table.matrix.dtype == np.float32
            and weight.is_cpu
            and weight.dtype == torch.float32
            and term_count > MANY_TERMS
            and width <= MAX_LAYER_WIDTH
        )

    def load_batch(self, rows: np.ndarray) -> None:
        """Compute `output`, which is (net, neuron, row), for `rows`, which is (replica, row)."""
        if rows.shape[1] != self.output.shape[2]:  # batches of whole units differ in size
            self._allocate_output(len(self.output), rows.shape[1])
        self._rows = self._table.get_row_indices(rows)
        self._kernels.multiply(*self._csr_arrays, self._rows, self._weight, self._output_array)

    def _allocate_output(self, net_count: int, row_count: int) -> None:
        width = self._weight.shape[1]
        buffer = torch.empty(net_count, row_count, width)  # torch aligns it, so a vector does not straddle cache lines
        self._output_array = buffer.view(-1, width).numpy()
        self.output = buffer.mT.requires_grad_()

    def matmul(self, weight: Tensor) -> Tensor:
        """Return the precomputed product of the batch and `weight`."""
        return self.output

    def compute_gradient(self, grad_output: Tensor) -> TermGradient:
        """Compute the weight's gradient from `grad_output`, that of `output`. The next call invalidates the result."""
        replica_count, sibling_count, _ = self._table.starts.shape
        row_gradients = grad_output.view(self.output.shape).mT.contiguous().numpy()
        net_count = len(row_gradients)
        squared_norms = np.empty(net_count, np.float32)
        updaters = []
        for net, rows in enumerate(self._rows.reshape(net_count, -1)):
            terms = self._batch_terms[net]
            gradients = self._term_gradients[net]
            term_count, squared_norms[net] = self._kernels.accumulate_gradient(
                *self._csr_arrays, rows, row_gradients[net], self._term_slots, terms, gradients
            )
            updaters.append(partial(self._kernels.add_rows, self._weight, terms[:term_count], gradients))
        by_replica = [updaters[start : start + sibling_count] for start in range(0, net_count, sibling_count)]
        return TermGradient(squared_norms.reshape(replica_count, sibling_count), by_replica)
