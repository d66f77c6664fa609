"""Whole runs: members, shared phases, jobs, and interventions on intermediate tasks."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from engine.reference_model import ReferenceModel
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from support import Study, make_spec, make_table, mask_values, record_fit_objectives, run_experiment

FRAME = make_table()
SMALL_NETS = "defaults task { net = mlp(5, dropout = 0.1), enforce = revert }\n"
GRAPH_WITH_VARIANTS = """
    task a <- x { epsilon = 1.02 }
    task c <- each(x, z)
    task b <- a, c, z
    stage first = a, c
    stage last = b
    variant stacking { task a { frozen = true } }
    variant ungated { task a { epsilon = inf } }
    variant looser { task a { epsilon = 1.2 } }
    variant scarce { task a { labelled = 0.5 } }
    variant slower { stage last { optimizer = adam(0.01) } }"""


def test_members_average_in_label_space(tmp_path):
    text = make_spec(SMALL_NETS + "task c <- x, z\ntask v <- c, x", members=3, seeds=2)
    result = run_experiment(text, FRAME, tmp_path / "run")["base"]
    study = Study(text, FRAME).train()
    expected = {"c": np.zeros((2, 150, 3)), "v": np.zeros((2, 150, 1))}
    for index, replica in enumerate(study.replicas):
        rows = replica.fold.test
        train_values = FRAME["v"].to_numpy()[replica.train]
        values = study.predict("v", replica_index=index)[rows] * train_values.std() + train_values.mean()
        expected["c"][replica.id.seed, rows] += study.predict("c", replica_index=index)[rows] / 3
        expected["v"][replica.id.seed, rows] += values / 3
    for task, by_seed in expected.items():
        assert_allclose(result.tasks[task].predicted[:, :, 0], by_seed, atol=1e-6)
        assert not np.allclose(*by_seed, atol=1e-3)
    assert len({study.get_flat_weights("c", "start", index).tobytes() for index in range(18)}) == 18


def test_shared_phase_trains_once(tmp_path):
    text = make_spec(SMALL_NETS + GRAPH_WITH_VARIANTS, epochs=3)
    with record_fit_objectives() as objectives:
        results = run_experiment(text, FRAME, tmp_path / "all")
    assert Counter(objectives) == {("a",): 2 * 3, ("c/x",): 3, ("c/z",): 3, ("c",): 3, ("b",): 6 * 3}
    for name, result in results.items():
        alone = run_experiment(text, FRAME, tmp_path / name, [name])[name]
        for task in "abc":
            assert_allclose(result.tasks[task].predicted, alone.tasks[task].predicted, atol=1e-6)
    assert len({result.tasks["b"].predicted.round(5).tobytes() for result in results.values()}) >= 5


def test_results_ignore_job_count(tmp_path):
    text = make_spec(SMALL_NETS + GRAPH_WITH_VARIANTS, members=2, epochs=5, patience=1)
    serial = run_experiment(text, FRAME, tmp_path / "serial", ["base", "scarce"], jobs=1)
    parallel = run_experiment(text, FRAME, tmp_path / "parallel", ["base", "scarce"], jobs=2)
    for name in serial:
        assert_allclose(serial[name].tasks["b"].predicted, parallel[name].tasks["b"].predicted, atol=1e-6)


def test_reproducible_across_processes(tmp_path, cli):
    FRAME.assign(t=FRAME["g"] + " " + FRAME["c"]).to_csv(tmp_path / "table.csv", index=False)
    inputs = 'input x = "x_*"\ninput z = "z_*", text("t")'
    (tmp_path / "spec.tg").write_text(make_spec(SMALL_NETS + GRAPH_WITH_VARIANTS, inputs=inputs, epochs=2))
    command = ["run", tmp_path / "spec.tg", "--jobs", "1", "--variant", "base", "--device", "cpu", "--out"]
    status, _, _ = cli(*command, tmp_path / "first")
    assert status == 0
    subprocess.run(
        [sys.executable, "-m", "taskgraph", *command, tmp_path / "second"],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        check=True,
        capture_output=True,
    )
    assert (tmp_path / "first/predictions.csv").read_text() == (tmp_path / "second/predictions.csv").read_text()


def test_hidden_source_uses_snapshot(tmp_path):
    """A task that feeds only its hidden layer is scored as its own stage left it."""
    body = """
        task a <- x
        task w <- hidden(a)
        stage first = a
        stage last = w
        variant alone { drop w }
        variant also_feeds { task w <- hidden(a), a }"""
    text = make_spec(SMALL_NETS + body)
    results = run_experiment(text, FRAME, tmp_path / "run")
    predictions = {name: result.tasks["a"].predicted for name, result in results.items()}
    assert_allclose(predictions["base"], predictions["alone"], atol=1e-6)
    assert not np.allclose(predictions["also_feeds"], predictions["alone"], atol=0.01)
    study = Study(text, FRAME, replica_indices=[0]).train()
    assert not np.allclose(study.get_flat_weights("a"), study.get_flat_weights("a", "first"), atol=0.01)


@pytest.mark.parametrize("later_stage", ["", "stage last = w"])
def test_task_keeps_best_epoch(tmp_path, later_stage):
    """It is scored at its own best epoch, unless a later stage changes a net that it reads."""
    frame = FRAME.assign(b=np.random.default_rng(0).permutation(FRAME["b"]))
    body = f"layer shared <- x {{ net = mlp(6) }}\ntask a, b, w <- shared\nstage first = a, b, w\n{later_stage}"
    text = make_spec("defaults task { net = mlp(5) }\n" + body, goal="b", epochs=8)
    study = Study(text, frame, replica_indices=[0]).train()
    reference = ReferenceModel(study).train()
    best_predictions = reference.epoch_predictions["a"][np.argmin(reference.curves["first"]["a"])]
    final_predictions = reference.predict("a")
    assert not np.allclose(best_predictions, final_predictions, atol=0.05)
    rows = study.folds[0].test
    actual = run_experiment(text, frame, tmp_path / "run")["base"].tasks["a"].predicted[0, rows, 0, 1]
    expected = final_predictions if later_stage else best_predictions
    assert_allclose(actual, expected[rows, 0], atol=1e-6)


def test_interventions_replace_feeds(tmp_path):
    """The goal is linear in its feeds, so its weights can be recovered from its ordinary predictions."""
    frame = mask_values(FRAME, "a", 0.2).assign(b=FRAME["x_0"] + FRAME["x_2"] > 0)
    body = "defaults task { net = linear }\ntask a, v <- x { clip = false }\ntask b <- a, v"
    tasks = run_experiment(make_spec(body, "split = holdout(0.4)", epochs=10), frame, tmp_path / "run")["base"].tasks
    a, v, b = (tasks[name].predicted[0, :, 0, -1] for name in "avb")
    weight_a, weight_v, bias = np.linalg.lstsq(np.column_stack([a, v, np.ones(len(a))]), logit(b))[0]
    true_a = np.where(np.isnan(tasks["a"].targets[:, 0]), a, tasks["a"].targets[:, 0])
    true_v = tasks["v"].targets[:, 0]
    assert abs(weight_a) > 0.1
    for predictions, feed_a, feed_v in [
        (tasks["b"].if_known["a"], true_a, v),
        (tasks["b"].if_known["v"], a, true_v),
        (tasks["b"].if_known["*"], true_a, true_v),
        (tasks["b"].if_hard["a"], a > 0.5, v),
    ]:
        assert predictions[0, :, 0, 1] == pytest.approx(expit(weight_a * feed_a + weight_v * feed_v + bias), abs=1e-5)


def test_intervention_propagates_downstream(tmp_path):
    body = "defaults task { net = linear }\ntask v <- x\ntask w <- v\ntask b <- w"
    text = make_spec(body, "split = holdout(0.4)", goal="b", epochs=10)
    tasks = run_experiment(text, FRAME, tmp_path / "run")["base"].tasks
    slope, intercept = np.polyfit(tasks["v"].predicted[0, :, 0, 0], logit(tasks["b"].predicted[0, :, 0, 1]), 1)
    assert abs(slope) > 0.01
    expected = expit(slope * tasks["v"].targets[:, 0] + intercept)
    assert_allclose(tasks["b"].if_known["v"][0, :, 0, 1], expected, atol=1e-5)


def test_baseline_uses_training_rows(tmp_path):
    tasks = run_experiment(make_spec(SMALL_NETS + "task c, v <- x", epochs=1), FRAME, tmp_path / "run")["base"].tasks
    for part in range(3):
        is_test = FRAME["part"] == part
        training = FRAME[~is_test]
        assert np.allclose(tasks["v"].baseline[is_test], training["v"].mean())
        assert np.allclose(tasks["c"].baseline[is_test], training["c"].value_counts(normalize=True).sort_index())
