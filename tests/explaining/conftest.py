import numpy as np
import pandas as pd
import pytest

import taskgraph

SPEC = """data "planted.csv" { id = "id", split = folds(2) }
input numbers = "strong", "weak", "flag", "noise_*"
input kinds = "colour", "shape", "town"
input junk = "junk_*"
input words = text("note")
input side = "cause"
task helper <- side { net = linear }
task idle <- junk { net = linear }
task y <- numbers, kinds, junk, words, helper, idle { net = linear }
train { members = 2, epochs = 25, batch = 64 }
"""


def simulate_table(row_count=900, seed=0):
    """y is a sum of `strong`, `weak`, `flag`, `colour`, two words and the task `helper`. All else is noise."""
    rng = np.random.default_rng(seed)
    names = [
        "strong",
        "weak",
        "cause",
        *(f"{kind}_{index}" for kind in ("noise", "junk") for index in range(6)),
        "idle",
    ]
    table = pd.DataFrame(rng.normal(size=(row_count, len(names))), columns=names).assign(
        id=[f"r{row}" for row in range(row_count)],
        flag=(rng.random(row_count) < 0.3).astype(int),
        colour=rng.choice(["red", "green", "blue"], row_count, p=[0.2, 0.5, 0.3]),
        shape=rng.choice(["round", "square"], row_count, p=[0.8, 0.2]),
        town=[f"t{index}" for index in rng.integers(20, size=row_count)],
    )
    good, bad = (rng.random((2, row_count)) < 0.3).astype(int)
    filler = [[f"w{index}" for index in rng.integers(40, size=6)] for _ in range(row_count)]
    table["note"] = [
        " ".join(words + ["Superb"] * good_count + ["awful"] * bad_count)
        for words, good_count, bad_count in zip(filler, good, bad, strict=True)
    ]
    table["helper"] = np.where(table.cause + 0.2 * rng.normal(size=row_count) > 0, "high", "low")
    signal = 2 * table.strong + table.weak + 2 * table.flag + 2 * (table.colour == "red") + 3 * (table.helper == "high")
    return table.assign(y=signal + 2.0 * good - 2.0 * bad + 0.3 * rng.normal(size=row_count))


@pytest.fixture(scope="session")
def new_rows():
    return simulate_table(12, seed=1)


@pytest.fixture(scope="session")
def planted_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    simulate_table().to_csv(directory / "planted.csv", index=False)
    (directory / "spec.tg").write_text(SPEC)
    taskgraph.load(directory / "spec.tg").run(out=directory / "run", jobs=1, quiet=True)
    return taskgraph.open_run(directory / "run")
