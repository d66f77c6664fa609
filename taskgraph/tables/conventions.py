"""What reading inferred from the training table as a whole. It is saved, so that no new row depends on the others."""

from dataclasses import dataclass, field, replace

from taskgraph.schema import saved_as
from taskgraph.tables.column_names import normalize_column_name


@saved_as(
    "ReadConventions",
    encodings="encodings",
    separators="separators",
    decimal_marks="decimal_marks",
    has_digit_groups="has_digit_groups",
    is_day_first="is_day_first",
    ignores_key_case="ignores_key_case",
    lookalike_levels="lookalike_levels",
)
@dataclass(frozen=True)
class ReadConventions:
    """How a table was read. The readers fill it in, keyed by `normalize_column_name`."""

    encodings: list[str] = field(default_factory=list)  # of the files that were not Unicode
    separators: list[str] = field(default_factory=list)
    decimal_marks: dict[str, str] = field(default_factory=dict)  # a column that is absent has a point
    has_digit_groups: dict[str, bool] = field(default_factory=dict)  # whether a column had numbers such as 1,250.5
    is_day_first: dict[str, bool] = field(default_factory=dict)  # for the columns of dates that showed their order
    ignores_key_case: dict[str, bool] = field(default_factory=dict)  # whether one unit's key came in several cases
    lookalike_levels: dict[str, list[str]] = field(default_factory=dict)  # categories that `where` distinguished: s, S

    def get_decimal_mark(self, column: str) -> str:
        """Return the decimal mark that `column` had."""
        return self.decimal_marks.get(normalize_column_name(column), ".")

    def drop_defaults(self) -> ReadConventions:
        """Return a copy without the entries for decimal points, of which a wide table has thousands."""
        return replace(self, decimal_marks={name: mark for name, mark in self.decimal_marks.items() if mark != "."})
