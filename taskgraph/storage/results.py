"""The results of a run, as plain arrays. Reporting reads nothing else."""

from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from taskgraph.diagnostics import Diagnostic
from taskgraph.graph.plan import Plan, Spec
from taskgraph.metrics import safe_divide
from taskgraph.metrics.decisions import DecisionRule, find_minority_class
from taskgraph.metrics.decoding import Sequences
from taskgraph.schema import saved_as

if TYPE_CHECKING:
    from taskgraph.training.gate_record import GateRecord

ALL_KNOWN = "*"  # in `TaskResult.if_known`: every intermediate task at once


@saved_as("PhaseRecord", stage="stage", kept_epoch="best_epoch", curves="curves")
@dataclass(frozen=True)
class PhaseRecord:
    """The learning curves of one training phase, and the epoch whose weights were kept."""

    stage: str
    best_epoch: int
    curves: dict[str, dict[str, np.ndarray]]  # as in `FitResult`; the branches of an `each` are named task/feed


@saved_as(
    "ModelRecord",
    fold="fold",
    seed="seed",
    member="member",
    phases="phases",
    gates="gates",
    validation="validation",
    failure="failure",
    predictions="predictions",
    candidate="candidate",
    candidate_losses="candidate_losses",
    kept="shrinkage_factors",
    thresholds="thresholds",
)
@dataclass(frozen=True)
class ModelRecord:
    """The training history of one replica, which is a fold, a seed and a member."""

    fold: str
    seed: int
    member: int
    phases: list[PhaseRecord]
    gates: dict[str, GateRecord]  # the state of each active constraint in the saved model
    validation: dict[str, float]  # each goal's log-loss or squared error on this member's validation rows
    failure: str = ""  # why its training failed, if it did
    # Its predictions on the test rows by scenario and task, kept only until the members are averaged. The scenario
    # ("", "") is the ordinary one. For ("known", task) and ("hard", task), see `TaskResult.if_known` and `if_hard`.
    # ("threshold", "") and ("interval", "") hold the thresholds and interval parameters for those rows.
    predictions: dict[tuple[str, str], dict[str, np.ndarray]] = field(default_factory=dict)
    candidate: int = 0  # the candidate that its seed and fold selected
    # With `choose`: by setting, the validation loss of this member of each candidate (a geometric mean over goals).
    # It is NaN if the candidate had stopped, and infinite if its training failed.
    candidate_losses: dict[str, float] = field(default_factory=dict)
    # For a goal that could be shrunk: the factor applied to its predictions' distance from the baseline.
    shrinkage_factors: dict[str, float] = field(default_factory=dict)
    thresholds: dict[str, np.ndarray] = field(default_factory=dict)  # by task, for each column of its label


@saved_as(
    "TaskResult",
    columns="columns",
    classes="classes",
    loss="loss",
    truth="targets",
    predicted="predicted",
    baseline="baseline",
    if_known="if_known",
    if_hard="if_hard",
    balanced="balanced",
    is_series="is_series",
    weights="weights",
    positive="positive",
    ordered="ordered",
    thresholds="thresholds",
    intervals="intervals",
    sequences="sequences",
    attached="attached",
)
@dataclass(frozen=True)
class TaskResult:
    """The labels and predictions of one task on the test rows."""

    columns: tuple[str, ...]  # several for a wildcard label
    classes: tuple[str, ...]  # empty for regression
    loss: str  # "a or b" where folds chose differently
    targets: np.ndarray  # (row, column): a class index or a value, and NaN for no label
    predicted: np.ndarray  # (seed, row, column, class), the mean of the members; regression has one "class"
    baseline: np.ndarray  # (row, column, class): the class priors or the mean of the row's training rows
    # For a goal, by an upstream task (or ALL_KNOWN): what `predicted` would be if that task passed on its true label
    # (`if_known`) or its most probable class (`if_hard`), instead of its prediction.
    if_known: dict[str, np.ndarray]
    if_hard: dict[str, np.ndarray]
    balanced: bool = False  # whether its class is chosen as if all were equally common
    is_series: bool = False  # whether its folds are periods, whose label means may differ
    weights: np.ndarray | None = None  # of each row, if they are not equal
    positive: int | None = None  # the class for sensitivity and similar metrics; by default the minority class
    ordered: bool = False  # whether the classes have an order
    thresholds: np.ndarray | None = None  # (seed, row, column), with `threshold`
    intervals: np.ndarray | None = None  # (seed, row, column, 5), with `interval`; see `compute_interval_bounds`
    sequences: Sequences | None = None  # where the classes of a sequence's rows are chosen together
    attached: np.ndarray | None = None  # (seed, row), for a task with an `at`: whether the pointer picks the right row

    def __post_init__(self) -> None:
        if self.positive is None and len(self.classes) == 2:
            object.__setattr__(self, "positive", find_minority_class(self.targets))

    @property
    def by_seed(self) -> dict[str, np.ndarray]:
        """The arrays that are indexed by seed and row, under the keys of a member's state."""
        arrays = {"predicted": self.predicted, "threshold": self.thresholds, "interval": self.intervals}
        return {name: array for name, array in arrays.items() if array is not None}

    @cached_property
    def _decoded(self) -> np.ndarray:
        """The jointly decoded classes of each seed."""
        assert self.sequences
        undecoded = replace(self, sequences=None)
        return np.array(
            [
                undecoded.get_decision_rule(seed)
                .from_sequences(self.sequences, self.classes, probabilities)
                .decoded_classes
                for seed, probabilities in enumerate(self.predicted)
            ]
        )

    def copy_without_predictions(self) -> TaskResult:
        """Return a copy for another model of the same labels. The caller overwrites the arrays of `by_seed`."""
        return replace(
            self,
            predicted=copy(self.predicted),
            thresholds=copy(self.thresholds),
            intervals=copy(self.intervals),
            if_known={},
            if_hard={},
            attached=None,
        )

    def get_decision_rule(
        self, seed: int | slice = slice(None), rows: np.ndarray | slice = slice(None)
    ) -> DecisionRule:
        """Return the rule that turns `predicted[seed, rows]` into decisions."""
        if self.sequences:
            positions = self.sequences.positions[rows] if self.sequences.is_pointer else None
            return DecisionRule(decoded_classes=self._decoded[seed, rows], positions=positions)
        class_weights = safe_divide(np.ones(1), self.baseline[rows], 0) if self.balanced else None
        thresholds = None if self.thresholds is None else self.thresholds[seed, rows]
        intervals = None if self.intervals is None else self.intervals[seed, rows]
        return DecisionRule(class_weights, self.positive, thresholds, intervals)


@saved_as(
    "Importance",
    task="task",
    kind="kind",
    name="name",
    word="word",
    toward="toward",
    value="value",
    error="standard_error",
    freedom="degrees_of_freedom",
    rows="rows",
)
@dataclass(frozen=True)
class Importance:
    """The skill that a task loses on test rows when a part of what it reads is shuffled or removed."""

    task: str
    kind: str  # input, task, column or word
    name: str  # for a word, that of its column
    word: str
    toward: str  # for a word: the class that it favours, or whether it makes a value higher or lower
    value: float
    standard_error: float
    degrees_of_freedom: int  # of the standard error
    rows: int


@saved_as(
    "VariantResult",
    plan="plan",
    table="table",
    digest="digest",
    rows="rows",
    ids="ids",
    groups="groups",
    folds="folds",
    by="by",
    tasks="tasks",
    models="models",
    training_rows="training_rows",
    baselines="baselines",
    importance="importance",
)
@dataclass(frozen=True)
class VariantResult:
    """The results of one variant. Arrays have an entry for each test row, in table order; `split = none` has none."""

    plan: Plan
    table: str  # the file's name
    digest: str  # a hash of the table, and of the files and encoders that are read with it
    rows: np.ndarray  # indices in the table; variants with the same `digest` and `rows` can be paired
    ids: np.ndarray
    groups: np.ndarray  # codes; each row is its own group where the spec names none
    folds: np.ndarray  # names
    by: dict[str, np.ndarray]  # each column's category names, "" for blank
    tasks: dict[str, TaskResult]
    models: list[ModelRecord]
    training_rows: float  # the mean over folds, validation rows included
    baselines: dict[str, dict[str, TaskResult]] = field(default_factory=dict)  # of `--baselines`, by name and goal
    importance: list[Importance] = field(default_factory=list)  # measured only for a run's first variant

    @property
    def baseline_variants(self) -> list[VariantResult]:
        """The baselines as variants that have only the goals, and no saved models."""
        plans = {name: replace(self.plan, name=f"{name} (baseline)", sweep=None) for name in self.baselines}
        return [
            replace(self, plan=plans[name], tasks=tasks, models=[], baselines={})
            for name, tasks in self.baselines.items()
        ]


@dataclass(frozen=True)
class Results:
    """The results of every variant of a run."""

    spec: Spec
    variants: dict[str, VariantResult]
    warnings: list[Diagnostic]
    versions: dict[str, str]
    seconds: float
    directory: Path
    failed: dict[str, str] = field(default_factory=dict)  # why each variant that is not in `variants` has no result

    @property
    def with_baselines(self) -> list[VariantResult]:
        """The variants, followed by their baselines as variants."""
        baselines = [baseline for variant in self.variants.values() for baseline in variant.baseline_variants]
        return [*self.variants.values(), *baselines]
