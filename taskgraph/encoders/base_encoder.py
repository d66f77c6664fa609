"""The interface of a pretrained encoder. Caching, devices, precision and training are in `EncoderRunner`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from taskgraph.diagnostics import make_error
from taskgraph.encoders.model_checkpoint import ModelCheckpoint
from taskgraph.graph.options.source_options import InputSource
from taskgraph.schema import Settings, saved_as


@saved_as("Recipe", rate="learning_rate", batch="batch_size", epochs="epochs", depth_factor="layer_decay")
@dataclass(frozen=True)
class FineTuningConfig:
    """The default hyperparameters for fine-tuning an encoder."""

    learning_rate: float  # the peak rate of the top block
    batch_size: int
    epochs: int
    layer_decay: float = 1  # a block's learning rate, as a fraction of that of the block above it


class Encoder(nn.Module):
    """A pretrained model that turns an item, which is a text or a file, into a vector.

    The constructor loads the model in `checkpoint`, in float32 and on the CPU. An implementation derives from
    `TunableEncoder` or from `FrozenEncoder`.
    """

    def __init__(self, checkpoint: ModelCheckpoint, settings: Settings) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.settings = settings

    @classmethod
    def choose_settings(cls, source: InputSource, items: Sequence[Any], may_tune_on_cpu: bool) -> Settings:
        """Choose the settings from the options of `source` and the table's distinct `items`. A run saves them."""
        return {}

    @property
    def layer(self) -> int | None:
        """The `layer` option of an `embed` source, where 0 is the input of the first block; None for the default."""
        return self.settings.get("layer")

    def check_layer(self, block_count: int) -> None:
        """Raise an error if `layer` is beyond the model's `block_count` blocks."""
        if self.layer and self.layer > block_count:
            source = self.checkpoint.source
            message = f'the model "{source.model}" has {block_count} blocks, so it has no layer {self.layer}'
            raise make_error(message, source.get_span("layer"), "choose a lower one, or `layer = auto`")


class FrozenEncoder(Encoder, ABC):
    """An encoder that calls its model as a whole, whatever the architecture. Only an `embed` source can use it."""

    @abstractmethod
    def embed_items(self, items: Sequence[Any]) -> np.ndarray:
        """Return (item, feature) for `items`. A long item is never truncated."""


class TunableEncoder(Encoder, ABC):
    """An encoder that can be split into frozen and trained blocks, and exported.

    An item is cut into pieces, such as the windows of a long text, and its vector is their mean, weighted by length.
    A piece is a tensor whose first axis is its length. A batch of pieces is padded with zeros along that axis, and
    comes with a mask (piece, length) that is false on the padding. Padding must not change a piece's result.

    `frozen_count` is the number of blocks, from the bottom, that do not train.
    """

    input_name: ClassVar[str]  # the name of its input in an export
    has_windows: ClassVar = True  # whether an item may have several pieces, and pieces may differ in length
    uses_training_mode: ClassVar = True  # whether a training step turns on dropout and batch statistics
    has_augmentation: ClassVar = False  # if so, the results of `forward_frozen` are not cached

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The modules that `tune` counts, bottom first. Every trainable weight is in one of them."""

    @abstractmethod
    def choose_tuned_block_count(self, item_count: int, mean_length: float, on_gpu: bool) -> int:
        """Return how many top blocks train, if any, for `item_count` labeled items of this `mean_length`."""

    @abstractmethod
    def get_fine_tuning_config(self, item_count: int, mean_length: float) -> FineTuningConfig:
        """Return the default hyperparameters for `item_count` labeled items of this `mean_length`."""

    @abstractmethod
    def preprocess(self, items: Sequence[Any]) -> list[list[Tensor]]:
        """Return the pieces of each of `items`. They are cached in memory, so their dtype should be small."""

    def augment(self, pieces: Tensor, mask: Tensor, rng: np.random.Generator) -> Tensor:
        """Return a batch of `pieces`, randomly changed for one training step."""
        return pieces

    @abstractmethod
    def forward_frozen(self, pieces: Tensor, mask: Tensor, frozen_count: int) -> tuple[Tensor, Tensor]:
        """Return the input of the first trained block, shaped as a batch of pieces, and its mask. Takes no gradient."""

    @abstractmethod
    def forward_tuned(self, states: Tensor, mask: Tensor, frozen_count: int) -> Tensor:
        """Compute (piece, feature) from the `states` and `mask` that `forward_frozen` returned."""

    def embed(self, pieces: Tensor, mask: Tensor) -> Tensor:
        """Return (piece, feature) for use without fine-tuning. An override may pool other layers than in training."""
        return self.forward_tuned(*self.forward_frozen(pieces, mask, 0), 0)

    @abstractmethod
    def describe_pieces(self) -> str:
        """Tell the caller of an export how to compute a piece."""

    def select_pooled_layers(self, block_count: int) -> set[int]:
        """Return `layer`, or by default four layers that are evenly spaced up to the last of `block_count`."""
        if self.layer is not None:
            return {self.layer}
        return {math.ceil(block_count * quarter / 4) for quarter in (1, 2, 3, 4)}
