import pickle

import numpy as np
import pytest
from runs.sample import make_table
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import estimator_checks_generator

import taskgraph
from taskgraph.data.replica import Replica
from taskgraph.report.report import Report

SPEC = """input x = "x*"
task size <- x { net = linear }
task y <- x, size { net = linear }
train { members = 1, epochs = 8, batch = 16, optimizer = adam(0.05) }
"""
FEATURES = ["x_1", "x_2", "x_3"]


def test_grid_search_routes_groups(table, monkeypatch):
    recorded_groups = []
    original_init = Replica.__init__
    monkeypatch.setattr(
        Replica,
        "__init__",
        lambda replica, data, replica_id: (
            recorded_groups.append(data.groups) or original_init(replica, data, replica_id)
        ),
    )
    with config_context(enable_metadata_routing=True):
        estimator = taskgraph.TaskGraphClassifier(SPEC, jobs=1).set_fit_request(groups=True)
        grid = {"train__optimizer": ["adam(0.05)", "sgd(0.000001)"]}
        search = GridSearchCV(estimator, grid, cv=GroupKFold(2), scoring="neg_log_loss", error_score="raise")
        search.fit(table[[*FEATURES, "size"]], table.liked, groups=table.speaker)
    assert search.best_params_ == {"train__optimizer": "adam(0.05)"}
    assert estimator.settings is None
    assert len(set(recorded_groups[-1])) == table.speaker.nunique()
    test_table = make_table(100, seed=1)
    assert (search.predict(test_table[FEATURES]) == test_table.liked).mean() > 0.8


@pytest.mark.parametrize("names", [[10, 9, -1], [2.0, 0.0, 1.0], ["b", "a, c", "A2"], [True, False, False]])
def test_pipeline_preserves_class_labels(table, names):
    y = np.array(names)[np.digitize(table.x_3, [-0.5, 0.5])]
    pipeline = clone(make_pipeline(SimpleImputer(), taskgraph.TaskGraphClassifier(SPEC, jobs=1)))
    pipeline.fit(table[FEATURES].to_numpy(), y, taskgraphclassifier__labels=table[["size"]])
    pipeline = pickle.loads(pickle.dumps(pipeline))
    assert pipeline.classes_.tolist() == sorted(set(y.tolist()))
    assert pipeline.score(table[FEATURES].to_numpy(), y) > 0.8


def test_regressor_fits_linear_target(table):
    regressor = taskgraph.TaskGraphRegressor(taskgraph.loads(SPEC), jobs=1)
    with pytest.raises(NotFittedError):
        regressor.predict(table)
    regressor = clone(regressor).fit(table[[*FEATURES, "size"]], 7 + 3 * table.x_3)
    assert regressor.score(table[FEATURES], 7 + 3 * table.x_3) > 0.9
    assert list(regressor.predict_tasks(table)) == ["size", "y"]


@pytest.mark.filterwarnings("ignore::taskgraph.SpecWarning")
def test_sklearn_estimator_checks(monkeypatch):
    """The two share most of their code, so the regressor has only the checks that are its own, and one of weights."""
    monkeypatch.setattr(Report, "write", lambda *_: None)
    spec = 'input x = "*"\ntask y <- x { net = linear }\ntrain { members = 1, epochs = 6, optimizer = adam(0.2) }'
    completed_checks = {"check_array_api_input"}  # which scikit-learn skips
    for estimator in taskgraph.TaskGraphClassifier(spec, jobs=1), taskgraph.TaskGraphRegressor(spec, jobs=1):
        for instance, check in estimator_checks_generator(estimator):
            if check.func.__name__ not in completed_checks or "equivalence_on_dense" in check.func.__name__:
                completed_checks.add(check.func.__name__)
                check(instance)
    assert {"check_sample_weights_list", "check_regressors_train", "check_classifiers_train"} <= completed_checks


@pytest.mark.parametrize("measured", [True, False])
def test_sample_weight_scales_rows(measured):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1)) if measured else rng.choice([-1, 1], (400, 1))
    is_positive = rng.random(400) < 0.5
    regressor = taskgraph.TaskGraphRegressor(
        SPEC.replace("task size <- x { net = linear }", "").replace(", size", ""), jobs=1
    )
    regressor.fit(x, np.where(is_positive, 1, -1) * x[:, 0], sample_weight=np.where(is_positive, 4.5, 0.5))
    assert np.diff(regressor.predict([[0], [1]])) == pytest.approx(0.8, abs=0.15)
