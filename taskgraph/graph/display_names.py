"""The `names` statement: display names of nodes, variants and `by` columns, for drawings and captions."""

from collections.abc import Sequence

from taskgraph.diagnostics import DiagnosticCollector, suggest_name
from taskgraph.graph.draft import Draft
from taskgraph.graph.plan import Plan
from taskgraph.syntax import tree

MAX_DISPLAY_NAME_LENGTH = 200  # characters


def read_display_names(draft: Draft) -> dict[str, str]:
    """Return the display names of `draft`, keyed by the names in the spec."""
    display_names = {}
    for name, option in draft.get_options("names").items():
        if isinstance(option.value, tree.Text) and 0 < len(option.value.text.strip()) <= MAX_DISPLAY_NAME_LENGTH:
            display_names[name] = option.value.text.strip()
        else:
            hint = f'write up to {MAX_DISPLAY_NAME_LENGTH} characters in quotes: {name} = "Death in hospital"'
            draft.diagnostics.add_error(f"this is not a display name for `{name}`", option.value.span, hint)
    return display_names


def warn_unknown_names(candidates: Sequence[tuple[Draft, Plan]], diagnostics: DiagnosticCollector) -> None:
    """Warn of each key of `names` that none of `candidates` has as a node, a variant or a `by` column."""
    known_names = dict.fromkeys(
        name for draft, plan in candidates for name in (*draft.nodes, plan.name, *plan.data.options.by)
    )
    ablation_names = {"flat", *(f"without_{name}" for name in known_names)}  # `--ablate` adds them later
    options = {name: option for draft, _ in candidates for name, option in draft.get_options("names").items()}
    for name, option in options.items():
        if name not in known_names and name not in ablation_names:
            message = f"there is no node, variant or `by` column `{name}`"
            diagnostics.add_warning(message, option.name.span, suggest_name(name, known_names))
