"""Parses the graph back from a terminal drawing, and compares it with the spec."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from taskgraph.api.drawing import draw_text

FEED_KINDS = ["prediction", "hidden", "hard", "detach"]
BOX_TOP = re.compile("[┌╔╭┏][─═━] (input|layer|task|goal)")
BOX_BOTTOM = re.compile("[┘╝╯┛]$")


def parse_edges(drawing):
    """Return the (source, target, kind) of every arrow in `drawing`, by tracing its line."""
    rows = drawing.split("\n")
    tops = [index for index, row in enumerate(rows) if BOX_TOP.search(row)]
    bottoms = [index for index, row in enumerate(rows) if BOX_BOTTOM.search(row)]
    names = [re.findall(r"\bn\d+", "\n".join(rows[top:bottom])) for top, bottom in zip(tops, bottoms, strict=True)]
    edges = set()
    for box in range(1, len(tops)):
        for index in range(bottoms[box - 1] + 1, tops[box]):
            if lane_exit := re.search(r"[├╰][─│]* (\w+) ─*[┤╮]$", rows[index]):
                start = index - 1
                while rows[start][lane_exit.start()] in "│├":
                    start -= 1
                assert rows[start][lane_exit.start()] == "╭"
                kind = lane_exit[1]
                sources = names[bottoms.index(start)]
            elif named_source := re.search(r"(\w+) from (.*)", rows[index]):
                first_name = re.findall(r"n\d+", named_source[2])[0]
                kind = named_source[1]
                sources = next(group for group in names if first_name in group)
            elif straight_arrow := re.search(r"│ ([a-z]{4,})$", rows[index]):
                if index - 1 != bottoms[box - 1]:
                    continue  # the end of a wrapped list of names
                assert rows[index - 1][straight_arrow.start()] in "┬╤┯"
                kind = straight_arrow[1]
                sources = names[box - 1]
            else:
                continue
            edges |= {(source, target, kind) for source in sources for target in names[box]}
    return edges


@st.composite
def generate_edges(draw):
    """Draw the edges of a DAG in which n0 and n1 are inputs."""
    edges = set()
    for task in range(2, draw(st.integers(3, 14))):
        for source in draw(st.sets(st.integers(0, task - 1), min_size=1, max_size=4)):
            kind = "features" if source < 2 else draw(st.sampled_from(FEED_KINDS))
            edges.add((f"n{source}", f"n{task}", kind))
    return edges


def format_spec(edges):
    lines = ['input n0 = "a"', 'input n1 = "b"']
    for task in sorted({target for _, target, _ in edges}):
        feeds = [
            source if kind in ("features", "prediction") else f"{kind}({source})"
            for source, target, kind in sorted(edges)
            if target == task
        ]
        lines.append(f"task {task} <- {', '.join(feeds)}")
    return "\n".join(lines)


@settings(max_examples=60)
@given(generate_edges(), st.sampled_from([28, 40, 80, 200]))
def test_edges_round_trip(build_plan, edges, width):
    drawing = draw_text(build_plan(format_spec(edges)), width).plain
    assert parse_edges(drawing) == edges
    assert max(map(cell_len, drawing.split("\n"))) <= width


def test_equivalent_tasks_share_box(build_plan):
    intermediate_tasks = [f"n{index}" for index in range(2, 52)]
    edges = {("n0", name, "features") for name in [*intermediate_tasks, "n52"]}
    edges |= {(name, "n52", "prediction") for name in intermediate_tasks}
    drawing = draw_text(build_plan(format_spec(edges)), 60).plain
    assert parse_edges(drawing) == edges
    assert len(drawing.split("\n")) < 70


@pytest.mark.parametrize("width", [16, 24, 40, 80])
def test_wide_names_keep_alignment(build_plan, width):
    name = "情感" * 30
    rows = draw_text(build_plan(f'input x = "{"y" * 200}"\ntask {name} <- x'), width).plain.split("\n")
    assert len({cell_len(row) for row in rows if row[0] != " "}) == 1
    assert max(map(cell_len, rows)) <= width
    assert "".join(re.findall("[情感]", "".join(rows))) == name
