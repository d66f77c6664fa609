"""Measures how often a verdict calls two equally good models different, and how often it detects a real gain.

Each trial simulates a new table and trains on it. The two equal models read one column in common, and each has columns
of its own that say as much about the label as the other's. The better model reads one more useful column.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sklearn
from scipy.signal import lfilter
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.tree import DecisionTreeRegressor

from taskgraph.evaluation.intervals import ALPHA, Estimate, Jackknife
from taskgraph.evaluation.task_scores import score_task
from taskgraph.storage.results import TaskResult

FOLD_COUNT = 5
PERIOD_COUNT = 3  # test periods of a time series
SEED_COUNT = 5
GOALS_PER_RUN = 20
TRAINING_FRACTION = 0.8  # Each seed holds out other groups, as taskgraph does for validation.
LEARNERS: dict[str, Callable[[int], Any]] = {
    "ridge": lambda seed: Ridge(),
    "strong ridge": lambda seed: Ridge(1000),
    "logistic": lambda seed: LogisticRegression(solver="liblinear"),
    "tree": lambda seed: DecisionTreeRegressor(max_depth=4, max_features=2, random_state=seed),
    "one pass of SGD": lambda seed: SGDRegressor(
        max_iter=1, tol=None, learning_rate="constant", eta0=0.03, random_state=seed
    ),
}


class Design(NamedTuple):
    """The parameters of a simulation."""

    learner: str
    row_count: int
    column_count: int  # that only one model reads
    signal: float  # the weight of those columns in the label: with 0 they are noise
    gain: float  # the weight of the column that only the better model reads
    group_size: int = 1  # rows in a group, which share half of their variance
    is_series: bool = False  # Rows are autocorrelated, and groups are blocks of adjacent rows.

    def __str__(self) -> str:
        rows = f"{self.row_count:,} rows"
        if self.is_series:
            rows += " of a series"
        elif self.group_size > 1:
            rows += f" in {self.row_count // self.group_size} groups"
        return f"{self.learner}, {rows}, {self.column_count} {'useful' if self.signal else 'noise'} columns"


DESIGNS = [
    Design("ridge", 100, 5, 0.5, 1),
    Design("ridge", 200, 40, 0.5, 1),
    Design("ridge", 300, 10, 0, 0.5),
    Design("ridge", 3000, 5, 0.5, 0.35),
    Design("ridge", 300, 5, 0.5, 1.2, group_size=20),
    Design("strong ridge", 300, 30, 0, 0.5),
    Design("logistic", 300, 10, 0.5, 1),
    Design("logistic", 400, 5, 0, 1, group_size=10),
    Design("tree", 500, 3, 0.5, 1),
    Design("one pass of SGD", 2000, 5, 0, 0.3),
    Design("ridge", 800, 5, 0.3, 0.8, group_size=25, is_series=True),
]
NET_DESIGN = Design("net = auto", 300, 5, 0.5, 1)


def simulate_table(design: Design, rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the inputs of the two equal models and of the better one, and the label."""
    values = rng.normal(size=(design.row_count, 2 * design.column_count + 3))
    if design.is_series:
        values = lfilter([0.6], [1, -0.8], values, axis=0)
    elif design.group_size > 1:
        group_effects = rng.normal(size=values[:: design.group_size].shape)
        values = (values + group_effects.repeat(design.group_size, 0)) / np.sqrt(2)
    common, extra, noise = values[:, :3].T
    first, second = np.hsplit(values[:, 3:], 2)
    signal = design.signal * (first + second).sum(1) / np.sqrt(design.column_count)
    label = common + signal + design.gain * extra + noise
    inputs = [np.column_stack(columns) for columns in ((common, first), (common, second), (common, second, extra))]
    return inputs, (label > 0).astype(float) if design.learner == "logistic" else label


def run_trial(design: Design, seed: int, model_count: int = 3) -> Iterator[tuple[str, list[Estimate]]]:
    """Yield each evaluation protocol, and the loss under it of each other model minus that of the first."""
    rng = np.random.default_rng([seed, design.row_count])
    classes = ("no", "yes") if design.learner == "logistic" else ()
    inputs, label = simulate_table(design, rng)
    groups = np.arange(design.row_count) // design.group_size
    if design.is_series:  # The first period, -1, is never tested.
        folds = np.arange(design.row_count) * (PERIOD_COUNT + 1) // design.row_count - 1
    else:
        folds = groups % FOLD_COUNT

    def find_training_rows(fold: int) -> np.ndarray:
        return folds < fold if design.is_series else folds != fold

    predictions = np.zeros((model_count, SEED_COUNT, design.row_count, 1, len(classes) or 1))
    for fold, repeat in np.ndindex(folds.max() + 1, SEED_COUNT):
        is_test = folds == fold
        training_groups = np.unique(groups[find_training_rows(fold)])
        is_training = np.isin(
            groups, rng.permutation(training_groups)[: round(TRAINING_FRACTION * len(training_groups))]
        )
        for model_predictions, x in zip(predictions, inputs, strict=False):
            model = LEARNERS[design.learner](rng.integers(2**31)).fit(x[is_training], label[is_training])
            output = model.predict_proba(x[is_test]) if classes else model.predict(x[is_test])[:, None]
            model_predictions[repeat, is_test, 0] = output

    metric = "log_loss" if classes else "rmse"
    for split, rows in ("folds", folds >= 0), ("holdout", folds == folds.max()):
        fold_codes = folds[rows] - folds[rows].min()
        training_sizes = [np.sum(find_training_rows(fold)) for fold in np.unique(folds[rows])]
        jackknife = Jackknife.from_groups(groups[rows], fold_codes, rows.sum() / np.mean(training_sizes))
        for seed_count in 1, SEED_COUNT:
            tasks = (
                TaskResult(("y",), classes, "", label[rows, None], predicted, np.full(predicted.shape[1:], 0.5), {}, {})
                for predicted in predictions[:, :seed_count, rows]
            )
            first_loss, *other_losses = (score_task(task, jackknife, metrics=[metric])[metric] for task in tasks)
            yield f"{split}, seeds = {seed_count}", [loss - first_loss for loss in other_losses]


def measure_rates(design: Design, trial_count: int) -> list[tuple[float, float]]:
    """Return the false positive rate and the power of each protocol. A fifth of the trials train the better model."""
    false_positives = defaultdict(list)
    true_positives = defaultdict(list)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for seed in range(trial_count):
            for protocol, (equal, *better) in run_trial(design, seed, 2 if seed % 5 else 3):
                false_positives[protocol].append(equal.interval.p < ALPHA)
                true_positives[protocol] += [estimate.interval.p < ALPHA and estimate.value < 0 for estimate in better]
    return [(np.mean(false_positives[protocol]), np.mean(true_positives[protocol])) for protocol in false_positives]


def measure_net_rates(design: Design, trial_count: int, split: str, seed_count: int) -> tuple[float, float]:
    """Return the false positive rate and the power in whole runs of `net = auto`, with one member.

    Each trial is a goal with its own columns, so that many train at once.
    """
    import taskgraph

    verdicts = []
    for first_goal in range(0, trial_count, GOALS_PER_RUN):
        goals = range(first_goal, first_goal + GOALS_PER_RUN)
        columns = {}
        statements_by_variant = defaultdict(list)
        for goal in goals:
            inputs, columns[f"y{goal}"] = simulate_table(design, np.random.default_rng([goal, design.row_count]))
            for name, x in zip(("base", "equal", "better"), inputs, strict=True):
                columns |= {f"{name}{goal}_{index}": column for index, column in enumerate(x.T)}
                statements_by_variant[name].append(f'input x{goal} = "{name}{goal}_*"')
        lines = [*statements_by_variant.pop("base"), *(f"task y{goal} <- x{goal}" for goal in goals)]
        for name, statements in statements_by_variant.items():
            lines += [f"variant {name} {{", *statements, "}"]
        lines += [f'data "simulated.csv" {{ split = {split} }}', f"train {{ members = 1, seeds = {seed_count} }}"]
        with tempfile.TemporaryDirectory() as directory:
            pd.DataFrame(columns).to_csv(Path(directory, "simulated.csv"), index=False)
            Path(directory, "nets.tg").write_text("\n".join(lines))
            run = taskgraph.load(Path(directory, "nets.tg")).run(out=Path(directory, "run"), jobs=1)
            verdicts.append(run.tables["differences"].query("goal != '(mean)' and metric == 'skill'"))
    equal, better = (pd.concat(verdicts).query(f"variant == '{name}'") for name in ("equal", "better"))
    return (equal.p < ALPHA).mean(), ((better.p < ALPHA) & (better.difference > 0)).mean()


def main() -> None:
    """Print the false positive rate and the power for each design."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--nets", action="store_true", help="train taskgraph's own nets, which takes longer")
    options = parser.parse_args()
    print("| Simulated design | Folds, 1 seed | Folds, 5 seeds | Holdout, 1 seed | Holdout, 5 seeds |")
    print("|---|--:|--:|--:|--:|")
    for design in [NET_DESIGN] if options.nets else DESIGNS:
        if options.nets:
            protocols = product(("folds", "holdout"), (1, SEED_COUNT))
            rates = [measure_net_rates(design, options.trials, *protocol) for protocol in protocols]
        else:
            rates = measure_rates(design, options.trials)
        cells = [f"{false_positive_rate:.1%} / {power:.0%}" for false_positive_rate, power in rates]
        print(f"| {design} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
