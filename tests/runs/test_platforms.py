"""Behaviour on macOS and Windows, simulated with mocks."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import typer.core

import taskgraph
from taskgraph.experiment import experiment, workers
from taskgraph.models.trees import lightgbm_runtime
from taskgraph.runtime import resources

SPEC = """data { split = holdout(0.3), group = none }
input x = "x"
task y <- x { net = trees(rounds = 2) }
train { members = 1 }"""


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["x", "y"])


@pytest.mark.parametrize(("platform", "expected"), [("darwin", 1), ("linux", 2)])
def test_lightgbm_thread_count(numbers, monkeypatch, platform, expected):
    thread_counts = []
    train = lightgbm.train

    def record_thread_count(parameters, *arguments, **options):
        thread_counts.append(parameters["num_threads"])
        return train(parameters | {"num_threads": 1}, *arguments, **options)

    monkeypatch.setattr(lightgbm, "train", record_thread_count)
    monkeypatch.setattr(lightgbm_runtime, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr("taskgraph.experiment.baselines.baseline_fitting.THREADED_ROWS", 0)
    monkeypatch.setattr("taskgraph.experiment.baselines.baseline_models.adapt_threads", lambda: 2)
    taskgraph.loads(SPEC).run(numbers, jobs=2, baselines=True, quiet=True)
    assert len(thread_counts) > 1
    assert set(thread_counts) == {expected}


def test_missing_libomp_is_explained(numbers, monkeypatch, cli):
    def import_without_libomp(name):
        if name == "lightgbm":
            raise OSError("dlopen(lib_lightgbm.dylib, 0x0006): Library not loaded: @rpath/libomp.dylib")

    numbers.to_csv("table.csv", index=False)
    Path("spec.tg").write_text(SPEC)
    monkeypatch.setattr(lightgbm_runtime, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(lightgbm_runtime, "import_module", import_without_libomp)
    status, _, error = cli("run", "spec.tg", "--data", "table.csv", "--jobs", 1)
    assert status == 1
    assert "brew install libomp" in error


def test_windows_pool_is_limited(numbers, monkeypatch):
    def report_worker_count(works, variants, worker_count, *_):
        raise InterruptedError(f"{worker_count} workers")

    monkeypatch.setattr(resources, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr("taskgraph.experiment.scheduling.get_available_memory", lambda: 1 << 40)
    monkeypatch.setattr(experiment, "run_jobs", report_worker_count)
    with pytest.raises(InterruptedError, match="61 workers"):
        taskgraph.loads(SPEC, ["train.seeds=70"]).run(numbers, jobs=64, quiet=True)


def test_worker_exits_with_parent(monkeypatch):
    exited = threading.Event()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        monkeypatch.setattr(workers, "os", SimpleNamespace(getppid=lambda: parent.pid, _exit=lambda _: exited.set()))
        stop_queue = SimpleNamespace(empty=lambda: True)
        threading.Thread(target=workers._exit_with_parent, args=(parent.pid, stop_queue), daemon=True).start()
        assert not exited.wait(2 * workers.POLL_SECONDS)
        parent.kill()
    assert exited.wait(timeout=30)


def test_windows_wildcards_stay_unexpanded(numbers, monkeypatch, cli):
    numbers[:50].to_csv("part1.csv", index=False)
    numbers[50:].to_csv("part2.csv", index=False)
    Path("spec.tg").write_text(SPEC)
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    status, _, error = cli("check", "spec.tg", "--data", "part*.csv")
    assert status == 0, error
    assert cli("fmt", "*.tg")[:2] == (0, "formatted spec.tg\n")
