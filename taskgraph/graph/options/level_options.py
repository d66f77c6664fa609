"""The values of `per`, `pooling` and `context`, which relate a node to units: groups of rows, such as sentences."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from taskgraph.graph.options.option_model import Choice, OneOrMore, Quoted

Level = tuple[str, ...]  # the columns whose values together identify a unit, in lower case and sorted
ROW_LEVEL: Level = ()
Pooling = Literal["auto", "mean", "max", "sum", "attention", "last"]


def format_level(level: Level) -> str:
    """Format `level` for a message, as in `"patient" + "visit"`."""
    return " + ".join(f'"{column}"' for column in level) or "row"


class Context(Choice):
    """The unit whose other rows a node reads with each row."""

    variadic: ClassVar[str] = "columns"
    columns: Annotated[tuple[Quoted, ...], OneOrMore] = Field(
        min_length=1, description='name the column of the unit: whole("sentence")'
    )


class Whole(Context):
    """Each row is read together with all the rows of its unit, in order."""

    kind = "whole"


class Past(Context):
    """Each row is read after the earlier rows of its unit, and never depends on a later row."""

    kind = "past"
