"""Small per-task charts, laid out without matplotlib. Lengths are in pixels.

A run has about 30 for each variant. Each takes matplotlib 29 ms, after 0.3 s for its import, and under 1 ms here.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from rich.cells import cell_len

from taskgraph.report.chart_shapes import Dot, Line, Shape, Square, Text, build_chart
from taskgraph.report.charts import COLORS, GRID_COLOR, MAX_LABEL_LENGTH, WARNING_COLOR, Chart, Point, truncate_text
from taskgraph.report.formatting import SIMULATED
from taskgraph.visualization.style import FRAME_COLOR, MUTED_COLOR, TEXT_COLOR

CHART_WIDTH = 262
CHARACTER_WIDTH = 6.6  # an upper estimate
TITLE_CHARACTER_WIDTH = 7.8  # an upper estimate
DASH_PATTERNS = (), (6, 3), (2, 2), (7, 2, 2, 2)
EMPTY_CELL_GRAY = 245  # of 255, in each channel
FULL_CELL_RGB = 8, 69, 148

type Curve = tuple[np.ndarray, np.ndarray]  # x and y


def draw_curve_chart(
    title: str,
    axis_labels: tuple[str, str],
    lines: Mapping[str, Curve],
    is_simulated: bool,
    best_epoch: float | None = None,
    y_range: Sequence[float] = (),
    diagonal: bool = False,
) -> Chart:
    """Draw one or two `lines`, with `best_epoch` marked, and a y axis that covers at least `y_range`.

    The x axis counts epochs, except with `diagonal`: then both axes have one range, and the line y = x is drawn.
    """
    x_values = [value for x, _ in lines.values() for value in x.tolist()]
    y_values = [value for _, y in lines.values() for value in y.tolist()]
    if diagonal:
        plot = _Plot(axis_labels, x_values + y_values, x_values + y_values, top=40, height=168)
        plot.add_guide([(plot.x_scale.low, plot.y_scale.low), (plot.x_scale.high, plot.y_scale.high)])
    else:
        plot = _Plot(axis_labels, x_values, [*y_range, *y_values], top=40, height=108, min_x_step=1)
    if best_epoch is not None:
        marker_x = min(best_epoch, plot.x_scale.high)
        plot.add_guide([(marker_x, plot.y_scale.low), (marker_x, plot.y_scale.high)])
        plot.shapes.append(_make_label(plot.x_scale(marker_x), 38, "kept"))
    for index, (name, curve) in enumerate(lines.items()):
        plot.add_curve(index, name, curve, legend_position=(6 + 99 * index, 29), show_dots=diagonal)
    return _finish_chart(title, CHART_WIDTH, plot.height, plot.shapes, is_simulated)


def draw_unit_square_chart(
    title: str,
    axis_labels: tuple[str, str],
    lines: Sequence[tuple[str, Curve]],
    is_simulated: bool,
    chance_line: Sequence[tuple[float, float]],
    markers: Sequence[tuple[float, float]],
) -> Chart:
    """Draw named `lines` in the unit square, with a dashed `chance_line`, and one of `markers` on each."""
    plot = _Plot(axis_labels, (0, 1), (0, 1), top=26 + 14 * len(lines), height=196)
    plot.add_guide(chance_line)
    for index, ((name, curve), (x, y)) in enumerate(zip(lines, markers, strict=True)):
        plot.add_curve(index, name, curve, legend_position=(6, 29 + 14 * index))
        if math.isfinite(x + y):
            plot.shapes.append(Dot(plot.x_scale(x), plot.y_scale(y), COLORS[index]))
    return _finish_chart(title, CHART_WIDTH, plot.height, plot.shapes, is_simulated)


def draw_matrix_chart(title: str, classes: Sequence[str], counts: np.ndarray, is_simulated: bool) -> Chart:
    """Draw the (true, predicted) `counts` of `classes`, with each cell shaded by its fraction of its row."""
    label_length = max(cell_len(truncate_text(name, 18)) for name in classes)
    number_width = CHARACTER_WIDTH * len(f"{counts.max():,.0f}") + 6
    cell_size = math.ceil(max(30, min(56, 190 / len(classes)), number_width))
    matrix_size = cell_size * len(classes)
    is_rotated = label_length * CHARACTER_WIDTH > cell_size  # of the labels below the columns
    left = 28 + CHARACTER_WIDTH * label_length
    top = 26
    bottom = top + matrix_size + (16 + 0.7 * CHARACTER_WIDTH * label_length if is_rotated else 18)
    shapes: list[Shape] = [
        _make_label(left + matrix_size / 2, bottom + 13, "predicted"),
        _make_label(12, top + matrix_size / 2, "true", angle=90),
    ]
    for row, (name, row_counts) in enumerate(zip(classes, counts, strict=True)):
        center = cell_size * (row + 0.5)
        text_y = top + 4 + center
        shapes.append(_make_label(left - 5, text_y, name, "end", label_length))
        anchor, angle = ("end", 45) if is_rotated else ("middle", 0)
        shapes.append(_make_label(left + center, top + 14 + matrix_size, name, anchor, label_length, angle))
        fractions = row_counts / (row_counts.sum() or 1)
        for column, (count, fraction) in enumerate(zip(row_counts, fractions, strict=True)):
            x = left + cell_size * column
            shapes.append(Square(x, top + cell_size * row, cell_size - 1, _interpolate_cell_color(fraction)))
            text_color = "#fff" if fraction > 0.65 else TEXT_COLOR
            shapes.append(_make_label(x + cell_size / 2, text_y, f"{count:,.0f}", color=text_color))
    width = math.ceil(max(left + matrix_size + 10, CHART_WIDTH))
    return _finish_chart(title, width, math.ceil(bottom + 20), shapes, is_simulated)


def draw_ranked_chart(
    title: str, axis_label: str, points: Sequence[Point], colors: Sequence[str], is_simulated: bool
) -> Chart:
    """Draw a forest plot of `points` in their `colors`, with a line at zero."""
    axis_width = 200
    left = 12 + CHARACTER_WIDTH * max(cell_len(truncate_text(point.label)) for point in points)
    right = left + axis_width
    bottom = 28 + 17 * len(points)
    values = [value for point in points for value in (point.value, point.low, point.high)]
    x_scale = _Scale([0, *values], left, right)
    shapes: list[Shape] = [
        Line([(left, bottom), (right, bottom)], FRAME_COLOR),
        _make_label(left + axis_width / 2, bottom + 30, axis_label),
    ]
    ticks = x_scale.compute_ticks()
    stride = _compute_tick_stride(ticks, axis_width)
    zero_index = [value for value, _ in ticks].index(0)
    for value, label in ticks[zero_index % stride :: stride]:
        x = x_scale(value)
        shapes.append(Line([(x, 26), (x, bottom)], GRID_COLOR if value else MUTED_COLOR))
        shapes.append(_make_label(x, bottom + 15, label))
    for index, (point, color) in enumerate(zip(points, colors, strict=True)):
        y = 36 + 17 * index
        bounds = [(x_scale(bound), y) for bound in (point.low, point.high) if math.isfinite(bound)]
        shapes.append(_make_label(left - 6, y + 4, point.label, "end"))
        shapes.append(Dot(x_scale(point.value), y, color))
        shapes.append(Line(bounds, color, 1.5))
    return _finish_chart(title, math.ceil(max(right + 18, CHART_WIDTH)), bottom + 36, shapes, is_simulated)


class _Scale:
    """A linear map from the range of `values`, with a margin of 5%, to the pixels from `start` to `end`."""

    def __init__(self, values: Iterable[float], start: float, end: float) -> None:
        finite_values = [value for value in values if math.isfinite(value)] or [0.0]
        low = min(finite_values)
        high = max(finite_values)
        is_constant = high - low <= 1e-9 * abs(high)
        margin = (0.05 * abs(high) or 1) if is_constant else 0.05 * (high - low)
        self.low = low - margin
        self.high = high + margin
        self.start = start
        self.end = end

    def __call__(self, value: float) -> float:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)

    def compute_ticks(self, min_step: float = 0) -> list[tuple[float, str]]:
        """Return about six (value, label) pairs at a round step of at least `min_step`."""
        target_step = max((self.high - self.low) / 6, min_step)
        magnitude = 10 ** math.floor(math.log10(target_step))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= target_step)
        values = (step * index for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1))
        decimals = max(0, -math.floor(math.log10(step)))
        return [(value, f"{value:z.{decimals}f}" if 1e-5 <= step < 1e5 else f"{value:.3g}") for value in values]


class _Plot:
    """The shapes of a pair of axes that cover `x_values` and `y_values`, and of the curves added to them."""

    def __init__(
        self,
        axis_labels: tuple[str, str],
        x_values: Sequence[float],
        y_values: Sequence[float],
        top: int,
        height: int,
        min_x_step: float = 0,
    ) -> None:
        bottom = top + height
        self.height = bottom + 36
        self.y_scale = _Scale(y_values, bottom, top)
        y_ticks = self.y_scale.compute_ticks()
        left = 24 + CHARACTER_WIDTH * max(len(label) for _, label in y_ticks)
        right = CHART_WIDTH - 14
        self.x_scale = _Scale(x_values, left, right)
        self.shapes: list[Shape] = [
            Line([(left, bottom), (right, bottom)], FRAME_COLOR),
            _make_label((left + right) / 2, bottom + 30, axis_labels[0], max_width=32),
            _make_label(12, (top + bottom) / 2, axis_labels[1], max_width=24, angle=90),
        ]
        for value, label in y_ticks:
            y = self.y_scale(value)
            self.shapes.append(Line([(left, y), (right, y)], GRID_COLOR))
            self.shapes.append(_make_label(left - 4, y + 4, label, "end"))
        x_ticks = self.x_scale.compute_ticks(min_x_step)
        for value, label in x_ticks[:: _compute_tick_stride(x_ticks, right - left)]:
            self.shapes.append(_make_label(self.x_scale(value), bottom + 15, label))

    def add_guide(self, points: Sequence[tuple[float, float]]) -> None:
        """Add a dashed line through `points`, in data coordinates."""
        pixels = [(self.x_scale(x), self.y_scale(y)) for x, y in points]
        self.shapes.append(Line(pixels, FRAME_COLOR, dashes=(3, 3)))

    def add_curve(
        self, index: int, name: str, curve: Curve, legend_position: tuple[int, int], show_dots: bool = False
    ) -> None:
        """Add the finite points of `curve` in the style of `index`, and its `name` at `legend_position`."""
        pixels = [(self.x_scale(x), self.y_scale(y)) for x, y in np.transpose(curve).tolist() if math.isfinite(x + y)]
        line = Line(pixels, COLORS[index], 1.7, DASH_PATTERNS[index % len(DASH_PATTERNS)])
        self.shapes.append(line)
        if show_dots or len(pixels) == 1:
            self.shapes += [Dot(x, y, line.color) for x, y in pixels]
        left, top = legend_position
        self.shapes.append(line._replace(points=[(left, top), (left + 16, top)]))
        self.shapes.append(_make_label(left + 20, top + 4, name, "start", max_width=40))


def _compute_tick_stride(ticks: Sequence[tuple[float, str]], axis_width: float) -> int:
    """Return n such that the labels of every nth of `ticks` fit in `axis_width`."""
    return math.ceil(len(ticks) * (max(len(label) for _, label in ticks) + 1) * CHARACTER_WIDTH / axis_width)


def _interpolate_cell_color(fraction: float) -> str:
    channels = (round(EMPTY_CELL_GRAY + (full - EMPTY_CELL_GRAY) * fraction) for full in FULL_CELL_RGB)
    return "#" + "".join(f"{channel:02x}" for channel in channels)


def _make_label(
    x: float,
    y: float,
    text: str,
    anchor: str = "middle",
    max_width: float = MAX_LABEL_LENGTH,
    angle: int = 0,
    color: str = MUTED_COLOR,
) -> Text:
    return Text(x, y, truncate_text(text, max_width), anchor, angle, color)


def _finish_chart(title: str, width: int, height: int, shapes: Iterable[Shape], is_simulated: bool) -> Chart:
    """Build a chart from `shapes`, with `title` above them and, if `is_simulated`, a warning below."""
    heading = truncate_text(title, (width - 8) / TITLE_CHARACTER_WIDTH)
    all_shapes = [Text(4, 15, heading, "start", color=TEXT_COLOR, is_title=True), *shapes]
    if is_simulated:
        height += 12
        all_shapes.append(_make_label(4, height - 4, SIMULATED, "start", color=WARNING_COLOR))
    return build_chart(truncate_text(title, math.inf), width, height, all_shapes)
