"""A linear model with an L2 penalty, fitted to convergence. It is a partner in a blend where labels are few.

It reads a fine-tuned encoder's vector, since a scarce label is in few of an encoder's steps, or inputs that are pooled
over units.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, override

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from taskgraph.data.targets import Targets
from taskgraph.models.heads import Head
from taskgraph.models.layers import NetInputs, TrainingStep, Weights, apply_affine, apply_input_layer
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.weight_specs import Arrays, InputWidths, Keys, WeightSpec
from taskgraph.schema import saved_as

PENALTIES = 30 / 3 ** np.arange(8)  # on squared weights, for features whose variances sum to 1
MAX_ITERATIONS = 50  # of L-BFGS, for each penalty
MIN_SCALING_WIDTH = 10  # fewer dense features are scaled as if there were this many


class _Split(NamedTuple):
    features: Any  # (row, feature), dense or sparse
    labels: Tensor  # (label column, row)
    sample_weights: Tensor


@add_learner
@saved_as("Probe", head="head", kind="kind")
@dataclass(frozen=True)
class LinearProbeLearner(Learner):
    """A penalized linear model of either its feeds or its inputs."""

    head: Head
    kind: Literal["probe"] = "probe"
    differentiable: ClassVar = False

    @property
    @override
    def hidden(self) -> int:
        return 0

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        shapes = {
            "weight": (output_count, input_widths.feeds),
            "center": (input_widths.feeds, 1),
            "out_dense": (output_count, input_widths.dense),
            "out_terms": (input_widths.terms, output_count),
        }
        return {name: WeightSpec(shape, is_trainable=False) for name, shape in shapes.items() if min(shape)}

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        assert data.feed_values is not None
        (targets,) = data.guide_targets[0]
        train, validation = (rows[targets.is_present[rows]] for rows in (data.train, data.validation))
        if len(train) < 2:
            return {}
        rows = np.concatenate([train, validation])
        prior = initial_weights["prior"]
        if "weight" in initial_weights:
            features = data.feed_values[rows]
            scale = np.sqrt(features[: len(train)].var(0).sum()) or 1
            weight, center = self._fit_penalty_path(features / scale, targets, rows, len(train), prior)
            fitted = {"weight": weight.T / scale, "center": center[:, None] * scale}
        else:
            dense_width = data.features.dense.shape[1]
            gain = max(dense_width, MIN_SCALING_WIDTH) ** -0.5  # together, they weigh about as much as one text
            features = data.features.dense[rows] * gain
            if data.features.terms.shape[1]:
                features = sparse.hstack([sparse.csr_array(features), data.features.terms[rows]], "csr")
            weight, center = self._fit_penalty_path(features, targets, rows, len(train), prior)
            fitted = {
                "out_dense": weight[:dense_width].T * gain,
                "out_terms": weight[dense_width:],
                "prior": prior - (center @ weight)[:, None],
            }
        return {name: array.astype(np.float32) for name, array in fitted.items() if name in initial_weights}

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        if inputs.feeds is None:
            return None, apply_input_layer(weights, "out", inputs)
        return None, apply_affine(-weights["weight"] @ weights["center"], weights["weight"], inputs.feeds)

    def _fit_penalty_path(
        self, features: Any, targets: Targets, rows: np.ndarray, train_count: int, prior: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight, (feature, output), and the feature means, from the first `train_count` of `rows`.

        `features` has a row for each of `rows`. The penalty decreases while the loss on the other rows improves.
        """
        from scipy.optimize import minimize  # deferred, since prediction does not need it

        features = features.astype(float)
        center = features[:train_count].mean(0)

        def build_split(part: slice) -> _Split:
            labels, sample_weights = (
                torch.from_numpy(np.ascontiguousarray(array[rows[part]].T, float))
                for array in (targets.values, targets.weights)
            )
            return _Split(features[part], labels, sample_weights)

        def compute_objective(flat_weight: np.ndarray, split: _Split, penalty: float) -> tuple[float, np.ndarray]:
            weight = flat_weight.reshape(len(center), -1)
            with torch.enable_grad():
                scores = (split.features @ weight - center @ weight).T + prior
                outputs = torch.tensor(scores).contiguous().requires_grad_()
                loss = (self.head.compute_row_losses(outputs[None], split.labels[None]) * split.sample_weights).sum()
                score_gradients = torch.autograd.grad(loss, outputs)[0].numpy().T
            gradient = split.features.T @ score_gradients - np.outer(center, score_gradients.sum(0)) + penalty * weight
            return loss.item() + penalty * flat_weight @ flat_weight / 2, gradient.ravel()

        train = build_split(slice(train_count))
        validation = build_split(slice(train_count, None))
        best_weight = np.zeros(len(center) * len(prior))
        for penalty in PENALTIES:
            options: Any = {"maxiter": MAX_ITERATIONS}
            weight = minimize(compute_objective, best_weight, (train, penalty), "L-BFGS-B", jac=True, options=options).x
            if not compute_objective(weight, validation, 0)[0] < compute_objective(best_weight, validation, 0)[0]:
                break
            best_weight = weight
        return best_weight.reshape(len(center), -1), center
