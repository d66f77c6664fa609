"""Measures what each accelerator saves, in CPU seconds of a whole command with --jobs 1.

Each runs alone, against no accelerator, and with all the others, against only those. docs/performance.md holds the
results.
"""

import os
from collections.abc import Sequence
from functools import cache, partial
from unittest.mock import patch

from harness import SUITE, run_benchmarks, start_table, time_run

# For each accelerator, a spec of the suite that uses it.
CASES = {"tape": "speed_pom", "narrow_kernels": "speed_pom", "rule_kernel": "bike", "term_kernels": "cebab"}


@cache
def measure_run(case: str, accelerators: frozenset[str]) -> float:
    """Return the CPU seconds of the base variant of `case`, with only these `accelerators` enabled."""
    with patch.dict(os.environ, TASKGRAPH_ACCELERATORS=",".join(accelerators) or "none"):
        result, _ = time_run(SUITE / "specs" / f"{case}.tg", "--variant", "base", "--jobs", 1, "--device", "cpu")
    return result.cpu_seconds


def benchmark_accelerator(accelerator: str, cases: Sequence[str]) -> None:
    """Print the times with and without `accelerator` on each of `cases`, or else on its entry in `CASES`."""
    others = [name for name in CASES if name != accelerator]
    print_row = start_table("Accelerator", "Case", "None", "It alone", "All others", "All")
    for case in cases or [CASES[accelerator]]:
        settings = [], [accelerator], others, list(CASES)
        print_row(accelerator, case, *(f"{measure_run(case, frozenset(enabled)):.1f}" for enabled in settings))


if __name__ == "__main__":
    run_benchmarks(__doc__, {name: partial(benchmark_accelerator, name) for name in CASES}, CASES)
