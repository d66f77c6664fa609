"""Reads what one statement names, a file or a pattern of files, as one table."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from taskgraph.diagnostics import make_error
from taskgraph.tables.aggregation import KeyAggregator
from taskgraph.tables.decimal_marks import apply_decimal_marks
from taskgraph.tables.file_access import find_files, is_archive, list_file_aliases, match_files, split_archive_path
from taskgraph.tables.raw_table import RawTable, ReadContext, concatenate_tables
from taskgraph.tables.readers.dispatch import read_file
from taskgraph.tables.readers.media_directory import are_media_files, list_media_files

FILE_COLUMN = "file"
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_EXTENSION_SYNONYMS = {".jpg": ".jpeg", ".tif": ".tiff", ".aif": ".aiff"}
_EXTENSION_SYNONYMS |= {long: short for short, long in _EXTENSION_SYNONYMS.items()}
_PLACEHOLDER_KEYS = ({"unknown"}, {"noname"})  # openSMILE's default names for a recording


def read_file_set(
    path: Path,
    key: str | None,
    context: ReadContext,
    join_keys: Collection[str] = (),
    transform: Callable[[RawTable], RawTable] = lambda table: table,
    is_key_derived: bool = False,
) -> RawTable:
    """Read the file or pattern `path` as one table whose key column is `key`.

    `join_keys` are the keys of the table that this one will be joined to. `transform` is applied to each file's table.
    If `is_key_derived`, the spec computes `key` from other columns, so no column of the files is given that name.
    """
    path, member = split_archive_path(path)
    if member:
        if not (is_archive(path) or path.suffix.lower() in _WORKBOOK_SUFFIXES):
            message = f'{path} is not an archive or a workbook, so it holds no "{member}"'
            raise make_error(message, context.span, "check the path")
        context = replace(context, options=context.options.model_copy(update={"sheet": member}))
    tables = _iter_file_tables(path, None if is_key_derived else key, context, join_keys)
    transformed_tables = (transform(apply_decimal_marks(table, context)) for table in tables)
    return combine_tables(transformed_tables, context.format_path(path), key, context)


def combine_tables(tables: Iterable[RawTable], name: str, key: str | None, context: ReadContext) -> RawTable:
    """Concatenate `tables` into the table `name`, pooled by `key` if the option `pool` is set. Raise if it is empty."""
    parts = [_pool_tables(tables, name, key, context)] if context.options.pool else list(tables)
    source_name = parts[0].name if len(parts) == 1 and "*" not in name else name
    if not sum(map(len, parts)):
        hint = "a table has a header, then one row for each example"
        raise make_error(f"{source_name} has no rows", context.span, hint)
    return concatenate_tables(parts, source_name)


def _pool_tables(tables: Iterable[RawTable], name: str, key: str | None, context: ReadContext) -> RawTable:
    aggregator = KeyAggregator(context)
    for table in tables:
        key_name = key or table.key
        if not key_name:
            raise make_error("`pool` needs to know which rows belong together", context.span, 'name the key: id = "id"')
        aggregator.add_table(table, table.get_column(key_name, context.span))
    return aggregator.build_table(name)


def _iter_file_tables(
    path: Path, key: str | None, context: ReadContext, join_keys: Collection[str]
) -> Iterator[RawTable]:
    """Yield the tables of the file or pattern `path`. A file that a pattern matched may be keyed by its name."""
    files = find_files(path, context.span)
    is_pattern = files != [path]
    if is_pattern:
        _warn_of_other_extension(path, context)
    if are_media_files(files):
        yield list_media_files(files, path, context)
        return
    if not is_pattern:
        for table in read_file(path, context):
            yield _rename_key(table.with_directory(path.parent), key)
        return

    context = replace(context, allows_lazy_loading=False).distinguish_files(files)
    file_keys = max(list_file_aliases(files, path), key=lambda aliases: sum(alias in join_keys for alias in aliases))
    is_joined_by_name = any(file_key in join_keys for file_key in file_keys)
    for file, file_key in zip(files, file_keys, strict=True):
        for table in read_file(file, context):
            if not len(table):
                context.warn(f"{context.format_path(file)} has no rows", "it is read as if it were absent")
                continue
            if not join_keys and not table.find_columns(FILE_COLUMN):
                table = replace(table.with_key(FILE_COLUMN, file_key), key=table.key or FILE_COLUMN)
            key_name = key or table.key or FILE_COLUMN
            key_columns = table.find_columns(key_name)
            if is_joined_by_name or not key_columns or set(key_columns[0].to_strings()) in _PLACEHOLDER_KEYS:
                table = table.with_key(key_name, file_key)
            yield table.with_directory(file.parent)


def _warn_of_other_extension(pattern: Path, context: ReadContext) -> None:
    """Warn if `pattern` leaves out files whose extension is another name for the same format."""
    synonym = _EXTENSION_SYNONYMS.get(pattern.suffix.lower())
    skipped_files = match_files(pattern.with_suffix(synonym)) if synonym else []
    if skipped_files:
        message = f"{pattern.name} leaves out {len(skipped_files):,} files such as {skipped_files[0].name}"
        context.warn(message, f'to read them too, end the pattern with "{pattern.stem}{pattern.suffix[:3]}*"')


def _rename_key(table: RawTable, key: str | None) -> RawTable:
    """Give the key column that the format of `table` defines the name `key`, unless a column has that name."""
    if not (key and table.key) or table.find_columns(key):
        return table
    columns = [replace(column, name=key) if column.name == table.key else column for column in table.columns]
    return replace(table, columns=columns, key=key)
