"""The report's summary in sentences: conclusions, caveats and notes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from taskgraph.evaluation.findings import Findings
from taskgraph.report.caveats import iter_caveats
from taskgraph.report.conclusions import iter_conclusions
from taskgraph.visualization.graph_figure import escape_control_characters


class Verdict(NamedTuple):
    """The sentences that head the report."""

    conclusions: list[str]  # the most important first
    caveats: list[str]  # limitations to resolve or disclose before publishing
    notes: list[str]  # decisions that the run made automatically


def make_verdict(findings: Findings) -> Verdict:
    """Put `findings` into sentences."""
    return Verdict(
        conclusions=_collect_sentences(iter_conclusions(findings)),
        caveats=_collect_sentences(iter_caveats(findings)),
        notes=_collect_sentences(_iter_notes(findings)),
    )


def _collect_sentences(sentences: Iterable[str]) -> list[str]:
    """Escape `sentences`, and drop those that are empty or repeated."""
    return list(dict.fromkeys(escape_control_characters(sentence) for sentence in sentences if sentence))


def _iter_notes(findings: Findings) -> Iterator[str]:
    for diagnostic in findings.results.warnings:
        if diagnostic.severity == "note":
            yield f"{diagnostic.message} ({diagnostic.hint})" if diagnostic.hint else diagnostic.message
