"""The weights of rows, as in a survey."""

import numpy as np
import pandas as pd

from taskgraph.diagnostics import make_error
from taskgraph.graph.levels import collect_levels
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.plan import Spec, list_alternatives
from taskgraph.runtime.memmap import allocate_array
from taskgraph.tables.table import Table

MIN_RELATIVE_WEIGHT = 1e-12  # relative to the largest weight; a smaller one becomes 0, since float32 could lose it


def drop_zero_weight_rows(table: Table, options: DataOptions, spec: Spec) -> None:
    """Remove from `table` the rows whose `options.weights` is 0, so that nothing is learned or inferred from them.

    A row that shares one of the units of `spec` with a weighted row stays, since `predict` reads units whole.
    """
    if not options.weights:
        return
    span = options.get_span("weights")
    is_weighted = table.read_numbers([table.resolve_name(options.weights, span)], span, np.float64)[:, 0] != 0
    if is_weighted.all() or not is_weighted.any():  # `read_weights` reports a column of zeros
        return
    is_kept = is_weighted.copy()
    for level in {level for plan in list_alternatives(spec.plans.values()) for level in collect_levels(plan)}:
        if all(column in table for column in level):
            keys = [table.read_keys(column) for column in level]
            is_kept |= pd.Series(is_weighted).groupby(keys).transform("any").to_numpy()
    table.keep_rows(np.flatnonzero(is_kept))


def read_weights(table: Table, options: DataOptions, rows: np.ndarray) -> np.ndarray | None:
    """Return the weight of each row of `table`, or None if `options` names no column of weights.

    The positive weights of `rows` have a mean of 1, and every other row has 0.
    """
    name = options.weights
    if not name:
        return None
    span = options.get_span("weights")
    values = table.read_numbers([table.resolve_name(name, span)], span, np.float64)[rows, 0]
    table.check_no_missing(name, rows[np.isnan(values)], span)
    is_invalid = (values < 0) | np.isinf(values)
    if is_invalid.any():
        index = is_invalid.argmax()
        message = f'the weight "{name}" is {values[index]:g} at {table.describe_row(rows[index])}'
        raise make_error(message, span, "a weight is a number of 0 or more")
    if not values.any():
        raise make_error(f'the weight "{name}" is zero in every row', span, "a row with a weight of 0 does not count")
    values = values / values.max()
    is_positive = values >= MIN_RELATIVE_WEIGHT
    weights = allocate_array(len(table))
    weights[rows] = np.where(is_positive, values / values[is_positive].mean(), 0)
    return weights
