"""`taskgraph new` writes a spec that passes `check`, from a table or a template."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from taskgraph.api.specs import format_file, load_spec
from taskgraph.features.prepare import prepare_variants
from taskgraph.graph.encoder_inputs import find_encodable_inputs, find_pretrained_nodes
from taskgraph.graph.options.data_options import NO_GROUP

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clips():
    """Return a simulated table with one column of every kind."""
    rng = np.random.default_rng(0)
    rows = np.arange(300)
    voice = rng.normal(size=(300, 4))
    arousal = np.digitize(voice[:, 0] + rng.normal(size=300) / 2, [-0.5, 0.5])
    score = arousal + rng.normal(size=300) / 2
    return (
        pd.DataFrame(voice)
        .add_prefix("f_")
        .assign(
            clip=[f"c{row}" for row in rows],
            speaker=rows // 10,
            site=rng.choice(["north", "south"], 300),
            day="2020-01-02",
            transcript=[" ".join(rng.choice(["we", "like", "this", "very", "much"], 9)) for _ in rows],
            arousal=arousal,
            score=score,
            mood=np.where(score > 1, "up", "down"),
            is_up=(score > 1).astype(int),
        )
    )


def get_input_columns(path):
    spec = load_spec(path)
    (data,), _ = prepare_variants(spec, [spec.base])
    return {column for blocks in data.blocks.values() for block in blocks for column in block.columns}


def test_column_roles_are_inferred(cli, clips):
    clips.to_csv("clips.csv", index=False)
    status, stdout, stderr = cli("new", "clips.csv", "--goal", "Mood", "-o", "specs/first.tg")
    plan = load_spec("specs/first.tg").base
    assert status == 0
    assert not format_file("specs/first.tg", write=False)
    assert (plan.data.options.id, plan.data.options.group, plan.goals) == ("clip", "speaker", ("mood",))
    assert get_input_columns("specs/first.tg") == {"f_0", "f_1", "f_2", "f_3", "site", "transcript", "arousal"}
    assert 'input f = "f_*"' in stdout
    assert 'text("transcript")' in stdout
    assert 'about the goal: "arousal"' in stdout
    assert '"score"' in stderr
    assert '"is_up"' in stderr


def test_via_writes_runnable_hierarchy(cli, clips):
    clips.to_csv("clips.csv", index=False)
    assert cli("new", "clips.csv", "--goal", "mood", "--via", "arousal")[0] == 0
    spec = load_spec("clips.tg")
    assert spec.base.graph.has_edge("arousal", "mood")
    assert list(spec.plans["flat"].tasks) == ["mood"]
    assert "arousal" not in get_input_columns("clips.tg")
    assert cli("run", "clips.tg", "--set", "train.epochs=1", "--set", "train.members=1", "--jobs", 1)[0] == 0


def test_wildcard_excludes_leaks(cli, clips):
    clips.rename(columns={"is_up": "f_9"}).to_csv("clips.csv", index=False)
    cli("new", "clips.csv", "--goal", "mood")
    assert {name for name in get_input_columns("clips.tg") if name.startswith("f_")} == {"f_0", "f_1", "f_2", "f_3"}


def test_group_trait_is_kept(cli, clips):
    rng = np.random.default_rng(1)
    clips.assign(age=rng.random(30).repeat(10), calm=rng.integers(2, size=30).repeat(10)).to_csv("t.csv")
    cli("new", "t.csv", "--goal", "calm")
    assert "age" in get_input_columns("t.tg")


@pytest.mark.parametrize("goal", ["fold", "1st rating (%)", 'the "goal"\nreally', "настроение", "numbers"])
def test_unusual_headers_pass_check(cli, clips, goal):
    clips.rename(columns={"mood": goal, "site": 'a "b" # c', "day": "x\ny"}).to_csv("my table.csv", index=False)
    assert cli("new", "my table.csv", "--goal", goal)[0] == 0
    assert cli("check", "my table.tg")[::2] == (0, "")


@pytest.mark.parametrize("goal", ["wave", "growth"])
def test_smooth_signals_are_kept(cli, goal):
    time = np.arange(600)
    signals = {f"s{period}": np.sin(time / period) for period in (9, 23, 60)}
    label = np.sin(time / 37) if goal == "wave" else np.exp(time / 300)
    frame = pd.DataFrame({"time": time / 10, **signals, "goal": label, "doubled": 2 * label})
    frame.to_csv("t.csv", index=False)
    assert cli("new", "t.csv", "--goal", "goal")[0] == 0
    assert get_input_columns("t.tg") - {"time"} == set(signals)
    assert ('split = forward("time", 3)' in Path("t.tg").read_text()) == (goal == "wave")


def test_escape_codes_are_sanitized(cli, clips):
    names = {"site": "\x1b]0;title\x07site", "mood": "\x1b[2Jmood", "day": "\x9b31mday\u202e", "f_0": "path\\"}
    clips.rename(columns=names).to_csv("t.csv", index=False)
    status, stdout, stderr = cli("new", "t.csv", "--goal", names["mood"])
    assert status == 0
    assert (stdout + stderr + Path("t.tg").read_text("utf-8")).replace("\n", "").isprintable()
    assert "<U+001B>]0;title<U+0007>site" in get_input_columns("t.tg")


def get_encoded_sources(plan):
    """Return the kind and the column of each source that a pretrained net of `plan` reads."""
    inputs = (find_encodable_inputs(plan.nodes[name], plan.nodes)[0] for name in find_pretrained_nodes(plan.nodes))
    return {(source.kind, source.column) for node in inputs for source in node.sources}


@pytest.mark.parametrize("via", [(), ("--via", "arousal")])
def test_media_columns_get_encoders(cli, clips, via):
    clips = clips[::5]
    for row in clips.index:
        Image.new("RGB", (8, 8), (row % 256, row // 256, 0)).save(f"{row}.PNG")
        soundfile.write(f"{row}.wav", np.full(99, row / 300), 8000)
    names = clips.index.astype(str)
    clips.assign(face=(names + ".PNG").where(clips.index > 0), recording=names + ".wav").to_csv("t.csv", index=False)
    assert cli("new", "t.csv", "--goal", "mood", *via)[0] == 0
    Path("t.tg").write_text(Path("t.tg").read_text().replace("# variant", "variant"))
    spec = load_spec("t.tg")
    files = {("image", "face"), ("audio", "recording")}
    assert get_encoded_sources(spec.base) == files
    assert get_encoded_sources(spec.plans["encoder"]) == files | {("text", "transcript")}
    assert spec.base.data.options.id == "clip"
    assert not spec.warnings


def test_missing_files_are_excluded(cli, clips):
    clips.assign(clip=clips["clip"] + ".wav").to_csv("t.csv", index=False)
    status, stdout, _ = cli("new", "t.csv", "--goal", "mood")
    plan = load_spec("t.tg").base
    assert status == 0
    assert 'there is no audio file "c0.wav"' in stdout
    assert plan.data.options.id == "clip"
    assert not get_encoded_sources(plan)


def test_settings_override_inference(cli, clips):
    clips.to_csv("t.csv", index=False)
    cli("new", "t.csv", "--goal", "mood", "--set", "data.group=none", "--set", "data.missing=[-9, -99]")
    options = load_spec("t.tg").base.data.options
    assert (options.group, options.missing) == (NO_GROUP, ("-9", "-99"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either a table or a template"),
        (("t.csv",), "add --goal"),
        (("t.csv", "--goal", "mod"), "did you mean `mood`?"),
        (("t.csv", "--goal", "day"), "only one value"),
        (("absent.csv", "--goal", "mood"), "there is no file"),
        (("--template", "pomm"), "did you mean `pom`?"),
        (("t.csv", "--goal", "mood", "-o", "t.csv"), "overwrites nothing"),
    ],
)
def test_error_writes_nothing(cli, clips, tmp_path, arguments, message):
    clips.to_csv("t.csv", index=False)
    status, _, stderr = cli("new", *arguments)
    assert status == 2
    assert message in stderr
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


@pytest.mark.parametrize("name", ["pom", "cxd"])
def test_template_includes_table(cli, name):
    assert cli("new", "--template", name)[0] == 0
    assert Path(f"{name}.tg").read_bytes() == (ROOT / f"specs/{name}.tg").read_bytes()
    assert cli("check", f"{name}.tg")[::2] == (0, "")


def test_published_workbook(cli, real_data):
    arguments = "new", real_data / "raw/CTG.xls", "--goal", "NSP"
    assert "--set data.OPTION=VALUE" in cli(*arguments)[2]
    assert cli(*arguments, "--set", "data.sheet=Raw Data")[0] == 0
    columns = get_input_columns("CTG.tg")
    assert {"LB", "ASTV", "Tendency"} <= columns
    assert not columns & {"CLASS", "SUSP", "LD", "FS", "SegFile"}
    assert load_spec("CTG.tg").base.data.options.group == "FileName"
