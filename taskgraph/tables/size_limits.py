"""The size limits past which data is refused before it is read."""

from taskgraph.diagnostics import Span, make_error
from taskgraph.runtime.memmap import get_memmap_directory
from taskgraph.runtime.resources import get_total_memory

MAX_COLUMNS = 100_000
MAX_CATEGORIES = 100_000  # one-hot columns of one input
MAX_LABELS = 2000  # that `labels` makes columns for
MAX_COMPRESSION_RATIO = 300  # decompressed to compressed size; more suggests a decompression bomb
MAX_UNCHECKED_DECOMPRESSED_BYTES = 1 << 28  # Up to this size, any ratio is allowed.
MAX_MEMORY_FRACTION = 0.5  # of the machine's memory, for one allocation
MAX_UNCHECKED_BYTES = 1 << 26  # An allocation up to this size is allowed without querying the memory.
MAX_MEDIA_FILE_BYTES = 4_000_000_000  # of one image or audio file


def check_memory(byte_count: int, subject: str, span: Span | None, hint: str, is_mappable: bool = False) -> None:
    """Raise if `subject` needs a `byte_count` past the memory limit, unless it `is_mappable` and goes to disk."""
    if byte_count <= MAX_UNCHECKED_BYTES or (is_mappable and get_memmap_directory()):
        return
    limit = MAX_MEMORY_FRACTION * get_total_memory()
    if byte_count > limit:
        message = (
            f"{subject} would take {byte_count / 1e9:,.1f} GB; "
            f"the limit is half this machine's memory, {limit / 1e9:.1f} GB"
        )
        raise make_error(message, span, hint)


def check_column_count(column_count: int, table_name: str, span: Span | None) -> None:
    """Raise if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        message = f"{table_name} has {column_count:,} columns; the limit is {MAX_COLUMNS:,}"
        raise make_error(message, span, "a table has one row for each example, and one column for each feature")


def check_compression_ratio(decompressed_size: int, compressed_size: int, file_name: str, span: Span | None) -> None:
    """Raise if `decompressed_size` is large, and more than `MAX_COMPRESSION_RATIO` times `compressed_size`."""
    if decompressed_size > max(MAX_UNCHECKED_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * compressed_size):
        message = f"{file_name} unpacks to more than the limit of {MAX_COMPRESSION_RATIO} times its size"
        raise make_error(message, span, "if it really is a table, unpack it first")


def check_decompressed_size(decompressed_size: int, compressed_size: int, file_name: str, span: Span | None) -> None:
    """Raise if `decompressed_size` exceeds the limit on the compression ratio, or that on memory."""
    check_compression_ratio(decompressed_size, compressed_size, file_name, span)
    check_memory(decompressed_size, file_name, span, "save it as Parquet, or as one file for each recording")
