"""Measures memory on long simulated tables of 50 numbers. Linux only.

    python benchmarks/memory.py capped [--rows 6000000] [--cap 3]    past memory, against a fifth of the rows in memory
    python benchmarks/memory.py models [--rows 1000000]              five folds of five members, against one model

The cap is RLIMIT_DATA (`ulimit -d`), in GB. It counts all the memory that a process can write to privately, but not the
pages of mapped files, which the system reclaims when it needs them. The files are written to TMPDIR or /var/tmp.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from harness import get_child_cpu_seconds, start_table

COLUMN_COUNT = 50
ROW_GROUP_SIZE = 1_000_000
POLL_SECONDS = 0.25
SPEC = """data "simulated.parquet" {{ id = "id", split = {split} }}
input x = "x_*"
task y <- x {{ net = {net} }}
train {{ members = {members}, epochs = {epochs} }}
"""


@dataclass(frozen=True)
class ResourceUsage:
    """What a command used."""

    seconds: float
    cpu_seconds: float
    peak_megabytes: float  # of all the command's processes together, without the pages of files
    peak_disk_megabytes: float  # of its mapped temporary files


def write_simulated_table(path: Path, row_count: int) -> None:
    """Write `row_count` rows to the Parquet file `path`, one row group at a time."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=COLUMN_COUNT) / COLUMN_COUNT**0.5
    writer = None
    for start in range(0, row_count, ROW_GROUP_SIZE):
        x = rng.standard_normal((COLUMN_COUNT, min(ROW_GROUP_SIZE, row_count - start)), np.float32)
        y = weights @ x + x[0] * x[1] + 0.5 * rng.normal(size=x.shape[1]) > 0
        features = {f"x_{index}": values for index, values in enumerate(x)}
        row_group = pa.table({"id": np.arange(start, start + len(y)), **features, "y": y.astype(np.int8)})
        writer = writer or pq.ParquetWriter(path, row_group.schema, use_dictionary=False)
        writer.write_table(row_group)
    writer.close()


def measure_taskgraph(*arguments: object, cap_gigabytes: float | None = None) -> ResourceUsage:
    """Run the `taskgraph` command with `arguments` and at most `cap_gigabytes` of memory, and poll its usage."""

    def set_memory_limit() -> None:
        if cap_gigabytes:
            byte_count = int(cap_gigabytes * 1e9)
            resource.setrlimit(resource.RLIMIT_DATA, (byte_count, byte_count))

    command = [sys.executable, "-m", "taskgraph", *map(str, arguments)]
    peaks = np.zeros(2)
    start = time.perf_counter()
    cpu_start = get_child_cpu_seconds()
    process = psutil.Popen(command, preexec_fn=set_memory_limit, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, OSError):  # A process may have just ended.
            processes = [process, *process.children(recursive=True)]
            peaks = np.maximum(peaks, [_read_anonymous_megabytes(processes), _read_mapped_megabytes(process)])
        time.sleep(POLL_SECONDS)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return ResourceUsage(time.perf_counter() - start, get_child_cpu_seconds() - cpu_start, *peaks)


def _read_anonymous_megabytes(processes: list[psutil.Process]) -> float:
    """Return the anonymous memory of `processes`. Shared pages count once, which is slow, so a single one uses RSS."""
    file_name, field = ("smaps_rollup", "Pss_Anon") if len(processes) > 1 else ("status", "RssAnon")
    text = "".join(Path(f"/proc/{process.pid}/{file_name}").read_text() for process in processes)
    return sum(map(int, re.findall(rf"(?m)^{field}:\s+(\d+)", text))) * 1024 / 1e6


def _read_mapped_megabytes(process: psutil.Process) -> float:
    """Return the size of the unlinked files that `process` has mapped."""
    ranges = re.findall(r"(?m)^(\w+)-(\w+) r.-s .*\(deleted\)$", Path(f"/proc/{process.pid}/maps").read_text())
    return sum(int(end, 16) - int(start, 16) for start, end in ranges) / 1e6


def measure_training(
    run_directory: Path, options: argparse.Namespace, split: str, member_count: int, cap_gigabytes: float | None
) -> ResourceUsage:
    """Train on the simulated table next to `run_directory`, with the net, epochs and jobs in `options`."""
    spec = run_directory.with_name("simulated.tg")
    spec.write_text(SPEC.format(split=split, members=member_count, net=options.net, epochs=options.epochs))
    return measure_taskgraph("run", spec, "--out", run_directory, "--jobs", options.jobs, cap_gigabytes=cap_gigabytes)


def benchmark_capped(directory: Path, options: argparse.Namespace) -> None:
    """Train and predict under the memory cap, and without it on a fifth of the rows."""
    print_row = start_table(
        "Simulated work", "Rows", "Cap", "Seconds", "CPU seconds", "Rows a second", "Peak MB", "Disk MB"
    )

    def print_usage(work: str, row_count: int, cap: float | None, usage: ResourceUsage) -> None:
        throughput = row_count / usage.cpu_seconds
        figures = usage.seconds, usage.cpu_seconds, throughput, usage.peak_megabytes, usage.peak_disk_megabytes
        print_row(work, f"{row_count:,}", f"{cap:g} GB" if cap else "none", *(f"{figure:,.0f}" for figure in figures))

    path = directory / "simulated.parquet"
    for name, row_count, cap in ("capped", options.rows, options.cap), ("uncapped", options.rows // 5, None):
        write_simulated_table(path, row_count)
        print_usage("run", row_count, cap, measure_training(directory / name, options, options.split, 1, cap))
        arguments = "predict", directory / name, path, "-o", directory / f"{name}.parquet"
        print_usage("predict", row_count, cap, measure_taskgraph(*arguments, cap_gigabytes=cap))


def benchmark_model_counts(directory: Path, options: argparse.Namespace) -> None:
    """Compare the peak memory of one model with that of 25."""
    print_row = start_table("Simulated models", "CPU seconds", "Peak MB")
    write_simulated_table(directory / "simulated.parquet", options.rows)
    for name, split, member_count in ("1", "holdout(0.2)", 1), ("25", "folds(5)", 5):
        usage = measure_training(directory / name, options, split, member_count, None)
        print_row(name, f"{usage.cpu_seconds:.1f}", f"{usage.peak_megabytes:,.0f}")


PARTS = {"capped": (benchmark_capped, 6_000_000), "models": (benchmark_model_counts, 1_000_000)}  # with default rows


def main() -> None:
    """Run the part that the command line names, in a temporary directory."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--cap", type=float, default=3)
    parser.add_argument("--split", default="folds(2)")
    parser.add_argument("--net", default="mlp(64)")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    benchmark, default_row_count = PARTS[options.part]
    options.rows = options.rows or default_row_count
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR") or "/var/tmp") as directory:
        benchmark(Path(directory), options)


if __name__ == "__main__":
    main()
