"""Families of speech models behind one interface.

Their blocks are called one by one, since transformers pads every clip of Whisper to 30 seconds, and lets a batch's
padding change the results of wav2vec 2.0.
"""

from abc import ABC, abstractmethod
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

WAVEFORM_WINDOW_SECONDS = 20  # about the longest that wav2vec 2.0 was trained on
MASKED_ATTENTION_BIAS = -1e4  # added to the attention logits of padding, which then gets no weight


class SpeechBackbone(nn.Module, ABC):
    """What differs between families of speech models: everything but the loop over their blocks."""

    window_samples: int

    def __init__(self, net: Any, extractor: Any) -> None:
        super().__init__()
        self.net = net
        self.extractor = extractor
        self.sample_rate = extractor.sampling_rate

    @property
    @abstractmethod
    def layers(self) -> nn.ModuleList:
        """The transformer blocks, bottom first."""

    @property
    @abstractmethod
    def final_norm(self) -> nn.Module:
        """The normalization that follows the last block."""

    @abstractmethod
    def extract_features(self, samples: np.ndarray) -> np.ndarray:
        """Return the piece (frame, feature) for one window of `samples`."""

    @abstractmethod
    def forward_front_end(self, pieces: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input of the first block for a batch of `pieces`, and its mask."""

    @abstractmethod
    def describe_features(self) -> str:
        """Describe `extract_features` to the caller of an export."""

    def forward_block(self, index: int, states: Tensor, mask: Tensor) -> Tensor:
        """Apply the block at `index` to `states` (piece, frame, feature), attending only where `mask` is true."""
        bias = torch.where(mask, 0, MASKED_ATTENTION_BIAS).to(states)[:, None, None]
        output = self.layers[index](states, attention_mask=bias.expand(-1, 1, states.shape[1], -1))
        return output[0] if isinstance(output, tuple) else output


class WhisperBackbone(SpeechBackbone):
    """Whisper's encoder. A piece is a log-mel spectrogram."""

    def __init__(self, net: Any, extractor: Any) -> None:
        super().__init__(net.get_encoder(), extractor)
        self.window_samples = extractor.n_samples

    @property
    @override
    def layers(self) -> nn.ModuleList:
        return self.net.layers

    @property
    @override
    def final_norm(self) -> nn.Module:
        return self.net.layer_norm

    @override
    def extract_features(self, samples: np.ndarray) -> np.ndarray:
        return self.extractor(samples, sampling_rate=self.sample_rate, padding="longest")["input_features"][0].T

    @override
    def forward_front_end(self, pieces: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        states = functional.gelu(self.net.conv1(pieces.mT)) * mask[:, None]
        states = functional.gelu(self.net.conv2(states)).mT  # with a stride of 2
        positions = torch.arange(states.shape[1], device=pieces.device)
        return states + self.net.embed_positions(positions), 2 * positions < mask.sum(1, keepdim=True)

    @override
    def describe_features(self) -> str:
        return 'Give its log-mel spectrogram as (frame, band), from WhisperFeatureExtractor with padding="longest".'


class WaveformBackbone(SpeechBackbone):
    """wav2vec 2.0 and HuBERT. A piece has a row of samples for each frame."""

    def __init__(self, net: Any, extractor: Any) -> None:
        super().__init__(net, extractor)
        self.window_samples = WAVEFORM_WINDOW_SECONDS * self.sample_rate
        self.hop_samples = net.config.inputs_to_logits_ratio  # samples in one frame
        self.normalizes_last = net.config.do_stable_layer_norm  # after the last block, and not before the first

    @property
    @override
    def layers(self) -> nn.ModuleList:
        return self.net.encoder.layers

    @property
    @override
    def final_norm(self) -> nn.Module:
        return self.net.encoder.layer_norm if self.normalizes_last else nn.Identity()

    @override
    def extract_features(self, samples: np.ndarray) -> np.ndarray:
        values = self.extractor(samples, sampling_rate=self.sample_rate)["input_values"][0]
        return np.pad(values, (0, -len(values) % self.hop_samples)).reshape(-1, self.hop_samples)

    @override
    def forward_front_end(self, pieces: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        states = pieces.flatten(1)[:, None]
        lengths = mask.sum(1, keepdim=True) * self.hop_samples
        for layer in self.net.feature_extractor.conv_layers:
            lengths = (lengths - layer.conv.kernel_size[0]).clamp(min=0) // layer.conv.stride[0] + 1
            norm = getattr(layer, "layer_norm", None)
            if isinstance(norm, nn.GroupNorm):
                states = layer.activation(_normalize_over_time(layer.conv(states).mT.float(), lengths, norm).mT)
            else:
                states = layer(states)
        states = self.net.feature_projection(states.mT)
        if isinstance(states, tuple):
            states = states[0]
        mask = _build_length_mask(states, lengths)
        states = states * mask[..., None]
        states = states + self.net.encoder.pos_conv_embed(states)
        if not self.normalizes_last:
            states = self.net.encoder.layer_norm(states)
        return states, mask

    @override
    def describe_features(self) -> str:
        scaling = "Scale it to a mean of 0 and a variance of 1. " if self.extractor.do_normalize else ""
        return f"{scaling}Give its samples in rows of {self.hop_samples}, the last filled up with zeros."


BACKBONE_CLASSES: dict[str, type[SpeechBackbone]] = {  # by `model_type`
    "whisper": WhisperBackbone,
    "wav2vec2": WaveformBackbone,
    "hubert": WaveformBackbone,
}


def compute_masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Return the float32 mean of `states` (piece, frame, feature) over the frames where `mask` is true."""
    return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def _build_length_mask(states: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(states.shape[1], device=states.device) < lengths


def _normalize_over_time(states: Tensor, lengths: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Apply `norm` to each channel of `states` (piece, frame, channel), ignoring frames beyond `lengths`."""
    mask = _build_length_mask(states, lengths)
    deviations = states - compute_masked_mean(states, mask)[:, None]
    std = (compute_masked_mean(deviations.square(), mask) + norm.eps).sqrt()
    return deviations * (norm.weight / std)[:, None] + norm.bias
