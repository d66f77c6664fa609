"""Users' text in the OpenAPI description, whose `description` fields are Markdown."""

import numpy as np
import pandas as pd
from markdown_it import MarkdownIt

import taskgraph

LEVELS = ["<b>bold</b>", "*a*", "[x](y)", "![i](j)", "`c`", "&amp;", "_u_", "~~s~~", "a\\", "first\n\n# heading"]
SPEC = """data { split = none, group = none }
column made = recode("source", ["*old*", "<i>new</i>"])
input x = "level", "made"
task y <- x { net = linear }
train { members = 1, epochs = 1 }"""


def test_descriptions_render_as_text(tmp_path):
    table = pd.DataFrame({"level": LEVELS * 10, "source": ["*old*", "b", "b", "b"] * 25})
    table["y"] = np.random.default_rng(0).normal(size=len(table))
    app = taskgraph.loads(SPEC).run(table, out=tmp_path / "run", jobs=1, quiet=True).model().app()
    body = app.openapi()["paths"]["/predict"]["post"]["requestBody"]
    properties = body["content"]["application/json"]["schema"]["items"]["properties"]
    for column, expected_texts in ("level", LEVELS[:-1]), ("source", ["*old*", "<i>new</i>"]):
        _, paragraph, _ = MarkdownIt().enable("strikethrough").parse(properties[column]["description"])
        (token,) = paragraph.children
        assert token.type == "text"
        assert all(text in token.content for text in expected_texts)
