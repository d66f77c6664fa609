"""Every format of a drawing shows the same graph, and escapes the text of users."""

import re
from xml.etree import ElementTree

import pytest
from matplotlib.image import imread
from pygraphviz import AGraph

from taskgraph.api.drawing import draw_svg, draw_text, save_drawing
from taskgraph.diagnostics import SpecError

SPEC = """
input node = "a_*"
layer graph <- node
task end, edge <- graph { classes = median, epsilon = 1.05 }
task style <- graph { loss = huber, frozen = true }
task free <- graph { loss = mae, epsilon = inf }
task subgraph <- end, edge, hidden(style), detach(free)
"""
MARKUP_STRINGS = [
    "<script>alert(1)</script>",
    "a_b & 5% &amp; &#65;",
    r"C:\N\G\l\\" + "\\",
    "\"x\" 'y' `z` [bold] ]]> -->",
    "**b** _i_ $$x$$ #quot; fa:fa-x",
]


def extract_svg_lines(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(params=["terminal", "svg", "dot", "mmd"])
def draw_visible_text(request, tmp_path):
    """Return a function that draws a plan in one format, and returns the visible text."""

    def draw(plan, **options):
        if request.param == "terminal":
            return draw_text(plan, 100, **options).plain
        if request.param == "svg":
            return "\n".join(extract_svg_lines(draw_svg(plan, **options)))
        path = tmp_path / f"graph.{request.param}"
        save_drawing(plan, path, **options)
        if request.param == "dot":
            return "\n".join(extract_svg_lines(AGraph(string=path.read_text("utf-8")).draw(format="svg", prog="dot")))
        labels = "\n".join(re.findall('"(.*)"', re.sub("</?b>|<br>", " ", path.read_text("utf-8"))))
        assert not set(labels) & set('"<>&`*$\\|[]:')
        return re.sub(r"#(\d+);", lambda match: chr(int(match[1])), labels)

    return draw


def test_drawing_shows_settings(build_plan, draw_visible_text):
    text = draw_visible_text(build_plan(SPEC))
    for word in "node", "graph", "end", "edge", "style", "subgraph", "features", "prediction", "hidden", "detach":
        assert re.search(rf"\b{word}\b", text)
    assert text.count("cross-entropy, ε = 1.05") == 2
    assert text.count("huber, frozen") == 1
    assert text.count("mae, ε = ∞") == 1
    assert text.lower().count("goal") == 1


def test_auto_loss_stays_unresolved(build_plan, draw_visible_text):
    plan = build_plan('input x = "x"\ntask y <- x')
    assert "cross-entropy or mse" in draw_visible_text(plan)
    text = draw_visible_text(plan, losses={"y": "mse"})
    assert "mse" in text
    assert "cross-entropy" not in text


def test_user_text_is_escaped(build_plan, draw_visible_text):
    plan = build_plan(f'input x = "{MARKUP_STRINGS[0]}"\ntask y <- x {{ label = "{MARKUP_STRINGS[1]}" }}')
    text = draw_visible_text(plan, notes={"y": [*MARKUP_STRINGS[2:], "", "red\x1b[31m\0"]})
    for expected in [*MARKUP_STRINGS, r"red\x1b[31m\x00"]:
        assert expected in text


def test_sources_contain_every_edge(build_plan, tmp_path):
    plan = build_plan(SPEC)
    intermediate_tasks = "end", "edge", "style", "free"
    edges = {("node", "graph")}
    edges |= {("graph", name) for name in intermediate_tasks}
    edges |= {(name, "subgraph") for name in intermediate_tasks}
    save_drawing(plan, tmp_path / "g.dot")
    assert set(AGraph(string=(tmp_path / "g.dot").read_text("utf-8")).edges()) == edges
    save_drawing(plan, tmp_path / "g.mmd")
    mermaid = (tmp_path / "g.mmd").read_text("utf-8")
    names = dict(re.findall(r"(n\d+)\W+b>(\w+)<", mermaid))
    links = re.findall(r"(n\d+) -.*\| (n\d+)", mermaid)
    assert {(names[source], names[target]) for source, target in links} == edges


def test_format_follows_file_suffix(build_plan, tmp_path):
    plan = build_plan(SPEC)
    for name in "g.PNG", "g.pdf":
        save_drawing(plan, tmp_path / name)
    assert (tmp_path / "g.pdf").read_bytes().startswith(b"%PDF")
    assert 0.02 < (imread(tmp_path / "g.PNG")[..., :3] < 0.5).mean() < 0.3
    assert draw_svg(plan).startswith("<svg")


def test_span_limit_spares_dot(build_plan, tmp_path):
    chain = "\n".join(f"task t{index} <- x, t{index - 1}" for index in range(1, 120))
    plan = build_plan(f'input x = "x"\ntask t0 <- x\n{chain}')
    with pytest.raises(SpecError, match="too complex"):
        save_drawing(plan, tmp_path / "g.svg")
    save_drawing(plan, tmp_path / "g.dot")
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["g.dot"]


def test_long_name_not_truncated(build_plan):
    lines = extract_svg_lines(draw_svg(build_plan(f'input x = "x"\ntask {"q" * 17_000} <- x')))
    assert "".join(lines).count("q") == 17_000
