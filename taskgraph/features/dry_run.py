"""Finds the errors that a run would meet in its data, without training and without torch."""

from collections.abc import Sequence

from taskgraph.data.dataset import Dataset
from taskgraph.data.replica import Replica, ReplicaId
from taskgraph.diagnostics import Diagnostic, DiagnosticCollector
from taskgraph.encoders.model_checkpoint import check_model_directory
from taskgraph.features.prepare import prepare_variants
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.encoder_inputs import find_pretrained_nodes
from taskgraph.graph.plan import Plan, Spec, list_alternatives


def dry_run(spec: Spec, plans: Sequence[Plan]) -> tuple[list[VariantData], list[Diagnostic]]:
    """Return the result of `prepare_variants` without encoders, after checking model paths and targets."""
    variants, warnings = prepare_variants(spec, plans, embed=False)
    for plan in list_alternatives(plans):
        for net in find_pretrained_nodes(plan.nodes).values():
            check_model_directory(net, plan.data.directory)
    for dataset in dict.fromkeys(data.dataset for data in variants):
        _check_targets(dataset, [data for data in variants if data.dataset is dataset])
    return variants, warnings


def _check_targets(dataset: Dataset, variants: Sequence[VariantData]) -> None:
    """Build the targets of `variants` for the first member of each fold of `dataset`, and raise their errors."""
    candidates = [candidate for data in variants for candidate in data.candidates or [data]]
    supervisions = dict.fromkeys(data.get_supervision(task) for data in candidates for task in data.plan.tasks.values())
    collector = DiagnosticCollector()
    for fold in range(len(dataset.folds)):
        replica = Replica(dataset, ReplicaId(fold, 0, 0))
        for supervision in supervisions:
            with collector.catch_errors():
                replica.get_targets(supervision)
        collector.raise_errors()  # the other folds would repeat them
