import gzip
import io
import shutil

import numpy as np
import pandas as pd
import pytest
from runs.sample import assert_same, make_table, read_predictions, write_project

import taskgraph
from taskgraph.inference import ensemble
from taskgraph.tables import parts

INPUTS = ["x_1", "x_2", "x_3", "colour", "code", "said"]


@pytest.fixture(scope="module")
def model(trained_run):
    return trained_run.model()


@pytest.fixture(scope="module")
def new_rows():
    return make_table(40, seed=1)


@pytest.mark.parametrize("variant", ["base", "flat"])
def test_fold_reproduces_test_predictions(trained_run, table, cli, tmp_path, variant):
    saved = (
        read_predictions(trained_run.folder / "predictions.csv").query("variant == @variant").dropna(axis=1, how="all")
    )
    assert saved.fold.nunique() == 2
    for fold, expected in saved.groupby("fold"):
        table[table.id.isin(expected.id)][["id", *INPUTS]].to_csv(tmp_path / "new.csv", index=False)
        status, out, _ = cli("predict", trained_run.folder, tmp_path / "new.csv", "--fold", fold, "--variant", variant)
        actual = read_predictions(io.StringIO(out))
        assert (status, actual.id.tolist()) == (0, expected.id.tolist())
        assert_same(actual, expected)


def test_models_are_averaged(trained_run, model, new_rows):
    folds = [trained_run.model(fold=fold).predict(new_rows) for fold in trained_run.predictions.fold.unique()]
    for column in "size", "liked:yes":
        assert not np.allclose(folds[0][column], folds[1][column])
        np.testing.assert_allclose(
            model.predict(new_rows)[column], (folds[0][column] + folds[1][column]) / 2, rtol=1e-5
        )


def test_predict_is_batch_invariant(model, new_rows, monkeypatch):
    """In a batch of one row, every word is below min_df and each column has one category."""
    together = model.predict(new_rows)
    assert_same(pd.concat([model.predict(new_rows[index : index + 1]) for index in range(4)]), together[:4])
    monkeypatch.setattr(ensemble, "MAX_WORKING_VALUES", 1)
    repeated_rows = pd.concat([new_rows] * 8)
    assert_same(model.predict(repeated_rows), pd.concat([together] * 8))


def test_predict_ignores_table_formatting(model, new_rows):
    other = new_rows[INPUTS[::-1]].assign(x_9=1.0, colour=" " + new_rows.colour.str.upper(), code=new_rows.code * 1.0)
    actual = model.predict(other.rename(columns=str.upper).set_axis(range(100, 140)))
    assert (actual.id.tolist(), actual.index[0]) == (list(range(1, 41)), 100)
    assert_same(actual, model.predict(new_rows))


def test_unseen_categories_share_encoding(model, new_rows):
    with pytest.warns(taskgraph.SpecWarning, match='40 of 40 in "colour"'):
        mauve, numeric, blank = (
            model.predict(new_rows.assign(colour=value), accept="colour") for value in ("mauve", 7, None)
        )
    assert_same(mauve, numeric)
    assert not np.allclose(mauve["size"], blank["size"])


def test_blank_modalities(model, table):
    row = table[table.said.isna()][:1]
    among_others = model.predict(table).loc[row.index]
    assert_same(model.predict(row.assign(said=np.nan)), among_others)
    all_blank = model.predict(pd.DataFrame(np.nan, [0], INPUTS))
    assert np.isfinite(all_blank.select_dtypes("number")).all(axis=None)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda frame: frame.drop(columns=["x_2", "said"]), [], 'no columns "x_2", "said"'),
        (lambda frame: frame.assign(x_3="high"), [], '"high" is not a number'),
        (lambda frame: frame[:0], [], "no rows"),
        (lambda frame: frame.drop(columns="tone"), ["--given", "tone"], 'no column "tone"'),
        (lambda frame: frame.assign(tone="shrill"), ["--given", "tone"], "a class that the run never saw"),
        (lambda frame: frame, ["--given", "ton"], "did you mean `tone`"),
        (lambda frame: frame, ["--given", "liked"], "feeds its prediction to no other task"),
        (lambda frame: frame, ["--variant", "flit"], "did you mean `flat`"),
        (lambda frame: frame, ["--fold", "9"], "no fold `9`"),
        (lambda frame: frame, ["--seed", "1"], "no seed 1"),
        (lambda frame: frame, ["--set", "train.epochs=1"], "cannot change"),
        (lambda frame: frame, ["--join", "a.csv=b.csv"], "joins no file"),
    ],
)
def test_error_preserves_earlier_output(trained_run, new_rows, cli, tmp_path, change, options, message):
    change(new_rows).to_csv(tmp_path / "new.csv", index=False)
    trained_run.model().predict_to(tmp_path / "out.csv", new_rows)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, stderr = cli("predict", trained_run.folder, tmp_path / "new.csv", "-o", tmp_path / "out.csv", *options)
    assert status == 2
    assert message in stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("task", ["size", "tone", "big", "marks"])
def test_given_matches_saved_results(trained_run, table, task):
    result = trained_run.results.variants["base"]
    fold = result.folds[0]
    rows = result.folds == fold
    actual = trained_run.model(fold=fold).predict(table.iloc[result.rows[rows]], given=task)["liked:yes"]
    liked = result.tasks["liked"]
    np.testing.assert_allclose(actual, liked.if_known[task][0, rows, 0, 1], atol=1e-5)
    assert not np.allclose(actual, liked.predicted[0, rows, 0, 1], atol=1e-5)


def test_given_accepts_class_names(model, new_rows):
    named = new_rows.assign(tone=pd.cut(new_rows.tone, [-99, 3, 5, 99], right=False, labels=["LOW", "mid", "high"]))
    assert_same(model.predict(named, given="tone"), model.predict(new_rows, given="tone"))


def make_csv_writer(encoding="utf-8", compress=bytes, title="", **options):
    return lambda frame, path: path.write_bytes(
        compress((title + frame.to_csv(index=False, **options)).encode(encoding))
    )


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("new.csv", make_csv_writer()),
        ("new.csv", make_csv_writer("utf-8-sig", title="Export\r\n\r\n", sep=";", decimal=",", lineterminator="\r\n")),
        ("new.tsv", make_csv_writer("utf-16", sep="\t")),
        ("new.csv.gz", make_csv_writer("cp1252", gzip.compress)),
        ("new.parquet", lambda frame, path: frame.to_parquet(path)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is not Unicode")
def test_streaming_matches_frame(trained_run, tmp_path, monkeypatch, name, save):
    frame = make_table(600, seed=2)[["id", *INPUTS]]
    frame["said"] = frame.said.str.replace(" ", '\n"so",\n', n=4) + " déjà à côté"
    save(frame, tmp_path / name)
    model = trained_run.model("flat")
    sizes = []
    predict = ensemble.Ensemble.predict
    expected = model.predict(frame)
    monkeypatch.setattr(parts, "PART_BYTES", 15_000)
    monkeypatch.setattr(
        ensemble.Ensemble, "predict", lambda *arguments: sizes.append(len(arguments[1])) or predict(*arguments)
    )
    assert model.predict_to(tmp_path / "out.parquet", tmp_path / name) == 600
    actual = pd.read_parquet(tmp_path / "out.parquet")
    assert max(sizes) <= 256
    assert actual.id.tolist() == frame.id.tolist()
    assert_same(actual, expected)


@pytest.mark.parametrize("part_bytes", [20_000, 20_500, 21_000])
def test_parts_end_between_records(trained_run, tmp_path, monkeypatch, part_bytes):
    frame = make_table(120, seed=2)[["id", *INPUTS]].assign(note='line,"one"\n' * 80, more='"\n' * 9)
    frame.to_csv(tmp_path / "new.csv", index=False)
    model = trained_run.model("flat")
    monkeypatch.setattr(parts, "PART_BYTES", part_bytes)
    assert_same(model.predict(tmp_path / "new.csv"), model.predict(frame))


def test_error_names_line_number(model, tmp_path, monkeypatch):
    frame = make_table(300)[INPUTS].astype({"x_3": object})
    frame.loc[250, "x_3"] = "oops"
    frame.to_csv(tmp_path / "new.csv", index=False)
    monkeypatch.setattr(parts, "PART_BYTES", 5_000)
    with pytest.raises(taskgraph.SpecError, match=r"line 252 of new\.csv"):
        model.predict(tmp_path / "new.csv")


def test_joined_files_are_resolved(table, cli, tmp_path):
    spec = """data "simulated.csv" { id = "id", split = none }
        join "more/extra.csv" { on = "id" }
        join "labels.csv" { on = "id" }
        input x = "x_1", "x_3"
        task liked <- x { net = linear }
        train { members = 1, epochs = 2 }"""
    (tmp_path / "more").mkdir()
    table[["id", "x_3"]].to_csv(tmp_path / "more/extra.csv", index=False)
    table[["id", "liked"]].to_csv(tmp_path / "labels.csv", index=False)
    run = taskgraph.load(write_project(tmp_path, spec, table[["id", "x_1"]])).run(out=tmp_path / "run", quiet=True)
    (tmp_path / "labels.csv").unlink()
    expected = run.predict(table)
    assert_same(run.predict(tmp_path / "simulated.csv"), expected)
    shutil.move(tmp_path / "more/extra.csv", tmp_path / "other.csv")
    status, _, stderr = cli("predict", run.folder, tmp_path / "simulated.csv")
    assert status == 2
    assert '"x_3"' in stderr
    assert "--join extra.csv=FILE" in stderr
    _, out, _ = cli("predict", run.folder, tmp_path / "simulated.csv", "--join", f"extra.csv={tmp_path / 'other.csv'}")
    assert_same(read_predictions(io.StringIO(out)), expected)


def test_missing_table_is_reported(trained_run, cli, tmp_path):
    status, _, stderr = cli("predict", trained_run.folder, tmp_path / "nope.csv")
    assert status == 2
    assert "there is no file" in stderr
    assert "spec" not in stderr
