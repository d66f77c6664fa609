"""Division of an experiment into jobs that use every core and fit in memory."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import torch

from taskgraph.data.replica import INNER_FOLDS, ReplicaId
from taskgraph.diagnostics import make_error
from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.encoder_memory import (
    CORES_PER_PROCESS,
    estimate_process_bytes,
    estimate_step_bytes,
    tunes_encoder,
)
from taskgraph.experiment.job import Job
from taskgraph.experiment.memory_footprint import (
    FLOAT_BYTES,
    count_inner_replicas,
    estimate_replica_bytes,
    estimate_table_bytes,
    get_job_memory_budget,
)
from taskgraph.models.weight_specs import InputWidths
from taskgraph.runtime.cpu import get_default_core_count
from taskgraph.runtime.resources import get_available_memory

MAX_MEMORY_FRACTION = 0.5  # of the available memory, for all concurrent jobs together
MAX_INNER_REPLICAS = 2000  # for each replica; nested `oof` feeds multiply them
# In training: the initial weights, the current ones, their gradient, two moments, the gate's snapshot and the best.
WEIGHT_COPIES = 7


@dataclass(frozen=True)
class _DatasetWork:
    """The variants that share a dataset, and so can share jobs."""

    variant_names: tuple[str, ...]
    replica_groups: list[list[ReplicaId]]  # the replicas of each group must be in one job
    data_bytes: int  # of the largest group: the memory that grows with the rows
    total_bytes: int  # the same plus its nets


def plan_jobs(
    variants: Sequence[CompiledVariant], core_count: int | None, device: str, precision: torch.dtype
) -> tuple[list[Job], int]:
    """Divide the replicas of `variants` into jobs for `core_count` cores. Return them, and how many run at once."""
    core_count = core_count or get_default_core_count()
    available_bytes = get_available_memory() if device == "cpu" else torch.cuda.mem_get_info(device)[0]
    variants_by_dataset: dict[int, list[CompiledVariant]] = {}
    for variant in variants:
        variants_by_dataset.setdefault(id(variant.data.dataset), []).append(variant)
    workloads = [_describe_work(group, device, available_bytes) for group in variants_by_dataset.values()]

    budget_bytes = available_bytes * MAX_MEMORY_FRACTION
    table_bytes = estimate_table_bytes(variants)
    # A worker that is not forked has its own copy of the table.
    memory_limit = int(budget_bytes // (table_bytes + max(work.total_bytes for work in workloads)))
    process_limit = core_count // CORES_PER_PROCESS if any(map(tunes_encoder, variants)) else core_count
    if device != "cpu":
        process_limit = 1
    worker_count = max(1, min(process_limit, sum(len(work.replica_groups) for work in workloads), memory_limit))
    thread_count = max(1, core_count // worker_count)

    jobs = []
    for work in workloads:
        group_count = len(work.replica_groups)
        limit_by_total = budget_bytes / worker_count // work.total_bytes
        limit_by_data = get_job_memory_budget(table_bytes, device) // work.data_bytes
        max_groups_per_job = max(1, int(min(limit_by_total, limit_by_data)))
        # A multiple of the worker count keeps every worker busy until the end.
        job_count = min(group_count, worker_count * math.ceil(group_count / max_groups_per_job / worker_count))
        for index in range(job_count):
            groups = work.replica_groups[index * group_count // job_count : (index + 1) * group_count // job_count]
            jobs.append(Job(work.variant_names, tuple(chain(*groups)), thread_count, device, precision))
    return jobs, worker_count


def _describe_work(variants: Sequence[CompiledVariant], device: str, available_bytes: int) -> _DatasetWork:
    """Group the replicas of `variants`, which share a dataset, and estimate the memory of one group."""
    replica_ids = sorted({replica_id for variant in variants for replica_id in variant.replica_ids})
    if any(variant.pools_members for variant in variants):
        groups = [list(group) for _, group in groupby(replica_ids, lambda replica: (replica.fold, replica.seed))]
    else:
        groups = [[replica_id] for replica_id in replica_ids]
    group_size = max(map(len, groups))
    candidates = [candidate for variant in variants for candidate in variant.alternatives]
    data_bytes = group_size * estimate_replica_bytes(candidates, device)
    total_bytes = group_size * _estimate_net_bytes(candidates, available_bytes) + data_bytes
    return _DatasetWork(tuple(variant.data.plan.name for variant in variants), groups, data_bytes, total_bytes)


def _estimate_net_bytes(variants: Sequence[CompiledVariant], available_bytes: int) -> int:
    """Return an upper estimate of the memory for one replica's nets in all `variants`.

    Raise a `SpecError` if a variant cannot fit in `available_bytes`, or needs too many inner replicas.
    """
    peak_weight_bytes = 0
    result_bytes_by_phase: dict[str, int] = {}
    for variant in variants:
        weight_bytes = _estimate_weight_bytes(variant)
        phases = [phase for _, phase in variant.training.phases]
        # Each tracked task keeps one more copy of the weights, from its own best epoch.
        tracked_bytes = max(len(phase.tracked_tasks) for phase in phases) * max(weight_bytes.values())
        peak_weight_bytes = max(peak_weight_bytes, sum(weight_bytes.values()) + tracked_bytes // WEIGHT_COPIES)
        _check_memory(variant, weight_bytes, WEIGHT_COPIES * peak_weight_bytes, available_bytes)
        for phase in phases:
            result_bytes_by_phase[phase.key] = sum(weight_bytes[name] for name in phase.trained_nets)

    inner_count = count_inner_replicas(variants)
    if inner_count > MAX_INNER_REPLICAS:
        raise make_error(
            f"`oof` feeds need {inner_count:,} inner models for each model, over the limit of {MAX_INNER_REPLICAS:,}",
            variants[0].data.plan.data.span,
            f"each `oof` behind another multiplies them by {INNER_FOLDS}: use fewer",
        )
    replica_bytes = 2 * sum(result_bytes_by_phase.values()) + WEIGHT_COPIES * peak_weight_bytes
    return max(map(estimate_process_bytes, variants)) + (1 + inner_count) * replica_bytes


def _estimate_weight_bytes(variant: CompiledVariant) -> dict[str, int]:
    """Estimate the bytes of one copy of the weights of each net of `variant`."""
    weight_bytes = {}
    for name, net in variant.architecture.nets.items():
        feature_count = sum(block.width for key in net.inputs.inputs for block in variant.data.blocks[key])
        widths = InputWidths(feature_count, 0, sum(feed.width for feed in net.feeds))
        weight_bytes[name] = FLOAT_BYTES * sum(math.prod(spec.shape) for spec in net.declare_weights(widths).values())
    return weight_bytes


def _check_memory(
    variant: CompiledVariant, weight_bytes: Mapping[str, int], training_bytes: int, available_bytes: int
) -> None:
    """Raise a `SpecError` that names the largest net if `training_bytes` plus the encoders' activations do not fit."""
    step_bytes = estimate_step_bytes(variant)
    required_bytes = training_bytes + sum(step_bytes.values())
    if required_bytes <= available_bytes:
        return
    largest_net = max(weight_bytes, key=weight_bytes.__getitem__)
    node = variant.data.plan.nodes[re.split(r"[/@+]", largest_net)[0]]  # a net's name starts with its node's
    if node.name in step_bytes:
        remedy = "lower its `tune`, choose a smaller model, or set a smaller `batch` in `train`"
    else:
        remedy = "make it narrower, or give it fewer features"
    required_gib = required_bytes / 2**30
    available_gib = available_bytes / 2**30
    raise make_error(
        f"training needs about {required_gib:,.1f} GiB, over the limit of the {available_gib:,.1f} GiB that are free",
        node.span,
        f"`{node.name}` is the largest net: {remedy}",
    )
