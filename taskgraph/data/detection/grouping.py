"""Combines keys and duplicates into the groups of rows that no split may separate."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from taskgraph.data.detection.blank_keys import impute_keys
from taskgraph.data.detection.column_hints import read_comparable_values
from taskgraph.data.detection.exact_duplicates import find_duplicate_rows, find_duplicate_units
from taskgraph.data.detection.key_detection import (
    CONSTANT_ICC,
    DEPENDENT_ICC,
    MIN_ENTITY_COUNT,
    MIN_GROUP_COUNT,
    Key,
    KeySearch,
)
from taskgraph.data.detection.near_duplicates import find_near_duplicates
from taskgraph.data.detection.neighbors import find_components
from taskgraph.data.detection.row_runs import find_row_runs
from taskgraph.data.detection.row_vectors import InputColumns
from taskgraph.data.labels import Label
from taskgraph.runtime.memmap import spill_array
from taskgraph.tables.categories import count_distinct, sort_distinct
from taskgraph.tables.table import Table

MAX_GROUP_FRACTION = 0.35  # of the rows; merging may not make a larger group, which would unbalance the folds
MAX_CHAIN_FRACTION = 0.1  # the same, where the duplicates that chain a key's groups are too few to leak
MAX_LEAKED_FRACTION = 0.05  # of the rows; more with a duplicate on another side would visibly inflate a score
NEGLIGIBLE_FRACTION = 0.01  # of the rows; so few duplicates do not alter groups that the spec names


@dataclass
class Grouping:
    """The groups that were detected, with the evidence for them and any leak that they leave."""

    groups: np.ndarray  # a code for each row of the table
    keys: list[Key] = field(default_factory=list)  # those whose rows are kept together
    identifiers: list[str] = field(default_factory=list)  # inputs that only number the entities within the groups
    ambiguous_keys: list[Key] = field(default_factory=list)  # columns that may be entities or categories
    crossed_keys: list[Key] = field(default_factory=list)  # keys that leak, but cut across `keys`
    split_keys: list[Key] = field(default_factory=list)  # keys with a value on two sides of the table's own split
    duplicate_count: int = 0  # rows that are kept together with an earlier duplicate or near-duplicate
    has_runs: bool = False  # consecutive rows that are alike are kept together
    leaked_rows: tuple[int, ...] = ()  # a pair of duplicates, if too many such pairs cannot be kept together

    @property
    def columns(self) -> list[str]:
        """The columns that name entities, and are therefore no inputs."""
        return [*(key.name for key in self.keys if key.name and not key.may_be_trait), *self.identifiers]


@dataclass(frozen=True)
class GroupDetector:
    """Finds which of `rows` a model could recognize from each other. The first of `labels` is the goal."""

    table: Table
    rows: np.ndarray
    inputs: InputColumns
    labels: Sequence[Label]
    excluded: Collection[str]  # columns that may not be keys
    units: np.ndarray | None = None  # for each row of the table, a code for the rows that stay together in any case
    parts: np.ndarray | None = None  # the side of each of `rows`, where the table gives its own split
    named_groups: np.ndarray | None = None  # for each row of the table, its group in the spec
    fold_count: int = MIN_GROUP_COUNT  # merging duplicates must leave at least so many groups

    def detect_groups(self) -> Grouping:
        """Return the groups that keys and duplicates form, and any leak that grouping cannot stop."""
        grouping = self.detect_keys()
        self._add_rows_without_key(grouping)
        self._add_duplicates(grouping)
        if self.parts is not None and self.named_groups is None:
            groups = grouping.groups * (self.parts.max() + 1)
            groups[self.rows] += self.parts
            grouping.groups = np.unique(groups, return_inverse=True)[1]
        return grouping

    def detect_keys(self) -> Grouping:
        """Return the groups that key columns form. Named groups are kept, and other keys are only reported."""
        grouping = Grouping(self._get_units())
        search = KeySearch(self.table, self.rows, self.inputs, self.labels, grouping.groups)
        names = [name for name in self.table.columns if name not in self.excluded and not self.inputs.get(name)]
        if self.named_groups is not None and self.parts is None:
            names = [name for name in names if name in self.inputs]
        sources = search.list_columns(names)
        if self.named_groups is None or self.parts is not None:
            unavailable_names = {*names, *(name for label in self.labels for name in label.columns)}
            reserved_names = [name for name in self.table.columns if name not in unavailable_names]
            sources += search.list_derived_sources(names, reserved_names)
        keys = search.find_keys(sources, grouping.groups)
        row_level_keys = keys

        # Any constant trait of a person resembles a key, until each person counts as one row.
        while keys:
            self._add_key(grouping, keys[0])
            keys = search.find_keys([key.source for key in keys[1:]], grouping.groups)

        if self.named_groups is not None:
            grouping = Grouping(self.named_groups, split_keys=grouping.split_keys)
        elif grouping.keys and self.parts is None:
            grouping.crossed_keys = [key for key in row_level_keys if self._is_crossed(key, grouping.groups)]
        grouping.identifiers = [
            key.name for key in row_level_keys if key.name and self._is_identifier(key, grouping.groups)
        ]
        return grouping

    def add_runs(self, grouping: Grouping) -> None:
        """Merge consecutive rows that come from one entity, if `grouping` has no key. A series must be ruled out."""
        if grouping.keys or self.named_groups is not None or self.units is not None or not self.inputs:
            return
        runs = find_row_runs(self.table, self.rows, self.inputs, self.labels)
        if runs is None:
            return
        is_divided = (np.diff(runs) == 0) & (np.diff(grouping.groups[self.rows]) != 0)
        if is_divided.mean() <= NEGLIGIBLE_FRACTION:
            return
        merged = _merge_groups(grouping.groups, self.rows, runs)
        if not self._can_split(merged, [grouping.groups[self.rows]], self.fold_count, MAX_GROUP_FRACTION):
            merged = _merge_groups(self._get_units(), self.rows, runs)  # approximate clusters may chain the runs
        if self._can_split(merged, [grouping.groups[self.rows]], self.fold_count, MAX_GROUP_FRACTION):
            grouping.groups = spill_array(merged)
            grouping.has_runs = True

    def _get_units(self) -> np.ndarray:
        return spill_array(np.arange(len(self.table))) if self.units is None else self.units

    def _add_key(self, grouping: Grouping, key: Key) -> None:
        is_part_of_key = key.source.columns[0] in grouping.columns and key.source.pattern is not None
        if is_part_of_key and key.goal_icc < CONSTANT_ICC:
            return  # such a prefix may mark a site or a device, and the whole column is the likelier key
        codes = key.read_codes(self.table)[self.rows]
        merged = _merge_groups(grouping.groups, self.rows, codes)
        if self.parts is not None and _find_crossing_rows(codes, self.parts).any():
            is_person = key.is_hinted and not grouping.keys
            is_person = is_person and (key.value_count >= MIN_ENTITY_COUNT or key.is_identifiable)
            # A named group settles that a column of few values is a category, as it does in shuffled folds.
            is_category = self.named_groups is not None and not (key.is_certain or key.is_hinted)
            if not is_category and (key.leaks_goal or (key.is_certain and is_person)):
                grouping.split_keys.append(key)
        elif not key.is_certain:
            grouping.ambiguous_keys.append(key)
        elif self._can_split(
            merged, [grouping.groups[self.rows], codes[codes >= 0]], MIN_GROUP_COUNT, MAX_GROUP_FRACTION
        ):
            grouping.groups = merged
            grouping.keys.append(key)

    def _add_rows_without_key(self, grouping: Grouping) -> None:
        """Merge the rows in which every key of `grouping` is blank into the groups that they come from."""
        inputs = {name: is_text for name, is_text in self.inputs.items() if name not in grouping.columns}
        if not inputs or self.parts is not None or not any(key.goal_icc >= DEPENDENT_ICC for key in grouping.keys):
            return
        is_blank = np.all([key.read_codes(self.table)[self.rows] < 0 for key in grouping.keys], axis=0)
        if is_blank.mean() <= NEGLIGIBLE_FRACTION:
            return
        groups = grouping.groups[self.rows]
        codes = np.where(is_blank, -1, groups)
        codes = impute_keys(self.table, self.rows, inputs, self.labels[0], self._get_units(), codes)
        merged = _merge_groups(grouping.groups, self.rows, codes)
        if self._can_split(merged, [groups], MIN_GROUP_COUNT, MAX_GROUP_FRACTION):
            grouping.groups = merged

    def _is_crossed(self, key: Key, groups: np.ndarray) -> bool:
        """Return whether `key` leaks the goal, while most of its values and most of `groups` cut across each other."""
        if not key.leaks_goal or key.value_count < MIN_ENTITY_COUNT:
            return False
        codes = key.read_codes(self.table)[self.rows]
        groups = groups[self.rows]
        return bool(min(_find_crossing_rows(codes, groups).mean(), _find_crossing_rows(groups, codes).mean()) > 0.5)

    def _is_identifier(self, key: Key, groups: np.ndarray) -> bool:
        """Return whether `key` is an input that counts entities, each of which lies within one of `groups`."""
        if not key.is_input or key.may_be_trait:
            return False
        if _find_crossing_rows(key.read_codes(self.table)[self.rows], groups[self.rows]).any():
            return False
        values = read_comparable_values(self.table.get_column(key.source.columns[0]), self.rows)[0]
        values = values[np.isfinite(values)]
        return bool(key.is_hinted or (np.diff(values) >= 0).all() or np.ptp(values) < len(sort_distinct(values)))

    def _add_duplicates(self, grouping: Grouping) -> None:
        rows = self.rows
        units = self._get_units()
        inputs = {name: is_text for name, is_text in self.inputs.items() if name not in grouping.columns}
        if not inputs or grouping.split_keys:
            return
        if self.units is None:
            duplicates = [find_duplicate_rows(self.table, rows, inputs)]
        else:
            duplicates = [find_duplicate_units(self.table, rows, inputs, units, ordered=flag) for flag in (False, True)]
        duplicates.append(find_near_duplicates(self.table, rows, inputs, self.labels[0], units, grouping.groups))
        all_codes = [kind.codes for kind in duplicates if kind.codes.max() >= 0]
        if not all_codes:
            return

        # Possible coincidences are grouped where that is free, but they never overrule the spec or the table.
        leaking_codes = [kind.certain_codes for kind in duplicates]
        if self.named_groups is not None:
            all_codes = leaking_codes
        sides = grouping.groups[rows] if self.parts is None else self.parts
        is_leaked = np.any([_find_crossing_rows(codes, sides) for codes in leaking_codes], axis=0)
        leaked_fraction = float(is_leaked.mean())

        # A few duplicates are not worth chaining the groups of a key into a very large one.
        has_key = bool(grouping.keys) or self.named_groups is not None
        max_fraction = MAX_CHAIN_FRACTION if has_key and leaked_fraction <= MAX_LEAKED_FRACTION else MAX_GROUP_FRACTION
        if self.named_groups is None or (self.parts is None and leaked_fraction > NEGLIGIBLE_FRACTION):
            is_merged = any(
                self._merge_duplicates(grouping, codes, max_fraction) for codes in (all_codes, leaking_codes)
            )
            if is_merged and self.parts is None:
                return
        if self.parts is not None:  # a small test set may consist of duplicates
            leaked_fraction = float((np.bincount(sides, is_leaked) / np.bincount(sides).clip(1)).max())
        if leaked_fraction > MAX_LEAKED_FRACTION:
            row = int(is_leaked.argmax())
            is_partner = np.any([(codes == codes[row]) & (codes >= 0) for codes in leaking_codes], axis=0)
            grouping.leaked_rows = (int(rows[row]), int(rows[(is_partner & (sides != sides[row])).argmax()]))

    def _merge_duplicates(self, grouping: Grouping, duplicate_codes: Sequence[np.ndarray], max_fraction: float) -> bool:
        """Merge the groups that share any of `duplicate_codes`, and return True, if they can then still be split."""
        merged = grouping.groups
        duplicates = np.arange(len(self.table)) if self.units is None else self.units
        unit_count = count_distinct(duplicates[self.rows])
        for codes in duplicate_codes:
            merged = _merge_groups(merged, self.rows, codes)
            duplicates = _merge_groups(duplicates, self.rows, codes)
        if count_distinct(merged[self.rows]) == count_distinct(grouping.groups[self.rows]):
            return True
        if not self._can_split(merged, [grouping.groups[self.rows]], self.fold_count, max_fraction):
            return False
        grouping.groups = merged
        grouping.duplicate_count = unit_count - count_distinct(duplicates[self.rows])
        return True

    def _can_split(
        self, merged: np.ndarray, sources: Sequence[np.ndarray], min_count: int, max_fraction: float
    ) -> bool:
        """Return whether `merged` has `min_count` groups, and none over `max_fraction` of the rows.

        A group may be larger if it was nearly so already in one of `sources`, the codes that were merged.
        """
        source_size = max(np.bincount(codes).max() for codes in sources)
        sizes = np.bincount(merged[self.rows])
        max_size = max(max_fraction * len(self.rows) + 1, 1.2 * source_size)
        return bool(np.count_nonzero(sizes) >= min_count and sizes.max() <= max_size)


def _find_crossing_rows(codes: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Return which rows share their code with a row on another of `sides`. A code of -1 is shared with none."""
    any_side = np.zeros(codes.max() + 2, sides.dtype)
    any_side[codes] = sides
    is_crossing = np.zeros(len(any_side), bool)
    is_crossing[codes[any_side[codes] != sides]] = True
    return is_crossing[codes] & (codes >= 0)


def _merge_groups(groups: np.ndarray, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return `groups` after joining those whose `rows` share one of `codes`, other than -1."""
    is_known = codes >= 0
    node_count = len(groups) + codes.max() + 1
    components = find_components(groups[rows[is_known]], len(groups) + codes[is_known], node_count)
    return np.unique(components[groups], return_inverse=True)[1]
