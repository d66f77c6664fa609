"""Whole runs with an image encoder and an audio encoder, as a user makes them."""

import base64
import io
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from fastapi.testclient import TestClient
from PIL import Image
from runs.sample import compute_output_checksums
from second_device import assert_devices_agree

import taskgraph
from taskgraph.storage.checkpoint_store import DirectoryStore
from taskgraph.training import checkpoint

pytest.importorskip("transformers", reason="the extra `embed` is not installed")
tiny_models = import_module("sources.tiny_models")
SPEC = """data "simulated.csv" { id = "id", split = holdout("part") }
input photo = image("photo")
input voice = audio("clip")
input facts = "price"
layer seen <- photo, facts { net = pretrained("resnet", tune = all, rate = 0.01) }
layer heard <- voice { net = pretrained("whisper", tune = 1, rate = 0.01) }
task colour <- seen
task pitch <- heard
task worth <- seen, heard, colour, pitch
train { epochs = 4, batch = 8 }

variant others {
  layer seen { net = pretrained("vit", tune = 1) }
  layer heard { net = pretrained("wav2vec2", tune = all) }
  task colour { epsilon = 1.02 }
  train { epochs = 1, batch = 32 }
}
variant fixed {
  layer seen { net = pretrained("vit") }
  layer heard { net = pretrained("wav2vec2") }
}
"""
VARIANTS = ["base", "others", "fixed"]
OUTPUTS = ["colour:red", "pitch:low", "worth"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Files of several formats and sizes. Some cells are blank, and some clips are longer than Whisper's window."""
    directory = tmp_path_factory.mktemp("project")
    rng = np.random.default_rng(0)
    rows = []
    for name in "resnet", "vit", "whisper", "wav2vec2":
        getattr(tiny_models, f"save_{name}")(directory / name)
    for row in range(120):
        is_red, is_low = rng.integers(2, size=2)
        price = rng.normal()
        photo = f"{row}.{('jpg', 'png', 'tif')[row % 3]}"
        clip = f"{row}.{('wav', 'flac')[row % 2]}"
        pixels = rng.integers(0, 150, (*rng.integers(20, 50, 2), 3)) + np.array([is_red, 0, 1 - is_red]) * 100
        Image.fromarray(pixels.astype(np.uint8)).save(directory / photo)
        sample_rate = 22050 if row % 3 == 0 else 8000
        seconds = 1.3 if row % 10 == 1 else rng.uniform(0.05, 0.3)
        tone = np.sin(
            np.arange(sample_rate * seconds) / sample_rate * 2 * np.pi * (2500, 200)[is_low] * rng.uniform(0.8, 1.2)
        )
        soundfile.write(directory / clip, tone / 2, sample_rate)
        labels = ("blue", "red")[is_red], ("high", "low")[is_low], is_red + is_low + price
        files = photo if row % 11 else None, clip if row % 9 else None
        rows.append((f"r{row}", "train" if row < 90 else "test", *files, price, *labels))
    columns = ["id", "part", "photo", "clip", "price", "colour", "pitch", "worth"]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "simulated.csv", index=False)
    (directory / "spec.tg").write_text(SPEC)
    return directory


@pytest.fixture(scope="module")
def trained(project):
    return taskgraph.load(project / "spec.tg").run(out=project / "run", jobs=1, quiet=True)


@pytest.fixture
def held_out(project, monkeypatch):
    monkeypatch.chdir(project)  # the names in a data frame are relative to it
    return pd.read_csv("simulated.csv").query("part == 'test'")


def test_learns_from_files_and_columns(trained, held_out):
    rows = held_out.dropna()
    actual = trained.predict(rows, "base")
    assert (actual.colour == rows.colour).mean() > 0.9
    assert (actual.pitch == rows.pitch).mean() > 0.9
    assert (trained.predict(rows.assign(price=rows.price + 1), "base").worth > actual.worth).all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_predict_from_another_directory(trained, held_out, tmp_path, cli, variant):
    for name in (*held_out["photo"].dropna(), *held_out["clip"].dropna()):
        shutil.copy(name, tmp_path / f"new{name}")
    new = held_out.assign(photo="new" + held_out["photo"], clip="new" + held_out["clip"])
    new[::-1].to_csv(tmp_path / "new.csv", index=False)
    exit_code, _, stderr = cli("predict", "run", tmp_path / "new.csv", "--variant", variant, "-o", tmp_path / "out.csv")
    assert exit_code == 0, stderr
    expected = trained.predictions.query("variant == @variant")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")[OUTPUTS][::-1], expected[OUTPUTS], atol=1e-4)


@pytest.mark.parametrize("variant", ["base", "fixed"])
def test_server_reads_only_uploads(trained, held_out, variant):
    def encode_file(name):
        return base64.b64encode(Path(name).read_bytes()).decode() if isinstance(name, str) else None

    client = TestClient(trained.model(variant).app())
    rows = held_out[:12].to_dict("records")
    records = [
        {"price": row["price"], "photo": encode_file(row["photo"]), "clip": encode_file(row["clip"])} for row in rows
    ]
    actual = pd.DataFrame(client.post("/predict", json=records).json())
    np.testing.assert_allclose(actual[OUTPUTS], trained.predict(held_out[:12], variant)[OUTPUTS], atol=1e-5)
    shutil.copy("91.png", "photo")
    shutil.copy("91.png", "abcd")  # this name is also valid base64
    for name in "91.png", str(Path("91.png").absolute()), "photo", "abcd":
        response = client.post("/predict", json=[records[1] | {"photo": name}])
        assert response.status_code == 422
        assert "record 1 of the request" in response.text


def test_stdin_paths_use_working_directory(trained, held_out):
    actual = trained.predict(io.BytesIO(held_out[:3].to_csv().encode()), "fixed")
    np.testing.assert_allclose(actual[OUTPUTS], trained.predict(held_out[:3], "fixed")[OUTPUTS], atol=1e-5)


def test_onnx_equals_predict(trained, held_out, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = trained.model("base")
    model.export(tmp_path / "m.onnx")
    session = runtime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    for rows in held_out, held_out[2:3], held_out[held_out["photo"].isna() & held_out["clip"].isna()]:
        color, pitch, worth = session.run(["colour", "pitch", "worth"], model.export_inputs(rows, strings=True))
        np.testing.assert_allclose(np.c_[color[:, 1], pitch[:, 1], worth], model.predict(rows)[OUTPUTS], atol=1e-4)


def test_resumed_run_is_identical(project, tmp_path, monkeypatch):
    graph = taskgraph.load(project / "spec.tg", ["train.epochs=1"])
    save = DirectoryStore.save
    saved_names = []
    graph.run(out=tmp_path / "unbroken", variants=["base"], jobs=1, quiet=True)

    def save_then_interrupt(store, name, arrays):
        save(store, name, arrays)
        saved_names.append(name)
        if saved_names.count("pack") == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "SAVE_SECONDS", 0)
        patch.setattr(DirectoryStore, "save", save_then_interrupt)
        graph.run(out=tmp_path / "run", variants=["base"], jobs=1, quiet=True)
    graph.run(out=tmp_path / "run", variants=["base"], jobs=1, quiet=True)
    assert compute_output_checksums(tmp_path / "run") == compute_output_checksums(tmp_path / "unbroken")


def test_compiled_graph_trains(held_out):
    model = taskgraph.load("spec.tg").compile(held_out)
    batch = model.encode(held_out)[:]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(15):
        optimizer.zero_grad()
        loss = model.loss(batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("command", ["check", "run"])
def test_damaged_file_fails_before_training(held_out, tmp_path, cli, command):
    (tmp_path / "cut.png").write_bytes(Path("91.png").read_bytes()[:200])
    pd.read_csv("simulated.csv").replace("91.png", str(tmp_path / "cut.png")).to_csv("damaged.csv", index=False)
    exit_code, stdout, stderr = cli(command, "spec.tg", "--data", "damaged.csv")
    assert exit_code == 2
    assert "line 93 of damaged.csv" in stderr
    assert "Training" not in stdout + stderr


def test_devices_agree(project, tmp_path):
    text = SPEC[: SPEC.index("train {")] + "train { epochs = 1, batch = 32 }"
    assert_devices_agree(text, project, tmp_path, 1e-3)
