"""Nearest neighbors in near-linear time, by exact search within the leaves of a random projection tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

BATCH_SIZE = 1 << 14  # points that are projected at once
EXACT_LEAF_SIZE = 1024  # points, up to which all pairs are compared
QUERY_COUNT = 1000  # points, which resolve the distribution of nearest-neighbor distances
FAST_LEAF_SIZE = 256  # points in a leaf, where many trees are searched
TREE_COUNT = 8  # searched for the nearest targets
MAX_ROUND_COUNT = 60
MIN_ROUND_GAIN = 0.001  # fraction of all merges, below which a round of an approximate search is the last


@dataclass(frozen=True)
class NeighborGraph:
    """Each point's nearest neighbors, and an average-linkage dendrogram, both within the leaves of one tree."""

    neighbors: np.ndarray  # (points, neighbors), nearest first
    distances: np.ndarray  # (points, neighbors)
    merges: np.ndarray  # (merges, 2): a point of each of the two clusters
    merge_heights: np.ndarray  # the root mean square distance between the two clusters

    @classmethod
    def build(cls, points: np.ndarray, neighbor_count: int, rng: np.random.Generator) -> Self:
        """Find `neighbor_count` neighbors of each of `points`. `rng` draws the tree."""
        from scipy.cluster.hierarchy import linkage
        from scipy.spatial.distance import squareform

        neighbors = np.empty((len(points), neighbor_count), np.int64)
        distances = np.empty((len(points), neighbor_count))
        merges = []
        heights = []
        for leaf in split_into_leaves(points, EXACT_LEAF_SIZE, rng):
            matrix = compute_squared_distances(points[leaf]).clip(1e-14)
            indices = np.argpartition(matrix, neighbor_count - 1)[:, :neighbor_count]
            indices = np.take_along_axis(indices, np.take_along_axis(matrix, indices, 1).argsort(), 1)
            neighbors[leaf] = leaf[indices]
            distances[leaf] = np.take_along_axis(matrix, indices, 1)

            dendrogram = linkage(squareform(matrix, checks=False), "average")
            children = dendrogram[:, :2].astype(np.int64)
            representatives = leaf.tolist()
            for child in children[:, 0].tolist():
                representatives.append(representatives[child])
            merges.append(np.array(representatives)[children])
            heights.append(dendrogram[:, 2])
        return cls(neighbors, np.sqrt(distances), np.concatenate(merges), np.sqrt(np.concatenate(heights)))

    def cut_dendrogram(self, radius: float) -> np.ndarray:
        """Return each point's cluster after all the merges up to the height `radius`."""
        first, second = self.merges[self.merge_heights <= radius].T
        return find_components(first, second, len(self.neighbors))

    def estimate_dimension(self, indices: np.ndarray, ranks: np.ndarray) -> float:
        """Return the intrinsic dimension around the points `indices`, from their neighbors of `ranks` outwards."""
        log_count_ratios = np.log(self.distances.shape[1] / (ranks + 1))
        log_distance_ratios = np.log(self.distances[indices, -1] / self.distances[indices, ranks])
        return float(np.median(log_count_ratios / log_distance_ratios.clip(1e-9)))


def split_into_leaves(points: np.ndarray, leaf_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield sets of at most `leaf_size` indices into `points`, halving at the median of random projections."""
    depth = ((len(points) - 1) // leaf_size).bit_length()
    directions = rng.standard_normal((depth, points.shape[1]), np.float32)
    projections = np.empty((depth, len(points)), np.float32)
    for start in range(0, len(points), BATCH_SIZE):
        projections[:, start : start + BATCH_SIZE] = directions @ points[start : start + BATCH_SIZE].T
    pending = [(np.arange(len(points)), 0)]
    while pending:
        indices, node_depth = pending.pop()
        if node_depth == depth:
            yield np.sort(indices)
            continue
        middle = len(indices) // 2
        indices = indices[np.argpartition(projections[node_depth, indices], middle)]
        pending += [(indices[:middle], node_depth + 1), (indices[middle:], node_depth + 1)]


def compute_squared_distances(points: np.ndarray, query_count: int | None = None) -> np.ndarray:
    """Return squared distances from the first `query_count` of `points` to all of them, and infinity to itself."""
    points = points.astype(np.float64)
    norms = np.einsum("ij,ij->i", points, points)
    distances = (-2 * points[:query_count]) @ points.T
    distances += norms
    distances += norms[:query_count, None]
    np.fill_diagonal(distances, np.inf)
    return distances


def compute_nearest_distances(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the distance to the nearest neighbor for about `QUERY_COUNT` of `points`, which are in random order."""
    leaves = list(split_into_leaves(points, EXACT_LEAF_SIZE, rng))
    distances = [compute_squared_distances(points[leaf], QUERY_COUNT // len(leaves) + 1).min(1) for leaf in leaves]
    return np.sqrt(np.concatenate(distances).clip(0))


def find_nearest_targets(queries: np.ndarray, targets: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of the `count` nearest `targets` of each of `queries`, nearest first."""
    from scipy.spatial.distance import cdist

    points = np.concatenate([targets, queries])
    nearest = rng.integers(len(targets), size=(len(queries), count))  # kept only if no leaf offers enough targets
    nearest_distances = np.full(nearest.shape, np.inf)
    for _ in range(1 if len(points) <= EXACT_LEAF_SIZE else TREE_COUNT):
        for leaf in split_into_leaves(points, EXACT_LEAF_SIZE, rng):
            leaf_targets = leaf[leaf < len(targets)]
            leaf_queries = leaf[leaf >= len(targets)] - len(targets)
            distances = cdist(queries[leaf_queries], targets[leaf_targets], "sqeuclidean")
            is_listed = np.isfinite(nearest_distances[leaf_queries, :, None])
            distances[((nearest[leaf_queries, :, None] == leaf_targets) & is_listed).any(1)] = np.inf
            indices = np.hstack([nearest[leaf_queries], np.broadcast_to(leaf_targets, distances.shape)])
            distances = np.hstack([nearest_distances[leaf_queries], distances])
            order = np.argpartition(distances, range(count))[:, :count]
            nearest[leaf_queries] = np.take_along_axis(indices, order, 1)
            nearest_distances[leaf_queries] = np.take_along_axis(distances, order, 1)
    return nearest


def cluster_points(points: np.ndarray, radius: float, rng: np.random.Generator) -> np.ndarray:
    """Return a cluster for each of `points`, by average linkage up to a root mean square distance of `radius`.

    Each round searches a new tree, and merges the clusters that are each other's nearest neighbors.
    """
    clusters = np.arange(len(points))
    centroids = points
    variances = np.zeros(len(points))
    for _ in range(MAX_ROUND_COUNT):
        is_exact = len(centroids) <= EXACT_LEAF_SIZE
        nearest = np.empty(len(centroids), np.int64)
        costs = np.empty(len(centroids))
        for leaf in split_into_leaves(centroids, EXACT_LEAF_SIZE if is_exact else FAST_LEAF_SIZE, rng):
            distances = compute_squared_distances(centroids[leaf])
            distances += variances[leaf]
            indices = distances.argmin(1)
            nearest[leaf] = leaf[indices]
            costs[leaf] = distances[np.arange(len(leaf)), indices] + variances[leaf]
        is_mutual = nearest[nearest] == np.arange(len(nearest))
        # Chains of much nearer clusters are merged at once, which saves rounds.
        linked = np.flatnonzero(costs <= np.where(is_mutual, radius, 0.6 * radius) ** 2)
        merged = find_components(linked, nearest[linked], len(centroids))

        sizes = np.bincount(clusters)
        weights = sizes / np.bincount(merged, sizes)[merged]
        averaging = sparse.csr_array((weights.astype(points.dtype), (merged, np.arange(len(merged)))))
        merged_centroids = averaging @ centroids
        shifts = centroids - merged_centroids[merged]
        variances = np.bincount(merged, weights * (variances + np.einsum("ij,ij->i", shifts, shifts)))
        centroids = merged_centroids
        clusters = merged[clusters]
        if len(merged) - len(centroids) <= (0 if is_exact else MIN_ROUND_GAIN * (len(points) - len(centroids))):
            break
    return clusters


def find_components(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """Return the connected component of each of `count` nodes, given edges from `first` to `second`."""
    edges = sparse.coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(edges, directed=False)[1].astype(np.int64)
