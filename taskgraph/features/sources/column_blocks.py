"""Reads an input's sources from the table as blocks. All its plain columns of one type share a block."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import sparse

from taskgraph.diagnostics import Span, SpecError, make_error
from taskgraph.features.blocks import MAX_INDICATOR_CATEGORIES, Block, IndicatorBlock, NumericBlock, SparseCategoryBlock
from taskgraph.features.sources.source_registry import find_source
from taskgraph.graph.options.source_options import Category, InputSource
from taskgraph.runtime.memmap import allocate_array, spill_array, spill_sparse
from taskgraph.tables.categories import read_categories, sort_distinct
from taskgraph.tables.size_limits import MAX_CATEGORIES
from taskgraph.tables.table import Table
from taskgraph.tables.type_inference import ColumnType, diagnose_categorical

MAX_INDICATOR_ELEMENTS = 1 << 25  # above this many dense elements, only the smallest categorical columns stay dense
SMALL_CATEGORY_COUNT = 3  # two categories and a blank
PRECISION_SAMPLE_ROWS = 128  # rows from which `_needs_float64` estimates each column's quartiles
MIN_FLOAT32_SPREAD = 1e-4  # interquartile range over magnitude; below it float32 keeps under three digits of it


def read_blocks(
    table: Table, sources: Sequence[InputSource], reserved_columns: Collection[str], directory: Path
) -> list[Block]:
    """Return the blocks of `sources`: those of derived sources in order, then numbers, then categories.

    Wildcards leave out `reserved_columns`. Files that the sources name are relative to `directory`.
    """
    matches = [
        (options, column)
        for options in sources
        for column in table.match_columns(options.column, options.get_span(), reserved_columns)
    ]
    declared_categorical = {column for options, column in matches if isinstance(options, Category)}
    blocks: list[Block] = []
    column_types: dict[str, ColumnType | None] = {}
    for options, column in matches:
        if source := find_source(options):
            derived_blocks = source.build_blocks(table, column, directory, None)
            blocks += [replace(block, columns=(column,), source=options) for block in derived_blocks]
        elif column in declared_categorical:
            column_types[column] = "categories"
        else:
            column_types[column] = _infer_plain_type(table, column, options)

    span = sources[0].get_span()
    numeric_columns = [column for column, column_type in column_types.items() if column_type == "numbers"]
    categorical_columns = [column for column, column_type in column_types.items() if column_type == "categories"]
    if numeric_columns:
        blocks.append(_read_numeric_block(table, numeric_columns, span))
    blocks += _read_category_blocks(table, categorical_columns, span)
    if not blocks:
        message = f'{sources[0]} matches only free text, such as "{matches[0][1]}"'
        raise make_error(message, span, f"write text({sources[0]})")
    return blocks


def build_category_block(
    block_class: type[Block], categories: Sequence[Sequence[str]], codes: np.ndarray, columns: tuple[str, ...]
) -> Block:
    """Build an `IndicatorBlock` or a `SparseCategoryBlock` from the `categories` of each of `columns`.

    `codes` is (row, column): 0 for a blank, a category counted from 1, or -1 for an unknown one.
    """
    names = [
        f"{column}={category}"
        for column, column_categories in zip(columns, categories, strict=True)
        for category in ("", *column_categories)
    ]
    if block_class is IndicatorBlock:
        return IndicatorBlock(names, spill_array(codes.astype(np.int8)), columns=columns)
    offsets = np.cumsum([0, *(1 + len(column_categories) for column_categories in categories[:-1])], dtype=np.int32)
    is_known = codes >= 0
    row_starts = np.concatenate([[0], is_known.sum(1).cumsum()]).astype(np.int32)
    one_hot = sparse.csr_array(
        (np.ones(row_starts[-1], np.float32), (codes + offsets)[is_known], row_starts), (len(codes), len(names))
    )
    return SparseCategoryBlock(names, spill_sparse(one_hot), columns=columns)


def _infer_plain_type(table: Table, column: str, options: InputSource) -> ColumnType | None:
    """Return the type of `column`, or None for free text that a wildcard matches and another source reads."""
    column_type = table.infer_type(column, options.get_span())
    if column_type != "categories":
        return column_type
    diagnostic = diagnose_categorical(table.get_column(column), options.get_span())
    if diagnostic and diagnostic.severity == "warning":
        table.log.warn(diagnostic.message, diagnostic.span, diagnostic.hint)
    elif diagnostic:
        if "*" in options.column and column in table.text_columns:
            return None
        raise SpecError(diagnostic)
    return column_type


def _read_numeric_block(table: Table, columns: list[str], span: Span | None) -> NumericBlock:
    values = table.read_numbers(columns, span)
    if _needs_float64(table, columns, values, span):
        values = table.read_numbers(columns, span, np.float64)
    return NumericBlock(columns, values, columns=tuple(columns), settings={"dtype": values.dtype.name})


def _needs_float64(table: Table, columns: list[str], values: np.ndarray, span: Span | None) -> bool:
    """Return whether one of `columns` is a narrow range of large numbers, such as timestamps.

    Float32 keeps seven digits, which is too few for those. A sample of the float32 `values` finds the candidates.
    """
    sample = np.sort(values[:: len(values) // PRECISION_SAMPLE_ROWS + 1], 0)  # blanks go last
    known_counts = np.sum(~np.isnan(sample), 0)
    lower_quartiles, upper_quartiles = (
        sample[known_counts * quartile // 4 % len(sample), np.arange(len(columns))] for quartile in (1, 3)
    )
    is_narrow = lower_quartiles >= upper_quartiles - MIN_FLOAT32_SPREAD * np.abs(upper_quartiles.clip(-1e38, 1e38))
    is_indicator_like = (upper_quartiles == 0) | (upper_quartiles == 1)  # often narrow, and not worth reading again
    for index in np.flatnonzero(is_narrow & ~is_indicator_like):
        distinct = sort_distinct(table.read_numbers([columns[index]], span, np.float64)[:, 0])
        distinct = distinct[np.isfinite(distinct)]
        if len(distinct) > 1:
            interquartile_range = np.ptp(np.quantile(distinct, [0.25, 0.75]))
            if interquartile_range < MIN_FLOAT32_SPREAD * np.abs(np.median(distinct)):
                return True
    return False


def _read_category_blocks(table: Table, columns: list[str], span: Span | None) -> list[Block]:
    """Return a dense block for those of `columns` with few categories, and a sparse block for the others."""
    category_counts = {column: len(table.get_column(column).distinct[0]) for column in columns}
    dense_columns = [column for column in columns if category_counts[column] <= MAX_INDICATOR_CATEGORIES]
    if sum(category_counts[column] for column in dense_columns) * len(table) > MAX_INDICATOR_ELEMENTS:
        dense_columns = [column for column in dense_columns if category_counts[column] <= SMALL_CATEGORY_COUNT]
    dense_column_set = set(dense_columns)
    sparse_columns = [column for column in columns if column not in dense_column_set]

    blocks = []
    for block_class, block_columns in (IndicatorBlock, dense_columns), (SparseCategoryBlock, sparse_columns):
        if block_columns:
            categories, codes = _read_category_codes(table, block_columns, span)
            blocks.append(build_category_block(block_class, categories, codes, tuple(block_columns)))
    return blocks


def _read_category_codes(
    table: Table, columns: Sequence[str], span: Span | None
) -> tuple[list[Sequence[str]], np.ndarray]:
    """Return the categories of each of `columns`, and their codes as `build_category_block` takes them."""
    categoricals = []
    total_count = 0
    for column in columns:
        total_count += len(table.get_column(column).distinct[0])
        if total_count > MAX_CATEGORIES:
            message = f'with "{column}", this input has {total_count:,} categories; the limit is {MAX_CATEGORIES:,}'
            raise make_error(message, span, f'leave the column out, merge its rare values, or write text("{column}")')
        categoricals.append(read_categories(table.get_column(column)))
    codes = allocate_array((len(table), len(columns)), np.int32)
    for index, categorical in enumerate(categoricals):
        codes[:, index] = categorical.codes + 1
    return [categorical.names for categorical in categoricals], codes
