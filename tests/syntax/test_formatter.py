"""The formatter and `taskgraph fmt`."""

from dataclasses import fields, is_dataclass

from hypothesis import given
from hypothesis import strategies as st

from taskgraph.diagnostics import Source
from taskgraph.syntax.formatter import format_spec
from taskgraph.syntax.parser import parse

UNFORMATTED = """

#   A title
data   "a  # b.csv"{id="id" ,split=folds( 5 )}#where it is
input x="a" ,
# more
"b"



task y,z<-each( x ),
 w {

\tclasses=low<-1<=high
      net = mlp(
  5,5
  )

}
variant  v from a,b { }
variant variant {
task y<-x,
w {weight=[ 1 ]}
    # last
      }"""
FORMATTED = """#   A title
data "a  # b.csv" { id = "id", split = folds(5) }  #where it is
input x = "a",
  # more
  "b"

task y, z <- each(x),
  w {
  classes = low < -1 <= high
  net = mlp(
    5, 5
  )
}
variant v from a, b {}
variant variant {
  task y <- x,
    w { weight = [1] }
  # last
}
"""


def format_text(text):
    return format_spec(Source("s.tg", text))


def strip_spans(node):
    if is_dataclass(node):
        return type(node), [strip_spans(getattr(node, field.name)) for field in fields(node) if field.name != "span"]
    return [strip_spans(item) for item in node] if isinstance(node, tuple) else node


@st.composite
def spec_texts(draw):
    """Draw a spec with arbitrary spacing, and return it with the list of its comments."""
    comments = []

    def draw_one(*options):
        return draw(st.sampled_from(options))

    def draw_space():
        return draw_one("", " ", " \t ")

    def draw_newline():
        if comment := draw_one("", "", "#", '# "{ a , b', "## x"):
            comments.append(comment)
        return f"{draw_space()}{comment}{draw_space()}\n" + draw_one("", "\n", "\n\n") + draw_space()

    def draw_list(draw_item, min_count):
        text = ""
        for index in range(draw(st.integers(min_count, 2))):
            if index > 0:
                text += f"{draw_space()},{draw_newline() if draw_one(True, False) else draw_space()}"
            text += draw_item()
        return text

    def draw_name():
        return draw_one("a", "from", "é_1", "task")

    def draw_value(depth=0):
        match draw_one("atom", "call", "list") if depth < 2 else "atom":
            case "call":
                prefix = f"{draw_name()}{draw_space()}({draw_space()}"
                return f"{prefix}{draw_list(lambda: draw_value(depth + 1), 0)}{draw_space()})"
            case "list":
                return f"[{draw_newline()}{draw_list(lambda: draw_value(depth + 1), 0)}]"
        return draw_one("variant", "-1.50e3", '"a # b"', r'"q\" "', "lo<-1<=hi")

    def draw_option():
        return f"{draw_name()}{draw_space()}={draw_space()}{draw_value()}"

    def draw_statement():
        text = f"{draw_name()} {draw_list(draw_name, 1)}"
        if draw_one(True, False):
            text += f"{draw_space()}{draw_one('<- ', '=')}{draw_list(draw_value, 1)}"
        if draw_one(True, False):
            text += f"{draw_space()}{{{draw_list(draw_option, 0)}{draw_newline()}}}"
        return text

    def draw_top_level_item():
        return (
            draw_statement()
            if draw_one(True, False)
            else f"variant v from {draw_list(draw_name, 1)}{{{draw_newline()}{draw_statement()}}}"
        )

    return "".join(draw_top_level_item() + draw_newline() for _ in range(draw(st.integers(0, 3)))), comments


def test_layout():
    assert format_text(UNFORMATTED) == FORMATTED


@given(spec_texts())
def test_formatting_is_lossless_and_idempotent(case):
    text, comments = case
    formatted_text = format_text(text)
    assert strip_spans(parse(Source("", formatted_text))) == strip_spans(parse(Source("", text)))
    partitioned_lines = [line.replace('"a # b"', "").partition("#") for line in formatted_text.splitlines()]
    assert [mark + rest for _, mark, rest in partitioned_lines if mark] == comments
    assert format_text(formatted_text) == formatted_text


def test_fmt_check_and_line_endings(cli, tmp_path):
    path = tmp_path / "s.tg"
    path.write_text(UNFORMATTED, newline="\r\n")
    original_bytes = path.read_bytes()
    assert cli("fmt", "--check", path)[:2] == (1, f"would format {path}\n")
    assert path.read_bytes() == original_bytes
    assert cli("fmt", tmp_path)[0] == 0
    assert path.read_bytes() == FORMATTED.replace("\n", "\r\n").encode()
    assert cli("fmt", "--check", path) == (0, "", "")
    assert list(tmp_path.iterdir()) == [path]


def test_unparsable_file_is_unchanged(cli, tmp_path):
    (tmp_path / "a.tg").write_text("task  y -> x")
    (tmp_path / "b.tg").write_text("task  y <- x")
    assert cli("fmt", tmp_path)[0] == 2
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["task  y -> x", "task y <- x\n"]
