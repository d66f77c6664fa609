"""Builds each variant's `Dataset` and labels from one table, and shares whatever the variants have in common."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from taskgraph.data.dataset import Dataset
from taskgraph.data.detection.grouping import Grouping
from taskgraph.data.group_selection import choose_groups, describe_grouping
from taskgraph.data.ids import find_repeated_ids, read_ids
from taskgraph.data.input_inventory import find_inputs
from taskgraph.data.label_checks import (
    check_averaged_classes,
    check_label_outliers,
    check_metrics,
    warn_multilabel_cells,
    warn_rare_classes,
)
from taskgraph.data.labels import Label, read_label
from taskgraph.data.replica import Replica, ReplicaId
from taskgraph.data.row_weights import read_weights
from taskgraph.data.splits import make_folds, make_time_blocks
from taskgraph.data.tag_codes import find_word_labels, read_word_label
from taskgraph.data.unit_labels import make_pointer_label, make_unit_label
from taskgraph.data.unit_reader import UnitReader, collect_level_spans
from taskgraph.diagnostics import DiagnosticCollector, Span, SpecError, make_error, suggest_name
from taskgraph.graph.encoder_inputs import DEFAULT_MEMBER_COUNT
from taskgraph.graph.levels import get_level, is_pointer
from taskgraph.graph.options.data_options import DataOptions, Forward
from taskgraph.graph.plan import Plan, Spec, Task, list_key_columns
from taskgraph.graph.registry import get_loss
from taskgraph.runtime.memmap import spill_array
from taskgraph.tables.table import Categorical, Table


class DatasetReader:
    """Reads `table` for `plans`, which are all the variants of `spec` that use it, whether or not they are run.

    Each intermediate result is cached under the options that it depends on.
    """

    def __init__(self, spec: Spec, table: Table, plans: list[Plan]) -> None:
        self.spec = spec
        self.table = table
        self.plans = plans
        self.datasets: dict[str, Dataset] = {}
        self._word_labels = find_word_labels(spec.plans.values())
        self._labels: dict[str, Label] = {}
        self._checked_labels: set[tuple[Label, Dataset]] = set()
        self._groupings: dict[str, Grouping] = {}
        self._unit_readers: dict[str, UnitReader | None] = {}

        table.is_used_row = np.zeros(len(table), bool)
        for plan in plans:
            with suppress(SpecError):
                table.is_used_row[self._select_rows(plan.data.options)] = True
        self.inputs = find_inputs(table, plans, spec.reserved_columns)
        for plan in plans:  # like a group that the spec names, one that is detected for any variant is no input
            with suppress(SpecError):
                key_columns = set(self._get_grouping(plan).columns) & self.inputs.columns.keys()
                self.inputs.excluded |= dict.fromkeys(sorted(key_columns), "a group")
        self.reserved = spec.reserved_columns | self.inputs.excluded.keys()  # the columns that no wildcard takes

    def read(self, plan: Plan) -> tuple[Dataset, dict[str, Label], dict[str, Categorical]]:
        """Return the dataset of `plan`, its labels by task, and the `by` columns that break down its scores."""
        options = plan.data.options
        rows = self._select_rows(options)
        if unit_reader := self._get_unit_reader(options, rows):
            unit_reader.check(plan)

        diagnostics = DiagnosticCollector()
        labels = {}
        for name, task in plan.tasks.items():
            with diagnostics.catch_errors():
                labels[name] = self._get_label(task, options, rows)
                check_averaged_classes(task, labels[name], plan.data)
                check_label_outliers(self.table, task, labels[name])
                warn_multilabel_cells(self.table, task, labels[name])
        subgroups = {}
        for column in options.by:
            with diagnostics.catch_errors():
                subgroups[column] = self.table.read_categories(self.table.resolve_name(column, options.get_span("by")))
        key = _make_dataset_key(plan)
        if key not in self.datasets:
            with diagnostics.catch_errors():
                self.datasets[key] = self._build_dataset(plan, rows)
        check_metrics(plan, labels, diagnostics)
        diagnostics.raise_errors()

        dataset = self.datasets[key]
        for name, label in labels.items():
            if (label, dataset) not in self._checked_labels:
                self._checked_labels.add((label, dataset))
                warn_rare_classes(self.table, plan.tasks[name], label, dataset.groups, dataset.folds)
        return self._add_required_labels(dataset, plan, rows), labels, subgroups

    def _build_dataset(self, plan: Plan, rows: np.ndarray) -> Dataset:
        table = self.table
        options = plan.data.options
        grouping = self._get_grouping(plan)
        ids = self._read_ids(options, rows)
        base_labels = self._get_base_labels(options, rows)
        required_labels = self._get_valid_labels(_list_candidate_tasks(self.spec.base), options, rows)
        unit_reader = self._get_unit_reader(options, rows)
        units = unit_reader.units if unit_reader else None
        unit_codes = units.merge_levels(units.codes) if units else None
        folds = make_folds(table, options, rows, grouping.groups, base_labels[0] if base_labels else None, unit_codes)
        mix_mask = None
        if options.mix:
            mix_mask = self._match_rows(options.mix.column, [options.mix.value], options.get_span("mix"))
        clusters = grouping.groups
        if isinstance(options.split, Forward) and not (options.group or units):
            clusters = spill_array(make_time_blocks(table, options.split, rows))
        return Dataset(
            name=table.name,
            options=options,
            ids=ids,
            groups=grouping.groups,
            clusters=clusters,
            folds=folds,
            stratification_labels=base_labels,
            required_labels=required_labels,
            mix_mask=mix_mask,
            notes=[*describe_grouping(grouping, rows), *self.inputs.describe_exclusions()],
            units=units,
            weights=read_weights(table, options, rows),
            conventions=table.log.conventions,
        )

    def _add_required_labels(self, dataset: Dataset, plan: Plan, rows: np.ndarray) -> Dataset:
        """Return `dataset`, or a copy with the same folds whose `required_labels` include those of `plan`'s variant.

        Validation rows and feature scales follow `required_labels`, so a variant must not add to those of another. A
        label of classes sets no scale, so it is added only if the splits lack it. Otherwise variants share training.
        """
        tasks = _list_candidate_tasks(self.spec.plans[plan.name])
        additions = [
            (label, fraction)
            for label, fraction in self._get_valid_labels(tasks, plan.data.options, rows)
            if (label, fraction) not in dataset.required_labels
            and not (label.classes and _is_on_both_sides(dataset, plan, label, fraction))
        ]
        if not additions:
            return dataset
        key = repr((_make_dataset_key(plan), additions))
        return self.datasets.setdefault(key, replace(dataset, required_labels=dataset.required_labels + additions))

    def _get_unit_reader(self, options: DataOptions, rows: np.ndarray) -> UnitReader | None:
        """Return a reader for the levels of all the variants that have these `rows`, so that they are split alike."""
        key = repr((options.where, options.order, options.group, options.split))
        if key not in self._unit_readers:
            levels = collect_level_spans(plan for plan in self.plans if plan.data.options.where == options.where)
            self._unit_readers[key] = UnitReader(self.table, options, rows, levels) if levels else None
        return self._unit_readers[key]

    def _get_grouping(self, plan: Plan) -> Grouping:
        options = plan.data.options
        key = repr((options.group, options.where, options.split, "split" in options.model_fields_set))
        if key not in self._groupings:
            rows = self._select_rows(options)
            labels = self._get_base_labels(options, rows)
            unit_reader = self._get_unit_reader(options, rows)
            self._groupings[key] = choose_groups(
                self.table, plan, rows, self.inputs, labels, self.spec.reserved_columns, unit_reader
            )
        return self._groupings[key]

    def _get_base_labels(self, options: DataOptions, rows: np.ndarray) -> list[Label]:
        """Return the distinct labels of the base variant, with the goal first."""
        base = self.spec.base
        tasks = [base.tasks[name] for name in (*base.goals, *base.tasks)]
        return list(dict.fromkeys(label for label, _ in self._get_valid_labels(tasks, options, rows)))

    def _get_valid_labels(
        self, tasks: Iterable[Task], options: DataOptions, rows: np.ndarray
    ) -> list[tuple[Label, float]]:
        """Return the distinct labels of `tasks` with their `labelled` fractions, without those that cannot be read.

        An error in a variant that is not being run must stop nothing.
        """
        labels = []
        for task in tasks:
            with suppress(SpecError):
                labels.append((self._get_label(task, options, rows), task.options.labelled))
        return list(dict.fromkeys(labels))

    def _get_label(self, task: Task, options: DataOptions, rows: np.ndarray) -> Label:
        loss = task.options.loss
        is_word_label = task.label in self._word_labels and not get_level(task)
        class_loss = loss if get_loss(loss).target_kind == "classes" else None
        class_key = task.options.classes, class_loss, task.options.balance == "none"
        word_key = (loss, bool(task.options.interval)) if is_word_label else None
        level_key = get_level(task), is_pointer(task) and task.options.context, options.order
        table_key = options.where, options.weights, list_key_columns(options)
        key = repr((task.label, class_key, word_key, level_key, table_key))
        if key not in self._labels:
            self._labels[key] = self._read_label(task, options, rows, is_word_label)
        return self._labels[key]

    def _read_label(self, task: Task, options: DataOptions, rows: np.ndarray, is_word_label: bool) -> Label:
        """Read the label of `task` in those of `rows` that have a positive weight."""
        weights = read_weights(self.table, options, rows)
        weighted_rows = rows if weights is None else rows[weights[rows] > 0]
        unit_reader = self._get_unit_reader(options, rows)
        if unit_reader and is_pointer(task):
            label = make_pointer_label(task, unit_reader, weighted_rows)
        elif is_word_label:
            label = read_word_label(self.table, task, weighted_rows, list_key_columns(options))
        else:
            label = read_label(self.table, task, weighted_rows, list_key_columns(options))
        label = replace(label, weights=weights)
        return make_unit_label(label, task, unit_reader) if unit_reader else label

    def _select_rows(self, options: DataOptions) -> np.ndarray:
        """Return the indices of the rows that `options.where` keeps."""
        if options.where is None:
            return spill_array(np.arange(len(self.table)))
        is_selected = self._match_rows(options.where.column, options.where.values, options.get_span("where"))
        return spill_array(np.flatnonzero(is_selected))

    def _match_rows(self, column: str, values: Iterable[str], span: Span | None) -> np.ndarray:
        """Return a mask of the rows that have one of `values` in `column`. Raise a `SpecError` if a value is absent."""
        categories = self.table.read_categories(self.table.resolve_name(column, span))
        codes = []
        for value in values:
            code = categories.find(value)
            if code is None:
                raise make_error(f'no row has "{value}" in "{column}"', span, suggest_name(value, categories.names))
            codes.append(code)
        return np.isin(categories.codes, codes)

    def _read_ids(self, options: DataOptions, rows: np.ndarray) -> np.ndarray:
        """Return an id for each row. Those of `rows` must be filled in, and unique within each file of the split."""
        table = self.table
        if not options.id:
            return spill_array(table.row_numbers)
        span = options.get_span("id")
        ids = read_ids(table, table.resolve_name(options.id, span))
        table.check_no_missing(options.id, rows[(ids == "")[rows]], span)
        in_validation_file = table.in_validation_file[rows]
        in_test_file = table.in_test_file[rows]
        for in_file in ~(in_validation_file | in_test_file), in_validation_file, in_test_file:
            repeated_rows = find_repeated_ids(ids, rows[in_file])
            if len(repeated_rows):
                message = f'the id "{ids[repeated_rows[0]]}" is repeated at {table.describe_row(repeated_rows[0])}'
                raise make_error(message, span, "an id names one row; a column that rows share is a `group`")
        return ids


def _make_dataset_key(plan: Plan) -> str:
    return repr(plan.data.options.model_dump(exclude={"by"}))


def _list_candidate_tasks(plan: Plan) -> list[Task]:
    return [task for candidate in plan.alternatives for task in candidate.tasks.values()]


def _is_on_both_sides(dataset: Dataset, plan: Plan, label: Label, fraction: float) -> bool:
    """Return whether every replica of `plan` trains and validates on part of the labelled `fraction` of `label`."""
    for indices in np.ndindex(len(dataset.folds), plan.train.seeds, plan.train.members or DEFAULT_MEMBER_COUNT):
        replica = Replica(dataset, ReplicaId(*indices))
        if not replica.has_rows_on_both_sides(replica.get_labelled_mask(label, fraction)):
            return False
    return True
