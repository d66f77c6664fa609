"""`column`, `rows` and `lookup`, in training and again for new rows."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import taskgraph
from taskgraph.diagnostics import Source, SpecError
from taskgraph.features.prepare import prepare_variants
from taskgraph.graph.spec import build_spec
from taskgraph.serving.request_records import RecordReader
from taskgraph.tables import parts
from taskgraph.tables.loader import load_table

TALKS = [
    {
        "talk": "a",
        "turns": [{"who": "x", "text": "hi"}, {"who": "y", "text": "no"}, {"who": "x", "text": "bye"}],
        "people": {"x": {"mood": {"after": 4}}, "y": {"mood": {"after": 2}}},
        "notes": [["hi", "greet,open"], ["bye", "greet"]],
    },
    {"talk": "b", "turns": [], "people": {}, "notes": []},
    {"talk": "c", "turns": [{"who": "x", "text": "hi"}], "people": {"x": {"mood": {"after": 5}}}, "notes": []},
]


def build_spec_from_text(text, directory):
    return build_spec(Source("spec.tg", text), directory)


def derive_cells(function, cells, name="new"):
    spec = build_spec_from_text(f'data "t"\ncolumn new = {function}\ninput x = "x"\ntask y <- x', Path())
    return load_table(spec.base.data, (), pd.DataFrame({"old": cells})).get_column(name).to_strings()


@pytest.mark.parametrize(
    ("pattern", "cell", "expected"),
    [
        ("{*_*}_*", "12_f_l_3", "12_f"),
        ("**_{*}", "12_f_l_3", "3"),
        ("?????{?}*", "03a01Fa", "F"),
        ("**/{*}.wav", "a/b/é.c.wav", "é.c"),
        ("(a+)[{*}]$", "(a+)[007]$", "007"),
    ],
)
def test_extract(pattern, cell, expected):
    assert derive_cells(f'extract("old", "{pattern}")', [cell, None]) == [expected, ""]


@given(st.text("ab*?", max_size=4), st.text("ab*?", min_size=1, max_size=3), st.text("ab", min_size=1, max_size=7))
def test_extract_matches_regex(before, inside, cell):
    def to_regex(part):
        return "".join({"**": ".*", "*": ".*?", "?": "."}.get(token, token) for token in re.findall(r"\*\*|.", part))

    function = f'extract("old", "{before}{{{inside}}}*")'
    if match := re.fullmatch(f"{to_regex(before)}({to_regex(inside)}).*", cell):
        assert derive_cells(function, [cell]) == [match[1]]
    else:
        with pytest.raises(SpecError, match="does not fit the pattern"):
            derive_cells(function, [cell])


def test_extract_never_backtracks():
    with pytest.raises(SpecError, match=r"\(row 1 of the data frame\) does not fit"):
        derive_cells(f'extract("old", "{"*a" * 48}{{b}}")', ["a" * 20_000])


def test_recode():
    cells = ["Agree", "agree ", "08", "8", "1.0", "NA", None, "other"]
    pairs = '[AGREE, 5], ["08", 1, x]'
    assert derive_cells(f'recode("old", {pairs})', cells) == ["5", "5", "x", "x", "x", "NA", "", "other"]
    assert derive_cells(f'recode("old", {pairs}, others = 0)', cells)[5:] == ["NA", "", "0"]
    assert derive_cells('recode("old", ["", 0], [other, ""])', cells)[5:] == ["0", "0", ""]


def test_recode_in_place(load):
    table = load('data "t.csv"\ncolumn x = recode("x", [lo, 0.5], [hihg, 9])', {"t.csv": "x;y\n1,25;1\nlo;2\n2,5;3"})
    assert table.read_numbers(["x"], None).ravel().tolist() == [1.25, 0.5, 2.5]
    assert [warning.message for warning in table.warnings] == ['no row has "hihg" in "x"']


@pytest.mark.parametrize(
    "cells",
    [
        ["a b,c", "C", None, "none"],
        ["a b; c", "c|", "NA", "None"],
        ["['a b', 'c']", '["c"]', "", "[]"],
        [["a b", "c"], ["c"], None, []],
    ],
)
def test_labels(cells):
    assert derive_cells('labels("old")', cells, "new_a b") == ["1", "0", "", "0"]
    assert derive_cells('labels("old", c, d, blank = no)', cells, "new_c") == ["1", "1", "0", "0"]
    assert derive_cells('labels("old", c, d)', cells, "new_d") == ["0", "0", "", "0"]


def test_labels_from_json_lists(load):
    lines = '{"l": ["a, b", "c"], "n": [3]}\n{"l": [], "n": [27]}'
    table = load('data "t.jsonl"\ncolumn l = labels("l")\ncolumn n = labels("n")', {"t.jsonl": lines})
    assert table.match_columns("*", None) == ["l_a, b", "l_c", "n_27", "n_3"]
    assert table.read_numbers(table.match_columns("*", None), None).tolist() == [[1, 1, 0, 1], [0, 0, 1, 0]]


def test_derived_columns_with_joins(load):
    files = {"r.csv": "rating,answer\ns1-a-1,low\ns1-a-2,high\ns2-a-1,high", "s.csv": "key,sex\ns1,1\ns2,2"}
    table = load(
        """
        column who = combine("speaker", "sex", separator = "/")
        column sex = recode("sex", [1, f], [2, m])
        column speaker = extract("clip", "{*}-*")
        column clip = extract("rating", "{**}-*")
        column answer = recode("answer", [low, 1], [high, 4])
        data "r.csv" { id = "clip", pool = mean }
        join "s.csv" { on = "speaker", key = "key" }
        """,
        files,
    )
    assert table.get_column("who").to_strings() == ["s1/f", "s2/m"]
    assert table.read_numbers(["answer"], None).ravel().tolist() == [2.5, 4]


def test_wildcards_skip_label_derivatives(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).integers(1, 4, (40, 3)), columns=["raw", "y", "x"])
    text = """
        data "t" { group = none }
        column goal = recode("raw", [1, 2, low], [3, high])
        column twin = "raw"
        column reversed = recode("y", [1, 3], [3, 1])
        input all = "*"
        task goal, y <- all
        variant other { column goal = recode("raw", [1, low], [2, 3, high]) }
    """
    spec = build_spec_from_text(text, tmp_path)
    (base, other), _ = prepare_variants(spec, list(spec.plans.values()), frame)
    assert [block.columns for blocks in base.blocks.values() for block in blocks] == [("x",)]
    assert (other.labels["goal"].values[:, 0] == (frame.raw == 1)).all()
    assert base.dataset.digest != other.dataset.digest


def test_multilabel_cells_warn(tmp_path):
    spec = build_spec_from_text('data "t" { group = none }\ninput x = "x"\ntask y <- x', tmp_path)
    frame = pd.DataFrame({"x": np.sin(np.arange(30)), "y": ["a", "b", "a, b"] * 10})
    (warning,) = prepare_variants(spec, [spec.base], frame)[1]
    assert 'labels("y")' in warning.hint


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ('column a = extract("x", "*_*")', "braces around"),
        (f'column a = extract("x", "{{{"?" * 99}}}")', "limit is 100"),
        ('column a = recode("x", 1, 2)', r"\[old, new\]"),
        ('column a = recode("x", [1, 2], [1, 3])', "recoded twice"),
        ('column a = labels(recode("x", [1, 2]))', "cannot be nested"),
        ("column a = x", "in quotes"),
        ("column a", "needs one value"),
        ('column a = "b"\ncolumn b = "a"', "made from each other"),
        ('column a = "x"\ncolumn A = "x"', "defined twice"),
        ('column a = choose("x", "y")', "same rows"),
        ('column label = recode("x", [1, 2])', '"x" gives away the label'),
        ('column a = "label"\ncolumn x = extract("a", "{?}*")', '"x" gives away the label'),
        ('column a = "z"', 'no column "z"'),
        ('column x = labels("x")', 'has a column "x_1" already'),
        ('data { lookup = entry("a", "b") }', "needs `rows`"),
    ],
)
def test_invalid_column_statement_raises(load, statement, message):
    with pytest.raises(SpecError, match=message):
        load(f'data "t.csv"\n{statement}', {"t.csv": "x,x_1\n1,2"})


@pytest.mark.parametrize("file_format", ["json", "jsonl", "parquet", "frame"])
def test_rows_explode_lists(load, tmp_path, file_format):
    frame = pd.DataFrame(TALKS)
    frame.to_parquet(tmp_path / "t.parquet")
    files = {"t.json": json.dumps({"data": TALKS}), "t.jsonl": "\n".join(map(json.dumps, TALKS))}
    options = 'rows = "turns", lookup = entry("people", "turns.who"), entry("notes", "turns.text")'
    table = load(f'data "t.{file_format}" {{ {options} }}', files, frame=frame if file_format == "frame" else None)
    assert {name: table.get_column(name).to_strings() for name in table.columns} == {
        "talk": list("aaac"),
        "turns.who": list("xyxx"),
        "turns.text": ["hi", "no", "bye", "hi"],
        "record": list("1113"),
        "position": list("1231"),
        "people.mood.after": list("4245"),
        "notes": ["greet,open", "", "greet", ""],
    }
    assert table.row_numbers.tolist() == [1, 2, 3, 4]


def test_zipped_and_nested_lists(load):
    page = {"title": "t", "parts": [{"words": ["a", "b"], "tags": [1, 2]}, {"words": ["c"]}], "by": {"x": 1, "y": 2}}
    files = {"1.json": json.dumps(page), "2.json": json.dumps([page])}
    table = load('data "*.json" { rows = "parts.words", "parts.tags" }', files)
    assert table.get_column("parts.words").to_strings() == list("abcabc")
    assert table.get_column("parts.tags").to_strings() == ["1", "2", ""] * 2
    assert table.get_column("record").to_strings() == list("112334")
    table = load('data "1.json" { rows = "by" }')
    assert table.get_column("key").to_strings() == ["x", "y"]
    assert table.get_column("by").to_strings() == ["1", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('rows = "turn"', "did you mean `turns`"),
        ('rows = "talk"', 'has a list "talk"'),
        ('rows = "turns", "notes"', 'record 1 of t.json differ in length: "turns" has 3 and "notes" has 2'),
        ('rows = "turns", lookup = entry("person", "turns.who")', 'has a field "person"'),
        ('rows = "turns", lookup = entry("people", "talk")', 'no "talk" of t.json is a key of "people"'),
        ('rows = "people", lookup = entry("turns", "key")', "has an item without a key"),
        ('rows = "people", lookup = entry("turns", "key", key = "who")', 'two different entries for "x"'),
    ],
)
def test_invalid_list_option_raises(load, options, message):
    with pytest.raises(SpecError, match=message):
        load(f'data "t.json" {{ {options} }}', {"t.json": json.dumps(TALKS)})


def test_exploded_size_limit(load):
    record = {"text": "a" * 10**7, "items": [0] * 10**5}
    with pytest.raises(SpecError, match="with a row for each item, would take 1,000"):
        load('data "t.json" { rows = "items" }', {"t.json": json.dumps(record)})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Return a run on nested records with derived columns, the records, and their items as a flat_frame data frame."""
    directory = tmp_path_factory.mktemp("study")
    rng = np.random.default_rng(0)
    visits = [
        {"code": f"{site}-{index}", "pain": rng.integers(1, 4).item(), "drugs": drugs, "ill": str("a" in drugs)}
        for index, (site, drugs) in enumerate(zip(rng.choice(["n", "s"], 60), ["a,b", "b", "c"] * 20, strict=True))
    ]
    records = [{"patient": index, "visits": visits[2 * index : 2 * index + 2]} for index in range(30)]
    (directory / "t.json").write_text(json.dumps(records))
    (directory / "s.tg").write_text("""
        data "t.json" { rows = "visits", group = "patient", split = holdout(0.3), label_proxies = keep }
        column site = extract("visits.code", "{?}-*")
        column pain = "visits.pain"
        column relief = recode("pain", [1, 3], [3, 1])
        column takes = labels("visits.drugs")
        column ill = recode("visits.ill", [true, yes], [false, no])
        input x = "site", "relief", "takes_*"
        task ill <- x { net = linear }
        train { members = 1, epochs = 3 }
    """)
    run = taskgraph.load(directory / "s.tg").run(out=directory / "run", jobs=1, quiet=True)
    return run, records, pd.DataFrame(visits).drop(columns="ill").add_prefix("visits.")


def test_predict_replays_reshaping(study, tmp_path, monkeypatch):
    run, records, flat_frame = study
    predictions = run.predict(run.folder.parent / "t.json")
    test_predictions = predictions.set_index("id").loc[run.predictions["id"]]
    np.testing.assert_allclose(test_predictions["ill:yes"], run.predictions["ill:yes"], atol=1e-5)
    expected = predictions["ill:yes"].to_numpy()
    np.testing.assert_allclose(run.predict(pd.DataFrame(records))["ill:yes"], expected, atol=1e-6)
    np.testing.assert_allclose(
        run.predict(flat_frame[1:2])["ill:yes"], expected[1:2], atol=1e-6
    )  # it has one label of three
    renamed = flat_frame.rename(columns={"visits.pain": "pain"})
    np.testing.assert_allclose(run.predict(renamed)["ill:yes"], expected, atol=1e-6)
    with pytest.raises(SpecError, match=r'has no column "visits\.code"'):
        run.predict(flat_frame.drop(columns="visits.code"))

    flat_frame.to_csv(tmp_path / "new.csv", index=False)
    monkeypatch.setattr(parts, "PART_BYTES", 200)
    streamed_predictions = run.model(settings=["data.rows=[]"]).predict(tmp_path / "new.csv")
    np.testing.assert_allclose(streamed_predictions["ill:yes"], expected, atol=1e-6)


def test_request_takes_source_columns(study):
    run, _, flat_frame = study
    reader = RecordReader(run.model().ensemble, (), 10)
    assert sorted(reader.field_specs) == sorted(flat_frame.columns)
    assert reader.example == [{"visits.code": "n-1", "visits.pain": "1", "visits.drugs": None}]
    with reader.open_table(reader.parse(b'[{"visits.code": "s-1", "visits.pain": 1, "visits.drugs": "b"}]')) as table:
        assert [table.get_column(name).to_strings()[0] for name in ("site", "relief", "takes_a", "takes_b")] == list(
            "s301"
        )


def test_csd_frames_are_rows(load, write_csd):
    write_csd("audio.csd", {"a": [[1.0, 2], [3, 4]], "b": [[5.0, 6]]})
    write_csd("labels.csd", {"b": [[7.0]], "a": [[9.0]]})
    table = load('data "audio.csd" { prefix = "voice_" }\njoin "labels.csd" { on = "id", prefix = "label_" }')
    assert table.columns == ["id", "voice_00", "voice_01", "frame_start", "frame_end", "label_00"]
    assert table.read_numbers([*table.match_columns("voice_*", None), "label_0"], None).tolist() == [
        [1, 2, 9],
        [3, 4, 9],
        [5, 6, 7],
    ]


def test_derived_id_keeps_key(load, write_csd):
    write_csd("audio.csd", {"a": [[1.0], [3]], "b": [[5.0]]})
    table = load('data "audio.csd" { id = "frame" }\ncolumn frame = combine("id", "0")')
    assert table.get_column("frame").to_strings() == ["a_1", "a_3", "b_5"]


def test_image_directory_is_table(load, tmp_path):
    (tmp_path / "photos").mkdir()
    files = {"photos/cat/1.JPG": "a", "photos/dog/1.png": "b", "photos/dog/Thumbs.db": "c"}
    table = load('data "photos/*/*"\ncolumn kind = extract("path", "{*}/*")', files)
    assert table.get_column("kind").to_strings() == ["cat", "dog"]
    assert [file.path.read_text() for file in table.read_media_files("path", "image", Path(), None)] == ["a", "b"]
    assert "Thumbs.db" in table.warnings[0].message


def test_unused_entry_warns(load):
    files = {"t.json": json.dumps(TALKS).replace('["bye"', '["Bye"')}
    (warning,) = load('data "t.json" { rows = "turns", lookup = entry("notes", "turns.text") }', files).warnings
    assert warning.message == '1 of the entries of "notes" match no row, first "Bye" at record 1 of t.json'
