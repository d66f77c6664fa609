"""Expands the lists that `let` statements define."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from taskgraph.diagnostics import make_error, make_limit_error
from taskgraph.graph.variants import SizeBudget, StatementBlock
from taskgraph.syntax import tree

MAX_LET_DEPTH = 20


class LetLists:
    """The `let` statements of a variant, by name.

    The last `let` of a name applies to all blocks, so that a variant can change a list that the base uses.
    """

    def __init__(self, blocks: Sequence[StatementBlock], budget: SizeBudget) -> None:
        self.definitions = {
            statement.subjects[0].text: statement
            for block in blocks
            for statement in block.statements
            if statement.kind.text == "let"
        }
        self.used_names: set[str] = set()
        self._budget = budget

    def expand(self, values: Iterable[tree.Value], enclosing_lists: tuple[str, ...] = ()) -> list[tree.Value]:
        """Replace each named or bracketed list in `values` by its members.

        `enclosing_lists` names the lists that are being expanded, outermost first.
        """
        expanded: list[tree.Value] = []
        for value in values:
            if isinstance(value, tree.Word) and value.text in self.definitions:
                expanded += self._expand_list(value, enclosing_lists)
            elif isinstance(value, tree.Sequence):
                expanded += self.expand(value.items, enclosing_lists)
            elif enclosing_lists and not isinstance(value, tree.Word):
                raise make_error("a list holds bare names", value.span, 'columns go in an input: input name = "column"')
            elif isinstance(value, tree.Call):
                expanded.append(replace(value, items=tuple(self.expand(value.items))))
            else:
                expanded.append(value)
        return expanded

    def expand_names(self, values: Iterable[tree.Value]) -> list[tree.Word]:
        """Expand the lists in `values`, and raise `SpecError` unless every result is a bare name."""
        words = []
        for value in self.expand(values):
            if not isinstance(value, tree.Word):
                message = f"expected a name, not `{tree.format_value(value)}`"
                raise make_error(message, value.span, "names are bare words")
            words.append(value)
        return words

    def _expand_list(self, name: tree.Word, enclosing_lists: tuple[str, ...]) -> list[tree.Value]:
        """Return the expanded members of the list `name`, and record that it is used."""
        if name.text in enclosing_lists:
            raise make_error(f"the list `{name.text}` contains itself", name.span, "remove it from its own members")
        if len(enclosing_lists) >= MAX_LET_DEPTH:
            raise make_limit_error(f"lists nest deeper than the limit of {MAX_LET_DEPTH}", name.span, "flatten them")
        members = self.definitions[name.text].values
        self.used_names.add(name.text)
        self._budget.consume(tree.count_values(members), name.span)
        return self.expand(members, (*enclosing_lists, name.text))
