"""The memory and the cores that this process may use. A container, a batch job or `ulimit` gives less than the host."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_WINDOWS_WORKERS = 61  # `ProcessPoolExecutor` raises ValueError for more
PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the limit file, the usage file, and the keys of memory.stat for the reclaimable file cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "(?:in)?active_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)
# For cgroups v2 and v1: the files that hold the quota and the period.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# The messages of torch, C++, threads and the dynamic loader, none of which raises a MemoryError.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "(can't|cannot) allocate memory|out of memory|bad_alloc"
    "|can't start new thread|failed to (launch worker|map segment)",
    re.IGNORECASE,
)


def get_total_memory() -> int:
    """Return the lowest memory limit of this process, in bytes."""
    return min(limit for limit, _ in _iter_memory_limits())


def get_available_memory() -> int:
    """Return how many more bytes this process can allocate before it reaches any limit."""
    return max(0, min(limit - usage for limit, usage in _iter_memory_limits()))


def count_usable_cores() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quotas allow."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for directory in _iter_cgroup_directories("cpu"):
        for names in _CPU_FILES:
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = (int(word) for name in names for word in (directory / name).read_text().split())
                if quota > 0:
                    core_count = min(core_count, math.ceil(quota / period))
    return core_count


def limit_worker_count(worker_count: int) -> int:
    """Return `worker_count`, lowered to the largest process pool that the platform allows."""
    return min(worker_count, MAX_WINDOWS_WORKERS) if sys.platform == "win32" else worker_count


def disable_arrow_reservation() -> None:
    """Make Arrow use the system allocator under `ulimit`, against which its default one reserves a gigabyte.

    Call this before importing Arrow.
    """
    if sys.platform == "linux":
        import resource

        limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        if any(limit != resource.RLIM_INFINITY for limit in limits):
            os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Convert each library's out-of-memory error into a `MemoryError` that says what to do."""
    try:
        yield
    except Exception as error:
        if not is_memory_error(error):
            raise
        memory = "CUDA memory" if "CUDA" in str(error) else f"memory, with a limit of {get_total_memory() / 1e9:.1f} GB"
        remedy = "use fewer rows or columns, a smaller net or --jobs 1, or allow more"
        memory_error = MemoryError(f"ran out of {memory}: {remedy}")
        memory_error.__notes__ = getattr(error, "__notes__", [])
        raise memory_error from error


def is_memory_error(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation."""
    if isinstance(error, MemoryError):
        return True
    return not isinstance(error, ValueError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def _iter_memory_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage, in bytes, of the host, of each cgroup and of each `ulimit`."""
    import psutil

    host = psutil.virtual_memory()
    yield host.total, host.total - host.available
    for directory in _iter_cgroup_directories("memory"):
        for limit_file, usage_file, cache_pattern in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
                cache_sizes = re.findall(rf"(?m)^{cache_pattern} (\d+)", (directory / "memory.stat").read_text())
                yield limit, usage - sum(map(int, cache_sizes))
    if psutil.LINUX:
        process = psutil.Process()
        memory = process.memory_info()
        for resource, usage in (psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data):
            limit = process.rlimit(resource)[0]
            if limit != psutil.RLIM_INFINITY:
                yield limit, usage


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup for `controller` and of its ancestors, whose limits all apply.

    A container may see only the root.
    """
    if not PROCESS_CGROUPS.exists():
        return
    for line in PROCESS_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        is_v2 = not controllers
        if is_v2 or controller in controllers.split(","):
            root = CGROUP_ROOT if is_v2 else CGROUP_ROOT / controller
            cgroup = Path(name.lstrip("/"))
            yield from (root / path for path in (cgroup, *cgroup.parents))
