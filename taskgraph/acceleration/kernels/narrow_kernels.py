"""The forward and backward kernels of `acceleration.narrow_layer`.

Arrays have the net axis first, and an array with no nets means that an optional operand is absent. The row count, and
a table's feature count, are multiples of `LANES`. Each lane is summed in order, so zero padding changes no result.
"""

import numpy as np
from numba import njit, uintp

from taskgraph.acceleration.kernels import LANES, TILE_WIDTH
from taskgraph.acceleration.kernels.jit import ANY_LAYOUT, C_LAYOUT, compile_kernel
from taskgraph.acceleration.kernels.simd import (
    full,
    load,
    multiply_add,
    prefetch,
    reduce_four_sums,
    reduce_sum,
    store,
    where_positive,
)

_INDEXED_ROWS = "f4[:, ::1], i8[:, ::1]"  # the signature of a table and of each net's row indices
PREFETCH_DISTANCE = 12  # in rows; a batch's rows are far apart in memory, so they are prefetched this early


@njit(inline="always")
def _forward_one_net(
    weight: np.ndarray, bias: np.ndarray, x: np.ndarray, relu: bool, out: np.ndarray, net: int, x_index: int
) -> None:
    """Set `out[net] = bias[net] + weight[net] @ x[x_index]`, followed by a ReLU if `relu`.

    A tile is three neurons by `TILE_WIDTH` rows. The last tile overlaps the one before instead of being partial.
    """
    _, neuron_count, input_count = weight.shape
    row_count = x.shape[2]
    for start in range(0, row_count, TILE_WIDTH):
        row = min(start, row_count - TILE_WIDTH)
        for i in range(0, neuron_count, 3):
            j = min(i + 1, neuron_count - 1)
            k = min(i + 2, neuron_count - 1)
            sum_i = sum_j = sum_k = full(0, TILE_WIDTH)
            if len(bias):
                sum_i = full(bias[net, i, 0], TILE_WIDTH)
                sum_j = full(bias[net, j, 0], TILE_WIDTH)
                sum_k = full(bias[net, k, 0], TILE_WIDTH)
            for feature in range(input_count):
                values = load(x, (x_index, feature, row), TILE_WIDTH)
                sum_i = multiply_add(sum_i, full(weight[net, uintp(i), feature], TILE_WIDTH), values)
                sum_j = multiply_add(sum_j, full(weight[net, uintp(j), feature], TILE_WIDTH), values)
                sum_k = multiply_add(sum_k, full(weight[net, uintp(k), feature], TILE_WIDTH), values)
            if relu:
                sum_i = where_positive(sum_i, sum_i)
                sum_j = where_positive(sum_j, sum_j)
                sum_k = where_positive(sum_k, sum_k)
            store(out, (net, i, row), sum_i)
            store(out, (net, j, row), sum_j)
            store(out, (net, k, row), sum_k)


@compile_kernel(f"void({ANY_LAYOUT}, {ANY_LAYOUT}, {C_LAYOUT}, boolean, {C_LAYOUT})")
def linear_forward(weight: np.ndarray, bias: np.ndarray, x: np.ndarray, relu: bool, out: np.ndarray) -> None:
    """Set `out = bias + weight @ x`, followed by a ReLU if `relu`."""
    for net in range(len(weight)):
        _forward_one_net(weight, bias, x, relu, out, net, net)


@compile_kernel(f"void({ANY_LAYOUT}, {ANY_LAYOUT}, {_INDEXED_ROWS}, boolean, {C_LAYOUT})")
def indexed_linear_forward(
    weight: np.ndarray, bias: np.ndarray, table: np.ndarray, row_indices: np.ndarray, relu: bool, out: np.ndarray
) -> None:
    """Set `out = bias + weight @ table[row_indices].mT`, followed by a ReLU if `relu`, four rows at a time."""
    net_count, neuron_count, input_count = weight.shape
    row_count = row_indices.shape[1]
    flat_indices = row_indices.ravel()
    for net in range(net_count):
        for row in range(0, row_count, 4):
            prefetch_start = net * row_count + row + PREFETCH_DISTANCE
            for upcoming in range(prefetch_start, min(prefetch_start + 4, len(flat_indices))):
                for feature in range(0, input_count, LANES):
                    prefetch(table, (flat_indices[upcoming], feature))
            i = row_indices[net, row]
            j = row_indices[net, row + 1]
            k = row_indices[net, row + 2]
            m = row_indices[net, row + 3]
            for neuron in range(neuron_count):
                sum_i = sum_j = sum_k = sum_m = full(0, LANES)
                for feature in range(0, input_count, LANES):
                    weights = load(weight, (net, neuron, feature), LANES)
                    sum_i = multiply_add(sum_i, weights, load(table, (i, feature), LANES))
                    sum_j = multiply_add(sum_j, weights, load(table, (j, feature), LANES))
                    sum_k = multiply_add(sum_k, weights, load(table, (k, feature), LANES))
                    sum_m = multiply_add(sum_m, weights, load(table, (m, feature), LANES))
                biases = full(bias[net, neuron, 0] if len(bias) else 0, 4)
                outputs = multiply_add(reduce_four_sums(sum_i, sum_j, sum_k, sum_m), biases, full(1, 4))
                store(out, (net, neuron, row), where_positive(outputs, outputs) if relu else outputs)


@njit(inline="always")
def _backpropagate_activation(
    grad_output: np.ndarray, relu_output: np.ndarray, grad_linear: np.ndarray, grad_bias: np.ndarray, net: int
) -> None:
    """Write the gradient before the activation of `net` to `grad_linear[0]`, and its row sums to `grad_bias[net]`."""
    for neuron in range(grad_output.shape[1]):
        total = full(0, LANES)
        for row in range(0, grad_output.shape[2], LANES):
            gradient = load(grad_output, (net, neuron, row), LANES)
            if len(relu_output):
                gradient = where_positive(load(relu_output, (net, neuron, row), LANES), gradient)
            store(grad_linear, (0, neuron, row), gradient)
            total = multiply_add(total, gradient, full(1, LANES))
        grad_bias[net, neuron, 0] = reduce_sum(total)


@compile_kernel(f"void({C_LAYOUT}, {C_LAYOUT}, {ANY_LAYOUT}, {', '.join([C_LAYOUT] * 4)})")
def linear_backward(
    grad_output: np.ndarray,
    relu_output: np.ndarray,
    transposed_weight: np.ndarray,
    x: np.ndarray,
    grad_weight: np.ndarray,
    grad_bias: np.ndarray,
    grad_x: np.ndarray,
) -> None:
    """Compute the gradients of `linear_forward`. `grad_x` is written only if `transposed_weight` is present."""
    net_count, neuron_count, row_count = grad_output.shape
    grad_linear = np.empty_like(grad_output[:1])
    for net in range(net_count):
        _backpropagate_activation(grad_output, relu_output, grad_linear, grad_bias, net)
        for feature in range(x.shape[1]):
            for neuron in range(neuron_count):
                total = full(0, LANES)
                for row in range(0, row_count, LANES):
                    gradient = load(grad_linear, (0, neuron, row), LANES)
                    total = multiply_add(total, gradient, load(x, (net, feature, row), LANES))
                grad_weight[net, neuron, feature] = reduce_sum(total)
        if len(transposed_weight):
            _forward_one_net(transposed_weight, transposed_weight[:0], grad_linear, False, grad_x, net, 0)


@compile_kernel(f"void({C_LAYOUT}, {C_LAYOUT}, {_INDEXED_ROWS}, {C_LAYOUT}, {C_LAYOUT})")
def indexed_linear_backward(
    grad_output: np.ndarray,
    relu_output: np.ndarray,
    table: np.ndarray,
    row_indices: np.ndarray,
    grad_weight: np.ndarray,
    grad_bias: np.ndarray,
) -> None:
    """Compute the gradients of `indexed_linear_forward`, in tiles of three neurons by `TILE_WIDTH` features."""
    net_count, neuron_count, row_count = grad_output.shape
    input_count = table.shape[1]
    grad_linear = np.empty_like(grad_output[:1])
    for net in range(net_count):
        _backpropagate_activation(grad_output, relu_output, grad_linear, grad_bias, net)
        next_net = uintp(min(net + 1, net_count - 1))
        for start in range(0, input_count, TILE_WIDTH):
            feature = min(start, input_count - TILE_WIDTH)
            for i in range(0, neuron_count, 3):
                j = min(i + 1, neuron_count - 1)
                k = min(i + 2, neuron_count - 1)
                sum_i = sum_j = sum_k = full(0, TILE_WIDTH)
                for row in range(row_count):
                    if i < 4:  # the first two tiles each prefetch one cache line of the next net's row
                        prefetch(table, (row_indices[next_net, row], feature + LANES if i else feature))
                    values = load(table, (row_indices[net, row], feature), TILE_WIDTH)
                    sum_i = multiply_add(sum_i, full(grad_linear[0, uintp(i), row], TILE_WIDTH), values)
                    sum_j = multiply_add(sum_j, full(grad_linear[0, uintp(j), row], TILE_WIDTH), values)
                    sum_k = multiply_add(sum_k, full(grad_linear[0, uintp(k), row], TILE_WIDTH), values)
                store(grad_weight, (net, i, feature), sum_i)
                store(grad_weight, (net, j, feature), sum_j)
                store(grad_weight, (net, k, feature), sum_k)
