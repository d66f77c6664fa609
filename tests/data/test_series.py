"""A time series stops the default split, and a table that is merely sorted does not."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_moons

import taskgraph
from taskgraph.diagnostics import SpecError
from taskgraph.features.prepare import prepare_variants

ROW_COUNT = 600


def read_dataset(frame, data="", inputs='"x*"', task=""):
    spec = taskgraph.loads(f'data "t.csv" {{ {data} }}\ninput x = {inputs}\ntask y <- x {{ {task} }}').spec
    (variant,), warnings = prepare_variants(spec, [spec.base], frame)
    return variant.dataset, [warning.message for warning in warnings]


def make_frame(features, y, **columns):
    return pd.DataFrame(features).add_prefix("x").assign(y=y, **columns)


def format_dates(days):
    return (pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D")).astype(str)


def simulate_walk(rng, row_count=ROW_COUNT, noise=0.0, feature_count=4):
    values = rng.normal(size=(row_count, feature_count + 1)).cumsum(0)
    values += noise * rng.normal(size=values.shape)
    return make_frame(values[:, 1:], values[:, 0])


def simulate_dated_walk(rng):
    return simulate_walk(rng).assign(when=format_dates(np.arange(ROW_COUNT)))


def simulate_panel(rng, count=10, length=80):
    series = [simulate_walk(rng, length).assign(store=f"s{index}", when=np.arange(length)) for index in range(count)]
    return pd.concat(series, ignore_index=True).assign(when=lambda frame: format_dates(frame["when"].to_numpy()))


def simulate_replicates(rng):
    frame = simulate_dated_walk(rng).loc[np.arange(ROW_COUNT).repeat(2)].reset_index(drop=True)
    frame.iloc[:, :4] += rng.normal(0, 0.1, (len(frame), 4))
    return frame


def simulate_sample(rng, row_count=ROW_COUNT, noise=0.3):
    features = rng.normal(size=(row_count, 4))
    return make_frame(features, features[:, 0] + np.sin(3 * features[:, 1]) + noise * rng.normal(size=row_count))


def simulate_clusters(rng, count, separation=3.0, row_count=ROW_COUNT):
    clusters = np.sort(rng.integers(count, size=row_count))
    features = separation * rng.normal(size=(count, 4))[clusters] + rng.normal(size=(row_count, 4))
    y = 2 * rng.normal(size=count)[clusters] + rng.normal(size=row_count)
    return make_frame(features, y, site=[f"s{cluster}" for cluster in clusters])


def cut_label(frame, count):
    return frame.assign(y=pd.qcut(frame["y"], count, labels=list("abcdef")[:count]).astype(str))


STORE = {"inputs": '"x*", "store"'}
SITE = {"inputs": '"x*", "site"'}
SERIES = {
    "no time": (simulate_walk, "forward(3)", {}),
    "noisy": (lambda rng: simulate_walk(rng, noise=2), "forward(3)", {}),
    "short": (lambda rng: simulate_walk(rng, 150), "forward(3)", {}),
    "long": (lambda rng: simulate_walk(rng, 20_000), "forward(3)", {}),
    "smooth": (lambda rng: simulate_walk(rng).rolling(20).mean().dropna(), "forward(3)", {}),
    "two classes": (lambda rng: cut_label(simulate_walk(rng), 2), "forward(3)", {}),
    "one change of class": (lambda rng: simulate_walk(rng).assign(y=np.arange(ROW_COUNT) > 350), "forward(3)", {}),
    "five classes": (lambda rng: cut_label(simulate_walk(rng), 5), "forward(3)", {}),
    "among noise": (
        lambda rng: simulate_walk(rng).assign(**{f"xn{index}": rng.normal(size=ROW_COUNT) for index in range(30)}),
        "forward(3)",
        {},
    ),
    "blank time": (
        lambda rng: simulate_walk(rng).assign(day=[0, None, *range(2, ROW_COUNT)]),
        "forward(3)",
        {},
    ),
    "shuffled": (lambda rng: simulate_dated_walk(rng).sample(frac=1, random_state=0), 'forward("when", 3)', {}),
    "newest first": (lambda rng: simulate_dated_walk(rng)[::-1], 'forward("when", 3)', {}),
    "shuffled counter": (
        lambda rng: simulate_walk(rng).assign(q=np.arange(ROW_COUNT)).sample(frac=1, random_state=0),
        'forward("q", 3)',
        {},
    ),
    "with a counter": (lambda rng: simulate_walk(rng, noise=2).assign(xc=np.arange(ROW_COUNT)), "forward(", {}),
    "per": (simulate_replicates, 'forward("when", 3)', {"task": 'per = "when"'}),
    "group": (simulate_replicates, 'forward("when", 3)', {"data": 'group = "when"'}),
    "random group": (
        lambda rng: simulate_walk(rng).assign(g=rng.integers(30, size=ROW_COUNT)),
        "forward(3)",
        {"data": 'group = "g"'},
    ),
    "weekly group": (
        lambda rng: simulate_walk(rng).assign(g=np.arange(ROW_COUNT) // 7),
        "forward(",
        {"data": 'group = "g"'},
    ),
    "panel": (simulate_panel, 'forward("when", 3)', STORE),
    "wide panel": (lambda rng: simulate_panel(rng, 100, 30), 'forward("when", 3)', STORE),
    "undated panel": (lambda rng: simulate_panel(rng).drop(columns="when"), "forward(3)", STORE),
    "interleaved panel": (
        lambda rng: simulate_panel(rng).sort_values(["when", "store"]).drop(columns="when"),
        "forward(3)",
        STORE,
    ),
}
SAMPLES = {
    "unsorted": (lambda rng: simulate_sample(rng).assign(when=format_dates(np.arange(ROW_COUNT))), {}),
    "by label": (lambda rng: simulate_sample(rng).sort_values("y"), {}),
    "by class": (lambda rng: cut_label(simulate_sample(rng), 6).sort_values("y"), {}),
    "by class, along curves": (lambda rng: make_frame(*make_moons(500, shuffle=False, noise=0.1, random_state=0)), {}),
    "alternating classes": (lambda rng: make_frame(np.sin(np.arange(120)), ["a", "b"] * 60), {}),
    "by input": (lambda rng: simulate_sample(rng).sort_values("x1"), {}),
    "by input, no noise": (lambda rng: simulate_sample(rng, noise=0).sort_values("x1"), {}),
    "by input, large": (lambda rng: simulate_sample(rng, 20_000).sort_values("x1"), {}),
    "by two inputs": (lambda rng: simulate_sample(rng).round({"x0": 0}).sort_values(["x0", "x1"]), {}),
    "by hidden column": (lambda rng: simulate_sample(rng).sort_values("x0").drop(columns="x0"), {}),
    "by site and label": (lambda rng: simulate_clusters(rng, 6).sort_values(["site", "y"]), SITE),
    "by site and input": (lambda rng: simulate_clusters(rng, 6).sort_values(["site", "x0"]), SITE),
    "unmarked clusters": (lambda rng: simulate_clusters(rng, 8).drop(columns="site"), {}),
    "cluster classes": (lambda rng: cut_label(simulate_clusters(rng, 8), 3).drop(columns="site"), {}),
    "many sites": (lambda rng: simulate_clusters(rng, 40), SITE),
    "overlapping sites": (lambda rng: simulate_clusters(rng, 20, 0.7), SITE),
    "sites with equal inputs": (lambda rng: simulate_clusters(rng, 30, 0), SITE),
    "large table of sites": (lambda rng: simulate_clusters(rng, 200, 0.5, 20_000), SITE),
    "dated sites": (lambda rng: simulate_clusters(rng, 8).assign(when=format_dates(np.arange(ROW_COUNT))), SITE),
    "grouped panel": (lambda rng: simulate_panel(rng, 30), {"data": 'group = "store"'}),
}


@pytest.mark.parametrize("name", SERIES)
def test_series_stops(name):
    simulate, split, options = SERIES[name]
    with pytest.raises(SpecError, match="is a series") as error:
        read_dataset(simulate(np.random.default_rng(0)), **options)
    assert f"split = {split}" in error.value.diagnostics[0].hint


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("row_count", "feature_count"), [(400, 1), (80, 4)])
def test_weak_walk_stops(row_count, feature_count, seed):
    with pytest.raises(SpecError, match="is a series"):
        read_dataset(simulate_walk(np.random.default_rng(seed), row_count, feature_count=feature_count))


@pytest.mark.parametrize("name", SAMPLES)
def test_sorted_sample_trains(name):
    simulate, options = SAMPLES[name]
    dataset, warnings = read_dataset(simulate(np.random.default_rng(0)), **options)
    assert len(dataset.folds) == 5
    assert not warnings


def test_forward_follows_file_order():
    dataset, _ = read_dataset(simulate_walk(np.random.default_rng(0)), "split = forward(3)")
    for period, fold in enumerate(dataset.folds, 1):
        assert fold.training.tolist() == list(range(150 * period))
        assert fold.test.tolist() == list(range(150 * period, 150 * (period + 1)))
