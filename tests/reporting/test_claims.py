"""The report claims only what its numbers support, and omits no clear effect that points the other way."""

from dataclasses import replace

import numpy as np
import pytest
from reporting.builders import make_results, make_task, make_variant, parse_spec, simulate_probabilities

from taskgraph.report.report import build_report

TARGETS = np.random.default_rng(0).integers(2, size=400)


def make_binary_task(strength, **interventions):
    return make_task(TARGETS, simulate_probabilities(TARGETS, strength, 1), "ny", **interventions)


def make_report(body, *variant_tasks):
    spec = parse_spec(body)
    variants = (make_variant(plan, tasks) for plan, tasks in zip(spec.plans.values(), variant_tasks, strict=True))
    return build_report(make_results(spec, *variants))


@pytest.mark.parametrize(("feed", "may_leak"), [("c", True), ("truth(c)", False)])
def test_leak_needs_soft_feed(feed, may_leak):
    goal = make_binary_task(2, if_hard={"c": make_binary_task(0).predicted})
    report = make_report(f"task c <- x\ntask y <- {feed}", {"c": make_binary_task(1), "y": goal})
    assert "worse with only the most probable class of c" in report.conclusions[-1]
    assert ("more than the label" in report.conclusions[-1]) == may_leak


def test_harmful_intervention_reported():
    if_known = {name: make_binary_task(strength).predicted for name, strength in {"a": 2, "b": 3, "c": 0}.items()}
    tasks = dict.fromkeys("abc", make_binary_task(1)) | {"y": make_binary_task(1, if_known=if_known)}
    report = make_report("task a, b, c <- x\ntask y <- a, b, c", tasks)
    assert "better with the true label of b, a, most of all with that of b:" in report.conclusions[-2]
    assert "worse with the true label of c:" in report.conclusions[-1]


def test_majority_is_test_majority():
    targets = np.repeat([0, 1], [280, 120])
    predicted_classes = np.where(np.arange(400) % 25 < 16, targets, 1 - targets)
    goal = make_task(targets, np.eye(2)[predicted_classes] * 0.2 + 0.4, "ny")
    goal = replace(goal, baseline=np.broadcast_to([0.3, 0.7], goal.baseline.shape))
    report = make_report("task y <- x", {"y": goal})
    accuracy = report.tables["baselines"].query("metric == 'accuracy'").iloc[0]
    assert (accuracy.value, accuracy.against) == pytest.approx((0.64, 0.7))
    assert "beats the training class frequencies in log-loss" in report.conclusions[0]
    assert "does not beat the majority class in accuracy" in report.conclusions[0]
    assert any("own class frequencies gives log-loss 0.611" in caveat for caveat in report.caveats)


@pytest.mark.parametrize(("bias", "is_reported"), [(2, True), (0.1, False)])
def test_shifted_mean_reported(bias, is_reported):
    targets = np.random.default_rng(0).normal(size=400)
    goal = replace(make_task(targets, targets + bias), baseline=np.full((400, 1, 1), 5.0))
    report = make_report("task y <- x", {"y": goal})
    assert "beats the training mean" in report.conclusions[0]
    assert any("own mean" in caveat for caveat in report.caveats) == is_reported


def test_opposite_goal_reported():
    base = {"a": make_binary_task(1), "y": make_binary_task(4), "z": make_binary_task(2)}
    flat = {"y": make_binary_task(0), "z": make_binary_task(3)}
    report = make_report("task a <- x\ntask y, z <- x, a\nvariant flat { drop a }", base, flat)
    assert report.conclusions[0].startswith("The hierarchy helped")
    assert any("flat is better in z" in conclusion for conclusion in report.conclusions)


def test_missed_sensitivity_reported():
    goal = replace(make_binary_task(1), thresholds=np.full((1, 400, 1), 0.5))
    spec = parse_spec("task y <- x { threshold = sensitivity(0.95) }")
    variant = make_variant(spec.base, {"y": goal})
    variant = replace(variant, models=[replace(model, thresholds={"y": np.array([0.5])}) for model in variant.models])
    assert any("clearly less than 95%" in caveat for caveat in build_report(make_results(spec, variant)).caveats)


def test_captions_define_scores(tmp_path):
    targets = np.arange(400) % 3
    partial_targets = np.where(np.arange(400) < 90, targets, np.nan)
    ordinal_task = replace(make_task(partial_targets, simulate_probabilities(targets, 2, 0, 3), "abc"), ordered=True)
    make_report("task y, z <- x", {"y": ordinal_task, "z": make_task(targets, targets + 0.5)}).write(tmp_path)
    text = (tmp_path / "tables" / "scores.md").read_text(encoding="utf-8")
    assert "y on 90 test rows" in text
    assert "z on 400 test rows" in text
    assert "quadratic kappa" in text
    assert "each against the rest" in text
