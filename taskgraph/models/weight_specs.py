"""The declarations from which a learner's weights are initialized, stacked and optimized."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

Arrays = dict[str, np.ndarray]  # one net's weights, by name
Keys = Callable[[int, int], Tensor]  # from a layer's index and width to its dropout keys, (net, neuron)

SMALL_INIT_GAIN = 0.01  # an output layer starts so near zero that a task predicts its prior, yet passes a gradient
DENSE_GAIN = 0.5  # the norm of a row of dense features, beside a row of terms of norm 1


class InputWidths(NamedTuple):
    """The number of dense features, sparse terms and feed values that a net reads."""

    dense: int
    terms: int
    feeds: int


class NormalizedStep(NamedTuple):
    """How the default optimizer updates a weight over many weak features: as a whole, like plain gradient descent.

    With early stopping, that is close to ridge regression, whereas Adam would quickly overfit each rare feature.
    """

    length: float  # the norm of a step
    decay: float  # the fraction of the weight that a step removes, at 2,000 training rows


TERMS_STEP = NormalizedStep(1.2, 0)
DENSE_STEP = NormalizedStep(0.5, 0.015)


class WeightSpec(NamedTuple):
    """One net's array. It starts as `init_value + init_diagonal * identity`, plus uniform noise within `init_scale`."""

    shape: tuple[int, ...]
    init_scale: float = 0
    init_value: float = 0
    init_diagonal: float = 0
    is_trainable: bool = True
    step: NormalizedStep | None = None
    learning_rate: float | None = None  # a pretrained weight has its own, whatever the stage's optimizer
    has_fitted_shape: bool = False  # `Learner.fit` decides its shape, and whether it holds integers

    def initialize(self, rng: np.random.Generator) -> np.ndarray:
        """Return the initial float32 array, with noise from `rng`."""
        if self.init_scale:
            values = rng.random(self.shape, np.float32)
            values -= 0.5
            values *= 2 * np.float32(self.init_scale)
            values += self.init_value
        else:
            values = np.full(self.shape, self.init_value, np.float32)
        if self.init_diagonal:
            row_count, column_count = self.shape
            values += np.eye(row_count, column_count, dtype=np.float32) * np.float32(self.init_diagonal)
        return values


def declare_input_layer(
    name: str, input_widths: InputWidths, width: int, init_scale: float, dense_step: NormalizedStep | None
) -> dict[str, WeightSpec]:
    """Return the weights that `apply_input_layer` needs for the layer `name`, from `input_widths` to `width`."""
    specs = {
        f"{name}_dense": WeightSpec((width, input_widths.dense), init_scale, step=dense_step),
        f"{name}_terms": WeightSpec((input_widths.terms, width), init_scale, step=TERMS_STEP),
        f"{name}_feeds": WeightSpec((width, input_widths.feeds), init_scale),
    }
    return {weight_name: spec for weight_name, spec in specs.items() if min(spec.shape)}
