"""Normalizes column names, and matches them against wildcard patterns."""

import re
import unicodedata
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from taskgraph.graph.plan import matches_wildcard, normalize_name

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # A terminal would interpret them.
_WIDTH_VARIANTS = {
    code_point: int(decomposition[1], 16)
    for code_point in range(0xFF00, 0xFFF0)
    if (decomposition := unicodedata.decomposition(chr(code_point)).split())
} | {0x3000: ord(" ")}


def normalize_whitespace(name: str) -> str:
    """Return `name` without invisible differences: kinds and runs of spaces, and how accents are composed.

    Control characters are escaped, as in <U+001B>.
    """
    name = " ".join(unicodedata.normalize("NFC", name).split())
    return _CONTROL_CHARACTERS.sub(lambda match: f"<U+{ord(match[0]):04X}>", name)


def fold_width(text: str) -> str:
    """Return `text` with its full-width and half-width characters in their usual forms.

    NFKC would also merge characters that differ in meaning, such as the superscript and the digit 2.
    """
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_WIDTH_VARIANTS))


def fold_widths(texts: pa.Array) -> pa.Array:
    """Apply `fold_width` to each of `texts`."""
    has_variants = pc.match_substring_regex(texts, r"[\x{3000}\x{ff00}-\x{ffef}]").fill_null(False)
    replacements = [fold_width(text) for text in texts.filter(has_variants).to_pylist()]
    return pc.replace_with_mask(texts, has_variants, pa.array(replacements, texts.type)) if replacements else texts


def normalize_column_name(name: str) -> str:
    """Return the form in which `name` is compared: without differences of case, width, spaces or apostrophes."""
    return normalize_name(fold_width(normalize_whitespace(name))).replace("’", "'")


def append_code(label: str, code: str) -> str:
    """Return a category name that distinguishes `code` from the other codes with the value label `label`."""
    return f"{label} ({code})"


def strip_code(label: str, code: str) -> str:
    """Return `label` as its file has it, without the `code` that `append_code` may have added."""
    return label.removesuffix(append_code("", code))


class PatternSet:
    """Column names and wildcard patterns, with a membership test that is fast enough for thousands of columns."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.names = set(map(normalize_column_name, patterns))
        # A substring test for the longest literal part of a pattern rejects most columns quickly.
        self._wildcards = [(name, max(name.split("*"), key=len)) for name in self.names if "*" in name]

    def __contains__(self, column: str) -> bool:
        column = normalize_column_name(column)
        return column in self.names or any(
            literal in column and matches_wildcard(pattern, column) for pattern, literal in self._wildcards
        )
