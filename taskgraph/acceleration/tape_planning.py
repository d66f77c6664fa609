"""Memory planning for a tape: from recorded calls to kernels that are bound to fixed buffers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, UntypedStorage

from taskgraph.acceleration.custom_operators import LAUNCH_FACTORIES
from taskgraph.acceleration.torch_internals import (
    TO_COPY_OPERATOR,
    DispatchMode,
    Operator,
    get_operand_signature,
    get_output_names,
    swap_storage,
)
from taskgraph.runtime.threads import get_planned_thread_count

MIN_PARALLEL_MULTIPLICATIONS = 1 << 20  # a smaller matrix product is faster on one thread
_aten = torch.ops.aten
_ARITHMETIC_OPERATORS = {_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor}
# These have no `out` overload, so they are replayed as `copy_` and `zero_`.
_COPY_OPERATORS = {_aten.clone.default, TO_COPY_OPERATOR}
_ZERO_OPERATORS = {_aten.new_zeros.default, _aten.zeros_like.default}


@dataclass(eq=False)
class Buffer:
    """The memory of one result, which all views of that result share."""

    size: int  # in bytes
    device: torch.device
    last_use: int  # the index of the last call that reads or writes it
    storage: UntypedStorage | None = None


class BufferView(NamedTuple):
    """A tensor's layout within a `Buffer` whose storage may not be assigned yet."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    def to_tensor(self) -> Tensor:
        """Create a tensor with this layout on the buffer's storage."""
        assert self.buffer.storage is not None
        empty = torch.empty(0, dtype=self.dtype, device=self.buffer.device)
        return empty.set_(self.buffer.storage, self.offset, self.shape, self.stride)


class KernelCall(NamedTuple):
    """One recorded call of an operator. Operands that are results of earlier calls are `BufferView`s."""

    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: list[BufferView]
    results: list[BufferView | None]  # empty for an in-place operator
    mutates_operands: bool


class ThreadMatchingMode(DispatchMode):
    """Runs each kernel with the thread count that it has in a replay, which can change a matrix product's rounding."""

    @override
    def dispatch(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return _bind_operator(operator, operator, args, kwargs)()


def plan_kernels(calls: Sequence[KernelCall]) -> tuple[list[Callable[[], object]], list[UntypedStorage]]:
    """Assign storage to the results of `calls`. Return the bound kernels and the storages of intermediate results.

    A buffer that already has a storage keeps it. Any other reuses the most recently freed storage of its size, which
    is still in the CPU cache. A call with no side effect and no result that is read is dropped.
    """
    pinned = {view.buffer for call in calls for view in call.results if view and view.buffer.storage is not None}
    free_lists: dict[tuple[int, torch.device], list[UntypedStorage | None]] = defaultdict(list)
    kernels = []
    for index, call in enumerate(calls):
        results = [view for view in call.results if view]
        used = dict.fromkeys(view.buffer for view in call.inputs + results)
        expiring = [buffer for buffer in used if buffer.last_use == index and buffer not in pinned]
        for buffer in (view.buffer for view in results if view.buffer not in pinned):
            reused = next((operand for operand in _iter_overwritable_buffers(call) if operand in expiring), None)
            if reused:
                buffer.storage = reused.storage
                expiring.remove(reused)
            else:
                free_list = free_lists[buffer.size, buffer.device]
                buffer.storage = free_list.pop() if free_list else UntypedStorage(buffer.size, device=buffer.device)
        if call.mutates_operands or not results or any(view.buffer not in expiring for view in results):
            kernels.append(_build_kernel(call, expiring))
        for buffer in expiring:
            free_lists[buffer.size, buffer.device].append(buffer.storage)
    return kernels, [storage for free_list in free_lists.values() for storage in free_list if storage is not None]


def map_operands(operand_type: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each instance of `operand_type` in `value`, recursing into dicts, lists and tuples."""
    if isinstance(value, operand_type):
        return function(value)
    if isinstance(value, dict):
        return {name: map_operands(operand_type, function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_operands(operand_type, function, item) for item in value]
    return value


def _iter_overwritable_buffers(call: KernelCall) -> Iterator[Buffer]:
    """Yield the input buffers that a pointwise `call` can overwrite: those that it reads in its result's layout."""
    result = call.results[0] if len(call.results) == 1 else None
    if result is None or torch.Tag.pointwise not in call.operator.tags:
        return
    mismatched = {view.buffer for view in call.inputs if view[1:] != result[1:]}
    for view in call.inputs:
        buffer = view.buffer
        if buffer not in mismatched and (buffer.size, buffer.device) == (result.buffer.size, result.buffer.device):
            yield buffer


def _build_kernel(call: KernelCall, expiring: Sequence[Buffer]) -> Callable[[], object]:
    """Bind `call` to its buffers. No later call reads the buffers in `expiring`."""
    args, kwargs, results = map_operands(BufferView, BufferView.to_tensor, [call.args, call.kwargs, call.results])
    if create_launch := LAUNCH_FACTORIES.get(call.operator):
        return create_launch(*args, *results)
    if call.operator in _COPY_OPERATORS:
        return partial(results[0].copy_, args[0])
    if call.operator in _ZERO_OPERATORS:
        return results[0].zero_
    if call.operator in _ARITHMETIC_OPERATORS and isinstance(args[1], float) and args[0].dtype == torch.float32:
        args[1] = torch.tensor(args[1], dtype=torch.float32)  # otherwise each launch would convert the scalar
    out_overload = _find_out_overload(call.operator) if call.results and all(call.results) else None
    if out_overload:
        outputs = dict(zip(get_output_names(out_overload), results, strict=True))
        return _bind_operator(call.operator, out_overload, args, kwargs | outputs)
    kernel = _bind_operator(call.operator, call.operator, args, kwargs)
    storages = [view.buffer.storage if view and view.buffer not in expiring else None for view in call.results]
    return partial(_run_and_swap_results, kernel, storages) if storages else kernel


def _bind_operator(
    operator: Operator, overload: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """Bind `overload`, a form of `operator`, to its operands. A small matrix product is limited to one thread."""
    kernel = partial(overload.op, *args, **kwargs)
    if operator in (_aten.bmm.default, _aten.baddbmm.default) and get_planned_thread_count() > 1:
        left, right = args[-2:]
        if left.is_cpu and left.numel() * right.shape[2] < MIN_PARALLEL_MULTIPLICATIONS:
            return partial(_run_single_threaded, kernel)
    return kernel


def _run_single_threaded[T](kernel: Callable[[], T]) -> T:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return kernel()
    finally:
        torch.set_num_threads(thread_count)


def _run_and_swap_results(kernel: Callable[[], Any], storages: Sequence[UntypedStorage | None]) -> None:
    """Run a `kernel` that allocates its results, and swap their memory into `storages` without a copy."""
    results = kernel()
    for storage, result in zip(storages, [results] if isinstance(results, Tensor) else results, strict=True):
        if storage is not None:
            swap_storage(storage, result.untyped_storage())


@cache
def _find_out_overload(operator: Operator) -> Operator | None:
    """Return the overload of `operator` that takes the same operands and writes its results to given tensors."""
    packet = operator.overloadpacket
    signature = get_operand_signature(operator)
    for name in packet.overloads():
        overload = getattr(packet, name)
        # A generated overload only calls the functional one and copies its results, even those that are never read.
        is_native_out = torch.Tag.out in overload.tags and torch.Tag.generated not in overload.tags
        if is_native_out and get_operand_signature(overload) == signature:
            return overload
    return None
