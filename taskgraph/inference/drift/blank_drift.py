"""Count the blank cells of new rows, to compare with their rate in training."""

import numpy as np

from taskgraph.features.blocks import Block, BlockLayout
from taskgraph.features.profiles import BlockProfile, find_blank_texts, find_blanks
from taskgraph.inference.drift.drift_counts import CountsByColumn, DriftCounts, DriftKind
from taskgraph.tables.raw_table import is_empty
from taskgraph.tables.table import Table


def count_blanks(
    table: Table, layout: BlockLayout, block: Block, profile: BlockProfile, row_count: int
) -> CountsByColumn:
    """Count the blanks among the first `row_count` rows of each column of `block`."""
    masks = find_blanks(block)
    if layout.source:  # an encoder may read several columns as one text
        masks = iter([np.all([find_blank_texts(table.read_texts(column)) for column in layout.columns], 0)])
    by_column: CountsByColumn = {}
    for column, mask in zip(layout.columns, masks, strict=False):
        training = profile.blanks[column]
        counts = DriftCounts(row_count, int(mask[:row_count].sum()), training_frequency=training)
        if counts.drifted_count:
            location = table.describe_row(int(mask.argmax()))
            counts.example = f"such as that at {location} (training had {training.count:,} of {training.row_count:,})"
        by_column[DriftKind.BLANK, column] = counts
    return by_column


def count_rows_before_padding(table: Table) -> int:
    """Return the number of rows of `table` without the empty ones that spreadsheets append, unless all are empty."""
    row_count = 0
    for column in map(table.get_column, table.columns):
        if row_count < len(table) and not column.deferred_error:
            row_count = max(row_count, int(np.flatnonzero(~is_empty(column.array)).max(initial=-1)) + 1)
    return row_count or len(table)
