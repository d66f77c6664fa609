"""Accept new rows as a file, a data frame, records or a stream."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedIOBase
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NamedTuple

import pandas as pd


class OpenedRows(NamedTuple):
    """Rows that can be read more than once."""

    source: Path | pd.DataFrame
    base_directory: Path | None = None  # for a stream: the directory that names in it are relative to


type InputRows = pd.DataFrame | str | PathLike[str] | Sequence[Mapping[str, Any]] | BinaryIO | OpenedRows


@contextmanager
def open_rows(rows: InputRows) -> Iterator[OpenedRows]:
    """Yield `rows` as a path or a data frame. A stream is copied to a temporary file."""
    if isinstance(rows, OpenedRows):
        yield rows
    elif isinstance(rows, pd.DataFrame):
        yield OpenedRows(rows)
    elif isinstance(rows, str | PathLike):
        yield OpenedRows(Path(rows))
    elif isinstance(rows, Sequence) and all(isinstance(record, Mapping) for record in rows):
        yield OpenedRows(pd.DataFrame(list(rows), dtype=object))  # else a blank turns integer ids into floats
    elif isinstance(rows, BufferedIOBase):
        with TemporaryDirectory() as directory:  # readers seek, which a pipe does not allow
            path = Path(directory, "standard input")
            with path.open("wb") as file:
                shutil.copyfileobj(rows, file)
            yield OpenedRows(path, Path())
    else:
        forms = "a pandas DataFrame, a path, a list of dictionaries or a binary stream"
        actual = "list of other values" if isinstance(rows, list) else type(rows).__name__
        raise TypeError(f"data is {forms}, not {actual}")
