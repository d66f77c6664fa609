"""Compile a plan into nets: one for each layer and task, and one for each branch of an `each`.

A node that pools, reads in context or has an `at` gets further nets before its own, named after it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from taskgraph.data.randomness import compute_digest
from taskgraph.data.targets import Supervision
from taskgraph.features.block_pooling import SUMMARY_POOLINGS, InputPooling, pool_blocks
from taskgraph.features.blocks import Block
from taskgraph.features.preprocessor import FeatureSet
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.encoder_inputs import count_training_stages
from taskgraph.graph.levels import get_context_level, get_level, has_word_source, is_pointer
from taskgraph.graph.options.node_options import Auto, LayerOptions, Mlp, Pretrained
from taskgraph.graph.plan import Feed, Input, Layer, Task, find_reachable, get_input_key
from taskgraph.graph.registry import get_loss
from taskgraph.models.auto_defaults import build_auto_learner
from taskgraph.models.encoder_nets import ENCODER_READER, ENCODER_SUFFIX, build_encoder_net
from taskgraph.models.heads import Head
from taskgraph.models.learners.base_learner import Learner, NodeContext
from taskgraph.models.learners.learner_registry import find_learner_class
from taskgraph.models.learners.pointer import PointerGatherLearner
from taskgraph.models.learners.pool import AUTO_POOLINGS, ROW_DROPOUT, PoolingLearner
from taskgraph.models.net import Net
from taskgraph.models.unit_defaults import (
    TAG_LABEL_SMOOTHING,
    build_context_learner,
    build_pointer_learner,
    build_word_embedding_learner,
)

SPARE_SUFFIX = "+spare"  # names the net that holds a layer's spare neurons, which constrained tasks do not read
MIN_CENTERED_WIDTH = 16  # narrower pooled features would lose too much information with their mean
NET_OVERHEAD = 2000  # the cost of the smallest net, in multiplications per row
TREE_EQUIVALENT_NEURONS = 100  # for each output, trees take about as long as a hidden layer of this width


def compile_plan(data: VariantData) -> dict[str, Net]:
    """Return the nets of the plan of `data` by name, upstream first."""
    nets: dict[str, Net] = {}
    constrained_nodes = data.plan.constrained_nodes
    layers_with_spares = data.plan.layers_with_spare_neurons
    for name, node in data.plan.nodes.items():
        if isinstance(node, Input):
            continue
        encoder = data.encoders.get(name)
        if encoder and encoder.tuning:
            nets[name + ENCODER_SUFFIX] = build_encoder_net(name, encoder.tuning, get_context_level(node))
        if name in layers_with_spares:
            spare_compiler = _NodeCompiler(name + SPARE_SUFFIX, node, data, nets, is_spare=True)
            spare_compiler.add_nets(_add_spare_feeds(node.feeds, layers_with_spares))
        readable_spares = () if name in constrained_nodes else layers_with_spares
        branch_feeds = {f"{name}/{feed}": feed for feed in node.feeds if feed.each}
        for branch, feed in branch_feeds.items():
            _NodeCompiler(branch, node, data, nets).add_nets(_add_spare_feeds([feed], readable_spares))
        feeds = [Feed(branch, "prediction") for branch in branch_feeds]
        feeds += _add_spare_feeds([feed for feed in node.feeds if not feed.each], readable_spares)
        _NodeCompiler(name, node, data, nets).add_nets(feeds)
        nets[name] = replace(nets[name], branches=tuple(branch_feeds))
    return nets


def make_learner(
    node: Layer | Task, feeds: Sequence[Feed], input_blocks: Sequence[Sequence[Block]], data: VariantData
) -> Learner:
    """Build the learner of `node`, which reads `feeds` from other nets and the `input_blocks` of each input."""
    head = _build_head(node, data) if isinstance(node, Task) else None
    context = NodeContext(node, head, feeds, input_blocks, data.plan)
    if learner_class := find_learner_class(node.options.net):
        return learner_class.from_options(node.options.net, context)
    if any(feed.node == node.name + ENCODER_SUFFIX for feed in feeds):
        return ENCODER_READER
    return build_auto_learner(context)


def get_input_pooling(node: Layer | Task) -> InputPooling | None:
    """Return how `node` pools its inputs where it learns no pooling of them, or None if it has no `per`."""
    if not node.options.per:
        return None
    kinds = node.options.pooling
    return InputPooling(get_level(node), SUMMARY_POOLINGS if {"auto", "attention"} & set(kinds) else kinds)


def get_selection_key(task: Task, data: VariantData) -> str:
    """Return a digest of the feature selection of `task`, or "" if it has none."""
    return compute_digest(task.options.select, data.get_supervision(task)) if task.options.select else ""


def get_input_blocks(inputs: FeatureSet, data: VariantData) -> list[Sequence[Block]]:
    """Return the blocks of each of `inputs`, after its pooling."""
    return [pool_blocks(data.blocks[key], inputs.pooling, data.dataset.units) for key in inputs.inputs]


def make_net(
    name: str, node: Layer | Task, learner: Learner, inputs: FeatureSet, feeds: tuple[Feed, ...], data: VariantData
) -> Net:
    """Build the net `name` in which `learner` reads `inputs` and `feeds`, with the level and any label of `node`."""
    entries_per_row = sum(block.element_count for key in inputs.inputs for block in data.blocks[key]) / len(
        data.dataset.groups
    )
    width = entries_per_row + sum(feed.width for feed in feeds)
    cost = NET_OVERHEAD + width * max(learner.hidden, 1)
    needs_guides = learner.uses_labels and (inputs.inputs or not learner.differentiable)
    guides = _list_guide_supervisions(node, data) if needs_guides else ()
    net = Net(name, learner, None, inputs, feeds, get_level(node), guide_supervisions=guides, cost=cost)
    if not isinstance(node, Task):
        return net
    head = _build_head(node, data)
    if not learner.differentiable:
        cost = (NET_OVERHEAD + width * TREE_EQUIVALENT_NEURONS) * head.width
    select = node.options.select if inputs.selection else None
    return replace(net, head=head, supervision=data.get_supervision(node), select=select, cost=cost)


class _NodeCompiler:
    """Adds to `nets` the net `name` for `node`, after the nets that bring its feeds to its level and context."""

    def __init__(
        self, name: str, node: Layer | Task, data: VariantData, nets: dict[str, Net], is_spare: bool = False
    ) -> None:
        self.name = name
        self.node = node
        self.data = data
        self.nets = nets
        self.is_spare = is_spare
        self.level = get_level(node)
        self.context_level = get_context_level(node)
        self.encoder = data.encoders.get(node.name)

    def add_nets(self, feeds: Sequence[Feed]) -> None:
        """Add the nets that compute the node from `feeds`, which name inputs or earlier nets."""
        node = self.node
        input_feeds = [feed for feed in feeds if feed.node not in self.nets and not feed.pair]
        net_feeds = [
            self._bring_to_level(feed, index)
            for index, feed in enumerate(feeds)
            if feed not in input_feeds and feed.kind != "pick"
        ]
        inputs = self._build_feature_set(input_feeds)
        encoder_feeds = self._list_encoder_feeds(input_feeds)
        kinds = node.options.pooling
        learns_pooling = "attention" in kinds or (kinds == ("auto",) and isinstance(node.options.net, Auto | Mlp))
        if self.level and input_feeds and (learns_pooling or encoder_feeds):
            row_feed = self._add_input_layer("rows", inputs, encoder_feeds)
            net_feeds.insert(0, self._add_pooling(row_feed, "rows"))
            inputs = FeatureSet()
        else:
            net_feeds = [*encoder_feeds, *net_feeds]
            inputs = replace(inputs, pooling=get_input_pooling(node) if inputs.inputs else None)
        if self.context_level:
            net_feeds = [self._add_context(inputs, net_feeds)]
            inputs = FeatureSet()
        if self.name in self.nets:  # a layer's context is the layer's last net
            return
        if isinstance(node, Task) and is_pointer(node):
            pointer = build_pointer_learner(node, net_feeds, self.data)
            net = make_net(self.name, node, pointer, inputs, tuple(net_feeds), self.data)
            self.nets[self.name] = replace(net, context_level=self.context_level)
        else:
            learner = make_learner(node, net_feeds, get_input_blocks(inputs, self.data), self.data)
            self.nets[self.name] = make_net(self.name, node, learner, inputs, tuple(net_feeds), self.data)

    def _build_feature_set(self, input_feeds: Sequence[Feed]) -> FeatureSet:
        """Return the features of `input_feeds`. An input that the node's encoder reads is replaced by its blocks."""
        keys_by_input: dict[str, Sequence[str]] = {
            feed.node: (get_input_key(self.data.plan.inputs[feed.node]),) for feed in input_feeds
        }
        if self.encoder and self.encoder.input in keys_by_input:
            keys_by_input[self.encoder.input] = self.encoder.keys
        keys = tuple(key for input_keys in keys_by_input.values() for key in input_keys)
        return FeatureSet(keys, get_selection_key(self.node, self.data) if isinstance(self.node, Task) and keys else "")

    def _list_encoder_feeds(self, input_feeds: Sequence[Feed]) -> list[Feed]:
        """Return the feed from the node's fine-tuned encoder, if that reads one of `input_feeds`."""
        if self.encoder and self.encoder.tuning and any(feed.node == self.encoder.input for feed in input_feeds):
            return [self._resolve_width(Feed(self.node.name + ENCODER_SUFFIX, "hidden"))]
        return []

    def _bring_to_level(self, feed: Feed, feed_index: int) -> Feed:
        """Return `feed` at the node's level, after adding a net that gathers or pools it if necessary."""
        if feed.kind == "at":
            return self._add_pointer_gather(feed, feed_index)
        source_level = self.nets[feed.node].level
        units = self.data.dataset.units
        is_finer = units and self.level and source_level != self.level and units.is_nested(source_level, self.level)
        feed = self._resolve_width(feed)
        return self._add_pooling(feed, str(feed_index)) if is_finer else feed

    def _add_pooling(self, feed: Feed, suffix: str) -> Feed:
        """Add a net that pools `feed` to the node's level, and return its output."""
        source_level = self.nets[feed.node].level
        units = self.data.dataset.units
        assert units
        mean_unit_size = len(units.get_unit_starts(source_level)) / len(units.get_unit_starts(self.level))
        typical_unit_size = 2 ** round(math.log2(mean_unit_size))
        if self.node.options.pooling == ("auto",):
            is_centered = feed.kind == "hidden" and feed.width >= MIN_CENTERED_WIDTH
            learner = PoolingLearner(feed.width, AUTO_POOLINGS, typical_unit_size, is_centered, ROW_DROPOUT)
        else:
            learner = PoolingLearner(feed.width, self.node.options.pooling, typical_unit_size)
        name = f"{self.name}+pool{suffix}"
        return self._add_net(Net(name, learner, None, FeatureSet(), (feed,), source_level, self.level))

    def _add_pointer_gather(self, feed: Feed, feed_index: int) -> Feed:
        """Add a net that reads the source of the `at` `feed` on the row that its pointer selects."""
        pointer = self.nets[feed.pair]
        assert pointer.head
        if feed.node in self.nets:
            source = self._resolve_width(Feed(feed.node, "prediction"))
        else:
            inputs = FeatureSet((get_input_key(self.data.plan.inputs[feed.node]),))
            source = self._add_input_layer(f"rows{feed_index}", inputs, [])
        learner = PointerGatherLearner(source.width, pointer.head.class_count // 2)
        feeds = Feed(feed.pair, "pick", width=1), source
        name = f"{self.name}+at{feed_index}"
        return self._add_net(Net(name, learner, None, FeatureSet(), feeds, self.level, pointer.context_level))

    def _add_context(self, inputs: FeatureSet, feeds: list[Feed]) -> Feed:
        """Add the recurrent net over `inputs` and `feeds`. A layer's own net comes before it, and a task's after it."""
        node = self.node
        plan = self.data.plan
        reads_words = any(has_word_source(plan.nodes[feed.node]) for feed in node.feeds)
        if isinstance(node, Layer) and not isinstance(node.options.net, Auto | Pretrained):
            learner = make_learner(node, feeds, get_input_blocks(inputs, self.data), self.data)
            feeds = [self._add_net(make_net(f"{self.name}+alone", node, learner, inputs, tuple(feeds), self.data))]
        elif inputs.inputs:
            embedding = None
            if reads_words and not self.level:
                embedding = build_word_embedding_learner(node, self.data, self.is_spare or bool(self.encoder))
            feeds = [self._add_input_layer("alone", inputs, [], embedding), *feeds]
        is_first_context = not self.data.word_context_nodes & {feed.node for feed in node.feeds}
        is_deep = is_first_context and reads_words and not self.encoder
        learner = build_context_learner(node, feeds, self.data, is_deep, self.is_spare)
        name = self.name if isinstance(node, Layer) else f"{self.name}+context"
        net = Net(name, learner, None, FeatureSet(), tuple(feeds), self.level, self.context_level)
        return self._add_net(replace(net, stage_count=count_training_stages(plan, node.name)))

    def _add_input_layer(
        self, suffix: str, inputs: FeatureSet, feeds: Sequence[Feed], learner: Learner | None = None
    ) -> Feed:
        """Add a layer over `inputs` and `feeds`, since raw features cannot be pooled, ordered or gathered by a net."""
        node = self.node
        layer = Layer(node.name, node.span, (), LayerOptions(per=node.options.per if inputs.pooling else ()))
        learner = learner or make_learner(layer, feeds, get_input_blocks(inputs, self.data), self.data)
        net = make_net(f"{self.name}+{suffix}", layer, learner, inputs, tuple(feeds), self.data)
        if inputs.selection and isinstance(node, Task):
            net = replace(net, supervision=self.data.get_supervision(node), select=node.options.select)
        return self._add_net(net)

    def _add_net(self, net: Net) -> Feed:
        """Add `net`, with a default cost, and return the feed of its hidden layer."""
        default_cost = NET_OVERHEAD + sum(feed.width for feed in net.feeds) * net.learner.hidden
        self.nets[net.name] = replace(net, cost=net.cost or default_cost)
        return self._resolve_width(Feed(net.name, "hidden"))

    def _resolve_width(self, feed: Feed) -> Feed:
        """Return `feed` with the width and class count of its source. A layer's feed is always "hidden"."""
        source = self.nets[feed.node]
        if source.head is None or feed.kind == "hidden":
            return Feed(feed.node, "hidden", width=source.learner.hidden)
        return Feed(feed.node, feed.kind, width=source.head.width, classes=source.head.class_count)


def _add_spare_feeds(feeds: Sequence[Feed], layers_with_spares: Collection[str]) -> list[Feed]:
    """Return `feeds`, followed by a feed from the spare neurons of each source in `layers_with_spares`."""
    return [
        *feeds,
        *(replace(feed, node=feed.node + SPARE_SUFFIX) for feed in feeds if feed.node in layers_with_spares),
    ]


def _build_head(task: Task, data: VariantData) -> Head:
    label = data.labels[task.name]
    class_count = len(label.classes)
    loss_name = get_loss(task.options.loss).resolve_name(class_count)
    is_default_tagger = task.options.loss == "auto" and class_count > 2 and task.name in data.word_context_nodes
    return Head(loss_name, class_count, len(label.columns), TAG_LABEL_SMOOTHING if is_default_tagger else 0.0)


def _list_guide_supervisions(node: Layer | Task, data: VariantData) -> tuple[tuple[Supervision, ...], ...]:
    """Return the labels that `Learner.fit` may read for `node`, as described at `TrainingData.guide_targets`."""
    if isinstance(node, Task):
        return ((data.get_supervision(node),),)
    downstream = find_reachable(data.plan.graph.succ, [node.name])
    tasks = [task for name, task in data.plan.tasks.items() if name in downstream and not is_pointer(task)]
    goals = data.plan.goals
    return (
        tuple(data.get_supervision(task) for task in tasks if task.name in goals),
        tuple(data.get_supervision(task) for task in tasks if task.name not in goals),
    )
