"""Options of `layer` and `task`."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, override

from pydantic import Field, PlainValidator, field_validator, model_validator

from taskgraph.diagnostics import format_list, make_error
from taskgraph.graph.options.level_options import Context, Past, Pooling, Whole
from taskgraph.graph.options.option_model import (
    AsDictionary,
    Choice,
    Fraction,
    OneOrMore,
    Options,
    OrAuto,
    OrNone,
    Quoted,
    make_choice_validator,
)
from taskgraph.graph.options.threshold_options import Threshold
from taskgraph.graph.registry import CustomNet, OrCustomLoss, OrCustomNet
from taskgraph.syntax import tree

MAX_WIDTH = 65_536  # neurons in a hidden layer
MAX_DEPTH = 200  # hidden layers in an `mlp`
UNLABELLED = "_"  # in cut points, the name of an interval whose rows get no label


class Auto(Choice):
    """The default net, which adapts to the size and kind of the data."""

    kind = "auto"
    width: Annotated[int | None, OrAuto] = Field(None, ge=1, le=MAX_WIDTH, description="Neurons in the hidden layer.")
    dropout: Annotated[float | None, OrAuto] = Field(None, ge=0, le=0.99)
    blend: Annotated[bool | None, OrAuto] = Field(
        None, description="Blend a task's prediction with trees and a second net. `auto` does so for goals."
    )
    trees: bool = Field(True, description="`false` leaves trees out of the blend, and their rules out of the net.")
    shrink: bool = Field(
        True, description="Shrink a goal toward the constant baseline if a few groups show no clear gain."
    )

    @override
    def to_spec(self, include_defaults: bool) -> str:
        return super().to_spec(include_defaults=False)  # nearly every node has this net, so keep it short


class GradientFreeNet(Choice):
    """Options of a learner that is fitted without a gradient. It has no hidden layer, and only a task can have it."""


class Trees(GradientFreeNet):
    """Gradient-boosted trees, for a task. They pass back no gradient, so they train before the tasks that read them."""

    kind = "trees"
    rate: Annotated[float | None, OrAuto] = Field(
        None, gt=0, le=1, description="The learning rate. `auto` is 0.07, and up to 0.2 for many rows and classes."
    )
    rounds: int = Field(
        1000, ge=1, le=100_000, description="The maximum number of boosting rounds, with early stopping."
    )
    leaves: int = Field(32, ge=2, le=4096, description="The maximum number of leaves in a tree.")
    depth: int = Field(8, ge=1, le=64, description="The maximum depth of a tree.")
    leaf_rows: int = Field(20, ge=1, description="The minimum rows in a leaf; never over 5% of the labelled rows.")
    column_share: Annotated[float | None, OrAuto] = Field(
        None, gt=0, le=1, description="The fraction of features that a tree may use. `auto` is 0.6, or less if wide."
    )
    row_share: float = Field(0.8, gt=0, le=1, description="The fraction of rows that a tree is fitted on.")
    l2: float = Field(3, ge=0, description="The L2 penalty on leaf values.")
    random_cuts: bool = Field(False, description="Try one random threshold for each feature, as extra trees do.")


class Linear(Choice):
    """No hidden layer."""

    kind = "linear"


class Mlp(Choice):
    """Hidden layers of these widths; a task adds its output layer."""

    kind = "mlp"
    variadic = "widths"
    widths: tuple[Annotated[int, Field(ge=1, le=MAX_WIDTH)], ...] = Field(
        max_length=MAX_DEPTH, description="give the width of each hidden layer: mlp(64, 32)"
    )
    activation: Literal["relu", "gelu", "silu", "tanh", "sigmoid"] = "relu"
    dropout: float = Field(0, ge=0, le=0.99)
    batchnorm: bool = False


def _read_tune(value: Any) -> int | str:
    """Read the `value` of `tune` as a keyword or a number of blocks. 0 becomes "none"."""
    if value in ("auto", "none", "all"):
        return str(value)
    if not str(value).isdecimal():
        raise ValueError("write `auto`, `none`, `all`, or how many of the top blocks train")
    return int(value) or "none"


class Pretrained(Choice):
    """A pretrained encoder over the node's one text, image or audio input. Its other feeds join after the encoder."""

    kind = "pretrained"
    positional = ("model",)
    model: Quoted = Field(
        description='name a Hugging Face model or a directory: pretrained("sentence-transformers/all-MiniLM-L6-v2")'
    )
    tune: Annotated[int | Literal["auto", "none", "all"], PlainValidator(_read_tune)] = Field(
        "auto",
        description="How many of the top blocks train. `auto` depends on the labels, the encoder and the device.",
    )
    rate: Annotated[float | None, OrAuto] = Field(None, gt=0, description="The peak learning rate of the top block.")
    blend: bool = Field(
        True, description="Blend predictions with a model of a text's terms and, for few labels, a linear model."
    )


NetChoice = Annotated[
    Auto | Linear | Mlp | Trees | Pretrained | CustomNet,
    make_choice_validator(Auto, Linear, Mlp, Trees, Pretrained),
    OrCustomNet,
    AsDictionary,
]


class TTest(Choice):
    """Keep the features whose p-value is below `p`, or the `top` best."""

    kind = "ttest"
    positional = ("p",)
    p: float | None = Field(None, gt=0, le=1)
    top: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _check_one_criterion(self) -> Self:
        if (self.p is None) == (self.top is None):
            raise ValueError("write ttest(0.05) or ttest(top = 50)")
        return self


@dataclass(frozen=True)
class CutPoints:
    """Classes binned from a number: `names[i]` holds the values in `[edges[i - 1], edges[i])`."""

    names: tuple[str, ...]
    edges: tuple[float, ...]
    written: str  # the text in the spec

    def __str__(self) -> str:
        return self.written


Classes = CutPoints | Literal["median"] | tuple[str, ...] | None


def _read_classes(value: Any) -> Classes:
    """Read the `value` of `classes` as cut points, a list of class names, `median` or `none`."""
    if isinstance(value, tree.Chain):
        return _read_cut_points(value)
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        if len(value) < 2 or len(set(value)) < len(value):
            raise ValueError("list at least two classes, each once")
        return tuple(map(str, value))
    if value in ("median", "none"):
        return "median" if value == "median" else None
    raise ValueError("write `low < 3 <= high`, `median`, or a list such as [low, high]")


def _read_cut_points(chain: tree.Chain) -> CutPoints:
    """Read `chain`, such as `low < 3 <= high`. A cut point that belongs to the lower class moves up by one ulp."""
    hint = "classes and numbers alternate: low < 3 <= mid <= 5 < high"
    names = [item.text for item in chain.items[::2] if isinstance(item, tree.Atom)]
    cuts = [float(item.text) for item in chain.items[1::2] if isinstance(item, tree.Number)]
    if len(names) != len(cuts) + 1 or len(names) + len(cuts) != len(chain.items):
        raise make_error("these are not cut points between classes", chain.span, hint)
    edges = []
    for cut, left_operator, right_operator in zip(cuts, chain.comparisons[::2], chain.comparisons[1::2], strict=True):
        if left_operator == right_operator:
            message = (
                f"the value {cut:g} is in {'both classes' if left_operator == '<=' else 'neither class'} beside it"
            )
            raise make_error(message, chain.span, "write `<` on one side of each number and `<=` on the other")
        edges.append(cut if left_operator == "<" else math.nextafter(cut, math.inf))
    if any(low >= high for low, high in pairwise(edges)):
        cuts_text = format_list(f"{cut:g}" for cut in cuts)
        raise make_error(f"`classes` cut points must be strictly increasing, got {cuts_text}", chain.span, hint)
    if len(set(names) - {UNLABELLED}) < 2:
        raise make_error("there must be at least two classes", chain.span, hint)
    return CutPoints(tuple(names), tuple(edges), tree.format_value(chain))


class LayerOptions(Options):
    """The options of a `layer` statement, which a task has too."""

    net: NetChoice = Field(
        default_factory=Auto, description="The network: `auto`, `linear`, `mlp(...)`, `trees` or `pretrained(...)`."
    )
    per: Annotated[tuple[Quoted, ...], OneOrMore, OrNone] = Field(
        (), description="The columns that name a unit, if the node has one output for each unit and not for each row."
    )
    pooling: Annotated[tuple[Pooling, ...], OneOrMore] = Field(
        ("auto",), min_length=1, description="How feeds from a finer level are pooled over a unit. `auto` is learned."
    )
    context: Annotated[Context | None, make_choice_validator(Whole, Past, none="none"), AsDictionary] = Field(
        None, description="Read each row together with the other rows of a unit."
    )

    @field_validator("pooling")
    @classmethod
    def _check_pooling(cls, kinds: tuple[Pooling, ...]) -> tuple[Pooling, ...]:
        if "auto" in kinds and len(kinds) > 1:
            raise ValueError("write `auto` alone, or list the others")
        return tuple(dict.fromkeys(kinds))


class TaskOptions(LayerOptions):
    """The options of a `task` statement."""

    label: Quoted | None = Field(None, description="The label's column, or a wildcard; the task's name by default.")
    classes: Annotated[Classes, PlainValidator(_read_classes)] = Field(
        None, description="Cut points, `median`, or the classes in order."
    )
    loss: Annotated[
        Literal["auto", "cross_entropy", "ordinal", "focal", "mse", "mae", "huber", "pointer", "tree"], OrCustomLoss
    ] = Field("auto", description="`auto` is `cross_entropy` for classes and `mse` for values.")
    weight: Annotated[float | None, OrAuto] = Field(
        None,
        gt=0,
        description="The weight in a stage's mean loss. `auto` is 1, or less for a scarce label on `net = auto`.",
    )
    balance: Literal["none", "weights", "oversample", "undersample"] = Field(
        "none", description="How class imbalance is corrected."
    )
    positive: Annotated[str | None, OrAuto] = Field(
        None,
        description="The class that sensitivity, AUPRC and `threshold` are about. `auto` is 1 or yes, or the rarer.",
    )
    threshold: Threshold = Field(None, description="The probability at or above which `positive` is predicted.")
    interval: Fraction | None = Field(
        None, description="Give each value an interval that covers this fraction of new rows."
    )
    clip: bool = Field(True, description="Keep predicted values and intervals within the label's inferred range.")
    select: Annotated[TTest | None, make_choice_validator(TTest, none="none"), AsDictionary] = Field(
        None, description="Feature selection on each input that feeds the task directly."
    )
    labelled: float = Field(1, gt=0, le=1, description="Use the labels of only this fraction of the training groups.")
    epsilon: float | None = Field(
        None, allow_inf_nan=True, description="Later stages keep the loss within this factor of the reference."
    )
    reference: Literal["best", "pretrained", "previous"] = Field("best", description="What `epsilon` multiplies.")
    gate_on: Literal["validation", "train"] = Field("validation", description="The rows on which the gate measures.")
    gate_every: Annotated[int | None, OrAuto] = Field(
        None,
        ge=1,
        description="Steps between the gate's checks. `auto` is 1, or half an epoch for an encoder or a parser.",
    )
    enforce: Literal["revert", "spare"] = Field(
        "spare",
        description="`spare` adds neurons to `auto` layers, so that the gate blocks no other task.",
    )
    frozen: bool = Field(False, description="After its first stage, freeze the task and all that is upstream.")

    @field_validator("epsilon")
    @classmethod
    def _check_epsilon(cls, epsilon: float) -> float:
        if not epsilon >= 1:  # NaN fails too
            raise ValueError("epsilon is at least 1; to keep the task as it is, write `frozen = true`")
        return epsilon

    @property
    def fixed_weight(self) -> float | None:
        """The weight of the loss, or None if it is chosen from the data."""
        default_weight = None if isinstance(self.net, Auto | Pretrained) else 1
        return self.weight or default_weight

    @property
    def is_gated(self) -> bool:
        """Whether the gate enforces a finite `epsilon` on the task."""
        return self.epsilon is not None and math.isfinite(self.epsilon) and not self.frozen
