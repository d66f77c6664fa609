"""What a run saves of a block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from taskgraph.graph.options.source_options import InputSource
from taskgraph.schema import Settings
from taskgraph.tables.categories import CategoryLookup

NUMERIC_TAG = "Numbers"  # the `saved_tag` of `NumericBlock`, which cannot be imported here


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """A block without its values. Fitted states refer to the indices of its `names`."""

    kind: str  # the `saved_tag` of the block's class
    source: InputSource | None
    columns: tuple[str, ...]
    names: Sequence[str]
    settings: Settings

    @classmethod
    def from_block(cls, block: Any) -> BlockLayout:
        """Return the layout of the `Block` `block`."""
        return cls(block.saved_tag, block.source, block.columns, block.names, block.settings)

    @cached_property
    def name_indices(self) -> pd.Index:
        """An index for looking up `names`."""
        return pd.Index(self.names, dtype=object)

    @cached_property
    def categories(self) -> dict[str, list[str]]:
        """The categories of each column of a categorical block.

        For each column in turn, `names` has "column=" for its blank, then "column=category" for each category.
        """
        categories: dict[str, list[str]] = {}
        for name in self.names:
            next_index = len(categories)
            if next_index < len(self.columns) and name == f"{self.columns[next_index]}=":
                column = self.columns[next_index]
                categories[column] = []
            else:
                categories[column].append(name[len(column) + 1 :])
        return categories

    @cached_property
    def category_lookups(self) -> dict[str, CategoryLookup]:
        """A lookup of each column's `categories`."""
        return {column: CategoryLookup(categories) for column, categories in self.categories.items()}

    @property
    def dtype(self) -> str:
        """The name of the floating-point type of the raw values."""
        return "float64" if self.settings.get("dtype") == "float64" else "float32"

    @property
    def is_encoded(self) -> bool:
        """Whether a `pretrained` net reads the block."""
        return "encoder" in self.settings

    @property
    def is_numeric(self) -> bool:
        """Whether the block holds plain numeric columns."""
        return self.source is None and self.kind == NUMERIC_TAG


BlockLayouts = Mapping[str, Sequence[BlockLayout]]  # by `get_input_key`
