"""Which nets each stage trains, when it stops, and which weights predict each task."""

import numpy as np
import pandas as pd
import pytest
from engine.reference_model import ReferenceModel
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from support import Study, make_spec, make_table, mask_values, sample_dropout_masks

SMALL_NETS = "defaults task { net = mlp(6, activation = tanh), enforce = revert }\n"
FRAME = make_table(300)
EACH_NETS = ("b/x", "b/z", "b")  # the branches and the fusion net of `task b <- each(x, z)`


def train_first_replica(text, frame=FRAME, variant="base"):
    return Study(text, frame, variant, replica_indices=[0]).train()


def has_changed(study, net, first_stage, second_stage):
    return not np.array_equal(study.get_flat_weights(net, first_stage), study.get_flat_weights(net, second_stage))


def negate_macro_score(score):
    return lambda targets, predicted: -score(targets, predicted.argmax(1), average="macro", zero_division=0)


# These are signed so that lower is better.
CLASSIFICATION_METRICS = {
    "accuracy": lambda targets, predicted: -metrics.accuracy_score(targets, predicted.argmax(1)),
    "precision": negate_macro_score(metrics.precision_score),
    "recall": negate_macro_score(metrics.recall_score),
    "f1": negate_macro_score(metrics.f1_score),
    "weighted_f1": lambda targets, predicted: -metrics.f1_score(targets, predicted.argmax(1), average="weighted"),
    "auroc": lambda targets, predicted: (
        -metrics.roc_auc_score(np.eye(predicted.shape[1])[targets.astype(int)], predicted)
    ),
    "log_loss": lambda targets, predicted: metrics.log_loss(targets, predicted, labels=range(predicted.shape[1])),
}
REGRESSION_METRICS = {
    "mae": metrics.mean_absolute_error,
    "rmse": metrics.root_mean_squared_error,
    "r2": lambda targets, predicted: -metrics.r2_score(targets, predicted),
    "r": lambda targets, predicted: -np.corrcoef(targets, predicted[:, 0])[0, 1] if np.ptp(predicted) else 0,
}


def test_default_stages():
    """Constrained tasks are trained first, and then all tasks together."""
    study = train_first_replica(make_spec(SMALL_NETS + "task a <- x { epsilon = inf }\ntask b <- a, x, z"))
    assert has_changed(study, "a", "start", "pretrain")
    assert not has_changed(study, "b", "start", "pretrain")
    assert has_changed(study, "a", "pretrain", "joint")
    assert has_changed(study, "b", "pretrain", "joint")


@pytest.mark.parametrize(
    ("option", "feed"), [("frozen = true", "{}"), ("epsilon = 1", "{}"), ("weight = 1", "oof({})")]
)
def test_pretraining_includes_upstream_tasks(option, feed):
    body = f"task a <- x\ntask v <- a, x {{ {option} }}\ntask w <- {feed.format('v')}"
    study = train_first_replica(make_spec(SMALL_NETS + body, epochs=8))
    assert study.labels["a"].classes == ("no", "yes")
    rows = study.folds[0].test
    predictions = study.predict("a", study.plan.stages[0].name)[rows]
    assert metrics.log_loss(study.labels["a"].values[rows, 0], predictions) < 0.5


@pytest.mark.parametrize("net", ["linear", "mlp(6, activation = tanh)", "mlp(32)", "auto"])
def test_gradients_reach_unlisted_task(net):
    body = f"defaults task {{ net = {net} }}\ntask v <- x\ntask w <- v\nstage only = w"
    study = train_first_replica(make_spec(body, epochs=12))
    assert study.get_result("w").curves["w"]["validation"].min() < 0.5


def test_disconnected_tasks_stop_separately():
    frame = FRAME.assign(b=np.random.default_rng(0).permutation(FRAME["b"]))
    body = "task a <- x\ntask b <- x\nvariant a { drop b }\nvariant b { drop a }"
    text = make_spec(SMALL_NETS + body, epochs=30, patience=3)
    together = train_first_replica(text, frame)
    curves = {task: together.get_result(task).curves[task]["validation"] for task in "ab"}
    assert len(curves["a"]) > len(curves["b"])
    for task in "ab":
        alone = train_first_replica(text, frame, variant=task)
        assert together.get_result(task).best_epoch == curves[task].argmin()
        assert_allclose(together.get_flat_weights(task), alone.get_flat_weights(task), atol=1e-9)


@pytest.mark.parametrize(
    ("task", "loss", "metric"),
    [(task, "mse", metric) for task in "bc" for metric in CLASSIFICATION_METRICS]
    + [("v", "huber", metric) for metric in REGRESSION_METRICS],
)
def test_best_epoch_matches_sklearn(task, loss, metric):
    frame = mask_values(FRAME[(FRAME["x_1"] > 0) | (FRAME.index % 3 == 0)], task, 0.1)
    body = f"task {task} <- x {{ loss = {loss} }}"
    study = Study(make_spec(SMALL_NETS + body, epochs=8, batch=64, optimizer="adam(0.3)", best=metric), frame).train()
    compute_metric = (CLASSIFICATION_METRICS | REGRESSION_METRICS)[metric]
    for index, replica in enumerate(study.replicas):
        reference = ReferenceModel(study, index).train()
        rows = replica.validation[study.labels[task].is_present[replica.validation]]
        targets = reference.targets[task][rows, 0].numpy()
        scores = []
        epochs = zip(reference.epoch_predictions[task], reference.curves["joint"][task], strict=True)
        for predicted, validation_loss in epochs:
            predicted = np.hstack([1 - predicted, predicted]) if task == "b" else predicted
            scores.append((round(compute_metric(targets, predicted[rows]), 12), validation_loss))
        assert study.get_result(task, replica_index=index).best_epoch == scores.index(min(scores))


def test_each_trains_branches_first():
    """Each branch is trained on its input alone, and stays fixed while the fusion net is trained."""
    body = "task b <- each(x, z) { select = ttest(top = 2) }\ntask w <- b, x\nstage first = b\nstage last = w"
    text = make_spec(SMALL_NETS + body)
    study = train_first_replica(text)
    reversed_z = {column: FRAME[column].to_numpy()[::-1] for column in ("z_0", "z_1", "z_2")}
    changed = train_first_replica(text, FRAME.assign(**reversed_z))
    assert_array_equal(study.get_flat_weights("b/x", "first"), changed.get_flat_weights("b/x", "first"))
    assert not np.array_equal(study.get_flat_weights("b", "first"), changed.get_flat_weights("b", "first"))
    assert [study.get_features(net).shape[1] for net in EACH_NETS] == [2, 2, 0]

    rows = study.replicas[0].validation
    targets = study.labels["b"].values[rows, 0]
    for branch in "b/x", "b/z":
        best_loss = study.get_result(branch, "first").curves[branch]["validation"].min()
        assert metrics.log_loss(targets, study.predict(branch, "first")[rows]) == pytest.approx(best_loss)
    assert all(has_changed(study, net, "first", "last") for net in EACH_NETS)


def test_frozen_each_includes_branches():
    study = train_first_replica(make_spec(SMALL_NETS + "task b <- each(x, z) { frozen = true }\ntask w <- b, x"))
    assert all(has_changed(study, net, "start", "pretrain") for net in EACH_NETS)
    assert not any(has_changed(study, net, "pretrain", "joint") for net in EACH_NETS)


def test_single_branch_skips_fusion():
    with_each = train_first_replica(make_spec(SMALL_NETS + "task a <- each(x)"))
    direct = train_first_replica(make_spec(SMALL_NETS + "task a <- x"))
    assert_array_equal(with_each.predict("a"), direct.predict("a"))


@pytest.fixture
def group_labeled_table():
    """Return a table whose labels depend only on the group, and whose `mark_*` features identify the group."""
    rng = np.random.default_rng(3)
    groups = np.arange(320) % 80
    marks = rng.normal(size=(80, 60))[groups]
    labels = (rng.permutation(80) % 2)[groups]
    frame = make_table(320).join(pd.DataFrame(marks).add_prefix("mark_"))
    return frame.assign(g=groups, part=groups % 3, a=labels, b=labels)


def test_oof_excludes_predicted_group(group_labeled_table, monkeypatch):
    # The validation rows repeat the training rows under other group names, so that the nets keep a late epoch.
    # A run would reject that overlap.
    monkeypatch.setattr("taskgraph.data.group_selection.check_grouping", lambda *args, **kwargs: None)
    training = group_labeled_table[group_labeled_table["part"] > 0].assign(part="train")
    validation = training.assign(part="valid", g=training["g"] + 100)
    test = group_labeled_table[:1].assign(part="test", g=999)
    frame = pd.concat([training, validation, test], ignore_index=True)
    body = "task a <- marks { net = linear }\ntask b <- oof(a) { net = linear }\nstage first = a\nstage last = b"
    text = make_spec(body, 'group = "g", split = holdout("part")', 'input marks = "mark_*"', epochs=8)
    study = Study(text, frame).train()
    rows = study.replicas[0].train
    feed = study.get_out_of_fold_feed("b", "a", "last")[:, 0]
    targets = study.labels["a"].values[rows, 0]
    assert np.mean((study.predict("a")[rows, 0] > 0.5) == targets) > 0.95
    assert np.mean((feed[rows] > 0.5) == targets) < 0.7
    assert np.isfinite(feed[rows]).all()
    assert np.isnan(np.delete(feed, rows)).all()


def test_nested_oof_excludes_group():
    body = "task a <- x\ntask b <- oof(a), z\ntask w <- oof(b), x\nstage s1 = a\nstage s2 = b\nstage s3 = w"
    text = make_spec(SMALL_NETS + body)
    study = train_first_replica(text)
    train_rows = study.replicas[0].train
    train_groups = FRAME["g"].iloc[train_rows]
    row, *group_mates = train_rows[train_groups == train_groups.mode()[0]]
    changed_frame = FRAME.copy()
    changed_frame.loc[group_mates, ["x_0", "z_0"]] *= -3
    feed = study.get_out_of_fold_feed("w", "b", "s3")[:, 0]
    changed_feed = train_first_replica(text, changed_frame).get_out_of_fold_feed("w", "b", "s3")[:, 0]
    assert changed_feed[row] == pytest.approx(feed[row], abs=1e-9)
    assert np.mean(np.abs(changed_feed - feed)[train_rows] > 1e-6) > 0.5
    assert np.mean((feed[train_rows] > 0.5) == study.labels["b"].values[train_rows, 0]) > 0.7


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_mask_distribution(rate):
    """The masks are unbiased, and independent along every axis."""
    masks = sample_dropout_masks(rate, width=20, row_count=64, step_count=100)
    assert_allclose(np.unique(masks), [0, 1 / (1 - rate)], rtol=1e-3)
    for axis in range(3):
        other_axes = tuple(other for other in range(3) if other != axis)
        assert_allclose((masks == 0).mean(other_axes), rate, atol=0.06)
        autocorrelation = np.corrcoef(masks.ravel(), np.roll(masks, 1, axis).ravel())[0, 1]
        assert abs(autocorrelation) < 0.02


def test_dropout_affects_only_training():
    without_dropout = train_first_replica(make_spec("task a <- x { net = mlp(8, dropout = 0) }"))
    study = train_first_replica(make_spec("task a <- x { net = mlp(8, dropout = 0.5) }"))
    assert not np.allclose(without_dropout.get_flat_weights("a"), study.get_flat_weights("a"), atol=1e-3)
    rows = study.folds[0].test
    assert np.mean((study.predict("a")[rows, 0] > 0.5) == study.labels["a"].values[rows, 0]) > 0.8
    assert_allclose(study.predict("a"), ReferenceModel(study, after=None).predict("a"), atol=1e-9)


def test_deep_narrow_net_learns():
    """No seed leaves five layers of five ReLUs dead."""
    text = make_spec("task a <- x, z { net = mlp(5, 5, 5, 5, 5) }", seeds=20, epochs=30, optimizer="adam(0.003)")
    study = Study(text, FRAME, replica_indices=range(20)).train()
    for index in range(20):
        curve = study.get_result("a", replica_index=index).curves["a"]["validation"]
        assert curve.min() < 0.8 * curve[0]
