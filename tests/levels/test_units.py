"""Splits, losses, pooling and decoding, each against an answer worked out another way."""

import itertools
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from levels.nested import SPEC_DIRECTORY, make_sentences, make_spec, make_visits
from sklearn.linear_model import LogisticRegression
from support import Study

from taskgraph.metrics.decoding import Sequences, find_max_arborescence
from taskgraph.models.learners.probe import PENALTIES
from taskgraph.training.pack import Pack
from taskgraph.training.phase_settings import resolve_settings
from taskgraph.training.unit_settings import resolve_unit_settings

PER_PATIENT = 'task rose <- x\ntask ill <- x, oof(rose) { per = "patient" }'


@pytest.mark.parametrize(
    "data",
    ["split = folds(3)", "group = none, split = holdout(0.3)", 'group = "id"', 'split = forward("date", 2)'],
)
def test_splits_keep_units_whole(data):
    rows = make_visits(90)
    rows["date"] = rows.day + 2 * pd.factorize(rows.patient)[0]
    study = Study(make_spec(PER_PATIENT, data), rows := rows.sample(frac=1, random_state=0).reset_index(drop=True))
    for replica in study.replicas:
        sides = (
            replica.fold.test,
            replica.validation,
            replica.train,
            *(inner_replica.held_out for inner_replica in replica.inner_replicas),
        )
        for side in sides:
            assert len(side)
            assert rows.patient.isin(rows.patient[side]).sum() == len(side)
        if "forward" in data:
            assert rows.date[replica.fold.training].max() < rows.date[replica.fold.test].min()


def test_duplicate_units_are_grouped():
    rows = make_visits(40)
    rows.loc[rows.day == 1, ["x_0", "x_1", "x_2", "ward", "drug"]] = 0.12345, 0.5, 0.25, "east", "d0"
    rows = rows[rows.groupby("patient").day.transform("max") > 1]
    copy = rows[rows.patient == "p0_0"].assign(patient="copy", id=lambda frame: frame.id + "c")
    rows = pd.concat([rows, copy], ignore_index=True)
    groups = Study(make_spec(PER_PATIENT, "split = folds(3)"), rows).data.dataset.groups
    assert len(set(groups)) == rows.patient.nunique() - 1
    assert groups[0] == groups[-1]


def test_loss_counts_units_once():
    """Over an epoch, the unit of 1,000 rows weighs as much as any other, and validation loss is a mean over units."""
    rows = make_visits(60)
    large = rows.groupby("patient").head(1).head(8).iloc[np.repeat(np.arange(8), [300, 1000] * 4)]
    large = large.assign(id=[f"more{index}" for index in range(len(large))], day=np.arange(len(large)) + 100)
    rows = pd.concat([rows, large], ignore_index=True)
    study = Study(
        make_spec('layer visit <- x\ntask ill <- visit { per = "patient" }', train="train { epochs = 1 }"),
        rows,
        replica_indices=[0],
    )
    ((_, phase),) = study.phases
    replica = study.replicas[0]
    (fit,) = study.trainer.make_fits(phase, [replica])
    pack = Pack([fit], fit.wiring.get_max_input_widths([fit.features]), study.trainer.template)
    targets = pack.gradient.target_loader
    row_weights = np.zeros(len(rows))
    batches = fit.sampler.sample_batches()
    for batch in batches:
        row_weights[batch] += (
            targets.load(targets.stacks[0], torch.tensor(batch)[None], torch.ones(1, len(batch)))[1].numpy().ravel()
        )
    by_unit = pd.Series(row_weights).groupby(rows.patient).sum()[rows.patient[replica.train].unique()]
    assert rows.patient[replica.train].value_counts().max() > 1000
    assert len(batches) == fit.steps_per_epoch > 1
    np.testing.assert_allclose(by_unit, fit.steps_per_epoch / len(by_unit))

    study.train()
    units = rows.assign(p=study.predict("ill")[:, 0]).iloc[replica.validation].groupby("patient").first()
    outcome = study.get_result("ill")
    expected_loss = -np.log(np.where(units.ill == "yes", units.p, 1 - units.p)).mean()
    assert outcome.curves["ill"]["validation"][outcome.best_epoch] == pytest.approx(expected_loss)


def test_pooling_matches_pandas():
    rows = make_visits(30).sample(frac=1, random_state=0).reset_index(drop=True)
    body = """task rose <- x { net = linear }
    task long <- x, rose { per = "patient", "stay", pooling = mean, max, sum, last, net = linear }
    task ill <- long { per = "patient", pooling = mean, net = linear }"""
    study = Study(make_spec(body), rows, replica_indices=[0]).train()
    ordered = rows.assign(rose=study.predict("rose")[:, 0], long=study.predict("long")[:, 0]).sort_values("day")
    stays = ordered.groupby(["patient", "stay"])

    def pool_with_pandas(column):
        return np.column_stack([stays[column].transform(kind).sort_index() for kind in ("mean", "max", "sum", "last")])

    actual = study.predict("long+pool1", kind="hidden") * [1, 1, study.nets["long+pool1"].learner.typical_unit_size, 1]
    np.testing.assert_allclose(actual, pool_with_pandas("rose"))
    patient_means = stays.long.first().groupby("patient").mean()  # a stay counts once, however many visits it has
    np.testing.assert_allclose(study.predict("ill+pool0", kind="hidden")[:, 0], rows.patient.map(patient_means))

    first_rows = stays.head(1).index
    features = study.get_features("long")[first_rows]
    for column in pool_with_pandas("x_0")[first_rows].T:  # they are standardised, and perhaps clipped
        assert max(np.corrcoef(column, feature)[0, 1] for feature in features.T if feature.std()) > 0.999


def test_context_matches_torch_lstm():
    rows = make_visits(20).sample(frac=1, random_state=0).reset_index(drop=True)
    body = 'layer visit <- x { context = whole("patient"), net = mlp(5) }\ntask rose <- visit'
    study = Study(make_spec(body), rows, replica_indices=[0]).train()
    lstm = torch.nn.LSTM(5, 32, bidirectional=True).double()
    weights = study.get_weights("visit")
    for direction, suffix in ("forward", ""), ("backward", "_reverse"):
        parts = {"weight_ih": "input", "weight_hh": "state", "bias_ih": "bias"}
        state = {f"{name}_l0{suffix}": torch.tensor(weights[f"{direction}0_{part}"]) for name, part in parts.items()}
        lstm.load_state_dict(state | {f"bias_hh_l0{suffix}": torch.zeros(128)}, strict=False)
    inputs, actual = (study.predict(net, kind="hidden") for net in ("visit+alone", "visit"))
    for _, unit in rows.sort_values("day").groupby("patient"):
        np.testing.assert_allclose(
            actual[unit.index, :64], lstm(torch.tensor(inputs[unit.index]))[0].detach(), atol=1e-9
        )


def test_at_gathers_pointed_row():
    rows = make_visits(20).sample(frac=1, random_state=0).reset_index(drop=True)
    body = """layer visit <- x
    task like <- visit { context = whole("patient"), loss = pointer }
    task rose <- at(like, visit)"""
    study = Study(make_spec(body, train="train { epochs = 30, goal = like }"), rows, replica_indices=[0]).train()
    probabilities = study.predict("like")
    features = study.predict("visit", kind="hidden")
    distances = probabilities.argmax(1) - probabilities.shape[1] // 2
    picked = pd.MultiIndex.from_frame(rows[["patient", "day"]]).get_indexer(
        [*zip(rows.patient, rows.day + distances, strict=True)]
    )
    assert (picked >= 0).all()
    assert 0 < (distances == 0).mean() < 1
    expected = np.column_stack([features[picked] * (distances != 0)[:, None], distances == 0])
    np.testing.assert_allclose(study.predict("rose+at1", kind="hidden"), expected)


@settings(max_examples=60)
@given(st.integers(2, 9), st.integers(0, 10_000))
def test_arborescence_matches_networkx(count, seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(count, count))
    root = int(rng.integers(count))
    scores = scores + scores.T + 0.3 * rng.normal(size=scores.shape)  # rich in cycles
    np.fill_diagonal(scores, -np.inf)
    graph = nx.DiGraph()
    arcs = ((head, node) for head, node in itertools.permutations(range(count), 2) if node != root)
    graph.add_weighted_edges_from((head, node, scores[node, head] + 100) for head, node in arcs)
    heads = find_max_arborescence(scores, root)
    assert {(head, node) for node, head in enumerate(heads) if node != root} == set(
        nx.maximum_spanning_arborescence(graph).edges
    )


@pytest.mark.parametrize("seed", range(10))
def test_span_decoding_is_optimal(seed):
    tags = ("B-a", "B-b", "I-a", "I-b", "O")
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(5), 4)

    def compute_path_probability(path):
        names = ["O", *(tags[index] for index in path)]
        valid = all(tag[0] != "I" or tag[2:] == before[2:] for before, tag in itertools.pairwise(names))
        return valid * probabilities[np.arange(len(path)), path].prod()

    def decode_tags(rows, causal):
        return (
            Sequences("spans", np.zeros(rows, int), np.arange(rows) + 1, causal)
            .decode(tags, probabilities[:rows])
            .tolist()
        )

    assert decode_tags(4, False) == list(max(itertools.product(range(5), repeat=4), key=compute_path_probability))
    assert compute_path_probability(decode_tags(4, True)) > 0
    assert all(decode_tags(rows, True) == decode_tags(4, True)[:rows] for rows in (1, 2, 3))


def test_inside_tags_are_not_strict():
    rows = make_visits().assign(tag=lambda frame: np.where(frame.rose == "yes", "I-up", "O"))
    study = Study(make_spec('task tag <- x { context = whole("patient") }'), rows)
    assert not study.variant.architecture.outputs["tag"].structure.strict


def test_gated_parser_epoch_split():
    study = Study((SPEC_DIRECTORY / "parsing.tg").read_text(), make_sentences(20), "gated")
    (_, first), (_, joint) = study.phases
    sampler = SimpleNamespace(size=200_000, unit_count=10_000)
    assert [
        resolve_unit_settings(resolve_settings(phase, sampler.size), phase, sampler).epochs for phase in (first, joint)
    ] == [3, 6]


def test_linear_partner_matches_sklearn():
    rows = make_visits(200)
    study = Study(
        make_spec('task ill <- x, said { per = "patient", net = auto(trees = false) }'), rows, replica_indices=[0]
    )
    net = study.variant.architecture.nets["ill+linear"]
    replica = study.replicas[0]
    study.trainer.train((phase, replica) for phase in study.variant.phases if net.name in phase.trained_nets)
    features = study.trainer.get_features(net, replica)
    x = np.hstack([features.dense * features.dense.shape[1] ** -0.5, features.terms.toarray()])
    train = replica.train[rows.day[replica.train] == 1]
    (signals,) = study.trainer.evaluate({net.name: net}, [replica], [train], [(net.name, "prediction")])
    peers = (LogisticRegression(alpha=alpha, tol=1e-8).fit(x[train], rows.ill[train]) for alpha in PENALTIES)
    errors = [
        np.abs(peer.predict_proba(x[train])[:, 1] - signals[net.name, "prediction"][:, 0]).mean() for peer in peers
    ]
    assert min(errors) < 0.01 < max(errors)  # its intercept is the prior, and is not fitted
