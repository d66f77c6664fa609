"""A pretrained encoder that reads each unit's words as one text."""

from dataclasses import dataclass
from typing import ClassVar, Literal, override

import torch

from taskgraph.encoders.padding import PaddedItems
from taskgraph.models.layers import NetInputs, TrainingStep, Weights, apply_dropout
from taskgraph.models.learners.base_learner import LearnerOutputs, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.learners.pretrained import SCALING_WEIGHTS, FineTunedLearner, get_member_weights
from taskgraph.models.weight_specs import Arrays, InputWidths, Keys, WeightSpec
from taskgraph.schema import saved_as

DROPOUT = 0.15


@add_learner
@saved_as(
    "TunedWords",
    reference="reference",
    cut="frozen_block_count",
    width="width",
    recipe="config",
    kind="kind",
    frozen="is_frozen",
)
@dataclass(frozen=True)
class FineTunedWordsLearner(FineTunedLearner):
    """Gives each word the encoder's state at the word's first token, without standardization."""

    is_frozen: bool = False
    kind: Literal["tuned_words"] = "tuned_words"  # type: ignore[assignment]
    needs_sequences: ClassVar = True

    @property
    @override
    def hidden(self) -> int:
        return self.width

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        if self.is_frozen:
            return {}
        specs = super().declare_weights(input_widths, output_count)
        return {name: spec for name, spec in specs.items() if name not in SCALING_WEIGHTS}

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        return {} if self.is_frozen else self._get_pretrained_weights()

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        from taskgraph.encoders.words_encoder import compute_word_vectors  # deferred, since it imports transformers

        assert inputs.segments
        if isinstance(inputs.items, PaddedItems):
            tokens, first_token_indices = inputs.items  # padded with -1; indices into the flattened tokens
            states = self._encode_padded(weights, tokens.clamp(min=0), tokens >= 0, len(get_keys(0, 1)))
            return states.flatten(1, 2).index_select(1, first_token_indices).mT, None
        buckets = inputs.segments.sequences
        texts = [tuple(inputs.items[rows[rows >= 0]]) for bucket in buckets for rows in bucket.numpy(force=True)]
        device = inputs.segments.segment_ids.device
        member_weights = get_member_weights(weights, 0)
        vectors = compute_word_vectors(self.runner, texts, self.frozen_block_count, member_weights, device)
        row_order = torch.cat([bucket[bucket >= 0] for bucket in buckets]).argsort()
        return apply_dropout(vectors.index_select(0, row_order).T[None], DROPOUT, get_keys(0, self.width), step), None
