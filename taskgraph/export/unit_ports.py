"""The inputs that tell an export which rows form each unit, and the pooling of its other inputs over units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from taskgraph.data.units import Units
from taskgraph.export.block_modules import BlockModule
from taskgraph.features.block_pooling import InputPooling, select_term_pooling
from taskgraph.features.blocks import MAX_INDICATOR_CATEGORIES, BlockLayout
from taskgraph.graph.options.level_options import ROW_LEVEL, Level, format_level
from taskgraph.inference.ensemble import Ensemble
from taskgraph.models.segment_pooling import pool_tensor
from taskgraph.models.segments import UnitBatch
from taskgraph.models.wiring import Wiring


@dataclass
class UnitPort:
    """An integer input that describes the units. `get_tensor` extracts it from a batch."""

    name: str
    axes: list[str | int]
    description: str
    get_tensor: Callable[[UnitBatch], Tensor]

    def make_example(self, row_count: int) -> Tensor:
        """Return a tensor to trace with. Its sizes differ from `row_count`, since tracing ties equal sizes together."""
        sizes = [row_count] if self.axes == ["rows"] else [row_count + 1, row_count + 2][: len(self.axes)]
        return torch.zeros(sizes, dtype=torch.int64)

    def describe(self, strings: bool) -> dict[str, Any]:
        """Return the port's entry in the export's JSON description. `strings` matters only for categories."""
        return {"name": self.name, "type": "int64", "shape": self.axes, "supply": self.description}


class UnitInputs:
    """The `levels` and the (level, context) pairs that the nets and decoders of `ensemble` use, and their ports."""

    def __init__(self, ensemble: Ensemble) -> None:
        wirings = [Wiring(part.architecture.nets) for part in ensemble.homogeneous_ensembles]
        self.levels = sorted({level for wiring in wirings for level in wiring.levels})
        self.contexts = sorted({pair for wiring in wirings for pair in wiring.contexts})
        structures = [output.structure for output in ensemble.architecture.outputs.values() if output.structure]
        decoded = {(structure.level, structure.context) for structure in structures if structure.strict}
        self.contexts += sorted(decoded.difference(self.contexts))

    @property
    def ports(self) -> list[UnitPort]:
        """The order of the rows, then two ports for each level, then one for each context."""
        description = "Each row's index, from 0, once all the rows are in order."
        ports = [UnitPort("order", ["rows"], description, lambda units: units.rank)] if self.levels else []
        for index, level in enumerate(self.levels):
            ports += _make_level_ports(f"units_{index}", level)
        for index, (level, context) in enumerate(self.contexts):
            ports.append(self._make_context_port(f"sequences_{index}", level, context))
        return ports

    def build_batch(self, inputs: Sequence[Tensor]) -> UnitBatch | None:
        """Return the units in an export's `inputs`, the last of which are those of `ports`."""
        if not self.levels:
            return None
        rank, *tensors = inputs[-len(self.ports) :]
        level_port_count = 2 * len(self.levels)
        codes = dict(zip(self.levels, tensors[0:level_port_count:2], strict=True))
        unit_starts = dict(zip(self.levels, tensors[1:level_port_count:2], strict=True))
        sequences = {pair: [tensor] for pair, tensor in zip(self.contexts, tensors[level_port_count:], strict=True)}
        return UnitBatch(codes, unit_starts, rank, sequences)

    def build_arrays(self, units: Units) -> dict[str, np.ndarray]:
        """Return the array of each port for `units`."""
        batch = UnitBatch.from_units(units, self.levels, self.contexts, torch.device("cpu"), min_length_ratio=0)
        return {port.name: port.get_tensor(batch).numpy() for port in self.ports}

    def _make_context_port(self, name: str, level: Level, context: Level) -> UnitPort:
        elements = f"the numbers that units_{self.levels.index(level)} gives its parts" if level else "its rows, from 0"
        description = f"For each {format_level(context)}: {elements}, in order. Pad with -1."
        return UnitPort(name, [name, f"{name}_length"], description, lambda units: units.sequences[level, context][0])


def _make_level_ports(name: str, level: Level) -> list[UnitPort]:
    codes = f"The number of each row's {format_level(level)}, from 0, with none left out."
    starts = f"For each of those numbers, the row that comes first in order, counted from 0. They are those of {name}."
    return [
        UnitPort(name, ["rows"], codes, lambda units: units.codes[level]),
        UnitPort(f"{name}_first", [name], starts, lambda units: units.unit_starts[level]),
    ]


class PooledValues(nn.Module):
    """The torch equivalent of `pool_blocks`, for the block with this `layout`."""

    def __init__(self, layout: BlockLayout, pooling: InputPooling) -> None:
        super().__init__()
        self.kind = layout.kind
        self.pooling = pooling
        if self.kind == "Categories":
            self.one_hot = BlockModule(layout, [{"keep": np.arange(len(layout.names))}])

    def forward(self, values: Tensor, units: UnitBatch) -> Tensor:
        """Pool the raw `values` (column, row) over `units`, and return each unit's result in all of its rows."""
        segments = units.get_segments(ROW_LEVEL, self.pooling.level)
        rows = (self.one_hot(values)[0] if self.kind == "Categories" else values).T
        if self.kind in ("Categories", "Terms"):
            kind = select_term_pooling(self.pooling.kinds)
            counts = pool_tensor(rows, segments, "last" if kind == "last" else "sum")
            return segments.broadcast(counts.sign() if kind == "max" else counts.log1p()).T
        if self.kind == "Indicators":
            rows = (rows[..., None] == torch.arange(MAX_INDICATOR_CATEGORIES + 1)).flatten(1).float()
        is_finite = rows.abs() < torch.inf  # any other value counts as a blank, here and afterwards
        pooled = [pool_tensor(rows, segments, kind, is_finite) for kind in self.pooling.kinds]
        return segments.broadcast(torch.cat(pooled, 1)).T
