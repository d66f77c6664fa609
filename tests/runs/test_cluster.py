"""A real scheduler and two worker processes, on loopback."""

import logging
import os
import signal
import subprocess
import sys
import threading

import pytest
from runs.sample import compute_output_checksums

import taskgraph
from taskgraph.storage.checkpoint_store import DirectoryStore

distributed = pytest.importorskip("distributed")

WORKER = """
import asyncio, sys
from distributed import Worker
from taskgraph.training import checkpoint
checkpoint.SAVE_SECONDS = 0
async def serve():
    async with Worker(sys.argv[1], nthreads=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as worker:
        await worker.finished()
asyncio.run(serve())
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=0, **settings) as local, distributed.Client(local) as client:
        command = [sys.executable, "-c", WORKER, local.scheduler_address]
        workers = [subprocess.Popen(command, cwd=tmp_path_factory.mktemp("worker")) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=120)
            yield client
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_interrupt_frees_workers(cluster, long_spec, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(DirectoryStore, "write", lambda *_: signal.raise_signal(signal.SIGINT))
    endless_options = "--set", "train.epochs=100000", "--set", "train.patience=100000"
    assert (
        cli("run", long_spec, *endless_options, "--cluster", cluster.scheduler.address, "--out", tmp_path / "run")[0]
        == 130
    )
    for worker in cluster.nthreads():  # each has one thread, which the stopped job must have released
        assert cluster.submit(abs, -1, workers=[worker], pure=False).result(timeout=60) == 1


@pytest.mark.parametrize("select_worker", [min, max])
def test_worker_version_is_checked(cluster, long_spec, cli, tmp_path, select_worker):
    info = tmp_path / "taskgraph_dsl-0.0.1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: taskgraph-dsl\nVersion: 0.0.1")
    worker = select_worker(cluster.nthreads())
    directory = str(tmp_path)
    cluster.run(lambda: sys.path.insert(0, directory), workers=[worker])
    try:
        status, _, stderr = cli("run", long_spec, "--cluster", cluster.scheduler.address, "--out", tmp_path / "run")
    finally:
        cluster.run(lambda: sys.path.remove(directory), workers=[worker])
    assert status == 1
    assert f"{worker} has taskgraph 0.0.1" in stderr


def test_killed_worker_resumes_identically(cluster, long_spec, uninterrupted_run, cli, tmp_path, monkeypatch):
    killed_pid = min(cluster.run(os.getpid).values())
    save_counts = {}
    initial_checkpoints = []
    write = DirectoryStore.write
    read_all = DirectoryStore.read_all
    killed = threading.Event()

    def write_and_kill(store, name, content):
        write(store, name, content)
        save_counts[store] = save_counts.get(store, 0) + 1
        if len(save_counts) == 2 and not killed.is_set():  # both are in the middle of a job
            killed.set()
            os.kill(killed_pid, signal.SIGKILL)

    monkeypatch.setattr(DirectoryStore, "write", write_and_kill)
    monkeypatch.setattr(
        DirectoryStore, "read_all", lambda store: initial_checkpoints.append(read_all(store)) or initial_checkpoints[-1]
    )
    status, _, stderr = cli("run", long_spec, "--cluster", cluster.scheduler.address, "--out", tmp_path / "run")
    assert status == 0, stderr
    assert killed.is_set(), stderr
    assert [bool(saved) for saved in initial_checkpoints] == [
        False,
        False,
        True,
    ]  # the lost job resumed from its checkpoint
    assert compute_output_checksums(tmp_path / "run") == compute_output_checksums(uninterrupted_run)


def test_registered_code_runs_remotely(cluster, table, tmp_path, monkeypatch):
    monkeypatch.setattr("taskgraph.graph.registry.REGISTERED", {})
    taskgraph.register_loss("quartic", lambda output, target: (output - target) ** 4)
    graph = taskgraph.loads('input x = "x_*"\ntask size <- x { loss = quartic }\ntrain { members = 1, epochs = 2 }')
    graph = graph.set({"data.group": "speaker"})
    remote = graph.run(table, out=tmp_path / "remote", cluster=cluster, jobs=1, quiet=True)
    local = graph.run(table, out=tmp_path / "local", jobs=1, quiet=True)
    assert remote.predictions.equals(local.predictions)
    with pytest.raises(taskgraph.SpecError, match="diverged"):
        graph.set({"train.optimizer": "sgd(1e9)"}).run(table, out=tmp_path / "wild", cluster=cluster, quiet=True)


@pytest.mark.parametrize("address", ["", "nonsense://x"])
def test_malformed_address_is_rejected(long_spec, cli, tmp_path, address):
    status, _, stderr = cli("run", long_spec, "--cluster", address, "--out", tmp_path / "run")
    assert status == 2
    assert "not a scheduler's address" in stderr
    assert not (tmp_path / "run").exists()
