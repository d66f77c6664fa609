"""Follows each page as a reader would, in an empty directory, with training cut short.

A block whose fence says `title="name.tg"` is saved under that name, and a `text` block must be in what the commands
before it printed. In the tutorial and the how-to guides, every command must run. Elsewhere, a command on a file that
the reader is to supply is only parsed.
"""

import re
import shlex
import shutil
import tomllib
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import typer
from markdown_it import MarkdownIt

from taskgraph.api.specs import load_spec
from taskgraph.cli.main import app
from taskgraph.diagnostics import Source, SpecError
from taskgraph.graph.spec import build_spec

ROOT = Path(__file__).parents[2]
MANUAL_PAGES = sorted({page.resolve() for page in ROOT.glob("docs/**/*.md") if "node_modules" not in page.parts})
GUIDE_PAGES = [ROOT / "docs/tutorial.md", *ROOT.glob("docs/how-to/*.md")]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL_PAGES, *sorted(ROOT.glob("examples/**/README.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
SHIPPED_DIRECTORIES = ("specs/", "examples/", "benchmarks/")
SPEC_START = re.compile(r"(?m)\A(#.*\n|\n)*(data|join|input|layer|task|let|defaults|train|stage|variant) [\w\"{]")
# The errors that a fragment of a spec may have, because it omits declarations.
FRAGMENT_ERRORS = re.compile("unknown node|the spec names no table|there is no task|.* (is not a task|has no feeds)")
RUN_BY_API_TESTS = ("python.md", "extend.md")
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def list_code_blocks(page):
    return [token for token in parse_markdown(page) if token.type == "fence"]


def is_spec(block):
    return block.info.split()[:1] == ["tg"] or (not block.info and SPEC_START.match(block.content))


@parametrize_pages
def test_specs_compile(page):
    for block in filter(is_spec, list_code_blocks(page)):
        source = Source(f"{page.name}, from line {block.map[0] + 1}", block.content)
        is_complete = all(re.search(f"(?m)^{start}", block.content) for start in ('data "', "input ", "task "))
        try:
            warnings = build_spec(source, ROOT).warnings
        except SpecError as error:
            if is_complete or not all(FRAGMENT_ERRORS.match(diagnostic.message) for diagnostic in error.diagnostics):
                raise
        else:
            if is_complete:
                assert not warnings


def iter_links(page):
    """Yield the file and the anchor of each link of `page` within the repository."""
    for token in (child for block in parse_markdown(page) for child in block.children or ()):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and ":" not in target:
            file, _, anchor = target.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


def list_anchors(page):
    titles = (title.content for opening, title in pairwise(parse_markdown(page)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@parametrize_pages
def test_links_resolve(page):
    for file, anchor in iter_links(page):
        assert file.exists()
        assert not anchor or anchor in list_anchors(file)


def test_readme_lists_every_page():
    assert set(MANUAL_PAGES) <= {file for file, _ in iter_links(ROOT / "README.md")}


def test_install_commands_name_extras():
    """The project is on no index, and other projects own `taskgraph` there. pip finds extras in the installed copy."""
    extras = PROJECT["optional-dependencies"]
    texts = (file.read_text(encoding="utf-8") for file in [*PAGES, *ROOT.glob("taskgraph/**/*.py")])
    requirements = {
        name for text in texts for name in re.findall(r"""pip install (?:-\S+ )*["']?(taskgraph[^\s"'`]*)""", text)
    }
    assert requirements
    assert requirements <= {f"taskgraph-dsl[{extra}]" for extra in extras}


def test_minimum_versions_agree():
    (oldest_version,) = (
        dependency.removeprefix("torch>=") for dependency in PROJECT["dependencies"] if dependency.startswith("torch")
    )
    assert f"torch=={oldest_version}.0" in (ROOT / ".ci/oldest").read_text(encoding="utf-8")
    python = (ROOT / ".python-version").read_text(encoding="utf-8").strip()
    assert PROJECT["requires-python"] == f">={python}"
    assert f"python{python} -m venv" in (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Enter a directory with the shipped specs, and simulated stand-ins for the reader's spec.tg and new.csv."""
    monkeypatch.chdir(tmp_path)
    for name in SHIPPED_DIRECTORIES:
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("*.csv", "downloads", "runs"))
    rows = np.arange(60)
    pd.DataFrame({"x": np.sin(rows), "kind": np.where(rows % 2, "a", "b"), "y": np.cos(rows)}).to_csv("new.csv")
    Path("spec.tg").write_text('data "new.csv"\ninput x = "x", "kind"\ntask y <- x { net = linear }\n')


@pytest.mark.filterwarnings("ignore:unclosed file:ResourceWarning")  # as in json.load(open(...))
@parametrize_pages
def test_commands_and_code_run(page, working_directory, cli):
    transcript = ""
    namespace = {"__name__": "page"}  # not `__main__`, which starts a cluster
    for block in list_code_blocks(page):
        language = block.info.partition(" ")[0]
        if title := re.search(r'title="(.+)"', block.info):
            Path(title[1]).write_text(block.content, encoding="utf-8")
        elif language == "python":
            code = compile(block.content, str(page), "exec")
            if page.name not in RUN_BY_API_TESTS and "SLURMCluster" not in block.content:
                exec(code, namespace)
        elif language == "text" and page in GUIDE_PAGES:
            assert block.content in transcript
        else:
            for line in re.findall(r"(?m)(?:^|^\$ |&& )taskgraph ([^&\n]*)", block.content.replace("\\\n", "")):
                output = run_command(cli, shlex.split(line, comments=True))
                assert output is not None or page not in GUIDE_PAGES, f"could not run: taskgraph {line}"
                transcript += output or ""


def run_command(cli, arguments):
    """Run the command with `arguments`, and return its output, or None if it can only be parsed."""
    name, *command_arguments = arguments
    parameters = {}
    if not name.startswith("-") and "--help" not in command_arguments:
        parameters = typer.main.get_command(app).commands[name].make_context(name, list(command_arguments)).params
    for file in filter(None, (parameters.get(key) for key in ("spec", "path", "run", "table", "data"))):
        if not Path(file).exists():
            assert not str(file).startswith(SHIPPED_DIRECTORIES), f"{file} is not shipped"
            return None
    if name == "lsp" or parameters.get("cluster") or "completion" in name:
        return None
    if name == "run":
        spec = load_spec(parameters["spec"], parameters["settings"] or (), parameters["data"])
        plans = spec.select(parameters["variant"] or ())
        if not plans[0].data.file.exists():
            return None
        arguments = [*arguments, *list_short_run_arguments(plans, parameters)]
    elif name == "serve":
        arguments = [*arguments, "--port", 0]
    with patch("uvicorn.Server.run"):  # `serve` starts up, and then returns
        status, stdout, stderr = cli(*arguments)
    assert status == 0, stderr
    return stdout


def list_short_run_arguments(plans, parameters):
    """List the arguments that shorten a `run` of `plans`, except for options that its `parameters` already set."""
    arguments = ["--jobs", 1, "--seeds", 1]
    overridden_options = {override.partition("=")[0] for override in parameters["settings"] or ()}
    if any(task.options.interval for task in plans[0].tasks.values()):  # two members pool enough validation groups
        arguments += ["--set", "train.members=2"]
        overridden_options.add("train.members")
    for option, value in {"train.epochs": 1, "train.members": 1, "data.split": "holdout(0.2)"}.items():
        if option not in overridden_options:
            arguments += ["--set", f"{option}={value}"]
    if len(plans) > 3 and not parameters["variant"]:
        arguments += ["--variant", plans[0].name]
    return arguments
