"""The specs and the notebook under examples/."""

import json
import runpy
import shutil
from itertools import product
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

import taskgraph
from taskgraph.api.specs import load_spec
from taskgraph.tables.loader import load_table

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture
def enter_example(tmp_path, monkeypatch):
    def copy_and_enter(name):
        shutil.copytree(
            EXAMPLES_DIRECTORY / name, tmp_path / name, ignore=shutil.ignore_patterns("*.csv", "downloads", "runs")
        )
        monkeypatch.chdir(tmp_path / name)

    return copy_and_enter


def run_prepare_script():
    runpy.run_path(str(Path("prepare.py").resolve()), run_name="__main__")


def train_example(name, epochs=1, **overrides):
    graph = taskgraph.load(f"{name}.tg").set({"train.epochs": epochs, "train.members": 1} | overrides)
    return graph.run(jobs=1, quiet=True)


@pytest.mark.filterwarnings("ignore:some cells hold")  # a test row has ink where no training row had
def test_digits_predicted_through_bars(enter_example):
    enter_example("digits")
    run_prepare_script()
    table = pd.read_csv("digits.csv")
    bars = list(table.columns[-7:])
    assert len(table[bars].drop_duplicates()) == 10
    run = train_example("digits", 12, **{"data.split": "holdout(0.2)"})
    assert list(run.variants) == ["base", "flat"]
    accuracy = (run.predict(table, given=()).digit.astype(int) == table.digit).mean()
    accuracy_given_bars = (run.predict(table, given=bars).digit.astype(int) == table.digit).mean()
    assert 0.5 < accuracy < accuracy_given_bars


def test_notebook_runs(enter_example):
    enter_example("notebook")
    namespace = {}
    for index, cell in enumerate(json.loads(Path("custom_net.ipynb").read_bytes())["cells"]):
        if cell["cell_type"] == "code":
            # A registered net is fingerprinted from its source, which Jupyter keeps and a bare `exec` does not.
            cell_path = Path(f"cell_{index}.py").resolve()
            code = "".join(cell["source"]).replace("epochs = 20", "epochs = 4")
            cell_path.write_text(code, encoding="utf-8")
            exec(compile(code, cell_path, "exec"), namespace)
    assert list(namespace["predicted"].digit.astype(int)[:2]) == [0, 1]
    assert list(namespace["run"].variants) == ["base", "dense"]


def load_columns(name, *columns):
    table = load_table(load_spec(f"{name}.tg").base.data, ())
    return pd.DataFrame({column: table.get_column(column).to_strings() for column in columns})


def read_reference_table(file):
    return pd.read_csv(file, dtype=str, keep_default_na=False)


def test_reviews_match_reference(enter_example, real_data):
    enter_example("reviews")
    Path("downloads").symlink_to(real_data / "raw")
    labels = ["food", "service", "ambiance", "noise", "rating"]
    expected = read_reference_table(real_data / "cebab.csv.gz").set_index("id")[labels]
    actual = load_columns("reviews", "id", *labels).set_index("id").loc[expected.index]
    assert actual.to_numpy().tolist() == expected.to_numpy().tolist()


def test_negotiations_match_reference(enter_example, real_data):
    enter_example("negotiation")
    Path("downloads").symlink_to(real_data / "raw")
    turns = load_columns("negotiation", "participant", "dialogue_id", "satisfaction", "uses_small-talk")
    expected = read_reference_table(real_data / "casino.csv.gz")[["dialogue_id", "satisfaction", "used_small_talk"]]
    expected["used_small_talk"] = expected.used_small_talk.str[:1]
    assert sorted(turns.groupby("participant").max().to_numpy().tolist()) == sorted(expected.to_numpy().tolist())


def test_deception_writers_match_reference(enter_example, real_data):
    enter_example("deception")
    Path("downloads").symlink_to(real_data / "raw")
    expected = read_reference_table(real_data / "open_deception.csv.gz")[["id", "speaker", "gender", "label"]]
    actual = load_columns("deception", "id", "writer", "gender", "lie")
    assert sorted(actual.to_numpy().tolist()) == sorted(expected.to_numpy().tolist())


def write_simulated_reviews(rng):
    def make_review(number):
        aspects = rng.choice(["Positive", "Negative", "unknown"], 4)
        labels = dict(zip(("food", "service", "ambiance", "noise"), aspects, strict=True))
        return {f"{aspect}_aspect_majority": label for aspect, label in labels.items()} | {
            "id": number,
            "original_id": number // 2,
            "description": " ".join(f"the {aspect} was {label}" for aspect, label in labels.items()),
            "review_majority": str(1 + sum(aspects == "Positive")) if number % 9 else "no majority",
        }

    with ZipFile("downloads/CEBaB-v1.1.zip", "w") as archive:
        for index, part in enumerate(("train_inclusive", "dev", "test")):
            archive.writestr(
                f"CEBaB-v1.1/{part}.json", json.dumps([make_review(200 * index + row) for row in range(200)])
            )


def write_simulated_dialogues(rng):
    strategies = {"nice day": "small-talk", "poor you": "showing-empathy", "be fair to me": "vouch-fair,self-need"}
    scale = ["Undecided", "Slightly satisfied", "Extremely satisfied"]

    def make_dialogue(number):
        texts = rng.choice(list(strategies), 4).tolist()
        return {
            "dialogue_id": number,
            "chat_logs": [{"id": agent, "text": text} for agent, text in zip("abab", texts, strict=True)],
            "annotations": [[text, strategies[text]] for text in texts] if number % 2 else [],
            "participant_info": {agent: {"outcomes": {"satisfaction": rng.choice(scale)}} for agent in "ab"},
        }

    Path("downloads/casino_train.json").write_text(json.dumps(list(map(make_dialogue, range(40)))))


def write_simulated_statements(rng):
    lines = [
        f"{writer}_{sex[0].lower()}_{kind[0]}_1,{sex},'I am {rng.choice(['tall', 'rich', 'old'])}, sir',{kind}\n"
        for writer, sex, kind in product(range(20), ("Female", "Male"), ("lie", "truth"))
    ]
    Path("downloads/7Truth7LiesDataset.csv").write_text("".join(["id,_gender,text,class\n", *lines]))


@pytest.mark.parametrize(
    ("name", "write_corpus", "goal", "row_count"),
    [
        ("reviews", write_simulated_reviews, "rating", 200),
        ("negotiation", write_simulated_dialogues, "satisfaction", 160),
        ("deception", write_simulated_statements, "lie", 80),
    ],
)
def test_spec_runs_on_simulated_corpus(enter_example, name, write_corpus, goal, row_count):
    enter_example(name)
    Path("downloads").mkdir()
    write_corpus(np.random.default_rng(0))
    predictions = train_example(name).predictions
    assert predictions.groupby("variant")[goal].count().to_dict() == {"base": row_count, "flat": row_count}


def test_blood_cell_images_resolve(enter_example, cli):
    enter_example("blood_cells")
    rng = np.random.default_rng(0)
    image_directory = Path("downloads/PBC_dataset_normal_DIB")
    attributes = [task for task in load_spec("blood_cells.tg").base.tasks if task != "cell_type"]
    image_directory.mkdir(parents=True)
    for part in "train", "val", "test":
        names = [f"{part}{row}.jpg" for row in range(20)]
        for name in names:
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(image_directory / name)
        labels = {column: rng.choice(["a", "b"], 20) for column in ("label", *attributes)}
        table = pd.DataFrame(
            {"img_name": names, **labels, "path": [f"{image_directory.name}/{name}" for name in names]}
        )
        table.to_csv(f"downloads/pbc_attr_v1_{part}.csv", index=False)
    status, stdout, stderr = cli("check", "blood_cells.tg")
    assert status == 0, stderr
    assert "60 rows" in stdout, stderr


def test_speech_labels_from_file_names(enter_example, cli):
    enter_example("speech")
    Path("downloads/wav").mkdir(parents=True)
    for index, (speaker, emotion) in enumerate(product(("03", "08", "09", "10", "11", "12", "13", "14"), "WLEAFTN")):
        soundfile.write(f"downloads/wav/{speaker}a01{emotion}a.wav", np.full(99, index / 99), 16_000)
    rows = load_columns("speech", "file", "speaker", "gender", "emotion").set_index("file")
    assert rows.loc["08a01Fa"].tolist() == ["08", "female", "happiness"]
    assert rows.loc["10a01Wa"].tolist() == ["10", "male", "anger"]
    status, stdout, stderr = cli("check", "speech.tg")
    assert status == 0, stderr
    assert "56 rows" in stdout, stderr
