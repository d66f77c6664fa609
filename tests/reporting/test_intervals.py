"""Confidence intervals and tests, against the classical tests to which they reduce."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from reporting.builders import make_task
from scipy import stats

from taskgraph.evaluation.intervals import Jackknife, adjust_holm
from taskgraph.evaluation.task_scores import score_baseline, score_task


def estimate_mae(errors, groups, folds=None, test_ratio=0):
    jackknife = Jackknife.from_groups(groups, np.zeros(len(groups), int) if folds is None else folds, test_ratio)
    return score_task(make_task(np.zeros(len(groups)), errors), jackknife)["mae"]


def test_equal_groups_match_ttest():
    first, second = np.random.default_rng(0).random((2, 12, 5))
    groups = np.repeat(np.arange(12), 5)
    interval = (estimate_mae(first, groups) - estimate_mae(second, groups)).interval
    expected = stats.ttest_rel(first.mean(1), second.mean(1))
    assert interval.p == pytest.approx(expected.pvalue)
    assert (interval.low, interval.high) == pytest.approx(tuple(expected.confidence_interval()))


def test_seed_variance_matches_ttest():
    seed_errors = np.array([1.0, 1.4, 0.7, 1.2])
    interval = estimate_mae(np.repeat(seed_errors, 30), np.arange(30)).interval
    expected = stats.ttest_1samp(seed_errors, 0).confidence_interval()
    assert (interval.low, interval.high) == pytest.approx(tuple(expected))


def test_repeated_rows_keep_margin():
    errors = np.random.default_rng(0).random(30)
    original = estimate_mae(errors, np.arange(30))
    repeated = estimate_mae(errors.repeat(50), np.arange(30).repeat(50))
    assert repeated.interval.margin == pytest.approx(original.interval.margin)


def test_blocks_respect_groups_and_folds():
    groups = np.random.default_rng(0).integers(20_000, size=60_000)
    jackknife = Jackknife.from_groups(groups, groups % 7)
    assert len(jackknife.folds) <= 207
    assert len(set(zip(groups, jackknife.row_blocks, strict=True))) == len(set(groups))
    assert (jackknife.folds[jackknife.row_blocks] == groups % 7).all()

    errors = np.random.default_rng(1).random(20_000)[groups]
    clustered_standard_error = np.sqrt((np.bincount(groups, errors - errors.mean()) ** 2).sum()) / len(groups)
    assert estimate_mae(errors, groups).interval.margin == pytest.approx(1.96 * clustered_standard_error, rel=0.15)


def test_unequal_seeds_keep_means():
    five_seeds = np.random.default_rng(5).random((5, 20))
    two_seeds = np.random.default_rng(2).random((2, 20))
    difference = estimate_mae(five_seeds, np.arange(20)) - estimate_mae(two_seeds, np.arange(20))
    assert difference.value == pytest.approx(five_seeds.mean() - two_seeds.mean())


def test_degenerate_samples_not_significant():
    assert np.isnan(estimate_mae([1, 2, 3], np.zeros(3, int)).interval.p)
    assert estimate_mae([1, 1, 1], np.arange(3)).interval.p == stats.binomtest(3, 3).pvalue
    estimate = estimate_mae([1, 2, 4], np.arange(3))
    assert (estimate - estimate).interval.p == 1


def test_holm_known_values():
    assert adjust_holm([0.04, np.nan, 0.01, 0.03, 0.6]) == pytest.approx([0.09, np.nan, 0.04, 0.09, 0.6], nan_ok=True)


def test_nadeau_bengio_variance():
    """With the same errors in each fold, a fold's variance v is known, and the mean's is v (1/k + n_test/n_train)."""
    errors = np.tile(np.random.default_rng(0).random(40), 5)
    rows = np.arange(200)
    estimate = estimate_mae(errors, rows, rows // 40, 200 / 160)
    perfect = estimate_mae(np.zeros(200), rows, rows // 40, 200 / 160)
    variance = errors.var(ddof=1) / 40 * (1 / 5 + 40 / 160)
    assert (estimate - perfect).interval.margin == pytest.approx(stats.t.ppf(0.975, 199) * np.sqrt(variance))
    assert estimate.interval.margin == pytest.approx(stats.t.ppf(0.975, 199) * stats.sem(errors))


def test_series_correlation_within_periods():
    rows = np.arange(300)
    periods = rows // 100
    targets, predicted = 10 * periods + np.random.default_rng(0).normal(size=(2, 300))
    task = replace(make_task(targets, predicted), is_series=True)
    correlation = score_task(task, Jackknife.from_groups(rows, periods))["r"].value
    centered = [values - values.reshape(3, 100).mean(1)[periods] for values in (targets, predicted)]
    assert correlation == pytest.approx(stats.pearsonr(*centered).statistic)
    assert abs(correlation) < 0.2
    assert stats.pearsonr(targets, predicted).statistic > 0.9


def test_three_folds_beat_baseline():
    rows = np.arange(300)
    targets = np.random.default_rng(0).normal(size=300) * (1 + rows // 100)
    task = make_task(targets, 0.5 * targets)
    jackknife = Jackknife.from_groups(rows, rows // 100, 1.5)
    difference = score_task(task, jackknife)["rmse"] - score_baseline(task, jackknife)["rmse"]
    assert difference.interval.p < 0.02


@pytest.mark.parametrize("seed_count", [1, 5])
def test_fold_variance_approximates_ttest(seed_count):
    fold_errors = np.array([1.0, 1.4, 0.7, 1.2, 0.9])
    rows = np.arange(200)
    interval = estimate_mae(np.tile(fold_errors.repeat(40), seed_count), rows, rows // 40).interval
    expected = stats.ttest_1samp(fold_errors, 0).confidence_interval().high - fold_errors.mean()
    assert interval.margin == pytest.approx(expected, rel=0.02)


def test_error_rate_and_power():
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "calibration.py")
    design = benchmark["Design"]("strong ridge", 300, 30, 0, 0.7)
    false_positive_rate, power = benchmark["measure_rates"](design, 80)[1]  # folds, with five seeds
    assert false_positive_rate <= 0.06
    assert power > 0.7
