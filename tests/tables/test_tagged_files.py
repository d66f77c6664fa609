"""Tagged words as users save them: numbered lines, `_` in CoNLL-U, integer tags, and lists of tokens."""

import json

import numpy as np
import pandas as pd
import pytest

from taskgraph.diagnostics import Source, SpecError
from taskgraph.features.prepare import prepare_variants
from taskgraph.graph.spec import build_spec
from taskgraph.scaffold.spec_writer import write_spec

NUMBERED = "1\tWe\tO\n2\tsaw\tO\n3\tAda\tB-PER\n4\t.\tO\n\n1\tIn\tO\n2\t2\tO\n3\tdays\tO\n"
TOKENS = [["We", "saw", "O'Neil"], ["New", "York", ",", '"', "["]]
TAGS = [["O", "O", "B-PER"], ["B-LOC", "I-LOC", "O", "O", "O"]]


def make_records(record_count=30):
    rng = np.random.default_rng(0)
    words = [rng.integers(40, size=rng.integers(3, 8)).tolist() for _ in range(record_count)]
    return pd.DataFrame(
        {
            "id": range(record_count),
            "tokens": [[f"w{word}" for word in sentence] for sentence in words],
            "tags": [[["O", "B-x", "B-y"][word % 3] for word in sentence] for sentence in words],
            "codes": [[word % 5 for word in sentence] for sentence in words],
        }
    )


def read_label(tmp_path, values, options=""):
    rows = pd.DataFrame({"sentence": np.arange(400) // 5, "word": [f"w{index % 97}" for index in range(400)]})
    rows.assign(tag=np.resize(values, 400)).to_csv(tmp_path / "simulated.csv", index=False)
    text = 'data "simulated.csv"\ninput words = word("word")\nlayer shared <- words { context = whole("sentence") }\n'
    spec = build_spec(Source("test.tg", f"{text}task tag <- shared {{ {options} }}"), tmp_path)
    return prepare_variants(spec, spec.select(), None)[0][0].labels["tag"]


@pytest.mark.parametrize(
    ("content", "warning_count"),
    [
        (NUMBERED.replace("4\t.", "99\t."), 1),
        (NUMBERED.replace("2\tsaw", "2a\tsaw"), 1),
        (NUMBERED.replace("2\tsaw", "1\tsaw"), 1),
        (NUMBERED.replace("1\tIn", "5\tIn").replace("2\t2", "6\t2").replace("3\tdays", "7\tdays"), 0),
        ("".join(f"{int(line[0]) - 1}{line[1:]}\n" if line else "\n" for line in NUMBERED.splitlines()), 0),
    ],
    ids=["wrong", "not_integer", "repeated", "running", "from_zero"],
)
def test_misnumbered_words_stay_words(load, content, warning_count):
    table = load('data "t.conll"', {"t.conll": content})
    assert table.get_column("word").to_strings() == ["We", "saw", "Ada", ".", "In", "2", "days"]
    assert len(table.warnings) == warning_count


def test_restarted_numbers_raise(load):
    with pytest.raises(SpecError, match="restart at line 5"):
        load('data "t.conll"', {"t.conll": NUMBERED.replace("\n\n", "\n")})


@pytest.mark.parametrize("tags", ["I-x E-x O E-x", "B I O B", "B-x M-x E-x S-x", "x-B x-I O x-B"])
def test_other_schemes_read_unchanged(load, tags):
    content = "".join(f"word {tag}\n" for tag in tags.split()) + "\n"
    assert load('data "t.txt"', {"t.txt": content * 2}).get_column("tag").to_strings() == tags.split() * 2


@pytest.mark.parametrize(("features", "expected"), [("Mood=Imp", ["Mood=Imp", "_", "_", ""]), ("_", [""] * 4)])
def test_empty_feats_are_values(load, features, expected):
    words = [(1, "VERB", features), (2, "PUNCT", "_"), (1, "INTJ", "_"), (1, "_", "_")]
    lines = []
    for number, upos, feats in words:
        if number == 1:
            lines.append("")
        lines.append(f"{number}\tw\t_\t{upos}\t_\t{feats}\t_\t_\t_\t_")
    table = load('data "t.conllu"', {"t.conllu": "\n".join(lines)})
    assert table.get_column("feats").to_strings() == expected
    assert set(table.read_categories("feats").names) == set(expected) - {""}
    assert table.get_column("upos").to_strings() == ["VERB", "PUNCT", "INTJ", ""]
    assert table.get_column("xpos").to_strings() == [""] * 4
    assert table.get_column("lemma").to_strings() == [""] * 4


@pytest.mark.parametrize(
    ("values", "options", "classes"),
    [
        ([0, 1, 2, 4], "", ("0", "1", "2", "4")),
        ([0, 1, 2, -100], "", ("0", "1", "2")),
        ([0, 1, 2, 4], "loss = mse", ()),
        ([180, 240, 310], "", ()),
        ([0, 0.5, 1], "", ()),
    ],
)
def test_integer_tags_are_classes(tmp_path, values, options, classes):
    assert read_label(tmp_path, values, options).classes == classes


def test_ambiguous_integer_tags_raise(tmp_path):
    with pytest.raises(SpecError, match="tag codes or amounts"):
        read_label(tmp_path, np.arange(101))


@pytest.mark.parametrize(
    "format_list", [str, json.dumps, lambda items: str(np.array(items))], ids=["python", "json", "numpy"]
)
def test_rows_expand_csv_lists(load, format_list):
    rows = pd.DataFrame({"score": ["1,5", "2,5"], "Tokens": map(format_list, TOKENS), "tags": map(format_list, TAGS)})
    table = load('data "t.csv" { rows = "tokens", "tags" }', {"t.csv": rows.to_csv(index=False, sep=";")})
    assert table.get_column("tokens").to_strings() == [*TOKENS[0], *TOKENS[1]]
    assert table.get_column("tags").to_strings() == [*TAGS[0], *TAGS[1]]
    assert table.get_column("record").to_strings() == list("11122222")
    assert table.read_numbers(["score"], None)[:, 0].tolist() == [1.5] * 3 + [2.5] * 5


@pytest.mark.parametrize("cell", ["a b", "['a' ... 'b']", "['a', 'b' 'c']", "[print(1)]", "['a'"])
def test_rows_reject_other_cells(load, cell):
    with pytest.raises(SpecError, match="not a list"):
        load('data "t.csv" { rows = "tokens" }', {"t.csv": f'tokens,y\n"{cell}",1\n'})


@pytest.mark.parametrize(
    ("name", "option"), [("t.csv", 'sheet = "a"'), ("t.csv", 'codes = "x"'), ("t.jsonl", "header = 2")]
)
def test_unused_option_warns(load, name, option):
    table = load(f'data "{name}" {{ {option} }}', {"t.csv": "x,y\n1,2\n", "t.jsonl": '{"x": 1}\n{"x": 2}\n'})
    assert [warning.message for warning in table.warnings] == [f"`{option.split()[0]}` has no effect on {name}"]


@pytest.mark.parametrize(
    ("name", "goal", "settings"),
    [
        ("t.jsonl", "tags", []),
        ("t.jsonl", "tags", ["data.rows=[tokens, tags]"]),
        ("t.parquet", "codes", []),
        ("t.csv", "tags", []),
    ],
)
def test_new_finds_token_lists(tmp_path, name, goal, settings):
    records = make_records()
    records.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    records.to_parquet(tmp_path / "t.parquet")
    records.to_csv(tmp_path / "t.csv", index=False)
    write_spec(tmp_path / name, goal, [], settings, tmp_path / "s.tg")
    text = (tmp_path / "s.tg").read_text(encoding="utf-8")
    assert 'word("tokens")' in text
    assert 'whole("record")' in text
    assert ("cross_entropy" in text) == (goal == "codes")


def test_new_ignores_unequal_lists(tmp_path):
    records = make_records().assign(tags=[["a", "b"], ["b"]] * 15)[["tokens", "tags"]]
    records.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    write_spec(tmp_path / "t.jsonl", "tags", [], [], tmp_path / "s.tg")
    assert "rows =" not in (tmp_path / "s.tg").read_text(encoding="utf-8")
