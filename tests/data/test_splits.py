"""Which rows are test, training and validation rows."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import Study, make_spec, make_table

from taskgraph.diagnostics import SpecError

FRAME = make_table(600)


def make_study(data, frame=FRAME, body="task a <- x", variant="base", **training):
    return Study(make_spec(body, data, **training), frame, variant)


def get_groups(rows, frame=FRAME):
    return set(frame["g"].iloc[rows])


@pytest.mark.parametrize("kind", ["folds(2)", "folds(7)", "holdout(0.3)", 'folds("part")', "none"])
def test_split_partitions_groups(kind):
    for replica in make_study(f'group = "g", split = {kind}', members=2, seeds=2).replicas:
        sides = replica.train, replica.validation, replica.fold.test
        assert sorted(np.concatenate(sides)) == list(range(600))
        assert not any(get_groups(first) & get_groups(second) for first, second in combinations(sides, 2))


@pytest.mark.parametrize("rows", [200, 6000])
def test_default_folds_are_stratified(rows):
    frame = make_table(rows).assign(a=np.arange(rows) % 25 < 2)
    folds = make_study("", frame).folds
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(rows))
    assert [len(fold.test) for fold in folds] == pytest.approx([rows / 5] * 5, abs=3)
    assert [frame["a"].iloc[fold.test].sum() for fold in folds] == pytest.approx([rows * 0.08 / 5] * 5, abs=2)


def test_grouped_folds_are_stratified():
    frame = FRAME.assign(g=np.arange(600) // 6, b=np.arange(600) < 60)
    for fold in make_study('group = "g"', frame, "task a <- x\ntask b <- a").folds:
        assert (len(fold.test), frame["b"].iloc[fold.test].sum()) == (120, 12)


def test_numeric_goal_is_stratified():
    for fold in make_study("", body="task v <- x").folds:
        assert np.bincount(pd.qcut(FRAME["v"], 5, labels=False)[fold.test]) == pytest.approx([24] * 5, abs=1)


@pytest.mark.parametrize("fraction", [0.05, 0.2, 0.7])
@pytest.mark.parametrize("data", ["", 'group = "g", '])
def test_holdout_fraction(data, fraction):
    (fold,) = make_study(f"{data}split = holdout({fraction})").folds
    assert len(fold.test) == pytest.approx(600 * fraction, abs=6)


def test_folds_from_column():
    folds = make_study('split = folds("part")').folds
    assert {fold.name: fold.test.tolist() for fold in folds} == {
        str(part): np.flatnonzero(FRAME["part"] == part).tolist() for part in range(3)
    }


def test_holdout_from_column():
    frame = FRAME.assign(part=FRAME["part"].map({0: "Train", 1: "valid", 2: "test"}))
    for replica in make_study('split = holdout("part")', frame, members=2).replicas:
        for part, rows in enumerate([replica.train, replica.validation, replica.fold.test]):
            assert_array_equal(rows, np.flatnonzero(FRAME["part"] == part))


def test_holdout_from_file(tmp_path):
    FRAME[:500].to_csv(tmp_path / "table.csv", index=False)
    FRAME[500:].iloc[:, ::-1].to_csv(tmp_path / "later.csv", index=False)
    study = make_study('split = test("later.csv")', tmp_path)
    assert_array_equal(study.folds[0].test, np.arange(500, 600))
    assert_array_equal(study.labels["a"].values[:, 0], FRAME["a"] == "yes")


def test_no_split():
    (fold,) = make_study("split = none").folds
    assert (len(fold.training), len(fold.test)) == (600, 0)


def test_variants_share_test_rows():
    body = "task a <- x\ntask c <- a\nvariant other {\ndrop c\ntask v <- z\ntrain { seeds = 3 }\n}"
    base, other = (make_study('group = "g"', body=body, variant=name).folds for name in ("base", "other"))
    assert [fold.test.tolist() for fold in base] == [fold.test.tolist() for fold in other]


@pytest.mark.parametrize(
    ("data", "frame", "message"),
    [
        ('group = "part", split = folds(4)', FRAME, "at least 4 groups"),
        ('group = "g", split = folds("a")', FRAME, "on two sides"),
        ('split = holdout("part")', FRAME, "train, valid or test"),
        ('split = holdout("part")', FRAME.assign(part="train"), "no test rows"),
        ('group = "g"', FRAME.assign(g=FRAME["g"].mask(FRAME.index == 3)), "blank"),
        ('id = "g"', FRAME, "repeated"),
        ('where = equals("c", "9th")', FRAME, "9th"),
        ('group = "g", mix = share("a", "yes", 0.5)', FRAME, "varies within a group"),
    ],
)
def test_invalid_split_raises(data, frame, message):
    with pytest.raises(SpecError, match=message):
        make_study(data, frame)


@pytest.mark.parametrize("fraction", [0.11, 0.2, 0.5])
def test_validation_fraction(fraction):
    for replica in make_study(f'group = "g", validation = {fraction}', members=3).replicas:
        assert len(get_groups(replica.validation)) == pytest.approx(
            fraction * len(get_groups(replica.fold.training)), abs=1
        )


def test_replica_validation_groups_differ():
    replicas = make_study('group = "g", split = holdout(0.2), validation = 0.2', members=5, seeds=2).replicas
    assert len({frozenset(get_groups(replica.validation)) for replica in replicas}) == 10


def test_scarce_labels_reach_both_sides():
    names = FRAME["g"].unique()
    frame = FRAME.assign(
        c=FRAME["c"].where(FRAME["g"].isin(names[:2])), v=FRAME["v"].where(FRAME["g"].isin(names[1:4]))
    )
    body = "task c, v <- x\ntask a <- c, v"
    study = make_study('group = "g", split = none, validation = 0.1', frame, body, members=4, seeds=5)
    for replica in study.replicas:
        assert all(frame[["c", "v"]].iloc[rows].count().all() for rows in (replica.train, replica.validation))


def test_single_labelled_group_raises():
    frame = FRAME.assign(c=FRAME["c"].where(FRAME["g"] == FRAME["g"].mode()[0]))
    with pytest.raises(SpecError, match='rows with the label "c"'):
        make_study('group = "g", split = none', frame, "task c <- x\ntask a <- c").train()


def test_where_filters_rows():
    study = make_study('where = equals("c", "0th", "2th")', body="task c <- x")
    used = np.flatnonzero(FRAME["c"] != "1th")
    assert study.labels["c"].classes == ("0th", "2th")
    for replica in study.replicas:
        assert_array_equal(np.sort(np.concatenate([replica.train, replica.validation, replica.fold.test])), used)


def test_mix_keeps_size_constant():
    frame = FRAME.assign(g=np.arange(600) // 4, sex=np.where(np.arange(600) < 200, "F", "M"))
    body = 'task a <- x\nvariant m { data { mix = share("sex", "F", sweep(0, 0.25, 1)) } }'
    outcomes = set()
    for fraction in 0, 0.25, 1:
        (replica,) = make_study('group = "g", split = holdout(0.2)', frame, body, f"m[{fraction}]").replicas
        rows = np.concatenate([replica.train, replica.validation])
        assert (frame["sex"].iloc[rows] == "F").mean() == pytest.approx(fraction, abs=0.02)
        assert set(rows) <= set(replica.fold.training)
        outcomes.add((len(rows), tuple(replica.fold.test)))
    assert len(outcomes) == 1
