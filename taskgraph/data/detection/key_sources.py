"""Lists where a key may be written other than in one whole column: in part of an id, or in several columns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from taskgraph.data.detection.pairs import MIN_PAIR_COUNT, LabelMatrix, compute_icc, pair_rows
from taskgraph.data.key_codes import encode_keys
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.tables.columns import Column, cast_to_text
from taskgraph.tables.table import Table

# The first splits "s12_t3" at separators. The second also splits "s12t3", where letters and digits meet.
TOKEN_PATTERNS = (r"[^\W_]+", r"\d+|[^\W\d_]+")
MAX_TOKEN_COUNT = 12  # median tokens in a cell; more make a text, and not an id
MAX_SLICE_LENGTH = 5  # tokens that are taken from, or removed from, either end of an id
NUMBER_WIDTH = 20  # digits to which tokens are padded, so that they sort as numbers
PREVIEW_SIZE = 200  # rows that show whether a column is formatted like an id
MIN_FORMATTED_FRACTION = 0.8  # of those, that are names or have the usual number of words, unlike free text
MAX_NAME_WORDS = 2
MAX_COMBINED_COLUMNS = {2: 12, 3: 6}  # the columns that are tried, for each size of a combination
MIN_INTERACTION = 0.3  # fraction of the goal's variance that no subset of a combination explains


@dataclass(frozen=True)
class KeySource:
    """One column, a combination of `columns`, or a slice of the tokens that `pattern` finds in one column."""

    columns: tuple[str, ...]
    pattern: str | None = None
    tokens: slice | None = None

    @property
    def is_column(self) -> bool:
        """Whether the key is one whole column, which `group` can name."""
        return len(self.columns) == 1 and self.pattern is None

    def describe(self) -> str:
        """Return a phrase that names the key in a message."""
        names = " and ".join(format_spec_value(name) for name in self.columns)
        if self.is_column:
            return names
        return f"a part of {names}" if self.pattern else f"the combination of {names}"

    def read_codes(self, table: Table) -> np.ndarray:
        """Return a code for each row of `table`, with -1 for a blank."""
        if self.pattern and self.tokens:
            texts, codes = table.get_column(self.columns[0]).distinct
            return _encode_slices(_tokenize(texts.to_pylist(), self.pattern), self.tokens)[codes]
        return combine_codes([encode_keys(table.get_column(name)) for name in self.columns])


def iter_id_parts(column: Column, sample: np.ndarray) -> Iterator[tuple[KeySource, np.ndarray]]:
    """Yield the parts of the cells of `column` that could be a key, each with its codes for the rows `sample`."""
    preview = cast_to_text(column.array.take(sample[:PREVIEW_SIZE])).drop_null()
    if not len(preview):
        return
    word_counts = pc.count_substring(pc.utf8_trim_whitespace(preview), " ").to_numpy() + 1
    if np.mean((word_counts == np.median(word_counts)) | (word_counts <= MAX_NAME_WORDS)) < MIN_FORMATTED_FRACTION:
        return
    texts = cast_to_text(column.array.take(sample)).fill_null("").to_pylist()
    previous_cells = None
    has_fixed_format = False
    for pattern in TOKEN_PATTERNS:
        cells = _tokenize(texts, pattern)
        token_counts = [len(tokens) for tokens in cells if tokens]
        if cells == previous_cells or not token_counts or not 1 < np.median(token_counts) <= MAX_TOKEN_COUNT:
            continue
        if has_fixed_format and len(set(token_counts)) > 1:
            continue  # the finer tokens only cut up a field, such as a hash
        has_fixed_format = len(set(token_counts)) == 1
        previous_cells = cells
        lengths = range(1, min(max(token_counts), MAX_SLICE_LENGTH + 1))
        slices = [slice(None), *(slice(-length) for length in lengths)]
        slices += [slice(length) for length in lengths]
        slices += [slice(length, length + 1) for length in lengths]
        slices += [slice(length, None) for length in lengths]
        if has_fixed_format:
            slices = list({tokens.indices(token_counts[0]): tokens for tokens in slices}.values())
        for tokens in slices:
            yield KeySource((column.name,), pattern, tokens), _encode_slices(cells, tokens)


def iter_combinations(
    column_codes: Mapping[str, np.ndarray], labels: LabelMatrix
) -> Iterator[tuple[KeySource, np.ndarray]]:
    """Yield the combinations of columns that `labels` depend on jointly, each with its codes.

    `column_codes` has each column's codes for the shuffled rows of `labels`, with the most likely column first.
    """
    for size, column_count in MAX_COMBINED_COLUMNS.items():
        for names in combinations(list(column_codes)[:column_count], size):
            parts = [column_codes[name] for name in names]
            codes = combine_codes(parts)
            if _has_interaction(codes, parts, labels):
                yield KeySource(names), codes


def combine_codes(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return a code for each distinct combination of the codes `parts`, in order, with -1 where any is -1."""
    codes = parts[0]
    for part in parts[1:]:
        is_known = (codes >= 0) & (part >= 0)
        combined = codes[is_known] * (part.max() + 1) + part[is_known]
        codes = np.full(len(part), -1)
        codes[is_known] = np.unique(combined, return_inverse=True)[1]
    return codes


def _has_interaction(codes: np.ndarray, parts: Sequence[np.ndarray], labels: LabelMatrix) -> bool:
    """Return whether the goal depends on the combination `codes` by more than the sum of the effects of its `parts`.

    A change in any one part of a key gives another entity, and so loses all the agreement between two labels. Under
    additive effects, such as those of month and hour, these losses add up to the whole agreement only once.
    """
    within = labels.compute_distances(*pair_rows(codes))[:, :1]
    rows = np.arange(len(codes))
    unrelated = labels.compute_distances(rows[:-1], rows[1:])[:, :1]
    if compute_icc(within, unrelated)[0] < MIN_INTERACTION:
        return False
    losses = []
    for index in range(len(parts)):
        first, second = pair_rows(combine_codes([*parts[:index], *parts[index + 1 :]]))
        is_changed = (codes[first] != codes[second]) & (codes[first] >= 0) & (codes[second] >= 0)
        between = labels.compute_distances(first[is_changed], second[is_changed])[:, :1]
        if len(between) < MIN_PAIR_COUNT or not compute_icc(within, between)[0]:
            return False
        losses.append(np.nanmean(between) - np.nanmean(within))
    agreement = np.nanmean(unrelated) - np.nanmean(within)
    return bool(sum(losses) - agreement >= MIN_INTERACTION * np.nanmean(unrelated))


def _tokenize(texts: Sequence[str], pattern: str) -> list[list[str]]:
    """Return the matches of `pattern` in each of `texts`, in lower case and with numbers padded by zeros."""
    find_tokens = re.compile(pattern).findall
    return [[token.zfill(NUMBER_WIDTH) for token in find_tokens(text.casefold())] for text in texts]


def _encode_slices(cells: Sequence[list[str]], tokens: slice) -> np.ndarray:
    """Return the rank of the slice `tokens` of each of `cells`, with -1 where it is empty."""
    return pd.factorize(np.array([" ".join(cell[tokens]) or None for cell in cells], object), sort=True)[0]
