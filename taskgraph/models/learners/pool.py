"""The learner that pools a feed over each unit, for a node that has one output for the unit."""

from dataclasses import dataclass
from typing import ClassVar, Literal, override

import torch
from torch import Tensor

from taskgraph.models.layers import NetInputs, TrainingStep, Weights, apply_dropout
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.segment_pooling import pool_tensor
from taskgraph.models.segments import Segments, to_feature_major, to_row_major
from taskgraph.models.weight_specs import InputWidths, Keys, WeightSpec
from taskgraph.schema import saved_as

AUTO_POOLINGS = ("attention", "max")  # `pooling = auto`: a feed may matter in many rows, or in any one
ATTENTION_WIDTH = 16
ROW_DROPOUT = 0.4
DROPPED_ROW_PENALTY = 1e4  # subtracted from a dropped row, so that neither attention nor the maximum selects it


@add_learner
@saved_as(
    "Pool", width="width", kinds="kinds", size="typical_unit_size", centred="centered", dropout="dropout", kind="kind"
)
@dataclass(frozen=True)
class PoolingLearner(Learner):
    """Gives each row the pooled features of its unit, concatenated over `kinds`."""

    width: int  # of the feed
    kinds: tuple[str, ...]
    typical_unit_size: int  # in rows; sums are divided by it, to have the scale of the other feeds
    # Whether to subtract each result's mean over features. Hidden features are mostly positive, and with that common
    # component a step on all of a reader's weights would overshoot.
    centered: bool = False
    dropout: float = 0  # the fraction of a unit's rows that a training step omits from attention and the maximum
    kind: Literal["pool"] = "pool"
    stackable: ClassVar = False
    replayable: ClassVar = False

    @property
    @override
    def hidden(self) -> int:
        return self.width * len(self.kinds)

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        if "attention" not in self.kinds:
            return {}
        return {
            "key_weight": WeightSpec((ATTENTION_WIDTH, self.width), self.width**-0.5),
            "query": WeightSpec((1, ATTENTION_WIDTH)),  # zeros, so attention starts as the mean
        }

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        segments = inputs.segments
        assert inputs.feeds is not None
        assert segments
        net_count = inputs.feeds.shape[0]
        rows = to_row_major(inputs.feeds)
        penalty = rows.new_zeros(rows.shape[0], net_count)
        if step and self.dropout:
            mask = to_row_major(apply_dropout(torch.ones_like(inputs.feeds[:, :1]), self.dropout, get_keys(0, 1), step))
            penalty = DROPPED_ROW_PENALTY * ((mask == 0) & (segments.broadcast(segments.sum(mask)) > 0))
        parts = [self._pool(kind, weights, rows, penalty, segments) for kind in self.kinds]
        parts = [part.unflatten(1, (net_count, -1)) for part in parts]
        if self.centered:
            parts = [part - part.mean(2, keepdim=True) for part in parts]
        return to_feature_major(segments.broadcast(torch.cat(parts, 2).flatten(1)), net_count), None

    def _pool(self, kind: str, weights: Weights, rows: Tensor, penalty: Tensor, segments: Segments) -> Tensor:
        """Pool `rows`, (row, net x feature), by `kind`, to (unit, net x feature). `penalty` is (row, net)."""
        rows_by_net = rows.unflatten(1, (penalty.shape[1], -1))
        if kind == "max":
            return pool_tensor((rows_by_net - penalty[..., None]).flatten(1), segments, kind)
        if kind != "attention":
            pooled = pool_tensor(rows, segments, kind)
            return pooled / self.typical_unit_size if kind == "sum" else pooled
        keys = rows_by_net.transpose(0, 1) @ weights["key_weight"].mT
        logits = (keys.tanh() @ weights["query"].mT)[..., 0].T - penalty
        attention = (logits - segments.broadcast(segments.max(logits.detach()))).exp()
        attention = attention / segments.broadcast(segments.sum(attention))
        return segments.sum((rows_by_net * attention[..., None]).flatten(1))
