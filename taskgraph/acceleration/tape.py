"""Recording and replay of the kernels of a function that does the same work on every call.

A training step spends much of its time between kernels: in Python, autograd, views and the allocator. A tape records
the kernels of one call, forward and backward, assigns each result a fixed buffer, and verifies one replay against an
eager call. From then on it launches only those kernels. The results are bitwise identical.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from taskgraph.acceleration.switch import Accelerator, is_enabled
from taskgraph.acceleration.tape_planning import ThreadMatchingMode, map_operands, plan_kernels
from taskgraph.acceleration.tape_recording import Recording, record_call
from taskgraph.acceleration.torch_internals import copy_tensors
from taskgraph.runtime.threads import get_planned_thread_count

WARMUP_CALLS = 4  # eager calls before recording; they fill caches, and spare a short-lived tape the cost of recording


class Tape[T]:
    """Replays one function, whose Python code may depend on nothing that changes between calls.

    The function's arguments must keep their shapes, any other tensor that it reads may change only in place, and each
    call overwrites the result of the previous one. The function is called eagerly if it is not `repeatable` in this
    way, if it is seen to read a tensor's values or to draw random numbers, or if its first replay differs from an
    eager call.
    """

    def __init__(self, repeatable: bool) -> None:
        self._is_repeatable = repeatable
        self._call_count = 0
        self._unverified_recording: Recording | None = None
        self._kernels: list[Callable[[], object]] = []

    def play(self, function: Callable[..., T], *arguments: Tensor) -> T:
        """Return `function(*arguments)`, from a replay if possible.

        The tape does not store `function`: a reference cycle through its owner would keep a finished pack in memory.
        """
        self._call_count += 1
        if not self._is_repeatable:
            return function(*arguments)
        if self._call_count <= WARMUP_CALLS:
            return _call_eagerly(function, arguments)
        if self._call_count == WARMUP_CALLS + 1:
            return self._record(function, arguments)
        if recording := self._unverified_recording:
            self._unverified_recording = None
            return self._verify(recording, function, arguments)
        self._replay(arguments)
        return self._result

    def _record(self, function: Callable[..., T], arguments: Sequence[Tensor]) -> T:
        """Call `function` on copies of `arguments`, which become the input buffers of the replays."""
        self._arguments = [argument.clone() for argument in arguments]
        result, self._unverified_recording = record_call(function, self._arguments)
        for argument, copy in zip(arguments, self._arguments, strict=True):
            if _hash_tensor(argument) != _hash_tensor(copy):  # the function mutates its argument, and a replay cannot
                argument.copy_(copy)
                self._unverified_recording = None
        if self._unverified_recording:
            self._result = result
        self._is_repeatable = bool(self._unverified_recording)
        return result

    def _replay(self, arguments: Sequence[Tensor]) -> None:
        with torch.inference_mode():
            if arguments:
                copy_tensors(self._arguments, arguments)
            for kernel in self._kernels:
                kernel()

    def _verify(self, recording: Recording, function: Callable[..., T], arguments: Sequence[Tensor]) -> T:
        """Compare a replay of `recording` with an eager call, and disable the tape if they differ.

        The replay runs first and is undone, so only the eager call has side effects.
        """
        self._kernels, scratch_storages = plan_kernels(recording.calls)
        replay_hashes = self._hash_replay(recording, arguments)
        sizes = [storage.nbytes() for storage in scratch_storages]
        for storage in scratch_storages:
            storage.resize_(0)  # the eager call needs as much memory again
        result = _call_eagerly(function, arguments)
        if map_operands(Tensor, _hash_tensor, [result, recording.mutated_tensors]) == replay_hashes:
            for storage, size in zip(scratch_storages, sizes, strict=True):
                storage.resize_(size)
        else:
            self._is_repeatable = False
            self._kernels = []
            del self._result
        return result

    def _hash_replay(self, recording: Recording, arguments: Sequence[Tensor]) -> object:
        """Replay `recording`, hash every tensor that it returns or mutates, and restore those tensors."""
        result_bytes = [
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for storage in recording.result_storages
        ]
        overwritten = [tensor.detach() for tensor in (*recording.mutated_tensors, *result_bytes)]
        backups = [tensor.clone() for tensor in overwritten]
        self._replay(arguments)
        hashes = map_operands(Tensor, _hash_tensor, [self._result, recording.mutated_tensors])
        for tensor, backup in zip(overwritten, backups, strict=True):
            tensor.copy_(backup)
        return hashes


def create_tape[T](repeatable: bool = True) -> Tape[T]:
    """Create a tape, which makes eager calls if its function is not `repeatable` or if tapes are disabled."""
    return Tape(repeatable and is_enabled(Accelerator.TAPE))


def _call_eagerly[T](function: Callable[..., T], arguments: Sequence[Tensor]) -> T:
    """Call `function`, giving each kernel the thread count that it has in a replay."""
    with ThreadMatchingMode() if get_planned_thread_count() > 1 else nullcontext():
        return function(*arguments)


def _hash_tensor(tensor: Tensor) -> object:
    """Hash the shape, dtype and bits of `tensor`. Comparing hashes needs no copy, and makes NaN equal itself."""
    if tensor.is_meta:
        return tensor.shape, tensor.dtype
    values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return tensor.shape, tensor.dtype, xxh3_64_intdigest(np.ravel(values).data)
