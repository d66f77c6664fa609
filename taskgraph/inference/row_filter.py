"""Apply a spec's `where` to new rows, for models whose predictions depend on the other rows of a unit."""

import numpy as np

from taskgraph.data.unit_reader import UnitReader
from taskgraph.features.replay import encode_categories, require_columns
from taskgraph.graph.options.data_options import Equals
from taskgraph.graph.options.level_options import Level
from taskgraph.tables.categories import CategoryLookup
from taskgraph.tables.column_names import normalize_column_name
from taskgraph.tables.conventions import ReadConventions
from taskgraph.tables.table import Table


def find_excluded_rows(table: Table, where: Equals, conventions: ReadConventions | None) -> np.ndarray:
    """Return a mask of the rows of `table` that `where` leaves out, matching values as training did."""
    hint = f'`where` chooses the rows of each unit by it; if all of these rows count, fill it with "{where.values[0]}"'
    require_columns(table, [where.column], hint)
    lookalikes = conventions.lookalike_levels.get(normalize_column_name(where.column), []) if conventions else []
    lookup = CategoryLookup([*lookalikes, *where.values])
    included_codes = [lookup.find(value) for value in where.values]
    return ~np.isin(encode_categories(table.get_column(where.column), lookup), np.array(included_codes))


def find_answering_rows(reader: UnitReader, level: Level) -> np.ndarray:
    """Return for each row the index of the row that holds the prediction for its unit of `level`.

    That is the row itself, unless `where` left it out of a unit that has other rows.
    """
    rows = np.arange(len(reader.table))
    if not level or not reader.is_excluded.any():
        return rows
    keys = reader.read_keys(level)
    included_rows = rows[~reader.is_excluded & (keys >= 0)]
    row_by_key = np.full(keys.max() + 2, -1)  # the last element is for blank keys
    row_by_key[keys[included_rows]] = included_rows
    return np.where(reader.is_excluded & (row_by_key[keys] >= 0), row_by_key[keys], rows)
