"""An ensemble as one module, from raw inputs to the members' mean prediction."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from taskgraph.data.units import Units
from taskgraph.encoders.padding import PaddedItems
from taskgraph.export.block_modules import BlockModule
from taskgraph.export.decision_module import DecisionModule
from taskgraph.export.encoder_ports import EncoderPort, compute_frozen_values
from taskgraph.export.ports import Port, find_ports
from taskgraph.export.unit_ports import PooledValues, UnitInputs, UnitPort
from taskgraph.features.block_pooling import pool_blocks
from taskgraph.features.blocks import Block, BlockLayout, EncoderInputBlock, Matrix, State
from taskgraph.features.blocks.base_block import gather_features
from taskgraph.features.preprocessor import FeatureSet, Preprocessor
from taskgraph.inference.ensemble import Ensemble
from taskgraph.models.dense_network import DenseNetwork, OutputTransform, squeeze_output, stack_padded
from taskgraph.models.segments import UnitBatch
from taskgraph.models.trained_model import Member
from taskgraph.models.weight_specs import InputWidths

Blocks = Mapping[str, Sequence[Block]]
_Inputs = dict[str, tuple[Sequence[BlockLayout], Sequence[Block]]]  # the layouts and example blocks, by input key


class ExportedModule(nn.Module):
    """A traceable equivalent of `ensemble`, whose inputs are `ports`. `example` has the blocks of any one row."""

    def __init__(self, ensemble: Ensemble, example: Blocks) -> None:
        super().__init__()
        outputs = ensemble.architecture.outputs
        self.member_count = len(ensemble.members)
        self.units = UnitInputs(ensemble)
        example_units = Units(dict.fromkeys(self.units.levels, np.zeros(1, int)), np.zeros(1, int))
        groups = _group_stackable_members(ensemble, example, example_units)
        self.stacks = nn.ModuleList(_MemberStack(part, members, example, example_units) for part, members in groups)

        ports, self.port_by_layout = find_ports(ensemble.layouts)
        self.ports: list[Port | EncoderPort | UnitPort] = [*ports, *self.units.ports]
        self.tuned_input_keys = {ensemble.layouts[key][0]: key for key in _list_tuned_input_keys(ensemble)}
        value_layouts = [layout for layout in self.port_by_layout if layout not in self.tuned_input_keys]
        value_index = {layout: index for index, layout in enumerate(value_layouts)}
        self.value_indices = [  # of the blocks that each stack reads
            [value_index[layout] for layout in chain(*part.layouts.values()) if layout in value_index]
            for part, _ in groups
        ]
        self.heads = {task: ensemble.architecture.nets[output.net].head for task, output in outputs.items()}
        self.decision_modules = nn.ModuleList(
            DecisionModule(task, output, ensemble.get_decision_rule(task)) for task, output in outputs.items()
        )

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        """Return each task's mean prediction and its decisions by name, from `inputs` in the order of `ports`."""
        block_values = []  # each is (column, row)
        encoder_inputs = {}
        for layout, (port, columns) in self.port_by_layout.items():
            if layout in self.tuned_input_keys:
                encoder_inputs[self.tuned_input_keys[layout]] = PaddedItems(*inputs[port : port + 2])
            elif layout.is_encoded:
                block_values.append(compute_frozen_values(layout, PaddedItems(*inputs[port : port + 2])))
            else:
                values = inputs[port] if columns is None else inputs[port].index_select(1, torch.tensor(columns))
                block_values.append(values.T)
        units = self.units.build_batch(inputs)
        stack_sums = [
            stack([block_values[index] for index in indices], encoder_inputs, units)
            for stack, indices in zip(self.stacks, self.value_indices, strict=True)
        ]
        means = {
            task: torch.stack([sums[task] for sums in stack_sums]).sum(0) / self.member_count for task in self.heads
        }
        outputs = {task: squeeze_output(head, means[task]) for task, head in self.heads.items()}
        for decision_module, predictions in zip(self.decision_modules, means.values(), strict=True):
            outputs |= decision_module(predictions, units)
        return outputs


def _list_tuned_input_keys(ensemble: Ensemble) -> list[str]:
    """Return the keys of the inputs that a fine-tuned encoder reads as raw items."""
    return [key for key, layouts in ensemble.layouts.items() if layouts[0].kind == EncoderInputBlock.saved_tag]


def _group_stackable_members(ensemble: Ensemble, example: Blocks, units: Units) -> list[tuple[Ensemble, list[Member]]]:
    """Group the members by architecture, and by the input widths of nets that cannot be padded, such as a user's."""
    groups = defaultdict(list)
    for part in ensemble.homogeneous_ensembles:
        unpaddable_nets = [net for net in part.architecture.nets.values() if not net.learner.paddable]
        for member in part.members:
            preprocessor = Preprocessor(example, 1, member.features, units=units)
            widths = tuple(net.get_input_widths(preprocessor.transform(net.inputs)) for net in unpaddable_nets)
            groups[part, widths].append(member)
    return [(part, members) for (part, _), members in groups.items()]


class _MemberStack(nn.Module):
    """`members` of `ensemble` with their weights padded and stacked, which computes the sum of their predictions.

    All blocks are encoded into one feature matrix, from which each net gathers its features by index.
    """

    def __init__(self, ensemble: Ensemble, members: Sequence[Member], example: Blocks, example_units: Units) -> None:
        super().__init__()
        self.architecture = ensemble.architecture
        nets = self.architecture.nets
        self.block_modules = nn.ModuleList()
        self.pooling_modules = nn.ModuleList()
        self.pooled_indices: list[int] = []  # the block that each pooling module reads
        self.feature_sets = list(dict.fromkeys(net.inputs for net in nets.values()))

        tuned_keys = _list_tuned_input_keys(ensemble)
        inputs = {key: (layouts, example[key]) for key, layouts in ensemble.layouts.items() if key not in tuned_keys}
        inputs |= self._add_pooling_modules(inputs, example_units)
        index_blocks = {key: list[Any](example[key]) for key in tuned_keys} | self._add_block_modules(inputs, members)
        widths = self._register_feature_indices(index_blocks, members)
        input_widths = {
            name: InputWidths._make([*widths[net.inputs], sum(feed.width for feed in net.feeds)])
            for name, net in nets.items()
        }
        self.network = DenseNetwork(nets, input_widths, [member.weights for member in members])
        self.output_transforms = nn.ModuleList(
            OutputTransform(nets[output.net].head, [member.labels[task] for member in members])
            for task, output in self.architecture.outputs.items()
        )

    def _add_pooling_modules(self, inputs: _Inputs, example_units: Units) -> _Inputs:
        """Add a module for each block of `inputs` that some net pools, and return the pooled inputs."""
        all_layouts = [layout for layouts, _ in inputs.values() for layout in layouts]
        pooled_inputs: _Inputs = {}
        for feature_set in self.feature_sets:
            for key, pooled_key in zip(feature_set.inputs, feature_set.keys, strict=True):
                if feature_set.pooling and pooled_key not in inputs and pooled_key not in pooled_inputs:
                    layouts, blocks = inputs[key]
                    pooled_blocks = pool_blocks(blocks, feature_set.pooling, example_units)
                    pooled_inputs[pooled_key] = list(map(BlockLayout.from_block, pooled_blocks)), pooled_blocks
                    self.pooling_modules.extend(PooledValues(layout, feature_set.pooling) for layout in layouts)
                    self.pooled_indices += map(all_layouts.index, layouts)
        return pooled_inputs

    def _add_block_modules(self, inputs: _Inputs, members: Sequence[Member]) -> dict[str, list[Any]]:
        """Add a module that encodes each block of `inputs`, and return an `_IndexBlock` for each, by key."""
        index_blocks: dict[str, list[Any]] = {}
        offset = 0
        for key, (layouts, blocks) in inputs.items():
            for index, (layout, block) in enumerate(zip(layouts, blocks, strict=True)):
                states = [member.features[f"{key}|{index}"] for member in members]
                self.block_modules.append(BlockModule(layout, states))
                index_blocks.setdefault(key, []).append(_IndexBlock(block, offset))
                offset += max(1, *(block.encode(state).shape[1] for state in states))
        return index_blocks

    def _register_feature_indices(self, index_blocks: Blocks, members: Sequence[Member]) -> dict[FeatureSet, list[int]]:
        """Register the (member, feature) indices of each feature set's dense and term parts, and return their widths.

        The preprocessor selects and orders features, so applied to `index_blocks` it returns their indices.
        """
        preprocessors = [Preprocessor(index_blocks, 1, member.features) for member in members]
        widths: dict[FeatureSet, list[int]] = defaultdict(list)
        for set_index, feature_set in enumerate(self.feature_sets):
            member_features = [preprocessor.transform(feature_set) for preprocessor in preprocessors]
            indices_by_part = {
                "dense": [features.dense[:1][0] for features in member_features],
                "terms": [features.terms.toarray()[0] for features in member_features],
            }
            for part, indices in indices_by_part.items():
                width = max(map(len, indices))
                widths[feature_set].append(width)
                self.register_buffer(f"{part}{set_index}", stack_padded(indices).long() if width else None)
        return widths

    def forward(
        self, block_values: Sequence[Tensor], encoder_inputs: Mapping[str, PaddedItems], units: UnitBatch | None
    ) -> dict[str, Tensor]:
        """Return the sum of the members' predictions by task, from the (column, row) `block_values`."""
        poolings = zip(self.pooling_modules, self.pooled_indices, strict=True)
        block_values = [*block_values, *(pool(block_values[index], units) for pool, index in poolings)]
        encoded = [module(values) for module, values in zip(self.block_modules, block_values, strict=True)]
        if encoded:
            features = torch.cat([torch.zeros_like(encoded[0][:, :1]), *encoded], 1)  # index 0 is padding

        def gather(indices: Tensor | None) -> Tensor | None:
            if indices is None:
                return None
            member_offsets = torch.arange(len(indices))[:, None] * features.shape[1]
            return gather_features(features.flatten(0, 1), indices + member_offsets)

        features_by_set = {
            feature_set: (gather(getattr(self, f"dense{index}")), gather(getattr(self, f"terms{index}")))
            for index, feature_set in enumerate(self.feature_sets)
        }
        nets = self.architecture.nets
        items_by_net = {
            name: encoder_inputs[key]
            for name, net in nets.items()
            for key in net.inputs.inputs
            if key in encoder_inputs
        }
        scores = self.network({name: features_by_set[net.inputs] for name, net in nets.items()}, items_by_net, units)
        tasks = zip(self.architecture.outputs.items(), self.output_transforms, strict=True)
        return {task: transform(scores[output.net]).sum(0) for (task, output), transform in tasks}


@dataclass(frozen=True)
class _IndexBlock:
    """A stand-in for the one-row `block`, in which each feature's value is its index, from `offset` + 1 on."""

    block: Block
    offset: int

    def encode(self, state: State) -> Matrix:
        features = self.block.encode(state)
        indices = self.offset + 1 + np.arange(features.shape[1], dtype=np.float32)[None]
        return sparse.csr_array(indices) if sparse.issparse(features) else indices
