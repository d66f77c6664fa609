"""Applies a spec's `prefix` and `column` statements to its table, in training and again at prediction."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from taskgraph.diagnostics import SpecError, make_error
from taskgraph.graph.options.column_options import Extract, FillDown, Labels
from taskgraph.graph.plan import DataSpec, DerivedColumn
from taskgraph.tables.column_names import PatternSet
from taskgraph.tables.columns import TEXT_TYPE, Column
from taskgraph.tables.decimal_marks import resolve_decimal_marks
from taskgraph.tables.derived_columns import derive_columns
from taskgraph.tables.filling import DownFiller
from taskgraph.tables.raw_table import RawTable, ReadContext, ReadLog
from taskgraph.tables.size_limits import check_column_count
from taskgraph.tables.table import Table


class Reshaper:
    """Derives each column as soon as the table has its sources, so it may be a join's key or depend on a join.

    Rows to predict may lack a source, or hold invalid cells, as long as no model reads the result.
    """

    def __init__(
        self,
        data: DataSpec,
        text_columns: Collection[str],
        log: ReadLog,
        is_prediction: bool,
        filler: DownFiller | None = None,
    ) -> None:
        """Prepare the statements of `data`. Pass the same `filler` for all the parts of one file."""
        self._data = data
        self._log = log
        self._is_prediction = is_prediction
        self._filler = filler
        key_names = [*(join.options.on for join in data.joins), *filter(None, [data.options.id])]
        source_names = [name for definition in data.columns for name in definition.function.sources]
        self.text_columns = PatternSet([*text_columns, *key_names, *source_names])
        self._key_columns = PatternSet(key_names)
        self._pending = list(data.columns)
        self._derived_before_pooling: set[str] = set()
        if data.columns:  # Variants share what they train if their tables have the same digest.
            log.hash.update(repr([(definition.name, str(definition.function)) for definition in data.columns]).encode())

    def make_read_context(self) -> ReadContext:
        """Return the context in which the files of the `data` statement are read."""
        data = self._data
        prefix = data.options.prefix
        list_columns = PatternSet(
            definition.function.column for definition in data.columns if isinstance(definition.function, Labels)
        )

        def make_matcher(patterns: PatternSet) -> Callable[[str], bool]:
            return (lambda name: name in patterns or prefix + name in patterns) if prefix else patterns.__contains__

        return ReadContext(
            data.options,
            data.span,
            self._log,
            make_matcher(self.text_columns),
            keeps_blank_rows=self._is_prediction and not data.options.pool,
            is_read_as_list=make_matcher(list_columns),
        )

    def reshape_file(self, table: RawTable) -> RawTable:
        """Apply `prefix` to the `table` of one file and, if it is to be pooled, derive the columns that can be.

        A key can thus be extracted from a column, and words can be recoded as numbers, before pooling.
        """
        if prefix := self._data.options.prefix:
            columns = [
                column
                if column.is_metadata or column.name in self._key_columns or column.name.startswith(prefix)
                else column.with_affixes(prefix)
                for column in table.columns
            ]
            table = replace(table, columns=columns)
        if self._data.options.pool:
            # Which labels there are is known only from all the files.
            table, remaining = self._derive_ready_columns(table, self._pending, postpone_labels=True)
            self._derived_before_pooling |= {
                definition.name for definition in self._pending if definition not in remaining
            }
        return table

    def derive_available_columns(self, table: RawTable) -> RawTable:
        """Return `table` with each pending column whose sources it has."""
        pending = [definition for definition in self._pending if definition.name not in self._derived_before_pooling]
        table, self._pending = self._derive_ready_columns(table, pending)
        return table

    def finish(self, table: RawTable) -> RawTable:
        """Return `table` with all pending columns. In training, a missing source is an error.

        Rows to predict may have a derived column itself in place of its source. Others can then be derived from it.
        """
        for definition in self._pending:
            if not self._is_prediction or all(map(table.find_columns, definition.function.sources)):
                table = self._add_derived_columns(table, definition)
        return table

    def _derive_ready_columns(
        self, table: RawTable, definitions: Sequence[DerivedColumn], postpone_labels: bool = False
    ) -> tuple[RawTable, list[DerivedColumn]]:
        """Return `table` with those of `definitions` whose sources are final, and the remaining definitions."""
        remaining: list[DerivedColumn] = []
        for definition in definitions:
            is_postponed = postpone_labels and isinstance(definition.function, Labels)
            has_sources = all(
                table.find_columns(name) and not any(earlier.can_produce(name) for earlier in remaining)
                for name in definition.function.sources
            )
            if has_sources and not is_postponed:
                table = self._add_derived_columns(table, definition)
            else:
                remaining.append(definition)
        return table, remaining

    def _add_derived_columns(self, table: RawTable, definition: DerivedColumn) -> RawTable:
        """Return `table` with the columns of `definition`, which replace any of the same name.

        The sources become metadata, which wildcards skip, since they may leak a label that is derived from them.
        """
        sources = [table.get_column(name, definition.span) for name in definition.function.sources]
        new_columns = self._compute_columns(table, definition, sources)
        if isinstance(definition.function, Extract):  # It may extract a number from text.
            new_columns = resolve_decimal_marks(new_columns, table.name, self.make_read_context())
        if isinstance(definition.function, Labels):
            existing_names = [column.name for column in new_columns if table.find_columns(column.name)]
            if existing_names and not self._is_prediction:
                message = f'{table.name} has a column "{existing_names[0]}" already'
                raise make_error(message, definition.span, f"rename `{definition.name}`")
            new_columns = [column for column in new_columns if not table.find_columns(column.name)]
        check_column_count(len(table.columns) + len(new_columns), table.name, definition.span)
        replaced_columns = {old for new in new_columns for old in table.find_columns_without_aliases(new.name)}
        kept_columns = [
            replace(column, is_metadata=True) if column in sources else column
            for column in table.columns
            if column not in replaced_columns
        ]
        return replace(table, columns=[*kept_columns, *new_columns])

    def _compute_columns(self, table: RawTable, definition: DerivedColumn, sources: Sequence[Column]) -> list[Column]:
        """Compute `definition` from `sources`. At prediction, an error is deferred until a model reads the result."""
        try:
            if isinstance(definition.function, FillDown):
                return [(self._filler or DownFiller()).fill_column(definition.name, sources[0], table)]
            return derive_columns(definition, sources, ReadLog() if self._is_prediction else self._log)
        except SpecError as error:
            if not self._is_prediction:
                raise
            blanks = pa.nulls(len(table), TEXT_TYPE)
            return [Column(definition.name, blanks, table.locations, deferred_error=error.diagnostics[0])]


def find_required_columns(definitions: Sequence[DerivedColumn], names: Iterable[str]) -> list[DerivedColumn]:
    """Return, in order, the `definitions` that produce the columns `names` or, transitively, their sources."""
    required_names = set(names)
    required_definitions = []
    for definition in reversed(definitions):
        if any(map(definition.can_produce, required_names)):
            required_definitions.append(definition)
            required_names.update(definition.function.sources)
    return required_definitions[::-1]


def with_known_labels(definitions: Sequence[DerivedColumn], names: Iterable[str]) -> tuple[DerivedColumn, ...]:
    """Return `definitions` with each `labels` fixed to those of its columns that are in `names` or are sources.

    It then makes the same columns as in training, whichever labels the new rows hold.
    """
    required_names = [*names, *(name for definition in definitions for name in definition.function.sources)]
    fixed_definitions = []
    for definition in definitions:
        if not isinstance(definition.function, Labels):
            fixed_definitions.append(definition)
            continue
        labels = tuple(name[len(definition.name) + 1 :] for name in required_names if definition.can_produce(name))
        if labels:
            function = definition.function.model_copy(update={"values": labels})
            fixed_definitions.append(replace(definition, function=function))
    return tuple(fixed_definitions)


def resolve_source_names(names: Collection[str], definitions: Sequence[DerivedColumn], table: Table) -> list[str]:
    """Return `names`, with each derived column that `table` lacks replaced by its sources in `definitions`."""
    resolved_names = list(names)
    for definition in reversed(definitions):
        missing_names = {name for name in resolved_names if definition.can_produce(name) and name not in table}
        if missing_names:
            resolved_names = [name for name in resolved_names if name not in missing_names]
            resolved_names += definition.function.sources
    return list(dict.fromkeys(resolved_names))
