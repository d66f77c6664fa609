"""The interface between the trainer and a node's net. Stages, gates, early stopping and wiring are built on it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from taskgraph.data.targets import Targets
from taskgraph.features.blocks import Block
from taskgraph.features.feature_selection import compute_relevance
from taskgraph.features.preprocessor import Features
from taskgraph.graph.options.option_model import Choice
from taskgraph.graph.plan import Feed, Layer, Plan, Task
from taskgraph.models.heads import Head
from taskgraph.models.layers import NetInputs, TrainingStep, Weights
from taskgraph.models.weight_specs import Arrays, InputWidths, Keys, WeightSpec

LearnerOutputs = tuple[Tensor | None, Tensor | None]  # the last hidden layer and a task's scores: (net, feature, row)


@dataclass(frozen=True)
class NodeContext:
    """What the compiler knows of a node when it builds the node's learner."""

    node: Layer | Task
    head: Head | None  # None for a layer
    feeds: Sequence[Feed]  # from other nets
    input_blocks: Sequence[Sequence[Block]]  # for each input that the node reads directly
    plan: Plan


@dataclass(frozen=True)
class TrainingData:
    """What one replica lets a learner see. Arrays have a row for each row of the table, with no label on test rows."""

    features: Features
    feeds: Sequence[Feed]
    feed_values: np.ndarray | None  # (row, total feed width); only for a learner that is not differentiable
    # For a task, one list with its own targets. For a layer, those of the goals below it, then those of other tasks.
    guide_targets: Sequence[Sequence[Targets]]
    train: np.ndarray
    validation: np.ndarray  # rows for early stopping and model selection, never for fitting
    groups: np.ndarray  # an id for each set of rows that are not independent
    rng: np.random.Generator

    def compute_relevance(self) -> np.ndarray:
        """Return the relevance of each dense feature to all `guide_targets`, on the training rows."""
        all_targets = [targets for target_list in self.guide_targets for targets in target_list]
        return compute_relevance(self.features.dense, all_targets, self.train)


class Learner(ABC):
    """A kind of net, with its sizes. It holds no weights: it declares them, and its methods receive them."""

    option_types: ClassVar[tuple[type[Choice], ...]] = ()  # the values of `net` that `from_options` accepts
    differentiable: ClassVar = True  # if not, `fit` does all the learning, and the task is trained alone and frozen
    stackable: ClassVar = True  # several replicas may share a pack; false for a net that is too large to copy
    paddable: ClassVar = True  # its features may be padded with zeros, to share tensors with a wider net
    replayable: ClassVar = True  # every call launches the same kernels, so a tape may replay them
    min_inference_rows: ClassVar = 256  # the smallest batch outside training, if there are that many rows
    needs_sequences: ClassVar = False  # it reads `NetInputs.segments.sequences`
    is_blend: ClassVar = False  # it weighs the scores of its feeds, the first of which is the task's own net
    is_pointer: ClassVar = False  # it selects a row, which the nets below it read
    has_scaled_weights: ClassVar = False  # fixed gains scale its weights, so it needs fewer steps than a plain net
    needs_strong_decay: ClassVar = False  # weight decay is its only regularization on few rows

    if TYPE_CHECKING:  # a subclass may define `hidden` as a dataclass field

        @property
        def hidden(self) -> int:
            """The width of the last hidden layer."""

    @classmethod
    def from_options(cls, options: Any, context: NodeContext) -> Learner:
        """Build the learner for the node of `context`, whose `net` is `options`, one of `option_types`."""
        raise TypeError(f"{cls.__name__} cannot be built from `net = {options}`")

    @property
    def is_word_context(self) -> bool:
        """Whether it reads words in context, and so trains as a tagger or parser does."""
        return False

    @property
    def is_narrow(self) -> bool:
        """Whether a hidden layer has so few neurons that the kernels of `narrow_layer` are worth loading."""
        return False

    @property
    def adds_prior(self) -> bool:
        """Whether its scores already include the weight "prior", as a bias that needs no separate kernel."""
        return False

    @property
    def mixes_rows(self) -> bool:
        """Whether a row's result in training depends on the other rows of its batch, and so on their padding."""
        return False

    @property
    def uses_labels(self) -> bool:
        """Whether `fit` reads labels. If not, the learner does not depend on which tasks are below it."""
        return not self.differentiable

    @abstractmethod
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        """Return all saved arrays of one net that reads `input_widths`. `output_count` is 0 for a layer."""

    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        """Return arrays that are learned from `data` before any gradient step, to replace some `initial_weights`."""
        return {}

    @abstractmethod
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        """Return the last hidden layer and a task's scores for `inputs`, for all the nets stacked in `weights`.

        `step` is None outside training. `get_keys` gives the keys from which dropout masks are hashed.
        """

    def check_saved_weights(self, input_widths: InputWidths, saved_weights: Arrays) -> None:  # noqa: B027
        """Raise a `SpecError` if the learner cannot use `saved_weights`."""
