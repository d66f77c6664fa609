"""Each seed and fold selects among a variant's candidates on its own validation rows."""

import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import log_loss
from support import Study, make_spec, make_table, mask_values, record_fit_objectives, run_experiment

from taskgraph.diagnostics import SpecError
from taskgraph.experiment.model_selection import FAILED, TIE_TOLERANCE, CandidateSelection, ValidationResult
from taskgraph.metrics import compute_row_losses
from taskgraph.models import packing
from taskgraph.models.predictor import Predictor
from taskgraph.training import trainer

GRAPH_TEMPLATE = "task a <- x {{ net = mlp(3), epsilon = {} }}\ntask b <- x, z, oof(a) {{ net = {} }}"
CANDIDATES = [(epsilon, net) for epsilon in ("1.01", "inf") for net in ("mlp(5)", "mlp(6)")]
# Its candidates are similar enough for different folds to select different ones.
CHOOSE_SPEC = make_spec(GRAPH_TEMPLATE.format("choose(1.01, inf)", "choose(mlp(5), mlp(6))"), members=2, seeds=2)


def get_selections(result):
    return {(model.fold, model.seed): model.candidate for model in result.models}


def get_candidate_losses(result, fold=None):
    return np.array([list(model.candidate_losses.values()) for model in result.models if fold in (None, model.fold)])


def make_validation_result(row_losses):
    return ValidationResult(math.log(np.sum(row_losses)), row_losses / np.sum(row_losses))


@pytest.fixture(scope="module")
def choose_result(tmp_path_factory):
    return run_experiment(CHOOSE_SPEC, make_table(), tmp_path_factory.mktemp("choose"))["base"]


def test_winner_equals_standalone_run(choose_result, tmp_path):
    standalone_results = []
    for index, setting in enumerate(CANDIDATES):
        text = make_spec(GRAPH_TEMPLATE.format(*setting), members=2, seeds=2)
        standalone_results.append(run_experiment(text, make_table(), tmp_path / str(index))["base"])
    selections = get_selections(choose_result)
    assert len(set(selections.values())) > 1
    for (fold, seed), selected in selections.items():
        losses = [
            [model.validation["b"] for model in result.models if (model.fold, model.seed) == (fold, seed)]
            for result in standalone_results
        ]
        means = np.log(losses).mean(1)
        assert means[selected] <= means.min() + TIE_TOLERANCE
        is_in_fold = choose_result.folds == fold
        for name, task in choose_result.tasks.items():
            expected = standalone_results[selected].tasks[name].predicted[seed, is_in_fold]
            np.testing.assert_allclose(task.predicted[seed, is_in_fold], expected, atol=1e-6)


@pytest.mark.parametrize("columns", [["a", "b"], ["x_0", "x_1", "x_2", "z_0"]], ids=["labels", "inputs"])
def test_selection_ignores_test_rows(choose_result, columns, tmp_path):
    frame = make_table()
    is_test = frame.part == 0
    frame.loc[is_test, columns] = frame.loc[is_test, columns].to_numpy()[::-1]
    changed = run_experiment(CHOOSE_SPEC, frame, tmp_path)["base"]
    np.testing.assert_allclose(get_candidate_losses(changed, "0"), get_candidate_losses(choose_result, "0"), rtol=1e-9)
    for seed in 0, 1:
        assert get_selections(changed)["0", seed] == get_selections(choose_result)["0", seed]
    # Fold 1 trains on the changed rows.
    assert not np.allclose(get_candidate_losses(changed, "1"), get_candidate_losses(choose_result, "1"), equal_nan=True)


@pytest.mark.parametrize(("jobs", "pack_floats"), [(2, 1 << 22), (1, 1)], ids=["jobs", "packs"])
def test_selection_ignores_scheduling(choose_result, jobs, pack_floats, tmp_path, monkeypatch):
    monkeypatch.setitem(packing.PACK_FLOATS, "cpu", pack_floats)
    result = run_experiment(CHOOSE_SPEC, make_table(), tmp_path, jobs=jobs)["base"]
    assert get_selections(result) == get_selections(choose_result)
    np.testing.assert_allclose(get_candidate_losses(result), get_candidate_losses(choose_result), rtol=1e-6)


def test_clear_loser_is_eliminated(tmp_path, monkeypatch):
    """A linear net cannot learn XOR, so it trains only one member and never predicts the test rows."""
    frame = make_table(450)
    frame["b"] = np.where(frame.x_0 * frame.x_1 > 0, "yes", "no")
    frame["part"] = np.where(frame.part == 0, "test", "train")
    predicted_rows = []
    original_init = Predictor.__init__

    def record_rows(predictor, architecture, members, preprocessors, rows, template):
        predicted_rows.extend((architecture.nets["b"].learner.hidden, member_rows) for member_rows in rows)
        original_init(predictor, architecture, members, preprocessors, rows, template)

    monkeypatch.setattr(Predictor, "__init__", record_rows)
    text = make_spec("task b <- x { net = choose(linear, mlp(16)) }", 'split = holdout("part")', members=3, epochs=25)
    with record_fit_objectives() as objectives:
        result = run_experiment(text, frame, tmp_path)["base"]
    assert set(get_selections(result).values()) == {1}
    assert len(objectives) == 1 + 3
    assert np.isnan(get_candidate_losses(result)).tolist() == [[False, False], [True, False], [True, False]]
    assert {width for width, _ in predicted_rows} == {0, 16}
    assert {width for width, rows in predicted_rows if (frame.part[rows] == "test").any()} == {16}


def test_candidates_share_packs(tmp_path, monkeypatch):
    pack_sizes = []
    original_train_pack = trainer.train_pack

    def record_size(fits, *args):
        pack_sizes.append(len(fits))
        original_train_pack(fits, *args)

    monkeypatch.setattr(trainer, "train_pack", record_size)
    body = "task a <- x { net = mlp(3), epsilon = choose(1, 1.1, 1.5) }\ntask b <- a, z { net = linear }"
    run_experiment(make_spec(body + "\nvariant one { task a { epsilon = 1.1 } }"), make_table(), tmp_path)
    assert pack_sizes == [3, 9]  # three folds: one pretraining for all, then the three bounds together


def test_diverged_candidate_loses(tmp_path):
    text = make_spec("task v <- x { net = mlp(4) }", optimizer="sgd(choose(1e6, 0.05))", members=2)
    result = run_experiment(text, make_table(), tmp_path)["base"]
    assert set(get_selections(result).values()) == {1}
    assert np.isinf(get_candidate_losses(result)[::2, 0]).all()


def test_all_candidates_diverge(tmp_path):
    text = make_spec("task v <- x { net = mlp(4) }", optimizer="sgd(choose(1e6, 1e7))", members=2)
    with pytest.raises(SpecError, match="diverged"):
        run_experiment(text, make_table(), tmp_path)


def test_selection_respects_labelled(tmp_path):
    text = make_spec("task w <- x { labelled = 0.5, net = choose(linear, mlp(2)) }")
    result = run_experiment(text, make_table(), tmp_path)["base"]
    phases = [model.phases[0] for model in result.models]
    standardized_losses = [phase.curves["w"]["validation"][phase.best_epoch] for phase in phases]
    study = Study(text, make_table())
    scales = [replica.get_targets(study.nets["w"].supervision).scale[0] for replica in study.replicas]
    selection_losses = [list(model.candidate_losses.values())[model.candidate] for model in result.models]
    np.testing.assert_allclose(selection_losses, np.multiply(standardized_losses, np.square(scales)), rtol=1e-5)
    assert not np.allclose(selection_losses, [model.validation["w"] for model in result.models])


def test_choose_among_losses(tmp_path):
    """The losses must agree on whether the label is a class or a value."""
    frame = make_table()
    frame = mask_values(frame.assign(v=frame.v.round().clip(8, 12)), "v", 0.2)
    text = make_spec("task v <- x { net = linear, loss = choose(ordinal, cross_entropy) }")
    result = run_experiment(text, frame, tmp_path / "a")["base"]
    selected = [["ordinal", "cross_entropy"][index] for index in sorted(set(get_selections(result).values()))]
    assert result.tasks["v"].loss == " or ".join(selected)
    with pytest.raises(SpecError, match="read the label of `v` differently"):
        run_experiment(make_spec("task v <- x { loss = choose(mse, ordinal) }"), frame, tmp_path / "b")


def test_row_losses_sum_to_mean():
    rng = np.random.default_rng(0)
    targets = rng.integers(3, size=(40, 2)).astype(float)
    predicted = rng.dirichlet(np.ones(3), (40, 2))
    targets[:10, 0] = np.nan
    targets[:5, 1] = np.nan
    row_losses = compute_row_losses(targets, predicted)
    column_losses = log_loss(targets[10:, 0], predicted[10:, 0]), log_loss(targets[5:, 1], predicted[5:, 1])
    assert np.isnan(row_losses).tolist() == [True] * 5 + [False] * 35
    assert np.nansum(row_losses) == pytest.approx(np.mean(column_losses))


def test_elimination_size_and_power():
    best_losses, other_losses = stats.chi2(1).rvs((2, 1000, 200), random_state=0)

    def compute_elimination_rate(loss_ratio):
        return np.mean(
            [
                make_validation_result(best).is_significantly_better(make_validation_result(other * loss_ratio))
                for best, other in zip(best_losses, other_losses, strict=True)
            ]
        )

    assert compute_elimination_rate(1) < 0.02
    assert compute_elimination_rate(2) > 0.95


def test_eliminated_candidate_resumes():
    """It does so if the candidate that beat it fails in a later member."""
    selection = CandidateSelection(["good", "poor"], ["first", "second"])
    results = {
        ("good", "first"): make_validation_result(np.ones(9)),
        ("good", "second"): FAILED,
        ("poor", "first"): make_validation_result(np.full(9, 2)),
        ("poor", "second"): make_validation_result(np.full(9, 2)),
    }
    rounds = []
    while trials := selection.get_next_trials():
        rounds.append([candidate for candidate, _ in trials])
        selection.results |= {trial: results[trial] for trial in trials}
    assert rounds == [["good", "poor"], ["good"], ["poor"]]
    assert selection.best_candidate == 1
