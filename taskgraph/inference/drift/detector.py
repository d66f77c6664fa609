"""Run the drift check that suits each block, and report the totals."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from taskgraph.diagnostics import Diagnostic, DiagnosticCollector, format_list
from taskgraph.features.blocks import Block, TermBlock
from taskgraph.features.profiles import BlockProfile
from taskgraph.graph.options.source_options import Lexicon, Vectors, Word
from taskgraph.inference.drift.blank_drift import count_blanks, count_rows_before_padding
from taskgraph.inference.drift.category_drift import count_unknown_categories
from taskgraph.inference.drift.drift_counts import CountsByColumn, DriftCounts, DriftKind
from taskgraph.inference.drift.number_drift import count_drifted_numbers
from taskgraph.inference.drift.text_drift import (
    FittedTermBlock,
    count_texts_without_terms,
    count_texts_without_vectors,
    count_unmatched_texts,
)
from taskgraph.inference.ensemble import Ensemble
from taskgraph.tables.column_names import PatternSet
from taskgraph.tables.table import Table

MAX_ERROR_COUNT = 5  # columns that are named


class DriftDetector:
    """Checks new rows against the training data of `ensemble`. The `accepted_columns` cause only warnings.

    It counts over all the parts of a table, since a sorted table may begin with its only unusual rows.
    """

    def __init__(self, ensemble: Ensemble, accepted_columns: Collection[str]) -> None:
        options = ensemble.plan.data.options
        self._ensemble = ensemble
        self._accepted_columns = PatternSet(accepted_columns)
        self._key_columns = PatternSet(filter(None, [options.group, options.split_column, *options.order]))
        self._totals: CountsByColumn = {}

    def add(self, table: Table, blocks: Mapping[str, Sequence[Block]]) -> None:
        """Count the cells of `table`, which is one part of the new rows and has been read into `blocks`."""
        ensemble = self._ensemble
        by_column: CountsByColumn = {}  # a column that several inputs read counts once
        term_blocks: dict[str, list[FittedTermBlock]] = {}
        row_count = count_rows_before_padding(table)
        for key, layouts in ensemble.layouts.items():
            profiles: Sequence[BlockProfile | None] = ensemble.profiles.get(key) or [None] * len(layouts)
            for index, (layout, block, profile) in enumerate(zip(layouts, blocks[key], profiles, strict=True)):
                state_key = f"{key}|{index}"
                states = [member.features[state_key] for member in ensemble.members if state_key in member.features]
                column = layout.columns[0]
                if profile:
                    by_column = count_blanks(table, layout, block, profile, row_count) | by_column
                if isinstance(layout.source, Word | Lexicon):
                    kind = DriftKind.WORD if isinstance(layout.source, Word) else DriftKind.LEXICON
                    # The first block of `word` has the whole words. An encoder's block has no vocabulary.
                    if profile and profile.unmatched and (kind, column) not in by_column:
                        by_column[kind, column] = count_unmatched_texts(table, layout, block, profile)
                elif isinstance(block, TermBlock):
                    term_blocks.setdefault(column, []).append(FittedTermBlock(block, states, profile))
                elif isinstance(layout.source, Vectors):
                    by_column[DriftKind.VECTORS, column] = count_texts_without_vectors(table, column, block, profile)
                elif layout.is_numeric:
                    by_column |= count_drifted_numbers(table, layout, block.values, states, profile, self._key_columns)
                elif layout.source is None:
                    by_column |= count_unknown_categories(table, layout, states, profile, self._key_columns)
        for column, fitted_blocks in term_blocks.items():
            by_column[DriftKind.TEXT, column] = count_texts_without_terms(table, column, fitted_blocks)
        for kind_and_column, counts in by_column.items():
            empty_counts = DriftCounts(is_only_tail=True, training_frequency=counts.training_frequency)
            self._totals.setdefault(kind_and_column, empty_counts).add(counts)

    def check(self) -> list[Diagnostic]:
        """Raise for the columns that stop the prediction, or else return a warning for each kind of drift."""
        diagnostics = DiagnosticCollector()
        totals = sorted(self._totals.items(), key=lambda item: -item[1].drifted_count)
        messages: dict[str, str] = {}
        for (kind, column), counts in totals:
            message = counts.describe_error(kind, column)
            if message and column not in self._accepted_columns:
                messages.setdefault(column, message)
        for column, message in islice(messages.items(), MAX_ERROR_COUNT):
            option = f'add --accept "{column}" (in Python, accept="{column}")'
            hint = f"write the column as it was in training; if it is right as it is, {option}"
            if len(messages) > MAX_ERROR_COUNT:
                hint += f"; {len(messages):,} columns are affected, and --accept takes a wildcard"
            diagnostics.add_error(message, None, hint)
        diagnostics.raise_errors()

        for kind in DriftKind:
            drifted = [(column, counts) for (other, column), counts in totals if other == kind and counts.needs_warning]
            if drifted:
                summaries = (
                    f'{counts.drifted_count:,} of {counts.filled_count:,} in "{name}"' for name, counts in drifted
                )
                column, counts = drifted[0]
                hint = f'these rows are predicted, but less reliably; check "{column}" for cells {counts.example}'
                diagnostics.add_warning(f"some cells hold {kind}: {format_list(summaries)}", None, hint)
        return list(diagnostics.warnings)
