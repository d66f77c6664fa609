"""The learner for `net = linear` and `net = mlp(...)`."""

from dataclasses import dataclass
from typing import ClassVar, Literal, override

import numpy as np

from taskgraph.acceleration.narrow_layer import MAX_NEURONS
from taskgraph.graph.options.node_options import Linear, Mlp
from taskgraph.models.layers import (
    ACTIVATIONS,
    NetInputs,
    TrainingStep,
    Weights,
    apply_affine,
    apply_batch_norm,
    apply_dropout,
    apply_input_layer,
)
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs, NodeContext, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.weight_specs import (
    DENSE_GAIN,
    DENSE_STEP,
    SMALL_INIT_GAIN,
    Arrays,
    InputWidths,
    Keys,
    WeightSpec,
    declare_input_layer,
)
from taskgraph.schema import saved_as

DYING_RELU_WIDTH = 16  # neurons; up to this width, a randomly initialized layer of ReLUs often dies


@add_learner
@saved_as(
    "Perceptron",
    widths="widths",
    activation="activation",
    dropout="dropout",
    batchnorm="batchnorm",
    gains="has_feature_gains",
    kind="kind",
)
@dataclass(frozen=True)
class PerceptronLearner(Learner):
    """A multilayer perceptron, or a linear model. The output layer starts near zero, so a task starts at its prior."""

    widths: tuple[int, ...] = ()
    activation: str = "relu"
    dropout: float = 0
    batchnorm: bool = False
    has_feature_gains: bool = False  # each dense feature has a fixed factor, which slows the learning of weak ones
    kind: Literal["perceptron"] = "perceptron"
    option_types: ClassVar = (Linear, Mlp)

    @override
    @classmethod
    def from_options(cls, options: Linear | Mlp, context: NodeContext) -> Learner:
        has_explicit_optimizer = any(stage.options.optimizer for stage in context.plan.stages)
        return cls(**dict(options), has_feature_gains=bool(context.input_blocks) and not has_explicit_optimizer)

    @property
    @override
    def hidden(self) -> int:
        return self.widths[-1] if self.widths else 0

    @property
    @override
    def is_narrow(self) -> bool:
        return any(width <= MAX_NEURONS for width in self.widths)

    @property
    @override
    def adds_prior(self) -> bool:
        return bool(self.widths)

    @property
    @override
    def mixes_rows(self) -> bool:
        return self.batchnorm

    @property
    @override
    def uses_labels(self) -> bool:
        return self.has_feature_gains

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        specs = {}
        if self.has_feature_gains and input_widths.dense:
            specs["dense_gain"] = WeightSpec((1, input_widths.dense), is_trainable=False)
        # Terms are learned fast. Dense features need similar steps, or training stops before they are learned.
        dense_step = DENSE_STEP._replace(decay=0) if self.has_feature_gains and input_widths.terms else None
        fan_in = max(sum(input_widths), 1)
        if not self.widths:
            init_scale = SMALL_INIT_GAIN / fan_in**0.5
            return specs | declare_input_layer("out", input_widths, output_count, init_scale, dense_step)
        for layer_index, width in enumerate(self.widths):
            name = f"layer{layer_index}"
            init_scale = fan_in**-0.5
            # A narrow stack starts with every neuron active, close to the identity.
            may_die = self.activation == "relu" and width <= DYING_RELU_WIDTH and not self.batchnorm
            if layer_index == 0:
                specs |= declare_input_layer(name, input_widths, width, init_scale, dense_step)
            elif may_die and fan_in <= DYING_RELU_WIDTH:
                specs[f"{name}_weight"] = WeightSpec((width, fan_in), init_scale / 4, init_diagonal=1)
            else:
                specs[f"{name}_weight"] = WeightSpec((width, fan_in), init_scale * 3**0.5)
            if self.batchnorm:
                specs |= _declare_batch_norm(name, width)
            else:
                active_bias = 0.1 if layer_index else 1
                specs[f"{name}_bias"] = WeightSpec((width, 1), init_value=active_bias if may_die else 0)
            fan_in = width
        if output_count:
            specs["out_weight"] = WeightSpec((output_count, self.hidden), SMALL_INIT_GAIN / self.hidden**0.5)
        return specs

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        if "dense_gain" not in initial_weights:
            return {}
        gains = data.compute_relevance()
        scale = DENSE_GAIN / max(float(np.linalg.norm(gains)), 1) if data.features.terms.shape[1] else 1
        return {"dense_gain": (gains * scale)[None].astype(np.float32)}

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        if not self.widths:
            return None, apply_input_layer(weights, "out", inputs)
        fused_activation = None if self.batchnorm else self.activation
        hidden = apply_input_layer(weights, "layer0", inputs, fused_activation)
        for layer_index, width in enumerate(self.widths):
            name = f"layer{layer_index}"
            if layer_index:
                hidden = apply_affine(weights.get(f"{name}_bias"), weights[f"{name}_weight"], hidden, fused_activation)
            if self.batchnorm:
                hidden = ACTIVATIONS[self.activation](apply_batch_norm(weights, name, hidden, step))
            if self.dropout:
                hidden = apply_dropout(hidden, self.dropout, get_keys(layer_index, width), step)
        if "out_weight" not in weights:
            return hidden, None
        return hidden, apply_affine(weights["prior"], weights["out_weight"], hidden)


def _declare_batch_norm(name: str, width: int) -> dict[str, WeightSpec]:
    return {
        f"{name}_gain": WeightSpec((width, 1), init_value=1),
        f"{name}_shift": WeightSpec((width, 1)),
        f"{name}_mean": WeightSpec((width, 1), is_trainable=False),
        f"{name}_variance": WeightSpec((width, 1), init_value=1, is_trainable=False),
    }
