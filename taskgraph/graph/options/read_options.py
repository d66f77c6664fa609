"""Options that control how a file is read and joined."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from taskgraph.graph.options.option_model import AsDictionary, Choice, OneOrMore, Options, Quoted, make_choice_validator

Statistic = Literal["mean", "std", "min", "max", "range"]
Statistics = Annotated[tuple[Statistic, ...], OneOrMore]


class Entry(Choice):
    """From a field of the row's record, the entry whose key is the row's cell in the column."""

    kind = "entry"
    positional = ("field", "column")
    field: Quoted = Field(description='write entry("speakers", "turns.speaker")')
    column: Quoted = Field(description='write entry("speakers", "turns.speaker")')
    key: Quoted | None = Field(None, description="Where the entries are a list of records, their key field.")


class ReadOptions(Options):
    """The options that `data` and `join` share. Those that are None are detected from the file."""

    separator: Quoted | None = Field(None, description=r'The character between cells; "\t" is a tab.')
    quote: Literal['"', "'", "none"] | None = Field(
        None, description="The quote character around cells that hold a separator."
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark.")
    encoding: Quoted | None = Field(None, description="The text encoding.")
    sheet: Quoted | None = Field(None, description="The sheet of a workbook, or the file in an archive.")
    header: int | None = Field(None, ge=0, description="The line that names the columns; 0 if none does.")
    missing: Annotated[tuple[str, ...], OneOrMore] = Field((), description="Further cell values that mean missing.")
    short_rows: Literal["stop", "pad"] = Field(
        "stop", description="`pad` reads a row with too few cells as blank in its last columns."
    )
    codes: Annotated[tuple[Quoted, ...], OneOrMore] = Field(
        (), description="The columns of an SPSS, Stata or SAS file that keep their codes, not their value labels."
    )
    rows: Annotated[tuple[Quoted, ...], OneOrMore] = Field(
        (), description="A list in each record, whose items become the rows. Several lists go side by side."
    )
    lookup: Annotated[tuple[Annotated[Entry, make_choice_validator(Entry), AsDictionary], ...], OneOrMore] = Field(
        (), description="With `rows`: what else each row takes from its record."
    )
    pool: Statistics = Field((), description="The statistics that aggregate the rows of one key into one row.")
    prefix: str = Field("", description="A prefix for the names of the file's columns, except its keys.")

    @model_validator(mode="after")
    def _check_lookup_has_rows(self) -> Self:
        if self.lookup and not self.rows:
            raise ValueError('`lookup` needs `rows`: name the list whose items are the rows, as in rows = "turns"')
        return self

    @field_validator("separator")
    @classmethod
    def _read_separator(cls, separator: str | None) -> str | None:
        separator = "\t" if separator in (r"\t", "tab") else separator
        if separator and (len(separator) > 1 or not separator.isascii() or separator in "\"'"):
            raise ValueError(r'give one character, such as ";" or "\t"')
        return separator

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(codecs.lookup(encoding or "utf-8").name)  # encoding also rejects non-text codecs, such as base64
        except LookupError:
            raise ValueError('name a text encoding, such as "utf-8", "utf-16" or "windows-1252"') from None
        return encoding


class JoinOptions(ReadOptions):
    """The options of a `join` statement."""

    on: Quoted = Field(description='name the key column: on = "id"')
    key: Quoted | None = Field(None, description="The key column of the joined file, where its name differs.")
