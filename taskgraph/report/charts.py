"""Charts of scores with their intervals, drawn with matplotlib. Lengths are in points."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.cells import cell_len, set_cell_size

from taskgraph.report.formatting import SIMULATED
from taskgraph.visualization.graph_figure import escape_control_characters
from taskgraph.visualization.style import FRAME_COLOR, MUTED_COLOR

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Hues that most color-blind readers can distinguish. For print, each line has a dash pattern too.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#b8860b", "#56b4e9", "#444444", "#7b3294")
LINE_STYLES = ("-", "--", ":", "-.")
GRID_COLOR = "#e3e6eb"
WARNING_COLOR = "#8a4b00"
CHARACTER_WIDTH = 5.5  # an upper estimate
MAX_LABEL_LENGTH = 30  # characters
LABEL_OFFSETS = (5, -11, 14, -20)  # vertical, and used in turn, since neighboring points often coincide
POINTS_PER_INCH = 72
MATPLOTLIB_STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.edgecolor": FRAME_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": GRID_COLOR,
}


class Chart(NamedTuple):
    """A chart as SVG, with a function that renders it as PDF on demand."""

    svg: str
    render_pdf: Callable[[], bytes]


class Point(NamedTuple):
    """A labeled value with the bounds of its interval."""

    label: str
    value: float
    low: float
    high: float


def truncate_text(text: str, max_width: float = MAX_LABEL_LENGTH) -> str:
    """Escape `text`, and shorten it with an ellipsis if it is wider than `max_width` characters."""
    text = escape_control_characters(text)
    return set_cell_size(text, int(max_width) - 1) + "…" if cell_len(text) > max_width else text


def draw_interval_chart(
    title: str,
    axis_label: str,
    points: Sequence[Point],
    is_simulated: bool,
    colors: Sequence[str] = (),
    mark_zero: bool = False,
) -> Chart:
    """Draw a forest plot of `points`, in their `colors` if given, and with a line at zero if `mark_zero`."""
    labels = [truncate_text(point.label) for point in points]

    def draw_axes(axes: Axes) -> None:
        _, values, lows, highs = zip(*points, strict=True)
        positions = range(len(points))
        axes.hlines(positions, lows, highs, colors or COLORS[0])
        axes.scatter(values, positions, 18, colors or COLORS[0], zorder=3)
        if mark_zero:
            axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
        axes.set_yticks(positions, labels)
        axes.set(xlabel=axis_label, ylim=(len(points) - 0.5, -0.5))
        axes.locator_params("x", nbins=5)
        axes.grid(axis="x")

    left = 16 + CHARACTER_WIDTH * max(map(cell_len, labels))
    return _build_chart(title, draw_axes, is_simulated, left=left, top=24, width=230, height=16 * len(points) + 4)


def draw_line_chart(
    title: str,
    axis_labels: tuple[str, str],
    lines: Mapping[str, Sequence[tuple[float, Point]]],
    is_simulated: bool,
    tick_labels: Sequence[str] = (),
    recommended: int | None = None,
) -> Chart:
    """Draw `lines` of (x, point) pairs with error bars, up to one for each color. Their keys form the legend.

    `tick_labels`, if given, names x = 0, 1, 2 and so on. `recommended` is an x to mark.
    """
    visible_lines = list(lines.items())[: len(COLORS)]
    legend_rows = sum(bool(name) for name, _ in visible_lines)

    def draw_axes(axes: Axes) -> None:
        for index, (name, line) in enumerate(visible_lines):
            shift = 0.012 * len(tick_labels) * (index - (len(visible_lines) - 1) / 2)  # keeps error bars apart
            _draw_line(axes, index, name, [(x + shift, point) for x, point in line])
        if tick_labels:
            _set_categorical_ticks(axes, tick_labels)
        else:
            axes.locator_params("x", nbins=5)
            axes.margins(x=0.15)
        if recommended is not None:
            axes.axvline(recommended, color=FRAME_COLOR, linestyle=":")
            axes.annotate("recommended", (recommended, 1.01), xycoords=axes.get_xaxis_transform(), ha="center")
        if legend_rows:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1.06), frameon=False, borderpad=0, labelspacing=0.3)
        axes.set(xlabel=truncate_text(axis_labels[0], 56), ylabel=axis_labels[1])
        axes.grid(axis="y")

    if len(visible_lines) < len(lines):
        title += f" (first {len(visible_lines)} lines)"
    legend_height = 12 * legend_rows + 6 if legend_rows else 0
    return _build_chart(title, draw_axes, is_simulated, left=64, top=34 + legend_height, width=280, height=170)


def _draw_line(axes: Axes, index: int, name: str, line: Sequence[tuple[float, Point]]) -> None:
    """Draw `line` on `axes` with its error bars and labels, in the color and style of `index`."""
    x_values, points = zip(*line, strict=True)
    _, values, lows, highs = zip(*points, strict=True)
    line_style = LINE_STYLES[index % len(LINE_STYLES)]
    axes.plot(x_values, values, f"o{line_style}", color=COLORS[index], markersize=4, label=truncate_text(name, 48))
    axes.vlines(x_values, lows, highs, COLORS[index], linewidth=0.9)
    for point_index, (x, point) in enumerate(line):
        offset = 4, LABEL_OFFSETS[point_index % len(LABEL_OFFSETS)]
        axes.annotate(truncate_text(point.label, 12), (x, point.value), offset, textcoords="offset points")


def _set_categorical_ticks(axes: Axes, labels: Sequence[str]) -> None:
    """Put `labels` at x = 0, 1, 2 and so on, skipping and truncating them to fit an axis of about 50 characters."""
    stride = 1 + len(labels) * min(max(map(cell_len, labels)) + 1, 12) // 50
    max_width = max(11, 50 * stride / len(labels))
    axes.set_xticks(range(0, len(labels), stride), [truncate_text(label, max_width) for label in labels[::stride]])
    axes.set_xlim(-0.4, len(labels) - 0.6)


def _build_chart(
    title: str,
    draw_axes: Callable[[Axes], None],
    is_simulated: bool,
    *,
    left: float,
    top: float,
    width: float,
    height: float,
) -> Chart:
    """Build a chart around axes of `width` by `height`, with the margins `left` and `top`.

    The layout is fixed, since a layout engine would draw everything twice.
    """
    bottom = 48 if is_simulated else 38
    figure_width = left + width + 24
    figure_height = top + height + bottom

    def draw_figure(figure: Figure) -> None:
        bounds = left / figure_width, bottom / figure_height, width / figure_width, height / figure_height
        draw_axes(figure.add_axes(bounds))
        heading = truncate_text(title, figure_width / CHARACTER_WIDTH / 1.15)  # the heading's font is larger
        figure.text(3 / figure_width, 1 - 12 / figure_height, heading, size=9.5, weight="bold")
        figure.text(
            3 / figure_width, 3 / figure_height, SIMULATED if is_simulated else "", color=WARNING_COLOR, size=7.5
        )

    render = partial(render_figure, title, (figure_width, figure_height), draw_figure)
    return Chart(render("svg").decode(), partial(render, "pdf"))


def render_figure(
    title: str, size: tuple[float, float], draw_figure: Callable[[Figure], None], file_format: str
) -> bytes:
    """Render what `draw_figure` draws on a figure of `size` points, in the `file_format` "svg" or "pdf".

    The output is reproducible: it has no dates, and `title` seeds the ids of its elements.
    """
    import matplotlib.style  # a third of a second, which a report without these charts does not pay
    from matplotlib.figure import Figure

    omitted_metadata = ("Creator", "Date", "Format", "Type") if file_format == "svg" else ("CreationDate",)
    style = MATPLOTLIB_STYLE | {"svg.hashsalt": escape_control_characters(title)}
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        if file_format == "svg":  # the viewer draws the text, so glyphs that matplotlib's font lacks do not matter
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((size[0] / POINTS_PER_INCH, size[1] / POINTS_PER_INCH))
        draw_figure(figure)
        figure.savefig(buffer, format=file_format, metadata=dict.fromkeys(omitted_metadata))
    return buffer.getvalue()
