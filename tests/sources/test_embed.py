import json
import shutil
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import taskgraph
from taskgraph.diagnostics import SpecError

pytest.importorskip("sentence_transformers", reason="the extra `embed` is not installed")
tiny_models = import_module("sources.tiny_models")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"


def require_download(model):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(model, "model.safetensors")
    except OSError:
        pytest.skip(f"{model} cannot be downloaded")


def compute_states(net, words):
    tokens = [tiny_models.WORDS.index(word) for word in ("[CLS]", *words.split(), "[SEP]")]
    with torch.no_grad():
        return net(torch.tensor([tokens])).last_hidden_state[0]


def normalize_vector(vector):
    return vector / np.linalg.norm(vector)


def test_texts_are_embedded_whole_once(build_blocks, tmp_path, monkeypatch):
    net = tiny_models.save_bert(tmp_path / "m")
    windows = ["cold soup " * 3, "dogs bark " * 3, "topic"]
    texts = ["cold soup", None, "".join(windows)]
    (block,) = build_blocks('embed("t", model = "m")', t=texts)
    all_states = torch.cat([compute_states(net, window) for window in windows])
    expected = [
        normalize_vector(compute_states(net, texts[0]).mean(0).numpy()),
        [np.nan] * 4,
        normalize_vector(all_states.mean(0).numpy()),
    ]
    np.testing.assert_allclose(block.values, expected, atol=1e-5)
    monkeypatch.delattr("taskgraph.encoders.encoder_loader.load_encoder")
    np.testing.assert_array_equal(build_blocks('embed("t", model = "m")', t=texts[::-1])[0].values, block.values[::-1])


@pytest.mark.parametrize("normalize", [False, True])
def test_sentence_model_uses_its_modules(build_blocks, tmp_path, normalize):
    net, dense = tiny_models.save_sentence_model(tmp_path / "m", normalize)
    first, second = ((dense @ compute_states(net, f"topic {words}")[0]).numpy() for words in ("cold soup", "dogs bark"))
    if normalize:
        first = normalize_vector(first)
        second = normalize_vector(second)
    short, long = build_blocks('embed("t", model = "m")', t=["cold soup", "cold soup dogs bark"])[0].values
    np.testing.assert_allclose(short, first, atol=1e-5)
    np.testing.assert_allclose(normalize_vector(long), normalize_vector(9 * first + 10 * second), atol=1e-5)


def test_minilm_matches_sentence_transformers(build_blocks):
    require_download(MINILM)
    from sentence_transformers import SentenceTransformer

    texts = ["The soup was cold.", "Dogs bark at night. " * 20]
    (block,) = build_blocks(f'embed("t", model = "{MINILM}")', t=texts)
    np.testing.assert_allclose(block.values, SentenceTransformer(MINILM).encode(texts), atol=1e-5)


def test_format_1_keeps_features(build_blocks, tmp_path):
    """The expected values were made by version 0.1.0."""
    tiny_models.save_sentence_model(tmp_path / "m", normalize=True)
    tiny_models.save_ast(tmp_path / "ast")
    soundfile.write(tmp_path / "a.wav", 0.3 * np.sin(np.arange(40_000) ** 2 / 1e5), 16_000)
    (text,) = build_blocks('embed("t", model = "m")', saved={}, t=["cold soup", "cold soup " * 3 + "dogs bark " * 4])
    (sound,) = build_blocks('embed("t", model = "ast")', saved={}, t=["a.wav"])
    expected = [[-0.67385, 0.42918, -0.35222, 0.48751], [-0.67434, 0.43026, -0.34675, 0.4898]]
    np.testing.assert_allclose(text.values, expected, atol=2e-5)
    np.testing.assert_allclose(sound.values, [[0.80193, 0.29211, -0.43609, -0.28532]], atol=2e-4)


def test_only_used_missing_weights_fail(build_blocks, tmp_path):
    tiny_models.save_bert(tmp_path / "headed", class_name="BertForMaskedLM")  # it has no pooler
    assert np.isfinite(build_blocks('embed("t", model = "headed")', t=["soup"])[0].values).all()
    tiny_models.save_bert(tmp_path / "plain")
    tiny_models.save_sentence_model(tmp_path / "sentences", normalize=True)
    for name in "plain", "sentences":
        path = tmp_path / name / "model.safetensors"
        weights = load_file(path)
        save_file({key: tensor.clone() for key, tensor in weights.items() if "0.output.dense.weight" not in key}, path)
        with pytest.raises(SpecError, match=r"lacks the weights encoder\.layer\.0\.output\.dense\.weight"):
            build_blocks(f'embed("t", model = "{name}")', t=["soup"])


def test_missing_vocabulary_is_refused(build_blocks, tmp_path):
    tiny_models.save_bert(tmp_path / "m")
    for file in (tmp_path / "m").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(SpecError, match="has no vocabulary"):
        build_blocks('embed("t", model = "m")', t=["soup"])


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """publish(n) moves `main` of the model lab/tiny to other weights, in a hub cache that is used offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish_weights(seed):
        repository = tmp_path / "hub/models--lab--tiny"
        tiny_models.save_bert(repository / "snapshots" / (str(seed) * 40), seed)
        absent_files = repository / ".no_exist" / (str(seed) * 40)
        absent_files.mkdir(parents=True)
        (absent_files / "modules.json").touch()
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(str(seed) * 40)

    return publish_weights


def test_run_keeps_hub_revision(publish, tmp_path, monkeypatch):
    monkeypatch.setenv("TASKGRAPH_CACHE", str(tmp_path / "cache"))
    frame = pd.DataFrame({"t": ["cold soup", "dogs bark"] * 10, "y": ["a", "b"] * 10})
    spec = 'data { split = none }\ninput x = embed("t", model = "lab/tiny")\ntask y <- x\ntrain { epochs = 1 }'
    publish(1)
    model = taskgraph.loads(spec).run(frame, out=tmp_path / "run", jobs=1).model()
    before = model.export_inputs(frame)["embed_0"]
    publish(2)
    with pytest.raises(SpecError, match="holds a finished run"):
        taskgraph.loads(spec).run(frame, out=tmp_path / "run", jobs=1)
    other = taskgraph.loads(spec).run(frame, out=tmp_path / "other", jobs=1).model()
    assert not np.allclose(other.export_inputs(frame)["embed_0"], before, atol=0.01)
    monkeypatch.setenv("TASKGRAPH_CACHE", str(tmp_path / "empty"))
    np.testing.assert_allclose(model.export_inputs(frame)["embed_0"], before, atol=1e-6)


def test_format_1_detects_moved_revision(build_blocks, publish):
    publish(1)
    for text in "soup", "dogs":
        build_blocks('embed("t", model = "lab/tiny")', saved={}, t=[text])
    publish(2)
    with pytest.raises(SpecError, match="has changed on the hub"):
        build_blocks('embed("t", model = "lab/tiny")', saved={}, t=["bark"])


def test_unknown_pooling_stops_offline(build_blocks, publish, tmp_path):
    publish(1)
    repository = tmp_path / "hub/models--lab--tiny"
    shutil.rmtree(repository / ".no_exist")
    with pytest.raises(SpecError, match="not known offline"):
        build_blocks('embed("t", model = "lab/tiny")', t=["soup"])
    assert build_blocks('embed("t", model = "lab/tiny", layer = 1)', t=["soup"])[0].values.shape == (1, 4)

    tiny_models.save_bert(repository / "snapshots" / ("1" * 40), class_name="BertForMaskedLM")
    assert build_blocks('embed("t", model = "lab/tiny")', t=["soup"])[0].values.shape == (1, 4)


def test_changed_directory_is_detected(build_blocks, tmp_path):
    tiny_models.save_sentence_model(tmp_path / "m", normalize=True)
    (block,) = build_blocks('embed("t", model = "m")', t=["soup"])
    (tmp_path / "m/1_Pooling/config.json").write_text('{"word_embedding_dimension": 4}')
    with pytest.raises(SpecError, match="not the one that the run was trained with"):
        build_blocks('embed("t", model = "m")', saved=block.settings, t=["soup"])


def test_audio_uses_model_window(build_blocks, tmp_path):
    from transformers import ASTFeatureExtractor, ASTModel

    tiny_models.save_ast(tmp_path / "m")
    parts = [0.3 * np.sin(np.arange(16_000) / 5), np.random.default_rng(0).normal(0, 0.1, 8_000)]
    soundfile.write(tmp_path / "a.wav", np.concatenate(parts), 16_000, "FLOAT")
    inputs = ASTFeatureExtractor.from_pretrained(tmp_path / "m")(parts, sampling_rate=16_000, return_tensors="pt")
    with torch.no_grad():
        first, second = ASTModel.from_pretrained(tmp_path / "m")(**inputs).last_hidden_state.mean(1).numpy()
    actual = build_blocks('embed("f", model = "m")', f=["a.wav"])[0].values[0]
    np.testing.assert_allclose(actual, normalize_vector(2 * first + second), atol=1e-4)


def test_audio_embedding_ignores_format(build_blocks, tmp_path):
    require_download(WHISPER)

    def make_tone(rate):
        return 0.3 * np.sin(2 * np.pi * 220 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.wav", make_tone(16_000), 16_000)
    soundfile.write(tmp_path / "b.flac", np.column_stack([make_tone(44_100)] * 2), 44_100)
    soundfile.write(tmp_path / "c.wav", np.random.default_rng(0).normal(0, 0.1, 16_000), 16_000)
    source = f'embed("f", model = "{WHISPER}")'
    tone_vector, resampled, noise, blank = build_blocks(source, f=["a.wav", "b.flac", "c.wav", None])[0].values
    assert np.linalg.norm(tone_vector - resampled) < 0.2 * np.linalg.norm(tone_vector - noise)
    assert np.isnan(blank).all()
    with pytest.raises(SpecError, match=r'no audio file "d.wav" \(line 3 of t.csv\)'):
        build_blocks(source, f=["a.wav", "d.wav"])


def test_text_layer_is_selectable(build_blocks, tmp_path):
    net, _ = tiny_models.save_sentence_model(tmp_path / "m", normalize=True)
    tokens = torch.tensor([[tiny_models.WORDS.index(word) for word in ("[CLS]", "soup", "[SEP]")]])
    for layer, layer_states in enumerate([net.embeddings(tokens)[0].detach(), compute_states(net, "soup")]):
        (block,) = build_blocks(f'embed("t", model = "m", layer = {layer})', t=["soup"])
        np.testing.assert_allclose(block.values[0], normalize_vector(layer_states.mean(0).numpy()), atol=1e-5)
    with pytest.raises(SpecError, match="has no layer 2"):
        build_blocks('embed("t", model = "m", layer = 2)', t=["soup"])


@pytest.mark.parametrize("modality", ["image", "audio"])
def test_media_layers_are_selectable(build_blocks, tmp_path, modality):
    from transformers import AutoFeatureExtractor

    rng = np.random.default_rng(0)
    if modality == "image":
        net = tiny_models.save_resnet(tmp_path / "m")
        name = "a.png"
        pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / name)
        inputs = torch.tensor((pixels / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).float().permute(2, 0, 1)[None]
        axes = 2, 3
    else:
        net = tiny_models.save_whisper(tmp_path / "m")
        name = "a.wav"
        samples = rng.normal(0, 0.1, 16_000)
        soundfile.write(tmp_path / name, samples, 16_000, "FLOAT")
        inputs = AutoFeatureExtractor.from_pretrained(tmp_path / "m")(samples, return_tensors="pt").input_features
        axes = 1
    means = [hidden.mean(axes)[0].detach() for hidden in net(inputs, output_hidden_states=True).hidden_states]
    for layer, expected in [*enumerate(means), ("auto", torch.cat(means[1:]))]:
        actual, blank = build_blocks(f'embed("f", model = "m", layer = {layer})', f=[name, None])[0].values
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        assert np.isnan(blank).all()
    with pytest.raises(SpecError, match="has no layer 3"):
        build_blocks('embed("f", model = "m", layer = 3)', f=[name])


def test_version_2_keeps_whisper_padding(build_blocks, tmp_path):
    from transformers import AutoFeatureExtractor

    net = tiny_models.save_whisper(tmp_path / "m")
    samples = np.random.default_rng(0).normal(0, 0.1, 8_000)
    soundfile.write(tmp_path / "a.wav", samples, 16_000, "FLOAT")
    revision = build_blocks('embed("f", model = "m")', f=["a.wav"])[0].settings["revision"]
    (block,) = build_blocks(
        'embed("f", model = "m")', {"revision": revision, "recipe": 2, "sentences": False}, f=["a.wav"]
    )
    padded = net(**AutoFeatureExtractor.from_pretrained(tmp_path / "m")(samples, return_tensors="pt")).last_hidden_state
    np.testing.assert_allclose(block.values[0], normalize_vector(padded[0, :25].mean(0).detach().numpy()), atol=1e-4)


def test_remote_code_never_runs(build_blocks, tmp_path):
    (tmp_path / "m").mkdir()
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "m/config.json").write_text(json.dumps(config))
    (tmp_path / "m/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(SpecError, match="needs code of its own"):
        build_blocks('embed("t", model = "m")', t=["words"])
    assert not (tmp_path / "ran").exists()


def test_sentence_remote_code_never_runs(build_blocks, tmp_path):
    tiny_models.save_bert(tmp_path / "m")
    (tmp_path / "m/modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Module"}]))
    (tmp_path / "m/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(SpecError, match="needs code of its own"):
        build_blocks('embed("t", model = "m")', t=["words"])
    assert not (tmp_path / "ran").exists()
