"""The features of a text do not depend on its script, or on the forms that its letters take."""

import json

import numpy as np
import pandas as pd
import pytest
import regex
from sklearn.feature_extraction.text import CountVectorizer

import taskgraph
from taskgraph.diagnostics import SpecError


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("किताब अच्छी है", {"किताब", "अच्छी", "है"}),
        ("நல்ல படம்", {"நல்ல", "படம்"}),
        ("很好吃", {"很", "好", "吃", "很 好", "好 吃"}),
        ("ケーキ", {"ケ", "ー", "キ", "ケ ー", "ー キ"}),
        ("ดีมา", {"ดี", "ม", "า", "ดี ม", "ม า"}),
        ("ពីរ", {"ពី", "រ", "ពី រ"}),
        ("맛이", {"맛", "이", "맛 이"}),
        ("用iPhone拍照", {"用", "iphone", "拍", "照", "拍 照"}),
    ],
)
def test_terms_by_script(build_blocks, text, terms):
    assert set(build_blocks('tfidf("t")', t=[text])[0].names) == terms


def test_emoji_sequence_is_one_token(build_blocks):
    emoji = ["👩\u200d👩\u200d👧", "👍🏽", "🇫🇷", "🇯🇵"]
    names = build_blocks('text("t")', t=["ok" + "".join(emoji)] * 2)[0].names
    assert {name for name in names if " " not in name} == {"ok", *emoji}


@pytest.mark.parametrize(
    ("plain", "other"),
    [
        ("straße", "STRASSE"),
        ("kırmızı", "KIRMIZI"),
        ("iyi", "İYİ"),
        ("ok12", "ＯＫ１２"),
        ("ガイド", "ｶﾞｲﾄﾞ"),
        ("كتب", "كَتَـبَ"),
        ("שלום", "שָׁלוֹם"),
        ("می\u200cخواهم", "ميخواهم"),
        ("wonderful", "wonder\xadful"),
    ],
)
def test_equivalent_forms_match(build_blocks, tmp_path, plain, other):
    (tmp_path / "d.dic").write_text(f"%\n1 found\n%\n{plain} 1\n", encoding="utf-8")
    (tmp_path / "v.txt").write_text(f"{plain} 1 2\n", encoding="utf-8")
    first, second = build_blocks('tfidf("t")', t=[plain, other])[0].values.toarray()
    assert first.all()
    assert second.all()
    assert build_blocks('lexicon("t", "d.dic")', t=[other])[0].values.tolist() == [[1]]
    assert build_blocks('vectors("t", "v.txt")', t=[other])[0].values.tolist() == [[1, 2]]


def test_english_matches_scikit_learn(build_blocks):
    texts = ["It's a café™, 1½ blocks off… it's A-OK!", "snake_case isn't a café; it's ok", "x² it's ok, it's OK"]
    vectorizer = CountVectorizer(ngram_range=(1, 3), min_df=1)
    expected = pd.DataFrame(vectorizer.fit_transform(texts).toarray(), columns=vectorizer.get_feature_names_out())
    (block,) = build_blocks('tfidf("t", ngrams = 3)', t=texts)
    assert sorted(block.names) == list(expected)
    np.testing.assert_array_equal(block.values.toarray(), expected[block.names])


def test_entries_match_unspaced_text(build_blocks, tmp_path):
    entries = "好 1\n不好 2\n快乐* 1\nอร่อย 1\nकिताब 1\n👍🏽 1\n"
    (tmp_path / "d.dic").write_text(f"%\n1 good\n2 bad\n%\n{entries}", encoding="utf-8")
    (tmp_path / "v.txt").write_text("好 1 0\n不好 0 1\n好吗 9 9\n快乐 3 0\nอร่อย 5 5\n👍🏽 0 4\n", encoding="utf-8")
    texts = ["天气不好但是快乐", "不，好", "อร่อยดี", "किताब कि", "so 👍🏽 🎉"]
    frequencies = build_blocks('lexicon("t", "d.dic")', t=texts)[0].values
    np.testing.assert_allclose(frequencies, [[1 / 4, 1 / 4], *[[1 / 2, 0]] * 4])
    means = build_blocks('vectors("t", "v.txt")', t=texts)[0].values
    np.testing.assert_array_equal(means, [[1.5, 0.5], [1, 0], [5, 5], [np.nan] * 2, [0, 4]])


def test_segmented_words_stay_whole(build_blocks, tmp_path):
    (tmp_path / "d.dic").write_text("%\n1 good\n%\n好 1\n", encoding="utf-8")
    (block,) = build_blocks('lexicon("t", "d.dic")', t=["他 好像 很 好"])
    assert block.values.tolist() == [[1 / 4]]
    assert build_blocks('lexicon("t", "d.dic")', saved=block.settings, t=["好像"])[0].values.tolist() == [[0]]
    assert (
        build_blocks('lexicon("t", "d.dic")', t=["味道很好 便宜 下次再来 推荐"])[0].values[0, 0] > 0
    )  # spaces for commas


def test_format_1_keeps_tokens(build_blocks, tmp_path):
    """The expected values were made by version 0.1.0."""
    (tmp_path / "d.dic").write_text("%\n1 a\n2 b\n%\n好吃 1\nकिताब 2\nstrasse 1\n", encoding="utf-8")
    (tmp_path / "d.dicx").write_text("Entry,a\nstraße,3\nother,1\n", encoding="utf-8")
    (tmp_path / "v.txt").write_text("好吃 1 0\nक 0 2\nकिताब 8 8\nstraße 4 0\n👍🏽 9 9\n", encoding="utf-8")

    def read_format_1(source):
        return build_blocks(source, saved={}, t=["很好吃 किताब Straße ＯＫ 👍🏽"])

    assert read_format_1('tfidf("t")')[0].names == ["straße", "很好吃", "ｏｋ"]
    word_ngrams, character_ngrams, _ = read_format_1('text("t")')
    assert word_ngrams.names[:10] == ["straße", "क", "त", "ब", "ा", "ि", "很好吃", "ｏｋ", "🏽", "👍"]
    assert character_ngrams.names == [" str", " 很好吃", " ｏｋ ", "aße ", "raße", "stra", "traß", "很好吃 "]
    np.testing.assert_allclose(read_format_1('lexicon("t", "d.dic")')[0].values, [[0, 1 / 6]])
    np.testing.assert_allclose(read_format_1('lexicon("t", "d.dicx")')[0].values, [[3, 1 / 6]])
    np.testing.assert_allclose(read_format_1('vectors("t", "v.txt")')[0].values, [[2, 1]])


def test_unknown_tokenizer_is_refused(build_blocks):
    with pytest.raises(SpecError, match="a tokeniser that this version does not have"):
        build_blocks('tfidf("t")', saved={"tokeniser": r"\w+"}, t=["words"])


def test_unspaced_text_end_to_end(tmp_path):
    """Only the order of two characters tells the classes apart."""
    rng = np.random.default_rng(0)
    filler = ["".join(rng.choice(list("天地人山水火木金土日月"), 6)) for _ in range(300)]
    labels = rng.choice(["上海", "海上"], 300)
    frame = pd.DataFrame(
        {"t": [text[:3] + label + text[3:] for text, label in zip(filler, labels, strict=True)], "y": labels}
    )
    spec = 'data { split = none }\ninput x = text("t")\ntask y <- x\ntrain { members = 1 }'
    model = taskgraph.loads(spec).run(frame[:240], out=tmp_path / "run", jobs=1).model()
    assert (model.predict(frame[240:])["y"].to_numpy() == labels[240:]).mean() > 0.95

    model.export(tmp_path / "m.pt2")
    port, length = json.loads((tmp_path / "m.pt2.json").read_text(encoding="utf-8"))["inputs"]
    assert length["columns"] == ["length"]  # and no input without columns, which ONNX cannot take
    tokens = regex.findall(regex.search(r"tokens each match of (\S+)", port["supply"])[1], frame.t[0])
    word_ngrams = {" ".join(tokens[start:end]) for start in range(len(tokens)) for end in range(len(tokens) + 1)}
    inputs = model.export_inputs(frame[:1])[port["name"]][0]
    assert inputs.any()
    assert [term in word_ngrams for term in port["columns"]] == (inputs > 0).tolist()
