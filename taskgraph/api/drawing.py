"""Draw a plan's graph.

Each function takes `notes`, extra lines such as scores by node name, and `losses`, the loss that `auto` resolved to
by task name. A `plain` drawing omits the nodes' settings.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from rich.text import Text

from taskgraph.diagnostics import format_list, make_error
from taskgraph.graph.plan import Plan
from taskgraph.storage.overwriting import OutputFiles
from taskgraph.visualization.graph_figure import Notes, build_figure
from taskgraph.visualization.graphviz_renderer import to_dot, to_picture
from taskgraph.visualization.mermaid_renderer import to_mermaid
from taskgraph.visualization.terminal_renderer import to_text

IMAGE_SUFFIXES = (".svg", ".png", ".pdf")
SOURCE_RENDERERS = {".dot": to_dot, ".mmd": to_mermaid}
Losses = Mapping[str, str]


def draw_text(
    plan: Plan, width: int = 80, notes: Notes | None = None, losses: Losses | None = None, *, plain: bool = False
) -> Text:
    """Draw `plan` for a terminal of `width` columns. Print the result with rich, or take its `.plain`."""
    return to_text(build_figure(plan, notes, losses, plain=plain), width)


def draw_svg(plan: Plan, notes: Notes | None = None, losses: Losses | None = None, *, plain: bool = False) -> str:
    """Draw `plan` as an `<svg>` element that can be embedded in an HTML page."""
    document = to_picture(build_figure(plan, notes, losses, plain=plain), "svg").decode()
    return document[document.index("<svg") :]


def save_drawing(
    plan: Plan,
    path: str | PathLike[str],
    notes: Notes | None = None,
    losses: Losses | None = None,
    *,
    plain: bool = False,
) -> None:
    """Write a drawing of `plan` to `path`, in the format that its suffix names."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        content = to_picture(build_figure(plan, notes, losses, plain=plain), suffix[1:])
    elif suffix in SOURCE_RENDERERS:  # other programs need every node and edge, so nodes are not grouped
        content = SOURCE_RENDERERS[suffix](build_figure(plan, notes, losses, grouped=False, plain=plain)).encode()
    else:
        hint = f"end the name with one of {format_list([*IMAGE_SUFFIXES, *SOURCE_RENDERERS])}"
        raise make_error(f"cannot tell a drawing's format from the name {path.name}", hint=hint)
    OutputFiles([path], "drawing").write([content])
