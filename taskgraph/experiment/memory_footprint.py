"""Estimates of the memory that grows with a table's rows: the part that replicas share, and the part for each."""

import sys
from collections.abc import Sequence

from scipy import sparse

from taskgraph.experiment.compiled_variant import CompiledVariant
from taskgraph.features.blocks import Block
from taskgraph.features.lazy_matrix import MAX_MATERIALIZED_CELLS

FLOAT_BYTES = 4
FEATURE_COPIES = 3  # per replica: encoded, stacked for a pack, and gathered for scoring
LABEL_COPIES = 4  # per replica
SPLIT_BYTES = 48  # per replica and row: the indices of the split and of an epoch's order
MIN_JOB_BYTES = 200_000_000  # the memory budget of a job on a small table


def estimate_table_bytes(variants: Sequence[CompiledVariant]) -> int:
    """Estimate the bytes of the raw feature blocks that `variants` read."""
    return sum(map(_estimate_block_bytes, _collect_blocks(variants)))


def estimate_replica_bytes(variants: Sequence[CompiledVariant], device: str) -> int:
    """Return an upper estimate of the per-row memory of one replica of `variants`, which share a dataset.

    On the CPU, a large dense block is encoded batch by batch, and is not counted.
    """
    max_cells = MAX_MATERIALIZED_CELLS if device == "cpu" else sys.maxsize
    copied_blocks = [
        block
        for block in _collect_blocks(variants)
        if sparse.issparse(block.values) or block.element_count <= max_cells
    ]
    feature_bytes = FEATURE_COPIES * sum(map(_estimate_block_bytes, copied_blocks))
    label_bytes = LABEL_COPIES * max(
        sum(label.values.nbytes for label in variant.data.labels.values()) for variant in variants
    )
    row_count = len(variants[0].data.dataset.groups)
    row_bytes = row_count * (SPLIT_BYTES + FLOAT_BYTES * max(map(_count_feed_columns, variants)))
    return (1 + count_inner_replicas(variants)) * (feature_bytes + label_bytes + row_bytes)


def count_inner_replicas(variants: Sequence[CompiledVariant]) -> int:
    """Return the largest number of extra replicas that one replica of `variants` needs for `oof` feeds."""
    return max(phase.inner_replica_count for variant in variants for _, phase in variant.training.phases)


def get_job_memory_budget(table_bytes: int, device: str) -> float:
    """Return the bytes that one job's replicas may use together. On a large table, bigger packs save little time."""
    return max(MIN_JOB_BYTES, table_bytes / 4) if device == "cpu" else sys.maxsize


def _count_feed_columns(variant: CompiledVariant) -> int:
    feeds = {feed for net in variant.architecture.nets.values() for feed in net.feeds}
    return sum(feed.width for feed in feeds)


def _collect_blocks(variants: Sequence[CompiledVariant]) -> set[Block]:
    return {
        block
        for variant in variants
        for candidate in variant.alternatives
        for net in candidate.architecture.nets.values()
        for key in net.inputs.inputs
        for block in candidate.data.blocks[key]
    }


def _estimate_block_bytes(block: Block) -> int:
    return block.element_count * (
        2 * FLOAT_BYTES if sparse.issparse(block.values) else FLOAT_BYTES
    )  # sparse adds an index
