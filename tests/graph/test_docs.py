"""The generated reference and the specs on the language page."""

import re
import runpy
from pathlib import Path

import pytest

from taskgraph.diagnostics import Source
from taskgraph.graph.spec import build_spec
from taskgraph.syntax.formatter import format_spec

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
LANGUAGE_PAGE = (DOCS_DIRECTORY / "reference/language.md").read_text(encoding="utf-8")


def test_reference_is_current():
    expected = runpy.run_path(str(DOCS_DIRECTORY / "make_reference.py"))["render_reference"]()
    assert (DOCS_DIRECTORY / "reference.md").read_text(encoding="utf-8") == expected, (
        "run python docs/make_reference.py"
    )


@pytest.mark.parametrize("text", re.findall(r"(?s)```tg\n(.*?)```", LANGUAGE_PAGE))
def test_language_examples_are_valid(text):
    source = Source("language.md", text)
    assert not build_spec(source, DOCS_DIRECTORY).warnings
    assert format_spec(source) == text
