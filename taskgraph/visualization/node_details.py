"""The lines of text that describe a node's settings in a drawing."""

import math
from collections.abc import Iterable, Iterator, Sequence

from taskgraph.diagnostics import format_list
from taskgraph.graph.option_docs import format_option_value
from taskgraph.graph.options.node_options import LayerOptions
from taskgraph.graph.plan import Input, Node, Task

MAX_LISTED_SOURCES = 6
MAX_LISTED_ALTERNATIVES = 4
NO_SOURCES = "nothing"
UNCONSTRAINED = "no ε"
OPTION_DEFAULTS = {"context": None, "pooling": ("auto",)}  # these options are shown only if they are set


def describe_node(candidates: Sequence[Node], resolved_loss: str | None) -> Iterator[str]:
    """Yield the lines for one node, of which `candidates` has a version for each candidate of `choose`.

    `resolved_loss` is the loss that a run chose for a task, if it is known.
    """
    inputs = [node for node in candidates if isinstance(node, Input)]
    if inputs:
        yield from _describe_sources(inputs)
        return
    tasks = [node for node in candidates if isinstance(node, Task)]
    node_options = [node.options for node in candidates if not isinstance(node, Input)]
    if tasks and tasks[0].label != tasks[0].name:
        yield f'label "{tasks[0].label}"'
    nets = [str(options.net) for options in node_options]
    if not tasks or set(nets) != {"auto"}:
        yield _join_alternatives("auto net" if net == "auto" else net for net in nets)
    for option, default in OPTION_DEFAULTS.items():
        values = [getattr(options, option) for options in node_options]
        if any(value != default for value in values):
            yield _join_alternatives(f"{option} {format_option_value(LayerOptions, option, value)}" for value in values)
    if tasks:
        loss = _join_alternatives(_format_loss(task, resolved_loss) for task in tasks)
        constraint = _join_alternatives(map(_format_constraint, tasks))
        yield loss if constraint == UNCONSTRAINED else f"{loss}, {constraint}"
        labeled_fraction = tasks[0].options.labelled
        if labeled_fraction < 1:
            yield f"{100 * labeled_fraction:g}% labelled"


def _describe_sources(inputs: Sequence[Input]) -> Iterator[str]:
    """Yield a line for the sources that all of `inputs` share, and one for those in which they differ."""
    shared_sources = set.intersection(*(set(node.sources) for node in inputs))
    if shared_sources:
        yield format_list([source for source in inputs[0].sources if source in shared_sources], MAX_LISTED_SOURCES)
    other_sources = ([source for source in node.sources if source not in shared_sources] for node in inputs)
    line = _join_alternatives(format_list(sources, MAX_LISTED_SOURCES) or NO_SOURCES for sources in other_sources)
    if line != NO_SOURCES:
        yield line


def _join_alternatives(texts: Iterable[str]) -> str:
    alternatives = list(dict.fromkeys(texts))
    if len(alternatives) > MAX_LISTED_ALTERNATIVES:
        alternatives[MAX_LISTED_ALTERNATIVES - 1 :] = ["others"]
    return " or ".join(alternatives)


def _format_loss(task: Task, resolved_loss: str | None) -> str:
    options = task.options
    loss = resolved_loss or options.loss
    if loss == "auto":  # without `classes`, it depends on the data
        loss = "cross_entropy" if options.classes else "cross_entropy or mse"
    weight = "" if options.weight in (None, 1) else f" × {options.weight:g}"
    return loss.replace("cross_entropy", "cross-entropy") + weight


def _format_constraint(task: Task) -> str:
    options = task.options
    if options.frozen:
        return "frozen"
    if options.epsilon is None:
        return UNCONSTRAINED
    if options.epsilon == math.inf:
        return "ε = ∞"
    reference = "" if options.reference == "best" else f" ({options.reference})"
    return f"ε = {options.epsilon:.10g}{reference}"
