"""Blocks of term counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np
from scipy import sparse

from taskgraph.features.blocks.base_block import Block, Matrix, count_nonzero_rows, gather_features
from taskgraph.features.scaling import State

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class TermBlock(Block):
    """TF-IDF with L2-normalized rows, over the vocabulary of the training rows."""

    saved_tag: ClassVar[str] = "Terms"

    values: sparse.csr_array  # term frequencies
    min_df: int
    max_features: int | None

    @property
    @override
    def width(self) -> int:
        return min(len(self.names), self.max_features or len(self.names))

    @override
    def fit(self, rows: np.ndarray, labels: np.ndarray) -> State:
        document_frequencies = count_nonzero_rows(self.values, rows)
        kept = np.flatnonzero(document_frequencies >= self.min_df)
        if self.max_features and len(kept) > self.max_features:
            by_frequency = np.argsort(-document_frequencies[kept], kind="stable")
            kept = np.sort(kept[by_frequency[: self.max_features]])
        idf = np.log((1 + len(rows)) / (1 + document_frequencies[kept])) + 1
        return {"keep": kept.astype(np.int32), "idf": idf.astype(np.float32)}

    @override
    def encode(self, state: State) -> Matrix:
        terms = self.values[:, state["keep"]]
        terms.data *= state["idf"][terms.indices]
        squares = sparse.csr_array((terms.data**2, terms.indices, terms.indptr), terms.shape)
        norms = np.sqrt(squares @ np.ones(terms.shape[1], np.float32))
        terms.data /= np.repeat(norms, np.diff(terms.indptr))
        return terms

    @staticmethod
    @override
    def encode_tensor(values: Tensor, state: Mapping[str, Tensor]) -> Tensor:
        if not len(values):  # no term reached `min_df`
            return values.new_zeros(len(state["keep"]), 1, values.shape[1])
        terms = gather_features(values, state["keep"]) * state["idf"][:, :, None]
        return terms / terms.square().sum(1, keepdim=True).sqrt().clamp(min=1e-30)
