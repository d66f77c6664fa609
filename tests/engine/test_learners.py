"""A new kind of net needs only the `Learner` interface. The example is least squares, which has no gradient."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from support import Study, make_spec, make_table

import taskgraph
from taskgraph.diagnostics import SpecError
from taskgraph.graph.options.node_options import GradientFreeNet, TaskOptions
from taskgraph.models import compiler
from taskgraph.models.layers import apply_input_layer
from taskgraph.models.learners.base_learner import Learner
from taskgraph.models.learners.learner_registry import LEARNER_CLASSES, add_learner
from taskgraph.models.learners.perceptron import PerceptronLearner
from taskgraph.models.weight_specs import WeightSpec
from taskgraph.schema import SCHEMAS, saved_as
from taskgraph.training.pack import Pack

FRAME = make_table()


class LeastSquares(GradientFreeNet):
    kind = "least_squares"
    rcond: float = 0


@dataclass(frozen=True)
class LeastSquaresLearner(Learner):
    rcond: float = 0
    hidden = 0
    differentiable = False
    option_types = (LeastSquares,)

    @classmethod
    def from_options(cls, options, context):
        return cls(options.rcond)

    def declare_weights(self, input_widths, output_count):
        widths = {"out_dense": input_widths.dense, "out_feeds": input_widths.feeds, "out_bias": 1}
        return {name: WeightSpec((output_count, width), is_trainable=False) for name, width in widths.items() if width}

    def fit(self, initial_weights, data):
        x = np.column_stack([data.features.dense, data.feed_values, np.ones(len(data.feed_values))])
        labels = data.guide_targets[0][0].values
        solution = np.linalg.lstsq(x[data.train], labels[data.train], self.rcond or None)[0].T
        parts = np.hsplit(solution, [data.features.dense.shape[1], x.shape[1] - 1])
        names = "out_dense", "out_feeds", "out_bias"
        return {name: part for name, part in zip(names, parts, strict=True) if part.size}

    def predict(self, weights, inputs, step, get_keys):
        return None, apply_input_layer(weights, "out", inputs)


@dataclass(frozen=True)
class UnstackablePerceptron(PerceptronLearner):
    stackable = False


@pytest.fixture
def least_squares_option(monkeypatch):
    """Apply the learner's two decorators, and list `LeastSquares` among the values of `net`."""
    add_learner(saved_as("LeastSquares", rcond="rcond")(LeastSquaresLearner))
    functions = (getattr(annotation, "func", None) for annotation in TaskOptions.model_fields["net"].metadata)
    (validator,) = (function for function in functions if hasattr(function, "choices"))
    monkeypatch.setitem(vars(validator), "choices", (*validator.choices, LeastSquares))
    yield
    LEARNER_CLASSES.remove(LeastSquaresLearner)
    del SCHEMAS[LeastSquaresLearner]


@pytest.fixture
def patch_learners(monkeypatch):
    """Return a function that makes the compiler use the given learners, by node name."""

    def patch(**learners):
        make_learner = compiler.make_learner
        monkeypatch.setattr(
            compiler, "make_learner", lambda node, *args: learners.get(node.name) or make_learner(node, *args)
        )

    return patch


def predict_with_sklearn(x, labels, rows, training_x=None):
    standardized = (labels - labels[rows].mean()) / labels[rows].std()
    training_x = x if training_x is None else training_x
    return LinearRegression().fit(training_x[rows], standardized[rows]).predict(x)


def test_added_learner_runs_and_reloads(least_squares_option, tmp_path):
    frame = FRAME.assign(y=3 + 2 * FRAME.x_0 - FRAME.x_1)
    spec = 'data { split = holdout(0.3) }\ninput x = "x_*"\ntask y <- x { net = least_squares(rcond = 1e-9) }'
    run = taskgraph.loads(spec).run(frame, out=tmp_path / "run", jobs=1, quiet=True)
    assert_allclose(taskgraph.open_run(run.folder).predict(frame).y, frame.y, atol=1e-3)


def test_added_learner_is_checked(least_squares_option):
    with pytest.raises(SpecError, match="no hidden layer"):
        Study(make_spec("task v <- x { net = least_squares }\ntask w <- hidden(v)"), FRAME)


def test_fitted_learner_stays_frozen(patch_learners):
    patch_learners(v=LeastSquaresLearner())
    study = Study(make_spec("task v <- x\ntask w <- v, x { net = mlp(8) }"), FRAME).train()
    for index, replica in enumerate(study.replicas):
        expected = predict_with_sklearn(FRAME.filter(like="x_").to_numpy(), FRAME["v"].to_numpy(), replica.train)
        assert_allclose(study.predict("v", replica_index=index)[:, 0], expected, atol=1e-5)
        assert np.corrcoef(study.predict("w", replica_index=index)[:, 0], FRAME["w"])[0, 1] > 0.8


def test_learner_supports_oof_feeds(patch_learners):
    patch_learners(v=LeastSquaresLearner(), w=LeastSquaresLearner())
    study = Study(make_spec("task v <- x\ntask w <- oof(v), z"), FRAME, replica_indices=[0]).train()
    train = study.replicas[0].train
    z = FRAME.filter(like="z_").to_numpy()
    in_sample = study.predict("v")
    out_of_fold = study.get_out_of_fold_feed("w", "v", "joint")
    assert np.abs(in_sample - out_of_fold)[train].min() > 0
    expected = predict_with_sklearn(
        np.hstack([z, in_sample]), FRAME["w"].to_numpy(), train, np.hstack([z, out_of_fold])
    )
    assert_allclose(study.predict("w")[:, 0], expected, atol=1e-5)


def test_untrained_source_is_rejected(patch_learners):
    patch_learners(v=LeastSquaresLearner())
    with pytest.raises(SpecError, match="`h` must be trained before"):
        Study(make_spec("layer h <- x\ntask v <- h"), FRAME)


def test_unstackable_learner_trains_separately(patch_learners, monkeypatch):
    text = make_spec("layer h <- x { net = mlp(8) }\ntask a <- h { epsilon = 1.02, net = linear }\ntask v <- h, a")
    expected = Study(text, FRAME).train().predict("v", replica_index=2)
    pack_sizes = set()
    original_init = Pack.__init__

    def record_size(pack, fits, *args):
        pack_sizes.add(len(fits))
        original_init(pack, fits, *args)

    monkeypatch.setattr(Pack, "__init__", record_size)
    patch_learners(h=UnstackablePerceptron((8,)))
    assert_allclose(Study(text, FRAME).train().predict("v", replica_index=2), expected, atol=1e-8)
    assert pack_sizes == {1}
