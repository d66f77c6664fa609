"""Memory-mapped storage for a table that is too large for memory.

Code that makes a large, long-lived array calls `allocate_array` or `spill_array`, which return an ordinary array
until `plan_table_storage` has chosen the disk. The operating system evicts mapped pages when it needs the memory. The
files are anonymous, and are deleted with their arrays, however the process ends.
"""

import errno
import math
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from taskgraph.diagnostics import make_error
from taskgraph.runtime.resources import get_available_memory, get_total_memory

if TYPE_CHECKING:
    from scipy import sparse

SMALL_TABLE_BYTES = 1 << 26  # a table of at most this size always stays in memory
ROW_BYTES = 300  # approximate peak size of a run's labels, splits and scores, for each row
RESIDENT_ROW_BYTES = 70  # the measured part of those that stays in memory when the table is mapped
MAX_MEMORY_FRACTION = 0.5  # of the free memory; a larger table is mapped
LIBRARY_BYTES = 1 << 30  # for torch and the other libraries, which may not be loaded yet
MAX_UNMAPPED_BYTES = 1 << 20  # a smaller array is not worth a file
WRITE_BYTES = 1 << 22  # size of each write that reserves disk space


class MemmapError(Exception):
    """A temporary file could not be written. It is not an `OSError`, which a reader would blame on the user's file."""


@dataclass
class _StoragePlan:
    expected_bytes: int = 0
    directory: str = ""  # empty while arrays stay in memory


_storage_plan: ContextVar[_StoragePlan | None] = ContextVar("storage_plan", default=None)


@contextmanager
def allow_memmap() -> Iterator[None]:
    """Let `plan_table_storage` choose the disk within this context. Mapped arrays stay usable after it ends.

    Raise an `OSError` that names the directory and the space needed if a temporary file cannot be written.
    """
    plan = _StoragePlan()
    try:
        with _storage_plan.set(plan):
            yield
    except MemmapError as error:
        problem = f"the table is too large for memory, and cannot be stored in {plan.directory} ({error})"
        remedy = f"free about {plan.expected_bytes / 1e9:,.1f} GB there, or set TMPDIR to a directory on another disk"
        os_error = OSError(f"{problem}: {remedy}")
        os_error.__notes__ = getattr(error, "__notes__", [])
        raise os_error from None


def plan_table_storage(row_count: int, column_count: int) -> None:
    """Choose the disk if the tables read so far, plus one of `row_count` by `column_count`, exceed the memory limit."""
    plan = _storage_plan.get()
    if plan is None:
        return
    plan.expected_bytes += row_count * (4 * column_count + ROW_BYTES)
    if plan.directory or plan.expected_bytes <= SMALL_TABLE_BYTES:
        return
    free_bytes = min(get_available_memory(), get_total_memory() - LIBRARY_BYTES)
    if plan.expected_bytes <= MAX_MEMORY_FRACTION * free_bytes:
        return
    default_directory = "/var/tmp" if sys.platform == "linux" else tempfile.gettempdir()  # /tmp is often a tmpfs
    plan.directory = os.environ.get("TMPDIR") or default_directory
    with _translate_write_errors():
        tempfile.TemporaryFile(dir=plan.directory).close()
        if shutil.disk_usage(plan.directory).free < plan.expected_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    _check_row_count(row_count)


def get_memmap_directory() -> str:
    """Return the directory of the mapped files, or "" if arrays stay in memory."""
    plan = _storage_plan.get()
    return plan.directory if plan else ""


def allocate_array(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return zeros of `shape` and `dtype`, in a mapped file if the table is on disk and the array is large."""
    byte_count = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    if not _should_map(byte_count) or np.dtype(dtype).hasobject:
        return np.zeros(shape, dtype)
    with _translate_write_errors(), tempfile.TemporaryFile(dir=get_memmap_directory()) as file:
        # In a sparse file, a full disk would kill the process at the first write to a mapped page.
        zeros = memoryview(bytes(WRITE_BYTES))
        for start in range(0, byte_count, WRITE_BYTES):
            file.write(zeros[: byte_count - start])
        return np.ndarray(shape, dtype, _map_file(file))


def spill_array(array: np.ndarray) -> np.ndarray:
    """Return a mapped copy of `array` if the table is on disk and the array is large, and otherwise `array`."""
    if not _should_map(array.nbytes) or array.dtype.hasobject:
        return array
    mapped = allocate_array(array.shape, array.dtype)
    mapped[...] = array
    return mapped


def spill_sparse(matrix: sparse.csr_array) -> sparse.csr_array:
    """Apply `spill_array` to the arrays of `matrix` in place, and return it."""
    matrix.data, matrix.indices, matrix.indptr = map(spill_array, (matrix.data, matrix.indices, matrix.indptr))
    return matrix


def gather_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]` for valid indices `rows`, in a mapped file where `allocate_array` would use one."""
    if not get_memmap_directory():
        return array[rows]
    selected = allocate_array((len(rows), *array.shape[1:]), array.dtype)
    return array.take(rows, 0, out=selected, mode="wrap")  # the default mode buffers `out` in memory


def memmap_table(parts: Iterable[pa.Table], schema: pa.Schema) -> pa.Table:
    """Write the Arrow tables `parts` to a temporary file, and return them as one mapped table with `schema`."""
    with _translate_write_errors():
        file = tempfile.TemporaryFile(dir=get_memmap_directory())  # noqa: SIM115
    try:
        writer = pa.ipc.new_stream(file, schema)
        for part in parts:  # an error in reading a part is not a write error
            with _translate_write_errors():
                writer.write_table(part)
        with _translate_write_errors():
            writer.close()
            return pa.ipc.open_stream(pa.py_buffer(_map_file(file))).read_all()
    finally:
        with _translate_write_errors():
            file.close()


def memmap_array(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return a mapped copy of the Arrow `column` if the table is on disk and the column is large, or else `column`."""
    if not _should_map(column.nbytes):
        return column
    table = pa.table([column], [""])
    return memmap_table([table], table.schema).column(0)


def _check_row_count(row_count: int) -> None:
    """Raise a `SpecError` if the per-row vectors of `row_count` rows alone would exceed the memory limit."""
    total_bytes = get_total_memory()
    max_row_count = total_bytes // RESIDENT_ROW_BYTES
    if row_count > max_row_count:
        memory = f"{total_bytes / 1e9:.1f} GB of memory"
        message = f"the table has {row_count:,} rows; the limit with {memory} is {max_row_count:,}"
        raise make_error(message, hint="save fewer rows, or allow 1 GB of memory plus 100 bytes for each row")


def _should_map(byte_count: int) -> bool:
    return byte_count > MAX_UNMAPPED_BYTES and bool(get_memmap_directory())


def _map_file(file: IO[bytes]) -> mmap.mmap:
    """Map all of `file`. On Unix the map holds no file descriptor, of which macOS allows a process only 256."""
    file.flush()
    options: dict[str, Any] = {} if sys.platform == "win32" else {"trackfd": False}
    return mmap.mmap(file.fileno(), 0, **options)


@contextmanager
def _translate_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MemmapError(error.strerror or str(error)) from None
