"""Detects the characters that separate, quote and escape the cells of a text file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.graph.options.read_options import ReadOptions
from taskgraph.tables.number_parsing import is_number
from taskgraph.tables.readers.headers import Row

SEPARATORS = "\t,;|"  # Of two with equal scores, the earlier wins.
MAX_SCORED_CELLS = 200  # In each row.
MIN_SINGLE_QUOTES_PER_LINE = 0.2  # Fewer cells that open with a single quote are taken for apostrophes.
# What a wrong dialect leaves in a cell: a separator that no space follows, as one would in prose, or an outer quote.
_STRAY_SYNTAX = re.compile(r"""\t|[,;|](?! )|^['"]|['"]$""")
_SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?\n')  # as Excel writes it
_OPENSMILE_HEADER = re.compile(r"name;frame(Time|Index);")

csv.field_size_limit(2**31 - 1)  # A whole transcript may be one cell.


@dataclass(frozen=True)
class Dialect:
    """The syntax of a delimited file."""

    separator: str = ","
    quote: str | None = '"'
    escape: str | None = None
    is_multiline: bool = True  # False if no cell holds a line break.

    def iter_rows(self, lines: Iterable[str], strict: bool = False) -> Iterator[Row]:
        """Yield the rows of `lines`. If `strict`, raise `csv.Error` for malformed quotes."""
        reader = csv.reader(
            (line.strip(" \n") + "\n" for line in lines) if self.separator == " " else lines,
            delimiter=self.separator,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=True,
            strict=strict,
        )
        line_number = 1
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1


def iter_lines(data: bytes, offset: int = 0) -> Iterator[str]:
    """Iterate over the decoded lines of `data` from byte `offset` on."""
    stream = io.BytesIO(data)
    stream.seek(offset)
    return map(bytes.decode, stream)


class DialectScore(NamedTuple):
    """How much the rows that a dialect gives look like a table. Scores compare field by field."""

    is_regular: bool  # All rows have one width, and all quotes are well formed.
    row_quality: float  # The fraction of rows of the most common width, counting twice those with no stray syntax.


def find_dialect(data: bytes, head: str, suffix: str, options: ReadOptions) -> Dialect:
    """Return the dialect that scores best on `head`, the first lines of `data`, among those that `options` allow.

    A file with none of `SEPARATORS` is split at spaces, unless its `suffix` says that it has just one column.
    """
    if _OPENSMILE_HEADER.match(head):
        return Dialect(";", _get_quotes(options, ["'"])[0])

    declaration = _SEPARATOR_DECLARATION.match(head)
    stated_separator = options.separator or (declaration[1] if declaration else None)
    separators = stated_separator or [separator for separator in SEPARATORS if separator in head]
    scores = _score_dialects(data, head, separators, options)
    # A title or a cell may hold a separator now and then.
    filled_line_count = sum(bool(line.strip()) for line in head.split("\n"))
    scores = {
        dialect: score
        for dialect, score in scores.items()
        if stated_separator or score.is_regular or head.count(dialect.separator) > (filled_line_count - 1) / 2
    }
    scores = scores or _score_dialects(data, head, "," if suffix in (".csv", ".tsv") else " ", options)
    dialect = replace(max(scores, key=scores.__getitem__), escape=None)

    # The first escaped quote may come long after the head, so the whole file decides on the escape.
    if b"\\" in data and (f"\\{dialect.quote}".encode() in data or f"\\{dialect.separator}" in head):
        escaped_dialect = replace(dialect, escape="\\")
        irregular_count = _count_irregular_rows(data, dialect)
        if irregular_count and _count_irregular_rows(data, escaped_dialect) < irregular_count:
            return escaped_dialect
        if _has_only_escaped_quotes(data, dialect) and _count_irregular_rows(data, escaped_dialect) <= irregular_count:
            return escaped_dialect
    return dialect


def resolve_quoting(data: bytes, offset: int, dialect: Dialect, column_count: int, is_quote_stated: bool) -> Dialect:
    """Return `dialect`, adapted to what the quotes mean in the rows of `data` from byte `offset` on.

    Unless `is_quote_stated`, quotes are plain text if each line has `column_count` cells without them, and a quote is
    never closed. Tab-separated text has a standard without quotes, so there a quote never joins such cells.
    """
    is_tabbed = dialect.separator == "\t"
    if not _has_open_quote(data, offset, dialect, "\n\t" if is_tabbed else "\n"):
        return replace(dialect, is_multiline=bool(dialect.escape))
    if is_quote_stated or column_count < 2:
        return dialect
    if any(line.count(dialect.separator) != column_count - 1 for line in iter_lines(data, offset) if line != "\n"):
        return dialect
    if is_tabbed or not is_well_quoted(iter_lines(data, offset), dialect):
        return replace(dialect, quote=None, is_multiline=bool(dialect.escape))
    return dialect


def is_well_quoted(lines: Iterable[str], dialect: Dialect) -> bool:
    """Return whether each quoted cell of `lines` is closed, and ends at its closing quote."""
    return all(cells is not None for cells in _iter_strict_rows(lines, dialect))


def _has_only_escaped_quotes(data: bytes, dialect: Dialect) -> bool:
    """Return whether `data` looks as a writer that escapes with backslashes leaves it, even in unquoted cells.

    It then has an escaped quote, no backslash before an ordinary character, and no bare quote inside a cell.
    """
    if not dialect.quote or f"\\{dialect.quote}".encode() not in data:
        return False
    quote = re.escape(dialect.quote.encode())
    separator = re.escape(dialect.separator.encode())
    unescaped = re.sub(rb"\\(?:[\\\n]|%b|%b)" % (quote, separator), b"_", data)
    inner_quote = rb"[^%b\n]%b[^%b\n]" % (separator, quote, separator)
    return b"\\" not in unescaped and not re.search(inner_quote, unescaped)


def _has_open_quote(data: bytes, offset: int, dialect: Dialect, boundaries: str) -> bool:
    """Return whether, from `offset` on, a quoted cell of `data` may hold one of the characters in `boundaries`."""
    if not dialect.quote or data.find(dialect.quote.encode(), offset) < 0:
        return False
    quote = dialect.quote
    escape = re.escape(dialect.escape or "")
    character = f"[^{quote}{escape}{boundaries}]|{quote}{quote}" + (f"|{escape}." if escape else "")
    pattern = rf"(?:^|[\x{ord(dialect.separator):02x}\n]) *{quote}(?:{character})*(?:[{boundaries}]|$)"
    offsets = pa.array([offset, len(data)], pa.int64()).buffers()[1]
    body = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])  # With no copy.
    return bool(pc.match_substring_regex(body, pattern)[0].as_py())


def _get_quotes(options: ReadOptions, default: list[str | None]) -> list[str | None]:
    """Return the candidate quote characters: the one that `options` set, or else `default`."""
    if options.quote:
        return [None if options.quote == "none" else options.quote]
    return default


def _score_dialects(
    data: bytes, head: str, separators: Iterable[str], options: ReadOptions
) -> dict[Dialect, DialectScore]:
    """Score each of `separators` with each plausible quote and escape, on the rows of `data` that `head` covers."""
    row_count = head.count("\n") + 1
    scores = {}
    for separator in separators:
        quotes = _get_quotes(options, ["'", '"'] if _may_be_single_quoted(head, separator) else ['"'])
        for quote in quotes:
            escapes = [None, "\\"] if f"\\{quote}" in head else [None]
            for escape in escapes:
                dialect = Dialect(separator, quote, escape)
                scores[dialect] = _score_dialect(data, dialect, row_count)
    return scores


def _score_dialect(data: bytes, dialect: Dialect, row_count: int) -> DialectScore:
    """Score `dialect` on the first `row_count` rows of `data`."""
    rows = list(islice(_iter_strict_rows(iter_lines(data), dialect), row_count))
    split_rows = [cells for cells in rows if cells and len(cells) > 1]
    if not split_rows:
        return DialectScore(False, 0)
    ((width, regular_count),) = Counter(map(len, split_rows)).most_common(1)
    clean_count = sum(all(map(_is_clean, cells[:MAX_SCORED_CELLS])) for cells in split_rows if len(cells) == width)
    return DialectScore(regular_count == len(rows), (regular_count + clean_count) / len(rows))


def _count_irregular_rows(data: bytes, dialect: Dialect) -> int:
    """Count the rows of `data` that are malformed in `dialect`, or do not have the most common width."""
    widths = Counter(len(cells or ()) for cells in _iter_strict_rows(iter_lines(data), dialect))
    return widths.total() - max((count for width, count in widths.items() if width), default=0)


def _iter_strict_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[list[str] | None]:
    """Yield the cells of each non-empty row of `lines`, or None for a row whose quotes are malformed."""
    remaining_lines = iter(lines)
    while True:
        try:
            yield from (cells for _, cells in dialect.iter_rows(remaining_lines, strict=True) if cells)
            return
        except csv.Error:
            yield None


def _is_clean(cell: str) -> bool:
    return not _STRAY_SYNTAX.search(cell) or is_number(cell.strip())


def _may_be_single_quoted(head: str, separator: str) -> bool:
    """Return whether more cells of `head` open with a single quote than with a double one, and some close with it."""
    single_count, double_count = (head.count(separator + quote) + head.count("\n" + quote) for quote in "'\"")
    is_frequent = single_count > max(double_count, MIN_SINGLE_QUOTES_PER_LINE * head.count("\n"))
    return is_frequent and ("'" + separator in head or "'\n" in head)
