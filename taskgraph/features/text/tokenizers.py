"""Splits text in any script into tokens, for `text`, `tfidf`, `lexicon` and `vectors`.

A run saves the name of its tokenizer. Saved runs depend on what a name does, so other rules need another name.
ASCII text goes to `re`, which finds the same tokens as `regex` and is faster.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain, repeat
from typing import override

import regex

from taskgraph.diagnostics import make_error
from taskgraph.schema import Settings

# Letters of the scripts that put no spaces between words. lb=SA is Thai, Lao, Khmer, Burmese and their relatives.
UNSPACED_SCRIPTS = r"[[\p{Han}\p{scx=Hira}\p{scx=Kana}\p{Bopo}\p{Yi}\p{Java}\p{Bali}\p{lb=SA}]&&[\p{L}\p{Nl}]]"
# Full-width, half-width, styled and Arabic positional forms of letters, which NFKC maps to the plain ones.
VARIANT_FORMS = r"[\p{dt=Wide}\p{dt=Narrow}\p{dt=Font}\p{dt=Init}\p{dt=Med}\p{dt=Fin}\p{dt=Iso}]+"
# What writers may include or omit: invisible characters (except those inside emoji), the vowel points of
# Hebrew and Arabic, the stroke that stretches an Arabic word, and the dot that case folding leaves of İ.
OPTIONAL_MARKS = (
    r"(?!\u200d\p{ExtPict})[\p{DI}--[\u200b\U000e0020-\U000e007f]]"
    r"|[\p{Mn}&&[\u0591-\u05c7\u0610-\u061a\u064b-\u0652\u0670]]|\u0640|(?<=i)\u0307"
)
# I is the capital of both i and ı. Arabic and Persian keyboards differ in yeh and kaf. U+200B is a zero-width space.
EQUIVALENT_CHARACTERS = {"ı": "i", "ي": "ی", "ك": "ک", "\u200b": " "}
MAX_CACHED_WORDS = 1 << 15
MAX_WORD_LENGTH = 16  # characters; a longer word of an unspaced script is not looked up
MAX_SEGMENTED_WORD_LENGTH = 6  # mean letters between spaces, above which the spaces cannot be word boundaries
LETTERS_PER_HAN_CHARACTER = 2.5  # the weight of a Han character in that mean

_PLAIN_TERMS = {False: re.compile(r"\w\w+"), True: re.compile(r"\w+|[^\w\s]")}  # by `with_punctuation`
_PLAIN_WORD = re.compile(r"\w+(?:'\w+)*")
_PLAIN_ENTRY = re.compile(_PLAIN_WORD.pattern + r"(?:'?\*)?")
_EMOJI = r"[\p{ExtPict}\p{RI}]"
_NO_CHARACTERS = r"\p{Cs}"  # surrogates, which decoded text never holds
_GRAPHEME = regex.compile(r"\X")
_EMOJI_PATTERN = regex.compile(_EMOJI)
_VARIANT_FORMS_PATTERN = regex.compile(VARIANT_FORMS)
_OPTIONAL_MARKS_PATTERN = regex.compile(OPTIONAL_MARKS, regex.V1)


class Tokenizer:
    """Splits at the word boundaries of Python's `re`, which is what runs of format 1 were trained on."""

    name = ""

    @property
    def settings(self) -> Settings:
        """What a block saves for `get_saved_tokenizer`."""
        return {"tokeniser": self.name}

    def normalize(self, text: str) -> str:
        """Return `text` without differences of case and form."""
        return text.lower()

    def split_terms(self, text: str, with_punctuation: bool) -> list[str]:
        """Return the normalized words of `text` that have two letters or more.

        If `with_punctuation` is true, return every word and every punctuation mark.
        """
        return _PLAIN_TERMS[with_punctuation].findall(text.lower())

    def split_words(self, text: str) -> list[str]:
        """Return the words of `text` as written. "don't" is one word, and so is a run of an unspaced script."""
        return _PLAIN_WORD.findall(text)

    def split_entry(self, entry: str) -> tuple[str, ...]:
        """Return the normalized words of a dictionary's `entry`, stems with their `*`. An emoticon has none."""
        return tuple(_PLAIN_ENTRY.findall(entry.lower().replace("’", "'"))) if entry[:1].isalnum() else ()

    def is_character(self, token: str) -> bool:
        """Return whether a `token` of `split_terms` is a single character that stands for part of a word."""
        return False

    def is_unsegmented(self, word: str) -> bool:
        """Return whether a `word` of `split_words` may be several words with no spaces between them."""
        return False

    def segment(self, words: list[str], vocabulary: Collection[str]) -> list[str]:
        """Split unsegmented `words` into those of `vocabulary`, and drop the emoji that it lacks."""
        return words

    def describe_terms(self, with_punctuation: bool) -> str:
        """Describe `split_terms` to the caller of an export."""
        return f"{_describe_plain_terms(with_punctuation)} (Unicode)."


class UnicodeTokenizer(Tokenizer):
    """Letters keep their combining marks, and an emoji sequence is one token.

    `unspaced_class` is a character class for the scripts that `segment` splits, and `character_class` for those in
    which each character is a term.
    """

    def __init__(self, name: str, unspaced_class: str, character_class: str) -> None:
        self.name = name
        self._unspaced_class = unspaced_class
        self._character_class = character_class
        self._unspaced_pattern = regex.compile(unspaced_class, regex.V1)
        self._character_pattern = regex.compile(character_class, regex.V1)

    def build_term_pattern(self, with_punctuation: bool) -> str:
        """Return the regular expression whose matches in normalized text are the terms."""
        first_letter, next_letter = _build_letter_classes(self._character_class)
        if with_punctuation:
            return rf"(?V1){first_letter}{next_letter}*|(?=\S)\X"
        return rf"(?V1){first_letter}{next_letter}+|(?={self._character_class})\X"

    @cached_property
    def _find_terms(self) -> Callable[[str, bool], list[str]]:
        patterns = {flag: regex.compile(self.build_term_pattern(flag)) for flag in (False, True)}

        @lru_cache(MAX_CACHED_WORDS)
        def find_terms(word: str, with_punctuation: bool) -> list[str]:
            return patterns[with_punctuation].findall(self.normalize(word))

        return find_terms

    @cached_property
    def _word_pattern(self) -> regex.Pattern[str]:
        first_letter, next_letter = _build_letter_classes(self._unspaced_class)
        unspaced_run = rf"(?:(?={self._unspaced_class})\X)+"
        return regex.compile(rf"(?V1){first_letter}(?:'?{next_letter}|\xad)*|{unspaced_run}|(?={_EMOJI})\X")

    @override
    def normalize(self, text: str) -> str:
        if text.isascii():
            return text.lower()
        text = _VARIANT_FORMS_PATTERN.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
        text = unicodedata.normalize("NFC", _OPTIONAL_MARKS_PATTERN.sub("", text.casefold()))
        for character, replacement in EQUIVALENT_CHARACTERS.items():
            text = text.replace(character, replacement)
        return text

    @override
    def split_terms(self, text: str, with_punctuation: bool) -> list[str]:
        if text.isascii():
            return super().split_terms(text, with_punctuation)
        return list(chain.from_iterable(map(self._find_terms, text.split(" "), repeat(with_punctuation))))

    @override
    def split_words(self, text: str) -> list[str]:
        return super().split_words(text) if text.isascii() else self._word_pattern.findall(text)

    @override
    def split_entry(self, entry: str) -> tuple[str, ...]:
        entry = self.normalize(entry).replace("’", "'")
        if entry.isascii() or not self._word_pattern.match(entry):
            return super().split_entry(entry)
        matches = self._word_pattern.finditer(entry)
        return tuple(f"{match[0]}*" if entry.startswith(("*", "'*"), match.end()) else match[0] for match in matches)

    @override
    def is_character(self, token: str) -> bool:
        return not token.isascii() and bool(self._character_pattern.match(token))

    @override
    def is_unsegmented(self, word: str) -> bool:
        return not word.isascii() and bool(self._unspaced_pattern.match(word))

    @override
    def segment(self, words: list[str], vocabulary: Collection[str]) -> list[str]:
        if "".join(words).isascii():
            return words
        segmented: list[str] = []
        for word in words:
            if self.is_unsegmented(word):
                segmented += _iter_longest_matches(_GRAPHEME.findall(self.normalize(word)), vocabulary)
            elif not _EMOJI_PATTERN.match(word) or self.normalize(word) in vocabulary:
                segmented.append(word)
        return segmented

    @override
    def describe_terms(self, with_punctuation: bool) -> str:
        replacements = ", ".join(f"U+{ord(old):04X} by U+{ord(new):04X}" for old, new in EQUIVALENT_CHARACTERS.items())
        return (
            f"If it is then all ASCII: {_describe_plain_terms(with_punctuation)} . Otherwise, with Python's `regex` "
            f"library: apply NFKC to each match of {VARIANT_FORMS} ; fold its case; delete each match of "
            f"(?V1){OPTIONAL_MARKS} ; apply NFC; replace {replacements}; "
            f"and take as tokens each match of {self.build_term_pattern(with_punctuation)} ."
        )


def _describe_plain_terms(with_punctuation: bool) -> str:
    return f"Put it in lower case; its tokens are the matches of {_PLAIN_TERMS[with_punctuation].pattern}"


def _build_letter_classes(excluded_class: str) -> tuple[str, str]:
    """Return character classes for the first letter of a word and for a later one, without `excluded_class`."""
    return rf"[\p{{L}}\p{{N}}_--{excluded_class}]", rf"[\w\p{{N}}--{excluded_class}]"


def _iter_longest_matches(characters: list[str], vocabulary: Collection[str]) -> Iterator[str]:
    """Split `characters` greedily into words of `vocabulary`. Other characters are yielded two at a time."""
    start = 0
    unmatched = ""
    while start < len(characters):
        prefixes = accumulate(characters[start : start + MAX_WORD_LENGTH])
        length = max((length for length, prefix in enumerate(prefixes, 1) if prefix in vocabulary), default=0)
        if length:
            if unmatched:
                yield unmatched
            yield "".join(characters[start : start + length])
            unmatched = ""
        elif unmatched:
            yield unmatched + characters[start]
            unmatched = ""
        else:
            unmatched = characters[start]
        start += length or 1
    if unmatched:
        yield unmatched


FORMAT_1 = Tokenizer()
# A Korean word includes its particles, so its syllables make better terms than it does.
UNICODE = UnicodeTokenizer("unicode", UNSPACED_SCRIPTS, rf"[{UNSPACED_SCRIPTS}\p{{Hangul}}]")
# For text in an unspaced script that already has spaces between its words.
SEGMENTED = UnicodeTokenizer("segmented", _NO_CHARACTERS, _NO_CHARACTERS)


def select_word_tokenizer(texts: Sequence[str]) -> Tokenizer:
    """Return the tokenizer for looking up words. If `texts` are already segmented, their words are not split again."""
    return SEGMENTED if _is_segmented(texts) else UNICODE


def get_saved_tokenizer(saved: Settings) -> Tokenizer:
    """Return the tokenizer that a block's `saved` settings name."""
    name = saved.get("tokeniser", "")
    for tokenizer in FORMAT_1, UNICODE, SEGMENTED:
        if tokenizer.name == name:
            return tokenizer
    message = f'the run was saved with a tokeniser that this version does not have: "{name}"'
    raise make_error(message, hint="upgrade taskgraph")


def _is_segmented(texts: Sequence[str]) -> bool:
    """Return whether `texts` use an unspaced script, with spaces that were put between its words."""
    text = "\n".join(text for text in texts if not text.isascii())
    if not any(map(UNICODE.is_unsegmented, set(text))):
        return False
    space_count = len(regex.findall(rf"{UNSPACED_SCRIPTS}\p{{M}}* (?={UNSPACED_SCRIPTS})", text, regex.V1))
    letter_count = len(regex.findall(UNSPACED_SCRIPTS, text, regex.V1))
    han_count = len(regex.findall(r"\p{Han}", text, regex.V1))
    weighted_letter_count = letter_count + (LETTERS_PER_HAN_CHARACTER - 1) * han_count
    return weighted_letter_count < MAX_SEGMENTED_WORD_LENGTH * space_count
