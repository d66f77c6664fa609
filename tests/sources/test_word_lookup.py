import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

import taskgraph
from taskgraph.diagnostics import SpecError

DIC = """%
1\tjoy (Joy)
\t2\tself
03\thedge
%
happ*\t1
happen*\t\t3
happy\t1\t2
i\t2
i'm 2
kind\t<of>3/1
kind of\t3
(to) like\t1
:)\t1
café\t1
"""


@pytest.mark.parametrize("content", [DIC.encode(), DIC.replace("\n", "\r\n").encode("utf-16")])
def test_liwc_category_frequencies(build_blocks, tmp_path, content):
    (tmp_path / "d.dic").write_bytes(content)
    texts = ["I’m HAPPY, happier: it happens.", "kind of kind café", "like nothing", None]
    (block,) = build_blocks('lexicon("t", "d.dic")', t=texts)
    assert block.names == ["joy", "self", "hedge"]
    np.testing.assert_allclose(block.values, [[2 / 5, 2 / 5, 1 / 5], [2 / 4, 0, 1 / 4], [0, 0, 0], [np.nan] * 3])
    assert build_blocks.warnings == ["2 of the entries of d.dic are left out, first line 13"]


def test_dicx_marks_and_weights(build_blocks, tmp_path):
    rows = "happ*,X,,\nhappen*,,,\nkind of,,x,\nnull,,-0.5,\n:),X,,\nh*y,X,,\ngood,X,,\nGood,,2,\n12,,X,\ntotal,X,,\n"
    (tmp_path / "d.dicx").write_text(f"DicTerm,joy,hedge,unused\n{rows}", encoding="utf-8-sig")
    (block,) = build_blocks('lexicon("t", "d.dicx")', t=["Happy it happens", "kind of null good", "12 total", None])
    assert block.names == ["joy", "hedge", "unused"]
    np.testing.assert_allclose(block.values, [[1 / 3, 0, 0], [1 / 4, 2.5 / 4, 0], [1 / 2, 1 / 2, 0], [np.nan] * 3])
    assert build_blocks.warnings == ["2 of the entries of d.dicx are left out, first line 6 of d.dicx"]


@pytest.mark.parametrize(
    ("name", "content", "scores"),
    [
        ("dal.csv", "word,ee,aa\nglad,3,2\nnull,1,1.5\n", ["ee", "aa"]),
        ("dal.csv", "word;ee;aa\nglad;3;2\nnull;1;1,5\n", ["ee", "aa"]),
        ("dal.txt", "glad     3.0000  2.0000 \nnull     1.0000  1.5000 \n", ["column_2", "column_3"]),
    ],
)
def test_word_table_scores(build_blocks, tmp_path, name, content, scores):
    (tmp_path / name).write_text(content)
    (block,) = build_blocks(f'lexicon("t", "{name}", pool = [mean, max])', t=["glad, so glad, null", "other", None])
    assert block.names == [*(f"{score}_{statistic}" for statistic in ("mean", "max") for score in scores), "coverage"]
    np.testing.assert_allclose(block.values, [[7 / 3, 5.5 / 3, 3, 2, 3 / 4], [*[np.nan] * 4, 0], [np.nan] * 5], 1e-6)


VECTORS = {"good": [1, 2], "Paris": [3, 0], "do": [0, 4], "n't": [-2, 0], "good bye": [9, 9], "été": [0.5, 0.5]}
GLOVE = "".join(f"{word} {first} {second}\n" for word, (first, second) in VECTORS.items()).encode()
BINARY = [
    word.encode() + b" " + np.array(vector, "<f4").tobytes() for word, vector in VECTORS.items() if " " not in word
]
FILES = {
    "glove.txt": GLOVE,
    "text.vec": b"6 2\n" + GLOVE.replace(b"\n", b" \r\n"),
    "lines.bin": b"5 2\n" + b"\n".join(BINARY) + b"\n",
    "packed.bin.gz": gzip.compress(b"5 2\n" + b"".join(BINARY)),
}


@pytest.mark.parametrize("name", FILES)
def test_mean_word_vectors(build_blocks, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    (block,) = build_blocks(f'vectors("t", "{name}")', t=["GOOD old Paris", "Don't", "été", "unknown", None])
    np.testing.assert_array_equal(block.values, [[2, 1], [-1, 2], [0.5, 0.5], [np.nan] * 2, [np.nan] * 2])


@pytest.mark.parametrize(
    ("source", "name", "content", "message"),
    [
        ("lexicon", "d.dic", b"happy 1\n", "not a LIWC-format dictionary"),
        ("lexicon", "d.dic", b"%\n1 joy\n%\nhappy 2\n", "line 4 of d.dic uses the category 2"),
        ("lexicon", "d.dicx", b"DicTerm,joy\ngood,X\nbad,no\n", '"no" is neither an X nor a weight: line 3'),
        ("lexicon", "d.dicx", b"DicTerm\ngood\n", "has no categories"),
        ("lexicon", "d.csv", b"word\nhappy\n", "at least one of numbers"),
        ("vectors", "v.txt", b"a 1 2\ngood 1\n", "line 2 of v.txt does not hold 2 numbers"),
        ("vectors", "v.txt", b"plain words\n", "not a file of word vectors"),
        ("vectors", "v.bin", FILES["lines.bin"][:-5], "ends before the 5 words"),
    ],
)
def test_invalid_word_files(build_blocks, tmp_path, source, name, content, message):
    with pytest.raises(SpecError, match="there is no file"):
        build_blocks(f'{source}("t", "{name}")', t=["good"])
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SpecError, match=message):
        build_blocks(f'{source}("t", "{name}")', t=["good"])


def test_run_copies_archived_files(build_blocks, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("short.txt", "good 1\n")
        archive.writestr("long.txt", GLOVE)
        archive.writestr("liwc/d.dicx", "DicTerm,joy\ngood,X\n")
    with pytest.raises(SpecError, match=r'(?s)long.txt.*"all.zip/short.txt"'):
        build_blocks('vectors("t", "all.zip")', t=["good"])
    path = (tmp_path / "all.zip").as_posix()
    sources = f'vectors("t", "{path}/long.txt"), lexicon("t", "{path}", sheet = "d.dicx")'
    frame = pd.DataFrame({"t": ["good", "Paris"] * 10, "y": ["a", "b"] * 10})
    spec = f"data {{ split = none }}\ninput x = {sources}\ntask y <- x\ntrain {{ members = 1, epochs = 1 }}"
    run = taskgraph.loads(spec).run(frame, out=tmp_path / "run", jobs=1)
    (tmp_path / "all.zip").unlink()
    assert [array.tolist() for array in run.model().export_inputs(frame[:2]).values()] == [[[1, 2], [3, 0]], [[1], [0]]]
