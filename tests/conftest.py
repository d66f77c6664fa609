"""Fixtures and Hypothesis settings for the whole suite."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The HTTP client of huggingface_hub overflows on a timeout of more than 2**31 milliseconds.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 2**31 // 1000))

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of real data sets, which cannot be distributed with the project."""
    if not (SHARED_DIRECTORY / "data").is_dir():
        pytest.skip("the real tables are not in ../shared/data")
    return SHARED_DIRECTORY / "data"


@pytest.fixture(autouse=True)
def restore_sigint_handler():
    """Handle SIGINT, which some tests send and which a shell tells its background jobs to ignore."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def disable_adaptive_threads(monkeypatch):
    """Give a test the thread count that it requests, regardless of the machine's load."""
    monkeypatch.setattr("taskgraph.runtime.threads.SAMPLING_SECONDS", float("inf"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process: `cli("check", path)` returns (exit status, stdout, stderr)."""
    from taskgraph.cli.main import main

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["taskgraph", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command
