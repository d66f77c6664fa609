"""Infers whether a column holds numbers or categories, and diagnoses one that holds neither."""

import re
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.diagnostics import Diagnostic, Span, SpecError, make_error
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.tables.columns import Column, cast_to_floats
from taskgraph.tables.dates import is_date_column
from taskgraph.tables.raw_table import ReadLog

ColumnType = Literal["numbers", "categories"]

MAX_CODE_COUNT = 20  # More distinct numbers than this are measurements, whatever words are among them.
MAX_STRAY_FRACTION = 0.05  # word cells per numeric cell; so few words among integer codes are typos, not a category
MAX_STRAY_SPELLINGS = 3  # distinct words among measurements that are markers, such as "n.d.", however frequent
MIN_AMOUNT_FRACTION = 0.8  # of the text cells, for a column to hold amounts with a unit
MIN_IDENTIFIER_FRACTION = 0.9  # distinct values per text cell, above which a column probably names the rows
MAX_QUOTED_LENGTH = 400  # characters of a cell that a hint quotes in full
_BOUND = r"^[<>≤≥]=?\pZ?-?[\d.,]*\d([eE][-+]?\d+)?$"  # <0.5
_DECORATED_NUMBER = (  # a bound, ~3, (3), 3*, 3 ± 1
    rf"{_BOUND}|^[(\[~≈$€£¥-]+\pZ?[\d.,]*\d[)\]]?$|^-?[\d.,]*\d\pZ?([*†%$€£¥-]+|(±|\+/-).*|\([\d.,]+\))$"
)
_AMOUNT = r"^-?[$€£¥] ?-?\d[\d.,]*$|^-?\d[\d.,]*\pZ?[%$€£¥]$|^-?\d[\d.,]*\pZ?[a-zA-Z°µ/]{1,5}$"  # $3, 3%, 3 kg


def infer_column_type(column: Column, span: Span | None, log: ReadLog) -> ColumnType:
    """Return the type of `column`. Raise if it holds numbers with stray words, and warn in `log` if it may."""
    if column.deferred_error:
        raise SpecError(column.deferred_error)
    if column.is_nominal:
        return "categories"
    if not column.is_text or not column.parsed_numbers.is_text.any():
        return "numbers"

    # The masks are over the distinct cells.
    is_word = column.parsed_numbers.is_text
    is_numeric = ~np.isnan(column.parsed_numbers.values)
    numbers = column.parsed_numbers.values[is_numeric]
    row_counts = np.bincount(column.distinct[1])
    word_row_count = row_counts[is_word].sum()
    number_row_count = row_counts[is_numeric].sum()
    is_mostly_numeric = number_row_count > word_row_count
    has_measurements = len(numbers) > MAX_CODE_COUNT or (numbers != np.floor(numbers)).any()
    are_words_rare = word_row_count <= max(2, MAX_STRAY_FRACTION * number_row_count)
    are_words_markers = is_word.sum() <= MAX_STRAY_SPELLINGS and len(numbers) > is_word.sum()
    if (is_mostly_numeric and (has_measurements or are_words_rare)) or (has_measurements and are_words_markers):
        raise _make_non_numeric_error(column, span, is_word)

    # A few bands alone, such as <18 and >65, are categories. Many, or any among plain numbers, are not.
    is_decorated = is_word & _match_spellings(column, _DECORATED_NUMBER)
    is_mostly_decorated = row_counts[is_decorated].sum() > word_row_count / 2
    if is_mostly_decorated and (number_row_count or is_decorated.sum() > MAX_CODE_COUNT):
        raise _make_non_numeric_error(column, span, is_decorated)
    if is_mostly_numeric:
        cell, location = column.describe_first_flagged(is_word)
        message = f'"{column.name}" is read as categories, since "{cell}" ({location}) is among its numbers'
        log.warn(message, span, _build_missing_hint(column, is_word))
    return "categories"


def read_numbers(column: Column, span: Span | None) -> np.ndarray:
    """Return `column` as floats, with NaN for blanks and 1 and 0 for true and false. Raise for any other word."""
    if not column.is_text:
        return cast_to_floats(column.array)
    spellings, codes = column.distinct
    parsed = column.parsed_numbers
    if parsed.is_text.any():
        lowercase_spellings = pc.utf8_lower(spellings).to_numpy(zero_copy_only=False)
        if not np.isin(lowercase_spellings[parsed.is_text], ("true", "false")).all():
            raise _make_non_numeric_error(column, span, parsed.is_text)
        return np.where(parsed.is_text, lowercase_spellings == "true", parsed.values)[codes]
    if parsed.is_ambiguous.any():
        cell, location = column.describe_first_flagged(parsed.is_ambiguous)
        message = f'"{cell}" in the column "{column.name}" ({location}) can be read in two ways'
        raise make_error(message, span, 'set decimal = "," if the comma marks decimals, or decimal = "." if thousands')
    return parsed.values[codes]


def diagnose_categorical(column: Column, span: Span | None) -> Diagnostic | None:
    """Return an error if the words in `column` are dates, amounts or free text, and a warning if they identify rows."""
    if column.is_nominal:
        return None
    spellings, codes = column.distinct
    name = column.name
    is_word = column.parsed_numbers.is_text
    row_counts = np.bincount(codes)
    distinct_count = is_word.sum()
    word_row_count = row_counts[is_word].sum()
    cell, location = column.describe_first_flagged(is_word)
    example = f'such as "{cell}" ({location})'
    category_hint = f"to take each value as a category, write category({format_spec_value(name)})"

    if is_date_column(column, include_periods=False):
        hint = f"leave it out, or save what matters as a number, such as days since a start; {category_hint}"
        return Diagnostic(f'the column "{name}" holds dates or times, {example}', span, hint)
    if distinct_count > MAX_CODE_COUNT:
        amount_row_count = row_counts[_match_spellings(column, _AMOUNT)].sum()
        if amount_row_count > MIN_AMOUNT_FRACTION * word_row_count:
            hint = f"save the numbers without their unit; {category_hint}"
            return Diagnostic(f'the column "{name}" holds amounts with a unit, {example}', span, hint)
    if _is_free_text(spellings.filter(is_word), word_row_count):
        hint = f"write text({format_spec_value(name)}) to learn from its words; {category_hint}"
        return Diagnostic(f'the column "{name}" holds free text, {example}', span, hint, code="free_text_column")
    if distinct_count > max(MAX_CODE_COUNT, MIN_IDENTIFIER_FRACTION * word_row_count):
        hint = f"leave it out if it names the rows, or write text({format_spec_value(name)})"
        return Diagnostic(f'nearly every row has its own value of "{name}"', span, hint, "warning")
    return None


def _is_free_text(distinct_texts: pa.Array, row_count: int) -> bool:
    """Return whether `distinct_texts`, from `row_count` rows, are phrases that rarely repeat, or many long passages."""
    distinct_count = len(distinct_texts)
    mean_byte_count = pc.mean(pc.binary_length(distinct_texts)).as_py()
    mean_space_count = pc.mean(pc.count_substring(distinct_texts, " ")).as_py()
    rarely_repeats = distinct_count > max(5, row_count / 2)
    if rarely_repeats and (mean_space_count >= 2 or mean_byte_count > 40):
        return True
    return bool(distinct_count > 50 and mean_byte_count > 80)


def _match_spellings(column: Column, pattern: str) -> np.ndarray:
    """Return a mask of the distinct cells of `column` that match the regular expression `pattern`."""
    return pc.match_substring_regex(column.distinct[0], pattern).to_numpy(zero_copy_only=False)


def _make_non_numeric_error(column: Column, span: Span | None, is_flagged: np.ndarray) -> SpecError:
    """Return an error for the first cell of `column` whose distinct value `is_flagged`."""
    cell, location = column.describe_first_flagged(is_flagged)
    if re.match("[<>≤≥]", cell):
        remedy = "it is only a bound: write the number that should stand for it"
    elif _match_spellings(column, _AMOUNT)[is_flagged].all():
        remedy = "these are amounts with a unit: save the numbers without it"
    elif re.match(r"\([\d.,]", cell):
        remedy = "brackets may or may not mean a negative number here: write it with or without a minus sign"
    else:
        remedy = "correct the cell"
    hint = (
        f"{remedy}; {_build_missing_hint(column, is_flagged)}; "
        f"if these are codes, write category({format_spec_value(column.name)}) for an input, or list a task's `classes`"
    )
    return make_error(f'"{cell}" is not a number: {location}, column "{column.name}"', span, hint)


def _build_missing_hint(column: Column, is_flagged: np.ndarray) -> str:
    """Suggest `missing` for the first flagged cell. It is quoted in full, so that it can be pasted, or not at all."""
    spellings, codes = column.distinct
    cell = spellings[codes[is_flagged[codes].argmax()]].as_py()
    if len(cell) > MAX_QUOTED_LENGTH or not cell.isprintable():
        return "if it means blank, empty it"
    return f"if it means blank, set missing = {format_spec_value(cell)} on the file"
