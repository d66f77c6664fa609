"""The units of a batch as index tensors, and reductions over them. Nothing is padded to the longest unit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from taskgraph.data.units import Units
from taskgraph.graph.options.level_options import Level

MIN_LENGTH_RATIO = 0.5  # of a sequence to the longest in its bucket, which bounds the work spent on padding


class Segments(NamedTuple):
    """The grouping of a net's rows into the units within which it pools or orders them."""

    segment_ids: Tensor  # each row's unit
    segment_count: int
    rank: Tensor  # increases with the rows' order
    sequences: list[Tensor]  # buckets of similar length: (sequence, position) row indices, padded with -1

    def sum(self, x: Tensor) -> Tensor:
        """Sum `x`, (row, feature), to (unit, feature)."""
        return x.new_zeros(self.segment_count, x.shape[1]).scatter_add(0, self.segment_ids[:, None].expand_as(x), x)

    def max(self, x: Tensor) -> Tensor:
        """Return the maxima of `x`, (row, feature), as (unit, feature)."""
        initial = x.new_full((self.segment_count, x.shape[1]), -torch.inf)
        return initial.scatter_reduce(0, self.segment_ids[:, None].expand_as(x), x, "amax")

    def broadcast(self, x: Tensor) -> Tensor:
        """Expand `x`, (unit, feature), to (row, feature)."""
        return x.index_select(0, self.segment_ids)

    def is_argmax(self, x: Tensor) -> Tensor:
        """Return a mask of the row with each unit's greatest value of `x`. Ties go to the first row."""
        priority = torch.where(x == self.broadcast(self.max(x)), -self.rank[:, None].to(x.dtype), -torch.inf)
        return priority == self.broadcast(self.max(priority))

    def is_last(self, template: Tensor) -> Tensor:
        """Return a (row, 1) mask of each unit's last row. Ranks are compared in the dtype of `template`."""
        rank = self.rank[:, None].to(template.dtype)
        return rank == self.broadcast(self.max(rank))


@dataclass(frozen=True)
class UnitBatch:
    """The indices of a batch of whole units, which are the same for every replica."""

    codes: Mapping[Level, Tensor]  # each row's unit
    unit_starts: Mapping[Level, Tensor]  # each unit's first row
    rank: Tensor
    sequences: Mapping[tuple[Level, Level], list[Tensor]]  # by the level of the rows, and that of their context

    @classmethod
    def from_units(
        cls,
        units: Units,
        levels: Iterable[Level],
        contexts: Iterable[tuple[Level, Level]],
        device: torch.device,
        min_length_ratio: float = MIN_LENGTH_RATIO,
    ) -> UnitBatch:
        """Index `units` on `device` for `levels` and `contexts`. A `min_length_ratio` of 0 makes a single bucket."""

        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        def build_sequences(context: tuple[Level, Level]) -> list[Tensor]:
            return [to_tensor(bucket) for bucket in _bucket_by_length(*units.get_sequences(*context), min_length_ratio)]

        return cls(
            {level: to_tensor(units.get_codes(level)) for level in levels},
            {level: to_tensor(units.get_unit_starts(level)) for level in levels},
            to_tensor(units.rank),
            {context: build_sequences(context) for context in contexts},
        )

    def get_segments(self, level: Level, context_level: Level) -> Segments:
        """Return the grouping of the units of `level` into those of `context_level`."""
        segment_ids = self.codes[context_level]
        rank = self.rank
        if level:
            segment_ids = segment_ids.index_select(0, self.unit_starts[level])
            rank = rank.index_select(0, self.unit_starts[level])
        segment_count = self.unit_starts[context_level].shape[0]
        return Segments(segment_ids, segment_count, rank, self.sequences.get((level, context_level), []))


def select_batch_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Select the indices `rows` on the last axis of `x`, which is (net, feature, row)."""
    return to_feature_major(to_row_major(x).index_select(0, rows), x.shape[0])


def to_row_major(x: Tensor) -> Tensor:
    """Convert `x` from (net, feature, row) to (row, net x feature)."""
    return x.flatten(0, 1).T.contiguous()


def to_feature_major(x: Tensor, net_count: int) -> Tensor:
    """Convert `x` from (row, net x feature) to (net, feature, row)."""
    return x.T.unflatten(0, (net_count, -1))


def to_sequences(x: Tensor, bucket: Tensor) -> Tensor:
    """Gather `x`, (row, feature), by the indices `bucket` to (sequence, position, feature). Padding repeats row 0."""
    return x.index_select(0, bucket.clamp(min=0).flatten()).unflatten(0, tuple(bucket.shape))


def from_sequences(parts: list[Tensor], buckets: list[Tensor], row_count: int) -> Tensor:
    """Invert `to_sequences`: merge `parts`, one for each of `buckets`, into (`row_count`, feature)."""
    row_indices = torch.cat([bucket.flatten() for bucket in buckets])
    positions = torch.arange(row_indices.shape[0], device=row_indices.device)
    sources = row_indices.new_zeros(row_count + 1).scatter(0, row_indices + 1, positions)[1:]  # padding goes to slot 0
    return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, sources)


def _bucket_by_length(ordered_rows: np.ndarray, lengths: np.ndarray, min_length_ratio: float) -> list[np.ndarray]:
    """Split `ordered_rows`, consecutive sequences of `lengths`, into padded matrices, longest first."""
    starts = lengths.cumsum() - lengths
    is_pending = np.ones(len(lengths), bool)
    buckets = []
    while is_pending.any():
        max_length = lengths[is_pending].max()
        in_bucket = is_pending & (lengths >= min_length_ratio * max_length)
        is_pending &= ~in_bucket
        positions = np.arange(max_length)
        rows = ordered_rows.take(starts[in_bucket, None] + positions, mode="clip")
        buckets.append(np.where(positions < lengths[in_bucket, None], rows, -1))
    return buckets
