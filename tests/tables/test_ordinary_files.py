"""A file as people save it gives the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
import re
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskgraph.diagnostics import SpecError
from taskgraph.graph.options.read_options import ReadOptions
from taskgraph.tables.raw_table import ReadContext, ReadLog
from taskgraph.tables.readers.delimited import read_delimited

ROWS = [
    ["id", "x", "city", "note", "label"],
    ["007", "1.5", "Zürich", "it's late, really", "yes"],
    ["008", "-0.25", "Besançon", 'a "fine" day; mostly', "None"],
    ["009", "", "Zürich", "déjà vu", "yes"],
    ["010", "1234.5", "Málaga", "plain", ""],
]


def format_csv(rows=ROWS, separator=",", **writer_options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **writer_options).writerows(rows)
    return text.getvalue()


def replace_x_column(*cells):
    return [ROWS[0], *([row[0], cell, *row[2:]] for row, cell in zip(ROWS[1:], cells, strict=True))]


CLEAN_CSV = format_csv()
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons": format_csv(separator=";"),
    "tabs": format_csv(separator="\t"),
    "bars": format_csv(separator="|"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "backslashes": format_csv(doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
    "backslashes in unquoted cells": format_csv(doublequote=False, escapechar="\\"),
    "decimal commas": format_csv(replace_x_column("1,5", "-0,25", "", "1234,5"), ";"),
    "quoted decimal commas": format_csv(replace_x_column("1,5", "-0,25", "", "1.234,5")),
    "thousands commas": format_csv(replace_x_column("1.5", "−0.25", "", "1,234.5")),
    "thousands spaces": format_csv(replace_x_column("1,5", "-0,25", "", "1\u00a0234,5"), ";"),
    **{
        f"blank as {blank}": format_csv(replace_x_column("1.5", "-.25", blank, "1.2345e3"))
        for blank in ("NA", " n/A ", "?", "-")
    },
    **{encoding: CLEAN_CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "separate accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "word processor": CLEAN_CSV.replace("it's late", "it’s\u00a0late"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no last line end": CLEAN_CSV.rstrip(),
    "title": "Study 3, second wave\n\n" + CLEAN_CSV,
    "padded title": "Study 3,,,,\nExported,today,,,\n,,,,\n" + CLEAN_CSV,
    "group names": "Keys,Measures,Places,Texts,Answers\n" + CLEAN_CSV,
    "stated separator": "sep=;\n" + format_csv(separator=";"),
    "empty rows": CLEAN_CSV.replace("\n008", "\n\n,,,,\n  \n008") + "\n,,,,\n",
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "spaces after separators": CLEAN_CSV.replace(",", ", ").replace(",  really", ", really"),
    "headers": " ID , X,City ,NOTE,Label\n" + CLEAN_CSV.partition("\n")[2],
    "classes": CLEAN_CSV.replace("vu,yes", "vu, YES "),
    "header repeated": CLEAN_CSV.replace("\n009", "\nid,x,city,note,label\n009"),
    "totals": CLEAN_CSV + "Total,1235.75,,,\n",
    "notes": CLEAN_CSV + "\nSource: our own survey\n",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_variant_matches_clean_file(load, variant):
    table = load('data "t.csv"', {"t.csv": CSV_VARIANTS[variant]})
    assert table.read_keys("id").tolist() == ["007", "008", "009", "010"]
    assert table.infer_type("x", None) == "numbers"
    np.testing.assert_array_equal(table.read_numbers(["x"], None)[:, 0], [1.5, -0.25, np.nan, 1234.5])
    assert table.read_texts("note") == [row[3] for row in ROWS[1:]]
    assert table.read_categories("city").names == ("Besançon", "Málaga", "Zürich")
    assert table.read_categories("label").names == ("None", "yes")
    assert table.read_categories("label").codes.tolist() == [1, 0, 1, -1]
    assert len(table.columns) == 5
    assert len(table.warnings) == (1 if variant in ("totals", "notes", "cp1252") else 0)


CELL_STRATEGY = st.text(" ab,;\t\"'\né1.", max_size=8).map(lambda cell: f"w{cell}w")


@settings(max_examples=150)
@given(st.lists(st.lists(CELL_STRATEGY, min_size=3, max_size=3), min_size=2, max_size=6), st.sampled_from(",;\t"))
def test_csv_round_trip(rows, separator):
    data = format_csv([["p", "q", "r"], *rows], separator).encode()
    options = ReadOptions(quote='"' if separator == "\t" else None)  # lines with all their tabs are otherwise rows
    table = read_delimited(data, "t.csv", ".csv", ReadContext(options, None, ReadLog(), lambda _: True))
    assert [list(row) for row in zip(*(column.to_strings() for column in table.columns), strict=True)] == rows


def test_locations_are_file_lines(load):
    table = load('data "t.csv.gz"', {"t.csv.gz": gzip.compress(b'Title\n\nid,x,t\na,1,"two\nlines"\n\nb,2,c\n')})
    assert [table.describe_row(0), table.describe_row(1)] == ["line 4 of t.csv.gz", "line 7 of t.csv.gz"]


def test_literal_quotes_keep_rows(load):
    table = load('data "t.tsv"', {"t.tsv": 'id\ttext\na\t"Never again\nb\tfine\nc\tsix feet 2"\nd\tgood\n'})
    assert table.read_texts("text") == ['"Never again', "fine", 'six feet 2"', "good"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv is empty"),
        ("id,x\n", "t.csv has no rows"),
        ('id,x,t\na,1,"open\nb,2,"c, d"\nc,3,e\n', "quote on line 2 of t.csv is not closed"),
        ("id,x,t\na,1,b\nb,2,c\nc,2,5,d\nd,3,e\ne,1,f\n", "line 4 of t.csv has 4 cells, and the header has 3"),
        ("id,x\na,1,5\nb,2,5\nc,3,25\n", "line 2 of t.csv has 3 cells, and the header has 2"),
        ('id,x,t\na,1,b\nb,"c, d"\nc,3,e\n', "line 3 of t.csv has too few cells"),
        ("id;x\na;1.234\nb;987\n", '"1.234" in t.csv can be read in two ways'),
        ('id,x\na,987\nb,"1,234"\n', r'"1,234" in the column "x" \(line 3 of t.csv\) can be read in two ways'),
        ("id,x\na,1\nb,2\nc,oops\nd,4\n", '"oops" is not a number: line 4 of t.csv, column "x"'),
        (bytes(range(256)) * 9, "not a text file"),
    ],
)
def test_errors_name_their_cause(load, content, message):
    with pytest.raises(SpecError, match=message):
        load('data "t.csv"', {"t.csv": content}).read_numbers(["x"], None)


@pytest.mark.parametrize(
    ("options", "content", "values"),
    [
        ('decimal = ","', "id;x\na;1.234\nb;987\n", [1234, 987]),
        ('decimal = "."', 'id,x\na,"1,234"\nb,987\n', [1234, 987]),
        ('missing = [-999, "skipped"]', "id,x\na,-999.0\nb,Skipped\nc,3\n", [np.nan, np.nan, 3]),
        ("missing = -999", "id,x\na,-999.0\nc,3\n", [np.nan, 3]),
        ('separator = ":"', "id:x\na:1\nb:2\n", [1, 2]),
        (r'separator = "\t"', "id\tx\na,b\t1\nb,c\t2\n", [1, 2]),
        ("header = 2", "about,this\nid,x\na,1\n", [1]),
        ('encoding = "cp037"', "id,x\na,1\n".encode("cp037"), [1]),
    ],
)
def test_options_resolve_ambiguity(load, options, content, values):
    table = load(f'data "t.csv" {{ {options} }}', {"t.csv": content})
    np.testing.assert_array_equal(table.read_numbers(["x"], None)[:, 0], values)


def test_headerless_file_keeps_rows(load):
    table = load('data "t.data"', {"t.data": "\n1,0.5,a\n2,0.7,b\n"})
    assert table.read_texts("column_3") == ["a", "b"]
    assert "has no header" in table.warnings[0].message


def test_numbered_header(load):
    assert load('data "t.csv"', {"t.csv": "0,1,2\n0.5,1,3\n0.2,5,4\n"}).columns == ["0", "1", "2"]


def test_spec_names_identify_header(load):
    assert load('data "t.csv"', {"t.csv": "id,400.5,label\na,0.5,y\nb,0.3,n\n"}).columns == ["id", "400.5", "label"]


def test_single_accent_is_cp1252(load):
    assert load('data "t.csv"', {"t.csv": "id,t\na,café\n".encode("cp1252")}).read_texts("t") == ["café"]


@pytest.mark.parametrize("cell", [r"C:\dir\"a", r'{"a": "b\"c"}', r"M\"uller \alpha", r"\\server\\share"])
def test_literal_backslashes_are_kept(load, cell):
    assert load('data "t.tsv"', {"t.tsv": f"id\tt\na\t{cell}\nb\tplain\n"}).read_texts("t") == [cell, "plain"]


def test_late_escaped_quote(load):
    content = "id,t\n" + 'a,"b, c"\n' * 100 + 'z,"say \\"hi\\", ok"\n'
    assert load('data "t.csv"', {"t.csv": content}).read_texts("t")[-2:] == ["b, c", 'say "hi", ok']


@pytest.mark.parametrize("end", ["", ","])
def test_short_row_needs_padding(load, end):
    files = {"t.csv": f"id,x,y,label\na,1,5,y{end}\nb,2,6{end}\nc,3,7,n{end}\n"}
    with pytest.raises(SpecError, match=r"line 3 of t\.csv has too few cells"):
        load('data "t.csv"', files)
    assert load('data "t.csv" { short_rows = pad }', files).read_texts("label") == ["y", "", "n"]


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("leading_row_count", [0, 59, 200])
def test_quoted_line_break(load, separator, leading_row_count):
    rows = [["a", "plain"]] * leading_row_count + [["b", f"first\nsecond{separator} third"], ["c", "C:\\dir\\"]]
    table = load('data "t.csv"', {"t.csv": format_csv([["id", "t"], *rows], separator, quoting=csv.QUOTE_ALL)})
    assert table.read_texts("t") == [row[1] for row in rows]


def test_unclosed_quote_is_literal(load):
    assert load('data "t.csv"', {"t.csv": 'id,t\na,"Never\nb,fine\n'}).read_texts("t") == ['"Never', "fine"]


@pytest.mark.parametrize(
    ("encoding", "cells"),
    [
        ("cp1251", ["Москва", "Еда была вкусной"]),
        ("koi8-r", ["Москва", "Еда была вкусной"]),
        ("shift_jis", ["東京の表", "料理はとても美味しかった"]),
        ("gbk", ["北京", "这家的菜很好吃"]),
        ("cp1253", ["Αθήνα", "Το φαγητό ήταν καλό"]),
    ],
)
def test_other_scripts_are_decoded(load, encoding, cells):
    content = format_csv([["id", "t"], *enumerate(cells * 5)]).encode(encoding)
    assert load('data "t.csv"', {"t.csv": content}).read_texts("t") == cells * 5


def test_qualtrics_extra_headers_dropped(load, tmp_path):
    rows = [
        ["StartDate", "ResponseId", "Q1", "label"],
        ["Start Date", "Response ID", "How old are you,\nin years?", "Would you come again?"],
        [f'{{"ImportId":"{name}"}}' for name in ("startDate", "_recordId", "QID1", "QID2")],
        *(["2024-01-02 10:00:00", f"R_{age}", age, "yes"] for age in (31, 45, 27)),
    ]
    pd.DataFrame(rows[:2] + rows[3:]).to_excel(tmp_path / "t.xlsx", index=False, header=False)
    files = {"t.csv": format_csv(rows), "t.tsv": format_csv(rows, "\t").encode("utf-16")}
    for name in "t.csv", "t.tsv", "t.xlsx":
        table = load(f'data "{name}"', files)
        assert table.read_numbers(["Q1"], None).ravel().tolist() == [31, 45, 27]
        assert table.row_numbers.tolist() == [1, 2, 3]


def test_missing_hint_is_valid(load):
    word = 'I would rather  not say, as I told you in the "other" box of the last question'
    files = {"t.csv": format_csv([["id", "x"], ["a", 1], ["b", word], ["c", 2.5]])}
    with pytest.raises(SpecError) as error_info:
        load('data "t.csv"', files).read_numbers(["x"], None)
    option = re.search(r'missing = ".*" on', str(error_info.value))[0].removesuffix(" on")
    np.testing.assert_array_equal(
        load(f'data "t.csv" {{ {option} }}').read_numbers(["x"], None)[:, 0], [1, np.nan, 2.5]
    )


def test_footer_lookalikes_are_kept(load):
    assert len(load('data "t.csv"', {"t.csv": "id,x,y\na,1,2\nb,2,2\nc,5,1\n\nd,,\ne,3,\ntotal,9,1\n"})) == 6


def test_separator_detection_with_nul(load):
    assert load('data "t.txt"', {"t.txt": "x y\n1 a\0b\n2 c\n"}).get_column("x").to_strings() == ["1", "2"]
