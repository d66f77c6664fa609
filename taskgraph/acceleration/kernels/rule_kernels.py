"""The kernel of `models.trees.rule_features`."""

import numpy as np

from taskgraph.acceleration.kernels import LANES
from taskgraph.acceleration.kernels.jit import ANY_LAYOUT, C_LAYOUT, compile_kernel
from taskgraph.acceleration.kernels.simd import full, load, multiply_add, store, where_positive


@compile_kernel(f"void({C_LAYOUT}, {ANY_LAYOUT}, {ANY_LAYOUT}, {ANY_LAYOUT}, f4[::1], i8[:, ::1], {C_LAYOUT})")
def rule_features(
    x: np.ndarray,
    columns: np.ndarray,
    thresholds: np.ndarray,
    center: np.ndarray,
    dropout_masks: np.ndarray,
    mask_offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each tree node's decision, minus `center` and times its dropout mask, to `out` (net, rule, row).

    `x` is (replica, feature, row), and `columns` and `thresholds` are (net, node, tree). A decision is 1 if the value
    exceeds the threshold, -1 if not, and 0 if the row does not reach the node. A rule's mask starts in `dropout_masks`
    at its entry of `mask_offsets`. `x` needs at least `LANES` rows, because the last vector overlaps the one before.
    """
    net_count, node_count, tree_count = columns.shape
    row_count = x.shape[2]
    # Trees are evaluated one at a time, so this stays in the CPU cache. The last row is a virtual parent of the root.
    decisions = np.ones((node_count + 1, row_count), np.float32)
    zero = full(0, LANES)
    one = full(1, LANES)
    two = full(2, LANES)
    minus_one = full(-1, LANES)
    for net in range(net_count):
        replica = net // (net_count // len(x))
        for tree in range(tree_count):
            layer_width = 1  # the number of nodes at this node's depth
            for node in range(node_count):
                if node == 2 * layer_width - 1:
                    layer_width *= 2
                # At each depth, the left children come first, and then the right children.
                is_right_child = 2 * (node + 1) >= 3 * layer_width
                parent = node_count
                if node:
                    parent = node - (layer_width if is_right_child else layer_width // 2)
                side = full(1 if is_right_child or not node else -1, LANES)
                rule = node * tree_count + tree
                column = int(columns[net, node, tree])
                threshold = full(thresholds[net, node, tree], LANES)
                negated_center = full(-center[net, rule, 0], LANES)
                mask_offset = mask_offsets[net, rule]
                for start in range(0, row_count, LANES):
                    row = min(start, row_count - LANES)
                    margin = multiply_add(load(x, (replica, column, row), LANES), threshold, minus_one)
                    sign = multiply_add(minus_one, where_positive(margin, one), two)
                    reached = multiply_add(zero, load(decisions, (parent, row), LANES), side)
                    decision = where_positive(reached, sign)
                    store(decisions, (node, row), decision)
                    mask = load(dropout_masks, (mask_offset + row,), LANES)
                    centered = multiply_add(negated_center, decision, one)
                    store(out, (net, rule, row), multiply_add(zero, centered, mask))
