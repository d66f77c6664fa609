import pytest
import torch
from runs.sample import make_table


@pytest.fixture(scope="module")
def table():
    return make_table(200)


@pytest.fixture(autouse=True)
def isolate_state(monkeypatch, tmp_path):
    monkeypatch.setattr("taskgraph.graph.registry.REGISTERED", {})
    monkeypatch.chdir(tmp_path)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
