"""A large table is held once, and encoded by the batch. Here small simulated tables count as large."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from support import Study, make_spec, make_table, mask_values, run_experiment

from taskgraph.experiment import memory_footprint
from taskgraph.features import lazy_matrix
from taskgraph.models import batches
from taskgraph.training import sampler

INPUTS = 'input x = "x_*", "c", "shop"\ninput z = "z_*"'
GRAPH = """
task a <- each(x, z) { net = mlp(4), epsilon = 1.1, select = ttest(top = 3) }
task v <- x, a { net = mlp(4, batchnorm = true) }
task b <- x, z, a, v
stage first = a
stage second = v, b
"""
SPEC = make_spec(GRAPH, inputs=INPUTS, epochs=2)


def make_dirty_table():
    """Return a table with blanks, a sentinel, a constant column and a category of many values."""
    frame = mask_values(make_table(300), "x_1", 0.2).assign(shop=[f"s{row % 15}" for row in range(300)], x_4=1.0)
    frame.loc[::30, "x_2"] = -999
    return frame


@pytest.fixture(scope="module")
def eager_result(tmp_path_factory):
    return run_experiment(SPEC, make_dirty_table(), tmp_path_factory.mktemp("eager"))["base"]


@pytest.mark.parametrize("pack_floats", [0, 1 << 20], ids=["by batch", "by pack"])
def test_lazy_encoding_matches_eager(eager_result, pack_floats, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_matrix, "MAX_MATERIALIZED_CELLS", 500)
    monkeypatch.setattr(batches, "HELD_FLOATS", pack_floats)
    monkeypatch.setattr(batches, "AHEAD_FLOATS", 10_000)
    study = Study(SPEC, make_dirty_table())
    assert isinstance(study.trainer.get_features(study.nets["v"], study.replicas[0]).dense, lazy_matrix.LazyMatrix)
    lazy_tasks = run_experiment(SPEC, make_dirty_table(), tmp_path)["base"].tasks
    for name, task in eager_result.tasks.items():
        np.testing.assert_allclose(lazy_tasks[name].predicted, task.predicted, atol=1e-7)
    np.testing.assert_allclose(lazy_tasks["b"].if_known["a"], eager_result.tasks["b"].if_known["a"], atol=1e-7)


def test_replicas_share_table_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_matrix, "MAX_MATERIALIZED_CELLS", 1 << 14)
    monkeypatch.setattr(batches, "HELD_FLOATS", 0)
    monkeypatch.setattr(batches, "CHUNK_FLOATS", 1 << 16)
    monkeypatch.setattr(memory_footprint, "MIN_JOB_BYTES", 0)
    values = np.random.default_rng(0).standard_normal((6000, 200), np.float32)
    frame = pd.DataFrame(values).add_prefix("x_").assign(y=values[:, 0] > 0)
    peak_bytes = {}
    for name, split, members in ("warmup", "holdout(0.2)", 1), ("one", "holdout(0.2)", 1), ("many", "folds(5)", 5):
        data = f"group = none, split = {split}"
        text = make_spec("task y <- x { net = linear }", data, 'input x = "x_*"', members=members, epochs=1, batch=256)
        tracemalloc.start()
        run_experiment(text, frame, tmp_path / name, precision=torch.float32)
        peak_bytes[name] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert values.nbytes < peak_bytes["many"] < 1.5 * peak_bytes["one"]


def test_windowed_shuffle_is_local(monkeypatch):
    """An epoch has every row once, and each window shuffles the rows of a few contiguous blocks."""
    monkeypatch.setattr(sampler, "WINDOW_CELLS", 75 * 4)
    monkeypatch.setattr(sampler, "BLOCKS_PER_WINDOW", 5)
    study = Study(make_spec("task a <- x { net = linear }", batch=300), make_table(300))
    train = study.replicas[0].train
    first_epoch, second_epoch, *_ = map(np.concatenate, study.sample_batches("a"))
    assert np.array_equal(np.sort(first_epoch), train)
    assert not np.array_equal(first_epoch, second_epoch)
    window = np.searchsorted(train, first_epoch[: len(train) // 4 - 5])
    assert np.sum(np.diff(np.sort(window)) > 3) <= 5
    assert np.mean(np.diff(window) == 1) < 0.2
