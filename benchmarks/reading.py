"""Times reading a file into a float32 matrix, in taskgraph and in plain pandas, on simulated tables.

Each measurement is a new process, timed after its imports. Memory is the growth of the process's peak (Unix only).
`speed.py reading` runs it. Run as `reading.py taskgraph|pandas FILE`, it takes one measurement.
"""

import argparse
import json
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from harness import MAXRSS_BYTES, make_temporary_path, start_table, time_command

from taskgraph.diagnostics import Source
from taskgraph.features.sources.column_blocks import read_blocks
from taskgraph.graph.spec import build_spec
from taskgraph.tables.loader import load_table

REPEAT_COUNT = 3
SHAPES = (110_000, 800), (1_000, 6_373)
READERS = "taskgraph", "pandas"
SPEC = 'data "{}" {{ id = "id" }}\ninput features = "f_*"\ntask label <- features'


def write_simulated_table(path: Path, row_count: int, column_count: int) -> None:
    """Write an id, a label and `column_count` features to `path`, as CSV or Parquet by its extension."""
    rng = np.random.default_rng(0)
    columns = {"id": [f"{row:06}" for row in range(row_count)], "label": rng.choice(["yes", "no"], row_count)}
    columns |= {f"f_{index}": rng.standard_normal(row_count, np.float32) for index in range(column_count)}
    write = pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table
    write(pa.table(columns), path)


def measure_reader(reader: str, path: Path) -> dict[str, float]:
    """Read the features of `path` with `reader` in this process. Return the time, the memory and their sum."""
    plan = build_spec(Source("benchmark", SPEC.format(path.name)), path.parent).base
    initial_bytes = psutil.Process().memory_info().rss
    start = time.perf_counter()
    cpu_start = time.process_time()
    if reader == "pandas":
        frame = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
        matrix = frame.filter(like="f_").to_numpy(np.float32)
    else:
        table = load_table(plan.data, ["id", "label"])
        matrix = read_blocks(table, plan.inputs["features"].sources, ["id", "label"], path.parent)[0].values
    times = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu_start}
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_BYTES
    return times | {"megabytes": (peak_bytes - initial_bytes) / 1e6, "sum": float(matrix.sum(dtype=np.float64))}


def compare_readers(path: Path) -> list[str]:
    """Return table cells with the fastest measurement of each reader on `path`, and the ratios of their times."""
    rounds = [
        [time_command(sys.executable, __file__, reader, path).parse_last_line() for reader in READERS]
        for _ in range(REPEAT_COUNT)
    ]
    fastest = [min(results, key=lambda result: result["seconds"]) for results in zip(*rounds, strict=True)]
    taskgraph_result, pandas_result = fastest
    if not np.isclose(taskgraph_result["sum"], pandas_result["sum"], rtol=1e-6):
        raise SystemExit(f"the two readers disagree on {path.name}")
    costs = [
        f"{result['seconds']:.2f} s, {result['cpu']:.2f} s CPU, {result['megabytes']:,.0f} MB" for result in fastest
    ]
    return [*costs, *(f"{taskgraph_result[clock] / pandas_result[clock]:.2f}" for clock in ("seconds", "cpu"))]


def benchmark_reading(cases: Sequence[str]) -> None:
    """Print the comparison for each of `SHAPES`, as Parquet and as CSV."""
    print_row = start_table("Simulated table", "taskgraph", "pandas", "Time ÷ pandas", "CPU ÷ pandas")
    for row_count, column_count in SHAPES:
        for file_format in "Parquet", "CSV":
            path = make_temporary_path(f"simulated.{file_format.lower()}")
            write_simulated_table(path, row_count, column_count)
            print_row(f"{row_count:,} × {column_count:,}, {file_format}", *compare_readers(path))
            path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("path", type=Path)
    print(json.dumps(measure_reader(**vars(parser.parse_args()))))
