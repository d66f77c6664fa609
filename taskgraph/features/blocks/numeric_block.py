"""Blocks of numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, override

import numpy as np

from taskgraph.features.blocks.base_block import Block, gather_features, select_rows
from taskgraph.features.blocks.block_layout import NUMERIC_TAG, BlockLayout
from taskgraph.features.lazy_matrix import Rows
from taskgraph.features.scaling import FLAG_KIND_COUNT, State, apply_scaling, fit_scaling

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class NumericBlock(Block):
    """Standardized numbers. A blank, or a sentinel such as -999, becomes the mean and sets a flag feature."""

    saved_tag: ClassVar[str] = NUMERIC_TAG
    full_precision_keys: ClassVar[tuple[str, ...]] = ("center", "low", "high")

    values: np.ndarray  # (row, column), NaN for blanks; float32, unless that would merge a column's values
    # A threshold on a "measurement" may be meaningful, and only a measurement is searched for sentinels. A "by-product"
    # is a number that a source adds, such as a text's length. The columns of an "embedding" only matter together.
    origin: Literal["measurement", "by-product", "embedding"] = "measurement"

    @override
    def fit(self, rows: np.ndarray, labels: np.ndarray) -> State:
        return fit_scaling(self.values, rows, labels if self.origin == "measurement" else None)

    @override
    def encode(self, state: State, rows: Rows = slice(None)) -> np.ndarray:
        return apply_scaling(select_rows(self.values, rows), state)

    @classmethod
    @override
    def get_export_states(cls, layout: BlockLayout, states: Sequence[State]) -> Sequence[State]:
        if any(len(state["flag_column"]) for state in states):
            return states
        return [{key: array for key, array in state.items() if not key.startswith("flag_")} for state in states]

    @staticmethod
    @override
    def encode_tensor(values: Tensor, state: Mapping[str, Tensor]) -> Tensor:
        import torch

        center, scale, low, high, limit = (
            state[key][:, :, None] for key in ("center", "scale", "low", "high", "limit")
        )
        values = values.to(center.dtype)
        is_known = values.abs() < torch.inf
        is_below = (values < low) & is_known
        is_above = (values > high) & is_known
        scaled = (values - center).float() * scale
        scaled = torch.where((scaled.abs() < torch.inf) & ~(is_below | is_above), scaled, 0)
        scaled = torch.minimum(torch.maximum(scaled, -limit), limit)
        if "flag_column" not in state:
            return scaled

        # Compute every possible flag as (member, flag kind * column, row), then gather those that each member fitted.
        all_flags = torch.cat([(~is_known).float().expand_as(scaled), is_below.float(), is_above.float()], 1)
        member_offsets = FLAG_KIND_COUNT * torch.arange(len(all_flags))[:, None]
        indices = (state["flag_kind"] + member_offsets) * len(values) + state["flag_column"]
        flags = gather_features(all_flags.flatten(0, 1), indices)
        flags = (flags - state["flag_center"][:, :, None]) * state["flag_scale"][:, :, None]
        return torch.cat([scaled, flags], 1)
