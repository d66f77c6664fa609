"""The ε constraint: at every check, a constrained task's loss is within its bound, or its weights are reverted."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from taskgraph.acceleration.tape import Tape, create_tape
from taskgraph.models.batches import BatchLoader
from taskgraph.models.net import find_upstream_nets
from taskgraph.models.network import Network
from taskgraph.training.evaluator import Evaluator
from taskgraph.training.fit import Fit
from taskgraph.training.flat_parameters import FlatParameters
from taskgraph.training.gate_record import GateRecord


class Gate:
    """Enforces all the constraints of a pack.

    `parameters` holds the trained stacks, by index. Tensors are (replica, constraint) unless a comment says otherwise.
    """

    def __init__(
        self, fits: Sequence[Fit], network: Network, loader: BatchLoader, parameters: Mapping[int, FlatParameters]
    ) -> None:
        phase = fits[0].phase
        device = loader.template.device
        constraints = list(phase.constraints.values())
        self.positions = phase.get_positions(phase.constraints)
        stacks = network.get_stack_indices(phase.get_positions(find_upstream_nets(phase.nets, phase.constraints)))

        targets = [fit.targets for fit in fits]
        self._evaluators = []  # one for each split in use, with "train" before "validation"
        for split in sorted({constraint.gate_on for constraint in constraints}):
            rows = [getattr(fit.replica, split) for fit in fits]
            self._evaluators.append(Evaluator(network, loader, targets, self.positions, rows, stacks, contiguous=True))
        references = [constraint.reference for constraint in constraints]
        self._uses_train = torch.tensor([constraint.gate_on == "train" for constraint in constraints], device=device)
        self._tracks_best = torch.tensor([reference == "best" for reference in references], device=device)
        self._tracks_previous = torch.tensor([reference == "previous" for reference in references], device=device)

        trained_stacks = [stack for stack in stacks if stack in parameters]
        nets = [phase.active_nets[position] for stack in trained_stacks for position in network.siblings[stack]]
        upstream_nets = [find_upstream_nets(phase.nets, [task]) for task in phase.constraints]
        # (constraint, net): 1 where the constrained loss depends on the trained net.
        dependencies = torch.tensor(
            [[net in upstream for net in nets] for upstream in upstream_nets], dtype=torch.float32
        )
        self._dependencies = dependencies.to(device)
        self._has_shared_nets = bool(dependencies.sum(0).max() > 1)
        # Each flat tensor of weights, its copy from the last check, and the slice of `nets` that it holds.
        self._snapshots: list[tuple[Tensor, Tensor, slice]] = []
        start = 0
        for stack in trained_stacks:
            stop = start + len(network.siblings[stack])
            self._snapshots += [(tensor, tensor.clone(), slice(start, stop)) for tensor in parameters[stack].tensors]
            start = stop

        self._initialize_state(fits)
        # Within one check: the latest losses, the violated constraints, and the (replica, net) mask to revert.
        self._candidate_loss = torch.empty_like(self.loss)
        self._is_violated = torch.zeros_like(self.loss, dtype=torch.bool)
        self._is_reverted = self._is_violated.new_zeros(len(fits), len(nets))
        is_replayable = all(evaluator.is_replayable for evaluator in self._evaluators)
        self._violation_tape: Tape[tuple[Tensor, Tensor]] = create_tape(is_replayable)
        self._revert_tape: Tape[None] = create_tape()
        self._commit_tape: Tape[None] = create_tape()

    def _initialize_state(self, fits: Sequence[Fit]) -> None:
        """Continue each constraint from its record in `fits`, or else start it from the current loss."""
        self.loss = self.measure_losses().clone()
        records = []
        epsilons = []
        for fit, losses in zip(fits, self.loss.tolist(), strict=True):
            for (task, constraint), loss in zip(fit.phase.constraints.items(), losses, strict=True):
                records.append(fit.previous_gates.get(task) or GateRecord(loss, loss, loss, 0, 0))
                epsilons.append(constraint.epsilon)

        def to_tensor(values: list[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=self.loss.device).view(len(fits), -1)

        self.epsilon = to_tensor(epsilons)
        self.initial_loss = to_tensor([record.initial_loss for record in records])
        self.reference = to_tensor([record.reference for record in records])
        self.step_count = to_tensor([record.steps for record in records])
        self.accepted_count = to_tensor([record.accepted for record in records])

    @property
    def state(self) -> list[Tensor]:
        """The tensors that a checkpoint must save."""
        snapshots = [snapshot for _, snapshot, _ in self._snapshots]
        return [self.loss, self.reference, self.initial_loss, self.step_count, self.accepted_count, *snapshots]

    @property
    def bound(self) -> Tensor:
        """The highest loss that each constraint accepts."""
        return self.epsilon * self.reference

    def measure_losses(self) -> Tensor:
        """Evaluate each constrained loss at the current weights, on the split that its `gate_on` names."""
        losses = [evaluator.compute_scores(evaluator.compute_outputs()) for evaluator in self._evaluators]
        return losses[0] if len(losses) == 1 else torch.where(self._uses_train, losses[0], losses[1])

    def check(self, is_active: Tensor, step_count: int = 1) -> None:
        """Accept or revert the `step_count` steps since the last check.

        `is_active` is (replica, 1), and false for a replica whose steps were padding.
        """
        # Reverting shared weights changes the other tasks' losses. Each round settles at least one more constraint.
        for _ in range(len(self.positions) if self._has_shared_nets else 1):
            has_violation, needs_recheck = self._violation_tape.play(self._find_violations)
            if has_violation.is_cpu and not has_violation:  # on a GPU, reading the flag would force a synchronization
                break
            self._revert_tape.play(self._revert_weights)
            if needs_recheck.is_cpu and not needs_recheck:
                break
        self._commit_tape.play(self._commit_steps, is_active * step_count)

    def _find_violations(self) -> tuple[Tensor, Tensor]:
        """Mark the violated constraints and the nets that they depend on.

        Return whether there is a new violation, and whether a replica with one has updated weights left to recheck.
        """
        self._candidate_loss.copy_(self.measure_losses())
        is_new_violation = ~((self._candidate_loss <= self.bound) | self._is_violated)  # NaN is a violation
        self._is_violated |= is_new_violation
        torch.gt(self._is_violated.float() @ self._dependencies, 0, out=self._is_reverted)
        if not self._has_shared_nets:
            return is_new_violation.any(), is_new_violation.any()
        return is_new_violation.any(), (is_new_violation.any(1, keepdim=True) & self._find_updated()).any()

    def _revert_weights(self) -> None:
        for tensor, snapshot, net_slice in self._snapshots:
            torch.where(self._is_reverted[:, net_slice, None], snapshot, tensor, out=tensor)

    def _commit_steps(self, step_counts: Tensor) -> None:
        """Update the losses, references and counters after `step_counts` (replica, 1) steps, and take a snapshot."""
        is_accepted = self._find_updated() & (step_counts > 0)
        torch.where(is_accepted, self._candidate_loss, self.loss, out=self.loss)
        moves_reference = self._tracks_previous | (self._tracks_best & (self.loss < self.reference))
        torch.where(moves_reference, self.loss, self.reference, out=self.reference)
        self.step_count += step_counts
        self.accepted_count += is_accepted * step_counts
        self._is_violated.zero_()
        for tensor, snapshot, _ in self._snapshots:
            snapshot.copy_(tensor)

    def _find_updated(self) -> Tensor:
        """Return a mask of the constraints that depend on at least one net that is not reverted."""
        return (~self._is_reverted).float() @ self._dependencies.T > 0
