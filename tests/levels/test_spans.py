"""Span tags in each scheme: detection, decoding and scores, against spans that the tests encode themselves."""

import itertools

import numpy as np
import pandas as pd
import pytest
from levels.nested import run_spec
from support import Study

from taskgraph.metrics.decisions import DecisionRule
from taskgraph.metrics.decoding import Sequences
from taskgraph.metrics.sequence_metrics import mark_spans
from taskgraph.metrics.tag_schemes import SCHEMES, parse_tags

SPEC = """data "simulated.csv" { split = holdout(0.3) }
input x = "x"
task tag <- x { context = whole("sentence")%s }
"""
# The letters of a span's first, middle and last row, and of a single-row span.
LETTERS = {"IOB2": "BIIB", "IOE2": "IIEE", "BIOES": "BIES", "BILOU": "BILU", "BMES": "BMES", "IO": "IIII"}


def encode_spans(spans, length, scheme, notation="{0}-{1}"):
    """Return the tags of `length` rows with these (start, end, type) `spans`."""
    tags = ["O"] * length
    for start, end, span_type in spans:
        first, middle, last, single = LETTERS.get(scheme, "IIII")
        letters = [single] if end == start + 1 else [first, *middle * (end - start - 2), last]
        if scheme == "IOB1" and any(span[1:] == (start, span_type) for span in spans):
            letters[0] = "B"
        if scheme == "IOE1" and any(span[::2] == (end, span_type) for span in spans):
            letters[-1] = "E"
        tags[start:end] = [notation.format(letter, span_type) for letter in letters]
    return tags


def sample_spans(rng, length, types="ab"):
    edges = np.flatnonzero([True, *(rng.random(length - 1) < 0.5), True]).tolist()
    return [(*pair, str(rng.choice(list(types)))) for pair in itertools.pairwise(edges) if rng.random() < 0.7]


def make_sequences(count, length, **options):
    return Sequences("spans", np.repeat(np.arange(count), length), np.tile(np.arange(length) + 1, count), **options)


def count_spans(true_tags, called_tags, sentence_count=1):
    """Return the numbers of true, called and correct spans. An empty tag is unlabelled."""
    classes = tuple(sorted({*true_tags, *called_tags} - {""}))
    truth = np.array([classes.index(tag) if tag else np.nan for tag in true_tags])
    called = np.array([[classes.index(tag) for tag in called_tags]])
    marks = mark_spans(make_sequences(sentence_count, len(truth) // sentence_count), classes, truth, called)
    return tuple(marks[name].sum() for name in ("true", "predicted", "correct"))


@pytest.mark.parametrize("notation", ["{0}-{1}", "{0}_{1}", "{1}-{0}", "{0}"])
@pytest.mark.parametrize("scheme", [*SCHEMES, "BILOU", "BMES"])
def test_span_counts_match(scheme, notation):
    rng = np.random.default_rng(0)
    types = "a" if notation == "{0}" else ["per", "work-of-art"]
    true_spans, called_spans = ([sample_spans(rng, 6, types) for _ in range(40)] for _ in range(2))
    true_tags, called_tags = (
        [tag for spans in sentences for tag in encode_spans(spans, 6, scheme, notation)]
        for sentences in (true_spans, called_spans)
    )
    hit_count = sum(len(set(true) & set(called)) for true, called in zip(true_spans, called_spans, strict=True))
    expected = sum(map(len, true_spans)), sum(map(len, called_spans)), hit_count
    assert count_spans(true_tags, called_tags, 40) == expected


@pytest.mark.parametrize(
    ("true_tags", "called_tags", "expected"),
    [
        ("B-a,,I-a,O,B-a,O", "B-a,I-a,I-a,O,B-a,O", (1, 1, 1)),
        ("O,,O,O,B-a,I-a", "O,B-a,O,O,B-a,O", (1, 1, 0)),
        ("B-a,,O,B-a,O,O", "B-a,I-a,O,O,O,O", (1, 0, 0)),
    ],
)
def test_blank_tags_exclude_spans(true_tags, called_tags, expected):
    assert count_spans(true_tags.split(","), called_tags.split(",")) == expected


def test_blanks_stay_within_sentences():
    assert count_spans(["O", "B-a", "", "", "B-a", "O"], ["O", "B-a", "O", "O", "B-a", "O"], 3) == (2, 2, 2)


@pytest.mark.parametrize(
    "classes", ["B M", "S M L", "A B O", "E I", "E W", "0 1", "O", "B-cell T-cell", "type-B type-E x y"]
)
def test_ordinary_classes_rejected(classes):
    assert parse_tags(classes.split()) is None


@pytest.mark.parametrize("classes", ["b-x i-x o", "B-x I-x 0", "B-x I-x Other", "B M E S", "B I", "I O", "I-x O"])
def test_tag_variants_accepted(classes):
    assert parse_tags(classes.split())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_decoding_matches_enumeration(scheme):
    rng = np.random.default_rng(0)
    valid_paths = sorted({tuple(encode_spans(sample_spans(rng, 3), 3, scheme)) for _ in range(2000)})
    classes = tuple(sorted({tag for path in valid_paths for tag in path}))
    paths = np.array([[classes.index(tag) for tag in path] for path in valid_paths])
    probabilities = rng.dirichlet(np.ones(len(classes)), (50, 3))
    expected = paths[probabilities[:, np.arange(3), paths].prod(-1).argmax(1)]
    decoded = make_sequences(50, 3, scheme=scheme).decode(classes, probabilities.reshape(150, -1))
    assert decoded.tolist() == expected.ravel().tolist()


@pytest.mark.parametrize("scheme", [*SCHEMES, "BILOU", "IO"])
def test_scheme_inferred_from_labels(scheme):
    rng = np.random.default_rng(0)
    tags = [tag for _ in range(40) for tag in encode_spans(sample_spans(rng, 6), 6, scheme)]
    rows = pd.DataFrame({"sentence": np.repeat(np.arange(40), 6), "x": rng.normal(size=240), "tag": tags})
    structure = Study(SPEC % "", rows).variant.architecture.outputs["tag"].structure
    assert structure.kind == "spans"
    assert (structure.scheme if structure.strict else "IO") == scheme.replace("BILOU", "BIOES")


def test_threshold_keeps_spans_valid():
    probabilities = np.array([[0.1, 0.0, 0.9], [0.0, 0.3, 0.7], [0.0, 0.1, 0.9]])[:, None]
    decision = DecisionRule(positive=1, threshold=np.array([0.2]))
    assert decision.from_sequences(make_sequences(1, 3), ("B", "I", "O"), probabilities).decoded_classes[
        :, 0
    ].tolist() == [0, 1, 2]


def test_threshold_applies_to_spans(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"sentence": np.repeat(np.arange(60), 5), "x": rng.normal(size=300)})
    rows["tag"] = np.where(rows.x + rng.normal(size=300) > 1.5, "B-name", "O")
    spec = SPEC % ', positive = "B-name", threshold = 0.1' + "train { members = 1, epochs = 2 }"
    run = run_spec(spec, rows, tmp_path / "run")
    for predictions in (run.predict(rows), run.predictions):
        assert predictions["tag:B-name"].between(0.1, 0.5).any()
        assert (predictions.tag == "B-name").equals(predictions["tag:B-name"] >= 0.1)
