"""`labelled`, `balance` and `select`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import f_classif, f_regression
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from support import Study, make_spec, make_table, mask_values

FRAME = make_table(600).assign(g=np.arange(600) // 3, rare=np.arange(600) % 25 < 2)
DATA = 'group = "g", split = holdout(0.5)'


def get_labelled_groups(study, task, replica_index=0):
    return set(FRAME["g"][study.get_label_weights(task, replica_index) > 0])


def test_labelled_keeps_whole_groups():
    body = "task a, c <- x { labelled = 0.25 }\ntask b <- a, c"
    study = Study(make_spec(body, DATA), FRAME)
    groups = get_labelled_groups(study, "a")
    assert len(groups) == pytest.approx(25, abs=1)
    assert groups == get_labelled_groups(study, "c") < get_labelled_groups(study, "b")
    assert np.count_nonzero(study.get_label_weights("a")) == 3 * len(groups)
    assert not study.get_label_weights("b")[study.folds[0].test].any()


@pytest.mark.parametrize("fraction", [0.1, 0.25])
def test_members_share_labelled_groups(fraction):
    study = Study(make_spec(f"task a <- x {{ labelled = {fraction} }}", DATA, members=5, seeds=4), FRAME)
    for seed in range(4):
        visible_groups = set().union(*(get_labelled_groups(study, "a", 5 * seed + member) for member in range(5)))
        assert len(visible_groups) == pytest.approx(100 * fraction, abs=1)


def test_epoch_covers_labelled_rows():
    frame = mask_values(mask_values(FRAME, "a", 0.5), "b", 0.5, seed=1)
    study = Study(make_spec("task a <- x\ntask b <- a", DATA), frame)
    train = study.replicas[0].train
    first, second, *_ = map(np.concatenate, study.sample_batches("b"))
    assert sorted(first) == sorted(second) == sorted(train[frame[["a", "b"]].iloc[train].notna().any(axis=1)])
    assert first.tolist() != second.tolist()


def test_class_weights_match_sklearn():
    study = Study(make_spec("task rare <- x { balance = weights }", DATA), FRAME)
    train = study.replicas[0].train
    assert_allclose(
        study.get_label_weights("rare")[train], compute_sample_weight("balanced", FRAME["rare"][train]), 1e-6
    )


@pytest.mark.parametrize(("balance", "size"), [("oversample", max), ("undersample", min)])
def test_resampling_balances_epochs(balance, size):
    study = Study(make_spec(f"task rare <- x {{ balance = {balance} }}", DATA), FRAME)
    train = study.replicas[0].train
    epochs = list(map(np.concatenate, study.sample_batches("rare")))
    for rows in epochs:
        assert set(rows) <= set(train)
        assert np.bincount(FRAME["rare"][rows]) == pytest.approx([size(np.bincount(FRAME["rare"][train]))] * 2, abs=3)
    assert sorted(epochs[0]) != sorted(epochs[1])


@pytest.mark.parametrize("rule", ["0.05", "0.5", "top = 7"])
@pytest.mark.parametrize(("task", "test"), [("a", f_classif), ("c", f_classif), ("v", f_regression)])
@pytest.mark.parametrize("fraction", [1, 0.5])
def test_select_matches_sklearn(task, test, rule, fraction):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(600, 60))).add_prefix("n_")
    frame = mask_values(FRAME.join(noise), task, 0.2)
    inputs = 'input x = "x_*", "n_1*"\ninput z = "n_*"'
    study = Study(
        make_spec(f"task {task} <- x, z {{ select = ttest({rule}), labelled = {fraction} }}", DATA, inputs), frame
    )
    train = study.replicas[0].train
    labelled_rows = train[study.get_label_weights(task)[train] > 0]
    expected = []
    for pattern in "^x_|^n_1", "^n_":
        values = frame.filter(regex=pattern).to_numpy()
        statistic, p_value = test(values[labelled_rows], frame[task][labelled_rows])
        is_selected = (
            statistic >= np.sort(statistic)[-7]
            if "top" in rule
            else (p_value < float(rule)) | (p_value == p_value.min())
        )
        expected.append(StandardScaler().fit(values[train]).transform(values)[:, is_selected])
    assert_allclose(study.get_features(task), np.hstack(expected), atol=1e-5)


def test_select_sparse_terms():
    rng = np.random.default_rng(2)
    texts = np.array([" ".join([label, *(f"w{n}" for n in rng.integers(300, size=9))]) for label in FRAME["a"]])
    study = Study(make_spec("task a <- x { select = ttest(0.3) }", DATA, 'input x = tfidf("t")'), FRAME.assign(t=texts))
    train = study.replicas[0].train
    terms = TfidfVectorizer().fit(texts[train]).transform(texts)
    assert_allclose(
        study.get_features("a"), terms[:, f_classif(terms[train], FRAME["a"][train])[1] < 0.3].toarray(), 1e-5
    )
    assert study.is_sparse("a")
