"""Write files atomically, so that a reader never sees a partial file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from taskgraph.storage.run_record import PARTIAL_SUFFIX


def get_temporary_path(path: Path) -> Path:
    """Return the hidden path under which this process writes `path` before renaming it."""
    return path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` when the block ends without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(path)
    try:
        with temporary_path.open("wb") as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes, durable: bool = False) -> None:
    """Write `content` to `path` atomically. `durable` adds an fsync, which is too slow for many small files."""
    with open_atomic(path) as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
