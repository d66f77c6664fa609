"""The training of an encoder, against transformers and torch.optim."""

from importlib import import_module

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import Study, trace_gate_losses

from taskgraph.diagnostics import SpecError
from taskgraph.encoders.encoder_runner import get_runner
from taskgraph.training.sampler import Sampler
from taskgraph.training.trainer import Trainer

transformers = pytest.importorskip("transformers", reason="the extra `embed` is not installed")
reviews = import_module("encoders.reviews")
ENCODER = "shared+encoder"
CPU = torch.device("cpu")
TEXTS = ["tasty w1 slow", "bland", "w3 w4 w5 quick w6 w7 tasty"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return reviews.write_project(tmp_path_factory.mktemp("project")).parent


def build_study(directory, extra_spec="", spec=reviews.SPEC, variant="base"):
    return Study(spec.replace("epochs = 3", "epochs = 2") + extra_spec, directory, variant, precision=torch.float32)


def get_study_runner(study):
    return get_runner(study.nets[ENCODER].learner.reference)


def compute_mean_state(model, words):
    token_ids = torch.tensor([[reviews.WORDS.index(word) for word in ("[CLS]", *words, "[SEP]")]])
    return model(input_ids=token_ids).last_hidden_state[0].mean(0).detach()


TOKEN_CONFIG = {"vocab_size": len(reviews.WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
FAMILIES = {
    "bert": TOKEN_CONFIG | reviews.SIZES,
    "roberta": TOKEN_CONFIG | reviews.SIZES,
    "mpnet": TOKEN_CONFIG | reviews.SIZES,
    "modernbert": TOKEN_CONFIG | reviews.SIZES | {"local_attention": 4, "cls_token_id": 2, "sep_token_id": 3},
    "distilbert": TOKEN_CONFIG | {"dim": 16, "n_layers": 3, "n_heads": 2, "hidden_dim": 32},
    "gpt2": TOKEN_CONFIG | {"n_embd": 16, "n_layer": 3, "n_head": 2},
    "t5": TOKEN_CONFIG | {"d_model": 16, "num_layers": 3, "num_heads": 2, "d_ff": 32, "d_kv": 8},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_text_vector_matches_transformers(tmp_path, family):
    reviews.write_project(tmp_path)
    model = reviews.save_model(tmp_path / family, config=transformers.AutoConfig.for_model(family, **FAMILIES[family]))
    runner = get_study_runner(build_study(tmp_path, spec=reviews.SPEC.replace('"model"', f'"{family}"')))
    expected = torch.stack(
        [compute_mean_state(model.get_encoder() if family == "t5" else model, text.split()) for text in TEXTS]
    )
    assert_allclose(runner.embed(TEXTS, CPU), expected, atol=1e-5)
    for frozen_count in range(reviews.BLOCK_COUNT):
        weights = {
            name: tensor.detach().clone().requires_grad_()
            for _, name, tensor in runner.iter_pretrained_weights(frozen_count)
        }
        actual = runner.train_step(TEXTS, frozen_count, weights, CPU, 0)
        assert_allclose(actual.detach(), expected, atol=1e-5)
        (actual * expected.flip(0)).sum().backward()
        assert all(tensor.grad is not None for tensor in weights.values())


def test_long_text_is_read_whole(directory):
    model = transformers.AutoModel.from_pretrained(directory / "model")
    words = [f"w{index}" for index in range(20)]
    expected = (compute_mean_state(model, words[:10]) + compute_mean_state(model, words[10:])) / 2
    assert_allclose(get_study_runner(build_study(directory)).embed([" ".join(words)], CPU)[0], expected, atol=1e-5)


def test_training_preserves_loaded_weights(directory):
    study = build_study(directory)
    before = get_study_runner(study).embed(TEXTS, CPU)
    assert not np.array_equal(study.train().get_flat_weights(ENCODER), study.get_flat_weights(ENCODER, "start"))
    assert_array_equal(get_study_runner(study).embed(TEXTS, CPU), before)


def test_frozen_task_freezes_encoder(directory):
    study = build_study(directory, "task food { frozen = true }").train()
    assert_array_equal(study.get_flat_weights(ENCODER), study.get_flat_weights(ENCODER, "pretrain"))
    assert not np.array_equal(study.get_flat_weights(ENCODER), study.get_flat_weights(ENCODER, "start"))
    assert not np.array_equal(study.get_flat_weights("stars"), study.get_flat_weights("stars", "start"))


@pytest.mark.parametrize("every", [1, 4, "auto"])
def test_bound_holds_at_every_check(directory, every):
    extra_spec = f"task food {{ epsilon = 1.001, gate_every = {every} }}\nstage pretrain {{ epochs = 6 }}"
    extra_spec += "\ntask stars { weight = 100 }"
    with trace_gate_losses() as trace:
        study = build_study(directory, extra_spec).train()
    ((losses,),) = trace.values()
    step_count = len(study.sample_batches("food")[0])
    assert len(losses) == 1 + 2 * {1: step_count, 4: -(-step_count // 4), "auto": 2}[every]
    assert all(loss <= 1.001 * min(losses[:index]) for index, loss in enumerate(losses) if index)
    gate = study.get_result("food").gates["food"]
    rows = study.replicas[0].validation
    assert gate.accepted < gate.steps == 2 * step_count
    labels = study.labels["food"].values[rows, 0]
    probabilities = study.predict("food")[rows, 0]
    loss = -np.log(np.where(labels == 1, probabilities, 1 - probabilities)[~np.isnan(labels)]).mean()
    assert loss == pytest.approx(gate.loss, rel=0.01)
    assert gate.loss <= 1.001 * gate.reference


def test_test_rows_do_not_leak(directory, tmp_path):
    table = reviews.make_table()
    table.loc[table.part == "test", ["review", "stars"]] = reviews.make_table(seed=1)[["review", "stars"]]
    reviews.write_project(tmp_path, table=table)
    original = build_study(directory).train()
    changed = build_study(tmp_path).train()
    for net in ENCODER, "stars":
        assert_array_equal(original.get_flat_weights(net), changed.get_flat_weights(net))


def test_progress_follows_encoder_steps(directory):
    study = build_study(directory)
    increments = []
    Trainer(study.trainer.blocks, study.trainer.template, increments.append).train(
        (phase, study.replicas[0]) for _, phase in study.phases
    )
    step_count = 2 * len(study.sample_batches("food")[0])
    assert_allclose([increment for increment in increments if increment > 1e-9], [1 / step_count] * step_count)


@pytest.mark.parametrize(
    ("module", "message"),
    [("encoders.encoder_loader", "choose a smaller model"), ("experiment.scheduling", "lower its `tune`")],
)
def test_oversized_model_is_refused(directory, tmp_path, monkeypatch, cli, module, message):
    monkeypatch.setattr(f"taskgraph.{module}.get_available_memory", lambda: 20_000)
    exit_code, _, stderr = cli("run", directory / "spec.tg", "--out", tmp_path / "run")
    assert exit_code == 2
    assert message in stderr
    assert not (tmp_path / "run").exists()


def test_batches_group_similar_lengths():
    lengths = np.arange(1, 104)
    targets = type("Targets", (), {"is_present": np.ones(103, bool)})
    sampler = Sampler(np.arange(103), {0: (targets, "none")}, np.random.default_rng(0))
    sampler.batch_by_length(lengths, 10)
    rows = sampler.sample_epoch()
    assert sorted(rows) == list(range(103))
    batches = lengths[rows[:100]].reshape(10, 10)
    assert np.ptp(batches, axis=1).max() < 25
    assert list(batches.min(1)) != sorted(batches.min(1))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tune = 2", "tune = 4", "has 3 blocks, so 4 cannot be tuned"),
        ("<- words, facts", "<- facts", "nothing for its pretrained net to read"),
        ('"price", "town"', 'text("town")', "a pretrained net reads one input"),
    ],
)
def test_invalid_usage_is_refused(directory, old, new, message):
    with pytest.raises(SpecError, match=message):
        build_study(directory, spec=reviews.SPEC.replace(old, new))
