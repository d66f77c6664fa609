"""Pin the names in the saved format. Add a tag or a key here with its field, and never change or remove one."""

from dataclasses import dataclass
from importlib import import_module
from inspect import getmembers, isclass
from pathlib import Path

import pytest

import taskgraph
from taskgraph.schema import SCHEMAS, from_saved_fields, saved_as, to_saved_dict
from taskgraph.storage.overwriting import Manifest
from taskgraph.storage.run_record import JobRecord, RegisteredCode, RunRecord, VariantRecord

EXPECTED_KEYS = {
    "Adaptive": "hidden dropout trees kind",
    "Blend": "head usual kind",
    "BlockProfile": "blanks ranges unmatched max_unmatched_word_count min_coverage",
    "Custom": "registered arguments hidden",
    "Diagnostic": "title span hint severity code",
    "EncoderReference": "modality model revision settings weights folder",
    "FeatureSet": "inputs selection pooling",
    "FitResult": "weights kept_epoch curves gates own_best failure",
    "Frequency": "count row_count longest_run",
    "GateRecord": "pretrained reference loss steps accepted",
    "Head": "loss classes columns smoothing",
    "Importance": "task kind name word toward value error freedom rows",
    "Member": "weights features labels",
    "ModelRecord": "fold seed member phases gates validation failure predictions candidate "
    "candidate_losses kept thresholds",
    "NumberRange": "minimum maximum lower_bound upper_bound lower_positive_bound outliers",
    "Output": "net columns classes structure",
    "Perceptron": "widths activation dropout batchnorm gains kind",
    "Periodic": "head hidden columns kind",
    "PhaseRecord": "stage kept_epoch curves",
    "PointedRow": "width reach kind",
    "Pointer": "hidden width reach dropout causal tree kind",
    "Pool": "width kinds size centred dropout kind",
    "Pooling": "level kinds",
    "Probe": "head kind",
    "ReadConventions": "encodings separators decimal_marks has_digit_groups is_day_first ignores_key_case "
    "lookalike_levels",
    "Recipe": "rate batch epochs depth_factor",
    "Recurrent": "width layers causal dropout passed words kind",
    "ReplicaId": "fold seed member",
    "Sequences": "kind owners positions causal strict scheme",
    "Spelling": "hidden dropout kind",
    "Structure": "kind level context causal strict scheme",
    "TaskResult": "columns classes loss truth predicted baseline if_known if_hard balanced is_series "
    "weights positive ordered thresholds intervals sequences attached",
    "Trees": "head rate rounds leaves depth leaf_rows column_share row_share l2 random_cuts level_means kind",
    "Tuned": "reference cut width recipe kind",
    "TunedWords": "reference cut width recipe kind frozen",
    "VariantResult": "plan table digest rows ids groups folds by tasks models training_rows baselines importance",
}
EXPECTED_BLOCK_TAGS = {"Numbers", "Categories", "Indicators", "Terms", "Files", "Items"}
EXPECTED_JSON_KEYS = {
    RunRecord: "format finished spec spec_folder overrides precision registered versions variants checksums seconds "
    "workers jobs",
    VariantRecord: "table data_hash models table_folder failure chosen",
    JobRecord: "variants replica_ids threads",
    RegisteredCode: "kind name fingerprint",
    Manifest: "kind run_ids digests",
}


@pytest.fixture(scope="module", autouse=True)
def modules():
    """Import and return the modules that declare saved names."""
    package = Path(taskgraph.__file__).parent
    names = []
    for path in package.rglob("*.py"):
        if any(marker in path.read_text("utf-8") for marker in ("@saved_as", "saved_tag")):
            names.append(".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"))
    return list(map(import_module, names))


def test_dataclass_keys_are_stable():
    actual = sorted((schema.tag, sorted(schema.field_names)) for schema in SCHEMAS.values())
    assert actual == sorted((tag, sorted(keys.split())) for tag, keys in EXPECTED_KEYS.items())


def test_block_tags_are_stable(modules):
    classes = [member for module in modules for _, member in getmembers(module, isclass)]
    tags = {block.saved_tag for block in classes if "saved_tag" in vars(block)}
    assert tags == EXPECTED_BLOCK_TAGS


@pytest.mark.parametrize("model", EXPECTED_JSON_KEYS)
def test_json_keys_are_stable(model):
    assert set(model.model_fields) == set(EXPECTED_JSON_KEYS[model].split())


def test_renamed_field_keeps_key(monkeypatch):
    monkeypatch.setattr("taskgraph.schema.SCHEMAS", {})

    @saved_as("Sample", rows="row_count")
    @dataclass
    class Sample:
        row_count: int

    assert to_saved_dict(Sample(3)) == {"rows": 3}
    assert from_saved_fields(Sample, rows=3) == Sample(3)
    with pytest.raises(TypeError, match="row_count"):
        saved_as("Sample", rows="rows")(Sample)
