"""CoNLL-U and BIO files. The package conllu is the independent reader."""

import gzip
import io
import tarfile
import zipfile

import conllu
import pandas as pd
import pytest

import taskgraph
from taskgraph.diagnostics import SpecError

TREEBANK = """\
# newdoc id = d1
# sent_id = a
# text = Vámonos al mar.
# mood = glad
1-2	Vámonos	_	_	_	_	_	_	_	_
1	Vamos	ir	VERB	_	Mood=Imp	0	root	0:root	_
2	nos	yo	PRON	_	_	1	expl:pv	1:expl:pv	_
3	New York	New York	PROPN	_	_	1	obl	1:obl	SpaceAfter=No
4	.	.	PUNCT	.	_	1	punct	1:punct	_

# newdoc
# a remark
1	_	_	SYM	_	_	3	nsubj:pass	2.1:nsubj	_
2	"	"	PUNCT	''	_	3	punct	3:punct	_
2.1	is	be	VERB	_	_	_	_	0:root	CopyOf=-1
3	NA	NA	NOUN	_	_	0	root	2.1:obj	_
3.1	too	too	ADV	_	_	_	_	2.1:advmod	_

"""
NEWS = """\
-DOCSTART- -X- -X- O

Oslo NNP B-NP B-LOC
won VBD B-VP O
# # B-NP O

-DOCSTART- -X- -X- O

New NNP B-NP B-ORG
Bank NNP I-NP I-ORG
"""


def read_columns(table, *columns):
    return [table.get_column(column).to_strings() for column in columns]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.conllu", TREEBANK),
        ("t.conllu.gz", gzip.compress(TREEBANK.encode())),
        ("t.txt", TREEBANK.replace("\n", "\r\n").encode("utf-16")),
        ("t.conll", TREEBANK.rstrip().replace("\n\n", "\n\t\t\n\n")),
    ],
    ids=["plain", "compressed", "windows", "stray_whitespace"],
)
def test_conllu_matches_reference_reader(load, name, content):
    table = load(f'data "{name}"', {name: content})
    words = [word for sentence in conllu.parse(TREEBANK) for word in sentence if isinstance(word["id"], int)]
    field_by_column = {"position": "id", "word": "form", "lemma": "lemma", "head": "head", "deprel": "deprel"}
    for column, field in field_by_column.items():
        assert table.get_column(column).to_strings() == [str(word[field]) for word in words]
    assert read_columns(table, "sentence", "document") == [list("1111222")] * 2
    assert table.get_column("relation").to_strings() == ["root", "expl", "obl", "punct", "nsubj", "punct", "root"]
    assert table.read_categories("xpos").names == ("''", ".", "_")
    assert table.get_column("mood").to_strings() == ["glad"] * 4 + [""] * 3
    assert table.match_columns("*", None) == ["word", "lemma", "upos", "xpos", "feats", "head", "relation"]


def test_published_treebank(load, real_data):
    table = load(f'data "{real_data.as_posix()}/raw/en_ewt-ud-dev.conllu.gz"')
    expected = pd.read_csv(real_data / "ewt.csv.gz", keep_default_na=False).query("part == 'valid'")
    expected["sentence"] -= expected.sentence.min() - 1
    for column in "sentence", "position", "word", "upos", "head", "relation":
        assert table.get_column(column).to_strings() == expected[column].astype(str).tolist()


def build_archive(archive_format, files):
    content = io.BytesIO()
    with (
        zipfile.ZipFile(content, "w")
        if archive_format == "zip"
        else tarfile.open(fileobj=content, mode="w:gz") as archive
    ):
        for name, text in files.items():
            if archive_format == "zip":
                archive.writestr(name, text)
            else:
                entry = tarfile.TarInfo(name)
                entry.size = len(text.encode())
                archive.addfile(entry, io.BytesIO(text.encode()))
    return content.getvalue()


@pytest.mark.parametrize("directory", ["ud", "c.zip", "c.tar.gz/ud"])
def test_sentence_numbers_span_files(load, directory):
    files = {f"ud/{part}.conllu": TREEBANK for part in ("train", "dev", "test")}
    files |= {"c.zip": build_archive("zip", files), "c.tar.gz": build_archive("tar", files)}
    split = f'test("{directory}/test.conllu", validation = "{directory}/dev.conllu")'
    table = load(f'data "{directory}/train.conllu" {{ split = {split} }}', files)
    assert table.get_column("sentence").to_strings() == list("111122233334445555666")
    assert table.in_validation_file.tolist() == [False] * 7 + [True] * 7 + [False] * 7
    assert table.row_numbers[table.in_test_file].tolist() == list(range(1, 8))
    assert load('data "ud/*.conllu"').get_column("sentence").to_strings() == list("111122233334445555666")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ('data "c.zip"', r'c\.zip/a/x\.csv"'),
        ('data "c.zip/x.csv"', r"holds a/x\.csv, b/x\.csv"),
        ('data "c.zip/y.csv"', r'holds no "y\.csv"'),
        ('data "t.csv/x.csv"', "not an archive or a workbook"),
        ('data "t.csv" { validation = "dev.csv" }', r'validation = "dev\.csv"\)'),
    ],
)
def test_invalid_archive_path_raises(load, statement, message):
    with pytest.raises(SpecError, match=message):
        load(statement, {"c.zip": build_archive("zip", {"a/x.csv": "x\n1", "b/x.csv": "x\n2"}), "t.csv": "x\n1"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2\tnos\t", "2 nos ", "line 7 of t.conllu has 8 fields"),
        ("punct\t_\n\n", "punct\t_\n", 'line 12 of t.conllu has the ID "1", expected 5'),
        ("\t3\tnsubj", "\t4\tnsubj", 'the head "4" at line 13 of t.conllu'),
        ("\t3\tnsubj", "\tx\tnsubj", 'the head "x" at line 13 of t.conllu'),
        (TREEBANK, "# text = nothing", "has no words"),
    ],
)
def test_damaged_treebank_raises(load, old, new, message):
    with pytest.raises(SpecError, match=message):
        load('data "t.conllu"', {"t.conllu": TREEBANK.replace(old, new)})


def test_conll_2003_layout(load):
    table = load('data "eng.train"', {"eng.train": NEWS})
    assert read_columns(table, "sentence", "position", "document") == [list("11122"), list("12312"), list("11122")]
    assert read_columns(table, "word", "pos", "chunk", "tag") == [
        ["Oslo", "won", "#", "New", "Bank"],
        ["NNP", "VBD", "#", "NNP", "NNP"],
        ["B-NP", "B-VP", "B-NP", "B-NP", "I-NP"],
        ["B-LOC", "O", "O", "B-ORG", "I-ORG"],
    ]
    assert not table.warnings


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "#go O\nto O\nRome B-to\n\nNew B-from\nYork I-from\n"),
        ("t.tsv", "# intent = fly\n#go\tO\nto\tO\nRome\tB-to\n\n\n# intent = ask\nNew\tB-from\nYork\tI-from"),
        ("t.iob2", "1\t#go\tO\t-\n2\tto\tO\t-\n3\tRome\tB-to\t-\n\n1\tNew\tB-from\tx\n2\tYork\tI-from\tx\n"),
        ("t.bio", "#go   O\nto    O\nRome  I-to\n \nNew   I-from\nYork  I-from\n"),
    ],
    ids=["spaces", "comments", "numbered", "iob1"],
)
def test_other_tag_layouts(load, name, content):
    table = load(f'data "{name}"', {name: content})
    assert read_columns(table, "sentence", "word", "tag") == [
        list("11122"),
        ["#go", "to", "Rome", "New", "York"],
        ["O", "O", "B-to", "B-from", "I-from"],
    ]
    assert len(table.warnings) == (1 if name == "t.bio" else 0)


def test_header_prevents_bio_detection(load):
    text = "token\tlabel\n" + "a\tO\nb\tB-x\n\n" * 20
    assert load('data "t.tsv"', {"t.tsv": text}).columns == ["token", "label"]


def test_missing_tag_raises(load):
    with pytest.raises(SpecError, match=r"line 4 of t\.conll has 3 fields, and most lines have 4"):
        load('data "t.conll"', {"t.conll": NEWS.replace("won VBD", "won")})


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tagger")
    for part, copy_count in ("train", 9), ("dev", 2), ("test", 3):
        (directory / f"{part}.conllu").write_text(TREEBANK * copy_count, encoding="utf-8")
    (directory / "s.tg").write_text("""
        data "train.conllu" { group = "sentence", split = test("test.conllu", validation = "dev.conllu") }
        input words = "word"
        task upos, relation <- words { net = linear }
        task kind <- words { net = linear, label = "xpos" }
        task place <- words { net = linear, label = "position", loss = cross_entropy }
        train { members = 1, epochs = 40, optimizer = adam(0.3) }
    """)
    return taskgraph.load(directory / "s.tg").run(out=directory / "run", jobs=1, quiet=True)


def test_predict_fills_treebank(tagger, tmp_path):
    assert len(tagger.predictions) == 21
    unannotated = conllu.parse(TREEBANK)
    for word in (word for sentence in unannotated for word in sentence if isinstance(word["id"], int)):
        word["upos"] = word["deprel"] = None
    (tmp_path / "new.conllu").write_text("".join(sentence.serialize() for sentence in unannotated), encoding="utf-8")
    for _ in range(2):  # an earlier output is replaced
        assert tagger.model().predict_to(tmp_path / "out.conllu", tmp_path / "new.conllu") == 7
    actual = conllu.parse((tmp_path / "out.conllu").read_text(encoding="utf-8"))
    expected = conllu.parse(TREEBANK)
    for actual_sentence, expected_sentence in zip(actual, expected, strict=True):
        for word in (word for word in expected_sentence if isinstance(word["id"], int)):
            word["deprel"] = word["deprel"].partition(":")[0]
            word["misc"] = (word["misc"] or {}) | {"place": str(word["id"])}
        assert [dict(word, xpos=0) for word in actual_sentence] == [dict(word, xpos=0) for word in expected_sentence]
        assert actual_sentence.metadata.items() >= expected_sentence.metadata.items()
    assert actual[0][-1]["xpos"] == "."
    with pytest.raises(SpecError, match="is not recorded as an earlier output"):
        tagger.model().predict_to(tmp_path / "new.conllu", tmp_path / "out.conllu")


def test_predict_builds_treebank(tagger, tmp_path):
    rows = {"sentence": ["b", "a", "b"], "position": [2, 1, 1], "word": ["nos", "New\tYork", "Vamos"]}
    tagger.model().predict_to(tmp_path / "out.conllu", pd.DataFrame(rows))
    actual = conllu.parse((tmp_path / "out.conllu").read_text(encoding="utf-8"))
    assert [sentence.metadata["sent_id"] for sentence in actual] == ["b", "a"]
    assert [[(word["id"], word["form"], word["upos"]) for word in sentence] for sentence in actual] == [
        [(1, "Vamos", "VERB"), (2, "nos", "PRON")],
        [(1, "New York", "PROPN")],
    ]
    with pytest.raises(SpecError, match='has no column "sentence"'):
        tagger.model().predict_to(tmp_path / "none.conllu", pd.DataFrame(rows).drop(columns="sentence"))
    assert not (tmp_path / "none.conllu").exists()
