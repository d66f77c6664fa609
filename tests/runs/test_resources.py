"""Limits on memory and cores, from cgroups and `ulimit`."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from runs.sample import write_project

from taskgraph.experiment import experiment, workers
from taskgraph.runtime import resources

MB = 10**6
CGROUP_V2_FILES = {
    "memory.max": 500 * MB,
    "memory.current": 300 * MB,
    "memory.stat": f"anon 5\ninactive_file {100 * MB}",
    "cpu.max": "50000 100000",
}
NESTED_CGROUP_V2_FILES = {
    **{f"job/{name}": content for name, content in CGROUP_V2_FILES.items()},
    "job/step/cpu.max": "max 100000",
}
CGROUP_V1_FILES = {
    "memory/memory.limit_in_bytes": 500 * MB,
    "memory/memory.usage_in_bytes": 300 * MB,
    "memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {100 * MB}",
    "cpu/cpu.cfs_quota_us": 50,
    "cpu/cpu.cfs_period_us": 100,
}
SPEC = """data "simulated.csv" { group = "speaker", split = folds(2) }
input x = "x_*"
task size <- x { net = mlp(8000, 8000) }
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs the affinity of a process")
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", CGROUP_V2_FILES),
        ("0::/job/step", NESTED_CGROUP_V2_FILES),
        ("4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/", CGROUP_V1_FILES),
    ],
)
def test_cgroup_limits_resources(membership, files, tmp_path, monkeypatch):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resources, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert resources.get_total_memory() == 500 * MB
    assert resources.get_available_memory() == 300 * MB
    assert resources.count_usable_cores() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit")
def test_ulimit_rejects_large_net(table, tmp_path):
    command = ["sh", "-c", 'ulimit -d 1500000; exec "$@"', "sh", sys.executable, "-m", "taskgraph", "run"]
    command += [write_project(tmp_path, SPEC, table), "--out", tmp_path / "run"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=False, timeout=120)
    assert process.returncode == 2, process.stderr
    assert "training needs about 1.7 GiB" in process.stderr


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_out_of_memory_message(allocate, table, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "run_jobs", lambda *_: allocate(1 << 55))
    spec_path = write_project(tmp_path, SPEC.replace("8000", "2"), table)
    status, _, stderr = cli("run", spec_path, "--out", tmp_path / "run")
    assert status == 1
    assert "error: ran out of memory" in stderr


@pytest.mark.skipif(not workers.CAN_FORK, reason="needs fork")
@pytest.mark.parametrize(("gpu_count", "start_method"), [(0, "fork"), (1, "loky")])
def test_visible_gpu_prevents_fork(gpu_count, start_method, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpu_count)
    assert workers._select_process_context(1).get_start_method() == start_method
