"""Registration of numba kernels as torch operators, so that a tape records them like any other kernel."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

_library = torch.library.Library("taskgraph", "DEF")
# For each custom operator, a function that binds its kernel to operands and preallocated results.
LAUNCH_FACTORIES: dict[object, Callable[..., KernelLaunch]] = {}


class KernelLaunch:
    """The kernel `name` of `module`, bound to `operands`, which end with the tensors for its results."""

    def __init__(self, module: str, name: str, *operands: Any) -> None:
        self._kernel = getattr(import_module(f"taskgraph.acceleration.kernels.{module}"), name)
        self._operands = operands
        self._address_getters = [operand.data_ptr for operand in operands if isinstance(operand, Tensor)]
        self._addresses: list[int] = []
        self._arrays: list[Any] = []

    def __call__(self) -> None:
        """Run the kernel. The NumPy views of the operands are rebuilt only if their memory has moved."""
        addresses = [get_address() for get_address in self._address_getters]
        if addresses != self._addresses:
            # Unlike `numpy()`, DLPack leaves a tape free to resize the storage.
            self._arrays = [
                np.from_dlpack(operand.detach()) if isinstance(operand, Tensor) else operand
                for operand in self._operands
            ]
            self._addresses = addresses
        self._kernel(*self._arrays)


def define_operator(module: str, name: str, schema: str, infer_shapes: Callable[..., list[tuple[int, ...]]]) -> None:
    """Register the kernel `name` of `kernels.<module>` as `torch.ops.taskgraph.<name>`, with the given `schema`.

    The kernel takes the operands and then the results. `infer_shapes` maps the operands' shapes to the results'.
    """

    def run_kernel(*operands: Any) -> Any:
        result_shapes = infer_shapes(*(getattr(operand, "shape", ()) for operand in operands))
        results = [operands[0].new_empty(shape) for shape in result_shapes]
        KernelLaunch(module, name, *operands, *results)()
        return results[0] if len(results) == 1 else tuple(results)

    _library.define(name + schema)
    _library.impl(name, run_kernel, "CPU")
    LAUNCH_FACTORIES[getattr(torch.ops.taskgraph, name).default] = partial(KernelLaunch, module, name)
