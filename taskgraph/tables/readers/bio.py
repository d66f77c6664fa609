"""Reads tagged text with one word and its tags on each line and no header, as in the CoNLL-2003 files."""

import re
import statistics
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.diagnostics import make_error
from taskgraph.tables.columns import Column, RowLocations, cast_to_floats
from taskgraph.tables.raw_table import RawTable, ReadContext
from taskgraph.tables.readers.sentences import WORD, SentenceCollector, format_field_count

SUFFIXES = (".conll", ".bio", ".iob", ".iob2", ".bioes", ".iobes", ".bilou", ".bmes")
DOCUMENT_MARKER = "-DOCSTART-"
HEAD_BYTES = 1 << 16  # examined to detect the format
SAMPLE_ROW_COUNT = 1000  # examined to find the tag columns that distinguish a comment from the word #
MAX_SEARCHED_COLUMNS = 20  # for tags
MIN_TAGGED_FRACTION = 0.9  # of a column's cells, for it to be a tag column
MIN_NUMBERED_FRACTION = 0.5  # of the first column's cells: above it, the column numbers the words
_TAG = re.compile(r"[OBIESLUMW]|(?i:o|[BIESLUMW][-_]\S+|\S+[-_][BIESLUMW])")
_MIDDLE_COLUMN_NAMES = {3: ("pos",), 4: ("pos", "chunk")}  # between the word and the tag, by the number of columns


def is_bio(text: bytes, suffix: str) -> bool:
    """Return whether `text`, from a file with the extension `suffix`, is a BIO file.

    Unless `suffix` is in `SUFFIXES`, the first word must have a tag, so that a table with a header stays one.
    """
    if suffix in SUFFIXES:
        return True
    head = text[:HEAD_BYTES].decode(errors="ignore").lstrip()
    if head.startswith(DOCUMENT_MARKER):
        return True
    if suffix == ".csv" or not re.search(r"\n[ \t]*\n\s*\S", head):
        return False
    rows = [_split_fields(line) for line in head.split("\n")[:-1] if line.strip() and not line.startswith("#")]
    return any(_TAG.fullmatch(rows[0][index]) for index in _find_tag_columns(rows))


def read_bio(data: bytes, file_name: str, context: ReadContext) -> RawTable:
    """Read the BIO file in `data` as a table with one row for each word."""
    sentences = _collect_sentences(data.decode().split("\n"), file_name, context)
    fields = sentences.get_field_arrays()
    locations = sentences.locations
    positions = np.array(sentences.positions)
    is_numbered = len(fields) > 1 and _check_word_numbers(fields, positions, locations, context)
    word_index = 1 if is_numbered else 0
    tag_indices = _find_tag_columns(sentences.words)
    names = _name_columns(len(fields), word_index, tag_indices)
    columns = []
    for index in range(word_index, len(fields)):
        cells = fields[index]
        if index in tag_indices and index != word_index:
            cells = _convert_to_iob2(cells, positions, locations, context)
        alias = f"column_{index + 1}"
        columns.append(Column(names.get(index, alias), cells, locations, ".", (alias,), is_nominal=index in names))
    return sentences.build_table(columns, locations)


def _name_columns(column_count: int, word_index: int, tag_indices: Sequence[int]) -> dict[int, str]:
    """Return, by column index, the names of the word, the main tag and, in the standard layouts, the other columns."""
    is_numbered = word_index > 0
    last_index = column_count - 1
    tag_index = last_index
    if tag_indices:  # Numbered files put the main tags first, and then nested ones or notes.
        tag_index = tag_indices[0] if is_numbered else tag_indices[-1]
    names: dict[int, str] = {}
    if not is_numbered and tag_index == last_index:
        names.update(enumerate(_MIDDLE_COLUMN_NAMES.get(column_count, ()), 1))
    return names | {tag_index: "tag", word_index: WORD}


def _check_word_numbers(
    fields: list[pa.Array], positions: np.ndarray, locations: RowLocations, context: ReadContext
) -> bool:
    """Return whether the first of `fields` numbers the words, within each sentence or through the file.

    Raise if the numbers restart within a sentence, and warn of any other wrong number.
    """
    is_integer = pc.match_substring_regex(fields[0], r"^\d{1,9}$")
    numbers = cast_to_floats(pc.if_else(is_integer, fields[0], None).cast(pa.int64()))
    origin = 0 if np.sum(numbers == positions - 1) > np.sum(numbers == positions) else 1
    is_consecutive = np.diff(numbers, prepend=origin - 1) == 1
    is_expected = is_consecutive | (numbers == positions - 1 + origin)
    if is_expected.mean() <= MIN_NUMBERED_FRACTION:
        return False
    is_restart = ~is_expected & (numbers == origin) & np.append(is_consecutive[1:], False)
    if is_restart.any():
        message = f"the word numbers restart at {locations[int(is_restart.argmax())]}, within a sentence"
        raise make_error(message, context.span, "put a blank line between sentences, or correct the numbers")
    if not is_expected.all():
        row = int(is_expected.argmin())
        message = f'the word at {locations[row]} is numbered "{fields[0][row].as_py()[:20]}", out of sequence'
        context.warn(message, "words are read in the order of their lines; check that no line is missing")
    return True


def _split_fields(line: str) -> list[str]:
    """Split `line` at tabs, so that a word may contain spaces, or at spaces if it has no tab."""
    line = line.strip(" \t")
    fields = (field.strip(" ") for field in line.split("\t" if "\t" in line else " "))
    return [field for field in fields if field]


def _find_tag_columns(rows: Sequence[list[str]]) -> list[int]:
    """Return the indices of the columns of `rows`, after the first, that hold BIO tags.

    A column that holds only O counts only if it is the last.
    """
    column_count = len(rows[0]) if rows else 0
    tag_indices = []
    for index in range(1, min(column_count, MAX_SEARCHED_COLUMNS)):
        tags = [row[index] for row in rows if index < len(row) and _TAG.fullmatch(row[index])]
        if len(tags) >= MIN_TAGGED_FRACTION * len(rows) and (index == column_count - 1 or set(tags) != {"O"}):
            tag_indices.append(index)
    return tag_indices


def _collect_sentences(lines: Sequence[str], file_name: str, context: ReadContext) -> SentenceCollector:
    """Parse `lines` into words, comments and boundaries. Raise for a word with an unusual number of fields."""
    rows = list(map(_split_fields, lines))
    word_rows = [row for row in rows if row and not row[0].startswith(("#", DOCUMENT_MARKER))]
    column_count = statistics.mode(map(len, word_rows)) if word_rows else 1
    tag_indices = _find_tag_columns([row for row in word_rows[:SAMPLE_ROW_COUNT] if len(row) == column_count])
    sentences = SentenceCollector(file_name, context)
    for line_number, row in enumerate(rows, 1):
        if not row:
            sentences.end_sentence()
        elif row[0] == DOCUMENT_MARKER:
            sentences.end_sentence()
            sentences.start_document()
        elif row[0].startswith("#") and not _is_word(row, column_count, tag_indices):
            sentences.add_comment(lines[line_number - 1].strip())
        elif len(row) == column_count:
            sentences.add_word(line_number, row)
        else:
            field_count = format_field_count(len(row))
            message = f"line {line_number} of {file_name} has {field_count}, and most lines have {column_count}"
            hint = "give every word all its tags; if a word holds a space, put tabs between the columns"
            raise make_error(message, context.span, hint)
    return sentences


def _is_word(row: list[str], column_count: int, tag_indices: Sequence[int]) -> bool:
    """Return whether `row`, which starts with #, is a word such as # or #hashtag, and not a comment."""
    if len(row) != column_count:
        return False
    return all(_TAG.fullmatch(row[index]) for index in tag_indices) if tag_indices else "=" not in row[1:3]


def _convert_to_iob2(tags: pa.Array, positions: np.ndarray, locations: RowLocations, context: ReadContext) -> pa.Array:
    """Return `tags` with B- at the start of every span. The spans stay the same.

    The original CoNLL files (IOB1) start a span with I-, unless it is adjacent to another span of its type.
    """
    if pc.any(pc.match_substring_regex(tags, "^[ESLUMW]-")).as_py():  # In IOE, a span does start with I-.
        return tags
    span_types = pc.utf8_slice_codeunits(tags, 2).dictionary_encode().indices.to_numpy()
    is_inside = pc.starts_with(tags, "I-").to_numpy(zero_copy_only=False)
    starts_span = is_inside & ((positions == 1) | (span_types != np.roll(span_types, 1)))
    if starts_span.any():
        message = f"{starts_span.sum():,} of the spans start with I-, first at {locations[int(starts_span.argmax())]}"
        context.warn(message, "they are read as starting with B-, which marks the same spans")
    return pc.if_else(starts_span, pc.utf8_replace_slice(tags, 0, 1, "B"), tags)
