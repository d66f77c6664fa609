"""The learners for `context`: an LSTM along each unit's rows, and the word embedding that feeds it."""

from dataclasses import dataclass
from typing import ClassVar, Literal, override

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from taskgraph.models.layers import NetInputs, SparseRows, TrainingStep, Weights, apply_dropout, apply_input_layer
from taskgraph.models.learners.base_learner import Learner, LearnerOutputs, TrainingData
from taskgraph.models.learners.learner_registry import add_learner
from taskgraph.models.segments import from_sequences, to_sequences
from taskgraph.models.weight_specs import Arrays, InputWidths, Keys, WeightSpec
from taskgraph.schema import saved_as

EMBEDDING_INIT_SCALE = 0.1
EMBEDDING_GAIN = 3  # a word's few terms are rarely seen, so each step must move them further
TERM_DROPOUT = 0.2  # trains the net for out-of-vocabulary words


@add_learner
@saved_as(
    "Recurrent",
    width="width",
    layers="layer_count",
    causal="is_causal",
    dropout="dropout",
    passed="skip_width",
    words="reads_words",
    kind="kind",
)
@dataclass(frozen=True)
class RecurrentLearner(Learner):
    """An LSTM that is bidirectional unless it `is_causal`."""

    width: int  # of each direction
    layer_count: int
    is_causal: bool
    dropout: float
    skip_width: int  # the width of its feeds, if they are concatenated to its output; else 0
    reads_words: bool
    kind: Literal["recurrent"] = "recurrent"
    stackable: ClassVar = False
    replayable: ClassVar = False
    needs_sequences: ClassVar = True

    @property
    def directions(self) -> tuple[str, ...]:
        """The prefixes of the weights of each direction."""
        return ("forward",) if self.is_causal else ("forward", "backward")

    @property
    @override
    def is_word_context(self) -> bool:
        return self.reads_words

    @property
    @override
    def hidden(self) -> int:
        return self.width * len(self.directions) + self.skip_width

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        specs = {}
        gate_width = 4 * self.width
        for layer_index in range(self.layer_count):
            fan_in = self.width * len(self.directions) if layer_index else input_widths.feeds
            for direction in self.directions:
                name = f"{direction}{layer_index}"
                specs[f"{name}_input"] = WeightSpec((gate_width, fan_in), (3 / fan_in) ** 0.5)
                specs[f"{name}_state"] = WeightSpec((gate_width, self.width), self.width**-0.5)
                specs[f"{name}_bias"] = WeightSpec((gate_width,))
        return specs

    @override
    def fit(self, initial_weights: Arrays, data: TrainingData) -> Arrays:
        """Set the bias of the forget gate, which is torch's second, to 1, so that a layer starts by remembering."""
        bias = np.repeat(np.array([0, 1, 0, 0], np.float32), self.width)
        return {name: bias for name in initial_weights if name.endswith("_bias")}

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        assert inputs.feeds is not None
        assert inputs.segments
        hidden = inputs.feeds
        buckets = inputs.segments.sequences
        for layer_index in range(self.layer_count):
            states_by_net = [
                [self._run_layer(weights, layer_index, net_index, x, bucket) for bucket in buckets]
                for net_index, x in enumerate(hidden.unbind())
            ]
            hidden = torch.stack([from_sequences(states, buckets, hidden.shape[2]) for states in states_by_net]).mT
            hidden = apply_dropout(hidden, self.dropout, get_keys(layer_index, hidden.shape[1]), step)
        if self.skip_width:
            hidden = torch.cat([hidden, inputs.feeds], 1)
        return hidden, None

    def _run_layer(self, weights: Weights, layer_index: int, net_index: int, x: Tensor, bucket: Tensor) -> Tensor:
        """Run one net's layer on `x`, (feature, row), along `bucket`, and return (sequence, position, feature).

        In both directions the padding comes last, where it affects no row.
        """
        sequences = to_sequences(x.T.contiguous(), bucket)
        forward = self._run_lstm(weights, f"forward{layer_index}", net_index, sequences)
        if self.is_causal:
            return forward
        sequence_count, max_length = bucket.shape
        lengths = (bucket >= 0).sum(1, keepdim=True)
        reversed_positions = (lengths - 1 - torch.arange(max_length, device=x.device)).clamp(min=0)
        reversal = reversed_positions + max_length * torch.arange(sequence_count, device=x.device)[:, None]
        reversed_sequences = to_sequences(sequences.flatten(0, 1), reversal)
        backward = self._run_lstm(weights, f"backward{layer_index}", net_index, reversed_sequences)
        return torch.cat([forward, to_sequences(backward.flatten(0, 1), reversal)], 2)

    def _run_lstm(self, weights: Weights, name: str, net_index: int, x: Tensor) -> Tensor:
        input_weight, state_weight, bias = (weights[f"{name}_{part}"][net_index] for part in ("input", "state", "bias"))
        zero_state = x.new_zeros(1, x.shape[0], self.width)
        parameters = [input_weight, state_weight, bias, torch.zeros_like(bias)]
        is_training = torch.is_grad_enabled() and (x.requires_grad or input_weight.requires_grad)
        # The flags are has_biases, num_layers, dropout, train, bidirectional and batch_first.
        return torch.lstm(x, (zero_state, zero_state), parameters, True, 1, 0.0, is_training, False, True)[0]


@add_learner
@saved_as("Spelling", hidden="hidden", dropout="dropout", kind="kind")
@dataclass(frozen=True)
class WordEmbeddingLearner(Learner):
    """Embeds a word as the sum of the embeddings of its terms."""

    hidden: int
    dropout: float
    kind: Literal["spelling"] = "spelling"
    stackable: ClassVar = False
    replayable: ClassVar = False

    @override
    def declare_weights(self, input_widths: InputWidths, output_count: int) -> dict[str, WeightSpec]:
        shapes = {"word_dense": (self.hidden, input_widths.dense), "word_terms": (input_widths.terms, self.hidden)}
        return {name: WeightSpec(shape, EMBEDDING_INIT_SCALE) for name, shape in shapes.items() if min(shape)}

    @override
    def predict(self, weights: Weights, inputs: NetInputs, step: TrainingStep | None, get_keys: Keys) -> LearnerOutputs:
        if step and isinstance(inputs.terms, SparseRows):
            seed = step.derive_seed(get_keys(1, 1)[0, 0])
            inputs = inputs._replace(terms=_drop_terms(inputs.terms, seed))
        embeddings = apply_input_layer(weights, "word", inputs) * EMBEDDING_GAIN
        return apply_dropout(embeddings, self.dropout, get_keys(0, self.hidden), step), None


def _drop_terms(terms: SparseRows, seed: int) -> SparseRows:
    """Apply dropout at `TERM_DROPOUT` to the entries of `terms`."""
    matrix = terms.matrix
    is_kept = np.random.default_rng(seed).random(matrix.nnz, np.float32) >= TERM_DROPOUT
    entries = matrix.data * is_kept / (1 - TERM_DROPOUT)
    return SparseRows(sparse.csr_array((entries, matrix.indices, matrix.indptr), matrix.shape), terms.template)
