"""Decision trees as flat arrays, and their predictions in torch. Only training them needs LightGBM."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from taskgraph.models.layers import Weights
from taskgraph.models.trees.bitwise_forest import WORD_BITS, BitwiseForest
from taskgraph.models.weight_specs import Arrays

LEAF_THRESHOLD = 1e30  # no feature exceeds it, so a row stays at its leaf
TRAVERSAL_CHUNK_SIZE = 1 << 16  # trees times rows: few enough for the CPU cache
MIN_BITWISE_ROWS = 32  # from this many rows, `BitwiseForest` is faster than traversal
FOREST_ARRAYS = {"roots": 2, "feature": 1, "threshold": 1, "left": 1, "value": 1}  # the number of dimensions of each
_layout_cache = WeakIdKeyDictionary()  # by the "left" tensor of a stack


class Tree(NamedTuple):
    """Arrays by node, with the root first.

    A row moves to the node `left`, or to `left + 1` if its `feature` exceeds `threshold`. A leaf is its own `left`.
    """

    feature: np.ndarray  # a negative index counts from the end
    threshold: np.ndarray
    left: np.ndarray
    value: np.ndarray


EMPTY_TREE = Tree(np.zeros(1, int), np.full(1, LEAF_THRESHOLD), np.zeros(1, int), np.zeros(1))


def parse_lightgbm_trees(model_text: str) -> list[Tree]:
    """Parse LightGBM's `model_text`, in which a negative child is the bitwise complement of a leaf's index."""
    keys = "split_feature", "threshold", "left_child", "right_child", "leaf_value"
    trees = []
    for lines in zip(*(re.findall(f"\n{key}=(.*)", model_text) for key in keys), strict=True):
        # Each array ends with a zero, which index -1 selects for the nodes that it does not apply to.
        feature, threshold, left, right, value = (np.array([*line.split(), 0], float) for line in lines)
        root = 0 if len(left) > 1 else -1
        nodes = np.append(root, np.stack([left[:-1], right[:-1]], 1)).astype(int)
        is_leaf = nodes < 0
        split_indices = nodes.clip(-1)
        thresholds = np.where(is_leaf, np.float32(LEAF_THRESHOLD), _floor_to_float32(threshold[split_indices]))
        left_children = np.where(is_leaf, np.arange(len(nodes)), 1 + 2 * nodes)
        trees.append(Tree(feature[split_indices].astype(int), thresholds, left_children, value[(~nodes).clip(-1)]))
    return trees


def _floor_to_float32(thresholds: np.ndarray) -> np.ndarray:
    """Return the largest float32 at or below each of the float64 `thresholds`.

    A float32 feature exceeds the result exactly when it exceeds the threshold that LightGBM learned.
    """
    rounded = thresholds.astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)


def pack_trees(trees_by_output: Sequence[Sequence[Tree]]) -> Arrays:
    """Concatenate `trees_by_output` into `FOREST_ARRAYS`. Node 0 is a leaf of value 0, so zeros can pad "roots"."""
    roots = np.zeros((len(trees_by_output), max(1, *map(len, trees_by_output))), np.int32)
    shifted_trees = [EMPTY_TREE]
    node_count = 1
    for output_index, trees in enumerate(trees_by_output):
        for tree_index, tree in enumerate(trees):
            shifted_trees.append(tree._replace(left=tree.left + node_count))
            roots[output_index, tree_index] = node_count
            node_count += len(tree.left)
    arrays = (np.concatenate(parts) for parts in zip(*shifted_trees, strict=True))
    return {"roots": roots} | {
        name: array.astype(np.int32 if array.dtype.kind == "i" else np.float32)
        for name, array in zip(Tree._fields, arrays, strict=True)
    }


def sum_trees(weights: Weights, x: Tensor, max_depth: int) -> Tensor:
    """Sum the trees of `weights` on `x`, (net, feature, row), to (net, output, row)."""
    if torch.compiler.is_exporting() or not x.is_cpu:
        return _traverse_trees(weights, x, max_depth)
    features = x.detach().numpy()
    row_count = features.shape[2]
    if row_count < WORD_BITS:  # a small batch is padded with copies of its first row, which need no traversal
        row_count = 1 + np.flatnonzero((features != features[..., :1]).any((0, 1))).max(initial=0)
    if row_count >= MIN_BITWISE_ROWS and _is_immutable(weights):
        forests = _get_layout(_build_bitwise_forests, weights)
        if forests:
            net_sums = [forest.predict_sums(rows) for forest, rows in zip(forests, features, strict=True)]
            return torch.from_numpy(np.stack(net_sums))
    sums = _traverse_trees(weights, x[..., :row_count], max_depth)
    return torch.cat([sums, sums[..., :1].expand(-1, -1, x.shape[2] - row_count)], 2)


def _traverse_trees(weights: Weights, x: Tensor, max_depth: int) -> Tensor:
    """Compute `sum_trees` by moving all rows down all trees, one level at a time."""
    net_count, output_count, _ = weights["roots"].shape
    row_count = x.shape[2]
    is_exporting = torch.compiler.is_exporting()
    if is_exporting:
        roots, left, feature = _flatten_nets(weights, x.shape[1])
        root_chunks: Sequence[Tensor] = [roots]
    else:
        roots, left, feature = _get_layout(_flatten_nets, weights, x.shape[1])
        root_chunks = roots.split(max(1, TRAVERSAL_CHUNK_SIZE // (net_count * output_count * row_count)), 2)
    threshold = weights["threshold"].flatten()
    value = weights["value"].flatten()
    x = x.detach().contiguous()

    def look_up(array: Tensor, nodes: Tensor) -> Tensor:
        if is_exporting:
            return array[nodes.long()]
        return array.index_select(0, nodes.flatten()).view_as(nodes)  # faster than indexing

    sums = x.new_zeros(net_count, output_count, row_count)
    for root_chunk in root_chunks:
        nodes = root_chunk.flatten(1)[..., None].expand(-1, -1, row_count)
        for _ in range(max_depth):
            parents = nodes
            nodes = look_up(left, parents) + (x.gather(1, look_up(feature, parents)) > look_up(threshold, parents))
            if not is_exporting and x.is_cpu and torch.equal(nodes, parents):
                break
        sums = sums + look_up(value, nodes).unflatten(1, (output_count, -1)).sum(2)
    return sums


def _flatten_nets(weights: Weights, feature_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the roots, left children and non-negative features of all nets, with one numbering of their nodes."""
    left = weights["left"]
    offsets = torch.arange(len(left), device=left.device, dtype=torch.int32)[:, None] * left.shape[1]
    features = (weights["feature"] % feature_count).flatten().long()
    return weights["roots"] + offsets[..., None], (left + offsets).flatten(), features


def _build_bitwise_forests(weights: Weights) -> list[BitwiseForest]:
    """Build one `BitwiseForest` for each net in `weights`, or none if a tree has more than `MAX_LEAVES` leaves."""
    forests = [
        BitwiseForest({name: weights[name][net_index].numpy() for name in FOREST_ARRAYS})
        for net_index in range(len(weights["left"]))
    ]
    return forests if all(forest.is_applicable for forest in forests) else []


def _is_immutable(weights: Weights) -> bool:
    """Return whether `weights` are inference tensors. A user may load other weights into a compiled graph."""
    return weights["left"].is_inference()


def _get_layout[T](build_layout: Callable[..., T], weights: Weights, *sizes: int) -> T:
    """Return `build_layout(weights, *sizes)`, cached if the weights are immutable."""
    if not _is_immutable(weights):
        return build_layout(weights, *sizes)
    layouts = _layout_cache.setdefault(weights["left"], {})
    if (build_layout, sizes) not in layouts:
        layouts[build_layout, sizes] = build_layout(weights, *sizes)
    return layouts[build_layout, sizes]
