import json
import linecache
import os
import runpy
import subprocess
import sys
from functools import partial
from itertools import count

import pytest

import taskgraph
from taskgraph.storage.fingerprint import NO_SOURCE, compute_fingerprint

IMPORTS = "import functools, re, torch, numpy as np, pandas as pd\nfrom torch import nn\n"
# Each defines `f`, and contains a 2 that determines what `f` computes.
SAMPLES = [
    "f = lambda x: x * 2",
    "def f(x): return len(ALL)\nALL = {f, lambda: 2}",
    "w = [2]\ndef g(): w = [0]; w[0] = 1\ndef f(x): return g(), w",
    "f = lambda x: x[:2]",
    "f = lambda x: x[..., 1:2]",
    "def f(x, k=2):\n w = {}\n w[k] = 1\n w[x, k] = x",
    "def f(x, k=2): return x * k",
    "def f(x, *, k=2): return x * k",
    "K = 2\ndef f(x): return [item * K for item in x]",
    "g, f, h = lambda x: 1, lambda x: x * 2, lambda x: 1",
    "f = (lambda k: lambda x: x * k)(2)",
    "f = lambda x: lambda: x * 2",
    "class f:\n @staticmethod\n def g(x): return x * 2",
    "class f:\n @classmethod\n def g(cls, x): return x * 2",
    "from typing import NamedTuple\nclass C(NamedTuple):\n k: int = 2\ndef f(x): return C()",
    "def g(x): return x * 2\ndef f(x): return g(x) if x else f(1)",
    "def make(k): return lambda x: x * k\nf = make(2)",
    "def g(x, k): return x * k\nf = functools.partial(g, k=2)",
    "f = functools.partial(nn.functional.huber_loss, delta=2)",
    "f = nn.HuberLoss(delta=2)",
    "f = nn.CrossEntropyLoss(torch.tensor([1., 2.]))",
    "W = np.array([1, 2])\ndef f(x): return x * W",
    "W = pd.Series({'a': 2})\ndef f(x): return W[x]",
    "W = {'a': {'b', 'c', 'd', 2}}\ndef f(x): return W[x]",
    "R = re.compile('a{2}')\ndef f(x): return R.findall(x)",
    "@functools.cache\ndef g(x): return x * 2\n@torch.no_grad()\ndef f(x): return g(x)",
    "class B(nn.Module):\n def forward(self, x): return x * 2\nclass f(B): pass",
    "class f(nn.Module):\n K = 2\n def forward(self, x): return x * self.K",
    "class C:\n def __init__(self, k): self.k = k\n def __call__(self, x): return x * self.k\nf = C(2)",
    "class C:\n @property\n def k(self): return 2\n def g(self, x): return x * self.k\nf = C().g",
    "from dataclasses import dataclass\n@dataclass\nclass C:\n k: int\nS = C(2)\ndef f(x): return x * S.k",
]


CELL_NUMBERS = count()


def load_function(code):
    """Run `code` as IPython does, which keeps a cell's source in `linecache`, and return its `f`."""
    namespace = {"__name__": "__main__"}
    for cell in IMPORTS, code:
        name = f"<cell-{next(CELL_NUMBERS)}>"
        linecache.cache[name] = (len(cell), None, cell.splitlines(keepends=True), name)
        exec(compile(cell, name, "exec"), namespace)
    return namespace["f"]


@pytest.mark.parametrize("code", SAMPLES)
def test_only_code_changes_count(code):
    assert compute_fingerprint(load_function(code)) != compute_fingerprint(load_function(code.replace("2", "3")))
    assert compute_fingerprint(load_function(code)) == compute_fingerprint(
        load_function(f"# moved down\n\n{IMPORTS}{code}  # a remark")
    )


def test_another_process_agrees(tmp_path):
    """The other process reads the samples from files, and one more function from `python -c`."""
    paths = [tmp_path / f"sample{index}.py" for index in range(len(SAMPLES))]
    for path, code in zip(paths, SAMPLES, strict=True):
        path.write_text(IMPORTS + code)
    script = (
        "import sys\nfrom taskgraph.storage.fingerprint import compute_fingerprint\nfor path in sys.argv[1:]:\n"
        " exec(compile(open(path).read(), path, 'exec'), names := {'__name__': '__main__'})\n"
        " print(compute_fingerprint(names['f']))\n"
        "print(compute_fingerprint(lambda x: x * 2))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.path.dirname(taskgraph.__path__[0])}
    output = subprocess.check_output([sys.executable, "-c", script, *paths], text=True, env=environment)
    assert output.splitlines() == [compute_fingerprint(load_function(code)) for code in [*SAMPLES, SAMPLES[0]]]


@pytest.mark.parametrize("code", SAMPLES)
def test_exec_has_no_source(code):
    namespace = {"__name__": "__main__"}
    exec(IMPORTS + code, namespace)
    is_library_code = code.startswith(("f = nn.", "f = functools."))
    assert (compute_fingerprint(namespace["f"]) == NO_SOURCE) != is_library_code


def test_stale_source_is_rejected(tmp_path):
    """A file that was edited after its import does not describe the function that would be trained."""
    path = tmp_path / "script.py"
    path.write_text("def f(x): return x * 2")
    function = runpy.run_path(str(path), run_name="__main__")["f"]
    assert compute_fingerprint(function) != NO_SOURCE
    path.write_text("def f(x): return x * 30")
    assert compute_fingerprint(function) == NO_SOURCE


def test_shadowed_global_is_ignored():
    code = "class f:\n def __init__(self, k): self.k = k\n def g(self): return lambda x: x\nk = x = 2"
    assert compute_fingerprint(load_function(code)) == compute_fingerprint(load_function(code.replace("2", "3")))


def test_docstrings_and_locals_ignored():
    plain = load_function("def f(x):\n y = torch.add(x, x)\n return y if y > 1 else None")
    edited = load_function("def f(x):\n 'Why.'\n z = torch.add(\n x,\n x\n )\n return z if z > 1 else None")
    assert compute_fingerprint(plain) == compute_fingerprint(edited)


@pytest.mark.parametrize(
    "code",
    [
        "SEEN = {}\ndef g(x): SEEN[x] = 1\ndef f(x): return len(SEEN), g(x)",
        "def f(x, seen={}): seen[x] = 1",
        "def f(x, seen={}): seen[x] = x",
        "LOG = []\ndef f(x): LOG.append(x)",
        "MODEL = None\ndef f(x):\n global MODEL\n MODEL = MODEL or nn.Linear(1, 1)",
        "def make():\n n = 0\n def f(x):\n  nonlocal n\n  n += 1\n return f\nf = make()",
        "class C:\n def __init__(self): self.seen = {}\n def __call__(self, x): self.seen[x] = 1\nf = C()",
        "@functools.cache\ndef f(x): return x",
        "class C:\n @functools.cached_property\n def k(self): return 1\n def __call__(self, x): self.k\nf = C()",
    ],
)
def test_mutable_state_is_ignored(code):
    function = load_function(code)
    function("a")
    assert compute_fingerprint(function) == compute_fingerprint(load_function(code))


@pytest.mark.parametrize("code", ["import helpers\nf = lambda x: helpers.g(x)", "def f(x): from helpers import g"])
def test_helper_module_may_move(code, tmp_path, monkeypatch):
    fingerprints = []
    for directory, factor in ("first", 2), ("moved", 2), ("edited", 3):
        (tmp_path / directory).mkdir()
        helpers = f"import os\nHERE, UNUSED = os.path.dirname(__file__), {directory!r}\ndef g(x): return HERE, {factor}"
        (tmp_path / directory / "helpers.py").write_text(helpers)
        monkeypatch.syspath_prepend(tmp_path / directory)
        fingerprints.append(compute_fingerprint(load_function(code)))
        del sys.modules["helpers"]
    assert fingerprints[0] == fingerprints[1]
    assert fingerprints[0] != fingerprints[2]


def test_changed_source_is_refused(table, tmp_path):
    def count_letter(texts, letter):
        return [text.count(letter) for text in texts]

    taskgraph.register_source("count", partial(count_letter, letter="a"))
    graph = taskgraph.loads(
        'input x = count("said")\ntask size <- x { net = linear }\ntrain { members = 1, epochs = 1 }'
    )
    graph = graph.set({"data.group": "speaker", "data.split": "none"})
    model = graph.run(table, out="run", jobs=1, quiet=True).model()
    expected = model.predict(table)
    taskgraph.register_source("count", partial(count_letter, letter="o"))
    for use in lambda: model.predict(table), lambda: graph.run(table, out="run", quiet=True):
        with pytest.raises(taskgraph.SpecError, match="source `count`"):
            use()
    taskgraph.register_source("count", lambda texts: count_letter(texts, "a"))
    assert taskgraph.open_run("run").model(accept_code=True).predict(table).equals(expected)

    record = json.loads((tmp_path / "run/run.json").read_text())
    record["registered"] = [{"kind": "source", "name": "count", "code": "0badf00d"}]  # as in format 1
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    assert taskgraph.open_run("run").predict(table).equals(expected)

    for fingerprint, reason in ("cpython-314:0badf00d", "an earlier taskgraph"), (NO_SOURCE, "unavailable in training"):
        record["registered"] = [{"kind": "source", "name": "count", "fingerprint": fingerprint}]
        (tmp_path / "run/run.json").write_text(json.dumps(record))
        with pytest.warns(UserWarning, match=f"cannot be checked for changes.*{reason}"):
            assert taskgraph.open_run("run").predict(table).equals(expected)
        with pytest.raises(taskgraph.SpecError, match=f"cannot be compared.*{reason}"):
            graph.run(table, out="run", quiet=True)
