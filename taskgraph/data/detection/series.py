"""Tells a time series from a sample. In a series, a model reads each test label off the rows next to it in time.

Every column that could be a time is tried, and then the order of the file. The deciding test compares two
nearest-neighbor models: one may use any row of another group, and the other no row that is near in time.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from taskgraph.data.detection import serial_dependence as serial
from taskgraph.data.detection.column_hints import TIME_NAME, is_unix_time, split_column_name
from taskgraph.data.detection.neighbors import compute_squared_distances
from taskgraph.data.detection.row_vectors import InputColumns, embed_columns
from taskgraph.data.detection.time_columns import are_calendar_dates, read_times
from taskgraph.data.labels import Label
from taskgraph.data.randomness import create_rng
from taskgraph.diagnostics import make_error
from taskgraph.graph.options.data_options import NO_GROUP, Folds, Holdout
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.plan import DataSpec
from taskgraph.runtime.memmap import spill_array
from taskgraph.tables.categories import sort_distinct
from taskgraph.tables.table import Table

SAMPLE_SIZE = 2000  # rows
LABEL_SAMPLE_SIZE = 50_000  # rows, of which only the labels are read
QUERY_COUNT = 400  # rows of a sample whose labels are predicted
NEIGHBOR_COUNT = 5
WINDOW_FRACTION = 0.1  # of a sample's rows, on each side of a row, that count as near in time
MIN_SCORE_INFLATION = 0.1  # R² that is due to rows near in time
MIN_RELATIVE_INFLATION = 0.4  # of the shuffled error, if the order may not be time: related sources are filed together
MIN_INFLATION_Z_SCORE = 3
MIN_DATE_COUNT = 20
MIN_TIMED_FRACTION = 0.5  # of the rows; a column with more blanks does not order the table
MIN_DISTINCT_TIME_FRACTION = 0.9  # of the rows, for the rows themselves to be tested as a random walk
MIN_REGULAR_FRACTION = 0.75  # of the intervals between values, equal to their median, in a counter of time
MIN_CHANGE_FRACTION = 0.2  # of a column's increments; with fewer that are nonzero, its noise cannot be modelled
MAX_SEARCHED_COLUMNS = 100  # besides those that are named like a time or hold dates
MAX_CLASS_COUNT = 8  # the most frequent classes stand for a label
MAX_SEGMENTED_COLUMNS = 16
MIN_CLUSTER_DURATION = 12  # distinct times; shorter spells, such as those of the weather, make a series


@dataclass(frozen=True)
class TimeSeries:
    """The order along which a label is a time series."""

    column: str | None  # None stands for the order of the file
    blank_row: int | None = None  # the first whose time is blank, if the order of the file cannot replace `column`
    is_file_order: bool = False  # the file is sorted by `column`, which has blanks

    @property
    def split(self) -> str:
        """The value of `split` that tests on later rows."""
        return (
            "forward(3)"
            if self.column is None or self.is_file_order
            else f"forward({format_spec_value(self.column)}, 3)"
        )


def check_series(
    table: Table, data: DataSpec, rows: np.ndarray, inputs: InputColumns, labels: Sequence[Label], groups: np.ndarray
) -> bool:
    """Raise if the default split would shuffle a series. If `data` asks for that shuffle, warn and return True.

    The first of `labels` is the goal. `groups` has a code for each row of `table`.
    """
    options = data.options
    is_shuffled = isinstance(options.split, Folds | Holdout) and not options.split.column
    if not is_shuffled or not labels or options.group == NO_GROUP:
        return False
    label_columns = {name for label in labels for name in label.columns}
    if not (series := find_series(table, rows, inputs, labels[0], groups, label_columns)):
        return False
    axis = f'"{series.column}"' if series.column else "the order of the file"
    goal_name = labels[0].columns[0]
    message = f'"{goal_name}" is a series along {axis}: in shuffled folds, a model reads it off neighbouring rows'
    hint = f"to predict later rows from earlier ones, write split = {series.split}"
    if series.column is None:
        hint += ", with the oldest row first"
    if series.blank_row is not None:
        hint += f", and fill in the blank times, such as at {table.describe_row(series.blank_row)}"
    if "split" not in options.model_fields_set:
        raise make_error(message, data.span, f"{hint}; to fill gaps between known rows, write split = folds(5)")
    if not options.group:
        hint += "; if the shuffle is meant, add group = none"
    table.log.warn(message, options.get_span("split"), hint)
    return True


def find_series(
    table: Table, rows: np.ndarray, inputs: InputColumns, goal: Label, groups: np.ndarray, excluded: Collection[str]
) -> TimeSeries | None:
    """Return the order along which `goal` is a series that would inflate the scores of shuffled `groups`.

    `groups` has a code for each row of `table`. The `excluded` columns are not tried as times.
    """
    labelled_rows = spill_array(rows[~np.isnan(goal.values[rows, 0])])
    plain_inputs = {name: False for name, is_text in inputs.items() if not is_text}
    if len(labelled_rows) < serial.MIN_LENGTH or not plain_inputs:
        return None
    search = _SeriesSearch(table, labelled_rows, plain_inputs, goal, groups)
    axis = next(filter(search.is_series, search.find_axes(excluded)), None)
    if axis is None:
        return None
    times = None if axis.column is None else read_times(table, axis.column, rows)
    if times is None or np.isfinite(times).all():
        return TimeSeries(axis.column)
    if (np.diff(times[np.isfinite(times)]) >= 0).all():
        return TimeSeries(axis.column, is_file_order=True)
    return TimeSeries(axis.column, blank_row=int(rows[np.isnan(times).argmax()]))


@dataclass(frozen=True)
class _Axis:
    """A candidate for the order of time."""

    column: str | None
    times: np.ndarray  # of the searched rows, with NaN for blanks
    is_time: bool = False  # its format, name or range says so
    is_date: bool = False


class _Sample:
    """The rows at `indices` among those that `search` covers, in random order."""

    def __init__(self, search: _SeriesSearch, indices: np.ndarray) -> None:
        self.search = search
        self.indices = create_rng("series sample").permutation(indices)
        self.rows = search.rows[self.indices]
        self.groups = search.groups[self.rows]

    @cached_property
    def labels(self) -> np.ndarray:
        """The goal, as ranks or as indicators of its classes, with a total variance of 1."""
        goal = self.search.goal
        values = goal.values[self.rows, 0]
        if goal.classes and goal.rule != "median":
            classes = np.argsort(-np.bincount(values.astype(int)), kind="stable")[:MAX_CLASS_COUNT]
            labels = (values[:, None] == classes).astype(float)
        else:
            labels = pd.DataFrame(values).rank().to_numpy()
        return (labels - labels.mean(0)) / (np.sqrt(labels.var(0).sum()) or 1)

    @cached_property
    def features(self) -> np.ndarray:
        embeddings = embed_columns(self.search.table, self.search.inputs, self.rows)
        return np.hstack([embedding.vectors for embedding in embeddings])


class _OrderedSample:
    """The rows of `sample` that have a time on `axis`, and their means at each time."""

    def __init__(self, sample: _Sample, axis: _Axis) -> None:
        times = axis.times[sample.indices]
        self.sample = sample
        self.axis = axis
        self.mask = np.isfinite(times)
        self.moments = np.unique(times[self.mask], return_inverse=True)[1]
        self.length = int(self.moments.max(initial=-1)) + 1

    @cached_property
    def labels(self) -> np.ndarray:
        return serial.average_by_code(self.sample.labels[self.mask], self.moments)

    @cached_property
    def features(self) -> np.ndarray:
        return serial.average_by_code(self.sample.features[self.mask], self.moments)

    @cached_property
    def drifting_columns(self) -> np.ndarray:
        """The labels and features that drift, and that change at many of the times."""
        columns = np.hstack([self.labels, self.features])
        return columns[
            :, serial.is_drifting(columns) & (serial.count_changes(columns) > MIN_CHANGE_FRACTION * self.length)
        ]

    @cached_property
    def is_walk(self) -> bool:
        """Whether the goal and an input are random walks, so that even their overall correlation is spurious."""
        if self.length < max(serial.MIN_LENGTH, MIN_DISTINCT_TIME_FRACTION * len(self.moments)):
            return False  # means along a measurement wander too
        groups = self.sample.groups[self.mask][np.argsort(self.moments)]
        if np.mean(np.diff(groups) == 0) > 0.5:
            return False  # each group may be a walk of its own
        return bool(serial.is_integrated(self.labels).any() and serial.is_integrated(self.features).any())

    @cached_property
    def is_clustered(self) -> bool:
        """Whether the apparent drift is only a sequence of clusters."""
        columns = self.drifting_columns
        # The noise of a class indicator differs between clusters, so it is used only for lack of anything else.
        is_continuous = np.array([len(sort_distinct(column)) > 2 for column in columns.T], bool)
        columns = columns[:, is_continuous] if is_continuous.any() else columns
        min_length = MIN_CLUSTER_DURATION if self.axis.is_time else 1
        return bool(columns.size) and serial.is_piecewise_constant(columns[:, :MAX_SEGMENTED_COLUMNS], min_length)


class _SeriesSearch:
    def __init__(self, table: Table, rows: np.ndarray, inputs: InputColumns, goal: Label, groups: np.ndarray) -> None:
        self.table = table
        self.rows = rows
        self.inputs = inputs
        self.goal = goal
        self.groups = groups
        indices = create_rng("series rows").choice(len(rows), min(LABEL_SAMPLE_SIZE, len(rows)), replace=False)
        self.label_sample = _Sample(self, indices)
        self.spread_sample = _Sample(self, indices[:SAMPLE_SIZE])

    def find_axes(self, excluded: Collection[str]) -> Iterator[_Axis]:
        """Yield the columns of times, then any evenly spaced columns, then the order of the file."""
        table = self.table
        names = [name for name in table.columns if name not in excluded and not table.get_column(name).deferred_error]
        time_names = [
            name for name in names if TIME_NAME.fullmatch(split_column_name(name)) or table.is_date_column(name)
        ]
        time_names.sort(key=table.is_date_column, reverse=True)
        for name in dict.fromkeys([*time_names, *names[:MAX_SEARCHED_COLUMNS]]):
            times = read_times(table, name, self.rows)
            if times is None or np.isfinite(times).mean() < MIN_TIMED_FRACTION:
                continue
            if name in time_names or is_unix_time(times):
                yield _Axis(name, times, is_time=True, is_date=are_calendar_dates(table, name, times))
            elif _is_evenly_spaced(times) and not (name not in self.inputs and (np.diff(times) == 1).all()):
                yield _Axis(name, times)
        yield _Axis(None, np.arange(len(self.rows), dtype=float))

    def is_series(self, axis: _Axis) -> bool:
        """Return whether the goal is a series along `axis`, over its whole range or within a stretch of it."""
        samples = [_OrderedSample(self.spread_sample, axis)]
        if samples[0].length < (MIN_DATE_COUNT if axis.is_date else serial.MIN_LENGTH):
            return False
        if len(self.rows) > SAMPLE_SIZE:
            first_indices = np.argsort(axis.times, kind="stable")[:SAMPLE_SIZE]
            samples.append(_OrderedSample(_Sample(self, first_indices), axis))
        if any(sample.is_walk for sample in samples):
            return True
        is_leaking = self._is_forecast(axis, samples[0]) or any(self._is_leaking(axis, sample) for sample in samples)
        return is_leaking and not any(sample.is_clustered for sample in samples)

    def _is_forecast(self, axis: _Axis, ordered: _OrderedSample) -> bool:
        """Return whether `axis` is a time, the goal drifts from group to group, and the inputs reveal the time."""
        if not axis.is_time:
            return False
        times = axis.times[self.label_sample.indices]
        is_timed = np.isfinite(times)
        groups = np.unique(self.label_sample.groups[is_timed], return_inverse=True)[1]
        moments = np.unique(serial.average_by_code(times[is_timed, None], groups), return_inverse=True)[1].ravel()
        labels = serial.average_by_code(serial.average_by_code(self.label_sample.labels[is_timed], groups), moments)
        return bool(serial.is_drifting(labels).any() and serial.is_autocorrelated(ordered.features).any())

    def _is_leaking(self, axis: _Axis, ordered: _OrderedSample) -> bool:
        """Return whether rows that are near on `axis` inflate the score, and no sorting explains it."""
        if ordered.length < MIN_DATE_COUNT:
            return False
        if not serial.is_autocorrelated(ordered.labels).any() or serial.is_sorted(ordered.labels).any():
            # Means at each date hide a panel of many series that are measured on different dates.
            return axis.is_date and _inflates_score(ordered)
        if not ordered.drifting_columns.size or serial.is_periodic(ordered.drifting_columns).all():
            return False
        if not axis.is_time and serial.count_changes(ordered.labels).max() <= 2:
            # The rows are sorted by class, and each class may list its points along a curve.
            return bool(serial.is_random_walk(ordered.drifting_columns).mean() > 0.5) and _inflates_score(ordered)
        # A label may be any smooth function of an input by which the rows are sorted.
        may_be_curve = not axis.is_time and serial.is_sorted(ordered.features).any()
        if may_be_curve and not _has_random_drift(ordered):
            return False
        return _inflates_score(ordered)


def _is_evenly_spaced(values: np.ndarray) -> bool:
    """Return whether the distinct `values` could count the steps of time."""
    head = values[:SAMPLE_SIZE]
    head = head[np.isfinite(head)]
    intervals = np.diff(sort_distinct(head))
    if len(intervals) and (head % 1).any() and not np.allclose((intervals / intervals.min() + 0.5) % 1, 0.5, atol=0.01):
        return False  # measurements, which are ruled out without sorting a long column
    intervals = np.diff(sort_distinct(values[np.isfinite(values)]))
    if len(intervals) + 1 < serial.MIN_LENGTH:
        return False
    return bool(np.isclose(intervals, np.median(intervals)).mean() > MIN_REGULAR_FRACTION)


def _has_random_drift(ordered: _OrderedSample) -> bool:
    """Return whether some column is a random walk, or most features drift, as few functions of one input would."""
    return bool(
        serial.is_random_walk(ordered.drifting_columns).any() or serial.is_drifting(ordered.features).mean() > 0.6
    )


def _inflates_score(ordered: _OrderedSample) -> bool:
    """Return whether a nearest-neighbor model scores clearly lower without the rows that are near in time."""
    sample = ordered.sample
    labels = sample.labels[ordered.mask]
    features = sample.features[ordered.mask]
    groups = sample.groups[ordered.mask]
    counts = np.bincount(ordered.moments)
    positions = ((counts.cumsum() - counts / 2) / len(labels))[ordered.moments]
    is_same_group = groups[:QUERY_COUNT, None] == groups
    is_near = np.abs(positions[:QUERY_COUNT, None] - positions) <= WINDOW_FRACTION

    # Trees would find the features that reveal the time among any number of others.
    is_revealing = serial.is_autocorrelated(ordered.features)
    for points in [features, *([features[:, is_revealing]] if 0 < is_revealing.mean() < 1 else [])]:
        distances = compute_squared_distances(points, QUERY_COUNT)
        distances[is_same_group] = np.inf
        shuffled_errors = _compute_neighbor_errors(distances, labels)
        distances[is_near] = np.inf
        gains = _compute_neighbor_errors(distances, labels) - shuffled_errors
        gain = min(gains.mean(), 1 - shuffled_errors.mean())  # a model would fall back on the mean label
        min_gain = 0 if ordered.axis.is_time else MIN_RELATIVE_INFLATION * shuffled_errors.mean()
        if gain > max(min_gain, MIN_SCORE_INFLATION, MIN_INFLATION_Z_SCORE * gains.std() / np.sqrt(len(gains))):
            return True
    return False


def _compute_neighbor_errors(distances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the squared error of each query row, predicted from its nearest rows by (query, row) `distances`."""
    neighbors = np.argpartition(distances, NEIGHBOR_COUNT)[:, :NEIGHBOR_COUNT]
    is_usable = np.isfinite(np.take_along_axis(distances, neighbors, 1))
    predictions = (labels[neighbors] * is_usable[..., None]).sum(1) / (is_usable.sum(1, keepdims=True) + 1)
    return ((predictions - labels[: len(distances)]) ** 2).sum(1)
