"""Split a text into words, and remove one of them."""

import re
from functools import cache, cached_property

import regex

from taskgraph.features.blocks import BlockLayouts
from taskgraph.features.sources.source_registry import reads_words
from taskgraph.features.text.tokenizers import UNICODE, UNSPACED_SCRIPTS

_ASCII_WORD = re.compile(r"\w+(?:'\w+)*|\S")  # a faster equivalent of `_compile_word_pattern` for ASCII


def list_text_columns(layouts: BlockLayouts) -> list[str]:
    """Return the columns whose words some block in `layouts` reads."""
    text_layouts = (layout for input_layouts in layouts.values() for layout in input_layouts if reads_words(layout))
    return list(dict.fromkeys(column for layout in text_layouts for column in layout.columns))


@cache
def _compile_word_pattern() -> regex.Pattern[str]:
    """Return a pattern for a word, a punctuation mark, or one character of a script that has no spaces."""
    letters = rf"[\w--{UNSPACED_SCRIPTS}]+"
    return regex.compile(rf"(?V1){letters}(?:'{letters})*|(?=\S)\X")


class TokenizedText:
    """A text and its normalized `words`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = _ASCII_WORD if text.isascii() else _compile_word_pattern()
        if text.isascii():
            self.words = _ASCII_WORD.findall(text.lower())
        else:
            self.words = list(map(UNICODE.normalize, self._pattern.findall(text)))

    @cached_property
    def _offsets(self) -> list[int]:
        """The start of each word, followed by the length of the text."""
        return [*(match.start() for match in self._pattern.finditer(self._text)), len(self._text)]

    def remove_word(self, word: str) -> str:
        """Return the text without any occurrence of `word`, keeping a space between the remaining words."""
        result = ""
        start = 0
        for index, candidate in enumerate(self.words):
            if candidate == word:
                result += self._text[start : self._offsets[index]]
                if not result[-1:].isspace():
                    result += " "
                start = self._offsets[index + 1]
        return (result + self._text[start:]).strip()
