"""Invariance checks that every built-in net must pass under the defaults. All tables here are simulated."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import run_experiment

from taskgraph.diagnostics import SpecError

parametrize_nets = pytest.mark.parametrize("net", ["auto", "linear", "mlp(32)"])


@pytest.fixture
def train(tmp_path_factory):
    """Return a function that trains on a frame, and gives the result of `task`."""

    def train_task(frame, net="auto", options="", inputs='"x*"', data="split = holdout(0.3)", body="", task="y"):
        body = body or f"task y <- x {{ net = {net}, {options} }}"
        text = f'data "t.csv" {{ {data} }}\ninput x = {inputs}\n{body}\ntrain {{ members = 1 }}'
        return run_experiment(text, frame, tmp_path_factory.mktemp("run"), precision=torch.float32)["base"].tasks[task]

    return train_task


def compute_skill(result):
    """Return one minus the ratio of the model's squared error or log-loss to that of the constant baseline."""
    labels = result.targets[:, 0]
    predicted = result.predicted[0, :, 0]
    baseline = result.baseline[:, 0]
    if not result.classes:
        return 1 - np.mean((predicted[:, 0] - labels) ** 2) / np.mean((baseline[:, 0] - labels) ** 2)
    true_classes = np.arange(len(labels)), labels.astype(int)
    return 1 - np.log(predicted[true_classes]).mean() / np.log(baseline[true_classes]).mean()


def compute_accuracy(result):
    return np.mean(result.predicted[0, :, 0].argmax(1) == result.targets[:, 0])


def make_frame(x, y, **columns):
    return pd.DataFrame(x).add_prefix("x").assign(y=y, **columns)


def make_regression(row_count=800):
    """Return a generator for further draws, five features, and a noisy linear label."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 5))
    return rng, x, x @ [1, -1, 0.5, 0.5, 0] + 0.5 * rng.normal(size=row_count)


def make_noise_columns(kind, row_count):
    rng = np.random.default_rng(1)
    is_rare = rng.random((row_count, 200)) < 0.03
    numbers = rng.normal(size=(row_count, 200))
    values_by_kind = {
        "numbers": numbers,
        "rare yes": np.where(is_rare, "yes", "no"),
        "rare categories": np.where(is_rare, rng.choice(list("abcdefghijklmnopqrstuvwxyz"), is_rare.shape), "none"),
        "ticks": np.where(is_rare, "x", None),
        "mostly blank": np.where(is_rare, numbers, np.nan),
        "constant": np.ones((row_count, 200)),
    }
    return pd.DataFrame(values_by_kind[kind]).add_prefix("x_more")


@parametrize_nets
@pytest.mark.parametrize("kind", ["noise", "copies", "people", "sorted ids"])
def test_random_label_has_no_skill(train, net, kind):
    rng = np.random.default_rng(0)
    people = np.arange(1000) // 4
    x = rng.normal(size=(250, 40))[people]
    y = rng.integers(2, size=250)[people]
    frames = {
        "noise": make_frame(rng.normal(size=(1000, 40)), rng.permutation(y)),
        "copies": make_frame(x, y),
        "people": make_frame(x + 0.2 * rng.normal(size=x.shape), y, q=rng.permutation(250)[people]),
        "sorted ids": make_frame(rng.normal(size=(1000, 3)), np.sort(y), id=np.arange(1000)),
    }
    result = train(frames[kind], net, inputs='"*"', data="split = folds(2)")
    assert compute_accuracy(result) < 0.6
    assert -0.08 < compute_skill(result) < 0.03


def test_random_walk_is_unpredictable(train):
    walk = np.random.default_rng(0).normal(size=800).cumsum()
    frame = pd.DataFrame({"day": np.arange(800), "y": walk})
    assert compute_skill(train(frame, inputs='"day"', data="group = none")) > 0.8
    result = train(frame, inputs='"day"', data='split = forward("day", 3)')
    assert np.abs(result.predicted[0, :, 0, 0] - walk[200:]).mean() > 5


@parametrize_nets
@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-9), (0, -1e12), (1.7e9, 10), (-5e6, 1e-3)])
def test_score_is_affine_invariant(train, net, offset, scale):
    _, x, y = make_regression()
    transformed_x = x.copy()
    transformed_x[:, 0] = offset + scale * x[:, 0]
    actual = compute_skill(train(make_frame(transformed_x, y * scale + offset), net))
    assert actual == pytest.approx(compute_skill(train(make_frame(x, y), net)), abs=0.02)


@parametrize_nets
@pytest.mark.parametrize("codes", [("no", "yes"), ("нет", "はい"), (None, 1), (None, "x"), (False, True), (1, 2)])
def test_score_ignores_binary_coding(train, net, codes):
    _, x, y = make_regression()
    flags = (x[:, 0] > 0.5).astype(int)
    frame = make_frame(x[:, 1:], y, x9=pd.Series([codes[flag] for flag in flags]))
    expected = compute_skill(train(frame.assign(x9=flags), net))
    assert compute_skill(train(frame, net)) == pytest.approx(expected, abs=0.02)


@parametrize_nets
@pytest.mark.parametrize(
    ("first_letter", "separator", "vowel"), [("а", " ", ""), ("क", " ", "ि"), ("一", "", ""), ("ก", "", "ี")]
)
def test_score_is_script_invariant(train, net, first_letter, separator, vowel):
    """A word begins with one of 12 letters and ends with one of 12 others, so only the pair identifies it."""
    word_ids = np.random.default_rng(0).integers(48, size=(900, 5))

    def score_script(first_letter, separator, vowel):
        start = ord(first_letter)
        words = [chr(start + index % 12) + vowel + chr(start + 12 + (index + index // 12) % 12) for index in range(48)]
        texts = [separator.join(words[index] for index in row) for row in word_ids]
        frame = pd.DataFrame({"t": texts, "y": (word_ids < 6).any(1)})
        return compute_accuracy(train(frame, net, inputs='text("t")'))

    assert score_script(first_letter, separator, vowel) > score_script("a", " ", "") - 0.08 > 0.85


@parametrize_nets
@pytest.mark.parametrize("kind", ["numbers", "rare yes", "rare categories", "ticks", "mostly blank", "constant"])
def test_noise_columns_cost_little(train, net, kind):
    rng, x, y = make_regression(1200)
    texts = [f"{'good' if value > 0 else 'bad'} w{rng.integers(200)} w{rng.integers(200)}" for value in x[:, 0]]
    frame = make_frame(x[:, 1:], y, t=texts)
    noisy_frame = pd.concat([frame, make_noise_columns(kind, 1200)], axis=1)
    inputs = '"x*", text("t")'
    clean_skill = compute_skill(train(frame, net, inputs=inputs))
    assert compute_skill(train(noisy_frame, net, inputs=inputs)) > clean_skill - 0.07 > 0.5


@parametrize_nets
@pytest.mark.parametrize("log_scale", [0, 1, 2])
def test_heavy_tailed_linear_label(train, net, log_scale):
    x = np.random.default_rng(0).normal(size=(1000 if log_scale else 200, 1))
    if log_scale:
        x = np.exp(log_scale * x)
    assert compute_skill(train(make_frame(x, 2 * x[:, 0]), net, data="split = folds(3)")) > 0.95


@parametrize_nets
@pytest.mark.parametrize(
    ("sentinels", "fraction"), [([-999], 0.03), ([-999, -998, 9999], 0.1), ([99], 0.3), ([1e7], 0.001)]
)
def test_sentinels_score_like_blanks(train, net, sentinels, fraction):
    rng, x, y = make_regression()
    is_missing = rng.random(x.shape) < fraction
    sentinel_frame = make_frame(np.where(is_missing, rng.choice(sentinels, x.shape), x), y)
    blank_frame = make_frame(np.where(is_missing, np.nan, x), y)
    assert compute_skill(train(sentinel_frame, net)) > compute_skill(train(blank_frame, net)) - 0.1


@parametrize_nets
@pytest.mark.parametrize("loss", ["huber", "mae"])
def test_robust_loss_tolerates_outlier(train, net, loss):
    _, x, y = make_regression()
    part = np.where(np.arange(800) < 600, "train", "test")
    frame = make_frame(x, np.where(np.arange(800) == 7, 999999, y), part=part)
    predicted = train(frame, net, f"loss = {loss}", data='split = holdout("part")').predicted[0, :, 0, 0]
    assert np.mean((predicted - y[600:]) ** 2) < 0.4


@pytest.mark.parametrize("outliers", [[999999], [-99] * 9, [4321.5]])
def test_default_loss_rejects_outliers(train, outliers):
    _, x, y = make_regression()
    with pytest.raises(SpecError, match=f"missing = {outliers[0]}"):
        train(make_frame(x, [*outliers, *y[len(outliers) :]]))


@parametrize_nets
@pytest.mark.parametrize(
    "options", ["balance = weights", "balance = undersample", "loss = focal", "loss = focal, balance = oversample"]
)
def test_reweighted_probabilities_are_calibrated(train, net, options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 3))
    probabilities = 1 / (1 + np.exp(3.8 - 1.5 * x[:, 0]))
    frame = make_frame(x, rng.random(4000) < probabilities, part=np.where(np.arange(4000) < 3000, "train", "test"))
    predicted = train(frame, net, options, data='split = holdout("part")').predicted[0, :, 0, 1]
    assert predicted.mean() == pytest.approx(probabilities.mean(), abs=0.02)
    assert np.abs(predicted - probabilities[3000:]).mean() < 0.03


@parametrize_nets
def test_ordinal_handles_noncollinear_classes(train, net):
    rng = np.random.default_rng(0)
    y = rng.integers(5, size=1000)
    frame = make_frame(3 * np.eye(5)[y] + rng.normal(size=(1000, 5)), y)
    nominal_accuracy = compute_accuracy(train(frame, net, "loss = cross_entropy"))
    assert compute_accuracy(train(frame, net, "loss = ordinal")) > nominal_accuracy - 0.02


@pytest.mark.parametrize(
    "body", ["task a <- x\ntask y <- x, a", "layer s <- x\ntask a <- s\ntask y <- s, a", "layer s <- x\ntask a, y <- s"]
)
@pytest.mark.parametrize("net", ["auto(blend = false)", "mlp(32)"])
def test_task_survives_unpredictable_goal(train, net, body):
    rng, x, _ = make_regression()
    frame = make_frame(x, rng.normal(size=800), a=np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2])
    defaults = f"defaults task {{ net = {net} }}\ndefaults layer {{ net = {net} }}\n"
    single_task_skill = compute_skill(train(frame, body=f"{defaults}task a <- x", task="a"))
    assert compute_skill(train(frame, body=defaults + body, task="a")) > single_task_skill - 0.07 > 0.65
