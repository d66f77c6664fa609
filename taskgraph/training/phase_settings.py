"""The training settings of a phase: its stage's options, with every `auto` resolved."""

import math
from dataclasses import dataclass

from taskgraph.graph.options.train_options import AdamW, Cosine, Halve, Optimizer, Schedule
from taskgraph.training.phases import Phase

LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.02
MAX_BATCH_SIZE = 1024  # rows, approximately
MIN_PATIENCE = 8  # epochs
# The default epochs are raised to reach a minimum number of steps, up to a maximum number of epochs. Adam moves a
# weight by at most the learning rate per step, so a net without scaled weights needs more steps, however few the rows.
MIN_STEPS_SCALED = 400
MAX_EPOCHS_SCALED = 60
MIN_STEPS_UNSCALED = 1000
MAX_EPOCHS_UNSCALED = 400
STRONG_DECAY_ROW_COUNT = 600_000  # rows to process over all epochs, for a learner that needs strong weight decay


@dataclass(frozen=True)
class PhaseSettings:
    """The hyperparameters of one fit."""

    epochs: int
    batch_size: int
    optimizer: Optimizer
    # Multiplies the decay of each `NormalizedStep`. None disables those steps, because the spec names an optimizer.
    weight_decay_factor: float | None
    schedule: Schedule
    patience: float  # epochs without improvement before early stopping
    best: str  # the metric that selects the best epoch

    def get_schedule_factor(self, elapsed_epochs: float) -> float:
        """Return the factor on every learning rate after `elapsed_epochs`, which may be fractional."""
        if isinstance(self.schedule, Cosine):
            return (1 + math.cos(math.pi * elapsed_epochs / self.epochs)) / 2
        if isinstance(self.schedule, Halve):
            return 0.5 ** (elapsed_epochs / self.schedule.epochs)
        return 1

    @property
    def pack_key(self) -> str:
        """The settings that the fits of a pack must share, which are all but the batch size."""
        return repr((self.epochs, self.optimizer, self.weight_decay_factor, self.schedule, self.patience, self.best))


def resolve_settings(phase: Phase, row_count: int) -> PhaseSettings:
    """Fill in the options that `phase` leaves to `auto`, for epochs of `row_count` rows."""
    options = phase.options
    nets = [phase.nets[name] for name in phase.trained_nets]
    # Rounding to a power of two gives folds of similar size the same settings, so that they can share a pack.
    size = 2 ** round(math.log2(row_count))
    if options.batch:
        steps_per_epoch = math.ceil(size / options.batch)
    else:
        steps_per_epoch = max(2, round(math.sqrt(size) / 5), size // MAX_BATCH_SIZE)

    if any(net.learner.needs_strong_decay for net in nets):  # weight decay is its only regularizer on few rows
        base_epochs = min(40, max(4, round(STRONG_DECAY_ROW_COUNT / size)))
        default_optimizer = AdamW(rate=2 * LEARNING_RATE, beta2=0.99, decay=min(0.5, (700 / size) ** 1.5))
    else:
        base_epochs = min(20, max(5, round(3000 / math.sqrt(size))))  # a very large table needs fewer epochs
        default_optimizer = AdamW(rate=LEARNING_RATE, beta2=0.99, decay=WEIGHT_DECAY)

    is_scaled = all(net.learner.has_scaled_weights or net.context_level for net in nets)
    min_steps = MIN_STEPS_SCALED if is_scaled else MIN_STEPS_UNSCALED
    max_epochs = MAX_EPOCHS_SCALED if is_scaled else MAX_EPOCHS_UNSCALED
    epochs = options.epochs or min(max_epochs, max(base_epochs, round(min_steps / steps_per_epoch)))
    default_patience = max(MIN_PATIENCE, epochs // 5 if is_scaled or options.epochs else epochs // 10)
    return PhaseSettings(
        epochs=epochs,
        batch_size=min(options.batch or math.ceil(row_count / steps_per_epoch), row_count),
        optimizer=options.optimizer or default_optimizer,
        weight_decay_factor=None if options.optimizer else min(2, math.sqrt(2048 / size)),
        schedule=options.schedule,
        patience=options.patience or default_patience,
        best=options.best or "loss",
    )
