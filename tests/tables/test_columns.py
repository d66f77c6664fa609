"""Type inference, categories, column names, data frames and size limits."""

import gzip

import numpy as np
import pandas as pd
import pytest

from taskgraph.diagnostics import SpecError
from taskgraph.tables import size_limits


def load_label_column(load, *cells):
    return load('data "t.csv"', {"t.csv": "id,label\n" + "".join(f"r{row},{cell}\n" for row, cell in enumerate(cells))})


def test_missing_tokens_only_among_numbers(load):
    numbers = load_label_column(load, "10", "NA", "2", "None", "2.0", "2")
    assert numbers.infer_type("label", None) == "numbers"
    assert numbers.read_categories("label").names == ("2", "10")
    assert numbers.read_categories("label").codes.tolist() == [1, -1, 0, -1, 0, 0]
    words = load_label_column(load, "Mild", "None", "NA")
    assert words.read_categories("label").names == ("Mild", "NA", "None")
    (warning,) = words.warnings
    assert 'missing = "NA"' in warning.hint


def test_codes_keep_their_digits(load):
    categories = load_label_column(load, "007", "7", "12345678901234567", "12345678901234568").read_categories("label")
    assert len(categories.names) == 4
    assert [categories.names[categories.find(name)] for name in ("007", "7", "7.0")] == ["007", "7", "7"]


def test_words_among_numbers(load):
    with pytest.raises(SpecError, match=r'"tw0" is not a number: line 4 of t.csv, column "label"'):
        load_label_column(load, 1, 2, "tw0", 1, 3).infer_type("label", None)
    table = load_label_column(load, *[1, 2, 3, "4+"] * 5)
    assert table.infer_type("label", None) == "categories"
    assert '"4+" (line 5 of t.csv)' in table.warnings[0].message


def test_parentheses_mean_negative(load):
    table = load_label_column(load, "(0.31)", "1.5", '"(1,200.5)"', "")
    np.testing.assert_array_equal(table.read_numbers(["label"], None, float)[:, 0], [-0.31, 1.5, -1200.5, np.nan])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["(0.31)", "(0.2)", "(0.7)", "-1.5"], "brackets"),
        (["<0.3"] * 9 + ["0.5", "0.7"], "only a bound"),
        (["<5"] * 9 + ["5", "6", "> 9"], "only a bound"),
        ([f"{percent}%" for percent in range(30)], "is not a number"),
        (["0.3*", "0.4**", "0.5 ± 0.1", "0.6*", "0.7"], "is not a number"),
        (["not detected"] * 9 + ["0.5", "0.7"], "is not a number"),
    ],
)
def test_decorated_numbers_raise(load, cells, message):
    with pytest.raises(SpecError, match=message):
        load_label_column(load, *cells).infer_type("label", None)


@pytest.mark.parametrize("cells", [["<18", "18-65", ">65"], ["<=50K", ">50K"], ["<0.3", ">=0.3"], ["(1)", "(2)"]])
def test_bands_are_categories(load, cells):
    assert load_label_column(load, *cells).infer_type("label", None) == "categories"


@pytest.mark.parametrize(
    ("cells", "expected_count"),
    [
        ("s S t T", 4),
        ("s S t T sil", 5),
        ("AA Aa aa", 3),
        ("AaBb AABb aabb", 3),
        ("250.1 250.10 401.9", 3),
        ("250.0 250.00 250.01 V45", 4),
        ("1E2 100", 2),
        ("Yes yes YES no No", 2),
        ("y Y n N", 2),
        ("m M f F other", 3),
        ("InDia INdia india Chile", 2),
        ("ny NY ca CA", 2),
        ("iPhone iphone IPHONE Pixel", 2),
        ("1 1.0 1.00 0 0.0", 2),
        ("1 1.0 1.5", 2),
    ],
)
def test_equivalent_spellings_merge(load, cells, expected_count):
    categories = load_label_column(load, *cells.split()).read_categories("label")
    assert len(categories.names) == expected_count
    assert [categories.find(cell) for cell in cells.split()] == categories.codes.tolist()


def test_symbol_lookup_is_case_sensitive(load):
    assert load_label_column(load, "s", "S", "t").read_categories("label").find("T") is None


def test_wildcards_skip_reserved_columns(load):
    table = load('data "t.csv"', {"t.csv": ",id,mfcc[1]_a,MFCC[1]_b,mfcc1_c,attr_1\n0,a,1,2,3,4\n1,b,1,2,3,4\n"})
    assert table.match_columns("mfcc[1]_*", None) == ["mfcc[1]_a", "MFCC[1]_b"]
    assert table.match_columns("*", None, ["ID", "attr_*"]) == ["mfcc[1]_a", "MFCC[1]_b", "mfcc1_c"]


def test_duplicate_names_stay_distinct(load):
    table = load('data "t.csv"', {"t.csv": "ab,AB,x,x,ab\n1,2,3,4,1\n"})
    assert table.read_numbers(["ab", "AB", "x", "x.1"], None).tolist() == [[1, 2, 3, 4]]
    assert len(table.columns) == 4
    with pytest.raises(SpecError, match='both "ab" and "AB"'):
        table.resolve_name("Ab", None)


def test_frame_is_not_modified(load):
    frame = pd.DataFrame(
        {"x": [1.5, None, -9], "label": [1.0, 0.0, None], 3: ["a", 2.0, None], "site": pd.Categorical([5, 6, 5])},
        index=pd.Index(["007", "008", "009"], name="id"),
    )
    original = frame.copy(deep=True)
    table = load('data "absent.csv" { missing = -9 }', frame=frame)
    np.testing.assert_array_equal(table.read_numbers(["x"], None)[:, 0], [1.5, np.nan, np.nan])
    assert table.read_texts("id") == ["007", "008", "009"]
    assert table.read_texts("3") == ["a", "2", ""]
    assert table.read_categories("label").names == ("0", "1")
    assert table.infer_type("site", None) == "categories"
    assert table.digest != load('data "absent.csv"', frame=frame.assign(x=0.0)).digest
    table.release(["id"])
    assert table.columns == ["id"]
    pd.testing.assert_frame_equal(frame, original)


def test_digest_covers_joined_files(load):
    spec = 'data "t.csv"\njoin "j.csv" { on = "id" }'
    files = {"t.csv": "id,x\na,1\n", "j.csv": "id,y\na,1\n"}
    digest = load(spec, files).digest
    assert load(spec, files).digest == digest
    assert load(spec, {"j.csv": "id,y\na,2\n"}).digest != digest


def test_test_file_needs_every_feature(load):
    files = {"t.csv": "id,x,y,label\na,1.5,1,p\n", "u.csv": "X;ID;label\n2,5;b;q\nNA;c;\n"}
    table = load('data "t.csv" { split = test("u.csv") }', files)
    assert table.in_test_file.tolist() == [False, True, True]
    assert table.describe_row(1) == "line 2 of u.csv"
    np.testing.assert_array_equal(table.read_numbers(["x"], None)[:, 0], [1.5, 2.5, np.nan])
    with pytest.raises(SpecError, match=r'u.csv has no column "y"'):
        table.read_numbers(["y"], None)


def test_size_limits_raise(load, monkeypatch):
    with pytest.raises(SpecError, match="100,001 columns; the limit is 100,000"):
        load('data "t.csv"', {"t.csv": "a," * 100_000 + "a\n"})
    with pytest.raises(SpecError, match="nested deeper than the limit of 50"):
        load('data "t.jsonl"', {"t.jsonl": ('{"a":' * 5000 + "1" + "}" * 5000 + "\n") * 2})
    monkeypatch.setattr(size_limits, "MAX_UNCHECKED_DECOMPRESSED_BYTES", 1 << 20)
    with pytest.raises(SpecError, match="limit of 300 times its size"):
        load('data "t.csv.gz"', {"t.csv.gz": gzip.compress(b"0" * (1 << 22))})
    monkeypatch.setattr(size_limits, "get_total_memory", lambda: 10**8)
    with pytest.raises(SpecError, match="half this machine's memory"):
        load('data "t.csv"', {"t.csv": "x\n" + "1\n" * 10_000}).read_numbers(["x"] * 2000, None)
