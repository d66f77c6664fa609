"""The expansion of `choose` into candidates, before any data is read."""

from pathlib import Path

import pytest

from taskgraph.diagnostics import Source, SpecError
from taskgraph.evaluation.confounds import find_confounds
from taskgraph.graph.ablations import add_ablations, find_dropped_tasks
from taskgraph.graph.plan import format_setting
from taskgraph.graph.plan_summary import summarize_plan
from taskgraph.graph.spec import build_spec
from taskgraph.syntax.formatter import format_spec

HEADER = 'data "t.csv"\ninput x = "x_*"\nlayer shared <- x\ntask a, b <- shared\ntask y <- shared, a, b\n'


def compile_spec(text, *overrides):
    return build_spec(Source("s.tg", HEADER + text), Path(), overrides)


def format_settings(plan):
    return [format_setting(candidate.setting) for candidate in plan.candidates]


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("task y {{ net = {} }}", ["linear", "mlp(8)", "auto"]),
        ("task y {{ net = mlp(8, {}) }}", ["2", "4"]),
        ("layer shared {{ net = mlp(8, dropout = {}) }}", ["0", "0.3"]),
        ("defaults task {{ net = {} }}", ["linear", "mlp(3)"]),
        ("task a, b {{ epsilon = {} }}", ["none", "1.1", "inf"]),
        ("task a {{ frozen = {} }}", ["true", "false"]),
        ("task z <- x, y {{ select = {} }}", ["none", "ttest(top = 5)"]),
        ("train {{ optimizer = adam({}) }}", ["0.1", "0.01"]),
        ("stage joint {{ epochs = {} }}", ["3", "auto"]),
        ('input t = tfidf("t", ngrams = {})\ntask z <- t, y', ["1", "2"]),
        ('input t = "u", {}\ntask z <- t, y', ['text("t")', '["v", "w"]']),
    ],
)
def test_candidates_match_plain_specs(template, values):
    spec = compile_spec(template.format(f"choose({', '.join(values)})"))
    expected_plans = [compile_spec(template.format(value)).base for value in values]
    assert list(spec.plans) == ["base"]
    assert not spec.warnings
    assert [(summarize_plan(candidate), candidate.layers_with_spare_neurons) for candidate in spec.base.candidates] == [
        (summarize_plan(plan), plan.layers_with_spare_neurons) for plan in expected_plans
    ]


def test_nested_choose_does_not_multiply():
    base = compile_spec("task y { net = choose(linear, mlp(choose(2, 3))) }\ntrain { epochs = choose(1, 2) }").base
    assert format_settings(base) == [
        f"net = {net}, epochs = {epochs}" for net in ("linear", "mlp(2)", "mlp(3)") for epochs in (1, 2)
    ]


def test_ambiguous_option_names_node():
    base = compile_spec("task a { weight = choose(1, 2) }\ntask y { weight = choose(3, 4) }").base
    assert format_settings(base)[1] == "a.weight = 1, y.weight = 4"


def test_variants_inherit_choose():
    plans = compile_spec("""task a { net = choose(linear, mlp(2)) }
        variant same { train { epochs = 3 } }
        variant fixed { task a { net = mlp(5) } }
        variant flat { drop a, b }
        variant wide { task a { net = mlp(sweep(7, 8), dropout = choose(0, 0.5)) } }""").plans
    assert {name: format_settings(plan) for name, plan in plans.items()} == {
        **{name: ["net = linear", "net = mlp(2)"] for name in ("base", "same")},
        **{name: [] for name in ("fixed", "flat")},
        **{f"wide[{width}]": [f"net = mlp({width}, dropout = {rate})" for rate in (0, 0.5)] for width in (7, 8)},
    }


def test_override_adds_or_removes_choose():
    assert format_settings(compile_spec("", "y.net=choose(linear, mlp(4))").base) == ["net = linear", "net = mlp(4)"]
    fixed = compile_spec("train { epochs = choose(1, 2) }", "train.epochs=7").base
    assert not fixed.candidates
    assert fixed.stages[0].options.epochs == 7


def test_ineffective_choose_is_dropped():
    overridden_default = "defaults layer { net = choose(mlp(1), mlp(2)) }\nlayer shared { net = auto }\n"
    assert not compile_spec(overridden_default + "task y { weight = choose(1, 1.0) }").base.candidates
    assert format_settings(compile_spec(overridden_default + "task y { weight = choose(1, 2) }").base) == [
        "weight = 1",
        "weight = 2",
    ]


def test_fixed_choice_is_not_ablation():
    spec = compile_spec("""layer shared { net = choose(mlp(4), mlp(8)) }
        variant first { layer shared { net = mlp(4) } }
        variant small from first { drop a, b }""")
    assert not spec.warnings
    assert not find_dropped_tasks(spec.base, spec.plans["small"])
    assert find_confounds(spec.base, spec.plans["small"])[0] == "`net` of shared"
    flat = add_ablations(spec).plans["flat"]
    assert format_settings(flat) == format_settings(spec.base)
    assert find_dropped_tasks(spec.base, flat) == ("a", "b")


def test_spare_neurons_follow_base_candidate():
    plans = compile_spec(
        "task a { epsilon = choose(none, 1.1) }\nvariant less { drop b }\nvariant flat { drop a, b }"
    ).plans
    assert [set(candidate.layers_with_spare_neurons) for candidate in plans["less"].candidates] == [set(), {"shared"}]
    assert plans["flat"].layers_with_spare_neurons == {"shared"}


def test_candidate_limit_precedes_expansion():
    with pytest.raises(SpecError, match="over the limit of 100"):
        compile_spec(f"task y {{ net = mlp({', '.join(['choose(1, 2)'] * 150)}) }}")


def test_commands_show_all_choices(cli, tmp_path):
    text = "task y { net = choose(linear, mlp(4)) }\ntask a { epsilon = choose(none, 1.1) }\n"
    (tmp_path / "s.tg").write_text(HEADER + text)
    plan, drawing = (" ".join(cli(command, tmp_path / "s.tg")[1].split()) for command in ("check", "viz"))
    assert "4 candidates" in plan
    assert "epsilon = choose(none, 1.1)" in plan
    assert "choose(linear, mlp(4," in plan
    assert "linear or mlp(4)" in drawing
    assert "no ε or ε = 1.1" in drawing
    assert "Stage pretrain: a" in drawing
    assert format_spec(Source("s.tg", text.replace(", ", " ,").replace("(", "( "))) == text
