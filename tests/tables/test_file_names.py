"""Which files a pattern matches, and which file a message names."""

import zipfile

import pytest

import taskgraph
from taskgraph.diagnostics import SpecError

VALID_CSV = "id,x\n" + "".join(f"{index},{index}.5\n" for index in range(30))
INVALID_CSV = VALID_CSV.replace("29.5", "abc")


@pytest.mark.parametrize("pattern", ["P*.csv", "P*.CSV"])
def test_extension_ignores_case(load, pattern):
    files = {"P1.csv": "x\n1", "P2.CSV": "x\n2", "P3.Csv": "x\n3", "P4.tsv": "x\n4"}
    assert load(f'data "{pattern}"', files).get_column("x").to_strings() == ["1", "2", "3"]


def test_extension_synonym_is_reported(load):
    table = load('data "*/*.jpg"', {"a/1.jpg": "", "a/2.JPG": "", "b/3.jpeg": ""})
    assert table.get_column("path").to_strings() == ["a/1.jpg", "a/2.JPG"]
    (warning,) = table.warnings
    assert "3.jpeg" in warning.message
    assert '"*.jp*"' in warning.hint
    assert len(load('data "*/*.jp*"')) == 3


@pytest.mark.parametrize(
    "statements",
    [
        'data "a/t.csv" { split = test("b/t.csv") }',
        'data "a/t.csv" { split = test("c.csv", validation = "b/t.csv") }',
        'data "*/t.csv"',
        'data "a/t.csv"\njoin "b/t.csv" { on = "id", prefix = "b_" }',
    ],
)
def test_equal_names_are_distinguished(load, statements):
    table = load(statements, {"a/t.csv": VALID_CSV, "b/t.csv": INVALID_CSV, "c.csv": VALID_CSV})
    with pytest.raises(SpecError, match=r"line 31 of b/t\.csv"):
        table.read_numbers(["b_x" if "join" in statements else "x"], None)


def test_empty_member_is_named(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "c.zip", "w") as archive:
        archive.writestr("train.csv", VALID_CSV)
        archive.writestr("test.csv", "id,x\n")
    with pytest.raises(SpecError, match=r"test\.csv in c\.zip has no rows"):
        load('data "c.zip/train.csv" { split = test("c.zip/test.csv") }')


def test_joined_key_names_source(load):
    files = {"t.csv": "id,x\n1,2", "j.csv": "id,site\n1,a", "k.csv": "site,v\nb,3"}
    with pytest.raises(SpecError, match=r"no key of j\.csv"):
        load('data "t.csv"\njoin "j.csv" { on = "id" }\njoin "k.csv" { on = "site" }', files)


def test_shared_group_names_both_files(tmp_path):
    rows = [f"{index},{index % 7},{index % 5}\n" for index in range(40)]
    (tmp_path / "train.csv").write_text("g,x,y\n" + "".join(rows[:30]))
    (tmp_path / "test.csv").write_text("g,x,y\n" + "".join(rows[29:]))
    spec = 'data "train.csv" { group = "g", split = test("test.csv") }\ninput i = "x"\ntask y <- i'
    (tmp_path / "s.tg").write_text(spec)
    with pytest.raises(SpecError, match=r"line 31 of train\.csv and line 2 of test\.csv"):
        taskgraph.load(tmp_path / "s.tg").run(jobs=1, quiet=True)
