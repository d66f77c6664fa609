import pandas as pd
import pytest

from taskgraph.diagnostics import Source
from taskgraph.features.sources.column_blocks import read_blocks
from taskgraph.features.sources.source_registry import create_source
from taskgraph.graph.spec import build_spec
from taskgraph.tables.loader import load_table


@pytest.fixture
def build_blocks(tmp_path, monkeypatch):
    """Return a function such that build_blocks('text("t")', t=["a", "b"]) gives the blocks of that input.

    Its attribute `warnings` has the messages of the last call. With `saved`, it reads as a run with those settings.
    """
    monkeypatch.setenv("TASKGRAPH_CACHE", str(tmp_path / "cache"))

    def build(sources, saved=None, **columns):
        pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index_label="row")
        net = '{ net = pretrained("m") }' if sources.startswith(("image(", "audio(")) else ""
        plan = build_spec(Source("spec.tg", f'data "t.csv"\ninput x = {sources}\ntask y <- x {net}'), tmp_path).base
        sources = plan.inputs["x"].sources
        table = load_table(plan.data, [source.column for source in sources if source.kind != "column"])
        if saved is None:
            blocks = read_blocks(table, sources, ["row"], tmp_path)
        else:
            blocks = create_source(sources[0]).build_blocks(table, sources[0].column, tmp_path, saved)
        build.warnings = [warning.message for warning in table.warnings]
        return blocks

    return build
