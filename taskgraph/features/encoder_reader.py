"""Loads the encoder of each `pretrained` net, and decides from the data how much of it trains."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from taskgraph.diagnostics import make_error
from taskgraph.encoders.base_encoder import TunableEncoder
from taskgraph.encoders.embedding import join_text_columns
from taskgraph.encoders.encoder_loader import Modality, load_encoder, select_encoder_class
from taskgraph.encoders.encoder_reference import EncoderReference, hash_weights
from taskgraph.encoders.encoder_runner import MAX_STEP_PIECES, EncoderRunner, get_runner
from taskgraph.encoders.model_checkpoint import find_checkpoint
from taskgraph.features.blocks import Block, EncoderInputBlock, MediaBlock
from taskgraph.features.encoder_usage import EXAMPLE_LENGTH, EncoderUsage, FineTuningPlan
from taskgraph.features.sources.encoder_blocks import build_frozen_block
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.encoder_inputs import (
    count_training_stages,
    find_encodable_inputs,
    find_encodable_sources,
    find_pretrained_nodes,
)
from taskgraph.graph.levels import get_context_level, get_level
from taskgraph.graph.options.level_options import Level
from taskgraph.graph.options.node_options import Pretrained
from taskgraph.graph.options.source_options import Word
from taskgraph.graph.plan import Input, find_reachable, get_input_key
from taskgraph.schema import Settings, to_saved_dict
from taskgraph.tables.table import Table

MAX_SAMPLE_ITEMS = 256  # items that are preprocessed to estimate the mean and maximum length


class _TrainingItems(NamedTuple):
    """The number and length of the labeled items that an encoder would train on."""

    row_count: int
    item_count: int  # fewer than the rows for an encoder of words, whose items are units
    mean_length: float  # of what a training step reads of an item
    max_length: int
    longest_item: Any


class EncoderReader:
    """Adds the blocks that `pretrained` nets read to `blocks`, for all the variants that read `table`."""

    def __init__(self, table: Table, blocks: dict[str, list[Block]], device: str) -> None:
        self.table = table
        self.blocks = blocks
        self.device = torch.device(device)
        self._loaded: dict[tuple[str, str], tuple[EncoderReference, EncoderInputBlock]] = {}

    def plan_encoders(self, data: VariantData) -> dict[str, EncoderUsage]:
        """Return how each `pretrained` node of the variant `data` uses its encoder."""
        nets = find_pretrained_nodes(data.plan.nodes)
        return {name: self._plan_encoder(name, net, data) for name, net in nets.items()}

    def _plan_encoder(self, name: str, net: Pretrained, data: VariantData) -> EncoderUsage:
        """Load the encoder of the node `name`, decide how much of it trains, and add the blocks that the node reads."""
        node = data.plan.nodes[name]
        assert not isinstance(node, Input)
        (input_node,) = find_encodable_inputs(node, data.plan.nodes)
        input_key = get_input_key(input_node)
        sources = tuple(find_encodable_sources(input_node))
        may_tune_on_cpu = self.device.type == "cpu" and net.tune != "none"
        context = get_context_level(node) if isinstance(sources[0], Word) else ()

        key = f'{get_input_key(replace(input_node, sources=sources))} by "{net.model}"'  # saved with the run
        if may_tune_on_cpu:
            key += ", on a processor"  # the settings may differ on a CPU, as the size of images does
        if context:
            key += f", within {context}"
        if (net.model, key) not in self._loaded:
            self._loaded[net.model, key] = self._load_encoder(input_node, net, data, may_tune_on_cpu)
        reference, items = self._loaded[net.model, key]
        if context:
            items.settings["context"] = context

        training_items = _measure_training_items(name, data, reference, items, context)
        tuned_count = self._choose_tuned_block_count(net, get_runner(reference).encoder, training_items)
        # Add the encoder to the table's digest, so that a run is never resumed with another one.
        self.table.log.hash.update(repr((reference, tuned_count)).encode())

        other_keys = self._add_other_blocks(input_node)
        if reference.modality == "words":
            other_keys = (input_key,)  # their spelling is read too, since an encoder may be uncased
        elif not tuned_count:
            frozen_key = f"{key}, frozen"
            if frozen_key not in self.blocks:
                self.blocks[frozen_key] = [build_frozen_block(items, reference, self.device)]
            if net.blend and reference.modality == "text":
                other_keys = (input_key,)  # with the text's terms
            return EncoderUsage(input_node.name, (frozen_key, *other_keys), None)

        self.blocks[key] = [items]
        stage_count = count_training_stages(data.plan, name)
        tuning = _plan_fine_tuning(reference, key, net, tuned_count, training_items, stage_count)
        return EncoderUsage(input_node.name, other_keys, tuning)

    def _choose_tuned_block_count(self, net: Pretrained, encoder: TunableEncoder, items: _TrainingItems) -> int:
        """Resolve the `tune` option of `net` to the number of top blocks of `encoder` that train."""
        block_count = len(encoder.blocks)
        if net.tune == "auto":
            return encoder.choose_tuned_block_count(items.item_count, items.mean_length, self.device.type == "cuda")
        if isinstance(net.tune, str):
            return {"none": 0, "all": block_count}[net.tune]
        if net.tune > block_count:
            message = f'the model "{net.model}" has {block_count} blocks, so {net.tune} cannot be tuned'
            raise make_error(message, net.get_span("tune"), "write `tune = all`, or a smaller number")
        return net.tune

    def _add_other_blocks(self, input_node: Input) -> tuple[str, ...]:
        """Add the blocks of `input_node` that the encoder does not read as an input, and return its key, if any."""
        encoded_sources = find_encodable_sources(input_node)
        other_sources = tuple(source for source in input_node.sources if source not in encoded_sources)
        if not other_sources:
            return ()
        key = get_input_key(replace(input_node, sources=other_sources))
        all_blocks = self.blocks[get_input_key(input_node)]
        self.blocks.setdefault(key, [block for block in all_blocks if block.source not in encoded_sources])
        return (key,)

    def _load_encoder(
        self, input_node: Input, net: Pretrained, data: VariantData, may_tune_on_cpu: bool
    ) -> tuple[EncoderReference, EncoderInputBlock]:
        """Load the encoder of `net`. Return its reference, and the block of the items of `input_node`."""
        modality, block = self._read_items(input_node)
        assert block.source
        distinct_items = list(dict.fromkeys(item for item in block.values if item is not None))
        if not distinct_items:
            message = f'the column "{block.columns[0]}" is blank in every row'
            raise make_error(message, block.source.get_span(), "there is nothing to read")

        checkpoint = find_checkpoint(net, data.plan.data.directory, None)
        with checkpoint.translate_load_errors():
            encoder_class = select_encoder_class(modality, checkpoint, {})
            settings = encoder_class.choose_settings(block.source, distinct_items, may_tune_on_cpu)
        encoder = load_encoder(modality, checkpoint, settings)
        assert isinstance(encoder, TunableEncoder)
        directory = str(checkpoint.directory.resolve()) if checkpoint.directory else ""
        reference = EncoderReference(
            modality, net.model, checkpoint.revision, json.dumps(settings), hash_weights(encoder), directory
        )
        piece = _describe_piece(get_runner(reference, encoder), distinct_items[0])
        block_settings = block.settings | {"encoder": to_saved_dict(reference), "piece": piece}
        return reference, replace(block, settings=block_settings)

    def _read_items(self, input_node: Input) -> tuple[Modality, EncoderInputBlock]:
        """Return the modality of what an encoder reads of `input_node`, and a block with each row's item."""
        sources = find_encodable_sources(input_node)
        source = sources[0]
        blocks = [block for block in self.blocks[get_input_key(input_node)] if block.source in sources]
        columns = tuple(dict.fromkeys(column for block in blocks for column in block.columns))
        modality: Modality
        settings: Settings = {}
        if isinstance(blocks[0], MediaBlock):
            if len(columns) > 1:
                message = f"a pretrained net reads one column of files, and {source} matches {len(columns)}"
                raise make_error(message, source.get_span(), "give each column an input and a layer of its own")
            settings = blocks[0].settings
            modality = settings["medium"]
            items = blocks[0].values
        elif isinstance(source, Word):
            if len(columns) > 1:
                message = f"a pretrained net reads one column of words, and {source} matches {len(columns)}"
                raise make_error(message, source.get_span(), "name one")
            modality = "words"
            items = np.array(self.table.read_texts(columns[0]), object)
        else:
            modality = "text"
            items = join_text_columns(self.table, columns)
        return modality, EncoderInputBlock((), items, columns=columns, source=source, settings=settings)


def _measure_training_items(
    name: str, data: VariantData, reference: EncoderReference, block: EncoderInputBlock, context: Level
) -> _TrainingItems:
    """Count the items in `block` that train the node `name`, and measure the lengths of a sample."""
    rows = _find_labeled_rows(name, data)
    rows = rows[[item is not None for item in block.values[rows]]]
    items: Sequence[Any] | np.ndarray = block.values[rows]
    if reference.modality == "words" and data.dataset.units:
        items = data.dataset.units.get_value_tuples(block.values, context, rows)
    sample = list(items[:: len(items) // MAX_SAMPLE_ITEMS + 1]) or [next(filter(None, block.values))]
    lengths = [sum(pieces[:MAX_STEP_PIECES]) for pieces in get_runner(reference).get_piece_lengths(sample)]
    return _TrainingItems(len(rows), len(items), float(np.mean(lengths)), max(lengths), sample[int(np.argmax(lengths))])


def _plan_fine_tuning(
    reference: EncoderReference, key: str, net: Pretrained, tuned_count: int, items: _TrainingItems, stage_count: int
) -> FineTuningPlan:
    """Choose the hyperparameters for training the top `tuned_count` blocks, and estimate the cost of a row."""
    runner = get_runner(reference)
    reads_words = reference.modality == "words"
    block_count = len(runner.encoder.blocks)
    # A frozen encoder of words reads the upper half of its blocks, so the lower half can be cached.
    frozen_count = block_count - tuned_count if tuned_count else block_count // 2
    mean_length = items.row_count / items.item_count if reads_words else items.mean_length
    config = runner.encoder.get_fine_tuning_config(max(items.item_count, 1), mean_length)
    config = replace(config, learning_rate=net.rate or config.learning_rate)

    # The first piece of the longest item is measured. Time is scaled to a mean row, and memory to the longest.
    width, activation_bytes, multiplications = runner.measure_step_cost(items.longest_item, frozen_count)
    pieces_per_row = items.max_length / runner.get_piece_lengths([items.longest_item])[0][0]
    multiplications *= pieces_per_row * items.mean_length / items.max_length
    if reads_words:
        multiplications /= items.mean_length
        pieces_per_row /= len(items.longest_item)
    step_bytes = int(activation_bytes * pieces_per_row)
    return FineTuningPlan(
        reference, key, frozen_count, width, config, stage_count, multiplications, step_bytes, not tuned_count
    )


def _describe_piece(runner: EncoderRunner, item: Any) -> Settings:
    """Return the shape and dtype of the piece that an export is traced with, from an example `item`."""
    piece = runner.preprocess([item])[item][0]
    shape = [EXAMPLE_LENGTH, *piece.shape[1:]] if runner.encoder.has_windows else list(piece.shape)
    return {"shape": shape, "type": str(piece.dtype).removeprefix("torch.")}


def _find_labeled_rows(name: str, data: VariantData) -> np.ndarray:
    """Return the training rows of the last fold that have a label for any task downstream of the node `name`."""
    downstream = find_reachable(data.plan.graph.succ, [name])
    rows = data.dataset.folds[-1].training
    units = data.dataset.units
    rows_by_task = []
    for task in data.plan.tasks.values():
        if task.name in downstream:
            label_rows = units.get_first_rows(get_level(task))[rows] if units else rows
            labeled_rows = rows[data.labels[task.name].is_present[label_rows]]
            rows_by_task.append(labeled_rows[: round(len(labeled_rows) * task.options.labelled)])
    return np.unique(np.concatenate(rows_by_task))
