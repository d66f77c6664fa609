"""A simulated second device, for machines with no GPU.

It computes on the CPU, but rejects what a GPU would: an operation on tensors of both devices, and a NumPy view of a
tensor. Its tensors report torch's `meta` device.
"""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from support import run_experiment
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from taskgraph.models.layers import SparseRows

DEVICE = "meta:1"  # transformers builds its models on "meta", without an index
aten = torch.ops.aten
TRANSFER_OPERATORS = {aten.copy_, aten._foreach_copy_, aten._to_copy}
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class DeviceTensor(torch.Tensor):
    """A tensor on the simulated device, backed by `cpu_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            cpu_tensor.shape,
            device=DEVICE,
            strides=cpu_tensor.stride(),
            storage_offset=cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, kwargs or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"cannot convert a tensor on {DEVICE} to NumPy without force=True")
        return self.cpu_tensor.numpy(force=True).copy()

    def __getitem__(self, index):
        """Convert lists in `index` to CPU tensors: torch would make meta tensors of them, which have no values."""
        parts = index if isinstance(index, tuple) else (index,)
        return super().__getitem__(
            tuple(torch.as_tensor(part) if isinstance(part, list | np.ndarray) else part for part in parts)
        )

    def tolist(self):
        return self.cpu_tensor.tolist()

    def __repr__(self):
        return f"DeviceTensor({self.cpu_tensor})"


class _FactoryMode(TorchDispatchMode):
    """Intercepts operators that create a tensor on the device without taking one as an argument."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, kwargs or {})


class _ConstructorMode(TorchFunctionMode):
    """Intercepts `torch.tensor` and `torch.as_tensor`, which discard their values on a meta device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == DEVICE:
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return function(*args, **kwargs)


def _is_on_device(value):
    return isinstance(value, DeviceTensor)


def _unwrap_tensor(value):
    return value.cpu_tensor if _is_on_device(value) else value


def _check_same_device(operator, args, tensors):
    """Raise if `operator` mixes devices. As on a GPU, CPU scalars and CPU indices are allowed."""
    cpu_tensors = [tensor for tensor in tensors if not _is_on_device(tensor) and tensor.dim()]
    if operator.overloadpacket in INDEXING_OPERATORS and _is_on_device(args[0]):
        cpu_tensors = [tensor for tensor in cpu_tensors if not any(tensor is index for index in args[1])]
    writes_to_cpu = operator._schema.is_mutable and not any(map(_is_on_device, tree_leaves([args[0]])))
    if cpu_tensors or writes_to_cpu:
        raise RuntimeError(f"{operator} was given tensors on two devices")


def _dispatch_operator(operator, args, kwargs):
    """Run `operator` on the CPU, and wrap the results that belong on the simulated device."""
    tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
    target_device = kwargs.get("device")
    has_device_input = any(map(_is_on_device, tensors))
    if not has_device_input and target_device != torch.device(DEVICE):
        return operator(*args, **kwargs)
    if has_device_input and operator.overloadpacket not in TRANSFER_OPERATORS:
        _check_same_device(operator, args, tensors)
    inputs_by_id = {id(_unwrap_tensor(tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map(_unwrap_tensor, (args, kwargs))
    if target_device:
        kwargs = kwargs | {"device": torch.device("cpu")}
    result = operator(*args, **kwargs)
    if target_device and target_device.type == "cpu":
        return result

    def wrap_output(output):
        if not isinstance(output, torch.Tensor):
            return output
        if operator._schema.is_mutable and id(output) in inputs_by_id:
            return inputs_by_id[id(output)]
        return DeviceTensor(output)

    return tree_map(wrap_output, result)


@contextmanager
def simulate_second_device():
    """Make `DEVICE` available. Tapes are disabled, because they access a tensor's memory directly."""
    with (
        _FactoryMode(),
        _ConstructorMode(),
        patch.object(DeviceTensor, "new_tensor", lambda tensor, values: torch.tensor(values).to(tensor)),
        patch.object(torch, "autocast", lambda *_, **__: patch.dict({})),
        patch.object(torch._C, "_InferenceMode", lambda mode: torch.set_grad_enabled(not mode)),
        patch.object(torch.cuda, "mem_get_info", lambda device: (1 << 34, 1 << 34)),
        patch.object(SparseRows, "update_in_place", lambda rows, matrix: rows.__init__(matrix, rows.template)),
        patch("taskgraph.acceleration.tape.WARMUP_CALLS", float("inf")),
        patch("taskgraph.runtime.devices.list_available_devices", lambda: ["cpu", DEVICE]),
    ):
        yield


def assert_devices_agree(text, source, output_directory, tolerance):
    """Assert that a run predicts the same on the CPU, on the simulated device, and on a GPU if there is one."""
    (expected,) = run_experiment(text, source, output_directory / "cpu").values()
    with simulate_second_device():
        runs = [run_experiment(text, source, output_directory / "second", device=DEVICE)]
    if torch.cuda.is_available():
        runs.append(run_experiment(text, source, output_directory / "gpu", device="cuda"))
    for results in runs:
        (actual,) = results.values()
        for name, task in actual.tasks.items():
            assert np.nanstd(task.predicted, 1).max() > tolerance, name
            np.testing.assert_allclose(task.predicted, expected.tasks[name].predicted, atol=tolerance, err_msg=name)
