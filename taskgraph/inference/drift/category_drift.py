"""Count the categories of new rows that the training table did not have."""

import re
from collections.abc import Sequence

import numpy as np

from taskgraph.diagnostics import format_list
from taskgraph.features.blocks import MAX_INDICATOR_CATEGORIES, BlockLayout, State
from taskgraph.features.profiles import BlockProfile
from taskgraph.features.replay import encode_categories
from taskgraph.inference.drift.drift_counts import MAX_EXAMPLE_LENGTH, CountsByColumn, DriftCounts, DriftKind
from taskgraph.tables.column_names import PatternSet, normalize_column_name
from taskgraph.tables.number_parsing import is_number
from taskgraph.tables.table import Table

# A column is an open set, in which new categories are normal, if the average model lacks both this many of the
# training table's categories and this fraction of them.
MIN_OPEN_SET_COUNT = 2
MIN_OPEN_SET_FRACTION = 0.05
MAX_ABBREVIATION_LENGTH = 3  # letters, as in M, Y or Feb
_YEAR = re.compile(r"(?<!\d)(19|20)\d\d")


def count_unknown_categories(
    table: Table, layout: BlockLayout, states: Sequence[State], profile: BlockProfile | None, key_columns: PatternSet
) -> CountsByColumn:
    """Count the unknown categories in each column of `layout`, given the members' fitted `states`.

    They are not suspect in an open set, in a column of years, or in `key_columns`.
    """
    member_counts = np.full(len(layout.names), len(states))  # with few categories, every member knows them all
    if "keep" in states[0]:
        member_counts = np.bincount(np.concatenate([state["keep"] for state in states]), minlength=len(layout.names))
    by_column: CountsByColumn = {}
    end = 0
    for name, categories in layout.categories.items():
        start = end + 1  # a column's first feature is for blanks
        end = start + len(categories)
        column = table.get_column(name)
        codes = encode_categories(column, layout.category_lookups[name])  # -1 is blank, and below that unknown
        counts = DriftCounts(int((codes != -1).sum()), int((codes < -1).sum()))
        by_column[DriftKind.CATEGORY, name] = counts
        if not counts.drifted_count:
            continue
        mean_missing_count = len(categories) - member_counts[start:end].sum() / len(states)
        is_open_set = mean_missing_count >= max(MIN_OPEN_SET_COUNT, MIN_OPEN_SET_FRACTION * len(categories))
        if not (is_open_set or name in key_columns or all(map(_YEAR.search, categories))):
            counts.suspect_count = counts.drifted_count
        training = f"(training had {format_list((f'"{category}"' for category in categories), 5)})"
        counts.example = f'such as "{column.to_strings()[codes.argmin()][:MAX_EXAMPLE_LENGTH]}" {training}'
        if profile and counts.suspect_count and len(categories) <= MAX_INDICATOR_CATEGORIES:
            distinct_texts, text_codes = column.distinct
            is_invalid = np.zeros(len(distinct_texts), bool)
            for code in np.unique(text_codes[codes < -1]):
                is_invalid[code] = _is_other_notation(distinct_texts[code].as_py(), categories)
            counts.invalid_count = int(is_invalid[text_codes].sum())
            if counts.invalid_count:
                cell, location = column.describe_first_flagged(is_invalid)
                counts.invalid_example = f'such as "{cell}" at {location} {training}'
    return by_column


def _is_other_notation(cell: str, categories: Sequence[str]) -> bool:
    """Return whether the unknown category `cell` is evidently another notation for one of `categories`.

    That is an abbreviation, such as M for male, its expansion, or a code where all `categories` are words.
    """
    if is_number(cell) or normalize_column_name(cell) in ("true", "false"):
        return not any(map(is_number, categories))
    return any(_is_abbreviation(cell, category) or _is_abbreviation(category, cell) for category in categories)


def _is_abbreviation(abbreviation: str, word: str) -> bool:
    is_longer_code = word.isupper() and len(word) <= MAX_ABBREVIATION_LENGTH  # AB is not an expansion of A
    if is_longer_code or len(abbreviation) > MAX_ABBREVIATION_LENGTH or not word.isalpha():
        return False
    return normalize_column_name(word).startswith(normalize_column_name(abbreviation))
