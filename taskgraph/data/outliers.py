"""Values that a wide gap separates from the rest of their column: sentinels such as -999, and typos."""

from itertools import product

import numpy as np

MAX_OUTLIER_VALUES = 4  # distinct values at each end
# Minimum gaps, as multiples of the range of the remaining values.
SENTINEL_GAP = 1.5  # for a value that repeats
TYPO_GAP = 10  # for one that does not
EXTREME_GAP = 100  # for a label, whose long tail may be just what is to be predicted
MAX_TYPO_REPEATS = 2  # rows; a more frequent value counts as a sentinel
MIN_INLIER_COUNT = 8  # rows
MIN_INLIER_FRACTION = 0.1  # of the rows
SAMPLE_ROWS = 128
# How many distinct values to trim from the low and the high end, with the largest total first.
_TRIM_COUNTS = sorted(product(range(MAX_OUTLIER_VALUES + 1), repeat=2), key=sum, reverse=True)[:-1]


def compute_outlier_bounds(
    values: np.ndarray, typo_gap: float = TYPO_GAP, sentinel_gap: float = SENTINEL_GAP
) -> tuple[float, float]:
    """Return the bounds outside which `values` are outliers. Each is the middle of a gap, or infinite if none is wide.

    A gap must exceed the range of the inliers by the factor `sentinel_gap` if an outlier repeats, or else `typo_gap`.
    """
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    max_trim = min(MAX_OUTLIER_VALUES, len(distinct) // 2)
    total_count = int(counts.sum())
    # From each end inward, as Python numbers: this runs for many columns of each replica.
    lowest = distinct[: max_trim + 1].tolist()
    highest = distinct[::-1][: max_trim + 1].tolist()
    lowest_counts = counts[:max_trim].tolist()
    highest_counts = counts[::-1][:max_trim].tolist()

    def get_min_gap(outlier_counts: list[int]) -> float:
        return sentinel_gap if max(outlier_counts) > MAX_TYPO_REPEATS else typo_gap

    for low, high in _TRIM_COUNTS:
        if max(low, high) > max_trim or len(distinct) - low - high < max(2, low + high):
            continue
        inlier_range = highest[high] - lowest[low]
        if low and lowest[low] - lowest[low - 1] <= inlier_range * get_min_gap(lowest_counts[:low]):
            continue
        if high and highest[high - 1] - highest[high] <= inlier_range * get_min_gap(highest_counts[:high]):
            continue
        inlier_count = total_count - sum(lowest_counts[:low]) - sum(highest_counts[:high])
        if inlier_count >= max(MIN_INLIER_COUNT, MIN_INLIER_FRACTION * total_count):
            lower_bound = (lowest[low] + lowest[low - 1]) / 2 if low else -np.inf
            upper_bound = (highest[high] + highest[high - 1]) / 2 if high else np.inf
            return lower_bound, upper_bound
    return -np.inf, np.inf


def find_columns_with_gaps(values: np.ndarray, rows: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of `values` in which `compute_outlier_bounds` could find outliers.

    This is a fast test on a sample of `rows` and on each column's `lowest` and `highest` value.
    """
    sample = values[rows[:: len(rows) // SAMPLE_ROWS + 1]]
    sorted_sample = np.sort(np.vstack([lowest, np.where(np.isfinite(sample), sample, lowest), highest]), 0)
    gaps = np.diff(sorted_sample, axis=0)
    two_widest_gaps = np.partition(gaps, len(gaps) - 2, axis=0)[-2:].sum(0)
    return two_widest_gaps > SENTINEL_GAP / (1 + SENTINEL_GAP) * (highest - lowest)
