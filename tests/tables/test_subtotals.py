"""Rows that hold the sums or means of a block are left out, and ordinary rows are not."""

import numpy as np
import pandas as pd
import pytest

GENERATORS = {
    "amounts": lambda rng, shape: rng.uniform(10, 100, shape).round(1),
    "signed": lambda rng, shape: rng.normal(size=shape),
    "counts": lambda rng, shape: rng.poisson(6, shape).astype(float),
}


def simulate_report(statistics=("sum",), is_above=False, kind="amounts", sizes=(20,) * 12, column_count=3, seed=0):
    """Return blocks of rows named `r…`, each with one row named `北…` for each of `statistics`."""
    rng = np.random.default_rng(seed)
    parts = []
    for index, size in enumerate(sizes):
        block = pd.DataFrame(GENERATORS[kind](rng, (size, column_count)), [f"r{index}_{row}" for row in range(size)])
        summary = block.agg(list(statistics)).round(2).rename(lambda name, index=index: f"北{index}{name}")
        parts += [summary, block] if is_above else [block, summary]
    return pd.concat(parts).add_prefix("x").rename_axis("id")


def read_ids(load, frame):
    return load('data "t.csv"', {"t.csv": frame.to_csv()}).read_texts("id")


def get_ordinary_ids(frame):
    return [name for name in frame.index if name.startswith("r")]


@pytest.mark.parametrize("is_above", [False, True])
@pytest.mark.parametrize("statistics", [("sum",), ("mean",), ("sum", "mean")])
@pytest.mark.parametrize("kind", ["amounts", "counts"])
def test_subtotals_are_dropped(load, statistics, is_above, kind):
    frame = simulate_report(statistics, is_above, kind, sizes=(20, 7, 150, 3, 12, 30, 9, 14))
    assert read_ids(load, frame) == get_ordinary_ids(frame)


@pytest.mark.parametrize(
    "options",
    [
        {"column_count": 1},
        {"sizes": (6, 9, 1, 5, 2, 1, 8)},
        {"sizes": (2000, 1500)},
        {"kind": "signed"},
        {"kind": "signed", "statistics": ("mean",)},
    ],
)
def test_block_shapes(load, options):
    frame = simulate_report(**options)
    assert read_ids(load, frame) == get_ordinary_ids(frame)


def test_nested_subtotals(load):
    halves = [simulate_report(seed=seed).rename(lambda name, seed=seed: f"{name}_{seed}") for seed in range(3)]
    totals = [half.loc[get_ordinary_ids(half)].sum().to_frame("Razem").T for half in halves]
    frame = pd.concat([part for pair in zip(halves, totals, strict=True) for part in pair]).rename_axis("id")
    assert read_ids(load, frame) == get_ordinary_ids(frame)


def test_irregular_report(load):
    frame = simulate_report().drop(["北0sum", "北5sum"]).assign(year=2020)
    frame.loc["r3_4", "x1"] += 10  # edited after the subtotal was computed
    frame["ratio"] = frame["x0"] / frame["x2"]
    assert read_ids(load, frame) == get_ordinary_ids(frame)


def test_workbook_subtotals(load, tmp_path):
    frame = simulate_report()
    frame.to_excel(tmp_path / "t.xlsx")
    table = load('data "t.xlsx"')
    assert table.read_texts("id") == get_ordinary_ids(frame)
    assert "12 rows hold subtotals" in table.warnings[0].message


@pytest.mark.parametrize("column_count", [1, 2, 6])
@pytest.mark.parametrize(
    "simulate",
    [
        *GENERATORS.values(),
        lambda rng, shape: rng.integers(1, 6, shape),
        lambda rng, shape: rng.poisson(0.3, shape) * rng.integers(1, 4, shape),
        lambda rng, shape: rng.normal(size=shape).cumsum(0).round(1),
        lambda rng, shape: (rng.normal(size=(shape[0], 1)) * 9 + rng.normal(size=shape) / 4).round(),
        lambda rng, shape: rng.normal(size=shape).repeat(3, 0),
    ],
)
def test_ordinary_rows_stay(load, simulate, column_count):
    frame = pd.DataFrame(simulate(np.random.default_rng(0), (600, column_count))).add_prefix("x")
    frame = frame.rename(lambda row: f"r{row}").rename_axis("id")
    assert len(read_ids(load, frame)) == len(frame)
