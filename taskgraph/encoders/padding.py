"""Items as two plain tensors, for an export or a user's own training loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from taskgraph.encoders.encoder_runner import EncoderRunner
from taskgraph.schema import Settings


class PaddedItems(NamedTuple):
    """The pieces of each row's item. A length of 0 marks a missing window, or a blank item.

    For an encoder without windows, neither tensor has the window axis.
    """

    pieces: Tensor  # (row, window, length, ...)
    lengths: Tensor  # (row, window)

    def trim(self) -> PaddedItems:
        """Remove the windows and positions that are padding in every row, as after selecting some of the rows."""
        if self.lengths.ndim == 1 or not self.lengths.any():
            return self
        window_count = int(self.lengths.any(0).sum())
        return PaddedItems(self.pieces[:, :window_count, : int(self.lengths.max())], self.lengths[:, :window_count])

    def compute_vectors(self, encode: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Return each row's mean vector as (..., row, feature), and a mask (row, 1) of the blank rows.

        `encode` takes a batch of pieces and its mask, and returns (..., piece, feature).
        """
        pieces, lengths = self
        if lengths.ndim == 1:
            pieces = pieces[:, None]
            lengths = lengths[:, None]
        batch = pieces.flatten(0, 1)
        mask = torch.arange(batch.shape[1], device=batch.device) < lengths.reshape(-1, 1).clamp(min=1)
        vectors = encode(batch, mask).unflatten(-2, (lengths.shape[0], lengths.shape[1]))
        total_lengths = lengths.sum(1, keepdim=True)
        return (vectors * lengths[..., None]).sum(-2) / total_lengths.clamp(min=1), total_lengths == 0


def pad_items(runner: EncoderRunner, items: Sequence[Any], example: Settings) -> PaddedItems:
    """Preprocess and pad `items`. `example` has the "type" and the smallest "shape" of a piece."""
    pieces_by_item = runner.preprocess(item for item in items if item is not None)
    min_length, *feature_shape = example["shape"]
    window_count = max(map(len, pieces_by_item.values()), default=1)
    max_length = max([min_length, *(len(piece) for pieces in pieces_by_item.values() for piece in pieces)])
    padded = torch.zeros(len(items), window_count, max_length, *feature_shape, dtype=getattr(torch, example["type"]))
    lengths = torch.zeros(len(items), window_count, dtype=torch.int64)
    for row, item in enumerate(items):
        for window, piece in enumerate(pieces_by_item.get(item, ())):
            padded[row, window, : len(piece)] = piece
            lengths[row, window] = len(piece)
    return PaddedItems(padded, lengths) if runner.encoder.has_windows else PaddedItems(padded[:, 0], lengths[:, 0])
