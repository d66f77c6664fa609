"""Streams word vectors from GloVe's text format, or from word2vec's text or binary format."""

import codecs
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO

import numpy as np

from taskgraph.diagnostics import Span, make_error
from taskgraph.tables.size_limits import check_column_count

WordFilter = Callable[[bytes], bool]
WordVectors = Iterator[tuple[bytes, np.ndarray]]

MAX_LINE_BYTES = 1 << 22
READ_BYTES = 1 << 20
_FORMAT_HINT = "use GloVe's text format (a word and its numbers on each line), or word2vec's text or binary format"
_HEADER = re.compile(rb"(\d{1,12}) (\d{1,12})\s*")  # word2vec's word count and width
_TEXT_ROW = re.compile(rb"\S+(?:[ \t]+[-+.\deE]++)++\s*")


def read_word_vectors(
    stream: IO[bytes], is_needed: WordFilter, file_name: str, span: Span | None
) -> tuple[int, WordVectors]:
    """Return the width of the vectors in `stream`, and an iterator over the entries whose word `is_needed`."""
    first_line = stream.readline(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8)
    header = _HEADER.fullmatch(first_line)
    body_offset = stream.tell()
    first_row = stream.readline(MAX_LINE_BYTES) if header else first_line
    width = int(header[2]) if header else len(first_row.split()) - 1
    check_column_count(width, file_name, span)
    if _TEXT_ROW.fullmatch(first_row) and len(first_row.split()) == width + 1:
        lines = chain([first_row], iter(lambda: stream.readline(MAX_LINE_BYTES), b""))
        return width, _iter_text_rows(enumerate(lines, 2 if header else 1), width, is_needed, file_name, span)
    if not (header and width):
        raise make_error(f"{file_name} is not a file of word vectors", span, _FORMAT_HINT)
    stream.seek(body_offset)
    return width, _iter_binary_rows(stream, int(header[1]), width, is_needed, file_name, span)


def _iter_text_rows(
    lines: Iterator[tuple[int, bytes]], width: int, is_needed: WordFilter, file_name: str, span: Span | None
) -> WordVectors:
    """Parse those of the numbered `lines` whose word `is_needed`. Each has a word, then `width` numbers."""
    for line_number, line in lines:
        fields = line.split(None, 1)
        if not (fields and is_needed(fields[0])):
            continue
        word, *numbers = line.rsplit(None, width)
        try:
            vector = np.array(numbers, np.float32).reshape(width)
        except ValueError:
            message = f"line {line_number} of {file_name} does not hold {width} numbers"
            raise make_error(message, span, _FORMAT_HINT) from None
        if is_needed(word):  # some of GloVe's words contain spaces
            yield word, vector


def _iter_binary_rows(
    stream: IO[bytes], word_count: int, width: int, is_needed: WordFilter, file_name: str, span: Span | None
) -> WordVectors:
    """Parse `word_count` entries: a word, a space, `width` little-endian floats, and an optional line break."""
    vector_bytes = 4 * width
    buffer = b""
    start = 0
    for _ in range(word_count):
        space_index = buffer.find(b" ", start)
        while not 0 <= space_index < len(buffer) - vector_bytes:
            chunk = stream.read(READ_BYTES)
            if not chunk or len(buffer) - start > MAX_LINE_BYTES:
                message = f"{file_name} ends before the {word_count:,} words that it announces"
                raise make_error(message, span, _FORMAT_HINT)
            buffer = buffer[start:] + chunk
            start = 0
            space_index = buffer.find(b" ")
        word = buffer[start:space_index].lstrip(b"\n")
        if is_needed(word):
            yield word, np.frombuffer(buffer, "<f4", width, space_index + 1).copy()
        start = space_index + 1 + vector_bytes
