"""Sources that a user has registered from Python."""

from pathlib import Path
from typing import override

import numpy as np

from taskgraph.diagnostics import make_error
from taskgraph.features.blocks import Block, NumericBlock
from taskgraph.features.sources.base_source import FeatureSource
from taskgraph.graph import registry
from taskgraph.schema import Settings
from taskgraph.tables.table import Table


class RegisteredSource(FeatureSource[registry.CustomSource]):
    """Calls the user's function with a column's cells. It must return one number or one row of numbers for each."""

    @override
    def build_blocks(self, table: Table, column: str, directory: Path, saved: Settings | None) -> list[Block]:
        options = self.options
        cells = table.read_texts(column)
        values = np.asarray(registry.call_registered("source", options.name, cells, options.arguments), np.float32)
        if values.ndim not in (1, 2) or len(values) != len(cells) or not values.size:
            message = f"the source `{options.name}` gave an array of shape {values.shape} for {len(cells):,} cells"
            raise make_error(message, options.get_span(), "return a row of numbers for each cell, with NaN for blanks")
        values = np.ascontiguousarray(values.reshape(len(cells), -1))
        return [NumericBlock([f"{column}_{index}" for index in range(values.shape[1])], values)]
