"""The learner for `net = trees(...)`: gradient-boosted trees, trained by LightGBM."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np
import torch

from taskgraph.graph.options.node_options import Trees
from taskgraph.models.heads import Head
from taskgraph.models.layers import NetInputs, TrainingStep, Weights
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs, NodeContext, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.learners.log_link import (
    TWEEDIE_POWER,
    apply_inverse_link,
    declare_link_weights,
    fit_link,
    supports_log_link,
)
from taskgraph.models.trees.bitwise_forest import BLOCK_ROWS
from taskgraph.models.trees.boosting import BoostingData, fit_boosted_trees
from taskgraph.models.trees.forest import FOREST_ARRAYS, Tree, pack_trees, sum_trees
from taskgraph.models.trees.term_columns import fit_term_columns
from taskgraph.models.weight_specs import Arrays, InputWidths, Keys, WeightSpec
from taskgraph.runtime.memmap import get_memmap_directory
from taskgraph.schema import saved_as

BASE_LEARNING_RATE = 0.07
MAX_LEARNING_RATE = 0.2
LARGE_PROBLEM_SIZE = 20_000  # rows times outputs; above this, trees are expensive enough to justify a higher rate
RANDOM_CUTS_RATE_FACTOR = 1.6  # each tree with random thresholds learns less
FEATURE_FRACTION = 0.6
MAX_FEATURES_PER_TREE = 150
MAX_MIN_LEAF_FRACTION = 0.05  # of the rows; it caps `leaf_rows`, so that a small table can still be split
MAX_SAMPLE_BYTES = 300_000_000  # LightGBM's memory budget when the table does not fit in memory
BYTES_PER_OUTPUT = 50  # of that budget, for each row and output
TERM_ARRAYS = {"term_slots": 2, "term_values": 2, "term_columns": 1}  # the number of dimensions of each


@add_learner
@saved_as(
    "Trees",
    head="head",
    rate="rate",
    rounds="rounds",
    leaves="leaves",
    depth="depth",
    leaf_rows="leaf_rows",
    column_share="column_share",
    row_share="row_share",
    l2="l2",
    random_cuts="random_cuts",
    level_means="uses_target_encoding",
    kind="kind",
)
@dataclass(frozen=True)
class BoostedTreesLearner(Learner):
    """Boosted trees, with the fields of the `Trees` options.

    Feature indices count the feeds, then the dense features. Columns that are derived from terms have negative indices.
    """

    head: Head
    rate: float | None
    rounds: int
    leaves: int
    depth: int
    leaf_rows: int
    column_share: float | None
    row_share: float
    l2: float
    random_cuts: bool
    uses_target_encoding: bool = True
    kind: Literal["trees"] = "trees"
    option_types: ClassVar = (Trees,)
    differentiable: ClassVar = False
    replayable: ClassVar = False
    min_inference_rows: ClassVar = BLOCK_ROWS

    @override
    @classmethod
    def from_options(cls, options: Trees, context: NodeContext) -> Learner:
        assert context.head
        return cls(context.head, **dict(options))

    @property
    @override
    def hidden(self) -> int:
        return 0

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        dimension_counts = FOREST_ARRAYS | (TERM_ARRAYS if input_widths.terms else {})
        specs = {
            name: WeightSpec((0,) * dimension_count, is_trainable=False, has_fitted_shape=True)
            for name, dimension_count in dimension_counts.items()
        }
        return specs | declare_link_weights(self.head)

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        assert data.feed_values is not None
        (targets,) = data.guide_targets[0]
        fitted = fit_link(targets, data.train) if supports_log_link(self.head) else {}
        validation = data.validation[targets.is_present[data.validation]]
        train = data.train[targets.is_present[data.train]]
        if get_memmap_directory():
            train, validation = self._subsample_rows(train, validation, data)
        rows = np.concatenate([train, validation])
        features = np.hstack([data.feed_values[rows], data.features.dense[rows]], dtype=np.float32)
        dense_width = features.shape[1]
        if data.features.terms.shape[1] and len(train):
            slots, values, term_features = fit_term_columns(data, train, validation, self.uses_target_encoding)
            fitted["term_slots"] = slots
            fitted["term_values"] = values
            fitted["term_columns"] = np.zeros(term_features.shape[1], np.float32)  # only its length is used
            features = np.hstack([features, term_features])

        is_train = np.arange(len(rows)) < len(train)
        trees_by_output: list[list[Tree]] = []
        for column, prior in enumerate(initial_weights["prior"].reshape(self.head.column_count, -1)):
            labels = targets.values[rows, column]
            sample_weights = targets.weights[rows, column]
            parameters = self._build_parameters(len(train), features.shape[1], int(data.rng.integers(1 << 31)))
            variation = fitted["spread"][column, 0] if "spread" in fitted else 0
            if variation:
                labels = (1 + variation * labels).clip(0)  # as multiples of their mean
                parameters |= {"objective": "tweedie", "tweedie_variance_power": TWEEDIE_POWER}
            is_labeled = sample_weights > 0
            train_data, validation_data = (
                BoostingData(features[mask], labels[mask], sample_weights[mask])
                for mask in (is_train & is_labeled, ~is_train & is_labeled)
            )
            trees_by_output += fit_boosted_trees(parameters, self.rounds, self.head, prior, train_data, validation_data)
        forest = pack_trees(trees_by_output)
        feature_indices = forest["feature"]
        forest["feature"] = np.where(feature_indices < dense_width, feature_indices, dense_width - 1 - feature_indices)
        return fitted | forest

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        net_count = len(weights["roots"])
        parts = [part for part in (inputs.feeds, inputs.dense) if part is not None]
        if inputs.terms is not None:
            width = weights["term_columns"].shape[1]
            parts.append(inputs.terms.scatter_add(width - 1 - weights["term_slots"], weights["term_values"], width))
        parts = [
            part if len(part) == net_count else part.repeat_interleave(net_count // len(part), 0) for part in parts
        ]
        scores = sum_trees(weights, torch.cat(parts, 1) if len(parts) > 1 else parts[0], self.depth)
        if not supports_log_link(self.head):
            return None, scores
        return None, torch.where(weights["spread"] > 0, apply_inverse_link(weights, scores), scores)

    def _subsample_rows(self, train: np.ndarray, validation: np.ndarray, data: TrainingData) -> list[np.ndarray]:
        """Sample `train` and `validation` down to `MAX_SAMPLE_BYTES`, since LightGBM holds its rows in memory."""
        column_count = data.features.dense.shape[1] + sum(feed.width for feed in data.feeds)
        row_bytes = 2 * column_count + BYTES_PER_OUTPUT * self.head.outputs_per_column
        fraction = MAX_SAMPLE_BYTES / row_bytes / max(len(train) + len(validation), 1)
        if fraction >= 1:
            return [train, validation]
        return [rows[data.rng.random(len(rows)) < fraction] for rows in (train, validation)]

    def _build_parameters(self, row_count: int, column_count: int, seed: int) -> dict[str, Any]:
        """Return LightGBM's parameters for data of this shape. They have no objective if LightGBM lacks the loss."""
        default_rate = BASE_LEARNING_RATE * max(1, row_count * self.head.width / LARGE_PROBLEM_SIZE) ** 0.3
        if self.random_cuts:
            default_rate *= RANDOM_CUTS_RATE_FACTOR
        parameters: dict[str, Any] = {
            "learning_rate": self.rate or min(MAX_LEARNING_RATE, default_rate),
            "num_leaves": self.leaves,
            "max_depth": self.depth,
            "min_data_in_leaf": min(self.leaf_rows, max(1, int(MAX_MIN_LEAF_FRACTION * row_count))),
            "feature_fraction": self.column_share or min(FEATURE_FRACTION, MAX_FEATURES_PER_TREE / column_count),
            "bagging_fraction": self.row_share,
            "bagging_freq": 1,
            "lambda_l2": self.l2,
            "extra_trees": self.random_cuts,
            "seed": seed,
        }
        if objective := self.head.loss_function.get_lightgbm_objective(self.head.class_count):
            parameters["objective"] = objective
            if not self.head.class_count:
                parameters["metric"] = objective  # early stopping keeps the task's loss under a log link
                parameters["alpha"] = 1  # Huber's delta, as in torch
        return parameters
