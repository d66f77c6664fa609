"""The counts that every drift check produces, and the rules that turn them into an error or a warning."""

from dataclasses import dataclass
from enum import StrEnum

from scipy.special import bdtrc

from taskgraph.features.profiles import Frequency

MAJORITY_FRACTION = 0.5  # an error needs more than this fraction of the filled cells to be suspect
MIN_SUSPECT_COUNT = 10  # and at least this many cells
MAX_TAIL_FRACTION = 0.1  # of the filled cells that may lie in an ordinary long tail without a warning
MIN_RUN_MULTIPLE = 2  # a count must exceed this many times the longest run in training, since blanks come in runs
ERROR_P_VALUE = 1e-9  # small enough for thousands of columns and requests
WARNING_P_VALUE = 1e-4
MAX_EXAMPLE_LENGTH = 60  # characters of a cell that a message quotes


class DriftKind(StrEnum):
    """The kinds of drift, in the order of their warnings. The value describes a drifted cell in messages."""

    CATEGORY = "a category that the training table did not have"
    NUMBER = "a number far from those in training"
    TEXT = "text with no word that the models know"
    VECTORS = "text with no word that has a vector"
    LEXICON = "text with few or no words that its lexicon lists"
    WORD = "a word that the models do not know"
    BLANK = "a blank, or an error value like #REF!"


@dataclass
class DriftCounts:
    """The numbers of cells in one column that show one kind of drift."""

    filled_count: int = 0  # the cells that were examined
    drifted_count: int = 0
    suspect_count: int = 0  # drifted cells that the nature of the column does not explain
    example: str = ""
    is_only_tail: bool = False  # whether all the numbers are within an ordinary long tail
    repeated_count: int = 0  # suspect cells that repeat another's value, and so are no further evidence
    invalid_count: int = 0  # cells that are refused whatever the other rows hold
    invalid_example: str = ""
    training_frequency: Frequency | None = None  # if set, `drifted_count` is tested against this rate

    @property
    def p_value(self) -> float:
        """The binomial probability of `drifted_count` or more cells at the training rate.

        It is 1 unless their fraction is at least halfway from the training rate to 1. A smaller shift is significant
        in any long table, and the models have learned to handle it.
        """
        training = self.training_frequency
        if not training or self.drifted_count <= MIN_RUN_MULTIPLE * training.longest_run:
            return 1.0
        rate = (training.count + 1) / (training.row_count + 2)
        if self.drifted_count < self.filled_count * (1 + rate) / 2:
            return 1.0
        return float(bdtrc(self.drifted_count - 1, self.filled_count, rate))

    @property
    def needs_warning(self) -> bool:
        """Whether enough cells have drifted to mention them."""
        if self.training_frequency:
            return self.p_value < WARNING_P_VALUE
        tolerated_count = MAX_TAIL_FRACTION * self.filled_count if self.is_only_tail else 0
        return self.drifted_count > tolerated_count

    def add(self, other: DriftCounts) -> None:
        """Add the counts of `other`, which is another part of the table."""
        self.filled_count += other.filled_count
        self.drifted_count += other.drifted_count
        self.suspect_count += other.suspect_count
        self.repeated_count += other.repeated_count
        self.invalid_count += other.invalid_count
        self.is_only_tail &= other.is_only_tail
        self.example = self.example or other.example
        self.invalid_example = self.invalid_example or other.invalid_example

    def describe_error(self, kind: DriftKind, column: str) -> str:
        """Return why drift of this `kind` in `column` stops the prediction, or "" if it does not."""
        is_significant = self.p_value < ERROR_P_VALUE
        if kind == DriftKind.BLANK:
            cells = f'{self.drifted_count:,} of the {self.filled_count:,} cells of "{column}"'
            return f"{cells} hold {kind}, {self.example}" if is_significant else ""
        is_majority = (
            self.suspect_count > MAJORITY_FRACTION * self.filled_count
            and self.suspect_count - self.repeated_count >= MIN_SUSPECT_COUNT
        )
        if is_majority or (is_significant and self.drifted_count >= MIN_SUSPECT_COUNT):
            count, example = self.drifted_count, self.example
        else:
            count, example = self.invalid_count, self.invalid_example
        if not count:
            return ""
        verb = "holds" if count == 1 else "hold"
        return f'{count:,} of the {self.filled_count:,} filled cells of "{column}" {verb} {kind}, {example}'


type CountsByColumn = dict[tuple[DriftKind, str], DriftCounts]
