"""Summarizes a plan as statements with every default filled in, and computes the difference of two plans."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from os.path import normpath

from taskgraph.graph.option_docs import format_choice_with_defaults, format_option_value
from taskgraph.graph.options.option_model import Options, format_spec_value
from taskgraph.graph.options.train_options import StageOptions
from taskgraph.graph.plan import Feed, Input, Node, Plan, Task


@dataclass(frozen=True)
class SummaryLine:
    """One statement of a summary, with its values and options formatted as spec text."""

    kind: str
    name: str = ""
    values: str = ""  # with their operator: `<- voice`
    options: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str]:
        """The kind and the name, which identify the statement across plans."""
        return self.kind, self.name


def summarize_plan(plan: Plan) -> list[SummaryLine]:
    """Return the statements of `plan`, with a `choose` wherever its candidates differ."""
    if not plan.candidates:
        return _summarize_candidate(plan)
    versions: dict[tuple[str, str], list[SummaryLine]] = {
        line.key: [] for line in _summarize_candidate(plan.longest_alternative)
    }
    for candidate in plan.candidates:
        for line in _summarize_candidate(candidate):
            versions.setdefault(line.key, []).append(line)
    merged_lines = []
    for lines in versions.values():
        first_line = lines[0]
        values = first_line.values
        if first_line.kind == "input":
            values = _format_sources([candidate.inputs[first_line.name] for candidate in plan.candidates])
        options = {name: _format_alternatives(line.options[name] for line in lines) for name in first_line.options}
        merged_lines.append(replace(first_line, values=values, options=options))
    return merged_lines


def diff_choices(first: Plan, second: Plan) -> list[tuple[SummaryLine, str]]:
    """Return `(line of first, option name)` for each option that differs in `second` and has a `choose` in either.

    An empty name stands for the line's values.
    """
    if not first.candidates and not second.candidates:
        return []
    second_lines = {line.key: line for line in summarize_plan(second)}
    differences = []
    for line in summarize_plan(first):
        second_line = second_lines.get(line.key, line)
        for name, first_value in (line.options | {"": line.values}).items():
            second_value = second_line.options.get(name, second_line.values)
            if first_value != second_value and "choose(" in first_value + second_value:
                differences.append((line, name))
    return differences


def diff_plans(plan: Plan, base: Plan) -> list[SummaryLine]:
    """Return a `drop` line for what `plan` omits from `base`, then its lines reduced to the parts that differ."""
    base_lines = {line.key: line for line in summarize_plan(base)}
    lines = summarize_plan(plan)
    if [stage.name for stage in plan.stages] != [name for kind, name in base_lines if kind == "stage"]:
        # The order of stages matters, so list them all.
        base_lines |= {key: replace(line, values="") for key, line in base_lines.items() if line.kind == "stage"}
    keys = {line.key for line in lines}
    dropped = [f"stage {name}" if kind == "stage" else name for kind, name in base_lines if (kind, name) not in keys]
    differences = [SummaryLine("drop", ", ".join(dropped))] if dropped else []
    for line in lines:
        base_line = base_lines.get(line.key, SummaryLine(line.kind))
        options = {name: value for name, value in line.options.items() if base_line.options.get(name) != value}
        has_new_values = line.values != base_line.values
        if options or has_new_values:
            differences.append(replace(line, values=line.values if has_new_values else "", options=options))
    return differences


def group_lines(lines: Iterable[SummaryLine]) -> list[SummaryLine]:
    """Merge the task or layer `lines` that differ only in name and label."""
    groups: dict[object, list[SummaryLine]] = {}
    for index, line in enumerate(lines):
        compared_options = line.options | {"label": "label" in line.options}  # only a label's presence is compared
        key = (line.kind, line.values, *compared_options.items())
        groups.setdefault(key if line.kind in ("task", "layer") else index, []).append(line)
    merged_lines = []
    for group in groups.values():
        options = dict(group[0].options)
        if "label" in options:
            options["label"] = ", ".join(line.options["label"] for line in group)
        merged_lines.append(replace(group[0], name=", ".join(line.name for line in group), options=options))
    return merged_lines


def _summarize_candidate(plan: Plan) -> list[SummaryLine]:
    """Return the statements of `plan` itself, ignoring its `candidates`. Inputs precede the other nodes."""
    data = plan.data
    lines = [SummaryLine("data", values=format_spec_value(normpath(data.file)), options=_format_options(data.options))]
    for join in data.joins:
        lines.append(SummaryLine("join", format_spec_value(normpath(join.file)), options=_format_options(join.options)))
    lines += [SummaryLine("column", column.name, f"= {column.function}") for column in data.columns]
    lines += map(_summarize_node, sorted(plan.nodes.values(), key=lambda node: not isinstance(node, Input)))
    for stage in plan.stages:
        lines.append(SummaryLine("stage", stage.name, f"= {', '.join(stage.tasks)}", _format_options(stage.options)))
    train_options = {
        name: value for name, value in _format_options(plan.train).items() if name not in StageOptions.model_fields
    }
    return [*lines, SummaryLine("train", options=train_options)]


def _summarize_node(node: Node) -> SummaryLine:
    if isinstance(node, Input):
        return SummaryLine("input", node.name, _format_sources([node]))
    feeds = f"<- {_format_feeds(node.feeds)}"
    options = _format_options(node.options)
    if isinstance(node, Task):
        del options["label"]  # it goes first, with its default resolved
        return SummaryLine("task", node.name, feeds, {"label": format_spec_value(node.label)} | options)
    return SummaryLine("layer", node.name, feeds, options)


def _format_alternatives(values: Iterable[str]) -> str:
    distinct_values = list(dict.fromkeys(values))
    return f"choose({', '.join(distinct_values)})" if len(distinct_values) > 1 else distinct_values[0]


def _format_sources(versions: Sequence[Input]) -> str:
    """Format the sources of one input, given its `versions` in all candidates."""
    source_lists = [list(map(format_choice_with_defaults, node.sources)) for node in versions]
    if len(set(map(len, source_lists))) > 1:
        return "= " + _format_alternatives(f"[{', '.join(sources)}]" for sources in source_lists)
    return "= " + ", ".join(map(_format_alternatives, zip(*source_lists, strict=True)))


def _format_feeds(feeds: tuple[Feed, ...]) -> str:
    branches = ", ".join(str(feed) for feed in feeds if feed.each)
    return ", ".join(dict.fromkeys(f"each({branches})" if feed.each else str(feed) for feed in feeds))


def _format_options(options: Options) -> dict[str, str]:
    return {name: format_option_value(type(options), name, value) for name, value in options}
