"""A pretrained encoder over the words of sentences."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from encoders.reviews import WINDOW_TOKENS, save_model

import taskgraph
from taskgraph.encoders.encoder_runner import get_runner
from taskgraph.encoders.words_encoder import compute_word_vectors

SPEC = """data "simulated.csv" { order = "position", split = holdout(0.25) }
input words = word("word")
layer shared <- words { context = whole("sentence"), net = pretrained("model", tune = 2, rate = 0.01) }
task before <- shared
task length <- shared { per = "sentence" }
train { epochs = 5, optimizer = adam(0.02) }
variant frozen { layer shared { net = pretrained("model", tune = none) } }
"""


def make_words(sentence_count, seed=0):
    """`before` says whether the word before is "tasty". One sentence in ten is longer than the model's window."""
    rng = np.random.default_rng(seed)
    rows = []
    for sentence in range(sentence_count):
        words = rng.choice(["tasty", "w1", "w2 w3", "new", ""], 25 if sentence % 10 == 3 else rng.integers(1, 9))
        rows += [
            (f"s{sentence}", index, word, "yes" if index and words[index - 1] == "tasty" else "no", len(words))
            for index, word in enumerate(words)
        ]
    return pd.DataFrame(rows, columns=["sentence", "position", "word", "before", "length"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("words")
    save_model(directory / "model")
    (directory / "spec.tg").write_text(SPEC)
    return taskgraph.load(directory / "spec.tg").run(make_words(150), out=directory / "run", jobs=1, quiet=True)


def test_word_vector_is_first_token(run):
    learner = run.model().ensemble.architecture.nets["shared+encoder"].learner
    directory = run.folder.parent / "model"
    texts = [("w2 w3", "tasty", "new"), ("w1",) * (2 * WINDOW_TOKENS), ("w1",)]
    actual = compute_word_vectors(
        get_runner(learner.reference), texts, learner.frozen_block_count, {}, torch.device("cpu")
    )
    inputs = transformers.AutoTokenizer.from_pretrained(directory)("w2 w3 tasty new", return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(directory)(**inputs, output_hidden_states=True).hidden_states[2:]
    expected = torch.stack([torch.layer_norm(hidden[0, [1, 3, 4]], hidden.shape[2:]) for hidden in states]).mean(0)
    assert len(actual) == sum(map(len, texts))
    torch.testing.assert_close(actual[:3], expected, atol=1e-5, rtol=1e-5)


def test_sentence_prediction_is_batch_invariant(run):
    accuracy = run.scores.query("goal == 'before' and metric == 'accuracy'").set_index("variant").value
    assert accuracy["base"] > 0.9
    assert accuracy["frozen"] > 0.9
    rows = make_words(8, seed=1)
    model = run.model()
    subset = rows[rows.sentence > "s2"].sample(frac=1, random_state=0)
    np.testing.assert_allclose(
        model.predict(subset)["before:yes"], model.predict(rows)["before:yes"][subset.index], atol=1e-5
    )


def test_onnx_equals_predict(run, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = run.model()
    rows = make_words(6, seed=2).sample(frac=1, random_state=0)
    model.export(tmp_path / "model.onnx")
    (actual,) = runtime.InferenceSession(tmp_path / "model.onnx").run(["before"], model.export_inputs(rows))
    np.testing.assert_allclose(actual[:, 1], model.predict(rows)["before:yes"], atol=1e-4)
