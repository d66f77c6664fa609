"""Whole runs with a text encoder, as a user makes them."""

import json
import shutil
from importlib import import_module

import numpy as np
import pytest
import torch
from runs.sample import compute_output_checksums
from safetensors.numpy import load_file
from second_device import assert_devices_agree

import taskgraph
from taskgraph.diagnostics import SpecError
from taskgraph.storage.checkpoint_store import DirectoryStore
from taskgraph.training import checkpoint

pytest.importorskip("transformers", reason="the extra `embed` is not installed")
reviews = import_module("encoders.reviews")
VARIANTS = """
variant alone {
  layer shared { net = pretrained("model", tune = all, rate = 0.01, blend = false) }
  train { epochs = 6, batch = 16 }
}
variant fixed { layer shared { net = pretrained("model", tune = none) } }
variant gated { task food, service { epsilon = 1.02 } }
"""
OUTPUTS = ["food:good", "service:good", "stars"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    spec = reviews.write_project(tmp_path_factory.mktemp("project"), reviews.SPEC + VARIANTS)
    return taskgraph.load(spec).run(out=spec.parent / "run", jobs=1, quiet=True)


@pytest.fixture(scope="module")
def held_out():
    return reviews.make_table().query("part == 'test'")


def test_tuned_encoder_learns_texts(trained, held_out):
    rows = held_out[held_out.review.notna()]
    assert (trained.predict(rows, "alone").service == rows.service).mean() > 0.9
    assert np.corrcoef(trained.predict(rows, "alone").stars, rows.stars)[0, 1] > 0.8


@pytest.mark.parametrize("variant", ["base", "alone", "fixed", "gated"])
def test_predict_reproduces_test_rows(trained, held_out, variant):
    expected = trained.predictions.query("variant == @variant")
    actual = taskgraph.open_run(trained.folder).predict(held_out[::-1], variant)[::-1]
    np.testing.assert_allclose(actual[OUTPUTS], expected[OUTPUTS], atol=1e-4)


def test_tuning_defaults_to_one_member(trained):
    assert [len(trained.results.variants[name].models) for name in ("base", "fixed")] == [1, 5]


def test_only_tuned_blocks_are_saved(trained):
    (file,) = trained.folder.glob("models/0/*.safetensors")
    shapes = [array.shape for array in load_file(file).values()]
    assert shapes.count((32, reviews.WIDTH)) == 2
    assert (len(reviews.WORDS), reviews.WIDTH) not in shapes


def test_given_label_matches_report(trained, held_out):
    low, high = (trained.predict(held_out.assign(service=label), "base", given="service") for label in ("bad", "good"))
    assert (high.stars != low.stars).all()
    result = trained.results.variants["base"].tasks["stars"]
    given = trained.predict(held_out, "base", given="service")
    np.testing.assert_allclose(result.if_known["service"].ravel(), given.stars, atol=1e-4)


@pytest.mark.parametrize("variant", ["base", "fixed"])
def test_onnx_equals_predict(trained, held_out, tmp_path, variant):
    runtime = pytest.importorskip("onnxruntime")
    model = trained.model(variant)
    model.export(tmp_path / "m.onnx")
    session = runtime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    assert "tokens_0" in [port["name"] for port in json.loads((tmp_path / "m.onnx.json").read_text())["inputs"]]
    for rows in held_out, held_out[:1], held_out[held_out.review.isna()]:
        service, stars = session.run(["service", "stars"], model.export_inputs(rows, strings=True))
        np.testing.assert_allclose(np.c_[service[:, 1], stars], model.predict(rows)[OUTPUTS[1:]], atol=1e-4)


def test_changed_model_is_refused(trained, held_out, tmp_path):
    directory = trained.folder.parent / "model"
    taskgraph.encoders.encoder_runner._runners.clear()
    shutil.move(directory, tmp_path / "model")
    try:
        with pytest.raises(SpecError, match="is no longer in"):
            trained.predict(held_out, "base")
        reviews.save_model(directory, seed=1)
        with pytest.raises(SpecError, match="is not the one that the run was trained with"):
            trained.predict(held_out, "base")
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        shutil.move(tmp_path / "model", directory)


def test_resumed_run_is_identical(tmp_path, monkeypatch):
    spec = reviews.write_project(tmp_path, reviews.SPEC + "task food { epsilon = 1.02 }")
    graph = taskgraph.load(spec, ["train.epochs=2", "train.batch=64"])
    save = DirectoryStore.save
    saved_names = []
    graph.run(out=tmp_path / "unbroken", jobs=1, quiet=True)

    def save_then_interrupt(store, name, arrays):
        save(store, name, arrays)
        saved_names.append(name)
        if name == "pack" and saved_names.count(name) % 5 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "SAVE_SECONDS", 0)
    monkeypatch.setattr(DirectoryStore, "save", save_then_interrupt)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            graph.run(out=tmp_path / "run", jobs=1, quiet=True)
    monkeypatch.undo()
    graph.run(out=tmp_path / "run", jobs=1, quiet=True)
    assert compute_output_checksums(tmp_path / "run") == compute_output_checksums(tmp_path / "unbroken")


def test_choose_compares_pretrained_net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nets = 'choose(mlp(4), pretrained("model", rate = 0.01))'
    spec = reviews.SPEC.replace('pretrained("model", tune = 2, rate = 0.01)', nets).replace("epochs = 3", "epochs = 1")
    run = taskgraph.load(reviews.write_project(tmp_path, spec, reviews.make_table(400))).run(jobs=1, quiet=True)
    (model,) = run.results.variants["base"].models
    assert len(model.candidate_losses) == 2
    actual = taskgraph.open_run(run.folder).predict(reviews.make_table(400).query("part == 'test'"))
    np.testing.assert_allclose(actual[OUTPUTS], run.predictions[OUTPUTS], atol=1e-4)


def test_compiled_graph_trains_encoder(tmp_path):
    table = reviews.make_table(100)
    model = taskgraph.load(reviews.write_project(tmp_path)).compile(table)
    batch = model.encode(table)[:32]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    before = [
        parameter.detach().clone() for parameter in model.parameters() if parameter.shape[1:] == (32, reviews.WIDTH)
    ]
    torch.manual_seed(0)  # for dropout
    for _ in range(40):
        optimizer.zero_grad()
        loss = model.loss(batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    after = [parameter for parameter in model.parameters() if parameter.shape[1:] == (32, reviews.WIDTH)]
    assert losses[-1] < losses[0] / 2
    assert len(after) == 2
    assert not any(map(torch.equal, before, after, strict=True))


def test_check_and_viz_name_encoder(tmp_path, cli):
    spec = reviews.write_project(tmp_path)
    for command in "check", "viz":
        exit_code, stdout, stderr = cli(command, spec)
        assert exit_code == 0, stderr
        assert "pretrained" in stdout, stderr


@pytest.mark.parametrize(
    ("command", "old", "new", "message"),
    [
        ("check", '"model"', '"./models/mine"', 'there is no directory "./models/mine"'),
        ("run", '"model"', '"./models/mine"', 'there is no directory "./models/mine"'),
        ("run", "0.01", "1e30", '"model" at rate = 1e+30'),
    ],
)
def test_bad_directory_or_rate_fails(tmp_path, monkeypatch, cli, command, old, new, message):
    monkeypatch.chdir(tmp_path)
    exit_code, _, stderr = cli(command, reviews.write_project(tmp_path, reviews.SPEC.replace(old, new)))
    assert exit_code == 2
    assert message in " ".join(stderr.split())


def test_devices_agree(tmp_path):
    text = reviews.SPEC.replace("epochs = 3", "epochs = 1")
    assert_devices_agree(text, reviews.write_project(tmp_path, text).parent, tmp_path, 1e-3)
