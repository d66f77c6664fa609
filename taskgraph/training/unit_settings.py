"""Settings for a phase that trains on whole units, in particular one that reads words in context."""

import math
from dataclasses import replace

from taskgraph.graph.options.train_options import AdamW
from taskgraph.training.phase_settings import PhaseSettings
from taskgraph.training.phases import Phase
from taskgraph.training.unit_sampler import UnitSampler

# Defaults for nets that read words in context.
WORDS_OPTIMIZER = AdamW(rate=5e-3, beta2=0.95, decay=0.05)
MIN_STEPS_PER_EPOCH = 24
MAX_BATCH_SIZE = 768  # words
TARGET_WORD_COUNT = 1_600_000  # words to process over all epochs, subject to the two limits below
MIN_EPOCHS = 6
MAX_EPOCHS = 30
# Where several stages train the same context net, each stage takes this fraction of the default epochs.
FIRST_STAGE_FRACTION = 1 / 3
LATER_STAGE_FRACTION = 3 / 4


def resolve_unit_settings(defaults: PhaseSettings, phase: Phase, sampler: UnitSampler) -> PhaseSettings:
    """Adapt `defaults` to a `phase` whose batches hold whole units, so that `sampler` has a unit for every batch."""
    options = phase.options
    row_count = sampler.size
    settings = defaults
    if phase.reads_words:  # the validation loss of such a net plateaus long before its accuracy does
        settings = replace(settings, optimizer=options.optimizer or WORDS_OPTIMIZER, best=options.best or "accuracy")
    if phase.reads_words and not phase.encoders:
        epochs = min(MAX_EPOCHS, max(MIN_EPOCHS, round(TARGET_WORD_COUNT / row_count)))
        if any(phase.nets[name].trained_in for name in phase.expensive_nets):
            epochs = math.ceil(epochs * LATER_STAGE_FRACTION)
        elif any(phase.nets[name].stage_count > 1 for name in phase.expensive_nets):
            epochs = math.ceil(epochs * FIRST_STAGE_FRACTION)
        batch_size = options.batch or min(MAX_BATCH_SIZE, math.ceil(row_count / MIN_STEPS_PER_EPOCH))
        settings = replace(settings, epochs=options.epochs or epochs, batch_size=batch_size)
    mean_unit_size = math.ceil(row_count / sampler.unit_count)
    return replace(settings, batch_size=max(settings.batch_size, mean_unit_size))
