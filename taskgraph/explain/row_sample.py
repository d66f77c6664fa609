"""Rows as feature blocks, and perturbed copies of them. Every copy is predicted as a new table would be."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import sparse

from taskgraph.data.unit_reader import UnitReader
from taskgraph.data.units import Units
from taskgraph.diagnostics import Span
from taskgraph.explain.factors import Factor, InputColumn
from taskgraph.explain.word_removal import TokenizedText, list_text_columns
from taskgraph.features.blocks import Block, BlockLayout
from taskgraph.features.sources.source_registry import reads_words
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.plan import DataSpec
from taskgraph.inference.ensemble import Ensemble
from taskgraph.models.predictor import Predictions
from taskgraph.runtime.memmap import spill_array
from taskgraph.tables.loader import load_table
from taskgraph.tables.table import Table

MAX_COPIED_VALUES = 1 << 22  # feature values of perturbed copies that are in memory at once
ROW_OVERHEAD = 16  # values that each row is charged in addition to its features
# Takes an input's key and the columns of one of its blocks, and returns a mask of shape (row, column).
MaskFunction = Callable[[str, Sequence[str]], np.ndarray]
MixingTrial = tuple[Collection[InputColumn], np.ndarray]  # the columns to replace, and the donor rows


@dataclass(frozen=True, eq=False)
class RowSample:
    """The feature blocks, texts and units of some rows."""

    ensemble: Ensemble  # its layouts are those of `blocks`
    blocks: Mapping[str, Sequence[Block]]
    texts: Mapping[str, np.ndarray]  # by column
    row_count: int
    units: Units | None = None

    @classmethod
    def read(cls, ensemble: Ensemble, table: Table) -> RowSample:
        """Read all rows of `table` as `ensemble` does."""
        texts = {column: np.array(table.read_texts(column), object) for column in list_text_columns(ensemble.layouts)}
        reader = ensemble.read_units(table)
        return cls(ensemble, ensemble.read_blocks(table), texts, len(table), reader.units if reader else None)

    @property
    def unit_codes(self) -> np.ndarray:
        """A code for each row. A prediction may depend on any row with the same code, and on no other."""
        return self.units.merge_levels(self.units.codes) if self.units else spill_array(np.arange(self.row_count))

    @cached_property
    def tokenized_texts(self) -> dict[str, list[TokenizedText]]:
        """The texts split into words, by column."""
        return {column: list(map(TokenizedText, texts)) for column, texts in self.texts.items()}

    @property
    def chunk_size(self) -> int:
        """The number of rows that fit in `MAX_COPIED_VALUES`."""
        values_per_row = (
            sum(block.element_count for blocks in self.blocks.values() for block in blocks) / self.row_count
        )
        return int(MAX_COPIED_VALUES / (values_per_row + ROW_OVERHEAD))

    def take(self, rows: np.ndarray) -> RowSample:
        """Return a sample of `rows`."""
        return self.concatenate_copies([rows])

    def concatenate_copies(self, row_sets: Sequence[np.ndarray]) -> RowSample:
        """Return a sample of all `row_sets` in order, in which no unit spans two sets."""
        rows = np.concatenate(row_sets)
        blocks = {key: [replace(block, values=block.values[rows]) for block in self.blocks[key]] for key in self.blocks}
        texts = {column: values[rows] for column, values in self.texts.items()}
        units = self.units and self.units.concatenate_copies(row_sets)
        return RowSample(self.ensemble, blocks, texts, len(rows), units)

    def mix_with(self, other: RowSample, get_mask: MaskFunction) -> RowSample:
        """Return a copy that takes the cells that `get_mask` selects from the same rows of `other`."""
        blocks = {key: list(input_blocks) for key, input_blocks in self.blocks.items()}
        for key, index, layout in self.iter_layouts():
            mask = get_mask(key, layout.columns)
            if mask.any():
                block = blocks[key][index]
                values = _mix_values(block.values, other.blocks[key][index].values, mask, layout)
                blocks[key][index] = replace(block, values=values)
        return replace(self, blocks=blocks)

    def replace_texts(self, new_texts: Mapping[str, np.ndarray]) -> RowSample:
        """Return a copy with `new_texts` by column, in which the blocks that read those columns are recomputed."""
        texts = {**self.texts, **new_texts}
        stale_indices: dict[str, list[int]] = {}
        for key, index, layout in self.iter_layouts():
            if reads_words(layout) and new_texts.keys() & set(layout.columns):
                stale_indices.setdefault(key, []).append(index)
        if not stale_indices:
            return self
        layouts = {key: [self.ensemble.layouts[key][index] for index in stale_indices[key]] for key in stale_indices}
        new_blocks = replace(self.ensemble, layouts=layouts).read_blocks(self._build_table(texts))
        blocks = {key: list(input_blocks) for key, input_blocks in self.blocks.items()}
        for key, indices in stale_indices.items():
            for index, block in zip(indices, new_blocks[key], strict=True):
                blocks[key][index] = block
        return replace(self, blocks=blocks, texts=texts)

    def iter_layouts(self) -> Iterator[tuple[str, int, BlockLayout]]:
        """Yield the input key, the index and the layout of each block."""
        for key, layouts in self.ensemble.layouts.items():
            for index, layout in enumerate(layouts):
                yield key, index, layout

    def predict(self, ensemble: Ensemble, given: Mapping[str, np.ndarray] | None = None) -> Predictions:
        """Predict the rows with `ensemble`. `given` has the labels that some single-column tasks pass on, as text."""
        given = given or {}
        table = self._build_table({ensemble.architecture.outputs[task].columns[0]: given[task] for task in given})
        reader = UnitReader.from_units(table, self.units) if self.units else None
        return ensemble.predict(table, self.blocks, list(given), reader)

    def predict_mixed(
        self, ensemble: Ensemble, rows: np.ndarray, other: RowSample, trials: Sequence[MixingTrial]
    ) -> Iterator[Predictions]:
        """Yield for each of `trials` the predictions of `rows`, with its columns taken from its rows of `other`."""
        for batch in self._batch_trials(trials, len(rows)):
            donor_sets = [donor_rows for _, donor_rows in batch]
            get_mask = partial(_build_trial_mask, batch, len(rows))
            copies = self.concatenate_copies([rows] * len(batch))
            copies = copies.mix_with(other.concatenate_copies(donor_sets), get_mask)
            yield from split_predictions(copies.predict(ensemble), [len(rows)] * len(batch))

    def predict_without(self, ensemble: Ensemble, trials: Sequence[tuple[Factor, np.ndarray]]) -> Iterator[Predictions]:
        """Yield for each word and rows in `trials` the predictions of those rows without the word."""
        for batch in self._batch_trials(trials, max((len(rows) for _, rows in trials), default=1)):
            copies = self.concatenate_copies([rows for _, rows in batch])
            sizes = [len(rows) for _, rows in batch]
            texts = {factor.name: copies.texts[factor.name].copy() for factor, _ in batch}
            for (factor, rows), end in zip(batch, np.cumsum(sizes), strict=True):
                originals = self.tokenized_texts[factor.name]
                texts[factor.name][end - len(rows) : end] = [originals[row].remove_word(factor.word) for row in rows]
            yield from split_predictions(copies.replace_texts(texts).predict(ensemble), sizes)

    def _batch_trials[T](self, trials: Sequence[T], rows_per_trial: int) -> Iterator[tuple[T, ...]]:
        return batched(trials, 1 + self.chunk_size // rows_per_trial, strict=False)

    def _build_table(self, columns: Mapping[str, np.ndarray]) -> Table:
        """Return a table of `row_count` rows with the text `columns`, which may be empty."""
        frame = pd.DataFrame({"(row)": np.arange(self.row_count), **columns})
        data = DataSpec(Path("table"), cast(Span, None), DataOptions(), (), self.ensemble.directory)
        return load_table(data, list(columns), frame, is_prediction=True)


def split_predictions(predictions: Predictions, sizes: Sequence[int]) -> Iterator[Predictions]:
    """Yield consecutive slices of `predictions` with `sizes` rows."""
    for size, end in zip(sizes, np.cumsum(sizes), strict=True):
        yield {task: values[end - size : end] for task, values in predictions.items()}


def merge_readers(ensembles: Sequence[Ensemble]) -> Ensemble:
    """Return an ensemble that reads the inputs of all `ensembles`, since folds may have selected different ones."""
    layouts = {key: layout for ensemble in ensembles for key, layout in ensemble.layouts.items()}
    copied_files = {name: path for ensemble in ensembles for name, path in ensemble.copied_files.items()}
    return replace(ensembles[0], layouts=layouts, copied_files=copied_files)


def _build_trial_mask(trials: Sequence[MixingTrial], row_count: int, key: str, columns: Sequence[str]) -> np.ndarray:
    """Return which `columns` of the input `key` each of `trials` replaces, repeated for its `row_count` rows."""
    return np.array([[(key, name) in replaced for name in columns] for replaced, _ in trials]).repeat(row_count, 0)


def _mix_values(values: Any, donor_values: Any, mask: np.ndarray, layout: BlockLayout) -> Any:
    """Return a block's `values` with `donor_values` where `mask` is set. A source's features are replaced together."""
    if layout.source:
        mask = mask.any(1, keepdims=True)
    if not sparse.issparse(values):
        return np.where(mask if values.ndim > 1 else mask[:, 0], donor_values, values)
    if layout.source:
        rows = np.arange(len(mask))
        return sparse.vstack([values, donor_values], format="csr")[np.where(mask[:, 0], rows + len(rows), rows)]
    widths = [1 + len(categories) for categories in layout.categories.values()]
    column_by_feature = np.repeat(np.arange(len(widths)), widths)

    def apply_mask(matrix: Any, is_kept: np.ndarray) -> sparse.csr_array:
        entry_rows = np.repeat(np.arange(len(is_kept)), np.diff(matrix.indptr))
        data = matrix.data * is_kept[entry_rows, column_by_feature[matrix.indices]]
        return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)

    return apply_mask(values, ~mask) + apply_mask(donor_values, mask)
