"""Turns the blocks of a net's inputs into its features, with the states that one replica has fitted."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from scipy import sparse

from taskgraph.data.replica import Replica
from taskgraph.data.targets import Supervision
from taskgraph.data.units import Units
from taskgraph.features.block_pooling import InputPooling, pool_blocks
from taskgraph.features.blocks import (
    Block,
    EncoderInputBlock,
    IndicatorBlock,
    Matrix,
    NumericBlock,
    SparseCategoryBlock,
    State,
)
from taskgraph.features.feature_selection import select_features
from taskgraph.features.lazy_matrix import Dense, LazyMatrix, concatenate_columns, take_rows
from taskgraph.graph.options.node_options import TTest
from taskgraph.schema import saved_as

MAX_DENSIFIED_WIDTH = 64  # a sparse block with no more columns is faster dense


@saved_as("FeatureSet", inputs="inputs", selection="selection", pooling="pooling")
@dataclass(frozen=True)
class FeatureSet:
    """The `inputs` of a net, by `get_input_key`, and the name of any feature `selection` that is made on them."""

    inputs: tuple[str, ...] = ()
    selection: str = ""
    pooling: InputPooling | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys of the inputs after any `pooling`."""
        return tuple(f"{self.pooling} of {key}" for key in self.inputs) if self.pooling else self.inputs


@dataclass(frozen=True, eq=False)
class Features:
    """What a net reads of its inputs, with a row for each row of the table."""

    dense: Dense  # float32
    terms: sparse.csr_array  # all the sparse features: terms of texts, and one-hot categories
    is_embedding: np.ndarray  # a mask of the dense features that come from an embedding
    items: np.ndarray | None = None  # for an encoder: each row's text or file, or None
    # Returns, for each sparse feature, an id of its categorical column, or -1 for a term of a text.
    compute_column_ids: Callable[[], np.ndarray] = field(kw_only=True)
    units: Units | None = field(default=None, kw_only=True)

    def take(self, rows: np.ndarray, units: Units | None = None) -> Features:
        """Return the features of `rows`, which form `units`."""
        terms = self.terms[rows] if self.terms.shape[1] else _get_empty_terms(len(rows))
        items = None if self.items is None else self.items[rows]
        return replace(self, dense=take_rows(self.dense, rows), terms=terms, items=items, units=units)


@lru_cache(maxsize=8)
def _get_empty_terms(row_count: int) -> sparse.csr_array:
    return sparse.csr_array((row_count, 0), dtype=np.float32)


class Preprocessor:
    """Fits and encodes the `blocks` of a table with `row_count` rows.

    `states` holds the fitted state of each block under "<input key>|<block index>", and of each selection under
    "<input key>|<selection>". Dense features of more than `max_elements` elements are encoded lazily.
    """

    def __init__(
        self,
        blocks: Mapping[str, Sequence[Block]],
        row_count: int,
        states: dict[str, State],
        max_elements: float = math.inf,
        units: Units | None = None,
    ) -> None:
        self.blocks = dict(blocks)
        self.row_count = row_count
        self.states = states
        self.max_elements = max_elements
        self.units = units
        self._encoded: dict[str, list[Matrix]] = {}
        self._features: dict[FeatureSet, Features] = {}

    def fit(
        self, feature_set: FeatureSet, replica: Replica, rule: TTest | None, supervision: Supervision | None
    ) -> None:
        """Fit the missing states of `feature_set` on the training rows of `replica`.

        With a selection `rule`, features are tested against the targets of `supervision`.
        """
        rows = replica.weighted_train
        if feature_set.pooling and self.units:
            self.fit(FeatureSet(feature_set.inputs), replica, None, None)  # the drift check needs the unpooled states
            rows = np.unique(self.units.get_first_rows(feature_set.pooling.level)[rows])
            feature_set = self._add_pooled_inputs(feature_set)
        for key in feature_set.inputs:
            for index, block in enumerate(self.blocks[key]):
                if f"{key}|{index}" not in self.states:
                    self.states[f"{key}|{index}"] = block.fit(rows, replica.value_labels)
            selection_key = f"{key}|{feature_set.selection}"
            if rule and supervision and selection_key not in self.states:
                kept = select_features(self._encode_input(key), replica.get_targets(supervision), replica.train, rule)
                self.states[selection_key] = {"keep": kept}

    def get_states(self, feature_set: FeatureSet) -> dict[str, State]:
        """Return the fitted states that `feature_set` uses."""
        state_keys = [
            f"{key}|{suffix}"
            for key in (*feature_set.inputs, *self._add_pooled_inputs(feature_set).inputs)
            for suffix in (*range(len(self.blocks[key])), feature_set.selection)
        ]
        return {state_key: self.states[state_key] for state_key in state_keys if state_key in self.states}

    def transform(self, feature_set: FeatureSet) -> Features:
        """Return the features of the fitted `feature_set` for all the rows. The result is cached."""
        if feature_set not in self._features:
            features = self._build_features(self._add_pooled_inputs(feature_set))
            self._features[feature_set] = replace(features, units=self.units)
        return self._features[feature_set]

    def _add_pooled_inputs(self, feature_set: FeatureSet) -> FeatureSet:
        """Add the pooled blocks of `feature_set` as inputs, and return the equivalent feature set of those."""
        for key, pooled_key in zip(feature_set.inputs, feature_set.keys, strict=True):
            if pooled_key not in self.blocks:
                self.blocks[pooled_key] = pool_blocks(self.blocks[key], feature_set.pooling, self.units)
        return FeatureSet(feature_set.keys, feature_set.selection)

    def _encode_input(self, key: str) -> list[Matrix]:
        if key not in self._encoded:
            blocks = enumerate(self.blocks[key])
            self._encoded[key] = [self._encode_block(block, self.states[f"{key}|{index}"]) for index, block in blocks]
        return self._encoded[key]

    def _encode_block(self, block: Block, state: State) -> Matrix:
        """Encode `block` with `state`, lazily if it is dense and has more than `max_elements` elements."""
        if isinstance(block, NumericBlock | IndicatorBlock) and block.element_count > self.max_elements:
            width = block.encode(state, slice(1)).shape[1]
            return LazyMatrix(partial(block.encode, state), (self.row_count, width))
        return block.encode(state)

    def _build_features(self, feature_set: FeatureSet) -> Features:
        """Encode each block of `feature_set`, apply its selection, and join the dense and the sparse results."""
        blocks = [block for key in feature_set.inputs for block in self.blocks[key]]
        parts = []
        for key in feature_set.inputs:
            parts += _apply_selection(self._encode_input(key), key, feature_set, self.states)
        no_dense = np.empty((self.row_count, 0), np.float32)
        no_terms = _get_empty_terms(self.row_count)
        if blocks and isinstance(blocks[0], EncoderInputBlock):
            items = blocks[0].values
            return Features(no_dense, no_terms, np.zeros(0, bool), items, compute_column_ids=partial(np.zeros, 0, int))

        embedding_masks = [
            np.full(part.shape[1], getattr(block, "origin", "") == "embedding")
            for block, part in zip(blocks, parts, strict=True)
            if _is_dense(part)
        ]
        if parts and not any(part.shape[1] for part in parts):  # no term of the text was frequent enough
            parts = [np.zeros((self.row_count, 1), np.float32)]
            embedding_masks = [np.zeros(1, bool)]
        dense_parts = [part for part in parts if _is_dense(part)] or [no_dense]
        sparse_parts: list[Any] = [part for part in parts if not _is_dense(part)] or [no_terms]
        return Features(
            concatenate_columns(dense_parts, self.max_elements),
            sparse_parts[0] if len(sparse_parts) == 1 else sparse.hstack(sparse_parts, format="csr"),
            np.concatenate([np.zeros(0, bool), *embedding_masks]),
            compute_column_ids=partial(_compute_column_ids, feature_set, self.blocks, self.states, self._encoded),
        )


def _compute_column_ids(
    feature_set: FeatureSet,
    blocks: Mapping[str, Sequence[Block]],
    states: Mapping[str, State],
    encoded: Mapping[str, list[Matrix]],
) -> np.ndarray:
    """Return an id of the categorical column of each sparse feature of `feature_set`, or -1 for a term of a text.

    This is not a method, since `Features` would then form a reference cycle with its `Preprocessor`. That would keep
    each chunk of a long table in memory until a garbage collection.
    """
    sparse_ids = [np.zeros(0, int)]
    next_id = 0
    for key in feature_set.inputs:
        ids_by_block: list[Matrix] = []  # one row each, so that the selection applies to them as to the features
        for index, (block, part) in enumerate(zip(blocks[key], encoded[key], strict=True)):
            if isinstance(block, SparseCategoryBlock):
                ids_by_block.append(next_id + block.column_indices[None, states[f"{key}|{index}"]["keep"]])
                next_id += len(block.columns)
            else:
                ids_by_block.append(np.full((1, part.shape[1]), -1))
        for ids, part in zip(_apply_selection(ids_by_block, key, feature_set, states), encoded[key], strict=True):
            if sparse.issparse(part) and ids.shape[1] > MAX_DENSIFIED_WIDTH:
                sparse_ids.append(np.asarray(ids)[0])
    return np.concatenate(sparse_ids)


def _is_dense(part: Matrix) -> bool:
    return not sparse.issparse(part) or part.shape[1] <= MAX_DENSIFIED_WIDTH


def _apply_selection(
    parts: list[Matrix], key: str, feature_set: FeatureSet, states: Mapping[str, State]
) -> list[Matrix]:
    """Return the columns that the selection of `feature_set` keeps of `parts`, which are the input `key`'s."""
    if not feature_set.selection:
        return parts
    kept = states[f"{key}|{feature_set.selection}"]["keep"]  # indices into all the parts, side by side
    selected = []
    for part in parts:
        columns = kept[(kept >= 0) & (kept < part.shape[1])]
        selected.append(part.select_columns(columns) if isinstance(part, LazyMatrix) else part[:, columns])
        kept = kept - part.shape[1]
    return selected
