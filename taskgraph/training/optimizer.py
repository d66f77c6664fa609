"""Adam, AdamW, SGD and normalized gradient steps, over a pack's flat parameters."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from taskgraph.acceleration.torch_internals import apply_adamw_step, apply_sgd_step
from taskgraph.graph.options.train_options import AdamW, Sgd
from taskgraph.models.weight_specs import NormalizedStep
from taskgraph.training.phase_settings import PhaseSettings
from taskgraph.training.sparse_layer import TermGradient

ADAM_BETA1 = 0.9  # torch's default
ADAM_EPSILON = 1e-8  # torch's default
NORM_BETA = 0.99  # decay per step of the moving average of the squared gradient norm, for normalized steps
NORM_EPSILON = 1e-24  # added to that average, so that a zero gradient gives a zero step
PRETRAINED_OPTIMIZER = AdamW(beta2=0.99, decay=0.01)  # the learning rate comes from each pretrained weight
# The fraction of a stage over which pretrained weights warm up. Meanwhile the new nets, at their full learning rate,
# learn to read the encoder.
WARMUP_FRACTION = 0.1


class _DenseGradient(NamedTuple):
    """A (replica, sibling, size) tensor with the interface of `TermGradient`."""

    values: Tensor

    def compute_squared_norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=2, keepdim=True).square_()

    def add_to(self, weights: Tensor, factors: Tensor) -> None:
        weights.addcmul_(self.values, factors)


class _ReplicaGroup(NamedTuple):
    """Adjacent replicas with the same number of steps per epoch, and their slices of the optimizer's tensors."""

    steps_per_epoch: int
    replicas: slice
    weights: list[Tensor]
    first_moments: list[Tensor]
    second_moments: list[Tensor]
    mean_squared_norms: list[Tensor]


class Optimizer:
    """Updates `tensors`, each of shape (replica, sibling, size), by one of three rules.

    A tensor with an entry in `pretrained_rates` is updated by AdamW at that learning rate. One with an entry in
    `normalized_steps` takes normalized gradient steps, unless the spec names an optimizer. All others are updated by
    `settings.optimizer`.

    Adjacent replicas with equal `steps_per_epoch` share a step count and a learning rate, so one fused call updates
    them. They are skipped once their epoch is over, so a padding step changes no state.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        normalized_steps: Sequence[NormalizedStep | None],
        steps_per_epoch: Sequence[int],
        settings: PhaseSettings,
        pretrained_rates: Sequence[float | None] = (),
    ) -> None:
        self.settings = settings
        self._pretrained_indices: dict[float, list[int]] = {}  # by learning rate
        self._pretrained_moments: dict[int, Tensor] = {}  # (1, moment, sibling, size): an encoder's pack is one replica
        for index, rate in enumerate(pretrained_rates):
            if rate:
                self._pretrained_indices.setdefault(rate, []).append(index)
                self._pretrained_moments[index] = tensors[index].new_zeros(1, 2, *tensors[index].shape[1:])
        self._normalized_steps: dict[int, NormalizedStep] = {}
        for index, rule in enumerate(normalized_steps):
            if rule and settings.weight_decay_factor:
                self._normalized_steps[index] = rule._replace(decay=rule.decay * settings.weight_decay_factor)
        special_indices = self._normalized_steps.keys() | self._pretrained_moments.keys()
        self._standard_indices = [index for index in range(len(tensors)) if index not in special_indices]

        first_moments = [torch.zeros_like(tensors[index]) for index in self._standard_indices]
        second_moments = [] if isinstance(settings.optimizer, Sgd) else list(map(torch.zeros_like, first_moments))
        mean_squared_norms = [torch.zeros_like(tensors[index][..., :1]) for index in self._normalized_steps]
        self.state = [*first_moments, *second_moments, *mean_squared_norms, *self._pretrained_moments.values()]
        self._step_count_buffer = torch.zeros((), device=tensors[0].device)
        self._warmup_epochs = WARMUP_FRACTION * max(settings.epochs, 1)

        self._groups: list[_ReplicaGroup] = []
        start = 0
        for step_count, group in groupby(steps_per_epoch):
            replicas = slice(start, start + len(list(group)))
            views = [
                [tensor[replicas] for tensor in tensor_list]
                for tensor_list in (tensors, first_moments, second_moments, mean_squared_norms)
            ]
            self._groups.append(_ReplicaGroup(step_count, replicas, *views))
            start = replicas.stop

    def step(self, gradients: Sequence[Any], epoch: int, step: int) -> None:
        """Apply `gradients` as the given `step` of `epoch`, both counted from 0.

        Each gradient is a tensor, or may be a `TermGradient` for a tensor that takes normalized steps.
        """
        for group in self._groups:
            if step >= group.steps_per_epoch:
                continue
            step_count = epoch * group.steps_per_epoch + step + 1
            schedule_factor = self.settings.get_schedule_factor(epoch + step / group.steps_per_epoch)
            warmup_factor = min(1, step_count / group.steps_per_epoch / self._warmup_epochs)
            group_gradients = gradients
            if len(self._groups) > 1:
                group_gradients = [gradient[group.replicas] for gradient in gradients]
            self._step_standard(group, group_gradients, step_count, schedule_factor)
            self._step_pretrained(group, group_gradients, step_count, schedule_factor * warmup_factor)
            self._step_normalized(group, group_gradients, step_count, schedule_factor)

    def _step_standard(
        self, group: _ReplicaGroup, all_gradients: Sequence[Tensor], step_count: int, rate_factor: float
    ) -> None:
        options = self.settings.optimizer
        weights = [group.weights[index] for index in self._standard_indices]
        gradients = [all_gradients[index] for index in self._standard_indices]
        rate = options.rate * rate_factor
        if isinstance(options, Sgd):
            apply_sgd_step(weights, gradients, group.first_moments, learning_rate=rate, momentum=options.momentum)
            return
        apply_adamw_step(
            weights,
            gradients,
            group.first_moments,
            group.second_moments,
            self._step_count_buffer.fill_(step_count),
            learning_rate=rate,
            betas=(ADAM_BETA1, options.beta2),
            epsilon=ADAM_EPSILON,
            weight_decay=options.decay if isinstance(options, AdamW) else 0.0,
        )

    def _step_pretrained(
        self, group: _ReplicaGroup, gradients: Sequence[Tensor], step_count: int, rate_factor: float
    ) -> None:
        for rate, indices in self._pretrained_indices.items():
            apply_adamw_step(
                [group.weights[index] for index in indices],
                [gradients[index] for index in indices],
                [self._pretrained_moments[index][:, 0] for index in indices],
                [self._pretrained_moments[index][:, 1] for index in indices],
                self._step_count_buffer.fill_(step_count),
                learning_rate=rate * rate_factor,
                betas=(ADAM_BETA1, PRETRAINED_OPTIMIZER.beta2),
                epsilon=ADAM_EPSILON,
                weight_decay=PRETRAINED_OPTIMIZER.decay,
            )

    def _step_normalized(
        self, group: _ReplicaGroup, gradients: Sequence[Any], step_count: int, rate_factor: float
    ) -> None:
        """Step along each net's gradient, divided by the bias-corrected root mean square of its recent norms."""
        rules = self._normalized_steps.items()
        for (index, rule), mean_squared_norm in zip(rules, group.mean_squared_norms, strict=True):
            weights = group.weights[index]
            gradient = gradients[index]
            if not isinstance(gradient, TermGradient):
                gradient = _DenseGradient(gradient)
            mean_squared_norm.lerp_(gradient.compute_squared_norms(), 1 - NORM_BETA)
            if rule.decay:
                weights.mul_(1 - rule.decay * rate_factor)
            step_length = rule.length * rate_factor * (1 - NORM_BETA**step_count) ** 0.5
            gradient.add_to(weights, (mean_squared_norm + NORM_EPSILON).rsqrt_().mul_(-step_length))
