"""Execution of jobs on this machine, in the current process or in a pool of worker processes."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.job import Job, JobResult, run_job
from taskgraph.graph import registry
from taskgraph.graph.plan import list_registered_names
from taskgraph.runtime.memmap import get_memmap_directory
from taskgraph.runtime.threads import use_threads
from taskgraph.storage.checkpoint_store import DirectoryStore

POLL_SECONDS = 0.1
CAN_FORK = sys.platform == "linux"

type ResultCallback = Callable[[int, JobResult], None]  # takes a job's index and its result

_worker_state: dict[str, Any] = {}  # in a worker process: its "payload" and its "progress_queue"


@dataclass(frozen=True)
class WorkItem:
    """A job that remains to be run, with its `index` among all the run's jobs and its checkpoint `store`."""

    index: int
    job: Job
    store: DirectoryStore
    progress_fraction: float  # of the whole run


def run_jobs(
    work_items: Sequence[WorkItem],
    variants: Mapping[str, CompiledVariant],
    worker_count: int,
    report_progress: Callable[[float], None],
    on_result: ResultCallback,
) -> None:
    """Run `work_items` in up to `worker_count` processes, and call `on_result` as each finishes.

    `report_progress` is called with each further fraction of the whole run that is done.
    """
    worker_count = min(worker_count, len(work_items))
    if worker_count > 1 and get_memmap_directory():
        can_fork = _select_process_context(work_items[0].job.thread_count).get_start_method() == "fork"
        if not can_fork:  # each spawned worker would get its own copy of the table, in memory
            worker_count = 1
    if worker_count <= 1:
        for item in work_items:
            on_result(item.index, _run_work_item(item, variants, report_progress))
        return

    def forward_result(item_index: int, result: JobResult) -> None:
        on_result(work_items[item_index].index, result)

    context = _select_process_context(work_items[0].job.thread_count)
    payload = variants if context.get_start_method() == "fork" else serialize_variants(variants)
    _map_in_pool(context, worker_count, payload, _run_in_worker, work_items, report_progress, forward_result)


def map_in_forks[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], worker_count: int
) -> list[Result]:
    """Apply `function` to `items` in up to `worker_count` forked processes, or in this one if forking is unsafe.

    This is for work that is too short to repay starting a new interpreter.
    """
    context = _select_process_context(1)
    worker_count = min(worker_count, len(items))
    if worker_count <= 1 or context.get_start_method() != "fork":
        return list(map(function, items))
    results: dict[int, Result] = {}
    _map_in_pool(context, worker_count, function, _call_payload, items, lambda fraction: None, results.__setitem__)
    return [results[index] for index in range(len(items))]


def serialize_variants(variants: Mapping[str, CompiledVariant]) -> bytes:
    """Pickle `variants` and the registered code that they use. The bytes go only to workers, never to a file."""
    import cloudpickle

    keys = list_registered_names(variant.data.plan for variant in variants.values())
    registered = {(kind, name): registry.require_registered(kind, name) for kind, name in keys if kind != "source"}
    return cloudpickle.dumps((variants, registered))


def deserialize_variants(payload: bytes) -> Mapping[str, CompiledVariant]:
    """Load the variants from the result of `serialize_variants`, and register their code in this process."""
    import cloudpickle

    variants, registered = cloudpickle.loads(payload)
    registry.REGISTERED.update(registered)
    return variants


def _map_in_pool[Item, Result](
    context: Any,
    worker_count: int,
    payload: Any,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    report_progress: Callable[[float], None],
    on_result: Callable[[int, Result], None],
) -> None:
    """Apply `function` to `items` in a process pool, and call `on_result` with each item's index and result.

    Each worker receives `payload` once, in `_worker_state`.
    """
    progress_queue = context.SimpleQueue()
    stop_queue = context.Queue()  # loky's `SimpleQueue.empty` raises AttributeError in a worker
    initializer_arguments = payload, progress_queue, stop_queue, os.getpid()
    with ProcessPoolExecutor(worker_count, context, _initialize_worker, initializer_arguments) as pool:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
                pending = {pool.submit(function, item): index for index, item in enumerate(items)}
            while pending:
                completed = wait(pending, POLL_SECONDS, FIRST_COMPLETED).done
                while not progress_queue.empty():
                    report_progress(progress_queue.get())
                for future in completed:
                    on_result(pending.pop(future), future.result())
        except BrokenProcessPool:
            raise OSError("a worker process was killed, perhaps for lack of memory; try --jobs 1") from None
        except BaseException:
            stop_queue.put(None)
            raise


def _select_process_context(thread_count: int) -> Any:
    """Return the multiprocessing context for workers that each use `thread_count` threads.

    A fork starts at once and shares the table, but is safe only on Linux, with one thread and no visible GPU. If a GPU
    is visible, any backward pass, even on the CPU, starts autograd's device threads, and torch then refuses a backward
    pass in a forked child. There is no way to ask whether that has happened.
    """
    if CAN_FORK and thread_count == 1 and not torch.accelerator.device_count():
        return multiprocessing.get_context("fork")
    from joblib.externals.loky.backend import get_context  # unlike `spawn`, it does not run the user's script again

    return get_context("loky")


def _initialize_worker(payload: Any, progress_queue: Any, stop_queue: Any, parent_pid: int) -> None:
    """Set up a worker process, which leaves Ctrl-C to its parent and exits with it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent_pid, stop_queue), daemon=True).start()
    _worker_state["payload"] = deserialize_variants(payload) if isinstance(payload, bytes) else payload
    _worker_state["progress_queue"] = progress_queue


def _exit_with_parent(parent_pid: int, stop_queue: Any) -> None:
    """Exit this process once the process `parent_pid` has ended, or `stop_queue` has an item.

    On Windows `getppid` never changes. Elsewhere it does, even while a dead parent is still listed as a zombie.
    """
    try:
        parent = psutil.Process(parent_pid)
        while stop_queue.empty() and os.getppid() == parent_pid and parent.is_running():
            time.sleep(POLL_SECONDS)
    finally:
        os._exit(1)


def _run_work_item(
    item: WorkItem, variants: Mapping[str, CompiledVariant], report_progress: Callable[[float], None]
) -> JobResult:
    return run_job(item.job, variants, lambda fraction: report_progress(fraction * item.progress_fraction), item.store)


def _run_in_worker(item: WorkItem) -> JobResult:
    return _run_work_item(item, _worker_state["payload"], _worker_state["progress_queue"].put)


def _call_payload(item: Any) -> Any:
    with use_threads(1):
        return _worker_state["payload"](item)
