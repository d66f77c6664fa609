import copy
import html
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from runs.sample import SPEC, make_table, read_predictions, write_project

import taskgraph

SMALL_SPEC = """input x = "x_*", "colour"
task size <- x { net = linear }
task liked <- x, size { net = mlp(4) }
train { members = 1, epochs = 3 }
data { group = "speaker", split = folds(2) }
"""


def test_loads_skips_heavy_imports():
    code = "import sys, taskgraph as t; t.loads(sys.argv[1]); print({'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, SMALL_SPEC], text=True) == "set()\n"


def test_frame_matches_file(table, cli, tmp_path):
    original = table.copy()
    run = taskgraph.loads(SMALL_SPEC).run(table, jobs=1, quiet=True)
    spec = write_project(tmp_path, SMALL_SPEC.replace("data {", 'data "simulated.csv" {'), table)
    assert cli("run", spec, "--jobs", 1, "--out", "other")[0] == 0
    expected = read_predictions(Path("other/predictions.csv")).astype({"id": int})
    pd.testing.assert_frame_equal(run.predictions, expected, check_dtype=False, rtol=1e-5)
    assert table.equals(original)
    assert run.folder == tmp_path / "runs/spec-1"
    accuracy = run.scores.query("variant == 'base' and metric == 'accuracy'").value.item()
    assert accuracy == pytest.approx((run.predictions.liked == table.liked).mean())
    reopened = taskgraph.open_run(run.folder)
    pd.testing.assert_frame_equal(reopened.scores, run.scores)
    assert "liked" in html.unescape(reopened._repr_html_())


def test_settings_seeds_and_ablations(table):
    graph = taskgraph.loads(SMALL_SPEC, {"liked.net": "mlp(2, 3)", "liked.classes": ["yes", "no"], "size.frozen": True})
    options = graph.plan().tasks["liked"].options
    assert (options.net.widths, options.classes) == ((2, 3), ("yes", "no"))
    run = graph.run(table, variants="base", ablate=True, seeds=2, jobs=1, quiet=True)
    assert len(run.variants) == 2
    assert set(run.predictions.seed) == {0, 1}
    assert "size" not in taskgraph.open_run(run.folder).predict(table, run.variants[1])


def test_graph_repr():
    graph = taskgraph.loads(SMALL_SPEC)
    assert graph._repr_svg_().startswith("<svg")
    assert "liked" in repr(graph)


def test_errors_raise_spec_error():
    with pytest.raises(taskgraph.SpecError, match="did you mean `size`"):
        taskgraph.loads(SMALL_SPEC.replace("x, size", "x, siez"))
    with pytest.raises(taskgraph.SpecError, match="pass a DataFrame"):
        taskgraph.loads(SMALL_SPEC).run()


def test_compiled_graph_learns(table, tmp_path):
    model = taskgraph.load(write_project(tmp_path, SPEC, table)).compile(table)
    test_table = make_table(200, seed=1)
    torch.manual_seed(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    untrained_model = copy.deepcopy(model)
    rows = model.encode(table)
    for _ in range(8):
        for batch in torch.utils.data.DataLoader(rows, 40, shuffle=True):
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
    batch = model.encode(test_table.drop(columns=["size", "liked"]))[:]
    with torch.no_grad():
        predictions = model.eval()(batch)
        assert (predictions["size"].shape, predictions["tone"].shape, predictions["marks"].shape) == (
            (200,),
            (200, 3),
            (200, 2, 2),
        )
        assert (
            np.abs(predictions["size"].numpy() - test_table["size"]).mean()
            < 0.7 * (test_table["size"] - 51).abs().mean()
        )
        assert (np.array(model.classes["liked"])[predictions["liked"].argmax(1)] == test_table.liked).mean() > 0.65
        untrained_model.load_state_dict(model.state_dict())
        torch.testing.assert_close(untrained_model.double().eval()(batch)["liked"].float(), predictions["liked"])


def test_compile_rejects_trees(table):
    with pytest.raises(taskgraph.SpecError, match="only `run` can fit trees"):
        taskgraph.loads(SMALL_SPEC, {"size.net": "trees"}).compile(table)


def test_compiled_loss_matches_numpy(table):
    table = table.assign(liked=table.liked.mask(table.index % 3 == 0))
    model = taskgraph.loads(SMALL_SPEC, {"size.weight": 3}).compile(table).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1
        batch = model.encode(table)[:]
        is_labeled = table.liked.notna().to_numpy()
        predictions = {task: values.numpy() for task, values in model(batch).items()}
        nll = -np.log(predictions["liked"][is_labeled, (table.liked[is_labeled] == "yes") * 1]).mean()
        mse = ((predictions["size"] - table["size"]) ** 2).mean() / table["size"].var(ddof=0)
        assert model.loss(batch).item() == pytest.approx((nll + 3 * mse) / 4, rel=1e-4)
