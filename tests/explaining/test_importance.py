import shutil

import numpy as np
import pandas as pd
import pytest
import support

import taskgraph
from taskgraph.explain.word_removal import TokenizedText

PLANTED = {
    "input": {"numbers", "kinds", "words", "side"},
    "task": {"helper"},
    "column": {"strong", "weak", "flag", "colour", "note", "cause"},
    "word": {"superb", "awful"},
}


@pytest.fixture(scope="module")
def importance(planted_run):
    return planted_run.importance()


def select_task(table, task="y"):
    return table[table.task == task].assign(name=lambda frame: frame.word.where(frame.kind == "word", frame.name))


@pytest.mark.parametrize("source", ["explain", "report"])
def test_planted_signals_are_detected(planted_run, importance, source):
    actual = select_task(importance if source == "explain" else planted_run.tables["importance"])
    for kind, records in actual.groupby("kind"):
        is_planted = records.name.isin(PLANTED[kind])
        assert set(records.name[records.verdict == "matters"]) == PLANTED[kind]
        assert records.value[~is_planted].abs().max() < 0.02
        assert len(records) > is_planted.sum()
    assert set(actual.kind) == set(PLANTED)
    assert actual.set_index("name").toward[["superb", "awful"]].tolist() == ["higher", "lower"]


def test_linear_importance_matches_theory(planted_run, importance):
    variance = pd.read_csv(planted_run.folder.parent / "planted.csv").y.var()
    actual = select_task(importance).query("kind == 'column'").set_index("name").value
    assert actual[["strong", "weak"]].tolist() == pytest.approx([2 * 4 / variance, 2 / variance], rel=0.25)


def test_word_subsample_is_unbiased(planted_run, tmp_path, monkeypatch):
    """The planted words are in about 270 rows each."""
    monkeypatch.setattr("taskgraph.experiment.report_importance.WORD_ROWS", 100)
    graph = taskgraph.load(planted_run.folder.parent / "spec.tg")
    serial, forked = (
        graph.run(out=tmp_path / str(job_count), jobs=job_count, quiet=True).tables["importance"]
        for job_count in (1, 2)
    )
    variance = pd.read_csv(planted_run.folder.parent / "planted.csv").y.var()
    words = select_task(serial).set_index("name").value[["superb", "awful"]]
    assert words.tolist() == pytest.approx([0.3 * 2**2 / variance] * 2, rel=0.35)
    pd.testing.assert_frame_equal(serial, forked, atol=1e-4)


def test_unreachable_factors_are_omitted(importance):
    assert set(select_task(importance, "helper").name) == {"side", "cause"}


def test_report_has_importance_section(planted_run):
    assert "y: columns" in (planted_run.folder / "report.html").read_text(encoding="utf-8")
    assert (planted_run.folder / "figures/importance-y-words.svg").exists()


def test_overfitted_noise_is_insignificant(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 61))).add_prefix("x")
    table["y"] = 3 * table.x0 + np.random.default_rng(1).normal(size=200)
    text = 'input x = "x*"\ntask y <- x { net = linear }\ntrain { members = 1, epochs = 8, optimizer = adam(0.05) }'
    run = taskgraph.loads(text, {"data.split": "folds(2)"}).run(table, out=tmp_path, jobs=1, quiet=True)
    actual = run.importance(data=table).query("name not in ['x', 'x0']")
    assert actual.value.std() > 0.001
    assert len(actual) == 60
    assert (actual.verdict != "matters").all()
    assert (actual.low * actual.high < 0).mean() > 0.85


def test_group_trait_is_detected(tmp_path):
    table = support.make_table(240).assign(person=np.arange(240) % 8)
    table = table.assign(trait=table.person % 2, v=table.x_0 + 3 * (table.person % 2))
    text = support.make_spec(
        "task v <- x { net = linear }",
        'split = folds("person"), group = "person"',
        'input x = "x_*", "trait"',
        epochs=12,
    )
    actual = taskgraph.loads(text).run(table, out=tmp_path, jobs=1, quiet=True).tables["importance"]
    assert actual.query("kind == 'column'").name.tolist()[:2] == ["trait", "x_0"]


def test_moved_table_is_verified(planted_run, importance, tmp_path, cli):
    run = shutil.copytree(planted_run.folder, tmp_path / "run")
    table = pd.read_csv(planted_run.folder.parent / "planted.csv")
    status, out, stderr = cli("explain", run, "--task", "helper")
    assert status == 0
    assert "rougher estimate" in stderr
    assert "cause" in out
    assert "strong" not in out

    table.assign(strong=-table.strong).to_csv(tmp_path / "changed.csv", index=False)
    status, _, stderr = cli("explain", run, "--data", tmp_path / "changed.csv")
    assert status == 2
    assert "changed.csv is not the table that the run was tested on" in stderr

    table.to_csv(tmp_path / "moved.csv", index=False)
    assert cli("explain", run, "--data", tmp_path / "moved.csv", "-o", tmp_path / "out.csv")[0] == 0
    assert pd.read_csv(tmp_path / "out.csv").value.tolist() == pytest.approx(importance.value.tolist())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "helpr"], "has no task `helpr`"),
        (["--variant", "flat"], "no variant `flat`"),
        (["-o", "planted.csv"], "is not recorded as an earlier output"),
        (["-o", "out.txt"], "cannot tell a format"),
        (["--accept", "weak"], "none is given"),
        (["planted.csv", "--data", "planted.csv"], "either TABLE or --data"),
        (["missing.csv"], "there is no file"),
    ],
)
def test_invalid_options_are_rejected(planted_run, cli, monkeypatch, arguments, message):
    monkeypatch.chdir(planted_run.folder.parent)
    status, _, stderr = cli("explain", "run", *arguments)
    assert status == 2
    assert message in stderr


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("Good food, GOOD wine", "good", "food, wine"),
        ("fish,chips", ",", "fish chips"),
        ("don't go, don", "don", "don't go,"),
        ("很好吃", "好", "很 吃"),
        ("wow 👍🏽", "👍🏽", "wow"),
    ],
)
def test_remove_word_keeps_boundaries(text, word, expected):
    assert TokenizedText(text).remove_word(word) == expected


def test_units_are_permuted_whole(tmp_path):
    table = support.make_table(800).assign(unit=np.arange(800) // 4)
    table["x_0"] = table["v"] = table.groupby("unit").x_0.transform("first")
    body = 'task v <- x { per = "unit", pooling = mean, net = linear }'
    text = support.make_spec(body, "split = holdout(0.5), label_proxies = keep", 'input x = "x_*"', epochs=25)
    actual = taskgraph.loads(text).run(table, out=tmp_path, jobs=1, quiet=True).tables["importance"]
    assert actual.set_index("name").value["x_0"] == pytest.approx(2, abs=0.3)  # row by row, it would be 1.25
