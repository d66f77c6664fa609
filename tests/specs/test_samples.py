"""The simulated tables of the shipped specs."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

SAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "specs" / "samples"
SAMPLE_FILES = "pom_simulated.csv.gz", "cxd_simulated.csv.gz"


@pytest.fixture(scope="module")
def pom():
    return pd.read_csv(SAMPLES_DIRECTORY / SAMPLE_FILES[0])


@pytest.fixture(scope="module")
def cxd():
    return pd.read_csv(SAMPLES_DIRECTORY / SAMPLE_FILES[1])


def compute_icc(values, speaker):
    """Return the intraclass correlation from a one-way ANOVA. It is about 0 if speakers do not differ."""
    row_count = len(values)
    speaker_count = speaker.nunique()
    means = values.groupby(speaker).transform("mean")
    between = ((means - values.mean()) ** 2).sum() / (speaker_count - 1)
    within = ((values - means) ** 2).sum() / (row_count - speaker_count)
    return (between - within) / (between + (row_count / speaker_count - 1) * within)


def compute_held_out_correlation(features, target, speaker):
    """Return the correlation of `target` with a ridge regression's predictions for held-out speakers."""
    x = ((features - features.mean()) / features.std()).to_numpy()
    y = (target - target.mean()).to_numpy()
    folds = speaker.factorize()[0] % 5
    predictions = np.zeros(len(y))
    for fold in range(5):
        is_test = folds == fold
        x_train = x[~is_test]
        coefficients = np.linalg.solve(x_train.T @ x_train + 300 * np.eye(x.shape[1]), x_train.T @ y[~is_test])
        predictions[is_test] = x[is_test] @ coefficients
    return np.corrcoef(predictions, y)[0, 1]


def test_script_reproduces_shipped_tables(tmp_path):
    subprocess.run([sys.executable, SAMPLES_DIRECTORY / "simulate.py", tmp_path], check=True)
    for name in SAMPLE_FILES:
        generated = (tmp_path / name).read_bytes()
        shipped = (SAMPLES_DIRECTORY / name).read_bytes()
        assert gzip.decompress(generated) == gzip.decompress(shipped)  # builds of zlib may compress differently
        assert generated[:10] == shipped[:10], "the header holds a timestamp"
        assert len(shipped) < 1_000_000


def test_pom_has_real_columns(pom, real_data):
    assert list(pom.columns) == list(pd.read_csv(real_data / "pom.csv.gz", nrows=0).columns)


def test_pom_matches_paper_correlations(pom):
    assert pom.passionate.corr(pom.persuasive) == pytest.approx(0.55, abs=0.02)
    assert pom.credible.corr(pom.persuasive) == pytest.approx(0.73, abs=0.02)


def test_pom_lacks_whole_modalities(pom):
    assert set(pom.filter(like="visual_").isna().mean(axis=1)) == {0, 1}
    assert 0.2 < pom.text.isna().mean() < 0.4
    assert pom.filter(like="audio_").notna().all(axis=None)


def test_speakers_differ(pom, cxd):
    assert 0.25 < compute_icc(pom.persuasive, pom.speaker) < 0.7
    assert 0.25 < compute_icc(pom.filter(regex="audio_.*_mean"), pom.speaker).mean() < 0.7
    assert 0.2 < compute_icc(cxd.filter(like="lld_"), cxd.speaker).mean() < 0.7
    assert pom.groupby("speaker").fold.nunique().max() == 1


def test_cxd_traits_are_per_speaker(cxd):
    assert cxd.groupby("speaker")[["gender", "l1", *"OCEAN"]].nunique().max(axis=None) == 1
    assert cxd.A.corr(cxd.gender == "F") > 0.2
    assert cxd.O.corr(cxd.l1 == "SAE") > 0.2
    assert set(cxd.unit) == {"turn", "ipu"}


def test_goals_are_partly_learnable(pom, cxd):
    assert 0.5 < compute_held_out_correlation(pom.filter(like="audio_"), pom.persuasive, pom.speaker) < 0.85
    assert (
        0.3 < compute_held_out_correlation(cxd.filter(regex="^(lld|liwc|dal|we)_"), cxd.lie == "lie", cxd.speaker) < 0.7
    )
