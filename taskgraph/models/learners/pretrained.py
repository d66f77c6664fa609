"""A pretrained encoder whose top blocks are fine-tuned. Only those are saved; the rest is loaded by reference."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np
import torch
from torch import Tensor, nn

from taskgraph.encoders.base_encoder import FineTuningConfig
from taskgraph.encoders.encoder_reference import EncoderReference
from taskgraph.encoders.encoder_runner import EncoderRunner, get_runner, get_training_device
from taskgraph.encoders.padding import PaddedItems
from taskgraph.models.layers import NetInputs, TrainingStep, Weights
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.weight_specs import Arrays, InputWidths, Keys, WeightSpec
from taskgraph.schema import saved_as

SAMPLE_ITEMS = 256  # items from which the standardization is fitted
VECTOR_NORM = 8  # of a row's standardized vector, before training
SCALING_WEIGHTS = ("center", "gain")


@add_learner
@saved_as("Tuned", reference="reference", cut="frozen_block_count", width="width", recipe="config", kind="kind")
@dataclass(frozen=True)
class FineTunedLearner(Learner):
    """Gives a row's vector, standardized by statistics from before training, and a flag for a blank row."""

    reference: EncoderReference
    frozen_block_count: int
    width: int  # of the encoder's vector
    config: FineTuningConfig
    kind: Literal["tuned"] = "tuned"
    stackable: ClassVar = False
    replayable: ClassVar = False

    @property
    @override
    def hidden(self) -> int:
        return self.width + 1

    @property
    def runner(self) -> EncoderRunner:
        """The loaded encoder, which all learners with this `reference` share."""
        return get_runner(self.reference)

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        specs = {name: WeightSpec((self.width,), is_trainable=False) for name in SCALING_WEIGHTS}
        top_index = len(self.runner.encoder.blocks) - 1
        for block_index, name, tensor in self.runner.iter_pretrained_weights(self.frozen_block_count):
            specs[name] = WeightSpec(
                tuple(tensor.shape),
                is_trainable=isinstance(tensor, nn.Parameter),
                learning_rate=self.config.learning_rate * self.config.layer_decay ** (top_index - block_index),
            )
        return specs

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        """Return the pretrained weights and a standardization of the vectors.

        Encoders differ in scale, and most put all vectors close to one direction. The next net must see neither.
        """
        assert data.features.items is not None
        fitted = self._get_pretrained_weights()
        items = [item for item in data.features.items[data.train] if item is not None]
        sample = list(dict.fromkeys(items[:: len(items) // SAMPLE_ITEMS + 1]))
        if len(sample) < 2:
            return fitted
        vectors = self.runner.evaluate(sample, self.frozen_block_count, {}, get_training_device()).cpu().numpy()
        variances = (vectors.var(0) + vectors.var(0).mean()) / 2 + 1e-12
        return fitted | {"center": vectors.mean(0), "gain": VECTOR_NORM / np.sqrt(variances * self.width)}

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        # Cloned, since running statistics are written to the same storage before the backward pass.
        center, gain = (weights[name][:, None].clone() for name in SCALING_WEIGHTS)
        if isinstance(inputs.items, PaddedItems):
            vectors, is_blank = inputs.items.compute_vectors(
                lambda pieces, mask: self._encode_padded(weights, pieces, mask, len(gain))
            )
        else:
            seed = None if step is None else step.derive_seed(get_keys(0, 1)[0, 0])
            vectors, is_blank = self._encode_items(weights, inputs.items, seed)
        features = torch.where(is_blank, 0, (vectors - center) * gain)
        return torch.cat([features, is_blank.to(features.dtype).expand(len(features), -1, 1)], 2).mT, None

    def _get_pretrained_weights(self) -> Arrays:
        pretrained_weights = self.runner.iter_pretrained_weights(self.frozen_block_count)
        return {name: tensor.numpy(force=True) for _, name, tensor in pretrained_weights}

    def _encode_items(self, weights: Weights, items: Any, seed: int | None) -> tuple[Tensor, Tensor]:
        """Return the vectors of `items` and a mask of blank ones. `seed` is None outside training.

        Each distinct item is encoded once, so the rows that pad a batch cost nothing.
        """
        member_weights = get_member_weights(weights, 0)
        device = weights["gain"].device
        distinct_items = list(dict.fromkeys(item for item in items if item is not None))
        parts = [torch.zeros(1, self.width, device=device)]  # index 0 is for blank items
        if distinct_items and seed is None:
            parts.append(self.runner.evaluate(distinct_items, self.frozen_block_count, member_weights, device))
        elif distinct_items and seed is not None:
            buffers = {name: tensor.clone() for name, tensor in member_weights.items() if not tensor.requires_grad}
            step_weights = member_weights | buffers
            parts.append(self.runner.train_step(distinct_items, self.frozen_block_count, step_weights, device, seed))
            for name, buffer in buffers.items():
                weights[name][0].copy_(buffer)
        item_indices = {item: index for index, item in enumerate(distinct_items, 1)}
        indices = torch.tensor([item_indices.get(item, 0) for item in items], device=device)
        return torch.cat(parts).index_select(0, indices), indices[:, None] == 0

    def _encode_padded(self, weights: Weights, pieces: Tensor, mask: Tensor, member_count: int) -> Tensor:
        """Return the encodings of `pieces` under `mask`, stacked by member. The frozen blocks run only once."""
        with self.runner.use_device(pieces.device):
            frozen_states = self.runner.encoder.forward_frozen(pieces, mask, self.frozen_block_count)
            encodings = [
                self.runner.forward_tuned(*frozen_states, self.frozen_block_count, get_member_weights(weights, index))
                for index in range(member_count)
            ]
            return torch.stack(encodings)


def get_member_weights(weights: Weights, member_index: int) -> dict[str, Tensor]:
    """Return the encoder's `weights` of one member, in float32."""
    # `squeeze` passes a gradient back unchanged, whereas indexing would copy it.
    return {
        name: (tensor.squeeze(0) if len(tensor) == 1 else tensor[member_index]).float()
        for name, tensor in weights.items()
        if name not in SCALING_WEIGHTS
    }
