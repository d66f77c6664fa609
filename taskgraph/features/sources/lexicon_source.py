"""`lexicon`: category frequencies from a LIWC-format dictionary, or pooled scores from a table of words."""

from collections.abc import Sequence
from pathlib import Path
from typing import override

import numpy as np

from taskgraph.features.blocks import NumericBlock
from taskgraph.features.sources.lookup_source import WordLookupSource
from taskgraph.features.text.lexicon_files import read_dictionary
from taskgraph.features.text.phrase_matcher import PhraseMatcher
from taskgraph.features.text.tokenizers import Tokenizer
from taskgraph.graph.options.source_options import Lexicon
from taskgraph.tables.aggregation import get_statistic_suffixes
from taskgraph.tables.pooling import pool_segments
from taskgraph.tables.raw_table import ReadLog


class LexiconSource(WordLookupSource[Lexicon]):
    """Gives each category's matches per word; or each score's statistics, then the fraction of words matched."""

    @override
    def _look_up_words(self, texts: Sequence[str], tokenizer: Tokenizer, directory: Path, log: ReadLog) -> NumericBlock:
        dictionary = read_dictionary(self.options, tokenizer, directory, log)
        matcher = PhraseMatcher(dictionary.entries)
        statistics = list(dict.fromkeys(self.options.pool))
        names = dictionary.names
        if not dictionary.is_categorical:
            names = [*(name + suffix for suffix in get_statistic_suffixes(statistics) for name in names), "coverage"]

        values = np.full((len(texts), len(names)), np.nan, np.float32)
        has_match = False
        for row, text in enumerate(texts):
            words = tokenizer.segment(tokenizer.split_words(tokenizer.normalize(text)), matcher.words)
            if not words:
                continue
            entry_indices, word_counts = np.array(list(matcher.find_matches(words)), int).reshape(-1, 2).T
            has_match = has_match or bool(len(entry_indices))
            scores = dictionary.scores[entry_indices]
            if dictionary.is_categorical:
                values[row] = scores.sum(0) / len(words)
            else:
                values[row, -1] = word_counts.sum() / len(words)
                if len(entry_indices):
                    values[row, :-1] = pool_segments(scores.T, np.zeros(1, int), statistics).ravel()
        if not has_match:
            self._warn_of_no_match(log)
        return NumericBlock(names, values)
