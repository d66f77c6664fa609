"""A file's columns as they were read, and the context and log that every reader is given."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from taskgraph.diagnostics import Diagnostic, Span, make_error, suggest_name
from taskgraph.graph.options.read_options import ReadOptions
from taskgraph.runtime.memmap import memmap_array
from taskgraph.tables.column_names import (
    fold_width,
    fold_widths,
    normalize_column_name,
    normalize_whitespace,
    strip_code,
)
from taskgraph.tables.columns import TEXT_TYPE, ArrowArray, Column, RowLocations, cast_to_floats, cast_to_text
from taskgraph.tables.conventions import ReadConventions
from taskgraph.tables.number_parsing import parse_numbers

KEY_MATCHING_HINT = "keys match as they are spelled, with their zeros and letter case"
MAX_WARNINGS_PER_HINT = 5  # The files of one directory tend to cause the same warning.
HASH_BLOCK_BYTES = 1 << 23  # large, since each block waits for the GIL while torch is being imported


class ReadLog:
    """Collects the warnings of reading, a hash of all the bytes read, and the conventions that were inferred.

    At prediction, `training_conventions` are those that the run saved. Formats 1 to 4 have none.
    """

    def __init__(self, is_prediction: bool = False, training_conventions: ReadConventions | None = None) -> None:
        self.is_prediction = is_prediction
        self.training_conventions = training_conventions
        self.conventions = ReadConventions()
        self.other_mark_votes: Counter[str] = Counter()  # by file name, summed over its parts
        self.warnings: list[Diagnostic] = []
        self.hash = xxhash.xxh3_128()
        self._hint_counts: Counter[str] = Counter()
        self._hashed_paths: set[Path] = set()

    def warn(self, message: str, span: Span | None, hint: str) -> None:
        """Record a warning, unless it is a duplicate or `MAX_WARNINGS_PER_HINT` others have its `hint`."""
        warning = Diagnostic(message, span, hint, "warning")
        if warning not in self.warnings:
            self._hint_counts[hint] += 1
            if self._hint_counts[hint] <= MAX_WARNINGS_PER_HINT:
                self.warnings.append(warning)

    def add_file(self, path: Path) -> None:
        """Add the content of the file `path` to `hash`, once."""
        if path not in self._hashed_paths:
            self._hashed_paths.add(path)
            with path.open("rb") as file:
                while block := file.read(HASH_BLOCK_BYTES):
                    self.hash.update(block)


@dataclass(frozen=True)
class ReadContext:
    """How a statement's files are to be read, and where to report what is wrong with them."""

    options: ReadOptions
    span: Span | None
    log: ReadLog
    is_read_as_text: Callable[[str], bool]  # by column name: whether its cells keep their spelling
    is_last_part: bool = field(default=True, kw_only=True)  # A part from the middle of a file has no footer.
    keeps_blank_rows: bool = field(default=False, kw_only=True)  # At prediction, a row of blanks is a row.
    # By column name: whether its lists hold labels, and so are not joined into a text.
    is_read_as_list: Callable[[str], bool] = field(default=lambda _: False, kw_only=True)
    allows_lazy_loading: bool = False  # whether all rows will stay as they are, so that floats can stay on disk
    base_directory: Path | None = field(default=None, kw_only=True)  # set if file names alone would be ambiguous

    def format_path(self, path: Path) -> str:
        """Return the name of the file `path` for messages."""
        return path.absolute().relative_to(self.base_directory).as_posix() if self.base_directory else path.name

    def distinguish_files(self, paths: Collection[Path]) -> Self:
        """Return a context that names files with their directories, if two of `paths` have the same name."""
        absolute_paths = {path.absolute() for path in paths}
        if self.base_directory or len({path.name for path in absolute_paths}) == len(absolute_paths):
            return self
        parents = set.intersection(*(set(path.parents) for path in absolute_paths))
        literal_parents = [parent for parent in parents if "*" not in str(parent)]
        return replace(self, base_directory=max(literal_parents, key=lambda parent: len(parent.parts), default=None))

    def warn(self, message: str, hint: str) -> None:
        """Record a warning at the statement's `span`."""
        self.log.warn(message, self.span, hint)

    def with_text_columns(self, names: Collection[str]) -> Self:
        """Return a context that also reads the columns `names` as text."""
        return replace(
            self, is_read_as_text=lambda name: normalize_whitespace(name) in names or self.is_read_as_text(name)
        )


@dataclass(frozen=True, eq=False)
class RawTable:
    """Columns whose types have not been inferred yet, and the file and line of each row."""

    name: str  # for messages
    columns: list[Column]
    locations: RowLocations
    key: str | None = None  # the column that names recordings, where the format has one
    _columns_by_name: dict[str, list[Column]] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.locations)

    def find_columns(self, name: str) -> list[Column]:
        """Return the columns whose name, or else alias, matches `name` in any letter case.

        There is at most one, unless several differ from `name`, and from each other, only in letter case.
        """
        if not self._columns_by_name:
            for column in self.columns:
                self._columns_by_name.setdefault(normalize_column_name(column.name), []).append(column)
            for column in self.columns:
                for alias in column.aliases:
                    self._columns_by_name.setdefault(normalize_column_name(alias), [column])
        matches = self._columns_by_name.get(normalize_column_name(name), [])
        return [column for column in matches if column.name == normalize_whitespace(name)] or matches

    def find_columns_without_aliases(self, name: str) -> list[Column]:
        """Return those of `find_columns(name)` that match by their own name."""
        matches = self.find_columns(name)
        return [column for column in matches if normalize_column_name(column.name) == normalize_column_name(name)]

    def get_column(self, name: str, span: Span | None) -> Column:
        """Return the column that matches `name`. Raise at `span` if there is none or more than one."""
        matches = self.find_columns(name)
        if not matches:
            hint = suggest_name(name, (column.name for column in self.columns))
            raise make_error(f'{self.name} has no column "{name}"', span, hint)
        if len(matches) > 1:
            message = f'{self.name} has both "{matches[0].name}" and "{matches[1].name}"'
            raise make_error(message, span, "write the name in the letter case of the column that you mean")
        return matches[0]

    def take(self, rows: np.ndarray) -> Self:
        """Return a table of `rows`. The index -1 gives a row of blanks."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        indices = pa.array(rows, mask=rows < 0)
        new_locations = {locations: locations.take(rows) for locations in self._collect_locations()}
        columns = [
            replace(
                column,
                content=column.content if column.deferred_error else memmap_array(column.array.take(indices)),
                locations=new_locations[column.locations],
                unmasked_content=None if column.unmasked_content is None else column.unmasked_content.take(indices),
            )
            for column in self.columns
        ]
        return replace(self, columns=columns, locations=new_locations[self.locations])

    def with_directory(self, directory: Path) -> Self:
        """Return a table in whose cells paths are relative to `directory`."""
        new_locations = {locations: locations.with_directory(directory) for locations in self._collect_locations()}
        columns = [
            replace(column, locations=new_locations[column.locations]) if column.is_text else column
            for column in self.columns
        ]
        return replace(self, columns=columns, locations=new_locations[self.locations])

    def with_key(self, name: str, key: str) -> Self:
        """Return a table whose first column, `name`, holds `key` in every row. It replaces any of that name."""
        normalized_name = normalize_column_name(name)
        other_columns = [column for column in self.columns if normalize_column_name(column.name) != normalized_name]
        key_column = Column(name, pa.repeat(pa.scalar(key, TEXT_TYPE), len(self)), self.locations, is_metadata=True)
        return replace(self, columns=[key_column, *other_columns])

    def _collect_locations(self) -> set[RowLocations]:
        """Return the distinct location objects. Columns share them, except that each joined file has its own."""
        return {self.locations, *(column.locations for column in self.columns)}


def build_raw_table(
    table_name: str,
    column_names: Sequence[str],
    arrays: Sequence[ArrowArray],
    locations: RowLocations,
    context: ReadContext,
    decimal_mark: str | None,
) -> RawTable:
    """Return a table of `arrays`, with `column_names` made unique as pandas does.

    An exact copy of a column, and an empty column without a name, are left out.
    """
    columns: dict[str, Column] = {}
    duplicate_counts: Counter[str] = Counter()
    for index, (name, array) in enumerate(zip(map(normalize_whitespace, column_names), arrays, strict=True)):
        if not name and is_empty(array).all():
            continue
        name = name or f"Unnamed: {index}"
        if name in columns:
            if columns[name].array.equals(array):
                continue
            original_name = name
            while name in columns:
                duplicate_counts[original_name] += 1
                name = f"{original_name}.{duplicate_counts[original_name]}"
            message = f'{table_name} has another column "{original_name}", which is read as "{name}"'
            context.warn(message, "give each its own name")
        columns[name] = Column(name, array, locations, decimal_mark, is_metadata=name.startswith("Unnamed: "))
    return RawTable(table_name, list(columns.values()), locations)


def is_empty(cells: ArrowArray) -> np.ndarray:
    """Return a mask of the `cells` that are null, NaN or only whitespace."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return np.isnan(cast_to_floats(cells))
    return pc.equal(pc.utf8_trim_whitespace(cells), "").fill_null(True).to_numpy(zero_copy_only=False)


def find_empty_rows(table: RawTable, candidates: np.ndarray) -> np.ndarray:
    """Return a mask of the `candidates` that are blank in every readable column of `table`."""
    is_empty_row = candidates.copy()
    for column in table.columns:
        if not is_empty_row.any():
            break
        if not column.deferred_error:
            is_empty_row &= is_empty(column.array)
    return is_empty_row


def mask_missing_values(table: RawTable, context: ReadContext) -> RawTable:
    """Apply the option `missing` to `table`. Text and value labels match in any letter case, and numbers by value."""
    if not context.options.missing:
        return table
    tokens = [fold_width(token).strip().lower() for token in context.options.missing]
    token_array = pa.array(tokens)
    token_values = parse_numbers(token_array, ".").values
    columns = []
    for column in table.columns:
        if column.is_text:
            spellings, codes = column.distinct
            is_token = pc.is_in(pc.utf8_lower(fold_widths(spellings)), token_array).to_numpy(zero_copy_only=False)
            is_missing = (is_token | np.isin(column.parsed_numbers.values, token_values))[codes]
        else:
            floats = cast_to_floats(column.array)
            is_missing = np.isin(floats, token_values.astype(floats.dtype))
        missing_codes = [
            code
            for code, label in (column.value_labels or {}).items()
            if any(fold_width(name).lower() in tokens for name in (label, strip_code(label, code)))
        ]
        if missing_codes:
            spellings, codes = column.distinct
            is_missing |= np.isin(spellings.to_pylist(), missing_codes)[codes]
        if is_missing.any():
            content = memmap_array(pc.if_else(is_missing, None, column.array))
            unmasked_content = column.array if context.is_read_as_text(column.name) else None
            column = replace(column, content=content, unmasked_content=unmasked_content)
        columns.append(column)
    return replace(table, columns=columns)


def concatenate_tables(tables: Sequence[RawTable], name: str) -> RawTable:
    """Return the rows of all `tables` as the table `name`. A column that a table lacks is blank in its rows."""
    if len(tables) == 1:
        return replace(tables[0], name=name)
    locations = RowLocations.concatenate([table.locations for table in tables])
    parts_by_name: dict[str, dict[int, Column]] = {}  # by column name, then by table index
    first_spellings: dict[str, str] = {}  # by normalized name
    for index, table in enumerate(tables):
        for column in table.columns:
            column_name = column.name
            if column_name not in parts_by_name:
                first_spelling = first_spellings.setdefault(normalize_column_name(column_name), column_name)
                if index not in parts_by_name.get(first_spelling, ()):
                    column_name = first_spelling
            parts_by_name.setdefault(column_name, {})[index] = column
    row_counts = [len(table) for table in tables]
    columns = [_concatenate_columns(parts, row_counts, locations) for parts in parts_by_name.values()]
    return RawTable(name, columns, locations, tables[0].key)


def _concatenate_columns(parts: dict[int, Column], row_counts: Sequence[int], locations: RowLocations) -> Column:
    """Concatenate `parts`, which are keyed by the index of their table in `row_counts`, in their common type."""
    for part in parts.values():
        if part.deferred_error:
            return replace(part, locations=locations)
    arrays = {index: part.array for index, part in parts.items()}
    if all(part.is_counter and not part.is_text for part in parts.values()):
        offset = 0
        for index, array in arrays.items():
            arrays[index] = pc.add(array, offset)
            offset += pc.max(array).as_py() or 0

    text_marks = {part.decimal for part in parts.values() if part.is_text}
    decimal_mark = next(iter(text_marks)) if len(text_marks) == 1 else None
    if text_marks:
        common_type = TEXT_TYPE
        for index, part in parts.items():
            if not part.is_text:
                arrays[index] = pc.replace_substring(cast_to_text(part.array), ".", decimal_mark or ".")
    else:
        types = {array.type for array in arrays.values()}
        common_type = types.pop() if len(types) == 1 else pa.float64()
    chunks: list[pa.Array] = []
    for index, row_count in enumerate(row_counts):
        array = arrays[index].cast(common_type, safe=False) if index in arrays else pa.nulls(row_count, common_type)
        chunks += array.chunks if isinstance(array, pa.ChunkedArray) else [array]

    unmasked_content = None
    if any(part.unmasked_content is not None for part in parts.values()):
        unmasked_parts = {index: part.without_missing_mask() for index, part in parts.items()}
        unmasked_content = _concatenate_columns(unmasked_parts, row_counts, locations).array
    column = replace(
        next(iter(parts.values())),
        content=pa.chunked_array(chunks, common_type),
        locations=locations,
        decimal=decimal_mark,
        unmasked_content=unmasked_content,
    )
    return _merge_value_labels(parts.values(), column)


def _merge_value_labels(parts: Iterable[Column], column: Column) -> Column:
    """Return `column` with the value labels of all its `parts`, or with a deferred error if they disagree."""
    labels: dict[str, str] = {}
    for part in parts:
        for code, label in (part.value_labels or {}).items():
            earlier_label = labels.setdefault(code, label)
            plain_label = strip_code(label, code)
            if normalize_column_name(strip_code(earlier_label, code)) != normalize_column_name(plain_label):
                name = column.name
                message = f'{code} in "{name}" is labelled "{earlier_label}" in one file and "{label}" in another'
                hint = f'give the files the same labels; or, if a code means the same in all, set codes = "{name}"'
                return replace(column, deferred_error=Diagnostic(message, None, hint))
            if plain_label != label:
                labels[code] = label
    return replace(column, value_labels=labels) if labels else column
