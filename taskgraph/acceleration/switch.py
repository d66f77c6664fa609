"""The one switch for the optional code that makes training faster.

Only the trainer turns it on, so predictions, exports and users' own training loops keep to torch's operators.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Flag, auto

from taskgraph.acceleration.torch_internals import supports_tape
from taskgraph.diagnostics import make_error

ENVIRONMENT_VARIABLE = "TASKGRAPH_ACCELERATORS"


class Accelerator(Flag):
    """An optional fast path. Training works without any of them."""

    NONE = 0
    TAPE = auto()
    NARROW_KERNELS = auto()
    RULE_KERNEL = auto()
    TERM_KERNELS = auto()
    ALL = TAPE | NARROW_KERNELS | RULE_KERNEL | TERM_KERNELS


_enabled_accelerators = ContextVar("enabled_accelerators", default=Accelerator.NONE)


def get_available_accelerators() -> Accelerator:
    """Return the accelerators that `TASKGRAPH_ACCELERATORS` lists, or else all, less any that torch cannot run."""
    setting = os.environ.get(ENVIRONMENT_VARIABLE) or "all"
    available = Accelerator.NONE
    for name in setting.replace(",", " ").split():
        if name.upper() not in Accelerator.__members__:
            choices = ", ".join(Accelerator.__members__).lower()
            raise make_error(
                f"{ENVIRONMENT_VARIABLE} names the unknown accelerator `{name}`", hint=f"choose from {choices}"
            )
        available |= Accelerator[name.upper()]
    if not supports_tape():
        # Without a tape, calling the narrow kernels takes longer than they save.
        available &= ~(Accelerator.TAPE | Accelerator.NARROW_KERNELS)
    return available


@contextmanager
def enable_accelerators(requested: Accelerator = Accelerator.ALL) -> Iterator[None]:
    """Enable those of the `requested` accelerators that are available, and disable all others, within the context."""
    with _enabled_accelerators.set(requested & get_available_accelerators()):
        yield


def is_enabled(accelerator: Accelerator) -> bool:
    """Return whether `accelerator` may be used in the current context."""
    return accelerator in _enabled_accelerators.get()
