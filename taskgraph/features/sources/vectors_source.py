"""`vectors`: the mean of a text's word vectors. The file is streamed, and only the words in use are kept."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import override

import numpy as np

from taskgraph.features.blocks import NumericBlock
from taskgraph.features.sources.lookup_source import WordLookupSource
from taskgraph.features.text.tokenizers import FORMAT_1, Tokenizer
from taskgraph.features.text.vector_files import WordFilter, read_word_vectors
from taskgraph.graph.options.source_options import Vectors
from taskgraph.tables.file_access import find_files, open_decompressed
from taskgraph.tables.raw_table import ReadLog
from taskgraph.tables.size_limits import check_memory

_CLITIC = re.compile(r"(n't|'\w+)$")


class VectorsSource(WordLookupSource[Vectors]):
    """Gives the mean vector of the words that the file has, or blanks if it has none of them."""

    @override
    def _look_up_words(self, texts: Sequence[str], tokenizer: Tokenizer, directory: Path, log: ReadLog) -> NumericBlock:
        span = self.options.get_span("file")
        path = find_files(directory / self.options.file, span)[0]
        is_needed = _create_word_filter({word for text in texts for word in tokenizer.split_words(text)}, tokenizer)
        with open_decompressed(path, span, self.options.sheet) as (stream, file_name):
            width, entries = read_word_vectors(stream, is_needed, file_name, span)
            check_memory(4 * width * len(texts), f"the vectors of {file_name}", span, "use shorter vectors")
            # Reversed, so that the first entry of a repeated word is kept.
            vectors = {word.decode(errors="replace"): vector for word, vector in reversed(list(entries))}
        log.add_file(path)
        if not vectors:
            self._warn_of_no_match(log)
        if tokenizer is not FORMAT_1:
            normalized = {tokenizer.normalize(word): vector for word, vector in vectors.items() if not word.isascii()}
            vectors = normalized | vectors

        @cache
        def get_word_vectors(word: str) -> list[np.ndarray]:
            for parts in _list_spellings(word, tokenizer):
                if all(part in vectors for part in parts):
                    return [vectors[part] for part in parts]
            return []

        values = np.full((len(texts), width), np.nan, np.float32)
        for row, text in enumerate(texts):
            words = tokenizer.segment(tokenizer.split_words(text), vectors)
            if text_vectors := [vector for word in words for vector in get_word_vectors(word)]:
                values[row] = np.mean(text_vectors, 0)
        file_stem = path.name.partition(".")[0]
        return NumericBlock([f"{file_stem}_{index}" for index in range(width)], values, "embedding")


def _list_spellings(word: str, tokenizer: Tokenizer) -> list[list[str]]:
    """Return the ways to look up `word`: as written, in lower case, normalized, or split as in GloVe (do n't)."""
    clitic_parts = [part for part in _CLITIC.split(word.lower()) if part]
    return [[word], [word.lower()], [tokenizer.normalize(word)], clitic_parts]


def _create_word_filter(words: Collection[str], tokenizer: Tokenizer) -> WordFilter:
    """Return a test of whether a word of the file may be one of `words`, or lie inside an unsegmented one."""
    spellings = {part.encode() for word in words for parts in _list_spellings(word, tokenizer) for part in parts}
    spellings |= {tokenizer.normalize(part.decode()).encode() for part in spellings if not part.isascii()}
    unsegmented_words = [tokenizer.normalize(word) for word in words if tokenizer.is_unsegmented(word)]
    # Characters and pairs of characters. A word can lie inside an unsegmented one only if these include all its pairs.
    ngrams = {ngram for word in unsegmented_words for ngram in chain(word, pairwise(word))}

    def is_needed(word: bytes) -> bool:
        if word.isascii() or tokenizer is FORMAT_1:
            return word in spellings
        normalized = tokenizer.normalize(word.decode(errors="replace"))
        if normalized.encode() in spellings:
            return True
        return normalized[:1] in ngrams and ngrams.issuperset(pairwise(normalized))

    return is_needed
