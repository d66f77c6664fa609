"""The encoders that `embed` uses for any model of text, and for models of sound that cannot be fine-tuned."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, override

import numpy as np
import torch
import transformers
from torch import Tensor

from taskgraph.encoders.audio_encoder import pad_short_window
from taskgraph.encoders.base_encoder import FrozenEncoder
from taskgraph.encoders.model_checkpoint import ModelCheckpoint
from taskgraph.encoders.model_loading import (
    check_missing_weights,
    load_component,
    load_model,
    load_tokenizer,
    prepare_transformers,
)
from taskgraph.encoders.text_encoder import find_content_span
from taskgraph.media.audio_files import AudioFile, read_windows
from taskgraph.schema import Settings

WINDOW_TOKENS = 256  # about what sentence encoders were trained on
BATCH_TOKENS = 2048
WINDOW_SECONDS = 30  # for a model that has no window of its own
AST_HOP_SAMPLES = 160  # between the frames of an Audio Spectrogram Transformer


class _AutoModelEncoder(FrozenEncoder):
    """Reads the hidden states of one layer, by default the last, from transformers' `AutoModel`."""

    def __init__(self, checkpoint: ModelCheckpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        model, self._missing_weights = load_model(checkpoint)
        self._reads_audio = model.main_input_name in ("input_values", "input_features")
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model

    def _check_model(self, inputs: Any) -> None:
        """Run the model on `inputs`, to check that it needs no missing weight and that it has the requested layer."""
        check_missing_weights(self.checkpoint, self._missing_weights, lambda: self.model(**inputs).last_hidden_state)
        if self.layer:
            self.check_layer(len(self.model(**inputs, output_hidden_states=True).hidden_states) - 1)

    @torch.inference_mode()
    def _compute_states(self, inputs: Any) -> Tensor:
        """Return the states (window, position, feature) for `inputs`, on the CPU."""
        output = self.model(**inputs.to(self.model.device), output_hidden_states=self.layer is not None)
        return (output.last_hidden_state if self.layer is None else output.hidden_states[self.layer]).cpu()


class FrozenTextEncoder(_AutoModelEncoder):
    """The L2-normalized mean of a layer over all the tokens of a text."""

    def __init__(self, checkpoint: ModelCheckpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        if self.model.main_input_name != "input_ids":
            hint = "choose a model of text; a model of images or sound needs file names, such as clips/a.wav"
            raise checkpoint.make_error("does not read text, which the column holds", hint)
        self._tokenizer = load_tokenizer(checkpoint, padding_side="right")
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._check_model(self._pad_windows([self._tokenizer("a")["input_ids"]]))

    @override
    def embed_items(self, items: Sequence[str]) -> np.ndarray:
        indexed = [(index, window) for index, windows in enumerate(self._iter_windows(items)) for window in windows]
        text_indices, windows = zip(*sorted(indexed, key=lambda pair: -len(pair[1])), strict=True)
        window_sums: list[Tensor] = []
        while len(window_sums) < len(windows):
            start = len(window_sums)
            batch_size = BATCH_TOKENS // max(1, len(windows[start]))
            inputs = self._pad_windows(windows[start : start + batch_size])
            mask = inputs["attention_mask"][..., None]  # taken before the inputs move to the model's device
            window_sums += list((self._compute_states(inputs) * mask).sum(1))
        text_sums = torch.zeros(len(items), len(window_sums[0]))
        text_sums = text_sums.index_add(0, torch.tensor(text_indices), torch.stack(window_sums))
        return torch.nn.functional.normalize(text_sums).numpy()

    def _pad_windows(self, windows: Sequence[list[int]]) -> Any:
        return self._tokenizer.pad({"input_ids": list(windows)}, return_tensors="pt")

    def _iter_windows(self, texts: Sequence[str]) -> Iterator[list[list[int]]]:
        """Yield the windows of each of `texts`, each with the special tokens of a whole text.

        The tokenizer's own overflow is not used, since some releases of tokenizers lose it.
        """
        max_length = min(WINDOW_TOKENS, self._tokenizer.model_max_length)
        encoded = self._tokenizer(list(texts), return_special_tokens_mask=True, verbose=False)
        for tokens, special_mask in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True):
            if len(tokens) <= max_length:
                yield [tokens]
                continue
            start, end = find_content_span(special_mask)
            step = max_length - sum(special_mask)
            contents = (tokens[offset : min(offset + step, end)] for offset in range(start, end, step))
            yield [tokens[:start] + content + tokens[end:] for content in contents]


class SentenceEncoder(FrozenEncoder):
    """Applies sentence-transformers, with the model's own length, prompt, pooling, dense layers and normalization."""

    def __init__(self, checkpoint: ModelCheckpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        prepare_transformers()
        from sentence_transformers import SentenceTransformer

        self.model: Any = SentenceTransformer(
            checkpoint.location,
            revision=checkpoint.commit,
            device="cpu",
            trust_remote_code=False,
            model_kwargs={"weights_only": True, "dtype": torch.float32},
        )
        if self.model.transformers_model is not None:
            # Loaded only for its checks: sentence-transformers does not report the weights that it had to initialize.
            FrozenTextEncoder(checkpoint, settings)
        self._prompt = self.model.prompts.get(self.model.default_prompt_name or "") or ""

    @override
    def embed_items(self, items: Sequence[str]) -> np.ndarray:
        parts_by_text = [self._split_text(text) for text in items]
        all_parts = [part for parts in parts_by_text for part in parts]
        part_vectors = iter(self.model.encode(all_parts, show_progress_bar=False))
        text_vectors = []
        for parts in parts_by_text:
            text_vectors.append(_average_vectors([next(part_vectors) for _ in parts], [len(part) for part in parts]))
        return np.stack(text_vectors)

    def _split_text(self, text: str) -> list[str]:
        """Halve `text`, at a space if one is near, until each part fits. The library would truncate it."""
        if self.model.transformers_model is None or len(text) < 2:
            return [text]
        if len(self.model.tokenizer(self._prompt + text, verbose=False)["input_ids"]) <= self.model.max_seq_length:
            return [text]
        middle = max(text.find(" ", len(text) // 2, len(text) * 3 // 4), len(text) // 2)
        return self._split_text(text[:middle]) + self._split_text(text[middle:])


def _average_vectors(vectors: Sequence[np.ndarray], weights: Sequence[int]) -> np.ndarray:
    """Return the weighted mean of `vectors`, scaled to their mean norm, so that a long text's is not shorter."""
    mean = np.average(vectors, 0, weights)
    return mean * np.average(np.linalg.norm(vectors, axis=1), 0, weights) / (np.linalg.norm(mean) or 1)


class FrozenAudioEncoder(_AutoModelEncoder):
    """The L2-normalized mean of a layer over all of a recording."""

    def __init__(self, checkpoint: ModelCheckpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        if not self._reads_audio:
            hint = 'choose a model of sound, such as "openai/whisper-tiny"'
            raise checkpoint.make_error("does not read audio files, which the column names", hint)
        self._extractor = load_component(checkpoint, transformers.AutoFeatureExtractor)
        self._sample_rate = self._extractor.sampling_rate
        uses_model_window = checkpoint.preprocessing_version > 1
        self._has_patches = uses_model_window and isinstance(self._extractor, transformers.ASTFeatureExtractor)
        # Whisper and AST read a fixed number of samples: they truncate more, and pad fewer with silence.
        if self._has_patches:
            self._fixed_sample_count = self._extractor.max_length * AST_HOP_SAMPLES
        else:
            self._fixed_sample_count = getattr(self._extractor, "n_samples", 0)
        self._window_samples = WINDOW_SECONDS * self._sample_rate
        if self._fixed_sample_count and uses_model_window:
            self._window_samples = self._fixed_sample_count
        self._check_model(self._extract_features(np.zeros(self._sample_rate, np.float32)))

    @override
    def embed_items(self, items: Sequence[AudioFile]) -> np.ndarray:
        return torch.nn.functional.normalize(torch.stack([self._sum_file_states(file) for file in items])).numpy()

    def _extract_features(self, samples: np.ndarray) -> Any:
        return self._extractor(samples, sampling_rate=self._sample_rate, return_tensors="pt")

    def _sum_file_states(self, file: AudioFile) -> Tensor:
        windows = read_windows(file, self._sample_rate, self._window_samples, equal_lengths=False)
        return torch.stack([self._sum_window_states(samples) for samples in windows]).sum(0)

    def _sum_window_states(self, samples: np.ndarray) -> Tensor:
        """Sum the states of one window of `samples`. The silence that pads a window adds nothing to its weight."""
        samples = pad_short_window(samples, self._sample_rate)
        states = self._compute_states(self._extract_features(samples))[0]
        if self._has_patches:  # AST's patches are not in temporal order, so scale the sum and cut none off
            return states.sum(0) * len(samples) / self._fixed_sample_count
        padded_sample_count = self._fixed_sample_count or len(samples)
        frame_count = math.ceil(len(states) * len(samples) / padded_sample_count)
        return states[:frame_count].sum(0)
