"""The primitives of a small chart, which render to SVG directly and to PDF through matplotlib.

Coordinates are in pixels from the top left.
"""

from collections.abc import Sequence
from functools import partial
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from taskgraph.report.charts import Chart, render_figure
from taskgraph.visualization.style import MUTED_COLOR

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

POINTS_PER_PIXEL = 0.75
PDF_FONT_SCALE = 0.9  # a PDF's DejaVu Sans is wider than the page's Helvetica
FONT_SIZE = 11  # pixels
TITLE_FONT_SIZE = 13  # pixels
ALIGNMENTS = {"start": "left", "middle": "center", "end": "right"}  # matplotlib's, by SVG text anchor


class Text(NamedTuple):
    """A line of text, rotated counterclockwise by `angle` degrees about its anchor."""

    x: float
    y: float
    text: str
    anchor: str = "middle"
    angle: int = 0
    color: str = MUTED_COLOR
    is_title: bool = False

    def to_svg(self) -> str:
        """Return the SVG element."""
        attributes = f'x="{self.x:.1f}" y="{self.y:.1f}"'
        if self.angle:
            attributes += f' transform="rotate(-{self.angle} {self.x:.1f} {self.y:.1f})"'
        if self.is_title:
            attributes += f' font-size="{TITLE_FONT_SIZE}" font-weight="600"'
        return f'<text {attributes} text-anchor="{self.anchor}" fill="{self.color}">{escape(self.text)}</text>'

    def draw(self, axes: Axes) -> None:
        """Draw the text on `axes`."""
        font = {
            "size": (TITLE_FONT_SIZE if self.is_title else FONT_SIZE) * POINTS_PER_PIXEL * PDF_FONT_SCALE,
            "weight": "bold" if self.is_title else "normal",
            "color": self.color,
        }
        alignment = ALIGNMENTS[self.anchor]
        axes.text(self.x, self.y, self.text, font, ha=alignment, rotation=self.angle, rotation_mode="anchor")


class Line(NamedTuple):
    """A polyline. `dashes` has the lengths of the dashes and gaps, in pixels."""

    points: Sequence[tuple[float, float]]
    color: str
    width: float = 1
    dashes: tuple[float, ...] = ()

    def to_svg(self) -> str:
        """Return the SVG element."""
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in self.points)
        dashes = " ".join(map(str, self.dashes)) or "none"
        stroke = f'stroke="{self.color}" stroke-width="{self.width}" stroke-dasharray="{dashes}"'
        return f'<polyline points="{points}" fill="none" {stroke}/>'

    def draw(self, axes: Axes) -> None:
        """Draw the line on `axes`."""
        x_values = [x for x, _ in self.points]
        y_values = [y for _, y in self.points]
        dashes = [length / self.width for length in self.dashes] or (None, None)  # matplotlib scales them by the width
        axes.plot(x_values, y_values, color=self.color, linewidth=self.width * POINTS_PER_PIXEL, dashes=dashes)


class Dot(NamedTuple):
    """A filled circle."""

    x: float
    y: float
    color: str
    radius: float = 3.2

    def to_svg(self) -> str:
        """Return the SVG element."""
        return f'<circle cx="{self.x:.1f}" cy="{self.y:.1f}" r="{self.radius}" fill="{self.color}"/>'

    def draw(self, axes: Axes) -> None:
        """Draw the dot on `axes`."""
        diameter = 2 * self.radius * POINTS_PER_PIXEL
        axes.plot(self.x, self.y, "o", color=self.color, markersize=diameter, markeredgewidth=0)


class Square(NamedTuple):
    """A filled square, positioned by its top left corner."""

    x: float
    y: float
    side: float
    color: str

    def to_svg(self) -> str:
        """Return the SVG element."""
        return f'<rect x="{self.x:.1f}" y="{self.y}" width="{self.side}" height="{self.side}" fill="{self.color}"/>'

    def draw(self, axes: Axes) -> None:
        """Draw the square on `axes`."""
        right = self.x + self.side
        bottom = self.y + self.side
        axes.fill([self.x, right, right, self.x], [self.y, self.y, bottom, bottom], color=self.color, lw=0)


type Shape = Text | Line | Dot | Square


def build_chart(title: str, width: int, height: int, shapes: Sequence[Shape]) -> Chart:
    """Build a chart of `width` by `height` pixels from `shapes`. `title` is its accessible name."""

    def draw_figure(figure: Figure) -> None:
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()
        for shape in shapes:
            shape.draw(axes)

    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="Helvetica,Arial,sans-serif" font-size="{FONT_SIZE}" role="img"><title>{escape(title)}</title>'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(shape.to_svg() for shape in shapes)}</svg>'
    )
    size = width * POINTS_PER_PIXEL, height * POINTS_PER_PIXEL
    return Chart(svg, partial(render_figure, title, size, draw_figure, "pdf"))
