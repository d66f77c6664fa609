"""An export chooses the same classes as `predict`."""

import numpy as np
import pytest
import torch
from levels.nested import make_spec, make_visits, run_spec

from taskgraph.export.decoding_modules import decode_tags, decode_tags_causally, decode_trees
from taskgraph.export.export_files import build_blank_row
from taskgraph.export.exported_module import ExportedModule
from taskgraph.metrics.decoding import Sequences, compute_transition_scores
from taskgraph.metrics.tag_schemes import parse_tags

pytestmark = pytest.mark.filterwarnings("ignore::taskgraph.SpecWarning")
TAGS = ("O", "B-a", "I-a", "E-a", "S-a", "B-b", "E-b")


@pytest.fixture(autouse=True)
def eager_loops(monkeypatch):
    """Skip the seconds that `torch.while_loop` takes to compile. test_runs.py runs the exported files."""

    def run_loop(condition, body, state):
        while condition(*state):
            state = body(*state)
        return state

    monkeypatch.setattr(torch, "while_loop", run_loop)


def make_batch(class_count):
    """Return random padded probabilities and the mask of rows."""
    random = np.random.default_rng(0)
    lengths = np.r_[1, 2, random.integers(1, 30, 200)]
    is_row = np.arange(lengths.max()) < lengths[:, None]
    return random.dirichlet(np.full(class_count, 0.5), is_row.shape), is_row


@pytest.mark.parametrize("scheme", ["BIOES", "IOB2", "IOE1"])
@pytest.mark.parametrize("causal", [False, True])
def test_tags_match_predict(scheme, causal):
    probabilities, is_row = make_batch(len(TAGS))
    owners, indices = np.nonzero(is_row)
    expected = Sequences("spans", owners, indices + 1, causal, True, scheme).decode(TAGS, probabilities[is_row])
    transition_scores = torch.tensor(compute_transition_scores(parse_tags(TAGS).compute_transitions(scheme)))
    decode = decode_tags_causally if causal else decode_tags
    tags = decode(torch.tensor(probabilities).log(), torch.tensor(is_row), transition_scores)
    np.testing.assert_array_equal(tags.numpy()[is_row], expected)


@pytest.mark.parametrize("reach", [3, 32])
def test_trees_match_predict(reach):
    probabilities, is_row = make_batch(2 * reach + 1)
    heads = np.arange(is_row.shape[1])[:, None] + np.arange(-reach, reach + 1)
    probabilities = probabilities * ((heads >= 0) & (heads < is_row.sum(1)[:, None, None])) + 1e-30
    owners, indices = np.nonzero(is_row)
    classes = tuple(map(str, range(-reach, reach + 1)))
    expected = Sequences("tree", owners, indices + 1).decode(classes, probabilities[is_row])
    actual = decode_trees(torch.tensor(probabilities).log(), torch.tensor(is_row))
    np.testing.assert_array_equal(actual.numpy()[is_row], expected)


def make_tagged_visits(patient_count, seed):
    """Return visits with tags of visits and of stays, a tree over each patient's visits, and a rare class."""
    rows = make_visits(patient_count, seed)
    is_inside = rows.x_0 > -0.3
    continues = is_inside.groupby(rows.patient).shift(fill_value=False)
    rows["tag"] = np.where(is_inside, np.where(continues, "I-a", "B-a"), "O")
    rows["stay_tag"] = rows.stay.map({0: "B-s", 1: "I-s", 2: "O"})
    rows["parent"] = rows.day // 2
    rows["rare"] = np.where(rows.x_1 > 1.7, "yes", "no")
    return rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    body = """layer visit <- x { context = whole("patient"), net = auto(width = 4) }
    task tag <- visit { positive = "B-a", threshold = 0.3, net = linear }
    task stay_tag <- visit { per = "patient", "stay", balance = weights, net = linear }
    task parent <- visit { context = whole("patient"), loss = tree, net = auto(width = 4) }
    task rare <- x { balance = weights, net = linear }"""
    spec = make_spec(body, "split = none", "train { members = 1, epochs = 1 }")
    return run_spec(spec, make_tagged_visits(40, 0), tmp_path_factory.mktemp("decoding") / "run").model()


def test_exported_classes_match_predict(model):
    module = (
        ExportedModule(model.ensemble, model.ensemble.read_blocks(build_blank_row(model.ensemble)))
        .eval()
        .requires_grad_(False)
    )
    classes = {task: output.classes for task, output in model.ensemble.architecture.outputs.items()}
    all_rows = make_tagged_visits(15, 1).sample(frac=1, random_state=0)
    for rows in all_rows[all_rows.day == 1].head(1), all_rows:
        expected = model.predict(rows)
        inputs = model.export_inputs(rows)
        outputs = module(*(torch.tensor(inputs[port.name]) for port in module.ports))
        np.testing.assert_array_equal(outputs["parent:position"], expected.parent)
        for task in "tag", "stay_tag", "rare":
            np.testing.assert_array_equal(np.take(classes[task], outputs[f"{task}:class"].tolist()), expected[task])
    for task in classes:
        assert (outputs[task].argmax(1) != outputs[f"{task}:class"]).any(), task
