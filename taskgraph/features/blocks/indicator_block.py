"""Blocks of categorical columns with few categories."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np

from taskgraph.features.blocks.base_block import Block, gather_features, select_rows
from taskgraph.features.lazy_matrix import Rows
from taskgraph.features.scaling import State, compute_flag_scale, iter_chunks
from taskgraph.runtime.memmap import gather_rows

if TYPE_CHECKING:
    from torch import Tensor

MAX_INDICATOR_CATEGORIES = 12  # a column with more is kept sparse
_CODE_COUNT = MAX_INDICATOR_CATEGORIES + 2  # with the blank, which is first, and the unknown category, which is last


@dataclass(frozen=True, eq=False)
class IndicatorBlock(Block):
    """Dense one-hot features, each standardized like a numeric column of 0 and 1.

    A column of `yes` and `no` therefore gives the same feature as a column of 1 and 0.
    """

    saved_tag: ClassVar[str] = "Indicators"

    values: np.ndarray  # (row, column): 0 for a blank, a category counted from 1, or -1 for an unknown one

    @override
    def fit(self, rows: np.ndarray, labels: np.ndarray) -> State:
        """Return each feature's column, and its value for each code. A category not seen in `rows` gets the mean."""
        columns = []
        lookup_tables = []
        for column, codes in enumerate(gather_rows(self.values, rows).T):
            frequencies = np.bincount(codes, minlength=_CODE_COUNT) / len(rows)
            seen_codes = np.flatnonzero(frequencies)
            if len(seen_codes) <= 2:
                seen_codes = seen_codes[1:]  # the indicator of the first is constant, or the other's complement
            for code in seen_codes:
                centered = (np.arange(len(frequencies)) == code) - frequencies[code]
                scaled = centered * compute_flag_scale(frequencies[code])
                columns.append(column)
                lookup_tables.append(scaled * (frequencies > 0))  # the mask gives unseen codes 0, which is the mean
        return {
            "column": np.array(columns, np.int32),
            "table": np.reshape(lookup_tables, (-1, _CODE_COUNT)).astype(np.float32),
        }

    @override
    def encode(self, state: State, rows: Rows = slice(None)) -> np.ndarray:
        codes = select_rows(self.values, rows)
        feature_indices = np.arange(len(state["column"]))
        encoded = np.empty((len(codes), len(feature_indices)), np.float32)
        for chunk in iter_chunks(*encoded.shape):
            encoded[chunk] = state["table"][feature_indices, codes[chunk, state["column"]]]
        return encoded

    @staticmethod
    @override
    def encode_tensor(values: Tensor, state: Mapping[str, Tensor]) -> Tensor:
        import torch

        codes = gather_features(values, state["column"])
        unknown_code = state["table"].shape[2] - 1
        return state["table"].gather(2, torch.where((codes < 0) | (codes > unknown_code), unknown_code, codes))
