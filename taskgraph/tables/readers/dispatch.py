"""Detects the format of a file and calls its reader. A reader's library is imported only when a file needs it."""

import re
from collections.abc import Iterator
from pathlib import Path

from taskgraph.diagnostics import make_error
from taskgraph.tables.file_access import is_archive, read_bytes, to_utf8, translate_read_errors
from taskgraph.tables.raw_table import RawTable, ReadContext, mask_missing_values
from taskgraph.tables.readers.bio import is_bio, read_bio
from taskgraph.tables.readers.conllu import is_conllu, read_conllu
from taskgraph.tables.readers.delimited import read_delimited
from taskgraph.tables.readers.json_records import read_json, read_nested_parquet
from taskgraph.tables.readers.opensmile import normalize_opensmile
from taskgraph.tables.readers.reading_options import DELIMITED_OPTIONS, warn_of_unused_options
from taskgraph.tables.readers.readstat import is_readstat_file, is_spss_portable, read_readstat_file
from taskgraph.tables.readers.text_lists import expand_text_lists
from taskgraph.tables.readers.typed import read_parquet

PARQUET_SIGNATURE = b"PAR1"
HDF5_SIGNATURE = b"\x89HDF"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # ZIP (xlsx, xlsb, ods) and OLE (xls)
_ARFF_START = re.compile(rb"(?:\s|%[^\n]*+)*+@relation\b", re.IGNORECASE)
_JSON_START = re.compile(rb'\s*+(?:\[\s*+)?\{\s*+"')


def read_file(path: Path, context: ReadContext) -> Iterator[RawTable]:
    """Yield the table in the file `path`, or one table for each recording if it holds many.

    The content decides the format. The options `rows` and `missing` of `context` are applied.
    """
    for table in _read_tables(path, context):
        yield mask_missing_values(expand_text_lists(table, context), context)


def is_delimited(text: bytes, suffix: str) -> bool:
    """Return whether `text`, from a file with the extension `suffix`, is in none of the other text formats."""
    format_checks = (_is_json, _is_arff, is_conllu, is_bio, is_spss_portable)
    return not any(is_format(text, suffix) for is_format in format_checks)


def _is_arff(text: bytes, suffix: str) -> bool:
    return suffix == ".arff" or bool(_ARFF_START.match(text))


def _is_json(text: bytes, suffix: str) -> bool:
    return suffix in (".json", ".jsonl", ".ndjson") or bool(_JSON_START.match(text))


def _read_tables(path: Path, context: ReadContext) -> Iterator[RawTable]:
    """Yield the tables in `path`. Parquet and HDF5 are read from disk, and other formats from memory."""
    with translate_read_errors(path, context.span), path.open("rb") as file:
        signature = file.read(4)
        context.log.add_file(path)
    file_name = context.format_path(path)
    if signature == PARQUET_SIGNATURE:
        warn_of_unused_options(file_name, (), context)
        yield _read_any_parquet(path, file_name, context)
    elif signature == HDF5_SIGNATURE:
        from taskgraph.tables.readers.csd import read_csd

        yield from read_csd(path, context)
    else:
        data, member_name = read_bytes(path, context.span, context.options.sheet)
        if is_archive(path):
            file_name = f"{member_name} in {file_name}"
        if is_readstat_file(data):
            table = read_readstat_file(data, file_name, path, context)
            supported_options = ["codes"]
        else:
            table, supported_options = _read_content(data, file_name, Path(member_name).suffix.lower(), context)
        if is_archive(path):
            supported_options.append("sheet")
        warn_of_unused_options(file_name, supported_options, context)
        yield table


def _read_any_parquet(source: Path | bytes, file_name: str, context: ReadContext) -> RawTable:
    reader = read_nested_parquet if context.options.rows else read_parquet
    return reader(source, file_name, context)


def _read_content(data: bytes, file_name: str, suffix: str, context: ReadContext) -> tuple[RawTable, list[str]]:
    """Return the table in `data`, and the format-specific options that its reader supports."""
    if data.startswith(PARQUET_SIGNATURE) and data.endswith(PARQUET_SIGNATURE):
        return _read_any_parquet(data, file_name, context), []
    if data.startswith(_WORKBOOK_SIGNATURES):
        from taskgraph.tables.readers.excel import read_excel

        return read_excel(data, file_name, context), ["sheet", "header"]
    data = to_utf8(data, file_name, context)
    if not data or data.isspace():
        raise make_error(f"{file_name} is empty", context.span, "save or export it again")
    if data.startswith(b"version https://git-lfs"):
        raise make_error(f"{file_name} is a Git LFS pointer, not the table itself", context.span, "run `git lfs pull`")
    if _is_json(data, suffix):
        return read_json(data, file_name, context), []
    if is_conllu(data, suffix):
        return read_conllu(data, file_name, context), []
    if _is_arff(data, suffix):
        from taskgraph.tables.readers.arff import read_arff

        return normalize_opensmile(read_arff(data, file_name, context), context), []
    if is_bio(data, suffix):
        return read_bio(data, file_name, context), []
    return normalize_opensmile(read_delimited(data, file_name, suffix, context), context), list(DELIMITED_OPTIONS)
