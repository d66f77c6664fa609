"""The errors and notes that `check` and `run` give once they read the table."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from taskgraph.api.specs import load_spec
from taskgraph.features.prepare import prepare_variants

ROW_INDICES = np.arange(120)


@pytest.fixture
def write_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_files(body="task y <- x", data_options="", **columns):
        table = {
            "x": np.sin(ROW_INDICES),
            "y": np.where(ROW_INDICES % 2, "yes", "no"),
            "v": np.cos(ROW_INDICES),
        } | columns
        pd.DataFrame(table).to_csv("t.csv", index=False)
        (tmp_path / "s.tg").write_text(f'data "t.csv" {{ {data_options} }}\ninput x = "x*"\n{body}\n')
        return "s.tg"

    return write_files


def test_check_describes_labels(cli, write_spec):
    status, stdout, stderr = cli(
        "check", write_spec("task v <- x\ntask y <- v", 'group = "speaker"', speaker=ROW_INDICES // 4)
    )
    assert status == 0
    assert stderr == ""
    assert stdout.splitlines()[-3:] == [
        "t.csv, as base reads it: 120 rows in 30 groups",
        "  v  120 labelled; values",
        "  y  120 labelled; classes no, yes; positive is yes",
    ]


def test_misspelled_column_needs_table(cli, write_spec, tmp_path):
    spec = write_spec("task emotoin <- x", emotion=ROW_INDICES % 3)
    status, _, stderr = cli("check", spec)
    assert status == 2
    assert "did you mean `emotion`?" in stderr
    assert cli("check", spec, "--spec-only")[::2] == (0, "")
    assert cli("check", spec, "--data", "absent.csv")[0] == 2
    (tmp_path / "t.csv").rename("part_1.csv")
    assert cli("check", spec)[::2] == (0, "note: there is no file t.csv, so the spec was checked without it\n")
    (tmp_path / spec).write_text((tmp_path / spec).read_text().replace("t.csv", "part_*.csv"))
    assert cli("check", spec)[0] == 2


def test_label_without_validation_rows(cli, write_spec):
    spec = write_spec(
        "task v <- x\ntask y <- v", 'group = "g"', g=ROW_INDICES // 4, v=np.where(ROW_INDICES < 8, ROW_INDICES, np.nan)
    )
    status, _, stderr = cli("check", spec)
    assert status == 2
    assert 'rows with the label "v"' in stderr


@pytest.mark.parametrize(
    ("columns", "data_options", "is_detected"),
    [
        ({"SpeakerID": ROW_INDICES // 4}, "", True),
        ({"thread_id": ROW_INDICES // 4}, "", True),
        ({"speaker": ROW_INDICES // 4, "row": ROW_INDICES}, 'group = "row"', False),
        ({"speaker": ROW_INDICES // 4}, "split = none", True),
        ({"speaker": ROW_INDICES // 4, "f": ROW_INDICES // 40}, 'split = folds("f")', True),
        ({"speaker": ROW_INDICES}, "", False),
        ({"speaker_age": ROW_INDICES // 4, "colour_id": ROW_INDICES % 4, "user": ROW_INDICES % 2}, "", False),
    ],
)
def test_undeclared_group_is_detected(cli, write_spec, columns, data_options, is_detected):
    status, stdout, stderr = cli("check", write_spec(data_options=data_options, **columns))
    assert status == 0
    assert stderr == ""
    assert (f'one value of "{next(iter(columns))}"' in stdout) == is_detected


@pytest.mark.parametrize(
    ("rare_count", "data_options", "expected_message"),
    [(4, "", '"odd" (4 rows)'), (5, "", None), (4, "split = folds(3)", None), (8, 'group = "g"', '"odd" (2 groups)')],
)
def test_rare_class_warning(cli, write_spec, rare_count, data_options, expected_message):
    spec = write_spec(
        data_options=data_options,
        g=ROW_INDICES // 4,
        y=np.where(rare_count > ROW_INDICES, "odd", np.where(ROW_INDICES % 2, "a", "b")),
    )
    status, _, stderr = cli("check", spec)
    assert status == 0
    if expected_message:
        assert expected_message in stderr
    else:
        assert not stderr


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("task v <- x\ntrain { best = accuracy }", "`accuracy` cannot judge `v`"),
        ("task y <- x\nstage only = y { best = mae }", "`mae` cannot judge `y`"),
        ("task v <- x { epsilon = 1 }\ntask y <- v\ntrain { best = f1 }", "in the stage `pretrain`"),
        ("task v, y <- x\ntrain { best = f1, goal = y }", "`f1` cannot judge `v`"),
        ("task v <- x\ntask y <- v\ntrain { best = f1 }", None),
        ("task v <- x { classes = median }\ntrain { best = f1 }", None),
    ],
)
def test_best_metric_matches_task(cli, write_spec, body, expected_message):
    status, _, stderr = cli("check", write_spec(body))
    if expected_message:
        assert status == 2
        assert expected_message in stderr
    else:
        assert status == 0
        assert stderr == ""


def test_run_reports_detected_group(cli, write_spec):
    spec = write_spec("task y <- x { net = linear }\ntrain { members = 1, epochs = 1 }", speaker=ROW_INDICES // 4)
    status, _, stderr = cli("run", spec, "--jobs", 1)
    assert status == 0
    assert 'one value of "speaker"' in stderr


def test_digest_covers_lexicon_files(write_spec, tmp_path):
    """The digest covers the lexicon files of all variants, whichever variants are run."""
    body = 'task y <- x\nvariant words { input x = lexicon("t", "d.dic") }'
    spec = load_spec(write_spec(body, t=np.where(ROW_INDICES % 3, "good day", "bad day")))

    def compute_digests(word):
        (tmp_path / "d.dic").write_text(f"%\n1\tposemo\n%\n{word}\t1\n")
        selections = [], ["base"], ["words"]
        return {data.dataset.digest for names in selections for data in prepare_variants(spec, spec.select(names))[0]}

    good_digests = compute_digests("good")
    bad_digests = compute_digests("bad")
    assert len(good_digests) == len(bad_digests) == 1
    assert good_digests != bad_digests


@pytest.mark.parametrize(("flags", "heavy_modules"), [((), {"pandas"}), (("--spec-only",), set())])
def test_check_never_imports_torch(write_spec, flags, heavy_modules):
    spec = write_spec('input e = embed("t", model = "no/model")\ntask y <- x, e', t="some words")
    arguments = [sys.executable, "-X", "importtime", "-m", "taskgraph", "check", spec, *flags]
    lines = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr.splitlines()
    assert {line.rpartition("|")[2].strip() for line in lines} & {"torch", "pandas"} == heavy_modules
