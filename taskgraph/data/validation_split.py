"""Selects the training groups that a member holds out for validation. Test rows play no part."""

from collections.abc import Sequence

import numpy as np

from taskgraph.data.key_codes import renumber_codes
from taskgraph.data.labels import Label


def select_validation_rows(
    rows: np.ndarray,
    groups: np.ndarray,
    fraction: float,
    rotation: int,
    stratification_labels: Sequence[Label],
    required_masks: Sequence[np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a mask over `rows` that holds out `fraction` of their `groups`, by systematic sampling.

    Groups are sorted by `stratification_labels`, the goal first, so that each stratum gives its fraction. Successive
    values of `rotation` select different groups. Both sides get some rows of each of `required_masks`.
    """
    group_codes = renumber_codes(groups[rows])
    group_count = group_codes.max() + 1
    order = _sort_groups(rows, group_codes, stratification_labels, rng)
    is_held_out = np.zeros(group_count, bool)
    is_held_out[order] = np.diff(np.floor((np.arange(group_count + 1) + rotation) * fraction + rng.random())) > 0

    # Where a side lacks a label, move a group to it, unless that group is the other side's last for some label.
    group_masks = np.vstack([np.ones(group_count, bool), _find_labelled_groups(required_masks, rows, group_codes)])
    for side in True, False:
        for has_label in group_masks[::-1]:
            if (has_label & (is_held_out == side)).any():
                continue
            is_last_group = group_masks[(group_masks & (is_held_out != side)).sum(1) == 1].any(0)
            candidates = np.roll(np.flatnonzero(has_label & ~is_last_group), rotation)
            is_held_out[candidates[:1]] = side
    return is_held_out[group_codes]


def _sort_groups(
    rows: np.ndarray, group_codes: np.ndarray, labels: Sequence[Label], rng: np.random.Generator
) -> np.ndarray:
    """Return the groups sorted by which of `labels` they have, then by the first label, then at random."""
    sort_keys = [rng.random(group_codes.max() + 1)]
    if labels:
        sort_keys.append(_compute_group_strata(labels[0], rows, group_codes))
        sort_keys.extend(_find_labelled_groups([label.is_present for label in labels], rows, group_codes))
    return np.lexsort(sort_keys)


def _find_labelled_groups(masks: Sequence[np.ndarray], rows: np.ndarray, group_codes: np.ndarray) -> np.ndarray:
    """Return which groups have each of the `masks` that some of `rows` lack, as (mask, group), the scarcest last."""
    group_masks = [np.bincount(group_codes, mask[rows]) > 0 for mask in masks if not mask[rows].all()]
    group_masks.sort(key=lambda has_label: -has_label.sum())
    return np.array(group_masks, bool).reshape(len(group_masks), group_codes.max() + 1)


def _compute_group_strata(goal: Label, rows: np.ndarray, group_codes: np.ndarray) -> np.ndarray:
    """Return for each group the frequency rank of its rarest class of `goal`, or its mean value."""
    values = goal.values[rows, 0]
    is_known = ~np.isnan(values)
    values = values[is_known]
    known_groups = group_codes[is_known]
    group_count = group_codes.max() + 1
    if not goal.classes or goal.rule == "median":
        return np.bincount(known_groups, values, group_count) / np.bincount(known_groups, minlength=group_count).clip(1)
    classes = values.astype(int)
    frequency_ranks = np.bincount(classes).argsort(kind="stable").argsort()
    rarest_ranks = np.full(group_count, len(goal.classes))
    np.minimum.at(rarest_ranks, known_groups, frequency_ranks[classes])
    return rarest_ranks
