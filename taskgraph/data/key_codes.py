"""Integer codes for a column of keys, such as the one that `group` or `per` names."""

import numpy as np
import pandas as pd

from taskgraph.tables.column_names import fold_widths
from taskgraph.tables.columns import Column


def encode_keys(column: Column) -> np.ndarray:
    """Return a code for each row of `column`, ignoring letter case and character width, and -1 for a blank."""
    distinct_texts, codes = column.distinct
    keys = pd.Series(fold_widths(distinct_texts).to_pylist(), dtype="str").str.normalize("NFC").str.casefold()
    return pd.factorize(keys.mask(keys == ""), sort=True)[0][codes]


def renumber_codes(codes: np.ndarray) -> np.ndarray:
    """Return the rank of each of the non-negative `codes` among the distinct ones.

    This is the inverse that `np.unique` returns, without its sort and in half its memory.
    """
    is_used = np.zeros(codes.max(initial=0) + 1, bool)
    is_used[codes] = True
    ranks = is_used.cumsum()
    ranks -= 1
    return ranks[codes]
