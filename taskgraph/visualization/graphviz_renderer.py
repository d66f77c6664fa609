"""Renders a figure as DOT, and through Graphviz as SVG, PNG or PDF."""

import html
import math
import textwrap
from itertools import batched

from taskgraph.diagnostics import make_error
from taskgraph.visualization.fonts import FONT_FAMILY, suppress_fontconfig_warnings, use_bundled_fonts
from taskgraph.visualization.graph_figure import DEFAULT_FEEDS, Box, Card, Figure
from taskgraph.visualization.style import FRAME_COLOR, LEVEL_COLORS, LINE_COLOR, MUTED_COLOR, NODE_STYLES, TEXT_COLOR

MAX_LINE_LENGTH = 32  # characters
MAX_JOINED_LENGTH = 20  # characters; a card's settings share one line if they fit in it
MIN_CARDS_PER_COLUMN = 5  # before a box gets a second column
MAX_LABELED_ARROWS = 40  # with more arrows, those of `DEFAULT_FEEDS` have no label
MAX_TOTAL_SPAN = 3000  # ranks crossed by all the arrows together, with which Graphviz's time grows steeply
MAX_ID_LENGTH = 1000  # characters, since Graphviz limits the length of a quoted string
PNG_ARGUMENTS = "-Gdpi=200 -Gsize=40,40"  # at most 8,000 pixels a side


def to_dot(figure: Figure) -> str:
    """Return the DOT source of `figure`."""
    # Node names are identifiers, so they need no escaping.
    ids = [f'"{box.name if len(box.name) <= MAX_ID_LENGTH else index}"' for index, box in enumerate(figure.boxes)]
    edge_font = f'fontname="{FONT_FAMILY}", fontsize=10, fontcolor="{MUTED_COLOR}"'
    lines = [
        "digraph taskgraph {",
        '  graph [rankdir=LR, ranksep=0.25, nodesep=0.3, pad=0.15, bgcolor="white"]',
        f'  node [shape=plain, fontname="{FONT_FAMILY}", fontsize=10, fontcolor="{TEXT_COLOR}"]',
        f'  edge [{edge_font}, color="{LINE_COLOR}", arrowsize=0.7]',
        *(f"  {box_id} [label=<{_format_box(box)}>]" for box_id, box in zip(ids, figure.boxes, strict=True)),
    ]
    if figure.boxes_by_level:
        lines.append("  newrank=true")  # otherwise each cluster is ranked alone, and arrows run backward
    for index, (level, box_indices) in enumerate(figure.boxes_by_level.items()):
        title = _format_text(level, f'face="{FONT_FAMILY}" point-size="11" color="{MUTED_COLOR}"', bold=True)
        color = LEVEL_COLORS[index % len(LEVEL_COLORS)]
        attributes = f'label=<{title}>; labeljust=l; style="filled,rounded"; color="{color}"; margin=10'
        members = "; ".join(ids[box_index] for box_index in box_indices)
        lines.append(f"  subgraph cluster_{index} {{ {attributes}; {members} }}")
    for arrow in figure.arrows:
        is_implied = len(figure.arrows) > MAX_LABELED_ARROWS and arrow.label in DEFAULT_FEEDS
        label = "" if is_implied or not arrow.label else f'label=" {arrow.label} ", '
        style = "solid" if arrow.passes_gradient else "dashed"
        lines.append(f"  {ids[arrow.source]} -> {ids[arrow.target]} [{label}style={style}]")
    return "\n".join([*lines, "}", ""])


def to_picture(figure: Figure, file_format: str) -> bytes:
    """Render `figure` in the `file_format` "svg", "png" or "pdf". Raise `SpecError` if its layout would be too slow."""
    from pygraphviz import AGraph

    _check_total_span(figure)
    arguments = PNG_ARGUMENTS if file_format == "png" else ""
    with use_bundled_fonts(), suppress_fontconfig_warnings():
        return AGraph(string=to_dot(figure)).draw(format=file_format, prog="dot", args=arguments)


def _check_total_span(figure: Figure) -> None:
    ranks = [0] * len(figure.boxes)  # the length of the longest path to each box
    for arrow in sorted(figure.arrows, key=lambda arrow: arrow.target):
        ranks[arrow.target] = max(ranks[arrow.target], ranks[arrow.source] + 1)
    total_span = sum(ranks[arrow.target] - ranks[arrow.source] for arrow in figure.arrows)
    if total_span > MAX_TOTAL_SPAN:
        raise make_error(
            f"the graph is too complex for a picture: its arrows span {total_span:,} ranks in total, "
            f"and the limit is {MAX_TOTAL_SPAN:,}",
            hint="draw it in the terminal, or as .dot or .mmd",
        )


def _format_box(box: Box) -> str:
    """Return the HTML-like label of `box`: its only card, or a grid of its cards."""
    cards = [_format_card(card, box.role) for card in box.cards]
    if len(cards) == 1:
        return cards[0]
    # A card is about twice as wide as high, so this keeps a large group square.
    row_count = max(MIN_CARDS_PER_COLUMN, math.isqrt(2 * len(cards)))
    column_count = math.ceil(len(cards) / row_count)
    rows = ("".join(f"<td>{card}</td>" for card in row) for row in batched(cards, column_count, strict=False))
    return _format_table(f'border="1" style="rounded" color="{FRAME_COLOR}" cellspacing="6" cellpadding="0"', *rows)


def _format_card(card: Card, role: str) -> str:
    style = NODE_STYLES[role]
    joined_lines = " · ".join(card.lines)
    lines = [joined_lines] if len(joined_lines) <= MAX_JOINED_LENGTH else card.lines
    texts = [
        _format_text(role.upper(), f'point-size="7" color="{style.border_color}"'),
        _format_text(card.title, 'point-size="13"', bold=True),
        *(_format_text(line, f'color="{MUTED_COLOR}"') for line in lines),
        *(_format_text(note, f'color="{TEXT_COLOR}"', bold=True) for note in card.notes),
    ]
    rows = (f'<td align="left">{text}</td>' for text in texts if text)
    content = _format_table('border="0" cellspacing="0" cellpadding="1"', *rows)
    frame = f'border="{style.border_width}" color="{style.border_color}" bgcolor="{style.fill_color}"'
    if role in ("task", "goal"):
        frame += ' style="rounded"'
    return _format_table(f'{frame} cellspacing="0" cellpadding="6"', f"<td>{content}</td>")


def _format_table(attributes: str, *rows: str) -> str:
    return f'<table cellborder="0" {attributes}>{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'


def _format_text(text: str, font_attributes: str, bold: bool = False) -> str:
    """Wrap and escape `text` as a font element, or return "" if it is empty."""
    # Backslashes are doubled because Graphviz expands \N and the like even in HTML-like labels.
    escaped_lines = (html.escape(line).replace("\\", "\\\\") for line in _wrap_text(text))
    body = "".join(f'{line}<br align="left"/>' for line in escaped_lines)
    if not body:
        return ""
    return f"<font {font_attributes}>{f'<b>{body}</b>' if bold else body}</font>"


def _wrap_text(text: str) -> list[str]:
    """Wrap `text`, keeping `key = value` together. An overlong word, such as a model's name, may break at a slash."""
    # Control characters are escaped by now, so \v can mark an optional break and \0 a nonbreaking space.
    words = (word.replace("/", "/\v") if len(word) > MAX_LINE_LENGTH else word for word in text.split(" "))
    marked_text = " ".join(words).replace(" = ", "\0=\0")
    lines = textwrap.wrap(marked_text, MAX_LINE_LENGTH, break_on_hyphens=False, replace_whitespace=False)
    return [line.replace("\0", " ").replace("\v", "") for line in lines]
