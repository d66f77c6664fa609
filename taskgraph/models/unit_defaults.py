"""The learners that `auto` chooses for nets that join rows: contexts, pointers and word embeddings."""

from collections.abc import Sequence

from taskgraph.features.variant_data import VariantData
from taskgraph.graph.levels import is_causal
from taskgraph.graph.options.node_options import Auto
from taskgraph.graph.plan import Feed, Layer, Task
from taskgraph.graph.registry import get_loss
from taskgraph.models.learners.pointer import PointerLearner
from taskgraph.models.learners.recurrent import RecurrentLearner, WordEmbeddingLearner

CONTEXT_WIDTH = 32  # neurons in each direction
CONTEXT_DROPOUT = 0.2
WORD_CONTEXT_WIDTH = 128
WORD_CONTEXT_DROPOUT = 0.3
SMALL_CORPUS_WORD_COUNT = 30_000  # up to this many rows, `WORD_CONTEXT_WIDTH` is halved
# A tagger soon memorizes its training words. Without smoothing, it becomes so overconfident that its validation loss
# rises while its accuracy still improves.
TAG_LABEL_SMOOTHING = 0.02


def choose_width_and_dropout(node: Layer | Task, data: VariantData) -> tuple[int, float]:
    """Return the width and dropout rate for `node`: those of its `auto(...)`, or else the defaults for its data."""
    width, dropout = CONTEXT_WIDTH, CONTEXT_DROPOUT
    if node.name in data.word_context_nodes:
        width, dropout = WORD_CONTEXT_WIDTH, WORD_CONTEXT_DROPOUT
        if len(data.dataset.groups) <= SMALL_CORPUS_WORD_COUNT:
            width //= 2
    options = node.options.net if isinstance(node.options.net, Auto) else Auto()
    return options.width or width, dropout if options.dropout is None else options.dropout


def build_context_learner(
    node: Layer | Task, feeds: Sequence[Feed], data: VariantData, is_deep: bool, is_spare: bool
) -> RecurrentLearner:
    """Build the LSTM of `node` over `feeds`. `is_deep` marks the first net that reads words in context.

    Rows other than words are informative without context, so their feeds get a skip connection.
    """
    width, dropout = choose_width_and_dropout(node, data)
    reads_words = node.name in data.word_context_nodes
    if is_spare and reads_words:
        width = max(1, width // 2)
    elif is_causal(node):
        width *= 2  # its one direction is as wide as two
    layer_count = 2 if is_deep and not is_spare else 1
    skip_width = 0 if reads_words else sum(feed.width for feed in feeds)
    return RecurrentLearner(width, layer_count, is_causal(node), dropout, skip_width, reads_words)


def build_word_embedding_learner(node: Layer | Task, data: VariantData, is_auxiliary: bool) -> WordEmbeddingLearner:
    """Build the word embedding of `node`, at half the width if it `is_auxiliary` to an encoder or another embedding."""
    width, dropout = choose_width_and_dropout(node, data)
    return WordEmbeddingLearner(max(1, width // 2) if is_auxiliary else width, dropout)


def build_pointer_learner(task: Task, feeds: Sequence[Feed], data: VariantData) -> PointerLearner:
    """Build the learner of the pointer `task` over `feeds`."""
    width, dropout = choose_width_and_dropout(task, data)
    return PointerLearner(
        hidden=sum(feed.width for feed in feeds),
        width=width,
        max_distance=len(data.labels[task.name].classes) // 2,
        dropout=dropout,
        is_causal=is_causal(task),
        is_tree=get_loss(task.options.loss).decodes_tree,
    )
