"""Wildcards leave out identifiers and labels under another name, and keep strong predictors."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import taskgraph
from taskgraph.features.prepare import prepare_variants

ROW_COUNT = 400


def read_input_columns(frame, inputs='"*"'):
    spec = taskgraph.loads(f'data "t.csv" {{ group = none }}\ninput x = {inputs}\ntask y <- x').spec
    (variant,), _ = prepare_variants(spec, [spec.base], frame)
    return {column for blocks in variant.blocks.values() for block in blocks for column in block.columns}


def corrupt(rng, values, fraction):
    """Replace `fraction` of `values` by other values of the column."""
    values = pd.Series(values).copy()
    for row in rng.choice(len(values), int(fraction * len(values)), replace=False):
        values[row] = rng.choice(values[values != values[row]].to_numpy())
    return values


def blank(rng, values):
    return pd.Series(values).mask(rng.random(len(values)) < 0.1)


@cache
def simulate_cases(seed=0):
    """Return (label, column) pairs by name: those that leak, and those that do not."""
    rng = np.random.default_rng(seed)
    rows = np.arange(ROW_COUNT)
    status = pd.Series(rng.choice(["dead", "alive"], ROW_COUNT))
    is_dead = (status == "dead").astype(int)
    species = pd.Series(rng.choice(list("abcde"), ROW_COUNT))
    rating = pd.Series(rng.integers(1, 6, ROW_COUNT))
    amount = pd.Series(rng.normal(70, 12, ROW_COUNT))
    noise = rng.normal(size=ROW_COUNT)
    sorted_status = np.sort(status)
    integers = rng.choice(900_000, ROW_COUNT, replace=False)
    leaks = {
        "recoded": (status, is_dead),
        "renamed": (status, status.map({"dead": "deceased", "alive": "living"})),
        "errors and blanks": (status, blank(rng, corrupt(rng, is_dead, 0.02))),
        "sentence": (status, "Patient-" + status.str.upper() + "/" + (rows % 90).astype(str)),
        "blank for one class": (status, pd.Series(noise).where(is_dead == 1)),
        "permuted codes": (species, corrupt(rng, species.map(dict(zip("abcde", [3, 9, 1, 7, 4], strict=True))), 0.02)),
        "binned rating": (rating, np.where(rating > 3, "good", "poor")),
        "rescaled": (amount, 32 - 1.8 * amount),
        "logarithm": (amount, blank(rng, corrupt(rng, np.log(amount), 0.02))),
        "both rounded": (amount.round(1), (2.2046 * amount).round(1)),
        "rounded": (amount, amount.round()),
        "threshold": (amount, (amount > 75).astype(int)),
        "named bins": (
            amount,
            corrupt(rng, pd.qcut(amount, 4, labels=["low", "fair", "high", "top"]).astype(str), 0.02),
        ),
        "with a prefix": (amount, "kg" + amount.round().astype(int).astype(str)),
        "shuffled serial numbers": (status, 1000 + rng.permutation(ROW_COUNT)),
        "serial numbers by class": (status, rng.permutation(2 * ROW_COUNT)[:ROW_COUNT] + 5000 * is_dead),
        "serial numbers with blanks": (status, blank(rng, rows)),
        "sparse ascending numbers": (sorted_status, np.sort(integers)),
        "long codes": (status, 10_000_000 + 97 * integers),
        "string codes": (status, [f"{number:x}z" for number in integers]),
    }
    predictors = {
        "accurate test": (status, corrupt(rng, is_dead, 0.06)),
        "separating measurement": (status, 8 * is_dead + noise),
        "thresholded input": (amount > 70, amount),
        "finer category": (species.isin(["a", "b"]), species),
        "trait of one class": (species, (species == "a").astype(int)),
        "precise measurement": (amount, amount + 0.4 * noise),
        "overlapping categories": (4 * is_dead + noise, status),
        "separated categories": (8 * is_dead + noise, status),
        "separated doses": (5 * rating + noise, rating),
        "distinct amounts": (integers / 3e5 + noise, integers),
        "sorted amounts": (np.sort(integers) / 3e5 + noise, np.sort(integers)),
        "unrelated amounts": (status, integers),
    }
    return leaks, predictors


def make_frame(label, column):
    return pd.DataFrame({"x": np.sin(np.arange(ROW_COUNT) ** 2), "q": column, "y": label})


@pytest.mark.parametrize("name", simulate_cases()[0])
def test_leak_is_excluded(name):
    assert read_input_columns(make_frame(*simulate_cases()[0][name])) == {"x"}


@pytest.mark.parametrize("name", simulate_cases()[1])
def test_predictor_is_kept(name):
    assert read_input_columns(make_frame(*simulate_cases()[1][name])) == {"x", "q"}


def test_named_proxy_is_kept():
    assert read_input_columns(make_frame(*simulate_cases()[0]["recoded"]), '"*", "q"') == {"x", "q"}


def test_one_hot_label_is_excluded():
    species, _ = simulate_cases()[1]["trait of one class"]
    frame = make_frame(species, 0).drop(columns="q").join(pd.get_dummies(species, dtype=int, drop_first=True))
    assert read_input_columns(frame) == {"x"}


def test_proxy_in_long_parquet(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(12_000, 3)), columns=["x0", "x1", "y"])
    frame.assign(x2=3 * frame["y"]).to_parquet(tmp_path / "t.parquet")
    (tmp_path / "s.tg").write_text('data "t.parquet"\ninput x = "x*"\ntask y <- x')
    spec = taskgraph.load(tmp_path / "s.tg").spec
    (variant,), _ = prepare_variants(spec, [spec.base])
    assert '"x2" (restates the label "y")' in variant.dataset.notes[0]
    assert "x1" not in variant.dataset.notes[0]
