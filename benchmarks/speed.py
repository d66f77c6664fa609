"""Times the whole product. docs/performance.md holds the results.

features  run, predict, explain, export, serve and report on each kind of input, against the standard libraries
pom       50 gated models against plain PyTorch (PLAIN_MODELS=10 trains a fifth of them there, and scales the time)
cxd       one wide model against plain PyTorch, its memory, and its fraction of this machine's matrix throughput
busy      the default against fixed thread counts, while another program keeps one core busy
variants  all of specs/pom.tg in one command against one command for each variant
startup   the commands that need no torch, against importing it
shapes    wide, long and deep simulated problems, at full size and at a tenth
suite     the base of every spec of the suite
reading   large and wide files, against pandas
serving   the latency of a request, against FastAPI with LightGBM
memory    a table larger than memory, and many models on one table
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from features import benchmark_features
from harness import (
    CASES,
    DATA,
    ROOT,
    SUITE,
    CommandResult,
    copy_suite_spec,
    make_temporary_path,
    read_cxd_loss,
    run_benchmarks,
    score_run,
    simulate_cxd_table,
    start_table,
    time_command,
    time_python_run,
    time_run,
    time_taskgraph,
)
from input_kinds import INPUT_KINDS
from reading import benchmark_reading
from serving import benchmark_serving
from shapes import CONTENTION_WORKLOADS, SHAPES

from taskgraph.runtime.resources import count_usable_cores

POM_SPEC = ROOT / "specs" / "pom.tg"
POM_MODEL_COUNT = 50
ROUND_COUNT = int(os.environ.get("ROUNDS", 3))
STARTUP_ROUND_COUNT = 5
COMPARISON_HEADERS = "Work", "From", "Plain seconds", "Ours", "Ratio", "Plain test loss", "Ours"
CXD_TABLE_MEGABYTES = 110_000 * 800 * 4 / 1e6
# Multiplications and additions for each row: forward, and backward to the weights and to all inputs but the table.
CXD_FORWARD_FLOPS = 2 * (800 * 256 + 256 * 128)
CXD_TRAINING_FLOPS = 2 * (2 * 800 * 256 + 3 * 256 * 128)
# 20 epochs over 88,000 rows, of which an eighth are validation rows.
CXD_TOTAL_GFLOPS = 20 * 88_000 * (0.875 * CXD_TRAINING_FLOPS + 0.125 * CXD_FORWARD_FLOPS) / 1e9


def benchmark_pom(cases: Sequence[str]) -> None:
    """Time speed_pom, from the command and from Python, against the plain script."""
    plain_model_count = int(os.environ.get("PLAIN_MODELS", POM_MODEL_COUNT))
    plain_result = time_command(sys.executable, SUITE / "plain_pom.py", plain_model_count)
    plain_report = json.loads(plain_result.output)
    plain_seconds = plain_result.seconds if plain_model_count == POM_MODEL_COUNT else plain_report["seconds"]
    spec = SUITE / "specs" / "speed_pom.tg"
    print_row = start_table(*COMPARISON_HEADERS)
    for interface, train in ("command", time_run), ("Python", time_python_run):
        result, run_directory = _select_median([train(spec) for _ in range(ROUND_COUNT)])
        times = f"{plain_seconds:.0f}", f"{result.seconds:.1f}", f"{plain_seconds / result.seconds:.1f}×"
        loss = score_run("pom", run_directory)["loss"]
        print_row("speed_pom", interface, *times, plain_report["loss"], f"{loss:.4f}")


def benchmark_cxd(cases: Sequence[str]) -> None:
    """Time speed_cxd against the plain script, and print its memory and its arithmetic throughput."""
    path = simulate_cxd_table()
    spec = SUITE / "specs" / "speed_cxd.tg"
    plain_runs = []
    command_runs = []
    python_runs = []
    for _ in range(ROUND_COUNT):
        plain_runs.append((time_command(sys.executable, SUITE / "plain_cxd.py", path), path))
        command_runs.append(time_run(spec, "--data", path))
        python_runs.append(time_python_run(spec, path))
    plain_result, _ = _select_median(plain_runs)
    plain_loss = json.loads(plain_result.output)["loss"]
    print_row = start_table(*COMPARISON_HEADERS)
    for interface, runs in ("command", command_runs), ("Python", python_runs):
        result, run_directory = _select_median(runs)
        times = f"{plain_result.seconds:.1f}", f"{result.seconds:.1f}", f"{plain_result.seconds / result.seconds:.2f}×"
        print_row("speed_cxd (simulated)", interface, *times, plain_loss, f"{read_cxd_loss(run_directory):.4f}")

    result, _ = _select_median(command_runs)
    import_megabytes = time_command(sys.executable, "-c", "import torch, pandas, pyarrow.parquet").peak_megabytes
    print_row = start_table("Peak MB", "Imports", "The rest ÷ the table", "Plain peak MB")
    print_row(
        f"{result.peak_megabytes:.0f}",
        f"{import_megabytes:.0f}",
        f"{(result.peak_megabytes - import_megabytes) / CXD_TABLE_MEGABYTES:.2f}",
        f"{plain_result.peak_megabytes:.0f}",
    )
    throughput = CXD_TOTAL_GFLOPS / result.seconds
    peak_throughput = _measure_matmul_throughput()
    print_row = start_table("GFLOP/s over the whole command", "Of float32 products alone", "Fraction")
    print_row(f"{throughput:.0f}", f"{peak_throughput:.0f}", f"{throughput / peak_throughput:.0%}")


def _select_median(runs: Sequence[tuple[CommandResult, Path]]) -> tuple[CommandResult, Path]:
    """Return the one of `runs` with the median wall-clock time."""
    return sorted(runs, key=lambda run: run[0].seconds)[len(runs) // 2]


def _measure_matmul_throughput() -> float:
    """Return the GFLOP/s of a large float32 matrix product on this machine."""
    import torch

    matrix = torch.randn(2048, 2048)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times) / 1e9


def benchmark_contention(cases: Sequence[str]) -> None:
    """Time each workload on one thread, on all threads and on the adaptive default, beside a busy process."""
    print_row = start_table("Simulated work", "Seconds with `--jobs 1`", "With all threads", "By default")
    option_sets = ("--jobs", 1), ("--jobs", count_usable_cores()), ()
    specs = {name: write_spec() for name, write_spec in CONTENTION_WORKLOADS.items()}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            for name, spec in specs.items():
                rounds = [
                    [time_run(spec, "--device", "cpu", *options) for options in option_sets] for _ in range(ROUND_COUNT)
                ]
                print_row(name, *(f"{_select_median(runs)[0].seconds:.1f}" for runs in zip(*rounds, strict=True)))
        finally:
            busy_process.kill()


def benchmark_variants(cases: Sequence[str]) -> None:
    """Time all variants of specs/pom.tg together and one at a time, and compare their predictions."""
    joint_result, joint_directory = time_run(POM_SPEC, "--data", DATA / "pom.csv.gz")
    separate_seconds = 0.0
    differences = []
    for name, joint_rows in pd.read_csv(joint_directory / "predictions.csv", low_memory=False).groupby("variant"):
        result, run_directory = time_run(POM_SPEC, "--data", DATA / "pom.csv.gz", "--variant", name)
        probabilities = pd.read_csv(run_directory / "predictions.csv").filter(like=":")
        differences.append(abs(probabilities.to_numpy() - joint_rows[probabilities.columns].to_numpy()).max())
        separate_seconds += result.seconds
    print_row = start_table("Variants", "Seconds apart", "Together", "Ratio", "Largest difference in a probability")
    print_row(
        len(differences),
        f"{separate_seconds:.1f}",
        f"{joint_result.seconds:.1f}",
        f"{separate_seconds / joint_result.seconds:.1f}×",
        f"{max(differences):.1g}",
    )


def benchmark_startup(cases: Sequence[str]) -> None:
    """Time the commands that do not import torch, relative to that import."""
    spec_copy = make_temporary_path("pom.tg")
    spec_copy.write_text(POM_SPEC.read_text())
    commands = {
        "--help": ["--help"],
        "check --spec-only": ["check", "--spec-only", POM_SPEC],
        "fmt": ["fmt", spec_copy],
        "viz": ["viz", POM_SPEC],
        "viz -o x.svg": ["viz", POM_SPEC, "-o", make_temporary_path("x.svg")],
    }
    torch_seconds = min(time_command(sys.executable, "-c", "import torch").seconds for _ in range(STARTUP_ROUND_COUNT))
    print_row = start_table("Command", "Seconds", f"÷ `import torch` ({torch_seconds:.2f} s)")
    for name, arguments in commands.items():
        seconds = min(time_taskgraph(*arguments).seconds for _ in range(STARTUP_ROUND_COUNT))
        print_row(f"`{name}`", f"{seconds:.2f}", f"{seconds / torch_seconds:.2f}")


def benchmark_shapes(cases: Sequence[str]) -> None:
    """Print the time and memory of each of `SHAPES`, at a tenth of its size and at full size."""
    print_row = start_table("Simulated shape", "Seconds at a tenth", "At full size", "MB at a tenth", "At full size")
    for name, (write_spec, full_size) in SHAPES.items():
        results = [time_run(write_spec(size))[0] for size in (full_size // 10, full_size)]
        times = [f"{result.seconds:.1f}" for result in results]
        print_row(f"{full_size:,} {name}", *times, *(f"{result.peak_megabytes:.0f}" for result in results))


def benchmark_suite(cases: Sequence[str]) -> None:
    """Print the cost and the test loss of the base variant of each of `cases`, or else of the suite's cases."""
    print_row = start_table("Case", "Seconds", "CPU seconds", "Peak MB", "Test loss")
    for case in cases or CASES:
        result, run_directory = time_run(copy_suite_spec(case), "--variant", "base")
        costs = f"{result.seconds:.1f}", f"{result.cpu_seconds:.1f}", f"{result.peak_megabytes:.0f}"
        print_row(case, *costs, f"{score_run(case, run_directory)['loss']:.4g}")


def benchmark_memory(cases: Sequence[str]) -> None:
    """Run both parts of memory.py."""
    for part in "capped", "models":
        print(time_command(sys.executable, ROOT / "benchmarks" / "memory.py", part).output, end="")


SIMULATED_PARTS = {
    "features": benchmark_features,
    "busy": benchmark_contention,
    "startup": benchmark_startup,
    "shapes": benchmark_shapes,
    "reading": benchmark_reading,
    "memory": benchmark_memory,
}
PARTS = SIMULATED_PARTS | {
    "pom": benchmark_pom,
    "cxd": benchmark_cxd,
    "variants": benchmark_variants,
    "suite": benchmark_suite,
    "serving": benchmark_serving,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS, PARTS, standalone_parts=SIMULATED_PARTS, extra_cases=INPUT_KINDS)
