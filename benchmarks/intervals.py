"""Measures how often the 95% intervals of scores cover the true value, and how often equal subgroups show a gap.

The data is simulated, and the model is fixed: calibration.py measures what training adds. It takes about a minute.
"""

import argparse
from collections import defaultdict

import numpy as np
from scipy.special import expit

from taskgraph.evaluation.intervals import ALPHA, Jackknife
from taskgraph.evaluation.task_scores import Scores, score_task
from taskgraph.storage.results import TaskResult

DESIGNS = {"100 rows": (100, 1), "1,000 rows": (1000, 1), "30 groups of 20": (30, 20)}  # (group count, group size)
CLASSIFICATION_METRICS = "auroc", "auprc", "brier", "sensitivity", "specificity", "ppv", "weighted_f1", "kappa"
REGRESSION_METRICS = "r2", "r", "spearman", "ccc"
GAP_METRICS = "false_negative_rate", "false_positive_rate", "auroc"
SUBGROUP_FRACTION = 0.2  # of the groups
POPULATION_SIZE = 1_000_000  # rows on which the true scores are computed


def simulate_tasks(group_count: int, group_size: int, rng: np.random.Generator) -> tuple[TaskResult, TaskResult]:
    """Return a binary task with a fifth of its rows positive, and a regression. Half the variance is between groups."""
    group_effects = rng.normal(size=(2, group_count, 1))
    row_effects = rng.normal(size=(2, group_count, group_size))
    signal, noise = (group_effects + row_effects).reshape(2, -1, 1) / 2**0.5
    values = signal + 0.8 * noise
    labels = (values > 1.08).astype(float)
    positive_probabilities = expit(2 * signal - 2)
    probabilities = np.stack([1 - positive_probabilities, positive_probabilities], 2)
    classification = TaskResult(
        ("y",), ("no", "yes"), "", labels, probabilities[None], probabilities, {}, {}, positive=1
    )
    regression = TaskResult(("y",), (), "", values, signal[None, :, :, None], signal[..., None], {}, {})
    return classification, regression


def score_tasks(classification: TaskResult, regression: TaskResult, jackknife: Jackknife) -> Scores:
    """Return the scores of both tasks, by metric."""
    classification_scores = score_task(classification, jackknife, metrics=CLASSIFICATION_METRICS)
    return classification_scores | score_task(regression, jackknife, metrics=REGRESSION_METRICS)


def measure_rates(
    group_count: int, group_size: int, true_scores: Scores, repeat_count: int, rng: np.random.Generator
) -> dict[str, float]:
    """Return each metric's coverage of `true_scores`, and its rate of false gaps, over `repeat_count` test sets."""
    groups = np.arange(group_count).repeat(group_size)
    jackknife = Jackknife.from_groups(groups, np.zeros_like(groups))
    is_in_subgroup = groups < SUBGROUP_FRACTION * group_count
    outcomes = defaultdict(list)
    for _ in range(repeat_count):
        classification, regression = simulate_tasks(group_count, group_size, rng)
        for name, estimate in score_tasks(classification, regression, jackknife).items():
            interval = estimate.interval
            if np.isfinite(interval.margin):
                outcomes[f"{name}: covered"].append(interval.low <= true_scores[name].value <= interval.high)
        subgroup_scores, other_scores, overall_scores = (
            score_task(
                classification, Jackknife(jackknife.row_blocks[rows], jackknife.folds, 1), None, rows, GAP_METRICS
            )
            for rows in (np.flatnonzero(is_in_subgroup), np.flatnonzero(~is_in_subgroup), slice(None))
        )
        for name in GAP_METRICS:
            gap = subgroup_scores[name].compute_gap(other_scores[name], overall_scores[name])
            outcomes[f"{name}: false gaps"].append(gap.interval.p < ALPHA)
    return {name: np.mean(values) for name, values in outcomes.items()}


def main() -> None:
    """Print the rates for each of `DESIGNS`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repeats", type=int, nargs="?", default=1000, help="test sets of each size")
    repeat_count = parser.parse_args().repeats
    rng = np.random.default_rng(0)
    single_block = Jackknife(np.zeros(POPULATION_SIZE, int), np.zeros(1, int), 1)
    true_scores = score_tasks(*simulate_tasks(POPULATION_SIZE, 1, rng), single_block)
    cells_by_row = defaultdict(list)
    for group_count, group_size in DESIGNS.values():
        for name, rate in measure_rates(group_count, group_size, true_scores, repeat_count, rng).items():
            cells_by_row[name].append(f"{rate:.1%}")
    for name, cells in {"": DESIGNS, "---": ["--:"] * len(DESIGNS), **cells_by_row}.items():
        print("|", " | ".join([name, *cells]), "|")


if __name__ == "__main__":
    main()
