"""The shipped specs against the papers' descriptions of their models."""

import math
from pathlib import Path

import pandas as pd
import pytest

from taskgraph.api.specs import load_spec
from taskgraph.graph.plan import list_key_columns, matches_wildcard

ROOT = Path(__file__).resolve().parents[2]
MODALITIES = {"audio", "video", "words"}
TRAITS = set("OCEAN")


@pytest.fixture(scope="module")
def pom():
    return load_spec(ROOT / "specs/pom.tg").plans


@pytest.fixture(scope="module")
def cxd():
    return load_spec(ROOT / "specs/cxd.tg").plans


def get_feed_names(plan, node):
    return set(map(str, plan.nodes[node].feeds))


@pytest.mark.parametrize(
    "path", ["specs/pom.tg", "specs/cxd.tg", "benchmarks/papers/hazumi.tg", "benchmarks/papers/open_deception.tg"]
)
def test_variants_match_table_columns(path, request):
    spec = load_spec(ROOT / path)
    assert not spec.warnings
    if path.startswith("benchmarks"):
        request.getfixturevalue("real_data")
    table = pd.read_csv(spec.base.data.file)
    for plan in spec.plans.values():
        options = plan.data.options
        required_columns = [*list_key_columns(options), *options.by, *(task.label for task in plan.tasks.values())]
        required_columns += [source.column for node in plan.inputs.values() for source in node.sources]
        assert [name for name in required_columns if not any(matches_wildcard(name, column) for column in table)] == []
        assert not options.mix or options.mix.value in set(table[options.mix.column])
        assert not options.where or set(options.where.values) <= set(table[options.where.column])


def test_pom_always_predicts_persuasion(pom):
    assert {plan.goals for plan in pom.values()} == {("persuasion",)}


def test_pom_gates_only_hio(pom):
    gated_variants = {name for name, plan in pom.items() if any(task.options.is_gated for task in plan.tasks.values())}
    assert gated_variants == {"base", "text_only", "semi"}
    assert get_feed_names(pom["base"], "persuasion") == {"passion", "credibility", "hidden(direct)"}
    assert pom["semi_stacking"].tasks["passion"].options.frozen
    assert pom["ungated"].tasks["passion"].options.epsilon == math.inf


def test_pom_multitask_shares_layer(pom):
    for name, extra_feeds in ("multitask", set()), ("multitask_hierarchy", {"passion", "credibility"}):
        plan = pom[name]
        assert [set(stage.tasks) for stage in plan.stages] == [{"passion", "credibility", "persuasion"}]
        assert get_feed_names(plan, "shared") == MODALITIES
        assert get_feed_names(plan, "passion") == get_feed_names(plan, "credibility") == {"shared"}
        assert get_feed_names(plan, "persuasion") == {"shared", *extra_feeds}


def test_pom_binary_omits_neutral(pom):
    assert pom["binary"].tasks["persuasion"].options.classes.names == ("negative", "_", "positive")
    assert get_feed_names(pom["binary"], "persuasion") == MODALITIES


@pytest.mark.parametrize(
    ("variant", "trunk_feeds", "trait_feeds", "tasks"),
    [
        ("baseline", {"speech"}, {"trunk"}, TRAITS),
        ("early", {"speech", "known"}, {"trunk"}, TRAITS),
        ("late", {"speech"}, {"trunk", "known"}, TRAITS),
        ("mtl", {"speech"}, {"trunk"}, TRAITS | {"gender", "l1"}),
        ("mtl_late", {"speech"}, {"trunk", "gender", "l1"}, TRAITS | {"gender", "l1"}),
        ("female_share[0.25]", {"speech"}, {"trunk"}, TRAITS),
    ],
)
def test_cxd_personality_models(cxd, variant, trunk_feeds, trait_feeds, tasks):
    plan = cxd[variant]
    assert get_feed_names(plan, "trunk") == trunk_feeds
    assert get_feed_names(plan, "O") == trait_feeds
    assert set(plan.tasks) == tasks
    assert set(plan.goals) == TRAITS


@pytest.mark.parametrize(
    ("variant", "extra_feeds"),
    [("base", TRAITS | {"gender", "l1"}), ("no_demographics", TRAITS), ("lie_baseline", set())],
)
def test_cxd_deception_models(cxd, variant, extra_feeds):
    assert get_feed_names(cxd[variant], "lie") == {"trunk", *extra_feeds}
    assert cxd[variant].goals == ("lie",)
