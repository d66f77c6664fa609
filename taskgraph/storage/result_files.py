"""Read and write results.safetensors, from which a run's report can be rebuilt without the data."""

from dataclasses import replace
from pathlib import Path

from taskgraph.diagnostics import Diagnostic
from taskgraph.graph.plan import Spec
from taskgraph.metrics.decoding import Sequences
from taskgraph.schema import from_saved_fields, get_saved_fields
from taskgraph.storage.migration import get_legacy_constructors, migrate_results
from taskgraph.storage.results import Importance, ModelRecord, PhaseRecord, Results, TaskResult, VariantResult
from taskgraph.storage.run_record import RESULTS_FILE, RunRecord, verify_array_file
from taskgraph.storage.serialization import dump_large, read_file
from taskgraph.training.gate_record import GateRecord

TRAINING_RECORDS = (ModelRecord, PhaseRecord, GateRecord)


def write_results(results: Results, path: Path) -> None:
    """Write `results` to `path`, without the plans and spans, which depend on the spec."""
    variants = {name: get_saved_fields(variant) | {"plan": None} for name, variant in results.variants.items()}
    dump_large((variants, [replace(warning, span=None) for warning in results.warnings], results.failed), path)


def read_results(directory: Path, record: RunRecord, spec: Spec) -> Results:
    """Read the results in the run directory, verify them against `record`, and attach the plans of `spec`."""
    path = verify_array_file(directory, RESULTS_FILE, record)
    content = read_file(
        path, TaskResult, Importance, Sequences, Diagnostic, *TRAINING_RECORDS, **get_legacy_constructors(record.format)
    )
    saved, warnings, failed = migrate_results(content, record.format)
    variants = {
        name: from_saved_fields(VariantResult, **values | {"plan": spec.plans[name]}) for name, values in saved.items()
    }
    return Results(spec, variants, warnings, record.versions, record.seconds, directory, failed)
