"""What must hold of any trained model with levels."""

import json
import warnings

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from levels.nested import get_numeric_values, make_sentences, make_spec, make_visits, run_spec
from runs.test_resume import interrupt_after

import taskgraph

pytestmark = pytest.mark.filterwarnings("ignore::taskgraph.SpecWarning")
CAUSAL = ["rose:yes", "like", "like:probability"]


def test_past_context_is_causal(nested):
    rows = make_visits(12, seed=1)
    model = nested.model()
    before = model.predict(rows)
    late = rows.day > 3
    changed = rows.assign(
        x_0=rows.x_0 + 3 * late, ward=rows.ward.mask(late, "west"), said=rows["said"].mask(late, "rest")
    )
    ended = ~late.groupby([rows.patient, rows.stay]).transform("any")
    for after in model.predict(changed), model.predict(rows[~late]).reindex(rows.index):
        np.testing.assert_allclose(after[CAUSAL][~late], before[CAUSAL][~late], atol=1e-5)
        np.testing.assert_allclose(after.long[ended], before.long[ended], atol=1e-5)
    assert (model.predict(changed)["rose:yes"] != before["rose:yes"])[late].all()
    earlier = model.predict(rows.assign(x_0=rows.x_0 + 3 * ~late))
    assert (earlier["rose:yes"] != before["rose:yes"])[rows.day == 4].all()


@pytest.mark.parametrize("name", ["nested", "parser"])
def test_predict_is_unit_invariant(name, request):
    model = request.getfixturevalue(name).model()
    rows, key = (
        (make_visits(12, seed=1), "patient") if name == "nested" else (make_sentences(140).tail(300), "sentence")
    )
    rows = rows[rows[key] != rows[key].iloc[0]]
    expected = model.predict(rows).drop(columns="id")
    for part in rows.sample(frac=1, random_state=0), rows[rows[key] == rows[key].iloc[-1]], rows.groupby(key).head(99):
        predictions = model.predict(part).drop(columns="id")
        np.testing.assert_allclose(
            get_numeric_values(predictions), get_numeric_values(expected.loc[part.index]), atol=2e-5
        )
        assert predictions.select_dtypes(exclude="number").equals(
            expected.loc[part.index].select_dtypes(exclude="number")
        )


def test_predict_matches_run(nested):
    rows = make_visits().query("part == 0")
    expected = nested.predictions.set_index("id").loc[rows.id]
    predictions = nested.model(fold="0").predict(rows)
    columns = ["rose:yes", "like", "long", "ill:yes"]
    np.testing.assert_allclose(predictions[columns], expected[columns], atol=1e-5)
    assert (predictions["ill:yes"].groupby(rows.patient).nunique() == 1).all()
    assert (predictions.long.groupby([rows.patient, rows.stay]).nunique() == 1).all()
    assert (predictions.like < rows.day).all()


def test_scores_count_units_once(tmp_path):
    rows = make_visits(40)
    large = rows.iloc[[0] * 1000].assign(id=[f"more{index}" for index in range(1000)], day=np.arange(1000) + 100)
    rows = pd.concat([rows, large], ignore_index=True)
    run = run_spec(make_spec('task ill <- x { per = "patient", net = linear, pooling = mean }'), rows, tmp_path / "run")
    units = rows.merge(run.predictions, on="id", suffixes=("", "_called")).groupby("patient").first()
    scores = run.tables["tasks"].set_index("metric")
    assert len(run.predictions) == len(rows)
    assert scores.rows["accuracy"] == 40
    assert scores.value["accuracy"] == pytest.approx((units.ill == units.ill_called).mean())
    true_probabilities = np.where(units.ill == "yes", units["ill:yes"], units["ill:no"])
    assert scores.value["log_loss"] == pytest.approx(-np.log(true_probabilities).mean(), rel=1e-5)


def test_context_and_pooling_learn(tmp_path):
    body = """input x = "x_0", "x_1"
    task rose <-  x { context = past("patient"), net = auto(blend = false) }
    layer visit <-  x
    task ill <- visit { per = "patient", net = auto(blend = false) }
    variant alone { task rose { context = none }\n task ill { per = none } }"""
    run = run_spec(
        make_spec(body, "split = holdout(0.4)", "train { members = 1, epochs = 15 }"),
        make_visits(400),
        tmp_path / "run",
    )
    accuracy = run.tables["tasks"].query("metric == 'accuracy'").set_index(["variant", "task"]).value
    assert accuracy["base", "rose"] > 0.9
    assert accuracy["alone", "rose"] < 0.8  # 75% is the best there is
    assert accuracy["base", "ill"] > accuracy["alone", "ill"] + 0.05


def test_trees_and_spans_are_valid(parser):
    rows = make_sentences(200).query("sentence > 120")
    scrambled = rows.assign(word=np.random.default_rng(0).permutation(rows.word))  # the model is then unsure
    for table in rows, scrambled, rows.head(1):
        predictions = parser.predict(table).assign(sentence=table.sentence, position=table.position)
        for _, words in predictions.groupby("sentence"):
            tree = nx.DiGraph(zip(words["head"], words.position, strict=True))
            assert nx.is_arborescence(tree)
            assert tree.out_degree(0) == 1
            assert len(tree) == len(words) + 1
            assert not ((words.chunk == "I-np") & (words.chunk.shift(fill_value="O") == "O")).any()


def test_attachment_and_span_scores(parser):
    rows = make_sentences().reset_index(drop=True)
    predictions = parser.predictions
    truth = rows.iloc[predictions.id.astype(int) - 1].reset_index(drop=True)
    scores = parser.tables["tasks"].set_index(["task", "metric"]).value
    attached = predictions["head"] == truth["head"]
    assert 0.5 < scores["head", "uas"] == pytest.approx(attached.mean())
    assert scores["relation", "las"] == pytest.approx((attached & (predictions.relation == truth.relation)).mean())

    def extract_spans(tags):
        return {tuple(span.index) for _, span in tags[tags != "O"].groupby((tags == "B-np").cumsum())}

    predicted_spans = extract_spans(predictions.chunk)
    true_spans = extract_spans(truth.chunk)
    assert scores["chunk", "span_f1"] == pytest.approx(
        2 * len(predicted_spans & true_spans) / (len(predicted_spans) + len(true_spans))
    )
    reopened = taskgraph.open_run(parser.folder).tables["tasks"]
    assert reopened.equals(parser.tables["tasks"])


def test_given_label_propagates(nested, parser):
    rows = make_visits(12, seed=1)
    on_one = rows.assign(long=rows.long.where(~rows.duplicated(["patient", "stay"], keep="last")))
    given = nested.model().predict(rows, given="long")
    unconditioned = nested.predict(rows)
    assert nested.model().predict(on_one, given="long").equals(given)
    assert (given["ill:yes"] != unconditioned["ill:yes"]).all()

    words = make_sentences(5)
    predictions = parser.predict(words)
    moved = words.assign(head=(words.position == 1) + 1)
    differs = (parser.model().predict(moved, given="head")["relation:det"] - predictions["relation:det"]).abs() > 1e-7
    assert differs[moved["head"] != predictions["head"]].mean() > 0.8


@pytest.mark.parametrize(("name", "suffix"), [("nested", "pt2"), ("parser", "onnx")])
def test_export_matches_predict(name, suffix, request, tmp_path):
    model = request.getfixturevalue(name).model(fold="0")
    model.export(path := tmp_path / f"model.{suffix}")
    ports = [port["name"] for port in json.loads(path.with_name(f"{path.name}.json").read_text())["inputs"]]
    for rows in (
        (make_visits(9, seed=2), make_visits(1, seed=3))
        if name == "nested"
        else (make_sentences(130).tail(95), make_sentences(1))
    ):
        rows = rows.sample(frac=1, random_state=0)
        expected = model.predict(rows)
        inputs = model.export_inputs(rows)
        if suffix == "onnx":
            session = pytest.importorskip("onnxruntime").InferenceSession(path)
            outputs = dict(
                zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True)
            )
            np.testing.assert_allclose(outputs["relation"], expected.filter(like="relation:"), atol=1e-4)
            np.testing.assert_array_equal(outputs["head:position"], expected["head"])
            tags = model.ensemble.architecture.outputs["chunk"].classes
            np.testing.assert_array_equal(np.take(tags, outputs["chunk:class"]), expected["chunk"])
        else:
            with warnings.catch_warnings(action="ignore"):
                outputs = torch.export.load(path).module()(*(torch.tensor(inputs[port]) for port in ports))
            np.testing.assert_allclose(outputs["ill"][:, 1], expected["ill:yes"], atol=1e-4)
            np.testing.assert_allclose(outputs["long"], expected["long"], atol=1e-4)
            np.testing.assert_array_equal(outputs["like:position"], expected["like"])


def test_resumed_run_is_identical(tmp_path, monkeypatch):
    monkeypatch.setattr("taskgraph.training.sparse_layer.MANY_TERMS", 0)
    body = 'layer visit <- x, said { context = whole("patient") }\ntask rose <- visit { epsilon = 1.05 }\n'
    spec = make_spec(body + 'task ill <- visit, rose { per = "patient", net = linear }', "split = holdout(0.3)")
    uninterrupted = run_spec(spec, make_visits(), tmp_path / "unbroken")
    for count in 6, 15:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_after(patch, count)
            run_spec(spec, make_visits(), tmp_path / "broken")
    assert run_spec(spec, make_visits(), tmp_path / "broken").predictions.equals(uninterrupted.predictions)
    gates = [model.gates["rose"] for model in uninterrupted.results.variants["base"].models]
    assert all(gate.steps and gate.loss <= 1.05 * gate.reference for gate in gates)


def test_ablations_and_baselines(tmp_path):
    body = 'layer visit <- x\ntask rose <- visit\ntask ill <- visit, truth(rose) { per = "patient", net = mlp(4) }'
    run = run_spec(
        make_spec(body, "split = holdout(0.4)"), make_visits(80), tmp_path / "run", ablate=True, baselines=True
    )
    accuracy = run.scores.query("metric == 'accuracy'").set_index("variant").value
    assert len(accuracy) == 4
    assert "flat" in accuracy
    assert accuracy.max() > 0.7
    assert set(run.results.variants["base"].tasks["ill"].if_known) == {"rose"}


def test_explain_unit_label(tmp_path):
    body = (
        'layer visit <- x\ntask rose <- visit\ntask ill <- visit, rose { per = "patient", net = auto(trees = false) }'
    )
    run = run_spec(
        make_spec(body, "split = holdout(0.5)", "train { members = 1, epochs = 8 }"), make_visits(200), tmp_path / "run"
    )
    columns = run.tables["importance"].query("task == 'ill' and kind == 'column'")
    assert columns.name.iloc[columns.value.argmax()] == "x_1"
    effects = run.explain(make_visits(2, seed=1)).query("task == 'ill' and kind == 'column'")
    totals = effects.groupby("id").agg({"effect": "sum", "prediction": "first", "typical_prediction": "first"})
    np.testing.assert_allclose(totals.effect, totals.prediction - totals.typical_prediction, atol=1e-5)


def test_predict_requires_unit_keys(nested):
    rows = make_visits(4, seed=1)
    with pytest.raises(taskgraph.SpecError, match='no column "patient"'):
        nested.predict(rows.drop(columns="patient"))
    with pytest.raises(taskgraph.SpecError, match='"patient" is blank'):
        nested.predict(rows.assign(patient=rows.patient.mask(rows.index == 2)))
    spaced = nested.predict(rows.reindex([0, 1, -1, *rows.index[2:]]))
    np.testing.assert_allclose(get_numeric_values(spaced.drop(-1)), get_numeric_values(nested.predict(rows)), atol=1e-5)
