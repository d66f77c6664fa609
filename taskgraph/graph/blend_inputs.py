"""Decides which `auto` tasks are blended with further models (partners), and which nodes those models may read."""

from taskgraph.diagnostics import DiagnosticCollector
from taskgraph.graph.encoder_inputs import find_pretrained_nodes
from taskgraph.graph.levels import is_pointer
from taskgraph.graph.options.node_options import Auto, Pretrained
from taskgraph.graph.plan import Input, Layer, Node, Plan, Task, find_reachable


def find_blend_inputs(plan: Plan, task: Task) -> list[str]:
    """Return the inputs that the blend partners of `task` read, or an empty list if it is not blended.

    They are the inputs that reach `task` directly or through `auto` layers. Reading any other would bypass a
    bottleneck, or a net, that the spec asks for.
    """
    net = task.options.net
    if not isinstance(net, Auto) or task.options.epsilon is not None or is_pointer(task):
        return []
    if not any(task.name in stage.tasks for stage in plan.stages):
        return []
    is_blended_by_default = task.name in plan.goals or bool(task.options.per)
    is_blended = is_blended_by_default if net.blend is None else net.blend
    if not is_blended:
        return []
    readable_nodes = _find_readable_nodes(plan, task)
    return [name for name in plan.inputs if name in readable_nodes]


def find_blend_encoders(plan: Plan, task: Task) -> list[str]:
    """Return the `pretrained` nodes whose embeddings the blend partners of `task` read. Only a goal has any."""
    net = task.options.net
    if not isinstance(net, Auto | Pretrained) or net.blend is False or task.options.epsilon is not None:
        return []
    if task.name not in plan.goals:
        return []
    readable_nodes = (_find_readable_nodes(plan, task) - plan.tasks.keys()) | {task.name}
    encoders = find_pretrained_nodes(plan.nodes)
    return [name for name, encoder in encoders.items() if name in readable_nodes and encoder.blend]


def _find_readable_nodes(plan: Plan, task: Task) -> set[str]:
    """Return `task` and the nodes that feed it directly or through `auto` layers that do not pool."""

    def list_sources(node: Node) -> list[str]:
        if node is task or (isinstance(node, Layer) and isinstance(node.options.net, Auto) and not node.options.per):
            return [feed.node for feed in node.feeds if not (feed.each or feed.pair)]
        return []

    return find_reachable({name: list_sources(node) for name, node in plan.nodes.items()}, [task.name])


def check_blends(plan: Plan, diagnostics: DiagnosticCollector) -> None:
    """Report each node of `plan` that sets `blend = true` and cannot be blended."""
    for name, node in plan.nodes.items():
        if isinstance(node, Input):
            continue
        net = node.options.net
        if not isinstance(net, Auto) or not net.blend:
            continue
        span = net.get_span("blend")
        if isinstance(node, Layer):
            diagnostics.add_error(f"`{name}` is a layer, so it has no prediction to blend", span, "blend a task")
        elif node.options.epsilon is not None:
            hint = "the bound would hold for only a part of its prediction: remove `blend` or `epsilon`"
            diagnostics.add_error(f"`{name}` has an epsilon, so it cannot be a blend", span, hint)
        elif not find_blend_inputs(plan, node):
            hint = "feed it an input, directly or through `auto` layers"
            diagnostics.add_error(f"`{name}` reads no input for its blend to learn from", span, hint)
