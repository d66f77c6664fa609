"""The interface of a block, and helpers that several kinds share.

`check` reads blocks without importing torch, so the torch transforms import it only when they are called.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy import sparse

from taskgraph.features.blocks.block_layout import BlockLayout
from taskgraph.features.lazy_matrix import Dense, Rows
from taskgraph.features.scaling import State
from taskgraph.graph.options.source_options import InputSource
from taskgraph.schema import Settings

if TYPE_CHECKING:
    from torch import Tensor


type Matrix = Dense | sparse.csr_array


@dataclass(frozen=True, eq=False)
class Block(ABC):
    """The raw `values` of some features for every row of a table, and the `names` of those features.

    `columns`, `source` and `settings` say how it was read, so that a saved run can read new rows in the same way.
    """

    saved_tag: ClassVar[str]  # the name of the class in a run directory
    full_precision_keys: ClassVar[tuple[str, ...]] = ()  # state that stays float64 in the export of float64 values

    names: Sequence[str]
    values: Any
    columns: tuple[str, ...] = field(default=(), kw_only=True)
    source: InputSource | None = field(default=None, kw_only=True)  # None for plain columns
    settings: Settings = field(default_factory=dict, kw_only=True)  # empty in format 1

    @property
    def width(self) -> int:
        """The maximum number of encoded features."""
        return len(self.names)

    @property
    def element_count(self) -> int:
        """The approximate number of elements that the encoded block stores."""
        return self.values.size if sparse.issparse(self.values) else len(self.values) * self.width

    @abstractmethod
    def fit(self, rows: np.ndarray, labels: np.ndarray) -> State:
        """Return the state fitted on the training `rows`: plain arrays, which are saved with the weights.

        `labels` (table row, label) has the regression labels. They only decide whether a long tail is clipped.
        """

    @abstractmethod
    def encode(self, state: State) -> Matrix:
        """Return the features (row, feature). Those of a row depend only on its own values and on `state`."""

    @classmethod
    def get_export_states(cls, layout: BlockLayout, states: Sequence[State]) -> Sequence[State]:
        """Return the arrays that `encode_tensor` needs, given each member's fitted state in `states`."""
        return states

    @staticmethod
    def encode_tensor(values: Tensor, state: Mapping[str, Tensor]) -> Tensor:
        """Do what `encode` does in torch, from raw `values` (column, row) to (member, feature, row).

        `state` has the members' export states, stacked along a first axis. Members that keep fewer features are
        padded at the end, and nothing reads the padding.
        """
        raise NotImplementedError


def gather_features(values: Tensor, indices: Tensor) -> Tensor:
    """Select from `values` (feature, row) by `indices` (member, feature), and return (member, feature, row)."""
    return values.index_select(0, indices.flatten()).unflatten(0, tuple(indices.shape))


def select_rows(values: np.ndarray, rows: Rows) -> np.ndarray:
    """Return `values[rows]`. For an array of `rows`, `take` is faster than indexing."""
    return values[rows] if isinstance(rows, slice) else values.take(rows, 0)


def count_nonzero_rows(values: sparse.csr_array, rows: np.ndarray) -> np.ndarray:
    """Return, for each column of `values`, how many of `rows` have an entry in it."""
    return np.bincount(values[rows].indices, minlength=values.shape[1])
