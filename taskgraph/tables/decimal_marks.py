"""Records each column's decimal mark in training, and reads numbers such as 1.250 by that mark at prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.diagnostics import Diagnostic
from taskgraph.tables.column_names import normalize_column_name
from taskgraph.tables.columns import ArrowArray, Column
from taskgraph.tables.conventions import ReadConventions
from taskgraph.tables.number_parsing import OTHER_MARK, match_decimal_marks
from taskgraph.tables.raw_table import RawTable, ReadContext

MIN_OVERRIDING_VOTES = 10  # distinct unambiguous numbers that show a new file to use the other mark than training did
RECORDED_ROW_COUNT = 1 << 16  # rows of a training column that are examined
_MARKED_NUMBER = r"^\PL*[.,]\PL*([eE]\PL*)?$"


@dataclass(frozen=True)
class _MarkedNumbers:
    """The distinct cells of a column that are numbers with a point or a comma."""

    spellings: pa.Array
    matches: dict[str, np.ndarray]  # by mark: whether each spelling is a number if that is the decimal mark

    @classmethod
    def from_cells(cls, cells: ArrowArray) -> _MarkedNumbers:
        """Collect those of the text `cells` that may be such numbers."""
        marked_cells = cells.filter(pc.match_substring_regex(cells, _MARKED_NUMBER))
        spellings = pc.utf8_trim_whitespace(pc.unique(marked_cells))
        return cls(spellings, match_decimal_marks(spellings)[1])

    @property
    def ambiguous_spellings(self) -> list[str]:
        """The spellings that are numbers with either decimal mark."""
        return self.spellings.filter(self.matches["."] & self.matches[","]).to_pylist()

    def count_votes(self, mark: str) -> int:
        """Return how many more spellings are numbers with the decimal `mark` than with the other."""
        return int(self.matches[mark].sum()) - int(self.matches[OTHER_MARK[mark]].sum())

    def has_digit_groups(self, mark: str) -> bool:
        """Return whether any number with the decimal `mark` contains the other mark."""
        return bool(pc.any(pc.match_substring(self.spellings.filter(self.matches[mark]), OTHER_MARK[mark])).as_py())


def apply_decimal_marks(table: RawTable, context: ReadContext) -> RawTable:
    """Return `table`, which holds the rows of one file, with `resolve_decimal_marks` applied to its columns."""
    return replace(table, columns=resolve_decimal_marks(table.columns, table.name, context))


def resolve_decimal_marks(columns: Sequence[Column], file_name: str, context: ReadContext) -> list[Column]:
    """Record the decimal marks of `columns` in training, or set them from the saved ones at prediction.

    A column of numbers that stays ambiguous gets a `deferred_error`, which is raised only if a model reads it.
    """
    log = context.log
    readable_columns = [column for column in columns if not column.deferred_error]
    if not log.is_prediction:
        for column in readable_columns:
            _record_mark(column, log.conventions)
    training = log.training_conventions
    if not training:
        return list(columns)
    numbers = {column: _MarkedNumbers.from_cells(column.array) for column in readable_columns if column.is_text}
    for column, marked_numbers in numbers.items():
        log.other_mark_votes[file_name] -= marked_numbers.count_votes(training.get_decimal_mark(column.name))
    file_votes = log.other_mark_votes[file_name]
    return [
        _replay_mark(column, numbers[column], file_votes, training, context) if column in numbers else column
        for column in columns
    ]


def _record_mark(column: Column, conventions: ReadConventions) -> None:
    """Add the decimal mark of `column`, and whether it has digit groups, to `conventions`."""
    name = normalize_column_name(column.name)
    mark = column.decimal
    if column.is_text and name not in conventions.has_digit_groups:
        numbers = _MarkedNumbers.from_cells(column.array.slice(0, RECORDED_ROW_COUNT))
        if votes := numbers.count_votes("."):
            mark = "." if votes > 0 else ","
        if mark and numbers.has_digit_groups(mark):
            conventions.has_digit_groups[name] = True
    if mark:
        conventions.decimal_marks.setdefault(name, mark)


def _replay_mark(
    column: Column, numbers: _MarkedNumbers, file_votes: int, training: ReadConventions, context: ReadContext
) -> Column:
    """Return `column` with its mark set. `file_votes` is the file's net count of numbers that contradict training."""
    ambiguous_cells = numbers.ambiguous_spellings
    if not ambiguous_cells:
        return column
    mark = training.get_decimal_mark(column.name)
    other_mark = OTHER_MARK[mark]
    column_votes = numbers.count_votes(other_mark)
    if column_votes < 0:
        return replace(column, decimal=mark)
    if context.options.decimal and numbers.count_votes(context.options.decimal) >= 0:
        return column
    if max(file_votes, column_votes) >= MIN_OVERRIDING_VOTES:
        return replace(column, decimal=other_mark)
    if column_votes == 0 and file_votes <= 0:
        # With no sign of digit groups, the other mark is as likely to come from a file in another locale.
        allows_groups = (
            file_votes < 0
            or column.decimal == mark
            or training.has_digit_groups.get(normalize_column_name(column.name))
        )
        ambiguous_cells = [cell for cell in ambiguous_cells if other_mark in cell and not allows_groups]
        if not ambiguous_cells:
            return replace(column, decimal=mark)
    if context.is_read_as_text(column.name):  # a category or a key is not read as a number
        return column
    cell, location = column.describe_first_flagged(np.isin(column.distinct[0].to_pylist(), ambiguous_cells[:1]))
    message = f'"{cell}" in the column "{column.name}" ({location}) can be read in two ways'
    hint = (
        f'the decimal mark was "{mark}" in training, and may be "{other_mark}" here: write all numbers as in training, '
        """or name this file's mark with --set 'data.decimal="."' or --set 'data.decimal=","'"""
    )
    return replace(column, deferred_error=Diagnostic(message, None, hint))
