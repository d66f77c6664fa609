"""Colors of the drawings. Fills also differ in lightness, and every format names the role, so none depends on hue."""

from typing import NamedTuple

TEXT_COLOR = "#14181f"
MUTED_COLOR = "#3d4552"
LINE_COLOR = "#5b6472"
FRAME_COLOR = "#8d95a3"
LEVEL_COLORS = "#f1f2f5", "#e3f1e6", "#f1e8f5"  # the backgrounds of a graph's levels, used in turn


class NodeStyle(NamedTuple):
    """The appearance of the nodes of one role."""

    fill_color: str
    border_color: str
    terminal_color: str
    border_width: int = 1


NODE_STYLES = {
    "input": NodeStyle("#ffffff", "#3d4552", "green"),
    "layer": NodeStyle("#d3d7de", "#3d4552", "magenta"),
    "task": NodeStyle("#e6f0fb", "#1f5a99", "blue"),
    "goal": NodeStyle("#fff1d6", "#8a4b00", "yellow", border_width=3),
}
