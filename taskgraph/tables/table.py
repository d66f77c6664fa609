"""The table that the rest of the package reads: it converts columns to numbers, categories or text on request."""

import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from taskgraph.diagnostics import Diagnostic, Span, make_error, suggest_name
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.runtime.memmap import allocate_array, spill_array
from taskgraph.tables import dates, type_inference
from taskgraph.tables.categories import Categorical, read_categories
from taskgraph.tables.column_names import PatternSet
from taskgraph.tables.columns import PART_CELLS, TEXT_TYPE, Column, cast_to_floats
from taskgraph.tables.media_paths import MediaFile, MediaModality, resolve_media_files
from taskgraph.tables.number_parsing import EXPLICIT_MISSING_TOKENS
from taskgraph.tables.raw_table import RawTable, ReadLog
from taskgraph.tables.size_limits import check_memory
from taskgraph.tables.value_labels import warn_outlying_codes

__all__ = ["Categorical", "Table"]

BLOCK_COLUMN_COUNT = 32  # columns that are copied into a matrix at once
TILE_ROW_COUNT = 2048  # rows of a block that stay in the CPU cache while they are transposed
MAX_THREAD_COUNT = 4
MIN_THREADED_ROWS = 20_000  # With fewer, the threads would only contend for the GIL.
_ASCII_PUNCTUATION = str.maketrans("‘’“”–—\u00a0\u202f", "''\"\"--  ")


class Table:
    """The rows of a spec's files, in order: the main file, any validation file, and any test file."""

    def __init__(
        self, raw_table: RawTable, in_test_file: np.ndarray, text_columns: PatternSet, log: ReadLog, directory: Path
    ) -> None:
        self.name = raw_table.name
        self.in_test_file = in_test_file
        self.in_validation_file = np.zeros_like(in_test_file)
        self.text_columns = text_columns  # those that keep their spelling
        self.log = log
        self.directory = directory  # what paths in the cells are relative to
        self.is_used_row = np.ones(len(in_test_file), bool)  # the rows that some variant's `where` keeps
        self._media_files: dict[str, list[MediaFile | None]] = {}  # by column name
        self._test_row_offset = raw_table.locations.rows[~in_test_file].max(initial=0)
        self._set_raw_table(raw_table)

    def _set_raw_table(self, raw_table: RawTable) -> None:
        self._raw_table = raw_table
        self._columns_by_name = {column.name: column for column in raw_table.columns}

    def __len__(self) -> int:
        return len(self.in_test_file)

    def __contains__(self, name: str) -> bool:
        return bool(self._raw_table.find_columns(name))

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._columns_by_name)

    @property
    def warnings(self) -> list[Diagnostic]:
        """The warnings so far. Reading a column may add more."""
        return self.log.warnings

    @property
    def digest(self) -> str:
        """The XXH3 hash of every file read so far, including those that sources name."""
        return self.log.hash.hexdigest()

    @property
    def row_numbers(self) -> np.ndarray:
        """Each row's number under its file's header, from 1. Rows that were left out still count."""
        rows = self._raw_table.locations.rows
        return np.where(self.in_test_file, rows - self._test_row_offset, rows)

    def keep_rows(self, rows: np.ndarray) -> None:
        """Remove all rows but `rows`, which keep their `row_numbers` and become part of `digest`."""
        self.log.hash.update(rows.astype(np.int64).tobytes())
        self.in_test_file = self.in_test_file[rows]
        self.in_validation_file = self.in_validation_file[rows]
        self.is_used_row = self.is_used_row[rows]
        self._media_files.clear()
        self._set_raw_table(self._raw_table.take(rows))

    def describe_row(self, row: int) -> str:
        """Return the location of `row` for a message, such as "line 12 of x.csv"."""
        return self._raw_table.locations[row]

    def check_no_missing(self, key: str, blank_rows: np.ndarray, span: Span | None) -> None:
        """Raise if there are `blank_rows` in the column `key`, which every row needs, such as the id or the group."""
        if len(blank_rows):
            hint = (
                "every row needs one: fill it in, or leave such rows out with `where`; if a blank repeats the value "
                f"above it, write column name = fill_down({format_spec_value(key)}) and use it"
            )
            raise make_error(f'"{key}" is blank at {self.describe_row(blank_rows[0])}', span, hint)

    def get_column(self, name: str, span: Span | None = None) -> Column:
        """Return the column that matches `name` in any letter case. Raise at `span` if there is none."""
        return self._columns_by_name.get(name) or self._raw_table.get_column(name, span)

    def resolve_name(self, name: str, span: Span | None) -> str:
        """Return the table's spelling of the column `name`."""
        return self.get_column(name, span).name

    def match_columns(self, pattern: str, span: Span | None, reserved: Collection[str] = ()) -> list[str]:
        """Return the names of the columns that match `pattern`. A wildcard skips metadata and `reserved` columns."""
        if "*" not in pattern:
            return [self.resolve_name(pattern, span)]
        included = PatternSet([pattern])
        reserved_names = [column.name for name in reserved for column in self._raw_table.find_columns(name)]
        excluded = PatternSet([*reserved, *reserved_names])
        names = [
            name
            for name, column in self._columns_by_name.items()
            if not column.is_metadata and name in included and name not in excluded
        ]
        if not names:
            hint = suggest_name(pattern.replace("*", ""), self._columns_by_name)
            raise make_error(f'no column of {self.name} matches "{pattern}", keys and labels aside', span, hint)
        return names

    def infer_type(self, name: str, span: Span | None) -> type_inference.ColumnType:
        """Return whether the column `name` holds numbers or categories. Raise for a stray word among numbers."""
        column = self.get_column(name, span)
        if column.value_labels:
            warn_outlying_codes(column, span, self.log)
        return type_inference.infer_column_type(column, span, self.log)

    def read_numbers(self, names: Sequence[str], span: Span | None, dtype: type = np.float32) -> np.ndarray:
        """Return the columns `names` as a C-ordered (row, column) matrix of `dtype`, with NaN for blanks."""
        byte_count = len(self) * len(names) * np.dtype(dtype).itemsize
        subject = f"{len(self):,} rows of {len(names):,} numbers"
        hint = "use fewer rows or columns, or save the table as Parquet"
        check_memory(byte_count, subject, span, hint, is_mappable=True)
        matrix = allocate_array((len(self), len(names)), dtype)
        columns = [self.get_column(name, span) for name in names]

        def fill_block(first_column: int) -> None:
            block = slice(first_column, first_column + BLOCK_COLUMN_COUNT)
            with np.errstate(over="ignore"):
                for rows, arrays in _iter_float_batches(columns[block], span, dtype):
                    for first_row in range(0, len(arrays[0]), TILE_ROW_COUNT):
                        tile_rows = slice(first_row, first_row + TILE_ROW_COUNT)
                        tile: np.ndarray = np.array([values[tile_rows] for values in arrays], dtype)
                        matrix[rows][tile_rows, block] = tile.T

        context = copy_context()  # The threads need it to know whether large arrays go to disk.
        thread_count = min(MAX_THREAD_COUNT, os.cpu_count() or 1) if len(self) > MIN_THREADED_ROWS else 1
        block_starts = range(0, len(names), BLOCK_COLUMN_COUNT)
        with ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(lambda start: context.copy().run(fill_block, start), block_starts))
        return matrix

    def is_date_column(self, name: str) -> bool:
        """Return whether most filled cells of the column `name` are dates, times, months or quarters."""
        return dates.is_date_column(self.get_column(name))

    def read_times(self, name: str, span: Span | None) -> np.ndarray:
        """Return the column `name` as float64: numbers as they are, dates as seconds since 1970, and NaN for blanks."""
        column = self.get_column(name, span)
        if column.is_text and column.parsed_numbers.is_text.sum() > np.isfinite(column.parsed_numbers.values).sum():
            return dates.parse_dates(column, span, self.log)
        return self.read_numbers([name], span, np.float64)[:, 0]

    def read_categories(self, column: str | Column) -> Categorical:
        """Return `column` as categories, and warn of each that looks like a missing value, such as NA."""
        if isinstance(column, str):
            column = self.get_column(column)
        categorical = read_categories(column)
        if not column.is_nominal:
            for name in filter(EXPLICIT_MISSING_TOKENS.__contains__, categorical.names):
                hint = f'if it means blank, set missing = "{name}" on the file'
                self.log.warn(f'"{name}" in the column "{column.name}" is read as a value like any other', None, hint)
        return categorical

    def read_keys(self, name: str) -> pd.Series:
        """Return the ids or groups in the column `name` as exact text, with "" for blanks."""
        return pd.Series(self.get_column(name).to_strings(), dtype="str", name=name)

    def read_texts(self, name: str) -> list[str]:
        """Return the column `name` as text, with "" for blanks and ASCII for typographic quotes, dashes and spaces."""
        texts = self.get_column(name).to_strings()
        return [text if text.isascii() else text.translate(_ASCII_PUNCTUATION) for text in texts]

    def read_media_files(
        self, name: str, modality: MediaModality, directory: Path, span: Span | None
    ) -> list[MediaFile | None]:
        """Return the file that each cell of the column `name` names, or None for a blank or an unused row.

        A file is searched for next to the table, and then in `directory`. The files become part of `digest`.
        """
        if name not in self._media_files:
            column = self.get_column(name, span)
            cells = [
                cell if is_used else "" for cell, is_used in zip(column.to_strings(), self.is_used_row, strict=True)
            ]
            files = resolve_media_files(column, cells, [self.directory, directory], modality, span)
            self._media_files[name] = files
            self.log.hash.update(b"".join(file.digest for file in files if file))
        return self._media_files[name]

    def get_content_column(self, name: str) -> Column:
        """Return the column `name`, with a hash in place of each media file's path, so that copies of it are equal."""
        column = self.get_column(name)
        if name not in self._media_files:
            return column
        hashes = [file.digest.hex() if file else "" for file in self._media_files[name]]
        return replace(column, content=pa.array(hashes, TEXT_TYPE))

    def release(self, kept_names: Collection[str]) -> None:
        """Free all columns but `kept_names`, once the features have been extracted."""
        kept = PatternSet(column.name for name in kept_names for column in self._raw_table.find_columns(name))
        self._set_raw_table(
            replace(self._raw_table, columns=[column for column in self._raw_table.columns if column.name in kept])
        )
        pa.default_memory_pool().release_unused()


def _iter_float_batches(
    columns: Sequence[Column], span: Span | None, dtype: type
) -> Iterator[tuple[slice, list[np.ndarray]]]:
    """Yield a range of rows and the values of each of `columns` in it. Those still in their file are read together."""
    lazy_contents = {
        column: column.content for column in columns if isinstance(column.content, tuple) and not column.deferred_error
    }
    loaded_values = {
        column: spill_array(type_inference.read_numbers(column, span))
        for column in columns
        if column not in lazy_contents
    }
    if not lazy_contents:
        yield slice(None), [_widen_exactly(loaded_values[column], dtype) for column in columns]
        return
    file, _ = next(iter(lazy_contents.values()))
    field_names = {column: field_name for column, (_, field_name) in lazy_contents.items()}
    rows = slice(0, 0)
    for batch in file.iter_batches(list(field_names.values())):
        rows = slice(rows.stop, rows.stop + len(batch))
        arrays = (
            cast_to_floats(batch[field_names[column]]) if column in field_names else loaded_values[column][rows]
            for column in columns
        )
        yield rows, [_widen_exactly(values, dtype) for values in arrays]


def _widen_exactly(values: np.ndarray, dtype: type) -> np.ndarray:
    """If `dtype` is float64, convert float32 `values` through their shortest decimal form.

    3.3 then stays 3.3 and not 3.2999999, which matters next to a cut point.
    """
    if np.dtype(dtype) == np.float64 and values.dtype == np.float32:
        parts = np.array_split(values, len(values) // PART_CELLS + 1)
        widened_parts = [cast_to_floats(pa.array(part).cast(pa.string()).cast(pa.float64())) for part in parts]
        return spill_array(np.concatenate(widened_parts))
    return values
