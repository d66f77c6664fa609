import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs.sample import assert_same, read_predictions

import taskgraph
from taskgraph.storage.run_record import FORMAT_VERSION
from taskgraph.storage.serialization import dumps, loads

SAVED = Path(__file__).with_name("saved")
CURRENT = SAVED / f"format{FORMAT_VERSION}"


@pytest.fixture
def run_copy(tmp_path):
    return Path(shutil.copytree(CURRENT / "run", tmp_path / "run"))


def edit_record(directory, **changes):
    (directory / "run.json").write_text(json.dumps(json.loads((directory / "run.json").read_text()) | changes))


@pytest.mark.filterwarnings("ignore:some cells hold")
@pytest.mark.parametrize("version", [*range(1, FORMAT_VERSION + 1), "1_ordinal"])
def test_every_format_still_opens(version):
    directory = SAVED / f"format{version}"
    run = taskgraph.open_run(directory / "run")
    assert_same(
        run.predict(directory / "simulated_rows.csv", given="tone"), read_predictions(directory / "expected.csv")
    )
    np.testing.assert_allclose(run.predictions["size"], read_predictions(directory / "run/predictions.csv")["size"])
    assert "size" in set(run.scores.goal)
    if version not in (1, 2, 3, "1_ordinal"):
        assert_same(
            run.predict(directory / "simulated_rows.csv", "levels"), read_predictions(directory / "expected_levels.csv")
        )


@pytest.mark.parametrize("damage", ["delete", "cut", "flip"])
@pytest.mark.parametrize("pattern", ["spec.tg", "models/0/arch*", "models/0/feat*", "models/0/fold*", "files/*/*"])
def test_damaged_file_is_named(run_copy, cli, pattern, damage):
    (path,) = run_copy.glob(pattern)
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(content[:-9] if damage == "cut" else content)
    status, _, stderr = cli("predict", run_copy, CURRENT / "simulated_rows.csv")
    assert status == 2
    assert "damaged" in stderr
    assert path.name in stderr


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"format": 1}', '{"format": "x"}'])
def test_damaged_record_is_named(run_copy, cli, content):
    (run_copy / "run.json").write_text(content)
    status, _, stderr = cli("predict", run_copy, CURRENT / "simulated_rows.csv")
    assert status == 2
    assert "damaged" in stderr
    assert "run.json" in stderr


def test_newer_format_requires_upgrade(run_copy, cli):
    edit_record(run_copy, format=FORMAT_VERSION + 1, variants="who knows")
    status, _, stderr = cli("export", run_copy)
    assert status == 2
    assert "upgrade" in stderr


def test_non_run_directory_rejected(tmp_path):
    with pytest.raises(taskgraph.SpecError, match="not a run directory"):
        taskgraph.open_run(tmp_path)


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = st.text() | st.tuples(st.text(), st.integers())


@settings(max_examples=30)
@given(
    st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner), max_leaves=8)
)
def test_serialization_round_trip(value):
    assert repr(loads(dumps(value))) == repr(value)
