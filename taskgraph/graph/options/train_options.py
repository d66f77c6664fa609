"""Options of `train` and `stage`."""

from typing import Annotated, Literal

from pydantic import Field

from taskgraph.graph.options.option_model import AsDictionary, Choice, OneOrMore, Options, OrAuto, make_choice_validator

MAX_EPOCHS = 100_000
MAX_SEEDS = 1000
MAX_MEMBERS = 100


class Adam(Choice):
    """Adam, as in PyTorch."""

    kind = "adam"
    positional = ("rate",)
    rate: float = Field(0.001, gt=0)
    beta2: float = Field(0.999, gt=0, lt=1)


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    kind = "adamw"
    decay: float = Field(0.01, ge=0)


class Sgd(Choice):
    """Stochastic gradient descent."""

    kind = "sgd"
    positional = ("rate",)
    rate: float = Field(0.01, gt=0)
    momentum: float = Field(0, ge=0, lt=1)


class Constant(Choice):
    """A constant learning rate."""

    kind = "constant"


class Cosine(Choice):
    """Cosine decay of the learning rate to zero over the stage's epochs."""

    kind = "cosine"


class Halve(Choice):
    """Exponential decay of the learning rate, with this half-life in epochs."""

    kind = "halve"
    positional = ("epochs",)
    epochs: float = Field(gt=0, description="give the half-life of the learning rate in epochs: halve(20)")


Optimizer = Adam | Sgd
Schedule = Constant | Cosine | Halve
Metric = Literal[
    "loss",
    "auroc", "auprc", "brier", "sensitivity", "specificity", "ppv", "npv", "positive_f1",
    "accuracy", "precision", "recall", "f1", "weighted_f1", "kappa", "log_loss",
    "mae", "rmse", "r2", "r", "spearman", "ccc",
]  # fmt: skip


class StageOptions(Options):
    """The options of a `stage` statement. `train` sets their defaults."""

    epochs: Annotated[int | None, OrAuto] = Field(
        None, ge=1, le=MAX_EPOCHS, description="The maximum number of passes over the rows."
    )
    batch: Annotated[int | None, OrAuto] = Field(None, ge=1, description="The batch size, in rows.")
    optimizer: Annotated[Optimizer | None, make_choice_validator(Adam, AdamW, Sgd, none="auto"), AsDictionary] = Field(
        None, description="`adam(rate)`, `adamw(rate)` or `sgd(rate)`."
    )
    schedule: Annotated[Schedule, make_choice_validator(Constant, Cosine, Halve), AsDictionary] = Field(
        default_factory=Cosine, description="`constant`, `cosine` or `halve(epochs)`."
    )
    patience: Annotated[float | None, OrAuto] = Field(
        None, ge=1, allow_inf_nan=True, description="Stop after this many epochs without improvement."
    )
    best: Annotated[Metric | None, OrAuto] = Field(
        None,
        description="The validation metric that picks the epoch to keep. `auto` is `loss`, or `accuracy` for words.",
    )


class TrainOptions(StageOptions):
    """The options of the `train` statement."""

    seeds: int = Field(1, ge=1, le=MAX_SEEDS, description="Repeats of the whole experiment, on the same test rows.")
    members: Annotated[int | None, OrAuto] = Field(
        None,
        ge=1,
        le=MAX_MEMBERS,
        description="Models whose outputs are averaged. `auto` is 5, or 1 for a tuned encoder or words in context.",
    )
    goal: Annotated[tuple[str, ...], OneOrMore] = Field(
        (), description="The tasks whose scores matter; by default those that feed no other."
    )
