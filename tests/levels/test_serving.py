import json

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from levels.nested import get_numeric_values, make_sentences, make_visits

pytestmark = pytest.mark.filterwarnings("ignore::taskgraph.SpecWarning")


@pytest.mark.parametrize(("name", "key"), [("nested", "patient"), ("parser", "sentence")])
def test_request_holds_whole_units(name, key, request):
    model = request.getfixturevalue(name).model()
    rows = (make_visits(12, seed=1) if name == "nested" else make_sentences(20)).sample(frac=1, random_state=0)
    client = TestClient(model.app())
    records = json.loads(rows.to_json(orient="records"))
    predictions = pd.DataFrame(client.post("/predict", json=records).json())
    expected = model.predict(rows)
    assert list(predictions) == list(expected)
    np.testing.assert_allclose(
        get_numeric_values(predictions.drop(columns="id")), get_numeric_values(expected.drop(columns="id")), atol=1e-5
    )
    response = client.post("/predict", json=[*records, records[0] | {key: None}])
    assert response.status_code == 422
    assert f"record {len(records) + 1} of the request" in response.text
