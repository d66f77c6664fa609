"""What nets read, fitted on training rows alone."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support import Study, make_spec, make_table, mask_values

FRAME = make_table(200)


def read_features(sources, frame, extra_statements=""):
    """Return the encoded features of an input with `sources`, and the training rows."""
    study = Study(
        make_spec(f"task a <- x {{ net = linear }}\n{extra_statements}", inputs=f"input x = {sources}"), frame
    )
    return study.get_features("a"), study.replicas[0].train


def assert_same_columns(actual, expected):
    """Compare two matrices whose columns may be in different orders."""
    assert actual.shape == expected.shape
    assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-5)


def test_missing_numbers_are_flagged():
    frame = mask_values(FRAME, "x_0", 0.3).assign(x_1=FRAME["x_1"] * 1e12, x_2=0.1, x_4=np.nan)
    frame.loc[::9, "x_3"] = np.inf
    frame.loc[::20, "x_3"] = -np.inf
    actual, train = read_features('"x_*"', frame)
    values = frame[["x_0", "x_1", "x_3"]].replace([np.inf, -np.inf], np.nan).to_numpy()
    values = np.hstack([values, np.isnan(values[:, [0, 2]])])
    assert_same_columns(actual[:, actual.any(0)], np.nan_to_num(StandardScaler().fit(values[train]).transform(values)))


def test_large_table_is_standardized():
    frame = make_table(3000)
    values = np.random.default_rng(0).normal(np.arange(3000)[:, None] / 500, size=(3000, 100))
    actual, train = read_features('"n_*"', frame.join(type(frame)(values).add_prefix("n_")))
    assert_allclose(actual, StandardScaler().fit(values[train]).transform(values), atol=1e-5)


def test_indicators_are_standardized():
    frame = FRAME.assign(c=FRAME["c"].mask((FRAME["part"] == 0) & (FRAME["x_0"] > 0), "new"))
    actual, train = read_features('"c", "b"', frame)
    values = pd.get_dummies(frame[["c", "b"]], dtype=float).drop(columns=["c_new", "b_no"])
    expected = StandardScaler().fit(values.iloc[train]).transform(values)
    expected[frame["c"] == "new", :3] = 0
    assert_same_columns(actual, expected)


@pytest.mark.parametrize(("source", "column"), [('"kind"', "kind"), ('category("code")', "code")])
def test_categories_are_one_hot(source, column):
    frame = FRAME.assign(kind=FRAME["g"], code=np.arange(200) % 90)
    actual, train = read_features(source, frame)
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(frame[[column]].iloc[train])
    assert_same_columns(actual, encoder.transform(frame[[column]]))


@pytest.mark.parametrize(
    ("options", "sklearn_options"),
    [
        ("", {}),
        (", ngrams = 3", {"ngram_range": (1, 3)}),
        (", ngrams = 2, min_df = 3", {"ngram_range": (1, 2), "min_df": 3}),
        (", sublinear = true", {"sublinear_tf": True}),
    ],
)
def test_tfidf_matches_sklearn(options, sklearn_options):
    rng = np.random.default_rng(0)
    words = ["The", "the", "café", "don't", "a", "naïve,", "x_1", "42", "хорошо", "end.", *(f"w{n}" for n in range(80))]
    frequencies = 1 / np.arange(1, 91)
    texts = np.array(
        [" ".join(rng.choice(words, rng.integers(12), p=frequencies / frequencies.sum())) for _ in range(200)]
    )
    actual, train = read_features(f'tfidf("t"{options})', FRAME.assign(t=texts))
    assert_same_columns(actual, TfidfVectorizer(**sklearn_options).fit(texts[train]).transform(texts).toarray())


def test_max_features_keeps_frequent_terms():
    texts = np.array([" ".join(f"w{n}" for n in range(row % 10)) for row in range(200)])
    actual, train = read_features('tfidf("t", max_features = 3)', FRAME.assign(t=texts))
    expected = TfidfVectorizer(vocabulary=["w0", "w1", "w2"]).fit(texts[train]).transform(texts)
    assert_same_columns(actual, expected.toarray())


def test_wildcard_excludes_reserved_columns():
    frame = FRAME[["g", "part", "a", "w", "x_0"]]
    actual, _ = read_features('"*"', frame, "variant other { task w <- x }")
    assert_array_equal(actual, read_features('"x_0"', frame)[0])
