"""The semantics of statements, variants, sweeps and overrides."""

import math
from pathlib import Path

import pytest

from taskgraph.diagnostics import Source, SpecError
from taskgraph.graph.options.data_options import NO_GROUP
from taskgraph.graph.spec import build_spec

HEADER = 'data "t.csv"\ninput x = "x_*"\ninput w = "w_*"\n'
CHAIN = """
let middle = a, b
layer shared <- x, w
task middle <- shared { epsilon = 1.1, label = "m" }
task goal <- shared, middle
"""


def compile_spec(text, *overrides, header=HEADER):
    return build_spec(Source("s.tg", header + text), Path("project"), overrides)


def format_feeds(plan, name):
    return [f"each {feed}" if feed.each else str(feed) for feed in plan.nodes[name].feeds]


def list_stages(plan):
    return [(stage.name, *stage.tasks) for stage in plan.stages]


def get_first_error(text, *overrides):
    with pytest.raises(SpecError) as error_info:
        compile_spec(text, *overrides)
    return error_info.value.diagnostics[0].message


def test_defaults_are_filled_in():
    plan = compile_spec("task y <- x, w").base
    assert plan.data.file == Path("project/t.csv")
    assert str(plan.data.options.split) == "folds(5)"
    assert plan.tasks["y"].label == "y"
    assert plan.goals == ("y",)
    assert list_stages(plan) == [("joint", "y")]


def test_statement_order_is_irrelevant():
    """Only stages depend on the order of statements."""
    lines = [*CHAIN.strip().split("\n"), "task a { epsilon = 2 }", "defaults task { weight = 3, epsilon = 4 }"]
    for ordered_lines in lines, lines[::-1]:
        tasks = compile_spec("\n".join(ordered_lines)).base.tasks
        assert {name: (task.options.epsilon, task.options.weight) for name, task in tasks.items()} == {
            "a": (2, 3),
            "b": (1.1, 3),
            "goal": (4, 3),
        }


@pytest.mark.parametrize(
    "word",
    ["data", "task", "variant", "from", "train", "drop", "let", "each", "hidden", "sweep", "label", "base", "inf"],
)
def test_no_word_is_reserved(word):
    text = f"""
    layer {word} <- x
    task y <- w,
      {word}
    task z <- each(
      {word}, w)
    variant v {{
      drop {word}
    }}"""
    spec = compile_spec(text)
    assert format_feeds(spec.base, "y") == ["w", word]
    assert format_feeds(spec.plans["v"], "z") == ["w"]
    if word != "base":
        text = f"task y <- x\nvariant {word} {{ task y <- w }}\nvariant v from {word} {{}}"
        assert format_feeds(compile_spec(text).plans["v"], "y") == ["w"]


def test_all_feed_kinds():
    plan = compile_spec("task a, b <- x\ntask y <- a, hidden(a), hard(b), detach(b), truth(a), each(x, oof(b))").base
    assert format_feeds(plan, "y") == ["a", "hidden(a)", "hard(b)", "detach(b)", "truth(a)", "each x", "each oof(b)"]


def test_nested_and_bracketed_lists():
    plan = compile_spec("let one = x\nlet both = [one, w]\ntask a <- each(both)\ntask b <- [both, a]").base
    assert format_feeds(plan, "a") == ["each x", "each w"]
    assert format_feeds(plan, "b") == ["x", "w", "a"]


def test_variant_redefines_list():
    plan = compile_spec(CHAIN + "variant v { let middle = b, c }").plans["v"]
    assert format_feeds(plan, "goal") == ["shared", "b", "c"]


def test_cut_point_edges():
    cut_points = compile_spec("task y <- x { classes = low<-1<=_<=5<high }").base.tasks["y"].options.classes
    assert cut_points.names == ("low", "_", "high")
    assert cut_points.edges == (-1, math.nextafter(5, 6))


def test_list_continues_after_comma():
    options = compile_spec('task y <- x\ndata {\n by = "a",\n "b"\n id = "c", missing = "?" }').base.data.options
    assert options.by == ("a", "b")
    assert options.id == "c"
    assert options.missing == ("?",)


def test_file_joined_twice():
    text = 'task y <- x\njoin "j.xlsx" { on = "k", sheet = "A" }\njoin "j.xlsx" { on = "k", sheet = "B" }'
    assert [join.options.sheet for join in compile_spec(text).base.data.joins] == ["A", "B"]


def test_option_equality_ignores_spans():
    tasks = compile_spec(
        "task a <- x { net = mlp(5) }\ntask b <- w { net = mlp(5) }\ntask c <- w { net = mlp(6) }"
    ).base.tasks
    assert tasks["a"].options == tasks["b"].options != tasks["c"].options
    assert len({task.options for task in tasks.values()}) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("task a <- x { epsilon = inf }\ntask y <- a", [("pretrain", "a"), ("joint", "a", "y")]),
        ("task a <- x\ntask b <- a { frozen = true }\ntask y <- b", [("pretrain", "a", "b"), ("joint", "a", "b", "y")]),
        (
            "task a <- x\ntask b <- oof(a)\ntask y <- oof(b)",
            [("pretrain", "a"), ("pretrain2", "b"), ("joint", "a", "b", "y")],
        ),
    ],
)
def test_default_stages(text, expected):
    assert list_stages(compile_spec(text).base) == expected


def test_stage_options_override_train():
    for text in "stage pretrain = middle { epochs = 3 }\nstage last = goal", "stage pretrain { epochs = 3 }":
        plan = compile_spec(f"{CHAIN}train {{ epochs = 9, batch = 8 }}\n{text}").base
        assert [(stage.options.epochs, stage.options.batch) for stage in plan.stages] == [(3, 8), (9, 8)]


def test_feeds_replace_options_merge():
    spec = compile_spec(CHAIN + "variant v { task a <- x { weight = 2 } }")
    options = spec.plans["v"].tasks["a"].options
    assert format_feeds(spec.plans["v"], "a") == ["x"]
    assert options.weight == 2
    assert options.epsilon == 1.1
    assert format_feeds(spec.base, "a") == ["shared"]
    assert spec.base.tasks["a"].options.weight is None


def test_variant_resets_option():
    text = 'data { group = "g" }\nvariant v {\n data { group = none }\n task middle { epsilon = none, label = auto } }'
    plan = compile_spec(CHAIN + text).plans["v"]
    assert plan.data.options.group == NO_GROUP
    assert plan.tasks["a"].label == "a"
    assert list_stages(plan) == [("joint", "a", "b", "goal")]
    assert get_first_error(CHAIN + "train { patience = none }") == "`patience` cannot be `none`"


def test_drop_removes_all_references():
    text = """
    stage first = middle
    stage last = goal
    train { goal = [middle, goal] }
    variant v { drop middle }
    variant u from v { task middle <- x { weight = 2 } }
    """
    for plan in compile_spec(CHAIN + text).select(["v", "u"]):
        assert list(plan.nodes) == ["x", "w", "shared", "goal"]
        assert format_feeds(plan, "goal") == ["shared"]
        assert list_stages(plan) == [("last", "goal")]
        assert plan.goals == ("goal",)
        assert plan.train.goal == ("goal",)


def test_dropped_name_is_redeclared():
    plan = compile_spec(CHAIN + 'variant v {\n input a = "known"\n drop a\n task b <- a }').plans["v"]
    assert list(plan.inputs) == ["x", "w", "a"]
    assert format_feeds(plan, "goal") == ["shared", "b"]
    assert format_feeds(plan, "b") == ["a"]


def test_drop_survives_restating_parent():
    text = CHAIN + "variant d { drop a }\nvariant r { task a <- x }\nvariant v from d, r {}\nvariant u from r, d {}"
    assert [list(plan.tasks) for plan in compile_spec(text).select(["v", "u"])] == [["b", "goal"]] * 2


def test_parent_precedence():
    """Later parents win, and a shared ancestor applies once."""
    text = """
    task y <- x, w
    variant root { train { epochs = 1, batch = 1, seeds = 1 } }
    variant left from root { train { epochs = 2, batch = 2 } }
    variant right from root { train { epochs = 3 } }
    variant both from left, right { train { seeds = 4 } }
    """
    train = compile_spec(text).plans["both"].train
    assert train.epochs == 3
    assert train.batch == 2
    assert train.seeds == 4


def test_sweeps_multiply():
    spec = compile_spec(
        CHAIN + "variant v { task a { weight = sweep(0.5, 2), net = mlp(4, dropout = sweep(0, 0.1)) } }"
    )
    assert list(spec.plans) == ["base", "v[0.5,0]", "v[0.5,0.1]", "v[2,0]", "v[2,0.1]"]
    plan = spec.plans["v[2,0.1]"]
    assert plan.tasks["a"].options.weight == 2
    assert plan.tasks["a"].options.net.dropout == 0.1
    assert plan.sweep.values == (("weight", "2"), ("dropout", "0.1"))
    assert len(spec.select(["v"])) == 4


def test_sweep_over_feeds():
    spec = compile_spec("task y <- x\nvariant v { task y <- sweep(w, [x,w], each(x,w)) }")
    assert {name: format_feeds(plan, "y") for name, plan in spec.plans.items()} == {
        "base": ["x"],
        "v[w]": ["w"],
        "v[[x, w]]": ["x", "w"],
        "v[each(x, w)]": ["each x", "each w"],
    }


def test_child_inherits_sweep():
    text = """
    variant v { task a { weight = sweep(2, 3) } }
    variant kept from v { task b { weight = 4 } }
    variant fixed from v { task a { weight = 4 } }
    """
    assert list(compile_spec(CHAIN + text).plans) == ["base", "v[2]", "v[3]", "kept[2]", "kept[3]", "fixed"]


def test_reserved_columns_cover_variants():
    spec = compile_spec('task y <- x, w\ndata { id = "i" }\nvariant v {\n data { split = folds("f") }\n task z <- x }')
    assert spec.reserved_columns == {"i", "f", "y", "z"}


@pytest.mark.parametrize(
    ("override", "get_value", "expected"),
    [
        ("train.epochs=5", lambda plan: plan.stages[0].options.epochs, 5),
        ("train.optimizer=sgd(0.5, momentum=0.9)", lambda plan: plan.train.optimizer.momentum, 0.9),
        ("train.goal=a,goal", lambda plan: plan.goals, ("a", "goal")),
        ("pretrain.epochs=2", lambda plan: [stage.options.epochs for stage in plan.stages], [2, 7]),
        ("middle.epsilon=inf", lambda plan: plan.tasks["b"].options.epsilon, math.inf),
        ("task.a.label=attr_*", lambda plan: plan.tasks["a"].label, "attr_*"),
        ("a.classes=lo<2<=hi", lambda plan: plan.tasks["a"].options.classes.edges, (2,)),
        ("defaults.task.net=linear", lambda plan: plan.tasks["goal"].options.net.kind, "linear"),
        ("data.group=speaker id", lambda plan: plan.data.options.group, "speaker id"),
        ("data.by=sex,age", lambda plan: plan.data.options.by, ("sex", "age")),
        ("data.separator=;", lambda plan: plan.data.options.separator, ";"),
        ("data.decimal=,", lambda plan: plan.data.options.decimal, ","),
        ('data.split=folds("f")', lambda plan: plan.data.options.split_column, "f"),
    ],
)
def test_override_applies_last(override, get_value, expected):
    assert get_value(compile_spec(CHAIN + "variant v { train { epochs = 7 } }", override).plans["v"]) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epochs=5", "cannot read the setting `epochs=5`"),
        ("trian.epochs=5", "there is no `trian` with options to set"),
        ("train.epochs=0", "`epochs` cannot be `0`"),
        ("train.epochs=5, batch=3", "a setting holds one option"),
        ("train.optimizer=adam(1", "this `(` is never closed"),
    ],
)
def test_invalid_override(override, message):
    assert get_first_error(CHAIN, override) == message


def join_names(count, prefix="t"):
    return ", ".join(f"{prefix}{number}" for number in range(count))


def join_numbers(count):
    return ", ".join(map(str, range(1, count + 1)))


LONG_SWEEP = f"sweep({join_numbers(40)})"
SPECS_OVER_LIMITS = {
    "500,000 characters": "#" * 500_000,
    "20": "task y <- x { net = " + "[" * 5000,
    "2,000": f"task {join_names(2001)} <- x",
    "100": "task y <- x\n" + "".join(f"stage s{number} = y\n" for number in range(101)),
    "1,000": f"task y <- x\nvariant v {{ train {{ epochs = {LONG_SWEEP}, batch = {LONG_SWEEP} }} }}",
    "200,000 names": f"task {join_names(900)} <- x\ntask {join_names(900, 'u')} <- {join_names(900)}",
    "200,000 names and": "let l0 = x\ntask y <- l18\n"
    + "".join(f"let l{index + 1} = l{index}, l{index}\n" for index in range(18)),
}


@pytest.mark.parametrize("limit", SPECS_OVER_LIMITS)
def test_limits(limit):
    assert f"limit of {limit}" in get_first_error(SPECS_OVER_LIMITS[limit])


def test_long_chain_within_limits():
    plan = compile_spec("task t0 <- x, w\n" + "".join(f"task t{index + 1} <- t{index}\n" for index in range(1200))).base
    assert plan.goals == ("t1200",)


def test_diagnostic_count_is_limited():
    warnings = compile_spec("task y <- x, w\n" + "".join(f"let l{number} = y\n" for number in range(60))).warnings
    assert [warning.message for warning in warnings[49:]] == ["nothing uses the list `l49`", "10 more warnings"]
    with pytest.raises(SpecError) as error_info:
        compile_spec(f"task y <- {join_names(5000)}")
    assert [error.message for error in error_info.value.diagnostics[49:]] == [
        "unknown node `t49`",
        "stopped after 50 errors",
    ]
