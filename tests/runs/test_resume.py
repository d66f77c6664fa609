import json
import multiprocessing
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from runs.sample import compute_output_checksums, write_project

import taskgraph
from taskgraph.diagnostics import make_error
from taskgraph.experiment import experiment, run_directory, workers
from taskgraph.storage import locking
from taskgraph.storage.checkpoint_store import DirectoryStore
from taskgraph.training import checkpoint
from taskgraph.training.pack import Pack

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and limits on files")
TINY_SPEC = """data "simulated.csv" { group = "speaker", split = folds(2) }
input x = "x_*"
task size <- x { net = linear }
train { members = 1, epochs = 2 }
"""


def take_snapshot(path):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.rglob("*") if file.is_file()}


def interrupt_after(monkeypatch, count):
    """Raise `KeyboardInterrupt` after `count` checkpoints."""
    remaining = iter(range(count - 1))
    save = DirectoryStore.save

    def save_and_interrupt(store, name, arrays):
        save(store, name, arrays)
        if next(remaining, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "SAVE_SECONDS", 0)
    monkeypatch.setattr(DirectoryStore, "save", save_and_interrupt)


@pytest.fixture
def tiny_spec(tmp_path, table):
    return write_project(tmp_path, TINY_SPEC, table)


@pytest.fixture
def interrupted_run(tiny_spec, cli, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_after(patch, 1)
        status, _, stderr = cli("run", tiny_spec, "--jobs", 1, "--out", tiny_spec.parent / "run")
    assert status == 130
    assert f"--out {tiny_spec.parent / 'run'}" in stderr
    return tiny_spec.parent / "run"


@linux_only
def test_random_kills_preserve_results(long_spec, uninterrupted_run, tmp_path):
    command = [sys.executable, Path(__file__).with_name("interrupt_run.py"), "run", long_spec, "--jobs", "2", "--out"]
    process = subprocess.run([*command, tmp_path / "run"], capture_output=True, text=True, timeout=300, check=True)
    summary = json.loads(process.stdout)
    assert summary["status"] == 0, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    assert {stop["status"] for stop in summary["stops"] if stop["checkpoints"]} >= {-9, 130}
    assert compute_output_checksums(tmp_path / "run") == compute_output_checksums(uninterrupted_run)
    assert not [path for name in ("*.part", ".lock", "unfinished") for path in (tmp_path / "run").rglob(name)]


def test_resume_repeats_no_epoch(long_spec, uninterrupted_run, tmp_path, monkeypatch):
    epochs = []
    train_epoch = Pack.train_epoch
    monkeypatch.setattr(
        Pack,
        "train_epoch",
        lambda *arguments: epochs.append(len(arguments[0].running_indices)) or train_epoch(*arguments),
    )
    graph = taskgraph.load(long_spec)
    with monkeypatch.context() as patch:
        patch.setattr(run_directory.RunDirectory, "write_descriptions", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            graph.run(out=tmp_path / "run", jobs=2, quiet=True)
    shutil.copytree(tmp_path / "run", tmp_path / "whole")
    graph.run(out=tmp_path / "whole", jobs=1, quiet=True)
    required_count = sum(epochs)
    epochs.clear()
    for count in 3, 8, 13:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_after(patch, count)
            graph.run(out=tmp_path / "run", jobs=1, quiet=True)
    graph.run(out=tmp_path / "run", jobs=1, quiet=True)
    assert compute_output_checksums(tmp_path / "run") == compute_output_checksums(uninterrupted_run)
    assert (
        required_count <= sum(epochs) <= required_count + 3 * max(epochs)
    )  # a stop between two files of a checkpoint costs one


def test_spawned_workers_match_forked(long_spec, uninterrupted_run, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "CAN_FORK", False)
    taskgraph.load(long_spec).run(out=tmp_path / "run", jobs=2, quiet=True)
    assert compute_output_checksums(tmp_path / "run") == compute_output_checksums(uninterrupted_run)
    assert not multiprocessing.active_children()


@linux_only
@pytest.mark.parametrize("max_file_bytes", [100, 1500, 4000])
def test_full_disk_is_resumable(tiny_spec, cli, tmp_path, max_file_bytes):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        status, _, stderr = cli("run", tiny_spec, "--jobs", 1, "--out", tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "File too large" in stderr
    for out in "run", "whole":
        assert cli("run", tiny_spec, "--jobs", 1, "--out", tmp_path / out)[0] == 0
    assert compute_output_checksums(tmp_path / "run") == compute_output_checksums(tmp_path / "whole")


def test_damaged_checkpoint_is_retrained(tiny_spec, interrupted_run, cli, tmp_path):
    (saved,) = interrupted_run.glob("unfinished/*/*.safetensors")
    saved.write_bytes(saved.read_bytes()[:-40] + bytes(40))
    for out in interrupted_run, tmp_path / "whole":
        assert cli("run", tiny_spec, "--jobs", 1, "--out", out)[0] == 0
    assert compute_output_checksums(interrupted_run) == compute_output_checksums(tmp_path / "whole")


@pytest.mark.parametrize("finished", [False, True])
def test_different_run_is_rejected(tiny_spec, interrupted_run, table, cli, finished):
    if finished:
        cli("run", tiny_spec, "--out", interrupted_run)
    before = take_snapshot(interrupted_run)
    for spec, rows, options, message in [
        (TINY_SPEC.replace("linear", "mlp(2)"), table, [], "different spec"),
        (TINY_SPEC, table, ["--seeds", 2], "different settings"),
        (TINY_SPEC, table.assign(x_2=table.x_2.mask(table.index == 5, 0)), [], "different data"),
    ]:
        status, _, stderr = cli("run", write_project(tiny_spec.parent, spec, rows), "--out", interrupted_run, *options)
        assert status == 2
        assert message in stderr
    assert take_snapshot(interrupted_run) == before


def test_finished_run_is_reused(tiny_spec, cli, tmp_path, monkeypatch):
    first = cli("run", tiny_spec, "--jobs", 1, "--out", tmp_path / "run")
    before = take_snapshot(tmp_path / "run")
    monkeypatch.delattr(Pack, "train_epoch")
    status, out, stderr = cli("run", tiny_spec, "--out", tmp_path / "run")
    assert (status, out) == (0, first[1])
    assert "Nothing was trained" in stderr
    assert take_snapshot(tmp_path / "run") == before


def test_diverged_run_is_removed(tiny_spec, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in ["--out", "run"], []:
        status, _, stderr = cli("run", tiny_spec, "--jobs", 1, "--set", "train.optimizer=sgd(1e9)", *options)
        assert status == 2
        assert "diverged" in stderr
    assert not Path("run").exists()
    assert not list(Path("runs").iterdir())
    assert cli("run", tiny_spec, "--jobs", 1, "--out", "run")[0] == 0


def test_locked_directory_is_rejected(tiny_spec, interrupted_run, cli, monkeypatch):
    monkeypatch.setattr(locking, "LOCK_TIMEOUT_SECONDS", 0)
    with FileLock(interrupted_run / locking.LOCK_FILE):
        before = take_snapshot(interrupted_run / "unfinished")
        status, _, stderr = cli("run", tiny_spec, "--out", interrupted_run)
    assert status == 2
    assert "another process" in stderr
    assert take_snapshot(interrupted_run / "unfinished") == before


def test_unrelated_directory_is_untouched(tiny_spec, cli, tmp_path):
    before = take_snapshot(tmp_path)
    for out in tmp_path, tiny_spec:
        status, _, stderr = cli("run", tiny_spec, "--out", out)
        assert status == 2
        assert "not a run directory" in stderr
    assert take_snapshot(tmp_path) == before


def test_unfinished_run_cannot_predict(interrupted_run, cli):
    status, _, stderr = cli("predict", interrupted_run, interrupted_run.parent / "simulated.csv")
    assert status == 2
    assert "not finished" in stderr


@pytest.mark.parametrize("missing_name", ["models", "models/0/fold1-seed0-member0.safetensors"])
def test_missing_models_are_detected(tiny_spec, cli, tmp_path, missing_name):
    cli("run", tiny_spec, "--jobs", 1, "--out", tmp_path / "run")
    (tmp_path / "run" / missing_name).rename(tmp_path / "elsewhere")
    status, _, stderr = cli("run", tiny_spec, "--out", tmp_path / "run")
    assert status == 2
    assert "is missing" in stderr
    assert "finished" not in stderr


def test_later_error_keeps_models(tiny_spec, cli, tmp_path, monkeypatch):
    def run_first_job(jobs, variants, count, progress, done):
        workers.run_jobs(jobs[:1], variants, 1, progress, done)
        raise make_error("an error in the second job")

    monkeypatch.setattr(experiment, "run_jobs", run_first_job)
    status, _, stderr = cli("run", tiny_spec, "--jobs", 2, "--out", tmp_path / "run")
    assert status == 2
    assert "stays in" in stderr
    assert len(list(tmp_path.glob("run/models/0/fold*"))) == 1
