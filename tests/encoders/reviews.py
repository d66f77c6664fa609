"""Simulated reviews, and a small transformer with random weights that can learn to read them."""

import numpy as np
import pandas as pd
import torch
import transformers

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL_TOKENS, "tasty", "bland", "quick", "slow", *(f"w{index}" for index in range(20))]
WINDOW_TOKENS = 16
WIDTH = 16
BLOCK_COUNT = 3
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": BLOCK_COUNT, "num_attention_heads": 2, "intermediate_size": 32}
SPEC = """data "simulated.csv" { id = "id", split = holdout("part") }
input words = text("review")
input facts = "price", "town"
layer shared <- words, facts { net = pretrained("model", tune = 2, rate = 0.01) }
task food, service <- shared
task stars <- shared, food, service
train { epochs = 3, batch = 32 }
"""


def save_tokenizer(directory):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, model_max_length=WINDOW_TOKENS).save_pretrained(directory)


def save_model(directory, seed=0, config=None):
    save_tokenizer(directory)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = config or transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.2, **SIZES)
        model = transformers.AutoModel.from_config(config).eval()
    transformers.logging.disable_progress_bar()
    model.save_pretrained(directory)
    return model


def make_table(row_count=300, seed=0):
    """One review in twenty is blank, and one in ten is longer than the model's window."""
    rng = np.random.default_rng(seed)
    food, service = rng.integers(2, size=(2, row_count))
    price = rng.normal(size=row_count)
    reviews = []
    for row in range(row_count):
        filler = [f"w{index}" for index in rng.integers(20, size=40 if row % 10 == 3 else rng.integers(1, 5))]
        words = rng.permutation([*filler, ["bland", "tasty"][food[row]], ["slow", "quick"][service[row]]])
        reviews.append(None if row % 20 == 7 else " ".join(words))
    return pd.DataFrame(
        {
            "id": [f"r{row}" for row in range(row_count)],
            "part": np.where(np.arange(row_count) < row_count * 0.8, "train", "test"),
            "review": reviews,
            "price": price,
            "town": rng.choice(["north", "south"], row_count),
            "food": np.where(rng.random(row_count) < 0.3, None, np.array(["bad", "good"])[food]),
            "service": np.array(["bad", "good"])[service],
            "stars": 1.0 + food + service + 0.5 * price + 0.1 * rng.normal(size=row_count),
        }
    )


def write_project(directory, spec=SPEC, table=None):
    save_model(directory / "model")
    (make_table() if table is None else table).to_csv(directory / "simulated.csv", index=False)
    (directory / "spec.tg").write_text(spec)
    return directory / "spec.tg"
