"""Compile a spec to an ordinary `nn.Module`, for a user's own training loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor, nn

from taskgraph.api.saved_run import emit_warnings
from taskgraph.data.replica import Replica, ReplicaId
from taskgraph.diagnostics import make_error
from taskgraph.encoders.padding import PaddedItems
from taskgraph.export.encoder_ports import concatenate_padded, pad_encoder_inputs
from taskgraph.features.blocks import Matrix
from taskgraph.features.prepare import prepare_variants
from taskgraph.features.preprocessor import Preprocessor
from taskgraph.graph.levels import collect_levels
from taskgraph.graph.plan import Plan, Spec, format_setting, has_trees
from taskgraph.inference.ensemble import Ensemble
from taskgraph.inference.given_labels import read_given_labels
from taskgraph.inference.table_prediction import iter_input_tables
from taskgraph.models.compiler import compile_plan
from taskgraph.models.dense_network import DenseNetwork, OutputTransform, squeeze_output
from taskgraph.models.trained_model import Architecture, TaskOutput
from taskgraph.models.weight_specs import InputWidths
from taskgraph.storage.architecture_file import dump_architecture, load_architecture
from taskgraph.storage.model_files import collect_layouts, get_relative_join_paths
from taskgraph.tables.table import Table
from taskgraph.training.trainer import Trainer

Batch = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class EncodedDataset(torch.utils.data.Dataset[Batch]):
    """Encoded rows, indexed by an integer, a slice or a list of integers.

    Each item is a dict of tensors. Sparse term matrices are made dense only for the requested rows.
    """

    matrices: Mapping[str, Matrix]
    row_count: int

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, index: Any) -> dict[str, Tensor]:
        rows = np.arange(self.row_count)[index] if isinstance(index, slice) else np.asarray(index)
        batch = {}
        for name, matrix in self.matrices.items():
            values: Any = matrix[rows.reshape(-1)]
            if sparse.issparse(values):
                values = values.toarray()
            batch[name] = torch.from_numpy(values if rows.ndim else values[0])
        return batch


class CompiledGraph(nn.Module):
    """The nets of one variant as a module.

    `module(batch)` returns each task's probabilities or values, and `module.loss(batch)` the loss to minimize.
    """

    def __init__(self, ensemble: Ensemble, input_widths: Mapping[str, InputWidths]) -> None:
        super().__init__()
        (member,) = ensemble.members
        self._ensemble = ensemble
        self._nets = ensemble.architecture.nets
        self._outputs = ensemble.architecture.outputs
        # Nets that read the same features share a tensor, which is named after the first of them.
        self._tensor_names = {net.inputs: name for name, net in reversed(self._nets.items())}
        self.nets = DenseNetwork(self._nets, input_widths, [member.weights])
        for task in self._outputs:
            self.add_module(f"labels_{task}", OutputTransform(self._nets[task].head, [member.labels[task]]))

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        """The classes of each classification task, in the order of its probabilities."""
        return {task: output.classes for task, output in self._outputs.items() if output.classes}

    def encode(self, data: pd.DataFrame | str | Path) -> EncodedDataset:
        """Encode the features of `data`, and the labels whose columns it has."""
        source = Path(data) if isinstance(data, str) else data
        label_columns = [column for output in self._outputs.values() for column in output.columns]
        matrix_parts: dict[str, list[Any]] = {}
        row_count = 0
        for table in iter_input_tables(self._ensemble, source, label_columns, {}):
            for name, matrix in (self._encode_features(table) | self._encode_labels(table)).items():
                if matrix.shape[-1]:
                    matrix_parts.setdefault(name, []).append(matrix)
            row_count += len(table)
        matrices = {
            name: sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else concatenate_padded(parts)
            for name, parts in matrix_parts.items()
        }
        return EncodedDataset(matrices, row_count)

    @override
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        outputs = self._compute_outputs(batch)
        predictions = {}
        for task in self._outputs:
            member_predictions = self.get_submodule(f"labels_{task}")(outputs[task])
            predictions[task] = squeeze_output(self._nets[task].head, member_predictions[0])
        return predictions

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return each task's mean loss over the rows of `batch` that have its label.

        The branches of an `each` are named `task/feed`.
        """
        losses = {}
        for name, outputs in self._compute_outputs(batch).items():
            task = name.partition("/")[0]
            head = self._nets[name].head
            if not head or f"label:{task}" not in batch:
                continue
            center, scale = self.get_buffer(f"labels_{task}.scales")[0]
            targets = ((batch[f"label:{task}"].to(outputs) - center) / scale).T[None].contiguous()
            is_labeled = ~targets.isnan()
            row_losses = head.compute_row_losses(outputs, targets.nan_to_num())
            losses[name] = (row_losses * is_labeled).sum() / is_labeled.sum().clamp(min=1)
        return losses

    def loss(self, batch: Batch) -> Tensor:
        """Return the mean of `losses(batch)`, weighted by each task's `weight`, which defaults to 1."""
        losses = self.losses(batch)
        if not losses:
            raise ValueError("the batch has no column of labels")
        weights = {name: self._ensemble.plan.tasks[name.partition("/")[0]].options.weight or 1 for name in losses}
        return torch.stack([loss * weights[name] for name, loss in losses.items()]).sum() / sum(weights.values())

    def _encode_features(self, table: Table) -> dict[str, Matrix]:
        """Return the dense features, terms and encoder inputs of `table`, by batch key."""
        ensemble = self._ensemble
        preprocessor = Preprocessor(ensemble.read_blocks(table), len(table), ensemble.members[0].features)
        matrices: dict[str, Matrix] = {}
        for feature_set, name in self._tensor_names.items():
            features = preprocessor.transform(feature_set)
            matrices[f"dense:{name}"] = features.dense
            matrices[f"terms:{name}"] = features.terms
            if features.items is not None:
                padded = pad_encoder_inputs(ensemble, table, ensemble.layouts[feature_set.inputs[0]][0])
                matrices[f"pieces:{name}"] = padded.pieces.numpy()
                matrices[f"lengths:{name}"] = padded.lengths.numpy()
        return matrices

    def _encode_labels(self, table: Table) -> dict[str, Matrix]:
        """Return the labels of the tasks whose columns `table` has, by batch key."""
        matrices: dict[str, Matrix] = {}
        for task, output in self._outputs.items():
            if all(column in table for column in output.columns):
                get_labels = read_given_labels(table, self._ensemble.plan.tasks[task], output)
                medians = self._ensemble.members[0].labels[task].get("medians")
                matrices[f"label:{task}"] = get_labels(slice(None), medians).astype(np.float32)
        return matrices

    def _compute_outputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return the raw outputs of each net for `batch`, as (1, output, row)."""
        parameter = next(self.parameters())
        tensors = {
            key: tensor.to(parameter).T[None] for key, tensor in batch.items() if key.startswith(("dense:", "terms:"))
        }
        features = {}
        encoder_inputs = {}
        for name, net in self._nets.items():
            tensor_name = self._tensor_names[net.inputs]
            features[name] = (tensors.get(f"dense:{tensor_name}"), tensors.get(f"terms:{tensor_name}"))
            if f"pieces:{tensor_name}" in batch:
                pieces = batch[f"pieces:{tensor_name}"].to(parameter.device)
                lengths = batch[f"lengths:{tensor_name}"].to(parameter.device)
                encoder_inputs[name] = PaddedItems(pieces, lengths).trim()
        return self.nets(features, encoder_inputs)


def compile_graph(spec: Spec, plan: Plan, frame: pd.DataFrame | None, seed: int) -> CompiledGraph:
    """Build the untrained module of `plan`, with features fitted on all of `frame` and weights drawn from `seed`.

    If `frame` is None, the table that `spec` names is read.
    """
    _check_compilable(plan)
    (data,), warnings = prepare_variants(spec, [plan], frame)
    emit_warnings(warnings)
    nets = compile_plan(data)
    replica = Replica(data.dataset, ReplicaId(0, seed, 0))
    replica.train = np.union1d(replica.train, replica.validation)  # validation is up to the user's loop
    trainer = Trainer(data.blocks, torch.zeros(()))
    outputs = {task: TaskOutput(task, label.columns, label.classes) for task, label in data.labels.items()}
    member = trainer.build_member(Architecture(nets, outputs), replica)
    # Serializing the architecture drops its references to the table's labels.
    architecture = load_architecture(dump_architecture(Architecture(nets, outputs)))
    layouts = collect_layouts(data, architecture)
    ensemble = Ensemble(plan, architecture, layouts, [member], get_relative_join_paths(plan.data), plan.data.directory)
    input_widths = {name: net.get_input_widths(trainer.get_features(net, replica)) for name, net in nets.items()}
    return CompiledGraph(ensemble, input_widths)


def _check_compilable(plan: Plan) -> None:
    """Raise `SpecError` if `plan` has candidates, levels or trees, which a plain module cannot train."""
    if plan.candidates:
        hint = f"only `run` can choose; set one value, as in {format_setting(plan.candidates[0].setting)}"
        raise make_error(f"`{plan.name}` has a `choose`, so it is not one module", hint=hint)
    if levels := collect_levels(plan):
        node = next(iter(levels.values()))
        message = f"`{node.name}` reads whole units, and a batch of your own loop could split one"
        raise make_error(message, node.span, "`run` trains it, and `export` turns the trained model into a module")
    for name, task in plan.tasks.items():
        if has_trees(task):
            hint = "only `run` can fit trees; for a module, give the task another `net`"
            raise make_error(f"the trees of `{name}` do not learn from gradients", task.options.get_span("net"), hint)
