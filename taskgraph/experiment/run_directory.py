"""Writing of a run directory, from its first record to the finished run."""

import platform
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from taskgraph.data.replica import ReplicaId
from taskgraph.diagnostics import SpecError
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.job import Job, JobResult
from taskgraph.graph import registry
from taskgraph.graph.plan import Spec, list_registered_names
from taskgraph.inference.prediction_files import PREDICTIONS_FILE, write_predictions
from taskgraph.models.trained_model import Member
from taskgraph.storage.atomic_write import write_file
from taskgraph.storage.checkpoint_store import DirectoryStore
from taskgraph.storage.fingerprint import compute_fingerprint
from taskgraph.storage.locking import LOCK_FILE
from taskgraph.storage.model_files import (
    FILES_DIRECTORY,
    get_candidate_directory,
    get_model_file_name,
    write_description,
)
from taskgraph.storage.result_files import TRAINING_RECORDS, write_results
from taskgraph.storage.results import ModelRecord, Results
from taskgraph.storage.run_record import (
    PARTIAL_SUFFIX,
    RECORD_FILE,
    RESULTS_FILE,
    SPEC_FILE,
    JobRecord,
    RegisteredCode,
    RunRecord,
    VariantRecord,
    compute_checksum,
)
from taskgraph.storage.serialization import dump_large, dumps, read_file
from taskgraph.storage.table_origin import record_origin

RECORDED_LIBRARIES = ("taskgraph-dsl", "torch", "numpy", "pandas", "scipy", "lightgbm")
MODELS_DIRECTORY = "models"
UNFINISHED_DIRECTORY = "unfinished"  # checkpoints and job results, which are removed when the run finishes

type Publisher = Callable[[Results, Path], None]  # writes further files, such as the report, into a directory


def get_library_versions() -> dict[str, str]:
    """Return the installed versions of Python and of the libraries that can affect results."""
    return {"python": platform.python_version()} | {name: version(name) for name in RECORDED_LIBRARIES}


def describe_run(spec: Spec, variants: Mapping[str, CompiledVariant], precision: torch.dtype) -> RunRecord:
    """Build the record that identifies a run of the `variants` of `spec`, before any jobs are planned."""
    return RunRecord(
        spec=Path(spec.source.name).name,
        overrides=spec.overrides,
        precision=str(precision).removeprefix("torch."),
        registered=[
            RegisteredCode(
                kind=kind, name=name, fingerprint=compute_fingerprint(registry.require_registered(kind, name))
            )
            for kind, name in list_registered_names(spec.plans.values())
        ],
        versions=get_library_versions(),
        variants={
            name: VariantRecord(
                table=variant.data.dataset.name,
                data_hash=variant.data.dataset.digest,
                models=f"{MODELS_DIRECTORY}/{index}",
            )
            for index, (name, variant) in enumerate(variants.items())
        },
        checksums={SPEC_FILE: compute_checksum(spec.source.text.encode())},
    )


class RunDirectory:
    """The directory `path` of an unfinished run, whose lock the caller holds.

    `record` is written to run.json first, and is marked as finished only after every other file is complete.
    """

    def __init__(self, path: Path, record: RunRecord) -> None:
        self.path = path
        self.record = record

    def start_run(self, jobs: Sequence[Job], worker_count: int) -> None:
        """Write the record of a new run, with its `jobs` and `worker_count`."""
        self.record.workers = worker_count
        self.record.jobs = [
            JobRecord(variants=job.variants, replica_ids=tuple(map(astuple, job.replica_ids)), threads=job.thread_count)
            for job in jobs
        ]
        self._write_record()

    def load_jobs(self, device: str, precision: torch.dtype) -> list[Job]:
        """Return the jobs in the record, to be run on `device` with `precision`."""
        return [
            Job(job.variants, tuple(ReplicaId(*fields) for fields in job.replica_ids), job.threads, device, precision)
            for job in self.record.jobs
        ]

    def write_descriptions(self, spec: Spec, variants: Mapping[str, CompiledVariant]) -> None:
        """Write the files that training does not change, after removing any that an interrupted write left behind."""
        for partial_file in self.path.rglob(f".*{PARTIAL_SUFFIX}"):
            partial_file.unlink()
        write_file(self.path / SPEC_FILE, spec.source.text.encode())
        for name, variant in variants.items():
            models_directory = self.record.variants[name].models
            for index, candidate in enumerate(variant.alternatives):
                directory = get_candidate_directory(models_directory, index) if variant.candidates else models_directory
                for file_name in write_description(candidate.data, candidate.architecture, self.path, directory):
                    if file_name not in self.record.checksums:
                        self.record.checksums[file_name] = compute_checksum(self.path / file_name)

    def get_checkpoint_store(self, job_index: int) -> DirectoryStore:
        """Return the store for the checkpoints of one job."""
        return DirectoryStore(self.path / UNFINISHED_DIRECTORY / f"job{job_index}")

    def save_job_result(self, job_index: int, result: JobResult) -> None:
        """Write the models and then the records in `result`, and remove the job's checkpoints."""
        for (variant_name, replica_id), (_, member) in result.items():
            write_file(self._get_model_path(variant_name, replica_id), dumps(member))
        dump_large({key: record for key, (record, _) in result.items()}, self._get_job_path(job_index))
        self.get_checkpoint_store(job_index).clear()

    @property
    def has_work(self) -> bool:
        """Whether the directory holds any trained model or checkpoint."""
        return any(any((self.path / name).rglob("*.safetensors")) for name in (UNFINISHED_DIRECTORY, MODELS_DIRECTORY))

    def has_job_result(self, job_index: int) -> bool:
        """Return whether a job is finished and its files are intact. If not, remove any damaged checkpoint of it."""
        try:
            for variant_name, replica_id in self._read_job_records(job_index):
                self.read_member(variant_name, replica_id)
        except SpecError:
            self.get_checkpoint_store(job_index).clear_if_damaged()
            return False
        return True

    def read_member(self, variant_name: str, replica_id: ReplicaId) -> Member:
        """Read the saved model of one replica of a variant."""
        return read_file(self._get_model_path(variant_name, replica_id), Member)

    def iter_model_records(self) -> Iterator[tuple[tuple[str, ReplicaId], ModelRecord]]:
        """Yield the record of every model in job order, not in completion order, so that sums are reproducible."""
        for job_index in range(len(self.record.jobs)):
            yield from self._read_job_records(job_index).items()

    def finish_run(self, results: Results, publish: Publisher | None) -> None:
        """Write `results` and the files of `publish` through a staging directory, then mark the run as finished."""
        staging_directory = self.path / UNFINISHED_DIRECTORY / "stage"
        shutil.rmtree(staging_directory, ignore_errors=True)
        write_results(results, staging_directory / RESULTS_FILE)
        write_predictions(results.with_baselines, staging_directory / PREDICTIONS_FILE)
        if publish:
            publish(results, staging_directory)
        for staged_file in [path for path in staging_directory.rglob("*") if path.is_file()]:
            target = self.path / staged_file.relative_to(staging_directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            staged_file.replace(target)

        for name, failure in results.failed.items():
            self.record.variants[name].failure = failure
        for name, result in results.variants.items():
            if result.plan.candidates:
                selected = [model.candidate for model in result.models if model.member == 0]
                self.record.variants[name].chosen = np.reshape(selected, (-1, result.plan.train.seeds)).tolist()
        for path in [self.path / RESULTS_FILE, *sorted(self.path.glob(f"{MODELS_DIRECTORY}/*/*.safetensors"))]:
            self.record.checksums[path.relative_to(self.path).as_posix()] = compute_checksum(path)
        record_origin(self.record, self.path, results.spec)
        self.record.finished = True
        self.record.seconds = round(results.seconds, 3)
        self.record.jobs = []
        self._write_record()

    def discard(self, force: bool = False) -> None:
        """Remove the run's files. Without `force`, do nothing if they include a trained model or a checkpoint."""
        if self.has_work and not force:
            return
        for name in UNFINISHED_DIRECTORY, MODELS_DIRECTORY, FILES_DIRECTORY:
            shutil.rmtree(self.path / name, ignore_errors=True)
        for name in SPEC_FILE, RECORD_FILE:
            (self.path / name).unlink(missing_ok=True)

    def _write_record(self) -> None:
        write_file(self.path / RECORD_FILE, self.record.model_dump_json(indent=1).encode())

    def _read_job_records(self, job_index: int) -> dict[tuple[str, ReplicaId], ModelRecord]:
        return read_file(self._get_job_path(job_index), ReplicaId, *TRAINING_RECORDS)

    def _get_job_path(self, job_index: int) -> Path:
        return self.path / UNFINISHED_DIRECTORY / f"job{job_index}.safetensors"

    def _get_model_path(self, variant_name: str, replica_id: ReplicaId) -> Path:
        return self.path / self.record.variants[variant_name].models / get_model_file_name(replica_id)


def clean_finished_run(path: Path) -> None:
    """Remove the temporary files of the finished run in `path`. It never changes again, so its lock goes too."""
    shutil.rmtree(path / UNFINISHED_DIRECTORY, ignore_errors=True)
    with suppress(OSError):
        (path / LOCK_FILE).unlink()
