"""The server, and `predict` on records and standard input."""

import io
import json
import re
import signal
import socket
import subprocess
import sys
from urllib.request import urlopen

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from runs.sample import assert_same

from taskgraph.diagnostics import SpecError

JSON_VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=()))


@pytest.fixture(scope="module")
def model(trained_run):
    return trained_run.model()


@pytest.fixture(scope="module")
def client(model):
    return TestClient(model.app(max_rows=200, max_megabytes=0.1))


@pytest.fixture
def records(table):
    return json.loads(table.to_json(orient="records"))


def get_error_messages(response, status):
    assert response.status_code == status, response.text
    return "\n".join(f"{error['message']}; {error['hint']}" for error in response.json()["detail"])


def test_response_matches_predict(client, model, table, records):
    actual = pd.DataFrame(client.post("/predict", json=records).json())
    expected = model.predict(table)
    assert list(actual) == list(expected)
    assert actual.id.tolist() == table.id.tolist()
    assert_same(actual, expected)
    for row in 0, table.x_1.isna().argmax(), table.said.isna().argmax(), table.colour.isna().argmax():
        assert_same(pd.DataFrame(client.post("/predict", json=[records[row]]).json()), expected[row : row + 1])


def test_record_encodings_are_accepted(client, model, table):
    as_text = table.astype(object).fillna("").astype(str).to_dict("records")  # as from csv.DictReader
    for body in json.dumps(as_text), json.dumps(table.to_dict("records")), "\ufeff" + table.to_json(orient="records"):
        assert_same(pd.DataFrame(client.post("/predict", content=body).json()), model.predict(table))
    assert client.post("/predict", json=[]).json() == []
    unnamed = json.loads(table.drop(columns="id")[:2].to_json(orient="records"))
    assert [record["id"] for record in client.post("/predict", json=unnamed).json()] == [1, 2]


def test_given_label_is_used(model, table, records):
    actual = TestClient(model.app(given="size")).post("/predict", json=records).json()
    assert_same(pd.DataFrame(actual), model.predict(table, given="size"))
    with pytest.raises(SpecError, match="no task `sise`"):
        model.app(given="sise")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_1": "tall"}, "\"x_1\" in record 2 must be a number, and is 'tall'"),
        ({"x_1": [1]}, '"x_1" in record 2 must be a number'),
        ({"colour": {"a": 1}}, '"colour" in record 2 must be text or a number'),
        ({"said": ["a"]}, '"said" in record 2 must be text'),
    ],
)
def test_invalid_value_is_named(client, records, change, message):
    assert message in get_error_messages(client.post("/predict", json=[records[0], records[1] | change]), 422)


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.sampled_from(["id", "x_1", "colour", "code", "said"]), JSON_VALUES), max_size=4))
def test_arbitrary_values_never_crash(client, changes):
    valid_record = {"x_1": 0, "x_2": 1000, "x_3": 0, "colour": "red", "code": 1, "said": "bab"}
    response = client.post("/predict", content=json.dumps([valid_record | change for change in changes]))
    assert response.status_code in (200, 400, 422)
    if response.status_code == 200:
        assert [0 <= record["liked:yes"] <= 1 for record in response.json()] == [True] * len(changes)


def test_missing_column_is_named(client, records):
    records[2]["Color"] = records[2].pop("colour")
    assert 'record 3 has no "colour"; it has "Color"' in get_error_messages(client.post("/predict", json=records), 422)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "is not JSON"),
        (b'[{"x_1": 1,}]', 400, "line 1 column 12"),
        (b'["\xff"]', 400, "is not JSON"),
        (b"[" * 50_000, 400, "recursion limit"),
        (b'{"x_1": 1}', 422, "is not a list"),
        (b'"simulated.csv"', 422, "is not a list"),
        (b"[[1, 2]]", 422, "record 1 is not an object"),
        (b" " * 100_001, 413, "limit of 0.1 MB"),
    ],
    ids=range(8),
)
def test_invalid_body_is_rejected(client, body, status, message):
    assert message in get_error_messages(client.post("/predict", content=body), status)


def test_record_limit_is_enforced(client, records):
    assert client.post("/predict", json=(records * 2)[:200]).status_code == 200
    assert "limit of 200 records" in get_error_messages(client.post("/predict", json=(records * 2)[:201]), 413)


def test_drift_warns_then_fails(client, model, records):
    drifted_records = [record | {"colour": "mauve ☃"} for record in records[:20]]
    assert "Taskgraph-Warnings" not in client.post("/predict", json=records[:2]).headers
    (warning,) = json.loads(client.post("/predict", json=drifted_records[:2]).headers["Taskgraph-Warnings"])
    assert '2 of 2 in "colour"' in warning
    assert '--accept "colour"' in get_error_messages(client.post("/predict", json=drifted_records), 422)
    assert TestClient(model.app(accept="colour")).post("/predict", json=drifted_records).status_code == 200


def test_openapi_is_accurate_offline(client):
    route = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    request, response = (
        part["content"]["application/json"] for part in (route["requestBody"], route["responses"]["200"])
    )
    record = request["schema"]["items"]
    assert sorted(record["required"]) == ["code", "colour", "said", "x_1", "x_2", "x_3"]
    assert record["properties"]["x_2"]["type"] == ["number", "null"]
    assert request["schema"]["maxItems"] == 200
    assert client.post("/predict", json=request["example"]).json() == response["example"]
    assert list(response["schema"]["items"]["properties"]) == list(response["example"][0])
    links = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert len(links) >= 2
    assert all(link.startswith("/") and client.get(link).status_code == 200 for link in links)


def test_command_serves_on_loopback(trained_run, records):
    command = [sys.executable, "-m", "taskgraph", "serve", trained_run.folder, "--port", "0", "--variant", "flat"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+/predict", server.stderr.readline())[0]
            with urlopen(address, json.dumps(records[:3]).encode()) as response:
                assert [record["id"] for record in json.load(response)] == ["0000", "0001", "0002"]
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.stderr.read()


def test_busy_port_is_reported(trained_run, cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        status, _, stderr = cli("serve", trained_run.folder, "--port", listener.getsockname()[1])
    assert status == 1
    assert "in use" in stderr


def test_predict_takes_records(model, table, records):
    assert_same(model.predict(records), model.predict(table))
    assert model.predict([records[0] | {"id": 2**60 + 1}, records[1] | {"id": None}]).id[0] == str(2**60 + 1)
    with pytest.raises(TypeError, match="list of dictionaries"):
        model.predict(records[0])


@pytest.mark.parametrize("form", ["csv", "json", "lines", "parquet"])
def test_predict_takes_standard_input(trained_run, model, table, cli, monkeypatch, form):
    text = table.to_csv(index=False) if form == "csv" else table.to_json(orient="records", lines=form == "lines")
    content = table.to_parquet() if form == "parquet" else text.encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    status, out, stderr = cli("predict", trained_run.folder, "-")
    assert status == 0, stderr
    assert_same(pd.read_csv(io.StringIO(out)), model.predict(table))


def test_stdin_error_names_line(trained_run, table, cli, monkeypatch):
    content = table.assign(x_2=["tall", *table.x_2[1:]]).to_csv(index=False).encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    status, _, stderr = cli("predict", trained_run.folder, "-")
    assert status == 2
    assert "line 2 of standard input" in stderr
