"""Recording of the kernels of one call, and detection of anything that a replay would not reproduce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, override
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from taskgraph.acceleration.tape_planning import Buffer, BufferView, KernelCall, ThreadMatchingMode, map_operands
from taskgraph.acceleration.torch_internals import Operator, is_in_place, iter_mutated_operands

_UNREPEATABLE_TAGS = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}
# These functions expose a tensor's values or memory to Python without launching a kernel.
_VALUE_READERS = {
    "tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__",
    "data_ptr", "storage", "untyped_storage", "apply_", "map_", "map2_",
}  # fmt: skip
# These do the same when they are given a list of tensors.
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}


@dataclass(frozen=True)
class Recording:
    """The kernel calls of one function call, and the memory that they change."""

    calls: list[KernelCall]
    mutated_tensors: list[Tensor]  # tensors that existed before the call, and that it changes in place
    result_storages: list[UntypedStorage]  # of the tensors that the call creates and returns


def record_call[T](function: Callable[..., T], arguments: Sequence[Tensor]) -> tuple[T, Recording | None]:
    """Call `function` once on `arguments`. Return its result and its recording, or None if it cannot be replayed."""
    with _ReadDetector() as detector, _Recorder() as recorder:
        result = function(*arguments)
    live_buffers = dict(recorder.buffers)
    result_storages = {tensor.untyped_storage() for tensor in find_tensors(result)}
    # A new tensor that outlives the call without being returned is state that is not updated in place.
    if detector.has_read or not recorder.is_repeatable or not live_buffers.keys() <= result_storages:
        return result, None
    for storage, buffer in live_buffers.items():
        buffer.storage = storage
    return result, Recording(recorder.calls, list(recorder.mutated_tensors), list(live_buffers))


def find_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, which may be nested in dicts, lists and tuples."""
    tensors: list[Tensor] = []
    map_operands(Tensor, tensors.append, value)
    return tensors


class _ReadDetector(TorchFunctionMode):
    """Sets `has_read` if Python code reads the values of a tensor."""

    has_read = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name in _CONSTRUCTORS:
            operands = *args, *kwargs.values()
            self.has_read |= any(find_tensors(operand) for operand in operands if not torch.is_tensor(operand))
        self.has_read |= name in _VALUE_READERS
        if function in (torch.autograd.grad, torch.autograd.backward):
            with self:  # stay active for the Python code of the backward pass
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        return function(*args, **kwargs)


class _Recorder(ThreadMatchingMode):
    """Records kernel calls. It keeps no result alive, so recording takes no more memory than an eager call."""

    def __init__(self) -> None:
        super().__init__()
        self.buffers: WeakKeyDictionary[UntypedStorage, Buffer] = WeakKeyDictionary()
        self.calls: list[KernelCall] = []
        self.mutated_tensors: set[Tensor] = set()
        self.is_repeatable = True

    @override
    def dispatch(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = super().dispatch(operator, args, kwargs)
        self.is_repeatable &= _UNREPEATABLE_TAGS.isdisjoint(operator.tags)
        if operator.is_view or not self.is_repeatable:
            return result
        mutated = find_tensors(list(iter_mutated_operands(operator, args, kwargs)))
        self.mutated_tensors.update(tensor for tensor in mutated if tensor.untyped_storage() not in self.buffers)
        inputs: list[BufferView] = []

        def record_operand(tensor: Tensor) -> Tensor | BufferView:
            buffer = self.buffers.get(tensor.untyped_storage())
            if buffer is None:
                return tensor
            buffer.last_use = len(self.calls)
            inputs.append(_describe_view(buffer, tensor))
            return inputs[-1]

        recorded_args, recorded_kwargs = map_operands(Tensor, record_operand, [args, kwargs])
        call = KernelCall(operator, recorded_args, recorded_kwargs, inputs, [], bool(mutated))
        if not is_in_place(operator):
            storages = [value.untyped_storage() for value in (*args[:1], result) if isinstance(value, Tensor)]
            if len(storages) == 2 and storages[0] is storages[1]:
                return result  # a view that the operator's schema does not declare
            results = result if isinstance(result, list | tuple) else [result]
            call.results.extend(None if tensor is None else self._register_result(tensor) for tensor in results)
        self.calls.append(call)
        return result

    def _register_result(self, tensor: Tensor) -> BufferView:
        storage = tensor.untyped_storage()
        self.buffers[storage] = Buffer(storage.nbytes(), tensor.device, len(self.calls))
        return _describe_view(self.buffers[storage], tensor)


def _describe_view(buffer: Buffer, tensor: Tensor) -> BufferView:
    return BufferView(buffer, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())
