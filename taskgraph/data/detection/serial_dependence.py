"""Statistics of sequences. Each function takes `values` of shape (time, column), in time order."""

import numpy as np

MIN_LENGTH = 50  # points; an autocorrelation of fewer is too noisy
MIN_CHANGE_COUNT = 8
MIN_AUTOCORRELATION = 0.4
MIN_Z_SCORE = 4.5
MAX_LAG_FRACTION = 0.05  # of the length; interleaved series repeat at a lag equal to their number
BLOCK_SIZES = (1, 4, 16)  # points that are averaged, to reveal a drift beneath noise
TREND_PIECE_COUNT = 4
MIN_RESIDUAL_FRACTION = 1e-4  # of the variance; less is the rounding error of a trend
MIN_SORTED_FRACTION = 0.8  # of the nonzero increments, with the same sign
MIN_PERIODIC_CORRELATION = 0.85
MAX_INCREMENT_CORRELATION = 0.3
INCREMENT_Z_SCORE = 2.5  # standard errors of that correlation, which a short walk is allowed if they are more
MAX_STEP_VARIANCE = 0.6  # of a column's variance; it is 2 for independent draws, and about 6 / length for a walk
MAX_INCREMENT_SIZE = 1.0  # times the 90th percentile, so that a few jumps cannot decide a correlation
MAX_SEGMENTED_LENGTH = 600  # points, since the change point search is quadratic
CHANGE_PROBABILITY = 0.02  # prior, per point
SMOOTHING_RATES = (0.03, 0.06, 0.12, 0.25, 0.5, 0.75, 1.0)
MIN_LOCAL_DEPENDENCE = 0.25  # autocorrelation within or between segments, from which they are no clusters
MIN_SEGMENT_MEAN_COUNT = 10  # segments, for an autocorrelation between them


def is_autocorrelated(values: np.ndarray, detrend: bool = False) -> np.ndarray:
    """Return whether nearby points of each column are alike, beyond a piecewise linear trend if `detrend`."""
    result = np.zeros(values.shape[1], bool)
    for averages in _average_blocks(values):
        residuals = _remove_trend(averages) if detrend else averages - averages.mean(0)
        covariances = _compute_autocovariances(residuals)[: int(MAX_LAG_FRACTION * len(residuals)) + 1]
        threshold = max(MIN_AUTOCORRELATION, MIN_Z_SCORE / np.sqrt(len(residuals)))
        has_residuals = residuals.var(0) > MIN_RESIDUAL_FRACTION * averages.var(0) + 1e-12
        result |= has_residuals & (covariances[1:].max(0) > threshold * covariances[0])
    return result


def is_drifting(values: np.ndarray) -> np.ndarray:
    """Return whether each column moves up and down in a way that neither a trend nor sorting explains."""
    return is_autocorrelated(values, detrend=True) & (count_changes(values) >= MIN_CHANGE_COUNT) & ~is_sorted(values)


def is_periodic(values: np.ndarray) -> np.ndarray:
    """Return whether each column repeats after a long lag, so that distant points are as alike as nearby ones."""
    covariances = _compute_autocovariances(values - values.mean(0))
    covariances /= np.arange(len(values), 0, -1)[:, None]
    return covariances[len(values) // 4 : len(values) // 2].max(0) > MIN_PERIODIC_CORRELATION * covariances[0]


def count_changes(values: np.ndarray) -> np.ndarray:
    """Return the number of nonzero increments of each column."""
    return np.count_nonzero(np.abs(np.diff(values, axis=0)) > 1e-6, axis=0)


def is_sorted(values: np.ndarray) -> np.ndarray:
    """Return whether each column is sorted, overall or within blocks: any reversals are rare and large."""
    increments = np.diff(values, axis=0)
    increments = increments * np.where(np.sign(increments).sum(0) < 0, -1, 1)
    rise_count = (increments > 1e-6).sum(0)
    fall_count = (increments < -1e-6).sum(0)
    mean_rise = increments.clip(min=0).sum(0) / rise_count.clip(1)
    mean_fall = -increments.clip(max=0).sum(0) / fall_count.clip(1)
    is_mostly_rising = rise_count >= np.maximum(MIN_SORTED_FRACTION * (rise_count + fall_count), MIN_CHANGE_COUNT)
    return is_mostly_rising & ((fall_count == 0) | (mean_fall > 2 * mean_rise))


def is_random_walk(values: np.ndarray) -> np.ndarray:
    """Return whether each column's increments are uncorrelated at two lags, as those of a noisy curve are not.

    Averaging gives a curve one more chance to pass, so only two block sizes together can stand for the raw points.
    """
    votes = np.zeros(values.shape[1], int)
    for averages in _average_blocks(values):
        is_uncorrelated = np.ones(values.shape[1], bool)
        for lag in (1, 3):
            increments = averages[lag:] - averages[:-lag]
            limits = MAX_INCREMENT_SIZE * np.quantile(np.abs(increments), 0.9, axis=0)
            increments = increments.clip(-limits, limits)
            increments = increments - increments.mean(0)
            correlations = (increments[lag:] * increments[:-lag]).sum(0) / ((increments**2).sum(0) + 1e-12)
            standard_error = np.sqrt((2 * lag**2 + 1) / (3 * lag * len(values)))  # of overlapping increments
            is_uncorrelated &= np.abs(correlations) < max(MAX_INCREMENT_CORRELATION, INCREMENT_Z_SCORE * standard_error)
        weight = 2 if len(averages) == len(values) else 1
        votes += weight * is_uncorrelated
    return votes >= 2


def is_integrated(values: np.ndarray) -> np.ndarray:
    """Return whether each column is a sum of independent increments, which only time produces.

    Unlike `is_drifting`, this holds for a walk that is short, or that happens to be close to a trend.
    """
    increments = np.diff(values, axis=0)
    has_small_steps = increments.var(0) < MAX_STEP_VARIANCE * values.var(0)
    is_moving = count_changes(values) > len(values) / 2
    return has_small_steps & is_moving & ~is_sorted(values) & is_random_walk(values)


def is_piecewise_constant(values: np.ndarray, min_mean_length: int) -> bool:
    """Return whether the points are runs of independent draws, as in a table that is sorted by cluster.

    A model of shared change points must fit better than exponential smoothing, and leave no autocorrelation,
    either within the segments or from one segment to the next. Segments must average `min_mean_length` points.
    """
    values = values[:MAX_SEGMENTED_LENGTH]
    values = values[:, values.std(0) > 0]
    values = (values - values.mean(0)) / values.std(0)
    segments, log_likelihood = _find_segments(values)
    if len(values) < min_mean_length * (segments[-1] + 1) or log_likelihood < _compute_smoothing_log_likelihood(values):
        return False
    segment_means = average_by_code(values, segments)
    if (
        len(segment_means) >= MIN_SEGMENT_MEAN_COUNT
        and _compute_segment_dependence(segment_means) > MIN_LOCAL_DEPENDENCE
    ):
        return False
    # The von Neumann ratio is 1 for independent draws, whatever the length of the segments.
    is_within = np.diff(segments) == 0
    increment_squares = (np.diff(values, axis=0)[is_within] ** 2).sum(0) / 2
    residual_squares = ((values - segment_means[segments]) ** 2).sum(0)
    ratios = (increment_squares + 1e-9) / (residual_squares + 1e-9)
    return bool(1 - ratios.mean() < MIN_LOCAL_DEPENDENCE)


def average_by_code(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the mean row of `values` for each of `codes`, which count from 0 without gaps."""
    counts = np.bincount(codes)
    order = np.argsort(codes, kind="stable")
    return np.add.reduceat(values[order].astype(np.float64), counts.cumsum() - counts) / counts[:, None]


def _average_blocks(values: np.ndarray) -> list[np.ndarray]:
    """Return the means of consecutive points, for each of `BLOCK_SIZES` that leaves at least `MIN_LENGTH`."""
    sizes = [size for size in BLOCK_SIZES if len(values) // size >= MIN_LENGTH]
    return [values[: len(values) // size * size].reshape(len(values) // size, size, -1).mean(1) for size in sizes]


def _compute_autocovariances(residuals: np.ndarray) -> np.ndarray:
    """Return the sum of the products of centered `residuals` at each lag from 0."""
    spectrum = np.abs(np.fft.rfft(residuals, 2 * len(residuals), axis=0)) ** 2
    return np.fft.irfft(spectrum, axis=0)[: len(residuals)]


def _remove_trend(values: np.ndarray) -> np.ndarray:
    residuals = []
    for piece in np.array_split(values, TREND_PIECE_COUNT):
        times = np.arange(len(piece)) - (len(piece) - 1) / 2
        residuals.append(piece - piece.mean(0) - np.outer(times, times @ piece / (times @ times)))
    return np.concatenate(residuals)


def _compute_segment_dependence(segment_means: np.ndarray) -> float:
    """Return a lower bound on the mean autocorrelation of the segments' `segment_means`, beyond a linear trend."""
    times = np.arange(len(segment_means))
    residuals = (
        segment_means
        - np.polynomial.polynomial.polyval(times, np.polynomial.polynomial.polyfit(times, segment_means, 1)).T
    )
    correlations = (residuals[1:] * residuals[:-1]).sum(0) / ((residuals**2).sum(0) + 1e-12)
    return float(correlations.mean() - 1 / np.sqrt(segment_means.size))


def _find_segments(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each point's segment by optimal partitioning, and the log likelihood summed over all partitions.

    `values` are standardized. Each segment has a mean from a standard normal distribution, plus Gaussian noise.
    """
    increment_squares = np.diff(values, axis=0) ** 2
    is_typical = increment_squares <= 30 * np.median(increment_squares, axis=0) + 1e-3
    variances = ((increment_squares * is_typical).sum(0) / is_typical.sum(0) / 2).clip(1e-6)
    sums = np.vstack([np.zeros(values.shape[1]), values.cumsum(0)])
    squares = np.append(0, (values**2 / variances).sum(1).cumsum())
    lengths = np.arange(len(values) + 1)
    length_terms = lengths * np.log(variances).sum() + np.log1p(lengths[:, None] / variances).sum(1)
    weights = 1 / (variances * (variances + lengths[:, None]))

    best = np.zeros(len(values) + 1)
    total = np.zeros(len(values) + 1)
    starts = np.zeros(len(values) + 1, int)
    for end in range(1, len(values) + 1):
        explained = ((sums[end] - sums[:end]) ** 2 * weights[end:0:-1]).sum(1)
        scores = (explained - squares[end] + squares[:end] - length_terms[end:0:-1]) / 2 + np.log(CHANGE_PROBABILITY)
        starts[end] = np.argmax(best[:end] + scores)
        best[end] = best[starts[end]] + scores[starts[end]]
        total[end] = np.logaddexp.reduce(total[:end] + scores)

    is_start = np.zeros(len(values), bool)
    end = len(values)
    while end:
        end = starts[end]
        is_start[end] = True
    return is_start.cumsum() - 1, float(total[-1] + len(values) * np.log1p(-CHANGE_PROBABILITY))


def _compute_smoothing_log_likelihood(values: np.ndarray) -> float:
    """Return the Gaussian log likelihood of one-step forecasts, at the best of `SMOOTHING_RATES` for each column."""
    rates = np.array(SMOOTHING_RATES)[:, None]
    forecasts = np.tile(values[0], (len(rates), 1))
    squares = np.zeros_like(forecasts)
    for index, point in enumerate(values[1:], 2):
        errors = point - forecasts
        squares += errors**2
        forecasts += np.maximum(rates, 1 / index) * errors
    variances = (squares.min(0) / (len(values) - 1)).clip(1e-6)
    return float(-((len(values) - 1) * (np.log(variances) + 1) + values[0] ** 2).sum() / 2)
