"""A linear layer of a few neurons for many nets at once, where torch's `bmm` is dominated by per-net overhead."""

from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from taskgraph.acceleration.custom_operators import define_operator
from taskgraph.acceleration.kernels import LANES, TILE_WIDTH
from taskgraph.acceleration.switch import Accelerator, is_enabled

# Beyond these sizes, torch is as fast as the kernels.
MAX_NEURONS = 8
MAX_DENSE_INPUTS = 16  # features of a batch that is a tensor
MAX_INDEXED_ROWS = 128  # rows of a batch that is an `IndexedRows`
_ABSENT = torch.empty(0, 0, 0)  # passed to a kernel for an optional operand


class IndexedRows(NamedTuple):
    """A batch as indices into a table. Gathering the rows would take longer than the narrow layer that reads them."""

    table: Tensor  # (row, feature)
    row_indices: Tensor  # (net, row)

    def gather(self) -> Tensor:
        """Copy the rows into a tensor of shape (net, feature, row)."""
        table = self.table.squeeze(1)  # selecting scalars is several times faster than selecting rows of length 1
        return table.index_select(0, self.row_indices.view(-1)).view(*self.row_indices.shape, self.table.shape[1]).mT


def supports_narrow_layer(weight: Tensor, x: Tensor | IndexedRows) -> bool:
    """Return whether the kernels, which check no bounds, may run on `weight` (net, neuron, feature) and `x`."""
    if torch.compiler.is_compiling() or not is_enabled(Accelerator.NARROW_KERNELS):
        return False
    if not weight.is_cpu or weight.dtype != torch.float32:
        return False
    net_count, neuron_count, input_count = weight.shape
    if isinstance(x, IndexedRows):
        input_shape = len(x.row_indices), x.table.shape[1]
        row_count = x.row_indices.shape[1]
        has_whole_vectors = x.table.is_contiguous() and weight.stride(2) == 1 and input_count % LANES == 0
        is_input_supported = has_whole_vectors and input_count >= TILE_WIDTH and row_count <= MAX_INDEXED_ROWS
    else:
        input_shape = len(x), x.shape[1]
        row_count = x.shape[2]
        is_input_supported = input_count <= MAX_DENSE_INPUTS and x.dtype == weight.dtype
    return (
        is_input_supported
        and neuron_count <= MAX_NEURONS
        and row_count >= TILE_WIDTH
        and row_count % LANES == 0
        and input_shape == (net_count, input_count)
    )


def apply_narrow_layer(bias: Tensor | None, weight: Tensor, x: Tensor | IndexedRows, relu: bool = False) -> Tensor:
    """Compute `bias + weight @ x`, followed by a ReLU if `relu`. Check `supports_narrow_layer` first."""
    bias = _ABSENT if bias is None else bias
    if isinstance(x, IndexedRows):
        return _IndexedLinear.apply(weight, bias, *x, relu)
    return _Linear.apply(weight, bias, x.contiguous(), relu)


class _Linear(torch.autograd.Function):
    @staticmethod
    @override
    def forward(context: Any, weight: Tensor, bias: Tensor, x: Tensor, relu: bool) -> Tensor:
        output = torch.ops.taskgraph.linear_forward(weight, bias, x, relu)
        context.save_for_backward(weight, x, output if relu else _ABSENT)
        return output

    @staticmethod
    @override
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, x, relu_output = context.saved_tensors
        _, needs_grad_bias, needs_grad_x, _ = context.needs_input_grad
        transposed_weight = weight.mT if needs_grad_x else _ABSENT
        grad_weight, grad_bias, grad_x = torch.ops.taskgraph.linear_backward(
            grad_output.contiguous(), relu_output, transposed_weight, x
        )
        return grad_weight, grad_bias if needs_grad_bias else None, grad_x if needs_grad_x else None, None


class _IndexedLinear(torch.autograd.Function):
    @staticmethod
    @override
    def forward(context: Any, weight: Tensor, bias: Tensor, table: Tensor, row_indices: Tensor, relu: bool) -> Tensor:
        output = torch.ops.taskgraph.indexed_linear_forward(weight, bias, table, row_indices, relu)
        context.save_for_backward(table, row_indices, output if relu else _ABSENT)
        return output

    @staticmethod
    @override
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        table, row_indices, relu_output = context.saved_tensors
        grad_weight, grad_bias = torch.ops.taskgraph.indexed_linear_backward(
            grad_output.contiguous(), relu_output, table, row_indices
        )
        return grad_weight, grad_bias if context.needs_input_grad[1] else None, None, None, None


# The arguments of each lambda are the shapes of the operands.
define_operator(
    "narrow_kernels",
    "linear_forward",
    "(Tensor weight, Tensor bias, Tensor x, bool relu) -> Tensor",
    lambda weight, bias, x, relu: [(*weight[:2], x[2])],
)
define_operator(
    "narrow_kernels",
    "indexed_linear_forward",
    "(Tensor weight, Tensor bias, Tensor table, Tensor row_indices, bool relu) -> Tensor",
    lambda weight, bias, table, row_indices, relu: [(*weight[:2], row_indices[1])],
)
define_operator(
    "narrow_kernels",
    "linear_backward",
    "(Tensor grad_output, Tensor relu_output, Tensor transposed_weight, Tensor x) -> (Tensor, Tensor, Tensor)",
    lambda grad_output, relu_output, transposed_weight, x: [
        (*grad_output[:2], x[1]),
        (*grad_output[:2], 1),
        (transposed_weight[0], *x[1:]),
    ],
)
define_operator(
    "narrow_kernels",
    "indexed_linear_backward",
    "(Tensor grad_output, Tensor relu_output, Tensor table, Tensor row_indices) -> (Tensor, Tensor)",
    lambda grad_output, relu_output, table, row_indices: [(*grad_output[:2], table[1]), (*grad_output[:2], 1)],
)
