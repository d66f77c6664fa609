"""The interface of a source, such as `text` or `embed`, that computes feature blocks from one column."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from taskgraph.features.blocks import Block, BlockLayout
from taskgraph.graph.options.source_options import InputSource
from taskgraph.schema import Settings
from taskgraph.tables.table import Table


class FeatureSource[Options: InputSource](ABC):
    """The implementation of one kind of source, for the `options` that a spec gives it."""

    file_option: ClassVar[str] = ""  # the option that may name a file or directory, which a run then copies
    loads_model: ClassVar[bool] = False  # if so, `check` does not build its blocks
    counts_terms: ClassVar[bool] = False  # if so, it is fast enough to rerun with each word of a text removed

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def build_blocks(self, table: Table, column: str, directory: Path, saved: Settings | None) -> list[Block]:
        """Compute the blocks of `column` for every row of `table`. Paths in the options are relative to `directory`.

        `saved` is None in training. At prediction it has the settings of the run's block, which must be followed.
        """

    def replay_blocks(self, table: Table, layout: BlockLayout, directory: Path) -> list[Block]:
        """Compute the blocks for the new rows in `table`, given the `layout` of the first one in training."""
        return self.build_blocks(table, table.resolve_name(layout.columns[0], None), directory, layout.settings)

    def list_data_files(self, directory: Path) -> list[Path]:
        """Return the files besides the table that belong in the digest of the data."""
        return []

    def reads_words(self, settings: Settings) -> bool:
        """Return whether a block with these `settings` comes from a text, from which `explain` can remove words."""
        return False

    def describe_export_input(self, layout: BlockLayout, block_index: int) -> str:
        """Tell the caller of an export how to compute the source's block number `block_index`, with this `layout`."""
        (column,) = layout.columns
        return f'What {self.options} gives for "{column}", unscaled; NaN for a blank. Model.export_inputs computes it.'
