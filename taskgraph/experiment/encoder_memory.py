"""Estimates of the memory that fine-tuned encoders need in addition to their trained weights."""

from taskgraph.encoders.encoder_runner import MAX_CACHE_BYTES
from taskgraph.experiment.compiled_variant import CompiledVariant

# An encoder's matrix products keep this many cores busy, and each process holds a copy of its frozen blocks.
CORES_PER_PROCESS = 4


def tunes_encoder(variant: CompiledVariant) -> bool:
    """Return whether `variant`, or any of its candidates, fine-tunes an encoder."""
    return any(usage.tuning for candidate in variant.alternatives for usage in candidate.data.encoders.values())


def estimate_step_bytes(variant: CompiledVariant) -> dict[str, int]:
    """Estimate, by node, the bytes of activations that a step on the longest rows keeps for its backward pass."""
    batch_sizes = [stage.options.batch for stage in variant.data.plan.stages]
    return {
        name: usage.tuning.step_bytes * max(size or usage.tuning.config.batch_size for size in batch_sizes)
        for name, usage in variant.data.encoders.items()
        if usage.tuning
    }


def estimate_process_bytes(variant: CompiledVariant) -> int:
    """Estimate the bytes that one process needs for the encoders of `variant`: their cache and their activations."""
    cache_bytes = MAX_CACHE_BYTES if tunes_encoder(variant) else 0
    return cache_bytes + sum(estimate_step_bytes(variant).values())
