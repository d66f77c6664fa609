"""Renders a figure as a Mermaid flowchart."""

import re

from taskgraph.visualization.graph_figure import Box, Figure
from taskgraph.visualization.style import NODE_STYLES, TEXT_COLOR

SHAPE_TEMPLATES = {"input": "[/{}/]", "layer": "[{}]", "task": "({})", "goal": "({})"}
# Everything except words and harmless punctuation, since Mermaid parses labels for HTML, Markdown, icons and formulas.
UNSAFE_CHARACTER = re.compile(r"[^\w ,.=()×∞-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")


def to_mermaid(figure: Figure) -> str:
    """Return the Mermaid source of `figure`."""
    lines = ["flowchart LR"]
    for index, box in enumerate(figure.boxes):  # ids are numbered, because names such as `end` are Mermaid keywords
        lines.append(f"n{index}{SHAPE_TEMPLATES[box.role].format(_format_label(box))}:::{box.role}")
    for index, (level, box_indices) in enumerate(figure.boxes_by_level.items()):
        lines.append(f'subgraph band{index} ["{_escape_label(level)}"]')
        lines += [f"  n{box_index}" for box_index in box_indices]
        lines.append("end")
    for arrow in figure.arrows:
        link = "-->" if arrow.passes_gradient else "-.->"
        label = f'|"{arrow.label}"|' if arrow.label else ""
        lines.append(f"n{arrow.source} {link}{label} n{arrow.target}")
    for role, style in NODE_STYLES.items():
        stroke = f"stroke:{style.border_color},stroke-width:{style.border_width}px"
        lines.append(f"classDef {role} fill:{style.fill_color},{stroke},color:{TEXT_COLOR}")
    return "\n  ".join(lines) + "\n"


def _format_label(box: Box) -> str:
    suffix = " (goal)" if box.role == "goal" else ""
    lines = []
    for card in box.cards:
        lines.append(f"<b>{_escape_label(card.title)}</b>{suffix}")
        lines += map(_escape_label, (*card.lines, *card.notes))
    return f'"{"<br>".join(lines)}"'


def _escape_label(text: str) -> str:
    return UNSAFE_CHARACTER.sub(lambda match: f"#{ord(match[0])};", text)
