"""Parses numbers as people write them: with either decimal mark, digit groups, and many spellings of a blank."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.diagnostics import Span, make_error
from taskgraph.tables.column_names import fold_width, fold_widths

# What programs write for a missing number, then what people type. In a column of words, these are ordinary words.
EXPLICIT_MISSING_TOKENS = (
    *("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#NUM!"),
)
MISSING_TOKENS = (
    *EXPLICIT_MISSING_TOKENS,
    *("", "?", "None", "nil", "n.a.", "missing", ".", "-", "--", "–", "—", "--undefined--", "#REF!"),
)
_LOWERCASE_MISSING_TOKENS = frozenset(map(str.lower, MISSING_TOKENS)) | {"-nan", "#name?", "#null!", "\\n"}

MAX_SAMPLED_CELLS = 3000  # that decide a file's decimal mark
MAX_NUMBER_LENGTH = 29  # characters; a longer cell is not sampled
OTHER_MARK = {".": ",", ",": "."}
_GROUP_SEPARATORS = " '’\u00a0\u202f"  # besides the other mark
_POINT_GROUPED_INTEGER = re.compile(r"-?[1-9]\d?\d?\.\d{3}")
_PARENTHESIZED_NUMBER = rf"^\( *([\d.,][\d.,{_GROUP_SEPARATORS}]*?) *\)$"
_NUMBER_PATTERNS = {  # by decimal mark
    mark: rf"^[+-]?(([0-9]+|[1-9][0-9]?[0-9]?([{other_mark}{_GROUP_SEPARATORS}][0-9]{{3}})+)([{mark}][0-9]*)?"
    rf"|[{mark}][0-9]+)([eE][+-]?[0-9]+)?$|^[+-]?[iI][nN][fF](inity)?$"
    for mark, other_mark in OTHER_MARK.items()
}
_POINT_NUMBER = re.compile(_NUMBER_PATTERNS["."])
_COMMA_NUMBER = re.compile(_NUMBER_PATTERNS[","])


@dataclass(frozen=True)
class ParsedNumbers:
    """The result of `parse_numbers`, with one element for each cell."""

    values: np.ndarray  # NaN for blanks and for words
    is_text: np.ndarray  # whether each is neither a number nor a blank
    is_ambiguous: np.ndarray  # whether each is like 1,234 where nothing says what the comma means


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return bool(_POINT_NUMBER.match(cell) or _COMMA_NUMBER.match(cell))


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty, or is a token that means a missing value among numbers."""
    return fold_width(cell).lower() in _LOWERCASE_MISSING_TOKENS


def find_cells_with_marks(cells: Iterable[str]) -> list[str]:
    """Return the first `MAX_SAMPLED_CELLS` of `cells` that could show a decimal mark."""
    marked_cells = (cell.strip() for cell in cells if len(cell) <= MAX_NUMBER_LENGTH and ("." in cell or "," in cell))
    return list(islice(marked_cells, MAX_SAMPLED_CELLS))


def check_thousands_separator(cells: Iterable[str], file_name: str, span: Span | None) -> None:
    """Raise if one of `cells` is like 1.234, in a file that may come from a locale where that is an integer."""
    if cell := next(filter(_POINT_GROUPED_INTEGER.fullmatch, cells), None):
        hint = 'set decimal = "," if the point marks thousands, or decimal = "." if decimals'
        raise make_error(f'"{cell}" in {file_name} can be read in two ways', span, hint)


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of most of the unambiguous numbers in `cells`, or None for a tie."""
    point_margin = sum(bool(_POINT_NUMBER.match(cell)) - bool(_COMMA_NUMBER.match(cell)) for cell in cells)
    return _choose_mark(point_margin)


def parse_numbers(spellings: pa.Array, default_mark: str | None) -> ParsedNumbers:
    """Parse `spellings`, the trimmed cells of one column. They decide the decimal mark; `default_mark` breaks a tie."""
    all_false = np.zeros(len(spellings), bool)
    if default_mark != ",":
        with suppress(pa.ArrowInvalid):
            return ParsedNumbers(_to_numpy(spellings.cast(pa.float64())), all_false, all_false)
    spellings, matches_by_mark = match_decimal_marks(spellings)
    known_mark = _choose_mark(int(matches_by_mark["."].sum()) - int(matches_by_mark[","].sum())) or default_mark
    mark = known_mark or "."
    is_numeric = matches_by_mark[mark]
    ungrouped = pc.replace_substring_regex(spellings.filter(is_numeric), f"[{OTHER_MARK[mark]}{_GROUP_SEPARATORS}]", "")
    values = np.full(len(spellings), np.nan)
    values[is_numeric] = pc.replace_substring(ungrouped, ",", ".").cast(pa.float64()).to_numpy()
    is_missing = _to_numpy(pc.is_in(pc.utf8_lower(spellings), pa.array(_LOWERCASE_MISSING_TOKENS)))
    is_ambiguous = all_false if known_mark else is_numeric & _to_numpy(pc.match_substring(spellings, ","))
    return ParsedNumbers(values, ~(is_numeric | is_missing), is_ambiguous)


def match_decimal_marks(spellings: pa.Array) -> tuple[pa.Array, dict[str, np.ndarray]]:
    """Return `spellings` with ASCII digits and signs, and for each decimal mark a mask of those that are numbers."""
    spellings = _normalize_signs(fold_widths(spellings))
    matches_by_mark = {
        mark: _to_numpy(pc.match_substring_regex(spellings, pattern)) for mark, pattern in _NUMBER_PATTERNS.items()
    }
    return spellings, matches_by_mark


def _choose_mark(point_margin: int) -> str | None:
    """Return the decimal mark, given how many more cells are numbers with a point than with a comma."""
    if point_margin == 0:
        return None
    return "." if point_margin > 0 else ","


def _normalize_signs(spellings: pa.Array) -> pa.Array:
    """Return `spellings` with ASCII minus signs, and with -0.31 for the accountant's (0.31).

    Parentheses mean something else in a column that has minus signs, or that has them around every integer code.
    """
    spellings = pc.replace_substring_regex(spellings, "^[−–]|−", "-")

    def has_match(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(spellings, pattern)).as_py())

    if has_match(_PARENTHESIZED_NUMBER) and not has_match(r"^-[\d.,]") and has_match(r"^\d|^\(\d*[.,]\d"):
        return pc.replace_substring_regex(spellings, _PARENTHESIZED_NUMBER, r"-\1")
    return spellings


def _to_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)
