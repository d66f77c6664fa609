"""Long loops use only the cores that other programs leave free."""

import math
import time
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from numpy.testing import assert_array_equal
from support import Study, make_spec, make_table

from taskgraph.runtime import threads
from taskgraph.runtime.threads import CpuSample, adapt_threads, get_planned_thread_count, use_threads


@pytest.fixture
def available_cores(monkeypatch):
    """Simulate eight cores, and return a queue of how many are available in each second. The last repeats."""
    queue = []

    def measure():
        last = threads._load_state.last_sample
        core_count = queue.pop(0) if len(queue) > 1 else queue[0]
        return CpuSample(last.wall_seconds + 1, last.available_seconds + core_count)

    monkeypatch.setattr(threads, "SAMPLING_SECONDS", -math.inf)
    monkeypatch.setattr(threads, "count_usable_cores", lambda: 8)
    monkeypatch.setattr(threads, "_load_state", threads._LoadState(CpuSample(0, 0)))
    monkeypatch.setattr(CpuSample, "measure", measure)
    return queue


@pytest.mark.parametrize(
    ("planned_count", "samples", "expected_counts"),
    [
        (8, [7.9, 7.1, 7.0, 5.2, 0.4, 8], [8, 7, 7, 5, 1, 8]),
        (4, [3.55, 4, 5], [3, 3, 4]),  # of two such processes, neither takes a single idle core
    ],
)
def test_threads_follow_available_cores(available_cores, planned_count, samples, expected_counts):
    available_cores += [planned_count, *samples]
    initial_count = torch.get_num_threads()
    with use_threads(planned_count):
        counts = [(adapt_threads(), torch.get_num_threads(), get_planned_thread_count()) for _ in expected_counts]
    assert counts == [(count, count, planned_count) for count in expected_counts]
    assert torch.get_num_threads() == initial_count


def test_fixed_threads_are_kept(available_cores):
    available_cores += [1]
    with use_threads(2, is_fixed=True):
        assert adapt_threads() == 2


def test_sample_excludes_other_programs():
    def measure_available(wall_seconds, process_seconds, busy_seconds):
        usable_core = SimpleNamespace(user=busy_seconds / 2, system=0.0, idle=0.0)
        other_core = SimpleNamespace(user=busy_seconds * 9)
        with (
            patch("psutil.cpu_times", return_value=[usable_core, usable_core, other_core]),
            patch("os.sched_getaffinity", return_value={0, 1}, create=True),
            patch.object(time, "monotonic", return_value=wall_seconds),
            patch.object(time, "process_time", return_value=process_seconds),
        ):
            return CpuSample.measure().available_seconds

    assert measure_available(11, 3.5, 7.5) - measure_available(10, 3, 6) == 1


def test_adaptation_keeps_predictions(available_cores):
    def train_and_predict(planned_count):
        with use_threads(planned_count):
            body = "task a <- x { net = mlp(32) }\ntask v <- x { net = trees(rounds = 5) }"
            study = Study(make_spec(body), make_table(), replica_indices=[0], precision=torch.float32).train()
            return study.predict("a"), study.predict("v"), torch.get_num_threads()

    available_cores += [2, 2, 2, 1]
    *predictions, final_count = train_and_predict(2)
    assert final_count == 1
    assert_array_equal(predictions, train_and_predict(1)[:2])
