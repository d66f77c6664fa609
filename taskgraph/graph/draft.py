"""Merges the statement blocks of a variant into one entry for each node, stage, join, column and setting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from taskgraph.diagnostics import DiagnosticCollector, Span, make_error, make_limit_error, suggest_name
from taskgraph.graph.let_lists import LetLists
from taskgraph.graph.plan import BASE_VARIANT
from taskgraph.graph.variants import SizeBudget, StatementBlock
from taskgraph.syntax import tree

NODE_KINDS = ("input", "layer", "task")
MAX_NODES = 2000
MAX_STAGES = 100


@dataclass
class DraftEntry:
    """The merged values and options of all statements about one subject, still as syntax."""

    kind: str
    name: str
    span: Span
    values: tuple[tree.Value, ...] | None = None  # None if no statement gives any; empty if all were dropped
    options: dict[str, tree.Option] = field(default_factory=dict)


@dataclass
class _BlockScope:
    """What one block has defined so far. Its statements are unordered, so a repeated definition is an error."""

    block: StatementBlock
    definition_spans: dict[tuple[str, str], Span] = field(default_factory=dict)  # by namespace and name
    # By the `id` of an entry and an option's name: the number of subjects of the statement that set it, and the option.
    options: dict[tuple[int, str], tuple[int, tree.Option]] = field(default_factory=dict)
    join_counts: Counter[str] = field(default_factory=Counter)  # by file

    def define(self, kind: str, subject: tree.Atom) -> None:
        """Record that a `kind` statement gives `subject` its values. Raise `SpecError` if one already has."""
        namespace = "node" if kind in NODE_KINDS else kind
        name = "" if kind == "data" else subject.text
        if first_span := self.definition_spans.get((namespace, name)):
            hint = f"the first is on line {first_span.line}; keep one"
            if kind != "data":
                hint += ", or rename one"
            raise make_error(f"`{name or kind}` is defined twice", subject.span, hint, code="duplicate")
        self.definition_spans[namespace, name] = subject.span

    def set_option(self, entry: DraftEntry, option: tree.Option, subject_count: int) -> None:
        """Set `option` in `entry`. Of two statements, the one with the smaller `subject_count` takes precedence."""
        key = (id(entry), option.name.text)
        previous_count, previous_option = self.options.setdefault(key, (subject_count, option))
        is_tie = subject_count == previous_count and previous_option is not option
        if is_tie and tree.format_value(previous_option.value) != tree.format_value(option.value):
            message = f"`{option.name.text}` is set twice for `{'data' if entry.kind == 'data' else entry.name}`"
            hint = f"the first is on line {previous_option.name.span.line}; keep one"
            raise make_error(message, option.name.span, hint, code="duplicate")
        if subject_count <= previous_count:
            self.options[key] = (subject_count, option)
            entry.options[option.name.text] = option


class Draft:
    """A variant after its `blocks` are merged and its lists expanded, and before its options are validated.

    The subjects of a statement are the names after its kind: `a` and `b` in `task a, b <- shared`.
    """

    def __init__(self, blocks: Sequence[StatementBlock], budget: SizeBudget, diagnostics: DiagnosticCollector) -> None:
        self.diagnostics = diagnostics
        self.lists = LetLists(blocks, budget)
        self.nodes: dict[str, DraftEntry] = {}
        self.stages: dict[str, DraftEntry] = {}
        self.joins: dict[str, DraftEntry] = {}
        self.columns: dict[str, DraftEntry] = {}
        self.settings: dict[str, DraftEntry] = {}  # `data`, `train`, `names`, and the defaults as `task` and `layer`
        self.dropped: dict[str, set[str]] = {}  # by the name of a dropped node, the variants that drop it
        self._budget = budget
        self._base_nodes: set[str] = set()
        for block in blocks:
            self._apply_block(block)
        self._remove_references(set(self.dropped))
        for name in self.lists.definitions.keys() & self.nodes.keys():
            span = self.lists.definitions[name].subjects[0].span
            diagnostics.add_error(f"`{name}` is both a list and a node", span, "rename one")

    def get_options(self, setting: str) -> dict[str, tree.Option]:
        """Return the options of `setting`, a key of `settings`, by name. They are empty if it is absent."""
        return self.settings[setting].options if setting in self.settings else {}

    def _apply_block(self, block: StatementBlock) -> None:
        """Merge the statements of `block`. Drops apply first, so that a variant can drop a node and redeclare it."""
        dropped_names: set[str] = set()
        for statement in block.statements:
            if statement.kind.text == "drop":
                with self.diagnostics.catch_errors():
                    dropped_names |= self._apply_drop(statement, block)
        self._remove_references(dropped_names)

        scope = _BlockScope(block)
        for statement in block.statements:
            if statement.kind.text != "drop":
                with self.diagnostics.catch_errors():
                    self._merge_statement(statement, scope)
        if block.name == BASE_VARIANT:
            self._base_nodes = set(self.nodes)

    def _merge_statement(self, statement: tree.Statement, scope: _BlockScope) -> None:
        """Apply `statement` to the entry of each of its subjects: values are replaced, and options merged."""
        kind = statement.kind.text
        if kind == "let":
            scope.define(kind, statement.subjects[0])
            return
        subjects: Sequence[tree.Atom] = statement.subjects or [statement.kind]
        values = statement.subjects if kind == "data" else statement.values
        if kind in ("task", "layer"):
            subjects = self.lists.expand_names(subjects)
        if kind in ("task", "layer", "stage"):
            values = tuple(self.lists.expand(values))
        self._budget.consume(len(subjects) * (1 + tree.count_values(values)), statement.kind.span)
        for subject in subjects:
            if kind in NODE_KINDS and subject.text in self.dropped:
                if not self._is_redeclaration(statement, subject, scope.block):
                    continue
                del self.dropped[subject.text]
            if values:
                scope.define(kind, subject)
            entry = self._get_or_create_entry(kind, subject, scope)
            if values or statement.values:
                entry.values = values
            for option in statement.options:
                scope.set_option(entry, option, len(subjects))

    def _is_redeclaration(self, statement: tree.Statement, subject: tree.Atom, block: StatementBlock) -> bool:
        """Return whether `statement` in `block` declares the dropped node `subject` again.

        The node stays dropped if only a list names it, or if a parent that does not inherit the drop restates it.
        """
        inherits_drop = not self.dropped[subject.text].isdisjoint(block.lineage)
        is_named_directly = any(subject is written_subject for written_subject in statement.subjects)
        return bool(statement.values) and is_named_directly and (inherits_drop or subject.text not in self._base_nodes)

    def _get_or_create_entry(self, kind: str, subject: tree.Atom, scope: _BlockScope) -> DraftEntry:
        """Return the entry of `subject` for a `kind` statement. Raise `SpecError` if its name has another kind."""
        name = subject.text
        key = "data" if kind == "data" else name
        if kind in NODE_KINDS:
            entries = self.nodes
        elif kind == "stage":
            entries = self.stages
        elif kind == "column":
            entries = self.columns
        elif kind == "join":
            entries = self.joins
            scope.join_counts[name] += 1  # one file may be joined twice, as for two Excel sheets
            key = f"{scope.join_counts[name]} {name}"
        else:
            entries = self.settings
        entry = entries.setdefault(key, DraftEntry(kind, name, subject.span))
        if entry.kind != kind:
            article = "an" if entry.kind == "input" else "a"
            hint = f"choose another name, or `drop {name}` first in a variant"
            raise make_error(f"`{name}` is already {article} {entry.kind}", subject.span, hint)
        if len(self.nodes) > MAX_NODES:
            hint = 'a wildcard label makes one task of many columns: label = "attr_*"'
            raise make_limit_error(f"the graph has more nodes than the limit of {MAX_NODES:,}", subject.span, hint)
        if len(self.stages) > MAX_STAGES:
            raise make_limit_error(f"there are more stages than the limit of {MAX_STAGES}", subject.span, "merge some")
        return entry

    def _apply_drop(self, statement: tree.Statement, block: StatementBlock) -> set[str]:
        """Remove the nodes and empty the stages that the `drop` `statement` names. Return the names of the nodes."""
        if block.name == BASE_VARIANT:
            raise make_error("`drop` belongs in a variant", statement.kind.span, "write `variant name { drop ... }`")
        dropped_names = set()
        for word in self.lists.expand_names(statement.subjects):
            if word.text in self.nodes or word.text in self.dropped:
                self.nodes.pop(word.text, None)
                self.dropped.setdefault(word.text, set()).add(block.name)
                dropped_names.add(word.text)
            elif word.text in self.stages:
                self.stages[word.text].values = ()
            else:
                hint = suggest_name(word.text, [*self.nodes, *self.stages])
                self.diagnostics.add_error(f"there is no `{word.text}` to drop", word.span, hint)
        return dropped_names

    def _remove_references(self, names: set[str]) -> None:
        """Remove `names` from the feeds of every node and the tasks of every stage."""
        if not names:
            return
        for entry in [*self.nodes.values(), *self.stages.values()]:
            if entry.values and entry.kind != "input":
                self._budget.consume(1, entry.span)
                entry.values = _remove_names(entry.values, names)


def _remove_names(values: tuple[tree.Value, ...], names: set[str]) -> tuple[tree.Value, ...]:
    """Remove `names` from `values`, with any call that loses all its arguments and any `at` that loses one."""
    kept_values: list[tree.Value] = []
    for value in values:
        if isinstance(value, tree.Call) and value.items:
            items = _remove_names(value.items, names)
            if items and (value.name.text != "at" or len(items) == len(value.items)):
                kept_values.append(replace(value, items=items))
        elif not (isinstance(value, tree.Word) and value.text in names):
            kept_values.append(value)
    return tuple(kept_values)
