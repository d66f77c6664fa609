"""Renders a figure as text: a column of boxes.

An arrow to the next box goes straight down. Any other runs down a vertical lane in the left margin. All the arrows into
a box merge in the stem, a vertical line above it. Widths are in terminal cells.
"""

from collections import defaultdict
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from taskgraph.visualization.graph_figure import Arrow, Box, Figure
from taskgraph.visualization.style import NODE_STYLES

MIN_DRAWING_WIDTH = 16
MIN_BOX_WIDTH = 26
MAX_BOX_WIDTH = 96
FRAME_WIDTH = 4  # a border and a space on each side
LANE_WIDTH = 2
# A card's details go beside its name only if the names are at most this wide, and leave this much for the details.
MAX_NAME_COLUMN_WIDTH = 24
MIN_DETAILS_WIDTH = 36
# By role: the four corners, the horizontal and the vertical side, and the joints for an arrow down and to the left.
FRAME_CHARACTERS = {"input": "┌┐└┘─│┬┴", "layer": "╔╗╚╝═║╤╩", "task": "╭╮╰╯─│┬┴", "goal": "┏┓┗┛━┃┯┺"}


def to_text(figure: Figure, width: int) -> Text:
    """Draw `figure` in at most `width` terminal cells, or `MIN_DRAWING_WIDTH` if that is more."""
    return Text("\n").join(_Renderer(figure, max(width, MIN_DRAWING_WIDTH)).render_rows())


class _Renderer:
    """The layout of `figure` in `width` cells, and the state of drawing it from top to bottom."""

    def __init__(self, figure: Figure, width: int) -> None:
        self.figure = figure
        self.width = width
        self.console = Console(width=width)  # only for wrapping
        self.incoming_arrows: dict[int, list[Arrow]] = defaultdict(list)
        for arrow in figure.arrows:
            self.incoming_arrows[arrow.target].append(arrow)
        self.straight_sources = {arrow.source for arrow in figure.arrows if _is_straight(arrow)}
        long_arrows = [arrow for arrow in figure.arrows if not _is_straight(arrow)]
        long_arrows.sort(key=lambda arrow: arrow.target)
        self.last_targets = {arrow.source: arrow.target for arrow in long_arrows}
        self.lanes = _assign_lanes(self.last_targets)  # by source
        self.margin_width = LANE_WIDTH * (max(self.lanes.values(), default=-1) + 1)
        self.stem_offset = max((len(arrow.label) for arrow in long_arrows), default=0) + 4  # from a box's left side
        arrow_width = max((self.stem_offset + len(arrow.label) + 2 for arrow in figure.arrows), default=0)
        if self.margin_width + max(arrow_width, MIN_BOX_WIDTH) > width:
            # There is no room for lanes, so long arrows name their source instead.
            self.lanes = {}
            self.margin_width = 0
            self.stem_offset = 2
        content_width = max(
            line.cell_len for box in figure.boxes for line in self._render_content(box, MAX_BOX_WIDTH - FRAME_WIDTH)
        )
        preferred_width = max(content_width + FRAME_WIDTH, self.stem_offset + 3, MIN_BOX_WIDTH)
        self.box_width = min(width - self.margin_width, preferred_width)
        self.active_lanes: set[int] = set()  # those in use on the row being drawn

    def render_rows(self) -> Iterator[Text]:
        """Yield the rows of the drawing."""
        for index, box in enumerate(self.figure.boxes):
            yield from self._render_incoming_arrows(index)
            yield from self._render_box(index, box)

    def _render_incoming_arrows(self, box_index: int) -> Iterator[Text]:
        """Yield the stem above the box `box_index`: the straight arrow first, and then the lanes from the inside."""
        arrows = sorted(
            self.incoming_arrows[box_index],
            key=lambda arrow: (not _is_straight(arrow), self.lanes.get(arrow.source, 0)),
        )
        for index, arrow in enumerate(arrows):
            if arrow.source in self.lanes and not _is_straight(arrow):
                yield self._render_lane_exit(arrow, is_first=index == 0)
            else:
                yield from self._render_stem_label(arrow, is_first=index == 0)
        if arrows:
            yield Text(f"{self._render_margin()}{' ' * self.stem_offset}▼")

    def _render_lane_exit(self, arrow: Arrow, is_first: bool) -> Text:
        """Return the row on which `arrow` crosses from its lane to the stem, and free the lane if it ends there."""
        lane = self.lanes[arrow.source]
        is_last_use = self.last_targets[arrow.source] == arrow.target
        margin = self._render_margin(lane, "╰" if is_last_use else "├")
        if is_last_use:
            self.active_lanes.discard(lane)
        label = f"─ {arrow.label} " if arrow.label else ""
        return Text(margin + label.ljust(self.stem_offset, "─") + ("╮" if is_first else "┤"))

    def _render_stem_label(self, arrow: Arrow, is_first: bool) -> Iterator[Text]:
        """Yield the rows of an `arrow` with no lane, whose label is to the right of the stem."""
        if _is_straight(arrow):
            label = arrow.label
            joint = "│"
        else:
            label = f"{arrow.label} from {self.figure.boxes[arrow.source].title}"
            joint = "╭" if is_first else "├"
        for line in self._wrap_text(Text(label.lstrip()), self.width - self.margin_width - self.stem_offset - 2):
            yield Text(f"{self._render_margin()}{' ' * self.stem_offset}{joint} ") + line
            joint = "│"

    def _render_box(self, index: int, box: Box) -> Iterator[Text]:
        characters = list(FRAME_CHARACTERS[box.role])
        top_left, top_right, bottom_left, bottom_right, horizontal, vertical, down_joint, left_joint = characters
        color = NODE_STYLES[box.role].terminal_color
        inner_width = self.box_width - 2
        content_width = self.box_width - FRAME_WIDTH
        margin = self._render_margin()
        top = top_left + f"{horizontal} {box.caption} ".ljust(inner_width, horizontal) + top_right
        yield Text.assemble(margin, (top, color))
        level_lines = self._wrap_text(Text(box.level, "reverse"), content_width) if box.level else ()
        for line in (*level_lines, *self._render_content(box, content_width)):
            line.align("left", content_width)
            yield Text.assemble(margin, (f"{vertical} ", color), line, (f" {vertical}", color))
        bottom = [bottom_left, *horizontal * inner_width, bottom_right]
        if index in self.straight_sources:
            bottom[self.stem_offset] = down_joint
        if index in self.lanes:
            bottom[0] = left_joint
            margin = self._render_margin(self.lanes[index], "╭")
            self.active_lanes.add(self.lanes[index])
        yield Text.assemble(margin, ("".join(bottom), color))

    def _render_margin(self, turning_lane: int = -1, joint: str = "") -> str:
        """Return one row's lanes. A line turns right from `turning_lane` at `joint`, and passes under inner lanes."""
        segments = []
        for lane in reversed(range(self.margin_width // LANE_WIDTH)):
            background = "─" if lane <= turning_lane else " "
            if lane == turning_lane:
                segments.append(joint + background)
            else:
                segments.append(("│" if lane in self.active_lanes else background) + background)
        return "".join(segments)

    def _render_content(self, box: Box, width: int) -> Iterator[Text]:
        """Yield the lines of the cards of `box`, with the details beside the names if `width` allows, or else below."""
        name_width = max(cell_len(card.title) for card in box.cards) + 2
        details_width = max(cell_len(line) for card in box.cards for line in (" · ".join(card.lines), *card.notes))
        is_inline = name_width <= MAX_NAME_COLUMN_WIDTH and width - name_width >= min(details_width, MIN_DETAILS_WIDTH)
        indent = name_width if is_inline else 2
        for card in box.cards:
            name = Text(card.title, "bold")
            details = [Text(line) for line in card.lines]
            if is_inline and details:
                details = [Text(" · ").join(details)]
            details += [Text(note, "bold") for note in card.notes]
            lines = [line for detail in details for line in self._wrap_text(detail, width - indent)]
            if is_inline and lines:
                yield Text.assemble(name, " " * (indent - name.cell_len), lines.pop(0))
            else:
                yield from self._wrap_text(name, width)
            yield from (Text(" " * indent) + line for line in lines)

    def _wrap_text(self, text: Text, width: int) -> Iterator[Text]:
        for line in text.wrap(self.console, width):
            line.rstrip()
            yield line


def _is_straight(arrow: Arrow) -> bool:
    return arrow.target == arrow.source + 1


def _assign_lanes(last_targets: dict[int, int]) -> dict[int, int]:
    """Assign a lane to each source in `last_targets`, numbered outward from the boxes.

    Short runs get the inner lanes, so that fewer lines cross.
    """
    occupied_gaps: dict[int, set[int]] = defaultdict(set)  # by lane; gap i lies below box i
    lanes = {}
    for source in sorted(last_targets, key=lambda source: last_targets[source] - source):
        gaps = range(source, last_targets[source])
        lanes[source] = next(lane for lane in range(len(last_targets)) if occupied_gaps[lane].isdisjoint(gaps))
        occupied_gaps[lanes[source]].update(gaps)
    return lanes
