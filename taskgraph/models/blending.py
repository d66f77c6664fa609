"""The partner models with which a task's own net is blended.

For a table, they are trees and a periodic net. For an encoder, they are a twin on terms and a linear probe. They feed
only the blend, so variants in which they read the same inputs share them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from taskgraph.features.blocks import Block, IndicatorBlock, NumericBlock, SparseCategoryBlock
from taskgraph.features.preprocessor import FeatureSet
from taskgraph.features.variant_data import VariantData
from taskgraph.graph.blend_inputs import find_blend_encoders, find_blend_inputs
from taskgraph.graph.levels import get_level
from taskgraph.graph.options.node_options import Auto
from taskgraph.graph.plan import Feed, Input, Task, get_input_key
from taskgraph.models.auto_defaults import build_blend_learners
from taskgraph.models.compiler import get_input_blocks, get_input_pooling, get_selection_key, make_net
from taskgraph.models.encoder_nets import ENCODER_SUFFIX, find_tuned_nets
from taskgraph.models.heads import Head
from taskgraph.models.learners.blend import BlendLearner
from taskgraph.models.learners.probe import LinearProbeLearner
from taskgraph.models.net import Net, Nets, find_upstream_nets

MAX_BLENDED_GOALS = 8  # each goal has separate partners
MAX_PARTNER_FEATURES = 2000  # dense features, unless the task has `blend = true`
MAX_LINEAR_OUTPUTS = 32
MAX_PROBE_ROWS = 2000  # labeled rows; with more, a task's own net has learned all that a probe would
# The default weights in a blend:
POOLED_LINEAR_WEIGHT = 0.6  # of a pooled linear model that is the only partner, as for texts
PRIMARY_WEIGHT = 0.7  # of a task's own net, if it reads more than its partners do
PROBE_FRACTION = 0.6  # the part of the own net's weight that goes to a probe that reads the same inputs


def build_partner_nets(data: VariantData, nets: Nets) -> dict[str, list[Net]]:
    """Return the untrained nets that `auto` adds to the compiled `nets`, for each task that has any."""
    partners = {}
    for name, task in data.plan.tasks.items():
        head = nets[name].head
        assert head
        task_partners = [
            *_build_table_partners(task, head, data),
            *_build_pooled_linear(task, head, data),
            *_build_encoder_probe(task, head, data, nets),
        ]
        if task_partners:
            partners[name] = task_partners
    return partners


def add_blends(
    data: VariantData, nets: Nets, outputs: Mapping[str, str], partners: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Net], dict[str, str]]:
    """Return the trained `nets` followed by the blends, and `outputs` with each blend as its task's output net.

    `partners` has the names of each task's partner nets. A task with an `epsilon` gets no blend, so that its bound
    holds for its whole prediction.
    """
    all_nets = dict(nets)
    all_outputs = dict(outputs)
    for name, task in data.plan.tasks.items():
        net = nets[name]
        partner_names = partners.get(name, ())
        upstream_nets = find_upstream_nets(nets, [outputs[name]])
        reads_encoder = bool(find_tuned_nets(upstream_nets))
        if task.options.epsilon is not None or not (partner_names or reads_encoder):
            continue
        assert net.head
        assert net.supervision
        # An encoder's twin and probe have learned from the other tasks' labels, just as the task's own net has.
        other_tasks = () if reads_encoder else data.plan.tasks.values()
        peer_tasks = [other for other in other_tasks if get_level(other) == get_level(task)]
        blend = Net(
            f"{name}+blend",
            BlendLearner(net.head, _choose_default_weights(nets, upstream_nets, partner_names)),
            net.head,
            FeatureSet(),
            tuple(Feed(source, "scores", width=net.head.width) for source in (outputs[name], *partner_names)),
            supervision=net.supervision,
            guide_supervisions=((net.supervision,), tuple(map(data.get_supervision, peer_tasks))),
        )
        all_nets[blend.name] = blend
        all_outputs[name] = blend.name
    return all_nets, all_outputs


def _build_table_partners(task: Task, head: Head, data: VariantData) -> list[Net]:
    """Return the trees and the periodic net of `task`. Without `blend = true`, they read only ordinary columns."""
    options = task.options.net
    if not isinstance(options, Auto):
        return []
    keys = _list_blend_input_keys(task, data)
    if not options.blend:
        keys = tuple(key for key in keys if key in data.blocks and all(map(_is_ordinary_column, data.blocks[key])))
        dense_blocks = (
            block for key in keys for block in data.blocks[key] if not isinstance(block, SparseCategoryBlock)
        )
        dense_width = sum(block.width for block in dense_blocks)
        if len(data.plan.goals) > MAX_BLENDED_GOALS or dense_width > MAX_PARTNER_FEATURES:
            return []
    if not keys:
        return []
    inputs = FeatureSet(keys, get_selection_key(task, data), get_input_pooling(task))
    blocks = [block for input_blocks in get_input_blocks(inputs, data) for block in input_blocks]
    return [
        replace(make_net(f"{task.name}+{kind}", task, learner, inputs, (), data), role="table_partner")
        for kind, learner in build_blend_learners(options, head, blocks).items()
    ]


def _build_pooled_linear(task: Task, head: Head, data: VariantData) -> list[Net]:
    """Return a linear model of the pooled inputs of a `task` with `per`: few units cannot train a hidden layer."""
    if not task.options.per or head.width > MAX_LINEAR_OUTPUTS:
        return []
    keys = tuple(key for key in _list_blend_input_keys(task, data) if key in data.blocks)
    if not keys:
        return []
    inputs = FeatureSet(keys, get_selection_key(task, data), get_input_pooling(task))
    net = make_net(f"{task.name}+linear", task, LinearProbeLearner(head), inputs, (), data)
    return [replace(net, role="pooled_linear")]


def _build_encoder_probe(task: Task, head: Head, data: VariantData, nets: Nets) -> list[Net]:
    """Return a linear model of the fine-tuned encoders above `task`, if it has few labels."""
    encoder_names = [name + ENCODER_SUFFIX for name in find_blend_encoders(data.plan, task)]
    feeds = tuple(Feed(name, "hidden", width=nets[name].learner.hidden) for name in encoder_names if name in nets)
    if not feeds:
        return []
    if any(net.context_level for net in find_upstream_nets(nets, [task.name]).values()):
        return []  # a probe reads each row without context
    labeled_count = data.labels[task.name].is_present[data.dataset.folds[-1].training].sum()
    if labeled_count * task.options.labelled > MAX_PROBE_ROWS:
        return []
    net = make_net(f"{task.name}+probe", task, LinearProbeLearner(head), FeatureSet(), feeds, data)
    return [replace(net, role="encoder_probe")]


def _choose_default_weights(nets: Nets, upstream_nets: Nets, partner_names: Sequence[str]) -> tuple[float, ...]:
    """Return the default blend weight of a task's own net, which reads `upstream_nets`, and then of each partner."""

    def read_all_inputs(names: Sequence[str]) -> bool:
        has_context = any(net.learner.needs_sequences for net in upstream_nets.values())
        return _get_input_keys(upstream_nets) <= _get_input_keys(find_upstream_nets(nets, names)) and not has_context

    if len(partner_names) == 1 and nets[partner_names[0]].role == "pooled_linear":
        return 1 - POOLED_LINEAR_WEIGHT, POOLED_LINEAR_WEIGHT
    probes = [name for name in partner_names if nets[name].role == "encoder_probe" and read_all_inputs([name])]
    others = [name for name in partner_names if name not in probes]
    primary_weight = 1 / (1 + len(others)) if not others or read_all_inputs(others) else PRIMARY_WEIGHT
    probe_weight = primary_weight * PROBE_FRACTION if probes else 0.0
    partner_weights = (probe_weight if name in probes else (1 - primary_weight) / len(others) for name in partner_names)
    return primary_weight - probe_weight, *partner_weights


def _get_input_keys(nets: Nets) -> set[str]:
    return {key for net in nets.values() for key in net.inputs.inputs}


def _list_blend_input_keys(task: Task, data: VariantData) -> tuple[str, ...]:
    nodes = (data.plan.nodes[name] for name in find_blend_inputs(data.plan, task))
    return tuple(dict.fromkeys(get_input_key(node) for node in nodes if isinstance(node, Input)))


def _is_ordinary_column(block: Block) -> bool:
    if isinstance(block, NumericBlock):
        return block.origin == "measurement"
    return isinstance(block, IndicatorBlock | SparseCategoryBlock)
