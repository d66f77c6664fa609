"""The tunable encoder of text."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from taskgraph.encoders.base_encoder import FineTuningConfig, TunableEncoder
from taskgraph.encoders.model_checkpoint import ModelCheckpoint
from taskgraph.encoders.model_loading import check_missing_weights, load_model, load_tokenizer
from taskgraph.schema import Settings

WINDOW_TOKENS = 256  # attention's cost grows with the square of this
PROBE_TEXT = "A few words, to see how the model passes them on."
LEARNING_RATE = 2e-4  # for a full batch, and a model no wider than `REFERENCE_WIDTH`
REFERENCE_WIDTH = 384  # wider models need lower learning rates
TOTAL_LAYER_DECAY = 0.5  # the bottom block's learning rate, as a fraction of the top one's
TARGET_STEP_TOKENS = 1024  # in one batch
TARGET_EPOCH_STEPS = 64  # a small table gets smaller batches
MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 32
TARGET_STEP_COUNT = 200  # over all epochs, within the bounds below
MIN_EPOCHS = 2
MAX_EPOCHS = 8
MIN_TUNING_ROWS = 200  # with fewer labeled rows, no block trains
MAX_CPU_WORK = 1e13  # trained weights times the tokens of an epoch: some minutes on a laptop


class _BlockReached(Exception):
    """Ends a forward pass at the block whose input is needed. Its argument is that input."""


class TextEncoder(TunableEncoder):
    """A transformer of text. A piece is a window of token ids, and its vector is the mean of the last layer."""

    input_name = "tokens"
    uses_training_mode = False  # on the CPU, dropout masks take a quarter of a step

    def __init__(self, checkpoint: ModelCheckpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        model, missing_weights = load_model(checkpoint)
        if model.main_input_name != "input_ids" or hasattr(model, "vision_model"):
            hint = 'choose a model of text alone, such as "sentence-transformers/all-MiniLM-L6-v2"'
            raise checkpoint.make_error("does not read text, which the column holds", hint)
        self.model = (model.get_encoder() if model.config.is_encoder_decoder else model).eval()
        self.model.config.use_cache = False
        self.tokenizer = load_tokenizer(checkpoint)
        position_count = getattr(self.model.config, "max_position_embeddings", 0) - 2  # RoBERTa skips the first two
        limits = WINDOW_TOKENS, self.tokenizer.model_max_length, position_count
        self.window_tokens: int = min(limit for limit in limits if limit > 0)
        self._blocks_parent, self._blocks_attribute = self._find_block_list()

        token_ids = TextEncoder.preprocess(self, [PROBE_TEXT])[0][0].long()[None]
        mask = torch.ones_like(token_ids, dtype=torch.bool)
        check_missing_weights(checkpoint, missing_weights, lambda: self._run_model(token_ids, mask))
        self._is_splittable = True  # so that `forward_frozen` tries to split the model in `_test_splitting`
        self._is_splittable = self._test_splitting(token_ids, mask)

    @property
    @override
    def blocks(self) -> Sequence[nn.Module]:
        """The transformer blocks.

        The word embeddings never train: most words have too few rows, and their optimizer would take most of the time.
        """
        return list(getattr(self.model.get_submodule(self._blocks_parent), self._blocks_attribute))

    @override
    def choose_tuned_block_count(self, item_count: int, mean_length: float, on_gpu: bool) -> int:
        if item_count < MIN_TUNING_ROWS:
            return 0
        if on_gpu:
            return len(self.blocks)
        block_work = item_count * mean_length * sum(parameter.numel() for parameter in self.blocks[-1].parameters())
        return min(len(self.blocks), max(2, int(MAX_CPU_WORK / block_work)))

    @override
    def get_fine_tuning_config(self, item_count: int, mean_length: float) -> FineTuningConfig:
        target_batch_size = min(TARGET_STEP_TOKENS / mean_length, item_count / TARGET_EPOCH_STEPS)
        batch_size = int(np.clip(target_batch_size, MIN_BATCH_SIZE, MAX_BATCH_SIZE))
        epochs = int(np.clip(np.ceil(TARGET_STEP_COUNT * batch_size / item_count), MIN_EPOCHS, MAX_EPOCHS))
        learning_rate = LEARNING_RATE * self._compute_width_factor() * (batch_size / MAX_BATCH_SIZE) ** 0.5
        return FineTuningConfig(learning_rate, batch_size, epochs, self._compute_layer_decay())

    @override
    def preprocess(self, items: Sequence[str]) -> list[list[Tensor]]:
        encoded = self.tokenizer(list(items), return_special_tokens_mask=True, verbose=False)
        return [
            [torch.tensor(window, dtype=torch.int32) for window in self._split_windows(tokens, special_mask)]
            for tokens, special_mask in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
        ]

    @override
    def forward_frozen(self, pieces: Tensor, mask: Tensor, frozen_count: int) -> tuple[Tensor, Tensor]:
        """Run the frozen blocks. If there are none, or the model cannot be split, return the token ids."""
        if not (frozen_count and self._is_splittable):
            return pieces, mask

        def stop_forward(_: nn.Module, arguments: tuple[Any, ...]) -> None:
            raise _BlockReached(arguments[0])

        with self.blocks[frozen_count].register_forward_pre_hook(stop_forward):
            try:
                self._run_model(pieces, mask)
            except _BlockReached as reached:
                return reached.args[0], mask
        raise AssertionError(f"the model did not call block {frozen_count}")

    @override
    def forward_tuned(self, states: Tensor, mask: Tensor, frozen_count: int) -> Tensor:
        token_states = self._compute_token_states(states, mask, frozen_count)
        return (token_states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    @override
    def describe_pieces(self) -> str:
        return (
            f'Give token ids from the tokenizer of "{self.checkpoint.source.model}", with its special tokens. Cut a '
            f"text of more than {self.window_tokens} into the fewest equal windows that fit, each with the special "
            "tokens."
        )

    def _compute_width_factor(self) -> float:
        """Return the factor that lowers the learning rate of a model that is wider than `REFERENCE_WIDTH`."""
        return min(1, REFERENCE_WIDTH / self.model.config.hidden_size) ** 1.5

    def _compute_layer_decay(self) -> float:
        """Return the ratio of adjacent blocks' learning rates that compounds to `TOTAL_LAYER_DECAY`."""
        return TOTAL_LAYER_DECAY ** (1 / max(1, len(self.blocks) - 1))

    def _compute_token_states(self, states: Tensor, mask: Tensor, frozen_count: int) -> Tensor:
        """Return the last layer (piece, token, feature) from the result of `forward_frozen`."""
        if not states.is_floating_point():  # they are still token ids
            return self._run_model(states, mask)
        with self._skip_frozen_blocks(frozen_count, states):
            return self._run_model(mask.long(), mask)  # any token ids will do

    def _run_model(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=token_ids.long(), attention_mask=mask.long()).last_hidden_state

    def _split_windows(self, tokens: list[int], special_mask: list[int]) -> list[list[int]]:
        """Split `tokens` into the fewest equal windows that fit, each with the special tokens of a whole text."""
        if len(tokens) <= self.window_tokens:
            return [tokens or [self.tokenizer.unk_token_id or 0]]
        start, end = find_content_span(special_mask)
        special_count = len(tokens) - (end - start)
        window_count = math.ceil((end - start) / (self.window_tokens - special_count))
        edges = np.linspace(start, end, window_count + 1).round().astype(int)
        return [tokens[:start] + tokens[left:right] + tokens[end:] for left, right in pairwise(edges)]

    def _find_block_list(self) -> tuple[str, str]:
        """Return the parent's name and the attribute name of the `ModuleList` with the most weights."""
        weight_counts = {
            name: sum(parameter.numel() for parameter in module.parameters())
            for name, module in self.model.named_modules()
            if isinstance(module, nn.ModuleList)
        }
        if not weight_counts:
            raise self.checkpoint.make_error("has no stack of blocks", "choose a transformer")
        parent_name, _, attribute = max(weight_counts, key=weight_counts.__getitem__).rpartition(".")
        return parent_name, attribute

    @contextmanager
    def _skip_frozen_blocks(self, frozen_count: int, states: Tensor) -> Iterator[None]:
        """Make the model start from `states` at its first trained block. It still builds the masks and positions."""
        parent = self.model.get_submodule(self._blocks_parent)
        blocks = getattr(parent, self._blocks_attribute)
        setattr(parent, self._blocks_attribute, blocks[frozen_count:])
        try:
            with blocks[frozen_count].register_forward_pre_hook(lambda _, arguments: (states, *arguments[1:])):
                yield
        finally:
            setattr(parent, self._blocks_attribute, blocks)

    @torch.no_grad()
    def _test_splitting(self, token_ids: Tensor, mask: Tensor) -> bool:
        """Return whether the model can be run in two parts.

        It cannot if upper blocks need more of lower ones than their output, as in T5, or depend on their index.
        """
        if len(set(getattr(self.model.config, "layer_types", None) or ())) > 1:
            return False
        frozen_count = len(self.blocks) - 1
        with suppress(AssertionError, AttributeError, IndexError, TypeError, ValueError, RuntimeError):
            states, states_mask = self.forward_frozen(token_ids, mask, frozen_count)
            split_vector = TextEncoder.forward_tuned(self, states, states_mask, frozen_count)
            return torch.allclose(split_vector, TextEncoder.forward_tuned(self, token_ids, mask, 0), atol=1e-5)
        return False


def find_content_span(special_mask: list[int]) -> tuple[int, int]:
    """Return the start and end of the tokens between the leading and trailing special ones of `special_mask`."""
    return special_mask.index(0), len(special_mask) - special_mask[::-1].index(0)
