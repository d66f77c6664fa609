"""Structured decoding: choose the classes of a sequence's rows jointly, so that they form a tree or valid spans."""

from dataclasses import dataclass

import numpy as np

from taskgraph.metrics.tag_schemes import parse_tags
from taskgraph.schema import saved_as

MIN_DECODING_PROBABILITY = 1e-30  # keeps every log-probability finite
INVALID_TRANSITION_SCORE = -1e9  # a finite log-probability, so that a sequence with no valid path still has a best one


@saved_as(
    "Sequences",
    kind="kind",
    owners="sequence_ids",
    positions="positions",
    causal="causal",
    strict="strict",
    scheme="scheme",
)
@dataclass(frozen=True)
class Sequences:
    """The sequence and position of each row. For a task with `per`, the rows of one unit share a position.

    The classes of a pointer are offsets from the row to its head, and the middle class, an offset of 0, marks a root.
    """

    kind: str  # pointer, tree or spans
    sequence_ids: np.ndarray  # a code for each row's sequence
    positions: np.ndarray  # within the sequence, from 1
    causal: bool = False  # whether a row's tag must not depend on later rows
    strict: bool = True  # whether the classes must be well formed
    scheme: str = "IOB2"  # for spans: which of `tag_schemes.SCHEMES` defines well formed

    @property
    def is_pointer(self) -> bool:
        """Whether the classes are offsets to other rows, as opposed to span tags."""
        return self.kind != "spans"

    def sort_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the first row at each position, sorted by sequence and position, and each row's index among those."""
        keys = self.sequence_ids.astype(np.int64) * (self.positions.max(initial=0) + 1) + self.positions
        return np.unique(keys, return_index=True, return_inverse=True)[1:]

    def decode(self, classes: tuple[str, ...], probabilities: np.ndarray) -> np.ndarray:
        """Return each row's index in `classes`, from (row, class) `probabilities`.

        A sequence whose most probable classes are well formed keeps them.
        """
        if self.kind == "pointer" or not self.strict:
            return probabilities.argmax(1)
        rows, row_indices = self.sort_rows()
        decoded = probabilities.argmax(1)[rows]
        is_first = self.positions[rows] == 1
        sequence_ids = is_first.cumsum() - 1
        boundaries = np.append(np.flatnonzero(is_first), len(rows))
        if self.is_pointer:
            is_invalid = _find_tree_violations(decoded - len(classes) // 2, sequence_ids)
        else:
            tag_set = parse_tags(classes)
            assert tag_set
            allowed = tag_set.compute_transitions(self.scheme)
            is_invalid = ~allowed[np.where(is_first, -1, np.roll(decoded, 1)), decoded]
            is_invalid |= np.roll(is_first, -1) & ~allowed[decoded, -1]
        for sequence_id in np.unique(sequence_ids[is_invalid]):
            sequence = slice(*boundaries[sequence_id : sequence_id + 2])
            log_probabilities = np.log(probabilities[rows[sequence]].astype(float).clip(MIN_DECODING_PROBABILITY))
            if self.is_pointer:
                decoded[sequence] = _decode_tree(log_probabilities)
            else:
                decoded[sequence] = _decode_tags(log_probabilities, allowed, self.causal)
        return decoded[row_indices]


def _find_tree_violations(head_offsets: np.ndarray, sequence_ids: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that `head_offsets` connects to no root, or whose sequence has not exactly one."""
    ancestors = np.arange(len(head_offsets)) + head_offsets
    for _ in range(int(np.bincount(sequence_ids).max(initial=0)).bit_length()):  # pointer jumping
        ancestors = ancestors[ancestors]
    root_counts = np.bincount(sequence_ids, head_offsets == 0)
    return (head_offsets[ancestors] != 0) | (root_counts[sequence_ids] != 1)


def compute_transition_scores(allowed: np.ndarray) -> np.ndarray:
    """Return what each transition adds to a path's log-probability, from the boolean matrix `allowed`."""
    return np.where(allowed, 0, INVALID_TRANSITION_SCORE)


def _decode_tags(log_probabilities: np.ndarray, allowed: np.ndarray, causal: bool) -> np.ndarray:
    """Return the most probable valid tags for the (row, class) `log_probabilities`, by the Viterbi algorithm.

    `allowed` is (previous tag, tag), with the sequence boundary last. If `causal`, choose greedily instead, so that
    neither later rows nor the end of the sequence affect a tag.
    """
    transition_scores = compute_transition_scores(allowed)
    if causal:
        path = [-1]
        for row_scores in log_probabilities:
            path.append((row_scores + transition_scores[path[-1], :-1]).argmax())
        return np.array(path[1:])
    path_scores = log_probabilities[0] + transition_scores[-1, :-1]
    backpointers = []
    for row_scores in log_probabilities[1:]:
        totals = path_scores[:, None] + transition_scores[:-1, :-1]
        backpointers.append(totals.argmax(0))
        path_scores = totals.max(0) + row_scores
    path = [(path_scores + transition_scores[:-1, -1]).argmax()]
    for previous_tags in reversed(backpointers):
        path.append(previous_tags[path[-1]])
    return np.array(path[::-1])


def _decode_tree(log_probabilities: np.ndarray) -> np.ndarray:
    """Return the classes of the most probable tree for one sequence's (row, class) `log_probabilities`.

    The root is fixed first, as for `at`: it is the row with the largest margin in favor of the root class.
    """
    max_offset = log_probabilities.shape[1] // 2
    nodes = np.arange(len(log_probabilities))
    root_margins = log_probabilities[:, max_offset] - np.delete(log_probabilities, max_offset, 1).max(1)
    offsets = nodes - nodes[:, None]
    scores = np.take_along_axis(log_probabilities, (offsets + max_offset).clip(0, 2 * max_offset), 1)
    scores[(np.abs(offsets) > max_offset) | (offsets == 0)] = -np.inf
    return find_max_arborescence(scores, int(root_margins.argmax())) - nodes + max_offset


def find_max_arborescence(scores: np.ndarray, root: int) -> np.ndarray:
    """Return each node's head in the best tree for (node, head) `scores`, by the Chu-Liu/Edmonds algorithm.

    The head of `root` is itself. The implementation in networkx takes cubic time in Python, which is seconds for a
    long sentence.
    """
    node_count = len(scores)
    nodes = np.arange(node_count)
    scores = scores.copy()
    arcs = np.arange(node_count * node_count).reshape(node_count, node_count)  # the original arc of each score
    representatives = nodes.copy()  # the node into which each node has been contracted
    incoming_arcs = np.full(node_count, root * node_count + root)
    reaches_root = nodes == root
    contractions = []
    for start in range(node_count):
        path = [representatives[start]]
        while not reaches_root[path[-1]]:
            node = path[-1]
            head = scores[node].argmax()
            incoming_arcs[node] = arcs[node, head]
            if head not in path:
                path.append(head)
                continue
            # Contract the cycle into `head`, which takes the best arc to and from each other node.
            cycle = np.array(path[path.index(head) :])
            path = path[: path.index(head) + 1]
            contractions.append((cycle, incoming_arcs[cycle], representatives.copy()))
            scores[cycle] -= scores[cycle].max(1, keepdims=True)
            for score_view, arc_view in (scores, arcs), (scores.T, arcs.T):
                best_indices = cycle[score_view[cycle].argmax(0)], nodes
                best_scores = score_view[best_indices]
                score_view[cycle] = -np.inf
                score_view[head] = best_scores
                arc_view[head] = arc_view[best_indices]
            scores[head, head] = -np.inf
            representatives[np.isin(representatives, cycle)] = head
        reaches_root[path] = True
    # Expand each cycle: it keeps its arcs, except at the node where the arc from outside enters.
    for cycle, cycle_arcs, earlier_representatives in reversed(contractions):
        external_arc = incoming_arcs[cycle[0]]
        incoming_arcs[cycle] = cycle_arcs
        incoming_arcs[earlier_representatives[external_arc // node_count]] = external_arc
    return incoming_arcs % node_count
