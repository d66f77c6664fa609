"""Scoring of a pack's tasks on fixed rows, in evaluation mode and without gradients."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from taskgraph.data.targets import Targets
from taskgraph.metrics import METRICS
from taskgraph.models.batches import BatchLoader
from taskgraph.models.heads import Head
from taskgraph.models.network import Network
from taskgraph.training.target_loader import TargetLoader

METRIC_DECIMALS = 7  # row weights are float32, and their rounding error must not break a tie between counts


class Evaluator:
    """Scores the tasks at `positions` on each replica's `rows`, by running only `stacks`.

    `targets` is indexed by replica and then by position, and must include the tasks' siblings. With `contiguous`, the
    cached batches are copied into the layout that matrix products read fastest, which pays off for frequent use.
    """

    def __init__(
        self,
        network: Network,
        loader: BatchLoader,
        targets: Sequence[Mapping[int, Targets]],
        positions: Sequence[int],
        rows: Sequence[np.ndarray],
        stacks: Sequence[int],
        contiguous: bool = False,
    ) -> None:
        self.network = network
        self.stacks = stacks
        self._loader = loader
        target_loader = TargetLoader(network, targets, positions, loader.template)

        labeled_rows = []
        for replica_rows, by_position in zip(rows, targets, strict=True):
            is_labeled = np.any([by_position[position].is_present[replica_rows] for position in positions], 0)
            labeled_rows.append(replica_rows[is_labeled])
        padded_rows, mask = loader.pad(labeled_rows)
        self._chunks = [padded_rows[:, chunk] for chunk in loader.split_into_chunks(padded_rows)]
        self._cached_batches = []
        if loader.fits_in_cache(padded_rows, stacks):
            self._cached_batches = [loader.load_batch(chunk, stacks) for chunk in self._chunks]
        if contiguous:
            for batch in self._cached_batches:
                batch.dense.update({stack: features.contiguous() for stack, features in batch.dense.items()})
        self.is_replayable = network.replayable and bool(self._cached_batches)

        # By stack: the labels and loss weights as (net, column, row), and each net's `Targets`.
        self._weighted_labels: dict[int, tuple[Tensor, Tensor]] = {}
        self._net_targets: dict[int, list[Targets]] = {}
        for stack in target_loader.stacks:
            labels, weights = target_loader.load(stack, loader.to_device(padded_rows), loader.to_device(mask).double())
            self._weighted_labels[stack] = labels.flatten(0, 1), weights.flatten(0, 1)
            siblings = network.siblings[stack]
            self._net_targets[stack] = [by_position[position] for by_position in targets for position in siblings]

        # Scores are computed in the order of the stacks, and returned in the order of `positions`.
        order = [target_loader.positions.index(position) for position in positions]
        is_identity = order == list(range(len(target_loader.positions)))
        self._task_order = None if is_identity else torch.tensor(order, device=loader.template.device)

    @torch.no_grad()
    def compute_outputs(self) -> dict[int, Tensor]:
        """Run the network on the rows, and return the outputs by stack."""
        batches = self._cached_batches or (self._loader.load_batch(chunk, self.stacks) for chunk in self._chunks)
        chunk_outputs = [self.network.run(batch, None, self.stacks).outputs for batch in batches]
        if len(chunk_outputs) == 1:
            return chunk_outputs[0]
        return {stack: torch.cat([outputs[stack] for outputs in chunk_outputs], 2) for stack in self._weighted_labels}

    def compute_scores(self, outputs: Mapping[int, Tensor], metric: str = "loss") -> Tensor:
        """Score `outputs` by `metric`, such that lower is better.

        The result is (replica, task), in float64 so that padding does not change the sums.
        """
        stack_scores = []
        for stack, (labels, weights) in self._weighted_labels.items():
            head = self.network.stacks[stack].head
            assert head
            scores = (head.compute_row_losses(outputs[stack], labels) * weights).sum((1, 2))
            if metric != "loss":
                net_targets = self._net_targets[stack]
                scores = _compute_metric_scores(metric, head, outputs[stack], labels, weights, net_targets, scores)
            stack_scores.append(scores.view(self.network.replica_count, -1))
        scores = stack_scores[0] if len(stack_scores) == 1 else torch.cat(stack_scores, 1)
        return scores if self._task_order is None else scores.index_select(1, self._task_order)


def _compute_metric_scores(
    metric: str,
    head: Head,
    outputs: Tensor,
    labels: Tensor,
    loss_weights: Tensor,
    net_targets: Sequence[Targets],
    losses: Tensor,
) -> Tensor:
    """Return each net's `metric`, signed so that lower is better, or its entry of `losses` if `metric` is undefined."""
    class_weights = np.stack([targets.class_weights for targets in net_targets])
    label_state = {"class_weights": torch.from_numpy(class_weights)} if head.class_count else {}
    predictions = head.to_label_space(head.predict(outputs.double()).cpu(), label_state).numpy()
    scores = losses.tolist()
    nets = zip(net_targets, labels.mT.cpu().numpy(), loss_weights.mT.cpu().numpy(), strict=True)
    for index, (targets, net_labels, weights) in enumerate(nets):
        if not targets.scoring or metric not in targets.scoring.metrics:
            continue
        if head.class_count:  # a metric uses row weights, but not class weights
            weights = weights / targets.class_weights[np.arange(head.column_count), net_labels.astype(int)]
        value = targets.scoring.compute_metric(metric, net_labels, predictions[index], weights, targets.class_weights)
        scores[index] = -METRICS[metric].sign * round(value, METRIC_DECIMALS)
    return losses.new_tensor(scores)
