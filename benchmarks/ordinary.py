"""Compares the default models with LightGBM, CatBoost and AutoGluon on ordinary tables. See docs/quality.md.

suite   `base` and `flat` on eight of the suite's tables, against the peers' recorded losses, and AutoGluon's time now
dev     the half of tables.py on which the defaults were developed, with every peer run now
unseen  the other half

PEERS_PYTHON names an interpreter that has autogluon.tabular[lightgbm,catboost,xgboost].
"""

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

from harness import (
    SUITE,
    TABULAR_CASES,
    copy_suite_spec,
    make_temporary_path,
    read_recorded_peer_results,
    run_benchmarks,
    score_run,
    start_table,
    time_command,
    time_run,
)

PEERS = "lightgbm", "catboost", "autogluon"


def run_peer(peer: str, case: str) -> dict:
    """Train `peer` on `case` with the suite's script, and return its scores and CPU seconds."""
    python = os.environ.get("PEERS_PYTHON", sys.executable)
    result = time_command(python, SUITE / "peers.py", peer, case, thread_count=1)
    return result.parse_last_line() | {"cpu": result.cpu_seconds}


def compare_with_peers(specs: dict[str, Path], recorded_results: Sequence[dict] = ()) -> None:
    """Print the loss of each of `specs` relative to its best peer. Peers without `recorded_results` are run now."""
    print_row = start_table("Case", "Loss ÷ the best peer's", "Peer", "÷ that of `flat`", "CPU seconds", "AutoGluon's")
    ratios = []
    for case, spec in specs.items():
        result, run_directory = time_run(spec, "--variant", "base", "--jobs", 1, thread_count=1)
        loss = score_run(case, run_directory)["loss"]
        autogluon_result = run_peer("autogluon", case)
        peer_results = [record for record in recorded_results if record["case"] == case and record["peer"] in PEERS]
        peer_results = peer_results or [autogluon_result, *(run_peer(peer, case) for peer in PEERS[:-1])]
        best_peer = min(peer_results, key=lambda record: record["loss"])
        flat_ratio = ""
        if "variant flat" in spec.read_text():
            _, flat_directory = time_run(spec, "--variant", "flat", "--jobs", 1, thread_count=1)
            flat_ratio = f"{loss / score_run(case, flat_directory, 'flat')['loss']:.3f}"
        ratios.append(loss / best_peer["loss"])
        times = round(result.cpu_seconds), round(autogluon_result["cpu"])
        print_row(case, f"{ratios[-1]:.3f}", best_peer["peer"], flat_ratio, *times)
    print_row("Geometric mean", f"{geometric_mean(ratios):.3f}", "", "", "", "")


def benchmark_suite(cases: Sequence[str]) -> None:
    """Compare on the suite's `cases`, or else on all its ordinary tables."""
    compare_with_peers({case: copy_suite_spec(case) for case in cases or TABULAR_CASES}, read_recorded_peer_results())


def benchmark_r_tables(half: str, cases: Sequence[str]) -> None:
    """Compare on one `half` of the tables that tables.py builds."""
    directory = make_temporary_path()
    time_command(sys.executable, Path(__file__).with_name("tables.py"), half, directory)
    with patch.dict(os.environ, SUITE_CASES=str(directory / "cases.toml"), SUITE_DATA=str(directory)):
        compare_with_peers({spec.stem: spec for spec in sorted(directory.glob("specs/*.tg"))})


PARTS = {"suite": benchmark_suite} | {half: partial(benchmark_r_tables, half) for half in ("dev", "unseen")}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS, ["suite"])
