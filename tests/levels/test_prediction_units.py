"""New rows form units as the training rows did, whatever is sent with them."""

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import taskgraph

SPEC = """data { where = equals("role", "s"), order = "date", split = holdout(0.3) }
input x = "x"
task total <- x { per = "call", net = auto(width = 4) }
task turn <- x { context = past("call"), net = auto(width = 4) }
train { goal = total, members = 1, epochs = 2 }
"""
CALL_COUNT = 24


def simulate_calls():
    """Return calls of five rows. Those of role `S` are left out; they have ties and blanks in `date`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "call": np.repeat([f"call{index}" for index in range(CALL_COUNT)], 5),
            "role": np.tile(["S", "s", "S", "s", "S"], CALL_COUNT),
            "date": np.tile(["25/01/2024", "02/01/2024", "25/01/2024", "01/02/2024", None], CALL_COUNT),
            "x": rng.normal(size=5 * CALL_COUNT),
        }
    )
    return table.assign(total=table.groupby("call").x.transform("mean"), turn=rng.normal(size=len(table)))


@pytest.fixture(scope="module")
def calls():
    return simulate_calls()


@pytest.fixture(scope="module")
def run(calls, tmp_path_factory):
    return taskgraph.loads(SPEC).run(calls, out=tmp_path_factory.mktemp("run"), jobs=1, quiet=True)


def assert_matches_report(predictions, run):
    """Compare `predictions`, which are indexed like the training table, with those of the run's test rows."""
    expected = run.predictions.set_index(run.predictions.id.astype(int) - 1)
    expected = expected[expected.index.isin(predictions.index)]
    assert len(expected)
    for task in "total", "turn":
        np.testing.assert_allclose(predictions[task][expected.index], expected[task], atol=1e-5)


def test_excluded_rows_change_nothing(run, calls):
    predictions = run.predict(calls)
    assert_matches_report(predictions, run)
    assert (predictions.total.groupby(calls.call).nunique() == 1).all()


def test_day_order_is_saved(run, calls):
    assert_matches_report(run.predict(calls[calls.role == "s"]), run)


def test_other_day_order_stops(run, calls):
    rows = calls[calls.role == "s"][:3].assign(date=["02/01/2024", "01/02/2024", "01/25/2024"])
    with pytest.raises(taskgraph.SpecError, match="day or the month first"):
        run.predict(rows)


def test_server_applies_where(run, calls):
    client = TestClient(run.model().app())
    response = client.post("/predict", content=calls.to_json(orient="records"))
    assert_matches_report(pd.DataFrame(response.json()), run)
    assert client.post("/predict", content=calls.drop(columns="role").to_json(orient="records")).status_code == 422


def test_missing_where_column_stops(run, calls):
    with pytest.raises(taskgraph.SpecError, match='no column "role"'):
        run.predict(calls.drop(columns="role"))


def test_excluded_unit_is_pooled(run, calls):
    rows = calls[calls.role == "s"]
    np.testing.assert_allclose(run.predict(rows.assign(role="other")).total, run.predict(rows).total, atol=1e-5)


def test_key_case_separates_units(run, calls):
    rows = calls[:10]
    predictions = run.predict(rows.assign(call=["ab"] * 5 + ["AB"] * 5))
    np.testing.assert_allclose(predictions.total, run.predict(rows).total, atol=1e-5)


def test_merged_keys_stay_merged(calls, tmp_path):
    table = calls.assign(call=calls.call.mask(calls.index % 5 == 3, calls.call.str.upper()))
    run = taskgraph.loads(SPEC).run(table, out=tmp_path, jobs=1, quiet=True)
    assert_matches_report(run.predict(table), run)


def test_explain_matches_predict(run, calls):
    lines = run.explain(calls[:10], tasks="total")
    assert set(lines.id) == {2, 4, 7, 9}
    np.testing.assert_allclose(lines.prediction, run.predict(calls[:10]).total[lines.id - 1], atol=1e-5)


def test_importance_reads_training_table(run, calls):
    assert len(run.importance(data=calls, tasks="total"))
