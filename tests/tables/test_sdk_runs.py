"""Training from the CMU Multimodal SDK's files, with no conversion."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd

QUICK_RUN_ARGUMENTS = "--set", "train.epochs=2", "--jobs", "1"


def test_real_audio_and_labels(cli, real_data, tmp_path):
    (tmp_path / "s.tg").write_text(f"""
        data "{real_data.as_posix()}/raw/pom_labels.csd" {{ id = "id", split = folds(3) }}
        join "{real_data.as_posix()}/raw/pom_audio.csd" {{ on = "id", pool = [mean, std, max], prefix = "a_" }}
        input audio = "a_*"
        task passionate <- audio {{ epsilon = 1 }}
        task persuasive <- audio, passionate
        train {{ members = 1 }}
    """)
    status, _, errors = cli("run", tmp_path / "s.tg", "--out", tmp_path / "run", *QUICK_RUN_ARGUMENTS)
    assert status == 0, errors
    predictions = pd.read_csv(tmp_path / "run/predictions.csv")
    assert predictions["id"].nunique() == 203
    assert np.isfinite(predictions["persuasive"]).all()


def test_shipped_spec_on_simulated_files(cli, write_csd, tmp_path):
    rng = np.random.default_rng(0)
    ids = [f"{number:04}" for number in range(60)]
    labels = np.full((60, 1, 18), 4.0)
    labels[..., [2, 5, 17]] = rng.choice([2, 4, 6], (60, 1, 3))
    write_csd("POM_Labels.csd", dict(zip(ids, labels, strict=True)))
    write_csd("POM_COVAREP.csd", {key: rng.normal(size=(9, 4)) for key in ids})
    write_csd("POM_Facet_42.csd", {key: rng.normal(size=(5, 3)) for key in ids[5:]}, ["joy", "anger", "fear"])
    write_csd("POM_TimestampedWords.csd", {key: rng.choice([b"sp", b"good", b"dull"], (8, 1)) for key in ids})
    spec = shutil.copy(Path(__file__).parents[2] / "specs/pom_sdk.tg", tmp_path)
    status, _, errors = cli("run", spec, "--variant", "base", "--out", tmp_path / "run", *QUICK_RUN_ARGUMENTS)
    assert status == 0, errors
    assert "5 of 60 keys had no match in POM_Facet_42.csd" in errors
    assert sorted(set(pd.read_csv(tmp_path / "run/predictions.csv", dtype=str)["id"])) == ids
