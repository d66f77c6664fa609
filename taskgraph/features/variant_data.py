"""Everything that one variant needs from its table."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from taskgraph.data.dataset import Dataset
from taskgraph.data.labels import Label
from taskgraph.data.scoring_config import build_scoring_config
from taskgraph.data.targets import Supervision
from taskgraph.data.unit_labels import OutputStructure, infer_output_structure
from taskgraph.features.blocks import Block
from taskgraph.features.encoder_usage import EncoderUsage
from taskgraph.graph.encoder_inputs import DEFAULT_MEMBER_COUNT
from taskgraph.graph.levels import find_word_context_nodes
from taskgraph.graph.plan import Plan, Task
from taskgraph.graph.registry import get_loss
from taskgraph.metrics.validation_metrics import ScoringConfig
from taskgraph.tables.table import Categorical


@dataclass(frozen=True)
class VariantData:
    """A variant's `plan`, with its splits, labels and raw features. Variants of one table share their blocks."""

    plan: Plan
    dataset: Dataset
    labels: dict[str, Label]  # by task
    by: dict[str, Categorical]  # the columns of the option `by`, which break down the scores
    blocks: dict[str, list[Block]] = field(repr=False)  # by `get_input_key`
    candidates: tuple[VariantData, ...] = ()  # one for each candidate of a plan that uses `choose`
    encoders: dict[str, EncoderUsage] = field(default_factory=dict)  # by `pretrained` node
    texts: dict[str, np.ndarray] = field(default_factory=dict, repr=False)  # of the columns that are read as terms

    @property
    def member_count(self) -> int:
        """The number of models averaged in each fold and seed. The default is 1 if an encoder is fine-tuned."""
        usages = (usage for candidate in self.candidates or [self] for usage in candidate.encoders.values())
        tunes_encoder = any(usage.tuning for usage in usages)
        return self.plan.train.members or (1 if tunes_encoder else DEFAULT_MEMBER_COUNT)

    @cached_property
    def word_context_nodes(self) -> set[str]:
        """The names of the nodes that read words in their context."""
        return find_word_context_nodes(self.plan.nodes)

    def get_structure(self, task: str) -> OutputStructure | None:
        """Return the structure that the classes of `task` must form within a unit, such as a tree, if any."""
        rows = self.dataset.folds[-1].training
        return infer_output_structure(self.plan, self.plan.tasks[task], self.labels[task], self.dataset.units, rows)

    def get_supervision(self, task: Task) -> Supervision:
        """Return the label of `task`, with the options that turn it into training targets."""
        options = task.options
        stops_on_metric = any(stage.options.best not in (None, "loss") for stage in self.plan.stages)
        return Supervision(
            self.labels[task.name],
            options.labelled,
            options.balance,
            get_loss(options.loss).is_robust,
            options.get_span("label"),
            self.get_scoring(task.name) if stops_on_metric or self.word_context_nodes else None,
        )

    def get_scoring(self, task: str) -> ScoringConfig:
        """Return how the predictions of `task` are scored."""
        return build_scoring_config(self.plan.tasks[task], self.labels[task])
