"""A run's report, in each of its forms."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, count
from os import PathLike
from pathlib import Path

import pandas as pd
from rich.console import RenderableType

from taskgraph.diagnostics import format_list, make_error
from taskgraph.evaluation.findings import Findings
from taskgraph.report import metrics_json
from taskgraph.report.html_page import Page
from taskgraph.report.result_tables import build_tables
from taskgraph.report.terminal_report import render_report
from taskgraph.report.verdict import make_verdict
from taskgraph.storage.overwriting import OutputFiles
from taskgraph.storage.results import Results
from taskgraph.storage.run_record import RECORD_FILE, SPEC_FILE
from taskgraph.visualization.score_annotations import METRICS_FILE

HTML_FILE = "report.html"
MAX_STEM_LENGTH = 60  # characters of up to four bytes, so that a figure's file name stays within 255 bytes


def build_report(results: Results) -> Report:
    """Evaluate `results`, and return their report."""
    return Report(Findings(results))


class Report:
    """The tables, charts and sentences of a run. `conclusions`, `caveats` and `notes` are lists of sentences."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._tables = build_tables(findings)
        self._verdict = make_verdict(findings)
        self.conclusions = self._verdict.conclusions
        self.caveats = self._verdict.caveats
        self.notes = self._verdict.notes

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The unrounded tables, by name."""
        return {name: pd.DataFrame(table.records) for name, table in self._tables.items()}

    def terminal(self, tables: Sequence[str] = ()) -> RenderableType:
        """Render the named `tables`, by default the main one, followed by the verdict."""
        for name in tables:
            if name not in self._tables:
                available = format_list(self._tables, len(self._tables))
                raise make_error(f"the report has no table `{name}`", hint=f"it has {available}")
        return render_report(self._tables, self._verdict, tables)

    def html(self) -> str:
        """Return the content of report.html."""
        return self._page.render(self._verdict)

    def write(self, folder: str | PathLike[str], pdf: bool = False) -> None:
        """Write the report into `folder`, replacing only unmodified files of this run's earlier report.

        With `pdf`, every figure is also written as a PDF file, even a collapsed one.
        """
        directory = Path(folder)
        results = self._findings.results
        is_run_directory = (directory / RECORD_FILE).is_file() and (directory / SPEC_FILE).is_file()
        if is_run_directory and not (results.directory.exists() and directory.samefile(results.directory)):
            title = f"the report would replace that of another run, in {directory}"
            raise make_error(title, hint="choose another directory")
        files = dict(self._iter_files(pdf))
        output_files = OutputFiles([directory / name for name in files], "report", _compute_run_ids(results))
        contents = [content.encode() if isinstance(content, str) else content for content in files.values()]
        predates_manifests = is_run_directory and not output_files.manifest_path.exists()
        output_files.write(contents, check=not predates_manifests)

    @cached_property
    def _page(self) -> Page:
        return Page(self._findings, self._tables)

    def _iter_files(self, pdf: bool) -> Iterator[tuple[str, str | bytes]]:
        """Yield the relative path and the content of each file. `pdf` is as in `write`."""
        yield METRICS_FILE, metrics_json.to_json(self._findings, self._verdict, self._tables)
        for name, table in self._tables.items():
            yield f"tables/{name}.csv", table.to_csv()
            yield f"tables/{name}.md", "\n".join(text.to_markdown() for text in table.texts)
            yield f"tables/{name}.tex", "\n".join(text.to_latex() for text in table.texts)
        yield HTML_FILE, self.html()
        used_stems: set[str] = set()  # in lower case, since some file systems ignore case
        for picture in self._page.list_pictures(include_collapsed=pdf):
            stem = _choose_file_stem(picture.name, used_stems)
            used_stems.add(stem.lower())
            yield f"figures/{stem}.svg", picture.chart.svg
            if pdf:
                yield f"figures/{stem}.pdf", picture.chart.render_pdf()


def _choose_file_stem(name: str, used_stems: set[str]) -> str:
    """Convert `name` to a safe file stem, numbered if its lower case is in `used_stems`."""
    stem = re.sub(r"\W+", "-", name).strip("-")[:MAX_STEM_LENGTH]
    candidates = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate.lower() not in used_stems)


def _compute_run_ids(results: Results) -> list[str]:
    """Return two digests that identify the run: one of its directory, and one of its spec, settings and data.

    The first still matches after a run is trained again into the same directory, and the second after it is moved.
    """
    settings = [setting for setting in results.spec.overrides if not setting.lstrip().startswith("names.")]
    data_digests = {name: variant.digest for name, variant in results.variants.items()}
    identities = [str(results.directory.resolve()), (results.spec.source.text, settings, data_digests)]
    return [hashlib.sha256(ascii(identity).encode()).hexdigest() for identity in identities]
