"""The feature matrices of the baselines, built from all the inputs that a goal depends on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from scipy import sparse

from taskgraph.features.block_pooling import pool_blocks
from taskgraph.features.blocks import Block, EncoderInputBlock, IndicatorBlock, MediaBlock, State, TermBlock
from taskgraph.features.feature_selection import compute_f_statistics
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.plan import get_input_key
from taskgraph.models.compiler import get_input_pooling

type Matrix = np.ndarray | sparse.csr_array  # fully in memory, as scikit-learn and LightGBM require

MAX_DENSIFIED_COLUMNS = 256  # up to this many sparse columns, a dense matrix is faster
MAX_TREE_TERMS = 600  # terms that the boosted trees read
MIN_TERM_ROWS = 5  # a term in fewer training rows ranks last for the boosted trees


def collect_input_blocks(data: VariantData, goal: str) -> list[Block]:
    """Return the blocks of the inputs upstream of `goal`, pooled over its units if it has a `per`.

    Text is represented by its terms. Images and audio have none, so they use their encoder's frozen embeddings.
    """
    upstream = data.plan.find_upstream([goal])
    keys = dict.fromkeys(get_input_key(node) for name, node in data.plan.inputs.items() if name in upstream)
    blocks = [block for key in keys for block in data.blocks[key]]
    for name, usage in data.encoders.items():
        if name not in upstream:
            continue
        input_blocks = data.blocks[get_input_key(data.plan.inputs[usage.input])]
        if any(isinstance(block, MediaBlock) for block in input_blocks):
            (block,) = data.blocks[usage.tuning.key if usage.tuning else usage.keys[0]]
            if usage.tuning and isinstance(block, EncoderInputBlock):
                from taskgraph.features.sources.encoder_blocks import build_frozen_block

                block = build_frozen_block(block, usage.tuning.reference, torch.device("cpu"))
            blocks.append(block)
    blocks = [block for block in blocks if not isinstance(block, MediaBlock)]
    return list(pool_blocks(blocks, get_input_pooling(data.plan.tasks[goal]), data.dataset.units))


@dataclass(frozen=True)
class BaselineFeatures:
    """Encoded feature blocks, each with a row for every row of the table."""

    tabular: list[Matrix]  # standardized numbers, and category indicators
    terms: list[Matrix]  # TF-IDF

    @classmethod
    def fit(cls, blocks: Sequence[Block], rows: np.ndarray, value_labels: np.ndarray) -> BaselineFeatures:
        """Fit each of `blocks` on the training `rows`, passing `value_labels` on to it, and encode all rows."""
        matrices = [_encode_block(block, block.fit(rows, value_labels)) for block in blocks]
        tabular = []
        terms = []
        for block, matrix in zip(blocks, matrices, strict=True):
            if not matrix.shape[1]:
                continue
            if isinstance(block, TermBlock):
                terms.append(matrix)
            else:
                tabular.append(matrix)
        return cls(tabular or [np.zeros((matrices[0].shape[0], 1), np.float32)], terms)

    def build_linear_matrix(self, rows: np.ndarray) -> Matrix:
        """Return the features for a linear model, without the terms that none of the training `rows` has.

        One penalty applies to all weights, so the dense features are scaled down to match rows of terms of norm 1.
        """
        dense_width = sum(matrix.shape[1] for matrix in self.tabular if isinstance(matrix, np.ndarray))
        scale = np.float32(max(dense_width, 10) ** -0.5 if self.terms else 1)
        tabular = [matrix * scale if isinstance(matrix, np.ndarray) else matrix for matrix in self.tabular]
        terms = [matrix[:, np.unique(sparse.csr_array(matrix)[rows].indices)] for matrix in self.terms]
        return _stack_columns([*tabular, *terms]).astype(np.float64)

    def build_tree_matrix(self, rows: np.ndarray, labels: np.ndarray, is_classification: bool) -> Matrix:
        """Return the features for boosted trees, with the terms of highest F statistic for the `labels` of `rows`."""
        if not self.terms:
            return _stack_columns(self.tabular)
        terms = sparse.hstack([sparse.csr_array(matrix) for matrix in self.terms], format="csr")
        train_terms = terms[rows]
        is_frequent = np.bincount(train_terms.indices, minlength=terms.shape[1]) >= MIN_TERM_ROWS
        f_statistics = compute_f_statistics([train_terms], labels, is_classification)[0]
        selected = np.argsort(-f_statistics * is_frequent, kind="stable")[:MAX_TREE_TERMS]
        return _stack_columns([*self.tabular, terms[:, np.sort(selected)]])


def _encode_block(block: Block, state: State) -> Matrix:
    """Encode `block` with its fitted `state`.

    Indicators are rescaled to a range of 1. Standardized, the rarest category would have the weakest penalty.
    """
    if isinstance(block, IndicatorBlock):
        return block.encode(state) / np.ptp(state["table"], 1)
    return cast(Matrix, block.encode(state))  # no block returns a lazy matrix


def _stack_columns(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate `matrices` horizontally, into a dense array unless they have many sparse columns."""
    if sum(matrix.shape[1] for matrix in matrices if sparse.issparse(matrix)) <= MAX_DENSIFIED_COLUMNS:
        return np.hstack([matrix if isinstance(matrix, np.ndarray) else matrix.toarray() for matrix in matrices])
    return sparse.hstack([sparse.csr_array(matrix) for matrix in matrices], format="csr")
