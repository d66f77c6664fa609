"""Execution of jobs on a Dask cluster. No file system is shared: data, checkpoints and models all travel over Dask."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any
from uuid import uuid4

from taskgraph.diagnostics import SpecError, make_error
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.job import Job, JobResult, run_job
from taskgraph.experiment.workers import (
    POLL_SECONDS,
    ResultCallback,
    WorkItem,
    deserialize_variants,
    serialize_variants,
)
from taskgraph.runtime.devices import resolve_device
from taskgraph.storage.checkpoint_store import decode_checkpoint
from taskgraph.storage.serialization import dumps

REPORT_SECONDS = 1  # between a worker's progress messages, and between its checks for cancellation while it waits
DISTRIBUTION = "taskgraph-dsl"


@contextmanager
def connect_to_cluster(cluster: Any) -> Iterator[Cluster]:
    """Connect to `cluster`, which is a scheduler's address, a Dask cluster object or a Dask client."""
    try:
        from distributed import Client
        from distributed.comm import get_address_host_port
        from distributed.utils import silence_logging_cmgr
    except ImportError:
        raise make_error("a cluster needs Dask", hint='pip install "taskgraph-dsl[cluster]"') from None
    if isinstance(cluster, Client):
        yield Cluster(cluster)
        return
    if isinstance(cluster, str):
        try:
            get_address_host_port(cluster, strict=False)
        except ValueError:
            raise make_error(f"`{cluster}` is not a scheduler's address", hint="write tcp://host:8786") from None
    with silence_logging_cmgr(logging.CRITICAL):  # a client that loses its scheduler logs pages of tracebacks
        try:
            client = Client(cluster, set_as_default=False)
        except OSError:
            raise OSError(f"no Dask scheduler answers at {cluster}") from None
        with client:
            yield Cluster(client)


class Cluster:
    """Runs jobs through a Dask `client`."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def count_threads(self) -> int:
        """Wait for the first worker, and return the total number of worker threads."""
        self.client.wait_for_workers(1)
        return sum(self.client.nthreads().values())

    def run_jobs(
        self,
        work_items: Sequence[WorkItem],
        variants: Mapping[str, CompiledVariant],
        report_progress: Callable[[float], None],
        on_result: ResultCallback,
    ) -> None:
        """Run `work_items` on the cluster, as `workers.run_jobs` does locally, and store their checkpoints here."""
        from distributed import KilledWorker, Queue
        from distributed.comm import CommClosedError

        client = self.client
        client_version = version(DISTRIBUTION)
        for address, worker_version in client.run(version, DISTRIBUTION, on_error="return").items():
            _check_version(address, worker_version, client_version)
        inbox = Queue(f"taskgraph-{uuid4().hex}", client, maxsize=2 * len(work_items) + 2)
        with warnings.catch_warnings():
            # Unlike scattered data, the result of a task is recomputed if the workers that hold it die.
            warnings.filterwarnings("ignore", "Sending large graph")
            payload = client.submit(bytes, serialize_variants(variants), pure=False)
        items = {item.index: item for item in work_items}
        pending = {
            index: client.submit(_run_remote_job, client_version, index, item.job, payload, inbox.name, pure=False)
            for index, item in items.items()
        }
        reported_fractions = dict.fromkeys(items, 0.0)
        reply_queues = []

        def update_progress(index: int, fraction: float) -> None:
            report_progress(max(0, fraction - reported_fractions[index]) * items[index].progress_fraction)
            reported_fractions[index] = max(reported_fractions[index], fraction)

        try:
            while pending:
                time.sleep(POLL_SECONDS)
                for kind, index, *arguments in inbox.get(batch=True):
                    if kind == "progress":
                        update_progress(index, *arguments)
                    elif kind == "save" and index in pending:
                        items[index].store.write(*arguments)
                    elif kind == "start":
                        reply_queues.append(Queue(arguments[0], client))
                        reply_queues[-1].put(items[index].store.read_all())
                for index in [index for index, future in pending.items() if future.done()]:
                    on_result(index, pending.pop(index).result())
                    update_progress(index, 1)
        except KilledWorker:
            raise OSError("workers died repeatedly on one job, perhaps for lack of memory") from None
        except CancelledError, CommClosedError:
            raise OSError("the connection to the cluster was lost") from None
        finally:
            with suppress(OSError):
                client.cancel([payload, *pending.values()])
                for queue in inbox, *reply_queues:
                    queue.close()


class _ClientChannel:
    """A worker's `CheckpointStore` and progress reporter for one job, which forwards both to the client's inbox.

    It starts by fetching the job's last checkpoint, whichever worker saved that.
    """

    def __init__(self, job_index: int, inbox_name: str) -> None:
        from distributed import Queue, get_client, get_worker

        worker = get_worker()
        self._task = worker.state.tasks[worker.get_current_task()]
        self._job_index = job_index
        self._inbox = Queue(inbox_name, get_client())
        self._completed_fraction = 0.0
        self._last_report_time = time.monotonic()
        reply_queue = Queue(f"{inbox_name}-{uuid4().hex}", get_client())
        self._send("start", reply_queue.name)
        self._checkpoint_files: dict[str, bytes] = self._retry_until_cancelled(reply_queue.get)
        reply_queue.close()

    def save(self, name: str, value: Any) -> None:
        self._send("save", name, dumps(value))

    def load(self, name: str) -> Any:
        return decode_checkpoint(self._checkpoint_files.pop(name)) if name in self._checkpoint_files else None

    def report_progress(self, fraction: float) -> None:
        self._completed_fraction += fraction
        if time.monotonic() - self._last_report_time >= REPORT_SECONDS:
            self._send("progress", self._completed_fraction)
            self._last_report_time = time.monotonic()

    def _send(self, kind: str, *arguments: object) -> None:
        self._retry_until_cancelled(partial(self._inbox.put, (kind, self._job_index, *arguments)))

    def _retry_until_cancelled(self, operation: Callable[..., Any]) -> Any:
        """Retry the queue `operation` while it times out, and raise `OSError` if the task is cancelled.

        Dask cannot interrupt a task. It only marks it as cancelled when the run is stopped or the client dies.
        """
        while self._task.state != "cancelled":
            with suppress(TimeoutError):
                return operation(timeout=REPORT_SECONDS)
        raise OSError("the run was stopped")


def _check_version(address: str, worker_version: str | Exception, client_version: str) -> None:
    """Raise `OSError` unless the worker at `address` has the client's version of taskgraph."""
    if worker_version != client_version:
        installed = f"taskgraph {worker_version}" if isinstance(worker_version, str) else "no taskgraph"
        raise OSError(f"the worker {address} has {installed}, and this is {client_version}; install the same on all")


def _run_remote_job(client_version: str, job_index: int, job: Job, payload: bytes, inbox_name: str) -> JobResult:
    """Run `job` on a Dask worker, for the serialized variants in `payload`."""
    from distributed import get_worker

    _check_version(get_worker().address, version(DISTRIBUTION), client_version)  # it may have joined during the run
    try:
        job = replace(job, device=resolve_device(job.device))
    except SpecError:  # the spec is not at fault, so the run's saved work must not be discarded
        raise OSError(f"a worker has no device `{job.device}`") from None
    channel = _ClientChannel(job_index, inbox_name)
    return run_job(job, deserialize_variants(payload), channel.report_progress, channel)
