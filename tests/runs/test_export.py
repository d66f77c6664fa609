import json
import math
import os
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from runs.sample import make_table

import taskgraph

pytestmark = pytest.mark.filterwarnings("ignore:some cells hold")  # the unusual cells of `new_rows`


@pytest.fixture(scope="module")
def new_rows():
    frame = make_table(30, seed=3)
    frame.loc[0, ["colour", "code", "x_2"]] = "mauve", 99, np.inf
    frame.loc[1, "x_3"] = 1e6
    return frame


def compute_text_features(text, port):
    """Follow the instructions in the description of `port`, independently of taskgraph."""
    supply = port["supply"]
    text = text if isinstance(text, str) else ""
    if "number of characters" in supply:
        return [math.log1p(len(text)) if text else math.nan]
    tokens = re.findall(re.search(r"matches of (\S+)", supply)[1], text.lower())
    if "space before and after" in supply:
        spaced = [f" {token} " for token in tokens]
        counts = Counter(
            token[start:end] for token in spaced for start in range(len(token)) for end in range(start, len(token) + 1)
        )
    else:
        counts = Counter(
            " ".join(tokens[start:end]) for start in range(len(tokens)) for end in range(start, len(tokens) + 1)
        )
    transform = (lambda count: count and 1 + math.log(count)) if "1 + log(count)" in supply else float
    return [transform(counts[term]) for term in port["columns"]]


def build_inputs_from_description(description, frame, model):
    inputs = {}
    for port in description["inputs"]:
        if port["name"] == "numbers":
            values = frame[port["columns"]].to_numpy(np.float32)
        elif port["type"] == "string":
            values = frame[port["columns"]].fillna("").astype(str).to_numpy(object)
        elif port["name"] == "categories":
            codes = {
                name: {category: index for index, category in enumerate(["", *categories])}
                for name, categories in port["levels"].items()
            }
            texts = frame[port["columns"]].fillna("").astype(str)
            values = np.column_stack([[codes[name].get(cell, -1) for cell in texts[name]] for name in texts])
        elif port["name"].startswith("lexicon"):
            values = model.export_inputs(frame)[port["name"]]
        else:
            values = np.array([compute_text_features(text, port) for text in frame.said], np.float32)
        inputs[port["name"]] = values
    return inputs


def assert_outputs_match(description, outputs, expected):
    assert len(description["outputs"]) == 7
    for port in description["outputs"]:
        task = port["task"]
        stems = [f"{task}[{label}]" for label in port["labels"]] if len(port["labels"]) > 1 else [task]
        columns = [f"{stem}:{name}" for stem in stems for name in port["classes"]] if "classes" in port else stems
        values = np.asarray(outputs[port["name"]])
        assert list(values.shape) == [len(expected), *port["shape"][1:]]
        np.testing.assert_allclose(values.reshape(len(expected), -1), expected[columns], rtol=1e-5, atol=1e-5)


def test_onnx_matches_predict(trained_run, new_rows, cli, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    status, out, _ = cli("export", trained_run.folder, "-o", tmp_path / "m.onnx")
    assert status == 0
    assert "Put it in lower case" in out
    onnx.checker.check_model(tmp_path / "m.onnx")
    description = json.loads((tmp_path / "m.onnx.json").read_text())
    model = trained_run.model()
    session = runtime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    names = [port["name"] for port in description["outputs"]]
    for frame in new_rows, new_rows[:1]:
        for inputs in (
            build_inputs_from_description(description, frame, model),
            model.export_inputs(frame, strings=True),
        ):
            outputs = dict(zip(names, session.run(names, inputs), strict=True))
            assert_outputs_match(description, outputs, model.predict(frame, accept="x_3"))


@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning", "ignore:.*is read as a value like any other")
def test_manual_snippet_matches_predict(table, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    rows = table[["x_1", "speaker", "size"]].assign(
        code=table.code.mask(table.index % 7 == 0).astype("Int64"),
        zip=table.code.map("{:03}".format),
        drug=np.where(table.x_2 > 1000, "None", "Aspirin"),
    )
    spec = 'input x = "x_1", category("code"), category("zip"), "drug"\ntask size <- x { net = linear }'
    settings = {"data.group": "speaker", "data.split": "none", "train.members": 1, "train.epochs": 3}
    model = taskgraph.loads(spec, settings).run(rows, jobs=1, quiet=True).model()
    model.export("model.onnx")
    manual = (Path(__file__).parents[2] / "docs/how-to/export.md").read_text(encoding="utf-8")
    (snippet,) = (code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "onnxruntime" in code)
    for frame, blank in (rows, ""), (rows.assign(code=rows.code * 1.0, drug=rows.drug.str.lower()), "NA"):
        frame.to_csv("new.csv", index=False, na_rep=blank)
        exec(snippet, namespace := {})
        np.testing.assert_allclose(namespace["outputs"][0], model.predict(rows)["size"], rtol=1e-5)


def test_torch_export_matches_predict(trained_run, new_rows, tmp_path):
    model = trained_run.model()
    path, description_path = model.export(tmp_path / "m.pt2")
    assert os.fsencode(Path(taskgraph.__file__).parent) not in path.read_bytes()
    description = json.loads(description_path.read_text())
    with warnings.catch_warnings(action="ignore"):  # torch warns of its own read-only buffers
        module = torch.export.load(path).module()
    for frame in new_rows, new_rows[:1]:
        for inputs in build_inputs_from_description(description, frame, model), model.export_inputs(frame):
            expected = model.predict(frame, accept="x_3")
            assert_outputs_match(description, module(*map(torch.tensor, inputs.values())), expected)


def test_unknown_format_is_rejected(trained_run, cli, tmp_path):
    status, _, stderr = cli("export", trained_run.folder, "-o", tmp_path / "m.pkl")
    assert status == 2
    assert ".onnx" in stderr
