"""`taskgraph check`: the printed plan, the exit status and the imports."""

import subprocess
import sys

import pytest

SPEC = """data "t.csv"
input x = "x_*"
task a, b <- x { epsilon = 1.5 }
task y <- x, a, b
variant flat { drop a, b }
variant loose { task a { epsilon = sweep(2, inf) } }
"""


@pytest.fixture
def spec_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text(
        "x_1,a,b,y\n" + "".join(f"{row},{row % 2},{row // 2 % 2},{row // 4 % 2}\n" for row in range(99))
    )
    path = tmp_path / "s.tg"
    path.write_text(SPEC)
    return path


def test_variants_show_only_differences(cli, spec_path):
    status, stdout, _ = cli("check", spec_path, "--set", "train.batch=7")
    base, *variants, _ = stdout.split("\n\n")
    assert status == 0
    for expected in (
        "split = folds(5)",
        "task  a, b <- x",
        "reference = best",
        "epochs = auto",
        "batch = 7",
        "goal = [y]",
    ):
        assert expected in base
    assert [variant.splitlines()[1:] for variant in variants] == [
        ["  drop  a, b, stage pretrain", "  task  y <- x", "  stage joint = y"],
        ["  task  a { epsilon = 2 }"],
        ["  task  a { epsilon = inf }"],
    ]


def test_single_variant_shown_in_full(cli, spec_path):
    spec_path.with_name("t.csv").rename("other.csv")
    _, stdout, _ = cli("check", spec_path, "--variant", "flat", "--data", "other.csv")
    assert stdout.startswith('variant flat\n  data  "other.csv"')
    assert "loss = auto" in stdout
    assert "did you mean `flat`?" in cli("check", spec_path, "--variant", "falt")[2]


def test_exit_status_by_severity(cli, spec_path):
    spec_path.write_text(SPEC + 'input spare = "x_1"')
    status, stdout, stderr = cli("check", spec_path)
    assert status == 0
    assert stdout.startswith("base")
    assert stderr.startswith(f"warning: no task uses the input `spare`\n --> {spec_path}:7:7\n")
    spec_path.write_text(SPEC + "task z <- \x1b[2J")
    status, stdout, stderr = cli("check", spec_path)
    assert status == 2
    assert stdout == ""
    assert "\x1b" not in stderr
    assert cli("check", spec_path.with_name("absent.tg"))[0] == 2


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_bom_newlines_and_tabs(cli, spec_path, newline):
    expected = cli("check", spec_path)
    spec_path.write_text(SPEC.replace(" ", "\t"), encoding="utf-8-sig", newline=newline)
    assert cli("check", spec_path) == expected


def test_no_heavy_imports(spec_path):
    spec_path.with_name("t.csv").unlink()
    for command in "check", "fmt":
        arguments = [sys.executable, "-X", "importtime", "-m", "taskgraph", command, spec_path]
        imported_modules = {
            line.rpartition("|")[2].strip()
            for line in subprocess.run(arguments, capture_output=True, text=True).stderr.splitlines()
        }
        assert "lark" in imported_modules
        assert not imported_modules & {"torch", "pandas", "numpy"}
