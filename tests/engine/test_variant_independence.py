"""A variant's labels do not change the replicas of the base."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import Study, make_spec, make_table, mask_values

from taskgraph.diagnostics import Source
from taskgraph.features.prepare import prepare_variants
from taskgraph.graph.spec import build_spec

BASE = "task a <- x\ntask v <- x, a\n"
DATA = "split = folds(2), group = none"


@pytest.mark.parametrize(
    "variant", ["task v { labelled = 0.02 }", "task a { labelled = 0.02 }", "task w <- x\ntask v <- x, w"]
)
def test_variant_leaves_base_unchanged(variant):
    frame = mask_values(make_table(), "w", 0.9)
    alone = Study(make_spec(BASE, DATA, members=5), frame)
    beside_variant = Study(make_spec(f"{BASE}variant other {{ {variant} }}", DATA, members=5), frame)
    for expected, actual in zip(alone.replicas, beside_variant.replicas, strict=True):
        assert_array_equal(actual.validation, expected.validation)
        assert_array_equal(actual.value_labels, expected.value_labels)
        assert_array_equal(actual.inner_replicas[0].held_out, expected.inner_replicas[0].held_out)


def test_scarce_variant_reaches_validation():
    text = make_spec(BASE + "variant few { task a { labelled = 0.02 } }", DATA, members=5)
    study = Study(text, make_table(), "few")
    for index, replica in enumerate(study.replicas):
        weights = study.get_label_weights("a", index)
        assert np.count_nonzero(weights[replica.train]) == 1
        assert np.count_nonzero(weights[replica.validation]) == 1


def test_abundant_variant_shares_dataset(tmp_path):
    text = make_spec(BASE + "variant half { task a { labelled = 0.5 } }", DATA)
    spec = build_spec(Source("test.tg", text), tmp_path)
    (base, half), _ = prepare_variants(spec, list(spec.plans.values()), make_table(600))
    assert half.dataset is base.dataset
