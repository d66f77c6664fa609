"""Options set from outside the spec, as with `--set train.epochs=5`. They apply last, to every variant."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from taskgraph.diagnostics import Source, Span, make_error, suggest_name
from taskgraph.graph.draft import Draft, DraftEntry
from taskgraph.graph.stages import DEFAULT_STAGE
from taskgraph.syntax import tree
from taskgraph.syntax.lexer import NAME_PATTERN
from taskgraph.syntax.parser import parse_options

_OVERRIDE = re.compile(
    rf"\s*(?:(?P<kind>defaults|task|layer|stage)\.)?(?P<subject>{NAME_PATTERN})\.(?P<option>{NAME_PATTERN})"
    r"\s*=\s*(?P<value>.+)"
)
# A value with quotes, a call, a list or a comparison goes to the parser. Any other is taken literally.
_STRUCTURED_VALUE = re.compile(r'["(\[<=]|\w\s*,\s*\w')
# The keys of `Draft.settings` that an override of each kind can name.
_SETTING_NAMES = {None: ("train", "data", "names"), "defaults": ("task", "layer")}


@dataclass(frozen=True)
class Override:
    """One `[kind.]subject.option=value` override."""

    kind: str | None
    subject: tree.Word
    option: tree.Option

    @classmethod
    def parse(cls, text: str) -> Override:
        """Parse `text`, the argument of one `--set`."""
        source = Source("--set", text)
        match = _OVERRIDE.fullmatch(text)
        if not match:
            hint = "write NAME.OPTION=VALUE, as in train.epochs=5 or arousal.epsilon=1.1"
            raise make_error(f"cannot read the setting `{text}`", Span(source, 0, len(text)), hint)
        subject, name, value = (
            tree.Word(match[group], Span(source, *match.span(group))) for group in ("subject", "option", "value")
        )
        if subject.text == "names" and not match["kind"] and not value.text.startswith('"'):
            return cls(None, subject, tree.Option(name, tree.Text(value.text, value.span)))
        option = tree.Option(name, value)
        if _STRUCTURED_VALUE.search(value.text):
            option, *extra_options = parse_options(source, name.span.start)
            if extra_options:
                raise make_error(
                    "a setting holds one option", extra_options[0].name.span, "give `--set` again for each"
                )
        if name.text != "goal":  # goals are names of tasks, and stay bare
            option = replace(option, value=_quote_atoms(option.value))
        return cls(match["kind"], subject, option)

    def apply(self, drafts: Sequence[Draft]) -> None:
        """Set the option in each of `drafts` that has the subject. Raise `SpecError` if none has it."""
        entries = [entry for draft in drafts for entry in self._find_entries(draft)]
        if not entries:
            name = self.subject.text
            if name in ("task", "layer"):
                hint = f"write defaults.{name}.OPTION=VALUE"
            else:
                nodes = [entry.name for entry in drafts[0].nodes.values() if entry.kind != "input"]
                hint = suggest_name(
                    name, ["train", "data", "defaults.task", "defaults.layer", *nodes, *drafts[0].stages]
                )
            raise make_error(f"there is no `{name}` with options to set", self.subject.span, hint)
        for entry in entries:
            entry.options[self.option.name.text] = self.option

    def _find_entries(self, draft: Draft) -> list[DraftEntry]:
        """Return the entries of `draft` that the subject names. Create that of a setting or a default stage."""
        name = self.subject.text
        span = self.subject.span
        if name in _SETTING_NAMES.get(self.kind, ()):
            return [draft.settings.setdefault(name, DraftEntry(self.kind or name, name, span))]
        words = draft.lists.expand_names([self.subject])
        nodes = [draft.nodes[word.text] for word in words if word.text in draft.nodes]
        nodes = [node for node in nodes if node.kind != "input" and self.kind in (None, node.kind)]
        if nodes:
            return nodes
        if self.kind in (None, "stage") and (name in draft.stages or _is_default_stage(name, draft)):
            return [draft.stages.setdefault(name, DraftEntry("stage", name, span))]
        return []


def _is_default_stage(name: str, draft: Draft) -> bool:
    return bool(DEFAULT_STAGE.fullmatch(name)) and not any(entry.values for entry in draft.stages.values())


def _quote_atoms(value: tree.Value) -> tree.Value:
    """Convert the atoms of `value` to quoted text: the shell removes quotes, so a bare word may be a column."""
    if isinstance(value, tree.Sequence):
        return replace(value, items=tuple(map(_quote_atoms, value.items)))
    if isinstance(value, tree.Atom) and value.text not in ("none", "auto"):
        return tree.Text(value.text, value.span)
    return value
