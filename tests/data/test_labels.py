"""From a column to classes or values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import Study, make_spec, make_table

from taskgraph.diagnostics import SpecError

BLANK = np.nan


@pytest.fixture
def read_label(tmp_path):
    """Return a function that reads repeats of `values` as a label, and returns its classes and first values."""

    def read(values, options=""):
        make_table(12 * len(values)).assign(y=values * 12).to_csv(tmp_path / "table.csv", index=False)
        label = Study(make_spec(f"task y <- x {{ {options} }}", ""), tmp_path).labels["y"]
        return label.classes, label.values[: len(values), 0]

    return read


@pytest.mark.parametrize(
    ("values", "options", "classes", "expected_values"),
    [
        (["yes", "no", ""], "", ("no", "yes"), [1, 0, BLANK]),
        (["1", "0", ""], "", ("0", "1"), [1, 0, BLANK]),
        (
            ["None", "mild", "", "severe"],
            "classes = [None, mild, severe]",
            ("None", "mild", "severe"),
            [0, 1, BLANK, 2],
        ),
        (["None", "some"], "", ("None", "some"), [0, 1]),
        (["s", "S", "t", "T"], "", ("S", "s", "T", "t"), [1, 0, 3, 2]),
        (["s", "s", "S", "t"], "classes = [s, t]", ("s", "t"), [0, 0, 0, 1]),
        (["Yes", "Yes", "yes", "YES", "no"], "", ("no", "Yes"), [1, 1, 1, 1, 0]),
        (["250.1", "250.10"], "", ("250.1", "250.10"), [0, 1]),
        (["250.1", "250.10", "9"], "classes = [250.10, 250.1, 9]", ("250.10", "250.1", "9"), [1, 0, 2]),
        (["1", "2", "NA", "?"], "classes = [1, 2, NA]", ("1", "2", "NA"), [0, 1, 2, BLANK]),
        (["-", "None", ""], 'classes = ["-", None]', ("-", "None"), [0, 1, BLANK]),
        (["True", "False"], "", ("False", "True"), [1, 0]),
        (["7", "-2"], "loss = mse", ("-2", "7"), [1, 0]),
        (["1", "10", "2.5", ""], "", (), [1, 10, 2.5, BLANK]),
        (["1", "10", "2"], "loss = cross_entropy", ("1", "2", "10"), [0, 2, 1]),
        (["1", "10", "2"], "loss = ordinal", ("1", "2", "10"), [0, 2, 1]),
        (["b", "c", "a"], "classes = [c, a, b]", ("c", "a", "b"), [2, 0, 1]),
        (
            ["2.9", "3", "5", "5.1", ""],
            "classes = low < 3 <= mid <= 5 < high",
            ("low", "mid", "high"),
            [0, 1, 1, 2, BLANK],
        ),
        (["0.1", "0.2", "0.3", "0.4"], "classes = low <= 0.1 < _ < 0.3 <= high", ("low", "high"), [0, BLANK, 1, 1]),
    ],
)
def test_classes_and_values(read_label, values, options, classes, expected_values):
    actual_classes, actual_values = read_label(values, options)
    assert actual_classes == classes
    assert_array_equal(actual_values, expected_values)


def test_equal_numbers_share_class(read_label):
    classes, indices = read_label(["1", "0", "1.0", "0.0"])
    assert classes == ("0", "1")
    assert_array_equal(indices, [1, 0, 1, 0])


def test_integer_classes_lack_decimals():
    frame = make_table().assign(y=[1.0, 0.0, BLANK] * 50)
    assert Study(make_spec("task y <- x"), frame).labels["y"].classes == ("0", "1")


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["yes", "yes", ""], "", "only one value"),
        (["", ""], "", "no value"),
        (["1", "2", "3"], "classes = low < 9 <= high", "only one value"),
        (["a", "b", "c"], "classes = [a, b]", "not among the classes"),
        (["a", "b", "c"], "loss = ordinal", "order"),
        (["A"] * 11 + ["a", "B"], "", r'one, write classes = \["A", "B"\]'),
        (["0.5", "0.50", "1"], "loss = ordinal", "one class or two"),
        (["1", "2", "inf"], "", "infinite"),
        (["1", "2", "3"], "balance = weights", "needs classes"),
        (["low", "mid", "high"], "classes = median", '"y"'),
        (["1", "2", "three"], "classes = low < 2 <= high", '"y"'),
    ],
)
def test_invalid_label_raises(read_label, values, options, message):
    with pytest.raises(SpecError, match=message):
        read_label(values, options)


def test_median_uses_training_groups():
    scores = np.array([0.1, 0.3, 0.7, 0.9, 1.1, 50, 60, 70])
    group = np.repeat(np.arange(8), [1, 1, 3, 9, 9, 2, 2, 2])
    frame = make_table(len(group)).assign(g=group, y=scores[group], part=np.where(group < 5, "train", "test"))
    study = Study(make_spec("task y <- x { classes = median }", 'group = "g", split = holdout("part")'), frame)
    assert study.labels["y"].classes == ("low", "high")
    assert_array_equal(study.labels["y"].get_fold_values(study.folds[0].training, group)[:, 0], group > 2)


def test_wildcard_classes_are_sorted():
    frame = make_table().assign(r_0=[1, 3] * 75, r_1=[1, 2, 3] * 50)
    label = Study(make_spec('task r <- x { label = "r_*", loss = ordinal }'), frame).labels["r"]
    assert label.classes == ("1", "2", "3")
    assert_array_equal(label.values, frame[["r_0", "r_1"]] - 1)


def test_declared_class_overrides_missing(tmp_path):
    make_table().assign(y=[-1, 0, 1] * 50, w=[-1, 0, 1] * 50).to_csv(tmp_path / "table.csv", index=False)
    labels = Study(make_spec("task y <- x { classes = [-1, 0, 1] }\ntask w <- x", "missing = -1"), tmp_path).labels
    assert_array_equal(labels["y"].values[:3, 0], [0, 1, 2])
    assert_array_equal(labels["w"].values[:3, 0], [BLANK, 0, 1])


def test_wildcard_classes_keep_case():
    frame = make_table().assign(r_0=["s", "t"] * 75, r_1=["S", "T"] * 75)
    assert Study(make_spec('task r <- x { label = "r_*" }'), frame).labels["r"].classes == ("S", "s", "T", "t")
