"""The tunable encoder of speech."""

import math
from collections.abc import Sequence
from typing import override

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from taskgraph.encoders.audio_backbones import BACKBONE_CLASSES, compute_masked_mean
from taskgraph.encoders.base_encoder import FineTuningConfig, TunableEncoder
from taskgraph.encoders.model_checkpoint import ModelCheckpoint
from taskgraph.encoders.model_loading import check_missing_weights, load_component, load_config, load_model
from taskgraph.media.audio_files import AudioFile, read_windows
from taskgraph.schema import Settings

MIN_WINDOW_SECONDS = 0.1  # a convolutional front end needs some samples
MIN_TUNING_ROWS = 2000  # with fewer labeled rows, no block trains
MAX_CPU_BLOCKS = 4  # top blocks that `tune = auto` trains on a CPU
BATCH_SIZE = 16
TARGET_EXAMPLE_COUNT = 4000  # over all epochs, within the bounds below
MIN_EPOCHS = 3
MAX_EPOCHS = 10
RATE_TIMES_WIDTH = 0.08  # the learning rate times the hidden size: wider models need lower rates
MIN_RATE_WIDTH = 80  # so the learning rate is at most 0.001


class AudioEncoder(TunableEncoder):
    """Whisper, wav2vec 2.0 or HuBERT. A piece is one window of a recording."""

    input_name = "audio"

    def __init__(self, checkpoint: ModelCheckpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        with checkpoint.translate_load_errors():
            model_type = load_config(checkpoint).model_type
            if model_type not in BACKBONE_CLASSES:
                problem = f"is a {model_type} model, and audio needs Whisper, wav2vec 2.0 or HuBERT"
                hint = 'choose one such as "openai/whisper-tiny"; `embed` takes other models of sound too'
                raise checkpoint.make_error(problem, hint)
            net, missing_weights = load_model(checkpoint)
            extractor = load_component(checkpoint, transformers.AutoFeatureExtractor)
            self.model = BACKBONE_CLASSES[model_type](net, extractor)
        silence = self._build_piece(np.zeros(1, np.float32))[None]
        mask = torch.ones(silence.shape[:2], dtype=torch.bool)
        # The base class's `embed` runs every block, whatever `layer` is.
        check_missing_weights(checkpoint, missing_weights, lambda: TunableEncoder.embed(self, silence, mask))

    @property
    @override
    def blocks(self) -> Sequence[nn.Module]:
        """The transformer blocks. The convolutions below them never train, as is usual."""
        *lower_layers, last_layer = self.model.layers
        return [*lower_layers, nn.ModuleList([last_layer, self.model.final_norm])]

    @override
    def choose_tuned_block_count(self, item_count: int, mean_length: float, on_gpu: bool) -> int:
        if item_count < MIN_TUNING_ROWS:
            return 0
        return len(self.blocks) if on_gpu else min(len(self.blocks), MAX_CPU_BLOCKS)

    @override
    def get_fine_tuning_config(self, item_count: int, mean_length: float) -> FineTuningConfig:
        learning_rate = RATE_TIMES_WIDTH / max(self.model.net.config.hidden_size, MIN_RATE_WIDTH)
        epochs = math.ceil(TARGET_EXAMPLE_COUNT / max(item_count, 1))
        return FineTuningConfig(learning_rate, BATCH_SIZE, min(MAX_EPOCHS, max(MIN_EPOCHS, epochs)))

    @override
    def preprocess(self, items: Sequence[AudioFile]) -> list[list[Tensor]]:
        windows_by_item = (read_windows(item, self.model.sample_rate, self.model.window_samples) for item in items)
        return [[self._build_piece(samples) for samples in windows] for windows in windows_by_item]

    @override
    def forward_frozen(self, pieces: Tensor, mask: Tensor, frozen_count: int) -> tuple[Tensor, Tensor]:
        states, mask = self.model.forward_front_end(pieces, mask)
        for index in range(frozen_count):
            states = self.model.forward_block(index, states, mask)
        return states, mask

    @override
    def forward_tuned(self, states: Tensor, mask: Tensor, frozen_count: int) -> Tensor:
        for index in range(frozen_count, len(self.model.layers)):
            states = self.model.forward_block(index, states, mask)
        return compute_masked_mean(self.model.final_norm(states), mask)

    @override
    def embed(self, pieces: Tensor, mask: Tensor) -> Tensor:
        """Concatenate the means of several layers.

        The top of a speech model keeps what is said, and the lower blocks how it is said and by whom.
        """
        block_count = len(self.model.layers)
        layers = self.select_pooled_layers(block_count)
        states, mask = self.model.forward_front_end(pieces, mask)
        means = [compute_masked_mean(states, mask)] if 0 in layers else []
        for layer in range(1, max(layers) + 1):
            states = self.model.forward_block(layer - 1, states, mask)
            if layer == block_count:
                states = self.model.final_norm(states)
            if layer in layers:
                means.append(compute_masked_mean(states, mask))
        return torch.cat(means, 1)

    @override
    def describe_pieces(self) -> str:
        sample_rate = self.model.sample_rate
        return (
            "Negate any channel that is an inverted copy of the first. "
            f"Average the channels, resample to {sample_rate} Hz, and cut the recording into the fewest equal windows "
            f"of at most {self.model.window_samples / sample_rate:g} seconds. Fill a window up with zeros to "
            f"{MIN_WINDOW_SECONDS} seconds, if it is shorter. {self.model.describe_features()}"
        )

    def _build_piece(self, samples: np.ndarray) -> Tensor:
        features = self.model.extract_features(pad_short_window(samples, self.model.sample_rate))
        return torch.tensor(features, dtype=torch.float32)


def pad_short_window(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Pad `samples` with zeros to `MIN_WINDOW_SECONDS`."""
    return np.pad(samples, (0, max(0, int(MIN_WINDOW_SECONDS * sample_rate) - len(samples))))
