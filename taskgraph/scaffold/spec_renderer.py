"""Renders an `InferredSchema` as the text of a commented spec."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from taskgraph.data.tag_codes import count_tag_codes
from taskgraph.diagnostics import format_list, make_printable
from taskgraph.graph.option_docs import format_option_value
from taskgraph.graph.options.data_options import DataOptions
from taskgraph.graph.options.option_model import format_spec_value
from taskgraph.graph.plan import normalize_name
from taskgraph.scaffold.inferred_schema import InferredSchema
from taskgraph.tables.table import Table

LINE_WIDTH = 110
MIN_WILDCARD_COLUMNS = 3  # with one prefix, from which they are written as a wildcard
RESERVED_NAMES = ("id", "variant", "seed", "fold")  # columns of the predictions, which no node may be called
OPTION_COMMENTS = {
    "id": "names each row in the predictions",
    "group": "rows that share it stay on one side of every split",
    "split": "which rows are tested on",
    "order": "the order of a sentence's words",
}
# Small enough to train on a laptop.
DEFAULT_ENCODERS = {
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "image": "timm/resnet18.a1_in1k",
    "audio": "openai/whisper-tiny",
}
ENCODER_NOTE = 'is downloaded at its first use, and needs: pip install "taskgraph-dsl[embed]"'
_PREFIX_PATTERN = re.compile(r"[^_.]+[_.]|\D+(?=\d+$)")


class SpecRenderer:
    """Renders one spec for `table`, with a task for each of `labels`. The first is the goal."""

    def __init__(self, table: Table, schema: InferredSchema, labels: Sequence[str]) -> None:
        self.table = table
        self.schema = schema
        self._used_names = set(RESERVED_NAMES)
        self.task_labels = {self._allocate_name(column): column for column in labels}
        self.goal, *self.intermediate_tasks = self.task_labels

        # Names are allocated in this order, so that a task keeps its column's name before any other node.
        self.inputs = self._group_inputs()
        self.media_inputs = {self._allocate_name(column): column for column in schema.media_columns}
        self.encoders = {self._allocate_name(f"{name}_encoder"): name for name in self.media_inputs}
        has_shared_layer = schema.sentences or (self.intermediate_tasks and (self.inputs or len(self.encoders) > 1))
        self.shared_layer = self._allocate_name("shared") if has_shared_layer else None

    def render(self, table_path: Path, options: DataOptions, column_statements: Sequence[str]) -> str:
        """Return the spec, with the `data` `options` that the user set and the derived `column_statements`."""
        goal_label = self.task_labels[self.goal]
        sections = [
            _wrap_comment(
                f'Predicts "{goal_label}" from {self.table.name}. Each line is a guess: read before you run.'
            ),
            [*self._render_data(table_path, options), *column_statements],
            self._render_inputs(),
            self._render_nodes(),
            self._render_hierarchy_section(),
        ]
        if "words" in self.schema.inputs.values():
            sections.append(self._render_encoder_variant())
        return "\n\n".join("\n".join(lines) for lines in sections) + "\n"

    def _render_data(self, table_path: Path, options: DataOptions) -> Iterator[str]:
        yield f"data {format_spec_value(table_path.as_posix())} {{"
        for name, value in options:
            if name in options.model_fields_set:
                yield f"  {name} = {format_option_value(DataOptions, name, value)}"
        for name, comment in OPTION_COMMENTS.items():
            if name in self.schema.options:
                yield f"  {name} = {self.schema.options[name]}  # {comment}"
        if "group" not in (*self.schema.options, *options.model_fields_set) and not self.schema.unit_keys:
            yield '  # If one person or source has several rows, name its column: group = "speaker"'
        yield "}"

    def _render_inputs(self) -> Iterator[str]:
        yield "# Inputs must be known when you predict. Remove any that is not, such as another label."
        for name, sources in self.inputs.items():
            yield _wrap_list(f"input {name} =", sources)
        for name, column in self.media_inputs.items():
            yield f"input {name} = {self.schema.media_columns[column]}({format_spec_value(column)})"
        columns_by_reason = defaultdict(list)
        for column, reason in self.schema.excluded.items():
            columns_by_reason[reason].append(format_spec_value(column))
        for reason, columns in columns_by_reason.items():
            yield from _wrap_comment(f"Left out {format_list(columns, 30)}: {reason}.")

    def _render_nodes(self) -> Iterator[str]:
        """Yield the encoders, the shared layer, the intermediate tasks and the goal."""
        if self.encoders:
            yield f"# A pretrained model {ENCODER_NOTE}"
        for name, input_name in self.encoders.items():
            modality = self.schema.media_columns[self.media_inputs[input_name]]
            yield f"layer {name} <- {input_name} {_format_encoder_block(modality)}"
        feeds = [*self.inputs, *self.encoders]
        if self.shared_layer:
            block = f" {{ {self._format_context()} }}" if self.schema.sentences else ""
            yield _wrap_list(f"layer {self.shared_layer} <-", feeds) + block
            feeds = [self.shared_layer]
        if self.schema.unit_keys:
            yield "# A task with `per` has one label for each value of that column, and is predicted once for each."
        for task in self.intermediate_tasks:
            yield self._render_task(task, feeds)
        goal_feeds = [*feeds, *(task for task in self.intermediate_tasks if not self._is_dependency_head(task))]
        for task in filter(self._is_dependency_head, self.intermediate_tasks):
            goal_feeds += [f"hidden({task})", f"at({task}, {feeds[0]})"]
        yield self._render_task(self.goal, goal_feeds)

    def _render_task(self, task: str, feeds: Iterable[str]) -> str:
        column = self.task_labels[task]
        options = []
        comment = ""
        if column != task:
            options.append(f"label = {format_spec_value(column)}")
        if column in self.schema.coded_labels or self._has_tag_codes(task):
            options.append("loss = cross_entropy")
            comment = "  # as classes; for an amount, use loss = mse"
        if self._is_dependency_head(task):
            options += [self._format_context(), "loss = tree"]
        elif column in self.schema.unit_keys:
            options.append(f"per = {format_spec_value(self.schema.unit_keys[column])}")
        block = f" {{ {', '.join(options)} }}" if options else ""
        return _wrap_list(f"task {task} <-", feeds) + block + comment

    def _render_hierarchy_section(self) -> Iterator[str]:
        """Yield a variant without the intermediate tasks or, if there are none, a hint on adding some."""
        if self.intermediate_tasks:
            yield "# The same model without the intermediate tasks: the report says whether they help."
            yield f"variant flat {{ drop {', '.join(self.intermediate_tasks)} }}"
            return
        yield "# A column that is filled in here, but unknown when you predict, can be an intermediate task."
        yield "# For a hierarchy, give `taskgraph new` a --via COLUMN for each, and another --out."
        if self.schema.suggested_tasks:
            names = format_list(map(format_spec_value, self.schema.suggested_tasks))
            yield from _wrap_comment(f"These say most about the goal: {names}.")

    def _render_encoder_variant(self) -> Iterator[str]:
        input_reader = f"layer {self.shared_layer}" if self.shared_layer else f"task {self.goal}"
        yield "# To compare with a fine-tuned model of English text, remove the # from the last line."
        yield f"# It is slower, {ENCODER_NOTE}"
        yield f"# variant encoder {{ {input_reader} {_format_encoder_block('text')} }}"

    def _group_inputs(self) -> dict[str, list[str]]:
        """Return the sources by input name: one input for each exact wildcard, then one for the rest of each kind."""
        if self.schema.sentences:
            return {self._allocate_name("words"): [f"word({format_spec_value(self.schema.sentences.word)})"]}
        columns_by_prefix = defaultdict(list)
        for column, kind in self.schema.inputs.items():
            match = _PREFIX_PATTERN.match(column)
            if match and kind != "words":
                columns_by_prefix[match[0]].append(column)

        inputs = {}
        matched_columns = set()
        for prefix, columns in columns_by_prefix.items():
            if len(columns) < MIN_WILDCARD_COLUMNS:
                continue
            if self.table.match_columns(f"{prefix}*", None, self.schema.reserved) == columns:
                inputs[self._allocate_name(prefix)] = [format_spec_value(f"{prefix}*")]
                matched_columns.update(columns)
        remaining_kinds = {column: kind for column, kind in self.schema.inputs.items() if column not in matched_columns}
        for kind in "numbers", "categories", "words":
            sources = [format_spec_value(column) for column in remaining_kinds if remaining_kinds[column] == kind]
            if kind == "words":
                sources = [f"text({source})" for source in sources]
            if sources:
                inputs[self._allocate_name(kind)] = sources
        return inputs

    def _has_tag_codes(self, task: str) -> bool:
        """Return whether `task` labels words with more than two integer tag codes."""
        column = self.task_labels[task]
        if not self.schema.sentences or self._is_dependency_head(task):
            return False
        is_numeric = self.table.infer_type(column, None) == "numbers"
        return is_numeric and count_tag_codes(self.table.read_numbers([column], None)) > 2

    def _is_dependency_head(self, task: str) -> bool:
        """Return whether `task` predicts each word's head in a dependency parse."""
        return bool(self.schema.sentences) and normalize_name(self.task_labels[task]) == "head"

    def _format_context(self) -> str:
        assert self.schema.sentences
        return f"context = whole({format_spec_value(self.schema.sentences.sentence)})"

    def _allocate_name(self, column: str) -> str:
        """Return an identifier for `column` that no other node has."""
        name = to_identifier(column)
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name


def to_identifier(column: str) -> str:
    """Return a name for `column` that a spec can write without quotes."""
    name = re.sub(r"\W+", "_", column).strip("_") or "column"
    return name if name[0].isalpha() else f"_{name}"


def _format_encoder_block(modality: str) -> str:
    return f"{{ net = pretrained({format_spec_value(DEFAULT_ENCODERS[modality])}) }}"


def _wrap_comment(text: str) -> list[str]:
    return textwrap.wrap(
        make_printable(text), LINE_WIDTH, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False
    )


def _wrap_list(prefix: str, items: Iterable[str]) -> str:
    """Return `prefix` and the comma-separated `items`, wrapped at `LINE_WIDTH` without breaking an item."""
    lines = [prefix]
    for item in items:
        if len(lines[-1]) + len(item) > LINE_WIDTH and lines[-1] != prefix:
            lines.append(" ")
        lines[-1] += f" {item},"
    return "\n".join(lines).removesuffix(",")
