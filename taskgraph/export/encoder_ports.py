"""The two inputs that an export has for each encoder: the padded pieces of a row, and their lengths."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from taskgraph.data.units import Units
from taskgraph.encoders.encoder_runner import EncoderRunner, get_runner
from taskgraph.encoders.padding import PaddedItems, pad_items
from taskgraph.features.blocks import BlockLayout
from taskgraph.features.encoder_usage import EXAMPLE_LENGTH
from taskgraph.features.sources.encoder_blocks import get_encoder_reference, replay_items
from taskgraph.graph.options.level_options import ROW_LEVEL, Level
from taskgraph.inference.ensemble import Ensemble
from taskgraph.tables.table import Table


def get_layout_runner(layout: BlockLayout) -> EncoderRunner:
    """Return the runner of the encoder that `layout` refers to."""
    return get_runner(get_encoder_reference(layout.settings))


@dataclass
class EncoderPort:
    """An input of an exported encoder: its pieces, such as token ids or pixels, or if `holds_lengths` their lengths."""

    name: str
    layout: BlockLayout
    holds_lengths: bool

    @property
    def axes(self) -> list[str | int]:
        """The shape, in which a name stands for a dynamic size."""
        length, *other_sizes = self.layout.settings["piece"]["shape"]
        axes: list[str | int] = ["rows"]
        if get_layout_runner(self.layout).encoder.has_windows:
            stem = self.name.removesuffix("_lengths")
            axes.append(f"{stem}_windows")
            length = f"{stem}_length"
        return axes if self.holds_lengths else [*axes, length, *other_sizes]

    @property
    def dtype(self) -> str:
        """The name of the element type."""
        return "int64" if self.holds_lengths else self.layout.settings["piece"]["type"]

    def make_example(self, row_count: int) -> Tensor:
        """Return a tensor for `row_count` rows, to trace the model with."""
        piece_shape = self.layout.settings["piece"]["shape"]
        sizes = [row_count, 2] if get_layout_runner(self.layout).encoder.has_windows else [row_count]
        if self.holds_lengths:
            return torch.full(sizes, piece_shape[0])
        return torch.ones(*sizes, *piece_shape, dtype=getattr(torch, self.dtype))

    def describe(self, strings: bool) -> dict[str, Any]:
        """Return the port's entry in the export's JSON description. `strings` matters only for categories."""
        encoder = get_layout_runner(self.layout).encoder
        columns = self.layout.columns
        if self.holds_lengths and encoder.has_windows:
            supply = "Each window's length before padding; 0 for a window that the row lacks, and for all of a blank."
        elif self.holds_lengths:
            supply = f"{self.layout.settings['piece']['shape'][0]}, or 0 for a blank."
        else:
            supply = f"{encoder.describe_pieces()} Pad with zeros. Model.export_inputs computes it."
            if len(columns) > 1:
                supply = f"Join the row's texts with line breaks. {supply}"
        return {"name": self.name, "type": self.dtype, "shape": self.axes, "supply": supply, "columns": columns}


class WordsPort(EncoderPort):
    """An input of an encoder of a unit's words. The second holds the index of each word's first token, not lengths."""

    @property
    @override
    def axes(self) -> list[str | int]:
        return ["rows"] if self.holds_lengths else [f"{self.name}_windows", f"{self.name}_length"]

    @override
    def make_example(self, row_count: int) -> Tensor:
        shape = (row_count,) if self.holds_lengths else (2, EXAMPLE_LENGTH)
        return torch.ones(shape, dtype=getattr(torch, self.dtype))

    @override
    def describe(self, strings: bool) -> dict[str, Any]:
        supply = f"{get_layout_runner(self.layout).encoder.describe_pieces()} Pad with -1."
        if self.holds_lengths:
            supply = "The index of each row's first token, from 0, with the padded windows concatenated."
        return super().describe(strings) | {"supply": f"{supply} Model.export_inputs computes it."}


def _pad_words(runner: EncoderRunner, words: np.ndarray, units: Units, context: Level) -> PaddedItems:
    """Return the padded token windows of each unit of `context`, and the index of each row's first token in them."""
    sentences = units.get_value_tuples(words, context, np.arange(len(words)))
    windows_by_sentence = runner.preprocess(sentences)
    windows = [window for sentence in sentences for window in windows_by_sentence[sentence]]
    pieces = torch.nn.utils.rnn.pad_sequence(
        windows, batch_first=True, padding_value=-1
    )  # last axis: id, is word start
    word_starts = (pieces[..., 1].flatten() == 1).nonzero()[:, 0]
    return PaddedItems(pieces[..., 0].contiguous(), word_starts[np.argsort(units.get_sequences(ROW_LEVEL, context)[0])])


def pad_encoder_inputs(
    ensemble: Ensemble, table: Table, layout: BlockLayout, units: Units | None = None
) -> PaddedItems:
    """Return both inputs of the encoder of `layout` for the rows of `table`. An encoder of words needs `units`."""
    items = replay_items(table, layout, ensemble.directory).values
    if units and "context" in layout.settings:
        return _pad_words(get_layout_runner(layout), items, units, tuple(layout.settings["context"]))
    return pad_items(get_layout_runner(layout), items.tolist(), layout.settings["piece"])


def compute_frozen_values(layout: BlockLayout, padded: PaddedItems) -> Tensor:
    """Embed `padded` with the frozen encoder of `layout`, and return shape (column, row), with NaN for a blank."""
    runner = get_layout_runner(layout)
    with runner.use_device(padded.pieces.device):
        vectors, is_blank = padded.compute_vectors(runner.encoder.embed)
    return torch.where(is_blank, torch.nan, vectors).T


def concatenate_padded(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate the rows of `parts`, padding their other axes with zeros to the largest size."""
    max_shape = np.max([part.shape for part in parts], 0)
    padded_parts = []
    for part in parts:
        pad_widths = [(0, 0)] + [(0, int(max_shape[axis]) - part.shape[axis]) for axis in range(1, part.ndim)]
        padded_parts.append(np.pad(part, pad_widths) if np.any(pad_widths) else part)
    return np.concatenate(padded_parts)
