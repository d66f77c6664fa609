"""The values of a task's `threshold`."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from taskgraph.graph.options.option_model import Choice, Fraction, resolve_choice
from taskgraph.syntax import tree


class Sensitivity(Choice):
    """The threshold that reaches this sensitivity (recall of the positive class) on the validation rows."""

    kind = "sensitivity"
    positional = ("share",)
    share: Fraction = Field(description="give the fraction of positive rows to detect: sensitivity(0.9)")


class BestF1(Choice):
    """The threshold with the best F1 of the positive class, on the validation rows."""

    kind = "f1"


def _read_threshold(value: Any) -> float | Sensitivity | BestF1:
    if isinstance(value, tree.Call | Choice) or value in (Sensitivity.kind, BestF1.kind):
        return resolve_choice(value, (Sensitivity, BestF1))
    try:
        if 0 < float(value) < 1:
            return float(value)
    except TypeError, ValueError:
        pass
    raise ValueError("write a probability between 0 and 1, `sensitivity(0.9)` or `f1`")


Threshold = Annotated[Fraction | Sensitivity | BestF1 | None, PlainValidator(_read_threshold)]
