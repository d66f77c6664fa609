"""What `lexicon` and `vectors` share: both look up the words of a text in a file."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import override

from taskgraph.features.blocks import Block, NumericBlock
from taskgraph.features.sources.base_source import FeatureSource
from taskgraph.features.text.tokenizers import Tokenizer, get_saved_tokenizer, select_word_tokenizer
from taskgraph.graph.options.source_options import FileSource
from taskgraph.schema import Settings
from taskgraph.tables.raw_table import ReadLog
from taskgraph.tables.table import Table


class WordLookupSource[Options: FileSource](FeatureSource[Options]):
    """One numeric block, computed from the entries that the file has for a text's words."""

    file_option = "file"

    @override
    def build_blocks(self, table: Table, column: str, directory: Path, saved: Settings | None) -> list[Block]:
        texts = table.read_texts(column)
        tokenizer = select_word_tokenizer(texts) if saved is None else get_saved_tokenizer(saved)
        block = self._look_up_words(texts, tokenizer, directory, table.log)
        return [replace(block, settings=tokenizer.settings)]

    @override
    def list_data_files(self, directory: Path) -> list[Path]:
        return [directory / self.options.file]

    @override
    def reads_words(self, settings: Settings) -> bool:
        return True

    @abstractmethod
    def _look_up_words(self, texts: Sequence[str], tokenizer: Tokenizer, directory: Path, log: ReadLog) -> NumericBlock:
        """Read the file, record it in `log`, and return a row of features for each of `texts`."""

    def _warn_of_no_match(self, log: ReadLog) -> None:
        message = f'no word of "{self.options.column}" is in {self.options.file}'
        log.warn(message, self.options.get_span("file"), "check that their languages agree")
