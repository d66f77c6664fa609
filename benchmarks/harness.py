"""What the benchmarks share: the location of the suite, timed commands, and Markdown tables."""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SUITE = Path(os.environ.get("TASKGRAPH_SUITE", ROOT.parent / "shared" / "suite")).resolve()
DATA = SUITE.parent / "data"
CASES = (
    "pom",
    "argquality",
    "cardiotocography",
    "casino",
    "open_deception",
    "first_impressions",
    "cebab",
    "cebab_scarce",
    "census_income",
)
TABULAR_CASES = "bike", "ames", "flights", "abalone", "support2", "steel_plates", "census_income", "cardiotocography"
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024  # the unit of `ru_maxrss`
# A child's peak memory starts at its parent's, so a small process launches each command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[2:])
seconds = time.perf_counter() - start
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
with open(sys.argv[1], "w") as report:
    print([seconds, usage.ru_maxrss, usage.ru_utime + usage.ru_stime], file=report)
sys.exit(status)
"""
_temporary_directory = tempfile.TemporaryDirectory()
_path_numbers = count()


@dataclass(frozen=True)
class CommandResult:
    """The cost and the standard output of a finished command."""

    seconds: float  # wall-clock
    cpu_seconds: float
    peak_megabytes: float  # of the largest process
    output: str

    def parse_last_line(self) -> Any:
        """Return the JSON value on the last line of `output`."""
        return json.loads(self.output.splitlines()[-1])


def make_temporary_path(suffix: str = "") -> Path:
    """Return an unused path that ends with `suffix`. It is deleted when the process exits."""
    return Path(_temporary_directory.name) / f"{next(_path_numbers)}{suffix}"


def time_command(*command: object, thread_count: int | None = None) -> CommandResult:
    """Run `command`, on `thread_count` threads if that is given, and measure it including its startup."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    if thread_count:
        environment["OMP_NUM_THREADS"] = str(thread_count)
    report_path = make_temporary_path()
    launch_command = [sys.executable, "-S", "-c", _LAUNCHER, report_path, *map(str, command)]
    process = subprocess.run(launch_command, capture_output=True, text=True, env=environment, check=True)
    seconds, max_rss, cpu_seconds = json.loads(report_path.read_text())
    return CommandResult(seconds, cpu_seconds, max_rss * MAXRSS_BYTES / 1e6, process.stdout)


def get_child_cpu_seconds() -> float:
    """Return the CPU seconds of all the child processes that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def time_taskgraph(*arguments: object, thread_count: int | None = None) -> CommandResult:
    """Run and measure the `taskgraph` command with `arguments`."""
    return time_command(sys.executable, "-m", "taskgraph", *arguments, thread_count=thread_count)


def time_run(spec: Path, *arguments: object, thread_count: int | None = None) -> tuple[CommandResult, Path]:
    """Train `spec` with `taskgraph run` and `arguments`. Return the measurement and the run directory."""
    run_directory = make_temporary_path()
    return time_taskgraph("run", spec, "--out", run_directory, *arguments, thread_count=thread_count), run_directory


def time_python_run(spec: Path, data: Path | None = None) -> tuple[CommandResult, Path]:
    """Train `spec` on `data` through the Python API in a new process. Return the measurement and the run directory."""
    run_directory = make_temporary_path()
    program = "import sys, taskgraph; taskgraph.load(sys.argv[1]).run(*sys.argv[3:], out=sys.argv[2])"
    data_arguments = [data] if data else []
    return time_command(sys.executable, "-c", program, spec, run_directory, *data_arguments), run_directory


def copy_suite_spec(case: str, extra_statements: str = "") -> Path:
    """Return a copy of the suite's spec for `case`, unchanged but for `extra_statements` at its end."""
    text = (SUITE / "specs" / f"{case}.tg").read_text().replace("../../data", DATA.as_posix())
    path = make_temporary_path(f"{case}.tg")
    path.write_text(text + extra_statements)
    return path


def simulate_cxd_table() -> Path:
    """Write the simulated table of the suite's speed_cxd, and return its path."""
    path = make_temporary_path("cxd_simulated.parquet")
    program = f"import sys; sys.path.append({str(SUITE)!r}); import plain_cxd; plain_cxd.simulate({str(path)!r})"
    time_command(sys.executable, "-c", program)
    return path


def score_run(case: str, run_directory: Path, variant: str = "base") -> dict[str, float]:
    """Score the predictions of `variant` in `run_directory` with the suite's own scorer for `case`."""
    predictions = run_directory / "predictions.csv"
    return json.loads(time_command(sys.executable, SUITE / "score.py", case, predictions, variant).output)


def read_result_tables(run_directory: Path) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of each result table in `run_directory`."""
    return json.loads((run_directory / "metrics.json").read_text())["tables"]


def read_cxd_loss(run_directory: Path) -> float:
    """Return the log-loss of speed_cxd's task `lie` in `run_directory`."""
    scores = read_result_tables(run_directory)["scores"]
    (loss,) = (row["value"] for row in scores if row["goal"] == "lie" and row["metric"] == "log_loss")
    return loss


def read_recorded_peer_results() -> list[dict[str, Any]]:
    """Return the results that the suite records for each peer on each case."""
    return [json.loads(line) for line in (SUITE / "peers.jsonl").read_text().splitlines()]


def start_table(*headers: str) -> Callable[..., None]:
    """Print the `headers` of a Markdown table, and return the function that prints a row."""

    def print_row(*cells: object) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    print()
    print_row(*headers)
    print("|---" * len(headers) + "|")
    return print_row


def run_benchmarks(
    description: str | None,
    parts: Mapping[str, Callable[[Sequence[str]], None]],
    default_parts: Iterable[str],
    standalone_parts: Iterable[str] = (),
    extra_cases: Iterable[str] = (),
) -> None:
    """Call those of `parts` that the command line names, or else `default_parts`, with the cases that it selects.

    `standalone_parts` do not need the suite. `--cases` accepts the suite's cases and `extra_cases`.
    """
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(default_parts), help=", ".join(parts))
    case_choices = sorted({*CASES, *TABULAR_CASES, *extra_cases})
    parser.add_argument("--cases", nargs="+", default=(), choices=case_choices, help="only these cases")
    options = parser.parse_args()
    if unknown_parts := [part for part in options.parts if part not in parts]:
        parser.error(f"unknown part {unknown_parts[0]}: choose from {', '.join(parts)}")
    if not SUITE.is_dir() and set(options.parts) - set(standalone_parts):
        parser.error(f"the benchmark suite is not at {SUITE}: set TASKGRAPH_SUITE")
    compileall.compile_dir(ROOT / "taskgraph", quiet=1)  # An installed package has bytecode, as torch does.
    for part in options.parts:
        try:
            parts[part](options.cases)
        except subprocess.CalledProcessError as error:
            raise SystemExit(f"{error}\n{error.stderr}") from None
