"""`past` never follows a file whose times run in another order."""

import numpy as np
import pandas as pd
import pytest

import taskgraph
from taskgraph.diagnostics import SpecError
from taskgraph.features.prepare import prepare_variants

VISITS = np.tile(np.arange(5), 40)
DATES = (pd.Timestamp("2024-11-20") + pd.to_timedelta(20 * VISITS, "D")).strftime("%d.%m.%Y")
MODEL = 'input x = "x"\nlayer h <- x { context = past("patient") }\ntask y <- h\ntrain { members = 1, epochs = 1 }'


def simulate_visits(**columns):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["x", "y"])
    return frame.assign(patient=np.arange(40).repeat(5), **columns)


def read_positions(frame, options=""):
    spec = taskgraph.loads(f'data "t.csv" {{ {options} }}\n{MODEL}').spec
    (variant,), _ = prepare_variants(spec, [spec.base], frame)
    return variant.dataset.units.get_positions((), ("patient",)) - 1


@pytest.mark.parametrize("order", [np.arange(200)[::-1], np.random.default_rng(0).permutation(200)])
@pytest.mark.parametrize(("name", "times"), [("seen", DATES), ("visit", VISITS), ("timestamp", 1.7e9 + VISITS)])
def test_other_order_stops(name, times, order):
    frame = simulate_visits(**{name: times}).iloc[order].reset_index(drop=True)
    with pytest.raises(SpecError, match=f'order = "{name}"'):
        read_positions(frame)
    assert read_positions(frame, f'order = "{name}"').tolist() == VISITS[order].tolist()
    assert read_positions(frame, "order = none").tolist() == frame.groupby("patient").cumcount().tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {"seen": DATES},
        {"seen": DATES, "due": DATES[::-1]},
        {"reaction_time": np.random.default_rng(0).integers(200, 900, 200)},
        {"days_left": 5 - VISITS},
        {"month": (VISITS + 9) % 12 + 1},
    ],
)
def test_file_order_is_accepted(columns):
    assert read_positions(simulate_visits(**columns)).tolist() == VISITS.tolist()


def test_predict_checks_order():
    frame = simulate_visits(seen=DATES)
    model = taskgraph.loads(f"data {{ split = none }}\n{MODEL}").run(frame, jobs=1, quiet=True).model()
    assert len(model.predict(frame)) == 200
    with pytest.raises(SpecError, match="goes back in time"):
        model.predict(frame[::-1])
