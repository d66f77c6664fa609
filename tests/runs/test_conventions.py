"""A new file is read as the training file was, so a row's prediction does not depend on the other rows."""

import numpy as np
import pandas as pd
import pytest

import taskgraph

pytestmark = pytest.mark.filterwarnings("ignore::taskgraph.SpecWarning")

SPEC = """data "simulated.tsv" { id = "id", split = none, group = none }
column weight = extract("label", "{*} kg")
input x = "amount", "weight", "town"
task y <- x { net = linear }
train { members = 1, epochs = 2 }
"""
TOWNS = ["Уфа", "Ош", "Нижний Новгород", "Санкт-Петербург", "Екатеринбург"]
FRACTIONS = [f"{200 * index}.5" for index in range(12)]


def train_model(directory, format_number):
    rng = np.random.default_rng(0)
    amounts, weights = rng.uniform(0, 3000, (2, 100))
    amounts[0] = weights[0] = 0
    table = pd.DataFrame(
        {
            "id": range(100),
            "amount": map(format_number, amounts),
            "label": [f"{format_number(weight)} kg" for weight in weights],
            "town": rng.choice(TOWNS, 100),
            "y": (amounts + weights).round(),
        }
    )
    table.to_csv(directory / "simulated.tsv", sep="\t", index=False, encoding="cp1251")
    return taskgraph.loads(SPEC, folder=directory).run(out=directory / "run", jobs=1, quiet=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    formats = {
        "point": "{:.1f}".format,
        "comma": lambda number: f"{number:.1f}".replace(".", ","),
        "grouped": lambda number: f"{number:,.1f}".translate(str.maketrans(",.", ".,")),
    }
    return {name: train_model(tmp_path_factory.mktemp(name), function) for name, function in formats.items()}


def predict_first(model, directory, cells, column="amount"):
    """Return the prediction for the first of `cells`, which fill `column` of a file."""
    columns = {"amount": "800", "label": "800 kg", "town": TOWNS[0]}
    columns[column] = [f"{cell} kg" for cell in cells] if column == "label" else cells
    pd.DataFrame(columns).to_csv(directory / "new.tsv", sep="\t", index=False)
    return model.predict(directory / "new.tsv").y[0]


@pytest.mark.parametrize("column", ["amount", "label"])
@pytest.mark.parametrize(
    ("training", "cells", "expected"),
    [
        ("point", ["1.250"], "1.25"),
        ("point", ["1,250", "12.5"], "1250"),
        ("point", ["1,250", *(cell.replace(".", ",") for cell in FRACTIONS)], "1.25"),
        ("comma", ["1,250"], "1.25"),
        ("comma", ["1,250", "800"], "1.25"),
        ("comma", ["1.250", "12,5"], "1250"),
        ("comma", ["1.250", *FRACTIONS], "1.25"),
        ("comma", ["12.5"], "12.5"),
        ("grouped", ["1.250"], "1250"),
        ("grouped", ["1.250", "800"], "1250"),
    ],
)
def test_decimal_mark_is_saved(runs, tmp_path, column, training, cells, expected):
    model = runs[training].model()
    record = {"amount": 800, "weight": 800, "town": TOWNS[0]}
    record["amount" if column == "amount" else "weight"] = float(expected)
    assert predict_first(model, tmp_path, cells, column) == pytest.approx(model.predict([record]).y[0], abs=1e-3)


@pytest.mark.parametrize("column", ["amount", "label"])
@pytest.mark.parametrize(
    ("training", "cells"),
    [
        ("point", ["1.250", "12,5"]),
        ("point", ["1,250", "12,5"]),
        ("point", ["1,250", "800"]),
        ("comma", ["1.250", "800"]),
        ("grouped", ["1.250", "12.5"]),
        ("grouped", ["1,250", "12.5"]),
    ],
)
def test_ambiguous_number_stops(runs, tmp_path, column, training, cells):
    with pytest.raises(taskgraph.SpecError, match="can be read in two ways"):
        predict_first(runs[training].model(), tmp_path, cells, column)


@pytest.mark.parametrize(("mark", "expected"), [(".", "1,25"), (",", "1250")])
def test_setting_resolves_ambiguity(runs, tmp_path, mark, expected):
    prediction = predict_first(runs["comma"].model(settings=[f'data.decimal="{mark}"']), tmp_path, ["1.250", "800"])
    assert prediction == pytest.approx(predict_first(runs["comma"].model(), tmp_path, [expected]))


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8", "utf-16"])
@pytest.mark.parametrize("town", TOWNS[:2])
def test_encoding_is_saved(runs, tmp_path, encoding, town):
    rows = pd.DataFrame({"amount": [800], "weight": 800, "town": town})
    rows.to_csv(tmp_path / "new.csv", index=False, encoding=encoding)
    model = runs["point"].model()
    assert model.predict(tmp_path / "new.csv").y[0] == pytest.approx(model.predict(rows).y[0])


@pytest.mark.parametrize(("last_id", "expected_count"), [("f", 6), ("", 6), ("Total", 5)])
def test_sum_row_is_predicted(runs, tmp_path, last_id, expected_count):
    rows = pd.DataFrame({"id": [*"abcde", last_id], "amount": [1, 1, 2, 1, 2, 7], "weight": [1, 2, 1, 1, 1, 6]})
    rows.assign(town=TOWNS[0]).to_csv(tmp_path / "new.csv", index=False)
    assert len(runs["point"].predict(tmp_path / "new.csv")) == expected_count
