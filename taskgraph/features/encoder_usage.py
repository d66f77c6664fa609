"""How a `pretrained` net uses its encoder, as `EncoderReader` has decided it from the data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # these import torch
    from taskgraph.encoders.base_encoder import FineTuningConfig
    from taskgraph.encoders.encoder_reference import EncoderReference

EXAMPLE_LENGTH = 16  # tokens or frames in the example piece that an export is traced with


@dataclass(frozen=True)
class FineTuningPlan:
    """An encoder that runs as a net of its own, and the cost of training it."""

    reference: EncoderReference
    key: str  # the input key of its `EncoderInputBlock`
    frozen_block_count: int
    width: int  # of its output
    config: FineTuningConfig
    stage_count: int  # stages that train it
    multiplications_per_row: float
    step_bytes: int  # the activations that a training step holds for each row
    is_frozen: bool = False  # only for an encoder of words; the vectors of any other frozen encoder become a block


@dataclass(frozen=True)
class EncoderUsage:
    """What a `pretrained` node reads instead of the input that its encoder reads."""

    input: str  # the name of that input
    keys: tuple[str, ...]  # the input keys of the blocks that replace it
    tuning: FineTuningPlan | None  # None if the encoder's frozen vectors are the first of those blocks
