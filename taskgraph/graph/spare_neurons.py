"""Decides which layers get spare neurons.

These are extra neurons of a shared layer that no constrained task reads. Their updates cannot make the gate revert a
step, so the other tasks can keep learning through them.
"""

from collections.abc import Collection

from taskgraph.graph.options.node_options import Auto, Pretrained
from taskgraph.graph.plan import Layer, Plan


def find_layers_with_spare_neurons(plan: Plan, base_spare_layers: Collection[str]) -> frozenset[str]:
    """Return the `auto` and `pretrained` layers of `plan` that are constrained, and feed a node that keeps learning.

    The layers in `base_spare_layers` have spare neurons in every variant. Otherwise the base would be the wider model,
    and would seem to gain from its constrained tasks, even from one that is pure noise.
    """
    constrained_nodes = plan.constrained_nodes
    nodes_allowing_spares = plan.find_upstream(
        name for name, task in plan.tasks.items() if task.options.is_gated and task.options.enforce == "spare"
    )
    spare_layers: set[str] = set()
    for name, node in reversed(list(plan.nodes.items())):
        if not isinstance(node, Layer) or not isinstance(node.options.net, Auto | Pretrained):
            continue
        # For a constrained node, the `enforce` of its own tasks decides, so `revert` overrides the base.
        is_inherited = name in base_spare_layers and name not in constrained_nodes
        consumers = plan.graph.succ[name]
        has_free_consumer = any(consumer not in constrained_nodes or consumer in spare_layers for consumer in consumers)
        if has_free_consumer and (name in nodes_allowing_spares or is_inherited):
            spare_layers.add(name)
    return frozenset(spare_layers)


def find_base_spare_layers(plan: Plan, base: Plan | None) -> set[str]:
    """Return the layers with spare neurons in the candidates of `base` whose setting agrees with that of `plan`.

    If none agrees, all candidates count.
    """
    setting = dict(plan.setting)
    candidates = base.alternatives if base else ()
    matching_candidates = [
        candidate
        for candidate in candidates
        if all(setting.get(name, value) == value for name, value in candidate.setting)
    ]
    return {name for candidate in matching_candidates or candidates for name in candidate.layers_with_spare_neurons}
