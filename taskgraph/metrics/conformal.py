"""Conformal prediction intervals for regression."""

from typing import Any

import numpy as np

MIN_GROUPS_FOR_SLOPE = 100  # fewer groups cannot estimate how the error grows with the prediction
MIN_ERROR_SCALE = 0.2  # the floor of the expected error, as a fraction of the mean absolute error


def fit_interval(
    targets: np.ndarray,
    predicted: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray | None,
    level: float,
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> np.ndarray:
    """Return the five parameters of `compute_interval_bounds` for intervals with the coverage `level`.

    Errors often grow with the value, as those of a price do. So each error is divided by a linear fit of the absolute
    error on `predicted`, as in the locally weighted method of Lei et al. (2018), "Distribution-free predictive
    inference for regression". The intervals are clipped to `bounds`, the range of the label.
    """
    errors = np.abs(predicted - targets)
    mean_error = np.average(errors, weights=weights) or 1
    mean_prediction = np.average(predicted, weights=weights)
    centered = predicted - mean_prediction
    variance = np.average(centered**2, weights=weights)
    slope = 0.0
    if np.count_nonzero(np.bincount(groups)) >= MIN_GROUPS_FOR_SLOPE and variance > (1e-4 * mean_error) ** 2:
        slope = np.average(centered * errors, weights=weights) / variance
    error_model = np.array([mean_error - slope * mean_prediction, slope, MIN_ERROR_SCALE * mean_error])
    expected_errors = (error_model[0] + slope * predicted).clip(error_model[2])
    scale = compute_conformal_margin(errors / expected_errors, groups, weights, level)
    return np.r_[scale * error_model, bounds]


def compute_interval_bounds(predicted: Any, interval: Any) -> tuple[Any, Any]:
    """Return the lower and upper bounds around `predicted`, from the (..., 5) `interval`, in NumPy or in torch.

    The bounds contain the prediction even if it lies outside the label's range.
    """
    intercept, slope, min_margin, floor, ceiling = (interval[..., index] for index in range(5))
    margin = (intercept + slope * predicted).clip(min=min_margin)
    lower = (predicted - margin).clip(min=floor).clip(max=predicted)
    upper = (predicted + margin).clip(max=ceiling).clip(min=predicted)
    return lower, upper


def compute_conformal_margin(errors: np.ndarray, groups: np.ndarray, weights: np.ndarray | None, level: float) -> float:
    """Return the quantile of the absolute `errors` that covers the fraction `level` of the rows of new `groups`.

    For groups of one size it is the hierarchical conformal quantile of Lee, Barber and Willett (2023), "Distribution-
    free inference with hierarchical data", and so for single rows that of split conformal prediction. Where they give
    infinity, for too few groups, it is the largest error.
    """
    if weights is None:
        weights = np.ones(len(errors))
    order = np.argsort(errors)
    index = find_quantile_index(weights[order].cumsum(), level, np.bincount(groups, weights))
    return float(errors[order[index]])


def find_quantile_index(cumulative_weights: np.ndarray, level: float, group_sizes: np.ndarray) -> int:
    """Return the index at which `cumulative_weights` reaches the fraction `level` of its total plus one new group.

    This is the finite-sample correction: a new group may exceed all the observed ones. Its size is the size-weighted
    mean of `group_sizes`.
    """
    total_weight = cumulative_weights[-1]
    required_weight = min(level * (total_weight + group_sizes @ group_sizes / group_sizes.sum()), total_weight)
    return int(np.searchsorted(cumulative_weights, required_weight * (1 - 1e-12)))
