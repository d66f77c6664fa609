"""Span and tree decoding as tensor operations, for exports.

`metrics.decoding` decodes one sequence at a time with Python control flow, which an exported graph cannot hold. These
functions give the same classes for a padded batch. Each takes `log_probabilities` as (sequence, position, class) and
`is_row` as (sequence, position), which is False for the padding at the end of a sequence.
"""

import torch
from torch import Tensor

from taskgraph.data.unit_reader import MAX_POINTER_ROWS

NOT_SELECTED = 2**30  # later than any iteration


def decode_tags(log_probabilities: Tensor, is_row: Tensor, transition_scores: Tensor) -> Tensor:
    """Return the most probable tags by the Viterbi algorithm.

    `transition_scores` is (previous tag, tag), with the sequence boundary last.
    """
    length, tag_count = log_probabilities.shape[1:]
    inner_scores = transition_scores[:-1, :-1].clone()
    tag_indices = torch.arange(tag_count)

    def extend_paths(step: Tensor, path_scores: Tensor, backpointers: Tensor) -> tuple[Tensor, ...]:
        best_scores, previous_tags = (path_scores[:, :, None] + inner_scores).max(1)
        is_active = _read_step(is_row, step)[:, None]
        path_scores = torch.where(is_active, best_scores + _read_step(log_probabilities, step), path_scores)
        previous_tags = torch.where(is_active, previous_tags, tag_indices)
        return step + 1, path_scores, _write_step(backpointers, step, previous_tags)

    _, path_scores, backpointers = torch.while_loop(
        lambda step, *_: step < length,
        extend_paths,
        (
            torch.ones((), dtype=torch.int64),
            log_probabilities[:, 0] + transition_scores[-1, :-1],
            torch.zeros(log_probabilities.shape, dtype=torch.int64),
        ),
    )

    def trace_paths(step: Tensor, tags: Tensor, paths: Tensor) -> tuple[Tensor, ...]:
        index = length - 1 - step
        previous_tags = _read_step(backpointers, index).gather(1, tags[:, None])[:, 0]
        return step + 1, previous_tags, _write_step(paths, index, tags)

    last_tags = (path_scores + transition_scores[:-1, -1]).argmax(1)
    state = torch.zeros((), dtype=torch.int64), last_tags, torch.zeros(is_row.shape, dtype=torch.int64)
    return torch.while_loop(lambda step, *_: step < length, trace_paths, state)[2]


def decode_tags_causally(log_probabilities: Tensor, is_row: Tensor, transition_scores: Tensor) -> Tensor:
    """Return tags that are chosen greedily, so that no later row affects a tag. See `decode_tags` for the arguments."""
    sequence_count, length, tag_count = log_probabilities.shape
    next_scores = transition_scores[:, :-1].clone()

    def choose_tags(step: Tensor, previous_tags: Tensor, paths: Tensor) -> tuple[Tensor, ...]:
        tags = (_read_step(log_probabilities, step) + next_scores.index_select(0, previous_tags)).argmax(1)
        return step + 1, tags, _write_step(paths, step, tags)

    boundary_tags = torch.full((sequence_count,), tag_count)
    state = torch.zeros((), dtype=torch.int64), boundary_tags, torch.zeros(is_row.shape, dtype=torch.int64)
    return torch.while_loop(lambda step, *_: step < length, choose_tags, state)[2]


def decode_trees(log_probabilities: Tensor, is_row: Tensor) -> Tensor:
    """Return the classes, which are distances to heads, of the most probable tree below the most probable root."""
    sequence_count, length, class_count = log_probabilities.shape
    max_distance = class_count // 2
    nodes = torch.arange(length)
    best_arc_scores = (
        torch.where(torch.arange(class_count) == max_distance, -torch.inf, log_probabilities).max(2).values
    )
    root_scores = torch.where(is_row, log_probabilities[:, :, max_distance] - best_arc_scores, -torch.inf)
    needs_head = is_row & (nodes != root_scores.argmax(1)[:, None])
    distances = nodes - nodes[:, None]
    arc_classes = (distances + max_distance).clamp(0, 2 * max_distance).expand(sequence_count, length, length)
    is_arc = (distances.abs() <= max_distance) & is_row[:, None, :]
    arc_scores = torch.where(is_arc, log_probabilities.gather(2, arc_classes), -torch.inf)
    heads = _expand_cycles(_contract_cycles(arc_scores, needs_head), needs_head)
    return heads - nodes + max_distance


def _contract_cycles(arc_scores: Tensor, needs_head: Tensor) -> Tensor:
    """Run the contraction phase of the Chu-Liu-Edmonds algorithm on (sequence, node, head) `arc_scores`.

    Return the iteration in which each arc first became the best one into its component, or `NOT_SELECTED`.
    """
    nodes = torch.arange(arc_scores.shape[1])

    def contract(
        iteration: Tensor, changed: Tensor, components: Tensor, scores: Tensor, selection_times: Tensor
    ) -> tuple[Tensor, ...]:
        same_component = components[:, :, None] == components[:, None, :]
        node_scores, heads = torch.where(same_component, -torch.inf, scores).max(2)
        component_scores, entry_nodes = torch.where(same_component, node_scores[:, None, :], -torch.inf).max(2)
        is_selected = (needs_head & (entry_nodes == nodes))[:, :, None] & (heads[:, :, None] == nodes)
        selection_times = torch.where(is_selected & (selection_times == NOT_SELECTED), iteration, selection_times)
        scores = scores - torch.where(needs_head, component_scores, 0)[:, :, None]
        parents = torch.where(needs_head, components.gather(1, heads.gather(1, entry_nodes)), components)
        merged = _merge_cycles(components, parents)
        return iteration + 1, (merged != components).sum(), merged, scores, selection_times

    state = (
        torch.zeros((), dtype=torch.int64),
        torch.ones((), dtype=torch.int64),
        nodes + torch.zeros(needs_head.shape, dtype=torch.int64),
        arc_scores,
        torch.full(arc_scores.shape, NOT_SELECTED),
    )
    return torch.while_loop(lambda _, changed, *rest: changed > 0, contract, state)[4]


def _merge_cycles(components: Tensor, parents: Tensor) -> Tensor:
    """Return `components` with those on each cycle of `parents` given their lowest label, by pointer jumping."""
    ancestors = parents
    lowest_labels = parents
    for _ in range(MAX_POINTER_ROWS.bit_length()):
        lowest_labels = torch.minimum(lowest_labels, lowest_labels.gather(1, ancestors))
        ancestors = ancestors.gather(1, ancestors)
    is_on_cycle = torch.zeros_like(ancestors).scatter(1, ancestors, torch.ones_like(ancestors))
    return torch.where(is_on_cycle.gather(1, components) > 0, lowest_labels, components)


def _expand_cycles(selection_times: Tensor, needs_head: Tensor) -> Tensor:
    """Return each node's head, or the node itself for a root, from the result of `_contract_cycles`.

    The tree grows from the root by the earliest selected arc. The arcs within a cycle were selected before any arc into
    it, so each cycle is entered exactly once.
    """
    length = selection_times.shape[1]
    nodes = torch.arange(length)

    def attach_node(step: Tensor, is_pending: Tensor, keys: Tensor, heads: Tensor) -> tuple[Tensor, ...]:
        next_nodes = torch.where(is_pending, keys, NOT_SELECTED).argmin(1)[:, None]
        is_pending = is_pending & (nodes != next_nodes)
        new_keys = selection_times.gather(2, next_nodes[:, :, None].expand(-1, length, 1))[:, :, 0]
        is_earlier = is_pending & (new_keys < keys)
        return step + 1, is_pending, torch.where(is_earlier, new_keys, keys), torch.where(is_earlier, next_nodes, heads)

    keys, heads = torch.where(needs_head[:, None, :], NOT_SELECTED, selection_times).min(2)
    state = torch.ones((), dtype=torch.int64), needs_head, keys, torch.where(needs_head, heads, nodes)
    return torch.while_loop(lambda step, *_: step < length, attach_node, state)[3]


def _read_step(values: Tensor, step: Tensor) -> Tensor:
    """Return `values[:, step]`."""
    return values.index_select(1, step[None])[:, 0]


def _write_step(values: Tensor, step: Tensor, update: Tensor) -> Tensor:
    """Return a copy of `values` with `update` at `[:, step]`."""
    return values.scatter(1, step.expand_as(update[:, None]), update[:, None])
