"""One column of a table, and the file and line that each of its rows came from."""

import threading
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from taskgraph.diagnostics import Diagnostic, Span, SpecError, make_error
from taskgraph.runtime.memmap import spill_array
from taskgraph.tables import number_parsing

TEXT_TYPE = pa.large_string()
PART_CELLS = 1 << 21  # converted at once, which bounds temporary memory
MIN_BATCH_ROWS = 256  # read from a Parquet file at once, however wide it is
MAX_QUOTED_CELL_LENGTH = 60  # characters, in a message
type ArrowArray = pa.Array | pa.ChunkedArray


class SourceFile(NamedTuple):
    """A file that rows came from, as messages describe it."""

    row_noun: str  # what its rows are numbered as, such as "line" or "record"
    name: str
    directory: Path | None  # what paths in its cells are relative to


@dataclass(frozen=True, eq=False)
class RowLocations:
    """For each row, its file and its number there. Indexing gives text such as "line 12 of x.csv"."""

    files: tuple[SourceFile, ...]
    file_indices: np.ndarray
    numbers: np.ndarray  # of the line or record in its file
    rows: np.ndarray  # counted from 1 under the header, including the rows that were left out

    @classmethod
    def from_file(cls, row_noun: str, file_name: str, numbers: Sequence[int] | np.ndarray) -> Self:
        """Return the locations of rows that have the line or record `numbers` in one file."""
        row_count = len(numbers)
        files = (SourceFile(row_noun, file_name, None),)
        return cls(files, np.zeros(row_count, np.int32), np.asarray(numbers, np.int64), np.arange(row_count) + 1)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the locations of all `parts`. `rows` continue from one part to the next."""
        files = tuple(file for part in parts for file in part.files)
        file_offsets = np.cumsum([0, *(len(part.files) for part in parts[:-1])])
        row_offsets = np.cumsum([0, *(part.rows.max(initial=0) for part in parts[:-1])])
        file_indices = np.concatenate(
            [part.file_indices + offset for part, offset in zip(parts, file_offsets, strict=True)]
        )
        numbers = np.concatenate([part.numbers for part in parts])
        rows = np.concatenate([part.rows + offset for part, offset in zip(parts, row_offsets, strict=True)])
        return cls(files, file_indices, numbers, rows)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, row: int) -> str:
        file = self.files[self.file_indices[row]]
        return f"{file.row_noun} {self.numbers[row]} of {file.name}"

    def get_directory(self, row: int) -> Path | None:
        """Return the directory of the file of `row`, or None if it came from no file."""
        return self.files[self.file_indices[row]].directory

    def with_directory(self, directory: Path) -> Self:
        """Return a copy in which every file is in `directory`."""
        return replace(self, files=tuple(file._replace(directory=directory) for file in self.files))

    def take(self, rows: np.ndarray) -> Self:
        """Return the locations of `rows`."""
        file_indices, numbers, row_numbers = (
            spill_array(array[rows]) for array in (self.file_indices, self.numbers, self.rows)
        )
        return replace(self, file_indices=file_indices, numbers=numbers, rows=row_numbers)


@dataclass(frozen=True, eq=False)
class LazyParquetFile:
    """A Parquet file whose floats stay on disk until they are requested, so that they are never held twice."""

    path: str
    metadata: pq.FileMetaData
    span: Span | None
    _handles: threading.local = field(default_factory=threading.local)  # kept, since opening a wide file is slow

    def read_field(self, field_name: str) -> ArrowArray:
        """Read all rows of the column `field_name`."""
        with self._open() as file:
            return file.read([field_name], use_threads=False)[field_name]

    def iter_batches(self, field_names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield the columns `field_names` in batches of about `PART_CELLS` cells."""
        with self._open() as file:
            yield from iter_parquet_batches(file, field_names)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        """Yield this thread's handle of the file, and convert read errors in the block to a `SpecError`."""
        try:
            if not hasattr(self._handles, "file"):
                self._handles.file = open_parquet(self.path, self.metadata)
            yield self._handles.file
        except MemoryError:
            raise
        except (OSError, pa.ArrowException) as error:
            hint = "the file is damaged: save it again"
            raise make_error(f"cannot read {self.path}: {error}", self.span, hint) from None


def open_parquet(source: Path | str | pa.Buffer, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    """Open `source` with a small read buffer, since one row group may be the whole file."""
    return pq.ParquetFile(source, metadata=metadata, pre_buffer=False, buffer_size=1 << 16)


def iter_parquet_batches(file: pq.ParquetFile, field_names: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    """Iterate over the columns `field_names` of `file`, or all if None, in batches of about `PART_CELLS` cells."""
    column_count = len(field_names) if field_names else file.metadata.num_columns
    return file.iter_batches(max(MIN_BATCH_ROWS, PART_CELLS // column_count), columns=field_names, use_threads=False)


@dataclass(frozen=True, eq=False)
class Column:
    """A column as it was read. Text that holds numbers is parsed only on request."""

    name: str
    content: ArrowArray | tuple[LazyParquetFile, str]  # integers, floats or text, or a field that is still on disk
    locations: RowLocations
    decimal: str | None = None  # the decimal mark of its file, if that is known
    aliases: tuple[str, ...] = ()
    is_nominal: bool = False  # The file declares that these are categories.
    is_metadata: bool = False  # It is bookkeeping, such as a row number, which no wildcard matches.
    is_counter: bool = False  # It numbers the sentences or records of its file from 1, and continues in the next file.
    value_labels: Mapping[str, str] | None = None  # the word for each code, where the file has them
    deferred_error: Diagnostic | None = None  # raised only if the spec uses the column
    unmasked_content: ArrowArray | None = None  # before the option `missing`, which a declared class overrides

    @property
    def array(self) -> ArrowArray:
        """The cells, read from disk if necessary. Raises `deferred_error`."""
        if self.deferred_error:
            raise SpecError(self.deferred_error)
        if isinstance(self.content, tuple):
            file, field_name = self.content
            return file.read_field(field_name)
        return self.content

    @property
    def is_text(self) -> bool:
        """Whether the cells are stored as text, even if they spell numbers."""
        return not isinstance(self.content, tuple) and self.content.type in (TEXT_TYPE, pa.string())

    @cached_property
    def distinct(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct cells as trimmed text, with "" for a blank, and each row's index among them."""
        cells = self.array
        if not len(cells):  # An empty chunked array may have no chunks.
            cells = pa.nulls(0, cells.type)
        chunks = _get_chunks(cells.dictionary_encode("encode"))  # They share one dictionary.
        codes = spill_array(np.concatenate([chunk.indices.to_numpy() for chunk in chunks]))
        return pc.utf8_trim_whitespace(cast_to_text(chunks[-1].dictionary).fill_null("")), codes

    @cached_property
    def parsed_numbers(self) -> number_parsing.ParsedNumbers:
        """The distinct cells as numbers."""
        return number_parsing.parse_numbers(self.distinct[0], self.decimal if self.is_text else ".")

    def to_strings(self) -> list[str]:
        """Return each row's cell as trimmed text in NFC, with "" for a blank."""
        spellings, codes = self.distinct
        composed_spellings = [unicodedata.normalize("NFC", text) for text in spellings.to_pylist()]
        return np.array(composed_spellings, object)[codes].tolist()

    def describe_first_flagged(self, is_flagged: np.ndarray) -> tuple[str, str]:
        """Return, for a message, the first cell whose distinct value `is_flagged`, and its location."""
        spellings, codes = self.distinct
        row = int(is_flagged[codes].argmax())
        cell = " ".join(spellings[codes[row]].as_py().split())
        if len(cell) > MAX_QUOTED_CELL_LENGTH:
            cell = cell[: MAX_QUOTED_CELL_LENGTH - 3] + "..."
        return cell, self.locations[row]

    def without_missing_mask(self) -> Self:
        """Return the column as it was before the option `missing` was applied."""
        if self.unmasked_content is None:
            return self
        return replace(self, content=self.unmasked_content, unmasked_content=None)

    def with_affixes(self, prefix: str, suffix: str = "") -> Self:
        """Return a copy with `prefix` and `suffix` on its name and on each alias."""
        aliases = tuple(prefix + alias + suffix for alias in self.aliases)
        return replace(self, name=prefix + self.name + suffix, aliases=aliases)


def cast_to_text(cells: ArrowArray) -> ArrowArray:
    """Return `cells` as text. Whole numbers get neither a point nor an exponent, and NaN becomes null."""
    if not pa.types.is_floating(cells.type):
        return cells.cast(TEXT_TYPE)
    is_integer = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**62))
    integer_texts = pc.if_else(is_integer, cells, None).cast(pa.int64(), safe=False).cast(TEXT_TYPE)
    return pc.coalesce(integer_texts, pc.if_else(pc.is_nan(cells), None, cells).cast(TEXT_TYPE))


def cast_to_floats(cells: ArrowArray) -> np.ndarray:
    """Return the integer or float `cells` as floats, with NaN for blanks."""
    parts = [chunk.to_numpy(zero_copy_only=False) for chunk in _get_chunks(cells) or [cells]]
    values = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return values if values.dtype.kind == "f" else values.astype(np.float64)


def _get_chunks(cells: ArrowArray) -> list[pa.Array]:
    return cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]
