import json
from importlib import import_module

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from taskgraph.encoders.model_checkpoint import find_checkpoint
from taskgraph.graph.options.source_options import Embed

transformers = pytest.importorskip("transformers", reason="the extra `embed` is not installed")
tiny_models = import_module("sources.tiny_models")
AudioEncoder = import_module("taskgraph.encoders.audio_encoder").AudioEncoder
ImageEncoder = import_module("taskgraph.encoders.image_encoder").ImageEncoder
NOISE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


def load_encoder(encoder_class, directory, **settings):
    return encoder_class(find_checkpoint(Embed(column="f", model="m"), directory, None), settings).eval()


def pad_batch(encoder, block):
    pieces = [item_pieces[0] for item_pieces in encoder.preprocess(block.values)]
    values = torch.nn.utils.rnn.pad_sequence(pieces, batch_first=True)
    return values, torch.arange(values.shape[1]) < torch.tensor([[len(piece)] for piece in pieces])


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_image_uses_model_preprocessing(build_blocks, tmp_path, family):
    net = getattr(tiny_models, f"save_{family}")(tmp_path / "m")
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    encoder = load_encoder(ImageEncoder, tmp_path)
    actual = encoder.forward_tuned(
        *encoder.forward_frozen(*pad_batch(encoder, build_blocks('image("f")', f=["a.png"])[0]), 1), 1
    )
    values = torch.tensor((NOISE / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).float().permute(2, 0, 1)[None]
    output = net(values, output_hidden_states=True)
    first = output.hidden_states[1]
    last = output.last_hidden_state
    if family == "resnet":
        expected = torch.cat([first.mean((2, 3)), last.mean((2, 3))], 1)
    else:
        expected = torch.cat([first.mean(1), last[:, 0], last[:, 1:].mean(1)], 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert len(encoder.blocks) == 2


@pytest.mark.parametrize(
    ("augment", "swaps_sides"), [("none", False), ("mild", False), ("mirror", True), ("rotate", True)]
)
def test_augmentation_only_moves_pixels(tmp_path, augment, swaps_sides):
    tiny_models.save_resnet(tmp_path / "m")
    values = torch.zeros(40, 3, 32, 32, dtype=torch.uint8)
    values[:, 0, :, :16] = 200
    actual = (
        load_encoder(ImageEncoder, tmp_path, augment=augment).augment(values, None, np.random.default_rng(0)).float()
    )
    assert (actual[:, 0, 16, 4] < 100).any() == swaps_sides
    assert torch.equal(actual, values.float()) == (augment == "none")
    assert set(actual[:, 0].unique().tolist()) == {0, 200}
    assert not actual[:, 1:].any()


@pytest.mark.parametrize("family", ["whisper", "wav2vec2", "stable"])
def test_speech_is_padding_invariant(build_blocks, tmp_path, family):
    directory = tmp_path / "m"
    net = (
        tiny_models.save_whisper(directory)
        if family == "whisper"
        else tiny_models.save_wav2vec2(directory, family == "stable")
    )
    samples = np.random.default_rng(0).normal(0, 0.1, 16_000).astype(np.float32)
    soundfile.write(tmp_path / "long.wav", samples, 16_000, "FLOAT")
    soundfile.write(tmp_path / "short.wav", samples[:4_900], 16_000, "FLOAT")
    encoder = load_encoder(AudioEncoder, tmp_path)

    def encode(*names):
        return encoder.forward_tuned(
            *encoder.forward_frozen(*pad_batch(encoder, build_blocks('audio("f")', f=names)[0]), 1), 1
        )

    inputs = transformers.AutoFeatureExtractor.from_pretrained(directory)(samples, return_tensors="pt")
    expected = torch.cat([net(**inputs).last_hidden_state.mean(1), encode("short.wav")])
    torch.testing.assert_close(encode("long.wav", "short.wav"), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rescale_offset", [False, True])
def test_efficientnet_matches_processor(tmp_path, rescale_offset):
    tiny_models.save_resnet(tmp_path / "m")
    config = {"image_processor_type": "EfficientNetImageProcessor", "size": {"height": 32, "width": 32}}
    config |= {"include_top": True, "rescale_offset": rescale_offset, "image_std": [0.48, 0.47, 0.46]}
    (tmp_path / "m/preprocessor_config.json").write_text(json.dumps(config))
    image = Image.fromarray(np.random.default_rng(1).integers(0, 256, (32, 32, 3), np.uint8))

    backbone = load_encoder(ImageEncoder, tmp_path, image_version=2).model
    expected = backbone.processor(image, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    actual = np.asarray(backbone.resize_and_crop(image, 32)) * backbone.scale + backbone.offset
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    saved_backbone = load_encoder(ImageEncoder, tmp_path).model  # As a run of version 1 was trained.
    assert (np.asarray(saved_backbone.resize_and_crop(image, 32)) == 255).mean() > 0.5
