"""The torch implementation of `tables.pooling.POOLING_KINDS`, for nets and exports."""

from typing import override

import torch
from torch import Tensor

from taskgraph.models.segments import Segments
from taskgraph.tables.pooling import POOLING_KINDS, SegmentReducer


def pool_tensor(values: Tensor, segments: Segments, kind: str, is_known: Tensor | None = None) -> Tensor:
    """Pool `values` (row, feature) over `segments` by `kind`, and return (segment, feature).

    With the mask `is_known`, the other values are skipped, and a segment that has none gives NaN or an infinity.
    """
    return POOLING_KINDS[kind](_TensorReducer(values, segments, is_known))


class _TensorReducer(SegmentReducer[Tensor]):
    def __init__(self, values: Tensor, segments: Segments, is_known: Tensor | None) -> None:
        self.values = values
        self._segments = segments
        self._is_known = is_known

    @override
    def compute_sum(self, values: Tensor) -> Tensor:
        if self._is_known is None:
            return self._segments.sum(values)
        return self._sum_where(self._is_known, values)

    @override
    def count_known(self) -> Tensor:
        if self._is_known is None:
            return self._segments.sum(torch.ones_like(self.values[:, :1]))
        return self._segments.sum(self._is_known.to(self.values.dtype))

    @override
    def compute_min(self) -> Tensor:
        return -self._compute_known_max(-self.values)

    @override
    def compute_max(self) -> Tensor:
        return self._compute_known_max(self.values)

    @override
    def take_last(self) -> Tensor:
        is_last = self._segments.is_last(self.values)
        if self._is_known is None:
            return self._segments.sum(self.values * is_last)
        return self._sum_where(self._is_known & is_last, self.values)

    @override
    def broadcast(self, pooled: Tensor) -> Tensor:
        return self._segments.broadcast(pooled)

    def _compute_known_max(self, values: Tensor) -> Tensor:
        if self._is_known is not None:
            values = torch.where(self._is_known, values, -torch.inf)
        return self._segments.max(values)

    def _sum_where(self, mask: Tensor, values: Tensor) -> Tensor:
        """Sum the `values` that `mask` selects. A segment with none gives 0 / 0, which is NaN."""
        sums = self._segments.sum(torch.where(mask, values, 0))
        return sums / self._segments.sum(mask.to(values.dtype)).sign()
