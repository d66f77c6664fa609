"""Every private part of torch that the package uses. A release of torch may change these without notice."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

type Operator = OpOverload

TO_COPY_OPERATOR = torch.ops.aten._to_copy.default  # the kernel behind `Tensor.to`


class DispatchMode(TorchDispatchMode):
    """A context in which every kernel, including those of a backward pass, goes through `dispatch`."""

    def dispatch(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run `operator` on `args` and `kwargs`, and return its result."""
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # a `TorchFunctionMode` must not attribute these calls to the caller
            return self.dispatch(operator, args, kwargs or {})


def is_in_place(operator: Operator) -> bool:
    """Return whether the schema of `operator` declares that it mutates an operand."""
    return operator._schema.is_mutable


def iter_mutated_operands(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the operands that `operator` may mutate, including batch norm's statistics, which its schema omits."""
    for index, name in _find_mutable_parameters(operator):
        yield args[index] if index < len(args) else kwargs.get(name)


@cache
def _find_mutable_parameters(operator: Operator) -> list[tuple[int, str]]:
    schema_info: Any = torch._C._SchemaInfo(operator._schema)
    names = [argument.name for argument in operator._schema.arguments]
    return [(index, name) for index, name in enumerate(names) if schema_info.is_mutable(name)]


def get_operand_signature(operator: Operator) -> list[str]:
    """Return the type and name of each parameter of `operator`, except its `out` parameters."""
    return [f"{argument.type} {argument.name}" for argument in operator._schema.arguments if not argument.is_out]


def get_output_names(operator: Operator) -> list[str]:
    """Return the names of the `out` parameters of `operator`."""
    return [argument.name for argument in operator._schema.arguments if argument.is_out]


def allow_dynamic_lstm_length() -> AbstractContextManager[None]:
    """Return a context in which an exported LSTM is not specialized to the sequence length of its example input."""
    from torch.export._patches import register_lstm_while_loop_decomposition

    return register_lstm_while_loop_decomposition()


@cache
def supports_tape() -> bool:
    """Return whether this release of torch has the functions that recording and replaying kernels need."""
    requirements = (
        (torch.overrides, "redispatch_function"),
        (torch.Tag, "out"),
        (torch._C, "_SchemaInfo"),
        (UntypedStorage, "_swap_data_ptr_"),
    )
    return all(hasattr(owner, name) for owner, name in requirements)


def swap_storage(first: UntypedStorage, second: UntypedStorage) -> None:
    """Exchange the memory of `first` and `second` without copying it."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each of `sources` into the matching tensor of `targets`, in one call."""
    torch._foreach_copy_(tuple(targets), tuple(sources))


def apply_sgd_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    velocities: list[Tensor],
    *,
    learning_rate: float,
    momentum: float,
) -> None:
    """Update `weights` and `velocities` in place by one step of SGD with momentum."""
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, gradients)
    torch._foreach_add_(weights, velocities, alpha=-learning_rate)


def apply_adamw_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    first_moments: list[Tensor],
    second_moments: list[Tensor],
    step_count: Tensor,
    *,
    learning_rate: float,
    betas: tuple[float, float],
    epsilon: float,
    weight_decay: float,
) -> None:
    """Update `weights` and both moments in place by one step of AdamW. `step_count` includes this step.

    This calls the fused kernel of `torch.optim` directly, because that package takes a second to import.
    """
    torch._fused_adamw_(
        weights,
        gradients,
        first_moments,
        second_moments,
        [],
        [step_count] * len(weights),
        lr=learning_rate,
        beta1=betas[0],
        beta2=betas[1],
        eps=epsilon,
        weight_decay=weight_decay,
        amsgrad=False,
        maximize=False,
    )


@cache
def has_bfloat16() -> bool:
    """Return whether the CPU has native bfloat16 multiplication."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
