"""The `viz` command."""

import subprocess
import sys
from pathlib import Path

import pytest

SPEC = """
data "absent.csv"
input voice = "f_*"
task arousal <- voice { epsilon = 1.02 }
task emotion <- voice, arousal
variant loose { task arousal { epsilon = sweep(1.5, 2) } }
"""


@pytest.fixture
def write_specs(tmp_path, monkeypatch):
    """Return a function that writes `SPEC` to each of its paths, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def write_files(*names):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(SPEC)

    return write_files


@pytest.mark.parametrize(
    "names",
    [["a.tg"], ["a.tg", "specs/b.tg"], ["specs/a.tg", ".venv/b.tg", "runs/1/spec.tg", "runs/1/run.json"]],
)
def test_only_spec_is_default(cli, write_specs, names):
    write_specs(*names)
    status, stdout, _ = cli("viz")
    assert status == 0
    assert stdout.split("\n")[0] == f"{Path(names[0])} (base)"
    assert "ε = 1.02" in stdout


def test_ambiguous_specs_are_listed(cli, write_specs):
    write_specs("specs/a.tg", "specs/b.tg")
    status, _, stderr = cli("viz")
    assert status == 2
    assert str(Path("specs/a.tg")) in stderr
    assert str(Path("specs/b.tg")) in stderr


def test_variant_option(cli, write_specs):
    write_specs("a.tg")
    assert "ε = 1.5" in cli("viz", "--variant", "loose[1.5]")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.tg", "--variant", "loose"], "--variant 'loose[1.5]'"),
        (["a.tg", "--variant", "bse"], "did you mean `base`"),
        (["a.tg", "-o", "a.tg"], ".svg, .png, .pdf, .dot, .mmd"),
        (["b.tg"], "b.tg"),
        (["empty"], "no .tg file"),
    ],
)
def test_invalid_arguments(cli, write_specs, arguments, message):
    write_specs("a.tg", "empty/notes.txt")
    status, _, stderr = cli("viz", *arguments)
    assert status == 2
    assert message in stderr
    assert Path("a.tg").read_text() == SPEC


def test_png_has_minimal_dependencies(write_specs):
    write_specs("a.tg")
    command = [sys.executable, "-X", "importtime", "-m", "taskgraph", "viz", "-o", "new directory/a.png"]
    process = subprocess.run(
        command, env={"PATH": "", "HOME": str(Path.cwd())}, capture_output=True, text=True, check=True
    )
    assert Path("new directory/a.png").read_bytes().startswith(b"\x89PNG")
    lines = process.stderr.splitlines()
    assert [line for line in lines if not line.startswith("import time:")] == []
    imported = {line.split("|")[-1].strip() for line in lines}
    assert "pygraphviz" in imported
    assert not imported & {"torch", "pandas", "matplotlib"}
