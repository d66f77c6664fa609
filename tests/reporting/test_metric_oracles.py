"""Clinical and weighted scores, thresholds and intervals, against scikit-learn, SciPy and published formulas."""

from dataclasses import replace

import numpy as np
import pytest
from reporting.builders import make_jackknife, make_results, make_task, make_variant, parse_spec, simulate_probabilities
from scipy import stats
from sklearn import metrics

from taskgraph.evaluation.class_scores import score_classes
from taskgraph.evaluation.error_analysis import analyze_errors
from taskgraph.evaluation.families import group_into_families
from taskgraph.evaluation.subgroups import find_gaps
from taskgraph.evaluation.task_scores import score_baseline, score_task
from taskgraph.metrics.conformal import compute_conformal_margin, compute_interval_bounds, fit_interval
from taskgraph.metrics.decisions import ThresholdRule
from taskgraph.report.report import build_report


def score_independent_rows(task):
    return score_task(task, make_jackknife(np.arange(len(task.targets))))


def get_values(scores, names):
    return {name: scores[name].value for name in names}


def simulate_sample(row_count=120, class_count=2, seed=0):
    """Return targets, probabilities with ties, and row weights."""
    rng = np.random.default_rng(seed)
    targets = rng.geometric(0.6, row_count).clip(1, class_count) - 1
    rounded = simulate_probabilities(targets, 1.2, seed, class_count).round(2) + 0.001
    return targets, rounded / rounded.sum(1, keepdims=True), rng.uniform(0.2, 3, row_count)


def compute_gaps(targets, predicted_classes, sites):
    """Return the gap between two `sites` by metric, with each row as a group."""
    task = make_task(targets, np.eye(2)[predicted_classes], "ab")
    variant = make_variant(parse_spec("task y <- x").base, {"y": task}, fold_count=1, by={"site": sites})
    gaps = find_gaps(group_into_families([replace(variant, groups=variant.rows)]))
    return {gap.comparison.metric: gap.comparison for gap in gaps}


@pytest.mark.parametrize(("is_weighted", "positive", "threshold"), [(False, 1, None), (True, 0, None), (True, 1, 0.3)])
def test_binary_scores_match_sklearn(is_weighted, positive, threshold):
    targets, probabilities, weights = simulate_sample()
    weights = weights if is_weighted else None
    thresholds = np.full((1, 120, 1), threshold) if threshold else None
    task = replace(make_task(targets, probabilities, "ab"), weights=weights, positive=positive, thresholds=thresholds)
    y_true = targets == positive
    y_score = probabilities[:, positive]
    y_pred = y_score >= threshold if threshold else probabilities.argmax(1) == positive
    expected = {
        "auroc": metrics.roc_auc_score(y_true, y_score, sample_weight=weights),
        "auprc": metrics.average_precision_score(y_true, y_score, sample_weight=weights),
        "brier": metrics.brier_score_loss(y_true, y_score, sample_weight=weights),
        "log_loss": metrics.log_loss(y_true, y_score, sample_weight=weights),
        "sensitivity": metrics.recall_score(y_true, y_pred, sample_weight=weights),
        "specificity": metrics.recall_score(~y_true, ~y_pred, sample_weight=weights),
        "ppv": metrics.precision_score(y_true, y_pred, sample_weight=weights),
        "npv": metrics.precision_score(~y_true, ~y_pred, sample_weight=weights),
        "positive_f1": metrics.f1_score(y_true, y_pred, sample_weight=weights),
        "kappa": metrics.cohen_kappa_score(y_true, y_pred, sample_weight=weights),
    }
    assert get_values(score_independent_rows(task), expected) == pytest.approx(expected)

    (curve,) = analyze_errors(task).curves
    fpr, tpr, roc_thresholds = metrics.roc_curve(y_true, y_score, drop_intermediate=False, sample_weight=weights)
    precision = metrics.precision_recall_curve(y_true, y_score, sample_weight=weights)[0][-2::-1]
    is_sampled = np.isin(roc_thresholds[1:], curve.thresholds)
    assert is_sampled.mean() > 0.8
    assert curve.operating_point.sensitivity == pytest.approx(expected["sensitivity"])
    np.testing.assert_allclose(
        (curve.false_positive_rate, curve.sensitivity, curve.precision),
        np.stack([fpr[1:], tpr[1:], precision])[:, is_sampled],
    )


def test_multiclass_scores_match_sklearn():
    targets, probabilities, weights = simulate_sample(class_count=4)
    task = replace(make_task(targets, probabilities, "abcd"), weights=weights, ordered=True)
    y_pred = probabilities.argmax(1)
    expected = {
        "auroc": metrics.roc_auc_score(targets, probabilities, multi_class="ovr", sample_weight=weights),
        "auprc": metrics.average_precision_score(targets, probabilities, sample_weight=weights),
        "brier": metrics.brier_score_loss(targets, probabilities, sample_weight=weights),
        "weighted_f1": metrics.f1_score(targets, y_pred, average="weighted", sample_weight=weights),
        "kappa": metrics.cohen_kappa_score(targets, y_pred, weights="quadratic", sample_weight=weights),
    }
    assert get_values(score_independent_rows(task), expected) == pytest.approx(expected)

    classes = score_classes(task, make_jackknife(np.arange(120)))
    actual = [[result.scores[metric].value for result in classes] for metric in ("ppv", "sensitivity", "positive_f1")]
    expected = metrics.precision_recall_fscore_support(targets, y_pred, average=None, sample_weight=weights)[:3]
    np.testing.assert_allclose(actual, expected)


def test_weights_equal_repeated_rows():
    rng = np.random.default_rng(0)
    targets, noise = rng.normal(size=(2, 40)).round(1)
    counts = rng.integers(1, 4, 40)
    weighted = score_independent_rows(replace(make_task(targets, targets + noise), weights=counts / 2))
    repeated_task = make_task(targets.repeat(counts), (targets + noise).repeat(counts))
    repeated = score_task(repeated_task, make_jackknife(np.arange(40).repeat(counts)))
    for metric in weighted.keys() - {"skill"}:
        assert weighted[metric].value == pytest.approx(repeated[metric].value), metric
        assert weighted[metric].interval.low == pytest.approx(repeated[metric].interval.low), metric


def test_auroc_difference_matches_delong():
    targets, first, _ = simulate_sample(200)
    second = (first + simulate_probabilities(targets, 1, 5)) / 2

    def compare_pairs(probabilities):
        return np.sign(probabilities[targets == 1, 1, None] - probabilities[targets == 0, 1]) / 2

    placements = [(compare_pairs(first) - compare_pairs(second)).mean(axis) for axis in (0, 1)]
    first_auroc = score_independent_rows(make_task(targets, first, "ab"))["auroc"]
    second_auroc = score_independent_rows(make_task(targets, second, "ab"))["auroc"]
    expected = np.hypot(*map(stats.sem, placements))
    assert (first_auroc - second_auroc).interval.standard_error == pytest.approx(expected, rel=0.01)


def test_area_replicates_approximate_jackknife():
    targets, probabilities, weights = simulate_sample(600)
    groups = np.arange(600) % 30
    scores = score_task(replace(make_task(targets, probabilities, "ab"), weights=weights), make_jackknife(groups))
    for metric, compute_area in ("auroc", metrics.roc_auc_score), ("auprc", metrics.average_precision_score):
        exact = [
            compute_area(targets, probabilities[:, 1], sample_weight=weights * (groups != group)) for group in range(30)
        ]
        assert np.std(scores[metric].scores[0, 1:] - exact) < 0.1 * np.std(exact)


def test_clopper_pearson_interval():
    targets = np.repeat([1, 0], [10, 90])
    interval = score_independent_rows(make_task(targets, np.eye(2)[targets], "ab"))["sensitivity"].interval
    assert (interval.low, interval.high) == pytest.approx(tuple(stats.binomtest(10, 10).proportion_ci()))


def test_fisher_interval():
    targets, noise = np.random.default_rng(0).normal(size=(2, 100))
    interval = score_independent_rows(make_task(targets, targets + noise / 3))["r"].interval
    assert np.arctanh([interval.low, interval.high]).mean() == pytest.approx(np.arctanh(interval.value))


def test_wilson_interval():
    targets = np.repeat([1, 0], [10, 90])
    task = make_task(targets, np.eye(2)[np.r_[0, targets[1:]]], "ab")
    interval = score_independent_rows(task)["sensitivity"].interval
    # The margin uses a t quantile with 9 degrees of freedom, and the sample variance.
    z = interval.margin / np.sqrt(0.9 * 0.1 / 10)
    expected = stats.binomtest(9, 10).proportion_ci(2 * stats.norm.cdf(z) - 1, "wilson")
    assert (interval.low, interval.high) == pytest.approx(tuple(expected))
    assert 1 < z / stats.t.ppf(0.975, 9) < 1.06


def test_baseline_ranks_at_chance():
    """The baseline differs between folds, which must not count as a ranking."""
    targets, probabilities, _ = simulate_sample()
    task = replace(make_task(targets, probabilities, "ab"), baseline=probabilities[:, None])
    expected = {"auroc": 0.5, "auprc": targets.mean()}
    assert get_values(score_baseline(task, make_jackknife(np.arange(120))), expected) == pytest.approx(expected)


def test_f1_threshold_is_optimal():
    targets, probabilities, weights = simulate_sample(300)
    y_true = targets == 1
    y_score = probabilities[:, 1]

    def compute_f1(threshold):
        return metrics.f1_score(y_true, y_score >= threshold, sample_weight=weights)

    fitted = ThresholdRule("f1").fit(y_true, y_score, weights)
    assert compute_f1(fitted) >= max(map(compute_f1, np.unique(y_score)[::2]))


def test_sensitivity_threshold_known_value():
    """Of the 19 positive rows, 18 must reach the threshold, which is 90% of 20."""
    scores = np.arange(1, 40) / 40
    is_positive = np.arange(39) % 2 == 1
    assert ThresholdRule("sensitivity", 0.9).fit(is_positive, scores, None) == pytest.approx(3.5 / 40)


def test_conformal_margin_known_values():
    errors = np.arange(1.0, 30)
    assert compute_conformal_margin(errors, np.arange(29), None, 0.9) == 27  # the ⌈0.9 × 30⌉th
    assert compute_conformal_margin(errors.repeat(7), np.arange(29).repeat(7), None, 0.9) == 27
    assert compute_conformal_margin(errors, np.arange(29) % 3, None, 0.9) == 29


def test_margin_covers_new_groups():
    rng = np.random.default_rng(0)
    rows = np.arange(240)
    coverages = []
    for _ in range(400):
        errors = np.abs(rng.normal(size=(12, 1)) + 0.2 * rng.normal(size=(12, 20))).ravel()
        margins = [compute_conformal_margin(errors, groups, None, 0.8) for groups in (rows // 20, rows)]
        coverages.append(2 * stats.norm.cdf(margins, scale=1.04**0.5) - 1)
    grouped_coverage, ungrouped_coverage = np.mean(coverages, 0)
    assert 0.8 < grouped_coverage < 0.87
    assert ungrouped_coverage < 0.785


def test_interval_adapts_to_heteroscedasticity():
    rng = np.random.default_rng(0)
    predicted = rng.uniform(1, 100, (2, 4000))
    targets = predicted * rng.exponential(size=(2, 4000))
    interval = fit_interval(targets[0], predicted[0], np.arange(4000), None, 0.9, (0, np.inf))
    lower, upper = compute_interval_bounds(predicted[1], interval)
    is_covered = (lower <= targets[1]) & (targets[1] <= upper)
    is_large = predicted[1] > 75
    assert is_covered[is_large].mean() == pytest.approx(0.9, abs=0.025)
    assert is_covered[~is_large].mean() == pytest.approx(0.9, abs=0.025)
    assert lower.min() == 0


def test_gap_approximates_proportions_test():
    targets = np.tile([1, 0, 0, 0], 50)
    sites = np.repeat(["north", "south"], 100).astype(object)
    is_missed = np.isin(np.arange(200), [*range(0, 16, 4), *range(100, 172, 4)])
    gap = compute_gaps(targets, np.where(is_missed, 0, targets), sites)["false_negative_rate"]
    assert (gap.subject, gap.score, gap.reference_score, gap.verdict) == ("south", 0.72, pytest.approx(0.16), "worse")
    z = stats.chi2_contingency([[18, 7], [4, 21]], correction=False).statistic ** 0.5
    assert gap.difference.value / gap.difference.standard_error == pytest.approx(z, rel=0.02)


def test_small_perfect_subgroup_insignificant():
    targets = np.tile([1, 0, 0], 600)
    sites = np.repeat(["large", "small"], [1770, 30]).astype(object)
    is_missed = (np.arange(1800) % 30 == 0) & (sites == "large")
    gap = compute_gaps(targets, np.where(is_missed, 0, targets), sites)["false_negative_rate"]
    assert (gap.score, gap.reference_score) == pytest.approx((0, 0.1))
    assert gap.difference.p > 0.2


def test_column_and_class_tables():
    spec = parse_spec("task y <- x\ntask z <- x")
    flags = np.random.default_rng(0).integers(2, size=(600, 3))
    tags = np.arange(600) % 150
    tasks = {
        "y": make_task(flags, simulate_probabilities(flags, 1), "ab"),
        "z": make_task(tags, simulate_probabilities(tags, 3, class_count=150), [str(index) for index in range(150)]),
    }
    tables = build_report(make_results(spec, make_variant(spec.base, tasks))).tables
    expected = metrics.roc_auc_score(flags, tasks["y"].predicted[0, ..., 1], average=None)
    assert tables["columns"].query("metric == 'auroc'").value.tolist() == pytest.approx(expected)
    assert tables["classes"].groupby("task")["class"].nunique().to_dict() == {"z": 100}
