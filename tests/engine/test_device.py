"""Training on a device other than the CPU."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from levels.nested import make_spec as make_nested_spec
from levels.nested import make_visits
from second_device import assert_devices_agree
from support import Study, make_spec, make_table

from taskgraph.acceleration.switch import enable_accelerators
from taskgraph.acceleration.tape import WARMUP_CALLS
from taskgraph.runtime.gpu import configure_gpu
from taskgraph.training.pack import Pack

GRAPHS = {
    "blend": """layer h <- x, said
        task ill <- h { epsilon = 1.01 }
        task long <- h, hard(ill)
        task rose <- x, oof(long), truth(ill)""",
    "plain nets": """task ill <- x, said { net = mlp(5, 5), select = ttest(top = 4), epsilon = 1 }
        task long <- x, ill { net = mlp(20, batchnorm = true, dropout = 0.2) }""",
    "levels": """layer h <- x { context = past("patient"), net = auto(width = 4) }
        task like <- h { context = past("patient"), loss = pointer }
        task rose <- h, at(like, h)
        task ill <- h, rose { per = "patient" }""",
}


class TrainingInterrupted(Exception):
    pass


def interrupt_training(completed_steps):
    raise TrainingInterrupted


@pytest.mark.parametrize("optimizer", ["auto", "sgd(0.1)"])
@pytest.mark.parametrize("net", ["auto", "mlp(8, 8, batchnorm = true, dropout = 0.2)"])
def test_steps_never_synchronize(net, optimizer):
    """The meta device holds no values, so any read by the host fails."""
    body = f"""
        layer h <- x, words {{ net = {net} }}
        task a <- h {{ epsilon = 1 }}
        task c <- h, z {{ epsilon = 1.1, gate_on = train, loss = ordinal, classes = ["0th", "1th", "2th"] }}
        task v <- hard(a), truth(c), h"""
    terms = np.random.default_rng(0).integers(200, size=(150, 9))
    frame = make_table().assign(text=[" ".join(f"w{term}" for term in row) for row in terms])
    inputs = 'input x = "x_*"\ninput z = "z_*"\ninput words = tfidf("text")'
    text = make_spec(body, inputs=inputs, optimizer=optimizer, epochs=1, batch=7)
    study = Study(text, frame, replica_indices=[0]).train()
    _, last_phase = study.phases[-1]
    fits = study.trainer.make_fits(last_phase, study.replicas) * 2
    input_widths = fits[0].wiring.get_max_input_widths([fit.features for fit in fits])
    with (
        enable_accelerators(),
        patch.object(torch.Tensor, "tolist", lambda tensor: torch.ones(tensor.shape).numpy().tolist()),
    ):
        pack = Pack(fits, input_widths, torch.zeros((), device="meta"))
    assert fits[0].steps_per_epoch > WARMUP_CALLS + 2, "no step would be replayed"
    with pytest.raises(TrainingInterrupted):
        pack.train_epoch(1, 0, interrupt_training)


@pytest.mark.parametrize("graph", GRAPHS)
def test_every_device_agrees(graph, tmp_path):
    data_options = 'group = "patient", split = holdout(0.3)'
    text = make_nested_spec(GRAPHS[graph], data_options, "train { members = 2, epochs = 2 }")
    assert_devices_agree(text, make_visits(), tmp_path, 1e-6)


def test_tf32_disabled_on_gpu():
    cudnn = torch.backends.cudnn
    with configure_gpu("cuda:1"):
        assert cudnn.conv.fp32_precision != "tf32"
        assert cudnn.rnn.fp32_precision != "tf32"
    with configure_gpu("cpu"):
        assert cudnn.conv.fp32_precision == "tf32"
        assert cudnn.rnn.fp32_precision == "tf32"
