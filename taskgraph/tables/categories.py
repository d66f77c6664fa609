"""Converts a column to categories, and decides which spellings are the same category."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from taskgraph.runtime.memmap import spill_array
from taskgraph.tables.column_names import fold_width, normalize_column_name, normalize_whitespace
from taskgraph.tables.columns import Column

HASHED_VALUES = 1 << 21  # A longer array is factorized by sorting.
TEXT_ROWS = 1 << 17  # factorized at once
_NUMERIC_CODE = re.compile(r"0\d+|\d{16,}|\d+[eE]\d+")  # As a number it would lose its zeros, last digits or letter.
_GENOTYPE = re.compile(r"(?:([a-z])\1)+", re.IGNORECASE)
_INITIALS = ({"y", "n"}, {"t", "f"}, {"m", "f"}, {"m", "w"})  # of words, so people type them in either case

# Cells with equal keys are one category, and categories sort by it: a number or infinity, a text, and a tiebreaker.
type _CategoryKey = tuple[float, str, str]


@dataclass(frozen=True)
class Categorical:
    """A column's categories in order, spelled as in the file, and each row's index among them (-1 if blank)."""

    names: tuple[str, ...]
    codes: np.ndarray

    def find(self, name: str) -> int | None:
        """Return the index of the category that `name` means, as `CategoryLookup.find` does."""
        return CategoryLookup(self.names).find(name)


def count_distinct(codes: np.ndarray) -> int:
    """Count the distinct values of the non-negative `codes`, without sorting them."""
    return int(np.count_nonzero(np.bincount(codes)))


def sort_distinct(values: np.ndarray) -> np.ndarray:
    """Return the distinct `values` in order.

    Without `return_counts`, `np.unique` builds a hash table, which is slower and several times as large.
    """
    return np.unique(values, return_counts=True)[0]


def factorize_values(values: np.ndarray) -> np.ndarray:
    """Return a code for each of `values`, including NaN. A long array is sorted, since hashing takes more memory."""
    if len(values) > HASHED_VALUES:
        return np.unique(values, return_inverse=True)[1]
    return pd.factorize(values, use_na_sentinel=False)[0]


def factorize_texts(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return a code for each of `values`, and the distinct texts in order of appearance.

    It works in parts, since `pd.factorize` sizes its hash table for the number of rows, however few the texts.
    """
    codes = np.empty(len(values), np.int64)
    code_by_text: dict[str, int] = {}
    for start in range(0, len(values), TEXT_ROWS):
        part = slice(start, start + TEXT_ROWS)
        part_codes, part_texts = pd.factorize(values[part], use_na_sentinel=False)
        codes[part] = np.array([code_by_text.setdefault(text, len(code_by_text)) for text in part_texts])[part_codes]
    return codes, list(code_by_text)


class CategoryLookup:
    """Finds a category among `names` by any spelling that means it."""

    def __init__(self, names: Sequence[str]) -> None:
        is_case_sensitive = len(set(map(normalize_column_name, names))) < len(set(map(_normalize_spelling, names)))
        normalize_text = _normalize_spelling if is_case_sensitive else normalize_column_name
        normalizers: list[Callable[[str], object]] = [normalize_whitespace, normalize_text, _parse_number_or_text]
        reversed_names = list(enumerate(names))[::-1]  # Of equal names, the first wins.
        self._indices_by_normalizer = {
            normalize: {normalize(name): index for index, name in reversed_names} for normalize in normalizers
        }

    def find(self, name: str) -> int | None:
        """Return the index of the category spelled `name`, or else of an equivalent one: 1 is 1.0, and yes is Yes.

        Letter case counts if it distinguishes two of the categories.
        """
        for normalize, indices in self._indices_by_normalizer.items():
            index = indices.get(normalize(name))
            if index is not None:
                return index
        return None


def read_categories(column: Column) -> Categorical:
    """Return `column` as categories: numbers first, by value, then words. Each is named by its most common spelling."""
    spellings, codes = column.distinct
    original_cells = [normalize_whitespace(cell) for cell in spellings.to_pylist()]
    keys = _compute_category_keys(column, [fold_width(cell) for cell in original_cells])
    indices_by_frequency = np.argsort(-np.bincount(codes), kind="stable")
    name_by_key = {keys[index]: original_cells[index] for index in indices_by_frequency[::-1]}
    sorted_keys = sorted(key for key in name_by_key if key)
    index_by_key = {key: index for index, key in enumerate(sorted_keys)}
    category_indices = np.array([index_by_key[key] if key else -1 for key in keys], np.int64)
    return Categorical(tuple(name_by_key[key] for key in sorted_keys), spill_array(category_indices[codes]))


def find_similar_names(names: Iterable[str]) -> list[list[str]]:
    """Return the groups of `names` that differ only in letter case, or in the trailing zeros of a number."""
    return _group_equivalent(
        (name for name in names if not _NUMERIC_CODE.fullmatch(name)),
        lambda name: _parse_number_or_text(normalize_column_name(name)),
    )


def _compute_category_keys(column: Column, cells: Sequence[str]) -> list[_CategoryKey | None]:
    """Return the key of each of `cells`, the normalized distinct cells of `column`, or None for a blank."""
    is_word = column.parsed_numbers.is_text
    values = column.parsed_numbers.values.tolist()
    is_declared = column.is_nominal and column.is_text
    has_words = is_declared or is_word.any()  # Then a token such as NA is a word too.
    is_case_sensitive = is_declared or _is_case_significant(list(compress(cells, is_word)))
    keeps_zeros = is_declared or _are_zeros_significant(cells, values)
    keys: list[_CategoryKey | None] = []
    for cell, value in zip(cells, values, strict=True):
        if not math.isnan(value):
            is_code = keeps_zeros or _NUMERIC_CODE.fullmatch(cell)
            keys.append((value, cell.replace(",", ".") if is_code else "", ""))
        elif cell and has_words:
            keys.append((math.inf, normalize_column_name(cell), cell if is_case_sensitive else ""))
        else:
            keys.append(None)
    return keys


def _group_equivalent(names: Iterable[str], key: Callable[[str], object]) -> list[list[str]]:
    """Return the groups of two or more distinct `names` that have the same `key`."""
    groups = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[key(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _is_case_significant(words: Sequence[str]) -> bool:
    """Return whether letter case distinguishes categories among `words`.

    Yes, yes and YES are one word. But s and S, or Aa and aa, are two symbols, as are AaBb and AABb.
    """
    case_groups = _group_equivalent(words, str.casefold)
    if not case_groups:
        return False
    examples = [group[0] for group in case_groups]
    if all(map(_GENOTYPE.fullmatch, examples)) and any(len(example) > 2 for example in examples):
        return True
    folded_words = set(map(str.casefold, words))
    symbols = {word for word in folded_words if _count_letters(word) <= 2} - {"no", "ok"}
    if 2 * len(symbols) <= len(folded_words) or any(symbols <= initials for initials in _INITIALS):
        return False
    symbol_variants = (word for group in case_groups for word in group if word.casefold() in symbols)
    return any(_count_letters(word) == 1 or not (word.islower() or word.isupper()) for word in symbol_variants)


def _count_letters(word: str) -> int:
    return sum(map(str.isalpha, word))


def _are_zeros_significant(cells: Sequence[str], values: Sequence[float]) -> bool:
    """Return whether trailing zeros distinguish categories among `cells`, which have the numeric `values`.

    1 and 1.0 are one number as two programs write it. But 250.1 and 250.10 are two codes.
    """
    value_by_cell = {
        cell.replace(",", "."): value for cell, value in zip(cells, values, strict=True) if math.isfinite(value)
    }
    decimal_cells = (cell for cell in value_by_cell if re.fullmatch(r"\d+\.\d+", cell))
    has_equal_values = bool(_group_equivalent(decimal_cells, value_by_cell.get))
    return has_equal_values and any(value % 1 for value in value_by_cell.values())


def _normalize_spelling(spelling: str) -> str:
    return fold_width(normalize_whitespace(spelling))


def _parse_number_or_text(spelling: str) -> float | str:
    """Return `spelling` as a finite number with either decimal mark, or else as normalized text."""
    spelling = _normalize_spelling(spelling)
    try:
        value = float(spelling.replace(",", "."))
    except ValueError:
        return spelling
    return value if math.isfinite(value) else spelling
