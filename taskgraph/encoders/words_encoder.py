"""The tunable encoder that reads a unit's words as one text, and gives a vector for each word."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from taskgraph.encoders.base_encoder import FineTuningConfig
from taskgraph.encoders.encoder_runner import EncoderRunner, PieceKey, Weights
from taskgraph.encoders.text_encoder import PROBE_TEXT, TextEncoder, find_content_span

MAX_WORD_TOKENS = 16  # a longer word, such as a URL, is truncated
LEARNING_RATE = 3e-4  # for a model no wider than `text_encoder.REFERENCE_WIDTH`
MAX_STEP_WORDS = 512  # in one batch
MIN_EPOCH_STEPS = 24  # a small table gets smaller batches
TARGET_WORD_COUNT = 800_000  # over all epochs, within the bounds below
MIN_EPOCHS = 3
MAX_EPOCHS = 15
MIN_LENGTH_RATIO = 0.7  # a window is batched with those that have at least this fraction of its length
MAX_BATCH_TOKENS = 2048

Token = tuple[int, bool]  # its id, and whether it begins a word


class WordsEncoder(TextEncoder):
    """An item is a tuple of words. A piece is a window (token, 2): each token's id, and 1 where it begins a word."""

    @override
    def get_fine_tuning_config(self, item_count: int, mean_length: float) -> FineTuningConfig:
        """Return the default hyperparameters. `mean_length` and the batch size count words, which are table rows."""
        word_count = max(1, round(item_count * mean_length))
        epochs = int(np.clip(round(TARGET_WORD_COUNT / word_count), MIN_EPOCHS, MAX_EPOCHS))
        batch_size = min(MAX_STEP_WORDS, math.ceil(word_count / MIN_EPOCH_STEPS))
        learning_rate = LEARNING_RATE * self._compute_width_factor()
        return FineTuningConfig(learning_rate, batch_size, epochs, self._compute_layer_decay())

    @override
    def preprocess(self, items: Sequence[Sequence[str]]) -> list[list[Tensor]]:
        # Any text shows which special tokens the tokenizer puts before and after it.
        probe = self.tokenizer(PROBE_TEXT, return_special_tokens_mask=True)
        start, end = find_content_span(probe["special_tokens_mask"])
        prefix = [(token_id, False) for token_id in probe["input_ids"][:start]]
        suffix = [(token_id, False) for token_id in probe["input_ids"][end:]]
        tokens_by_word = self._tokenize_words(list(dict.fromkeys(word for item in items for word in item)))
        capacity = self.window_tokens - len(prefix) - len(suffix)
        return [
            [
                torch.tensor([*prefix, *window, *suffix], dtype=torch.int32)
                for window in _iter_windows(item, tokens_by_word, capacity)
            ]
            for item in items
        ]

    @override
    def forward_frozen(self, pieces: Tensor, mask: Tensor, frozen_count: int) -> tuple[Tensor, Tensor]:
        token_ids = pieces[..., 0] if pieces.ndim == 3 else pieces
        return super().forward_frozen(token_ids, mask, frozen_count)

    @override
    def forward_tuned(self, states: Tensor, mask: Tensor, frozen_count: int) -> Tensor:
        """Return (piece, token, feature): the mean over the upper blocks, since the last has little syntax."""
        outputs: list[Tensor] = []

        def record_output(module: nn.Module, inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
            outputs.append(output if isinstance(output, Tensor) else output[0])

        with ExitStack() as hooks:
            for block in self.blocks[max(frozen_count, len(self.blocks) // 2) :]:
                hooks.enter_context(block.register_forward_hook(record_output))
            self._compute_token_states(states, mask, frozen_count)
        return torch.stack([torch.layer_norm(output.float(), output.shape[2:]) for output in outputs]).mean(0)

    @override
    def describe_pieces(self) -> str:
        return (
            f'Give token ids from the tokenizer of "{self.checkpoint.source.model}", for each word alone after a '
            "space. Join each unit's in order, between its special tokens, in windows of at most "
            f"{self.window_tokens}."
        )

    def _tokenize_words(self, words: list[str]) -> dict[str, list[Token]]:
        """Tokenize each of `words` alone, after a space. Every word gets at least one token."""
        encoded = self.tokenizer([f" {word}" for word in words], add_special_tokens=False, verbose=False)
        tokens_by_word = {}
        for word, token_ids in zip(words, encoded["input_ids"], strict=True):
            token_ids = token_ids[:MAX_WORD_TOKENS] or [self.tokenizer.unk_token_id or 0]
            tokens_by_word[word] = [(token_id, index == 0) for index, token_id in enumerate(token_ids)]
        return tokens_by_word


def _iter_windows(words: Sequence[str], tokens_by_word: dict[str, list[Token]], capacity: int) -> Iterator[list[Token]]:
    """Split the tokens of `words` between words, into windows of about equal length and at most `capacity`."""
    token_count = sum(len(tokens_by_word[word]) for word in words)
    window_count = math.ceil(token_count / capacity)
    target_length = token_count / window_count
    window: list[Token] = []
    for word in words:
        tokens = tokens_by_word[word]
        if window and (len(window) >= target_length or len(window) + len(tokens) > capacity):
            yield window
            window = []
        window += tokens[:capacity]
    yield window


def compute_word_vectors(
    runner: EncoderRunner, texts: Sequence[tuple[str, ...]], frozen_count: int, weights: Weights, device: torch.device
) -> Tensor:
    """Return (word, feature) for `texts` end to end: the state of each word's first token."""
    word_vectors: dict[PieceKey, Tensor] = {}
    with runner.use_device(device), runner.autocast():
        pieces_by_text = runner.preprocess(texts)
        pieces = {(text, index): piece for text, parts in pieces_by_text.items() for index, piece in enumerate(parts)}
        for batch in _iter_batches({key: len(piece) for key, piece in pieces.items()}):
            is_word_start = nn.utils.rnn.pad_sequence([pieces[key][:, 1] for key in batch], batch_first=True).bool()
            states, mask = runner.forward_frozen(batch, frozen_count)
            vectors = runner.forward_tuned(states, mask, frozen_count, weights)[is_word_start.to(device)]
            word_vectors |= zip(batch, vectors.split(is_word_start.sum(1).tolist()), strict=True)
    return torch.cat([word_vectors[text, index] for text in texts for index in range(len(pieces_by_text[text]))])


def _iter_batches(lengths: dict[PieceKey, int]) -> Iterator[list[PieceKey]]:
    """Group the pieces with these `lengths` into batches of similar length, longest first."""
    pending = sorted(lengths, key=lengths.__getitem__)
    while pending:
        batch = [pending.pop()]
        max_length = lengths[batch[0]]
        min_length = MIN_LENGTH_RATIO * max_length
        while pending and len(batch) * max_length < MAX_BATCH_TOKENS and lengths[pending[-1]] >= min_length:
            batch.append(pending.pop())
        yield batch
