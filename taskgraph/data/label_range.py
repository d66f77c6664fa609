"""Infers the range of a numeric label, such as 0 and above for a spend or 1 to 5 for a rating.

The smallest and largest training values are no bounds in themselves, since new rows may exceed them. A bound needs
evidence: it is a conventional limit that no label crosses, or many labels are tied at it.
"""

import numpy as np

from taskgraph.data.labels import Label
from taskgraph.data.replica import Replica
from taskgraph.graph.options.data_options import Forward
from taskgraph.tables.categories import count_distinct, sort_distinct

UNBOUNDED = -np.inf, np.inf
MIN_PERCENT_MAXIMUM = 99  # a label that only stays under 100 may be an age or a mass
RATING_SCALES = (1, 5), (1, 7), (1, 10)  # whole numbers with these extremes are ratings, however rare the extremes
MAX_SCALE_POINTS = 11  # distinct values, as from 0 to 10
MIN_TIED_GROUPS = 3  # fewer may be tied by rounding
MIN_TIED_FRACTION = 0.01  # of the groups; the largest value of a count is rarer
CENSORING_RATIO = 3  # rows at a censored extreme, over the rows at each of the values next to it
NEAR_LIMIT = 0.02  # of the label's range; an evenly spread label has this fraction of its rows there
MIN_SKEWNESS = 0.5  # away from a limit, as in a decay toward it; a linear trend has 0
RECENT_FRACTION = 0.2  # of the rows, at the end of the table
MIN_DRIFT = 0.75  # standard deviations between the recent and the earlier mean; a linear trend has 1.7


def fit_label_range(label: Label, labelled_fraction: float, replica: Replica) -> np.ndarray:
    """Return the lower and upper bound of each column of `label`, with shape (column, 2).

    Only the labels that `replica` may use under `labelled_fraction` count, so test rows never do.
    """
    dataset = replica.dataset
    rows = np.sort(np.concatenate([replica.train, replica.validation]))
    rows = rows[replica.get_labelled_mask(label, labelled_fraction)[rows]]
    bounds = []
    for column in label.values.T:
        known_rows = rows[~np.isnan(column[rows])]
        values = column[known_rows]
        if isinstance(dataset.options.split, Forward):
            is_recent = np.isin(known_rows, replica.validation)
        elif _is_sorted_by_value(values, known_rows):
            is_recent = np.zeros(len(values), bool)
        else:
            is_recent = np.arange(len(values)) >= (1 - RECENT_FRACTION) * len(values)
        bounds.append(infer_bounds(values, dataset.groups[known_rows], is_recent))
    return np.array(bounds, float)


def infer_bounds(values: np.ndarray, groups: np.ndarray, is_recent: np.ndarray) -> tuple[float, float]:
    """Return the lower and upper bound of `values`, each infinite where there is no evidence of one.

    `groups` has a code for each value. `is_recent` marks the latest values, which show whether there is a trend.
    """
    if not len(values) or not np.ptp(values):
        return UNBOUNDED
    lower_limit, upper_limit = UNBOUNDED
    if values.min() >= 0:
        lower_limit = 0
        if values.max() <= 1:
            upper_limit = 1
        elif MIN_PERCENT_MAXIMUM <= values.max() <= 100:
            upper_limit = 100
    is_rating = (values.min(), values.max()) in RATING_SCALES and not (values % 1).any()
    negated_lower = _infer_upper_bound(-values, groups, is_recent, -lower_limit, is_rating)
    upper = _infer_upper_bound(values, groups, is_recent, upper_limit, is_rating)
    return 0.0 - negated_lower, upper


def _infer_upper_bound(
    values: np.ndarray, groups: np.ndarray, is_recent: np.ndarray, limit: float, is_rating: bool
) -> float:
    """Return the largest of `values` if they are tied at it, or else the conventional `limit`.

    Return infinity if the values are on a rising trend that does not level off.
    """
    if is_rating or _is_censored(values, groups):
        return float(values.max())
    if _is_rising(values, is_recent):
        return limit if _levels_off(values, limit) else np.inf
    is_scale = _has_tied_maximum(values, groups) and len(sort_distinct(values)) <= MAX_SCALE_POINTS
    return float(values.max()) if is_scale else limit


def _has_tied_maximum(values: np.ndarray, groups: np.ndarray) -> bool:
    tied_count = count_distinct(groups[values == values.max()])
    return tied_count >= max(MIN_TIED_GROUPS, MIN_TIED_FRACTION * count_distinct(groups))


def _is_censored(values: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether far more of `values` equal their maximum than equal each of the next values below it."""
    if not _has_tied_maximum(values, groups):
        return False
    counts = np.unique(values, return_counts=True)[1]
    return bool(counts[-1] > CENSORING_RATIO * counts[-MAX_SCALE_POINTS:-1].max())


def _is_rising(values: np.ndarray, is_recent: np.ndarray) -> bool:
    if is_recent.all() or not is_recent.any():
        return False
    drift = values[is_recent].mean() - values[~is_recent].mean()
    # Three standard errors, so that a short shuffled table shows no trend by chance.
    return bool(drift > values.std() * max(MIN_DRIFT, 3 * np.sqrt(1 / is_recent.sum() + 1 / (~is_recent).sum())))


def _levels_off(values: np.ndarray, limit: float) -> bool:
    """Return whether `values` accumulate below `limit`, as a saturating proportion does."""
    near_fraction = np.mean(limit - values <= NEAR_LIMIT * np.ptp(values))
    skewness = np.mean(((values - values.mean()) / values.std()) ** 3)
    return bool(near_fraction > CENSORING_RATIO * NEAR_LIMIT or skewness < -MIN_SKEWNESS)


def _is_sorted_by_value(values: np.ndarray, rows: np.ndarray) -> bool:
    """Return whether `values` are monotonic in `rows` but not linear, so that the order is a sort and not a time."""
    slopes = np.diff(values) / np.diff(rows)
    is_monotonic = (slopes >= 0).all() or (slopes <= 0).all()
    return bool(is_monotonic and not np.allclose(slopes, slopes[:1], atol=0))
