"""Infers the `id`, `group` and `split` of a table, with the detectors that a run would use."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from taskgraph.data.detection.column_hints import ENTITY_NAME, SPLIT_NAME, read_comparable_values, split_column_name
from taskgraph.data.detection.grouping import GroupDetector
from taskgraph.data.detection.identifiers import has_identifier_name, is_row_identifier
from taskgraph.data.detection.key_detection import MIN_ENTITY_COUNT, has_key_name
from taskgraph.data.detection.wildcards import MAX_FOLD_COUNT
from taskgraph.data.key_codes import encode_keys
from taskgraph.data.splits import SPLIT_NAMES, TEST, TRAIN
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.plan import normalize_name
from taskgraph.scaffold.inferred_schema import InferredSchema, read_column_as_label
from taskgraph.tables.categories import count_distinct, read_categories
from taskgraph.tables.columns import Column
from taskgraph.tables.table import Table


def infer_keys(table: Table, options: DataOptions, labels: Sequence[str], schema: InferredSchema) -> np.ndarray:
    """Record in `schema` the `id`, `group` and `split` that `options` do not set, and return a group for each row."""
    inference = _KeyInference(table, options, labels, schema)
    split_columns = inference.infer_id_and_find_splits()
    detector = inference.create_detector()
    groups = inference.infer_group(detector)
    for name, split in split_columns.items():
        inference.try_split(name, split, detector, groups)
    return groups


class _KeyInference:
    """The steps of `infer_keys`, which update `schema`."""

    def __init__(self, table: Table, options: DataOptions, labels: Sequence[str], schema: InferredSchema) -> None:
        self.table = table
        self.options = options
        self.labels = labels
        self.schema = schema

    def infer_id_and_find_splits(self) -> dict[str, str]:
        """Set `id`, exclude other identifiers, and return the `split` value of each column that could define one."""
        split_columns = {}
        for name in self.table.columns:
            column = self.table.get_column(name)
            if name in self.schema.reserved or column.deferred_error:
                continue
            is_named_id = has_identifier_name(name) and _has_unique_values(column)
            if is_named_id or is_row_identifier(column, self.table.get_column(self.labels[0])):
                if not (_has_unique_values(column) and self._try_set_option("id", name, format_spec_value(name))):
                    self.schema.excluded[name] = "unique to each row"
            elif split := _format_split(column):
                split_columns[name] = split
                self.schema.excluded[name] = "it looks like a split"
        return split_columns

    def create_detector(self) -> GroupDetector:
        """Return the detector that a run would use, if a wildcard took every feature that `schema` has left."""
        table = self.table
        excluded = {*self.schema.reserved, *self.schema.excluded}
        features = InferredSchema()
        for name in table.columns:
            if name not in excluded and not _resembles_key(table.get_column(name)):
                features.add_input(table, name)
        inputs = features.get_text_flags() | dict.fromkeys(self.schema.media_columns, True)
        labels = [read_column_as_label(table, name) for name in self.labels]
        return GroupDetector(table, np.arange(len(table)), inputs, labels, excluded)

    def infer_group(self, detector: GroupDetector) -> np.ndarray:
        """Set `group` to a key that `detector` finds, exclude the other keys, and return a group for each row."""
        table = self.table
        schema = self.schema
        grouping = detector.detect_keys()
        groups = encode_keys(table.get_column(self.options.group)).clip(0) if self.options.group else grouping.groups
        for key in grouping.keys or grouping.ambiguous_keys[:1]:
            # `group` names one column with no placeholder. Otherwise a run finds the same keys, if no input names them.
            codes = key.read_codes(table)
            covers_groups = codes.min() >= 0 and count_distinct(codes) <= count_distinct(grouping.groups)
            if key.name and covers_groups and self._try_set_option("group", key.name, format_spec_value(key.name)):
                groups = codes
        unresolved_keys = (*grouping.crossed_keys, *grouping.ambiguous_keys)
        key_columns = [name for key in (*grouping.keys, *unresolved_keys) for name in key.source.columns]
        for name in (*key_columns, *grouping.identifiers):
            if name not in schema.reserved and name not in schema.media_columns:
                schema.excluded[name] = "a key, whose rows belong together"
        for name in table.columns:
            if name not in schema.reserved and _resembles_key(table.get_column(name)):
                schema.excluded.setdefault(name, "named like a key")
        return groups

    def try_split(self, name: str, split: str, detector: GroupDetector, groups: np.ndarray) -> None:
        """Set `split`, which uses the column `name`, unless it divides `groups` or `detector` finds that it leaks."""
        parts = read_categories(self.table.get_column(name)).codes
        grouping = replace(detector, parts=parts).detect_groups()
        keeps_groups = len(np.unique(groups * (parts.max() + 1) + parts)) == count_distinct(groups)
        if not keeps_groups or grouping.split_keys or grouping.leaked_rows:
            self.schema.excluded[name] += ", but one that parts a group"
        elif self._try_set_option("split", name, split):
            del self.schema.excluded[name]

    def _try_set_option(self, option: str, column: str, value: str) -> bool:
        """Set `option` to `value` and reserve `column`, unless it is already set. Return whether that was done."""
        if option in self.options.model_fields_set or option in self.schema.options:
            return False
        self.schema.options[option] = value
        self.schema.reserved.add(column)
        return True


def _resembles_key(column: Column) -> bool:
    """Return whether `column` is named like a key, and holds names or integers that repeat."""
    if column.deferred_error or not has_key_name(column.name):
        return False
    if (read_comparable_values(column, slice(None))[0] % 1 > 0).any():
        return False
    min_count = 2 if ENTITY_NAME.fullmatch(split_column_name(column.name)) else MIN_ENTITY_COUNT
    codes = encode_keys(column)
    return bool(min_count <= codes.max() < np.count_nonzero(codes >= 0) - 1)


def _has_unique_values(column: Column) -> bool:
    """Return whether every row has a different value of `column`, as an `id` requires."""
    distinct_texts, codes = column.distinct
    return len(set(distinct_texts.to_pylist()) - {""}) == len(codes)


def _format_split(column: Column) -> str | None:
    """Return the value of `split` that uses `column`, or None if its name or its values do not describe a split."""
    words = split_column_name(column.name)
    if not SPLIT_NAME.fullmatch(words):
        return None
    categories = read_categories(column)
    part_names = set(map(normalize_name, categories.names))
    if categories.codes.min() < 0 or len(part_names) < 2:
        return None
    if part_names <= SPLIT_NAMES.keys() and {TRAIN, TEST} <= {SPLIT_NAMES[name] for name in part_names}:
        return f"holdout({format_spec_value(column.name)})"
    if "fold" in words and len(part_names) <= MAX_FOLD_COUNT:
        return f"folds({format_spec_value(column.name)})"
    return None
