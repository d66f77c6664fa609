"""`net = trees`, against LightGBM's predictions and against labels whose optimal prediction is known."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import Study, make_spec, make_table, mask_values, run_experiment

from taskgraph.diagnostics import SpecError
from taskgraph.models.trees.forest import pack_trees, parse_lightgbm_trees, sum_trees

HOLDOUT = 'split = holdout("part"), group = none'


def predict_holdout(x, y, options, tmp_path, inputs='input x = "x_*"'):
    """Hold out every fourth row, and return the predictions for those rows and their `x`."""
    is_test = np.arange(len(x)) % 4 == 0
    frame = pd.DataFrame({"x_0": x, "y": y, "part": np.where(is_test, "test", "train")})
    text = make_spec(f"task y <- x {{ {options} }}", HOLDOUT, inputs)
    return run_experiment(text, frame, tmp_path / "run")["base"].tasks["y"].predicted[0, :, 0], x[is_test]


def train_one_replica(body, frame):
    return Study(make_spec(body), frame, replica_indices=[0]).train()


@pytest.mark.parametrize("output_count", [1, 3])
def test_packed_trees_match_lightgbm(output_count):
    x = np.random.default_rng(0).normal(size=(600, 5)).round(2).astype(np.float32)[:400]
    y = np.digitize(x[:, 0] * x[:, 1] + x[:, 2], [-0.5, 0.5])
    parameters = {"objective": "multiclass" if output_count > 1 else "l2", "num_class": output_count, "max_depth": 6}
    booster = lightgbm.train(parameters | {"verbosity": -1, "num_threads": 1}, lightgbm.Dataset(x, y), 12)
    trees = parse_lightgbm_trees(booster.model_to_string())
    arrays = pack_trees([trees[index::output_count] for index in range(output_count)])
    weights = {name: torch.tensor(array)[None] for name, array in arrays.items()}
    actual = sum_trees(weights, torch.tensor(x.T)[None], 6)[0].T
    assert_allclose(actual, booster.predict(x, raw_score=True).reshape(400, -1), atol=1e-5)


@pytest.mark.parametrize(("loss", "ratio_to_mean"), [("mse", 1), ("mae", np.log(2))])
def test_loss_selects_mean_or_median(loss, ratio_to_mean, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(3, size=6000)
    y = 3.0**x * rng.exponential(size=6000)
    predictions, test_x = predict_holdout(x, y, f"net = trees, loss = {loss}", tmp_path)
    assert_allclose(predictions[:, 0], 3.0**test_x * ratio_to_mean, rtol=0.15)


@pytest.mark.parametrize("options", ["", "loss = ordinal", "loss = focal", "loss = mse", "balance = oversample"])
def test_probabilities_are_calibrated(options, tmp_path):
    rng = np.random.default_rng(0)
    probabilities = np.array([[0.7, 0.2, 0.1], [0.2, 0.3, 0.5]])
    x = rng.integers(2, size=4000)
    y = np.array(list("abc"))[(rng.random((4000, 1)) > probabilities[x].cumsum(1)).sum(1)]
    predictions, test_x = predict_holdout(x, y, f"net = trees, classes = [a, b, c]\n{options}\n", tmp_path)
    assert_allclose(predictions, probabilities[test_x], atol=0.07)


@pytest.mark.parametrize("effect_size", [0, 1])
def test_target_encoding_avoids_leakage(effect_size, tmp_path):
    rng = np.random.default_rng(0)
    categories = rng.integers(1000, size=8000)
    effects = effect_size * rng.normal(size=1000)
    y = effects[categories] + rng.normal(size=8000)
    predictions, test_categories = predict_holdout(categories, y, "net = trees", tmp_path, 'input x = category("x_0")')
    assert np.mean((predictions[:, 0] - effects[test_categories]) ** 2) < (0.3 if effect_size else 0.01)


def test_multicolumn_label_with_blanks():
    frame = mask_values(make_table(400), "w", 0.3).rename(columns={"v": "y_v", "w": "y_w"})
    study = train_one_replica('task y <- x { net = trees, label = "y_*" }', frame)
    predictions = study.predict("y")
    test_frame = frame.assign(v=predictions[:, 0], w=predictions[:, 1]).iloc[study.folds[0].test]
    assert test_frame.v.corr(test_frame.y_v) > 0.8
    assert test_frame.w.corr(test_frame.y_w) > 0.8


def test_trees_feed_out_of_fold():
    study = train_one_replica("task v <- x { net = trees }\ntask w <- v, z { net = linear }", make_table(300))
    train = study.replicas[0].train
    labels = study.replicas[0].get_targets(study.nets["v"].supervision).values
    in_sample_mse, out_of_fold_mse = (
        np.mean((predictions - labels)[train] ** 2)
        for predictions in (study.predict("v"), study.get_out_of_fold_feed("w", "v", "joint"))
    )
    assert out_of_fold_mse > 1.5 * in_sample_mse
    assert_array_equal(study.predict("v", after="pretrain"), study.predict("v"))


def test_trees_read_trained_nodes():
    frame = make_table(300)
    study = train_one_replica("layer h <- x\ntask v <- h\ntask w <- h, v { net = trees }", frame)
    trained_nets = [(stage, set(phase.trained_nets)) for stage, phase in study.phases]
    assert trained_nets == [("pretrain", {"h", "v"}), ("joint", {"w"})]
    test_rows = study.folds[0].test
    assert np.corrcoef(study.predict("w")[test_rows, 0], frame.w[test_rows])[0, 1] > 0.7


def test_trees_ignore_held_out_rows():
    frame = make_table(300).assign(part=np.repeat(["train", "valid", "test"], 100))
    text = make_spec("task w <- x { net = trees(rounds = 3) }", HOLDOUT)
    study = Study(text, frame, replica_indices=[0]).train()
    held_out_rows = np.concatenate([study.folds[0].test, study.replicas[0].validation])
    perturbed_frame = frame.copy()
    perturbed_frame.loc[held_out_rows, ["w", "x_2"]] *= 1.01
    perturbed_study = Study(text, perturbed_frame, replica_indices=[0]).train()
    assert_array_equal(perturbed_study.get_flat_weights("w"), study.get_flat_weights("w"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("layer h <- x { net = trees }\ntask v <- h", "a layer has none"),
        ("layer h <- x\ntask v <- h { net = trees }", "`h` must be trained before"),
        ("task v <- x { net = trees }\ntask w <- hidden(v)", "no hidden layer"),
        ("task v <- each(x, z) { net = trees }", "`each` trains nets"),
        ("task v <- x\ntask w <- v { net = trees }\nstage all = v, w", "`v` must be trained before"),
        ("task v <- x { net = auto(blend = true), epsilon = 1.1 }\ntask w <- v", "cannot be a blend"),
        ("task v <- x\ntask w <- v { net = auto(blend = true) }", "reads no input"),
    ],
)
def test_invalid_spec_names_cause(body, message):
    with pytest.raises(SpecError, match=message):
        Study(make_spec(body), make_table())
