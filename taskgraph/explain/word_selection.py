"""Select the words whose importance is worth measuring."""

import numpy as np
from scipy import sparse

from taskgraph.explain.factors import Dependencies, Factor, list_column_factors
from taskgraph.explain.row_sample import RowSample
from taskgraph.features.feature_selection import compute_f_statistics
from taskgraph.features.text.term_counts import count_terms
from taskgraph.storage.results import VariantResult

MIN_DOCUMENT_COUNT = 3  # rows that a word must occur in


def select_words(
    sample: RowSample, result: VariantResult, indices: np.ndarray, dependencies: Dependencies, word_count: int
) -> dict[Factor, np.ndarray]:
    """Return the `word_count` words most associated with the predictions, each with the rows of `sample` that have it.

    `indices` locates the rows of `sample` among those of `result`. Labels are not used: a word selected for fitting
    the test labels would seem important by chance.
    """
    input_columns = {factor.name: factor.input_columns for factor in list_column_factors(sample.ensemble.layouts)}
    words = []
    matrices = []
    for column, texts in sample.tokenized_texts.items():
        terms, counts = count_terms([text.words for text in texts])
        frequent = np.flatnonzero(np.bincount(counts.indices, minlength=len(terms)) >= MIN_DOCUMENT_COUNT)
        words += [(column, word) for word in terms[frequent]]
        matrices.append(counts[:, frequent].sign())
    if not words:
        return {}
    presence = sparse.hstack(matrices, format="csr")
    widths = [matrix.shape[1] for matrix in matrices]
    column_factors = [Factor("column", name, input_columns=input_columns[name]) for name in sample.tokenized_texts]

    priorities = []  # the tasks select in round-robin order, and a goal gets as many turns as there are tasks
    for name, task in result.tasks.items():
        outputs = task.predicted[0, indices].reshape(len(indices), -1).T
        association = np.max([compute_f_statistics([presence], output, False)[0] for output in outputs], 0)
        is_upstream = np.repeat([dependencies.reaches(factor, name) for factor in column_factors], widths)
        order = np.argsort(-association * is_upstream, kind="stable")
        ranks = np.where(is_upstream, 1 + np.argsort(order), np.inf)
        priorities.append(ranks / (len(result.tasks) if name in result.plan.goals else 1))
    selected = np.argsort(np.min(priorities, 0), kind="stable")[:word_count]

    rows_by_word = {}
    for index, is_present in zip(selected, presence[:, selected].T.toarray(), strict=True):
        column, word = words[index]
        rows_by_word[Factor("word", column, word, input_columns[column])] = np.flatnonzero(is_present)
    return rows_by_word
