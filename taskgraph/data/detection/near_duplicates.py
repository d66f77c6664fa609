"""Finds near-duplicates: many small clusters of rows, in which a model could look up the label.

A sample is clustered by average linkage, and the dendrogram is cut at a range of radii. A radius is accepted if rows
are nearer within its clusters than chance allows, and if labels agree more there than with the nearest row outside. A
real signal is smooth, so it carries on to that row. All the rows are then clustered at the best radius.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from scipy import sparse

from taskgraph.data.detection.exact_duplicates import Duplicates
from taskgraph.data.detection.neighbors import NeighborGraph, cluster_points, compute_nearest_distances
from taskgraph.data.detection.pairs import LabelMatrix, compute_icc, sample_indices
from taskgraph.data.detection.row_vectors import ColumnEmbedding, InputColumns, combine_embeddings, embed_columns
from taskgraph.data.labels import Label
from taskgraph.data.randomness import create_rng
from taskgraph.tables.categories import count_distinct
from taskgraph.tables.table import Table

MIN_ROW_COUNT = 40
MIN_CLUSTER_COUNT = 5
MAX_CLUSTER_FRACTION = 0.06  # of the rows; a larger cluster is a kind of row, which new data will have too
MAX_LARGE_FRACTION = 0.25  # of the clustered rows, that may lie in such clusters
NEIGHBOR_COUNT = 64  # it also limits the size of a cluster in the sample
MAX_CHANCE_RATIO = 0.3  # rows that are as near in a table with shuffled columns, per row that is clustered
MIN_LABEL_Z_SCORE = 3  # standard errors by which labels must agree more within clusters than outside
MIN_LABEL_GAIN = 0.5  # fraction of the label's variance that only a row's own cluster explains
CERTAIN_LABEL_GAIN = 0.75  # the same, from which loose clusters leak beyond doubt
MAX_GAP_RATIO = 0.35  # of the distances within and out of a cluster, up to which rows are copies at any gain
MAX_GAP_CHANCE_RATIO = 0.1  # rows with such a gap in a uniform density, per row that is clustered
RADIUS_STEP = 1.12  # factor between the radii that are tried
MIN_RADIUS = 1e-4  # standard deviations
MIN_SUBSET_ADVANTAGE = 1.25  # factor by which clusters in some of the columns must gain more than those in all
TIE_QUANTILE = 0.02  # of a column's differences between random rows, up to which two values count as tied
MIN_TIE_RATE = 0.2  # fraction of nearest neighbors that are tied in a column that is constant within clusters


@dataclass(frozen=True)
class _Cut:
    """A radius at which the sample has clusters of near-duplicates."""

    radius: float
    total_gain: float  # how much more the labels agree within the clusters than outside, summed over their rows
    is_certain: bool


def find_near_duplicates(
    table: Table, rows: np.ndarray, inputs: InputColumns, goal: Label, units: np.ndarray, groups: np.ndarray
) -> Duplicates:
    """Return clusters of near-duplicates among `rows`, if a model could look up `goal` in them.

    `units` and `groups` have a code for each row of `table`. A unit is compared as the mean of its rows. Clusters that
    lie within one of `groups` are known already, and are no evidence of others.
    """
    _, first_indices, row_units = np.unique(units[rows], return_index=True, return_inverse=True)
    unit_count = len(first_indices)
    sample = np.sort(sample_indices(unit_count))
    embeddings = list(_embed_units(table, inputs, rows, row_units, sample))
    distinct = _find_distinct_points(combine_embeddings(embeddings, len(sample)))
    if len(distinct) < MIN_ROW_COUNT:
        return Duplicates.create_empty(len(rows))
    embeddings = [replace(embedding, vectors=embedding.vectors[distinct]) for embedding in embeddings]
    sample_rows = rows[first_indices[sample[distinct]]]
    categories = [embedding for embedding in embeddings if embedding.is_category]
    labels = LabelMatrix.from_labels([goal], sample_rows, units)
    search = _RadiusSearch(embeddings, categories, labels, groups[sample_rows])
    cut = search.find_best_cut(accept_gaps=True)

    # Repeated measurements may agree in some columns only, such as a person's height and birth weight.
    tied = search.find_tied_columns()
    is_detailed = len(tied) >= 2 or any(inputs[embedding.name] for embedding in tied)
    if is_detailed and len(tied) < len(embeddings):
        tied_cut = replace(search, embeddings=tied).find_best_cut(accept_gaps=False)
        if tied_cut and (cut is None or tied_cut.total_gain > MIN_SUBSET_ADVANTAGE * cut.total_gain):
            cut = tied_cut
            inputs = {embedding.name: inputs[embedding.name] for embedding in tied}
    if cut is None:
        return Duplicates.create_empty(len(rows))

    points = combine_embeddings(_embed_units(table, inputs, rows, row_units, np.arange(unit_count)), unit_count)
    clusters = cluster_points(points, cut.radius, create_rng("near-duplicates"))
    sizes = np.bincount(clusters)[clusters]
    codes = np.where((sizes > 1) & (sizes <= MAX_LARGE_FRACTION * unit_count), clusters, -1)[row_units]
    return Duplicates(codes, codes if cut.is_certain else np.full(len(rows), -1))


@dataclass(frozen=True)
class _RadiusSearch:
    """Tests a sample of distinct rows for near-duplicates in the columns `embeddings`."""

    embeddings: Sequence[ColumnEmbedding]
    categories: Sequence[ColumnEmbedding]  # all the categorical inputs
    labels: LabelMatrix
    groups: np.ndarray

    @cached_property
    def graph(self) -> NeighborGraph:
        points = combine_embeddings(self.embeddings, len(self.groups))
        return NeighborGraph.build(points, min(NEIGHBOR_COUNT, len(points) // 2), create_rng("neighbor graph"))

    @cached_property
    def null_distances(self) -> np.ndarray:
        """Sorted nearest-neighbor distances after shuffling each column: how near rows come by chance."""
        rng = create_rng("null distances")
        shuffled = []
        for embedding in self.embeddings:
            shuffle = rng.permutation if embedding.is_category else rng.permuted
            shuffled.append(replace(embedding, vectors=shuffle(embedding.vectors, axis=0)))
        return np.sort(compute_nearest_distances(combine_embeddings(shuffled, len(self.groups)), rng))

    @cached_property
    def random_partners(self) -> np.ndarray:
        return create_rng("random partners").permutation(len(self.groups))

    @cached_property
    def category_label_distance(self) -> float:
        """The mean label distance between rows with the same value, for the categorical input that has the lowest."""
        means = [np.inf]
        for embedding in self.categories:
            values = _project_points(embedding.vectors)[self.random_partners]
            order = np.argsort(values, kind="stable")
            positions = np.flatnonzero(np.diff(values[order]) == 0)
            order = self.random_partners[order]
            distances = self.labels.compute_distances(order[positions], order[positions + 1])
            if np.isfinite(distances).sum() >= MIN_ROW_COUNT:
                means.append(np.nanmean(distances))
        return float(min(means))

    def find_best_cut(self, *, accept_gaps: bool) -> _Cut | None:
        """Return the accepted cut with the largest total gain. With `accept_gaps`, a wide gap excuses a low gain."""
        max_radius = max(np.quantile(self.null_distances, 0.9), MIN_RADIUS) * RADIUS_STEP**2
        heights = np.r_[np.sort(self.graph.merge_heights.clip(MIN_RADIUS)), np.inf]
        steps = np.floor(np.log(heights) / np.log(RADIUS_STEP))
        ends = np.flatnonzero((steps[:-1] != steps[1:]) & (heights[:-1] <= max_radius))
        # Where the next merge is far above, the radius has a margin for rows outside the sample.
        radii = np.minimum(np.sqrt(heights[ends] * heights[ends + 1]), 2 * heights[ends])
        cuts = [cut for radius in radii if (cut := self._test_radius(radius, accept_gaps))]
        if not cuts:
            return None
        max_gain = max(cut.total_gain for cut in cuts)
        best_cuts = [cut for cut in cuts if cut.total_gain >= 0.9 * max_gain]
        return replace(best_cuts[len(best_cuts) * 2 // 3], is_certain=any(cut.is_certain for cut in best_cuts))

    def find_tied_columns(self) -> list[ColumnEmbedding]:
        """Return the columns in which nearest neighbors often have almost equal values, and random rows seldom do."""
        tie_rates = np.zeros(len(self.embeddings))
        for index, embedding in enumerate(self.embeddings):
            vectors = embedding.vectors
            nearest = ((vectors - vectors[self.graph.neighbors[:, 0]]) ** 2).sum(1)
            unrelated = ((vectors - vectors[self.random_partners]) ** 2).sum(1)
            tolerance = np.quantile(unrelated, TIE_QUANTILE)
            if np.mean(unrelated <= tolerance) <= MIN_TIE_RATE:
                tie_rates[index] = np.mean(nearest <= tolerance) - np.mean(unrelated <= tolerance)
        is_tied = tie_rates >= max(MIN_TIE_RATE, tie_rates.max() / 2)
        return list(compress(self.embeddings, is_tied))

    def _test_radius(self, radius: float, accept_gaps: bool) -> _Cut | None:
        graph = self.graph
        clusters = graph.cut_dendrogram(radius)
        sizes = np.bincount(clusters)[clusters]
        members = np.flatnonzero(sizes > 1)
        is_inside = clusters[graph.neighbors[members]] == clusters[members, None]
        is_large = (sizes[members] > MAX_CLUSTER_FRACTION * len(clusters)) | is_inside.all(1)
        if is_large.mean() > MAX_LARGE_FRACTION:
            return None
        # Each row is compared with a typical row of its cluster, and with the nearest row outside.
        inside_ranks = (2 * is_inside.cumsum(1) > is_inside.sum(1, keepdims=True)).argmax(1)
        is_evidence = ~is_large & is_inside.any(1)
        is_evidence &= self.groups[graph.neighbors[members, inside_ranks]] != self.groups[members]
        members = members[is_evidence]
        inside = (members, inside_ranks[is_evidence])
        outside = (members, is_inside[is_evidence].argmin(1))
        if count_distinct(clusters[members]) < MIN_CLUSTER_COUNT:
            return None
        coverage = len(members) / len(clusters)
        chance_rate = np.mean(self.null_distances <= np.median(graph.distances[members, 0]) + MIN_RADIUS)
        if chance_rate > MAX_CHANCE_RATIO * coverage:
            return None

        within = self.labels.compute_distances(members, graph.neighbors[inside])
        between = self.labels.compute_distances(members, graph.neighbors[outside])
        icc = compute_icc(within, between, MIN_LABEL_Z_SCORE)[0]
        if not icc:
            return None
        unrelated = self.labels.compute_distances(np.arange(len(clusters)), self.random_partners)
        gain = icc * np.nanmean(between) / np.nanmean(unrelated)
        # In a uniform density, a gap of this ratio or less has the probability ratio ** dimension.
        gap_ratio = np.quantile(graph.distances[inside] / graph.distances[outside], 0.75)
        has_gap = accept_gaps and gap_ratio <= MAX_GAP_RATIO
        has_gap = has_gap and gap_ratio ** graph.estimate_dimension(*outside) <= MAX_GAP_CHANCE_RATIO * coverage
        has_gain = gain >= MIN_LABEL_GAIN and compute_icc(within, between, 2 * MIN_LABEL_Z_SCORE)[0] > 0
        if not (has_gap or has_gain):
            return None
        if self.category_label_distance <= (3 * np.nanmean(within) + np.nanmean(between)) / 4:
            return None  # a category alone predicts the label nearly as well, and the other inputs only describe it
        if coverage > 0.5 and self.labels.matches_classes(np.where(sizes > 1, clusters, -1)):
            return None
        is_certain = gain >= CERTAIN_LABEL_GAIN or (has_gap and icc >= CERTAIN_LABEL_GAIN)
        return _Cut(radius, gain * len(members), bool(is_certain))


def _embed_units(
    table: Table, inputs: InputColumns, rows: np.ndarray, row_units: np.ndarray, selected_units: np.ndarray
) -> Iterator[ColumnEmbedding]:
    """Yield each column's mean embedding over the rows of each of `selected_units`, which are sorted."""
    is_selected = np.isin(row_units, selected_units, kind="table")
    owners = np.searchsorted(selected_units, row_units[is_selected])
    weights = (1 / np.bincount(owners)[owners]).astype(np.float32)
    averaging = sparse.csr_array((weights, (owners, np.arange(len(owners)))))
    for embedding in embed_columns(table, inputs, rows[is_selected]):
        yield replace(embedding, vectors=averaging @ embedding.vectors)


def _find_distinct_points(points: np.ndarray) -> np.ndarray:
    """Return the index of one of each set of equal `points`."""
    return np.sort(np.unique(_project_points(points), return_index=True)[1])


def _project_points(points: np.ndarray) -> np.ndarray:
    """Return a number for each of `points` that is equal only where the points are."""
    return (points * create_rng("projection").standard_normal(points.shape[1])).sum(1)
