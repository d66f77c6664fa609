"""`new` writes around the leaks that a run would stop for, or leave out."""

import numpy as np
import pandas as pd
import pytest

from taskgraph.api.specs import load_spec
from taskgraph.features.prepare import prepare_variants


@pytest.fixture
def scaffold(cli, tmp_path, monkeypatch):
    """Run `new` on a frame whose goal is `y`, and return the dataset of its spec and the columns that it reads."""
    monkeypatch.chdir(tmp_path)

    def run_new(frame):
        frame.to_csv("t.csv", index=False)
        status, _, stderr = cli("new", "t.csv", "--goal", "y")
        assert status == 0, stderr
        spec = load_spec("t.tg")
        (data,), _ = prepare_variants(spec, [spec.base])
        return data.dataset, {name for blocks in data.blocks.values() for block in blocks for name in block.columns}

    return run_new


@pytest.fixture
def frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["a", "b", "y"])


@pytest.mark.parametrize("name", ["pid", "q"])
def test_identifiers_are_no_inputs(scaffold, frame, name):
    serial_numbers = np.random.default_rng(1).permutation(500)[:300]
    dataset, columns = scaffold(frame.assign(**{name: 1000 + serial_numbers}, code=77_000_000 + 9973 * serial_numbers))
    assert columns == {"a", "b"}
    assert dataset.options.id == name


def test_strong_predictor_stays(scaffold, frame):
    frame = frame.assign(y=frame["a"] + 0.1 * frame["y"])
    assert scaffold(frame.assign(c=np.exp(frame["y"])))[1] == {"a", "b"}


def test_undated_series_goes_forward(scaffold, frame):
    assert str(scaffold(frame.cumsum())[0].options.split) == "forward(3)"


@pytest.mark.parametrize("name", ["patient", "Case no."])
def test_sparse_key_is_filled(scaffold, frame, name):
    people = np.arange(300) // 5
    frame = frame.loc[people].reset_index(drop=True) + 0.3 * frame.to_numpy()[::-1]
    dataset, columns = scaffold(frame.assign(**{name: pd.Series(people).where(np.arange(300) % 5 == 0)}))
    assert columns == {"a", "b"}
    assert pd.factorize(dataset.groups)[0].tolist() == people.tolist()
