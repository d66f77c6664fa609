"""The last net of a task that has several models: a weighted sum of their scores, relative to the prior.

The weights need not sum to 1, so they also correct a model that is overconfident or underconfident.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np
import torch

from taskgraph.models.heads import Head
from taskgraph.models.layers import NetInputs, TrainingStep, Weights
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.weight_specs import Arrays, InputWidths, Keys, WeightSpec
from taskgraph.schema import saved_as

WEIGHT_PRIOR_STD = 0.3  # of a Gaussian prior around each default weight, so that few validation rows move it little
MIN_PRIMARY_WEIGHT = 0.1  # of the first feed, which is the task's own net
MAX_WEIGHT = 2
MAX_VALIDATION_ROWS = 20_000
MAX_ITERATIONS = 30


@add_learner
@saved_as("Blend", head="head", usual="default_weights", kind="kind")
@dataclass(frozen=True)
class BlendLearner(Learner):
    """Weighs the scores of its feeds, with weights that are chosen on the validation rows."""

    head: Head
    default_weights: tuple[float, ...]  # of each feed, in the absence of evidence from the validation rows
    kind: Literal["blend"] = "blend"
    differentiable: ClassVar = False
    is_blend: ClassVar = True

    @property
    @override
    def hidden(self) -> int:
        return 0

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        return {"shares": WeightSpec((len(self.default_weights), 1, 1), is_trainable=False)}

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        """Return the feeds' weights, and the prior scaled by what those leave of 1."""
        (targets,), peer_targets = data.guide_targets
        # Only the first feed has learned from other tasks' labels, so it weighs more if those are more frequent.
        label_counts = [task_targets.is_present[data.train].sum() for task_targets in (targets, *peer_targets)]
        default_weights = np.array(self.default_weights) * max(1, label_counts[0]) / max(1, *label_counts)
        default_weights[0] = 1 - default_weights[1:].sum()
        weights = self._optimize_weights(default_weights, initial_weights["prior"], data).astype(np.float32)
        return {"shares": weights[:, None, None], "prior": initial_weights["prior"] * (1 - weights.sum())}

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        assert inputs.feeds is not None
        return None, (inputs.feeds.unflatten(1, (-1, self.head.width)) * weights["shares"]).sum(1)

    def _optimize_weights(
        self, default_weights: np.ndarray, prior_scores: np.ndarray, data: TrainingData
    ) -> np.ndarray:
        """Return the maximum a posteriori weights on the validation rows, with a prior around `default_weights`."""
        from scipy.optimize import minimize  # deferred, since prediction does not need it

        assert data.feed_values is not None
        (targets,) = data.guide_targets[0]
        rows = data.rng.permutation(data.validation[targets.is_present[data.validation]])[:MAX_VALIDATION_ROWS]
        prior, scores, labels, sample_weights = (
            torch.from_numpy(np.ascontiguousarray(array.T, float))
            for array in (prior_scores.T, data.feed_values[rows], targets.values[rows], targets.weights[rows])
        )
        scores = scores.unflatten(0, (len(default_weights), -1)) - prior
        sample_weights = sample_weights * len(rows) / sample_weights.sum()

        def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            """Return the summed loss at `weights`, and each row's gradient as (feed, row)."""
            with torch.enable_grad():
                outputs = (torch.tensordot(torch.from_numpy(weights), scores, 1) + prior).requires_grad_()
                loss = (self.head.compute_row_losses(outputs[None], labels[None]) * sample_weights).sum()
                return loss.item(), (torch.autograd.grad(loss, outputs)[0] * scores).sum(1).numpy()

        default_loss, default_gradients = compute_loss(default_weights)
        if not (np.isfinite(default_loss) and default_loss > 0):
            return default_weights
        # Dividing by this makes the loss a negative log-likelihood: for values, that of a Gaussian.
        dispersion = 1 if self.head.class_count else 2 * default_loss / len(rows)
        loss_scale = _compute_design_effect(default_gradients, data.groups[rows]) * dispersion

        def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradients = compute_loss(weights)
            z_scores = (weights - default_weights) / WEIGHT_PRIOR_STD
            objective = loss / loss_scale + z_scores @ z_scores / 2
            return objective, gradients.sum(1) / loss_scale + z_scores / WEIGHT_PRIOR_STD

        bounds = [(MIN_PRIMARY_WEIGHT, MAX_WEIGHT)] + [(0, MAX_WEIGHT)] * (len(default_weights) - 1)
        options: Any = {"maxiter": MAX_ITERATIONS}
        return minimize(compute_objective, default_weights, jac=True, bounds=bounds, options=options).x


def _compute_design_effect(gradients: np.ndarray, groups: np.ndarray) -> float:
    """Return how many rows are worth one independent row, from their `gradients` clustered by `groups`."""
    group_ids = np.unique(groups, return_inverse=True)[1]
    clustered_variance = sum(np.square(np.bincount(group_ids, feed_gradients)).sum() for feed_gradients in gradients)
    return max(1.0, clustered_variance / max(np.square(gradients).sum(), 1e-30))
