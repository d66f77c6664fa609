import sys
import warnings

import numpy as np
import pytest
import torch
from runs.sample import assert_same
from torch import nn

import taskgraph
from taskgraph.experiment import experiment
from taskgraph.features.prepare import prepare_variants
from taskgraph.graph import registry
from taskgraph.models.learners import custom


def make_stateless_net(width, hidden=4):
    return nn.Sequential(nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.Tanh())


class StatefulNet(nn.Module):
    """Keeps statistics and draws random numbers."""

    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(width, 8)
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return nn.functional.dropout(self.norm(self.first(x)).relu(), 0.1, self.training)


def make_graph(options, sources='"x_*", "colour"', label="liked"):
    return taskgraph.loads(
        f"""data {{ split = folds(2), group = "speaker" }}
        input x = {sources}
        task {label} <- x {{ {options} }}
        train {{ members = 2, epochs = 4, batch = 16, optimizer = adam(0.03) }}"""
    )


def run_graph(graph, table, **options):
    return graph.run(table, **{"jobs": 1, "quiet": True} | options)


@pytest.mark.parametrize("net", [make_stateless_net, StatefulNet])
def test_custom_net_round_trip(table, net, monkeypatch):
    taskgraph.register_net("mine", net)
    text_graph = make_graph("net = mine", '"x_*", "colour", tfidf("said")')
    dense_graph = make_graph("net = mine")
    assert (run_graph(dense_graph, table).predictions.liked == table.liked).mean() > 0.75
    run = run_graph(text_graph, table)
    expected = run.predictions.query("fold == fold.iloc[0]")
    assert_same(run.model(fold=expected.fold.iloc[0]).predict(table.iloc[expected.id - 1]), expected)

    def predict_in_float64(name):
        results = experiment.Experiment(
            dense_graph.spec, *prepare_variants(dense_graph.spec, [dense_graph.plan()], table)
        ).run(run.folder / name, 1, precision=torch.float64)
        return results.variants["base"].tasks["liked"].predicted

    packed = predict_in_float64("packed")
    monkeypatch.setattr("taskgraph.models.packing.PACK_FLOATS", {"cpu": 1, "cuda": 1})
    np.testing.assert_allclose(predict_in_float64("alone"), packed, atol=1e-7)


def test_vmap_requires_stateless_module():
    assert [
        custom._supports_vmap(net(3), 3, True) for net in (make_stateless_net, StatefulNet, lambda width: nn.Dropout())
    ] == [
        True,
        False,
        False,
    ]


def test_changed_code_is_rejected(table, cli):
    taskgraph.register_net("mine", make_stateless_net)
    run_directory = run_graph(make_graph("net = mine(hidden = 3)"), table).folder
    taskgraph.register_net("mine", lambda width, hidden: nn.Linear(width, hidden))
    with pytest.raises(taskgraph.SpecError, match="different code for the net `mine`"):
        run_graph(make_graph("net = mine(hidden = 3)"), table, out=run_directory)
    for use in lambda model: model.predict(table), lambda model: model.export("mine.pt2"):
        with pytest.raises(taskgraph.SpecError, match="`mine`, or something that it uses, has changed"):
            use(taskgraph.open_run(run_directory).model())
    with pytest.raises(taskgraph.SpecError, match="does not fit the weights"):
        taskgraph.open_run(run_directory).model(accept_code=True).predict(table)
    registry.REGISTERED.clear()
    status, _, err = cli("predict", run_directory, "new.csv")
    assert status == 2
    assert 'register_net("mine"' in err


@pytest.mark.parametrize(
    ("label", "options", "built_in", "function"),
    [
        ("liked", "", "cross_entropy", nn.functional.cross_entropy),
        ("tone", "classes = a < 3 <= b < 5 <= c,", "cross_entropy", nn.functional.cross_entropy),
        ("size", "", "huber", nn.functional.huber_loss),
    ],
)
def test_custom_loss_matches_built_in(table, label, options, built_in, function):
    taskgraph.register_loss("mine", lambda output, target: function(output, target, reduction="none"))
    custom_run, built_in_run = (
        run_graph(make_graph(f"{options} net = linear, loss = {loss}", label=label), table)
        for loss in ("mine", built_in)
    )
    assert_same(custom_run.predictions.drop(columns=["variant", "seed", "fold"]), built_in_run.predictions, 1e-3)


def test_custom_source_matches_column(table):
    @taskgraph.register_source("letters")
    def count_letters(cells, letter, times=1):
        return [times * cell.count(letter) if cell else np.nan for cell in cells]

    custom_run = run_graph(make_graph("net = linear", 'letters("said", "a", times = 2)'), table)
    counted = table.assign(n=2 * table.said.str.count("a"))
    assert_same(custom_run.predict(table), run_graph(make_graph("net = linear", '"n"'), counted).predict(counted))


@pytest.mark.parametrize(
    ("options", "sources", "message"),
    [
        ("net = mine(depth = 2)", '"x_*"', r"it takes mine\(hidden\)"),
        ("net = flat", '"x_*"', "does not give a matrix"),
        ("loss = mean", '"x_*"', "one number for each row"),
        ("net = linear", 'short("said")', r"shape \(1,\)"),
    ],
)
def test_misuse_is_explained(table, options, sources, message):
    taskgraph.register_net("mine", make_stateless_net)
    taskgraph.register_net("flat", lambda width: nn.Flatten(0))
    taskgraph.register_loss("mean", nn.functional.cross_entropy)
    taskgraph.register_source("short", lambda cells: [1])
    with pytest.raises(taskgraph.SpecError, match=message):
        run_graph(make_graph(options, sources), table)


def test_built_in_names_are_reserved():
    for register, name in (taskgraph.register_net, "mlp"), (taskgraph.register_loss, "mse"):
        with pytest.raises(ValueError, match="built-in"):
            register(name, make_stateless_net)


def test_plugin_registers_names(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text("import taskgraph\ntaskgraph.register_net('plugged', lambda width: None)")
    (info := tmp_path / "my_nets-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-nets\nVersion: 1")
    (info / "entry_points.txt").write_text("[taskgraph.plugins]\nnets = my_nets")
    monkeypatch.syspath_prepend(tmp_path)
    registry._load_plugins.cache_clear()
    assert str(make_graph("net = plugged").plan().tasks["liked"].options.net) == "plugged"
    del sys.modules["my_nets"]


def test_custom_net_exports(table):
    taskgraph.register_net("mine", StatefulNet)
    model = run_graph(make_graph("net = mine"), table).model()
    with warnings.catch_warnings(action="ignore"):  # torch warns of its own read-only buffers
        module = torch.export.load(model.export("mine.pt2")[0]).module()
    probabilities = module(*map(torch.tensor, model.export_inputs(table).values()))["liked"][:, 1]
    np.testing.assert_allclose(probabilities.detach(), model.predict(table)["liked:yes"], atol=1e-5)
