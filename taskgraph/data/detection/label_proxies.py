"""Finds the columns that are a label under another name: recoded, rescaled, binned or written out as text.

A proxy is a function of the label, apart from a few blanks and errors. A strong predictor is not: it has noise of its
own, or, if it is a category, the label's values thin out between one category and the next.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.data.detection.column_hints import read_comparable_values
from taskgraph.data.randomness import create_rng
from taskgraph.tables.columns import Column, cast_to_floats
from taskgraph.tables.table import Table

SAMPLE_SIZE = 5000  # rows
MIN_SAMPLE_SIZE = 1000  # rows, in the widest tables
MAX_SAMPLE_CELLS = 2_000_000
BATCH_SIZE = 256  # columns
MAX_LABEL_COUNT = 32  # columns
MIN_ROW_COUNT = 30
MIN_FILLED_FRACTION = 0.5  # of the labelled rows
MAX_ERROR_RATE = 0.035  # of the rows; a diagnostic test that is right 95% of the time is a predictor
MAX_CLASS_ERROR_RATE = 0.05  # averaged over the classes
MAX_RELATIVE_ERROR = 0.25  # as a share of the errors of a constant
MAX_DISCRETE_VALUES = 30  # a label with more is a measurement
MIN_ROWS_PER_VALUE = 3
MAX_BOUNDARY_ROWS = 40  # on each side of the boundary between two bins
MAX_BOUNDARY_SPACING = 1.6  # of the label's values at a boundary, relative to their spacing further from it


@dataclass(frozen=True)
class _Values:
    values: np.ndarray  # numbers or category codes, with NaN for blanks
    is_ordered: bool

    @cached_property
    def distinct_count(self) -> int:
        return len(np.unique(self.values[np.isfinite(self.values)]))


def find_label_proxies(table: Table, names: Sequence[str], label_names: Sequence[str]) -> dict[str, str]:
    """Return those of the columns `names` that restate one of the columns `label_names`, with that label's name."""
    used_rows = np.flatnonzero(table.is_used_row)
    size = np.clip(MAX_SAMPLE_CELLS // max(len(names), 1), MIN_SAMPLE_SIZE, SAMPLE_SIZE)
    rows = create_rng("label proxies").choice(used_rows, min(size, len(used_rows)), replace=False)
    if len(rows) < MIN_ROW_COUNT or not names:
        return {}
    labels = {name: _read_values(table.get_column(name), rows) for name in label_names[:MAX_LABEL_COUNT]}
    proxies: dict[str, str] = {}
    indicators: dict[str, dict[str, float]] = {name: {} for name in labels}
    for batch in batched(names, BATCH_SIZE, strict=False):
        columns = dict(zip(batch, _read_batch(table, batch, rows), strict=True))
        matrix = np.column_stack([column.values for column in columns.values()])
        blank_fractions = np.isnan(matrix).mean(0)
        for label_name, label in labels.items():
            is_plausible = _screen_columns(matrix, label)
            is_blank_plausible = (
                _screen_columns(np.isnan(matrix), label) if blank_fractions.any() else blank_fractions > 0
            )
            for index, (name, column) in enumerate(columns.items()):
                views = [column] if is_plausible[index] else []
                if is_blank_plausible[index] and label.distinct_count == 2:
                    views.append(_Values(np.isnan(column.values).astype(float), is_ordered=False))
                if not column.is_ordered and column.distinct_count > label.distinct_count / 2:
                    views += _parse_texts(table.get_column(name), table.get_column(label_name), label, rows)
                if any(_is_proxy(view, label) for view in views):
                    proxies.setdefault(name, label_name)
                elif is_plausible[index] and (value := _find_indicated_class(column, label)) is not None:
                    indicators[label_name][name] = value
    # One indicator may be a trait of one class. Indicators of all the classes, or all but one, encode the label.
    for label_name, values in indicators.items():
        if len(set(values.values())) >= labels[label_name].distinct_count - 1:
            proxies = dict.fromkeys(values, label_name) | proxies
    return proxies


def _read_values(column: Column, rows: np.ndarray) -> _Values:
    """Read `rows` of `column`. Words that differ only in letter case get one code."""
    values, is_numeric = read_comparable_values(column, rows)
    if not is_numeric and column.is_text:
        distinct_texts, codes = column.distinct
        folded_codes = pc.utf8_lower(distinct_texts.take(codes[rows])).dictionary_encode().indices.to_numpy()
        values = np.where(np.isnan(values), np.nan, folded_codes)
    return _Values(np.where(np.isfinite(values), values, np.nan), is_numeric)


def _read_batch(table: Table, names: Sequence[str], rows: np.ndarray) -> list[_Values]:
    """Read `rows` of the columns `names`, in one pass over those that are still in a Parquet file."""
    contents = {name: table.get_column(name).content for name in names}
    stored = {name: content for name, content in contents.items() if isinstance(content, tuple)}
    values = {name: np.full(len(rows), np.nan) for name in stored}
    if stored:
        start = 0
        for part in next(iter(stored.values()))[0].iter_batches([field for _, field in stored.values()]):
            is_in_part = (rows >= start) & (rows < start + len(part))
            sample = part.take(rows[is_in_part] - start)
            for name, (_, field) in stored.items():
                values[name][is_in_part] = cast_to_floats(sample[field])
            start += len(part)
    return [
        _Values(values[name], True) if name in stored else _read_values(table.get_column(name), rows) for name in names
    ]


def _screen_columns(matrix: np.ndarray, label: _Values) -> np.ndarray:
    """Return which columns of `matrix` rarely change, or change in one direction, when it is sorted by `label`."""
    rows = np.flatnonzero(np.isfinite(label.values))
    if len(rows) < MIN_ROW_COUNT:
        return np.zeros(matrix.shape[1], bool)

    def count_steps(values: np.ndarray, lag: int) -> tuple[np.ndarray, np.ndarray]:
        return (values[lag:] > values[:-lag]).sum(0), (values[lag:] < values[:-lag]).sum(0)

    ordered = matrix[rows[np.argsort(label.values[rows], kind="stable")]]
    is_stable = np.add(*count_steps(ordered, 1)) < 0.6 * np.add(*count_steps(matrix[rows], 1))
    rises, falls = count_steps(ordered, len(rows) // 10)
    return is_stable | (np.abs(rises - falls) > 0.6 * (rises + falls))


def _parse_texts(column: Column, label_column: Column, label: _Values, rows: np.ndarray) -> Iterator[_Values]:
    """Yield the first number in each text of `column` if `label` is numeric, or else the class that it mentions."""
    texts = column.distinct[0].take(column.distinct[1][rows])
    if label.is_ordered:
        numbers = pc.extract_regex(texts, r"(?P<number>-?\d+(?:[.,]\d+)?)").flatten()[0]
        if numbers.null_count < len(rows) / 2:
            yield _Values(cast_to_floats(pc.replace_substring(numbers, ",", ".").cast(pa.float64())), is_ordered=True)
    elif label.distinct_count <= MAX_DISCRETE_VALUES:
        class_names = pc.utf8_lower(label_column.distinct[0].take(label_column.distinct[1][rows])).unique().to_pylist()
        escaped = [re.sub(r"[^\w]", lambda match: rf"\x{{{ord(match[0]):x}}}", name) for name in class_names if name]
        pattern = rf"(?:^|\PL)(?P<name>{'|'.join(sorted(escaped, key=len, reverse=True))})(?:\PL|$)"
        if len(pattern) < 10_000:
            mentions = pc.extract_regex(pc.utf8_lower(texts), pattern).flatten()[0]
            yield _Values(cast_to_floats(mentions.dictionary_encode().indices), is_ordered=False)


def _is_proxy(column: _Values, label: _Values) -> bool:
    """Return whether `column` is a one-to-one or monotone function of `label`, apart from a few rows."""
    is_labelled = np.isfinite(label.values)
    is_known = is_labelled & np.isfinite(column.values)
    if is_known.sum() < max(MIN_ROW_COUNT, MIN_FILLED_FRACTION * is_labelled.sum()):
        return False
    column = _Values(column.values[is_known], column.is_ordered)
    label = _Values(label.values[is_known], label.is_ordered)
    if min(column.distinct_count, label.distinct_count) < 2:
        return False
    max_category_count = is_known.sum() / MIN_ROWS_PER_VALUE
    if label.distinct_count <= max_category_count and _is_recoding(column.values, label.values, is_one_to_one=True):
        return True
    if not label.is_ordered or label.distinct_count == 2:
        return False
    values = column.values
    if not column.is_ordered:
        if column.distinct_count > max_category_count:
            return False
        values = pd.Series(label.values).groupby(values).transform("median").to_numpy()
    if label.distinct_count <= MAX_DISCRETE_VALUES and not _is_recoding(values, label.values, is_one_to_one=False):
        return False
    return any(_is_monotone_function(sign * values, label) for sign in (1, -1))


def _is_recoding(values: np.ndarray, classes: np.ndarray, is_one_to_one: bool) -> bool:
    """Return whether nearly all rows of each of `classes` have one of `values`, and if required, one of their own."""
    pairs = pd.DataFrame({"class": classes, "value": values}).value_counts().reset_index()
    modes = pairs.drop_duplicates("class")
    if is_one_to_one:
        modes = modes.drop_duplicates("value")
    class_sizes = pairs.groupby("class")["count"].sum()
    correct_counts = modes.set_index("class")["count"].reindex(class_sizes.index, fill_value=0)
    class_error_rate = 1 - (correct_counts / class_sizes).mean()
    return class_error_rate <= MAX_CLASS_ERROR_RATE and _has_few_errors(len(values) - correct_counts.sum(), values)


def _has_few_errors(error_count: int, values: np.ndarray) -> bool:
    """Return whether `error_count` is small, in itself and beside the errors of the most frequent of `values`."""
    baseline_count = len(values) - np.unique(values, return_counts=True)[1].max()
    return bool(error_count <= min(MAX_ERROR_RATE * len(values), MAX_RELATIVE_ERROR * baseline_count))


def _find_indicated_class(column: _Values, label: _Values) -> float | None:
    """Return the class of `label` whose indicator `column` is, if there is one."""
    is_known = np.isfinite(label.values) & np.isfinite(column.values)
    if column.distinct_count != 2 or not 2 < label.distinct_count <= MAX_DISCRETE_VALUES:
        return None
    values = column.values[is_known]
    classes = label.values[is_known]
    for value in np.unique(values):
        candidate = pd.Series(classes[values == value]).mode().iloc[0]
        if _has_few_errors(int(np.count_nonzero((values == value) != (classes == candidate))), values):
            return float(candidate)
    return None


def _is_monotone_function(values: np.ndarray, label: _Values) -> bool:
    """Return whether `values` never decrease as `label` increases, apart from a few rows, and have sharp bins."""
    order = np.lexsort((values, label.values))
    values = values[order]
    is_inlier = _find_longest_nondecreasing(values)
    if not _has_few_errors(int(np.count_nonzero(~is_inlier)), values):
        return False
    if label.distinct_count <= MAX_DISCRETE_VALUES:
        return True

    inlier_rows = np.flatnonzero(is_inlier)
    labels = label.values[order][is_inlier]
    boundaries = np.flatnonzero(np.diff(values[is_inlier])) + 1
    bin_sizes = np.diff(boundaries, prepend=0, append=len(labels))
    widths = (np.minimum(bin_sizes[:-1], bin_sizes[1:]) // 4).clip(max=MAX_BOUNDARY_ROWS)
    if not len(widths) or np.median(widths) < 1:
        return bool(len(widths))
    boundaries = boundaries[widths > 0]
    widths = widths[widths > 0]

    # Categories with noisy labels either overlap, which puts the errors at the boundaries, or leave gaps there.
    inner_spans = labels[boundaries + widths - 1] - labels[boundaries - widths]
    outer_spans = labels[boundaries + 2 * widths - 1] - labels[boundaries - 2 * widths] - inner_spans
    resolution = np.median(np.diff(np.unique(labels)))
    has_gap = inner_spans > (MAX_BOUNDARY_SPACING + 2 / widths) * outer_spans + resolution
    boundary_size = np.sum(inlier_rows[boundaries + widths - 1] - inlier_rows[boundaries - widths] + 1)
    boundary_errors = boundary_size - 2 * widths.sum()
    other_error_rate = (np.count_nonzero(~is_inlier) - boundary_errors) / max(len(values) - boundary_size, 1)
    expected_errors = other_error_rate * boundary_size
    return bool(has_gap.mean() < 0.5 and boundary_errors <= expected_errors + 3 * np.sqrt(expected_errors) + 2)


def _find_longest_nondecreasing(values: np.ndarray) -> np.ndarray:
    """Return a mask of a longest nondecreasing subsequence of `values`."""
    tails: list[float] = []
    lengths = []
    for value in values.tolist():
        length = bisect_right(tails, value)
        tails[length : length + 1] = [value]
        lengths.append(length)
    is_member = np.zeros(len(values), bool)
    next_length = len(tails) - 1
    for index in reversed(range(len(values))):
        if lengths[index] == next_length:
            is_member[index] = True
            next_length -= 1
    return is_member
