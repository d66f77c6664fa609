"""Snapshots of diagnostics. Each case of bad_specs.txt follows `VALID_PREFIX`, and has its expected output after `---`.

After a change of wording, run this file as a script to rewrite the snapshots, and read the diff.
"""

import re
from pathlib import Path

import pytest

from taskgraph.diagnostics import Diagnostic, Source, SpecError
from taskgraph.graph.spec import build_spec
from taskgraph.schema import from_saved_fields

SNAPSHOT_FILE = Path(__file__).with_name("bad_specs.txt")
VALID_PREFIX = 'data "t.csv"\ninput x = "x_*"\ntask y <- x\n'
CASES = {
    name: body.partition("---\n")[::2]
    for name, body in re.findall(r"(?ms)^=== (.*?)\n(.*?)(?=^=== |\Z)", SNAPSHOT_FILE.read_text(encoding="utf-8"))
}


def collect_diagnostics(text):
    try:
        return build_spec(Source("bad.tg", VALID_PREFIX + text), Path()).warnings
    except SpecError as error:
        return error.diagnostics


def format_diagnostics(text):
    return "".join(f"{diagnostic}\n" for diagnostic in collect_diagnostics(text))


@pytest.mark.parametrize("name", CASES)
def test_message_matches_snapshot(name):
    text, expected = CASES[name]
    assert format_diagnostics(text).strip() == expected.strip()
    diagnostics = collect_diagnostics(text)
    expected_severity = "warning" if name.startswith("warning") else "error"
    assert {diagnostic.severity for diagnostic in diagnostics} == {expected_severity}
    for diagnostic in diagnostics:
        assert diagnostic.span
        assert diagnostic.span.text
        assert diagnostic.hint


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("task y <- x", "duplicate"),
        ("task y { weight = 1 }\ntask y { weight = 2 }", "duplicate"),
        ("task a <- b\ntask b <- a", "feed_cycle"),
        ("train { epochs = 0 }", "invalid_option_value"),
        ("task y { net = mpl(8) }", "unknown_choice"),
        ("task z <- absent", "unknown_node"),
        ("task y { epochs = 1 }", "unknown_option"),
    ],
)
def test_independent_error_survives_syntax_error(text, code):
    diagnostics = collect_diagnostics(f"{text}\ntask other -> x")
    assert [diagnostic.code for diagnostic in diagnostics] == [code, "general"]


def test_dependent_error_is_suppressed():
    """`other` is unknown only because its statement does not parse."""
    diagnostics = collect_diagnostics("task z <- other\ntask other -> x")
    assert [diagnostic.message for diagnostic in diagnostics] == ["unexpected `->`"]


def test_code_defaults_for_older_runs():
    diagnostic = from_saved_fields(Diagnostic, title="message", span=None, hint="", severity="warning")
    assert diagnostic.code == "general"


if __name__ == "__main__":
    snapshots = (f"=== {name}\n{text}---\n{format_diagnostics(text)}" for name, (text, _) in CASES.items())
    SNAPSHOT_FILE.write_text("\n".join(snapshots), encoding="utf-8")
