"""Finds a dictionary's entries in texts."""

from collections.abc import Iterator, Sequence
from functools import cache


class PhraseMatcher:
    """Matches `entries`, each a tuple of words or of stems that end in `*`.

    A word counts once: for the longest phrase that starts at it, else for its own entry, else for its longest stem.
    """

    def __init__(self, entries: Sequence[tuple[str, ...]]) -> None:
        self._entry_indices = {entry: index for index, entry in enumerate(entries)}
        self._phrase_prefixes = {entry[:length] for entry in entries for length in range(1, len(entry))}
        patterns = {pattern for entry in entries for pattern in entry}
        max_pattern_length = max(map(len, patterns), default=0)
        self.words = {pattern.removesuffix("*") for pattern in patterns}

        @cache
        def find_patterns(word: str) -> list[str]:
            stems = (word[:length] + "*" for length in range(min(len(word), max_pattern_length), 0, -1))
            return [pattern for pattern in (word, *stems) if pattern in patterns]

        self._find_patterns = find_patterns

    def find_matches(self, words: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Yield the index of each entry that occurs in `words`, and the number of words that it covers."""
        start = 0
        while start < len(words):
            longest_entry = None
            end = start
            prefixes: list[tuple[str, ...]] = [()]
            while prefixes and end < len(words):
                candidates = [(*prefix, pattern) for prefix in prefixes for pattern in self._find_patterns(words[end])]
                longest_entry = next((entry for entry in candidates if entry in self._entry_indices), longest_entry)
                prefixes = [entry for entry in candidates if entry in self._phrase_prefixes]
                end += 1
            if longest_entry:
                yield self._entry_indices[longest_entry], len(longest_entry)
                start += len(longest_entry)
            else:
                start += 1
