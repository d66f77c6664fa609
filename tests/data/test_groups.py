"""`group = auto`, series, and the columns that wildcards leave out."""

import numpy as np
import pandas as pd
import pytest

import taskgraph
from taskgraph.diagnostics import SpecError
from taskgraph.features.prepare import prepare_variants


def read_dataset(frame, data="", inputs='"x*"', settings=()):
    """Return the dataset of a spec that predicts `y` from `inputs` of `frame`, and its warning messages."""
    spec = taskgraph.loads(f'data "t.csv" {{ {data} }}\ninput x = {inputs}\ntask y <- x', dict(settings)).spec
    (variant,), warnings = prepare_variants(spec, [spec.base], frame)
    variant.dataset.blocks = variant.blocks  # for `get_input_columns`
    return variant.dataset, [warning.message for warning in warnings]


def get_input_columns(dataset):
    return {column for blocks in dataset.blocks.values() for block in blocks for column in block.columns}


def is_same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def simulate_people(person_count=120, visit_count=5, noise=0.3, seed=0):
    """Return shuffled visits whose features and label depend on the person, and each row's person."""
    rng = np.random.default_rng(seed)
    person_ids = rng.permutation(np.arange(person_count * visit_count) % person_count)
    values = rng.normal(size=(person_count, 8))[person_ids] + noise * rng.normal(size=(len(person_ids), 8))
    return pd.DataFrame(values).add_prefix("x").assign(y=rng.integers(2, size=person_count)[person_ids]), person_ids


@pytest.mark.parametrize("inputs", ['"x*"', '"*"'])
@pytest.mark.parametrize(
    "format_key", [lambda person_ids: 70_000 + 13 * person_ids, lambda person_ids: [f"Ж-{code}" for code in person_ids]]
)
@pytest.mark.parametrize(
    ("person_count", "visit_count", "noise"), [(120, 5, 0.3), (25, 30, 0.7), (400, 2, 0.2), (20_000, 2, 0.3)]
)
def test_unnamed_key_is_detected(person_count, visit_count, noise, format_key, inputs):
    frame, person_ids = simulate_people(person_count, visit_count, noise)
    dataset, _ = read_dataset(frame.assign(q7=format_key(person_ids)), inputs=inputs)
    assert is_same_partition(dataset.groups, person_ids)
    assert "q7" not in get_input_columns(dataset)
    assert '"q7"' in dataset.notes[0]
    for fold in dataset.folds:
        assert not set(person_ids[fold.test]) & set(person_ids[fold.training])


def test_traits_stay_households_merge():
    frame, person_ids = simulate_people(200)
    rng = np.random.default_rng(1)
    frame = frame.assign(
        k=person_ids, height=rng.integers(150, 200, 200)[person_ids], age=rng.integers(18, 80, 200)[person_ids]
    )
    dataset, _ = read_dataset(frame, inputs='"*"')
    assert is_same_partition(dataset.groups, person_ids)
    assert {"height", "age"} <= get_input_columns(dataset)
    frame = frame.assign(h=rng.permutation(100)[person_ids // 2], y=rng.integers(2, size=100)[person_ids // 2])
    assert is_same_partition(read_dataset(frame)[0].groups, person_ids // 2)


def test_author_is_detected():
    rng = np.random.default_rng(0)
    person_ids = np.arange(400) % 80
    vocabularies = rng.integers(10_000, 99_999, size=(80, 6))
    texts = [
        " ".join(map(str, [*rng.choice(vocabularies[index], 4), *rng.integers(1000, size=4)])) for index in person_ids
    ]
    frame = pd.DataFrame({"said": texts, "w": person_ids, "y": rng.integers(2, size=400)})
    assert is_same_partition(read_dataset(frame, inputs='text("said")')[0].groups, person_ids)


@pytest.mark.parametrize("category_count", [4, 30, 80])
@pytest.mark.parametrize("is_only_input", [False, True])
def test_predictive_category_is_no_group(category_count, is_only_input):
    rng = np.random.default_rng(0)
    kind = rng.integers(category_count, size=1200)
    frame = pd.DataFrame(rng.normal(size=(1200, 0 if is_only_input else 4))).add_prefix("x")
    frame = frame.assign(kind=[f"k{index}" for index in kind], y=rng.integers(2, size=category_count)[kind])
    dataset, _ = read_dataset(frame.assign(y=kind % 2) if category_count == 4 else frame, inputs='"*"')
    assert len(set(dataset.groups)) == 1200
    assert "kind" in get_input_columns(dataset)
    assert not dataset.notes


def test_label_source_is_no_group():
    rng = np.random.default_rng(0)
    age = rng.integers(18, 80, 2000)
    kind = rng.integers(25, size=2000)
    frame = pd.DataFrame({"x0": age + rng.normal(size=2000), "age": age, "y": age + rng.normal(size=2000)})
    assert len(set(read_dataset(frame)[0].groups)) == 2000
    frame = pd.DataFrame(rng.normal(size=(25, 6))[kind] + 0.1 * rng.normal(size=(2000, 6))).add_prefix("x")
    assert len(set(read_dataset(frame.assign(code=kind, y=[f"c{index}" for index in kind]))[0].groups)) == 2000


def test_ambiguous_key_needs_choice():
    frame, person_ids = simulate_people(10, 40)
    with pytest.raises(SpecError, match='group = "s"'):
        read_dataset(frame.assign(s=person_ids))
    assert len(set(read_dataset(frame.assign(s=person_ids), "group = none")[0].groups)) == 400


@pytest.mark.parametrize(
    "make_values",
    [
        lambda rng: rng.normal(size=(200, 1)),
        lambda rng: rng.normal(size=(200, 6)).round(1),
        lambda rng: rng.integers(2, size=(200, 24)),
        lambda rng: np.array([[f"word {a} and {b}"] for a, b in rng.integers(10**6, size=(200, 2))]),
    ],
)
def test_duplicates_stay_together(make_values):
    rng = np.random.default_rng(0)
    original = np.arange(800) % 200
    frame = pd.DataFrame(make_values(rng)[original]).add_prefix("x").assign(y=rng.integers(2, size=200)[original])
    inputs = 'text("x0")' if frame["x0"].dtype == "str" else '"*"'
    assert is_same_partition(read_dataset(frame.assign(id=np.arange(800)), inputs=inputs)[0].groups, original)
    assert len(set(read_dataset(frame, "group = none", inputs)[0].groups)) == 800


@pytest.mark.parametrize("shape", [(2, 3), (10, 3), (60, 1)])
def test_chance_matches_are_ungrouped(shape):
    values = np.random.default_rng(0).integers(shape[0], size=(3000, shape[1]))
    assert len(set(read_dataset(pd.DataFrame(values).add_prefix("x").assign(y=values.sum(1) % 2))[0].groups)) == 3000


@pytest.mark.parametrize("common_value", [-999, 0, np.nan])
@pytest.mark.parametrize("columns", [1, 2])
def test_common_value_is_no_duplicate(common_value, columns):
    values = np.random.default_rng(0).normal(size=(300, columns))
    coded = np.where(np.arange(300)[:, None] % 12, values, common_value)
    assert len(set(read_dataset(pd.DataFrame(coded).add_prefix("x").assign(y=values[:, 0]))[0].groups)) == 300


SORTED = pd.DataFrame({"x": np.sin(np.arange(200) ** 2), "y": np.arange(200) >= 100})


@pytest.mark.parametrize(
    "column",
    [
        {"id": np.arange(200)},
        {"Sample ID": [f"s{index}" for index in range(200)]},
        {"n": 5000 + np.arange(200) * 7},
        {"fold": np.arange(200) % 5},
        {"use": np.where(np.arange(200) % 4, "Train", "test")},
    ],
)
def test_wildcard_excludes_metadata(column):
    (name,) = column
    dataset, _ = read_dataset(SORTED.assign(**column), inputs='"*"')
    assert get_input_columns(dataset) == {"x"}
    assert f'"{name}"' in dataset.notes[0]
    assert get_input_columns(read_dataset(SORTED.assign(**column), inputs=f'"*", "{name}"')[0]) == {"x", name}


def test_wildcard_excludes_overridden_keys():
    frame = SORTED.assign(a=np.arange(200) % 4, b=np.arange(200) % 40)
    dataset, _ = read_dataset(
        frame, 'split = folds("a"), group = "b"', '"*"', {"data.split": "none", "data.group": "none"}
    )
    assert get_input_columns(dataset) == {"x"}


def simulate_walk(seed=0, rows=600):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"x0": rng.normal(size=rows), "y": rng.normal(size=rows).cumsum()})


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("day", np.arange(600)),
        ("xd", 7 * np.arange(600)),
        ("xu", 1.7e9 + np.arange(600) ** 1.1),
        ("date", np.arange(600) // 3),
    ],
)
def test_series_needs_choice(name, times, seed):
    frame = simulate_walk(seed).assign(**{name: times}).sample(frac=1, random_state=0)
    inputs = f'"x0", "{name}"'
    with pytest.raises(SpecError, match=rf'forward\("{name}", 3\)'):
        read_dataset(frame, inputs=inputs)
    assert "is a series" in read_dataset(frame, "split = folds(5)", inputs)[1][0]
    assert not read_dataset(frame, "group = none", inputs)[1]


def test_lagged_input_reveals_series():
    frame = simulate_walk().assign(when=pd.date_range("2020-01-01", periods=600).strftime("%d/%m/%Y"))
    assert len(read_dataset(frame)[0].folds) == 5  # noise cannot tell a model when a row is from
    with pytest.raises(SpecError, match='along "when"'):
        read_dataset(frame.assign(x1=frame["y"].shift(1)))


@pytest.mark.parametrize("noise", [0, 0.03, 0.1, 0.5])
@pytest.mark.parametrize(
    ("name", "curve"), [("time", lambda x: 2 * x), ("time", lambda x: x > 0.4), ("x", lambda x: np.sin(20 * x))]
)
def test_trend_is_no_series(name, curve, noise):
    x = np.linspace(0, 1, 500)
    frame = pd.DataFrame({name: x, "y": curve(x) + noise * np.random.default_rng(0).normal(size=500)})
    assert len(read_dataset(frame, inputs=f'"{name}"')[0].folds) == 5


def test_forward_respects_time_order():
    days = np.random.default_rng(0).permutation(600) // 7
    frame = simulate_walk().assign(date=(pd.Timestamp("2023-11-20") + pd.to_timedelta(days, "D")).strftime("%d.%m.%Y"))
    dataset, warnings = read_dataset(frame, 'split = forward("date", 3)', '"*"')
    assert not warnings
    assert get_input_columns(dataset) == {"x0"}
    assert [len(fold.test) for fold in dataset.folds] == pytest.approx([150] * 3, abs=7)
    assert days[dataset.folds[-1].test].max() == days.max()
    for fold in dataset.folds:
        assert fold.training.tolist() == np.flatnonzero(days < days[fold.test].min()).tolist()
        assert days[np.setdiff1d(fold.training, fold.validation)].max() < days[fold.validation].min()
        assert len(fold.validation) == pytest.approx(0.2 * len(fold.training), abs=7)
        assert not set(dataset.clusters[fold.test]) & set(dataset.clusters[fold.training])


def test_forward_keeps_groups_whole():
    frame = simulate_walk().assign(day=np.arange(600), g=(np.arange(600) + 10) // 20)
    for fold in read_dataset(frame, 'split = forward("day", 2), group = "g"')[0].folds:
        sides = np.setdiff1d(fold.training, fold.validation), fold.validation, fold.test
        assert sum(frame["g"][rows].nunique() for rows in sides) == frame["g"][np.concatenate(sides)].nunique()
    with pytest.raises(SpecError, match="leave `group` out"):
        read_dataset(frame.assign(g=np.arange(600) % 10), 'split = forward("day", 2), group = "g"')


@pytest.mark.parametrize(("days", "message"), [(np.arange(600) // 300, "too few"), ([None, *range(599)], "blank")])
def test_forward_needs_times(days, message):
    with pytest.raises(SpecError, match=message):
        read_dataset(simulate_walk().assign(day=days), 'split = forward("day", 3)')
