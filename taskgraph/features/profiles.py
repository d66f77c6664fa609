"""Summaries of a table's input columns, against which new rows are checked for drift.

No model reads a profile. It covers the whole table, so that no row of that table is refused at prediction.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from taskgraph.data.outliers import SENTINEL_GAP, compute_outlier_bounds, find_columns_with_gaps
from taskgraph.features.blocks import Block, IndicatorBlock, NumericBlock, SparseCategoryBlock, TermBlock
from taskgraph.graph.options.source_options import InputSource, Lexicon, Word
from taskgraph.schema import saved_as
from taskgraph.tables.number_parsing import is_blank

SAMPLE_ROW_COUNT = 1 << 14  # enough for the quantiles below; extremes and counts use every row
MIN_Z_SCORE = 8  # standard deviations from the median that are always plausible; nets clip their inputs there
MIN_EXTRAPOLATION = 2  # times the distance from the median to the extreme that is always plausible
# The fraction of the median by which a value may always differ from it. New years, Unix times and dates such as
# 20240131 differ by less than this, and values in another unit of measurement by more.
MIN_RELATIVE_CHANGE = 0.25
MIN_SHRINK_FACTOR = 3  # a positive number is plausible down to the minimum divided by this
COUNTER_Z_SCORE = 100  # standard deviations by which a counter, such as days since a start, may have advanced
COUNTER_STEP_FRACTION = 0.9  # a column is a counter if this fraction of its row-to-row changes have the same sign
MIN_COVERAGE_RATIO = 0.25  # of a lexicon's median coverage; another language shares a few short words by chance
STRIPE_WIDTH = 32  # columns that are read in one pass over the rows
_WORD = re.compile(r"[^\W_]+")


@saved_as(
    "NumberRange",
    minimum="minimum",
    maximum="maximum",
    lower_bound="lower_bound",
    upper_bound="upper_bound",
    lower_positive_bound="lower_positive_bound",
    outliers="outliers",
)
@dataclass(frozen=True)
class NumberRange:
    """The values that a column had, and those that it could plausibly have. A bound of None is infinite."""

    minimum: float  # without `outliers`
    maximum: float
    lower_bound: float | None
    upper_bound: float | None
    lower_positive_bound: float  # positive values below this are implausible
    outliers: tuple[float, ...]  # sentinels such as -999, and typing errors

    def find_unseen(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` outside the range that the column had."""
        return (values < self.minimum) | (values > self.maximum)

    def find_implausible(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` that are too far out to be on the column's scale."""
        mask = (values > 0) & (values < self.lower_positive_bound)
        if self.lower_bound is not None:
            mask |= values < self.lower_bound
        if self.upper_bound is not None:
            mask |= values > self.upper_bound
        return mask & ~np.isin(values, self.outliers)


@saved_as("Frequency", count="count", row_count="row_count", longest_run="longest_run")
@dataclass(frozen=True)
class Frequency:
    """How often the rows of a column had some property, such as being blank."""

    count: int
    row_count: int
    longest_run: int  # of consecutive rows

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Frequency:
        """Summarize `mask`, which has an element for each row."""
        if not mask.any():
            return cls(0, len(mask), 0)
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))  # the start and the end of each run
        run_lengths = edges[1::2] - edges[::2]
        return cls(int(mask.sum()), len(mask), int(run_lengths.max()))


@saved_as(
    "BlockProfile",
    blanks="blanks",
    ranges="ranges",
    unmatched="unmatched",
    max_unmatched_word_count="max_unmatched_word_count",
    min_coverage="min_coverage",
)
@dataclass(frozen=True)
class BlockProfile:
    """The summaries of one block. `blanks` and `ranges` are by column name."""

    blanks: dict[str, Frequency] = field(default_factory=dict)
    ranges: dict[str, NumberRange] = field(default_factory=dict)
    unmatched: Frequency | None = None  # of texts with no word in the vocabulary, among those that are not blank
    max_unmatched_word_count: int = 0  # of the longest such text, for a block of terms
    min_coverage: float = 0.0  # for a lexicon: a text with no more coverage than this counts as unmatched


Profiles = Mapping[str, Sequence[BlockProfile]]  # by `get_input_key`, one for each block
_cache: WeakKeyDictionary[Block, BlockProfile] = WeakKeyDictionary()  # variants share their blocks


def profile_block(block: Block, texts: Mapping[str, np.ndarray]) -> BlockProfile:
    """Return the profile of `block`. `texts` has the cells of each column that is read as terms."""
    if block not in _cache:
        _cache[block] = _compute_profile(block, texts)
    return _cache[block]


def find_blanks(block: Block) -> Iterator[np.ndarray]:
    """Yield a mask of the blank rows for each column of `block`, which holds plain numbers or categories."""
    if isinstance(block, IndicatorBlock):
        yield from (block.values == 0).T
    elif isinstance(block, SparseCategoryBlock):
        blank_indices = np.flatnonzero(np.diff(block.column_indices, prepend=-1))
        for indicator in block.values[:, blank_indices].T.tocsr():
            yield indicator.toarray().ravel() > 0
    else:
        for start in range(0, block.values.shape[1], STRIPE_WIDTH):
            yield from ~np.isfinite(block.values[:, start : start + STRIPE_WIDTH]).T


def find_blank_texts(texts: Sequence[str] | np.ndarray) -> np.ndarray:
    """Return a mask of the `texts` that are empty or a spreadsheet's error value, such as `#REF!`."""
    return np.fromiter((not text or (text[0] == "#" and is_blank(text)) for text in texts), bool, len(texts))


def find_word_terms(terms: Sequence[str]) -> np.ndarray:
    """Return a mask of the `terms` that have a letter or a digit, since punctuation is shared between languages."""
    return np.fromiter((bool(_WORD.search(term)) for term in terms), bool, len(terms))


def find_unmatched(block: Block, source: InputSource | None, min_coverage: float) -> np.ndarray:
    """Return a mask of the rows with no word in the vocabulary of `block`, which holds terms or a lexicon's scores.

    For a lexicon, that includes the rows whose coverage is at most `min_coverage`.
    """
    if isinstance(source, Lexicon):
        return _compute_coverage(block) <= min_coverage
    is_counted = find_word_terms(block.names) | isinstance(source, Word)
    return block.values @ is_counted.astype(np.float32) == 0


def count_words(texts: Sequence[str] | np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the number of words in each of the `texts` that `mask` selects, and 0 for the others."""
    counts = np.zeros(len(texts), np.int64)
    counts[mask] = [len(_WORD.findall(texts[row])) for row in np.flatnonzero(mask).tolist()]
    return counts


def _compute_profile(block: Block, texts: Mapping[str, np.ndarray]) -> BlockProfile:
    """Summarize the blanks of `block`, and the ranges of its numbers or the texts that match no vocabulary."""
    if block.source is None:
        blanks = dict(zip(block.columns, map(Frequency.from_mask, find_blanks(block)), strict=False))
        return BlockProfile(blanks, dict(_compute_ranges(block)) if isinstance(block, NumericBlock) else {})
    column = block.columns[0]
    if isinstance(block, TermBlock):
        is_blank_row = find_blank_texts(texts[column])
    elif isinstance(block, NumericBlock):
        is_blank_row = np.isnan(block.values).all(1)
    else:
        is_blank_row = np.fromiter((not item for item in block.values), bool, len(block.values))
    blanks = {column: Frequency.from_mask(is_blank_row)}
    if not (isinstance(block, TermBlock) or isinstance(block.source, Lexicon)):
        return BlockProfile(blanks)
    min_coverage = 0.0
    if isinstance(block.source, Lexicon) and not is_blank_row.all():
        min_coverage = MIN_COVERAGE_RATIO * float(np.median(_compute_coverage(block)[~is_blank_row]))
    is_unmatched = find_unmatched(block, block.source, min_coverage)
    word_count = int(count_words(texts[column], is_unmatched).max()) if isinstance(block, TermBlock) else 0
    return BlockProfile(blanks, {}, Frequency.from_mask(is_unmatched[~is_blank_row]), word_count, min_coverage)


def _compute_coverage(block: Block) -> np.ndarray:
    """Return the matches per word in each row of a lexicon's `block`: its coverage, or its categories' frequencies."""
    scores = block.values[:, -1:] if block.names[-1] == "coverage" else block.values
    return np.nansum(np.abs(scores), 1)


def _compute_ranges(block: NumericBlock) -> Iterator[tuple[str, NumberRange]]:
    """Yield the name and range of each column of `block` that is not constant."""
    minima = np.fmin.reduce(block.values)
    maxima = np.fmax.reduce(block.values)
    exponent = max(1.0, np.log10(len(block.columns)))  # more columns give a row more chances of an extreme value
    step = len(block.values) // SAMPLE_ROW_COUNT + 1
    samples = block.values[::step]
    with np.errstate(invalid="ignore", over="ignore"):
        has_gap = find_columns_with_gaps(samples, np.arange(len(samples)), minima, maxima)
        may_have_outliers = has_gap | np.isinf(maxima - minima)
    for index, name in enumerate(block.columns):
        extremes = np.array([minima[index], maxima[index]])
        outliers = np.empty(0)
        if may_have_outliers[index]:
            values = block.values[np.isfinite(block.values[:, index]), index]
            low, high = compute_outlier_bounds(values, typo_gap=SENTINEL_GAP)
            is_inlier = (values >= low) & (values <= high)
            outliers = np.unique(values[~is_inlier])
            extremes = np.array([values[is_inlier].min(initial=np.inf), values[is_inlier].max(initial=-np.inf)])
        sample = samples[:, index]
        sample = sample[(sample >= extremes[0]) & (sample <= extremes[1])]
        if len(sample) and extremes[0] < extremes[1]:
            yield name, _compute_range(sample.astype(float), float(extremes[0]), float(extremes[1]), outliers, exponent)


@np.errstate(over="ignore", invalid="ignore")
def _compute_range(
    sample: np.ndarray, minimum: float, maximum: float, outliers: np.ndarray, exponent: float
) -> NumberRange:
    """Derive a column's bounds from its extremes and `sample`, which has inliers in the order of the table.

    `exponent` is that of `_extrapolate`.
    """
    ordered = np.sort(sample)
    tail_index = int(np.sqrt(len(ordered) - 1))  # on a log scale of rank, about midway between extreme and median
    low_quantile, median, high_quantile = ordered[[tail_index, len(ordered) // 2, -1 - tail_index]].tolist()
    margin = max(MIN_Z_SCORE * sample.std(), MIN_RELATIVE_CHANGE * abs(median), maximum - minimum)
    lower_bound = median - max(margin, _extrapolate(median - low_quantile, median - minimum, exponent))
    upper_bound = median + max(margin, _extrapolate(high_quantile - median, maximum - median, exponent))
    steps = np.sign(np.diff(sample))
    is_counter = abs(steps.sum()) >= (2 * COUNTER_STEP_FRACTION - 1) * np.count_nonzero(steps)
    if is_counter:
        upper_bound = max(upper_bound, median + COUNTER_Z_SCORE * sample.std())
    lower_positive_bound = 0.0
    if minimum > 0:
        log_distance = _extrapolate(np.log(median / low_quantile), np.log(median / minimum), exponent)
        lower_positive_bound = min(median * np.exp(-log_distance), minimum / MIN_SHRINK_FACTOR)
    return NumberRange(
        minimum,
        maximum,
        float(lower_bound) if np.isfinite(lower_bound) else None,
        float(upper_bound) if np.isfinite(upper_bound) else None,
        float(lower_positive_bound),
        tuple(outliers.tolist()),
    )


def _extrapolate(quantile_distance: float, extreme_distance: float, exponent: float) -> float:
    """Return how far from the median a tail may reach, given the distances of a tail quantile and of the extreme.

    The extreme's distance is multiplied `exponent` times by the ratio of the two, so a long tail gets a wide bound.
    If the quantile equals the median, the few other values say nothing about the tail, and the bound is infinite.
    """
    if extreme_distance <= 0:
        return 0.0
    if quantile_distance <= 0:
        return np.inf
    return extreme_distance * np.float64(max(MIN_EXTRAPOLATION, extreme_distance / quantile_distance)) ** exponent
