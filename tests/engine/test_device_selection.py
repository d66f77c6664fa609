"""The device that `auto` selects on a machine that has a GPU."""

import numpy as np
import pytest
import torch
from support import Study, make_spec, make_table

from taskgraph.experiment.device_selection import select_device

WIDE_NET = "task a <- x { net = mlp(1024, 1024) }"


@pytest.fixture(autouse=True)
def visible_gpu(monkeypatch):
    monkeypatch.setattr("taskgraph.runtime.devices.list_available_devices", lambda: ["cpu", "cuda"])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 34, 1 << 34))


def compile_variants(body, epochs=50):
    frame = make_table(3000)
    terms = np.random.default_rng(0).integers(20_000, size=(len(frame), 10))
    frame["text"] = [" ".join(f"w{term}" for term in row) for row in terms]
    inputs = 'input x = "x_*"\ninput words = tfidf("text", min_df = 1)'
    return [Study(make_spec(body, inputs=inputs, epochs=epochs, batch=256), frame).variant]


@pytest.mark.parametrize(
    ("body", "expected_device"),
    [
        ("task a <- x", "cpu"),
        ("task a <- x { net = mlp(5, 5) }", "cpu"),
        ("task a <- x { net = trees }", "cpu"),
        ("task a <- words { net = mlp(128) }", "cpu"),
        (f"{WIDE_NET}\ntask b <- a, x {{ net = trees }}", "cpu"),
        (WIDE_NET, "cuda"),
        ("task a <- x { net = choose(linear, mlp(1024, 1024)) }", "cuda"),
    ],
)
def test_auto_follows_model(body, expected_device):
    assert select_device("auto", compile_variants(body), core_count=2) == expected_device


def test_short_run_avoids_gpu():
    assert select_device("auto", compile_variants(WIDE_NET, epochs=1), core_count=2) == "cpu"


def test_many_cores_avoid_gpu():
    assert select_device("auto", compile_variants(WIDE_NET), core_count=256) == "cpu"


def test_oversized_table_avoids_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 16, 1 << 34))
    assert select_device("auto", compile_variants(WIDE_NET), core_count=2) == "cpu"


def test_explicit_device_wins():
    assert select_device("cuda", compile_variants("task a <- x"), core_count=2) == "cuda"
    assert select_device("cpu", compile_variants(WIDE_NET), core_count=2) == "cpu"
