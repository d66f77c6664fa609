"""Parquet, workbooks, JSON, ARFF, openSMILE and CMU Multimodal SDK files."""

import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest

from taskgraph.diagnostics import SpecError

FRAME = pd.DataFrame(
    {"id": ["007", "008", "009"], "x": [1.5, None, 3], "label": [1, 0, None], "t": ["a, b", "it's", "é"]}
)
ARFF = """% made by hand
@RELATION clips
@attribute id string
@attribute 'x' REAL
@attribute label {0,1}
@attribute "t" string
@data
007,1.5,1,'a, b'
% a comment
'008', ?, 0, 'it\\'s'

009,3,?,"é"
"""
WRITERS = {
    "t.parquet": lambda path: FRAME.to_parquet(path),
    "t.xlsx": lambda path: FRAME.to_excel(path, index=False, startrow=2, startcol=1),
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "t.csv.zip": lambda path: FRAME.to_csv(path, index=False),
    "t.tsv.xz": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    "t.arff": lambda path: path.write_text(ARFF, "utf-8"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats_give_same_table(load, tmp_path, name):
    WRITERS[name](tmp_path / name)
    table = load(f'data "{name}"')
    assert table.columns == ["id", "x", "label", "t"]
    assert table.read_texts("id") == FRAME["id"].tolist()
    assert table.read_texts("t") == FRAME["t"].tolist()
    np.testing.assert_array_equal(table.read_numbers(["x", "label"], None), FRAME[["x", "label"]])
    assert table.read_categories("label").codes.tolist() == [1, 0, -1]
    assert not table.warnings


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.json", "t.csv.zip", "t.tsv.xz"])
def test_truncated_file_raises(load, tmp_path, name):
    WRITERS[name](tmp_path / name)
    with pytest.raises(SpecError, match=name):
        load(f'data "{name}"', {name: (tmp_path / name).read_bytes()[:-40]})


def test_lazy_parquet_column_order(load, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(21_000, 40)).astype("f4")).add_prefix("f").assign(n=7)
    frame.assign(label=np.float32(3.3)).to_parquet(tmp_path / "t.parquet", row_group_size=8000)
    table = load('data "t.parquet"')
    names = list(frame)[::-1]
    np.testing.assert_array_equal(table.read_numbers(names, None), frame[names])
    assert table.read_numbers(["label"], None, np.float64)[0, 0] == 3.3


def test_nested_records_become_columns(load):
    lines = '{"id": 1, "m": {"age": 30}, "v": [1, 2]}\n\n{"id": 2, "v": [3, 4.5]}\n'
    table = load('data "t.jsonl"', {"t.jsonl": lines})
    np.testing.assert_array_equal(table.read_numbers(["m.age", "v_0", "v_1"], None), [[30, 1, 2], [np.nan, 3, 4.5]])
    assert table.describe_row(1) == "line 3 of t.jsonl"


def test_json_edge_cases(load):
    table = load('data "t.jsonl"', {"t.jsonl": '{"id": 12345678901234567890123, "t": "a \\ud83d"}'})
    assert table.read_texts("id") == ["12345678901234567890123"]
    assert table.read_texts("t") == ["a ?"]
    with pytest.raises(SpecError, match="one object, not a list of rows"):
        load('data "t.json"', {"t.json": FRAME.to_json()})


def test_sheet_selection(load, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"About": ["wave 2"]}).to_excel(workbook, sheet_name="Notes", index=False)
        FRAME.to_excel(workbook, sheet_name="Data", index=False, startrow=3)
    assert load('data "t.xlsx"').describe_row(0) == 'row 5 of sheet "Data" of t.xlsx'
    assert load('data "t.xlsx" { sheet = "notes" }').columns == ["About"]
    with pytest.raises(SpecError, match="several sheets that could be the table: Notes, Data"):
        load('data "t.xlsx"', text_columns=())


def test_vertical_merge_is_filled(load, tmp_path):
    FRAME.assign(speaker=["ann", "ann", "bo"]).set_index(["speaker", "id"]).to_excel(tmp_path / "t.xlsx", startcol=2)
    assert load('data "t.xlsx"').read_texts("speaker") == ["ann", "ann", "bo"]


def test_ambiguous_workbook_text_raises(load, tmp_path):
    pd.DataFrame({"x": ["1.234", "987"], "y": [1.234, 2]}).to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(SpecError, match="can be read in two ways"):
        load('data "t.xlsx"')
    assert load('data "t.xlsx" { decimal = "," }').read_numbers(["x", "y"], None, float).tolist() == [
        [1234, 1.234],
        [987, 2],
    ]


def test_archive_member_selection(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("d/a.csv", "x\n1\n")
        archive.writestr("d/b.csv", "x\n2\n")
    assert load('data "t.zip" { sheet = "b.csv" }').read_texts("x") == ["2"]
    with pytest.raises(SpecError, match=r"holds d/a.csv, d/b.csv"):
        load('data "t.zip"')


def test_sparse_arff_defaults(load):
    text = "@relation r\n@attribute x numeric\n@attribute label {no, yes}\n@data\n{0 2.5}\n{1 yes}\n"
    table = load('data "t.arff"', {"t.arff": text})
    assert table.read_texts("x") == ["2.5", "0"]
    assert table.read_texts("label") == ["no", "yes"]


@pytest.mark.parametrize(
    "rows",
    [
        "0,0,null,'a b'\n2,-1,some,?\n",
        "0, 0, null, 'a b'\n2 , -1 , some , ?\n",
        "0\t0\tnull\t'a b'\n2\t-1\tsome\t?\n",
        "0 0 null 'a b'\n2 -1 some ?\n",
        "0,0,null,a b % it's a comment\n2,-1,some,? %another\n",
        "{1 0, 3 'a b'} % sparse\n{0 2,2 some}\n",
    ],
)
def test_arff_syntax_variants(load, rows):
    header = "@relation r\n@attribute x real\n@attribute sign {-1,0,1} % {or so}\n@attribute k {null, some}\n"
    table = load('data "t.arff"', {"t.arff": f"{header}@attribute t string\n@data\n{rows}"})
    assert list(map(table.read_texts, table.columns)) == [["0", "2"], ["0", "-1"], ["null", "some"], ["a b", ""]]


def test_arff_classes_stay_distinct(load):
    text = "@relation r\n@attribute x real\n@attribute k {1,1.0,None,none,'?'}\n@data\n"
    table = load('data "t.arff"', {"t.arff": text + "1,1\n1,1.0\n1,None\n1,none\n1,'?'\n1,?\n"})
    assert table.read_categories("k").codes.tolist() == [0, 1, 3, 4, 2, -1]


@pytest.mark.parametrize("row", ["{9 1}", "{0 1", "1,2,{3}", "1 % short"])
def test_malformed_arff_row_raises(load, row):
    with pytest.raises(SpecError, match=r"line 5 of t\.arff is not a row"):
        load('data "t.arff"', {"t.arff": f"@relation r\n@attribute x real\n@attribute y real\n@data\n{row}\n"})


def test_parquet_keeps_pandas_types(load, tmp_path):
    columns = {"site": pd.Categorical([5, 6, 5]), "zip": pd.Categorical(["10", "20", "10"]), "n": [5, 6, 5]}
    frame = pd.DataFrame(columns, pd.RangeIndex(1, 4, name="id")).assign(x=[Decimal("1.500"), Decimal("2.125"), None])
    frame.to_parquet(tmp_path / "t.parquet")
    table = load('data "t.parquet" { decimal = "," }')
    assert table.read_texts("id") == ["1", "2", "3"]
    assert [table.infer_type(name, None) for name in columns] == ["categories", "categories", "numbers"]
    np.testing.assert_array_equal(table.read_numbers(["x"], None)[:, 0], [1.5, 2.125, np.nan])


MERGED_ROWS = [["Study 3"], ["id", "a", "b"], ["p", 7], ["q"], ["r", 1, 2], ["s", 3], ["Source: a survey"]]
MERGED_RANGES = {(0, 0): (1, 3), (2, 1): (2, 2), (5, 1): (1, 2), (6, 0): (1, 3)}  # top-left cell: (height, width)


def write_xlsx(path):
    workbook = openpyxl.Workbook()
    for row in MERGED_ROWS:
        workbook.active.append(row)
    for (row, column), (height, width) in MERGED_RANGES.items():
        workbook.active.merge_cells(None, row + 1, column + 1, row + height, column + width)
    workbook.save(path)


def write_ods(path):
    def format_cell(row, column, value):
        height, width = MERGED_RANGES.get((row, column), (1, 1))
        value_type = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
        spans = f'table:number-rows-spanned="{height}" table:number-columns-spanned="{width}"'
        return f"<table:table-cell {spans} office:value-type={value_type}><text:p>{value}</text:p></table:table-cell>"

    rows = (
        "".join(format_cell(row, column, value) for column, value in enumerate(cells))
        for row, cells in enumerate(MERGED_ROWS)
    )
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="S">'
            f"{body}</table:table></office:spreadsheet></office:body></office:document-content>",
        )


@pytest.mark.parametrize(("name", "write"), [("t.xlsx", write_xlsx), ("t.ods", write_ods)])
def test_merged_ranges_are_filled(load, tmp_path, name, write):
    write(tmp_path / name)
    table = load(f'data "{name}"')
    assert table.read_texts("id") == ["p", "q", "r", "s"]
    assert table.read_numbers(["a", "b"], None).tolist() == [[7, 7], [7, 7], [1, 2], [3, 3]]


OPENSMILE_HEADER = "@relation openSMILE_features\n\n@attribute name string\n@attribute F0_sma_amean numeric\n"


@pytest.mark.parametrize(
    "text",
    [
        "name;frameTime;F0_sma_amean\n'01';0.000000;1.5e+02\n'02';0.000000;2.0e+02\n'01';0.000000;1.5e+02\n",
        OPENSMILE_HEADER + "@attribute class unknown\n\n@data\n\n'01',1.5e+02,?\n'02',2.0e+02,NULL\n'01',1.5e+02,?\n",
    ],
)
def test_opensmile_duplicates_are_dropped(load, text):
    table = load('data "t.csv" { id = "id" }', {"t.csv": text})
    assert table.read_texts("id") == ["01", "02"]
    assert table.match_columns("*", None) == ["F0_sma_amean"]
    assert table.read_numbers(["F0_sma_amean"], None).tolist() == [[150], [200]]
    assert "1 of the rows repeat" in table.warnings[0].message


@pytest.mark.parametrize("pool", ["", "pool = mean", "pool = [mean, std]"])
@pytest.mark.parametrize(
    "text",
    [
        "name;frameTime;F0_sma_amean;class\n'a';0;150;1\n'b';0;200;0\n",
        OPENSMILE_HEADER + "@attribute class numeric\n@data\n'a',150,1\n'b',200,0\n",
        OPENSMILE_HEADER + "@attribute mood {sad,glad}\n@data\n'a',150,sad\n'b',200,glad\n",
    ],
)
def test_wildcards_skip_opensmile_labels(load, text, pool):
    spec = f'data "t.csv"\njoin "s.csv" {{ on = "id", prefix = "v_", {pool} }}'
    table = load(spec, {"t.csv": "id,label\na,1\nb,0\n", "s.csv": text})
    assert all(name.startswith("v_F0") for name in table.match_columns("v_*", None))
    assert any(name.startswith(("v_class", "v_mood")) for name in table.columns)


def test_csd_dimension_aliases(load, write_csd):
    write_csd("labels.csd", {"07": [[1.0, 2.0]], "08": [[3.0, 4.0]]}, ["calm", "kind"])
    write_csd("words.csd", {"07": [[b"sp"], [b"good"], [b"sp"], [b"film"]], "08": [[b"sp"]]})
    write_csd("audio.csd", {"07": [[1.0, -np.inf], [3.0, 5.0]], "08": np.zeros((0, 2))})
    table = load(
        'data "labels.csd" { id = "video" }\njoin "words.csd" { on = "video" }\n'
        'join "audio.csd" { on = "video", prefix = "a_", pool = [mean, max] }'
    )
    assert table.read_texts("video") == ["07", "08"]
    assert table.read_texts("words") == ["good film", ""]
    assert table.resolve_name("1", None) == "kind"
    assert "kind" not in table.match_columns("*", None, ["1"])
    pooled = table.read_numbers(["a_00_mean", "a_1_mean", "a_0_max"], None)
    np.testing.assert_array_equal(pooled, [[2, 5, 3], [np.nan] * 3])


@pytest.mark.parametrize(
    ("name", "options", "row_count", "column", "first_cell"),
    [
        ("dagstuhl-15512-argquality-corpus-annotated.csv", "", 960, "#id", "arg219250"),
        (
            "dagstuhl-15512-argquality-corpus-annotated.csv",
            'id = "#id", pool = mean, missing = "Cannot judge"',
            320,
            "clarity",
            "2.3333333333333335",
        ),
        ("CTG.xls", 'sheet = "Raw Data"', 2126, "SegFile", "CTG0001.txt"),
        ("CTG.xls", 'sheet = "Data"', 2126, "NSP", "2"),
        ("7Truth7LiesDataset.csv", "", 7168, "education", "Bachelors degree"),
        ("drug_consumption.data", "", 1885, "column_2", "0.49788"),
        ("pom_labels.csd", "", 203, "id", "100446"),
        ("pom_audio.csd", "pool = mean", 203, "id", "100446"),
        ("casino_valid.json", "", 30, "dialogue_id", "157"),
    ],
)
def test_published_files_load(load, real_data, name, options, row_count, column, first_cell):
    table = load(f'data "{real_data / "raw" / name}" {{ {options} }}')
    assert len(table) == row_count
    assert table.read_texts(column)[0] == first_cell
