"""Escapes users' text, so that a spreadsheet, a Markdown viewer or a terminal does not interpret it."""

import re

# Both patterns are also valid in Arrow's regex engine. Leading apostrophes match too, so that escaping is reversible.
FORMULA_PATTERN = r"^'*(\s*[=+@-]|[\t\r])"
# A signed number, signs alone, or a signed name such as a video's id. None can call a function or reach another file.
SAFE_CELL_PATTERN = r"^([+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?%?|[=+@/-]+|[+-][\d.-]*[A-Za-z_][\w.-]*)$"
_MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
# C0 and C1 controls except tab and newline, and the bidirectional controls, which reorder a line.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_for_spreadsheet(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = re.match(FORMULA_PATTERN, text, re.ASCII) and not re.fullmatch(SAFE_CELL_PATTERN, text, re.ASCII)
    return f"'{text}" if is_formula else text


def escape_markdown(text: str) -> str:
    """Return `text` for use within a line of Markdown, with markup escaped and line breaks replaced by spaces."""
    return _MARKDOWN_MARKUP.sub(r"\\\g<0>", " ".join(text.splitlines()))


def escape_for_terminal(text: str) -> str:
    """Replace the control characters in `text`, except newlines and tabs."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)
