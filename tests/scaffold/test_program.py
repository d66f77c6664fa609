"""The version and the shell completion of the command."""

import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_version(cli):
    assert cli("--version") == (0, f"taskgraph {PROJECT['version']}\n", "")


def test_shell_completes_commands(cli, monkeypatch):
    monkeypatch.setenv("_TASKGRAPH_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "taskgraph ch")
    monkeypatch.setenv("COMP_CWORD", "1")
    assert cli()[1].split() == ["check"]
