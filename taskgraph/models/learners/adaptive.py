"""The learner for `net = auto`. `auto_defaults` chooses its sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, override

import numpy as np
import torch
from torch import Tensor

from taskgraph.graph.plan import Feed
from taskgraph.models.layers import NetInputs, TrainingStep, Weights, apply_affine, apply_dropout, apply_input_layer
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.trees.forest import LEAF_THRESHOLD
from taskgraph.models.trees.rule_features import NODE_COUNT, apply_rules, compute_rule_features, fit_rules
from taskgraph.models.weight_specs import (
    DENSE_GAIN,
    DENSE_STEP,
    SMALL_INIT_GAIN,
    TERMS_STEP,
    Arrays,
    InputWidths,
    Keys,
    WeightSpec,
)
from taskgraph.schema import saved_as

INPUT_INIT_SCALE = 0.1  # of the weights of terms and rules
RULE_GAIN = 0.3  # multiplies the rule features
EMBEDDING_GAIN = 0.5  # the norm of a row of embedding features, as `DENSE_GAIN` is for the others
FEED_GAIN = 2.5  # multiplies predictions; beside a hidden layer, a few probabilities would be learned from slowly
RULE_SAMPLE_ROWS = 10_000  # rows from which the means of the rule features are estimated


@add_learner
@saved_as("Adaptive", hidden="hidden", dropout="dropout", trees="tree_count", kind="kind")
@dataclass(frozen=True)
class AdaptiveLearner(Learner):
    """One hidden layer, or none, over dense features, terms, rules and feeds. A task's feeds also skip the layer."""

    hidden: int
    dropout: float
    tree_count: int  # the trees whose splits become rule features
    kind: Literal["adaptive"] = "adaptive"
    has_scaled_weights: ClassVar = True

    @property
    @override
    def uses_labels(self) -> bool:
        return True

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        specs = {}
        width = self.hidden
        dense_count, term_count, feed_width = input_widths
        if width:
            specs["layer0_bias"] = WeightSpec((width, 1))
        if width and feed_width:
            specs["layer0_feeds"] = WeightSpec((width, feed_width), feed_width**-0.5)
        if term_count:
            specs["layer0_terms"] = WeightSpec((term_count, width), INPUT_INIT_SCALE, step=TERMS_STEP)
        if dense_count:
            specs["layer0_dense"] = WeightSpec((width, dense_count), 1, step=DENSE_STEP)
            specs["dense_gain"] = WeightSpec((1, dense_count), is_trainable=False)
        if dense_count and self.tree_count:
            rule_count = NODE_COUNT * self.tree_count
            specs["layer0_rules"] = WeightSpec((width, rule_count), INPUT_INIT_SCALE / rule_count**0.5, step=DENSE_STEP)
            specs["columns"] = WeightSpec((NODE_COUNT, self.tree_count), is_trainable=False)
            specs["thresholds"] = WeightSpec((NODE_COUNT, self.tree_count), is_trainable=False)
            specs["rule_center"] = WeightSpec((rule_count, 1), is_trainable=False)
        if feed_width:
            specs["feed_gain"] = WeightSpec((feed_width, 1), is_trainable=False)
            specs["feed_shift"] = WeightSpec((feed_width, 1), is_trainable=False)
        for name, fan_in in ("out_feeds", feed_width), ("out_weight", width):
            if output_count and fan_in:
                specs[name] = WeightSpec((output_count, fan_in), SMALL_INIT_GAIN / fan_in**0.5)
        return specs

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        fitted = _compute_feed_scaling(data.feeds) if data.feeds else {}
        if "dense_gain" in initial_weights:
            dense_weight = initial_weights["layer0_dense"]
            fitted |= _compute_dense_scaling(dense_weight, data.features.is_embedding, data.compute_relevance())
        if "columns" in initial_weights:
            fitted |= self._fit_rule_features(data)
        return fitted

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        feeds = None if inputs.feeds is None else _scale_feeds(weights, inputs.feeds)
        scores = None
        if feeds is not None and "out_feeds" in weights:
            scores = apply_affine(None, weights["out_feeds"], feeds)
        if not self.hidden:
            return None, scores
        hidden = apply_input_layer(weights, "layer0", inputs._replace(feeds=feeds))
        if inputs.dense is not None and self.tree_count:
            rules = compute_rule_features(inputs.dense, weights, self.dropout, get_keys, step)
            hidden = torch.baddbmm(hidden, weights["layer0_rules"], rules, alpha=RULE_GAIN)
        hidden = apply_dropout(torch.nn.functional.gelu(hidden), self.dropout, get_keys(0, self.hidden), step)
        if "out_weight" in weights:
            scores = apply_affine(scores, weights["out_weight"], hidden)
        return hidden, scores

    def _fit_rule_features(self, data: TrainingData) -> Arrays:
        """Fit the rule trees. Each list of `data.guide_targets` gets the trees that the lists before it left unused."""
        dense = data.features.dense
        fitting_rows = data.train[~np.isin(data.train, data.validation)]  # `compile` includes validation rows in train
        columns = np.zeros((NODE_COUNT, self.tree_count), np.float32)
        thresholds = np.full((NODE_COUNT, self.tree_count), LEAF_THRESHOLD, np.float32)
        start = 0
        for guides in data.guide_targets:
            if not guides or start >= self.tree_count:
                continue
            max_trees = self.tree_count - start
            new_columns, new_thresholds = fit_rules(dense, guides, fitting_rows, data.validation, max_trees, data.rng)
            stop = start + new_columns.shape[1]
            columns[:, start:stop] = new_columns
            thresholds[:, start:stop] = new_thresholds
            start = stop
        sample = dense[data.train[:: len(data.train) // RULE_SAMPLE_ROWS + 1]].T
        rules = apply_rules(*(torch.from_numpy(array)[None] for array in (sample, columns, thresholds)))
        return {"columns": columns, "thresholds": thresholds, "rule_center": rules[0].numpy().mean(1, keepdims=True)}


def _compute_dense_scaling(weight: np.ndarray, is_embedding: np.ndarray, relevance: np.ndarray) -> Arrays:
    """Return the gains of the dense features from their `relevance`, and the initial `weight` rescaled.

    Embeddings and other features are normalized separately, so that neither dominates. With more features, the
    initial weights are smaller, since they are noise that training must remove.
    """
    relevance = np.where(is_embedding, 1, relevance)
    squares = relevance**2
    squared_norms = np.where(is_embedding, squares[is_embedding].sum(), squares[~is_embedding].sum())[None].clip(1)
    gain = np.where(is_embedding, EMBEDDING_GAIN, DENSE_GAIN) * relevance / np.sqrt(squared_norms)
    scaled_weight = weight * np.minimum(1, 4 / np.sqrt(squared_norms))
    return {"dense_gain": gain.astype(np.float32), "layer0_dense": scaled_weight.astype(np.float32)}


def _compute_feed_scaling(feeds: Sequence[Feed]) -> Arrays:
    """Return the gain and shift that center the predictions among `feeds` and multiply them by `FEED_GAIN`."""
    widths = [feed.width for feed in feeds]
    gain = np.repeat([1 if feed.kind == "hidden" else FEED_GAIN for feed in feeds], widths)
    center = np.repeat([1 / feed.classes if feed.classes else 0 for feed in feeds], widths)
    return {"feed_gain": gain.astype(np.float32)[:, None], "feed_shift": (-center * gain).astype(np.float32)[:, None]}


def _scale_feeds(weights: Weights, feeds: Tensor) -> Tensor:
    stride = len(weights["feed_gain"]) // len(feeds)  # siblings that share their feeds also share the scaling
    return (feeds * weights["feed_gain"][::stride]).add_(weights["feed_shift"][::stride])
