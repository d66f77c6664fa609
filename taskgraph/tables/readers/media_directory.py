"""Lists a directory of images or recordings as a table, so that labels can be extracted from the file names."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from taskgraph.tables.columns import TEXT_TYPE, Column, RowLocations
from taskgraph.tables.media_paths import MEDIA_SUFFIXES
from taskgraph.tables.raw_table import RawTable, ReadContext

_SUFFIXES = {f".{suffix}" for suffixes in MEDIA_SUFFIXES.values() for suffix in suffixes.split()}


def are_media_files(files: Sequence[Path]) -> bool:
    """Return whether more than half of `files` have the extension of an image or audio format."""
    return sum(map(_is_media_file, files)) > len(files) / 2


def list_media_files(files: Sequence[Path], pattern: Path, context: ReadContext) -> RawTable:
    """Return a table with a row for each of the media `files` that `pattern` matched.

    The column `file` is the name without its extension, and `path` is relative to the last directory of `pattern`
    before any wildcard.
    """
    other_files = [file for file in files if not _is_media_file(file)]
    if other_files:
        message = f"{len(other_files):,} of the files are neither images nor audio, such as {other_files[0].name}"
        context.warn(message, "they are left out")
    media_files = list(filter(_is_media_file, files))
    directory = next(parent for parent in pattern.parents if "*" not in str(parent))
    paths = [file.relative_to(directory).as_posix() for file in media_files]
    context.log.hash.update("\0".join(paths).encode())
    table_name = context.format_path(pattern)
    locations = RowLocations.from_file("file", table_name, np.arange(len(paths)) + 1).with_directory(directory)
    columns = [
        Column("file", pa.array([file.stem for file in media_files], TEXT_TYPE), locations, is_metadata=True),
        Column("path", pa.array(paths, TEXT_TYPE), locations, is_metadata=True),
    ]
    return RawTable(table_name, columns, locations)


def _is_media_file(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES
