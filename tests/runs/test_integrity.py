"""Files of another run, and edits of run.json, are reported as damage."""

import json
import shutil
from pathlib import Path

import pytest
from runs.sample import make_table

import taskgraph

SPEC = """data { split = holdout(0.2), group = none }
input x = "x_2"
task size <- x { net = linear }
train { members = 2, epochs = 1 }
"""
MODEL_FILE = "models/0/fold0-seed0-member0.safetensors"


@pytest.fixture(scope="module")
def run_directories(tmp_path_factory):
    tables = [make_table(60, seed)[["x_2", "size"]] for seed in (0, 1)]
    spec = taskgraph.loads(SPEC)
    return [spec.run(table, out=tmp_path_factory.mktemp("run"), jobs=1, quiet=True).folder for table in tables]


@pytest.fixture
def run_directory(run_directories, tmp_path):
    return Path(shutil.copytree(run_directories[0], tmp_path / "run"))


@pytest.mark.parametrize(("run_index", "name"), [(1, MODEL_FILE), (0, MODEL_FILE.replace("member0", "member1"))])
def test_foreign_model_is_rejected(run_directories, run_directory, run_index, name):
    shutil.copy(run_directories[run_index] / name, run_directory / MODEL_FILE)
    with pytest.raises(taskgraph.SpecError, match=r"(?s)damaged.*member0"):
        taskgraph.open_run(run_directory).model()


def test_foreign_results_are_rejected(run_directories, run_directory):
    shutil.copy(run_directories[1] / "results.safetensors", run_directory)
    with pytest.raises(taskgraph.SpecError, match=r"(?s)damaged.*results"):
        len(taskgraph.open_run(run_directory).scores)


@pytest.mark.parametrize(
    "change",
    [
        *({"format": version} for version in (0, -1, 1, 4, True, 2.5)),
        *({"precision": precision} for precision in ("float33", "int8", "nn")),
        {"checksums": {}},
    ],
)
def test_edited_record_is_rejected(run_directory, change):
    path = run_directory / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(taskgraph.SpecError, match="damaged"):
        taskgraph.open_run(run_directory).model()
