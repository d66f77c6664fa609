"""The rows that make up each unit, and their order. A unit's label or input is stored on its first row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from taskgraph.data.detection.neighbors import find_components
from taskgraph.graph.options.level_options import ROW_LEVEL, Level


@dataclass(frozen=True, eq=False)
class Units:
    """Assigns each row of a table to one unit at each level, such as a sentence and a document."""

    codes: dict[Level, np.ndarray]  # each row's unit, numbered consecutively from 0
    rank: np.ndarray  # each row's index once all the rows are sorted by `order`
    cache: dict[Any, Any] = field(default_factory=dict, repr=False)  # values derived from `codes` and `rank`

    def get_codes(self, level: Level) -> np.ndarray:
        """Return each row's unit at `level`. At the row level, each row is a unit."""
        return self.codes[level] if level else np.arange(len(self.rank))

    def get_unit_starts(self, level: Level) -> np.ndarray:
        """Return the first row of each unit of `level`."""
        key = "unit_starts", level
        if key not in self.cache:
            order = np.argsort(self.rank)
            self.cache[key] = order[np.unique(self.get_codes(level)[order], return_index=True)[1]]
        return self.cache[key]

    def get_first_rows(self, level: Level) -> np.ndarray:
        """Return for each row the first row of its unit of `level`."""
        return self.get_unit_starts(level)[self.get_codes(level)]

    def filter_first_rows(self, level: Level, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that are the first of a unit of `level`."""
        return rows[self.get_first_rows(level)[rows] == rows] if level else rows

    def find_inconsistent_rows(self, level: Level, codes: np.ndarray) -> np.ndarray:
        """Return the rows whose value of `codes` differs from that of the first row of their unit of `level`."""
        return np.flatnonzero(codes != codes[self.get_first_rows(level)])

    def is_nested(self, inner: Level, outer: Level) -> bool:
        """Return whether each unit of `inner` lies within one unit of `outer`."""
        return not len(self.find_inconsistent_rows(inner, self.get_codes(outer)))

    def merge_levels(self, levels: Iterable[Level]) -> np.ndarray:
        """Return for each row the code of the smallest set of rows that divides no unit of any of `levels`."""
        key = frozenset(filter(None, levels))
        if key not in self.cache:
            self.cache[key] = merge_codes([self.get_codes(level) for level in sorted(key) or [ROW_LEVEL]])
        return self.cache[key]

    def get_sequences(self, level: Level, context: Level) -> tuple[np.ndarray, np.ndarray]:
        """Return the units of `level` in order within each unit of `context`, concatenated, and the lengths."""
        unit_starts = self.get_unit_starts(level)
        context_codes = self.get_codes(context)[unit_starts]
        return np.lexsort((self.rank[unit_starts], context_codes)), np.bincount(context_codes)

    def get_positions(self, level: Level, context: Level) -> np.ndarray:
        """Return for each row the position, from 1, of its unit of `level` within its unit of `context`."""
        order, lengths = self.get_sequences(level, context)
        positions = np.empty(len(order), np.int64)
        positions[order] = np.arange(len(order)) - np.repeat(lengths.cumsum() - lengths, lengths) + 1
        return positions[self.get_codes(level)]

    def get_value_tuples(self, values: np.ndarray, level: Level, rows: np.ndarray) -> list[tuple[Any, ...]]:
        """Return the per-row `values`, in order, of each unit of `level` that has any of `rows`."""
        order, lengths = self.get_sequences(ROW_LEVEL, level)
        values_by_unit = np.split(values[order], lengths.cumsum()[:-1])
        return [tuple(values_by_unit[unit]) for unit in np.unique(self.get_codes(level)[rows])]

    def split_rows(self, size: int) -> list[np.ndarray]:
        """Return all the rows in parts of about `size` rows that divide no unit."""
        codes = self.merge_levels(self.codes)
        rows = np.argsort(codes, kind="stable")
        return np.split(rows, find_part_starts(codes[rows], size)[1:])

    def take(self, rows: np.ndarray) -> Units:
        """Return the units of `rows`. Each repeat of a row, as in padding, is a separate unit."""
        copy_indices = 1 + np.arange(len(rows))
        copy_indices[np.unique(rows, return_index=True)[1]] = 0
        return self._take_copies(rows, copy_indices)

    def concatenate_copies(self, parts: Sequence[np.ndarray]) -> Units:
        """Return the units of the concatenated row indices `parts`. No two parts share a unit."""
        copy_indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return self._take_copies(np.concatenate(parts), copy_indices)

    def _take_copies(self, rows: np.ndarray, copy_indices: np.ndarray) -> Units:
        """Return the units of `rows`, where rows with different `copy_indices` are in different units."""
        new_codes = {
            level: _rank_values(codes[rows] + copy_indices * len(codes)) for level, codes in self.codes.items()
        }
        return Units(new_codes, np.argsort(np.argsort(self.rank[rows], kind="stable")))


def find_part_starts(codes: np.ndarray, size: int) -> np.ndarray:
    """Return the start indices of parts of about `size` items that divide no run of equal `codes`."""
    run_starts = np.flatnonzero(np.diff(codes, prepend=-1))
    return run_starts[np.unique(run_starts // size, return_index=True)[1]]


def merge_codes(code_arrays: list[np.ndarray]) -> np.ndarray:
    """Return each row's connected component, where rows are linked if they share a code in any of `code_arrays`."""
    first, *others = code_arrays
    if not others:
        return first
    # The graph has a node for each code of each array, and each row links its first code to its other codes.
    offsets = np.cumsum([0, *(codes.max() + 1 for codes in code_arrays)])
    sources = np.tile(first, len(others))
    targets = np.concatenate([codes + offset for codes, offset in zip(others, offsets[1:-1], strict=True)])
    components = find_components(sources, targets, int(offsets[-1]))
    return _rank_values(components[first])


def _rank_values(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]
