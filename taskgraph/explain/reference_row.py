"""Build the reference row of Shapley values: a typical training row, derived from the saved scaling state."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from taskgraph.explain.row_sample import RowSample
from taskgraph.features.blocks import IndicatorBlock, NumericBlock, State


def build_reference_row(sample: RowSample) -> tuple[RowSample, dict[str, str]]:
    """Return a one-row sample with the layout of `sample`, and the text of its numeric and indicator cells by column.

    A number is at its mean. A binary column, or one of a few categories, is at its mode. A column of many categories
    has none that the models distinguish, a text is blank, and a file is missing.
    """
    row = sample.take(np.zeros(1, int))
    cell_texts: dict[str, str] = {}
    blocks = {key: list(input_blocks) for key, input_blocks in row.blocks.items()}
    for key, index, layout in row.iter_layouts():
        block = blocks[key][index]
        state_key = f"{key}|{index}"
        states = [member.features[state_key] for member in sample.ensemble.members if state_key in member.features]
        values: np.ndarray | sparse.csr_array
        if isinstance(block, NumericBlock):
            numbers = _compute_typical_numbers(states)
            values = np.array([numbers], block.values.dtype)
            if not layout.source:
                cell_texts |= dict(zip(layout.columns, map("{:z.15g}".format, numbers), strict=True))
        elif isinstance(block, IndicatorBlock):
            values = np.array([[_find_mode(states[0], column) for column in range(len(layout.columns))]], np.int8)
            for (column, categories), code in zip(layout.categories.items(), values[0], strict=True):
                cell_texts[column] = categories[code - 1] if code > 0 else ""
        elif sparse.issparse(block.values):
            values = sparse.csr_array(block.values.shape, dtype=block.values.dtype)
        else:
            values = np.array([None])
        blocks[key][index] = replace(block, values=values)
    blank_texts = {column: np.array([""], object) for column in row.texts}
    return replace(row, blocks=blocks).replace_texts(blank_texts), cell_texts


def _compute_typical_numbers(states: list[State]) -> list[float]:
    """Return each column's mean over the members' `states`, or its mode if it has two values.

    They are rounded to a hundredth of the column's standard deviation or less, so that the row can be printed exactly.
    """
    center, low, high, scale = (states[0][name].astype(float) for name in ("center", "lowest", "highest", "scale"))
    with np.errstate(invalid="ignore"):  # format 1 saved no range
        # The variance reaches (mean - min) * (max - mean) only if every value is at an extreme.
        is_binary = (low < high) & ((center - low) * (high - center) * scale**2 <= 1.001)
        modes = np.where(center - low <= high - center, low, high)
    numbers = np.where(is_binary, modes, np.mean([state["center"] for state in states], 0, float))
    decimals = 2 + np.ceil(np.log10(np.where(scale > 0, scale, 1))).astype(int)
    return list(map(round, numbers.tolist(), decimals.tolist(), strict=True))


def _find_mode(state: State, column: int) -> int:
    """Return the code of the most frequent category of `column`, or -1 if the column has no feature.

    A category's feature is centered: positive for that category, and below zero by its frequency for the others.
    """
    tables = state["table"][state["column"] == column]
    if not len(tables):
        return -1
    frequencies = -tables.min(1) / np.ptp(tables, 1)
    if len(tables) == 1 and frequencies[0] < 0.5:  # the only feature is that of the rarer of two categories
        return int(tables[0].argmin())
    return int(tables.argmax(1)[frequencies.argmax()])
