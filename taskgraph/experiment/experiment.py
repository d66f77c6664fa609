"""Training of a spec's variants into a run directory, including the resumption of an interrupted run."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from taskgraph.diagnostics import Diagnostic, make_error
from taskgraph.experiment.baselines.baseline_checks import check_baselines
from taskgraph.experiment.cluster import Cluster, connect_to_cluster
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.device_selection import is_faster_on_gpu, select_device
from taskgraph.experiment.job import Job
from taskgraph.experiment.report_importance import measure_report_importance
from taskgraph.experiment.result_collector import ResultCollector
from taskgraph.experiment.run_directory import Publisher, RunDirectory, clean_finished_run, describe_run
from taskgraph.experiment.scheduling import plan_jobs
from taskgraph.experiment.workers import WorkItem, run_jobs
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.plan import Spec
from taskgraph.models.trained_model import Member
from taskgraph.runtime.cpu import get_default_core_count
from taskgraph.runtime.progress import scale_progress
from taskgraph.runtime.resources import is_memory_error, limit_worker_count
from taskgraph.storage.locking import LOCK_FILE, check_same_run, create_run_directory, lock_directory
from taskgraph.storage.model_files import get_model_file_name
from taskgraph.storage.result_files import read_results
from taskgraph.storage.results import Results
from taskgraph.storage.run_record import RECORD_FILE, RunRecord, read_record, verify_file
from taskgraph.storage.serialization import read_file


class Experiment:
    """The compiled variants of `spec`, from their prepared `variant_data`. Nothing is written before `run`.

    `start_time` is the `time.perf_counter` value at which reading the data began.
    """

    def __init__(
        self,
        spec: Spec,
        variant_data: Sequence[VariantData],
        warnings: Sequence[Diagnostic],
        start_time: float | None = None,
    ) -> None:
        self.start_time = start_time or time.perf_counter()
        self.spec = spec
        self.variants = {data.plan.name: CompiledVariant(data) for data in variant_data}
        self.warnings = [*spec.warnings, *warnings]
        notes = dict.fromkeys(note for data in variant_data for note in data.dataset.notes)
        self.notes = [Diagnostic(note, severity="note") for note in notes]

    def run(
        self,
        out: Path | None = None,
        jobs: int | None = None,
        device: str | None = None,
        report_progress: Callable[[float], None] = lambda fraction: None,
        precision: torch.dtype = torch.float32,
        *,
        cluster: Any = None,
        publish: Publisher | None = None,
        print_message: Callable[[str], None] = lambda message: None,
        baselines: bool = False,
        importance: bool = False,
    ) -> Results:
        """Train and test all variants into the directory `out`, or resume or reopen the same run if it is there.

        `out`, `jobs`, `device`, `cluster` and `baselines` are the options of `taskgraph run`. `publish` adds files to
        the directory that it is given, before the run is marked as finished. `importance` adds the report's importance
        to the results.
        """
        new_record = describe_run(self.spec, self.variants, precision)
        if baselines:
            check_baselines(next(iter(self.variants.values())).data)
        if out is not None:
            saved_record = _read_matching_record(out, new_record)
            if saved_record and saved_record.finished:
                return self._reopen_run(out, saved_record, print_message, baselines)

        with connect_to_cluster(cluster) if cluster is not None else nullcontext() as remote:
            if remote and not remote.client.nthreads():
                print_message("Waiting for the cluster's first worker")
            planned_jobs, worker_count = self._plan_jobs(jobs, device, precision, remote)
            path = out if out is not None else create_run_directory(self.spec.source.name)
            is_new_directory = out is None or not out.exists()
            try:
                with lock_directory(path):
                    saved_record = _read_matching_record(path, new_record)  # again, now that no other run can write
                    if saved_record and saved_record.finished:
                        return self._reopen_run(path, saved_record, print_message, baselines)
                    directory = RunDirectory(path, saved_record or new_record)
                    if saved_record:
                        print_message(f"Resuming the run in {path}")
                    else:
                        directory.start_run(planned_jobs, worker_count)
                        print_message(f"Training {self._describe_size()} into {path}")
                    # A resumed run keeps its original jobs, since its checkpoints belong to them.
                    saved_jobs = directory.load_jobs(planned_jobs[0].device, precision)
                    saved_jobs = [replace(job, has_fixed_threads=bool(jobs)) for job in saved_jobs]
                    report_progress = scale_progress(report_progress, 0.5 if baselines else 1.0)
                    training_worker_count = min(worker_count, directory.record.workers)
                    self._run_unfinished_jobs(directory, saved_jobs, training_worker_count, remote, report_progress)

                    results = self._collect_results(directory)
                    if importance:
                        results = self._add_importance(results, directory, 1 if remote else worker_count)
                    if baselines:
                        results = self._add_baselines(results, jobs or get_default_core_count(), report_progress)
                    results = replace(results, seconds=time.perf_counter() - self.start_time)
                    directory.finish_run(results, publish)
            except BaseException as error:
                if (path / RECORD_FILE).exists() and _is_transient(error):
                    error.add_note(f"The work so far is saved. To resume, run the same command with --out {path}")
                raise
            finally:
                if is_new_directory:
                    _remove_if_unused(path)
        clean_finished_run(path)
        return results

    def _plan_jobs(
        self, core_limit: int | None, device: str | None, precision: torch.dtype, remote: Cluster | None
    ) -> tuple[list[Job], int]:
        """Return the jobs for this machine or for `remote`, and the number that run at once."""
        variants = list(self.variants.values())
        if remote is None:
            core_count = limit_worker_count(core_limit or get_default_core_count())
            return plan_jobs(variants, core_count, select_device(device, variants, core_count), precision)
        jobs, worker_count = plan_jobs(variants, core_limit or remote.count_threads(), "cpu", precision)
        if device in (None, "auto"):  # a worker resolves "auto" to its GPU, if it has one
            device = "auto" if is_faster_on_gpu(variants, worker_count) else "cpu"
        return [replace(job, thread_count=1, device=str(device)) for job in jobs], worker_count

    def _run_unfinished_jobs(
        self,
        directory: RunDirectory,
        jobs: Sequence[Job],
        worker_count: int,
        remote: Cluster | None,
        report_progress: Callable[[float], None],
    ) -> None:
        """Run those of `jobs` whose results are not in `directory`, and save their results there."""
        directory.write_descriptions(self.spec, self.variants)
        model_count = sum(job.model_count for job in jobs)
        work_items = []
        for index, job in enumerate(jobs):
            fraction = job.model_count / model_count
            if directory.has_job_result(index):
                report_progress(fraction)
            else:
                work_items.append(WorkItem(index, job, directory.get_checkpoint_store(index), fraction))
        try:
            if remote:
                remote.run_jobs(work_items, self.variants, report_progress, directory.save_job_result)
            else:
                run_jobs(work_items, self.variants, worker_count, report_progress, directory.save_job_result)
        except Exception as error:
            if not isinstance(error, OSError):
                # The user will change the spec or the code, and the directory would then reject the new run.
                directory.discard()
            if directory.has_work and not _is_transient(error):
                error.add_note(f"The work so far stays in {directory.path}. Give a corrected run another --out.")
            raise

    def _collect_results(self, directory: RunDirectory) -> Results:
        """Average the members that `directory` holds. Raise a `SpecError` if every variant failed."""
        collectors = {name: ResultCollector(variant) for name, variant in self.variants.items()}
        for (name, replica_id), record in directory.iter_model_records():
            collectors[name].add_record(replica_id, record)
        failures = {name: collector.failure for name, collector in collectors.items() if collector.failure}
        if len(failures) == len(collectors):
            name, failure = next(iter(failures.items()))
            directory.discard(force=True)
            raise make_error(failure, self.spec.plans[name].train.get_span("optimizer"), "use a lower rate")
        variants = {name: collector.build_result() for name, collector in collectors.items() if name not in failures}
        seconds = time.perf_counter() - self.start_time
        diagnostics = self.warnings + self.notes
        return Results(self.spec, variants, diagnostics, directory.record.versions, seconds, directory.path, failures)

    def _add_importance(self, results: Results, directory: RunDirectory, worker_count: int) -> Results:
        """Return `results` with the importance of its first variant."""
        name, result = next(iter(results.variants.items()))
        importance = measure_report_importance(
            self.variants[name], result, directory.record.precision, partial(directory.read_member, name), worker_count
        )
        return replace(results, variants=results.variants | {name: replace(result, importance=importance)})

    def _add_baselines(self, results: Results, core_count: int, report_progress: Callable[[float], None]) -> Results:
        """Return `results` with baselines for its first variant, which the others are compared with."""
        from taskgraph.experiment.baselines.baseline_fitting import fit_baselines  # scikit-learn imports slowly

        name, result = next(iter(results.variants.items()))
        baselines = fit_baselines(self.variants[name].alternatives[0].data, result, core_count, report_progress)
        return replace(results, variants=results.variants | {name: replace(result, baselines=baselines)})

    def _reopen_run(
        self, path: Path, record: RunRecord, print_message: Callable[[str], None], needs_baselines: bool
    ) -> Results:
        """Return the results of the finished run in `path`, after verifying that none of its files is damaged."""
        results = replace(read_results(path, record, self.spec), warnings=self.warnings + self.notes)
        if needs_baselines and not any(result.baselines for result in results.variants.values()):
            raise make_error(f"{path} holds a finished run without baselines", hint="choose another --out")
        for file_name in record.checksums:
            verify_file(path, file_name, record)
        for name in results.variants:
            for replica_id in self.variants[name].replica_ids:
                read_file(path / record.variants[name].models / get_model_file_name(replica_id), Member)
        print_message(f"{path} already holds this run, finished. Nothing was trained or changed.")
        clean_finished_run(path)
        return results

    def _describe_size(self) -> str:
        """Return a phrase such as "50 models of 2 variants"."""
        model_count = sum(len(variant.replica_ids) for variant in self.variants.values())
        candidate_count = max(len(variant.candidates) for variant in self.variants.values())
        has_many_variants = len(self.variants) > 1
        text = f"{model_count:,} models" if model_count > 1 else f"{model_count} model"
        if has_many_variants:
            text += f" of {len(self.variants)} variants"
        if candidate_count:
            qualifier = "up to " if has_many_variants else ""
            text += f", chosen from {qualifier}{candidate_count} candidates,"
        return text


def _read_matching_record(path: Path, expected: RunRecord) -> RunRecord | None:
    """Return the record of the run in `path`, or None. Raise a `SpecError` if it is not the `expected` run."""
    if not (path / RECORD_FILE).exists():
        return None
    record = read_record(path)
    check_same_run(path, record, expected)
    return record


def _is_transient(error: BaseException) -> bool:
    """Return whether the command that raised `error` could succeed if it were run again."""
    return isinstance(error, KeyboardInterrupt | OSError) or is_memory_error(error)


def _remove_if_unused(path: Path) -> None:
    """Remove the directory `path` if it contains only the lock file."""
    with suppress(OSError):
        if [entry.name for entry in path.iterdir()] == [LOCK_FILE]:
            (path / LOCK_FILE).unlink()
            path.rmdir()
