"""A simulated table and a spec for each kind of input. Each has a label `y`, and `part` marks the test rows."""

import base64
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

MEMBER_COUNT = 2
IMAGE_SIZE = 64  # pixels on each side
REQUEST_COUNT = 20
ROWS_PER_REQUEST = 5

type Simulation = tuple[pd.DataFrame, np.ndarray]  # the inputs, and the signal that decides each row's label


def _simulate_numbers(row_count: int, rng: np.random.Generator, directory: Path) -> Simulation:
    x = rng.standard_normal((row_count, 20), np.float32)
    return pd.DataFrame(x).add_prefix("x_"), x[:, 0] + x[:, 1] * x[:, 2] + np.sin(3 * x[:, 3])


def _simulate_categories(row_count: int, rng: np.random.Generator, directory: Path) -> Simulation:
    codes = rng.integers([2, 3, 5, 5, 10, 10, 20, 30, 50, 50], size=(row_count, 10))
    return "c" + pd.DataFrame(codes).astype(str).add_prefix("x_"), np.sin(codes[:, :5] + codes[:, :1]).sum(1)


def _simulate_text(row_count: int, rng: np.random.Generator, directory: Path) -> Simulation:
    letters = np.random.default_rng(0).choice(list("etaoinshrdlucmfw"), (20_000, 6))
    vocabulary = np.array(list(map("".join, letters)))
    word_indices = rng.zipf(1.2, (row_count, 30)) % len(vocabulary)
    texts = list(map(" ".join, vocabulary[word_indices]))
    return pd.DataFrame({"x_text": texts}), np.sin(word_indices).sum(1) / 2


def _simulate_images(row_count: int, rng: np.random.Generator, directory: Path) -> Simulation:
    brightnesses = rng.normal(size=row_count)
    file_names = [f"{number:x}.png" for number in rng.integers(1 << 60, size=row_count)]
    for file_name, brightness in zip(file_names, brightnesses, strict=True):
        pixels = rng.normal(128 + 30 * brightness, 20, (IMAGE_SIZE, IMAGE_SIZE, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / file_name)
    return pd.DataFrame({"x_image": file_names}), 2 * brightnesses


def _simulate_units(row_count: int, rng: np.random.Generator, directory: Path) -> Simulation:
    frame, signal = _simulate_numbers(row_count, rng, directory)
    return frame.assign(unit=np.arange(row_count) // 10), signal.reshape(-1, 10).sum(1).repeat(10) / 2


def _save_encoder(directory: Path) -> None:
    """Save ResNet-18 with random weights, which takes as long to run as a trained one and needs no download."""
    import transformers

    transformers.set_seed(0)
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    transformers.ResNetModel(config).save_pretrained(directory)
    preprocessor_config = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))


class InputKind(NamedTuple):
    """How to simulate one kind of input, and the statements of a spec that reads it."""

    simulate: Callable[[int, np.random.Generator, Path], Simulation]
    row_counts: tuple[int, int]  # small and large
    statements: str


INPUT_KINDS = {
    "numbers": InputKind(_simulate_numbers, (1000, 50_000), 'input x = "x_*"\ntask y <- x'),
    "categories": InputKind(_simulate_categories, (1000, 50_000), 'input x = "x_*"\ntask y <- x'),
    "text": InputKind(_simulate_text, (1000, 20_000), 'input x = text("x_text")\ntask y <- x'),
    "media": InputKind(
        _simulate_images,
        (100, 1000),
        'input x = image("x_image")\ntask y <- x { net = pretrained("./encoder", tune = none) }',
    ),
    "levels": InputKind(
        _simulate_units, (1000, 50_000), 'input x = "x_*"\nlayer visit <- x\ntask y <- visit { per = "unit" }'
    ),
}


def write_case(kind: str, row_count: int, directory: Path) -> None:
    """Create `directory` with a spec.tg for `kind`, and table.parquet and new.parquet of `row_count` rows each."""
    directory.mkdir()
    for seed, name in enumerate(["table", "new"], 1):
        rng = np.random.default_rng(seed)
        frame, signal = INPUT_KINDS[kind].simulate(row_count, rng, directory)
        units = frame["unit"].to_numpy() if "unit" in frame else np.arange(row_count)
        frame["y"] = np.where(signal - np.median(signal) > rng.logistic(size=row_count)[units] / 2, "yes", "no")
        frame["part"] = np.where(units % 5, "train", "test")
        frame.to_parquet(directory / f"{name}.parquet")
    data_options = 'split = holdout("part"), group = "unit"' if kind == "levels" else 'split = holdout("part")'
    (directory / "spec.tg").write_text(
        f'data "table.parquet" {{ {data_options} }}\n'
        f"{INPUT_KINDS[kind].statements}\n"
        f"train {{ members = {MEMBER_COUNT} }}\n"
    )
    if kind == "media":
        _save_encoder(directory / "encoder")


def build_request_bodies(directory: Path) -> list[bytes]:
    """Return `REQUEST_COUNT` JSON bodies with the first new rows of the case in `directory`."""
    rows = pd.read_parquet(directory / "new.parquet").head(REQUEST_COUNT * ROWS_PER_REQUEST).drop(columns=["y", "part"])
    if "x_image" in rows:
        rows["x_image"] = [base64.b64encode((directory / name).read_bytes()).decode() for name in rows["x_image"]]
    starts = range(0, len(rows), ROWS_PER_REQUEST)
    return [rows[start : start + ROWS_PER_REQUEST].to_json(orient="records").encode() for start in starts]
