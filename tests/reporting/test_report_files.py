"""Whole runs, on a table whose names are markup in HTML, a spreadsheet or LaTeX."""

import csv
import html
import json
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from sklearn import metrics

from taskgraph.api.specs import load_spec
from taskgraph.experiment.experiment import Experiment
from taskgraph.features.prepare import prepare_variants
from taskgraph.graph.ablations import add_ablations
from taskgraph.report.report import build_report

MARKUP_NAMES = ["<script>", "a_b & 5%", "=1+1", "[x](y) | *z*"]
SPEC = """# </pre><script>document.title = "ran"</script>
data "table.csv" { group = "who", split = folds(3), by = "<script>" }
input x = "x_*", "a_b & 5%"
task a <- x { label = "=1+1", epsilon = 1.1 }
task v <- x
task y <- x, a, v
defaults task { net = linear }
train { members = 1, epochs = 3, seeds = 2, optimizer = adam(0.1) }
variant eps { task a { epsilon = sweep(1, inf) } }
variant deploy { data { split = none } }
"""
# Collects the text that overflows its chart, the page's overflow, and any element that runs or fetches something.
PROBE_PAGE = """<iframe src="report.html" width="%d" height="900" onload="
  const page = this.contentDocument;
  page.querySelectorAll('details').forEach(element => element.open = true);
  const outside = [...page.querySelectorAll('svg text')].filter(text => {
    const bounds = text.getBoundingClientRect();
    const frame = text.ownerSVGElement.getBoundingClientRect();
    return bounds.left < frame.left - 1 || bounds.right > frame.right + 1 || bounds.bottom > frame.bottom + 1});
  document.body.textContent = JSON.stringify({
    outside: outside.map(text => text.textContent),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    active: page.querySelectorAll('script, [src], link, [href]:not([href^=\\'#\\'])').length,
    sections: [...page.querySelectorAll('section')].map(element => element.id),
    cells: [...page.querySelectorAll('#subgroups td')].map(element => element.textContent),
    labels: [...page.querySelectorAll('#confusion text')].map(element => element.textContent),
    spec: page.querySelector('#spec').textContent})"></iframe>"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 240))
    pd.DataFrame(
        {"x_0": x[0], "x_1": x[1], "a_b & 5%": x[2], "who": np.arange(240) // 3, "v": 100 * (x[1] + x[3])}
        | {"=1+1": np.where(x[0] > 0, "yes", "no"), "y": np.take(MARKUP_NAMES, np.digitize(x[0] + x[3], [-1, 0, 1]))}
        | {"<script>": rng.choice(MARKUP_NAMES, 240)}
    ).to_csv(directory / "table.csv", index=False)
    (directory / "spec.tg").write_text(SPEC)
    spec = add_ablations(load_spec(directory / "spec.tg"))
    results = Experiment(spec, *prepare_variants(spec, spec.select())).run(directory / "run", jobs=1)
    build_report(results).write(results.directory)
    return results


def test_scores_match_predictions_csv(results):
    targets = pd.read_csv(results.directory.parent / "table.csv").y
    predictions = pd.read_csv(results.directory / "predictions.csv").query("variant == 'flat'")
    predictions["y"] = predictions.y.str.removeprefix("'")  # the prefix that escapes a formula
    expected = np.mean([metrics.f1_score(targets, rows.y, average="macro") for _, rows in predictions.groupby("seed")])
    scores = json.loads((results.directory / "metrics.json").read_text())["tables"]["scores"]
    actual = [record["value"] for record in scores if (record["variant"], record["metric"]) == ("flat", "f1")]
    assert actual == pytest.approx([expected])


def test_untested_variant_reports_validation(results):
    report = build_report(results)
    assert report.tables["validation"].variant.tolist() == ["deploy"]
    assert "deploy" not in set(report.tables["scores"].variant)


def test_write_is_reproducible(results, tmp_path):
    def write_and_read_files():
        build_report(results).write(tmp_path)
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    first_files = write_and_read_files()
    (tmp_path / "report.html").unlink()
    assert write_and_read_files() == first_files


def test_tables_escape_names(results):
    def read_table(suffix):
        return (results.directory / "tables" / f"subgroups.{suffix}").read_text("utf-8")

    categories = {row["level"] for row in csv.DictReader(read_table("csv").splitlines())}
    assert categories == {*MARKUP_NAMES, "'=1+1"} - {"=1+1"}
    rendered = MarkdownIt().enable("table").render(read_table("md"))
    assert all(f">{html.escape(name)}</td>" in rendered for name in MARKUP_NAMES)
    assert r"a\_b \& 5\%" in read_table("tex")
    assert r"\textless{}script\textgreater{}" in read_table("tex")
    latex_rows = [line for line in read_table("tex").splitlines() if line.endswith(r"\\")]
    assert {len(re.findall(r"(?<!\\)&", row)) for row in latex_rows} == {6}


def test_figures_escape_names(results):
    paths = results.directory.glob("figures/*")
    texts = {path.stem: set(ElementTree.parse(path).getroot().itertext()) for path in paths}
    assert set(MARKUP_NAMES) <= texts["confusion-base-y"]
    assert 'label "=1+1"' in texts["graph-base"]
    assert "tested on <script>" in texts["sweep-eps-by-script-f1"]
    assert "trade-off-eps-a" in texts


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
@pytest.mark.parametrize("width", [1200, 400])
def test_page_in_browser(results, tmp_path, width):
    shutil.copy(results.directory / "report.html", tmp_path)
    (tmp_path / "probe.html").write_text(PROBE_PAGE % width)
    flags = "--headless", "--no-sandbox", "--allow-file-access-from-files", "--disable-background-networking"
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    page = json.loads(html.unescape(dom[dom.index("<body>") + 6 : dom.index("</body>")]))
    assert page["outside"] == []
    assert page["overflow"] == 0
    assert page["active"] == 0
    assert set(MARKUP_NAMES) <= set(page["cells"])
    assert set(MARKUP_NAMES) <= set(page["labels"])
    assert page["spec"] == results.spec.source.text
    order = "comparison ablations graph interventions sweeps classes ranking curves constraints confusion calibration"
    assert page["sections"] == [*order.split(), "subgroups", "record"]


def test_viz_shows_run_scores(results, cli, tmp_path):
    scores = build_report(results).tables["tasks"].set_index(["variant", "task", "metric"]).value
    status, stdout, _ = cli("viz", results.directory)
    assert status == 0
    assert f"AUROC {scores['base', 'a', 'auroc']:.3f}" in stdout
    assert "of steps accepted" in stdout
    assert cli("viz", results.directory, "--variant", "flat", "-o", tmp_path / "flat.svg")[0] == 0
    assert f"accuracy {scores['flat', 'y', 'accuracy']:.1%}" in (tmp_path / "flat.svg").read_text("utf-8")


def test_viz_avoids_heavy_imports(results):
    command = [sys.executable, "-X", "importtime", "-m", "taskgraph", "viz", results.directory]
    imports = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stderr
    assert not {line.split("|")[-1].strip() for line in imports.splitlines()} & {"torch", "pandas", "scipy"}


def test_viz_rejects_inconsistent_annotations(results, cli, tmp_path):
    assert cli("viz", results.directory, "--set", "a.epsilon=2")[0] == 2
    assert cli("viz", results.directory, "--variant", "other")[0] == 2
    shutil.copytree(results.directory, tmp_path / "copy")
    (tmp_path / "copy" / "metrics.json").write_text("{")
    status, _, stderr = cli("viz", tmp_path / "copy")
    assert status == 2
    assert "metrics.json" in stderr
