"""The learners for `loss = pointer`, `loss = tree` and `at`.

A pointer's classes are the signed distances to a row, from -`max_distance` to `max_distance`. Distance 0 means no row.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, override

import torch
from torch import Tensor
from torch.nn.functional import gelu

from taskgraph.models.layers import NetInputs, TrainingStep, Weights, apply_affine, apply_dropout
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.segments import Segments, from_sequences, to_feature_major, to_row_major, to_sequences
from taskgraph.models.weight_specs import SMALL_INIT_GAIN, InputWidths, Keys, WeightSpec
from taskgraph.schema import saved_as

MASKED_SCORE = -1e4  # for a distance that leaves the sequence
DISTANCE_BINS = (1, 2, 3, 4, 6, 9, 14, 22)  # the smallest absolute distance of each bin


@add_learner
@saved_as(
    "Pointer",
    hidden="hidden",
    width="width",
    reach="max_distance",
    dropout="dropout",
    causal="is_causal",
    tree="is_tree",
    kind="kind",
)
@dataclass(frozen=True)
class PointerLearner(Learner):
    """Scores each pair of a sequence's rows, as in Dozat and Manning (2017), and adds a score for their distance."""

    hidden: int  # the width of its feeds, which it passes on as its hidden layer
    width: int  # of a row's vector in each role: as the source of a pointer, and as its target
    max_distance: int
    dropout: float
    is_causal: bool
    is_tree: bool
    kind: Literal["pointer"] = "pointer"
    is_pointer: ClassVar = True
    stackable: ClassVar = False
    replayable: ClassVar = False
    needs_sequences: ClassVar = True

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        return {
            "roles_weight": WeightSpec((2 * self.width, input_widths.feeds), (3 / input_widths.feeds) ** 0.5),
            "roles_bias": WeightSpec((2 * self.width, 1)),
            "pair_weight": WeightSpec((self.width, self.width), SMALL_INIT_GAIN / self.width),
            "pair_bias": WeightSpec((self.width, 1)),
            "distance_weight": WeightSpec((2 * len(DISTANCE_BINS) + 1, self.width), SMALL_INIT_GAIN / self.width),
        }

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        assert inputs.feeds is not None
        assert inputs.segments
        roles = gelu(apply_affine(weights["roles_bias"], weights["roles_weight"], inputs.feeds))
        sources, targets = apply_dropout(roles, self.dropout, get_keys(0, 2 * self.width), step).chunk(2, 1)
        queries = apply_affine(weights["pair_bias"], weights["pair_weight"], sources) * self.width**-0.5
        net_count = roles.shape[0]
        buckets = inputs.segments.sequences
        distances = torch.arange(-self.max_distance, self.max_distance + 1, device=roles.device)
        bucket_scores = [
            self._score_pairs(to_row_major(queries), to_row_major(targets), net_count, bucket, distances)
            for bucket in buckets
        ]
        pair_scores = to_feature_major(from_sequences(bucket_scores, buckets, roles.shape[2]), net_count)
        signed_bins = (distances.abs()[:, None] >= distances.new_tensor(DISTANCE_BINS)).sum(1) * distances.sign()
        bin_scores = apply_affine(None, weights["distance_weight"], sources)
        return inputs.feeds, bin_scores.index_select(1, signed_bins + len(DISTANCE_BINS)) + pair_scores

    def _score_pairs(self, queries: Tensor, keys: Tensor, net_count: int, bucket: Tensor, distances: Tensor) -> Tensor:
        """Return the dot products of `queries` with the `keys` at `distances`: (sequence, position, net x distance)."""
        queries, keys = (to_sequences(x, bucket).unflatten(2, (net_count, -1)).transpose(1, 2) for x in (queries, keys))
        positions = torch.arange(bucket.shape[1], device=bucket.device)[:, None] + distances
        lengths = (bucket >= 0).sum(1)[:, None, None, None]
        is_allowed = distances < 0 if self.is_causal else distances != 0
        is_valid = (positions >= 0) & (positions < lengths) & is_allowed
        scores = (queries @ keys.mT).gather(3, (positions * is_valid).expand(-1, net_count, -1, -1))
        return torch.where(is_valid, scores, MASKED_SCORE * (distances != 0)).transpose(1, 2).flatten(2)

    def select_class(self, outputs: Tensor, segments: Segments) -> Tensor:
        """Return the most probable class of `outputs`, as (net, 1, row).

        In a tree, each of `segments` has one root: the row with the largest margin for "no row".
        """
        if not self.is_tree:
            return outputs.argmax(1, keepdim=True).to(outputs.dtype)
        is_root_class = torch.arange(outputs.shape[1], device=outputs.device)[:, None] == self.max_distance
        best_scores, best_classes = torch.where(is_root_class, -torch.inf, outputs).max(1, keepdim=True)
        root_margins = to_row_major(outputs[:, self.max_distance, None] - best_scores)
        is_root = to_feature_major(segments.is_argmax(root_margins), outputs.shape[0])
        return torch.where(is_root, self.max_distance, best_classes).to(outputs.dtype)


@add_learner
@saved_as("PointedRow", width="width", reach="max_distance", kind="kind")
@dataclass(frozen=True)
class PointerGatherLearner(Learner):
    """Gives its second feed at the row that its first feed, a pointer's class, selects, and a flag for no row."""

    width: int  # of the second feed
    max_distance: int
    kind: Literal["pointed_row"] = "pointed_row"
    stackable: ClassVar = False
    replayable: ClassVar = False
    needs_sequences: ClassVar = True

    @property
    @override
    def hidden(self) -> int:
        return self.width + 1

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        return {}

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        assert inputs.feeds is not None
        assert inputs.segments
        distances = to_row_major(inputs.feeds[:, :1]).round().long() - self.max_distance  # (row, net)
        buckets = inputs.segments.sequences
        bucket_rows = []
        for bucket in buckets:
            positions = to_sequences(distances, bucket) + torch.arange(bucket.shape[1], device=bucket.device)[:, None]
            positions = positions.clamp(0, bucket.shape[1] - 1)
            bucket_rows.append(bucket[..., None].expand_as(positions).gather(1, positions))
        selected_rows = from_sequences(bucket_rows, buckets, distances.shape[0]).clamp(min=0)
        gathered = [
            net_feeds.T.contiguous().index_select(0, rows)
            for net_feeds, rows in zip(inputs.feeds[:, 1:], selected_rows.T, strict=True)
        ]
        has_no_row = distances.T[:, None] == 0
        return torch.cat([torch.stack(gathered).mT * ~has_no_row, has_no_row.to(inputs.feeds.dtype)], 1), None
