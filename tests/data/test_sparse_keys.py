"""A key that is written only on its first row stops the run until it is filled down."""

import numpy as np
import pandas as pd
import pytest

import taskgraph
from taskgraph.diagnostics import SpecError
from taskgraph.features.prepare import prepare_variants

MODEL = 'input x = "x*"\ntask y <- x'


def simulate_people(count=60, max_visits=8):
    rng = np.random.default_rng(0)
    people = np.arange(count).repeat(rng.integers(1 + max_visits // 3, max_visits, count))
    features = rng.normal(size=(count, 6))[people] + rng.normal(0, 0.7, (len(people), 6))
    frame = pd.DataFrame(features).add_prefix("x").assign(y=rng.permutation(np.arange(count) % 2)[people])
    return frame, people, np.diff(people, prepend=-1) != 0


def read_groups(frame, statements=""):
    spec = taskgraph.loads(f"{statements}\n{MODEL}").spec
    (variant,), _ = prepare_variants(spec, [spec.base], frame)
    return variant.dataset.groups


@pytest.mark.parametrize("shape", [(60, 8), (200, 4), (10, 60)])
@pytest.mark.parametrize("blank", [None, "NA", '"'])
def test_sparse_key_stops(shape, blank):
    frame, people, is_first = simulate_people(*shape)
    frame["q"] = [f"p{person}" if first else blank for person, first in zip(people, is_first, strict=True)]
    with pytest.raises(SpecError, match=r'fill_down\("q"\)'):
        read_groups(frame)
    groups = read_groups(frame, 'data { group = "q" }\ncolumn q = fill_down("q")')
    assert pd.factorize(groups)[0].tolist() == people.tolist()


@pytest.mark.parametrize("blank", [None, "NA"])
def test_named_sparse_key_stops(blank):
    frame, people, is_first = simulate_people()
    frame["q"] = [f"p{person}" if first else blank for person, first in zip(people, is_first, strict=True)]
    with pytest.raises(SpecError, match="fill_down"):
        read_groups(frame, 'data { group = "q" }')


def test_baseline_measurement_is_accepted():
    frame, people, is_first = simulate_people()
    frame = frame.assign(patient=people, height=np.where(is_first & (people % 3 < 2), 150 + people % 40, np.nan))
    assert pd.factorize(read_groups(frame))[0].tolist() == people.tolist()


def test_sparse_measurement_is_accepted():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(900, 4))).add_prefix("x")
    frame["y"] = frame["x0"] > 1
    frame["days_in_care"] = pd.Series(rng.integers(1, 99, 900)).where(frame["y"])
    assert len(set(read_groups(frame))) == 900
