"""A small simulated table, and a spec that uses most of what a saved model can hold."""

import zlib

import numpy as np
import pandas as pd

WORDS = [f"{start}{end}" for start in ("ba", "ko", "mu", "ti", "ze", "la", "po", "ri") for end in "bdfgklmnprst"]
DICTIONARY = "%\n1\tearly\n2\tlate\n%\nba*\t1\nko*\t1\nze*\t2\n"
SPEC = """
data "simulated.csv" { id = "id", group = "speaker", split = folds(2) }
input plain = "x_1", "x_2", "x_3", "colour", category("code")
input words = tfidf("said", min_df = 2, ngrams = 2), lexicon("said", "words.dic")
input prose = text("said")
layer trunk <- plain { net = mlp(6, batchnorm = true, dropout = 0.1) }
task size <- trunk { net = linear, epsilon = 1.05 }
task tone <- each(plain, words) { classes = low < 3 <= mid < 5 <= high, select = ttest(0.2), net = mlp(4) }
task big <- trunk { label = "size", classes = median, net = linear }
task marks <- trunk { label = "mark_*", net = linear }
layer both <- prose, plain
task sized <- both { label = "size", epsilon = 1.1 }
task side <- both, prose, sized { label = "liked" }
task liked <- size, tone, hard(big), marks, hidden(side), words
train { members = 2, epochs = 4, batch = 16, optimizer = adam(0.02) }
variant flat { drop size, tone, big, marks, side, sized }
"""
# Uses everything that a checkpoint must hold: gates, statistics, dropout, resampling, inner folds and early stops.
LONG_SPEC = """
data "simulated.csv" { id = "id", group = "speaker", split = folds(2) }
input plain = "x_*", "colour", tfidf("said")
task size <- plain { net = mlp(6, batchnorm = true, dropout = 0.2), epsilon = 1.02 }
task mark_a <- plain { balance = oversample }
stage early = size, mark_a
task liked <- size, oof(mark_a), plain { net = mlp(4) }
stage late = liked
train { members = 2, epochs = 12, patience = 3, batch = 16, optimizer = adam(0.03) }
variant frozen { task size { frozen = true } }
variant tuned { task liked { net = choose(mlp(4), linear) } }
"""


def make_table(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3)).round(3)
    colour = rng.choice(["red", "Green", "a=b", "NA?"], row_count)
    texts = [" ".join(rng.choice(WORDS[: 48 if value > 0 else None], 6)).capitalize() + "!" for value in x[:, 2]]
    frame = pd.DataFrame(x * [1, 100, 1] + [0, 1000, 0], columns=["x_1", "x_2", "x_3"]).round(3)
    frame = frame.assign(
        id=[f"{row:04}" for row in range(row_count)],
        speaker=rng.integers(row_count // 3, size=row_count),
        colour=np.where(np.arange(row_count) == 7, "rare", colour),
        code=rng.choice([1, 2, 30], row_count),
        said=texts,
        size=(50 + 10 * x[:, 0] + 5 * (colour == "red")).round(2),
        tone=(4 + 1.5 * x[:, 2]).round(1),
        mark_a=(x[:, 0] > 0) * 1,
        mark_b=(x[:, 1] > 0) * 1,
        liked=np.where(x[:, 0] + x[:, 2] > 0, "yes", "no"),
    )
    for column in "x_1", "colour", "said", "tone":
        frame[column] = frame[column].mask(rng.random(row_count) < 0.1)
    return frame


def write_project(directory, spec, table):
    """Write `table`, a lexicon and the text `spec` to `directory`, and return the spec's path."""
    table.to_csv(directory / "simulated.csv", index=False)
    (directory / "words.dic").write_text(DICTIONARY)
    (directory / "sample.tg").write_text(spec)
    return directory / "sample.tg"


def read_predictions(path):
    return pd.read_csv(path, dtype={"id": str, "fold": str})


def assert_same(actual, expected, tolerance=1e-5):
    """Assert that `actual` has the prediction columns of `expected`, row by row."""
    columns = [name for name in expected if name not in ("id", "variant", "seed", "fold")]
    assert sorted(columns) == sorted(name for name in actual if name != "id")
    for name in columns:
        if expected[name].dtype.kind == "f":
            np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)
        else:
            assert actual[name].astype(str).tolist() == expected[name].astype(str).tolist(), name


def compute_output_checksums(directory):
    """Return a checksum of each file in `directory` that training determines."""
    files = [directory / "predictions.csv", directory / "results.safetensors", *directory.glob("models/**/*.*")]
    return {path.relative_to(directory): zlib.crc32(path.read_bytes()) for path in files}
