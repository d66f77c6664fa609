"""Resolves `device = auto` to the device on which an experiment is expected to finish sooner."""

import math
from collections.abc import Sequence

import torch

from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.experiment.encoder_memory import tunes_encoder
from taskgraph.experiment.memory_footprint import estimate_replica_bytes
from taskgraph.experiment.scheduling import MAX_MEMORY_FRACTION
from taskgraph.models.net import Net
from taskgraph.models.weight_specs import InputWidths
from taskgraph.runtime.devices import resolve_device
from taskgraph.training.phase_settings import resolve_settings
from taskgraph.training.phases import Phase

# Weights × rows that one core trains per second, as measured on the speed_cxd benchmark.
CORE_THROUGHPUT = 1e10
# These two are cautious assumptions, not measurements on a GPU.
MIN_GPU_WEIGHTS = 100_000  # in a phase; with fewer, launching a step's kernels is likely to outlast running them
MIN_GPU_SECONDS = 10.0  # of CPU training; a shorter run is unlikely to repay starting CUDA


def select_device(name: str | None, variants: Sequence[CompiledVariant], core_count: int) -> str:
    """Return the device that trains `variants`.

    That is `name`, unless it is None or "auto". `core_count` is the number of cores that the CPU would use.
    """
    device = resolve_device(name)
    if name not in (None, "auto") or device == "cpu":
        return device
    if not is_faster_on_gpu(variants, core_count):
        return "cpu"
    # A GPU holds all of a replica's features at once, whereas the CPU can encode them batch by batch.
    free_bytes, _ = torch.cuda.mem_get_info(device)
    required_bytes = max(estimate_replica_bytes(variant.alternatives, device) for variant in variants)
    return device if required_bytes <= MAX_MEMORY_FRACTION * free_bytes else "cpu"


def is_faster_on_gpu(variants: Sequence[CompiledVariant], core_count: int) -> bool:
    """Return whether a GPU is expected to train `variants` sooner than `core_count` cores."""
    if any(map(tunes_encoder, variants)):
        return True
    candidates = [candidate for variant in variants for candidate in variant.alternatives]
    # Trees grow on the CPU in any case, and a run on a GPU has only one process to grow them.
    if any(not phase.differentiable for candidate in candidates for phase in candidate.phases):
        return False
    seconds_by_phase = {
        phase.key: estimate_large_net_seconds(phase, candidate)
        for candidate in candidates
        for phase in candidate.phases
    }
    return sum(seconds_by_phase.values()) / core_count >= MIN_GPU_SECONDS


def estimate_large_net_seconds(phase: Phase, variant: CompiledVariant) -> float:
    """Estimate one core's seconds for all replicas of a `phase` of `variant`, or return 0 if its nets are small."""
    weight_count = sum(count_active_weights(phase.nets[name], variant) for name in phase.active_nets)
    if weight_count < MIN_GPU_WEIGHTS:
        return 0.0
    row_count = len(variant.data.dataset.folds[0].training)
    epoch_count = resolve_settings(phase, row_count).epochs
    return epoch_count * row_count * len(variant.replica_ids) * weight_count / CORE_THROUGHPUT


def count_active_weights(net: Net, variant: CompiledVariant) -> int:
    """Count the weights of `net` that an average row of `variant` uses. A sparse row uses only those of its terms."""
    cell_count = sum(block.element_count for key in net.inputs.inputs for block in variant.data.blocks[key])
    feature_count = math.ceil(cell_count / len(variant.data.dataset.groups))
    widths = InputWidths(feature_count, 0, sum(feed.width for feed in net.feeds))
    return sum(math.prod(spec.shape) for spec in net.declare_weights(widths).values())
