"""Reads a table's units, and checks them against the spec's use of them."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import pyarrow.compute as pc

from taskgraph.data.detection.row_order import check_row_order
from taskgraph.data.key_codes import encode_keys
from taskgraph.data.units import Units, merge_codes
from taskgraph.diagnostics import DiagnosticCollector, Span, make_error
from taskgraph.graph.levels import (
    collect_levels,
    find_lookaheads,
    get_context_level,
    get_level,
    is_causal,
    is_pointer,
    report_lookahead,
)
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.options.level_options import ROW_LEVEL, Level, format_level
from taskgraph.graph.plan import Input, Layer, Plan, Task, has_trees
from taskgraph.tables.categories import count_distinct, find_similar_names
from taskgraph.tables.column_names import PatternSet, fold_widths, normalize_column_name
from taskgraph.tables.table import Table

MAX_POINTER_ROWS = 2000  # in one sequence, since every row is compared with every other
_GROUP_LEVEL = ("",)  # stands for the spec's `group` where it is treated as a level


def collect_level_spans(plans: Iterable[Plan]) -> dict[Level, Span | None]:
    """Return each level that `plans` use, with the span of an option that names it."""
    return {
        level: node.options.get_span("per" if level == get_level(node) else "context")
        for plan in plans
        for level, node in collect_levels(plan).items()
    }


class UnitReader:
    """Reads the `units` of `levels` among the `rows` in use. Any other row is a unit by itself.

    At prediction, `is_excluded` marks the rows that `where` leaves out. They share units only with each other.
    """

    def __init__(
        self,
        table: Table,
        options: DataOptions,
        rows: np.ndarray,
        levels: dict[Level, Span | None],
        is_excluded: np.ndarray | None = None,
    ) -> None:
        self.table = table
        self.options = options
        self.rows = rows
        self.spans = levels
        self.is_excluded = np.zeros(len(table), bool) if is_excluded is None else is_excluded
        if options.where and not table.log.is_prediction:
            column = options.where.column
            names = table.read_categories(table.resolve_name(column, options.get_span("where"))).names
            similar_names = list(chain(*find_similar_names(names)))
            table.log.conventions.lookalike_levels[normalize_column_name(column)] = similar_names
        self._order_values = [self._read_order_column(column) for column in options.order]
        rank = np.argsort(np.lexsort([np.arange(len(table)), *self._order_values[::-1]]))
        self.units = Units({level: self._read_unit_codes(level, span) for level, span in levels.items()}, rank)

    @classmethod
    def from_units(cls, table: Table, units: Units) -> UnitReader:
        """Build a reader around `units` that were already read from `table`."""
        reader = cls(table, DataOptions(), np.arange(len(table)), {})
        reader.units = units
        return reader

    def describe_unit(self, level: Level, row: int) -> str:
        """Return the name of the unit of `level` that holds `row`, for a message."""
        columns = [self.table.get_column(name) for name in level]
        keys = [f'{column.name} "{column.to_strings()[row]}"' for column in columns]
        return " and ".join(keys) or self.table.describe_row(row)

    def read_keys(self, level: Level) -> np.ndarray:
        """Return a code for each row's combination of keys in the columns of `level`, or -1 if one is blank."""
        keys = np.zeros(len(self.table), np.int64)
        is_blank = np.zeros(len(self.table), bool)
        for column in level:
            codes = self._read_key_column(column, self.spans.get(level))
            is_blank |= codes < 0
            keys = np.unique(keys * (codes.max(initial=0) + 2) + codes, return_inverse=True)[1]
        return np.where(is_blank, -1, keys)

    def check(self, plan: Plan, training: bool = True) -> None:
        """Raise a `SpecError` if the units do not suit the nodes of `plan`. Some checks apply only in `training`."""
        diagnostics = DiagnosticCollector()
        for node in plan.nodes.values():
            if not isinstance(node, Input):
                with diagnostics.catch_errors():
                    self._check_node(node, plan, training)
        diagnostics.raise_errors()
        for causal_node, upstream_node, level in find_lookaheads(plan):
            if not self.units.is_nested(level, get_level(causal_node)):
                report_lookahead(causal_node, upstream_node, level, diagnostics)
                diagnostics.raise_errors()

    def require_nesting(self, inner: Level, outer: Level, span: Span | None) -> None:
        """Raise a `SpecError` at `span` unless each unit of `inner` lies within one unit of `outer`."""
        crossing_rows = self.units.find_inconsistent_rows(inner, self.units.get_codes(outer))
        if not len(crossing_rows):
            return
        row = crossing_rows[0]
        first_outer = self.describe_unit(outer, self.units.get_first_rows(inner)[row])
        message = (
            f"{format_level(inner)} and {format_level(outer)} do not nest: "
            f"{self.describe_unit(inner, row)} has rows in {first_outer} and in {self.describe_unit(outer, row)}"
        )
        columns = ", ".join(f'"{column}"' for column in dict.fromkeys((*outer, *inner)))
        hint = f"if its numbers start again in each {format_level(outer)}, name the unit by both: {columns}"
        raise make_error(message, span, hint)

    def align_groups_to_units(self, groups: np.ndarray) -> np.ndarray:
        """Return `groups`, merged so that they divide no unit."""
        if self.options.group:
            self._check_group_nesting(groups)
        return merge_codes([groups, *self.units.codes.values()])

    def require_single_split(self, parts: np.ndarray) -> None:
        """Raise a `SpecError` if a unit is in two of `parts`, which the table assigns to the rows in use."""
        sides = np.zeros(len(self.table), np.int64)
        sides[self.rows] = parts
        for level in self.units.codes:
            crossing_rows = self.units.find_inconsistent_rows(level, sides)
            if len(crossing_rows):
                row = crossing_rows[0]
                first_row = self.units.get_first_rows(level)[row]
                locations = f"{self.table.describe_row(first_row)} and {self.table.describe_row(row)}"
                message = f"{self.describe_unit(level, row)} is on two sides of the split (see {locations})"
                hint = "keep each unit's rows together, give different units different keys, or let folds(5) split them"
                raise make_error(message, self.options.get_span("split"), hint)

    def _check_group_nesting(self, groups: np.ndarray) -> None:
        """Raise a `SpecError` unless, at each level, the units lie within the spec's `groups` or the reverse."""
        group_units = Units({_GROUP_LEVEL: np.unique(groups, return_inverse=True)[1]}, self.units.rank)
        for level, codes in self.units.codes.items():
            crossing_rows = np.intersect1d(self.units.find_inconsistent_rows(level, groups), self.rows)
            if not len(crossing_rows):
                continue
            if len(np.intersect1d(group_units.find_inconsistent_rows(_GROUP_LEVEL, codes), self.rows)):
                group = self.options.group
                message = f'{self.describe_unit(level, crossing_rows[0])} has rows in several groups of "{group}"'
                columns = format_level(level).replace(" +", ",")
                hint = f'if its numbers start again in each group, name the unit by both: "{group}", {columns}'
                raise make_error(message, self.spans[level], hint)

    def _check_node(self, node: Layer | Task, plan: Plan, training: bool) -> None:
        level = get_level(node)
        context = get_context_level(node)
        context_span = node.options.get_span("context")
        self._check_feeds(node, plan, training)
        if context:
            self.require_nesting(level, context, context_span)
            self._check_order_ties(level, context)
        if is_causal(node):
            self._check_file_order(level, context, plan, context_span if training else None)
            if level:
                self._check_no_interleaving(node)
        if is_pointer(node):
            positions = self.units.get_positions(level, context)
            if positions.max() > MAX_POINTER_ROWS:
                unit = self.describe_unit(context, int(positions.argmax()))
                message = f"{unit} has {positions.max():,} rows to pick from; the limit is {MAX_POINTER_ROWS:,}"
                raise make_error(message, context_span, "cut it into smaller units")

    def _check_feeds(self, node: Layer | Task, plan: Plan, training: bool) -> None:
        """Raise a `SpecError` unless each feed of `node` can be pooled or broadcast to its level."""
        level = get_level(node)
        for feed in node.feeds:
            source = plan.nodes[feed.node]
            source_level = get_level(source)
            if source_level == level:
                continue
            if not self.units.is_nested(source_level, level):
                inner, outer = sorted((source_level, level), key=lambda key: -self.units.get_codes(key).max())
                self.require_nesting(inner, outer, feed.span)
                continue
            if training and has_trees(node) and not isinstance(source, Input):
                message = f"the trees of `{node.name}` can pool inputs, and not `{feed.node}`"
                raise make_error(message, feed.span, f"feed `{node.name}` the inputs themselves, or write net = auto")
            if "last" in node.options.pooling:
                self._check_order_ties(source_level, level)
                self._check_file_order(
                    source_level, level, plan, node.options.get_span("pooling") if training else None
                )

    def _get_ordered_starts(self, level: Level, context: Level) -> np.ndarray:
        """Return the first row of each unit of `level`, in order within each unit of `context`."""
        return self.units.get_unit_starts(level)[self.units.get_sequences(level, context)[0]]

    def _check_order_ties(self, level: Level, context: Level) -> None:
        """Raise a `SpecError` if two units of `level` in one of `context` tie in `order`, so the file would decide."""
        if not self._order_values:
            return
        rows = self._get_ordered_starts(level, context)
        keys = np.stack([self.units.get_codes(context), *self._order_values])[:, rows]
        is_tied = (np.diff(keys) == 0).all(0)
        if not self.is_excluded.all():  # training never saw the ties among the rows that it left out
            is_tied &= ~self.is_excluded[rows[1:]]
        if is_tied.any():
            index = is_tied.argmax()
            locations = " and ".join(self.table.describe_row(row) for row in rows[index : index + 2])
            message = f"two rows of {self.describe_unit(context, rows[index])} have the same `order`: {locations}"
            hint = f'add a column that breaks the tie: order = "{self.options.order[0]}", "other"'
            raise make_error(message, self.options.get_span("order"), hint)

    def _check_file_order(self, level: Level, context: Level, plan: Plan, span: Span | None) -> None:
        """Raise if `plan` has no `order`, and the table's times contradict the file within a unit of `context`."""
        if "order" not in plan.data.options.model_fields_set:
            rows = self._get_ordered_starts(level, context)
            labels = PatternSet(task.label for task in plan.tasks.values())
            excluded = [name for name in self.table.columns if name in labels]
            check_row_order(self.table, rows, self.units.get_codes(context)[rows], excluded, span)

    def _check_no_interleaving(self, node: Layer | Task) -> None:
        """Raise a `SpecError` if a unit of the causal `node` resumes after the next one begins.

        The next unit would then read later rows.
        """
        level = get_level(node)
        rows = self.units.get_sequences(ROW_LEVEL, get_context_level(node))[0]
        run_starts = rows[np.diff(self.units.get_codes(level)[rows], prepend=-1) != 0]
        resuming_rows = run_starts[self.units.get_first_rows(level)[run_starts] != run_starts]
        if len(resuming_rows):
            row = resuming_rows[0]
            location = self.table.describe_row(row)
            message = f"{self.describe_unit(level, row)} goes on at {location}, after another has begun"
            hint = "under `past`, each must end before the next: list all the columns of the `order`, outermost first"
            raise make_error(message, node.options.get_span("context"), hint)

    def _read_order_column(self, column: str) -> np.ndarray:
        span = self.options.get_span("order")
        times = self.table.read_times(self.table.resolve_name(column, span), span)
        self.table.check_no_missing(column, self.rows[~np.isfinite(times[self.rows])], span)
        return times

    def _read_unit_codes(self, level: Level, span: Span | None) -> np.ndarray:
        """Return each row's unit at `level`. Raise a `SpecError` at `span` if a row in use has a blank key."""
        keys = self.read_keys(level)
        if (keys[self.rows] < 0).any():
            for column in level:
                blank_rows = self.rows[self._read_key_column(column, span)[self.rows] < 0]
                self.table.check_no_missing(self.table.resolve_name(column, span), blank_rows, span)
        codes = -1 - np.arange(len(self.table))
        codes[self.rows] = (2 * keys + self.is_excluded)[self.rows]
        return np.unique(codes, return_inverse=True)[1]

    def _read_key_column(self, name: str, span: Span | None) -> np.ndarray:
        """Return a code for each row's key in the column `name`, or -1 for a blank.

        Training ignores letter case. Prediction does so only if that joined rows in training, since a new key that
        differs in case may be another unit's.
        """
        column = self.table.get_column(name, span)
        log = self.table.log
        codes = encode_keys(column)
        distinct_texts, text_codes = column.distinct
        normalized = pc.utf8_normalize(fold_widths(distinct_texts), "NFC")
        exact_codes = normalized.dictionary_encode().indices.to_numpy().astype(np.int64)[text_codes]
        if log.training_conventions and not log.training_conventions.ignores_key_case.get(normalize_column_name(name)):
            return np.where(codes < 0, -1, exact_codes)
        if count_distinct(exact_codes[self.rows]) > count_distinct(codes[self.rows] + 1):
            log.conventions.ignores_key_case[normalize_column_name(name)] = True
        return codes
