"""The inputs and outputs of an exported model, and their entries in its JSON description."""

from dataclasses import dataclass, field
from typing import Any

import torch

from taskgraph.export.encoder_ports import EncoderPort, WordsPort, get_layout_runner
from taskgraph.features.blocks import BlockLayout, BlockLayouts
from taskgraph.features.sources.source_registry import create_source
from taskgraph.models.trained_model import TaskOutput

NUMBERS = "numbers"
CATEGORIES = "categories"
_POINTER_NOTE = "A class is the distance, in order, from the row to the one that it picks."
DECODING_NOTES = {  # by the kind of an output's structure
    "pointer": _POINTER_NOTE,
    "tree": f"{_POINTER_NOTE} The most probable classes may not make a tree; the outputs `:class` and `:position` do.",
    "spans": "The most probable tags may not make well-formed spans; those of the output `:class` do.",
}
PortLocation = tuple[int, list[int] | None]  # the index of a port, and of some of its columns or None for all


@dataclass
class Port:
    """An input of an export that is a matrix of shape (row, column)."""

    name: str
    columns: list[str] = field(default_factory=list)
    layout: BlockLayout | None = None  # set if the caller computes the input from text
    block_index: int = 0  # among the blocks of its source
    categories: dict[str, list[str]] = field(default_factory=dict)
    dtype: str = "float32"  # ignored for categories

    @property
    def axes(self) -> list[str | int]:
        """The shape, in which a name stands for a dynamic size."""
        return ["rows", len(self.columns)]

    def make_example(self, row_count: int) -> torch.Tensor:
        """Return a tensor for `row_count` rows, to trace the model with."""
        dtype = torch.int64 if self.categories else getattr(torch, self.dtype)
        return torch.zeros(row_count, len(self.columns), dtype=dtype)

    def describe(self, strings: bool) -> dict[str, Any]:
        """Return the port's entry in the JSON description. Categories are passed as `strings`, or else as codes."""
        dtype = self.dtype
        if self.name == NUMBERS:
            supply = "The columns' own values, unscaled. NaN for a blank."
        elif self.name == CATEGORIES and strings:
            dtype = "string"
            supply = (
                'Each cell spelled exactly as in `levels`, and "" for a blank. Any other text is an unseen category.'
            )
        elif self.name == CATEGORIES:
            dtype = "int64"
            supply = "Each cell's position in `levels`, counting from 1; 0 for a blank and -1 for an unseen category."
        else:
            assert self.layout
            assert self.layout.source
            supply = create_source(self.layout.source).describe_export_input(self.layout, self.block_index)
        entry: dict[str, Any] = {"name": self.name, "type": dtype, "shape": self.axes, "supply": supply}
        entry["columns"] = self.columns
        if self.name == CATEGORIES:
            entry["levels"] = self.categories
        return entry


def find_ports(layouts: BlockLayouts) -> tuple[list[Port | EncoderPort], dict[BlockLayout, PortLocation]]:
    """Return the ports that supply the blocks in `layouts`, and the location of each block's values among them.

    All numeric columns share one port, as do all categorical ones. An encoder's lengths are the port after its pieces.
    """
    ports: dict[object, Any] = {}
    locations: dict[BlockLayout, PortLocation] = {}
    for input_layouts in layouts.values():
        for index, layout in enumerate(input_layouts):
            column_indices = None
            if layout.source is None:
                key: object = NUMBERS if layout.is_numeric else CATEGORIES
                column_indices = _add_columns(ports.setdefault(key, Port(str(key))), layout)
            elif layout.is_encoded:
                key = str(layout.source), layout.columns, str(layout.settings)
                encoder_count = sum(isinstance(port, EncoderPort) for port in ports.values()) // 2
                name = f"{get_layout_runner(layout).encoder.input_name}_{encoder_count}"
                port_class, suffix = (WordsPort, "starts") if "context" in layout.settings else (EncoderPort, "lengths")
                ports.setdefault(key, port_class(name, layout, holds_lengths=False))
                ports.setdefault((key, "lengths"), port_class(f"{name}_{suffix}", layout, holds_lengths=True))
            else:
                origin = (layout.source, layout.columns)
                block_index = sum((earlier.source, earlier.columns) == origin for earlier in input_layouts[:index])
                key = str(layout.source), layout.columns, block_index
                derived_count = sum(isinstance(port, Port) and port.layout is not None for port in ports.values())
                name = f"{layout.source.kind}_{derived_count}"
                ports.setdefault(key, Port(name, list(layout.names), layout, block_index))
            locations[layout] = list(ports).index(key), column_indices
    return list(ports.values()), locations


def _add_columns(port: Port, layout: BlockLayout) -> list[int]:
    """Add the columns of `layout` to the shared `port`, and return their indices in it."""
    port.columns = list(dict.fromkeys([*port.columns, *layout.columns]))
    if not layout.is_numeric:
        port.categories |= layout.categories
    if layout.dtype == "float64":
        port.dtype = "float64"
    index_by_column = {column: index for index, column in enumerate(port.columns)}
    return [index_by_column[column] for column in layout.columns]


def describe_output(name: str, task: str, output: TaskOutput) -> dict[str, Any]:
    """Return the entry in the JSON description for the predictions of `task`, which are exported as `name`."""
    shape: list[str | int] = ["rows"]
    if len(output.columns) > 1:
        shape.append(len(output.columns))
    if output.classes:
        shape.append(len(output.classes))
    entry = {"name": name, "task": task, "type": "float32", "shape": shape, "labels": output.columns}
    if output.structure and output.structure.strict:
        entry["choose"] = DECODING_NOTES[output.structure.kind]
    return entry | ({"holds": "probabilities", "classes": output.classes} if output.classes else {"holds": "values"})
