import pytest

from taskgraph.diagnostics import SpecError
from taskgraph.features.sources import column_blocks

REVIEWS = [f"the film was worth about {count} stars" for count in range(30)]


def test_types_are_inferred(build_blocks):
    numbers, categories = build_blocks(
        '"*", category("zip")', n=[1, "NA", 3], c=["red", " Red", None], zip=["01", "02", "01"]
    )
    assert numbers.names == ["n"]
    assert categories.names == ["c=", "c=red", "zip=", "zip=01", "zip=02"]
    assert categories.values.tolist() == [[1, 1], [1, 2], [0, 1]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (REVIEWS, r'(?s)holds free text.*line 2 of t.csv.*write text\("c"\)'),
        (["2024-01-31", "2024-02-01"], "holds dates"),
        (["31/01/2024 10:30", "1/2/2024 9:00"], "holds dates"),
        (["31 Jan 2024", "Feb 1, 2024"], "holds dates"),
        ([f"{percent}%" for percent in range(30)], "amounts with a unit"),
        ([1.5, 2, "two", 4], '"two" is not a number: line 4 of t.csv, column "c"'),
    ],
)
def test_ambiguous_column_requires_category(build_blocks, cells, message):
    with pytest.raises(SpecError, match=message):
        build_blocks('"c"', c=cells)
    assert len(build_blocks('category("c")', c=cells)[0].names) == len(cells) + 1


@pytest.mark.parametrize(
    "cells",
    [
        [f"Town of {chr(65 + index % 26)}{index // 26} Falls" for index in range(400)] * 3,
        ["Some college but no degree of any kind", "High trainer graduate or the equivalent"] * 4,
        ["18-24", "25-34", "65+"] * 4,
    ],
)
def test_ordinary_categories_pass(build_blocks, cells):
    assert len(build_blocks('"c"', c=cells)[0].names) == len(set(cells)) + 1
    assert not build_blocks.warnings


def test_wildcard_skips_declared_text(build_blocks):
    terms, numbers = build_blocks('"*", tfidf("t")', t=REVIEWS, n=range(30))
    assert "film" in terms.names
    assert numbers.names == ["n"]


def test_category_limit_is_enforced(build_blocks, monkeypatch):
    monkeypatch.setattr(column_blocks, "MAX_CATEGORIES", 20)
    with pytest.raises(SpecError, match="30 categories; the limit is 20"):
        build_blocks('category("c")', c=range(30))
