"""Settings and caching for a phase that fine-tunes an encoder: few epochs, in small batches of similar length."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from taskgraph.features.preprocessor import Features
from taskgraph.graph.options.train_options import AdamW
from taskgraph.training.fit import Fit
from taskgraph.training.phase_settings import PhaseSettings
from taskgraph.training.phases import Phase

HEAD_OPTIMIZER = AdamW(rate=2e-3, beta2=0.99, decay=0.02)  # the default for the new nets that read an encoder


def resolve_fine_tuning_settings(defaults: PhaseSettings, phase: Phase, row_count: int) -> PhaseSettings:
    """Adapt `defaults` to the encoders that `phase` trains on `row_count` rows, if it trains any."""
    if not phase.encoders:
        return defaults
    batch_size = phase.options.batch or min(encoder.config.batch_size for encoder in phase.encoders.values())
    return replace(
        defaults,
        epochs=phase.epochs or defaults.epochs,
        batch_size=min(batch_size, row_count),
        optimizer=phase.options.optimizer or HEAD_OPTIMIZER,
    )


def get_row_lengths(phase: Phase, features: Sequence[Features], rows: np.ndarray) -> np.ndarray | None:
    """Return the length of each table row's longest encoder input, or None if all inputs have the same length.

    `features` is indexed by position. The length is 0 for a missing item, and for a row outside `rows`.
    """
    for name, encoder in phase.encoders.items():
        items = features[phase.active_nets.index(name)].items
        if items is not None and encoder.runner.encoder.has_windows:
            piece_lengths = encoder.runner.get_piece_lengths(items[rows].tolist())
            lengths = np.zeros(len(items))
            lengths[rows] = [max(item_lengths, default=0) for item_lengths in piece_lengths]
            return lengths
    return None


def cache_frozen_states(fit: Fit, template: Tensor) -> None:
    """Precompute the output of each encoder's frozen blocks for the training and validation rows of `fit`."""
    for name, encoder in fit.phase.encoders.items():
        features = fit.features[fit.phase.active_nets.index(name)]
        assert features.items is not None
        rows = np.union1d(fit.sampler.rows, fit.replica.validation)
        context_level = fit.phase.nets[name].context_level
        if features.units and context_level:
            items = dict.fromkeys(features.units.get_value_tuples(features.items, context_level, rows))
        else:
            items = dict.fromkeys(features.items[rows])
        present_items = [item for item in items if item is not None]
        encoder.runner.cache_frozen_states(present_items, encoder.frozen_block_count, template.device)
