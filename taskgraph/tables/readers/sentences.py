"""The layout that CoNLL-U and BIO files share: one word on each line, comments, and blank lines between sentences."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from taskgraph.diagnostics import make_error
from taskgraph.tables.column_names import normalize_column_name, normalize_whitespace
from taskgraph.tables.columns import TEXT_TYPE, Column, RowLocations
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.size_limits import check_column_count, check_memory

SENTENCE = "sentence"
POSITION = "position"
WORD = "word"
DOCUMENT = "document"
_PROPERTY_COMMENT = re.compile(r"#([^=]{1,100})=(.*)")


@dataclass
class SentenceCollector:
    """Collects the words of a file as its lines are read."""

    file_name: str
    context: ReadContext
    words: list[list[str]] = field(default_factory=list)  # the fields of each word
    line_numbers: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # of each word in its sentence, from 1
    document_starts: list[int] = field(default_factory=list)  # word indices
    properties: dict[str, dict[int, str]] = field(default_factory=dict)  # by name, then by the sentence's first word
    sentence_length: int = 0  # words so far in the current sentence

    def add_word(self, line_number: int, fields: list[str]) -> None:
        """Append a word with `fields` to the current sentence."""
        self.sentence_length += 1
        self.words.append(fields)
        self.line_numbers.append(line_number)
        self.positions.append(self.sentence_length)

    def add_comment(self, comment: str) -> None:
        """Record a `comment` of the form `# newdoc` or `# name = value`, and ignore any other."""
        if comment[1:].split()[:1] == ["newdoc"]:
            self.start_document()
        elif match := _PROPERTY_COMMENT.match(comment):
            sentence_start = len(self.words) - self.sentence_length
            self.properties.setdefault(normalize_whitespace(match[1]), {})[sentence_start] = match[2].strip()

    def end_sentence(self) -> None:
        """Make the next word start a sentence."""
        self.sentence_length = 0

    def start_document(self) -> None:
        """Make the next word start a document."""
        self.document_starts.append(len(self.words))

    def get_field_arrays(self) -> list[pa.Array]:
        """Return one text array for each field of the words. Raise if there are no words."""
        if not self.words:
            raise make_error(f"{self.file_name} has no words", self.context.span, "write one word on each line")
        check_column_count(len(self.words[0]), self.file_name, self.context.span)
        return [pa.array(cells, TEXT_TYPE) for cells in zip(*self.words, strict=True)]

    @property
    def locations(self) -> RowLocations:
        """The line of each word."""
        return RowLocations.from_file("line", self.file_name, self.line_numbers)

    def build_table(self, field_columns: Sequence[Column], locations: RowLocations) -> RawTable:
        """Return a table of each word's sentence and position, `field_columns`, its document and its comments."""
        positions = np.array(self.positions)
        sentence_numbers = np.cumsum(positions == 1)
        columns = [
            Column(SENTENCE, pa.array(sentence_numbers), locations, is_metadata=True, is_counter=True),
            Column(POSITION, pa.array(positions), locations, is_metadata=True),
            *field_columns,
        ]
        if self.document_starts:
            documents = np.searchsorted(np.unique([0, *self.document_starts]), np.arange(len(locations)), "right")
            columns.append(Column(DOCUMENT, pa.array(documents), locations, is_metadata=True, is_counter=True))

        sentence_starts = np.flatnonzero(positions == 1)
        sentence_lengths = np.diff(sentence_starts, append=len(locations))
        length_by_start = dict(zip(sentence_starts.tolist(), sentence_lengths.tolist(), strict=True))
        self._check_property_size(length_by_start)
        used_names = {"", *(column.name for column in columns)}
        for name, values in self.properties.items():
            if normalize_column_name(name) not in used_names:
                cells = pa.array([values.get(start) for start in length_by_start], TEXT_TYPE).take(sentence_numbers - 1)
                columns.append(Column(name, cells, locations, self.context.options.decimal, is_metadata=True))
        return RawTable(self.file_name, columns, locations)

    def _check_property_size(self, length_by_start: dict[int, int]) -> None:
        """Raise if repeating each comment on every word of its sentence would exceed the memory limit."""
        byte_count = 8 * len(self.words) * len(self.properties)
        for values in self.properties.values():
            byte_count += sum(len(text) * length_by_start.get(start, 0) for start, text in values.items())
        subject = f"the comments of {self.file_name}, on each word,"
        check_memory(byte_count, subject, self.context.span, "remove the comments")


def format_field_count(count: int) -> str:
    """Return "1 field" or, for example, "3 fields"."""
    return "1 field" if count == 1 else f"{count} fields"
