"""The tunable encoder of images."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from taskgraph.encoders.base_encoder import FineTuningConfig, TunableEncoder
from taskgraph.encoders.image_backbones import load_backbone, pool_spatial
from taskgraph.encoders.model_checkpoint import ModelCheckpoint
from taskgraph.encoders.model_loading import check_missing_weights
from taskgraph.graph.options.source_options import Image, InputSource
from taskgraph.media.image_files import IMAGE_VERSION, ImageFile, get_typical_size
from taskgraph.schema import Settings

# In pixels: half the standard 224, for a quarter of the work. Five halvings in a model
# would leave little of a smaller side.
SMALL_SIDE = 112
MAX_FULL_SIZE_CPU_IMAGES = 1000  # with more, a CPU trains at `SMALL_SIDE`
MIN_TUNING_ROWS = 200  # with fewer labeled rows, no block trains
MAX_CPU_WEIGHTS = 30e6  # weights that `tune = auto` trains on a CPU
BATCH_SIZE = 16
TARGET_STEP_COUNT = 150  # over all epochs, within the bounds below
MIN_EPOCHS = 2
MAX_EPOCHS = 10
# Learning rates relative to a typical weight, whose size differs tenfold between models.
RELATIVE_RATE = 0.001
BATCH_NORM_RELATIVE_RATE = 0.008  # batch norm allows much longer steps
MAX_SHIFT_FRACTION = 1 / 16  # of its side, by which augmentation moves an image


class ImageEncoder(TunableEncoder):
    """An image model of transformers or timm. A piece is an image of 8-bit pixels (channel, row, column).

    A block's output is larger than the pixels, and augmentation changes it, so `forward_tuned` runs the whole model.
    """

    input_name = "image"
    has_windows = False
    has_augmentation = True
    scale: Tensor
    offset: Tensor

    def __init__(self, checkpoint: ModelCheckpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self.model = load_backbone(checkpoint, verify_preprocessing=settings.get("image_version", 1) > 1)
        self.side = self._choose_side()
        self._components = list(_iter_components(self.model.net))
        self.register_buffer("scale", torch.tensor(self.model.scale)[:, None, None], persistent=False)
        self.register_buffer("offset", torch.tensor(self.model.offset)[:, None, None], persistent=False)
        blank_image = torch.zeros(1, 3, self.side, self.side)
        check_missing_weights(checkpoint, self.model.missing_weights, lambda: self.model(blank_image))

    @classmethod
    @override
    def choose_settings(cls, source: InputSource, items: Sequence[Any], may_tune_on_cpu: bool) -> Settings:
        assert isinstance(source, Image)
        is_too_slow = may_tune_on_cpu and len(items) > MAX_FULL_SIZE_CPU_IMAGES
        typical_side = SMALL_SIDE if is_too_slow else get_typical_size(items)
        # The keys are part of the saved format. "usual" is the side to aim for if the spec sets no `size`.
        return {"size": source.size, "usual": typical_side, "augment": source.augment, "image_version": IMAGE_VERSION}

    @property
    @override
    def blocks(self) -> Sequence[nn.Module]:
        """The repeated blocks. Any other module belongs to the block that follows it, or else to the last block."""
        groups: list[list[nn.Module]] = [[]]
        for module, is_block in self._components:
            groups[-1].append(module)
            if is_block:
                groups.append([])
        if len(groups) > 1:
            trailing_modules = groups.pop()
            groups[-1] += trailing_modules
        return [nn.ModuleList(group) for group in groups]

    @override
    def choose_tuned_block_count(self, item_count: int, mean_length: float, on_gpu: bool) -> int:
        if item_count < MIN_TUNING_ROWS:
            return 0
        if on_gpu:
            return len(self.blocks)
        weight_counts = [sum(parameter.numel() for parameter in block.parameters()) for block in self.blocks[::-1]]
        return max(1, int((np.cumsum(weight_counts) <= MAX_CPU_WEIGHTS).sum()))

    @override
    def get_fine_tuning_config(self, item_count: int, mean_length: float) -> FineTuningConfig:
        typical_weight = np.median([weight.std().item() for weight in self.model.parameters() if weight.ndim > 1])
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in self.model.modules())
        learning_rate = typical_weight * (BATCH_NORM_RELATIVE_RATE if has_batch_norm else RELATIVE_RATE)
        epochs = int(np.clip(round(TARGET_STEP_COUNT * BATCH_SIZE / item_count), MIN_EPOCHS, MAX_EPOCHS))
        rounded_rate = float(f"{learning_rate:.1g}")  # to one significant digit
        return FineTuningConfig(rounded_rate, BATCH_SIZE, epochs)

    @override
    def preprocess(self, items: Sequence[ImageFile]) -> list[list[Tensor]]:
        min_side = max(self.side, self.model.image_size)
        squares = (self.model.resize_and_crop(item.read(min_side), self.side) for item in items)
        return [[torch.tensor(np.asarray(square)).permute(2, 0, 1).contiguous()] for square in squares]

    @override
    def augment(self, pieces: Tensor, mask: Tensor, rng: np.random.Generator) -> Tensor:
        """Shift each image, and mirror or rotate it if the settings ask for that.

        Colors are kept, and by default so are left and right: a label may depend on either. Pixels are only moved.
        A tilt or a zoom would blur them, and the batch norm statistics would then be wrong for sharp images.
        """
        mode = self.settings.get("augment", "mild")
        if mode == "none":
            return pieces
        max_shift = round(self.side * MAX_SHIFT_FRACTION)
        images = []
        for padded_image in functional.pad(pieces.float(), (max_shift,) * 4, "reflect"):
            top, left = rng.integers(2 * max_shift + 1, size=2)
            image = padded_image[:, top : top + self.side, left : left + self.side]
            if mode != "mild" and rng.integers(2):
                image = image.flip(2)
            if mode == "rotate":
                image = image.rot90(int(rng.integers(4)), (1, 2))
            images.append(image)
        return torch.stack(images)

    @override
    def forward_frozen(self, pieces: Tensor, mask: Tensor, frozen_count: int) -> tuple[Tensor, Tensor]:
        return pieces, mask

    @override
    def forward_tuned(self, states: Tensor, mask: Tensor, frozen_count: int) -> Tensor:
        """Concatenate the means of several layers. The last layer is the model's own vector.

        The top of a model is specific to the photographs that it was trained on. Lower blocks keep more texture and
        color, which matter in other kinds of image, and they learn faster with a direct path to the loss.
        """
        blocks = [module for module, is_block in self._components if is_block]
        layers = self.select_pooled_layers(max(1, len(blocks)))
        means: list[Tensor] = []

        def record_mean(module: nn.Module, inputs: Any, output: Any = None) -> None:
            layer_states = inputs if output is None else output
            means.append(pool_spatial(layer_states[0] if isinstance(layer_states, tuple) else layer_states))

        with ExitStack() as hooks:
            for layer in layers:
                if layer >= len(blocks):
                    continue
                if layer:
                    hooks.enter_context(blocks[layer - 1].register_forward_hook(record_mean))
                else:
                    hooks.enter_context(blocks[0].register_forward_pre_hook(record_mean))
            pixels = states.to(self.scale.dtype) * self.scale + self.offset
            model_vectors = self.model(pixels.contiguous(memory_format=torch.channels_last))
        if max(layers) >= len(blocks):
            means.append(model_vectors)
        return torch.cat(means, 1).float()

    @override
    def describe_pieces(self) -> str:
        return (
            "Turn the image upright by its EXIF orientation, and make it 8-bit RGB, with any transparency on white. "
            f"{self.model.describe_resizing(self.side)} Give the values from 0 to 255, as (channel, row, column)."
        )

    def _choose_side(self) -> int:
        """Return the side of the model's input. Enlarging adds time and no detail, so small images get a small side."""
        native_side = self.model.image_size
        stride = self.model.stride
        if requested_side := self.settings.get("size"):
            if requested_side != native_side and not stride:
                hint = f"remove `size = {requested_side}`"
                raise self.checkpoint.make_error(f"reads only images of {native_side} pixels", hint)
            return requested_side
        if not stride:
            return native_side
        typical_side = max(self.settings.get("usual", native_side), SMALL_SIDE)
        return min(native_side, math.ceil(typical_side / stride) * stride)


def _iter_components(module: nn.Module, is_in_list: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """Yield the largest submodules of `module` that have weights and contain no block, and whether each is a block.

    A block is an element of a list with several layers of weights. Libraries define them in the order they run.
    """
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    components = [component for child in module.children() for component in _iter_components(child, is_list)]
    if any(is_block for _, is_block in components):
        yield from components
    elif parameters := list(module.parameters()):
        layer_count = sum(parameter.ndim > 1 for parameter in parameters)
        yield module, is_in_list and layer_count > 1
