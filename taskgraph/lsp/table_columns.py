"""Reads the column names of a spec's table, for completion."""

from functools import lru_cache
from pathlib import Path

from taskgraph.diagnostics import Source, SpecError
from taskgraph.graph.spec import build_spec
from taskgraph.lsp.outline import Outline

MAX_TABLE_BYTES = 100_000_000  # reading a larger table would block the editor
_TABLE_STATEMENT_KINDS = ("data", "join", "column")


def read_column_names(outline: Outline, directory: Path) -> tuple[str, ...]:
    """Return the columns of the base's table, with joined and derived ones. Paths are relative to `directory`.

    If the statements that define the table are incomplete, return the columns of the `data` file alone.
    """
    table_tokens = []
    quoted_files = []  # each with the kind of its statement
    for token, context in zip(outline.tokens, outline.contexts, strict=False):
        kind = token if context.role == "kind" else context.kind
        if not context.variant and kind in _TABLE_STATEMENT_KINDS:
            table_tokens.append(token)
            if token.type == "TEXT" and context.role == "subject":
                quoted_files.append((token, kind))
    try:
        file_stats = [(directory / quoted_file[1:-1]).stat() for quoted_file, _ in quoted_files]
    except OSError, ValueError:
        return ()
    if sum(stat.st_size for stat in file_stats) > MAX_TABLE_BYTES:
        return ()
    file_versions = tuple((stat.st_mtime_ns, stat.st_size) for stat in file_stats)
    data_statement = "".join(f"data {quoted_file}" for quoted_file, kind in quoted_files if kind == "data")
    column_names = _load_column_names(" ".join(table_tokens), directory, file_versions)
    return column_names or _load_column_names(data_statement, directory, file_versions)


@lru_cache(maxsize=16)
def _load_column_names(statements: str, directory: Path, _file_versions: object) -> tuple[str, ...]:
    """Load the table that `statements` define, and return its columns. `_file_versions` only keys the cache."""
    from taskgraph.tables.loader import load_table

    try:
        spec = build_spec(Source("", f'{statements}\ninput all = "*"\ntask any <- all'), directory)
        return tuple(load_table(spec.base.data, ()).columns)
    except SpecError:
        return ()
