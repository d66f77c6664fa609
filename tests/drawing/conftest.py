import pytest

from taskgraph.diagnostics import Source
from taskgraph.graph.spec import build_spec


@pytest.fixture(scope="session")
def build_plan(tmp_path_factory):
    """Return a function that builds the base plan of a spec body, whose table does not exist."""
    directory = tmp_path_factory.mktemp("specs")
    return lambda body: build_spec(Source("test.tg", f'data "absent.csv"\n{body}'), directory).base
