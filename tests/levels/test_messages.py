"""What `check`, `viz` and `new` say of levels."""

import pytest
from levels.nested import make_sentences, make_spec, make_visits

PAST = 'layer visit <- x { context = past("patient") }\n'
POINTER = 'task like <- x { context = whole("patient"), loss = pointer }'
ILL = 'task ill <- x { per = "patient" }\n'


@pytest.fixture
def run_check(cli, tmp_path):
    def check(body, change=lambda rows: rows, data='split = folds("part")', command=("check",)):
        change(make_visits()).to_csv(tmp_path / "simulated.csv", index=False)
        (tmp_path / "spec.tg").write_text(make_spec(body, data))
        status, out, error = cli(command[0], tmp_path / "spec.tg", *command[1:])
        return status, " ".join((out + error).split())

    return check


def make_cell_setter(column, value, row=1):
    return lambda rows: rows.assign(**{column: rows[column].astype(object).mask(rows.index == row, value)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (ILL + 'task rose <- ill { context = past("patient") }', "later rows would reach `rose` through `ill`"),
        (PAST + 'task ill <- visit { per = "patient" }\ntask rose <- visit, ill', "reach `rose` through `ill`"),
        ('layer a <- x { context = whole("patient") }\ntask rose <- a { context = past("patient") }', "through `a`"),
        (ILL + 'task long <- ill { per = "patient", "stay", context = past("patient") }', "`long` through `ill`"),
        ('task like <- x { context = past("patient"), loss = tree }', "a tree depends on all"),
        ("task like <- x { loss = pointer }", "picks a row of a unit, and names none"),
        ("task ill <- x\ntask rose <- at(ill, x)", "`ill` picks no row"),
        (POINTER + "\ntask rose <- at(like)", "takes a pointer task and a node"),
        ("task ill <- x { pooling = max }", "nothing to pool over"),
        ('task ill <- x { per = "patient", context = whole("patient") }', "`context` holds no other output"),
        ('task rose <- x { context = whole("patient"), net = trees }', "cannot read rows in context"),
        ('task rose <- x\ntask ill <- rose { per = "patient", net = trees }', "can pool inputs, and not `rose`"),
        ('task ill <- x { per = "patent" }', "patient"),
        ('task rose <- x { per = "patient" }', 'patient "p0_0" has two labels in "rose"'),
        ('layer a <- x { per = "ward" }\ntask ill <- a { per = "patient" }', '"patient" and "ward" do not nest'),
        ('layer a <- x { per = "stay" }\ntask ill <- a { per = "patient" }', "do not nest"),
    ],
)
def test_invalid_spec_is_rejected(run_check, body, message):
    status, output = run_check(body)
    assert status == 2
    assert message in output


@pytest.mark.parametrize(
    ("body", "change", "message"),
    [
        (ILL, make_cell_setter("patient", None), '"patient" is blank at line 3'),
        (ILL, make_cell_setter("part", 1), 'patient "p0_0" is on two sides of the split'),
        (POINTER, make_cell_setter("day", 1), 'two rows of patient "p0_0" have the same `order`'),
        (POINTER, make_cell_setter("like", 99), '"like" is 99 at line 3 of simulated.csv, which is no position there'),
        (POINTER, make_cell_setter("like", 2), "which is the row itself"),
        (POINTER.replace("whole", "past"), make_cell_setter("like", 2, row=0), "is a later row"),
        (
            'task long <- x { per = "patient", "stay", context = past("patient") }',
            lambda rows: rows.assign(day=rows.x_0),
            "after another has begun",
        ),
    ],
)
def test_invalid_table_names_row(run_check, body, change, message):
    status, output = run_check(body, change)
    assert status == 2
    assert message in output


def test_unit_across_groups_rejected(run_check):
    status, output = run_check('layer a <- x { per = "stay" }\ntask rose <- a', data='group = "patient"')
    assert status == 2
    assert 'stay "1" has rows in several groups of "patient"' in output


def test_check_counts_units(run_check):
    status, output = run_check(
        ILL, lambda rows: rows.assign(ill=rows.ill.where(rows.day == rows.groupby("patient").day.transform("max")))
    )
    assert status == 0
    assert '48 units of "patient", each of 1 to' in output
    assert "ill 48 units labelled" in output


def test_viz_draws_level_bands(run_check, tmp_path):
    body = PAST + 'task long <- visit { per = "patient", "stay" }\ntask ill <- long { per = "patient" }'
    status, output = run_check(body, command=("viz",))
    assert status == 0
    assert all(fragment in output for fragment in ("per row", "per patient and stay", 'context past("patient")'))
    for suffix, mark in ("svg", 'class="cluster"'), ("mmd", "subgraph"):
        run_check(body, command=("viz", "-o", tmp_path / f"graph.{suffix}"))
        assert (tmp_path / f"graph.{suffix}").read_text().count(mark) == 3


def test_new_infers_unit_labels(cli, tmp_path):
    make_visits().to_csv(tmp_path / "simulated.csv", index=False)
    assert cli("new", tmp_path / "simulated.csv", "--goal", "ill", "--via", "rose", "-o", tmp_path / "a.tg")[0] == 0
    lines = (tmp_path / "a.tg").read_text().splitlines()
    assert "task rose <- shared" in lines
    assert 'task ill <- shared, rose { per = "patient" }' in lines


def test_new_scaffolds_parser(cli, tmp_path):
    make_sentences().to_csv(tmp_path / "simulated.csv", index=False)
    labels = "--goal", "relation", "--via", "upos", "--via", "head"
    assert cli("new", tmp_path / "simulated.csv", *labels, "-o", tmp_path / "a.tg")[0] == 0
    written = (tmp_path / "a.tg").read_text()
    assert all(
        fragment in written for fragment in ('word("word")', "loss = tree", "at(head, shared)", 'order = "position"')
    )
