"""The epoch loop of a pack, with checkpoints, progress reports and the removal of stopped fits."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from taskgraph.data.randomness import compute_digest
from taskgraph.training.checkpoint import Checkpoint
from taskgraph.training.fit import Fit
from taskgraph.training.pack import Pack

REBUILD_FRACTION = 0.8  # once at most this fraction of its fits is running, rebuilding a pack repays its cost


def train_pack(
    fits: Sequence[Fit],
    template: Tensor,
    checkpoint: Checkpoint,
    report_progress: Callable[[Sequence[Fit], float], None],
) -> None:
    """Train `fits` as one pack, resuming from `checkpoint` if possible, and add their results to `checkpoint`.

    `report_progress` is called with some fits and their progress in epochs, which totals `epochs + 1` for each fit.
    Epoch 0 only validates the initial weights. It counts as no progress when an encoder is trained, because it is
    negligible beside one of that encoder's few epochs.
    """
    fits = sorted(fits, key=lambda fit: fit.steps_per_epoch)
    last_epoch = fits[0].settings.epochs
    total_progress = last_epoch + 1
    trains_encoder = bool(fits[0].phase.encoders)
    epoch_progress = total_progress / last_epoch if trains_encoder and last_epoch else 1
    if all(fit.name in checkpoint.finished for fit in fits):
        report_progress(fits, total_progress)
        return

    pack_name = compute_digest([fit.name for fit in fits])
    input_widths = fits[0].wiring.get_max_input_widths([fit.features for fit in fits])
    initial_state = 0, 0, range(len(fits)), ()
    first_epoch, first_step, fit_indices, saved_arrays = checkpoint.get_pack_state(pack_name) or initial_state
    pack = Pack([fits[index] for index in fit_indices], input_widths, template)

    def report_replicas(indices: Sequence[int], progress: float) -> None:
        report_progress([pack.fits[index] for index in indices], progress)

    if saved_arrays:
        _restore_pack(pack, saved_arrays, first_epoch - 1)
        # Report every fit as finished, then take back the remaining epochs of those that are still running.
        report_progress(fits, total_progress)
        report_replicas(pack.running_indices, (first_epoch - total_progress) * epoch_progress)

    reported_progress = 0.0  # within the current epoch

    def on_chunk_end(completed_steps: int) -> None:
        nonlocal reported_progress
        if trains_encoder:  # its epochs take minutes
            progress = epoch_progress * completed_steps / fits[0].steps_per_epoch
            report_progress(fits, progress - reported_progress)
            reported_progress = progress
        if checkpoint.is_due:
            arrays = [tensor.cpu().numpy() for tensor in pack.state]
            checkpoint.save(pack_name, (epoch, completed_steps, [fits.index(fit) for fit in pack.fits], arrays))

    for epoch in range(first_epoch, last_epoch + 1):
        running = pack.running_indices
        reported_progress = 0.0
        if epoch > 0:
            pack.train_epoch(epoch, first_step if epoch == first_epoch else 0, on_chunk_end)
        pack.validate(epoch)
        if epoch > 0:
            report_replicas(running, epoch_progress - reported_progress)
        else:
            report_replicas(running, total_progress - last_epoch * epoch_progress)

        continuing = [] if epoch == last_epoch else pack.running_indices
        stopped = sorted(set(running) - set(continuing))
        for index in stopped:
            checkpoint.add_result(pack.fits[index].name, pack.get_result(index, epoch))
        if stopped:
            report_replicas(stopped, (last_epoch - epoch) * epoch_progress)
        if not continuing:
            break
        if len(continuing) <= REBUILD_FRACTION * len(pack.fits):
            pack = pack.select_replicas(continuing)


def _restore_pack(pack: Pack, saved_arrays: Sequence[np.ndarray], completed_epochs: int) -> None:
    """Load `saved_arrays` into the state of `pack`, and advance its samplers past `completed_epochs`."""
    for tensor, array in zip(pack.state, saved_arrays, strict=True):
        tensor.copy_(torch.tensor(array))
    for fit in pack.fits:
        for _ in range(completed_epochs):
            fit.sampler.sample_epoch()
