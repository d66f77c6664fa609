"""The learners for `net = auto`, which depend on a node's position in the graph and the size and kind of its data."""

from collections.abc import Sequence
from dataclasses import replace

from taskgraph.features.blocks import Block, IndicatorBlock, NumericBlock, SparseCategoryBlock, TermBlock
from taskgraph.graph.options.node_options import Auto, Trees
from taskgraph.graph.plan import Input, Task
from taskgraph.models.heads import Head
from taskgraph.models.learners.adaptive import AdaptiveLearner
from taskgraph.models.learners.base_learner import Learner, NodeContext
from taskgraph.models.learners.boosted_trees import BoostedTreesLearner
from taskgraph.models.learners.periodic import PeriodicLearner

HIDDEN_WIDTH = 64  # neurons
PAIR_HIDDEN_WIDTH = 128  # for a node that reads two rows, whose interaction is not a sum of their separate effects
TEXT_HIDDEN_WIDTH = 48  # every term has a weight for each neuron, so neurons are expensive
TEXT_TERM_COUNT = 2000  # above this many sparse features, `TEXT_HIDDEN_WIDTH` applies
INPUT_DROPOUT = 0.3
FEED_DROPOUT = 0.1  # for a node that reads only other nets
ROWS_PER_RULE_TREE = 500
MIN_RULE_TREES = 32
MAX_RULE_TREES = 64
MAX_PERIODIC_FEATURES = 32
MAX_RANDOM_TREES_ROWS = 50_000  # random thresholds regularize small tables, and are not worth their time on larger ones
MAX_TREE_OUTPUTS = 32  # each class or label column has separate trees


def build_auto_learner(context: NodeContext) -> AdaptiveLearner:
    """Return the default learner for the node of `context`, with any options that its `auto(...)` sets."""
    default = _choose_default_learner(context)
    options = context.node.options.net
    if not isinstance(options, Auto):
        return default
    return AdaptiveLearner(
        hidden=options.width or default.hidden,
        dropout=default.dropout if options.dropout is None else options.dropout,
        tree_count=default.tree_count if options.trees else 0,
    )


def build_blend_learners(options: Auto, head: Head, blocks: Sequence[Block]) -> dict[str, Learner]:
    """Return by name the partners of a task with `head` that read `blocks`: models whose errors differ."""
    numeric_count = sum(block.width for block in blocks if isinstance(block, NumericBlock))
    periodic = PeriodicLearner(head, HIDDEN_WIDTH, min(numeric_count, MAX_PERIODIC_FEATURES))
    if not options.trees or head.width > MAX_TREE_OUTPUTS:
        return {"periodic": periodic}
    trees = BoostedTreesLearner(head, **dict(Trees()))
    if blocks[0].values.shape[0] > MAX_RANDOM_TREES_ROWS:
        return {"periodic": periodic, "trees": trees}
    return {
        "periodic": periodic,
        "trees": replace(trees, uses_target_encoding=False),
        "random_trees": replace(trees, leaf_rows=4, row_share=1, l2=1, random_cuts=True),
    }


def _choose_default_learner(context: NodeContext) -> AdaptiveLearner:
    if blocks := [block for input_blocks in context.input_blocks for block in input_blocks]:
        return _choose_input_learner(blocks)
    node = context.node
    if any(feed.pair for feed in node.feeds):
        return AdaptiveLearner(PAIR_HIDDEN_WIDTH, INPUT_DROPOUT, 0)
    all_feeds = (
        feed for reader in context.plan.nodes.values() if not isinstance(reader, Input) for feed in reader.feeds
    )
    is_hidden_read = any(feed.node == node.name and feed.kind == "hidden" for feed in all_feeds)
    if isinstance(node, Task) and not is_hidden_read and any(feed.kind == "hidden" for feed in context.feeds):
        return AdaptiveLearner(0, 0, 0)  # it already reads a hidden layer
    return AdaptiveLearner(HIDDEN_WIDTH, FEED_DROPOUT, 0)


def _choose_input_learner(blocks: Sequence[Block]) -> AdaptiveLearner:
    """Size a net that reads `blocks`. It gets rule features only if some of them are ordinary columns."""
    term_count = sum(block.width for block in blocks if isinstance(block, SparseCategoryBlock | TermBlock))
    width = TEXT_HIDDEN_WIDTH if term_count > TEXT_TERM_COUNT else HIDDEN_WIDTH
    has_measurements = any(
        isinstance(block, IndicatorBlock) or getattr(block, "origin", "") == "measurement" for block in blocks
    )
    tree_count = min(MAX_RULE_TREES, max(MIN_RULE_TREES, blocks[0].values.shape[0] // ROWS_PER_RULE_TREE))
    return AdaptiveLearner(width, INPUT_DROPOUT, tree_count if has_measurements else 0)
