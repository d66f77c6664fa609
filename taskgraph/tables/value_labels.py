"""Applies the value labels that an SPSS, Stata or SAS file gives to the codes in a column."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from taskgraph.diagnostics import Span
from taskgraph.tables.column_names import append_code, strip_code
from taskgraph.tables.columns import TEXT_TYPE, Column
from taskgraph.tables.raw_table import RawTable, ReadLog

# How many labelled codes it takes to outweigh an unlabelled one between them. A scale labels its ends or every other
# point, as in 1, 3 and 5, perhaps with two codes for refusals. Categories 1, 2 and 4 merely lack the label of 3.
INTERIOR_CODE_WEIGHT = 2.5
# Undeclared codes for missing answers, such as -9 and -8, are few and rare, and lie outside the labelled codes.
MAX_STRAY_CODES = 5
MAX_STRAY_ROW_FRACTION = 0.05


def apply_value_labels(table: RawTable) -> RawTable:
    """Replace the codes of each categorical column of `table` by their labels. Scales and amounts stay numbers."""
    columns = [
        _apply_labels(column) if column.value_labels and not column.deferred_error else column
        for column in table.columns
    ]
    return replace(table, columns=columns)


def _apply_labels(column: Column) -> Column:
    """Return `column` with labels in place of its codes if it is categorical, or else without placeholder labels."""
    spellings, row_codes = column.distinct
    codes = spellings.to_pylist()
    labels = {code: label for code, label in (column.value_labels or {}).items() if not _is_placeholder(label, code)}
    is_labeled = np.array([code in labels for code in codes], bool)
    is_unlabeled = ~is_labeled & np.array([code != "" for code in codes], bool)
    if not is_labeled.any() or (is_unlabeled.any() and not _is_categorical(column, is_labeled, is_unlabeled)):
        return replace(column, value_labels=labels)

    label_names = set(labels.values())
    names = [labels.get(code) or (append_code(code, code) if code in label_names else code) for code in codes]
    return replace(
        column,
        content=pa.array(names, TEXT_TYPE).take(row_codes),
        is_nominal=True,
        value_labels=None,
        unmasked_content=None,
    )


def _is_placeholder(label: str, code: str) -> bool:
    """Return whether `label` is punctuation that `code` shares with others, as the inner points of a scale may."""
    original_label = strip_code(label, code)
    return original_label != label and not any(map(str.isalnum, original_label))


def _is_categorical(column: Column, is_labeled: np.ndarray, is_unlabeled: np.ndarray) -> bool:
    """Return whether a partly labelled `column` holds categories. The masks are over its distinct cells."""
    labeled_codes = column.parsed_numbers.values[is_labeled]
    unlabeled_codes = column.parsed_numbers.values[is_unlabeled]
    if len(labeled_codes) < 2 or not all(code.is_integer() for code in chain(labeled_codes, unlabeled_codes)):
        return False

    interior_count = np.sum((unlabeled_codes > labeled_codes.min()) & (unlabeled_codes < labeled_codes.max()))
    exterior_count = len(unlabeled_codes) - interior_count
    if len(labeled_codes) > INTERIOR_CODE_WEIGHT * interior_count + exterior_count:
        return True

    row_counts = np.bincount(column.distinct[1])
    unlabeled_fraction = row_counts[is_unlabeled].sum() / row_counts[is_labeled | is_unlabeled].sum()
    return bool(
        interior_count == 0 and exterior_count <= MAX_STRAY_CODES and unlabeled_fraction <= MAX_STRAY_ROW_FRACTION
    )


def warn_outlying_codes(column: Column, span: Span | None, log: ReadLog) -> None:
    """Warn in `log` if a labelled code of the numeric `column` is far from its unlabelled values.

    The labelled ends of a scale are adjacent to its other values. A code such as 99 for "Refused" is not.
    """
    labels = column.value_labels or {}
    codes = column.distinct[0].to_pylist()
    values = column.parsed_numbers.values
    is_labeled = np.array([code in labels for code in codes], bool)
    unlabeled_values = values[~is_labeled & np.isfinite(values)]
    if not len(unlabeled_values):
        return
    is_adjacent = (unlabeled_values.min() - 1 <= values) & (values <= unlabeled_values.max() + 1)
    is_outlying = is_labeled & ~is_adjacent
    if is_outlying.any():
        code = codes[is_outlying.argmax()]
        message = f'{code} in "{column.name}" is labelled "{labels[code]}", but is read as a number'
        log.warn(message, span, f'if it means blank, set missing = "{labels[code]}" on the file')
