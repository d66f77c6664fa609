"""A pack: any number of fits with the same `pack_key`, which one step trains together."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from taskgraph.acceleration.tape import Tape, create_tape
from taskgraph.models.batches import CHUNK_FLOATS, BatchLoader
from taskgraph.models.net import find_upstream_nets
from taskgraph.models.network import Network
from taskgraph.models.unit_loader import UnitLoader
from taskgraph.models.weight_specs import Arrays, InputWidths
from taskgraph.runtime.threads import adapt_threads
from taskgraph.training.early_stopping import EarlyStopping
from taskgraph.training.evaluator import Evaluator
from taskgraph.training.fine_tuning import cache_frozen_states
from taskgraph.training.fit import Fit, FitResult
from taskgraph.training.flat_parameters import FlatParameters
from taskgraph.training.gate import Gate
from taskgraph.training.gate_record import GateRecord
from taskgraph.training.gradient import GradientStep
from taskgraph.training.optimizer import Optimizer
from taskgraph.training.training_history import History
from taskgraph.training.unit_sampler import UnitSampler

# A smaller gain at a task's own best epoch does not justify a second copy of the weights. It is a fraction of the
# initial loss, or a difference in the metric.
MIN_TASK_GAIN = 0.02
MAX_CHUNK_STEPS = 32  # steps whose labels are gathered at once, and between which no checkpoint is saved


class Pack:
    """The stacked network, optimizer, gate and early stopping of `fits`, each of which is one replica of the pack.

    `input_widths` gives, by position, the widths to which the replicas' inputs are padded.
    """

    def __init__(self, fits: list[Fit], input_widths: Sequence[InputWidths], template: Tensor) -> None:
        self.fits = fits
        self.input_widths = input_widths
        self.template = template
        self.settings = fits[0].settings
        self._build_network()

        phase = fits[0].phase
        self.constrained_positions = phase.get_positions(phase.constraints)
        self.scored_positions = sorted({*phase.get_positions(phase.objective), *self.constrained_positions})
        targets = [fit.targets for fit in fits]
        validation_rows = [fit.replica.validation for fit in fits]
        all_stacks = range(len(self.network.stacks))
        self.evaluator = Evaluator(
            self.network, self.loader, targets, self.scored_positions, validation_rows, all_stacks
        )
        self._validation_tape: Tape[dict[int, Tensor]] = create_tape(self.evaluator.is_replayable)

        self._build_optimizer()
        self.gate = Gate(fits, self.network, self.loader, self.parameters) if self.constrained_positions else None
        self._accepted_at_epoch_start = self.gate.accepted_count.clone() if self.gate else torch.empty(0)
        self.history = History(len(fits), self.scored_positions, self.settings.epochs)
        self._build_early_stopping()

    def _build_network(self) -> None:
        fits = self.fits
        first = fits[0]
        trained_positions = first.phase.get_positions(first.phase.trained_nets)
        weights = [fit.weights for fit in fits]
        dropout_keys = torch.tensor([fit.dropout_keys for fit in fits])
        self.network = Network(
            first.wiring, self.input_widths, weights, self.template, trained_positions, first.roles, dropout_keys
        )
        loader_class = UnitLoader if first.wiring.joins_rows else BatchLoader
        self.loader = loader_class(
            self.network, [fit.features for fit in fits], [fit.given_matrix for fit in fits], self.template
        )
        cache_frozen_states(first, self.template)
        self.parameters = {
            stack: FlatParameters(self.network.stacks[stack], len(fits))
            for stack in self.network.get_stack_indices(trained_positions)
        }
        self.weights = [tensor for flat in self.parameters.values() for tensor in flat.tensors]

    def _build_optimizer(self) -> None:
        first = self.fits[0]
        parameters = list(self.parameters.values())
        self.gradient = GradientStep(self.fits, self.network, self.loader, parameters)
        if first.wiring.joins_rows:
            train_rows = self.loader.to_device(first.sampler.rows[None])
            self.gradient.target_loader.fix_weight_totals(train_rows, first.steps_per_epoch)
        self.optimizer = Optimizer(
            [tensor for flat in parameters for tensor in flat.trainable_tensors],
            [step for flat in parameters for step in flat.normalized_steps],
            [fit.steps_per_epoch for fit in self.fits],
            self.settings,
            [rate for flat in parameters for rate in flat.learning_rates],
        )

    def _build_early_stopping(self) -> None:
        """Create `stopping`, for the weighted sum of the monitored tasks, and one stopper for each tracked task."""
        phase = self.fits[0].phase
        patience = self.settings.patience
        monitored_weights = {
            position: phase.objective[phase.active_nets[position]] or 1
            for position in phase.get_positions(phase.monitored_tasks)
        }
        self._monitored_weights = torch.tensor(
            [monitored_weights.get(position, 0) for position in self.scored_positions], dtype=torch.float64
        )
        gate_tensors = [self.gate.reference, self.gate.loss] if self.gate else []
        self.stopping = EarlyStopping([*self.weights, *gate_tensors], patience)
        # (replica, task): the scores at the best epoch of `stopping`.
        self.best_scores = torch.zeros(len(self.fits), len(self.scored_positions), dtype=torch.float64)

        self.task_stopping: dict[int, EarlyStopping] = {}
        self._min_gains: dict[int, Tensor] = {}
        for task in phase.get_positions(phase.tracked_tasks):
            weights = [tensor for net in self._find_trained_upstream(task) for tensor in self._get_net_weights(net)]
            self.task_stopping[task] = EarlyStopping(weights, patience)
            # The fewer the validation rows, the more the best of many epochs gains by chance.
            label_counts = [fit.targets[task].is_present[fit.replica.validation].sum() for fit in self.fits]
            self._min_gains[task] = torch.tensor([max(MIN_TASK_GAIN, count**-0.5 / 2) for count in label_counts])
        self._stoppers = [self.stopping, *self.task_stopping.values()]

    @property
    def state(self) -> list[Tensor]:
        """Every tensor that changes during training. Each has the replica axis first."""
        gate_state = [*self.gate.state, self._accepted_at_epoch_start] if self.gate else []
        return [
            *self.weights,
            *self.optimizer.state,
            self.best_scores,
            *(tensor for stopper in self._stoppers for tensor in stopper.state),
            *gate_state,
            self.history.values,
            self.gradient.loss_totals,
        ]

    @property
    def running_indices(self) -> list[int]:
        """The indices of the replicas in which any task has not stopped."""
        return torch.stack([stopper.is_running for stopper in self._stoppers]).any(0).nonzero()[:, 0].tolist()

    def select_replicas(self, indices: list[int]) -> Pack:
        """Build a pack of only the replicas at `indices`, in their current state."""
        selected = Pack([self.fits[index] for index in indices], self.input_widths, self.template)
        for target, source in zip(selected.state, self.state, strict=True):
            torch.index_select(source, 0, torch.tensor(indices, device=source.device), out=target)
        return selected

    def train_epoch(self, epoch: int, first_step: int, on_chunk_end: Callable[[int], None]) -> None:
        """Train `epoch`, which counts from 1, starting at `first_step`.

        `on_chunk_end` is called with the number of completed steps whenever training could resume from `state`.
        """
        # Once the monitored tasks have stopped, they leave the objective, and only improving tracked tasks continue.
        self.gradient.set_task_weights(
            lambda position: self.stopping.is_running | self.task_stopping.get(position, self.stopping).is_running
        )
        for start, rows, mask in self._iter_chunks(first_step):
            self._train_chunk(epoch, start, rows, mask)
            on_chunk_end(start + len(rows))
        self.history.record("training", self.gradient.target_loader.positions, epoch, self.gradient.pop_mean_losses())
        if self.gate:
            step_counts = torch.tensor([[fit.steps_per_epoch] for fit in self.fits])
            accepted_counts = (self.gate.accepted_count - self._accepted_at_epoch_start).cpu()
            self.history.record("accepted", self.constrained_positions, epoch, accepted_counts / step_counts)
            self._accepted_at_epoch_start.copy_(self.gate.accepted_count)

    def validate(self, epoch: int) -> None:
        """Score the validation rows after `epoch`, and update the history and early stopping."""
        outputs = self._validation_tape.play(self.evaluator.compute_outputs)
        losses = self.evaluator.compute_scores(outputs).cpu()
        self.history.record("validation", self.scored_positions, epoch, losses)
        scores = losses
        if self.settings.best != "loss":
            scores = self.evaluator.compute_scores(outputs, self.settings.best).cpu()
        weights = self._monitored_weights
        self.stopping.update(epoch, (scores * weights).sum(1), (losses * weights).sum(1))
        is_best_epoch = self.stopping.best_epoch == epoch
        self.best_scores[is_best_epoch] = scores[is_best_epoch]
        for task, stopper in self.task_stopping.items():
            column = self.scored_positions.index(task)
            stopper.update(epoch, scores[:, column], losses[:, column])
            # A task with no clear gain by the time that the monitored tasks stop is not worth more epochs.
            stopper.is_running &= self.stopping.is_running | self._has_clear_gain(task)
        has_diverged = self.history.find_diverged(epoch).any(1)
        for stopper in self._stoppers:
            stopper.is_running &= ~has_diverged
        if self.gate:
            self.history.record("gate", self.constrained_positions, epoch, self.gate.loss)
            self.history.record("bound", self.constrained_positions, epoch, self.gate.bound)

    def get_result(self, index: int, epoch: int) -> FitResult:
        """Collect the result of the replica at `index`, whose last epoch was `epoch`."""
        fit = self.fits[index]
        names = fit.phase.active_nets
        best_arrays = self.stopping.iter_best_weights(index)
        weights = {}
        for stack, flat in self.parameters.items():
            arrays = [next(best_arrays) for _ in flat.tensors]
            for sibling, position in enumerate(self.network.siblings[stack]):
                weights[names[position]] = flat.unflatten([array[sibling] for array in arrays], fit.weights[position])
        gates = {}
        if self.gate:
            references, losses = best_arrays  # `stopping` keeps these two after the weights
            for column, task in enumerate(self.constrained_positions):
                gates[names[task]] = GateRecord(
                    initial_loss=float(self.gate.initial_loss[index, column]),
                    reference=float(references[column]),
                    loss=float(losses[column]),
                    steps=int(self.gate.step_count[index, column]),
                    accepted=int(self.gate.accepted_count[index, column]),
                )
        curves = {names[task]: task_curves for task, task_curves in self.history.get_curves(index, epoch).items()}
        task_best_weights = {
            names[task]: self._get_task_best_weights(index, task)
            for task in self.task_stopping
            if self._has_clear_gain(task)[index]
        }
        best_epoch = int(self.stopping.best_epoch[index])
        return FitResult(weights, best_epoch, curves, gates, task_best_weights, self._describe_failure(index, epoch))

    def _describe_failure(self, index: int, epoch: int) -> str:
        """Return a message that names the first loss of replica `index` to have diverged at `epoch`, or ""."""
        diverged_columns = self.history.find_diverged(epoch)[index].nonzero()[:, 0].tolist()
        if not diverged_columns:
            return ""
        phase = self.fits[index].phase
        task = phase.active_nets[self.scored_positions[diverged_columns[0]]]
        message = f"the loss of `{task}` diverged in epoch {epoch} of {self.settings.optimizer}"
        for encoder in phase.encoders.values():
            message += f', with "{encoder.reference.model}" at rate = {encoder.config.learning_rate:g}'
        return message

    def _has_clear_gain(self, task: int) -> Tensor:
        """Return, for each replica, whether `task` scores clearly better at its own best epoch than at the pack's."""
        column = self.scored_positions.index(task)
        scale = self.history.get_initial_losses(column) if self.settings.best == "loss" else 1
        return self.best_scores[:, column] - self.task_stopping[task].best_score > self._min_gains[task] * scale

    def _get_task_best_weights(self, index: int, task: int) -> dict[str, Arrays]:
        """Return the weights of the trained nets that `task` depends on, at its own best epoch in replica `index`."""
        fit = self.fits[index]
        best_arrays = self.task_stopping[task].iter_best_weights(index)
        weights = {}
        for position in self._find_trained_upstream(task):
            stack, _ = self.network.net_locations[position]
            flat = self.parameters[stack]
            arrays = [next(best_arrays)[0] for _ in flat.tensors]
            weights[fit.phase.active_nets[position]] = flat.unflatten(arrays, fit.weights[position])
        return weights

    def _find_trained_upstream(self, task: int) -> list[int]:
        """Return the positions of the trained nets that the task at position `task` depends on, including itself."""
        phase = self.fits[0].phase
        upstream = find_upstream_nets(phase.nets, [phase.active_nets[task]])
        return phase.get_positions(phase.trained_nets.intersection(upstream))

    def _get_net_weights(self, position: int) -> list[Tensor]:
        stack, sibling = self.network.net_locations[position]
        return [tensor[:, sibling : sibling + 1] for tensor in self.parameters[stack].tensors]

    def _train_chunk(self, epoch: int, first_step: int, rows: np.ndarray, mask: np.ndarray) -> None:
        """Take one optimizer step for each batch in `rows`, and check the gate at its interval."""
        device_rows = self.loader.to_device(rows)
        device_mask = self.loader.to_device(mask).to(self.template.dtype)
        is_active = device_mask.any(2, keepdim=True)
        gate_interval = self.fits[0].gate_interval
        steps_per_epoch = self.fits[0].steps_per_epoch
        first_step_id = epoch << 20 | first_step  # does not depend on the epoch lengths of the pack's other fits
        batch_gradients = self.gradient.iter_gradients(first_step_id, rows, mask, device_rows, device_mask)
        for offset, gradients in enumerate(batch_gradients):
            step = first_step + offset
            self.optimizer.step(gradients, epoch - 1, step)
            adapt_threads()
            unchecked_count = step % gate_interval + 1
            if self.gate and (unchecked_count == gate_interval or step + 1 == steps_per_epoch):
                self.gate.check(is_active[offset], unchecked_count)

    def _iter_chunks(self, first_step: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Sample an epoch, and yield its batches from `first_step` on, a few at a time.

        Each chunk is the index of its first step, then its rows and its padding mask, both (step, replica, row).
        """
        first = self.fits[0]
        if isinstance(first.sampler, UnitSampler):  # the batches differ in size, so each is a chunk
            for step, rows in enumerate(first.sampler.sample_batches()[first_step:], first_step):
                yield step, rows[None, None], np.ones((1, 1, len(rows)), bool)
            return
        rows, mask = _sample_padded_batches(self.fits)
        chunk_size = 1
        if not first.phase.encoders:
            positions = self.gradient.target_loader.positions
            labels_per_step = rows[0].size * sum(first.targets[position].values.shape[1] for position in positions)
            chunk_size = min(MAX_CHUNK_STEPS, max(1, CHUNK_FLOATS // labels_per_step))
        for start in range(first_step, len(rows), chunk_size):
            yield start, rows[start : start + chunk_size], mask[start : start + chunk_size]


def _sample_padded_batches(fits: Sequence[Fit]) -> tuple[np.ndarray, np.ndarray]:
    """Sample one epoch for each of `fits`. Return the (step, replica, row) rows and a mask that is false on padding.

    Padding repeats the replica's first row.
    """
    step_count = max(fit.steps_per_epoch for fit in fits)
    padded_size = max(fit.padded_batch_size for fit in fits)
    rows = np.full((len(fits), step_count, padded_size), -1)
    for batches, fit in zip(rows, fits, strict=True):
        order = fit.sampler.sample_epoch()
        batch_size = fit.settings.batch_size
        if batch_size == padded_size:
            batches.reshape(-1)[: len(order)] = order
            continue
        full_count, remainder = divmod(len(order), batch_size)
        batches[:full_count, :batch_size] = order[: full_count * batch_size].reshape(full_count, batch_size)
        batches[full_count : full_count + 1, :remainder] = order[full_count * batch_size :]
    rows = np.ascontiguousarray(rows.swapaxes(0, 1))
    return np.where(rows < 0, rows[0, :, :1], rows), rows >= 0
