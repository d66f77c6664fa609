"""Blocks that only a pretrained encoder can read. An export passes their items to the encoder unchanged."""

from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np

from taskgraph.features.blocks.base_block import Block, Matrix
from taskgraph.features.scaling import State


@dataclass(frozen=True, eq=False)
class MediaBlock(Block):
    """Images or recordings. They have no features until an encoder reads them."""

    saved_tag: ClassVar[str] = "Files"

    values: np.ndarray  # a `MediaFile` for each row, or None

    @override
    def fit(self, rows: np.ndarray, labels: np.ndarray) -> State:
        return {}

    @override
    def encode(self, state: State) -> Matrix:
        return np.empty((len(self.values), 0), np.float32)


class EncoderInputBlock(MediaBlock):
    """The texts or files that a fine-tuned encoder reads."""

    saved_tag: ClassVar[str] = "Items"
