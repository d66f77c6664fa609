"""Early stopping for each replica of a pack."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

MIN_LOOP_COPY_SIZE = 1 << 16  # values per replica from which copying in a loop is faster than gathering them first


class EarlyStopping:
    """Keeps a copy of `tensors` at each replica's best epoch, and stops a replica `patience` epochs after that epoch.

    `tensors` have the replica axis first: weights, normalization statistics and the gate's reference losses.
    """

    def __init__(self, tensors: Sequence[Tensor], patience: float) -> None:
        replica_count = len(tensors[0])
        self.tensors = tensors
        self.patience = patience
        self.best_weights = [torch.empty_like(tensor) for tensor in tensors]  # filled by the update for epoch 0
        self.best_score = torch.full((replica_count,), torch.inf, dtype=torch.float64)
        self.best_loss = torch.full((replica_count,), torch.inf, dtype=torch.float64)
        self.best_epoch = torch.zeros(replica_count, dtype=torch.int64)
        self.is_running = torch.ones(replica_count, dtype=torch.bool)

    @property
    def state(self) -> list[Tensor]:
        """The tensors that a checkpoint must save."""
        return [*self.best_weights, self.best_score, self.best_loss, self.best_epoch, self.is_running]

    def iter_best_weights(self, replica_index: int) -> Iterator[np.ndarray]:
        """Yield a copy of each tensor as it was at the best epoch of one replica."""
        return (tensor[replica_index].cpu().numpy().copy() for tensor in self.best_weights)

    def update(self, epoch: int, score: Tensor, loss: Tensor) -> None:
        """Record each replica's validation `score` at `epoch`.

        Lower is better. `loss` breaks ties, which are frequent for metrics such as accuracy.
        """
        wins_tie = (score == self.best_score) & (loss < self.best_loss)
        has_improved = self.is_running & ((score < self.best_score) | wins_tie)
        self.best_score[has_improved] = score[has_improved]
        self.best_loss[has_improved] = loss[has_improved]
        self.best_epoch[has_improved] = epoch
        replica_indices = (has_improved | (epoch == 0)).nonzero()[:, 0]
        if len(replica_indices):
            self._copy_weights(replica_indices.to(self.best_weights[0].device))
        self.is_running &= epoch - self.best_epoch < self.patience

    def _copy_weights(self, replica_indices: Tensor) -> None:
        for best, current in zip(self.best_weights, self.tensors, strict=True):
            if len(replica_indices) == len(best):
                best.copy_(current)
            elif current.is_cpu and current[0].numel() >= MIN_LOOP_COPY_SIZE:
                for index in replica_indices.tolist():
                    best[index].copy_(current[index])
            else:
                best.index_copy_(0, replica_indices, current.index_select(0, replica_indices))
