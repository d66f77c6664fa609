"""A net for tables, which `auto` blends with a goal's own net. It also reads numbers through periodic embeddings.

Their frequencies are learned, so it can follow a sharp or oscillating effect, as in Gorishniy et al. (2022). Long tails
are first compressed by asinh, so that a few large values neither crowd the rest together nor decide a prediction.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from taskgraph.models.heads import Head
from taskgraph.models.layers import NetInputs, TrainingStep, Weights, apply_affine, apply_dropout, apply_input_layer
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.learners.log_link import (
    TWEEDIE_POWER,
    apply_inverse_link,
    declare_link_weights,
    fit_link,
    supports_log_link,
)
from taskgraph.models.weight_specs import SMALL_INIT_GAIN, TERMS_STEP, Arrays, InputWidths, Keys, WeightSpec
from taskgraph.schema import saved_as

FREQUENCY_COUNT = 6  # for each embedded feature
MAX_INITIAL_FREQUENCY = 2  # in radians per standard deviation
EMBEDDING_GAIN = 9  # multiplies the periodic embeddings, after dividing by the square root of their number
SCALE_GAIN = 3  # each feature's scale learns faster than its weights, which makes it a soft feature selection
DROPOUT = 0.1
SAMPLE_ROWS = 3000  # rows from which the asinh transform is fitted
LINEAR_RANGE = 2  # median absolute deviations from the median, within which the transform is nearly linear


@add_learner
@saved_as("Periodic", head="head", hidden="hidden", columns="periodic_feature_count", kind="kind")
@dataclass(frozen=True)
class PeriodicLearner(Learner):
    """Two hidden layers over dense features, terms, and periodic embeddings of the most relevant numeric features."""

    head: Head
    hidden: int
    periodic_feature_count: int
    kind: Literal["periodic"] = "periodic"
    has_scaled_weights: ClassVar = True
    needs_strong_decay: ClassVar = True

    @property
    @override
    def uses_labels(self) -> bool:
        return True

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        width = self.hidden
        specs = {
            "layer0_bias": WeightSpec((width, 1), 0.1),
            "layer1_weight": WeightSpec((width, width), (3 / width) ** 0.5),
            "layer1_bias": WeightSpec((width, 1)),
            "out_weight": WeightSpec((output_count, width), SMALL_INIT_GAIN),
        }
        if input_widths.terms:
            specs["layer0_terms"] = WeightSpec((input_widths.terms, width), 0.05, step=TERMS_STEP)
        if input_widths.dense:
            specs["layer0_dense"] = WeightSpec((width, input_widths.dense), 0.5)
            specs["dense_gain"] = WeightSpec((1, input_widths.dense), is_trainable=False)
            specs["bend"] = WeightSpec((4, input_widths.dense, 1), is_trainable=False)  # from `_fit_asinh_transform`
            specs["scale"] = WeightSpec((1, input_widths.dense))
        if input_widths.dense and self.periodic_feature_count:
            specs["columns"] = WeightSpec((self.periodic_feature_count,), is_trainable=False)
            specs["frequency"] = WeightSpec((self.periodic_feature_count, FREQUENCY_COUNT, 1), MAX_INITIAL_FREQUENCY)
            specs["phase"] = WeightSpec((self.periodic_feature_count, FREQUENCY_COUNT, 1), np.pi)
            specs["layer0_waves"] = WeightSpec((width, self.periodic_feature_count * FREQUENCY_COUNT), 0.5)
        return specs | declare_link_weights(self.head)

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        fitted = fit_link(data.guide_targets[0][0], data.train) if supports_log_link(self.head) else {}
        if "dense_gain" not in initial_weights:
            return fitted
        sample = data.features.dense[data.train[:: len(data.train) // SAMPLE_ROWS + 1]]
        is_non_binary = ((sample > sample.min(0)) & (sample < sample.max(0))).any(0)
        fitted["dense_gain"] = (np.where(is_non_binary, 1, 0.5) / np.sqrt(len(is_non_binary))).astype(np.float32)[None]
        fitted["bend"] = _fit_asinh_transform(sample)
        if "columns" in initial_weights:
            ranking = np.argsort(-data.compute_relevance(), kind="stable")
            columns = np.resize(ranking[is_non_binary[ranking]], self.periodic_feature_count)
            fitted["columns"] = columns.astype(np.float32)
        return fitted

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        hidden = self._apply_first_layer(weights, inputs)
        hidden = apply_dropout(silu(hidden), DROPOUT, get_keys(0, self.hidden), step)
        hidden = silu(apply_affine(weights["layer1_bias"], weights["layer1_weight"], hidden))
        scores = apply_affine(None, weights["out_weight"], hidden)
        if not supports_log_link(self.head):
            return hidden, scores
        log_ratios = scores.detach() * weights["spread"]
        values = apply_inverse_link(weights, log_ratios)
        if step:  # this term is zero, and turns the gradient of the task's squared error into that of Tweedie's loss
            values = values + (scores - scores.detach()) * (log_ratios.clamp(-8, 8) * (1 - TWEEDIE_POWER)).exp()
        return hidden, torch.where(weights["spread"] > 0, values, scores)

    def _apply_first_layer(self, weights: Weights, inputs: NetInputs) -> Tensor:
        """Return the first layer's pre-activations for `inputs`."""
        if inputs.dense is None:
            return apply_input_layer(weights, "layer0", inputs)
        stride = len(weights["bend"]) // len(inputs.dense)  # siblings that share their features share the transform
        inner_shift, inner_gain, outer_shift, outer_gain = weights["bend"][::stride].unbind(1)
        dense = _compute_asinh((inputs.dense.contiguous() * inner_gain).add_(inner_shift))
        dense = (dense * outer_gain).add_(outer_shift)
        scale = 1 + SCALE_GAIN * weights["scale"]
        scaled_weights = {**weights, "dense_gain": weights["dense_gain"] * scale}
        hidden = apply_input_layer(scaled_weights, "layer0", inputs._replace(dense=dense))
        return self._add_embeddings(hidden, weights, dense, scale) if self.periodic_feature_count else hidden

    def _add_embeddings(self, hidden: Tensor, weights: Weights, dense: Tensor, scale: Tensor) -> Tensor:
        """Add to `hidden` a linear map of the periodic embeddings of `dense`, each times its feature's `scale`."""
        net_count = len(scale)
        columns = weights["columns"].long()
        input_indices = torch.arange(net_count, device=dense.device)[:, None] // (net_count // len(dense))
        selected = dense.flatten(0, 1).index_select(0, (columns + input_indices * dense.shape[1]).flatten())
        # Not `addcmul`, which is not vectorized when two of its operands are broadcast.
        angles = selected.view(net_count, self.periodic_feature_count, 1, -1) * weights["frequency"]
        embeddings = angles.add_(weights["phase"]).sin()
        selected_scale = scale.gather(2, columns[:, None])[..., None]
        weight = (weights["layer0_waves"].unflatten(2, (-1, FREQUENCY_COUNT)) * selected_scale).flatten(2)
        gain = EMBEDDING_GAIN / (self.periodic_feature_count * FREQUENCY_COUNT) ** 0.5
        return torch.baddbmm(hidden, weight, embeddings.flatten(1, 2), alpha=gain)


def _compute_asinh(x: Tensor) -> Tensor:
    """Return asinh(`x`). Torch's is not vectorized on the CPU; this is several times faster, with no gradient at 0."""
    if x.requires_grad or not x.is_cpu or torch.compiler.is_exporting():
        return x.asinh()
    return x.square().add_(1).sqrt_().add_(x.abs()).log_().copysign_(x)


def _fit_asinh_transform(sample: np.ndarray) -> np.ndarray:
    """Return (4, feature, 1): the shift and gain before asinh, and those that then restore the scale of `sample`."""
    median = np.median(sample, 0)
    deviation = np.ma.median(np.ma.masked_equal(np.abs(sample - median), 0), 0).filled(1)
    inner_gain = 1 / (LINEAR_RANGE * deviation.clip(1e-4))
    compressed = np.arcsinh((sample - median) * inner_gain)
    outer_gain = np.where(np.ptp(sample, 0) > 0, sample.std(0) / compressed.std(0).clip(1e-6), 1)
    parameters = [-median * inner_gain, inner_gain, -compressed.mean(0) * outer_gain, outer_gain]
    return np.stack(parameters)[..., None].astype(np.float32)
