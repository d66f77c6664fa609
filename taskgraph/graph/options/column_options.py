"""The functions with which a `column` statement derives a column from others."""

import re
from typing import Annotated, Any, ClassVar, Literal, override

from pydantic import BeforeValidator, Field, field_validator

from taskgraph.graph.options.option_model import BareWord, Choice, Quoted, format_spec_value

MAX_PATTERN_LENGTH = 100  # characters; the time to match a value is at most this times its length


class ColumnFunction(Choice):
    """The value of a `column` statement."""

    @property
    def sources(self) -> tuple[str, ...]:
        """The columns that the function reads."""
        raise NotImplementedError


class _UnaryFunction(ColumnFunction):
    positional: ClassVar[tuple[str, ...]] = ("column",)
    column: Quoted = Field(description="name a column, in quotes")

    @property
    @override
    def sources(self) -> tuple[str, ...]:
        return (self.column,)


class Copy(_UnaryFunction):
    """Another name for a column."""

    kind = "copy"

    def __str__(self) -> str:
        return format_spec_value(self.column)


class Extract(_UnaryFunction):
    """The part of each cell that the pattern has in braces. `?` is any character, and `*` any text."""

    kind = "extract"
    positional = ("column", "pattern")
    pattern: Quoted = Field(description='write a pattern with braces around the part to keep: "{*}_*"')

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise ValueError(f"the limit is {MAX_PATTERN_LENGTH} characters")
        if not re.fullmatch(r"[^{}]*\{[^{}]+\}[^{}]*", pattern):
            raise ValueError('put braces around the one part to keep, as in "{*}_*"; only ? and * are wildcards')
        return pattern


class Recode(_UnaryFunction):
    """Replaces values. Each pair is `[old, new]`, or several old values and then the new one."""

    kind = "recode"
    variadic = "pairs"
    pairs: tuple[tuple[str, ...], ...] = Field(description='write recode("column", ["old", "new"], ...)')
    others: Annotated[
        str | None, BeforeValidator(lambda value: None if isinstance(value, BareWord) and value == "none" else value)
    ] = Field(None, description="The new value of every value that no pair lists. By default those are unchanged.")

    @field_validator("pairs", mode="before")  # a value that is not a list fails as one invalid pair
    @classmethod
    def _check_pairs(cls, pairs: Any) -> Any:
        old_values: set[str] = set()
        for pair in pairs if isinstance(pairs, list | tuple) else [None]:
            if not isinstance(pair, list | tuple) or len(pair) < 2:
                raise ValueError('write each as [old, new], such as ["yes", 1]')
            for old_value in map(str, pair[:-1]):
                if old_value in old_values:
                    raise ValueError(f"{format_spec_value(old_value)} is recoded twice; keep one")
                old_values.add(old_value)
        return pairs


class Labels(_UnaryFunction):
    """For cells such as `a,b`: a column of 0 and 1 for each label, named `<name>_<label>`."""

    kind = "labels"
    variadic = "values"
    values: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        (), description="The labels that get a column; by default all."
    )
    separator: Quoted | None = Field(None, description="The text between labels; by default, any of `,` `;` `|`.")
    blank: Literal["unknown", "no"] = Field(
        "unknown", description="`no` reads a blank cell as 0 for every label, and `unknown` leaves it blank."
    )


class Combine(ColumnFunction):
    """The cells of several columns as one key. It is blank if any of them is."""

    kind = "combine"
    variadic = "columns"
    columns: tuple[Quoted, ...] = Field(min_length=2, description='write combine("site", "patient")')
    separator: str = Field("_", description="The text that is put between the cells.")

    @property
    @override
    def sources(self) -> tuple[str, ...]:
        return self.columns


class FillDown(_UnaryFunction):
    """Gives each blank cell the nearest value above it, as for a key that is written only on its first row."""

    kind = "fill_down"


COLUMN_FUNCTIONS: list[type[ColumnFunction]] = [Extract, Recode, Labels, Combine, FillDown]
