"""Thresholds, intervals, weights and display names, from a run to its predictions, exports and figures."""

import json
from unittest.mock import patch

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from reporting.builders import make_results, make_task, make_variant, parse_spec, simulate_probabilities
from sklearn import metrics
from support import Study, make_spec, make_table

import taskgraph
from taskgraph.diagnostics import SpecError
from taskgraph.report.report import build_report
from taskgraph.training.early_stopping import EarlyStopping

FRAME = make_table(900).assign(u=1 + np.arange(900) % 3)
BODY = """
task v <- x { interval = 0.8 }
task c <- x, z { positive = "1th", threshold = 0.2 }
task b <- x, z, v { positive = "no", threshold = sensitivity(0.9) }
defaults task { net = linear }
names { b = "Death & <recovery>", x = "Blood tests", base = "Our model" }
"""
DATA_OPTIONS = 'group = "g", split = folds("part"), weights = "u", by = "a"'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    graph = taskgraph.loads(make_spec(BODY, DATA_OPTIONS, members=3, epochs=5))
    output_directory = tmp_path_factory.mktemp("study") / "run"
    return taskgraph.open_run(graph.run(FRAME, out=output_directory, jobs=1, quiet=True).folder)


def test_predictions_reach_requested_levels(run):
    predictions = pd.read_csv(run.folder / "predictions.csv").query("variant == 'base'")
    scores = run.tables["tasks"].set_index(["variant", "task", "metric"]).value
    sensitivity = metrics.recall_score(FRAME.b, predictions.b, pos_label="no", sample_weight=FRAME.u)
    assert sensitivity == pytest.approx(scores["base", "b", "sensitivity"])
    assert sensitivity == pytest.approx(0.9, abs=0.04)
    coverage = np.average(FRAME.v.between(predictions["v:low"], predictions["v:high"]), weights=FRAME.u)
    assert coverage == pytest.approx(scores["base", "v", "coverage"])
    assert coverage == pytest.approx(0.8, abs=0.04)
    best_negative = np.where(predictions["c:0th"] > predictions["c:2th"], "0th", "2th")
    assert predictions.c.tolist() == np.where(predictions["c:1th"] >= 0.2, "1th", best_negative).tolist()


@pytest.mark.filterwarnings("ignore::taskgraph.api.saved_run.SpecWarning")
def test_baselines_fit_separate_thresholds(tmp_path):
    """The test rows are copies of the validation rows, so the sensitivity is known."""
    body = "task b <- x, z { net = linear, threshold = sensitivity(0.9) }"
    graph = taskgraph.loads(make_spec(body, 'group = none, split = holdout("side")'))
    held_out = FRAME[300:600]
    frame = pd.concat([FRAME[:300].assign(side="train"), held_out.assign(side="valid"), held_out.assign(side="test")])
    run = graph.run(frame, out=tmp_path, jobs=1, quiet=True, baselines=True)
    assert run.tables["thresholds"].threshold.nunique() == 3
    positive_count = (held_out.b == run.tables["thresholds"].positive[0]).sum()
    expected = np.ceil(0.9 * (positive_count + 1)) / positive_count
    assert run.scores.query("metric == 'sensitivity'").value.tolist() == pytest.approx([expected] * 3)


def test_saved_fold_reproduces_decisions(run):
    expected = run.predictions.query("variant == 'base' and fold == '0'")
    actual = run.model(fold=0).predict(FRAME.loc[expected.index].drop(columns=["u", "b", "c", "v"]))
    pd.testing.assert_frame_equal(actual.drop(columns="id"), expected[actual.columns[1:]], atol=1e-5, check_dtype=False)


def test_export_reproduces_decisions(run, tmp_path):
    model = run.model(fold=0)
    model_path, metadata_path = model.export(tmp_path / "model.onnx")
    ports = {port["name"]: port for port in json.loads(metadata_path.read_text())["outputs"]}
    arrays = onnxruntime.InferenceSession(model_path).run(list(ports), model.export_inputs(FRAME, strings=True))
    outputs = dict(zip(ports, arrays, strict=True))
    expected = model.predict(FRAME)
    np.testing.assert_allclose([outputs["v:low"], outputs["v:high"]], expected[["v:low", "v:high"]].T, atol=1e-4)
    for task in "bc":
        predicted_classes = np.take(ports[f"{task}:class"]["classes"], outputs[f"{task}:class"])
        assert predicted_classes.tolist() == expected[task].tolist()


def test_calibration_ignores_test_labels(tmp_path):
    is_training = FRAME.part > 0
    changed_frame = FRAME.assign(b=FRAME.b.where(is_training, "no"), v=FRAME.v.where(is_training, FRAME.v + 2))
    graph = taskgraph.loads(make_spec(BODY, DATA_OPTIONS, members=2, epochs=1))
    original = graph.run(FRAME, out=tmp_path / "original", jobs=1, quiet=True).model(fold=0).ensemble
    changed = graph.run(changed_frame, out=tmp_path / "changed", jobs=1, quiet=True).model(fold=0).ensemble
    assert original.get_decision_rule("b").threshold == pytest.approx(changed.get_decision_rule("b").threshold)
    assert original.get_decision_rule("v").interval == pytest.approx(changed.get_decision_rule("v").interval)


def test_untested_run_reports_thresholds(tmp_path):
    run = taskgraph.loads(make_spec(BODY, "split = none", epochs=1)).run(FRAME[:200], out=tmp_path, jobs=1, quiet=True)
    expected = {"b": run.model().ensemble.get_decision_rule("b").threshold[0], "c": 0.2}
    assert run.tables["thresholds"].set_index("task").threshold.to_dict() == pytest.approx(expected)


def test_best_uses_decision_rule():
    """The early-stopping metric uses the positive class, the threshold and the row weights."""
    body = 'task b <- x, z { net = linear, positive = "no", threshold = 0.3, balance = weights }'
    spec = make_spec(body, DATA_OPTIONS, epochs=6, optimizer="adam(0.5)", best="positive_f1")
    study = Study(spec, FRAME[:240], replica_indices=[0])
    observed_scores = []
    update = EarlyStopping.update

    def record_score(self, *args):
        observed_scores.append(-args[1].item())
        return update(self, *args)

    with patch.object(EarlyStopping, "update", record_score):
        study.train()
    (replica,) = study.replicas
    frame = FRAME.iloc[replica.validation]
    probabilities = study.variant.predict_validation_rows([replica], study.trainer)[0]["b"][:, 0, 0]
    expected = metrics.f1_score(frame.b == "no", probabilities >= 0.3, sample_weight=frame.u)
    assert max(observed_scores) == pytest.approx(expected)


def test_terminal_prints_requested_tables(run, cli):
    _, stdout, _ = cli("report", run.folder)
    assert stdout.count("\n─") == 1
    assert "Our model" in stdout
    assert "Death & <recovery>" in stdout
    assert "false-negative" in cli("report", run.folder, "--table", "gaps")[1]
    status, _, stderr = cli("report", run.folder, "--table", "nothing")
    assert status == 2
    assert "thresholds" in stderr


def test_every_figure_has_pdf(tmp_path):
    spec = parse_spec("task y <- x\nvariant other { train { epochs = 1 } }")
    targets = np.arange(100) % 2
    tasks = {"y": make_task(targets, simulate_probabilities(targets, 1), "ab")}
    variants = (make_variant(plan, tasks) for plan in spec.plans.values())
    build_report(make_results(spec, *variants)).write(tmp_path, pdf=True)
    pdfs = [path.read_bytes() for path in tmp_path.glob("figures/*.pdf")]
    assert len(set(pdfs)) > 8
    assert len(pdfs) == (tmp_path / "report.html").read_text("utf-8").count("<figure>")
    for pdf in pdfs:
        assert pdf.startswith(b"%PDF")
        assert b"/Type3" not in pdf


def test_display_names_spare_records(run, cli, tmp_path):
    assert cli("report", run.folder, "-o", tmp_path, "--set", "names.c=Grade (1, 2 or 3)")[0] == 0
    assert "Grade (1, 2 or 3)" in (tmp_path / "figures" / "roc-base-c.svg").read_text("utf-8")
    assert r"Death \& \textless{}recovery" in (tmp_path / "tables" / "scores.tex").read_text("utf-8")
    assert "±" not in (tmp_path / "tables" / "classes.md").read_text("utf-8")
    assert set(pd.read_csv(tmp_path / "tables" / "scores.csv").goal) == {"b", "c", "(mean)"}


def test_report_preserves_user_files(run, cli, tmp_path):
    user_file = tmp_path / "report.html"
    user_file.write_text("my paper")
    assert cli("report", run.folder, "-o", tmp_path)[0] == 2
    assert list(tmp_path.iterdir()) == [user_file]
    assert user_file.read_text() == "my paper"


@pytest.mark.parametrize("suffix", [".svg", ".dot", ".mmd"])
def test_plain_drawing_omits_settings(run, cli, tmp_path, suffix):
    path = tmp_path / f"graph{suffix}"
    for flags, has_settings in (["--plain"], False), ([], True):
        assert cli("viz", run.folder, "-o", path, *flags)[0] == 0
        text = path.read_text("utf-8")
        assert "Blood tests" in text
        assert "<recovery>" not in text
        assert ("linear" in text) == has_settings
        assert ("prediction" in text) == has_settings


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("task v <- x { threshold = 0.2 }", "`threshold` needs classes"),
        ("task b <- x { interval = 0.9 }", "`interval` needs a value"),
        ("task c <- x { threshold = f1 }", "which of the 3 classes"),
        ('task b <- x { positive = "maybe" }', 'no class "maybe"'),
        ("task b <- x { threshold = 20 }", "between 0 and 1"),
        ("task b <- x { threshold = sensitivity(90) }", "less than 1"),
        ("task b <- x { threshold = choose(0.2, 0.3) }", "choose"),
        ("task c <- x\nstage all = c { best = sensitivity }", "give the task `positive`"),
        ("task b <- x\nnames { b = Death }", "not a display name"),
    ],
)
def test_invalid_options_are_explained(body, message):
    with pytest.raises(SpecError, match=message):
        Study(make_spec(body), FRAME[:60])
