"""The nets that a `pretrained` node adds to a plan: its encoder, and a twin on terms that its tasks blend with."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from taskgraph.features.encoder_usage import FineTuningPlan
from taskgraph.features.preprocessor import FeatureSet
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.encoder_inputs import find_pretrained_nodes
from taskgraph.graph.options.level_options import ROW_LEVEL, Level
from taskgraph.graph.options.node_options import Auto
from taskgraph.graph.plan import Plan
from taskgraph.models.learners.adaptive import AdaptiveLearner
from taskgraph.models.learners.pretrained import FineTunedLearner
from taskgraph.models.learners.pretrained_words import FineTunedWordsLearner
from taskgraph.models.net import Net, Nets, copy_nets, find_upstream_nets
from taskgraph.models.trained_model import TWIN_SUFFIX

ENCODER_SUFFIX = "+encoder"
ENCODER_READER = AdaptiveLearner(hidden=128, dropout=0.1, tree_count=0)  # the node's own net, which reads the encoder
LARGE_PRODUCT_SPEEDUP = 30  # a multiplication in an encoder is this many times faster than one in a small net


def build_encoder_net(node_name: str, tuning: FineTuningPlan, context_level: Level) -> Net:
    """Build the net of the encoder that `tuning` describes. Only an encoder of words uses `context_level`."""
    arguments = tuning.reference, tuning.frozen_block_count, tuning.width, tuning.config
    reads_words = tuning.reference.modality == "words"
    learner = (
        FineTunedWordsLearner(*arguments, is_frozen=tuning.is_frozen) if reads_words else FineTunedLearner(*arguments)
    )
    return Net(
        node_name + ENCODER_SUFFIX,
        learner,
        head=None,
        inputs=FeatureSet((tuning.key,)),
        feeds=(),
        context_level=context_level if reads_words else ROW_LEVEL,
        stage_count=tuning.stage_count,
        cost=tuning.multiplications_per_row / LARGE_PRODUCT_SPEEDUP,
    )


def find_tuned_nets(nets: Nets) -> dict[str, FineTunedLearner]:
    """Return the learners of the fine-tuned encoders among `nets`, by name."""
    return {name: net.learner for name, net in nets.items() if isinstance(net.learner, FineTunedLearner)}


def build_twin_variant(data: VariantData) -> VariantData | None:
    """Return `data` with `net = auto` in place of its fine-tuned encoders, or None unless all read text and blend."""
    tunings = {name: encoder.tuning for name, encoder in data.encoders.items() if encoder.tuning}
    options = find_pretrained_nodes(data.plan.nodes)
    have_twins = all(tuning.reference.modality == "text" and options[name].blend for name, tuning in tunings.items())
    if not tunings or not have_twins:
        return None
    nodes = dict(data.plan.nodes)
    for name in tunings:
        node: Any = nodes[name]
        nodes[name] = replace(node, options=node.options.model_copy(update={"net": Auto()}))
    frozen_encoders = {name: encoder for name, encoder in data.encoders.items() if name not in tunings}
    return replace(data, plan=replace(data.plan, nodes=nodes), encoders=frozen_encoders)


def build_twin_nets(
    plan: Plan, nets: Nets, twin_nets: Nets, twin_outputs: Mapping[str, str]
) -> tuple[Nets, dict[str, str]]:
    """Return the `twin_nets` that blends need, renamed with `TWIN_SUFFIX`, and the output net of each task among them.

    A task needs its twin if it has no `epsilon` and, in `nets`, reads a fine-tuned encoder.
    """
    outputs = {
        name: twin_outputs[name]
        for name, task in plan.tasks.items()
        if task.options.epsilon is None and find_tuned_nets(find_upstream_nets(nets, [name]))
    }
    renamed_nets = copy_nets(find_upstream_nets(twin_nets, outputs.values()), TWIN_SUFFIX)
    return renamed_nets, {task: net_name + TWIN_SUFFIX for task, net_name in outputs.items()}
