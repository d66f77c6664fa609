"""Completion and hover. `|` marks the cursor."""

import pytest

from taskgraph.lsp.completion import get_hover_text, list_completions
from taskgraph.lsp.outline import Outline
from taskgraph.lsp.table_columns import read_column_names

HEADER = 'input voice = "f_*"\nlayer shared <- voice\ntask arousal <- shared\nvariant flat { drop arousal }\n'


def locate_cursor(text):
    return Outline(HEADER + text.replace("|", "")), len(HEADER) + text.index("|")


@pytest.mark.parametrize(
    ("text", "included", "excluded"),
    [
        ("ta|", "task variant", "drop voice"),
        ("variant v {\n  |\n}", "task drop", "variant"),
        ("task y <- |", "voice shared arousal hidden", "y flat epsilon"),
        ("task y <- voice,\n  hidden(|", "arousal", "voice hidden"),
        ("task y <- voice { |", "epsilon net", "epochs voice"),
        ("task y <- voice { weight = 2, ep| }", "epsilon", "voice"),
        ("task y <- voice {\n net = mlp(2)\n |\n}", "epsilon", "mlp dropout"),
        ("defaults layer { |", "net", "epsilon"),
        ("task y <- voice { net = |", "mlp linear auto", "epsilon sweep"),
        ("task y <- voice { net = mlp(5, |", "dropout", "widths epsilon"),
        ("task y <- voice { net = mlp(5, activation = |", "relu", "dropout"),
        ("variant v { task arousal { reference = sweep(best, |", "pretrained", "epsilon"),
        ("task y <- voice { net = mlp(5, activation = choose(relu, |", "gelu", "dropout"),
        ("task y <- voice { net = choose(linear, |", "mlp choose", "epsilon"),
        ("task y <- voice { classes = |", "median", "choose"),
        ('data "t.csv" { split = |', "folds", "choose"),
        ("train { optimizer = |", "adam adamw sgd auto", "cosine"),
        ("train { goal = [|", "arousal", "voice"),
        ("stage one = |", "arousal", "voice"),
        ("variant v from |", "flat base", "arousal"),
        ("input words = |", "tfidf text", "voice"),
        ('input words = tfidf("|")', "COLUMN", "min_df"),
        ('input words = "a", "b|', "COLUMN", "tfidf"),
        ('data "t.csv" { split = folds("|', "COLUMN", "folds"),
        ('data "t.csv" { where = equals("a", "|', "", "COLUMN"),
        ('data "|"', "", "COLUMN"),
        ("# ta|", "", "task"),
    ],
)
def test_completion(text, included, excluded):
    names = {completion.name for completion in list_completions(*locate_cursor(text), lambda: ["COLUMN"])}
    assert names >= set(included.split())
    assert not names & set(excluded.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ta|sk y <- voice", "A network, a label and a loss"),
        ("task y <- sha|red", "layer shared <- voice"),
        ("task y <- voice { refer|ence = best }", "`pretrained`"),
        ("task y <- voice { net = ml|p(4) }", "mlp(widths..."),
        ("task y <- voice { net = mlp(4, batch|norm = true) }", "Default: `false`"),
        ("task hidden <- voice\ntask y <- hid|den(hidden)", "The layer before"),
        ("task hidden <- voice\ntask y <- hidden(hid|den)", "task hidden <- voice"),
    ],
)
def test_hover(text, expected):
    assert expected in get_hover_text(*locate_cursor(text))


def test_column_names_include_joins(tmp_path):
    (tmp_path / "t.csv").write_text("key,pitch\na,1\nb,2\n")
    (tmp_path / "j.csv").write_text("key,age\na,30\nb,40\n")
    text = 'data "t.csv" {\n id = "key" # rows\n}\njoin "j.csv" { on = "key" }\ninput x = "'
    assert read_column_names(Outline(text), tmp_path) == ("key", "pitch", "age")
    assert read_column_names(Outline('data "t.csv" { group = "'), tmp_path) == ("key", "pitch")
    assert read_column_names(Outline('data "absent.csv"'), tmp_path) == ()
