"""Measures what each part of the defaults is worth, by training `base` without it. See docs/quality.md.

ingredients  the parts of the nets, on four small cases
scarcer      the same on cebab_scarce with 30% of its labels
tables       the parts of the blend, on three ordinary tables
"""

import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from unittest.mock import patch

from harness import copy_suite_spec, make_temporary_path, run_benchmarks, score_run, start_table, time_command


def build_nonperiodic_learners(*arguments):
    """Return the learners of `build_blend_learners`, without the periodic net."""
    from taskgraph.models.auto_defaults import build_blend_learners

    return {name: learner for name, learner in build_blend_learners(*arguments).items() if name != "periodic"}


# Each ablation is an argument of `--set`, or the values to patch, by their path under `taskgraph`.
NET_ABLATIONS = {
    "nothing": {},
    "rule features": {"models.auto_defaults.MAX_RULE_TREES": 0},
    "normalized gradient steps": {
        "models.learners.adaptive.TERMS_STEP": None,
        "models.learners.adaptive.DENSE_STEP": None,
    },
    "dropout": {"models.auto_defaults.INPUT_DROPOUT": 0},
    "character n-grams": {"features.sources.text_source.CHARACTER_NGRAM_LENGTHS": range(99, 100)},
    "rescaled predictions": {"models.learners.adaptive.FEED_GAIN": 1},
    "weights by label count": "defaults.task.weight=1",
    "members": "train.members=1",
}
BLEND_ABLATIONS = {
    "the blend": "defaults.task.net=auto(blend = false)",
    "fitted blend weights": {"models.learners.blend.WEIGHT_PRIOR_STD": 1e-4},
    "trees": {"models.auto_defaults.MAX_TREE_OUTPUTS": 0},
    "trees with random thresholds": {"models.auto_defaults.MAX_RANDOM_TREES_ROWS": 0},
    "the periodic net": {"models.blending.build_blend_learners": build_nonperiodic_learners},
    "its periodic embeddings": {"models.auto_defaults.MAX_PERIODIC_FEATURES": 0},
    "its tail compression": {"models.learners.periodic.LINEAR_RANGE": 1e3},
    "the log link": {"models.learners.log_link.MIN_SKEWNESS": math.inf},
    "target encoding": {"models.trees.term_columns.MIN_RARE_FRACTION": 2},
}
NET_CASES = "argquality", "cardiotocography", "open_deception", "cebab_scarce"
BLEND_CASES = "bike", "flights", "steel_plates"
FEWER_LABELS = "\ntask rating { labelled = 0.3 }\n"


def score_ablation(ablation: str, case: str, extra_statements: str = "") -> dict[str, float]:
    """Train `case` with `ablation` and `extra_statements` in a new process, and return its scores."""
    spec = copy_suite_spec(case, extra_statements)
    run_directory = make_temporary_path()
    time_command(sys.executable, __file__, "--train", ablation, spec, run_directory, thread_count=1)
    return score_run(case, run_directory)


def benchmark_nets(cases: Sequence[str], extra_statements: str = "") -> None:
    """Print the skill on `cases` with each of `NET_ABLATIONS`."""
    cases = cases or NET_CASES
    print_row = start_table("Skill without", *cases)
    for ablation in NET_ABLATIONS:
        print_row(ablation, *(f"{score_ablation(ablation, case, extra_statements)['skill']:.3f}" for case in cases))


def benchmark_blend(cases: Sequence[str]) -> None:
    """Print the relative change in loss on `cases` with each of `BLEND_ABLATIONS`."""
    cases = cases or BLEND_CASES
    print_row = start_table("Change in loss without", *cases)
    default_losses = {case: score_ablation("nothing", case)["loss"] for case in cases}
    for ablation in BLEND_ABLATIONS:
        changes = [score_ablation(ablation, case)["loss"] / default_losses[case] - 1 for case in cases]
        print_row(ablation, *(f"{change:+.1%}" for change in changes))


def train_with_ablation(ablation: str, spec: str, run_directory: str) -> None:
    """Train the base variant of `spec` in this process, with `ablation` applied."""
    from taskgraph.cli.main import app

    change = (NET_ABLATIONS | BLEND_ABLATIONS)[ablation]
    arguments = ["run", spec, "--out", run_directory, "--variant", "base", "--jobs", "1"]
    with ExitStack() as patches:
        if isinstance(change, str):
            arguments += ["--set", change]
        else:
            for name, value in change.items():
                patches.enter_context(patch(f"taskgraph.{name}", value))
        app(arguments)


PARTS = {
    "ingredients": benchmark_nets,
    "scarcer": lambda cases: benchmark_nets(["cebab_scarce"], FEWER_LABELS),
    "tables": benchmark_blend,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train_with_ablation(*sys.argv[2:])
    else:
        run_benchmarks(__doc__, PARTS, PARTS)
