"""SPSS, Stata and SAS files."""

import gzip
import warnings
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

import taskgraph
from taskgraph.diagnostics import Source, SpecError
from taskgraph.features.replay import encode_categories
from taskgraph.graph.spec import build_spec
from taskgraph.tables.categories import CategoryLookup
from taskgraph.tables.columns import Column, RowLocations
from taskgraph.tables.loader import load_table
from taskgraph.tables.raw_table import RawTable
from taskgraph.tables.value_labels import apply_value_labels

SURVEY = pd.DataFrame(
    {
        "sex": [1.0, 2, 9, 1],
        "mood": [1.0, 2, 4, 5],
        "age": [30.0, 98, 41, 999],
        "town": ["Köln", "", "Rome", "Rome"],
        "day": pd.to_datetime(["2024-01-02"] * 4),
    }
)
LABELS = {"sex": {1: "female", 2: "male", 9: "refused"}, "mood": {1: "low", 5: "high"}, "age": {98: "don't know"}}


def write_sav(path, frame=SURVEY, labels=LABELS, **options):
    missing = {"sex": [9], "age": [{"lo": 900, "hi": 999}]}
    pyreadstat.write_sav(frame, path, variable_value_labels=labels, missing_ranges=missing, **options)


def write_dta(path, version):
    """Write the file with pandas, which shares no code with the reader."""
    frame = SURVEY.assign(sex=[1, 2, np.nan, 1], age=[30, 98, 41, np.nan])
    frame.to_stata(path, write_index=False, value_labels=LABELS, version=version)


@pytest.mark.parametrize(
    "write",
    [
        write_sav,
        lambda path: write_dta(path, 114),
        lambda path: write_dta(path, 118),
    ],
    ids=["sav", "old dta", "dta"],
)
def test_value_labels_and_missing_codes(load, tmp_path, write):
    write(tmp_path / "t")
    table = load('data "t.gz"', {"t.gz": gzip.compress((tmp_path / "t").read_bytes())})
    assert table.get_column("sex").to_strings() == ["female", "male", "", "female"]
    assert table.get_column("town").to_strings() == SURVEY.town.tolist()
    assert table.read_times("day", None).tolist() == [SURVEY.day[0].timestamp()] * 4
    assert [table.infer_type(name, None) for name in ("sex", "mood", "age")] == ["categories", "numbers", "numbers"]
    assert [warning.message for warning in table.warnings] == [
        '98 in "age" is labelled "don\'t know", but is read as a number'
    ]


def test_codes_and_missing_options(load, tmp_path):
    write_sav(tmp_path / "t", compress=True)
    table = load('data "t" { codes = "s*", missing = "Don\'t know" }')
    np.testing.assert_array_equal(
        table.read_numbers(["sex", "age"], None).T, [[1, 2, np.nan, 1], [30, np.nan, 41, np.nan]]
    )


def test_stata_extended_missing_values(load, tmp_path):
    frame = pd.DataFrame({"x": [1, "a", 2]})
    labels = {"x": {1: "no", 2: "yes", "a": "refused"}}
    pyreadstat.write_dta(frame, tmp_path / "t.dta", missing_user_values={"x": ["a"]}, variable_value_labels=labels)
    assert load('data "t.dta"').get_column("x").to_strings() == ["no", "", "yes"]


def test_sas_transport_file(load, tmp_path):
    pyreadstat.write_xport(SURVEY[["age", "town"]].replace(999, np.nan), tmp_path / "t")
    table = load('data "t"')
    assert table.get_column("age").to_strings() == ["30", "98", "41", ""]
    assert table.get_column("town").to_strings() == SURVEY.town.tolist()


def test_sas_catalog_labels(load, tmp_path):
    """ReadStat's C library wrote the catalog. Its one format, SEXF, has 1 for female and 2 for male."""
    catalog = gzip.decompress((Path(__file__).parent / "files/sex.sas7bcat.gz").read_bytes())
    frame = pd.DataFrame({"sex": [2, "A", 1]})
    options = {"variable_format": {"sex": "SEXF"}, "missing_user_values": {"sex": ["A"]}}
    pyreadstat.write_sas7bdat(frame, tmp_path / "t.sas7bdat", **options)
    assert load('data "t.sas7bdat"', {"formats.sas7bcat": catalog}).get_column("sex").to_strings() == [
        "male",
        "",
        "female",
    ]


def test_recode_by_code_or_label(load, tmp_path):
    write_sav(tmp_path / "t.sav")
    table = load('data "t.sav"\ncolumn a = recode("sex", [female, f])\ncolumn b = recode("sex", [2, 0])')
    assert table.get_column("a").to_strings() == ["f", "male", "", "f"]
    assert table.get_column("b").to_strings() == ["1", "0", "", "1"]


def test_conflicting_labels_raise(load, tmp_path):
    write_sav(tmp_path / "a.sav")
    write_sav(tmp_path / "b.sav", labels={"sex": {1: "male", 2: "female"}})
    with pytest.raises(SpecError, match='1 in "sex" is labelled "female" in one file and "male" in another'):
        load('data "*.sav"').read_categories("sex")


@pytest.mark.parametrize("changes", [{300: None}, {273: 0o242, 424: 0o362, 477: 0o210}], ids=["truncated", "crashing"])
def test_damaged_file_raises(load, tmp_path, changes, capfd):
    write_sav(tmp_path / "t.sav")
    content = bytearray((tmp_path / "t.sav").read_bytes())
    for offset, byte in changes.items():
        if byte is None:
            del content[offset:]
        else:
            content[offset] = byte
    with pytest.raises(SpecError, match=r"cannot read bad\.sav as a file of SPSS"):
        load('data "bad.sav"', {"bad.sav": bytes(content)})
    assert not capfd.readouterr().err


def test_prediction_replays_training_types(tmp_path):
    """In the new file, all of `mood` has labels, and not all of `sex`."""
    frame = pd.concat([SURVEY] * 10, ignore_index=True).assign(y=np.sin(np.arange(40)))
    write_sav(tmp_path / "t.sav", frame)
    write_sav(tmp_path / "new.sav", frame.iloc[[0, 3, 3]].assign(sex=[1, 1, 3]))
    (tmp_path / "s.tg").write_text("""
        data "t.sav" { split = none, group = none }
        input x = "sex", "mood"
        task y <- x { net = linear }
        train { members = 1, epochs = 2 }
    """)
    run = taskgraph.load(tmp_path / "s.tg").run(out=tmp_path / "run", jobs=1, quiet=True)
    expected = run.predict(pd.DataFrame({"sex": ["female"] * 2, "mood": [1, 5]})).y
    with pytest.raises(SpecError, match=r'1 of the 3 filled cells .* such as "3"'):
        run.predict(tmp_path / "new.sav")
    with warnings.catch_warnings(action="ignore", category=taskgraph.SpecWarning):
        np.testing.assert_allclose(run.predict(tmp_path / "new.sav", accept="sex").y[:2], expected, atol=1e-6)


def load_codes(load, tmp_path, codes, labels, statements=""):
    frame = pd.DataFrame({"q": np.array(codes, float)})
    pyreadstat.write_sav(frame, tmp_path / "t.sav", variable_value_labels={"q": labels})
    return load(f'data "t.sav" {statements}')


def test_shared_labels_stay_distinct(load, tmp_path):
    labels = {1: "bus", 7: "Other", 8: "Other"}
    table = load_codes(load, tmp_path, [1, 7, 8], labels, '\ncolumn r = recode("q", [Other, rest])')
    assert table.get_column("q").to_strings() == ["bus", "Other (7)", "Other (8)"]
    assert table.get_column("r").to_strings() == ["bus", "rest", "rest"]
    table = load_codes(load, tmp_path, [1, 7, 8], labels, '{ missing = "other" }')
    assert table.get_column("q").to_strings() == ["bus", "", ""]


@pytest.mark.parametrize(
    ("trained_categories", "expected"),
    [(["Other (7)", "Other (8)", "bus"], [2, 0, 1]), (["Other", "bus"], [1, 0, 0]), (["1", "7", "8"], [0, 1, 2])],
)
def test_shared_labels_replay(trained_categories, expected):
    labels = {"1": "bus", "7": "Other (7)", "8": "Other (8)"}
    column = Column("q", pa.array([1, 7, 8]), RowLocations.from_file("row", "t.sav", [1, 2, 3]), value_labels=labels)
    assert encode_categories(column, CategoryLookup(trained_categories)).tolist() == expected


@pytest.mark.parametrize(
    ("codes", "labeled_codes", "is_categorical"),
    [
        ([1, 2, 3, 4, 5], [1, 2, 3, 4], True),
        ([1, 2, 3, 4], [1, 2, 4], True),
        ([0, 1, 2], [1, 2], True),
        ([10, 20, 25, 30, 40], [10, 20, 30, 40], True),
        ([1, 2] * 40 + [-9, -8, -7], [1, 2], True),
        ([1, 2, 3], [1, 3], False),
        ([1, 2, 3, 4, 5, 8, 9], [1, 3, 5, 8, 9], False),
        ([0, 1, 2, 3, 4, 98, 99], [0, 98, 99], False),
        ([1, 2, 3, 4, 2.5], [1, 2, 3, 4], False),
    ],
)
def test_partly_labeled_codes(codes, labeled_codes, is_categorical):
    labels = {str(code): f"answer {code}" for code in labeled_codes}
    locations = RowLocations.from_file("row", "t.sav", range(len(codes)))
    raw_table = RawTable("t.sav", [Column("q", pa.array(codes), locations, value_labels=labels)], locations)
    (column,) = apply_value_labels(raw_table).columns
    assert column.is_nominal == is_categorical
    assert column.to_strings() == [labels.get(str(code), str(code)) if is_categorical else str(code) for code in codes]


def test_placeholder_labels_leave_scale(load, tmp_path):
    table = load_codes(load, tmp_path, [1, 2, 3, 4, 5], {1: "not at all", 2: ".", 3: ".", 4: ".", 5: "fully"})
    assert table.infer_type("q", None) == "numbers"
    assert not table.warnings


def test_portable_file(load, tmp_path):
    pyreadstat.write_por(pd.DataFrame({"X": [0.5, 2], "TOWN": ["Rome", "Oslo"]}), tmp_path / "t")
    table = load('data "t"')
    assert table.get_column("x").to_strings() == ["0.5", "2"]
    assert table.get_column("town").to_strings() == ["Rome", "Oslo"]


EXAMPLE_TIME = datetime(2024, 7, 1, 3, 4, 5)
SPSS_SECONDS = (EXAMPLE_TIME - datetime(1582, 10, 14)).total_seconds()
SAS_SECONDS = (EXAMPLE_TIME - datetime(1960, 1, 1)).total_seconds()
SAS_DAYS = SAS_SECONDS // 86_400
DAY = "2024-07-01"
TIMESTAMP = "2024-07-01 03:04:05.000000"
# For each display format, a stored number and the text of the cell that it is read as.
DATE_FORMATS = {
    "write_sav": {
        **dict.fromkeys(["EDATE10", "QYR8", "MOYR8", "WKYR10"], (SPSS_SECONDS, DAY)),
        **dict.fromkeys(["DATETIME23.2", "YMDHMS19"], (SPSS_SECONDS, TIMESTAMP)),
        **dict.fromkeys(["TIME8", "DTIME11", "MTIME8"], (180_000, "180000")),
        "MONTH3": (7, "7"),
    },
    "write_dta": {
        **dict.fromkeys(["%td", "%tdDD/NN/CCYY", "%-td", "%dM_d,_CY"], (SAS_DAYS, DAY)),
        **dict.fromkeys(["%tc", "%tcDDmonCCYY_HH:MM"], (1000 * SAS_SECONDS, TIMESTAMP)),
        "%tcHH:MM:SS": (180_000_000, "180000"),
        "%tw": (64 * 52 + 26, DAY),
        "%tm": (64 * 12 + 6, DAY),
        "%tq": (64 * 4 + 2, DAY),
        "%th": (64 * 2 + 1, DAY),
        "%tmCCYY": (-1, "1959-12-01"),
        "%ty": (2024, "2024"),
    },
    "write_sas7bdat": {
        **dict.fromkeys(["DATE9.", "MONYY7.", "WORDDATE", "YYQ6.", "E8601DA10."], (SAS_DAYS, DAY)),
        **dict.fromkeys(["DATETIME20.", "E8601DZ"], (SAS_SECONDS, TIMESTAMP)),
        "DTDATE9.": (SAS_SECONDS, DAY),
        "TIME8.": (180_000, "180000"),
    },
}


@pytest.mark.parametrize("writer", DATE_FORMATS)
def test_date_formats(load, tmp_path, writer):
    cases = DATE_FORMATS[writer]
    formats = {f"c{index}": display_format for index, display_format in enumerate(cases)}
    frame = pd.DataFrame({name: [cases[display_format][0], np.nan] for name, display_format in formats.items()})
    getattr(pyreadstat, writer)(frame.assign(row=[1, 2]), tmp_path / "t", variable_format=formats)
    table = load('data "t"')
    actual = {display_format: table.get_column(name).to_strings() for name, display_format in formats.items()}
    assert actual == {display_format: [text, ""] for display_format, (_, text) in cases.items()}


def test_dates_replay_as_numbers(tmp_path):
    """A run that was trained on a date's stored number needs that number."""
    pyreadstat.write_dta(pd.DataFrame({"x": [774.0]}), tmp_path / "t.dta", variable_format={"x": "%tm"})
    data = build_spec(Source("s.tg", 'data "t.dta"\ninput i = "x"\ntask y <- i'), tmp_path).base.data
    assert load_table(data, (), is_prediction=True).read_numbers(["x"], None).tolist() == [[774]]
