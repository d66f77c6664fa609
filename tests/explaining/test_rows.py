from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
import pytest
import support

import taskgraph
from taskgraph.explain import shapley


@pytest.fixture(scope="module")
def explanations(planted_run, new_rows):
    return planted_run.explain(new_rows, tasks="y")


def get_effects(explanations, kind, name):
    return explanations.query("kind == @kind and name == @name").effect.to_numpy()


def test_effects_sum_to_prediction(planted_run, new_rows, explanations):
    rows = explanations.query("kind == 'column'").groupby("id", sort=False)
    total = rows.typical_prediction.first() + rows.effect.sum()
    assert total.tolist() == pytest.approx(planted_run.predict(new_rows).y.tolist(), abs=1e-4)


def test_planted_effects_are_recovered(new_rows, explanations):
    assert get_effects(explanations, "column", "strong") == pytest.approx(2 * new_rows.strong, abs=0.4)
    assert get_effects(explanations, "column", "flag") == pytest.approx(2 * new_rows.flag, abs=0.4)
    assert get_effects(explanations, "column", "colour") == pytest.approx(2 * (new_rows.colour == "red"), abs=0.4)
    assert explanations[explanations.name.str.match("noise|junk|shape|town")].effect.abs().mean() < 0.05
    typical = explanations.groupby("name").typical_value.first()
    assert typical[["colour", "shape", "flag"]].tolist() == ["green", "round", "0"]


def test_word_effect_matches_removal(planted_run, new_rows, explanations):
    rows_with_word = new_rows[new_rows.note.str.contains("Superb")]
    predictions_without = planted_run.predict(
        rows_with_word.assign(note=rows_with_word.note.str.replace(" Superb", ""))
    ).y
    actual = explanations.query("value == 'superb'")
    assert actual.id.tolist() == rows_with_word.id.tolist()
    assert (actual.effect > 1).all()
    assert (actual.prediction - actual.effect).tolist() == pytest.approx(predictions_without.tolist(), abs=1e-4)


def test_task_effects_match_given(planted_run, new_rows, explanations):
    records = explanations.query("name == 'helper'").assign(then=lambda frame: frame.prediction + frame.effect)
    for condition, rows in (
        ("kind == 'label'", new_rows),
        ("kind == 'if' and value == 'low'", new_rows.assign(helper="low")),
    ):
        assert records.query(condition).then.tolist() == pytest.approx(
            planted_run.predict(rows, given="helper").y.tolist(), abs=1e-4
        )


def test_explain_is_batch_invariant(planted_run, new_rows, explanations):
    alone = planted_run.explain(new_rows.drop(columns=["helper", "idle", "y"]).iloc[[5]].to_dict("records"), tasks="y")
    in_batch = explanations.query("id == 'r5' and kind != 'label'")
    assert alone.effect.tolist() == pytest.approx(in_batch.effect.tolist(), abs=1e-4)


def test_wide_input_is_merged(planted_run, new_rows, explanations, monkeypatch):
    monkeypatch.setattr(shapley, "MAX_FACTORS", 12)
    actual = planted_run.explain(new_rows.head(1), tasks="y")
    parts = explanations[(explanations.id == "r0") & explanations.name.str.match("strong|weak|flag|noise")]
    assert get_effects(actual, "input", "numbers") == pytest.approx(parts.effect.sum(), abs=1e-3)


def test_shapley_values_are_exact(tmp_path):
    names = ["x_0", "x_1", "x_2"]
    table = support.make_table(400).assign(v=lambda frame: 3.0 * (frame.x_0 > 0.5) * (frame.x_1 > 0.5) + frame.x_2)
    text = support.make_spec("task v <- x { net = trees(depth = 2) }", "split = none", 'input x = "x_0", "x_1", "x_2"')
    run = taskgraph.loads(text).run(table, out=tmp_path, jobs=1, quiet=True)
    row = dict.fromkeys(names, 1.2)
    actual = run.explain([row]).set_index("name")

    def predict_coalition(real_columns):
        return run.predict([actual.typical_value.astype(float).to_dict() | dict.fromkeys(real_columns, 1.2)]).v[0]

    for name in names:
        coalitions = [coalition for size in range(3) for coalition in combinations(set(names) - {name}, size)]
        exact = sum(
            (predict_coalition([*coalition, name]) - predict_coalition(coalition)) / 3 / comb(2, len(coalition))
            for coalition in coalitions
        )
        assert actual.effect[name] == pytest.approx(exact, abs=1e-3)
        assert exact > 0.5
    with pytest.raises(taskgraph.SpecError, match="measured on test rows"):
        run.importance()


def test_command_limits_printed_rows(planted_run, new_rows, tmp_path, cli):
    new_rows.assign(town="=1+1").to_csv(tmp_path / "new.csv", index=False)
    arguments = "explain", planted_run.folder, tmp_path / "new.csv"
    assert cli(*arguments)[0] == 2  # as `predict` refuses a column of unknown categories
    status, out, stderr = cli(*arguments, "--accept", "town")
    assert status == 0
    assert "Row r9: y is" in out
    assert "Row r10" not in out
    assert "first 10 of 12 rows" in stderr
    for _ in range(2):
        assert cli(*arguments, "--accept", "town", "-o", tmp_path / "out.csv")[0] == 0
    written = pd.read_csv(tmp_path / "out.csv")
    assert written.id.nunique() == 12
    assert set(written.task) == {"y", "helper", "idle"}
    assert set(written.query("name == 'town'").value) == {"'=1+1"}
    helper = written.query("task == 'helper'")
    expected = planted_run.predict(new_rows)[f"helper:{helper['class'].iloc[0]}"]
    assert np.allclose(helper.prediction, expected, atol=1e-5)
