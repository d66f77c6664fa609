"""Compares taskgraph with its peers on the suite's cases with levels. docs/quality.md holds the results.

pooled   writers, musk2 and casino_turns, against manual pooling
words    snips and ewt, trained from scratch
gated    ewt with a constraint on its tagger
encoder  snips and ewt with a pretrained encoder
spacy    spaCy's default tagger and parser on ewt. PEERS_PYTHON names an interpreter that has spacy and pandas.
scaling  a simulated table at ten times the rows, and with units ten times as long
"""

import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DATA, SUITE, make_temporary_path, run_benchmarks, score_run, start_table, time_command, time_run

MANUAL_POOLING_SKILLS = {"writers": 0.130, "musk2": 0.425, "casino_turns": 0.118}
SCALING_SPEC = """data "{}" {{ order = "step", split = holdout(0.2) }}
input x = "x_*"
layer shared <- x {{ context = whole("unit") }}
task row <- shared {{ net = linear }}
task whole <- shared, row {{ per = "unit", net = linear }}
train {{ members = 1, epochs = 5, batch = 1000 }}
"""


def train_case(case: str, variant: str = "base") -> tuple[int, Path]:
    """Train `variant` of `case` on one thread. Return the CPU seconds and the run directory."""
    spec = SUITE / "specs" / "levels" / f"{case}.tg"
    result, run_directory = time_run(spec, "--variant", variant, "--jobs", 1, thread_count=1)
    return round(result.cpu_seconds), run_directory


def score_words(case: str, run_directory: Path, variant: str = "base") -> str:
    """Return, as text, the suite's word-level scores for the predictions of `variant` in `run_directory`."""
    arguments = SUITE / "score_words.py", DATA / f"{case}.csv.gz", run_directory / "predictions.csv", variant
    scores = json.loads(time_command(sys.executable, *arguments).output)
    return ", ".join(f"{name} {value}" for name, value in scores.items())


def benchmark_pooling(cases: Sequence[str]) -> None:
    """Print the skill of learned pooling next to that of manual pooling."""
    print_row = start_table("Case", "Skill", "Manual pooling", "CPU seconds")
    for case, variant in (*((case, "base") for case in MANUAL_POOLING_SKILLS), ("casino_turns", "flat")):
        seconds, run_directory = train_case(case, variant)
        skill = score_run(case, run_directory, variant)["skill"]
        print_row(f"{case} {variant}", f"{skill:.3f}", MANUAL_POOLING_SKILLS[case], seconds)


def benchmark_words(word_cases: Sequence[str], variant: str, cases: Sequence[str]) -> None:
    """Print the word-level scores of `variant` on each of `word_cases`."""
    print_row = start_table("Case", "Scores", "CPU seconds")
    for case in word_cases:
        seconds, run_directory = train_case(case, variant)
        print_row(f"{case} {variant}", score_words(case, run_directory, variant), seconds)


def benchmark_spacy(cases: Sequence[str]) -> None:
    """Print the scores and times of spaCy on ewt."""
    python = os.environ.get("PEERS_PYTHON", sys.executable)
    script = Path(__file__).with_name("spacy_parser.py")
    output_directory = make_temporary_path()
    times = time_command(python, script, DATA / "ewt.csv.gz", output_directory, thread_count=1).parse_last_line()
    print_row = start_table("Peer", "Scores", "CPU seconds to its best", "In all")
    print_row("spaCy", score_words("ewt", output_directory), *map(round, times.values()))


def benchmark_scaling(cases: Sequence[str]) -> None:
    """Print the time and memory for simulated units of several numbers and lengths."""
    print_row = start_table("Rows", "Rows of a unit", "CPU seconds", "Peak MB")
    rng = np.random.default_rng(0)
    even_sizes = np.full(1000, 20)
    uneven_sizes = np.r_[np.full(5, 2000), np.full(2000, 5)]
    for unit_sizes in even_sizes, np.tile(even_sizes, 10), even_sizes * 10, np.full(100, 200), uneven_sizes:
        units = np.repeat(np.arange(len(unit_sizes)), unit_sizes)
        frame = pd.DataFrame(rng.normal(size=(len(units), 20))).add_prefix("x_").assign(unit=units)
        by_unit = frame.groupby("unit")
        frame = frame.assign(step=by_unit.cumcount(), row=by_unit.x_0.diff(), whole=by_unit.x_1.transform("first"))
        path = make_temporary_path("_simulated.parquet")
        frame.to_parquet(path)
        spec = make_temporary_path(".tg")
        spec.write_text(SCALING_SPEC.format(path.as_posix()))
        result, _ = time_run(spec, "--jobs", 1, thread_count=1)
        lengths = " or ".join(f"{size:,}" for size in np.unique(unit_sizes))
        print_row(f"{len(frame):,}", lengths, f"{result.cpu_seconds:.0f}", f"{result.peak_megabytes:.0f}")


PARTS = {
    "pooled": benchmark_pooling,
    "words": partial(benchmark_words, ["snips", "ewt"], "base"),
    "gated": partial(benchmark_words, ["ewt"], "gated"),
    "encoder": partial(benchmark_words, ["snips", "ewt"], "encoder"),
    "spacy": benchmark_spacy,
    "scaling": benchmark_scaling,
}

if __name__ == "__main__":
    run_benchmarks(__doc__, PARTS, ["pooled", "words"])
