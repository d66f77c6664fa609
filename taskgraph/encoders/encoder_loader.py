"""Chooses and loads the encoder for `embed` or `pretrained`. transformers is imported only then."""

from contextlib import suppress
from typing import Literal

import torch

from taskgraph.encoders.base_encoder import Encoder, TunableEncoder
from taskgraph.encoders.model_checkpoint import ModelCheckpoint
from taskgraph.runtime.resources import get_available_memory
from taskgraph.schema import Settings

Modality = Literal["text", "words", "image", "audio"]  # "words" is a `word` source, with a vector for each word


def load_encoder(modality: Modality, checkpoint: ModelCheckpoint, settings: Settings) -> Encoder:
    """Load the model in `checkpoint` for items of `modality`, frozen and in evaluation mode."""
    with checkpoint.translate_load_errors(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        if not checkpoint.is_for_embed:
            _check_model_size(checkpoint)
        encoder = select_encoder_class(modality, checkpoint, settings)(checkpoint, settings)
        if isinstance(encoder, TunableEncoder):
            encoder.check_layer(len(encoder.blocks))
        return encoder.eval().requires_grad_(False)


def select_encoder_class(modality: Modality, checkpoint: ModelCheckpoint, settings: Settings) -> type[Encoder]:
    """Return the class that applies `checkpoint` to `modality`. For `pretrained` it is always a `TunableEncoder`."""
    with checkpoint.translate_load_errors():
        if modality == "image":
            from taskgraph.encoders.image_encoder import ImageEncoder

            return ImageEncoder
        if modality == "audio":
            return _select_audio_class(checkpoint)
        if modality == "words":
            from taskgraph.encoders.words_encoder import WordsEncoder

            return WordsEncoder
        return _select_text_class(checkpoint, settings)


def _select_text_class(checkpoint: ModelCheckpoint, settings: Settings) -> type[Encoder]:
    from taskgraph.encoders.frozen_encoders import FrozenTextEncoder, SentenceEncoder
    from taskgraph.encoders.text_encoder import TextEncoder

    if not checkpoint.is_for_embed:
        return TextEncoder
    if checkpoint.uses_sentence_transformers and settings.get("layer") is None:
        return SentenceEncoder
    return FrozenTextEncoder


def _select_audio_class(checkpoint: ModelCheckpoint) -> type[Encoder]:
    from taskgraph.encoders.audio_backbones import BACKBONE_CLASSES
    from taskgraph.encoders.audio_encoder import AudioEncoder
    from taskgraph.encoders.frozen_encoders import FrozenAudioEncoder
    from taskgraph.encoders.model_loading import load_config

    if not checkpoint.is_for_embed:
        return AudioEncoder
    if checkpoint.preprocessing_version > 2 and load_config(checkpoint).model_type in BACKBONE_CLASSES:
        return AudioEncoder
    return FrozenAudioEncoder


def _check_model_size(checkpoint: ModelCheckpoint) -> None:
    """Raise an error if the model cannot fit in memory. Only its configuration is read, so no weights are fetched."""
    import transformers

    from taskgraph.encoders.model_loading import load_config

    model_bytes = 0
    with suppress(ValueError, ImportError), torch.device("meta"):  # AutoModel cannot build some, such as timm's
        model = transformers.AutoModel.from_config(load_config(checkpoint), trust_remote_code=False)
        model_bytes = torch.float32.itemsize * model.num_parameters()
    free_bytes = get_available_memory()
    if model_bytes > free_bytes:
        problem = f"takes {model_bytes / 2**30:,.1f} GiB, over the limit of the {free_bytes / 2**30:,.1f} GiB"
        raise checkpoint.make_error(f"{problem} that are free", "choose a smaller model")
