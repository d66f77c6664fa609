"""The number of threads that torch and LightGBM use.

Threads synchronize at every kernel, so one that shares its core with another program delays all the others. Long loops
therefore lower their thread count to the number of cores that are available.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from taskgraph.runtime.resources import count_usable_cores

SAMPLING_SECONDS = 0.2  # minimum interval between samples; the system counts CPU time in hundredths of a second
CORE_TOLERANCE = 1 / 3  # fraction of a core that may be missing before the thread count is lowered
BUSY_FIELDS = ("user", "nice", "system", "steal")  # of `psutil.cpu_times`

_planned_thread_count: ContextVar[int | None] = ContextVar("planned_thread_count", default=None)
_is_fixed = ContextVar("is_fixed", default=True)


class CpuSample(NamedTuple):
    """Cumulative CPU time at one moment."""

    wall_seconds: float
    available_seconds: float  # CPU time that this process used, or that was idle, on the cores that it may use

    @classmethod
    def measure(cls) -> CpuSample:
        """Return a sample of the current time."""
        core_times = psutil.cpu_times(percpu=True)
        usable_cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(core_times))
        busy_seconds = [
            sum(getattr(times, name, 0) for name in BUSY_FIELDS)
            for core, times in enumerate(core_times)
            if core in usable_cores
        ]
        wall_seconds = time.monotonic()
        return cls(wall_seconds, len(busy_seconds) * wall_seconds - sum(busy_seconds) + time.process_time())


@dataclass
class _LoadState:
    last_sample: CpuSample
    max_thread_count: float = math.inf


_load_state = _LoadState(CpuSample.measure())


@contextmanager
def use_threads(thread_count: int, is_fixed: bool = False) -> Iterator[None]:
    """Use up to `thread_count` threads. If `is_fixed`, never use fewer, so that rounding is the same in every run."""
    import torch

    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with _planned_thread_count.set(thread_count), _is_fixed.set(is_fixed or thread_count == 1):
            adapt_threads()
            yield
    finally:
        torch.set_num_threads(previous_count)


def get_planned_thread_count() -> int:
    """Return the count given to `use_threads`. Work is divided by it, so that load barely affects rounding."""
    import torch

    return _planned_thread_count.get() or torch.get_num_threads()


def adapt_threads() -> int:
    """Set torch's thread count to the number of available cores, and return it. Call this between pieces of work."""
    import torch

    if _is_fixed.get():
        return torch.get_num_threads()
    planned_count = get_planned_thread_count()
    thread_count = int(min(planned_count, _load_state.max_thread_count))
    previous = _load_state.last_sample
    if time.monotonic() - previous.wall_seconds >= SAMPLING_SECONDS:
        sample = _load_state.last_sample = CpuSample.measure()
        elapsed_seconds = sample.wall_seconds - previous.wall_seconds
        spare_cores = (sample.available_seconds - previous.available_seconds) / elapsed_seconds - thread_count
        if spare_cores > 0 and thread_count < planned_count:
            spare_cores /= max(1, count_usable_cores() // planned_count)  # the other workers see the same idle cores
        thread_count = min(planned_count, max(1, thread_count + math.floor(spare_cores + CORE_TOLERANCE)))
        _load_state.max_thread_count = thread_count if thread_count < planned_count else math.inf
    if thread_count != torch.get_num_threads():
        torch.set_num_threads(thread_count)
    return thread_count
