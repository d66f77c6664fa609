"""New rows in another notation, unit or language."""

import warnings

import numpy as np
import pandas as pd
import pytest
from runs.sample import DICTIONARY, WORDS

import taskgraph
from taskgraph.tables import parts

SPEC = """data { split = none, group = "person" }
input x = "sex", "town", category("date"), "height", "kilos", "price", "flag", "seconds", "day", text("said")
task y <- x { net = linear }
train { members = 2, epochs = 1 }
"""


def simulate_table(row_count, seed=1):
    rng = np.random.default_rng(seed)
    columns = {
        "person": np.arange(row_count),
        "sex": rng.choice(["male", "female"], row_count),
        "town": [f"town {number}" for number in rng.integers(200, size=row_count)],
        "date": rng.choice(["2020-01-01", "2020-01-02"], row_count),
        "height": rng.normal(170, 10, row_count),
        "kilos": rng.normal(75, 12, row_count),
        "price": rng.lognormal(12, 0.4, row_count),
        "flag": (np.arange(row_count) % 100 == 0) * 1,
        "seconds": rng.integers(1_600_000_000, 1_600_900_000, row_count),
        "day": np.arange(row_count),
        "said": [" ".join(rng.choice(WORDS, 6)) + "." for _ in range(row_count)],
        "y": rng.normal(size=row_count),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return taskgraph.loads(SPEC).run(simulate_table(400), out=tmp_path_factory.mktemp("run"), jobs=1, quiet=True)


@pytest.fixture(scope="module")
def model(run):
    return run.model()


@pytest.fixture
def rows():
    return simulate_table(400)[:40]


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("sex", lambda values: values.str[0].str.upper()),
        ("height", lambda values: values / 100),
        ("height", lambda values: values * 0 - 999),
        ("kilos", lambda values: values * 2.2),
        ("price", lambda values: values / 1000),
        ("seconds", lambda values: values * 1000),
        ("said", lambda values: "Это другой язык."),
    ],
)
def test_drifted_column_requires_accept(run, rows, cli, tmp_path, column, change):
    rows.assign(**{column: change(rows[column])}).to_csv(tmp_path / "new.csv", index=False)
    status, out, stderr = cli("predict", run.folder, tmp_path / "new.csv")
    assert (status, out) == (2, "")
    assert f'--accept "{column}"' in stderr
    assert stderr.count("error:") == 1
    status, out, stderr = cli("predict", run.folder, tmp_path / "new.csv", "--accept", column)
    assert (status, len(out.splitlines())) == (0, 41)
    assert f'of 40 in "{column}"' in stderr


@pytest.mark.parametrize(
    ("column", "change", "count"),
    [
        ("sex", lambda values: values.mask(values.index < 15, "other"), 15),
        ("height", lambda values: values.mask(values.index < 8, 230), 8),
        ("town", lambda values: "new " + values, 40),
        ("date", lambda values: "2021-05-06", 40),
        ("seconds", lambda values: values + 10**8, 40),
        ("day", lambda values: values + 2000, 40),
    ],
)
def test_mild_drift_only_warns(run, rows, column, change, count):
    with pytest.warns(taskgraph.SpecWarning, match=f': {count} of 40 in "{column}"\n'):
        assert len(run.predict(rows.assign(**{column: change(rows[column])}))) == 40


def test_missing_word_vectors_stop(rows, tmp_path):
    (tmp_path / "words.txt").write_text("".join(f"{word} {index} {index % 3}\n" for index, word in enumerate(WORDS)))
    spec = SPEC.replace('text("said")', 'vectors("said", "words.txt")')
    run = taskgraph.loads(spec, folder=tmp_path).run(simulate_table(400), out=tmp_path / "run", jobs=1, quiet=True)
    assert len(run.predict(rows)) == 40
    with pytest.raises(taskgraph.SpecError, match='"said" hold text with no word'):
        run.predict(rows.assign(said="Quite other words"))


def make_batches(rows, column, value):
    """Return `value` alone, in nine rows, in every row, and in one row among ordinary ones."""
    changed = rows.assign(**{column: value})
    return [changed[:1], changed[:9], changed, pd.concat([changed[:1], rows[1:]])]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *(("height", value) for value in (1.7, 67, 1700, 0, -999)),
        ("kilos", 75_000),
        ("price", 160),
        ("seconds", 1.6e12),
        *(("sex", value) for value in ("M", "fem", "1")),
        ("said", "Это другой язык."),
    ],
)
def test_invalid_cell_always_stops(model, rows, column, value):
    for batch in make_batches(rows, column, value):
        with pytest.raises(taskgraph.SpecError, match=f'--accept "{column}"'):
            model.predict(batch)


@pytest.mark.filterwarnings("ignore:some cells hold")
@pytest.mark.parametrize(("column", "value"), [("height", 230), ("height", 120), ("price", 1.2e6), ("flag", 1)])
def test_extreme_value_always_passes(model, rows, column, value):
    predictions = [model.predict(batch).y.iloc[0] for batch in make_batches(rows, column, value)]
    np.testing.assert_allclose(predictions, predictions[0], atol=1e-5)


def test_training_outliers_pass(tmp_path):
    table = simulate_table(400)
    table.loc[:2, "height"] = 1.7, -999, 17_000
    table.loc[3, "said"] = "Это другой язык."
    table.loc[100:199, "kilos"] = np.nan
    model = taskgraph.loads(SPEC).run(table, out=tmp_path, jobs=1, quiet=True).model()
    with warnings.catch_warnings(action="ignore", category=taskgraph.SpecWarning):
        for batch in (table[:1], table[1:2], table[2:3], table[3:4], table[100:200], table):
            assert len(model.predict(batch)) == len(batch)
    with pytest.raises(taskgraph.SpecError, match=r"1\.8 at row 1"):
        model.predict(table[:1].assign(height=1.8))


@pytest.mark.parametrize("value", [None, "#REF!"])
@pytest.mark.parametrize("column", ["height", "sex", "town", "said"])
def test_blank_column_stops(model, rows, column, value):
    blank = rows.assign(**{column: value})
    for batch in blank, blank[:5], pd.concat([rows[:2], blank[2:]]):
        with pytest.raises(taskgraph.SpecError, match=f'"{column}" hold a blank'):
            model.predict(batch)
    assert len(model.predict(pd.concat([blank[:4], rows[4:]]))) == 40
    assert len(model.predict(blank[:1])) == 1
    with pytest.warns(taskgraph.SpecWarning, match=f'40 of 40 in "{column}"'):
        assert len(model.predict(blank, accept=column)) == 40


def test_trailing_empty_rows_pass(model, rows):
    assert len(model.predict(rows.reindex(range(200)))) == 200


@pytest.mark.parametrize("source", ['lexicon("said", "words.dic")', 'word("said")'])
def test_foreign_vocabulary_stops(tmp_path, source):
    (tmp_path / "words.dic").write_text(DICTIONARY)
    table = simulate_table(400)
    if source.startswith("word"):
        table["said"] = table.said.str[:3]
    spec = taskgraph.loads(SPEC.replace('text("said")', source), folder=tmp_path)
    model = spec.run(table, out=tmp_path / "run", jobs=1, quiet=True).model()
    assert len(model.predict(table[:40])) == 40
    for text in "schlecht", "bald " + "sehr schlecht " * 20:  # the lexicon lists ba*
        with pytest.raises(taskgraph.SpecError, match=r'"said" hold .*word'):
            model.predict(table[:40].assign(said=text))


def test_drift_counts_span_parts(run, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 8_000)
    rows = simulate_table(400)
    for is_drifted, expected in (rows.index >= 100, 2), (rows.index < 150, 0):
        rows.assign(sex=rows.sex.mask(is_drifted, "other")).to_csv(tmp_path / "new.csv", index=False)
        status, _, stderr = cli("predict", run.folder, tmp_path / "new.csv", "-o", tmp_path / "out.csv")
        assert status == expected
        assert f"{is_drifted.sum()} of " in stderr
        assert (tmp_path / "out.csv").exists() == (not status)
