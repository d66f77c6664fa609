"""A stratified split that keeps groups whole.

scikit-learn's StratifiedGroupKFold makes only equal parts, and took 25 s for 100,000 rows, against 0.06 s.
"""

import numpy as np

from taskgraph.data.key_codes import renumber_codes
from taskgraph.tables.categories import sort_distinct

GREEDY_GROUP_COUNT = 2000  # the largest groups, which are assigned one by one; the rest balance out without that
GOLDEN_RATIO = (5**0.5 - 1) / 2  # the step of a low-discrepancy sequence


def stratified_group_split(
    groups: np.ndarray, strata: np.ndarray, fractions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each row's part, so that `groups` stay whole and each part gets near its fraction of each stratum.

    `groups` has a non-negative code for each row, `strata` a number for each row, and `fractions` one for each part.
    """
    groups = renumber_codes(groups)
    distinct_strata = sort_distinct(strata)
    strata = np.searchsorted(distinct_strata, strata).astype(np.min_scalar_type(len(distinct_strata)))
    part_count = len(fractions)
    order = _sort_by_size(groups, rng)
    large_groups = order[:GREEDY_GROUP_COUNT]
    parts = _assign_small_groups(order[GREEDY_GROUP_COUNT:], groups, strata, fractions)

    # The last row of each table of counts is for the rows that have the index -1.
    part_counts = _count_by_stratum(parts, groups, strata, part_count)
    target_counts = np.outer(fractions, part_counts.sum(0))
    part_counts = part_counts[:-1]
    large_indices = np.full(len(order), -1, np.int32)
    large_indices[large_groups] = np.arange(len(large_groups))
    large_counts = _count_by_stratum(large_indices, groups, strata, len(large_groups))[:-1]
    for group, counts in zip(large_groups, large_counts, strict=True):
        # Choose the part whose chi-squared distance from its target grows least.
        parts[group] = ((2 * part_counts + counts) / target_counts @ counts).argmin()
        part_counts[parts[group]] += counts

    for empty_part in np.flatnonzero(np.bincount(parts, minlength=part_count) == 0):
        fullest_part = np.bincount(parts).argmax()
        smallest_group = order[parts[order] == fullest_part][-1]
        parts[smallest_group] = empty_part
    return parts[groups].astype(np.int64)


def _sort_by_size(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the distinct `groups` from the largest to the smallest, with ties in random order."""
    negated_sizes = -np.bincount(groups)
    return np.lexsort((rng.random(len(negated_sizes)), negated_sizes))


def _assign_small_groups(
    small_groups: np.ndarray, groups: np.ndarray, strata: np.ndarray, fractions: np.ndarray
) -> np.ndarray:
    """Return a part for each of `small_groups`, spread evenly within each main stratum, and -1 for other groups."""
    parts = np.full(groups.max() + 1, -1, np.int32)
    if len(small_groups):
        small_groups = small_groups[np.argsort(_find_main_strata(groups, strata)[small_groups], kind="stable")]
        parts[small_groups] = np.searchsorted(fractions.cumsum()[:-1], np.arange(len(small_groups)) * GOLDEN_RATIO % 1)
    return parts


def _find_main_strata(groups: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return for each group the first of the strata of which it has the largest fraction."""
    group_count = groups.max() + 1
    main_strata = np.zeros(group_count, strata.dtype)
    max_fractions = np.zeros(group_count)
    for stratum, stratum_size in enumerate(np.bincount(strata)):
        fractions = np.bincount(groups[strata == stratum], minlength=group_count) / stratum_size
        main_strata[fractions > max_fractions] = stratum
        np.maximum(max_fractions, fractions, out=max_fractions)
    return main_strata


def _count_by_stratum(group_bins: np.ndarray, groups: np.ndarray, strata: np.ndarray, bin_count: int) -> np.ndarray:
    """Count the rows in each bin and stratum, where `group_bins` has a bin below `bin_count`, or -1, for each group.

    The result has a last row for the bin -1, and a last column for the total over the strata.
    """
    stratum_count = int(strata.max()) + 1
    keys = (group_bins % (bin_count + 1))[groups].astype(np.int64)
    keys *= stratum_count
    keys += strata
    counts = np.bincount(keys, minlength=(bin_count + 1) * stratum_count).reshape(-1, stratum_count)
    return np.column_stack([counts, counts.sum(1)])
