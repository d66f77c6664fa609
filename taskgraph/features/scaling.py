"""Standardizes numbers so that their unit, their blanks and a few outliers do not limit what a net can learn."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from taskgraph.data.outliers import compute_outlier_bounds, find_columns_with_gaps

State = dict[str, np.ndarray]  # what a block has fitted

CLIP = 8  # standard deviations; one outlier must not dominate a batch
MAX_BINARY_GAP = 4  # the largest distance between the two values of a binary column once scaled, however rare one is
CHUNK_ELEMENTS = 1 << 16  # small enough to stay in the CPU cache between passes
MIN_RATIO_TO_MEAN = 1e-5  # a smaller value keeps under two significant digits in float32 once the mean is subtracted
MIN_SMALL_FRACTION = 0.002  # of the rows; an evenly spread column has far fewer such values
CENTER_SAMPLE_ROWS = 2048  # enough to detect that fraction
# The test of whether a long tail predicts a label, in `_find_predictive_tails`.
MIN_TAIL_Z_SCORE = 4  # standard deviations from the mean that a long tail must exceed
MIN_CORRELATION_Z_SCORE = 4  # standard errors by which its correlation with the label must differ from 0
TRIAL_CLIP = 3  # standard deviations at which it is clipped for comparison
MIN_CORRELATION_RATIO = 0.99  # of its correlation without that clipping to its correlation with it
FLAG_KIND_COUNT = 3
BLANK, BELOW, ABOVE = range(FLAG_KIND_COUNT)  # what a flag marks: a blank, or a sentinel outside the bounds


def iter_chunks(row_count: int, width: int) -> Iterator[slice]:
    """Yield slices that cut `row_count` rows of `width` elements into chunks that fit the CPU cache."""
    step = max(16, CHUNK_ELEMENTS // max(width, 1))
    return (slice(start, start + step) for start in range(0, row_count, step))


class ColumnMoments(NamedTuple):
    """Statistics of the finite values in each column."""

    known_count: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray


def fit_scaling(values: np.ndarray, rows: np.ndarray, labels: np.ndarray | None) -> State:
    """Fit the centers, scales, sentinel bounds, clipping limits and flags of `values` (row, column) on `rows`.

    `labels` (row, label) has the regression labels. With None, no value is treated as a sentinel.

    For each column, the state has a "center" and a "scale" to standardize it, the "limit" of its standardized values,
    the bounds "low" and "high" beyond which a value is a sentinel, and the "lowest" and "highest" value within those.
    For each flag, it has the four arrays of `_fit_flags`.
    """
    column_count = values.shape[1]
    moments = _compute_moments(values, rows)
    low = np.full(column_count, -np.inf)
    high = np.full(column_count, np.inf)
    limit = np.full(column_count, float(CLIP))
    center = moments.mean
    if labels is not None:
        keeps_tail = _find_predictive_tails(values, rows, labels, moments)
        has_gap = find_columns_with_gaps(values, rows, moments.minimum, moments.maximum)
        for column in np.flatnonzero(has_gap & ~_is_binary(moments)):
            if keeps_tail[column]:
                low[column], high[column] = compute_outlier_bounds(values[rows, column], np.inf)
            else:
                low[column], high[column] = compute_outlier_bounds(values[rows, column])
        bounded_columns = np.flatnonzero(np.isfinite(low) | np.isfinite(high))
        if len(bounded_columns):
            inliers = values[np.ix_(rows, bounded_columns)]
            inliers[(inliers < low[bounded_columns]) | (inliers > high[bounded_columns])] = np.nan
            inlier_moments = _compute_moments(inliers, np.arange(len(rows)))
            for statistic, inlier_statistic in zip(moments, inlier_moments, strict=True):
                statistic[bounded_columns] = inlier_statistic
            keeps_tail[bounded_columns] = False
        # The longer a tail, the further new rows may exceed it, so its limit is the square of its largest z-score.
        limit[keeps_tail] = np.maximum(CLIP, _compute_max_z_scores(moments)[keeps_tail] ** 2)
        center = _choose_centers(values, rows, moments)

    state = {"center": center, "low": low, "high": high, "lowest": moments.minimum, "highest": moments.maximum}
    state = {key: array.astype(values.dtype) for key, array in state.items()}
    state |= {"scale": _compute_scales(moments), "limit": limit.astype(np.float32)}
    return state | _fit_flags(values, rows, np.flatnonzero(moments.known_count < len(rows)), state)


def apply_scaling(values: np.ndarray, state: State) -> np.ndarray:
    """Return the columns of `values` scaled by the fitted `state`, followed by the flags, as float32."""
    width = values.shape[1]
    limit = state["limit"]
    encoded = np.empty((len(values), width + len(state["flag_column"])), np.float32)
    bounded_columns = np.flatnonzero(np.isfinite(state["low"]) | np.isfinite(state["high"]))
    with np.errstate(invalid="ignore", over="ignore"):
        for chunk in iter_chunks(*values.shape):
            scaled = np.subtract(values[chunk], state["center"], out=encoded[chunk, :width], casting="same_kind")
            scaled *= state["scale"]
            if len(bounded_columns):
                raw = values[chunk, bounded_columns]
                is_inlier = (raw >= state["low"][bounded_columns]) & (raw <= state["high"][bounded_columns])
                scaled[:, bounded_columns] *= is_inlier  # a sentinel becomes 0, which is the center
            if not (scaled.min(initial=0) >= -CLIP and scaled.max(initial=0) <= CLIP):  # a NaN fails too
                scaled[~np.isfinite(scaled)] = 0
                scaled.clip(-limit, limit, out=scaled)
            if len(state["flag_column"]):
                flags = _compute_flags(values[chunk], state["flag_column"], state["flag_kind"], state)
                encoded[chunk, width:] = (flags - state["flag_center"]) * state["flag_scale"]
    return encoded


def compute_flag_scale(frequencies: np.ndarray) -> np.ndarray:
    """Return the factors that standardize binary features with these `frequencies`, up to `MAX_BINARY_GAP`."""
    return np.minimum((frequencies * (1 - frequencies)) ** -0.5, MAX_BINARY_GAP).astype(np.float32)


def _choose_centers(values: np.ndarray, rows: np.ndarray, moments: ColumnMoments) -> np.ndarray:
    """Return each column's mean, or 0 where subtracting the mean in float32 would merge its small values.

    A long tail can raise the mean of byte counts or amounts many orders of magnitude above most of their values.
    """
    sample = np.abs(values[rows[:: len(rows) // CENTER_SAMPLE_ROWS + 1]])
    small_counts = np.sum((sample > 0) & (sample < MIN_RATIO_TO_MEAN * np.abs(moments.mean)), 0)
    has_small_values = small_counts >= max(2, MIN_SMALL_FRACTION * len(sample))
    is_mean_near_zero = np.abs(moments.mean) <= CLIP / 2 * moments.std  # or uncentered values would be clipped
    return np.where(has_small_values & is_mean_near_zero, 0, moments.mean)


def _compute_moments(values: np.ndarray, rows: np.ndarray) -> ColumnMoments:
    """Compute the moments of `values[rows]` a chunk at a time, by Chan's update, which never subtracts large sums."""
    width = values.shape[1]
    count, mean, squared_deviations = np.zeros((3, width))
    minimum = np.full(width, np.inf)
    maximum = np.full(width, -np.inf)
    for chunk in iter_chunks(len(rows), width):
        raw = values[rows[chunk]]
        is_blank = ~np.isfinite(raw)
        has_blanks = is_blank.any()
        chunk_count = np.full(width, len(raw))
        if has_blanks:
            raw[is_blank] = np.nan
            chunk_count = chunk_count - is_blank.sum(0)
        minimum = np.fmin(minimum, np.fmin.reduce(raw))
        maximum = np.fmax(maximum, np.fmax.reduce(raw))

        deviations = raw.astype(np.float64)
        if has_blanks:
            deviations[is_blank] = 0
        chunk_mean = deviations.sum(0) / np.maximum(chunk_count, 1)
        deviations -= chunk_mean
        if has_blanks:
            deviations[is_blank] = 0

        weight = chunk_count / np.maximum(count + chunk_count, 1)
        squared_deviations += np.einsum("ij,ij->j", deviations, deviations) + (chunk_mean - mean) ** 2 * count * weight
        mean += (chunk_mean - mean) * weight
        count += chunk_count
    std = np.where(minimum < maximum, np.sqrt(squared_deviations / np.maximum(count, 1)), 0)
    return ColumnMoments(count, mean, std, np.where(count, minimum, 0), np.where(count, maximum, 0))


def _is_binary(moments: ColumnMoments) -> np.ndarray:
    """Return a mask of the columns with at most two values.

    Only for those does the variance reach its upper bound, (mean - minimum) * (maximum - mean).
    """
    return moments.std**2 >= (1 - 1e-9) * (moments.mean - moments.minimum) * (moments.maximum - moments.mean)


def _compute_scales(moments: ColumnMoments) -> np.ndarray:
    """Return the reciprocal of each column's standard deviation, or 0 for a column that is constant."""
    min_std = np.where(_is_binary(moments), (moments.maximum - moments.minimum) / MAX_BINARY_GAP, 0)
    std = np.maximum(moments.std, min_std)
    # A smaller deviation is float64 rounding error, or has a reciprocal too near the largest float32.
    varies = std > 1e-13 * np.abs(moments.mean) + 1e-30
    return np.divide(1, std, np.zeros_like(std), where=varies).astype(np.float32)


def _compute_max_z_scores(moments: ColumnMoments) -> np.ndarray:
    """Return the distance of each column's farthest value from its mean, in standard deviations."""
    return np.maximum(moments.maximum - moments.mean, moments.mean - moments.minimum) * _compute_scales(moments)


def _find_predictive_tails(
    values: np.ndarray, rows: np.ndarray, labels: np.ndarray, moments: ColumnMoments
) -> np.ndarray:
    """Return a mask of the columns with a long tail that one of `labels` follows, as a price follows a size.

    Clipping those would lose the rows that dominate a squared error. A tail is predictive if the column's correlation
    with the label is significant, and clipping at `TRIAL_CLIP` does not clearly raise it.
    """
    is_predictive = np.zeros(values.shape[1], bool)
    # The largest of n normal values has a z-score of about sqrt(2 log n).
    max_normal_z_score = max(MIN_TAIL_Z_SCORE, 1 + np.sqrt(2 * np.log(len(rows))))
    long_tailed_columns = np.flatnonzero(_compute_max_z_scores(moments) > max_normal_z_score)
    for label in labels.T:
        labeled_rows = rows[~np.isnan(label[rows])]
        for chunk in iter_chunks(len(long_tailed_columns), len(labeled_rows)):
            columns = long_tailed_columns[chunk]
            z_scores = (values[np.ix_(labeled_rows, columns)] - moments.mean[columns]) / moments.std[columns]
            z_scores[~np.isfinite(z_scores)] = 0
            correlations = _compute_absolute_correlations(z_scores, label[labeled_rows])
            clipped_z_scores = z_scores.clip(-TRIAL_CLIP, TRIAL_CLIP)
            clipped_correlations = _compute_absolute_correlations(clipped_z_scores, label[labeled_rows])
            is_significant = correlations * np.sqrt(len(labeled_rows)) > MIN_CORRELATION_Z_SCORE
            is_predictive[columns] |= is_significant & (correlations > MIN_CORRELATION_RATIO * clipped_correlations)
    return is_predictive


def _compute_absolute_correlations(values: np.ndarray, label: np.ndarray) -> np.ndarray:
    if not len(label):
        return np.zeros(values.shape[1])
    values = values - values.mean(0)
    label = label - label.mean()
    return np.abs(label @ values) / (np.linalg.norm(values, axis=0) * np.linalg.norm(label) + 1e-300)


def _fit_flags(values: np.ndarray, rows: np.ndarray, incomplete_columns: np.ndarray, state: State) -> State:
    """Fit a flag for each way in which one of `incomplete_columns` lacks an ordinary value.

    Flags that are set in the same `rows` are merged, and one that separates fewer than two rows is dropped.
    """
    columns_by_kind = {
        BLANK: incomplete_columns,
        BELOW: incomplete_columns[np.isfinite(state["low"][incomplete_columns])],
        ABOVE: incomplete_columns[np.isfinite(state["high"][incomplete_columns])],
    }
    flags_by_pattern: dict[bytes, tuple[int, int, float]] = {}
    for kind, candidates in columns_by_kind.items():
        for chunk in iter_chunks(len(candidates), len(rows) // 16):
            columns = candidates[chunk]
            bounds = {side: state[side][columns] for side in ("low", "high")}
            kinds = np.full(len(columns), kind)
            flags = _compute_flags(values[np.ix_(rows, columns)], np.arange(len(columns)), kinds, bounds)
            for column, pattern, count in zip(columns, np.packbits(flags, axis=0).T, flags.sum(0), strict=True):
                if 1 < count < len(rows) - 1:
                    flags_by_pattern.setdefault(pattern.tobytes(), (column, kind, count / len(rows)))
    flag_columns, flag_kinds, frequencies = np.reshape(list(flags_by_pattern.values()), (-1, 3)).T
    return {
        "flag_column": flag_columns.astype(np.int32),
        "flag_kind": flag_kinds.astype(np.int32),
        "flag_center": frequencies.astype(np.float32),
        "flag_scale": compute_flag_scale(frequencies),
    }


def _compute_flags(values: np.ndarray, columns: np.ndarray, kinds: np.ndarray, bounds: State) -> np.ndarray:
    """Return a mask (row, flag) for the flags that have these `columns` and `kinds`."""
    values = values[:, columns]
    is_known = np.isfinite(values)
    if not kinds.any():  # all are `BLANK`
        return ~is_known
    is_outside = np.where(kinds == BELOW, values < bounds["low"][columns], values > bounds["high"][columns])
    return np.where(kinds == BLANK, ~is_known, is_known & is_outside)
