"""A replayed call is bitwise identical to an eager call."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from collections import Counter
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import Study, make_spec, make_table

import taskgraph
from taskgraph.acceleration.tape import WARMUP_CALLS, Tape
from taskgraph.models.network import Network
from taskgraph.runtime.cpu import configure_cpu
from taskgraph.training.pack import Pack

EAGER_CALL_COUNT = WARMUP_CALLS + 2  # the warm-up, the recording and the verification
CALL_COUNT = EAGER_CALL_COUNT + 2
INPUTS = 'input x = "x_*"\ninput z = "z_*"\ninput words = tfidf("text")'
NETS = ["auto", "mlp(128, 1, 8, batchnorm = true, dropout = 0.2)", "mlp(5, 5, activation = gelu)"]
# Views, overlaps and kernels of every form. All results have one size, so that the tape reuses their memory.
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * b.mT,
    lambda a, b: a.mT - a,
    lambda a, b: a * a[:, :1] * 0.1,
    lambda a, b: a.mT.contiguous(),
    lambda a, b: a.clone().mul_(b).relu_(),
    lambda a, b: torch.bmm(a, b).tanh(),
    lambda a, b: a.double().softmax(1).float(),
    lambda a, b: torch.where(a > b, a, b.sum()),
    lambda a, b: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda a, b: a.sort(2).values,
    lambda a, b: a.mT.reshape(2, 16).view(2, 4, 4),
    lambda a, b: torch.zeros_like(a).index_add_(1, torch.tensor([0, 0, 3, 1]), b),
]


def train_gated_graph(net):
    """Train two replicas of a graph with two gates, whose shared layer is `net`, in float32 as in a run."""
    body = f"""
        layer h <- x, words {{ net = {net} }}
        task a <- h {{ epsilon = 1 }}
        task c <- h, z {{ epsilon = 1.01, gate_on = train }}
        task v <- hard(a), truth(c), h, x"""
    terms = np.random.default_rng(0).integers(200, size=(400, 9))
    frame = make_table(400).assign(text=[" ".join(f"w{term}" for term in row) for row in terms])
    text = make_spec(body, inputs=INPUTS, optimizer="auto", epochs=CALL_COUNT)
    return Study(text, frame, replica_indices=[0, 1], precision=torch.float32).train()


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=10))
def test_random_programs_replay_exactly(program):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(2, 4, 4, generator=generator, requires_grad=True)

    def run_program(x):
        values = [x, weight * 2, x * weight, x + weight]
        for operation, first, second in program:
            values.append(operation(values[-first], values[-second]))
        total = values[-1] + values[-3] * weight
        return total.detach(), torch.autograd.grad(total.square().sum(), weight)[0]

    tape = Tape(True)
    for _ in range(CALL_COUNT):
        x = torch.randn(2, 4, 4, generator=generator)
        weight.detach().add_(0.1)
        for actual, expected in zip(tape.play(run_program, x), run_program(x), strict=True):
            assert_array_equal(actual, expected)


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, x):
        context.x = x
        return weight.sum()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.x.tolist()[0], None


def read_in_backward(x):
    weight = torch.ones((), requires_grad=True)
    return torch.autograd.grad(ReadsInBackward.apply(weight, x), weight)[0]


VALUE_READERS = {
    "mask": lambda x: x[x > 0].sum(),
    "item": lambda x: x * x.max().item(),
    "bool": lambda x: x if x[0] else -x,
    "float": lambda x: x * float(x[0]),
    "equal": lambda x: x * torch.equal(x[0], x[1]),
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: x * float(x.numpy()[0]),
    "array": lambda x: x * float(np.asarray(x)[0]),
    "dlpack": lambda x: x * float(np.from_dlpack(x)[0]),
    "print": lambda x: x * len(str(x)),
    "format": lambda x: x * len(f"{x}"),
    "pickle": lambda x: x * pickle.loads(pickle.dumps(x)),
    "deepcopy": lambda x: x * copy.deepcopy(x),
    "list of tensors": lambda x: x * torch.tensor([x[0], x[1]]),
    "backward": read_in_backward,
}


@pytest.mark.parametrize("function", VALUE_READERS.values(), ids=VALUE_READERS)
def test_value_reads_disable_replay(function):
    """The values change only after the verification, so the recording itself must detect the read."""
    tape = Tape(True)
    for call in range(CALL_COUNT):
        x = torch.tensor([0.0 if call < EAGER_CALL_COUNT else 100.0 * call, 0.0])
        assert_array_equal(tape.play(function, x), function(x))


def use_counter_in_state_and_result(state, x):
    state["counter"] += 1
    return state["total"].add_(x * state["counter"]) * 1


def use_counter_in_state(state, x):
    state["counter"] += 1
    state["total"].add_(x * state["counter"])


def use_counter_in_result(state, x):
    state["counter"] += 1
    return x * state["counter"]


def rebind_state(state, x):
    state["total"] = state["total"] + x
    return state["total"]


def store_intermediate(state, x):
    state["total"] = x * 2


def mutate_argument(state, x):
    return x.mul_(2) + 1


def draw_random_numbers(state, x):
    return x + torch.rand(4, 3, generator=state["generator"])


def accumulate_in_place(state, x):
    state["total"][1:].add_(x[1:])
    state["total"].mul_(0.5)
    torch.add(state["mean"], x[0], out=state["mean"])
    return state["total"] * 2


def update_batch_norm(state, x):
    torch.nn.functional.batch_norm(x, state["mean"], state["variance"], training=True)


def produce_nan(state, x):
    state["total"].add_(x.log())
    return (x / 0 * 0).bfloat16(), x.log() > 0


@pytest.mark.parametrize(
    ("function", "is_replayable"),
    [
        (accumulate_in_place, True),
        (update_batch_norm, True),
        (produce_nan, True),
        (use_counter_in_state_and_result, False),
        (use_counter_in_state, False),
        (use_counter_in_result, False),
        (rebind_state, False),
        (store_intermediate, False),
        (mutate_argument, False),
        (draw_random_numbers, False),
    ],
)
def test_side_effects_match_eager(function, is_replayable):
    def create_state():
        tensors = {"total": torch.zeros(4, 3), "mean": torch.zeros(3), "variance": torch.ones(3)}
        return tensors | {"counter": 0, "generator": torch.Generator().manual_seed(0)}

    tape = Tape(True)
    tape_state = create_state()
    eager_state = create_state()
    call_count = 0

    def count_and_call(x):
        nonlocal call_count
        call_count += 1
        return function(tape_state, x)

    for x in torch.randn(CALL_COUNT, 4, 3, generator=torch.Generator().manual_seed(1)):
        eager_x = x.clone()
        actual = tape.play(count_and_call, x), x, tape_state | {"generator": None}
        expected = function(eager_state, eager_x), eager_x, eager_state | {"generator": None}
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert call_count == (EAGER_CALL_COUNT if is_replayable else CALL_COUNT)


def test_meta_device_replays():
    tape = Tape(True)
    total = torch.zeros(3, device="meta")
    call_count = 0

    def accumulate(x):
        nonlocal call_count
        call_count += 1
        return total.add_(x * 2 + 1).sum()

    for _ in range(CALL_COUNT):
        assert tape.play(accumulate, torch.ones(3, device="meta")).is_meta
    assert call_count == EAGER_CALL_COUNT


@pytest.mark.parametrize("net", [*NETS, "mlp(256, 256)"])
def test_run_replays_every_tape(net, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 4)), columns=["x_0", "x_1", "x_2", "v"])
    frame["a"] = np.where(frame["x_0"] > 0, "yes", "no")
    frame["c"] = rng.choice(["p", "q", "r"], 200)
    frame["text"] = [" ".join(f"w{term}" for term in row) for row in rng.integers(200, size=(200, 9))]
    frame.to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "s.tg").write_text(f"""
        data "table.csv" {{ split = holdout(0.3) }}
        input x = "x_*"
        input words = tfidf("text")
        train {{ members = 2, epochs = {CALL_COUNT}, batch = 32, patience = inf }}
        layer h <- x, words {{ net = {net} }}
        task a <- h {{ epsilon = 1 }}
        task c <- h {{ epsilon = 1.01, gate_on = train }}
        task v <- hard(a), truth(c), h, x""")
    play_counts = Counter()
    eager_counts = Counter()
    original_play = Tape.play

    def count_and_play(tape, function, *arguments):
        def count_and_call(*arguments):
            eager_counts[tape] += 1
            return function(*arguments)

        play_counts[tape] += 1
        return original_play(tape, count_and_call, *arguments)

    with patch.object(Tape, "play", count_and_play):
        taskgraph.load(tmp_path / "s.tg").run(out=tmp_path / "run", jobs=1)
    replayed_count = sum(count > EAGER_CALL_COUNT for count in play_counts.values())
    assert replayed_count >= 5, "expected the tapes of the gradient, of validation, and the gate's three"
    assert eager_counts == {tape: min(count, EAGER_CALL_COUNT) for tape, count in play_counts.items()}


@pytest.mark.parametrize(
    ("net", "thread_count", "has_bfloat16"),
    [*((net, thread_count, False) for net in NETS for thread_count in (1, 2)), ("mlp(256, 256)", 1, True)],
)
def test_taped_training_matches_eager(net, thread_count, has_bfloat16):
    def train_with_warmup(warmup_calls):
        with (
            configure_cpu(thread_count),
            patch("taskgraph.acceleration.tape.WARMUP_CALLS", warmup_calls),
            patch("taskgraph.models.layers.has_bfloat16", lambda: has_bfloat16),
            patch.object(Network, "run", autospec=True, side_effect=Network.run) as forward,
        ):
            study = train_gated_graph(net)
        weights = [study.get_flat_weights(name, replica_index=index) for name in "hacv" for index in (0, 1)]
        return np.concatenate(weights), forward.call_count

    taped_weights, taped_pass_count = train_with_warmup(WARMUP_CALLS)
    eager_weights, eager_pass_count = train_with_warmup(10**9)
    assert_array_equal(taped_weights, eager_weights)
    assert taped_pass_count < eager_pass_count / 2, "most steps were not replayed"


def test_pack_freed_without_gc():
    storage_references = []
    original_validate = Pack.validate

    def validate_and_track(pack, epoch):
        original_validate(pack, epoch)
        storage_references.extend(weakref.ref(tensor.untyped_storage()) for tensor in pack.weights)

    gc.disable()
    try:
        with patch.object(Pack, "validate", validate_and_track):
            train_gated_graph("auto")
        assert storage_references
        assert not any(reference() for reference in storage_references)
    finally:
        gc.enable()


def test_run_avoids_slow_imports(tmp_path):
    make_table().to_csv(tmp_path / "table.csv", index=False)
    (tmp_path / "s.tg").write_text(make_spec("task a <- x { epsilon = 1 }\ntask b <- a, z", "split = holdout(0.3)"))
    slow_modules = {"numba", "sympy", "torch._dynamo", "transformers"}
    program = f"import sys, taskgraph; taskgraph.load('s.tg').run(); print({slow_modules} & set(sys.modules))"
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.splitlines()[-1] == "set()"
