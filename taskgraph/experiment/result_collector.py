"""Averaging of a variant's members into its result."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from taskgraph.data.labels import Label
from taskgraph.data.replica import ReplicaId
from taskgraph.data.scoring_config import is_ordered
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.graph.options.data_options import Forward
from taskgraph.runtime.memmap import allocate_array, gather_rows, spill_array
from taskgraph.storage.results import ModelRecord, TaskResult, VariantResult


class ResultCollector:
    """Sums the test predictions of the members of `variant` as their records are added."""

    def __init__(self, variant: CompiledVariant) -> None:
        self.variant = variant
        self.dataset = variant.data.dataset
        self.test_rows = spill_array(np.sort(np.concatenate([fold.test for fold in self.dataset.folds])))
        self._fold_indices = [spill_array(np.searchsorted(self.test_rows, fold.test)) for fold in self.dataset.folds]
        # By task and kind, then by the task that is intervened on; see `ModelRecord.predictions`.
        self._sums: dict[tuple[str, str], dict[str, np.ndarray]] = defaultdict(dict)
        self._records: dict[ReplicaId, ModelRecord] = {}

    def add_record(self, replica_id: ReplicaId, record: ModelRecord) -> None:
        """Add the predictions in `record` to the sums, and keep the rest of it."""
        seed_count = self.variant.data.plan.train.seeds
        self._records[replica_id] = replace(record, predictions={})
        for (kind, intervened_task), predictions in record.predictions.items():
            for task, values in predictions.items():
                sums = self._sums[task, kind]
                if intervened_task not in sums:
                    sums[intervened_task] = allocate_array((seed_count, len(self.test_rows), *values.shape[1:]))
                sums[intervened_task][replica_id.seed, self._fold_indices[replica_id.fold]] += values

    @property
    def failure(self) -> str:
        """Why a model failed to train, or "". One failure fails the variant: the others alone would score too well."""
        return next((record.failure for record in self._records.values() if record.failure), "")

    def build_result(self) -> VariantResult:
        """Return the variant's result. This consumes the sums, so it can be called only once."""
        data = self.variant.data
        dataset = self.dataset
        rows = self.test_rows
        fold_names = np.empty(len(rows), object)
        for fold, indices in zip(dataset.folds, self._fold_indices, strict=True):
            fold_names[indices] = fold.name
        subgroups = {
            column: np.array([*categories.names, ""], object)[categories.codes[rows]]
            for column, categories in data.by.items()
        }
        return VariantResult(
            plan=data.plan,
            table=dataset.name,
            digest=dataset.digest,
            rows=rows,
            ids=gather_rows(dataset.ids, rows),
            groups=gather_rows(dataset.clusters, rows),
            folds=fold_names,
            by=subgroups,
            tasks=self._build_task_results(),
            models=[self._records[replica_id] for replica_id in self.variant.replica_ids],
            training_rows=float(np.mean([len(fold.training) for fold in dataset.folds])),
        )

    def _build_task_results(self) -> dict[str, TaskResult]:
        data = self.variant.data
        results = {
            task: self._add_sequences(task, self._build_task_result(task, label)) for task, label in data.labels.items()
        }
        # For a task that classifies the row that one pointer picks, record where that pointer is correct.
        for task, result in results.items():
            pointers = {feed.node for feed in data.plan.tasks[task].feeds if feed.kind == "pick"}
            if len(pointers) == 1 and result.classes and len(result.columns) == 1:
                pointer = results[pointers.pop()]
                is_correct = pointer.get_decision_rule().predict_classes(pointer.predicted) == pointer.targets
                lacks_pointer_label = np.isnan(pointer.targets) & ~np.isnan(result.targets)
                if not lacks_pointer_label.any():
                    results[task] = replace(result, attached=is_correct[..., 0])
        return results

    def _add_sequences(self, task: str, result: TaskResult) -> TaskResult:
        """Return `result` with the sequences of its test rows, if the classes of `task` are decoded jointly."""
        structure = self.variant.architecture.outputs[task].structure
        if not self.dataset.units or not structure:
            return result
        sequences = structure.build_sequences(self.dataset.units, self.test_rows)
        return replace(
            result,
            predicted=result.predicted.astype(np.float32),  # such a task has many classes
            baseline=result.baseline.astype(np.float32),
            sequences=sequences,
            loss=structure.kind if sequences.is_pointer else result.loss,
        )

    def _pop_means(self, task: str, kind: str) -> dict[str, np.ndarray]:
        """Remove the sums of `task` and `kind`, and return their means by the task that is intervened on.

        Dividing after the sum keeps a bound such as 5 exact where every member predicts it.
        """
        sums = self._sums.pop((task, kind), {})
        return {key: np.divide(total, self.variant.data.member_count, out=total) for key, total in sums.items()}

    def _build_task_result(self, task: str, label: Label) -> TaskResult:
        data = self.variant.data
        predicted = self._pop_means(task, "")[""]
        targets = allocate_array(predicted.shape[1:3])
        baseline = allocate_array(predicted.shape[1:])
        for fold, indices in zip(self.dataset.folds, self._fold_indices, strict=True):
            values = label.get_fold_values(fold.training, self.dataset.groups)
            targets[indices] = gather_rows(values, fold.test)
            for column, training_values in enumerate(gather_rows(values, fold.training).T):
                baseline[indices, column] = _fit_constant_baseline(label, fold.training, training_values)
        selected_candidates = sorted({record.candidate for record in self._records.values()})
        heads = [self.variant.alternatives[index].architecture.nets[task].head for index in selected_candidates]
        return TaskResult(
            columns=label.columns,
            classes=label.classes,
            loss=" or ".join(dict.fromkeys(head.loss for head in heads if head)),
            targets=targets,
            predicted=predicted,
            baseline=baseline,
            if_known=self._pop_means(task, "known"),
            if_hard=self._pop_means(task, "hard"),
            balanced=data.plan.tasks[task].options.balance != "none",
            is_series=isinstance(self.dataset.options.split, Forward),
            weights=label.get_weights(self.test_rows),
            positive=data.get_scoring(task).positive,
            ordered=is_ordered(data.plan.tasks[task]),
            thresholds=self._pop_means(task, "threshold").get(""),
            intervals=self._pop_means(task, "interval").get(""),
        )


def _fit_constant_baseline(label: Label, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the weighted class frequencies, or the weighted mean, of `values`, one column of `label` on `rows`."""
    is_labeled = ~np.isnan(values)
    values = values[is_labeled]
    weights = label.get_weights(rows[is_labeled])
    if weights is None:
        weights = np.ones(len(values))
    totals = np.bincount(values.astype(int), weights, len(label.classes)) if label.classes else (values * weights).sum()
    return totals / (weights.sum() or 1)
