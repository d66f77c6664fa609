"""Options of `data`: which rows are used, and how they are split."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, override

from pydantic import Field, WrapValidator, field_validator

from taskgraph.diagnostics import make_error
from taskgraph.graph.options.option_model import (
    AsDictionary,
    BareWord,
    Choice,
    Fraction,
    OneOrMore,
    OrNone,
    Quoted,
    format_spec_value,
    make_choice_validator,
)
from taskgraph.graph.options.read_options import ReadOptions
from taskgraph.syntax import tree

MAX_FOLDS = 1000


class _SizeOrColumn(Choice):
    """A split that takes a number, or the quoted name of a column."""

    column: Quoted | None = Field(None, description="The column that assigns each row to a part of the split.")

    @classmethod
    def model_validate(cls, fields: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Validate `fields`, reading a quoted first argument as `column`."""
        size_field = cls.positional[0]
        if isinstance(fields.get(size_field), str) and not isinstance(fields[size_field], BareWord):
            fields["column"] = fields.pop(size_field)
        return super().model_validate(fields, **kwargs)

    @classmethod
    @override
    def from_call(cls, call: tree.Call) -> Self:
        if call.items and isinstance(call.items[0], tree.Word):
            hint = f'a column goes in quotes: {cls.kind}("{call.items[0].text}")'
            raise make_error(f"`{cls.kind}` takes a number or a column", call.items[0].span, hint)
        return super().from_call(call)

    @override
    def to_spec(self, include_defaults: bool) -> str:
        return f"{self.kind}({format_spec_value(self.column)})" if self.column else super().to_spec(include_defaults)


class Folds(_SizeOrColumn):
    """Cross-validation over `k` folds, or over the values of a column."""

    kind = "folds"
    positional = ("k",)
    k: int = Field(5, ge=2, le=MAX_FOLDS)


class Holdout(_SizeOrColumn):
    """One test set: a fraction of the rows, or those marked by a column of train, valid and test."""

    kind = "holdout"
    positional = ("share",)
    share: Fraction = 0.2


class Forward(Choice):
    """The last `k` periods in turn, each predicted from earlier rows alone. With no column, file order is used."""

    kind = "forward"
    positional = ("column", "k")
    column: Quoted | None = Field(None, description="The column of dates or times.")
    k: int = Field(3, ge=1, le=MAX_FOLDS)

    @classmethod
    def from_call(cls, call: tree.Call) -> Self:
        """Read the only value of `forward(3)` as `k`."""
        if len(call.items) == 1 and isinstance(call.items[0], tree.Number):
            period_count = tree.Option(tree.Word("k", call.items[0].span), call.items[0])
            call = replace(call, items=(), options=(period_count, *call.options))
        return super().from_call(call)


class TestFile(Choice):
    """The test rows are in another table."""

    kind = "test"
    positional = ("file",)
    file: Quoted = Field(description='name the table of test rows: test("file.csv")')
    validation: Quoted | None = Field(None, description="The table of validation rows, instead of a fraction.")


class NoSplit(Choice):
    """No test rows: train on all, to deploy."""

    kind = "none"


class Equals(Choice):
    """The rows whose cell in the column is one of the values."""

    kind = "equals"
    positional = ("column",)
    variadic = "values"
    column: Quoted = Field(description='write equals("column", "value")')
    values: tuple[str, ...] = Field(description='write equals("column", "value")')


class Mix(Choice):
    """The fraction of the training groups whose cell in the column is the value."""

    kind = "share"
    positional = ("column", "value", "share")
    column: Quoted = Field(description='write share("column", "value", 0.5)')
    value: str = Field(description='write share("column", "value", 0.5)')
    share: float = Field(ge=0, le=1, description='write share("column", "value", 0.5)')


Split = Folds | Holdout | Forward | TestFile | NoSplit
NO_GROUP = ""  # `group = none`; None stands for `auto`


def _read_group(value: Any, validate_column: Callable[[Any], Any]) -> Any:
    return NO_GROUP if isinstance(value, BareWord) and value == "none" else validate_column(value)


class DataOptions(ReadOptions):
    """The options of a `data` statement."""

    id: Quoted | None = Field(
        None, description="The column that identifies each row; by default rows are numbered from 1."
    )
    group: Annotated[Quoted | None, WrapValidator(_read_group)] = Field(
        None, description="Rows that stay on one side of every split. `auto` detects duplicates, people and sites."
    )
    split: Annotated[Split, make_choice_validator(Folds, Holdout, Forward, TestFile, NoSplit), AsDictionary] = Field(
        default_factory=Folds, description="Which rows are test rows."
    )
    validation: Fraction = Field(
        0.2, description="The fraction of the training groups held out for early stopping and gates."
    )
    where: Annotated[Equals | None, make_choice_validator(Equals, none="none"), AsDictionary] = Field(
        None, description="Use only these rows."
    )
    mix: Annotated[Mix | None, make_choice_validator(Mix, none="none"), AsDictionary] = Field(
        None, description="Resample the training groups so that this fraction has one value."
    )
    weights: Quoted | None = Field(None, description="The column of row weights for losses, gates and scores.")
    order: Annotated[tuple[Quoted, ...], OneOrMore, OrNone] = Field(
        (), description="The columns of numbers or dates that order a unit's rows; by default, file order."
    )
    label_proxies: Literal["drop", "keep"] = Field(
        "drop", description="Whether wildcards leave out the columns that restate a label."
    )
    by: Annotated[tuple[Quoted, ...], OneOrMore] = Field((), description="Columns by which scores are broken down.")

    @field_validator("validation", mode="before")
    @classmethod
    def _reject_file_name(cls, value: Any) -> Any:
        if isinstance(value, str) and re.search(r"\.[a-zA-Z]", value):
            example = f'split = test("...", validation = {format_spec_value(value)})'
            raise ValueError(f"it is a fraction; for a file, write {example}")
        return value

    @property
    def split_column(self) -> str | None:
        """The column that `split` names, if any."""
        return self.split.column if isinstance(self.split, Folds | Holdout | Forward) else None
