"""The ids of a table's rows."""

from dataclasses import replace

import numpy as np
import pandas as pd

from taskgraph.runtime.memmap import allocate_array, get_memmap_directory
from taskgraph.tables.table import Table

PART_ROWS = 1 << 17  # ids that are converted or hashed at once
HASH_MULTIPLIER = 1_000_003


def read_ids(table: Table, name: str) -> np.ndarray:
    """Return the column `name` as text, with "" for blanks.

    A table on disk gets a fixed-width string array, because Python strings cannot be mapped.
    """
    if not get_memmap_directory():
        return table.read_keys(name).to_numpy(object)
    column = table.get_column(name)
    values = column.array
    ids = allocate_array(len(values), "U1")
    for start in range(0, len(values), PART_ROWS):
        texts = np.array(replace(column, content=values.slice(start, PART_ROWS)).to_strings())
        if texts.itemsize > ids.itemsize:
            wider_ids = allocate_array(len(ids), texts.dtype)
            wider_ids[:start] = ids[:start]
            ids = wider_ids
        ids[start : start + PART_ROWS] = texts
    return ids


def find_repeated_ids(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return those of `rows` whose id equals that of an earlier one of `rows`."""
    if ids.dtype.kind == "U":  # only rows with equal hashes need to become Python strings
        hashes = _hash_strings(ids, rows)
        sorted_hashes = np.sort(hashes)
        repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
        rows = rows[np.isin(hashes, repeated_hashes)]
    return rows[pd.Series(ids[rows], dtype=object).duplicated().to_numpy()]


def _hash_strings(strings: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return a polynomial hash of the fixed-width `strings` at each of `rows`."""
    hashes = np.zeros(len(rows), np.uint64)
    for start in range(0, len(rows), PART_ROWS):
        part = slice(start, start + PART_ROWS)
        for code_points in strings[rows[part]].view(np.uint32).reshape(-1, strings.itemsize // 4).T:
            hashes[part] *= HASH_MULTIPLIER
            hashes[part] += code_points
    return hashes
