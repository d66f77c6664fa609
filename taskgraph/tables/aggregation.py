"""Implements the option `pool`, which aggregates the rows of each key into one row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.diagnostics import SpecError, make_error
from taskgraph.tables import type_inference
from taskgraph.tables.column_names import fold_width, normalize_column_name
from taskgraph.tables.columns import TEXT_TYPE, Column, RowLocations, cast_to_text
from taskgraph.tables.pooling import pool_segments
from taskgraph.tables.raw_table import RawTable, ReadContext, ReadLog

BLOCK_COLUMN_COUNT = 16  # columns that are pooled at once
_CAPTIONED_RATING = r"^\s*(-?\d+)\s*(\(\pL.*\)|[-=:] *\pL.*)\s*$"  # 1 (Low), 5 = Agree


class _PooledBlock(NamedTuple):
    """The statistics of some numeric columns, for the keys of one table."""

    first_row: int
    column_indices: np.ndarray
    values: np.ndarray  # (statistic, column, key)


def get_statistic_suffixes(statistics: Sequence[str]) -> list[str]:
    """Return the suffix of the column names for each of `statistics`. A single statistic has none."""
    return [f"_{statistic}" for statistic in statistics] if len(statistics) > 1 else [""]


class KeyAggregator:
    """Pools tables one at a time, so that only their pooled rows stay in memory.

    Numbers are summarized. Text is kept if all the rows of a key agree.
    """

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._statistics = list(dict.fromkeys(context.options.pool))
        self._locations: list[RowLocations] = []
        self._row_count = 0
        self._templates: dict[str, Column] = {}  # each column as first seen, without its cells
        self._first_spellings: dict[str, str] = {}  # by normalized name
        self._numeric_indices: dict[str, int] = {}  # by column name
        self._blocks: list[_PooledBlock] = []
        self._texts: dict[str, dict[int, str]] = {}  # by column name, then by pooled row

    def add_table(self, table: RawTable, key_column: Column) -> None:
        """Append one pooled row for each distinct value of `key_column`, which is a column of `table`."""
        keys = np.array(list(map(fold_width, key_column.to_strings())), object)
        has_key = keys != ""
        if not has_key.all():
            location = table.locations[int(has_key.argmin())]
            message = f'{(~has_key).sum():,} of the rows have no "{key_column.name}", first {location}'
            self._context.warn(message, "they belong to no key, and are left out of the pool")
        if not has_key.any():
            return
        key_codes = pd.factorize(keys[has_key])[0]
        order = np.flatnonzero(has_key)[np.argsort(key_codes, kind="stable")]
        starts = np.flatnonzero(np.diff(np.sort(key_codes), prepend=-1))

        numeric_columns: list[tuple[int, np.ndarray]] = []
        used_names: set[str] = set()
        for column in table.columns:
            name = self._register_column(column, used_names)
            try:
                texts = self._find_constant_texts(column, order, starts, is_key=column is key_column)
                if texts is None:
                    values = type_inference.read_numbers(_strip_rating_captions(column), self._context.span)
                    column_index = self._numeric_indices.setdefault(name, len(self._numeric_indices))
                    numeric_columns.append((column_index, values))
                else:
                    self._texts.setdefault(name, {}).update(enumerate(texts, self._row_count))
            except SpecError as error:
                self._templates[name] = replace(self._templates[name], deferred_error=error.diagnostics[0])
        for first in range(0, len(numeric_columns), BLOCK_COLUMN_COUNT):
            column_indices, block = zip(*numeric_columns[first : first + BLOCK_COLUMN_COUNT], strict=True)
            pooled = pool_segments(np.stack(block).take(order, 1), starts, self._statistics)
            self._blocks.append(_PooledBlock(self._row_count, np.array(column_indices), pooled))
        self._locations.append(table.locations.take(order[starts]))
        self._row_count += len(starts)

    def build_table(self, table_name: str) -> RawTable:
        """Return all pooled rows: each numeric column once for each statistic, and each text column once."""
        if self._locations:
            locations = RowLocations.concatenate(self._locations)
        else:
            locations = RowLocations.from_file("row", table_name, [])
        pooled = np.full((len(self._statistics), len(self._numeric_indices), self._row_count), np.nan)
        for first_row, column_indices, values in self._blocks:
            pooled[:, column_indices, first_row : first_row + values.shape[2]] = values
        columns = []
        for statistic_index, suffix in enumerate(get_statistic_suffixes(self._statistics)):
            for name, template in self._templates.items():
                if template.deferred_error:
                    columns.append(template.with_affixes("", suffix))
                elif name not in self._texts:
                    column = self._build_numeric_column(name, pooled[statistic_index], locations)
                    columns.append(column.with_affixes("", suffix))
                elif statistic_index == 0:
                    columns.append(self._build_text_column(name, pooled[0], locations))
        return RawTable(table_name, columns, locations)

    def _register_column(self, column: Column, used_names: set[str]) -> str:
        """Return the name of `column` as the first table that had it spelled it, and add it to `used_names`."""
        name = column.name
        if name not in self._templates:
            first_spelling = self._first_spellings.setdefault(normalize_column_name(name), name)
            if first_spelling not in used_names:
                name = first_spelling
        used_names.add(name)
        if name not in self._templates:
            cell_type = TEXT_TYPE if column.deferred_error else column.array.type
            self._templates[name] = replace(column, content=pa.nulls(0, cell_type), unmasked_content=None)
        return name

    def _find_constant_texts(
        self, column: Column, order: np.ndarray, starts: np.ndarray, is_key: bool
    ) -> list[str] | None:
        """Return the one value of `column` for each key, or None if it is to be summarized as numbers.

        `order` sorts the rows by key, and `starts` has the first index in it of each key. Raise if words differ
        within a key.
        """
        if not (is_key or column.is_text):
            return None
        preserves_constants = self._statistics[0] not in ("std", "range")
        prefers_text = is_key or (preserves_constants and self._context.is_read_as_text(column.name))
        texts = np.array(column.to_strings(), object)[order]
        folded_texts = np.array([fold_width(text).casefold() for text in texts], object)
        text_codes = np.where(texts == "", np.nan, pd.factorize(folded_texts)[0])
        varies = np.fmax.reduceat(text_codes, starts) > np.fmin.reduceat(text_codes, starts)
        if (varies.any() or not prefers_text) and self._holds_numbers(column):
            return None
        if varies.any():
            normalized_name = normalize_column_name(column.name)
            name = next(name for name in self._templates if normalize_column_name(name) == normalized_name)
            self._templates[name] = replace(self._templates[name], is_metadata=True)
            location = column.locations[order[starts[varies.argmax()]]]
            message = f'"{column.name}" holds words that differ within one key, from {location}, so it cannot be pooled'
            raise make_error(message, self._context.span, "only numbers are pooled: write these as numbers")
        return np.maximum.reduceat(texts, starts).tolist()

    def _holds_numbers(self, column: Column) -> bool:
        plain_column = replace(_strip_rating_captions(column), is_nominal=False)
        return type_inference.infer_column_type(plain_column, self._context.span, ReadLog()) == "numbers"

    def _build_numeric_column(self, name: str, pooled: np.ndarray, locations: RowLocations) -> Column:
        """Return the column `name` from one statistic's `pooled` values, of shape (column, key)."""
        template = self._templates[name]
        is_float32 = not isinstance(template.content, tuple) and template.content.type == pa.float32()
        cells = pa.array(pooled[self._numeric_indices[name]].astype(np.float32 if is_float32 else np.float64))
        labels = template.value_labels if self._statistics in (["mean"], ["min"], ["max"]) else None
        return replace(template, content=cells, locations=locations, is_nominal=False, value_labels=labels)

    def _build_text_column(self, name: str, pooled: np.ndarray, locations: RowLocations) -> Column:
        """Return the text column `name`. Where a table had numbers in it, they come from `pooled`, as text."""
        template = self._templates[name]
        if name in self._numeric_indices:
            numbers = pooled[self._numeric_indices[name]]
        else:
            numbers = np.full(self._row_count, np.nan)
        number_texts = pc.replace_substring(cast_to_text(pa.array(numbers)), ".", template.decimal or ".")
        texts = pa.array([self._texts[name].get(row) for row in range(self._row_count)], TEXT_TYPE)
        return replace(template, content=pc.coalesce(texts, number_texts), locations=locations)


def _strip_rating_captions(column: Column) -> Column:
    """Return `column` with each cell such as `5 = Agree` reduced to its number."""
    if not column.is_text or not column.parsed_numbers.is_text.any():
        return column
    return replace(column, content=pc.replace_substring_regex(column.array, _CAPTIONED_RATING, r"\1"))
