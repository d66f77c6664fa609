"""Trees, blends and shrinkage in a saved run."""

import json

import numpy as np
import pytest
import torch
from runs.sample import assert_same, make_table, read_predictions, write_project

import taskgraph

pytestmark = pytest.mark.filterwarnings("ignore:some cells hold")  # new sites have new values

SPEC = """
data "simulated.csv" { id = "id", group = "site", split = folds(2), label_proxies = keep }
input plain = "x_*", "colour", category("speaker")
task tone <- plain { net = trees(rounds = 20), classes = low < 3 <= mid < 5 <= high }
task price <- plain, tone
task luck <- plain
train { members = 2, epochs = 3 }
"""


@pytest.fixture(scope="module")
def rows():
    table = make_table(600)
    rng = np.random.default_rng(0)
    table["site"] = table.speaker % 12
    effects = rng.normal(size=12)[table.site]
    return table.assign(x_4=effects**2, price=np.exp(table["size"] / 10), luck=effects + rng.normal(size=600) / 4)


@pytest.fixture(scope="module")
def trained_run(rows, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trees")
    return taskgraph.load(write_project(directory, SPEC, rows)).run(out=directory / "run", jobs=1)


def test_fold_reproduces_test_predictions(trained_run, rows):
    test_predictions = read_predictions(trained_run.folder / "predictions.csv")
    for fold, expected in test_predictions.groupby("fold"):
        assert_same(trained_run.model(fold=fold).predict(rows[rows.id.isin(expected.id)]), expected, 1e-4)
    assert "luck was shrunk toward the baseline" in (trained_run.folder / "report.html").read_text()


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_export_matches_predict(name, trained_run, rows, tmp_path):
    model = trained_run.model()
    new_rows = rows[:40]
    path, description_path = model.export(tmp_path / name)
    inputs = model.export_inputs(new_rows, strings=name == "m.onnx")
    ports = json.loads(description_path.read_text())["outputs"]
    if name == "m.onnx":
        actual = pytest.importorskip("onnxruntime").InferenceSession(path).run([port["name"] for port in ports], inputs)
    else:
        outputs = torch.export.load(path).module()(*map(torch.tensor, inputs.values()))
        actual = [outputs[port["name"]].detach() for port in ports]
    expected = model.predict(new_rows)[["tone:low", "tone:mid", "tone:high", "price", "luck"]]
    np.testing.assert_allclose(np.column_stack(actual), expected, rtol=1e-4, atol=1e-4)
