"""Counts the terms of a text column once, for every fold to fit its own vocabulary on.

Terms are sorted by their spelling, so the order of a fold's features does not depend on other rows.

scikit-learn's CountVectorizer was measured and is slower. For the terms of `text` it took 1.0 s against 0.34 s on
CEBaB's 15,090 reviews, and 0.60 s against 0.18 s on CaSiNo's 2,060 texts. For those of `tfidf` it took 0.18 s against
0.14 s, and 0.11 s against 0.06 s. Importing it took another 0.7 s. (CPU time, one thread, scikit-learn 1.9.)
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pandas as pd
from scipy import sparse

from taskgraph.features.text.tokenizers import Tokenizer

CHARACTERS_PER_WORD = 2  # in a script without spaces, this many characters count as one word
TermCounts = tuple[list[str], sparse.csr_array]  # the terms, and their counts as (row, term)


class TokenizedColumn:
    """The tokens of all `texts`, end to end, each as its row and its index in a sorted vocabulary."""

    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer, with_punctuation: bool) -> None:
        self.row_count = len(texts)
        token_lists = [tokenizer.split_terms(text, with_punctuation) for text in texts]
        self.token_rows, self.token_codes, self.vocabulary = _factorize_lists(token_lists)
        self.is_character = np.fromiter(map(tokenizer.is_character, self.vocabulary), bool, len(self.vocabulary))

    def count_word_ngrams(self, max_word_count: int, min_df: int) -> TermCounts:
        """Count the runs of 1 to `max_word_count` words that occur in at least `min_df` rows."""
        max_length = max_word_count * CHARACTERS_PER_WORD
        token_lengths = np.where(self.is_character, 1, CHARACTERS_PER_WORD)[self.token_codes]
        token_offsets = np.append(0, token_lengths.cumsum())
        max_token_count = max_length if self.is_character.any() else max_word_count

        # Each pass extends the n-grams by one token. An occurrence has a first token in `starts`, and one of `codes`.
        ngrams = self.vocabulary
        codes = self.token_codes
        starts = np.arange(len(codes))
        terms = []
        count_matrices = []
        for offset in range(max_token_count):
            if offset:
                can_extend = np.append(self.token_rows, -1)[starts + offset] == self.token_rows[starts]
                can_extend &= token_offsets.take(starts + offset + 1, mode="clip") - token_offsets[starts] <= max_length
                starts = starts[can_extend]
                pairs = codes[can_extend] * len(self.vocabulary) + self.token_codes[starts + offset]
                distinct_pairs, codes, frequencies = np.unique(pairs, return_inverse=True, return_counts=True)
                # Most n-grams are too rare to keep, and building their strings is the slow part.
                is_frequent = frequencies >= min_df
                starts = starts[is_frequent[codes]]
                codes = (is_frequent.cumsum() - 1)[codes[is_frequent[codes]]]
                prefix_codes, last_codes = np.divmod(distinct_pairs[is_frequent], max(len(self.vocabulary), 1))
                ngrams = ngrams[prefix_codes] + " " + self.vocabulary[last_codes]
            counts = _count_pairs(self.token_rows[starts], codes, (self.row_count, len(ngrams)))
            kept_terms, kept_counts = _drop_rare_terms(ngrams, counts, min_df)
            terms += kept_terms
            count_matrices.append(kept_counts)
        return terms, sparse.hstack(count_matrices, format="csr")

    def count_character_ngrams(self, lengths: range, min_df: int) -> TermCounts:
        """Count the substrings of these `lengths` in each word, padded with a space at each end.

        A token that is a single character of an unspaced script has none.
        """
        padded_words = (
            "" if is_character else f" {word} "
            for word, is_character in zip(self.vocabulary, self.is_character, strict=True)
        )
        ngram_lists = [
            [word[start : start + length] for length in lengths for start in range(len(word) - length + 1)]
            for word in padded_words
        ]
        ngrams, ngram_counts_by_word = count_terms(ngram_lists)
        word_counts = _count_pairs(self.token_rows, self.token_codes, (self.row_count, len(self.vocabulary)))
        return _drop_rare_terms(ngrams, (word_counts.tocsr() @ ngram_counts_by_word).tocsc(), min_df)


def count_terms(term_lists: list[list[str]]) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the sorted distinct terms of `term_lists`, and their counts as (list, term)."""
    list_indices, codes, terms = _factorize_lists(term_lists)
    return terms, _count_pairs(list_indices, codes, (len(term_lists), len(terms))).tocsr()


def _factorize_lists(term_lists: list[list[str]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the list index and the code of every element of `term_lists`, and the term of each code."""
    list_indices = np.repeat(np.arange(len(term_lists)), [len(terms) for terms in term_lists])
    codes, terms = pd.factorize(np.fromiter(chain.from_iterable(term_lists), object, len(list_indices)), sort=True)
    return list_indices, codes, terms


def _count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csc_array:
    """Count each pair of `rows` and `columns`. The rows are already in order, so CSC needs no sort."""
    return sparse.csc_array((np.ones(len(rows), np.float32), (rows.astype(np.int32), columns.astype(np.int32))), shape)


def _drop_rare_terms(terms: np.ndarray, counts: sparse.csc_array, min_df: int) -> TermCounts:
    """Drop the `terms` in fewer than `min_df` rows, which no choice of training rows could keep."""
    kept = np.flatnonzero(np.diff(counts.indptr) >= min_df)
    return terms[kept].tolist(), counts[:, kept].tocsr()
