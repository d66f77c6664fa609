"""The guarantee of the ε constraint, on a worked example and on random graphs."""

import math
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from support import ENFORCE_METHODS, Study, make_linear_weights, make_spec, make_table, mask_values, trace_gate_losses

ROUNDING_FACTOR = 1 + 1e-9
NETS = [
    "auto",
    "mlp(4)",
    "mlp(4)",
    "mlp(5, 3, batchnorm = true)",
    "mlp(4, activation = tanh, batchnorm = true, dropout = 0.2)",
    "mlp(6, activation = gelu, dropout = 0.3)",
]
FEEDS = ["{}", "{}", "{}", "hidden({})", "hard({})", "detach({})", "truth({})"]
FRAME = mask_values(mask_values(make_table(120), "a", 0.2), "v", 0.3, seed=1)


def limit_examples(count):
    """Return Hypothesis settings without shrinking, which would train hundreds of graphs."""
    return settings(max_examples=count, phases=[Phase.generate])


@st.composite
def graph_specs(draw):
    """Draw a spec with any DAG of layers and tasks. `t0` is gated and feeds the goal; `METHOD` is a placeholder."""
    lines = []
    feature_nodes = ["x", "z"]
    tasks = []

    def draw_feeds(required=()):
        candidates = feature_nodes + [draw(st.sampled_from(FEEDS)).format(task) for task in tasks]
        selected = draw(st.lists(st.sampled_from(candidates[::-1]), min_size=1, max_size=3, unique=True))
        return ", ".join(dict.fromkeys([*required, *selected]))

    for index in range(draw(st.integers(1, 2))):
        lines.append(f"layer l{index} <- {draw_feeds()} {{ net = {draw(st.sampled_from(NETS))} }}")
        feature_nodes.append(f"l{index}")
    for index, label in enumerate(draw(st.permutations("acva"))[: draw(st.integers(2, 4))]):
        gate = (
            f"epsilon = {draw(st.sampled_from([1, 1.01, 1.1]))}, enforce = METHOD, "
            f"reference = {draw(st.sampled_from(['best', 'pretrained', 'previous']))}, "
            f"gate_on = {draw(st.sampled_from(['validation', 'train']))}"
        )
        options = draw(st.sampled_from([gate, gate, gate, "weight = 2"])) if index else gate
        feeds = draw_feeds(["l0"] if draw(st.booleans()) else [])
        net = draw(st.sampled_from(NETS))
        lines.append(f'task t{index} <- {feeds} {{ label = "{label}", net = {net}, {options} }}')
        tasks.append(f"t{index}")
    lines.append(f"task b <- {draw_feeds(['t0', 'l0'])} {{ net = {draw(st.sampled_from([*NETS, 'linear']))} }}")
    lines.append(f"stage first = {', '.join(tasks)} {{ epochs = 2 }}")
    lines.append(f"stage second = {', '.join(['b', *draw(st.lists(st.sampled_from(tasks), unique=True))])}")
    if draw(st.booleans()):
        lines.append("stage third = b")
    return make_spec("\n".join(lines), goal="b", epochs=3, batch=draw(st.sampled_from([16, 21, 40])))


def compute_gate_loss(study, task, replica_index, after=None):
    """Recompute the loss that the gate of `task` measures, from the predictions alone."""
    replica = study.replicas[replica_index]
    label = study.labels[task]
    rows = getattr(replica, study.plan.tasks[task].options.gate_on)
    rows = rows[label.is_present[rows]]
    targets = label.values[:, 0]
    predictions = study.predict(task, after, replica_index)[rows]
    if label.classes:
        return log_loss(targets[rows], predictions, labels=range(len(label.classes)))
    train_targets = targets[replica.train]
    standardized = (targets[rows] - np.nanmean(train_targets)) / np.nanstd(train_targets)
    return np.mean((predictions[:, 0] - standardized) ** 2)


def assert_same_weights(study, other, replica_index=0):
    """Assert that replica `replica_index` of `study` has the weights of the first replica of `other`."""
    for net in study.nets:
        weights = study.get_flat_weights(net, replica_index=replica_index)
        assert_allclose(weights, other.get_flat_weights(net), atol=1e-6, err_msg=net)


@pytest.mark.parametrize(("epsilon", "is_accepted"), [(1, False), (8.9, False), (9, True), (10, True)])
def test_gated_step_worked_example(epsilon, is_accepted):
    """up = u·x and down = d·up, from u = 0 and d = 1, by SGD at rate 1/4. In training, x = ±1 and both labels are x.

    Pretraining: the loss is (u - 1)², so u becomes 1/2. On validation rows up's label is 3x/8, so L = (1/8)² = 1/64.
    Next stage: the loss is (d·u - 1)², so u goes to 1/2 + 1/4 and d to 1 + 1/8. Then L = (3/8)², nine times as much.
    """
    frame = pd.DataFrame({"x": [1.0, -1.0] * 4, "part": ["train"] * 4 + ["valid"] * 2 + ["test"] * 2})
    frame["up"] = frame["x"] * np.where(frame["part"] == "valid", 3 / 8, 1)
    frame["down"] = frame["x"] * np.where(frame["part"] == "test", 3, 1)  # a third value, so that it is not a class
    body = f"""
        defaults task {{ net = linear }}
        task up <- x {{ epsilon = {epsilon}, enforce = revert }}
        task down <- up
        stage first = up
        stage last = down"""
    study = Study(make_spec(body, 'split = holdout("part")', 'input x = "x"', epochs=1, optimizer="sgd(0.25)"), frame)
    with (
        study.patch_initial_weights("up", make_linear_weights(dense=0)),
        study.patch_initial_weights("down", make_linear_weights(feeds=1)),
    ):
        study.train()
    u = 3 / 4 if is_accepted else 1 / 2
    assert study.predict("up", "first")[0, 0] == 1 / 2
    assert study.predict("up")[0, 0] == u
    assert study.predict("down")[0, 0] == 9 / 8 * u  # d keeps its step in both cases
    gate = study.get_result("up").gates["up"]
    assert gate.initial_loss == 1 / 64
    assert gate.reference == 1 / 64
    assert gate.loss == (u - 3 / 8) ** 2
    assert gate.steps == 1
    assert gate.accepted == int(is_accepted)


@pytest.mark.parametrize("method", ENFORCE_METHODS)
@limit_examples(15)
@given(text=graph_specs())
def test_constraints_always_hold(method, text):
    """They hold after every step, and in the model of the best epoch."""
    with trace_gate_losses() as trace:
        study = Study(text.replace("METHOD", method), FRAME).train()
    assert all((replica, "t0") in trace for replica in study.replicas)
    for (replica, task), losses_by_phase in trace.items():
        options = study.plan.tasks[task].options
        replica_index = study.replicas.index(replica)
        pretrained_loss = compute_gate_loss(study, task, replica_index, "first")
        final_loss = compute_gate_loss(study, task, replica_index)
        initial_loss = losses_by_phase[0][0]
        assert initial_loss == pytest.approx(pretrained_loss, rel=1e-5)
        for losses in map(np.array, losses_by_phase):
            references = {
                "best": np.minimum.accumulate(np.append(initial_loss, losses))[1:-1],
                "pretrained": initial_loss,
                "previous": losses[:-1],
            }
            assert len(losses) > 1
            assert (losses[1:] <= options.epsilon * references[options.reference] * ROUNDING_FACTOR).all()
        gate = study.get_result(task, replica_index=replica_index).gates[task]
        assert gate.initial_loss == pytest.approx(pretrained_loss, rel=1e-5)
        assert gate.loss == pytest.approx(final_loss, rel=1e-5)
        assert gate.loss <= options.epsilon * gate.reference * ROUNDING_FACTOR
        if options.reference != "previous":
            assert gate.reference <= gate.initial_loss * ROUNDING_FACTOR


@pytest.mark.parametrize("method", ENFORCE_METHODS)
@limit_examples(10)
@given(text=graph_specs(), replica_index=st.integers(0, 5))
def test_replica_is_pack_invariant(method, text, replica_index):
    text = text.replace("METHOD", method).replace("members = 1", "members = 2").replace("= inf", "= 1")
    packed = Study(text, FRAME).train()
    alone = Study(text, FRAME, replica_indices=[replica_index]).train()
    assert_same_weights(packed, alone, replica_index)


@pytest.mark.parametrize("method", ENFORCE_METHODS)
@limit_examples(5)
@given(text=graph_specs())
def test_infinite_epsilon_disables_gate(method, text):
    text = text.replace("METHOD", method)
    infinite = Study(re.sub(r"epsilon = [\d.]+", "epsilon = inf", text), FRAME, replica_indices=[0]).train()
    ungated = Study(re.sub(r"epsilon = [\d.]+, ", "", text), FRAME, replica_indices=[0]).train()
    assert_same_weights(infinite, ungated)
    assert not infinite.get_result("b").gates


def test_loose_gate_changes_nothing():
    body = """
        layer shared <- x { net = mlp(5, batchnorm = true, dropout = 0.2) }
        task a <- shared { net = linear, enforce = revert, epsilon = EPSILON }
        task b <- a, shared, z { net = mlp(4) }"""
    loose = Study(make_spec(body.replace("EPSILON", "1000000")), FRAME).train()
    infinite = Study(make_spec(body.replace("EPSILON", "inf")), FRAME).train()
    assert_same_weights(loose, infinite)
    gate = loose.get_result("b").gates["a"]
    assert gate.steps > 0
    assert gate.accepted == gate.steps


def test_gate_ignores_padding_steps():
    body = "task a <- x { net = linear, epsilon = 1000000 }\ntask b <- a, z { net = linear }"
    study = Study(make_spec(body, batch=4, epochs=2), FRAME).train()
    step_counts = [2 * math.ceil(len(replica.train) / 4) for replica in study.replicas]
    gates = [study.get_result("b", replica_index=index).gates["a"] for index in range(3)]
    assert len(set(step_counts)) > 1
    assert [gate.steps for gate in gates] == step_counts
    assert [gate.accepted for gate in gates] == step_counts


@pytest.mark.parametrize("method", ENFORCE_METHODS)
@limit_examples(8)
@given(text=graph_specs(), task=st.sampled_from(["t0", "t1"]))
def test_frozen_weights_stay_fixed(method, text, task):
    text = text.replace("METHOD", method) + f"variant v {{ task {task} {{ frozen = true }} }}"
    study = Study(text, FRAME, "v", replica_indices=[0]).train()
    for net in study.plan.find_upstream([task]) - study.plan.inputs.keys():
        assert_array_equal(study.get_flat_weights(net), study.get_flat_weights(net, "first"), err_msg=net)
    assert task not in study.get_result("b").gates


@pytest.mark.parametrize("method", ENFORCE_METHODS)
def test_no_validation_gradient(method):
    """With a gate on the training rows, validation rows can only select the epoch."""
    body = f"""
        task a <- x {{ net = mlp(4, batchnorm = true), epsilon = 1.01, gate_on = train, enforce = {method} }}
        task b <- a, z {{ net = mlp(4) }}"""
    frame = make_table()
    frame["part"] = frame["part"].map({0: "train", 1: "valid", 2: "test"})
    text = make_spec(body, 'split = holdout("part")', epochs=1, batch=8)
    changed_frame = frame.assign(x_0=frame["x_0"].mask(frame["part"] == "valid", frame["x_0"] * 1.1))
    original = Study(text, frame).train()
    changed = Study(text, changed_frame).train()
    assert original.get_result("a", "pretrain").best_epoch == 1
    assert original.get_result("b").best_epoch == 1
    assert_same_weights(original, changed)


def test_each_has_one_gate():
    body = """
        task b <- each(x, z) { net = mlp(4), epsilon = 1, enforce = revert }
        task w <- b { net = mlp(4) }
        stage first = b
        stage last = w"""
    study = Study(make_spec(body), FRAME).train()
    for index in range(3):
        assert compute_gate_loss(study, "b", index) <= compute_gate_loss(study, "b", index, "first") * ROUNDING_FACTOR
        gate = study.get_result("b", replica_index=index).gates["b"]
        assert gate.accepted < gate.steps
