"""The level of each node, and the checks of `per`, `context` and pointers that need no data.

A level is a set of columns that groups rows into units, such as sentences. A node with `per` has one output for each
unit of that level. A node with a `context` reads each row together with the other rows of its unit. A lookahead is a
path by which later rows would reach a node that may read only earlier ones.
"""

from collections.abc import Iterator, Mapping

from taskgraph.diagnostics import DiagnosticCollector
from taskgraph.graph.options.level_options import ROW_LEVEL, Level, Past, Whole, format_level
from taskgraph.graph.options.node_options import Auto, Pretrained
from taskgraph.graph.options.source_options import Word
from taskgraph.graph.plan import Feed, Input, Layer, Node, Plan, Task, has_trees, normalize_name
from taskgraph.graph.registry import get_loss


def make_level(columns: tuple[str, ...]) -> Level:
    """Return the level that `columns` define, whatever their order and case."""
    return tuple(sorted({normalize_name(column) for column in columns}))


def get_level(node: Node) -> Level:
    """Return the level at which `node` has its outputs."""
    return ROW_LEVEL if isinstance(node, Input) else make_level(node.options.per)


def get_context_level(node: Node) -> Level:
    """Return the level of the `context` of `node`, or `ROW_LEVEL` if it has none."""
    if isinstance(node, Input) or not node.options.context:
        return ROW_LEVEL
    return make_level(node.options.context.columns)


def is_causal(node: Node) -> bool:
    """Return whether `node` has a `past` context, and so must not read later rows."""
    return not isinstance(node, Input) and isinstance(node.options.context, Past)


def is_pointer(node: Node | None) -> bool:
    """Return whether `node` is a task that predicts a row of its unit."""
    return isinstance(node, Task) and get_loss(node.options.loss).target_kind == "pointer"


def has_word_source(node: Node | None) -> bool:
    """Return whether `node` is an input with a `word` source."""
    return isinstance(node, Input) and any(isinstance(source, Word) for source in node.sources)


def collect_levels(plan: Plan) -> dict[Level, Layer | Task]:
    """Map each level of `plan` other than `ROW_LEVEL` to the first node that names it."""
    first_nodes: dict[Level, Layer | Task] = {}
    for node in plan.nodes.values():
        if not isinstance(node, Input):
            levels = filter(None, (get_level(node), get_context_level(node)))
            first_nodes = dict.fromkeys(levels, node) | first_nodes  # earlier nodes take precedence
    return first_nodes


def find_context_node(plan: Plan, name: str) -> Layer | Task | None:
    """Return the nearest node with a `context` that is the node `name`, or upstream of it at the same level."""
    upstream_names = plan.find_upstream([name])
    level = get_level(plan.nodes[name])
    for node in reversed(list(plan.nodes.values())):
        if node.name not in upstream_names or isinstance(node, Input):
            continue
        if node.options.context and get_level(node) == level:
            return node
    return None


def find_word_context_nodes(nodes: Mapping[str, Node]) -> set[str]:
    """Return those of `nodes` that read a `word` source in context, and all that are downstream of them.

    Such nodes are expensive to train, since they must learn the language, so their defaults differ.
    """
    word_nodes = {name for name, node in nodes.items() if has_word_source(node)}
    context_nodes: set[str] = set()
    for name, node in nodes.items():
        feed_names = set() if isinstance(node, Input) else {feed.node for feed in node.feeds}
        if feed_names & word_nodes:
            word_nodes.add(name)
        if feed_names & context_nodes or (name in word_nodes and get_context_level(node)):
            context_nodes.add(name)
    return context_nodes


def find_lookaheads(plan: Plan) -> Iterator[tuple[Layer | Task, Layer | Task, Level]]:
    """Yield `(node, upstream_node, level)` where `node` is causal and `upstream_node` reads whole units of `level`.

    A node is causal if it has a `past` context, or if a causal node of the same level feeds it.
    """
    nodes = {name: node for name, node in plan.nodes.items() if not isinstance(node, Input)}
    causal_nodes: dict[str, Layer | Task] = {}
    for name, node in nodes.items():
        causal_feeds = (causal_nodes[feed.node] for feed in node.feeds if feed.node in causal_nodes)
        if is_causal(node) or any(get_level(source) == get_level(node) for source in causal_feeds):
            causal_nodes[name] = node
    for name, node in causal_nodes.items():
        if isinstance(node.options.context, Whole):
            continue
        upstream_names = plan.find_upstream([name])
        for upstream_node in (other for other in nodes.values() if other.name in upstream_names):
            has_whole_context = isinstance(upstream_node.options.context, Whole)
            level = get_context_level(upstream_node) if has_whole_context else get_level(upstream_node)
            if level and level != get_level(node):
                yield node, upstream_node, level


def report_lookahead(
    node: Layer | Task, upstream_node: Layer | Task, level: Level, diagnostics: DiagnosticCollector
) -> None:
    """Report that later rows reach `node` through `upstream_node`, which reads whole units of `level`."""
    option = "context" if isinstance(upstream_node.options.context, Whole) else "per"
    name = upstream_node.name
    message = f"later rows would reach `{node.name}` through `{name}`, which reads a whole {format_level(level)}"
    hint = (
        f"under `past` nothing later may be read: give `{name}` context = past(...) in place of its `{option}`, "
        "or feed it to no task that reads the past"
    )
    diagnostics.add_error(message, upstream_node.options.get_span(option), hint)


def check_levels(plan: Plan, diagnostics: DiagnosticCollector) -> None:
    """Check the levels of each node of `plan`, and report the lookaheads that are certain without the data."""
    for node in plan.nodes.values():
        if not isinstance(node, Input):
            _check_node(node, plan, diagnostics)
    reported_names = set()
    for node, upstream_node, level in find_lookaheads(plan):
        if upstream_node.name in reported_names:
            continue
        causal_nodes = filter(is_causal, (plan.nodes[name] for name in plan.find_upstream([node.name])))
        if not get_level(node) or level in map(get_context_level, causal_nodes):
            reported_names.add(upstream_node.name)
            report_lookahead(node, upstream_node, level, diagnostics)


def _check_node(node: Layer | Task, plan: Plan, diagnostics: DiagnosticCollector) -> None:
    """Check that the `per`, `pooling` and `context` of `node` agree with each other, and with its net and feeds."""
    name = node.name
    options = node.options
    level = get_level(node)
    if options.context and level and set(get_context_level(node)) >= set(level):
        message = f"`{name}` has one output for each {format_level(level)}, so its `context` holds no other output"
        hint = "put the `context` on a layer above it, or name a larger unit"
        diagnostics.add_error(message, options.get_span("context"), hint)
    if options.pooling != ("auto",) and not options.per:
        hint = 'name the unit: per = "column"'
        diagnostics.add_error(f"`{name}` has nothing to pool over", options.get_span("pooling"), hint)
    if isinstance(node, Task) and is_pointer(node):
        _check_pointer(node, diagnostics)
    if has_trees(node):
        _check_trees(node, diagnostics)

    reads_words = any(has_word_source(plan.nodes[feed.node]) for feed in node.feeds)
    is_word_encoder = isinstance(options.net, Pretrained) and reads_words
    if is_word_encoder and (options.per or not isinstance(options.context, Whole)):
        message = f"a pretrained net reads a unit's words as one text, so `{name}` needs a `whole` context and no `per`"
        hint = 'write context = whole("sentence"), and pool its words in the next node'
        diagnostics.add_error(message, options.get_span("context" if options.context else "net"), hint)
    for feed in node.feeds:
        if feed.kind == "at":
            _check_at_feed(node, feed, plan, diagnostics)


def _check_at_feed(node: Layer | Task, feed: Feed, plan: Plan, diagnostics: DiagnosticCollector) -> None:
    """Check that the task of `at(task, source)` is a pointer, and that both arguments have the level of `node`."""
    for argument in (plan.nodes[feed.pair], plan.nodes[feed.node]):
        if argument.name == feed.pair and not is_pointer(argument):
            hint = "give it loss = pointer or loss = tree, and a `context`"
            diagnostics.add_error(f"`{feed.pair}` picks no row for `at` to read", feed.span, hint)
        elif get_level(argument) != get_level(node):
            hint = f"give `{node.name}` and `{argument.name}` the same `per`"
            diagnostics.add_error(f"`{feed}` joins nodes of different levels", feed.span, hint)


def _check_pointer(task: Task, diagnostics: DiagnosticCollector) -> None:
    """Check that the pointer `task` has a suitable `context`, and no option or feed that pointers do not support."""
    options = task.options
    loss = options.loss
    if not options.context:
        hint = 'name the unit: context = whole("sentence")'
        diagnostics.add_error(f"`{task.name}` picks a row of a unit, and names none", options.get_span("loss"), hint)
    elif get_loss(loss).decodes_tree and is_causal(task):
        message = "a tree depends on all of a unit's rows, so it cannot be `past`"
        diagnostics.add_error(message, options.get_span("context"), "write loss = pointer, or context = whole(...)")
    if not isinstance(options.net, Auto | Pretrained):
        diagnostics.add_error(f"`loss = {loss}` has a net of its own", options.get_span("net"), "write net = auto")
    unsupported_options = {"classes": options.classes, "select": options.select, "balance": options.balance != "none"}
    for name, is_set in unsupported_options.items():
        if is_set:
            diagnostics.add_error(f"`{name}` does not apply to `loss = {loss}`", options.get_span(name), "remove it")
    for feed in task.feeds:
        if feed.each:
            diagnostics.add_error(f"`each` does not apply to `loss = {loss}`", feed.span, "list the feeds without it")


def _check_trees(task: Task | Layer, diagnostics: DiagnosticCollector) -> None:
    """Report a context, attention pooling or `at` feed of `task`. They need a gradient, which its trees lack."""
    options = task.options
    hint = "give that to a node above it, trained in an earlier stage, or write net = auto"
    if options.context:
        message = f"the trees of `{task.name}` cannot read rows in context"
        diagnostics.add_error(message, options.get_span("context"), hint)
    if "attention" in options.pooling:
        diagnostics.add_error(f"the trees of `{task.name}` cannot learn attention", options.get_span("pooling"), hint)
    for feed in task.feeds:
        if feed.kind == "at":
            diagnostics.add_error(f"the trees of `{task.name}` cannot read `{feed}`", feed.span, hint)
