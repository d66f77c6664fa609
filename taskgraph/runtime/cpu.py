"""CPU settings for torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from taskgraph.runtime.resources import count_usable_cores
from taskgraph.runtime.threads import get_planned_thread_count, use_threads


def get_default_core_count() -> int:
    """Return the number of cores that a run uses without `--jobs`."""
    return min(get_planned_thread_count(), count_usable_cores())


def disable_malloc_trim() -> None:
    """Stop glibc from returning each batch's memory to the system, which would zero it again for the next batch.

    glibc keeps twice the largest block that was freed, if that is under 32 MiB: see M_MMAP_THRESHOLD in mallopt(3).
    """
    torch.empty(31 << 20, dtype=torch.uint8)


@contextmanager
def configure_cpu(thread_count: int, is_fixed: bool = False) -> Iterator[None]:
    """Flush denormal numbers to zero and use `thread_count` threads. See `use_threads` for `is_fixed`."""
    torch.set_flush_denormal(True)  # the optimizer's moments for rare words decay into slow denormal numbers
    try:
        with use_threads(thread_count, is_fixed):
            yield
    finally:
        torch.set_flush_denormal(False)
