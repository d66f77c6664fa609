"""The variants that `--ablate` adds to a spec."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reporting.builders import parse_spec

from taskgraph.api.specs import load_spec
from taskgraph.graph.ablations import add_ablations, find_dropped_tasks
from taskgraph.graph.spec import build_spec

SPEC_DIRECTORY = Path(__file__).parents[2] / "specs"


def format_feeds(plan, name):
    return [("each " if feed.each else "") + str(feed) for feed in plan.nodes[name].feeds]


@pytest.mark.parametrize(
    ("body", "variant", "expected"),
    [
        ("task a <- x\ntask b <- a\ntask y <- b", "flat", ["x"]),
        ("task a <- x\ntask b <- hard(a)\ntask y <- x, b", "without_b", ["x", "hard(a)"]),
        ('input z = "z"\ntask a <- z\ntask y <- x, a', "flat", ["x", "z"]),
        ("task a, b <- x\ntask y <- a, b", "without_a", ["b"]),
        ('input z = "z"\ntask a <- each(x, z)\ntask y <- hidden(a)', "flat", ["each x", "each z"]),
        ('input z = "z"\ntask a <- each(x, z)\nlayer l <- a\ntask y <- l', "flat", ["l"]),
        ("task a <- x\nlayer idle <- a\ntask y <- a\nvariant v { task y <- idle }", "flat", ["x"]),
        ("layer l <- x\ntask a, y <- l\ntrain { goal = y }", "flat", ["l"]),
    ],
)
def test_goal_inherits_lost_feeds(body, variant, expected):
    assert format_feeds(add_ablations(parse_spec(body)).plans[variant], "y") == expected


@settings(max_examples=25)
@given(st.data())
def test_only_named_tasks_dropped(data):
    names = ["x", "z"]
    lines = ['input z = "z"']
    for index in range(5):
        sources = data.draw(st.lists(st.sampled_from(names), min_size=1, max_size=3, unique=True))
        kind = data.draw(st.sampled_from(["task", "task", "layer"])) if index < 4 else "task"
        forms = ["{}", "hard({})", "oof({})", "hidden({})"]
        feeds = [data.draw(st.sampled_from(forms)).format(name) if "task" in name else name for name in sources]
        names.append(f"{kind}{index}")
        lines.append(f"{kind} {names[-1]} <- {', '.join(feeds)}")
    ablated = add_ablations(parse_spec("\n".join(lines)))
    base, *ablations = ablated.plans.values()
    intermediate_tasks = set(base.tasks) - set(base.goals)
    expected = {frozenset([name]) for name in intermediate_tasks}
    if intermediate_tasks:
        expected.add(frozenset(intermediate_tasks))
    assert {frozenset(base.tasks.keys() - plan.tasks.keys()) for plan in ablations} == expected
    for plan in ablations:
        assert plan.goals == base.goals
        assert set(find_dropped_tasks(base, plan)) == base.tasks.keys() - plan.tasks.keys()
        for goal in base.goals:
            assert plan.find_upstream([goal]) == base.find_upstream([goal]) & plan.nodes.keys()
            assert plan.find_upstream([goal]) >= base.find_upstream([goal]) & {"x", "z"}


def test_ablated_source_round_trips():
    ablated = add_ablations(load_spec(SPEC_DIRECTORY / "pom.tg", ["train.epochs=2"], "mine.csv"))
    flat = ablated.plans["flat"]
    assert (flat.data.file, flat.train.epochs) == (Path("mine.csv"), 2)
    assert build_spec(ablated.source, SPEC_DIRECTORY).plans.keys() == ablated.plans.keys()


def test_existing_variants_are_kept():
    body = "task a <- x\ntask y <- x, a\n"
    assert list(add_ablations(parse_spec(body + "variant mine { drop a }")).plans) == ["base", "mine"]
    ablated = add_ablations(parse_spec(body + "variant flat { drop a\ntask y { net = linear } }"))
    assert [find_dropped_tasks(ablated.base, plan) for plan in ablated.plans.values()] == [(), (), ("a",)]
    assert list(ablated.plans) == ["base", "flat", "flat_2"]


def test_nothing_to_ablate_warns():
    assert "nothing to ablate" in add_ablations(parse_spec("task y <- x")).warnings[-1].message
