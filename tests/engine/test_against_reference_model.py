"""The engine, in a pack of three uneven folds, matches the plain PyTorch reference model in float64."""

import numpy as np
import pandas as pd
import pytest
from engine.reference_model import ReferenceModel
from numpy.testing import assert_allclose
from support import Study, make_spec, make_table, mask_values, trace_gate_losses

TOLERANCES = {"rtol": 1e-6, "atol": 1e-6}
SMALL_NETS = "defaults task { net = mlp(5, activation = tanh), enforce = revert }\n"


def assert_matches_reference(text, frame=None, replica_index=1, prepare=lambda study, reference: None):
    """Train the spec in `text` both ways, compare gates, curves and predictions, and return both models."""
    with trace_gate_losses() as trace:
        study = Study(text, make_table() if frame is None else frame).train()
    reference = ReferenceModel(study, replica_index)
    prepare(study, reference)
    reference.train()
    for task, expected_losses in reference.gate_losses.items():
        losses = [loss for phase in trace[study.replicas[replica_index], task] for loss in phase[1:]]
        assert_allclose(losses, expected_losses, **TOLERANCES, err_msg=f"the gate of {task}")
    for stage, curves in reference.curves.items():
        for task, expected_curve in curves.items():
            result = study.get_result(task, stage, replica_index)
            curve = result.curves[task]["validation"]
            assert_allclose(curve, expected_curve, **TOLERANCES, err_msg=f"{task} in {stage}")
            assert result.best_epoch == reference.best_epochs[stage]
    assert any(reference.best_epochs.values()), "nothing was learned, so the comparison would be vacuous"
    for task in study.plan.tasks:
        predictions = study.predict(task, replica_index=replica_index)
        assert_allclose(predictions, reference.predict(task), **TOLERANCES, err_msg=task)
    return study, reference


def assert_gate_accepted_and_reverted(reference, task):
    is_reverted = np.diff(reference.gate_losses[task]) == 0
    assert is_reverted.any()
    assert not is_reverted.all()


@pytest.mark.parametrize("gate_on", ["validation", "train"])
@pytest.mark.parametrize(
    ("mode", "epsilon"), [("best", 1), ("best", 1.03), ("pretrained", 1), ("previous", 1), ("previous", 1.01)]
)
def test_gate_follows_algorithm_2(mode, epsilon, gate_on):
    body = f"""
        task a <- x {{ epsilon = {epsilon}, reference = {mode}, gate_on = {gate_on} }}
        task b <- a, z
        stage first = a {{ epochs = 1 }}
        stage last = b {{ epochs = 8 }}"""
    study, reference = assert_matches_reference(make_spec(SMALL_NETS + body, batch=16))
    assert_gate_accepted_and_reverted(reference, "a")
    assert study.get_result("a", replica_index=1).gates["a"].reference == pytest.approx(reference.references["a"])


@pytest.mark.parametrize("replica_index", [0, 2])
def test_gates_share_batch_norm(replica_index):
    body = """
        layer shared <- x { net = mlp(6, batchnorm = true) }
        layer side <- z { net = mlp(3, activation = gelu) }
        task a <- shared { epsilon = 1.02 }
        task c <- shared, side { epsilon = 1, reference = pretrained, gate_on = train }
        task v <- side, x { epsilon = 1.01, reference = previous }
        task b <- a, c, v, shared
        stage first = a, c, v { epochs = 1 }
        stage second = b, c
        stage third = b"""
    _, reference = assert_matches_reference(make_spec(SMALL_NETS + body, batch=25), replica_index=replica_index)
    assert_gate_accepted_and_reverted(reference, "a")


def test_reverts_cascade():
    """Reverting shared weights for one task can make another violate its constraint."""
    body = """
        layer shared <- x { net = mlp(6) }
        task a, c, v <- shared { epsilon = 1 }
        task b <- a, c, v, shared
        stage first = a, c, v { epochs = 1 }
        stage last = b, a, c, v"""
    _, reference = assert_matches_reference(make_spec(SMALL_NETS + body, batch=16, epochs=3, optimizer="adam(0.1)"))
    assert reference.cascade_count > 0


def test_chained_gates():
    body = """
        task a <- x { epsilon = 1.05 }
        task v <- a, x { epsilon = 1.01 }
        task w <- v, z
        stage first = a, v { epochs = 2 }
        stage last = w { epochs = 6 }"""
    _, reference = assert_matches_reference(make_spec(SMALL_NETS + body))
    assert_gate_accepted_and_reverted(reference, "v")


def test_acceptance_rates():
    body = "task a <- x { epsilon = 1.02 }\ntask b <- a, z\nstage first = a { epochs = 1 }\nstage last = b, a"
    study, reference = assert_matches_reference(make_spec(SMALL_NETS + body, batch=16, epochs=8))
    result = study.get_result("a", replica_index=1)
    gate = result.gates["a"]
    is_accepted = np.abs(np.diff([gate.initial_loss, *reference.gate_losses["a"]])) > 1e-12
    assert 0 < is_accepted.mean() < 1
    assert gate.steps == len(is_accepted)
    assert gate.accepted == is_accepted.sum()
    assert_allclose(result.curves["a"]["accepted"][1:], is_accepted.reshape(8, -1).mean(1))


@pytest.mark.parametrize("schedule", ["constant", "cosine", "halve(1.5)"])
@pytest.mark.parametrize(
    "optimizer", ["adam(0.02)", "adamw(0.02, beta2 = 0.95, decay = 0.3)", "sgd(0.3)", "sgd(0.1, momentum = 0.9)"]
)
def test_optimizers_and_schedules(optimizer, schedule):
    assert_matches_reference(make_spec(SMALL_NETS + "task c <- x, z", optimizer=optimizer, schedule=schedule, batch=20))


@pytest.mark.parametrize(
    ("label", "loss"),
    [(label, loss) for label in "ac" for loss in ("cross_entropy", "focal", "mse", "mae", "huber", "ordinal")]
    + [("v", loss) for loss in ("mse", "mae", "huber")],
)
def test_losses(label, loss):
    classes = ', classes = ["0th", "1th", "2th"]' if label == "c" else ""
    text = make_spec(f"{SMALL_NETS}task {label} <- x, z {{ loss = {loss}{classes} }}", optimizer="sgd(0.5)", batch=50)
    assert_matches_reference(text, mask_values(make_table(300), label, 0.2))


@pytest.mark.parametrize("source", "acv")
@pytest.mark.parametrize("feed", ["{}", "hidden({})", "hard({})", "detach({})", "truth({})"])
def test_feeds(feed, source):
    body = f"task {source} <- x, z\ntask b <- {feed.format(source)}, z"
    assert_matches_reference(make_spec(SMALL_NETS + body), mask_values(make_table(), source, 0.3))


def test_oof_feed():
    """It carries the inner replicas' predictions in training, and the task's own afterwards."""

    def copy_feed(study, reference):
        reference.out_of_fold_feeds["c"] = study.get_out_of_fold_feed("b", "c", "last", replica_index=1)

    body = "task c <- x, z\ntask b <- oof(c), z\nstage first = c\nstage last = b"
    assert_matches_reference(make_spec(SMALL_NETS + body), prepare=copy_feed)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "tanh", "sigmoid"])
@pytest.mark.parametrize("batchnorm", ["true", "false"])
def test_activations_and_batch_norm(activation, batchnorm):
    body = f"task v <- x {{ net = mlp(20, 1, 3, activation = {activation}, batchnorm = {batchnorm}) }}"
    assert_matches_reference(make_spec(body, epochs=8))


def test_chain_with_unequal_widths():
    body = """
        task c <- x { net = mlp(7, 2) }
        task v <- c, z { net = mlp(3) }
        task b <- v, hidden(c), c, z { net = mlp(11, 4) }
        stage all = c, v, b"""
    assert_matches_reference(make_spec(body))


def test_diamond_with_weighted_losses():
    body = """
        layer shared <- x { net = mlp(4) }
        task a <- shared, z { weight = 3 }
        task b <- shared, x { weight = 0.25 }
        task v <- shared
        task w <- a, b, hard(a), v, x { net = linear }"""
    assert_matches_reference(make_spec(SMALL_NETS + body, optimizer="sgd(0.2)"), make_table(240))


def test_frozen_task_in_eval_mode():
    body = """
        layer shared <- x { net = mlp(6, batchnorm = true) }
        task a <- shared { frozen = true, epsilon = 1.5 }
        task b <- a, shared, z"""
    assert_matches_reference(make_spec(SMALL_NETS + body))


def test_detached_net_in_eval_mode():
    body = """
        layer shared <- x { net = mlp(6) }
        task a <- shared { net = mlp(4, batchnorm = true, activation = tanh) }
        task b <- detach(a), shared, z
        stage first = a
        stage last = b"""
    assert_matches_reference(make_spec(SMALL_NETS + body))


def test_batches_without_labels():
    frame = mask_values(make_table(), "a", 0.85)
    text = make_spec(SMALL_NETS + "task a <- x\ntask b <- a, x, z", batch=4, epochs=2)
    study, _ = assert_matches_reference(text, frame)
    assert any(frame["a"].iloc[rows].isna().all() for rows in study.sample_batches("b", replica_index=1)[0])


@pytest.mark.parametrize("label", "ac")
def test_class_weights(label):
    frame = make_table(300)
    frame = frame[(frame["x_0"] + frame["x_1"] > 0) | (frame.index % 4 == 0)]
    text = make_spec(f"{SMALL_NETS}task {label} <- x, z {{ balance = weights }}", optimizer="sgd(0.5)")
    assert_matches_reference(text, frame)


@pytest.mark.parametrize(
    ("column_count", "cuts", "loss"), [(112, [0], "auto"), (3, [-1, 1], "ordinal"), (3, None, "auto")]
)
def test_wildcard_label(column_count, cuts, loss):
    """It is one task, with the mean loss over its columns and one gate."""
    frame = make_table()
    rng = np.random.default_rng(1)
    labels = frame.filter(like="x_").to_numpy() @ rng.normal(size=(4, column_count))
    labels = np.where(rng.random(labels.shape) < 0.2, np.nan, np.digitize(labels, cuts) if cuts else labels)
    frame = frame.join(pd.DataFrame(labels).add_prefix("attr_"))
    body = f"""
        task concepts <- x {{ label = "attr_*", loss = {loss}, epsilon = 1.01 }}
        task b <- concepts, z
        stage first = concepts
        stage last = b"""
    study, _ = assert_matches_reference(make_spec(SMALL_NETS + body, epochs=2, batch=50), frame)
    assert len(study.labels["concepts"].columns) == column_count
    assert list(study.get_result("b").gates) == ["concepts"]


def test_sparse_and_dense_inputs():
    frame = make_table()
    rng = np.random.default_rng(2)
    frame["text"] = [" ".join([label, *(f"w{term}" for term in rng.integers(200, size=6))]) for label in frame["a"]]
    frame.loc[::7, "text"] = None
    body = "task a <- words, x\ntask b <- words, x { net = linear }\ntask w <- a, b, words"
    text = make_spec(SMALL_NETS + body, inputs='input x = "x_*"\ninput words = tfidf("text")')
    study, _ = assert_matches_reference(text, frame)
    assert study.is_sparse("a")


@pytest.mark.parametrize("patience", [1, 3])
def test_early_stopping(patience):
    text = make_spec("task b <- x, z { net = mlp(30) }", epochs=60, patience=patience, optimizer="adam(0.1)")
    _, reference = assert_matches_reference(text)
    curve_length = len(reference.curves["joint"]["b"])
    assert curve_length == reference.best_epochs["joint"] + patience + 1
    assert curve_length < 60


def test_tasks_continue_after_goal():
    """Once the goal has stopped, it leaves the objective and keeps its best epoch."""
    body = "layer shared <- x { net = mlp(6) }\ntask a, v <- shared\ntask b <- shared, a, v"
    text = make_spec(SMALL_NETS + body, epochs=20, patience=2, batch=16, optimizer="adam(0.04)")
    _, reference = assert_matches_reference(text, make_table(300, 3))
    goal_curve = reference.curves["joint"]["b"]
    best_epoch = reference.best_epochs["joint"]
    assert len(goal_curve) > best_epoch + 3
    assert min(goal_curve) < goal_curve[best_epoch]  # an improvement after it stopped does not count
