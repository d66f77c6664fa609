"""Batches of whole units, for nets that run at other levels or read rows in context."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import override

import numpy as np
from torch import Tensor

from taskgraph.data.units import find_part_starts
from taskgraph.features.preprocessor import Features
from taskgraph.models.batches import BatchLoader
from taskgraph.models.layers import SparseRows
from taskgraph.models.network import Batch, Network
from taskgraph.models.segments import UnitBatch

MIN_CHUNK_ROWS = 2048


class UnitLoader(BatchLoader):
    """A loader for one replica, whose batches never split a unit of any level of the network."""

    def __init__(
        self,
        network: Network,
        features: Sequence[Sequence[Features]],
        given: Sequence[np.ndarray] | None,
        template: Tensor,
        single_pass: bool = False,
    ) -> None:
        super().__init__(network, features, given, template, single_pass)
        (replica_features,) = features
        units = replica_features[0].units
        assert units
        self.wiring = network.wiring
        self.units = units
        self._unit_codes = units.merge_levels(self.wiring.levels)  # each row's outermost unit

    @override
    def pad(self, rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Complete `rows` to whole units, shortest first, and return them with a mask of the requested ones."""
        requested_codes = self._unit_codes[rows[0] if len(rows[0]) else [0]]
        unit_rows = np.flatnonzero(np.isin(self._unit_codes, requested_codes))
        codes = self._unit_codes[unit_rows]
        unit_rows = unit_rows[np.lexsort((self.units.rank[unit_rows], codes, np.bincount(codes)[codes]))]
        return unit_rows[None], np.isin(unit_rows, rows[0])[None]

    @override
    def unpad(self, values: np.ndarray, padded_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
        positions = np.empty(len(self._unit_codes), np.int64)
        positions[padded_rows] = np.arange(len(padded_rows))
        return values[positions[rows]]

    @override
    def split_into_chunks(self, rows: np.ndarray) -> list[slice]:
        starts = find_part_starts(self._unit_codes[rows[0]], max(MIN_CHUNK_ROWS, self.chunk_rows))
        return [slice(start, stop) for start, stop in pairwise([*starts.tolist(), rows.shape[1]])]

    @override
    def iter_steps(self, rows: np.ndarray, stacks: Sequence[int]) -> Iterator[np.ndarray]:
        self._step_buffers.clear()  # steps differ in size
        return super().iter_steps(rows, stacks)

    @override
    def gather(self, rows: Tensor, terms: dict[int, SparseRows], stacks: Sequence[int], overriding: bool) -> Batch:
        units = self.units.take(rows[0].numpy(force=True))
        unit_batch = UnitBatch.from_units(units, self.wiring.levels, self.wiring.contexts, self.template.device)
        return replace(super().gather(rows, terms, stacks, overriding), units=unit_batch)
