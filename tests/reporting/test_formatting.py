"""The formatting of scores and intervals."""

import numpy as np
import pytest
from reporting.builders import make_results, make_task, make_variant, parse_spec

from taskgraph.evaluation.comparisons import Comparison
from taskgraph.evaluation.intervals import Interval
from taskgraph.report import formatting, plots
from taskgraph.report.charts import Chart
from taskgraph.report.report import build_report


@pytest.mark.parametrize(
    ("interval", "metric", "expected"),
    [
        (Interval(0.558, 0.035), "accuracy", "55.8 ±3.5"),
        (Interval(0.558, 0.135), "accuracy", "56 ±14"),
        (Interval(0.99871, 0.0002), "accuracy", "99.87 ±0.02"),
        (Interval(0.45, 0.87, limits=(0, 1)), "precision", "45 (0 to 100)"),
        (Interval(0.4567, 0.234), "log_loss", "0.46 ±0.23"),
        (Interval(25123.4, 1534.5), "rmse", "25123 ±1534"),
        (Interval(3.21e-12, 4e-14), "rmse", "3.21e-12 ±4e-14"),
    ],
)
def test_precision_follows_margin(interval, metric, expected):
    assert formatting.format_with_margin(interval, metric) == expected


def test_rounding_preserves_significance():
    comparison = Comparison(None, "a", "b", "y", "log_loss", 0.49, 0.5, Interval(-0.01, 0.0096))
    assert formatting.format_difference(comparison) == ("-0.010", "-0.020 to -0.0004")
    assert formatting.format_p_value(0.0499) == "0.049"


def test_intervals_stay_in_range(monkeypatch):
    plotted_points = []

    def record_points(title, axis_label, points, *args, **kwargs):
        plotted_points.extend(points)
        return Chart("<svg/>", bytes)

    monkeypatch.setattr(plots, "draw_interval_chart", record_points)
    spec = parse_spec("task y <- x\ntrain { best = accuracy }\nvariant v {}")
    targets = np.arange(6) % 2
    one_error = np.r_[1 - targets[:1], targets[1:]]
    four_errors = np.r_[targets[:2], 1 - targets[2:]]
    by = {"site": np.full(6, "here", object)}
    variants = (
        make_variant(plan, {"y": make_task(targets, np.eye(2)[predicted_classes], "ab")}, fold_count=1, by=by)
        for plan, predicted_classes in zip(spec.plans.values(), (one_error, four_errors), strict=True)
    )
    report = build_report(make_results(spec, *variants))
    report.html()
    assert report.tables["comparisons"][["low", "high"]].to_numpy().tolist() == [[-1, 1]]
    assert 0.9 < report.tables["scores"].query("metric == 'precision'").high.max() < 1
    difference, subgroup, *_ = plotted_points
    assert (difference.low, difference.high) == (-100, 100)
    assert 0 < subgroup.low < subgroup.value < subgroup.high < 100
