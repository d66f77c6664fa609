"""A table that is too large for memory is kept in mapped files. Here a small simulated one counts as too large."""

import gc
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import taskgraph
from taskgraph.data import ids
from taskgraph.experiment import workers
from taskgraph.features.blocks import NumericBlock
from taskgraph.features.prepare import prepare_variants
from taskgraph.inference import prediction_files
from taskgraph.models.learners import boosted_trees
from taskgraph.runtime import memmap
from taskgraph.storage import serialization
from taskgraph.tables import categories, columns, parts

ROW_COUNT = 12_000
SPEC = """data "simulated.parquet" { id = "id", split = folds(2), by = "colour" }
input x = "x_*", "count", "colour"
task size <- x { net = linear }
task y <- x, size { net = mlp(4) }
train { members = 1, epochs = 1, batch = 512 }
"""
SMALL_LIMITS = [
    (memmap, "SMALL_TABLE_BYTES", 0),
    (memmap, "MAX_MEMORY_FRACTION", 0),
    (memmap, "MAX_UNMAPPED_BYTES", 10_000),
    (columns, "PART_CELLS", 5000),
    (ids, "PART_ROWS", 700),
    (serialization, "MANY_TEXTS", 100),
    (categories, "HASHED_VALUES", 0),
    (categories, "TEXT_ROWS", 900),
    (prediction_files, "PART_ROWS", 5000),
]


@pytest.fixture
def spec_path(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((ROW_COUNT, 3), np.float32)).add_prefix("x_")
    frame["count"] = rng.poisson(3, ROW_COUNT)
    frame["colour"] = rng.choice(["red", "grün", None], ROW_COUNT)
    frame["size"] = frame.x_0 + frame["count"]
    frame["y"] = np.where(frame.x_1 > frame.x_2, "yes", "no")
    frame.iloc[-300:] = frame.iloc[:300].to_numpy()
    frame.loc[::7, "x_0"] = np.nan
    frame["id"] = [f"é{row}" for row in range(ROW_COUNT)]
    frame.to_parquet(tmp_path / "simulated.parquet", row_group_size=5000)
    (tmp_path / "spec.tg").write_text(SPEC)
    return tmp_path / "spec.tg"


def force_memmap(monkeypatch, directory):
    """Make every table count as too large for memory, with its files in `directory`, and return that."""
    directory.mkdir(exist_ok=True)
    monkeypatch.setenv("TMPDIR", str(directory))
    for module, name, value in SMALL_LIMITS:
        monkeypatch.setattr(module, name, value)
    return directory


def forbid_whole_columns(function):
    def checked_function(values, **options):
        assert len(values) < ROW_COUNT, "pandas would keep a hash table of every row in memory"
        return function(values, **options)

    return checked_function


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def test_only_large_arrays_are_mapped(tmp_path, monkeypatch):
    force_memmap(monkeypatch, tmp_path)
    values = np.arange(10_000).reshape(-1, 2)
    rows = np.arange(5000)[::-1]
    with memmap.allow_memmap():
        assert not is_mapped(memmap.allocate_array(10_000))
        memmap.plan_table_storage(1, 1)
        mapped_arrays = [memmap.allocate_array((5000, 2)), memmap.spill_array(values), memmap.gather_rows(values, rows)]
        assert not is_mapped(memmap.allocate_array(100))
    assert not is_mapped(memmap.allocate_array(10_000))
    assert all(map(is_mapped, mapped_arrays))
    assert_array_equal(mapped_arrays, [np.zeros((5000, 2)), values, values[::-1]])


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_map_is_freed_with_array(tmp_path, monkeypatch):
    force_memmap(monkeypatch, tmp_path)
    with memmap.allow_memmap():
        memmap.plan_table_storage(1, 1)
        array = memmap.allocate_array(10_000)
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 1
    assert not os.listdir(tmp_path)
    del array
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_prepared_data_is_mapped(spec_path, tmp_path, monkeypatch):
    force_memmap(monkeypatch, tmp_path / "disk")
    spec = taskgraph.load(spec_path).spec
    with memmap.allow_memmap():
        (variant,), _ = prepare_variants(spec, [spec.base])
    (blocks,) = variant.blocks.values()
    assert [is_mapped(block.values) for block in blocks] == [True, True]
    assert [is_mapped(label.values) for label in variant.labels.values()] == [True, True]
    assert is_mapped(variant.dataset.ids)
    assert is_mapped(variant.dataset.folds[0].training)


@pytest.mark.parametrize("jobs", [1, 2])
def test_mapped_run_matches_memory(spec_path, jobs, cli, tmp_path, monkeypatch):
    assert cli("run", spec_path, "--out", tmp_path / "memory", "--jobs", jobs)[0] == 0
    directory = force_memmap(monkeypatch, tmp_path / "disk")
    for name in "factorize", "unique":
        monkeypatch.setattr(pd, name, forbid_whole_columns(getattr(pd, name)))
    status, _, stderr = cli("run", spec_path, "--out", tmp_path / "mapped", "--jobs", jobs)
    assert status == 0, stderr
    assert not os.listdir(directory)
    for name in "predictions.csv", "tables/scores.csv", "tables/subgroups.csv":
        assert (tmp_path / "mapped" / name).read_bytes() == (tmp_path / "memory" / name).read_bytes()
    assert "too large for memory" in (tmp_path / "mapped/report.html").read_text("utf-8")
    pd.testing.assert_frame_equal(*(taskgraph.open_run(tmp_path / name).predictions for name in ("mapped", "memory")))


def test_mapped_table_is_never_pickled(spec_path, cli, tmp_path, monkeypatch):
    """Where workers cannot be forked, as on macOS and Windows, each would get a copy of the table in memory."""
    force_memmap(monkeypatch, tmp_path / "disk")
    monkeypatch.setattr(workers, "CAN_FORK", False)
    monkeypatch.setattr(workers, "serialize_variants", lambda _: pytest.fail("the table was pickled"))
    assert cli("run", spec_path, "--out", tmp_path / "run", "--jobs", 2)[0] == 0


def test_trees_train_on_sample(spec_path, cli, tmp_path, monkeypatch):
    force_memmap(monkeypatch, tmp_path / "disk")
    sample_sizes = []
    fit_boosted_trees = boosted_trees.fit_boosted_trees

    def record_sample_size(*arguments):
        sample_sizes.append(len(arguments[-2].features))
        return fit_boosted_trees(*arguments)

    monkeypatch.setattr(boosted_trees, "MAX_SAMPLE_BYTES", 70_000)
    monkeypatch.setattr(boosted_trees, "fit_boosted_trees", record_sample_size)
    spec_path.write_text(SPEC.replace("x, size { net = mlp(4)", "x { net = trees(rounds = 5)"))
    assert cli("run", spec_path, "--out", tmp_path / "run", "--jobs", 1)[0] == 0
    assert len(sample_sizes) == 2
    assert all(500 < size < 1000 for size in sample_sizes)


def test_repeated_id_is_reported(spec_path, cli, tmp_path, monkeypatch):
    force_memmap(monkeypatch, tmp_path / "disk")
    frame = pd.read_parquet(tmp_path / "simulated.parquet")
    frame.replace("é11000", "é5").to_parquet(tmp_path / "simulated.parquet")
    status, _, stderr = cli("check", spec_path)
    assert status == 2
    assert 'the id "é5" is repeated at row 11001' in stderr


@pytest.mark.parametrize("column_pattern", ["x_|y|colour", "x_|size"], ids=["for Arrow", "for NumPy"])
def test_full_disk_message(spec_path, column_pattern, cli, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    directory = force_memmap(monkeypatch, tmp_path / "disk")
    table_path = tmp_path / "simulated.parquet"
    pd.read_parquet(table_path).filter(regex=column_pattern).to_parquet(table_path)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, hard_limit))
    try:
        status, _, stderr = cli("check", spec_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert status == 1
    assert "File too large" in stderr
    assert "set TMPDIR" in stderr
    assert not os.listdir(directory)


def test_oversized_table_fails_early(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with pytest.raises(OSError, match=r"No space left.* about 500,000,000\.0 GB"), memmap.allow_memmap():
        memmap.plan_table_storage(10**15, 50)


def test_row_limit_follows_memory(spec_path, cli, tmp_path, monkeypatch):
    force_memmap(monkeypatch, tmp_path / "disk")
    monkeypatch.setattr(memmap, "get_total_memory", lambda: 700_000)
    status, _, stderr = cli("check", spec_path)
    assert status == 2
    assert "12,000 rows" in stderr
    assert "10,000" in stderr


def test_missing_directory_message(spec_path, cli, tmp_path, monkeypatch):
    force_memmap(monkeypatch, tmp_path / "missing").rmdir()
    status, _, stderr = cli("run", spec_path, "--out", tmp_path / "run")
    assert status == 1
    assert "No such file" in stderr
    assert "set TMPDIR" in stderr


def test_predict_leaves_no_cycles(spec_path, tmp_path, monkeypatch):
    """Each part's blocks must be freed at once, and not wait for the garbage collector."""

    def count_blocks():
        return sum(type(instance) is NumericBlock for instance in gc.get_objects())

    model = taskgraph.load(spec_path).run(out=tmp_path / "run", jobs=1, quiet=True).model()
    monkeypatch.setattr(parts, "PART_BYTES", 100_000)
    gc.collect()
    gc.disable()
    try:
        initial_count = count_blocks()
        assert model.predict_to(tmp_path / "new.parquet", tmp_path / "simulated.parquet") == ROW_COUNT
        assert count_blocks() == initial_count
    finally:
        gc.enable()
