"""A job: some replicas of one dataset, trained and tested for all the variants that use that dataset."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from taskgraph.data.replica import Replica, ReplicaId
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.finalization import finalize_replicas
from taskgraph.experiment.model_selection import train_and_select
from taskgraph.models.trained_model import Member
from taskgraph.runtime.cpu import configure_cpu
from taskgraph.runtime.gpu import configure_gpu
from taskgraph.storage.results import ModelRecord
from taskgraph.training.checkpoint import CheckpointStore
from taskgraph.training.trainer import Trainer

JobResult = dict[tuple[str, ReplicaId], tuple[ModelRecord, Member]]  # by variant name and replica


@dataclass(frozen=True)
class Job:
    """The work of one process: `replica_ids` for each of the named `variants`."""

    variants: tuple[str, ...]
    replica_ids: tuple[ReplicaId, ...]
    thread_count: int
    device: str
    precision: torch.dtype
    has_fixed_threads: bool = False  # whether it keeps its threads when other programs compete for the cores

    @property
    def model_count(self) -> int:
        """The number of variants times replicas, by which progress is weighted."""
        return len(self.replica_ids) * len(self.variants)


def run_job(
    job: Job,
    variants: Mapping[str, CompiledVariant],
    report_progress: Callable[[float], None],
    store: CheckpointStore | None = None,
) -> JobResult:
    """Train and test the replicas of `job`, resuming from and saving checkpoints to `store`.

    `report_progress` is called with each further fraction of the job that is done.
    """
    data = variants[job.variants[0]].data
    with configure_cpu(job.thread_count, job.has_fixed_threads), configure_gpu(job.device):
        replicas_by_id = {replica_id: Replica(data.dataset, replica_id) for replica_id in job.replica_ids}
        replicas_by_variant = {}
        for name in job.variants:
            replica_ids = [replica_id for replica_id in variants[name].replica_ids if replica_id in replicas_by_id]
            replicas_by_variant[variants[name]] = [replicas_by_id[replica_id] for replica_id in replica_ids]
        template = torch.zeros((), dtype=job.precision, device=job.device)
        trainer = Trainer(data.blocks, template, report_progress, store)
        selections = train_and_select(replicas_by_variant, trainer)

        results = {}
        for variant, replicas in replicas_by_variant.items():
            replicas_by_candidate = defaultdict(list)
            for replica in replicas:
                candidate = selections[variant, replica].best_candidate if variant.candidates else 0
                replicas_by_candidate[candidate].append(replica)
            for candidate, candidate_replicas in replicas_by_candidate.items():
                models = finalize_replicas(variant.alternatives[candidate], candidate_replicas, trainer)
                for replica, (record, member) in zip(candidate_replicas, models, strict=True):
                    losses = selections[variant, replica].get_losses(replica) if variant.candidates else {}
                    record = replace(record, candidate=candidate, candidate_losses=losses)
                    results[variant.data.plan.name, replica.id] = record, member
        return results
