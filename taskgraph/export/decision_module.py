"""The outputs of an export that follow from a task's prediction: its class or its interval."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from taskgraph.export.decoding_modules import decode_tags, decode_tags_causally, decode_trees
from taskgraph.metrics.conformal import compute_interval_bounds
from taskgraph.metrics.decisions import DecisionRule, score_classes
from taskgraph.metrics.decoding import MIN_DECODING_PROBABILITY, compute_transition_scores
from taskgraph.metrics.tag_schemes import parse_tags
from taskgraph.models.segments import UnitBatch, from_sequences, to_sequences
from taskgraph.models.trained_model import TaskOutput

DESCRIPTIONS = {
    "low": "the low ends of the intervals",
    "high": "the high ends of the intervals",
    "class": "indices into `classes`, from 0",
    "position": "the position of the chosen row in its unit, from 1, or 0 for none",
}


class DecisionModule(nn.Module):
    """A traceable equivalent of the `decision` rule of `task`."""

    class_weights: Tensor
    threshold: Tensor | None
    interval: Tensor | None
    transition_scores: Tensor | None

    def __init__(self, task: str, output: TaskOutput, decision: DecisionRule) -> None:
        super().__init__()
        self.task = task
        self.output = output
        self.decision = decision
        self.structure = output.structure if output.structure and output.structure.strict else None
        for name in "class_weights", "threshold", "interval":
            array = getattr(decision, name)
            self.register_buffer(name, None if array is None else torch.tensor(array, dtype=torch.float32))
        transition_scores = None
        if self.structure and self.structure.kind == "spans" and (tag_set := parse_tags(output.classes)):
            allowed = tag_set.compute_transitions(self.structure.scheme)
            transition_scores = torch.tensor(compute_transition_scores(allowed), dtype=torch.float64)
        self.register_buffer("transition_scores", transition_scores)
        self.parts = self._list_parts()

    def forward(self, predictions: Tensor, units: UnitBatch | None) -> dict[str, Tensor]:
        """Return the outputs by name, from `predictions` of shape (row, label column, class)."""
        outputs = {}
        if self.interval is not None:
            outputs["low"], outputs["high"] = compute_interval_bounds(predictions[..., 0], self.interval)
        if "class" in self.parts:
            is_positive_class = torch.arange(predictions.shape[2]) == (self.decision.positive or 0)
            scores = score_classes(predictions, self.class_weights, self.threshold, is_positive_class)
            outputs = self._decode(scores[:, 0], units) if units and self.structure else {"class": scores.argmax(2)}
        has_columns = len(self.output.columns) > 1
        return {f"{self.task}:{part}": outputs[part] if has_columns else outputs[part][:, 0] for part in self.parts}

    def describe(self) -> list[dict[str, Any]]:
        """Return the description of each output, in order."""
        output = self.output
        shape = ["rows", len(output.columns)] if len(output.columns) > 1 else ["rows"]
        common = {"task": self.task, "type": "int64" if output.classes else "float32", "shape": shape}
        descriptions = {
            part: {"name": f"{self.task}:{part}", **common, "labels": output.columns, "holds": DESCRIPTIONS[part]}
            for part in self.parts
        }
        if "class" in descriptions:
            descriptions["class"]["classes"] = output.classes
        if self.decision.threshold is not None and self.decision.positive is not None:
            descriptions["class"]["positive"] = output.classes[self.decision.positive]
            descriptions["class"]["thresholds"] = self.decision.threshold.tolist()
        return list(descriptions.values())

    def _list_parts(self) -> list[str]:
        """Return the suffixes of the outputs. There is no `class` where it is always the most probable one."""
        if not self.output.classes:
            return [] if self.interval is None else ["low", "high"]
        if self.structure:
            return ["class"] if self.structure.kind == "spans" else ["class", "position"]
        is_weighted = self.decision.class_weights is not None and np.size(self.decision.class_weights) > 1
        return ["class"] if is_weighted or self.threshold is not None else []

    def _decode(self, scores: Tensor, units: UnitBatch) -> dict[str, Tensor]:
        """Return the (row, 1) outputs of a task whose classes are chosen by sequence, from (row, class) `scores`."""
        assert self.structure
        level = self.structure.level
        (sequences,) = units.sequences[level, self.structure.context]
        if level:
            scores = scores.index_select(0, units.unit_starts[level])
        log_probabilities = to_sequences(scores.clamp(min=MIN_DECODING_PROBABILITY).double().log(), sequences)
        if self.transition_scores is not None:
            decode = decode_tags_causally if self.structure.causal else decode_tags
            classes = decode(log_probabilities, sequences >= 0, self.transition_scores)
        elif self.structure.kind == "tree":
            classes = decode_trees(log_probabilities, sequences >= 0)
        else:
            classes = log_probabilities.argmax(2)
        outputs = {"class": classes}
        if "position" in self.parts:
            distances = classes - scores.shape[1] // 2
            outputs["position"] = torch.where(distances == 0, 0, torch.arange(sequences.shape[1]) + 1 + distances)
        for part, values in outputs.items():
            values = from_sequences([values[:, :, None]], [sequences], scores.shape[0])
            outputs[part] = values.index_select(0, units.codes[level]) if level else values
        return outputs
