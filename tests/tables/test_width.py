"""Full-width and half-width characters."""

import pytest

from taskgraph.data.key_codes import encode_keys
from taskgraph.tables.categories import CategoryLookup


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["OK", "OK", "ＯＫ", "ｏｋ", "NG"], ("NG", "OK")),
        (["ガス", "ガス", "ｶﾞｽ", "カス"], ("カス", "ガス")),
        (["1", "1", "１", "２"], ("1", "２")),
        (["m²", "m2", "①", "1"], ("1", "m2", "m²", "①")),
    ],
)
def test_categories_ignore_width(load, cells, expected):
    table = load('data "t.csv"', {"t.csv": "x,label\n" + "".join(f"0,{cell}\n" for cell in cells)})
    assert table.read_categories("label").names == expected


def test_lookup_ignores_width():
    assert CategoryLookup(["NG", "OK"]).find("ＯＫ") == 1
    assert CategoryLookup(["a", "A"]).find("Ａ") == 1
    assert CategoryLookup(["OK", "ＯＫ"]).find("ＯＫ") == 1  # A saved run may have both.
    assert CategoryLookup(["m2"]).find("m²") is None


def test_keys_ignore_width(load):
    files = {"t.csv": "id,x\nＰ０１,1\nP01,2\nP02,3\n", "j.csv": "id,w\nP01,4\nＰ02,5\nP02,7\n"}
    table = load('data "t.csv"\njoin "j.csv" { on = "id", pool = mean }', files)
    assert table.read_numbers(["w"], None).ravel().tolist() == [4, 4, 6]
    assert encode_keys(table.get_column("id")).tolist() == [0, 0, 1]


def test_numbers_ignore_width(load):
    table = load('data "t.csv" { missing = "ND" }', {"t.csv": "id,ｘ\na,－１２．５\nb,3\nc,ＮＤ\n"})
    assert table.read_numbers(["x"], None).ravel().tolist() == pytest.approx([-12.5, 3, float("nan")], nan_ok=True)
