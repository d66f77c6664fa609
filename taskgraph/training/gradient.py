"""The gradient of a pack's objective, batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from taskgraph.acceleration.tape import Tape, create_tape
from taskgraph.acceleration.torch_internals import copy_tensors
from taskgraph.models.batches import BatchLoader
from taskgraph.models.layers import SparseRows, TrainingStep
from taskgraph.models.net import find_upstream_nets
from taskgraph.models.network import Network
from taskgraph.models.weight_specs import TERMS_STEP
from taskgraph.training.fit import Fit
from taskgraph.training.flat_parameters import FlatParameters
from taskgraph.training.sparse_layer import TermGradient, TermLayer
from taskgraph.training.target_loader import MIN_DENOMINATOR, TargetLoader


class _WeightedSum(torch.autograd.Function):
    """Has the gradient of the sum of `losses` times `weights`. Its value is a placeholder, since nothing reads it.

    Passing the weights as `grad_outputs` would give the same gradient, but makes torch import sympy.
    """

    @staticmethod
    @override
    def forward(context: Any, weights: Sequence[Tensor], *losses: Tensor) -> Tensor:
        context.weights = weights
        return losses[0][0, 0, 0]

    @staticmethod
    @override
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.weights


class GradientStep:
    """Computes the gradient of the objective of `fits` with respect to the trainable tensors of `parameters`."""

    def __init__(
        self, fits: Sequence[Fit], network: Network, loader: BatchLoader, parameters: Sequence[FlatParameters]
    ) -> None:
        self.network = network
        self.loader = loader
        phase = fits[0].phase
        template = loader.template
        self._objective_positions = phase.get_positions(phase.objective)
        self._stacks = network.get_stack_indices(phase.get_positions(find_upstream_nets(phase.nets, phase.objective)))
        targets = [fit.sampler.targets for fit in fits]
        self.target_loader = TargetLoader(network, targets, self._objective_positions, template)
        self._base_task_weights = torch.tensor([fit.task_weights for fit in fits], dtype=torch.float64)
        # (replica, 2, task): the sum of the batch losses since the epoch began, and the sum of their weights.
        self.loss_totals = template.new_zeros(len(fits), 2, len(self.target_loader.positions))

        # For each flat tensor: the parameters that it holds, and zeros for the gradient of its padding, if it has any.
        self._parameter_groups: list[list[Tensor]] = []
        self._paddings: list[list[Tensor]] = []
        for flat in parameters:
            for names, tensor in zip(flat.trainable_groups, flat.trainable_tensors, strict=True):
                group: list[Tensor] = [flat.stack.get_parameter(name) for name in names]
                padding_size = tensor.shape[2] - sum(parameter[0].numel() for parameter in group)
                self._parameter_groups.append(group)
                self._paddings.append([template.new_zeros(len(group[0]), padding_size)] if padding_size else [])

        # Narrow nets read their rows from the table by index, except in batches of whole units.
        self._indexed_stacks = [
            stack
            for stack in self._stacks
            if stack in loader.dense and not network.wiring.joins_rows and network.stacks[stack].learner.is_narrow
        ]
        self._sparse_rows: dict[int, SparseRows] = {}
        uses_normalized_steps = bool(fits[0].settings.weight_decay_factor)
        self._term_layers = self._create_term_layers(fits) if uses_normalized_steps else {}
        self._needs_mask = any(flat.stack.learner.mixes_rows for flat in parameters)
        self._tapes: dict[bool, Tape[Any]] = {masked: create_tape(network.replayable) for masked in (False, True)}

    def _create_term_layers(self, fits: Sequence[Fit]) -> dict[int, tuple[int, TermLayer]]:
        """Replace each supported weight over sparse terms with a `TermLayer`, at whose output autograd stops.

        Return, by stack, the index of the weight's parameter group and the layer.
        """
        layers = {}
        row_count = max(fit.padded_batch_size for fit in fits)
        group_indices = {group[0]: index for index, group in enumerate(self._parameter_groups)}
        for stack in self.loader.terms.keys() & set(self._stacks):
            nets = self.network.stacks[stack]
            table = self.loader.terms[stack]
            for name, weight in nets.named_parameters():
                is_term_weight = nets.weight_specs[name].step == TERMS_STEP and weight in group_indices
                if is_term_weight and TermLayer.supports(weight, table):
                    layer = TermLayer(weight, table, row_count)
                    layers[stack] = group_indices[weight], layer
                    self._parameter_groups[group_indices[weight]] = [layer.output]
        return layers

    def set_task_weights(self, is_task_active: Callable[[int], Tensor]) -> None:
        """Renormalize the objective. `is_task_active` maps a task's position to a mask of replicas that train it."""
        positions = self._objective_positions
        weights = self._base_task_weights * torch.stack([is_task_active(position) for position in positions], 1)
        weights = (weights / weights.sum(1, keepdim=True).clamp(min=MIN_DENOMINATOR)).to(self.loader.template)
        self._task_weights = [
            weights[:, [positions.index(position) for position in self.network.siblings[stack]]].view(-1, 1, 1)
            for stack in self.target_loader.stacks
        ]

    def iter_gradients(
        self, first_step_id: int, rows: np.ndarray, mask: np.ndarray, device_rows: Tensor, device_mask: Tensor
    ) -> Iterator[list[Tensor | TermGradient]]:
        """Yield the gradient for each batch of `rows`, at the weights that are current when it is requested.

        `rows` and `mask`, which is false for padding, are (step, replica, row), as are their copies on the device.
        The steps are numbered from `first_step_id`, which selects their dropout masks.
        """
        # These lists have one (step, net, column, row) tensor for each stack of tasks.
        targets = [self.target_loader.load(stack, device_rows, device_mask) for stack in self.target_loader.stacks]
        labels = [stack_labels.flatten(1, 2) for stack_labels, _ in targets]
        loss_weights = [weights.flatten(1, 2) for _, weights in targets]
        objective_weights = [
            weights * task_weights for weights, task_weights in zip(loss_weights, self._task_weights, strict=True)
        ]
        row_losses = [torch.empty_like(weights) for weights in loss_weights]

        if not self._sparse_rows:
            stacks = [stack for stack in self._stacks if stack not in self._term_layers]
            self._sparse_rows = self.loader.load_sparse_rows(rows[0], stacks)
        step_ids = torch.arange(first_step_id, first_step_id + len(rows))
        steps = zip(
            self.loader.iter_steps(rows, self._stacks),
            [self._needs_mask and not step_mask.all() for step_mask in mask],
            _unbind_steps([step_ids, device_rows, device_mask, *labels, *objective_weights]),
            _unbind_steps(row_losses),
            strict=True,
        )
        for step_rows, is_masked, arguments, loss_outputs in steps:
            self._load_terms(step_rows)
            tape = self._tapes[is_masked]
            dense_gradients, step_losses = tape.play(partial(self._compute_gradients, is_masked), *arguments)
            copy_tensors(loss_outputs, step_losses)
            gradients = list(dense_gradients)
            for index, layer in self._term_layers.values():
                gradients[index] = layer.compute_gradient(dense_gradients[index])
            yield gradients
        self._accumulate_losses(row_losses, loss_weights)

    def pop_mean_losses(self) -> Tensor:
        """Return the (replica, task) mean batch losses since the previous call, and reset the totals."""
        means = self.loss_totals[:, 0] / self.loss_totals[:, 1].clamp(min=1e-9)
        self.loss_totals.zero_()
        return means

    def _load_terms(self, rows: np.ndarray) -> None:
        """Load the sparse features of one batch into the tensors that the tape reads."""
        for stack, sparse_rows in self._sparse_rows.items():
            sparse_rows.update_in_place(self.loader.terms[stack].take(rows))
        for index, layer in self._term_layers.values():
            layer.load_batch(rows)
            self._parameter_groups[index] = [layer.output]

    def _accumulate_losses(self, row_losses: Sequence[Tensor], loss_weights: Sequence[Tensor]) -> None:
        replica_count = len(self.loss_totals)
        sums = [
            torch.stack([(losses * weights).sum((0, 2, 3)), weights.sum((0, 2, 3))]).view(2, replica_count, -1)
            for losses, weights in zip(row_losses, loss_weights, strict=True)
        ]
        self.loss_totals += torch.cat(sums, 2).transpose(0, 1)

    def _compute_gradients(
        self, is_masked: bool, step_id: Tensor, rows: Tensor, mask: Tensor, *labels_and_weights: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return one batch's gradients, shaped like the flat tensors, and each stack's per-row losses.

        `labels_and_weights` holds the labels of each stack of tasks, followed by their weights in the objective.
        Replicas share no parameters, so the gradient of the sum over replicas gives each replica its own gradient.
        """
        network = self.network
        task_stacks = self.target_loader.stacks
        labels = labels_and_weights[: len(task_stacks)]
        objective_weights = labels_and_weights[len(task_stacks) :]

        terms: Any = self._sparse_rows | {stack: layer for stack, (_, layer) in self._term_layers.items()}
        gathered_stacks = [stack for stack in self._stacks if stack not in self._indexed_stacks]
        batch = self.loader.gather(rows, terms, gathered_stacks, overriding=True)
        indexed_rows: Any = {stack: self.loader.dense[stack].select(rows) for stack in self._indexed_stacks}
        batch.dense.update(indexed_rows)
        step = TrainingStep(step_id, mask[:, None] if is_masked else None)
        outputs = network.run(batch, step, self._stacks).outputs

        row_losses = []
        for stack, stack_labels in zip(task_stacks, labels, strict=True):
            head = network.stacks[stack].head
            assert head
            row_losses.append(head.compute_training_losses(outputs[stack], stack_labels))
        objective = _WeightedSum.apply(objective_weights, *row_losses)
        parameters = [parameter for group in self._parameter_groups for parameter in group]
        gradients = iter(torch.autograd.grad(objective, parameters, materialize_grads=True))

        flat_gradients = []
        for group, padding in zip(self._parameter_groups, self._paddings, strict=True):
            parts = [next(gradients).flatten(1) for _ in group] + padding
            flat = torch.cat(parts, 1) if len(parts) > 1 else parts[0].contiguous()
            flat_gradients.append(flat.view(network.replica_count, -1, flat.shape[1]))
        return flat_gradients, [losses.detach() for losses in row_losses]


def _unbind_steps(tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Iterate over the first axis of all `tensors` together."""
    return zip(*(tensor.unbind() for tensor in tensors), strict=True)
