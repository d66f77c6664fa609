import pytest
from engine.conftest import one_thread  # noqa: F401
from levels.nested import make_sentences, make_spec, make_visits, run_spec

NESTED = """
layer visit <- x, said { context = past("patient"), net = mlp(16, batchnorm = true) }
task rose <- visit
task like <- visit { context = past("patient"), loss = pointer }
task long <- visit, rose, x { per = "patient", "stay", pooling = last, mean, sum, context = past("patient") }
task ill <- visit, long, said { per = "patient" }
"""
PARSER = """data "simulated.csv" { order = "position", split = holdout(0.25) }
input words = word("word")
layer shared <- words { context = whole("sentence"), net = auto(width = 24) }
task upos, chunk <- shared
task head <- shared, upos { context = whole("sentence"), loss = tree, net = auto(width = 24) }
task relation <- hidden(head), upos, at(head, shared)
train { epochs = 5, optimizer = adam(0.02) }
"""


@pytest.fixture(scope="session")
def nested(tmp_path_factory):
    return run_spec(make_spec(NESTED), make_visits(), tmp_path_factory.mktemp("nested") / "run")


@pytest.fixture(scope="session")
def parser(tmp_path_factory):
    return run_spec(PARSER, make_sentences(), tmp_path_factory.mktemp("parser") / "run")
