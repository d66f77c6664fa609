"""Layers that compute many nets at once. Activations are (net, feature, row), which is fastest for narrow products."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, override

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from taskgraph.acceleration import narrow_layer
from taskgraph.acceleration.kernels import LANES
from taskgraph.acceleration.torch_internals import has_bfloat16
from taskgraph.models.segments import Segments
from taskgraph.runtime.threads import get_planned_thread_count

NORM_MOMENTUM = 0.1  # torch's defaults for batch normalization
NORM_EPSILON = 1e-5
MASK_POOL_SIZE = 1 << 16  # the number of offsets at which a dropout mask may start
NARROW_INPUT_WIDTH = 256  # features; a net that reads more is never packed with one that reads this many or fewer
# From these sizes of a layer, a bfloat16 product saves more time than converting its operands takes.
MIN_BFLOAT16_NEURONS = 64
MIN_BFLOAT16_WEIGHTS = 1 << 16
NEURONS_PER_THREAD = 64  # a thread takes a multiple of this, since narrower products are slow

Weights = Mapping[str, Tensor]  # by name, each with a leading axis of nets
Bags = tuple[Tensor, Tensor, Tensor]  # the indices, offsets and per-sample weights of `embedding_bag`
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def round_up_to_lanes(size: int) -> int:
    """Round `size` up to a multiple of the SIMD width.

    Kernels round a partial vector differently. With no partial vector, further padding changes no result.
    """
    return -(-size // LANES) * LANES


class SparseRows:
    """A batch of sparse rows for each net, as one block-diagonal `matrix`. `template` gives the device and dtype."""

    def __init__(self, matrix: sparse.csr_array, template: Tensor) -> None:
        self.matrix = matrix
        self.template = template
        self._bags: dict[Literal["csr", "csc"], Bags] = {}

    def to_bags(self, order: Literal["csr", "csc"]) -> Bags:
        """Return the nonzero entries as cached tensors, grouped by row ("csr") or by term ("csc")."""
        if order not in self._bags:
            self._bags[order] = self._build_bags(order)
        return self._bags[order]

    def update_in_place(self, matrix: sparse.csr_array) -> None:
        """Replace the rows with those of `matrix`, and keep the tensor objects, which a tape may hold."""
        self.matrix = matrix
        for order, bags in self._bags.items():
            for tensor, new_tensor in zip(bags, self._build_bags(order), strict=True):
                tensor.set_(new_tensor.untyped_storage(), 0, new_tensor.shape, new_tensor.stride())

    def matmul(self, weight: Tensor) -> Tensor:
        """Multiply the rows by `weight`, (net, term, feature), and return (net, feature, row)."""
        return _SparseProduct.apply(weight, self)

    def scatter_add(self, slots: Tensor, values: Tensor, width: int) -> Tensor:
        """Add each entry, times its term's `values`, to the features in its term's `slots`.

        `slots` and `values` are (net, term, slot). The result is (net, `width`, row).
        """
        term_indices, offsets, entries = self.to_bags("csr")
        row_indices = torch.repeat_interleave(offsets.diff().long())
        destinations = (slots.flatten(0, 1)[term_indices] + row_indices[:, None] * width).flatten()
        sums = entries.new_zeros((len(offsets) - 1) * width)
        sums.index_add_(0, destinations, (values.flatten(0, 1)[term_indices] * entries[:, None]).flatten())
        return sums.view(len(slots), -1, width).mT

    def to_dense(self, net_count: int) -> Tensor:
        """Return the rows of `net_count` nets as (net, term, row)."""
        matrix = self.matrix
        row_count, term_count = (size // net_count for size in matrix.shape)
        stacked_shape = net_count * row_count, term_count
        stacked = sparse.csr_array((matrix.data, matrix.indices % term_count, matrix.indptr), stacked_shape)
        return torch.from_numpy(stacked.toarray()).to(self.template).view(net_count, row_count, term_count).mT

    def _build_bags(self, order: Literal["csr", "csc"]) -> Bags:
        matrix = self.matrix.asformat(order)
        indices, offsets, entries = (
            torch.from_numpy(array).to(self.template.device, non_blocking=True)
            for array in (matrix.indices, matrix.indptr, matrix.data)
        )
        return indices, offsets, entries.to(self.template.dtype)


class NetInputs(NamedTuple):
    """What a stack of nets reads. An input that all sibling nets share is held once for each replica."""

    dense: Tensor | None  # in training, a narrow net gets `IndexedRows`, which `apply_input_layer` accepts
    terms: SparseRows | None
    feeds: Tensor | None
    items: Any = None  # for an encoder: each row's text or file, or `PaddedItems`
    segments: Segments | None = None  # for a net that reads rows together


@dataclass(frozen=True)
class TrainingStep:
    """The state of one training step. Evaluation passes None in its place."""

    number: Tensor  # an integer scalar, on the CPU
    padding_mask: Tensor | None  # (replica, 1, row), 0 on padding; None if there is no padding, or no net mixes rows

    @cached_property
    def hash_multiplier(self) -> Tensor:
        """An odd number for this step, by which dropout keys are hashed."""
        return 2 * self.number + 1

    def derive_seed(self, key: Tensor) -> int:
        """Return a random seed that depends only on a net's dropout `key` and this step."""
        return (int(key) ^ int(self.number)) % (1 << 63)


class _SparseProduct(torch.autograd.Function):
    """Uses `embedding_bag` in both directions, which is several times faster than its built-in backward pass."""

    @staticmethod
    @override
    def forward(context: Any, weight: Tensor, rows: SparseRows) -> Tensor:
        context.rows = rows
        context.shape = weight.shape
        products = _sum_bags(rows.to_bags("csr"), weight.detach().flatten(0, 1))
        return products.view(len(weight), -1, weight.shape[2]).mT

    @staticmethod
    @override
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        row_gradients = gradient.mT.contiguous().flatten(0, 1)
        return _sum_bags(context.rows.to_bags("csc"), row_gradients).view(context.shape), None


def _sum_bags(bags: Bags, embeddings: Tensor) -> Tensor:
    indices, offsets, entries = bags
    return functional.embedding_bag(
        indices, embeddings, offsets, mode="sum", per_sample_weights=entries, include_last_offset=True
    )


def apply_affine(
    addend: Tensor | None, weight: Tensor, x: Tensor | narrow_layer.IndexedRows, activation: str | None = None
) -> Tensor:
    """Return `activation(addend + weight @ x)`. `weight` is (net, output, input), and `addend` a bias or a sum."""
    if narrow_layer.supports_narrow_layer(weight, x) and (addend is None or addend.shape == (*weight.shape[:2], 1)):
        fuses_relu = activation == "relu"
        outputs = narrow_layer.apply_narrow_layer(addend, weight, x, fuses_relu)
        return outputs if fuses_relu else _activate(outputs, activation)
    gathered = x.gather() if isinstance(x, narrow_layer.IndexedRows) else x
    return _activate(_add_product(addend, weight, gathered), activation)


def _activate(x: Tensor, activation: str | None) -> Tensor:
    return ACTIVATIONS[activation](x) if activation else x


def _add_product(addend: Tensor | None, weight: Tensor, x: Tensor) -> Tensor:
    """Return `addend + weight @ x`, by the fastest kind of product for these shapes."""
    net_count, output_count, input_count = weight.shape
    is_cpu_training = torch.is_grad_enabled() and weight.requires_grad and x.is_cpu
    may_split = is_cpu_training and len(x) == 1 and not x.requires_grad
    if is_cpu_training and _is_wide(output_count, input_count, x) and x.dtype == torch.float32 and has_bfloat16():
        product = torch.bmm(weight.reshape(len(x), -1, input_count).bfloat16(), x.bfloat16()).float()
    elif may_split and (part_count := _count_thread_parts(net_count * output_count)) > 1:
        product = torch.bmm(weight.reshape(part_count, -1, input_count), x.expand(part_count, -1, -1))
    elif len(x) < net_count:  # siblings share their input
        product = torch.bmm(weight.reshape(len(x), -1, input_count), x)
    else:
        return torch.bmm(weight, x) if addend is None else torch.baddbmm(addend, weight, x)
    product = product.view(net_count, output_count, x.shape[2])
    return product if addend is None else product + addend


def _is_wide(output_count: int, input_count: int, x: Tensor) -> bool:
    """Return whether a layer of this size over `x` is worth computing in bfloat16.

    Features are padded to the widest net of a pack, and that padding must not decide a net's precision.
    """
    is_unpadded = x.requires_grad
    return min(output_count, input_count) >= MIN_BFLOAT16_NEURONS and (
        input_count > NARROW_INPUT_WIDTH or (is_unpadded and output_count * input_count >= MIN_BFLOAT16_WEIGHTS)
    )


def _count_thread_parts(neuron_count: int) -> int:
    """Split `neuron_count` neurons between threads, so that each has their weights cached for the optimizer's step."""
    thread_count = get_planned_thread_count()
    return thread_count if neuron_count % (NEURONS_PER_THREAD * thread_count) == 0 else 1


def apply_input_layer(weights: Weights, name: str, inputs: NetInputs, activation: str | None = None) -> Tensor:
    """Apply the affine layer `name` to the dense features, feeds and terms of `inputs`, and then `activation`."""
    total = weights.get(f"{name}_bias")
    operands = []
    if inputs.dense is not None:
        weight = weights[f"{name}_dense"]
        if "dense_gain" in weights:  # cloned, since batch norm writes to the same storage before the backward pass
            weight = weight * weights["dense_gain"].clone()
        operands.append((weight, inputs.dense))
    if inputs.feeds is not None:
        operands.append((weights[f"{name}_feeds"], inputs.feeds))
    if len(operands) == 1 and inputs.terms is None:
        return apply_affine(total, *operands[0], activation)
    for weight, x in operands:
        total = apply_affine(total, weight, x)
    if inputs.terms is not None:
        product = inputs.terms.matmul(weights[f"{name}_terms"])
        total = product.contiguous() if total is None else (total + product).contiguous()
    assert total is not None
    return _activate(total, activation)


def apply_batch_norm(weights: Weights, name: str, x: Tensor, step: TrainingStep | None) -> Tensor:
    """Apply the batch normalization `name` to `x`. In training, skip padding and update the running statistics."""
    gain, shift, mean, variance = (weights[f"{name}_{part}"] for part in ("gain", "shift", "mean", "variance"))
    if step is None:
        factor = gain * (variance + NORM_EPSILON).rsqrt()
        return torch.addcmul(shift - mean * factor, x, factor)
    row_count = x.shape[2]
    if step.padding_mask is None and row_count > 1:
        # Group norm with one group per neuron is batch norm, and its kernel is three times as fast. It ignores strides.
        neuron_count = mean.numel()
        operands = x.reshape(1, neuron_count, row_count), gain.flatten(), shift.flatten()
        flat_x, gain, shift = (operand.contiguous() for operand in operands)
        normalized, batch_mean, inverse_std = torch.native_group_norm(
            flat_x, gain, shift, 1, neuron_count, row_count, neuron_count, NORM_EPSILON
        )
        with torch.no_grad():
            mean.lerp_(batch_mean.view_as(mean), NORM_MOMENTUM)
            batch_variance = (inverse_std.view_as(mean) ** -2 - NORM_EPSILON) * (row_count / (row_count - 1))
            variance.lerp_(batch_variance, NORM_MOMENTUM)
        return normalized.view_as(x)
    if step.padding_mask is None:
        mask = torch.ones_like(x[:, :1])
    else:
        mask = step.padding_mask.repeat_interleave(len(x) // len(step.padding_mask), 0)
    counts = mask.sum(2, keepdim=True)
    batch_mean = (x * mask).sum(2, keepdim=True) / counts.clamp(min=1)
    centered = (x - batch_mean) * mask
    sum_of_squares = centered.square().sum(2, keepdim=True)
    with torch.no_grad():
        momentum = (counts > 1).to(x.dtype) * NORM_MOMENTUM  # one row has no variance
        mean.lerp_(batch_mean, momentum)
        variance.lerp_(sum_of_squares / (counts - 1).clamp(min=1), momentum)
    return torch.addcmul(shift, centered, gain * (sum_of_squares / counts.clamp(min=1) + NORM_EPSILON).rsqrt())


def apply_dropout(x: Tensor, rate: float, keys: Tensor, step: TrainingStep | None) -> Tensor:
    """Apply dropout at `rate` to `x`, with a key for each net and feature in `keys`.

    A feature's mask is a window on one fixed pool, at an offset that is hashed from its key and the `step`. Copying is
    faster than drawing random numbers, and gives the same mask in any pack.
    """
    if step is None or not rate:
        return x
    pool, offsets = get_dropout_masks(x, rate, keys, step)
    return x * pool.unfold(0, x.shape[2], 1).index_select(0, offsets.view(-1)).view(x.shape)


def get_dropout_masks(x: Tensor, rate: float, keys: Tensor, step: TrainingStep) -> tuple[Tensor, Tensor]:
    """Return the mask pool for `rate` and the rows of `x`, and the offset in it for each of `keys` at `step`."""
    offsets = torch.bitwise_right_shift(keys * step.hash_multiplier, 40) & (MASK_POOL_SIZE - 1)
    return _build_mask_pool(rate, 1 + x.shape[2] // MASK_POOL_SIZE, x.dtype, x.device), offsets


@lru_cache(maxsize=16)
def _build_mask_pool(rate: float, repeat_count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    is_kept = np.random.default_rng(0).permutation(MASK_POOL_SIZE) >= rate * MASK_POOL_SIZE
    pool = np.resize(is_kept / is_kept.mean(), MASK_POOL_SIZE * (1 + repeat_count))
    return torch.tensor(pool, dtype=dtype, device=device)
