"""The positive class of a binary label, and classes made from averaged ratings."""

import numpy as np
import pandas as pd
import pytest
from support import Study, make_spec, make_table

from taskgraph.diagnostics import SpecError


@pytest.mark.parametrize(
    ("common", "rare", "expected"),
    [
        (1, 0, "1"),
        ("1.0", "0.0", "1.0"),
        (1, -1, "1"),
        ("Yes", "No", "Yes"),
        ("TRUE", "FALSE", "TRUE"),
        ("toxic", "non-toxic", "toxic"),
        ("no", "yes", "yes"),
        ("M", "F", "F"),
        ("healthy", "ill", "ill"),
    ],
)
def test_default_positive_class(common, rare, expected):
    data = Study(make_spec("task y <- x"), make_table().assign(y=[common, common, rare] * 50), replica_indices=[0]).data
    assert data.labels["y"].classes[data.get_scoring("y").positive] == expected


def compile_ratings(ratings, data, options=""):
    frame = pd.DataFrame({"item": np.arange(len(ratings)) // 2, "y": ratings})
    text = make_spec(f"task y <- x {{ loss = ordinal{options} }}", data, 'input x = "x"')
    return Study(text, frame.assign(x=np.sin(frame["item"])), replica_indices=[0]).labels["y"].classes


def test_averaged_ratings_refused():
    ratings = np.random.default_rng(0).integers(1, 4, 120)
    cuts = "classes = 1 < 1.5 <= 2 < 2.5 <= 3"
    pooled = 'id = "item", pool = mean, group = none'
    with pytest.raises(SpecError, match=cuts):
        compile_ratings(ratings, pooled)
    with pytest.raises(SpecError, match=r"such as 1\.3333"):
        compile_ratings(ratings.reshape(-1, 3).mean(1), "group = none")
    assert compile_ratings(ratings, pooled, f", {cuts}") == ("1", "2", "3")


def test_half_stars_accepted():
    assert compile_ratings([0.5, 1.5, 2.5] * 40, "group = none") == ("0.5", "1.5", "2.5")
