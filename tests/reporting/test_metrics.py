"""Basic scores and diagnostics, against scikit-learn and SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reporting.builders import make_jackknife, make_task, simulate_probabilities
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from taskgraph.evaluation.error_analysis import analyze_errors
from taskgraph.evaluation.task_scores import score_baseline, score_task
from taskgraph.metrics import METRICS
from taskgraph.metrics.regression import RegressionScorer
from taskgraph.metrics.sequence_metrics import SequenceScorer


def compute_sklearn_scores(targets, probabilities):
    predicted_classes = probabilities.argmax(1)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        targets, predicted_classes, average="macro", zero_division=0
    )
    return {
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "accuracy": np.mean(targets == predicted_classes),
        "log_loss": metrics.log_loss(targets, probabilities, labels=range(probabilities.shape[1])),
    }


def test_every_metric_is_implemented():
    """Skill needs the baseline's loss, so no scorer computes it."""
    assert {*SequenceScorer.METRIC_METHODS, *RegressionScorer.METRIC_METHODS, "skill"} == set(METRICS)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(2, 6), st.integers(20, 60))
def test_class_replicates_match_sklearn(seed, class_count, row_count):
    rng = np.random.default_rng(seed)
    targets = rng.geometric(0.5, row_count).clip(1, class_count) - 1
    groups = np.arange(row_count) % 5
    probabilities = simulate_probabilities(targets, 2, seed, class_count)
    is_labeled = rng.random(row_count) < 0.8
    task = make_task(np.where(is_labeled, targets, np.nan), probabilities, "abcdef"[:class_count])
    scores = score_task(task, make_jackknife(groups))
    for replicate, rows in (0, is_labeled), (3, is_labeled & (groups != 2)):
        for metric, expected in compute_sklearn_scores(targets[rows], probabilities[rows]).items():
            assert scores[metric].scores[0, replicate] == pytest.approx(expected), metric


@pytest.mark.parametrize("offset", [0, 1e9])
def test_regression_scores_match_references(offset):
    signal, noise = np.random.default_rng(0).normal(size=(2, 80))
    targets = signal + offset
    predicted = signal + noise + offset
    scores = score_task(make_task(targets, predicted), make_jackknife(np.arange(80)))
    covariance = np.cov(targets, predicted, ddof=0)[0, 1]
    assert {metric: estimate.value for metric, estimate in scores.items()} == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(targets, predicted),
            "rmse": metrics.root_mean_squared_error(targets, predicted),
            "r": stats.pearsonr(targets, predicted).statistic,
            "spearman": stats.spearmanr(targets, predicted).statistic,
            "ccc": 2 * covariance / (targets.var() + predicted.var() + noise.mean() ** 2),
            "r2": metrics.r2_score(targets, predicted),
            "skill": metrics.r2_score(targets, predicted),
        }
    )


def test_constant_has_no_correlation():
    scores = score_task(make_task(np.arange(9), np.full(9, 0.1)), make_jackknife(np.arange(9)))
    assert np.isnan(scores["r"].value)


def test_seeds_and_columns_averaged():
    targets = np.random.default_rng(0).integers(3, size=(50, 2))
    predicted = np.stack([simulate_probabilities(targets, 1, seed, 3) for seed in range(3)])
    expected = [
        compute_sklearn_scores(targets[:, column], probabilities[:, column])["f1"]
        for probabilities in predicted
        for column in range(2)
    ]
    scores = score_task(make_task(targets, predicted, "abc"), make_jackknife(np.arange(50)))
    assert scores["f1"].value == pytest.approx(np.mean(expected))


def test_baseline_predicts_majority_class():
    targets = np.repeat([0, 1], [8, 92])
    task = make_task(targets, simulate_probabilities(targets, 1), "ab")
    scores = score_baseline(task, make_jackknife(np.arange(100)))
    assert [scores[metric].value for metric in ("accuracy", "recall", "skill")] == pytest.approx([0.92, 0.5, 0])


def test_diagnostics_match_sklearn():
    targets = np.random.default_rng(0).integers(2, size=400)
    probabilities = simulate_probabilities(targets, 1)
    is_labeled = np.arange(400) % 7 > 0
    analysis = analyze_errors(make_task(np.where(is_labeled, targets, np.nan), [probabilities, probabilities], "ab"))
    expected = metrics.confusion_matrix(targets[is_labeled], probabilities[is_labeled].argmax(1))
    assert analysis.confusion.tolist() == expected.tolist()

    calibration = analyze_errors(replace(make_task(targets, probabilities, "ab"), positive=1)).calibration
    expected = calibration_curve(targets, probabilities[:, 1], n_bins=10, strategy="quantile")
    np.testing.assert_allclose((calibration.observed, calibration.predicted), expected)
