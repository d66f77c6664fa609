"""Finds key columns: those whose repeated values identify an entity, such as a person, that a model could memorize."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from taskgraph.data.detection.column_hints import ENTITY_NAME, ID_NAME, read_comparable_values, split_column_name
from taskgraph.data.detection.key_sources import KeySource, iter_combinations, iter_id_parts
from taskgraph.data.detection.pairs import (
    MIN_PAIR_COUNT,
    MIN_Z_SCORE,
    LabelMatrix,
    compute_effect_sizes,
    compute_icc,
    sample_indices,
)
from taskgraph.data.detection.row_vectors import ColumnEmbedding, InputColumns, embed_columns
from taskgraph.data.key_codes import encode_keys
from taskgraph.data.labels import Label
from taskgraph.data.randomness import create_rng
from taskgraph.tables.categories import count_distinct, factorize_values, sort_distinct
from taskgraph.tables.columns import Column
from taskgraph.tables.media_paths import infer_modality
from taskgraph.tables.table import Table

MIN_GROUP_COUNT = 5  # fewer groups cannot fill the default folds
MIN_ENTITY_COUNT = 20  # with fewer values, the rows cannot tell people from categories
MAX_PAIR_COUNT = 600
DEPENDENT_ICC = 0.3  # intraclass correlation from which a label depends on a column
CONSTANT_ICC = 0.85  # intraclass correlation from which a label is a property of the column's value
EXACT_ICC = 1 - 1e-9  # the same, from which the value determines the label, up to rounding
MIN_SIMILARITY = 0.3  # sum of the inputs' squared effect sizes, from which rows with one value are alike
STRONG_SIMILARITY = 1  # the same, from which that needs no support from a label
MIN_IDENTIFICATION_RATE = 0.8  # fraction of pairs with one value that are nearer than 90% of other pairs
HINTED_Z_SCORE = 3.5  # standard errors that suffice where the column's name suggests a key
MAX_ENTITY_SIZE = 10  # median rows per value, up to which an input with a varying label may still be a key
MIN_MISSING_SINGLETONS = 4  # expected values with one row, from which their absence is significant
DOMINANT_FRACTION = 0.1  # of the rows; with `DOMINANT_RATIO`, it marks a value that may be a placeholder
DOMINANT_RATIO = 5  # times the median number of rows per value
WIDE_TABLE_COLUMNS = 500  # from which columns that are stored as floats are not searched
STRONG_ICC = 0.5  # intraclass correlation from which a label marks a key without support from the inputs
MIN_REPEATED_FRACTION = 0.7  # of the rows, that share their value of non-integers or of a combination, in a key
MIN_RESTATED_FRACTION = 0.9  # of a key's pairs and values, that an input with the same partition must share
MAX_ID_COLUMNS = 4  # columns whose cells are searched for a key in one of their parts
MIN_ID_DISTINCT_FRACTION = 0.9  # of the rows, in a reserved column or an input that is searched as an id


@dataclass(frozen=True)
class Key:
    """Values that identify entities, such as people, whose rows a model could recognize."""

    source: KeySource
    is_certain: bool  # otherwise the column may also be an ordinary category
    is_hinted: bool  # its name suggests a key
    is_input: bool
    is_identifiable: bool  # a model could tell its value from the other inputs
    goal_icc: float
    similarity: float
    value_count: int
    placeholder_rows: tuple[int, ...] = ()  # one row of each value that stands for unrelated rows, such as "anonymous"
    may_be_trait: bool = False  # it may be a measurement that is constant within each entity, such as a height

    @property
    def name(self) -> str | None:
        """The column that holds the key and nothing else, if there is one."""
        return self.source.columns[0] if self.source.is_column else None

    @property
    def leaks_goal(self) -> bool:
        """Whether a model could recognize the entity, and recall its goal label."""
        return self.goal_icc >= DEPENDENT_ICC and (self.is_identifiable or self.is_input)

    @property
    def priority(self) -> tuple[bool, bool, float]:
        """Sort key. Any constant trait of an entity resembles a key too, but less so than the entity's own."""
        is_entity = self.is_certain and self.value_count >= MIN_ENTITY_COUNT
        return is_entity and self.leaks_goal, is_entity and self.is_hinted, self.similarity + 10 * self.goal_icc

    def read_codes(self, table: Table) -> np.ndarray:
        """Return a code for each row of `table`, with -1 for blanks and placeholders."""
        codes = self.source.read_codes(table)
        return np.where(np.isin(codes, codes[list(self.placeholder_rows)]), -1, codes)


@dataclass(frozen=True)
class _Candidate:
    """A source with repeated values, as seen in the sample."""

    source: KeySource
    codes: np.ndarray  # in the order of the values, with -1 for blanks and dominant values
    dominant_indices: list[np.ndarray]  # the sample indices of each dominant value
    is_numeric: bool
    is_fractional: bool


class KeySearch:
    """Tests columns on a sample of `rows`, by comparing pairs of rows that share a value with pairs that do not."""

    def __init__(
        self, table: Table, rows: np.ndarray, inputs: InputColumns, labels: Sequence[Label], units: np.ndarray
    ) -> None:
        self.table = table
        self.rows = rows
        self.inputs = inputs
        self.sample = rows[sample_indices(len(rows))]
        self.labels = LabelMatrix.from_labels(labels, self.sample, units)
        self._candidates: dict[KeySource, _Candidate | None] = {}
        self._column_codes: dict[str, np.ndarray] = {}  # for the sample, of the columns that have repeated values

    def list_columns(self, names: Iterable[str]) -> list[KeySource]:
        """Return a source for each of the columns `names` whose values repeat."""
        sources = {KeySource((name,)): self._read_candidate(self.table.get_column(name)) for name in names}
        self._candidates |= sources
        return [source for source, candidate in sources.items() if candidate]

    def list_derived_sources(self, names: Sequence[str], reserved_names: Sequence[str]) -> list[KeySource]:
        """Return the parts of ids and the combinations of columns that divide the rows as no single column does.

        Call `list_columns` on `names` first. The columns `reserved_names` are searched only if they are row ids.
        """
        partitions = {factorize_values(codes).tobytes() for codes in self._column_codes.values()}
        sources = []
        for source, codes in self._iter_derived_codes(names, reserved_names):
            partition = factorize_values(codes).tobytes()
            if partition not in partitions and (candidate := self._create_candidate(source, codes)):
                self._candidates[source] = candidate
                sources.append(source)
            partitions.add(partition)
        return sources

    def find_keys(self, sources: Iterable[KeySource], groups: np.ndarray) -> list[Key]:
        """Return the keys among the listed `sources`, best first, counting each of `groups` as one row."""
        representatives = np.sort(np.unique(groups[self.sample], return_index=True)[1])
        keys = []
        for source in sources:
            candidate = self._candidates[source]
            if candidate and (key := self._test_candidate(candidate, representatives)):
                keys.append(key)
        return sorted(keys, key=lambda key: (key.priority, not key.is_input), reverse=True)

    def is_contiguous(self, name: str) -> bool:
        """Return whether the table lists the rows of nearly every value of the column `name` consecutively."""
        values = read_comparable_values(self.table.get_column(name), self.rows)[0]
        codes = factorize_values(values[np.isfinite(values)])
        sizes = np.bincount(codes)
        run_counts = np.bincount(codes[np.diff(codes, prepend=-1) != 0])
        return bool(np.mean(run_counts[sizes > 1] == 1) >= 0.9)

    @cached_property
    def _embeddings(self) -> list[ColumnEmbedding]:
        return list(embed_columns(self.table, self.inputs, self.sample))

    def _read_candidate(self, column: Column) -> _Candidate | None:
        """Return None unless `column` holds names or numbers that repeat."""
        is_float = isinstance(column.content, tuple) or pa.types.is_floating(column.content.type)
        if column.deferred_error or (is_float and len(self.table.columns) > WIDE_TABLE_COLUMNS):
            return None
        values, is_numeric = read_comparable_values(column, self.sample)
        is_known = np.isfinite(values)
        is_fractional = bool((values[is_known] % 1).any())
        if is_fractional and not self._has_frequent_ties(values[is_known]):
            return None
        codes = np.full(len(values), -1)
        _, codes[is_known], sizes = np.unique(values[is_known], return_inverse=True, return_counts=True)
        if not is_fractional and 1 < len(sizes) < is_known.sum():
            self._column_codes[column.name] = codes
        return self._create_candidate(KeySource((column.name,)), codes, is_numeric, is_fractional)

    def _has_frequent_ties(self, values: np.ndarray) -> bool:
        """Return whether the sampled `values` repeat as those of a key do, without counting the most frequent one."""
        sizes = np.sort(np.unique(values, return_counts=True)[1])[:-1]
        sampled_fraction = len(self.sample) / len(self.rows)
        return bool(sizes[sizes > 1].sum() > MIN_REPEATED_FRACTION * sampled_fraction * sizes.sum())

    def _create_candidate(
        self, source: KeySource, codes: np.ndarray, is_numeric: bool = False, is_fractional: bool = False
    ) -> _Candidate | None:
        """Return None unless `codes`, which `source` has in the sample, repeat and are not the goal's classes."""
        sizes = np.bincount(codes[codes >= 0])
        if not 2 < len(sizes) < sizes.sum() or self.labels.matches_classes(codes):
            return None
        dominant = np.flatnonzero(sizes > max(DOMINANT_FRACTION * len(codes), DOMINANT_RATIO * np.median(sizes)))
        dominant_indices = [np.flatnonzero(codes == code) for code in dominant]
        codes = np.where(np.isin(codes, dominant), -1, codes)
        return _Candidate(source, codes, dominant_indices, is_numeric, is_fractional)

    def _iter_derived_codes(
        self, names: Sequence[str], reserved_names: Sequence[str]
    ) -> Iterator[tuple[KeySource, np.ndarray]]:
        """Yield each combination of the columns `names`, and each part of an id, with its codes in the sample."""
        ranked_names = sorted(self._column_codes, key=lambda name: (not has_key_name(name), name in self.inputs))
        for source, codes in iter_combinations({name: self._column_codes[name] for name in ranked_names}, self.labels):
            if self._has_frequent_ties(codes[codes >= 0]):  # two measurements are equal only in duplicate rows
                yield source, codes
        id_names = [name for name in reserved_names if self._is_id(name, MIN_ID_DISTINCT_FRACTION * len(self.sample))]
        id_names += [name for name in names if self._is_id(name, MIN_ENTITY_COUNT)]
        for name in id_names[:MAX_ID_COLUMNS]:
            yield from iter_id_parts(self.table.get_column(name), self.sample)

    def _is_id(self, name: str, min_distinct_count: float) -> bool:
        """Return whether the column `name` holds codes or file names, with `min_distinct_count` in the sample."""
        column = self.table.get_column(name)
        has_id_name = has_key_name(name) or bool(ID_NAME.fullmatch(split_column_name(name)))
        if column.deferred_error or not (column.is_text or has_id_name):
            return False
        if self.inputs.get(name):
            return infer_modality(column) is not None
        values, is_numeric = read_comparable_values(column, self.sample)
        if len(sort_distinct(values)) < min_distinct_count or (is_numeric and not has_id_name):
            return False
        return not self.table.is_date_column(name)

    def _test_candidate(self, candidate: _Candidate, representatives: np.ndarray) -> Key | None:
        source = candidate.source
        name = source.columns[0]
        indices = representatives[candidate.codes[representatives] >= 0]
        value_count = count_distinct(candidate.codes[indices])
        if value_count < 3 or value_count == len(indices):
            return None
        is_input = any(self.inputs.get(column) is False for column in source.columns)
        has_many_values = value_count >= MIN_ENTITY_COUNT
        words = split_column_name(name)
        is_person = any(ENTITY_NAME.fullmatch(split_column_name(column)) for column in source.columns)
        is_hinted = not source.pattern and (is_person or (_is_id_name(name) and has_many_values and not is_input))
        if not is_hinted and (len(indices) - value_count < MIN_PAIR_COUNT or (is_input and not has_many_values)):
            return None

        # Rows of one value are also compared with rows of the next value. For a measurement, those are alike as well.
        first, same, adjacent, unrelated = _sample_pairs(candidate.codes, indices)
        min_z_score = HINTED_Z_SCORE if is_hinted else MIN_Z_SCORE
        within = self.labels.compute_distances(first, same)
        between = self.labels.compute_distances(first, unrelated)
        label_iccs = compute_icc(within, between, min_z_score)
        is_typical = source.is_column and not candidate.is_fractional  # of a key: one column of names or integers
        if (is_input or not is_typical) and not is_hinted and label_iccs[0] < DEPENDENT_ICC:
            return None
        is_smooth = compute_icc(self.labels.compute_distances(first, adjacent), between) > label_iccs / 2
        if candidate.is_fractional and not is_hinted and is_smooth[0] and label_iccs[0] < CONSTANT_ICC:
            return None
        other = unrelated if is_hinted else adjacent
        similarity, is_identifiable = self._compare_inputs(source.columns, first, same, other, min_z_score)
        is_similar = similarity >= MIN_SIMILARITY
        is_distinct = is_identifiable or similarity >= STRONG_SIMILARITY
        is_constant = label_iccs[0] >= CONSTANT_ICC

        is_certain = value_count >= MIN_GROUP_COUNT
        if is_hinted:  # a name lowers the evidence that is needed, and is never enough alone
            is_key = similarity > 0 or label_iccs.any() or (is_certain and self.is_contiguous(name))
        elif not has_many_values:
            is_key = is_distinct and is_constant and value_count >= MIN_GROUP_COUNT
            is_certain = bool(source.pattern or ID_NAME.fullmatch(words))
        elif not is_input:
            # A label alone is no evidence for an amount, or for the end of an id, which may be a class and a number.
            is_trusted = is_typical or bool(source.tokens and source.tokens.start is None)
            has_label = is_trusted and bool(((label_iccs >= STRONG_ICC) & ~is_smooth).any())
            is_key = is_distinct or has_label or (is_similar and label_iccs.any())
        elif is_identifiable or (is_similar and is_constant):
            is_key = True
        elif source.is_column:
            is_measurement = candidate.is_numeric and is_smooth[0]
            is_certain = self._lists_entities(name, label_iccs[0], is_measurement)
            is_key = is_certain or (not is_measurement and self._is_lookup_table(name, label_iccs[0]))
        else:
            is_key = False
        if not is_key:
            return None
        may_be_trait = candidate.is_fractional and is_input and not (is_hinted or _is_id_name(name))
        if candidate.is_fractional or not source.is_column:
            # An input with the same partition is judged by itself, and is no key if the spec names it.
            others = [embedding for embedding in self._embeddings if embedding.name not in source.columns]
            others = [embedding for embedding in others if embedding.is_category or may_be_trait]
            if _is_restated(others, first, same, value_count):
                return None
        goal_icc = float(label_iccs[0])
        key = Key(source, is_certain, is_hinted, is_input, is_identifiable, goal_icc, similarity, value_count)
        if is_similar and is_constant:
            key = replace(key, is_identifiable=True)
        placeholder_rows = self._find_placeholders(candidate, first, same, unrelated)
        return replace(key, placeholder_rows=placeholder_rows, may_be_trait=may_be_trait)

    def _lists_entities(self, name: str, goal_icc: float, is_smooth: bool) -> bool:
        """Return whether an input that alone predicts the goal is a key, although no other input identifies it.

        A category's rows are drawn independently. An entity's rows are collected together, and they share their label.
        `is_smooth` says that adjacent numbers have similar labels.
        """
        if goal_icc < DEPENDENT_ICC or len(self.inputs) == 1:
            return False
        sizes = self._count_rows_per_value(name)
        is_exact = goal_icc > EXACT_ICC
        has_small_groups = len(sizes) >= 2 * np.median(sizes)
        is_constant = is_exact or (has_small_groups and goal_icc >= CONSTANT_ICC)
        if is_constant and _is_id_name(name):
            return True
        if is_smooth and not (is_exact and has_small_groups):
            return False  # a measurement, and not entities that were numbered after sorting by the label
        has_labels = is_constant or np.median(sizes) <= MAX_ENTITY_SIZE
        return bool(has_labels and (_has_planned_sizes(sizes) or self.is_contiguous(name)))

    def _is_lookup_table(self, name: str, goal_icc: float) -> bool:
        """Return whether the input `name` determines the goal, with so few rows per value that it may be a key."""
        if goal_icc <= EXACT_ICC or len(self.inputs) == 1:
            return False
        sizes = self._count_rows_per_value(name)
        return bool(sizes[sizes <= MAX_ENTITY_SIZE].sum() > sizes.sum() / 2)

    def _count_rows_per_value(self, name: str) -> np.ndarray:
        codes = encode_keys(self.table.get_column(name))[self.rows]
        sizes = np.bincount(codes[codes >= 0])
        return sizes[sizes > 0]

    def _compare_inputs(
        self, names: Sequence[str], first: np.ndarray, same: np.ndarray, other: np.ndarray, min_z_score: float
    ) -> tuple[float, bool]:
        """Return how much nearer `first` is to `same` than to `other`, and whether that separates the two.

        Distances use the inputs other than the columns `names`.
        """
        within = self._compute_input_distances(names, first, same)
        between = self._compute_input_distances(names, first, other)
        effect_sizes = compute_effect_sizes(within, between, min_z_score)
        # Many inputs that each differ by too little to be significant can still identify an entity together.
        total = compute_effect_sizes(within.sum(1, keepdims=True), between.sum(1, keepdims=True), min_z_score)[0]
        weights = effect_sizes / (between.std(0) + 1e-9)
        if total**2 > effect_sizes @ effect_sizes:
            weights = np.ones(len(effect_sizes))
        identification_rate = np.mean(within @ weights < np.quantile(between @ weights, 0.1))
        return float(max(effect_sizes @ effect_sizes, total**2)), bool(identification_rate >= MIN_IDENTIFICATION_RATE)

    def _compute_input_distances(self, names: Sequence[str], first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return squared distances of shape (pairs, inputs), for all inputs but the columns `names`."""
        matrices = [embedding.vectors for embedding in self._embeddings if embedding.name not in names]
        distances = [((vectors[first] - vectors[second]) ** 2).sum(1) for vectors in matrices]
        return np.reshape(distances, (len(matrices), len(first))).T

    def _find_placeholders(
        self, candidate: _Candidate, first: np.ndarray, same: np.ndarray, unrelated: np.ndarray
    ) -> tuple[int, ...]:
        """Return a row of each dominant value whose rows differ like `unrelated` ones, and not like `same` ones."""

        def compute_mean_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            labels = np.ma.masked_invalid(self.labels.compute_distances(left, right)[:, 0]).mean()
            inputs = self._compute_input_distances(candidate.source.columns, left, right)
            return np.array([inputs.sum(1).mean(), labels or 0])

        rows = []
        for indices in candidate.dominant_indices:
            within = compute_mean_distances(first, same)
            between = compute_mean_distances(first, unrelated)
            observed = compute_mean_distances(indices[:-1], indices[1:])
            weights = (between - within).clip(0) / (between**2 + 1e-12)
            if observed @ weights >= (within + between) / 2 @ weights:
                rows.append(int(self.sample[indices[0]]))
        return tuple(rows)


def has_key_name(name: str) -> bool:
    """Return whether the column `name` is named like a key, as `speaker` and `animal_id` are."""
    return bool(ENTITY_NAME.fullmatch(split_column_name(name))) or _is_id_name(name)


def _is_id_name(name: str) -> bool:
    return split_column_name(name).split()[-1:] == ["id"]


def _is_restated(embeddings: Iterable[ColumnEmbedding], first: np.ndarray, same: np.ndarray, value_count: int) -> bool:
    """Return whether one of `embeddings` is equal in rows `first` and `same`, with about `value_count` values."""
    for embedding in embeddings:
        vectors = embedding.vectors
        is_constant = np.mean((vectors[first] == vectors[same]).all(1)) >= MIN_RESTATED_FRACTION
        if is_constant and len(np.unique(vectors, axis=0)) >= MIN_RESTATED_FRACTION * value_count:
            return True
    return False


def _has_planned_sizes(sizes: np.ndarray) -> bool:
    """Return whether independent draws would hardly give values these numbers of rows, which are `sizes`."""
    if np.mean(sizes == np.median(sizes)) >= 0.8:
        return True
    # Under any mixture of Poisson distributions, values with two and three rows imply some with one row.
    _, singles, doubles, triples = np.bincount(sizes, minlength=4)[:4]
    return bool(2 * doubles**2 / (3 * max(triples, 1)) >= MIN_MISSING_SINGLETONS * (singles + 1))


def _sample_pairs(codes: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return some of `indices`, and for each one with the same code, one with the next code, and any other one."""
    rng = create_rng("pairs")
    indices = indices[np.argsort(codes[indices], kind="stable")]
    _, starts, values, sizes = np.unique(codes[indices], return_index=True, return_inverse=True, return_counts=True)
    positions = rng.permutation(np.flatnonzero(np.diff(values) == 0))[:MAX_PAIR_COUNT]
    next_values = np.where(values[positions] + 1 < len(sizes), values[positions] + 1, values[positions] - 1)
    adjacent = starts[next_values] + rng.integers(sizes[next_values])
    return indices[positions], indices[positions + 1], indices[adjacent], rng.choice(indices, len(positions))
