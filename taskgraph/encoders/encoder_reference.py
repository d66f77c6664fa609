"""Identifies an encoder exactly, so that a worker or a later `predict` loads the one that the run was trained with."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import xxhash

from taskgraph.encoders.base_encoder import TunableEncoder
from taskgraph.encoders.encoder_loader import Modality, load_encoder
from taskgraph.encoders.model_checkpoint import ModelCheckpoint, find_checkpoint
from taskgraph.graph.options.node_options import Pretrained
from taskgraph.schema import saved_as


@saved_as(
    "EncoderReference",
    modality="modality",
    model="model",
    revision="revision",
    settings="settings",
    weights="weights_hash",
    folder="directory",
)
@dataclass(frozen=True)
class EncoderReference:
    """What a run saves of the encoder of a `pretrained` net, in place of its frozen weights."""

    modality: Modality
    model: str  # as the spec names it
    revision: str  # the hub's commit, or a hash of the directory
    settings: str  # those of `Encoder.choose_settings`, as JSON
    weights_hash: str
    directory: str = field(default="", compare=False, repr=False)  # its path in training; empty for a model of the hub

    def load(self) -> TunableEncoder:
        """Load the encoder. Raise an error if its files or weights have changed since training."""
        checkpoint = ModelCheckpoint(Pretrained(model=self.model), None, self.revision)
        if self.directory:
            checkpoint = replace(checkpoint, directory=self._find_directory(checkpoint))
        encoder = load_encoder(self.modality, checkpoint, json.loads(self.settings))
        assert isinstance(encoder, TunableEncoder)
        if hash_weights(encoder) != self.weights_hash:
            hint = "download it again, or train again"
            raise checkpoint.make_error("is not the one that the run was trained with", hint)
        return encoder

    def _find_directory(self, checkpoint: ModelCheckpoint) -> Path | None:
        """Find the model where it was in training, or relative to the working directory, and check its hash."""
        for path in Path(self.directory), Path(self.model).expanduser():
            if path.is_dir():
                return find_checkpoint(Pretrained(model=str(path.resolve())), Path(), checkpoint.settings).directory
        hint = "a run holds only the weights that it trained: restore the directory, or work where it now is"
        raise checkpoint.make_error(f"is no longer in {self.directory}", hint)


def hash_weights(encoder: TunableEncoder) -> str:
    """Hash the parameters of the blocks of `encoder`, in the order in which their trained values are saved."""
    arrays = (parameter.contiguous().numpy() for block in encoder.blocks for parameter in block.parameters())
    return xxhash.xxh3_128_hexdigest(b"".join(xxhash.xxh3_128_digest(array.data) for array in arrays))
