"""Evaluate small trees on many rows, with one bit for each row.

Traversing a tree costs several lookups for each row and level. Here each distinct split is evaluated on all rows at
once. The rows that reach a node are then a bitset, so one AND sends 64 rows to a child. For each row and tree, only the
lookup of the leaf's value remains.
"""

from typing import NamedTuple

import numpy as np

from taskgraph.models.weight_specs import Arrays

MAX_LEAVES = 256  # a leaf's index is one byte
WORD_BITS = 64
BLOCK_ROWS = 1024  # rows that are evaluated at once
LEAVES_PER_GROUP = 2048  # of trees that are evaluated together, so that their bitsets stay in the CPU cache
THRESHOLDS_PER_SET = 8  # thresholds on one feature, which are compared with one copy of its values
SETS_PER_CHUNK = 32  # threshold sets that are compared at once


class _TreeGroup(NamedTuple):
    """Some trees of one output. Nodes are numbered by depth: the roots, their left children, their right ones, etc."""

    output_index: int
    node_count: int
    depths: list[tuple[np.ndarray, np.ndarray]]  # at each depth, the internal nodes and the indices of their splits
    leaves: np.ndarray  # (leaf, tree) nodes, padded to a power of two with a node that no row reaches
    values: np.ndarray  # (tree, leaf)


class BitwiseForest:
    """One net's `forest` from `pack_trees`, which may be padded with zeros, laid out for bitwise evaluation."""

    def __init__(self, forest: Arrays) -> None:
        roots = forest["roots"]
        left = forest["left"]
        internal_nodes = np.flatnonzero(left > np.arange(len(left)))
        self.features, self.thresholds, split_indices = _deduplicate_splits(
            forest["feature"][internal_nodes], forest["threshold"][internal_nodes]
        )
        node_splits = np.zeros(len(left), np.intp)
        node_splits[internal_nodes] = split_indices
        tree_count = int(np.count_nonzero(roots))
        leaf_count = len(internal_nodes) + tree_count
        trees_per_group = max(1, LEAVES_PER_GROUP * tree_count // max(1, leaf_count))
        self.output_count = len(roots)
        self.groups: list[_TreeGroup] = []
        for output_index, padded_roots in enumerate(roots):
            output_roots = padded_roots[padded_roots > 0]
            if not len(output_roots):
                continue
            for group_roots in np.array_split(output_roots, -(-len(output_roots) // trees_per_group)):
                self.groups.append(_build_group(output_index, group_roots, left, node_splits, forest["value"]))

    @property
    def is_applicable(self) -> bool:
        """Whether no tree has more than `MAX_LEAVES` leaves."""
        return all(len(group.leaves) <= MAX_LEAVES for group in self.groups)

    @np.errstate()  # restores the buffer size on return
    def predict_sums(self, x: np.ndarray) -> np.ndarray:
        """Sum the trees on `x`, (feature, row), to (output, row)."""
        np.setbufsize(256)  # otherwise NumPy copies each threshold once for each row, to lengthen its inner loops
        sums = np.zeros((self.output_count, x.shape[1]), x.dtype)
        for start in range(0, x.shape[1], BLOCK_ROWS):
            split_bitsets = self._evaluate_splits(x[:, start : start + BLOCK_ROWS])
            block_sums = sums[:, start : start + BLOCK_ROWS]
            for group in self.groups:
                leaf_indices = _decode_leaf_indices(_propagate_rows(group, split_bitsets).take(group.leaves, 0))
                value_indices = leaf_indices + np.arange(0, group.values.size, len(group.leaves))[:, None]
                group_sums = group.values.take(value_indices, mode="wrap").sum(0)
                block_sums[group.output_index] += group_sums[: block_sums.shape[1]]
        return sums

    def _evaluate_splits(self, x: np.ndarray) -> np.ndarray:
        """Return (split, word) bitsets of the rows of `x` that exceed each threshold."""
        word_count = -(-x.shape[1] // WORD_BITS)
        padded = np.zeros((len(x), word_count * WORD_BITS), x.dtype)
        padded[:, : x.shape[1]] = x
        bitsets = np.empty((*self.thresholds.shape, padded.shape[1] // 8), np.uint8)
        for start in range(0, len(bitsets), SETS_PER_CHUNK):
            chunk = slice(start, start + SETS_PER_CHUNK)
            is_above = padded[self.features[chunk], None] > self.thresholds[chunk, :, None]
            bitsets[chunk] = np.packbits(is_above, bitorder="little").reshape(bitsets[chunk].shape)
        return bitsets.view(np.uint64).reshape(-1, word_count)


def _deduplicate_splits(features: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the distinct pairs of `features` and `thresholds` into sets of thresholds on one feature.

    Return each set's feature, the thresholds as (set, `THRESHOLDS_PER_SET`), and each pair's flat index in those.
    """
    order = np.lexsort([thresholds, features])
    features = features[order]
    thresholds = thresholds[order]
    starts_feature = np.diff(features, prepend=features[:1] - 1) != 0
    distinct_counts = np.cumsum(starts_feature | (thresholds != np.roll(thresholds, 1)))
    ranks = distinct_counts - np.maximum.accumulate(distinct_counts * starts_feature)  # within the feature
    set_indices = np.cumsum(starts_feature | (np.diff(ranks // THRESHOLDS_PER_SET, prepend=0) != 0)) - 1
    slots = ranks % THRESHOLDS_PER_SET
    set_features = np.zeros(set_indices.max(initial=-1) + 1, np.intp)
    set_features[set_indices] = features
    set_thresholds = np.zeros((len(set_features), THRESHOLDS_PER_SET), thresholds.dtype)
    set_thresholds[set_indices, slots] = thresholds
    split_indices = np.empty(len(order), np.intp)
    split_indices[order] = set_indices * THRESHOLDS_PER_SET + slots
    return set_features, set_thresholds, split_indices


def _build_group(
    output_index: int, roots: np.ndarray, left: np.ndarray, node_splits: np.ndarray, node_values: np.ndarray
) -> _TreeGroup:
    """Renumber the nodes under `roots` breadth first, and tabulate their leaves."""
    nodes_by_depth = [roots]
    trees_by_depth = [np.arange(len(roots))]
    depths = []
    offset = 0
    while len(internal := np.flatnonzero(left[nodes_by_depth[-1]] > nodes_by_depth[-1])):
        parents = nodes_by_depth[-1][internal]
        depths.append((offset + internal, node_splits[parents]))
        offset += len(nodes_by_depth[-1])
        nodes_by_depth.append(np.concatenate([left[parents], left[parents] + 1]))
        trees_by_depth.append(np.concatenate([trees_by_depth[-1][internal]] * 2))
    nodes = np.concatenate(nodes_by_depth)
    trees = np.concatenate(trees_by_depth)

    leaf_nodes = np.flatnonzero(left[nodes] == nodes)
    leaf_nodes = leaf_nodes[np.argsort(trees[leaf_nodes], stable=True)]
    leaf_trees = trees[leaf_nodes]
    leaf_indices = np.arange(len(leaf_nodes)) - np.searchsorted(leaf_trees, leaf_trees)  # within the tree
    padded_leaf_count = max(2, 1 << int(leaf_indices.max()).bit_length())
    leaves = np.full((padded_leaf_count, len(roots)), len(nodes))
    leaves[leaf_indices, leaf_trees] = leaf_nodes
    values = np.zeros((len(roots), padded_leaf_count), node_values.dtype)
    values[leaf_trees, leaf_indices] = node_values[nodes[leaf_nodes]]
    return _TreeGroup(output_index, len(nodes), depths, leaves, values)


def _propagate_rows(group: _TreeGroup, split_bitsets: np.ndarray) -> np.ndarray:
    """Return (node, word) bitsets of the rows that reach each node of `group`."""
    node_bitsets = np.empty((group.node_count + 1, split_bitsets.shape[1]), np.uint64)
    end = len(group.values)
    node_bitsets[:end] = ~np.uint64(0)  # every row reaches the roots
    node_bitsets[-1] = 0  # and none the padding node
    for parents, splits in group.depths:
        left_start = end
        right_start = left_start + len(parents)
        end = right_start + len(parents)
        parent_bitsets = node_bitsets.take(parents, 0)
        right_bitsets = np.bitwise_and(parent_bitsets, split_bitsets.take(splits, 0), out=node_bitsets[right_start:end])
        np.bitwise_xor(parent_bitsets, right_bitsets, out=node_bitsets[left_start:right_start])
    return node_bitsets


def _decode_leaf_indices(leaf_bitsets: np.ndarray) -> np.ndarray:
    """Convert `leaf_bitsets`, (leaf, tree, word), to (tree, row) leaf indices.

    Each pass finds the next most significant bit: whether the row's leaf is in the upper half of those remaining.
    """
    indices = np.zeros((leaf_bitsets.shape[1], leaf_bitsets.shape[2] * 8), np.uint64)  # eight rows in each element
    while half := len(leaf_bitsets) // 2:
        indices += indices
        in_upper_half = np.bitwise_or.reduce(leaf_bitsets[half:]).view(np.uint8)
        indices += np.unpackbits(in_upper_half, -1, bitorder="little").view(np.uint64)
        leaf_bitsets = leaf_bitsets[:half] | leaf_bitsets[half:]
    return indices.view(np.uint8)
