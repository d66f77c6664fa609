"""The conclusions and tables of reports on synthetic results."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from reporting.builders import make_results, make_task, make_variant, parse_spec, simulate_probabilities
from rich.console import Console
from sklearn import metrics

from taskgraph.diagnostics import Diagnostic
from taskgraph.report.report import build_report
from taskgraph.training.gate_record import GateRecord

TARGETS = np.random.default_rng(0).integers(2, size=400)
HIERARCHY = "task a <- x\ntask y <- x, a\n"


def make_binary_task(strength, seed=0, targets=TARGETS, **interventions):
    return make_task(targets, simulate_probabilities(targets, strength, seed + 1), "ny", **interventions)


def make_report(body, strengths, **options):
    """Report on the spec `body`, with one of `strengths` for all the tasks of each variant."""
    spec = parse_spec(body)
    variants = (
        make_variant(plan, {name: make_binary_task(strength, seed) for name in plan.tasks}, **options)
        for seed, (plan, strength) in enumerate(zip(spec.plans.values(), strengths, strict=True))
    )
    return build_report(make_results(spec, *variants))


def make_sweep_report(option):
    """Report on a sweep in which validation picks setting 0 in fold 0 and 1 in fold 1, while 2 tests best."""
    spec = parse_spec(f"task y <- x\nvariant s {{ {option} }}")
    validation_losses = [0.5, 0.9], [0.6, 0.5], [0.9, 0.9]
    variants = [
        make_variant(plan, {"y": make_binary_task(strength)}, fold_count=2, validation_losses=losses)
        for plan, strength, losses in zip(spec.select(["s"]), (0, 1, 5), validation_losses, strict=True)
    ]
    return build_report(make_results(spec, *variants))


def render_terminal(report, width=80, tables=()):
    console = Console(width=width)
    with console.capture() as captured:
        console.print(report.terminal(tables))
    return captured.get()


@pytest.mark.parametrize(
    ("flat_strength", "outcome", "flat_verdict", "ablation_verdict"),
    [
        (0.5, "helped:", "worse", "better"),
        (4, "hurt:", "better", "worse"),
        (2, "made no clear", "no clear difference", "no clear difference"),
    ],
)
def test_hierarchy_verdict_comes_first(flat_strength, outcome, flat_verdict, ablation_verdict):
    report = make_report(HIERARCHY + "variant plain { drop a }", [2, flat_strength])
    assert report.conclusions[0].startswith(f"The hierarchy {outcome}")
    assert report.tables["comparisons"].verdict.item() == flat_verdict
    assert report.tables["ablations"].verdict.item() == ablation_verdict
    flat_loss = metrics.log_loss(TARGETS, simulate_probabilities(TARGETS, flat_strength, 2))
    base_loss = metrics.log_loss(TARGETS, simulate_probabilities(TARGETS, 2, 1))
    assert report.tables["comparisons"].difference.item() == pytest.approx(flat_loss - base_loss)


def test_single_run_is_qualified():
    report = make_report(HIERARCHY + "variant flat { drop a }", [2, 0.5], fold_count=1)
    assert "in this single run" in report.conclusions[0]
    assert "--seeds" in report.caveats[0]


@pytest.mark.parametrize(
    ("body", "confound"),
    [
        ('input z = "z"\ntask a <- z\ntask y <- x, a\nvariant flat { drop a }', "their inputs"),
        (HIERARCHY + "variant flat { drop a\ntask y { net = mlp(2) } }", "`net` of y"),
        ("layer l <- x\ntask a <- l\ntask y <- l, a\nvariant flat { drop a\nlayer l { net = mlp(2) } }", "`net` of l"),
        (HIERARCHY + "variant flat { drop a\ntrain { epochs = 2 } }", "in `epochs`."),
        (HIERARCHY + "stage s = a, y { batch = 8 }\nvariant flat { drop a, s }", "`batch`"),
        (HIERARCHY + "variant flat { drop a\ndata { validation = 0.5 } }", "`validation`"),
        (HIERARCHY + "task a { net = mlp(99) }\nvariant flat { drop a }", "the net `mlp(99)`, which only base has"),
        ("task a <- x\ntask y <- x, hidden(a)\nvariant flat { drop a }", "the hidden layer of a"),
        ("layer l <- x\ntask a <- l\ntask y <- l, a\nvariant flat { drop a\ntask y <- x }", "what feeds"),
    ],
)
def test_confound_is_named(body, confound):
    sentence = make_report(body, [2, 0.5]).conclusions[0]
    assert sentence.startswith("base against flat, better")
    assert confound in sentence


def test_unconfounded_variant_is_preferred():
    body = HIERARCHY + "task a { epsilon = 1.02 }\nvariant p { drop a\ntrain { epochs = 1 } }\nvariant q { drop a }"
    assert re.match("The hierarchy helped.* for q ", make_report(body, [2, 0, 1]).conclusions[0])


def test_baseline_failure_suppresses_claims():
    body = HIERARCHY + "variant flat { drop a }\nvariant s { train { epochs = sweep(1, 2) } }"
    report = make_report(body, [0, -2, 0, -1])
    assert report.tables["comparisons"].verdict[0] == "worse"
    assert report.conclusions[0].startswith("No variant beats the constant baseline")
    assert not re.search("hierarchy|rows recommend|better", " ".join(report.conclusions))
    assert not report.tables["sweeps"].recommended.any()
    assert ">recommended<" not in report.html()
    assert "base beats the majority class" in make_report("task y <- x", [3]).conclusions[0]


def test_hierarchy_must_beat_baseline():
    report = make_report(HIERARCHY + "variant flat { drop a }\nvariant good {}", [0, -2, 3])
    assert "base does not" in report.conclusions[0]
    assert "helped" not in " ".join(report.conclusions)


def test_missing_flat_variant_explained():
    spec = parse_spec(HIERARCHY + "variant flat { drop a }")
    base = make_variant(spec.base, {"a": make_binary_task(1), "y": make_binary_task(1)})
    shifted_flat = make_variant(spec.plans["flat"], {"y": make_binary_task(1)}, first_row=2)
    for results, reason in (
        (make_results(spec, base), "flat was not run"),
        (replace(make_results(spec, base), failed={"flat": "it diverged"}), "since flat failed"),
        (make_results(spec, base, shifted_flat), "flat has other test rows than base"),
        (make_results(parse_spec(HIERARCHY), base), "--ablate"),
    ):
        assert reason in build_report(results).caveats[-1]


@pytest.mark.parametrize("finished", [("s[1]", "s[3]"), ("s[3]",), ()])
def test_failures_appear_everywhere(finished, tmp_path):
    spec = parse_spec("task y <- x\nvariant s { train { epochs = sweep(1, 2, 3) } }")
    failed = {name: "the <loss> diverged" for name in spec.plans if name not in finished}
    variants = (make_variant(spec.plans[name], {"y": make_binary_task(2)}) for name in finished)
    report = build_report(replace(make_results(spec, *variants), failed=failed))
    report.write(tmp_path)
    assert re.search(r"base.* s\[2\].* failed: the <loss> diverged", render_terminal(report, 200))
    assert "failed: the &lt;loss&gt; diverged" in report.html()
    assert json.loads((tmp_path / "metrics.json").read_text())["failed"] == failed
    if finished:
        table = report.tables["sweeps"]
        assert table.failed[1]
        assert np.isnan(table.value[1])
        assert table.recommended.sum() == len(finished) - 1
        assert ">2 (failed)<" in report.html()
        assert "epochs = 2 (failed)" in render_terminal(report, 80, ["sweeps"])


def test_notes_are_not_warnings():
    spec = parse_spec("task y <- x")
    results = make_results(spec, make_variant(spec.base, {"y": make_binary_task(2)}))
    note = Diagnostic("rows that share <mrn> stay together", severity="note")
    report = build_report(replace(results, warnings=[note]))
    assert "- Note: rows that share <mrn> stay" in render_terminal(report)
    assert not report.caveats
    assert report.html().count("rows that share &lt;mrn&gt;") == 1
    assert "<pre>note" not in report.html()


@pytest.mark.parametrize(("groups", "expected"), [(np.arange(8), "8 rows"), (np.arange(8) // 2, "4 groups")])
def test_caveat_names_sampling_unit(groups, expected):
    spec = parse_spec("task y <- x")
    variant = make_variant(spec.base, {"y": make_binary_task(2, targets=TARGETS[:8])}, fold_count=1)
    assert f"only {expected}" in build_report(make_results(spec, replace(variant, groups=groups))).caveats[-1]


def test_holm_correction_counts_variants():
    table = make_report("task y <- x\nvariant a {}\nvariant b {}\nvariant c {}", [2, 2, 2, 1.5]).tables["comparisons"]
    assert table.p_holm.min() == pytest.approx(3 * table.p.min())


def test_tiny_difference_is_negligible():
    spec = parse_spec("task y <- x\nvariant a {}")
    variants = (
        make_variant(plan, {"y": make_binary_task(1 + index * 1e-4)}) for index, plan in enumerate(spec.plans.values())
    )
    comparison = build_report(make_results(spec, *variants)).tables["comparisons"].iloc[0]
    assert comparison.p_holm < 0.001
    assert comparison.verdict == "negligible"


def test_best_sets_primary_metric():
    table = make_report("task y <- x\ntrain { best = f1 }\nvariant a {}", [2, 2]).tables["comparisons"]
    assert table.metric.tolist() == ["f1"]


def test_variants_pair_within_families():
    spec = parse_spec("task y <- x\nvariant rows {}\nvariant rows_2 {}\nvariant labels {}\nvariant joined {}")
    results = make_results(
        spec,
        make_variant(spec.base, {"y": make_binary_task(1)}),
        make_variant(spec.plans["rows"], {"y": make_binary_task(1)}, first_row=2),
        make_variant(spec.plans["rows_2"], {"y": make_binary_task(2)}, first_row=2),
        make_variant(spec.plans["labels"], {"y": make_binary_task(1, targets=1 - TARGETS)}),
        replace(make_variant(spec.plans["joined"], {"y": make_binary_task(2)}), digest="other"),
    )
    report = build_report(results)
    pairs = report.tables["comparisons"][["variant", "reference"]].to_numpy().tolist()
    assert pairs == [["joined", "base"], ["rows_2", "rows"]]
    assert "rows has other test rows than base" in render_terminal(report, 400)
    assert "labels has other classes or labels than base" in render_terminal(report, 400)


def test_mixed_goals_use_skill():
    spec = parse_spec("task y, v <- x\nvariant only { drop y }\nvariant both {}")
    values = np.linspace(0, 9, 400)
    noise = np.random.default_rng(0).normal(size=400)
    variants = []
    for plan, noise_scale in zip(spec.plans.values(), (1, 2, 3), strict=True):
        tasks = {"y": make_binary_task(2), "v": make_task(values, values + noise_scale * noise)}
        variants.append(make_variant(plan, {name: tasks[name] for name in plan.tasks}))
    report = build_report(make_results(spec, *variants))
    skill = report.tables["scores"].query("variant == 'base' and metric == 'skill'").set_index("goal").value
    assert skill["(mean)"] == pytest.approx((skill["y"] + metrics.r2_score(values, values + noise)) / 2)
    comparisons = report.tables["comparisons"][["goal", "metric", "verdict"]].to_numpy().tolist()
    assert comparisons == [["v", "skill", "worse"], ["(mean)", "skill", "worse"]]


def test_interventions_name_affected_tasks():
    spec = parse_spec("task a, b <- x\ntask y <- a, b")
    unchanged, better, worse = (make_binary_task(strength).predicted for strength in (1, 3, 0))
    goal = make_binary_task(1, if_known={"a": unchanged, "b": better}, if_hard={"a": worse, "b": unchanged})
    tasks = {"a": make_binary_task(1), "b": make_binary_task(1), "y": goal}
    report = build_report(make_results(spec, make_variant(spec.base, tasks)))
    effects = report.tables["interventions"].query("verdict != 'no clear difference'")[["task", "feed", "verdict"]]
    assert effects.to_numpy().tolist() == [["b", "known", "better"], ["a", "hard", "worse"]]
    assert "better with the true label of b:" in report.conclusions[1]
    assert "probabilities of a may also carry more" in report.conclusions[2]


def test_subgroup_scores_and_counts():
    sites = np.array(["10"] * 100 + ["9"] * 298 + [""] * 2, object)
    table = make_report("task y <- x", [1], by={"site": sites}).tables["subgroups"].query("metric == 'accuracy'")
    counts = table[["level", "rows", "groups"]].to_numpy().tolist()
    assert counts == [["9", 298, 149], ["10", 100, 50], ["(blank)", 2, 1]]
    is_correct = simulate_probabilities(TARGETS, 1, 1).argmax(1) == TARGETS
    assert table.value.iloc[1] == pytest.approx(is_correct[:100].mean())
    assert table.low.isna().tolist() == [False, False, True]


def test_rare_categories_are_pooled():
    table = make_report("task y <- x", [1], by={"who": np.arange(400).astype(str).astype(object)}).tables["subgroups"]
    assert table.query("metric == 'f1'").rows.tolist() == [1] * 50 + [350]


def test_sweep_selects_per_fold():
    table = make_sweep_report("train { epochs = sweep(1, 2, 3) }").tables["sweeps"]
    assert table.recommended.tolist() == [False, True, False, False]
    is_first_fold = (np.arange(400) // 2 % 2 == 0)[:, None]
    selected = np.where(is_first_fold, simulate_probabilities(TARGETS, 0, 1), simulate_probabilities(TARGETS, 1, 1))
    assert table.value.iloc[-1] == pytest.approx(metrics.log_loss(TARGETS, selected))


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ('data { mix = share("sex", "F", sweep(0, 0.5, 1)) }', "different rows"),
        ("data { validation = sweep(0.1, 0.2, 0.3) }", "different rows"),
        ("task y { classes = sweep(median, [n, y], [y, n]) }", "different rows or labels"),
        ("task y { labelled = sweep(0.05, 0.5, 0.99) }", "learning curve"),
        ("task y { balance = sweep(none, weights, oversample) }", "different scores"),
        ("task y { loss = sweep(cross_entropy, focal, ordinal) }", "different scores"),
        ("train { best = sweep(loss, f1, accuracy) }", "different scores"),
        ("train { members = sweep(1, 2, 3) }", "single members"),
    ],
)
def test_unselectable_sweep_recommends_nothing(option, reason):
    report = make_sweep_report(option)
    assert not report.tables["sweeps"].recommended.any()
    assert re.search(f"no setting is recommended: .*{reason}", report.conclusions[-1])
    assert ("fraction of sex = F in training" in report.html()) == ("mix" in option)


def test_constraint_table_averages_gates():
    spec = parse_spec("task a <- x { epsilon = 1.5 }\ntask y <- a")
    variant = make_variant(spec.base, {"a": make_binary_task(1), "y": make_binary_task(1)}, fold_count=2)
    variant.models[0].gates["a"] = GateRecord(1, 0.4, 0.5, 100, 10)
    variant.models[1].gates["a"] = GateRecord(1, 0.8, 1.3, 300, 10)
    report = build_report(make_results(spec, variant))
    assert "base a 1.5 0.900 0.900 5.0% 1/2" in " ".join(render_terminal(report, 80, ["constraints"]).split())
    columns = "variant simulated task epsilon reference pretrained bound loss accepted held models"
    assert " ".join(report.tables["constraints"]) == columns


def test_json_keys_are_stable(tmp_path):
    """Users' programs read these keys, so they must not follow a renamed field."""
    make_report("task y <- x", [2]).write(tmp_path)
    variant = json.loads((tmp_path / "metrics.json").read_text("utf-8"))["variants"]["base"]
    assert " ".join(variant["curves"][0]) == "stage task kept_epoch lines"
    analysis = variant["mistakes"]["y"]
    assert " ".join(analysis) == "classes confusion calibration curves"
    assert " ".join(analysis["calibration"]) == "of predicted observed rows"
    curve_keys = "of share auroc auprc called thresholds sensitivity false_positive_rate precision"
    assert " ".join(analysis["curves"][0]) == curve_keys


def test_simulated_data_always_labeled(tmp_path):
    report = make_report(HIERARCHY + "variant flat { drop a }", [2, 1], table="Pilot_SIMULATED.csv")
    report.write(tmp_path)
    paths = [path for path in tmp_path.rglob("[!.]*") if path.is_file()]
    assert {path.suffix for path in paths} == {".json", ".html", ".csv", ".md", ".tex", ".svg"}
    for path in paths:
        text = path.read_text("utf-8")
        if path.suffix == ".csv":
            assert ",True," in text, path
        else:
            assert "simulated data" in text.lower(), path
    assert json.loads((tmp_path / "metrics.json").read_text())["simulated"]
    assert "Simulated data" in render_terminal(report)
    assert "imulated" not in make_report("task y <- x", [1]).html()


@pytest.mark.parametrize("strength", [2, 3.7])
def test_narrow_terminal_keeps_numbers(strength):
    report = make_report("task y <- x\nvariant a_name_much_too_long_for_the_first_column {}", [strength, 1])
    narrow, wide = (sorted(re.findall(r"\S*\d\S*", render_terminal(report, width, ["scores"]))) for width in (80, 300))
    assert narrow == wide
    assert render_terminal(report).count("variant  ") == 1


def test_chart_labels_are_literal(tmp_path):
    names = ["$x^2$", "$\\frac$", "汉字", "हिन्दी"]
    make_report("task y <- x", [1], by={"site": np.array(names * 100, object)}).write(tmp_path)
    texts = set(ElementTree.parse(tmp_path / "figures" / "subgroups-base-site.svg").getroot().itertext())
    assert {f"{name} (100)" for name in names} <= texts


FORTY_CLASSES = np.arange(400) % 40
EDGE_CASES = {
    "no label": replace(make_binary_task(1), targets=np.full((400, 1), np.nan)),
    "no value": replace(make_task(TARGETS, TARGETS), targets=np.full((400, 1), np.nan)),
    "one row": make_task([3], [2]),
    "perfect": make_task(TARGETS, TARGETS),
    "constant": make_task(np.ones(400), np.ones(400)),
    "huge": make_task(TARGETS * 1e15, TARGETS[::-1] * 1e15),
    "tiny": make_task(TARGETS * 1e-12, TARGETS[::-1] * 1e-12),
    "certain and wrong": make_task(TARGETS, np.eye(2)[1 - TARGETS], "ab"),
    "many classes": make_task(
        FORTY_CLASSES, simulate_probabilities(FORTY_CLASSES, 3, 0, 40), [f"c\x1b{index}" for index in range(40)]
    ),
    "no test rows": replace(make_binary_task(1), targets=np.zeros((0, 1)), predicted=np.zeros((1, 0, 1, 2))),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_show_no_nan(case, tmp_path):
    spec = parse_spec(HIERARCHY + "variant flat { drop a }\nvariant s { task a { epsilon = sweep(1, inf) } }")
    task = EDGE_CASES[case]
    by = {"site": np.full(len(task.targets), "here", object)}
    variants = (make_variant(plan, dict.fromkeys(plan.tasks, task), by=by) for plan in spec.plans.values())
    report = build_report(make_results(spec, *variants))
    report.write(tmp_path)
    assert not re.search(r"\bnan\b|\x1b", report.html() + render_terminal(report), re.IGNORECASE)
    assert not re.search("The hierarchy helped|better|worse", " ".join(report.conclusions))
    json.loads((tmp_path / "metrics.json").read_text(), parse_constant=pytest.fail)
