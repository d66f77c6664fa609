"""Blocks of categorical columns with many categories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np
from scipy import sparse

from taskgraph.features.blocks.base_block import Block, Matrix, count_nonzero_rows, gather_features
from taskgraph.features.blocks.block_layout import BlockLayout
from taskgraph.features.scaling import State
from taskgraph.runtime.memmap import spill_sparse

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class SparseCategoryBlock(Block):
    """Sparse one-hot features, one for each category that occurs in the training rows.

    A category of more than half the rows gets none, or its weight would dominate each step at the expense of the
    rare ones.
    """

    saved_tag: ClassVar[str] = "Categories"

    values: sparse.csr_array

    @cached_property
    def column_indices(self) -> np.ndarray:
        """The index of each category's column. A column's first category is its blank."""
        blank_names = {f"{column}=" for column in self.columns}
        return np.cumsum([name in blank_names for name in self.names]) - 1

    @override
    def fit(self, rows: np.ndarray, labels: np.ndarray) -> State:
        counts = count_nonzero_rows(self.values, rows)
        return {"keep": np.flatnonzero((counts > 0) & (counts <= len(rows) / 2)).astype(np.int32)}

    @override
    def encode(self, state: State) -> Matrix:
        return spill_sparse(self.values[:, state["keep"]])

    @classmethod
    @override
    def get_export_states(cls, layout: BlockLayout, states: Sequence[State]) -> Sequence[State]:
        code_counts = [1 + len(categories) for categories in layout.categories.values()]
        columns = np.repeat(np.arange(len(code_counts)), code_counts)
        codes = np.concatenate([np.arange(count) for count in code_counts])
        return [{"column": columns[state["keep"]], "code": codes[state["keep"]]} for state in states]

    @staticmethod
    @override
    def encode_tensor(values: Tensor, state: Mapping[str, Tensor]) -> Tensor:
        """Encode the codes in `values`: 0 for a blank, or a category counted from 1. Any other sets no feature."""
        return (gather_features(values, state["column"]) == state["code"][:, :, None]).float()
