"""Image models of transformers and of timm behind one interface, each with its own preprocessing."""

import inspect
import json
import math
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from taskgraph.encoders.model_checkpoint import ModelCheckpoint
from taskgraph.encoders.model_loading import load_component, load_model

# timm needs torchvision, which is tied to one build of torch. Its plain ResNets are those of transformers under other
# names, so they need neither.
RESNET_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}
# Substitutions from timm's names of weights to those of transformers, applied in order.
_RESNET_RENAMES: list[tuple[str, Any]] = [
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]
CONVOLUTION_STRIDE = 16  # pixels; the `stride` that is assumed for a convolutional model
DEFAULT_CROP_FRACTION = 0.875  # timm's default for the fraction of the shorter side that the central crop keeps
PROBE_TOLERANCE = 1  # in steps of an 8-bit pixel, to which a resized image is rounded


class Backbone(nn.Module, ABC):
    """An image model. `forward` takes pixels times `scale` plus `offset`, and returns a vector for each image."""

    net: Any
    image_size: int  # the side that it was trained on, in pixels
    stride: int  # the side may be any multiple of this; 0 if it must be `image_size`
    scale: list[float]  # by channel
    offset: list[float]

    def __init__(self) -> None:
        super().__init__()
        self.missing_weights: dict[str, Tensor] = {}

    @abstractmethod
    def resize_and_crop(self, image: Image.Image, side: int) -> Image.Image:
        """Resize and crop `image` to a square of `side` pixels."""

    @abstractmethod
    def describe_resizing(self, side: int) -> str:
        """Describe `resize_and_crop` to the caller of an export."""


class TransformersBackbone(Backbone):
    """A model of transformers. Its scale and offset are measured by probing its image processor."""

    def __init__(self, checkpoint: ModelCheckpoint, verify_preprocessing: bool) -> None:
        super().__init__()
        net, self.missing_weights = load_model(checkpoint)
        net = getattr(net, "vision_model", net)  # of a model such as CLIP
        self.net = net
        forward_parameters = inspect.signature(net.forward).parameters
        if "pixel_values" not in forward_parameters or net.config.is_encoder_decoder:
            raise checkpoint.make_error("is not an image encoder", 'choose one such as "facebook/dinov2-small"')
        net.config.mask_ratio = 0  # or a masked autoencoder hides most of the image
        # Pillow, so that a run predicts the same with torchvision as without it.
        self.processor = load_component(checkpoint, transformers.AutoImageProcessor, use_fast=False)
        black, white = (self._run_processor(Image.new("RGB", (48, 32), color)) for color in ("black", "white"))
        if black.ndim != 3 or black.shape[1] != black.shape[2]:
            raise checkpoint.make_error("does not make its images square", 'choose one such as "facebook/dinov2-small"')
        self.image_size = black.shape[1]
        middle = self.image_size // 2
        self.scale = ((white - black)[:, middle, middle] / 255).tolist()
        self.offset = black[:, middle, middle].tolist()
        # Some processors normalize despite do_normalize=False, such as EfficientNet's with `include_top`.
        self._inverts_normalization = False
        if verify_preprocessing and not self._matches_processor():
            self._inverts_normalization = True
            if not all(self.scale) or not self._matches_processor():
                problem = "has an image processor that does more than resize, crop and scale each channel"
                raise checkpoint.make_error(problem, 'choose one such as "facebook/dinov2-small"')

        parameter_names = " ".join(name for name, _ in net.named_parameters())
        self.has_class_token = bool(re.search("cls_token|class_embedding", parameter_names))
        self.forward_options = (
            {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in forward_parameters else {}
        )
        is_convolutional = not re.search("attention|attn|position", parameter_names)
        if is_convolutional:
            self.stride = CONVOLUTION_STRIDE
        elif self.has_class_token and (self.forward_options or net.config.model_type.startswith("dino")):
            self.stride = net.config.patch_size
        else:
            self.stride = 0

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        output = self.net(pixel_values=pixels, **self.forward_options)
        states = output.last_hidden_state
        if self.has_class_token:
            return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)
        pooled = getattr(output, "pooler_output", None)
        return pool_spatial(states) if pooled is None else pooled.flatten(1)

    @override
    def resize_and_crop(self, image: Image.Image, side: int) -> Image.Image:
        if self._inverts_normalization:
            pixels = (self._run_processor(image).transpose(1, 2, 0) - self.offset) / self.scale
        else:
            pixels = self._run_processor(image, do_rescale=False, do_normalize=False).transpose(1, 2, 0)
        square = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
        return square.resize((side, side), Image.Resampling.BICUBIC)

    @override
    def describe_resizing(self, side: int) -> str:
        resizing = f", then resize it to {side} by {side} (bicubic)" if side != self.image_size else ""
        if self._inverts_normalization:
            offsets, scales = (", ".join(f"{value:.6g}" for value in values) for values in (self.offset, self.scale))
            return (
                f"Apply the model's image processor, subtract ({offsets}) from its channels, "
                f"divide them by ({scales}) and round{resizing}."
            )
        return f"Apply the model's image processor with do_rescale=False and do_normalize=False{resizing}."

    def _matches_processor(self) -> bool:
        """Return whether `resize_and_crop`, `scale` and `offset` match the model's own processor on a probe image."""
        probe = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8))
        actual = np.asarray(self.resize_and_crop(probe, self.image_size)) * self.scale + self.offset
        errors = np.abs(actual - self._run_processor(probe).transpose(1, 2, 0))
        return bool((errors <= PROBE_TOLERANCE * np.abs(self.scale)).all())

    def _run_processor(self, image: Image.Image, **options: Any) -> np.ndarray:
        return self.processor(image, return_tensors="np", **options)["pixel_values"][0].astype(np.float64)


class TimmBackbone(Backbone):
    """A model in timm's format, preprocessed as the "pretrained_cfg" of its `config` says."""

    def __init__(self, checkpoint: ModelCheckpoint, config: dict[str, Any]) -> None:
        super().__init__()
        preprocessing = config["pretrained_cfg"]
        channels, self.image_size, width = preprocessing["input_size"]
        if (channels, width) != (3, self.image_size):
            raise checkpoint.make_error("does not read square RGB images", 'choose one such as "timm/resnet18.a1_in1k"')
        self.crop_fraction = min(1, preprocessing.get("crop_pct") or DEFAULT_CROP_FRACTION)
        self.ignores_aspect_ratio = preprocessing.get("crop_mode") == "squash"
        self.resampling = Image.Resampling[preprocessing.get("interpolation", "bicubic").upper()]
        self.scale = [1 / 255 / std for std in preprocessing["std"]]
        self.offset = [-mean / std for mean, std in zip(preprocessing["mean"], preprocessing["std"], strict=True)]
        self.stride = 0 if preprocessing.get("fixed_input_size") else CONVOLUTION_STRIDE
        if config["architecture"] in RESNET_DEPTHS and not config.get("model_args"):
            self.net = _load_resnet(checkpoint, config["architecture"])
        else:
            _require_timm(checkpoint)
            self.net, self.missing_weights = load_model(checkpoint)

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        return self.net(pixel_values=pixels).pooler_output.flatten(1)

    @override
    def resize_and_crop(self, image: Image.Image, side: int) -> Image.Image:
        """Apply timm's transform for evaluation."""
        short_side = math.floor(side / self.crop_fraction)
        width, height = (
            short_side if self.ignores_aspect_ratio else short_side * length // min(image.size) for length in image.size
        )
        left = round((width - side) / 2)
        top = round((height - side) / 2)
        return image.resize((width, height), self.resampling).crop((left, top, left + side, top + side))

    @override
    def describe_resizing(self, side: int) -> str:
        sides = "both sides" if self.ignores_aspect_ratio else "its shorter side"
        short_side = math.floor(side / self.crop_fraction)
        resampling = self.resampling.name.lower()
        return f"Resize {sides} to {short_side} ({resampling}), and crop the central {side} by {side}."


def load_backbone(checkpoint: ModelCheckpoint, verify_preprocessing: bool) -> Backbone:
    """Load the image model in `checkpoint`. With `verify_preprocessing`, its pixels must equal its processor's."""
    with checkpoint.translate_load_errors():
        config = json.loads(_fetch_file(checkpoint, "config.json").read_bytes())
        is_timm = "pretrained_cfg" in config
        backbone = (
            TimmBackbone(checkpoint, config) if is_timm else TransformersBackbone(checkpoint, verify_preprocessing)
        )
    return backbone.to(memory_format=torch.channels_last)


def pool_spatial(states: Tensor) -> Tensor:
    """Average `states` over positions: (image, token, channel), or a square map with channels first or last."""
    if states.ndim == 3:
        return states.mean(1)
    return states.mean((2, 3) if states.shape[2] == states.shape[3] else (1, 2))


def _fetch_file(checkpoint: ModelCheckpoint, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    if checkpoint.directory:
        return checkpoint.directory / name
    return Path(hf_hub_download(checkpoint.location, name, revision=checkpoint.commit))


def _load_resnet(checkpoint: ModelCheckpoint, architecture: str) -> Any:
    """Load the weights of timm's ResNet `architecture` into the equivalent model of transformers."""
    weights = {}
    for name, tensor in load_file(_fetch_file(checkpoint, "model.safetensors")).items():
        for pattern, replacement in _RESNET_RENAMES:
            name = re.sub(pattern, replacement, name)
        if not name.startswith("fc."):
            weights[name] = tensor.float() if tensor.is_floating_point() else tensor
    is_basic = architecture in ("resnet18", "resnet34")
    config = transformers.ResNetConfig(
        depths=RESNET_DEPTHS[architecture],
        hidden_sizes=[(64 if is_basic else 256) << stage for stage in range(4)],
        layer_type="basic" if is_basic else "bottleneck",
    )
    with torch.device("meta"):
        net = transformers.ResNetModel(config)
    net.load_state_dict(weights, assign=True)
    return net.requires_grad_(False).eval()


def _require_timm(checkpoint: ModelCheckpoint) -> None:
    try:
        import timm  # noqa: F401
    except ImportError, RuntimeError:  # the second if torchvision was made for another build of torch
        hint = (
            "pip install timm, which may replace torch with the build that torchvision needs; "
            f"timm's {', '.join(RESNET_DEPTHS)} and the models of transformers need neither"
        )
        raise checkpoint.make_error("needs timm and torchvision", hint) from None
